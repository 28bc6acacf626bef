//! The distributed lock: a ticket lock in the two halves of PE 0's copy of a 64-bit word.
//!
//! Invariant: `next - serving` threads hold or await the lock, and the thread whose ticket equals
//! `serving` holds it. Tickets are drawn in order of arrival, so the lock is fair. A word of zero
//! is an unlocked lock.

use crate::context::route::{NonFetching, Route, Routed};
use crate::error::{Error, Result};
use crate::inspect::Inspector;
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::symmetric::Span;
use crate::pe::Pe;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::Ordering::*;
use crate::sync::atomic::{AtomicU32, Update};
use crate::transport::shm::Load;
use std::marker::PhantomData;
use std::time::Duration;

/// One lock, in a job on one node.
pub struct Lock<'a> {
    pub(crate) address: usize,
    pub(crate) next: &'a AtomicU32,
    pub(crate) serving: &'a AtomicU32,
}

impl<'a> Lock<'a> {
    /// The lock in `word`, which is PE 0's copy of the word at `address`.
    #[inline(always)]
    pub fn in_word(word: Bytes<'a, Write>, address: usize) -> Self {
        let half = |offset| word.part(offset, 4).atomic::<u32>();
        Self { address, next: half(0), serving: half(4) }
    }

    /// Waits for this thread's turn.
    #[inline]
    pub fn acquire(&self, waiter: &impl Wait) -> Result<()> {
        let ticket = self.next.fetch_add(1, Relaxed);
        // Pairs with the store in `release`.
        waiter.until(Awaited::Turn(ticket), || self.serving.load(Acquire) == ticket)
    }

    /// Takes the lock if nobody holds or awaits it.
    #[inline]
    pub fn try_acquire(&self) -> bool {
        let ticket = self.serving.load(Acquire); // Pairs with the store in `release`.
        self.next.compare_exchange(ticket, ticket.wrapping_add(1), Relaxed, Relaxed).is_ok()
    }

    /// Releases the lock. The next holder sees everything that this thread has written.
    #[inline]
    pub fn release(&self, waiter: &impl Wait) -> Result<()> {
        let ticket = self.serving.load(Relaxed);
        if self.next.load(Relaxed) == ticket {
            return Err(Error::LockNotHeld(self.address));
        }
        self.serving.store(ticket.wrapping_add(1), Release); // Pairs with the loads above.
        waiter.notify_turn(ticket.wrapping_add(1));
        Ok(())
    }
}

/// The same lock for any job, including one that has several nodes or is inspected. An event count
/// cannot wake a thread on another node, so waiters poll.
pub struct RoutedLock<'a> {
    /// The default context's route.
    pub route: Route<'a>,
    /// The lock's aligned word.
    pub word: Span<'a, Write>,
    /// The inspector, which is told who awaits, takes and releases the lock.
    pub inspector: Option<&'a Inspector>,
}

impl RoutedLock<'_> {
    /// Applies `operation` to PE 0's copy of `target`. If PE 0 is on this node, this bypasses the
    /// route, so that an inspector does not see the lock's own atomics.
    fn perform<O: Routed>(&self, operation: O, target: Span<O::Access>) -> O::Output {
        match target.on_node(Pe(0)) {
            Some(bytes) => operation.apply(bytes),
            None => self.route.perform(operation, target, Pe(0)),
        }
    }

    fn serving(&self) -> u32 {
        self.perform(Load(PhantomData), self.word.part(4, 4).readable())
    }

    /// Waits for this thread's turn.
    pub fn acquire(&self, waiter: &impl Wait) -> Result<()> {
        /// The least time that each waiter ahead will hold the lock. Polling PE 0 sooner would only
        /// slow those waiters down.
        const MIN_HOLD_TIME: Duration = Duration::from_micros(10);
        if let Some(inspector) = self.inspector {
            inspector.await_lock(self.word.offset());
        }
        let ticket = self.perform(Update::Add(1u32), self.word.part(0, 4));
        waiter.eventually(Awaited::Anyone, &mut || {
            let ahead = ticket.wrapping_sub(self.serving());
            if ahead > 4 && self.word.on_node(Pe(0)).is_none() {
                std::thread::sleep(MIN_HOLD_TIME * ahead);
            }
            ahead == 0
        })?;
        if let Some(inspector) = self.inspector {
            inspector.locked(self.word.offset());
        }
        Ok(())
    }

    /// Takes the lock if nobody holds or awaits it.
    pub fn try_acquire(&self) -> bool {
        let ticket = self.serving();
        let draw = Update::CompareSwap(ticket, ticket.wrapping_add(1));
        let is_held = self.perform(draw, self.word.part(0, 4)) == ticket;
        if is_held && let Some(inspector) = self.inspector {
            inspector.locked(self.word.offset());
        }
        is_held
    }

    /// Releases the lock, once the context's puts are complete.
    pub fn release(&self) -> Result<()> {
        self.route.quiet();
        if let Some(inspector) = self.inspector {
            inspector.unlocking(self.word.offset());
        }
        let both = self.perform(Load::<u64>(PhantomData), self.word.readable());
        if both as u32 == (both >> 32) as u32 {
            return Err(Error::LockNotHeld(self.word.local().start().addr()));
        }
        self.perform(NonFetching(Update::Add(1u32)), self.word.part(4, 4));
        // This PE's next attempt to take the lock must not overtake the release.
        self.route.fence();
        if let Some(stream) = self.route.0 {
            stream.flush();
        }
        Ok(())
    }
}
