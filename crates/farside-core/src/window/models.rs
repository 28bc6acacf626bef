//! Loom models of the windows' epochs. They run the functions that a window calls on one node.
//!
//! `Plain` stands for window memory, which transfers copy with ordinary loads and stores: loom
//! fails a model in which two accesses to it are not ordered.

use super::control::{ControlWord, WordUpdate};
use super::lock::{ControlWords, LockType, RankLock};
use super::stripes::Stripes;
use super::sync::{self, EpochCounts};
use crate::error::Result;
use crate::models::pause;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::AtomicU64;
use loom::cell::Cell as Plain;
use std::collections::BTreeMap;
use std::sync::Arc;

/// One rank's side of a window.
struct Side {
    /// The words of the control block that the models use, by index. A whole block would be slow.
    control: BTreeMap<usize, AtomicU64>,
    memory: [Plain<u64>; 3],
}

// SAFETY: loom runs one thread at a time, and reports the races that would make this unsound.
unsafe impl Sync for Side {}

impl Side {
    fn new(size: usize) -> Self {
        let words = [
            ControlWord::LOCK_STATE,
            ControlWord::LOCK_WAKEUPS,
            ControlWord::lock_tail(0),
            ControlWord::lock_tail(1),
            ControlWord::lock_entry(0),
            ControlWord::spinlock(0),
            ControlWord::spinlock(1),
            ControlWord::COMPLETIONS,
        ]
        .into_iter()
        .chain([ControlWord::round(0), ControlWord::round(1), ControlWord::counter(0, size)])
        .chain((0..size).map(ControlWord::posts));
        let control = words.map(|word| (word.0, AtomicU64::new(0))).collect();
        Self { control, memory: Default::default() }
    }
}

struct Rank {
    sides: Arc<Vec<Side>>,
    rank: usize,
}

/// A window's waits poll, and nothing notifies them.
impl Wait for Rank {
    fn soon(&self, _: impl FnMut() -> bool) -> bool {
        false
    }

    fn eventually(&self, _: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        let mut pause = pause();
        while !ready() {
            pause();
        }
        Ok(())
    }

    fn notify_own(&self) {}

    fn notify_turn(&self, _: u32) {}
}

impl ControlWords for &Rank {
    fn rank(&self) -> usize {
        self.rank
    }

    fn own(&self, word: ControlWord) -> &AtomicU64 {
        self.word(self.rank, word)
    }

    fn fetch(&self, rank: usize, word: ControlWord, update: WordUpdate) -> u64 {
        update.apply(self.word(rank, word))
    }

    fn signal(&self, rank: usize, word: ControlWord, update: WordUpdate) {
        self.fetch(rank, word, update);
    }
}

impl Rank {
    fn size(&self) -> usize {
        self.sides.len()
    }

    fn memory(&self, rank: usize) -> &[Plain<u64>; 3] {
        &self.sides[rank].memory
    }

    fn word(&self, rank: usize, word: ControlWord) -> &AtomicU64 {
        &self.sides[rank].control[&word.0]
    }

    fn increment(&self, rank: usize, word: ControlWord) {
        self.signal(rank, word, WordUpdate::Add(1));
    }

    fn await_word(&self, (word, threshold): (ControlWord, u64)) {
        sync::await_count(self.word(self.rank, word), threshold, self).unwrap();
    }

    /// Runs `work` on rank 0's memory, under that rank's lock.
    fn with_lock(&self, lock: LockType, work: impl FnOnce(&[Plain<u64>; 3])) {
        let rank_lock = RankLock { words: self, target: 0 };
        rank_lock.acquire(lock, self).unwrap();
        work(self.memory(0));
        rank_lock.release(lock as u8);
    }

    /// Reads rank 0's memory under a late lock.
    fn read_late(&self) {
        let rank_lock = RankLock { words: self, target: 0 };
        rank_lock.acquire_late(self).unwrap();
        assert!(self.memory(0)[0].get() < self.size() as u64);
        rank_lock.release(LockType::Shared as u8);
    }

    fn fence(&self, count: u64) {
        sync::barrier(
            (self.rank, self.size()),
            (ControlWord::round, count),
            |rank, word, update| self.signal(rank, word, update),
            |word| self.word(self.rank, word),
            self,
        )
        .unwrap();
    }
}

/// Runs `program` on `size` ranks, in every schedule with up to `preemptions`. Rank 0's first word
/// of memory must then hold `expected`.
fn model(size: usize, preemptions: usize, program: fn(&Rank), expected: u64) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        let sides = Arc::new((0..size).map(|_| Side::new(size)).collect::<Vec<_>>());
        let rank = |rank| Rank { sides: sides.clone(), rank };
        let others: Vec<_> =
            (1..size).map(rank).map(|rank| loom::thread::spawn(move || program(&rank))).collect();
        program(&rank(0));
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(sides[0].memory[0].get(), expected);
        assert_eq!(WordUpdate::Add(0).apply(rank(0).word(0, ControlWord::LOCK_STATE)), 0);
    });
}

fn add_one(memory: &[Plain<u64>; 3]) {
    memory[0].set(memory[0].get() + 1);
}

