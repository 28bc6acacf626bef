//! Windows of every flavour use RMA and take their keys back. Creating and locking them costs little in
//! a job of any size.

use super::census::Census;
use super::{Job, Process, contents, seeds};
use crate::engine::Engine;
use crate::kernel::accumulate::{Opcode, kernel};
use crate::kernel::bytes::Bytes;
use crate::team::tag::Kind;
use crate::transport::Transport;
use crate::transport::simulated::Fabric;
use crate::window::{
    Buffer, Layout, LockType, Members, Transfer, Window, WindowMemory, WindowRegistry,
};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// Makes a window. Its engine is never dropped.
fn window(process: &Process, memory: WindowMemory) -> Arc<Window> {
    let engine: &'static Engine = Box::leak(Box::new(process.engine.clone()));
    let registry = WindowRegistry::start(engine, kernel, || {}).unwrap();
    Window::create(registry, Members::of_team(&engine.world), Ok((memory, 1))).unwrap()
}

/// Starts a put.
///
/// # Safety
/// `data` lasts until the put is locally complete.
unsafe fn put(
    window: &Window,
    (rank, displacement): (usize, usize),
    data: &[u8],
    notify: Option<usize>,
) {
    let transfer = Transfer::put((rank, displacement), Bytes::of(data));
    // SAFETY: the caller's promise.
    unsafe { window.start_transfer(&transfer, notify) }.unwrap();
}

#[test]
fn a_window_uses_rma_and_gives_its_registrations_and_keys_back() {
    const LEN: usize = 100_000;
    for seed in seeds(12) {
        let traffic = Job::new(seed, 3).run(|process| {
            let window = window(process, WindowMemory::Allocated(LEN, 8));
            let (own, next, previous) =
                (window.shared(process.me).unwrap(), process.next(), (process.me + 2) % 3);
            let data = [1, 2].map(|value| vec![value; LEN]);
            window.set_counters(1).unwrap();

            window.post(&[previous]).unwrap();
            window.start(vec![next], true).unwrap();
            // SAFETY: the data outlives the epoch.
            unsafe { put(&window, (next, 0), &data[0], None) };
            window.end_access().unwrap();
            window.end_exposure(true).unwrap();
            assert!(contents(own) == data[0]);

            window.barrier().unwrap();
            window.lock_all(LockType::Shared).unwrap();
            // SAFETY: as above.
            unsafe { put(&window, (next, 0), &data[1], Some(0)) };
            window.await_notifications(0, 1).unwrap();
            assert!(contents(own) == data[1]);
            window.unlock_all().unwrap();

            assert_eq!(process.transport.traffic().registrations, 1);
            window.close().unwrap();
            window.dispose();
        });
        assert!(
            traffic
                .iter()
                .all(|traffic| (traffic.puts, traffic.registrations, traffic.keys) == (2, 0, 0))
        );
    }
}

#[test]
fn a_put_to_detached_memory_is_refused_and_the_flush_reports_it() {
    for seed in seeds(6) {
        Job::new(seed, 2).run(|process| {
            let (window, memory) =
                (window(process, WindowMemory::Dynamic), Bytes::of_mut(vec![0u8; 64].leak()));
            window.attach(memory).unwrap();
            let mine = [if process.me == 1 { memory.start().addr() as u64 } else { 0 }];
            let [address] =
                process.engine.world.combine(Kind::Init, mine, |a, b| [a[0] | b[0]]).unwrap();
            window.lock_all(LockType::Shared).unwrap();
            for (value, is_attached) in [(1, true), (2, false)] {
                if process.me == 0 {
                    let data = [value; 64];
                    // SAFETY: the data outlives the flush.
                    unsafe { put(&window, (1, address as usize), &data, None) };
                    assert_eq!(window.flush(Some(1)).is_ok(), is_attached);
                }
                process.barrier();
                if process.me == 1 && is_attached {
                    window.detach(address as usize).unwrap();
                }
                process.barrier();
            }
            assert_eq!(contents(memory), [process.me as u8; 64]);
            window.unlock_all().unwrap();
        });
    }
}

/// PE 1's value.
fn of_pe_1(process: &Process, value: usize) -> usize {
    let mine = [if process.me == 1 { value as u64 } else { 0 }];
    process.engine.world.combine(Kind::Init, mine, |a, b| [a[0] | b[0]]).unwrap()[0] as usize
}

#[test]
fn a_paused_target_holds_up_no_put_to_any_flavour_of_window() {
    const LEN: usize = 300_000;
    for (seed, fabric) in (0..).zip(Fabric::RDMA) {
        for flavour in 0..3 {
            Job { fabric, ..Job::new(seed, 2) }.run(|process| {
                let memory = Bytes::of_mut(vec![0u8; LEN].leak());
                let kinds = [
                    WindowMemory::Allocated(LEN, 8),
                    WindowMemory::Given(memory),
                    WindowMemory::Dynamic,
                ];
                let window = window(process, kinds.into_iter().nth(flavour).unwrap());
                let own = if flavour == 0 { window.shared(process.me).unwrap() } else { memory };
                let start = if flavour == 2 {
                    window.attach(memory).map(|()| memory.start().addr()).unwrap()
                } else {
                    0
                };
                let start = of_pe_1(process, start);
                window.lock_all(LockType::Shared).unwrap();
                process.while_pe_1_is_paused(|round| {
                    for data in [LEN, 4096, 8].map(|len| vec![round; len]) {
                        // SAFETY: the data outlives the flush.
                        unsafe { put(&window, (1, start), &data, None) };
                        window.flush(Some(1)).unwrap();
                    }
                });
                assert!(process.me == 0 || contents(own) == [2; LEN]);
                window.unlock_all().unwrap();
            });
        }
    }
}

