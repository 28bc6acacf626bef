//! A rank's reader-writer lock. A waiter reads only its own memory, so taking the lock costs the same
//! few messages however many ranks want it.
//!
//! The lock's *state* is one word of the rank's control block. An uncontended lock or unlock is one
//! atomic on it. A rank that has to wait joins a [queue](crate::lock::queue), and only the head of
//! the queue competes for the state. The head's rank is in the state, which sends newcomers to the
//! queue too, and tells the last holder whom to wake.
//!
//! `MPI_Win_lock_all` takes some of its locks late, when it already holds others. Those must not wait
//! behind a writer that is itself waiting, because that writer may be waiting for another such epoch,
//! and that epoch for this one. So a late lock waits only for a writer that holds the lock, in a
//! second queue.
//!
//! Invariant: [`WRITER`] is set only by a compare-and-swap that finds no reader, and a reader goes
//! ahead only once it has been counted and has then seen no writer.

use super::control::{ControlWord, WordUpdate};
use super::sync::await_count;
use crate::error::Result;
use crate::limits::MAX_JOB;
use crate::lock::queue::Member;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::{AtomicU64, Ordering::*};

/// How a rank is locked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LockType {
    /// Other ranks may hold shared locks at the same time.
    Shared = 1,
    /// No other rank holds a lock at the same time.
    Exclusive,
    /// The program asserts that no lock conflicts (`MPI_MODE_NOCHECK`), so none is taken.
    Unchecked,
}

/// From its low bits up, the state has three fields of this width and then [`WRITER`]. The fields
/// are the count of readers, and for each [`Queue`] the rank of its head plus 1, or 0.
const FIELD_BITS: u32 = 21;
const FIELD: u64 = (1 << FIELD_BITS) - 1;
const READER: u64 = 1;
const WRITER: u64 = 1 << (3 * FIELD_BITS);

const _: () = assert!(MAX_JOB as u64 <= FIELD);

/// The bits of a queue entry, above the id of the successor.
const PROMOTED: u64 = 1 << 32;
const IN_USE: u64 = 1 << 33;

#[derive(Clone, Copy)]
enum Queue {
    /// Readers and writers, in order of arrival.
    Ordinary,
    /// Late readers. They are counted in the state while they wait.
    Late,
}

impl Queue {
    fn tail(self) -> ControlWord {
        ControlWord::lock_tail(self as usize)
    }

    fn shift(self) -> u32 {
        FIELD_BITS * (1 + self as u32)
    }

    /// The rank of the head in `state`.
    #[inline(always)]
    fn head(self, state: u64) -> Option<usize> {
        ((state >> self.shift() & FIELD) as usize).checked_sub(1)
    }

    /// What the state holds for a head that has this id, which may be 0 for none.
    fn field(self, id: u32) -> u64 {
        if id == 0 { 0 } else { (entry_of(id).0 as u64 + 1) << self.shift() }
    }
}

/// The rank of the queue's member `id`, and the word that is its entry.
fn entry_of(id: u32) -> (usize, ControlWord) {
    let index = id as usize - 1;
    (index / ControlWord::LOCK_ENTRIES, ControlWord::lock_entry(index % ControlWord::LOCK_ENTRIES))
}

/// The control words of a window's ranks, as one rank reaches them.
pub trait ControlWords {
    /// This rank.
    fn rank(&self) -> usize;
    /// A word of this rank.
    fn own(&self, word: ControlWord) -> &AtomicU64;
    /// Updates a word of `rank`, and returns its old value.
    fn fetch(&self, rank: usize, word: ControlWord, update: WordUpdate) -> u64;
    /// Updates a word of `rank`, and does not wait.
    fn signal(&self, rank: usize, word: ControlWord, update: WordUpdate);
}

/// The lock of the rank `target`.
pub struct RankLock<C> {
    pub words: C,
    pub target: usize,
}

/// The update of the state that releases a lock, which is a [`LockType`]. An unchecked lock has none.
#[inline(always)]
pub fn release_of(lock: u8) -> Option<WordUpdate> {
    let held = [0, READER, WRITER, 0][usize::from(lock) % 4];
    (held != 0).then_some(WordUpdate::Add(held.wrapping_neg()))
}

impl<C: ControlWords> RankLock<C> {
    #[inline(always)]
    fn update(&self, update: WordUpdate) -> u64 {
        self.words.fetch(self.target, ControlWord::LOCK_STATE, update)
    }

    /// Waits for the lock.
    #[inline(always)]
    pub fn acquire(&self, lock: LockType, waiter: &impl Wait) -> Result<()> {
        match lock {
            LockType::Exclusive if self.update(WordUpdate::CompareSwap(0, WRITER)) != 0 => {
                self.wait_in(Queue::Ordinary, lock, waiter)
            }
            LockType::Shared => {
                let state = self.update(WordUpdate::Add(READER));
                if state & WRITER == 0 && Queue::Ordinary.head(state).is_none() {
                    return Ok(());
                }
                self.release(lock as u8);
                self.wait_in(Queue::Ordinary, lock, waiter)
            }
            _ => Ok(()),
        }
    }

