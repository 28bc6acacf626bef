//! Small updates to many PEs are batched by node, and stay in order.

use super::{Job, seeds};
use crate::context::route::NonFetching;
use crate::kernel::bytes::Bytes;
use crate::sync::atomic::Update;
use crate::transport::Transport;
use crate::transport::shm::{Load, Put};
use crate::transport::simulated::Fabric;
use std::marker::PhantomData;
use std::time::Duration;

#[test]
fn a_flood_to_every_pe_takes_messages_and_endpoints_by_the_node() {
    const NODES: usize = 5;
    for fabric in [Fabric::TCP, Fabric::VERBS] {
        Job { fabric, pes_per_node: 64, ..Job::new(1, NODES) }.run(|process| {
            let word = process.allocate(8);
            if process.me == 7 {
                let before = process.transport.traffic();
                for pe in (64..process.size).cycle().take(10 * (process.size - 64)) {
                    process.perform(NonFetching(Update::Add(1u64)), word, pe);
                }
                process.route().quiet();
                // The first 27 PEs get theirs directly.
                let after = process.transport.traffic();
                assert!(after.endpoints - before.endpoints <= 27 + NODES, "{after:?}");
                assert!(after.messages - before.messages <= 2 * (27 + NODES), "{after:?}");
            }
            process.barrier();
            assert_eq!(word.local().load::<u64>(), if process.me < 64 { 0 } else { 10 });
        });
    }
}

/// After a flood and a fence, each PE's word is overwritten, read, or completed by itself.
#[test]
fn relayed_updates_come_before_what_follows_a_fence() {
    for seed in seeds(6) {
        Job { pes_per_node: 20, ..Job::new(seed, 4) }.run(|process| {
            let (block, route) = (process.allocate(2048), process.route());
            let (word, targets) = (block.part(0, 8), 20..process.size);
            for round in (1..=3u64).filter(|_| process.me == 3) {
                for pe in targets.clone() {
                    process.perform(Put(Bytes::of(&[10 * round])), word, pe);
                    route.fence();
                    process.perform(NonFetching(Update::Add(1u64)), word, pe);
                }
                route.fence();
                for pe in targets.clone().rev() {
                    if round == 3 {
                        process.perform(Put(Bytes::of(&[7u64; 256])), block, pe);
                    } else if round == 2 {
                        assert_eq!(
                            process.perform(Load::<u64>(PhantomData), word.readable(), pe),
                            21
                        );
                    }
                }
                route.quiet();
            }
            process.barrier();
            assert_eq!(word.local().load::<u64>(), if process.me < 20 { 0 } else { 7 });
        });
    }
}

#[test]
fn idle_connections_free_their_buffers() {
    Job { fabric: Fabric::TCP, ..Job::new(1, 9) }.run(|process| {
        let (block, network) = (process.allocate(16 << 10), process.engine.network().unwrap());
        for pe in (0..process.size).filter(|&pe| pe != process.me) {
            (0..3).for_each(|_| process.perform(Put(Bytes::of(&[1u8; 16 << 10])), block, pe));
        }
        process.barrier();
        let (busy, start) = (network.buffer_size(), process.transport.now());
        process.wait_until(|| process.transport.now() - start > Duration::from_secs(2));
        assert!(network.buffer_size() <= 2048, "{} bytes, from {busy}", network.buffer_size());
    });
}
