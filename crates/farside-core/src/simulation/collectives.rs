//! Collectives between nodes: their counts of messages and connections, and mismatched calls.

use super::{Job, seeds};
use crate::team::tag::Kind;

#[test]
fn a_job_of_collectives_on_words_opens_logarithmically_many_endpoints() {
    for nodes in [8, 64, 128] {
        let traffic = Job::new(1, nodes).run(|process| {
            let before = process.transport.traffic().messages;
            for _ in 0..10 {
                let sum =
                    process
                        .engine
                        .world
                        .combine(Kind::Barrier, [process.me as u64], |a, b| [a[0] + b[0]]);
                assert_eq!(sum.unwrap(), [(nodes * (nodes - 1) / 2) as u64]);
            }
            let messages = process.transport.traffic().messages - before;
            assert!(
                messages <= 10 * 4 * nodes.ilog2() as usize,
                "{messages} messages on {nodes} nodes"
            );
        });
        let most = traffic.iter().map(|traffic| traffic.endpoints).max().unwrap();
        assert!(most <= 8 * nodes.ilog2() as usize, "{most} endpoints on {nodes} nodes");
    }
}

#[test]
fn members_that_make_different_calls_get_an_error() {
    for seed in seeds(10) {
        let errors = std::sync::Mutex::new(Vec::new());
        Job { finalizes: false, ..Job::new(seed, 5) }.try_run(|process| {
            let kind = if process.me == 3 { Kind::Split } else { Kind::Barrier };
            let outcome = process.engine.world.sync(kind);
            errors.lock().unwrap().extend(outcome.err());
        });
        let errors = errors.into_inner().unwrap();
        assert!(
            errors.iter().any(|error| matches!(error, crate::error::Error::OutOfStep { .. })),
            "{errors:?}"
        );
    }
}
