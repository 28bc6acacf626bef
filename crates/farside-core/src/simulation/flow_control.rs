//! Memory in flight is bounded, runs of small operations are batched, and contexts do not hold each
//! other up.

use super::{Job, contents, seeds};
use crate::context::route::{NonFetching, Nonblocking, Route};
use crate::kernel::bytes::Bytes;
use crate::limits::MAX_PRIVATE_WORKERS;
use crate::pe::Pe;
use crate::sync::atomic::Update;
use crate::transport::shm::{Get, Put};
use crate::transport::simulated::{Fabric, Failure};
use std::time::Duration;

/// A job with UCX's sizes.
fn job(seed: u64, nodes: usize) -> Job {
    Job { fabric: [Fabric::TCP, Fabric::VERBS][seed as usize % 2], ..Job::new(seed, nodes) }
}

#[test]
fn a_stream_of_transfers_to_a_stopped_target_waits_for_credit() {
    const TOTAL: usize = 16 << 20;
    for seed in seeds(2) {
        for (len, is_put, most) in [
            (512, true, 1 << 20),
            (16 << 10, true, 1 << 20),
            (64 << 10, true, 5 << 20),
            (64 << 10, false, 5 << 20),
        ] {
            let traffic = job(seed, 2).run(|process| {
                let (block, mut local) = (process.allocate(TOTAL), vec![7u8; TOTAL]);
                // The origin has the key before the target stops.
                process.perform(
                    Get(Bytes::of_mut(&mut [0u8; 20_000])),
                    block.part(0, 20_000).readable(),
                    process.next(),
                );
                process.barrier();
                if process.me == 1 {
                    process.transport.fail_after(0, Failure::Stop(Duration::from_millis(500)));
                }
                for skip in (0..TOTAL).step_by(len).filter(|_| process.me == 0) {
                    let (remote, local) =
                        (block.part(skip, len), Bytes::of_mut(&mut local).part(skip, len));
                    // SAFETY: the buffer lasts until the barrier.
                    unsafe {
                        match is_put {
                            true => {
                                process.perform(Nonblocking::new(Put(local.readable())), remote, 1)
                            }
                            false => {
                                process.perform(Nonblocking::new(Get(local)), remote.readable(), 1)
                            }
                        }
                    }
                }
                process.barrier();
                if process.me == usize::from(is_put) {
                    assert!(contents(block.local()) == local);
                }
            });
            let in_flight = traffic[0].most_bytes_in_flight;
            assert!(in_flight <= most, "{in_flight} bytes, in parts of {len}");
        }
    }
}

#[test]
fn small_updates_travel_in_full_batches() {
    const UPDATES: usize = 100_000;
    job(0, 4).run(|process| {
        let word = process.allocate(8);
        let before = process.transport.traffic().messages;
        for update in 0..UPDATES * 3 {
            process.perform(
                NonFetching(Update::Add(1u64)),
                word,
                (process.me + 1 + update % 3) % 4,
            );
        }
        process.barrier();
        // An update takes 16 bytes, so 1,920 fill a batch.
        let messages = process.transport.traffic().messages - before;
        assert!(messages < 3 * UPDATES / 1000, "{messages} messages");
        assert_eq!(word.local().load::<u64>(), 3 * UPDATES as u64);
    });
}

#[test]
fn the_last_record_of_a_private_context_leaves_without_a_quiet() {
    job(4, 2).run(|process| {
        let (word, private) = (process.allocate(8), process.engine.runtime.new_private_stream());
        let network = process.engine.network().unwrap();
        for round in 1..50 {
            let start = network.now();
            Route(private.as_ref()).perform(
                NonFetching(Update::Add(1u64)),
                word,
                Pe(process.next()),
            );
            process.await_word(word, round);
            assert!(network.now() - start < Duration::from_millis(5));
        }
    });
}

#[test]
fn a_quiet_waits_for_no_other_context() {
    job(1, 3).run(|process| {
        let (word, runtime) = (process.allocate(8), &process.engine.runtime);
        let streams =
            [runtime.new_private_stream(), runtime.new_shared_stream(), runtime.new_stream()];
        if process.me == 1 {
            process.transport.fail_after(0, Failure::Stop(Duration::from_secs(1)));
        } else if process.me == 0 {
            let start = process.engine.network().unwrap().now();
            process.perform(NonFetching(Update::Add(1u64)), word, 1);
            for stream in &streams {
                Route(stream.as_ref()).perform(NonFetching(Update::Add(1u64)), word, Pe(2));
                Route(stream.as_ref()).quiet();
            }
            assert!(process.engine.network().unwrap().now() - start < Duration::from_millis(100));
        }
        process.barrier();
    });
}

#[test]
fn each_private_context_has_a_worker_up_to_the_limit_and_workers_are_used_again() {
    job(2, 2).run(|process| {
        let (word, runtime) = (process.allocate(8), &process.engine.runtime);
        let workers = || process.transport.traffic().workers;
        for count in [3, 2, MAX_PRIVATE_WORKERS + 5] {
            let streams: Vec<_> = (0..count).map(|_| runtime.new_private_stream()).collect();
            assert_eq!(workers(), 1 + count.clamp(3, MAX_PRIVATE_WORKERS));
            for stream in &streams {
                Route(stream.as_ref()).perform(Update::Add(1u64), word, Pe(process.next()));
            }
        }
        process.barrier();
        assert_eq!(word.local().load::<u64>(), 10 + MAX_PRIVATE_WORKERS as u64);
    });
}

#[test]
fn shared_contexts_add_no_worker_and_no_endpoint() {
    let traffic = job(3, 2).run(|process| {
        let word = process.allocate(8);
        let streams: Vec<_> =
            (0..1000).map(|_| process.engine.runtime.new_shared_stream()).collect();
        for stream in &streams {
            Route(stream.as_ref()).perform(
                NonFetching(Update::Add(1u64)),
                word,
                Pe(process.next()),
            );
        }
        process.barrier();
        assert_eq!(word.local().load::<u64>(), 1000);
    });
    assert!(traffic.iter().all(|traffic| traffic.workers == 1 && traffic.endpoints == 1));
}
