//! Loom models of the protocols. They run the real code, on every interleaving and every
//! weak-memory outcome that loom explores, so they also cover CPUs that reorder more than x86 does.
//!
//! `Plain` stands for memory that PEs copy with ordinary loads and stores: loom fails a model in
//! which two accesses to it are not ordered. A lost wake-up shows as a deadlock.
//!
//! The agent and the GPU's ring of requests have their models in their own modules.

use crate::context::watch;
use crate::error::{Error, Result};
use crate::lock::Lock;
use crate::lock::queued::{Copies, QueuedLock};
use crate::pe::PeSet;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::Ordering::*;
use crate::sync::atomic::{AtomicU32, AtomicU64};
use crate::sync::event_count::EventCount;
use crate::sync::shared_copy::SharedCopy;
use crate::team::counters::{self, COUNTERS};
use crate::team::rounds::{self, Member, RoundCounters};
use crate::team::sync_slots::SyncSlots;
use crate::team::tag::{Kind, Tag};
use crate::transport::shm::{self, Signal};
use loom::cell::Cell as Plain;
use std::sync::Arc;
use std::time::Duration;

/// The shared memory of a model.
#[derive(Default)]
struct Node {
    event_counts: [EventCount; 3],
    sync_slots: [SyncSlots; 3],
    counters: [[AtomicU64; COUNTERS]; 3],
    words: [AtomicU64; 2],
    lock: [AtomicU32; 2],
    tail: AtomicU32,
    entries: [AtomicU32; 3],
    shared_copy: SharedCopy,
    data: [Plain<u64>; 3],
}

// SAFETY: loom runs one thread at a time, and reports the races that would make this unsound.
unsafe impl Sync for Node {}

struct Pe {
    node: Arc<Node>,
    rank: usize,
    size: usize,
    pe_set: PeSet,
    progress: RoundCounters,
}

/// What one wait does between two polls. Loom could let two polling threads take turns for ever, so
/// once a wait has polled a few times, loom finishes the schedule without branching from it. It
/// still detects races in the rest. A wait that blocked would add ordering, and so hide races.
pub fn pause() -> impl FnMut() {
    let mut polls = 0;
    move || {
        polls += 1;
        if polls == 3 {
            loom::skip_branch();
        }
        loom::thread::yield_now();
    }
}

/// A model's PE never spins first, so every wait that is not over at once uses the event counts.
impl Wait for Pe {
    fn soon(&self, mut ready: impl FnMut() -> bool) -> bool {
        ready()
    }

    fn eventually(&self, awaited: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        let event_count = match awaited {
            Awaited::Peer(pe) => &self.node.event_counts[pe.0],
            Awaited::Turn(ticket) => &self.node.event_counts[ticket as usize % self.size],
            Awaited::Message | Awaited::Anyone | Awaited::Flag => {
                let mut pause = pause();
                while !ready() {
                    pause();
                }
                return Ok(());
            }
        };
        while !event_count.sleep_unless(&mut *ready, Duration::MAX) {}
        Ok(())
    }

    fn notify_own(&self) {
        self.node.event_counts[self.rank].notify();
    }

    fn notify_turn(&self, ticket: u32) {
        self.node.event_counts[ticket as usize % self.size].notify();
    }
}

impl Member for Pe {
    fn pe_set(&self) -> &PeSet {
        &self.pe_set
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn sync_slots(&self, rank: usize) -> &SyncSlots {
        &self.node.sync_slots[rank]
    }

    fn progress(&self) -> &RoundCounters {
        &self.progress
    }

    fn waiter(&self) -> &impl Wait {
        self
    }
}

/// One PE's view of a queued lock. Several threads may have the same one.
struct LockCopies<'a>(&'a Node, usize);

impl LockCopies<'_> {
    fn exchange_tail(&self, from: u32, to: u32) -> u32 {
        self.0.tail.compare_exchange(from, to, AcqRel, Acquire).unwrap_or_else(|found| found)
    }
}

impl Copies for LockCopies<'_> {
    fn me(&self) -> crate::pe::Pe {
        crate::pe::Pe(self.1)
    }

    fn entry(&self) -> &AtomicU32 {
        &self.0.entries[self.1]
    }

    fn swap_tail(&self, id: u32) -> u32 {
        self.0.tail.swap(id, AcqRel)
    }

    fn clear_tail(&self, id: u32) -> u32 {
        self.exchange_tail(id, 0)
    }

    fn claim_tail(&self, id: u32) -> u32 {
        self.exchange_tail(0, id)
    }

    fn set_bits(&self, pe: crate::pe::Pe, bits: u32, _: bool) {
        self.0.entries[pe.0].fetch_or(bits, AcqRel);
    }
}

