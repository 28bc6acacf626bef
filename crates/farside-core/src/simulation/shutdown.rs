//! Jobs end cleanly, although a PE that has exited answers nothing and its last messages may be lost.

use super::{Ending, Job, seeds};
use crate::context::route::{NonFetching, Route};
use crate::pe::Pe;
use crate::sync::atomic::Update;
use crate::transport::Transport;
use std::time::Duration;

#[test]
fn finalize_completes_every_context_and_no_pe_fails_or_lingers_in_it() {
    for seed in seeds(60) {
        Job {
            finalizes: false,
            pes_per_node: 1 + seed as usize % 2,
            ..Job::new(seed, 2 + seed as usize % 12)
        }
        .run(|process| {
            let (word, private) =
                (process.allocate(8), process.engine.runtime.new_private_stream());
            // Finalize keeps the pages of a pinned heap, so the word can be read afterwards.
            process.engine.heap().pin(0).unwrap();
            for pe in (0..process.size).map(Pe) {
                process.route().perform(NonFetching(Update::Add(1u64)), word, pe);
                Route(private.as_ref()).perform(NonFetching(Update::Add(1u64)), word, pe);
            }
            let start = process.transport.now();
            process.engine.wind_down().unwrap();
            assert!(
                process.transport.now() - start < Duration::from_secs(1),
                "it has waited for a PE that has exited"
            );
            assert_eq!(word.local().load::<u64>(), 2 * process.size as u64);
        });
    }
}

#[test]
fn a_pe_that_exits_without_finalizing_serves_its_memory_until_all_have_exited() {
    for seed in seeds(24) {
        Job { finalizes: false, ..Job::new(seed, 2 + seed as usize % 12) }.run(|process| {
            let (word, private) =
                (process.allocate(8), process.engine.runtime.new_private_stream());
            let last = seed as usize % process.size;
            if process.me == last {
                let start = process.transport.now();
                process.wait_until(|| process.transport.now() - start > Duration::from_secs(2));
                for pe in 0..process.size {
                    assert_eq!(
                        process.perform(Update::Add(5u64), word, pe),
                        if pe == last { process.size as u64 - 1 } else { 0 }
                    );
                }
            } else {
                // Its last operation is still held when it exits.
                Route(private.as_ref()).perform(NonFetching(Update::Add(1u64)), word, Pe(last));
            }
            process.engine.network().unwrap().linger();
            assert!(word.local().load::<u64>() >= 5);
        });
    }
}

#[test]
fn a_collective_that_an_exited_pe_will_never_join_fails() {
    for seed in seeds(12) {
        let ends = Job { finalizes: false, ..Job::new(seed, 6) }.try_run(|process| {
            if process.me == 4 {
                process.engine.network().unwrap().linger();
            } else {
                process.barrier();
            }
        });
        let names_it = |ending: &Ending| matches!(ending, Ending::Failed(message) if message.starts_with("PE 4"));
        assert!(ends.iter().any(|(ending, _)| names_it(ending)), "{ends:?}");
    }
}
