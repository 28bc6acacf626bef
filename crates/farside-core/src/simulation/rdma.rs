//! Which operations the NIC serves, and that the two paths keep their order.

use super::{Job, Process, contents, seeds};
use crate::context::route::{Nonblocking, Route};
use crate::kernel::bytes::Bytes;
use crate::pe::Pe;
use crate::sync::atomic::Update;
use crate::transport::Transport;
use crate::transport::shm::{Get, Put, Signal};
use crate::transport::simulated::{Fabric, Failure, Traffic};
use std::time::Duration;

fn on_each_fabric(nodes: usize, program: impl Fn(&Process) + Sync) {
    for (seed, fabric) in (0..).zip(Fabric::RDMA) {
        Job { fabric, ..Job::new(seed, nodes) }.run(&program);
    }
}

/// The messages, puts and gets that `work` starts.
fn cost_of(process: &Process, work: impl FnOnce()) -> [usize; 3] {
    let counts = |Traffic { messages, puts, gets, .. }| [messages, puts, gets];
    let before = counts(process.transport.traffic());
    work();
    let after = counts(process.transport.traffic());
    std::array::from_fn(|index| after[index] - before[index])
}

#[test]
fn puts_and_gets_of_every_length_complete_while_the_target_is_paused() {
    const LEN: usize = 600_000;
    on_each_fabric(2, |process| {
        let (block, symmetric) = (process.allocate(LEN), process.allocate(LEN));
        let (private, mut plain) = (process.engine.runtime.new_private_stream(), vec![0u8; LEN]);
        process.while_pe_1_is_paused(|round| {
            for route in [process.route(), Route(private.as_ref())] {
                for local in [Bytes::of_mut(&mut plain), symmetric.local()] {
                    for len in [LEN, 20_000, 4096, 512, 8, 1] {
                        let (local, remote, data) = (
                            local.part(0, len),
                            block.part(LEN - len, len),
                            vec![round + len as u8; len],
                        );
                        local.copy_from(Bytes::of(&data));
                        route.perform(Put(local.readable()), remote, Pe(1));
                        local.zero();
                        route.quiet();
                        route.perform(Get(local), remote.readable(), Pe(1));
                        assert!(contents(local) == data);
                    }
                }
            }
        });
    });
}

#[test]
fn a_flood_of_tiny_puts_is_batched_and_a_later_lone_put_goes_to_the_nic_again() {
    const PUTS: usize = 20_000;
    on_each_fabric(2, |process| {
        let (block, route) = (process.allocate(8 * PUTS), process.route());
        let put = |index: usize| {
            process.perform(
                Put(Bytes::of(&[index as u64])),
                block.part(8 * index, 8),
                process.next(),
            )
        };
        put(0);
        for is_fenced in [false, true] {
            process.barrier();
            let [messages, puts, _] = cost_of(process, || {
                for index in 0..PUTS {
                    put(index);
                    if is_fenced {
                        route.fence();
                    }
                }
            });
            assert!(messages < PUTS / 200 && puts <= 8, "{messages} messages and {puts} puts");
        }
        let pause = || {
            let (network, start) =
                (process.engine.network().unwrap(), process.engine.network().unwrap().now());
            process.wait_until(|| (network.now() - start).as_millis() > 5);
        };
        for _ in 0..2 {
            pause();
            put(1);
        }
        pause();
        assert_eq!(cost_of(process, || put(1)), [0, 1, 0]);
        process.barrier();
        assert!(
            contents(block.local())
                == (0..PUTS as u64).flat_map(u64::to_ne_bytes).collect::<Vec<_>>()
        );
    });
}

#[test]
fn a_get_is_one_read_and_a_short_put_with_a_signal_is_one_message() {
    on_each_fabric(2, |process| {
        let (block, flag, mut data) = (process.allocate(1000), process.allocate(8), [0u8; 1000]);
        if process.me == 0 {
            let mut get = || process.perform(Get(Bytes::of_mut(&mut data)), block.readable(), 1);
            get();
            assert_eq!(cost_of(process, get), [0, 0, 1]);
            let signal =
                || process.route().put_signal(block, Bytes::of(&data), flag, Signal::Add(1), Pe(1));
            assert_eq!(cost_of(process, signal), [1, 0, 0]);
        } else {
            process.await_word(flag, 1);
        }
    });
}

#[test]
fn a_long_put_to_a_stopped_node_leaves_bounce_buffers_for_other_nodes() {
    const LEN: usize = 4 << 20;
    on_each_fabric(3, |process| {
        let (block, data) = (process.allocate(LEN), vec![1u8; LEN]);
        (1..3)
            .filter(|_| process.me == 0)
            .for_each(|pe| process.perform(Put(Bytes::of(&data)), block, pe));
        process.barrier();
        let start = process.transport.now();
        if process.me == 1 {
            process.transport.fail_after(15, Failure::Stop(Duration::from_secs(2)));
        }
        process.wait_until(|| process.transport.now() - start > Duration::from_secs(1));
        if process.me == 0 {
            // SAFETY: the data outlives the barrier.
            process.perform(unsafe { Nonblocking::new(Put(Bytes::of(&data))) }, block, 1);
            process.perform(Put(Bytes::of(&data)), block, 2);
            assert!(process.transport.now() - start < Duration::from_secs(2));
        }
        process.barrier();
    });
}

/// Each step changes one word by a random path, and a fence or a quiet follows it. So an atomic that comes next
/// must fetch what that step has left.
#[test]
fn fenced_operations_keep_their_order_whichever_paths_they_take() {
    const LENS: [usize; 6] = [8, 64, 512, 4096, 20_000, 140_000];
    for seed in seeds(20) {
        Job::new(seed, 2).run(|process| {
            let (block, flag, route) =
                (process.allocate(LENS[5]), process.allocate(8), process.route());
            let (mut random, mut expected, word, next) =
                (fastrand::Rng::with_seed(seed), 0, block.part(0, 8), Pe(process.next()));
            for step in 1..150u64 {
                let data = vec![step << 32; LENS[random.usize(..6)] / 8];
                let (source, dest) = (Bytes::of(&data), block.part(0, 8 * data.len()));
                expected = match random.u8(..4) {
                    0 => {
                        assert_eq!(
                            route.perform(Update::Add(1u64), word, next),
                            expected,
                            "step {step}"
                        );
                        expected + 1
                    }
                    1 => (route.put_signal(dest, source, flag, Signal::Add(1), next), step << 32).1,
                    _ => (route.perform(Put(source), dest, next), step << 32).1,
                };
                if random.u8(..4) == 0 { route.quiet() } else { route.fence() }
            }
            process.barrier();
            assert_eq!(word.local().load::<u64>(), expected);
        });
    }
}
