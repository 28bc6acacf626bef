//! Every kind of region is reached by the one protocol: symmetric memory, device memory and windows.

use super::{Ending, Job, Process, contents, seeds};
use crate::context::route::Routed;
use crate::engine::Engine;
use crate::error::Result;
use crate::kernel::accumulate::{Opcode, kernel};
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::Offset;
use crate::memory::regions::{Region, RegionId, VectorOp};
use crate::pe::Pe;
use crate::sync::lock;
use crate::team::tag::Kind;
use crate::transport::shm::{Get, Put, Signal};
use crate::window::{
    Buffer, ExchangeWords, Layout, LockType, Transfer, Window, WindowMemory, WindowRegistry,
};
use std::sync::{Arc, Mutex};

#[test]
fn a_transfer_may_cross_segments_and_follow_the_growth_of_the_heap() {
    const LEN: usize = 3 << 20;
    for seed in seeds(3) {
        let traffic = Job::new(seed, 2).run(|process| {
            for (round, len) in [(1, LEN), (2, 62 << 20)] {
                let block = process.allocate(len).part(len - LEN, LEN);
                let data: Vec<u8> = (0..LEN).map(|index| (index % 251) as u8 + round).collect();
                process.perform(Put(Bytes::of(&data)), block, process.next());
                process.barrier();
                let mut back = vec![0; LEN];
                process.perform(Get(Bytes::of_mut(&mut back)), block.readable(), process.next());
                assert!(back == data && contents(block.local()) == data);
            }
        });
        assert_eq!(traffic[0].registrations, 3);
    }
}

/// Memory that the CPU cannot address, as a GPU's.
struct Opaque(Mutex<Vec<u8>>);

impl Region for Opaque {
    fn part_at(&self, _: u64) -> Option<(u64, Bytes<'_, Write>)> {
        None
    }

    fn apply(&self, op: VectorOp, len: usize, reply: Option<Bytes<Write>>) -> Option<()> {
        let (mut memory, skip) =
            (lock(&self.0), (op.runs[0].start as u64 - Offset::DEVICE.0) as usize);
        let bytes = Bytes::of_mut(memory.get_mut(skip..skip + len)?);
        match reply {
            Some(reply) => reply.copy_from(bytes),
            None => bytes.copy_from(op.data),
        }
        Some(())
    }
}

#[test]
fn a_region_with_no_key_gets_records_at_any_length_and_a_signal_follows_them() {
    const LEN: usize = 700_000;
    for seed in seeds(12) {
        let traffic = Job::new(seed, 2).run(|process| {
            let device = Arc::new(Opaque(vec![0; LEN].into()));
            process.engine.regions.set(RegionId::DEVICE, device.clone());
            let (flag, target) =
                (process.allocate(8), process.route().off_node(Offset::DEVICE, Pe(process.next())));
            for (round, len) in (1..).zip([8, 2000, LEN]) {
                let (data, mut back) = (vec![round as u8; len], vec![0u8; len]);
                target.put_signal(Bytes::of(&data), flag.offset(), Signal::Add(1));
                process.await_word(flag, round);
                assert!(lock(&device.0)[..len] == data);
                Get(Bytes::of_mut(&mut back)).send(target);
                assert!(back == data);
                process.barrier();
            }
        });
        assert_eq!(traffic[0].puts + traffic[0].gets, 0);
    }
}

#[test]
fn a_record_outside_symmetric_memory_ends_its_target() {
    let ends = Job::new(0, 2).try_run(|process| {
        if process.me == 0 {
            Put(Bytes::of(&[1u8; 8])).send(process.route().off_node(Offset(1 << 40), Pe(1)));
        }
    });
    assert!(matches!(&ends[1].0, Ending::Failed(message) if message.contains("out of bounds")));
}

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
            window.start(vec![next]).unwrap();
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
