//! The one list of things that a PE polls in order to make progress.
//!
//! Each kind of work has one entry. A thread says which entries it may poll: a waiting thread takes
//! nearly all of them, and the agent's thread leaves out the network, which has a thread of its own.

use crate::os::cancellation::Uncancellable;
use std::cell::Cell;
use std::ops::BitOr;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

/// Work that any thread can advance.
pub trait Pollable: Send + Sync {
    /// Does the work that is ready, and returns whether there was any.
    fn poll(&self) -> bool;
}

impl<F: Fn() -> bool + Send + Sync> Pollable for F {
    fn poll(&self) -> bool {
        self()
    }
}

/// An entry that does not keep its source alive, for a source that itself holds the waiter.
impl<T: Pollable> Pollable for Weak<T> {
    fn poll(&self) -> bool {
        self.upgrade().is_some_and(|source| source.poll())
    }
}

/// A set of entries of the list.
#[derive(Clone, Copy)]
pub struct Sources(u8);

impl Sources {
    /// Messages from other nodes, and this PE's outstanding operations on them.
    pub const NETWORK: Self = Self(1);
    /// The agent's queues: plans, nonblocking collectives and the GPU's requests.
    pub const QUEUES: Self = Self(1 << 1);
    /// Requests from PEs of this node that cannot map one of this PE's regions.
    pub const REQUEST_SLOT: Self = Self(1 << 2);
    /// A large put to this PE, which it can help to copy.
    pub const SHARED_COPY: Self = Self(1 << 3);
    /// The MPI library that hosts the windows. Only a thread that is in an MPI call may poll it.
    pub const HOST: Self = Self(1 << 4);
}

impl BitOr for Sources {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

thread_local! {
    /// A step of a queue may wait for the network. That wait must not run further steps, or the
    /// nesting would have no end.
    static IS_IN_QUEUE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`. Its waits do not advance the agent's queues.
pub fn without_queues<T>(work: impl FnOnce() -> T) -> T {
    let before = IS_IN_QUEUE.replace(true);
    let outcome = work();
    IS_IN_QUEUE.set(before);
    outcome
}

/// One PE's list.
#[derive(Default)]
pub struct PollList {
    entries: [OnceLock<Arc<dyn Pollable>>; 5],
    /// The entries that may have work. The others cost a poll nothing.
    active: AtomicU8,
}

impl PollList {
    /// Fills the entry of one source, unless it is filled.
    pub fn register(&self, source: Sources, pollable: Arc<dyn Pollable>) {
        self.entries[source.0.ilog2() as usize].get_or_init(|| pollable);
    }

    /// Says whether a source may have work.
    pub fn set_active(&self, source: Sources, is_active: bool) {
        // A needless store would take the cache line from every thread that waits.
        match (self.is_any_active(source), is_active) {
            (false, true) => _ = self.active.fetch_or(source.0, Relaxed),
            (true, false) => _ = self.active.fetch_and(!source.0, Relaxed),
            _ => {}
        }
    }

    /// Whether any of these sources may have work.
    #[inline(always)]
    pub fn is_any_active(&self, sources: Sources) -> bool {
        self.active.load(Relaxed) & sources.0 != 0
    }

    /// Polls each of these sources once, and returns whether any had work.
    #[inline(always)]
    pub fn poll(&self, sources: Sources) -> bool {
        self.is_any_active(sources) && self.poll_active(sources)
    }

    fn poll_active(&self, sources: Sources) -> bool {
        let _uncancellable = Uncancellable::begin();
        let (mut left, mut has_moved) = (self.active.load(Relaxed) & sources.0, false);
        while left != 0 {
            let index = left.trailing_zeros();
            left &= left - 1;
            let Some(entry) = self.entries[index as usize].get() else { continue };
            has_moved |= if 1 << index == Sources::QUEUES.0 {
                !IS_IN_QUEUE.get() && without_queues(|| entry.poll())
            } else {
                entry.poll()
            };
        }
        has_moved
    }
}