#[test]
fn exclusive_locks_exclude_each_other_and_publish_writes() {
    let twice = |rank: &Rank| (0..2).for_each(|_| rank.with_lock(LockType::Exclusive, add_one));
    model(2, 4, twice, 4);
    model(3, 3, |rank| rank.with_lock(LockType::Exclusive, add_one), 3);
}

#[test]
fn shared_locks_exclude_an_exclusive_lock() {
    let program = |rank: &Rank| match rank.rank {
        0 => rank.with_lock(LockType::Exclusive, add_one),
        _ => rank.with_lock(LockType::Shared, |memory| assert!(memory[0].get() <= 1)),
    };
    model(2, 4, program, 1);
    model(3, 3, program, 1);
}

#[test]
fn late_locks_exclude_exclusive_locks() {
    fn program<const WRITERS: usize>(rank: &Rank) {
        if rank.rank < WRITERS {
            rank.with_lock(LockType::Exclusive, add_one)
        } else {
            rank.read_late()
        }
    }
    model(3, 3, program::<1>, 1);
    model(3, 3, program::<2>, 2);
}

/// The barrier ends only if both ranks hold the lock at once.
#[test]
fn shared_locks_admit_each_other() {
    model(2, 4, |rank| rank.with_lock(LockType::Shared, |_| rank.fence(1)), 0);
}

/// It also shows that the models can fail.
#[test]
#[should_panic(expected = "Causality violation")]
fn writes_under_shared_locks_race() {
    model(2, 4, |rank| rank.with_lock(LockType::Shared, add_one), 2);
}

/// Rank 0 is the target of all others, and writes its own memory between the epochs.
fn post_start_complete_wait(rank: &Rank, epochs: u64) {
    let mut counts = EpochCounts::default();
    let origins: Vec<_> = (1..rank.size()).collect();
    let memory = rank.memory(0);
    for epoch in 1..=epochs {
        if rank.rank == 0 {
            memory[0].set(epoch);
            counts.post(0, &origins, |origin, word| rank.increment(origin, word));
            rank.await_word(counts.wait());
            assert!(origins.iter().all(|&origin| memory[origin].get() == epoch));
        } else {
            rank.await_word(counts.start(0));
            memory[rank.rank].set(memory[0].get());
            EpochCounts::complete(0, |target, word| rank.increment(target, word));
        }
    }
}

#[test]
fn a_start_sees_writes_before_the_post_and_a_wait_sees_every_origins_puts() {
    model(2, 4, |rank| post_start_complete_wait(rank, 2), 2);
    model(3, 3, |rank| post_start_complete_wait(rank, 1), 1);
}

/// Every rank puts `value` to every rank, and after a fence reads what it has received.
fn put_to_all(rank: &Rank, value: u64, fence: u64) {
    (0..rank.size()).for_each(|target| rank.memory(target)[rank.rank].set(value));
    rank.fence(fence);
    assert!(rank.memory(rank.rank)[..rank.size()].iter().all(|word| word.get() == value));
}

#[test]
fn a_fence_orders_puts_before_reads_and_reads_before_the_next_puts() {
    let twice = |rank: &Rank| {
        put_to_all(rank, 1, 1);
        rank.fence(2);
        put_to_all(rank, 2, 3);
    };
    model(2, 3, twice, 2);
    model(3, 1, |rank| put_to_all(rank, 1, 1), 1);
}

/// The other ranks put to rank 0 and notify it. It reads once `receive` has counted them all.
fn notify_rank_0(rank: &Rank, receive: impl FnOnce(ControlWord, u64)) {
    let counter = ControlWord::counter(0, rank.size());
    if rank.rank == 0 {
        receive(counter, rank.size() as u64 - 1);
        assert!(rank.memory(0)[1..rank.size()].iter().all(|word| word.get() == 7));
    } else {
        rank.memory(0)[rank.rank].set(7);
        rank.increment(0, counter);
    }
}

#[test]
fn an_awaited_notification_brings_the_put_of_every_origin_that_it_counts() {
    model(3, 3, |rank| notify_rank_0(rank, |counter, all| rank.await_word((counter, all))), 0);
}

#[test]
fn a_polled_notification_brings_its_put_and_a_reset_loses_none() {
    fn poll(rank: &Rank, resets: bool) {
        notify_rank_0(rank, |counter, all| {
            let mut seen = 0;
            let has_all = || {
                let count = sync::read_counter(rank.word(0, counter), resets);
                seen = if resets { seen + count } else { count };
                seen == all
            };
            rank.until(Awaited::Anyone, has_all).unwrap();
        });
    }
    model(3, 3, |rank| poll(rank, false), 0);
    model(3, 3, |rank| poll(rank, true), 0);
}

/// Rank 1's bytes lie in two stripes, and the others' in the second of those.
#[test]
fn accumulates_under_the_spinlocks_are_atomic() {
    fn accumulate(rank: &Rank) {
        let stripes = if rank.rank == 1 { Stripes::of(4088, 16) } else { Stripes::of(4096, 8) };
        let spinlock = |stripe| rank.word(0, ControlWord::spinlock(stripe));
        stripes.locked(spinlock, pause(), || add_one(rank.memory(0)));
    }
    model(2, 4, |rank| (0..2).for_each(|_| accumulate(rank)), 4);
    model(3, 3, accumulate, 3);
}
