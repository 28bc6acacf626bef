//! The lock of a job whose operations go through streams: one that has several nodes or is inspected.

use super::queued::{Copies, QueuedLock};
use super::ticket::Lock;
use crate::context::route::{Route, Routed};
use crate::error::{Error, Result};
use crate::inspect::Inspector;
use crate::kernel::bytes::Write;
use crate::kernel::hash::digest;
use crate::memory::symmetric::Span;
use crate::pe::Pe;
use crate::progress::waiter::Wait;
use crate::runtime::Runtime;
use crate::sync::atomic::{AtomicU32, Update};
use crate::transport::shm::{Swap, complete_writes, order_writes};

/// The offsets of the two halves of a [`QueuedLock`]'s word.
const TAIL: usize = 0;
const ENTRY: usize = 4;

/// One lock, in a job that has streams.
#[derive(Clone, Copy)]
pub struct RoutedLock<'a> {
    route: Route<'a>,
    word: Span<'a, Write>,
    /// The inspector, which is told who takes and releases the lock.
    inspector: Option<&'a Inspector>,
    is_single_node: bool,
}

impl<'a> RoutedLock<'a> {
    /// The lock in an aligned `word`, whose release completes the default context of `runtime`.
    pub fn new(runtime: &'a Runtime, word: Span<'a, Write>) -> Self {
        Self {
            route: Route(runtime.default_stream.as_ref()),
            word,
            inspector: runtime.inspector.as_deref(),
            is_single_node: runtime.network.is_none(),
        }
    }

    /// The PE that has the queue's tail. A hash spreads the locks evenly, whatever their stride.
    pub(crate) fn home(&self) -> Pe {
        Pe((digest(self.word.offset().0) % self.word.world().size() as u64) as usize)
    }

    fn address(&self) -> usize {
        self.word.local().start().addr()
    }

    /// The ticket lock, if the job has one node.
    fn ticket_lock(&self) -> Option<Lock<'_>> {
        self.is_single_node.then(|| Lock::in_word(self.word.on(Pe(0)), self.address()))
    }

    /// Applies `operation` to one half of the word on `pe`. If that PE is on this node, this bypasses
    /// the route, so that an inspector does not see the lock's own atomics.
    fn perform<O: Routed<Access = Write>>(&self, operation: O, half: usize, pe: Pe) -> O::Output {
        let target = self.word.part(half, 4);
        order_writes();
        match target.on_node(pe) {
            Some(bytes) => operation.apply(bytes),
            None => self.route.perform(operation, target, pe),
        }
    }

    /// Prepares for the fetching atomic on `pe` that unlocks. The operations on `pe` itself need only
    /// a fence, since that atomic's reply will confirm them. This saves a round trip.
    fn complete_before_atomic_on(&self, pe: Pe) {
        complete_writes();
        if let Some(stream) = self.route.0 {
            stream.quiet_on(&|other| other != pe);
            stream.fence();
        }
    }

    fn note_locked(&self) {
        if let Some(inspector) = self.inspector {
            inspector.locked(self.word.offset());
        }
    }

    /// Waits for this thread's turn.
    pub fn acquire(&self, waiter: &impl Wait) -> Result<()> {
        match self.ticket_lock() {
            Some(lock) => lock.acquire(waiter)?,
            None => QueuedLock(*self).acquire(waiter)?,
        }
        self.note_locked();
        Ok(())
    }

    /// Takes the lock if nobody holds or awaits it.
    pub fn try_acquire(&self) -> bool {
        let is_held = match self.ticket_lock() {
            Some(lock) => lock.try_acquire(),
            None => QueuedLock(*self).try_acquire(),
        };
        if is_held {
            self.note_locked();
        }
        is_held
    }

    /// Completes the context's operations, and releases the lock.
    pub fn release(&self, waiter: &impl Wait) -> Result<()> {
        if let Some(inspector) = self.inspector {
            self.route.quiet();
            inspector.unlocking(self.word.offset());
        }
        match self.ticket_lock() {
            Some(lock) => lock.release(waiter),
            None if QueuedLock(*self).is_held() => QueuedLock(*self).release(waiter),
            None => Err(Error::LockNotHeld(self.address())),
        }
    }
}

impl Copies for RoutedLock<'_> {
    fn me(&self) -> Pe {
        self.word.owner()
    }

    fn entry(&self) -> &AtomicU32 {
        self.word.local().part(ENTRY, 4).atomic::<u32>()
    }

    fn swap_tail(&self, id: u32) -> u32 {
        self.perform(Swap(id), TAIL, self.home())
    }

    fn clear_tail(&self, id: u32) -> u32 {
        self.complete_before_atomic_on(self.home());
        self.perform(Update::CompareSwap(id, 0), TAIL, self.home())
    }

    fn claim_tail(&self, id: u32) -> u32 {
        self.perform(Update::CompareSwap(0, id), TAIL, self.home())
    }

    /// It fetches although the value is not needed. Otherwise the next quiet would have to ask `pe`
    /// for a reply, and that quiet is usually the one that the next holder is waiting for.
    fn set_bits(&self, pe: Pe, bits: u32, unlocks: bool) {
        if unlocks {
            self.complete_before_atomic_on(pe);
        }
        self.perform(Update::Or(bits), ENTRY, pe);
    }
}