impl Pe {
    fn lock(&self) -> Lock<'_> {
        Lock { address: 0, next: &self.node.lock[0], serving: &self.node.lock[1] }
    }

    fn wait_for(&self, word: usize, value: u64) -> u64 {
        let load = || self.node.words[word].load(Acquire);
        watch::wait_until(self, load, |seen| seen >= value).unwrap()
    }

    /// Writes this PE's data, and after a `barrier` reads everyone's.
    fn write_then_read_all(&self, value: u64, barrier: impl Fn()) {
        self.node.data[self.rank].set(value);
        barrier();
        assert!(self.node.data[..self.size].iter().all(|data| data.get() == value));
    }
}

/// Runs `program` on `size` PEs, in every schedule with up to `preemptions`, and then runs `check`.
fn model(size: usize, preemptions: usize, program: fn(&Pe), check: fn(&Node)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        let node = Arc::new(Node::default());
        let pe = |rank| Pe {
            node: node.clone(),
            rank,
            size,
            pe_set: PeSet::world(size),
            progress: RoundCounters::default(),
        };
        let others: Vec<_> =
            (1..size).map(pe).map(|pe| loom::thread::spawn(move || program(&pe))).collect();
        program(&pe(0));
        for other in others {
            other.join().unwrap();
        }
        check(&node);
    });
}

#[test]
fn an_event_count_wakes_every_sleeper_with_several_notifiers() {
    let program = |pe: &Pe| {
        let (event_count, words) = (&pe.node.event_counts[0], &pe.node.words);
        // PE 0 wakes PE 1, which wakes PE 2; the first notification may wake both.
        if pe.rank > 0 {
            while !event_count.sleep_unless(|| words[pe.rank - 1].load(Relaxed) == 1, Duration::MAX)
            {
            }
        }
        if pe.rank < 2 {
            words[pe.rank].store(1, Relaxed);
            event_count.notify();
        }
    };
    model(3, 3, program, |node| assert_eq!(node.words[1].load(Relaxed), 1));
}

#[test]
fn a_barrier_orders_writes_before_reads_and_reads_before_the_next_writes() {
    let program = |pe: &Pe| {
        let barrier = || rounds::barrier(pe, Kind::Barrier.into()).unwrap();
        pe.write_then_read_all(1, barrier);
        barrier();
        pe.node.data[pe.rank].set(2);
    };
    model(2, 4, program, |_| {});
}

#[test]
fn an_exchange_of_two_levels_reaches_pes_that_are_not_read_directly() {
    let program = |pe: &Pe| {
        pe.write_then_read_all(1, || {
            let (mut total, mut below) = ([1 << pe.rank], 0);
            let add = |left: &mut [u64; 1], right: &[u64; 1]| left[0] += right[0];
            rounds::exchange(pe, Kind::InclusiveScan.into(), &mut total, 1, add, |part| {
                below += part[0]
            })
            .unwrap();
            assert_eq!((total, below), ([7], (1 << pe.rank) - 1));
        });
    };
    model(3, 2, program, |_| {});
}

#[test]
fn a_root_that_runs_ahead_never_overwrites_an_unread_entry() {
    let program = |pe: &Pe| {
        for value in 1..=6 {
            let mut words = [if pe.rank == 0 { value } else { 0 }];
            rounds::broadcast(pe, Kind::Broadcast.into(), 0, &mut words).unwrap();
            assert_eq!(words, [value]);
        }
    };
    model(2, 2, program, |_| {});
}

#[test]
fn a_root_may_reuse_its_source_after_the_reports() {
    let program = |pe: &Pe| {
        for value in 1..=3 {
            let (tag, source) = (Kind::Broadcast.into(), &pe.node.data[0]);
            if pe.rank == 0 {
                source.set(value);
            }
            rounds::broadcast(pe, tag, 0, &mut []).unwrap();
            assert_eq!(source.get(), value);
            rounds::report(pe, tag, 0).unwrap();
        }
    };
    model(2, 2, program, |_| {});
}

#[test]
fn sync_slots_can_be_wiped_as_soon_as_their_owner_has_left() {
    let program = |pe: &Pe| {
        rounds::leave(pe).unwrap();
        pe.sync_slots(pe.rank).wipe();
    };
    model(2, 3, program, |_| {});
}

#[test]
fn retired_sync_slots_are_wiped_only_after_their_last_reader() {
    let program = |pe: &Pe| {
        pe.write_then_read_all(1, || rounds::barrier(pe, Kind::Barrier.into()).unwrap());
        rounds::retire(pe);
        if pe.sync_slots(pe.rank).have_all_left(pe.size) {
            pe.sync_slots(pe.rank).wipe();
            pe.node.data[pe.rank].set(2);
        }
    };
    model(2, 3, program, |_| {});
}

#[test]
fn pes_out_of_step_all_get_an_error_and_none_hangs() {
    let program = |pe: &Pe| {
        let error = rounds::barrier(pe, Tag::new(Kind::Reduce, pe.rank.min(1))).unwrap_err();
        assert!(matches!(error, Error::OutOfStep { .. } | Error::TeamBroken(_)));
    };
    model(3, 2, program, |_| {});
}

