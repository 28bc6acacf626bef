//! Passive-target epochs: a window's locks of one rank and of all.
//!
//! A lock of all takes the locks of this node's ranks at once, since the program may load and store
//! their memory. It takes the lock of any other rank *late*, just before the first transfer to that
//! rank. A late lock overtakes waiting writers, for the reason that [`lock`](super::lock) gives. So
//! that they do not starve, the next lock of all first waits its turn behind them, while it holds nothing.

use super::context::Completion;
use super::control::{ControlWord, WordUpdate};
use super::group::WindowGroup;
use super::handle::Window;
use super::lock::{ControlWords, LockType, RankLock, release_of};
use super::target::Requester;
use crate::error::{Fault, Result};
use crate::inspect::{Checker, SyncObject};
use crate::kernel::hash::digest;
use crate::progress::described::described;
use crate::progress::waiter::{Awaited, Wait};
use crate::protocol::stream::StreamLayer;
use crate::sync::atomic::AtomicU64;
use crate::sync::lock;
use crate::transport::shm::complete_writes;
use std::sync::atomic::Ordering::*;

/// The values of [`Window::locks`] for a late lock that a thread is taking, and for one that is held.
const LATE_AWAITED: u8 = 4;
const LATE_HELD: u8 = 5;

/// The control words, as one window's context reaches them.
#[derive(Clone, Copy)]
struct Peers<'a>(&'a WindowGroup, Requester<'a>);

impl ControlWords for Peers<'_> {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn own(&self, word: ControlWord) -> &AtomicU64 {
        self.0.local.control.word(word)
    }

    #[inline(always)]
    fn fetch(&self, rank: usize, word: ControlWord, update: WordUpdate) -> u64 {
        self.0.targets.row(rank).fetch(self.1, word, update)
    }

    #[inline(never)]
    fn signal(&self, rank: usize, word: ControlWord, update: WordUpdate) {
        self.0.targets.row(rank).signal(self.1, word, update);
    }
}

impl Window {
    /// The window that records this window's locks. A view uses its parent's, and any other window
    /// its own.
    #[inline(always)]
    pub(super) fn lock_owner(&self) -> &Self {
        if self.view_rank.is_none() {
            self
        } else {
            self.self_and_ancestors().find(|window| window.view_rank.is_none()).unwrap_or(self)
        }
    }