/// The simulation panics if a put uses a key whose registration has ended.
#[test]
fn a_detach_takes_the_keys_back_and_new_memory_at_that_address_gets_new_ones() {
    const LEN: usize = 40_000;
    for seed in seeds(20) {
        Job::new(seed, 3).run(|process| {
            let (window, memory) =
                (window(process, WindowMemory::Dynamic), Bytes::of_mut(vec![0u8; 2 * LEN].leak()));
            let (address, data) =
                (of_pe_1(process, memory.start().addr()), [1, 2, 3].map(|value| vec![value; LEN]));
            window.lock_all(LockType::Shared).unwrap();
            for data in &data {
                if process.me == 1 {
                    window.attach(memory).unwrap();
                }
                process.barrier();
                if process.me != 1 {
                    // SAFETY: the data outlives the flush.
                    unsafe { put(&window, (1, address + process.me / 2 * LEN), data, None) };
                    window.flush(Some(1)).unwrap();
                }
                process.barrier();
                if process.me == 1 {
                    assert!(
                        process.transport.traffic().pinned > 0
                            && contents(memory) == data.repeat(2)
                    );
                    window.detach(address).unwrap();
                }
                process.barrier();
                assert_eq!(
                    (process.transport.traffic().pinned, process.transport.traffic().keys),
                    (0, 0)
                );
            }
            window.unlock_all().unwrap();
        });
    }
}

#[test]
fn a_start_that_does_not_wait_leaves_the_wait_to_the_first_transfer() {
    for seed in seeds(10) {
        Job::new(seed, 3).run(|process| {
            let window = window(process, WindowMemory::Allocated(8, 8));
            let (own, previous) = (window.shared(process.me).unwrap(), (process.me + 2) % 3);
            for round in 1..5 {
                // If the start waited, all three would wait for ever.
                window.start(vec![process.next()], false).unwrap();
                own.zero();
                window.post(&[previous]).unwrap();
                let data = [round % 2 * round; 8];
                if round % 2 == 1 {
                    // SAFETY: the data outlives the epoch.
                    unsafe { put(&window, (process.next(), 0), &data, None) };
                }
                window.end_access().unwrap();
                window.end_exposure(true).unwrap();
                assert_eq!(contents(own), data);
            }
        });
    }
}

/// Reads the byte at the start of a rank's memory.
fn get_byte(window: &Window, rank: usize) -> u8 {
    let mut byte = [0];
    let transfer = Transfer {
        opcode: Opcode::Get,
        source: None,
        result: Some(Buffer::whole(Bytes::of_mut(&mut byte))),
        rank,
        displacement: 0,
        target: Layout::bytes(1),
    };
    // SAFETY: the byte outlives the flush.
    unsafe { window.start_transfer(&transfer, None) }.unwrap();
    window.flush(Some(rank)).unwrap();
    byte[0]
}

/// A window in which each rank has 8 bytes of zeros.
fn small_window(process: &Process) -> Arc<Window> {
    window(process, WindowMemory::Allocated(8, 8))
}

fn pass_time(process: &Process, time: Duration) {
    let start = process.transport.now();
    process.wait_until(|| process.transport.now() - start > time);
}

/// Long enough for every idle PE to have polled, and for its requests to have arrived.
const SETTLE: Duration = Duration::from_millis(100);

#[test]
fn creating_and_locking_all_visit_only_the_ranks_that_are_addressed() {
    for nodes in [4, 40, 300] {
        let census = Census::default();
        Job::new(0, nodes).run(|process| {
            let reduce = || _ = (Members::of_team(&process.engine.world).max)([0; _]).unwrap();
            let (reduction, mut made) = (census.measure(process, reduce), None);
            let creation = census.measure(process, || made = Some(small_window(process)));
            assert_eq!((creation.messages, creation.endpoints), (3 * reduction.messages, 0));

            let window = made.unwrap();
            let epoch = |gets| {
                census.measure(process, || {
                    window.lock_all(LockType::Shared).unwrap();
                    (0..gets).for_each(|_| _ = get_byte(&window, process.next()));
                    window.unlock_all().unwrap();
                })
            };
            assert_eq!((epoch(0).all_messages, window.known_ranks()), (0, 1));
            // The lock, the gets and the unlock, and this rank's replies to the previous rank's.
            assert_eq!((epoch(3).messages, window.known_ranks()), (2 * (1 + 3 + 1), 2));
        });
    }
}

