//! Windows of every flavour use RMA, and take their keys back.

use super::{Job, Process, contents, seeds};
use crate::engine::Engine;
use crate::error::Result;
use crate::kernel::accumulate::{Opcode, kernel};
use crate::kernel::bytes::Bytes;
use crate::team::tag::Kind;
use crate::transport::simulated::Fabric;
use crate::window::{
    Buffer, ExchangeWords, Layout, LockType, Transfer, Window, WindowMemory, WindowRegistry,
};
use std::sync::Arc;

/// Makes a window. Its engine is never dropped.
fn window(process: &Process, memory: WindowMemory) -> Arc<Window> {
    let engine: &'static Engine = Box::leak(Box::new(process.engine.clone()));
    let gather = |mine: ExchangeWords| -> Result<Vec<ExchangeWords>> {
        let of_rank = |rank| {
            let words = mine.map(|word| if rank == process.me { word as u64 } else { 0 });
            let all = engine
                .world
                .combine(Kind::Init, words, |a, b| std::array::from_fn(|i| a[i] | b[i]));
            all.map(|words| words.map(|word| word as usize))
        };
        (0..process.size).map(of_rank).collect()
    };
    let registry = WindowRegistry::start(engine, kernel, || {}).unwrap();
    Window::create(registry, (process.me, process.size), &gather, Ok((memory, 1))).unwrap()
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
    let (source, target) = (Some(Buffer::whole(Bytes::of(data))), Layout::bytes(data.len()));
    let transfer = Transfer {
        opcode: Opcode::Put,
        source,
        result: None,
        rank,
        displacement: displacement as isize,
        target,
    };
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