    #[inline(always)]
    fn rank_lock(&self, target: usize) -> RankLock<Peers<'_>> {
        RankLock { words: Peers(&self.group, self.context.requester(&self.group)), target }
    }

    /// Tells the checker that this thread has taken the lock of `rank`, or is about to release it. Two shared locks do not order each other.
    #[inline(always)]
    fn note_lock(&self, rank: usize, lock: u8, is_taken: bool) {
        #[cold]
        fn note(checker: &Checker, group: &WindowGroup, (rank, lock): (usize, u8), is_taken: bool) {
            let object = |by: LockType| {
                SyncObject::lock(group.targets.row(rank).pe, digest(group.id()) / 2 + by as u64)
            };
            let own =
                if lock == LockType::Shared as u8 { LockType::Shared } else { LockType::Exclusive };
            if !is_taken {
                return checker.release(object(own));
            } else if own == LockType::Exclusive {
                checker.acquire(object(LockType::Shared));
            }
            checker.acquire(object(LockType::Exclusive));
        }
        if let Some(checker) = self.group.checker().filter(|_| lock != LockType::Unchecked as u8) {
            note(checker, &self.group, (rank, lock), is_taken);
        }
    }

    #[inline(always)]
    fn acquire_lock(&self, rank: usize, lock: LockType) -> Result<()> {
        let waiter =
            described(self.registry(), move |_| ("", format!(" for the lock of rank {rank}")));
        self.rank_lock(rank).acquire(lock, &waiter).map(|()| self.note_lock(rank, lock as u8, true))
    }

    #[inline(always)]
    fn release_lock(&self, rank: usize, lock: u8) {
        self.note_lock(rank, lock, false);
        self.rank_lock(rank).release(lock);
    }

    /// Completes the transfers that an epoch of this window has covered, including those of its
    /// duplicates, and has `release` give up the epoch's lock, which is a [`LockType`].
    #[inline(always)]
    fn end_epoch(&self, rank: Option<usize>, lock: u8, release: impl FnOnce()) -> Result<()> {
        self.poll();
        let is_unchecked = lock == LockType::Unchecked as u8;
        let outcome = match self.context.requester(&self.group).stream {
            _ if self.context.is_synchronous() => Ok(()),
            _ if self.has_duplicates.load(Relaxed) => self.complete_all(rank),
            // The release follows the transfers on their stream, so its reply confirms them too.
            Some(stream) if !is_unchecked && !self.is_inspected() => {
                stream.fence();
                release();
                return self.context.complete(&self.group, rank, Completion::Remote);
            }
            _ => self.context.complete(&self.group, rank, Completion::Remote),
        };
        if is_unchecked {
            complete_writes()
        } else {
            release()
        }
        outcome
    }

    pub(super) fn holds_a_lock(&self) -> bool {
        self.lock_all_type.load(Relaxed) != 0
            || self.may_hold_locks.load(Relaxed)
                && self.locks.iter().any(|lock| lock.load(Relaxed) != 0)
    }

    /// Locks `rank`, and returns once the lock is held.
    #[inline]
    pub fn lock(&self, rank: usize, lock: LockType) -> Result<()> {
        let window = self.lock_owner();
        window.group.target(rank)?;
        if window.locks[rank].load(Relaxed) | window.lock_all_type.load(Relaxed) != 0 {
            return Err(Fault::Epoch.of(format_args!("rank {rank} is locked already")));
        }
        window.may_hold_locks.store(true, Relaxed);
        window.acquire_lock(rank, lock)?;
        window.locks[rank].store(lock as u8, Relaxed);
        Ok(())
    }

    /// Completes the transfers to `rank` and releases its lock, even if a transfer fails.
    #[inline]
    pub fn unlock(&self, rank: usize) -> Result<()> {
        let window = self.lock_owner();
        window.group.target(rank)?;
        let lock = window.locks[rank].load(Relaxed);
        if lock == 0 || lock >= LATE_AWAITED {
            return Err(Fault::Epoch.of(format_args!("rank {rank} is not locked")));
        }
        window.locks[rank].store(0, Relaxed);
        window.end_epoch(Some(rank), lock, || window.release_lock(rank, lock))
    }

    /// Opens an epoch on every rank. `lock` must not be exclusive.
    pub fn lock_all(&self, lock_type: LockType) -> Result<()> {
        let window = self.lock_owner();
        window.group.target(window.rank())?;
        if window.holds_a_lock() {
            return Err(Fault::Epoch.of("some rank is locked already"));
        }
        window.may_hold_locks.store(false, Relaxed);
        if lock_type != LockType::Unchecked {
            let acquire = |rank| window.acquire_lock(rank, lock_type);
            for (rank, has_overtaken) in window.take_late_locks() {
                if has_overtaken {
                    acquire(rank).map(|()| window.rank_lock(rank).release(lock_type as u8))?;
                }
            }
            window.group.targets.on_node.iter().try_for_each(|&rank| acquire(rank))?;
        }
        window.lock_all_type.store(lock_type as u8, Relaxed);
        Ok(())
    }

    fn take_late_locks(&self) -> Vec<(usize, bool)> {
        if self.group.spans_nodes() {
            std::mem::take(&mut lock(&self.late_locks))
        } else {
            Vec::new()
        }
    }

    /// Must be called before a transfer to a rank on another node. If a lock of all covers the
    /// transfer, this takes that rank's lock, unless an earlier transfer has.
    #[inline]
    pub(super) fn lock_late(&self, rank: usize) -> Result<()> {
        match self.self_and_ancestors().find(|window| window.has_locked(rank)) {
            // Pairs with the store in `await_late_lock`, which another thread may have made.
            Some(window)
                if window.lock_all_type.load(Relaxed) == LockType::Shared as u8
                    && window.locks[rank].load(Acquire) != LATE_HELD =>
            {
                window.await_late_lock(rank)
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn await_late_lock(&self, rank: usize) -> Result<()> {
        let state = &self.locks[rank];
        if state.compare_exchange(0, LATE_AWAITED, Relaxed, Relaxed).is_err() {
            return self.registry().until(Awaited::Anyone, || state.load(Acquire) == LATE_HELD);
        }
        let has_overtaken = self.rank_lock(rank).acquire_late(self.registry())?;
        self.note_lock(rank, LockType::Shared as u8, true);
        lock(&self.late_locks).push((rank, has_overtaken));
        state.store(LATE_HELD, Release);
        Ok(())
    }

    /// Completes all transfers, and releases the locks of [`Self::lock_all`].
    pub fn unlock_all(&self) -> Result<()> {
        let window = self.lock_owner();
        let lock = window.lock_all_type.load(Relaxed);
        if lock == 0 {
            return Err(Fault::Epoch.of("the ranks have not been locked all at once"));
        }
        window.lock_all_type.store(0, Relaxed);
        window.group.target(window.rank())?;
        window.end_epoch(None, lock, || {
            window.group.targets.on_node.iter().for_each(|&rank| window.release_lock(rank, lock));
            if window.group.spans_nodes() {
                window.release_late_locks();
            }
        })
    }

    /// Releases the late locks, all in one round trip.
    fn release_late_locks(&self) {
        const SHARED: u8 = LockType::Shared as u8;
        let ranks: Vec<_> = lock(&self.late_locks).iter().map(|&(rank, _)| rank).collect();
        ranks.iter().for_each(|&rank| self.note_lock(rank, SHARED, false));
        let targets = ranks.iter().map(|&rank| self.group.targets.row(rank));
        let release = release_of(SHARED).expect("a shared lock is counted");
        let requester = self.context.requester(&self.group);
        let states = requester.fetch_each(targets, ControlWord::LOCK_STATE, release);
        for (rank, state) in ranks.into_iter().zip(states) {
            self.locks[rank].store(0, Relaxed);
            self.rank_lock(rank).wake_heads(SHARED, state);
        }
    }
}