    /// Waits for a late shared lock. Returns whether it has overtaken a waiting rank.
    pub fn acquire_late(&self, waiter: &impl Wait) -> Result<bool> {
        let state = self.update(WordUpdate::Add(READER));
        if state & WRITER != 0 {
            self.wait_in(Queue::Late, LockType::Shared, waiter)?;
        }
        Ok(Queue::Ordinary.head(state).is_some())
    }

    /// Releases a lock, which is a [`LockType`].
    #[inline(always)]
    pub fn release(&self, lock: u8) {
        if let Some(update) = release_of(lock) {
            self.wake_heads(lock, self.update(update));
        }
    }

    /// Wakes the heads that may go ahead, now that the release of `lock` has found `state`.
    #[inline(always)]
    pub fn wake_heads(&self, lock: u8, state: u64) {
        let wake = |queue: Queue| {
            if let Some(rank) = queue.head(state) {
                self.words.signal(rank, ControlWord::LOCK_WAKEUPS, WordUpdate::Add(1));
            }
        };
        if lock == LockType::Exclusive as u8 {
            wake(Queue::Late);
            wake(Queue::Ordinary);
        } else if state & (WRITER | FIELD) == READER {
            wake(Queue::Ordinary);
        }
    }

    /// Takes the lock at the head of `queue`, and passes the head's field on.
    #[cold]
    fn wait_in(&self, queue: Queue, lock: LockType, waiter: &impl Wait) -> Result<()> {
        let member = Waiting::new(self, queue, waiter)?;
        let mine = queue.field(member.id);
        // A predecessor has put this rank in the state already.
        let field = if member.join(waiter)? { 0 } else { mine };
        let count =
            if let (Queue::Ordinary, LockType::Shared) = (queue, lock) { READER } else { 0 };
        if field + count != 0 {
            self.update(WordUpdate::Add(field + count));
        }
        // All of this rank's heads share the count of wake-ups, so a wake-up may be for another.
        let wakeups = self.words.own(ControlWord::LOCK_WAKEUPS);
        let next = loop {
            let seen = wakeups.load(Acquire); // Pairs with the signal in `wake_heads`.
            let next = queue.field(member.successor());
            if lock == LockType::Exclusive {
                if self.update(WordUpdate::CompareSwap(mine, WRITER + next)) == mine {
                    break next;
                }
            } else if self.update(WordUpdate::Add(0)) & WRITER == 0 {
                self.update(WordUpdate::Add(next.wrapping_sub(mine)));
                break next;
            }
            await_count(wakeups, seen + 1, waiter)?;
        };
        if let Some(successor) = member.leave(waiter)? {
            if next == 0 {
                self.update(WordUpdate::Add(queue.field(successor)));
            }
            member.promote(successor);
        }
        member.entry().store(0, Release); // Pairs with the exchange in `Waiting::new`.
        Ok(())
    }
}

/// A thread in one of a lock's queues. It needs its entry only until it has the lock.
struct Waiting<'a, C> {
    lock: &'a RankLock<C>,
    queue: Queue,
    id: u32,
}

impl<'a, C: ControlWords> Waiting<'a, C> {
    /// Takes a free entry of this rank.
    fn new(lock: &'a RankLock<C>, queue: Queue, waiter: &impl Wait) -> Result<Self> {
        let take = |&index: &usize| {
            let entry = lock.words.own(ControlWord::lock_entry(index));
            entry.compare_exchange(0, IN_USE, Acquire, Relaxed).is_ok()
        };
        let mut taken = None;
        waiter.until(Awaited::Anyone, || {
            taken = (0..ControlWord::LOCK_ENTRIES).find(take);
            taken.is_some()
        })?;
        let index =
            lock.words.rank() * ControlWord::LOCK_ENTRIES + taken.expect("the wait is over");
        Ok(Self { lock, queue, id: index as u32 + 1 })
    }

    fn entry(&self) -> &AtomicU64 {
        self.lock.words.own(entry_of(self.id).1)
    }

    fn update_tail(&self, update: WordUpdate) -> u32 {
        self.lock.words.fetch(self.lock.target, self.queue.tail(), update) as u32
    }

    fn add_to_entry(&self, id: u32, bits: u64) {
        let (rank, word) = entry_of(id);
        self.lock.words.signal(rank, word, WordUpdate::Add(bits));
    }
}

impl<C: ControlWords> Member for Waiting<'_, C> {
    fn swap_tail(&self) -> u32 {
        self.update_tail(WordUpdate::Swap(self.id.into()))
    }

    fn clear_tail(&self) -> bool {
        self.update_tail(WordUpdate::CompareSwap(self.id.into(), 0)) == self.id
    }

    fn link(&self, predecessor: u32) {
        self.add_to_entry(predecessor, self.id.into());
    }

    fn promote(&self, successor: u32) {
        self.add_to_entry(successor, PROMOTED);
    }

    fn successor(&self) -> u32 {
        self.entry().load(Acquire) as u32 // Pairs with `add_to_entry`.
    }

    fn is_promoted(&self) -> bool {
        self.entry().load(Acquire) & PROMOTED != 0 // Pairs with `add_to_entry`.
    }
}