/// All ranks ask for rank 0's lock while that rank holds it.
#[test]
fn a_contended_lock_costs_the_same_messages_in_any_job_and_waiting_costs_none() {
    for nodes in [4, 40, 300] {
        let census = Census::default();
        Job::new(1, nodes).run(|process| {
            let window = small_window(process);
            let lock_type = [LockType::Exclusive, LockType::Shared][process.me % 3 % 2];
            let lock = || window.lock(0, lock_type).unwrap();
            if process.me == 0 {
                lock();
            }
            let cost = census.measure(process, || {
                if process.me == 0 {
                    pass_time(process, 3 * SETTLE)
                } else {
                    lock()
                }
                window.unlock(0).unwrap();
            });
            assert!(cost.all_messages <= 15 * (nodes - 1), "{cost:?}");
            assert!(process.me == 0 || cost.messages <= 12 && cost.endpoints <= 5, "{cost:?}");
        });
    }
}

#[test]
fn locks_of_every_kind_exclude_on_and_between_nodes() {
    const ROUNDS: usize = 12;
    for seed in seeds(15) {
        let [readers, writers, writes] = [(); 3].map(|()| AtomicUsize::new(0));
        Job { pes_per_node: 2, ..Job::new(seed, 3) }.run(|process| {
            let window = small_window(process);
            for _ in 0..ROUNDS {
                let kind = fastrand::u8(..3);
                match kind {
                    0 => window.lock(0, LockType::Exclusive),
                    1 => window.lock(0, LockType::Shared),
                    _ => window.lock_all(LockType::Shared),
                }
                .unwrap();
                assert_eq!(get_byte(&window, 0), writes.load(Relaxed) as u8);
                let holders = if kind == 0 { &writers } else { &readers };
                holders.fetch_add(1, Relaxed);
                pass_time(process, Duration::from_micros(fastrand::u64(..100)));
                let held = [&readers, &writers].map(|count| count.load(Relaxed));
                assert!(if kind == 0 { held == [0, 1] } else { held[1] == 0 });
                holders.fetch_sub(1, Relaxed);
                let data = [writes.fetch_add((kind == 0).into(), Relaxed) as u8 + 1];
                if kind == 0 {
                    // SAFETY: the data outlives the epoch.
                    unsafe { put(&window, (0, 0), &data, None) };
                }
                if kind == 2 { window.unlock_all() } else { window.unlock(0) }.unwrap();
            }
            window.close().unwrap();
        });
    }
}

/// Ranks 0 and 1 each hold their own lock, for which a writer is waiting, when they first address each other.
#[test]
fn locks_of_all_do_not_deadlock_behind_waiting_writers() {
    for seed in seeds(5) {
        let census = Census::default();
        Job::new(seed, 4).run(|process| {
            let window = small_window(process);
            if process.me < 2 {
                window.lock_all(LockType::Shared).unwrap();
                census.barrier(process);
                pass_time(process, SETTLE);
                assert_eq!(get_byte(&window, 1 - process.me), 0);
                pass_time(process, SETTLE);
                window.unlock_all().unwrap();
            } else {
                census.barrier(process);
                window.lock(process.me - 2, LockType::Exclusive).unwrap();
                // SAFETY: the data is a constant.
                unsafe { put(&window, (process.me - 2, 0), &[1], None) };
                window.unlock(process.me - 2).unwrap();
            }
        });
    }
}

/// The readers' epochs overlap, so that rank 0's lock is never free unless they make way.
#[test]
fn locks_of_all_that_poll_do_not_starve_a_writer() {
    const HOLD: Duration = Duration::from_millis(30);
    for seed in seeds(5) {
        let is_waiting = AtomicBool::new(false);
        Job::new(seed, 6).run(|process| {
            let window = small_window(process);
            if process.me == 1 {
                pass_time(process, 2 * SETTLE);
                is_waiting.store(true, Relaxed);
                window.lock(0, LockType::Exclusive).unwrap();
                // SAFETY: the data is a constant.
                unsafe { put(&window, (0, 0), &[1], None) };
                window.unlock(0).unwrap();
            } else if process.me > 1 {
                let (mut flag, mut epochs) = (0, 0);
                while flag == 0 {
                    epochs += usize::from(is_waiting.load(Relaxed));
                    assert!(epochs <= 3);
                    window.lock_all(LockType::Shared).unwrap();
                    flag = get_byte(&window, 0);
                    pass_time(process, HOLD * process.me as u32);
                    window.unlock_all().unwrap();
                }
            }
        });
    }
}

#[test]
fn a_rank_is_asked_for_its_length_once_and_only_if_the_lengths_differ() {
    for step in [0, 8] {
        let census = Census::default();
        Job::new(0, 3).run(|process| {
            let window = window(process, WindowMemory::Allocated(8 + step * process.me, 8));
            let cost = census.measure(process, || {
                for _ in 0..2 {
                    let found = window.len_and_unit(process.next()).unwrap();
                    assert_eq!(found, (8 + step * process.next(), 1));
                }
            });
            assert_eq!(cost.messages, if step == 0 { 0 } else { 2 });
        });
    }
}
