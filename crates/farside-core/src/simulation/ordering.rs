//! Signals, fences, quiets and atomics keep their promises, however the network reorders.

use super::{Job, Process, contents, seeds};
use crate::context::route::{NonFetching, Nonblocking, Route};
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::symmetric::Span;
use crate::pe::Pe;
use crate::protocol::stream::Stream;
use crate::sync::atomic::Update;
use crate::transport::shm::{Get, Put, Signal, Store};

/// Lengths on both sides of every eager limit, and one that takes several RMA operations.
const LENS: [usize; 6] = [8, 60, 1000, 1025, 20_000, (1 << 20) + 24];
const LONGEST: usize = LENS[5];

/// The default context's stream, or with odd seeds that of a private context.
fn stream_for(process: &Process, seed: u64) -> Option<Stream> {
    let runtime = &process.engine.runtime;
    if seed % 2 == 1 { runtime.new_private_stream() } else { runtime.default_stream.clone() }
}

/// PE 0 `send`s a block of each length and then raises a flag, and PE 1 checks the block when it sees that.
fn the_flag_follows_the_data(send: impl Fn(Route, [Span<Write>; 2], &[u8]) + Sync) {
    for seed in seeds(30) {
        Job::new(seed, 2).run(|process| {
            let (blocks, flags) =
                (process.allocate(LENS.len() * LONGEST), process.allocate(8 * LENS.len()));
            let stream = stream_for(process, seed);
            for (index, len) in LENS.into_iter().enumerate() {
                let (block, flag) = (blocks.part(index * LONGEST, len), flags.part(8 * index, 8));
                let data = vec![index as u8 + 1; len];
                if process.me == 0 {
                    send(Route(stream.as_ref()), [block, flag], &data);
                } else {
                    process.await_word(flag, 1);
                    assert!(contents(block.local()) == data, "{len} bytes");
                }
            }
        });
    }
}

#[test]
fn a_signal_follows_its_put() {
    the_flag_follows_the_data(|route, [block, flag], data| {
        route.put_signal(block, Bytes::of(data), flag, Signal::Add(1), Pe(1));
    });
}

#[test]
fn a_fence_orders_a_put_before_a_flag() {
    the_flag_follows_the_data(|route, [block, flag], data| {
        route.perform(Put(Bytes::of(data)), block, Pe(1));
        route.fence();
        route.perform(Store(1u64), flag, Pe(1));
    });
}

#[test]
fn of_two_fenced_puts_of_any_lengths_the_second_wins() {
    for seed in seeds(12) {
        Job::new(seed, 2).run(|process| {
            let (block, stream) = (process.allocate(LONGEST), stream_for(process, seed));
            let (route, mut value) = (Route(stream.as_ref()), 0);
            for (first, second) in
                LENS.into_iter().flat_map(|first| LENS.map(|second| (first, second)))
            {
                value += 2;
                let sources = [vec![value; first], vec![value + 1; second]];
                for source in &sources {
                    // SAFETY: the sources last until the quiet.
                    let put = unsafe { Nonblocking::new(Put(Bytes::of(source))) };
                    route.perform(put, block.part(0, source.len()), Pe(process.next()));
                    route.fence();
                }
                route.quiet();
                process.barrier();
                assert!(
                    contents(block.part(0, second).local()) == sources[1],
                    "{first} and then {second}"
                );
                process.barrier();
            }
        });
    }
}

#[test]
fn after_a_quiet_a_third_pe_sees_the_data() {
    for seed in seeds(30) {
        Job::new(seed, 3).run(|process| {
            let (block, flags, stream) =
                (process.allocate(LONGEST), process.allocate(16), stream_for(process, seed));
            let (route, [written, read]) =
                (Route(stream.as_ref()), [0, 8].map(|skip| flags.part(skip, 8)));
            for (round, len) in (1..).zip(LENS) {
                let (block, mut data) = (block.part(0, len), vec![round as u8; len]);
                if process.me == 0 {
                    route.perform(Put(Bytes::of(&data)), block, Pe(1));
                    route.quiet();
                    route.perform(Store(round), written, Pe(2));
                    process.await_word(read, round);
                } else if process.me == 2 {
                    process.await_word(written, round);
                    route.perform(Get(Bytes::of_mut(&mut data)), block.readable(), Pe(1));
                    assert!(data.iter().all(|&byte| byte == round as u8), "{len} bytes");
                    route.perform(Store(round), read, Pe(0));
                }
            }
        });
    }
}

#[test]
fn atomics_from_this_node_and_from_others_agree() {
    const EACH: u64 = 50;
    for seed in seeds(12) {
        Job { pes_per_node: 2, ..Job::new(seed, 3) }.run(|process| {
            let (counter, seen) = (process.allocate(8), process.allocate(8 * 6 * EACH as usize));
            let stream = stream_for(process, seed);
            let route = Route(stream.as_ref());
            for _ in 0..EACH {
                let ticket = route.perform(Update::Add(1u64), counter, Pe(0));
                route.perform(
                    NonFetching(Update::Add(1u64)),
                    seen.part(8 * ticket as usize, 8),
                    Pe(5),
                );
            }
            route.quiet();
            process.barrier();
            if process.me == 5 {
                assert!(contents(seen.local()) == 1u64.to_ne_bytes().repeat(6 * EACH as usize));
            }
        });
    }
}

#[test]
fn a_seed_repeats_its_run() {
    let run = |seed| {
        Job::new(seed, 4).run(|process| {
            let block = process.allocate(5000);
            for len in (0..5000).step_by(250) {
                process.perform(
                    Put(Bytes::of(&[1u8; 5000][..len])),
                    block.part(0, len),
                    process.next(),
                );
                process.barrier();
            }
        })
    };
    assert_eq!(run(7), run(7));
    assert_ne!(run(7), run(37));
}
