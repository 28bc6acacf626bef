//! Whenever a PE crashes or stops, the others end with a message. None hangs.

use super::{Ending, Job, Process, TIMEOUT, seeds};
use crate::context::route::Route;
use crate::kernel::bytes::Bytes;
use crate::pe::Pe;
use crate::sync::atomic::Update;
use crate::transport::shm::{Get, Put, Signal};
use crate::transport::simulated::Failure;
use std::time::Duration;

/// Uses every path of the protocol: records, keys, RMA, a signal, a private worker and collectives.
fn work(process: &Process) {
    let (block, flag, mut data) =
        (process.allocate(40_000), process.allocate(8), vec![1u8; 40_000]);
    let (next, private) = (process.next(), process.engine.runtime.new_private_stream());
    process.perform(Put(Bytes::of(&data[..8])), block.part(0, 8), next);
    process.route().put_signal(block, Bytes::of(&data), flag, Signal::Add(1), Pe(next));
    process.await_word(flag, 1);
    Route(private.as_ref()).perform(Get(Bytes::of_mut(&mut data)), block.readable(), Pe(next));
    process.perform(Update::Add(1u64), flag, next);
    process.barrier();
}

/// Has PE 1 of three fail at each of its polls in turn, from its first call to the end of finalize, and
/// gives `check` the endings.
fn at_each_step(seed: u64, failure: Failure, stride: usize, check: impl Fn(Vec<Ending>)) {
    let job = Job::new(seed, 3);
    let start = std::sync::OnceLock::new();
    let total = job.run(|process| {
        if process.me == 1 {
            start.get_or_init(|| process.transport.traffic().polls);
        }
        work(process);
    })[1]
        .polls;
    for step in (0..total - start.get().unwrap()).step_by(stride) {
        let ends = job.try_run(|process| {
            if process.me == 1 {
                process.transport.fail_after(step, failure);
            }
            work(process);
        });
        check(ends.into_iter().map(|(ending, _)| ending).collect());
    }
}

fn names_pe_1(ending: &Ending, what: &str) -> bool {
    matches!(ending, Ending::Failed(message) if message.contains("PE 1") && message.contains(what))
}

#[test]
fn a_crash_at_any_step_is_reported_unless_the_others_no_longer_need_that_pe() {
    for seed in seeds(2) {
        // An RDMA network does not report a crash, so the PE is found to be silent.
        let (what, stride) = if Job::new(seed, 3).fabric.abilities.is_rdma {
            ("not answered", 3)
        } else {
            ("lost", 1)
        };
        let reported = std::cell::Cell::new(0);
        at_each_step(seed, Failure::Crash, stride, |endings| {
            assert_eq!(endings[1], Ending::Crashed);
            let is_named = endings.iter().any(|ending| names_pe_1(ending, what));
            assert!(
                is_named || endings[0] == Ending::Finished && endings[2] == Ending::Finished,
                "{endings:?}"
            );
            reported.set(reported.get() + usize::from(is_named));
        });
        assert!(reported.get() * stride > 50);
    }
}

#[test]
fn a_pe_that_stops_for_good_is_named() {
    for seed in seeds(2) {
        at_each_step(seed, Failure::Stop(20 * TIMEOUT), 7, |endings| {
            let is_named = endings.iter().any(|ending| names_pe_1(ending, "not answered"));
            assert!(
                is_named || endings[0] == Ending::Finished && endings[2] == Ending::Finished,
                "{endings:?}"
            );
        });
    }
}

#[test]
fn a_pause_below_the_timeout_does_no_harm() {
    for seed in seeds(2) {
        at_each_step(seed, Failure::Stop(TIMEOUT / 2), 7, |endings| {
            assert!(endings.iter().all(|ending| *ending == Ending::Finished), "{endings:?}");
        });
    }
}

#[test]
fn the_crash_of_a_pe_that_nobody_talks_to_is_found() {
    for seed in seeds(4) {
        let ends = Job::new(seed, 9).try_run(|process| {
            if process.me == 6 {
                process.transport.fail_after(100, Failure::Crash);
            }
            process.wait_until(|| false);
        });
        assert!(ends.iter().any(
            |(ending, _)| matches!(ending, Ending::Failed(message) if message.contains("PE 6"))
        ));
    }
}

#[test]
fn pes_that_are_idle_for_long_are_not_taken_for_dead() {
    Job::new(0, 4).run(|process| {
        let network = process.engine.network().unwrap();
        let end = network.now() + 3 * TIMEOUT + Duration::from_secs(process.me as u64);
        process.wait_until(|| network.now() > end);
    });
}