#[test]
fn counters_survive_immediate_reuse_and_end_at_zero() {
    fn barrier(pe: &Pe) {
        counters::barrier(pe.pe_set(), pe.rank, pe, |rank, k| &pe.node.counters[rank][k]).unwrap();
    }
    let all_zero =
        |node: &Node| assert!(node.counters.as_flattened().iter().all(|c| c.load(Relaxed) == 0));
    let twice = |pe: &Pe| {
        pe.write_then_read_all(1, || barrier(pe));
        barrier(pe);
        pe.node.data[pe.rank].set(2);
    };
    model(2, 3, twice, all_zero);
    model(3, 1, |pe| pe.write_then_read_all(1, || barrier(pe)), all_zero);
}

#[test]
fn a_lock_excludes_and_passes_writes_on() {
    let program = |pe: &Pe| {
        if pe.rank != 0 || !pe.lock().try_acquire() {
            pe.lock().acquire(pe).unwrap();
        }
        pe.node.data[0].set(pe.node.data[0].get() + 1);
        pe.lock().release(pe).unwrap();
    };
    model(3, 3, program, |node| assert_eq!(node.data[0].get(), 3));
}

/// Adds 1 to the data under the queued lock, as a thread of PE `owner`.
fn add_under_queued_lock(pe: &Pe, owner: usize) {
    let lock = QueuedLock(LockCopies(&pe.node, owner));
    if pe.rank != 0 || !lock.try_acquire() {
        lock.acquire(pe).unwrap();
    }
    assert!(lock.is_held());
    pe.node.data[0].set(pe.node.data[0].get() + 1);
    lock.release(pe).unwrap();
}

#[test]
fn a_queued_lock_excludes_pes_and_threads_and_ends_as_zero() {
    fn check<const TOTAL: u64>(node: &Node) {
        assert_eq!(node.data[0].get(), TOTAL);
        assert!(node.entries.iter().chain([&node.tail]).all(|half| half.load(Relaxed) == 0));
    }
    model(2, 2, |pe| (0..2).for_each(|_| add_under_queued_lock(pe, pe.rank)), check::<4>);
    model(3, 2, |pe| add_under_queued_lock(pe, pe.rank), check::<3>);
    model(3, 2, |pe| add_under_queued_lock(pe, pe.rank / 2), check::<3>);
}

#[test]
fn a_signal_brings_the_payload_of_every_sender_that_it_counts() {
    let program = |pe: &Pe| {
        if pe.rank == 0 {
            assert_eq!(pe.wait_for(0, 2), 2);
            assert_eq!([pe.node.data[1].get(), pe.node.data[2].get()], [7, 7]);
        } else {
            pe.node.data[pe.rank].set(7);
            Signal::Add(1).send_after_payload(&pe.node.words[0]);
        }
    };
    model(3, 4, program, |_| {});
}

#[test]
fn a_shared_copy_is_complete_when_it_returns_whether_a_helper_comes_late_or_fails() {
    let program = |pe: &Pe| {
        let Node { shared_copy, data, .. } = &*pe.node;
        if pe.rank == 1 {
            shared_copy
                .help(|[value, ..], piece| (value == 2).then(|| data[piece as usize].set(value)));
            shared_copy
                .help(|[value, ..], piece| (value > 0).then(|| data[piece as usize].set(value)));
            return;
        }
        let is_helper_there = || {
            loom::thread::yield_now();
            true
        };
        for value in 1..=2 {
            assert!(shared_copy.run(
                [value; _],
                2,
                |piece| data[piece as usize].set(value),
                is_helper_there
            ));
            assert_eq!([data[0].get(), data[1].get()], [value; 2]);
        }
    };
    model(2, 3, program, |_| {});
}

/// PE 0 puts to PE 2, calls `order`, and signals PE 1; PE 1 signals PE 2, which reads.
fn through_a_third_pe(pe: &Pe, order: fn()) {
    if pe.rank == 0 {
        pe.node.data[2].set(7);
    } else {
        pe.wait_for(pe.rank - 1, 1);
    }
    if pe.rank == 2 {
        assert_eq!(pe.node.data[2].get(), 7);
    } else {
        order();
        Signal::Set(1).send_bare(&pe.node.words[pe.rank]);
    }
}

#[test]
fn a_fence_or_a_quiet_orders_a_put_before_a_bare_signal() {
    model(3, 4, |pe| through_a_third_pe(pe, shm::order_writes), |_| {});
    model(3, 4, |pe| through_a_third_pe(pe, shm::complete_writes), |_| {});
}

/// This also shows that the models can fail.
#[test]
#[should_panic(expected = "Causality violation")]
fn a_bare_signal_orders_nothing() {
    model(3, 4, |pe| through_a_third_pe(pe, || {}), |_| {});
}
