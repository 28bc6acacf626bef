//! The distributed lock: a ticket lock in the two halves of PE 0's copy of a 64-bit word.
//!
//! Invariant: `next - serving` threads hold or await the lock, and the one whose ticket equals
//! `serving` holds it. Tickets are drawn in order of arrival, so the lock is fair. Zero is unlocked.

use crate::context::aligned;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::pe::Pe;
use crate::sys::atomic::{AtomicU32, Ordering::*};
use crate::sys::bytes::{Bytes, Write};
use crate::sys::waiter::{Awaited, Wait};

/// One lock.
pub struct Lock<'a> {
    pub(crate) address: usize,
    pub(crate) next: &'a AtomicU32,
    pub(crate) serving: &'a AtomicU32,
}

impl<'a> Lock<'a> {
    /// The lock in the symmetric word at `address`.
    #[inline]
    pub fn at(memory: &'a Memory, address: usize) -> Result<Self> {
        let word = memory.span::<Write>("lock", address, 8)?.on(Pe(0));
        aligned("lock", address, 8)?;
        Ok(Self::in_word(word, address))
    }

    /// The lock in `word`, which is PE 0's twin of `address`.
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

    /// Passes the lock on, after everything that this thread has written.
    #[inline]
    pub fn release(&self, waiter: &impl Wait) -> Result<()> {
        let ticket = self.serving.load(Relaxed);
        if self.next.load(Relaxed) == ticket {
            return Err(Error::LockNotHeld(self.address));
        }
        self.serving.store(ticket.wrapping_add(1), Release); // Pairs with the loads above.
        waiter.ring_turn(ticket.wrapping_add(1));
        Ok(())
    }
}
