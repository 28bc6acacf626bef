//! A queue, as the agent and requests see it.

use crate::error::Error;
use crate::sync::atomic::{self, AtomicBool, Ordering::*};
use crate::sync::mutex::{Mutex, lock};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// How much a thread is willing to do for a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Only steps that take less time than handing them over would.
    Light,
    /// Any step that is ready.
    Full,
    /// Any step, and it spins for a moment on one that is not ready.
    Patient,
}

impl Effort {
    /// Whether it covers a step that moves this many bytes.
    #[inline]
    pub fn covers(self, bytes: usize) -> bool {
        self != Self::Light || bytes <= 2048
    }
}

/// What came of trying to advance a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    /// It took a step.
    Moved,
    /// It has no step to take.
    Stuck,
    /// Another thread has it.
    Taken,
}

/// How far a queue has got. Orders are numbered from 0, and finish in that order.
#[derive(Default)]
pub struct QueueState {
    pub started: atomic::AtomicU64,
    pub finished: atomic::AtomicU64,
    /// The attempts that have taken a step.
    pub moves: AtomicU64,
    /// The signal that it is waiting for, if any, and the value. With this, looking at thousands of
    /// untriggered plans takes no lock.
    signal: AtomicPtr<AtomicU64>,
    threshold: AtomicU64,
    /// Whether the agent knows the queue. It changes only under the lock of the agent's list.
    pub is_listed: AtomicBool,
    has_failures: AtomicBool,
    failures: Mutex<Vec<(Range<u64>, Arc<Error>)>>,
}

impl QueueState {
    /// The loads pair with the changes in `Queue::start`, and with the store of `is_listed`.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.finished.load(SeqCst) < self.started.load(SeqCst)
    }

    #[inline]
    pub fn has_finished(&self, order: u64) -> bool {
        self.finished.load(Acquire) > order // Pairs with the stores in `fail` and `Queue`.
    }

    /// Says which signal it is waiting for.
    #[inline]
    pub fn park(&self, wait: Option<(&'static AtomicU64, u64)>) {
        self.threshold.store(wait.map_or(0, |wait| wait.1), Relaxed);
        self.signal.store(
            wait.map_or(std::ptr::null(), |wait| std::ptr::from_ref(wait.0)).cast_mut(),
            Relaxed,
        );
    }

    /// Whether it is waiting for a signal that has not come. While it runs, the answer may be stale.
    #[inline]
    pub fn is_parked(&self) -> bool {
        // SAFETY: it is null or came from a `&'static`.
        let signal = unsafe { self.signal.load(Relaxed).as_ref() };
        signal.is_some_and(|signal| signal.load(Relaxed) < self.threshold.load(Relaxed))
    }

    pub fn forget_failures(&self) {
        if self.has_failures.load(Relaxed) {
            lock(&self.failures).clear();
        }
    }

    /// Finishes the orders below `end` with `error`. A run of like failures takes one entry.
    pub fn fail(&self, end: u64, error: Error) {
        let (start, mut failures) = (self.finished.load(Relaxed), lock(&self.failures));
        match failures.last_mut() {
            Some((orders, last))
                if orders.end == start && last.to_string() == error.to_string() =>
            {
                orders.end = end;
            }
            _ => failures.push((start..end, error.into())),
        }
        self.has_failures.store(true, Relaxed);
        self.finished.store(end, Release); // Pairs with `has_finished`.
    }

    /// Why a finished order failed, if it did.
    #[inline]
    pub fn failure(&self, order: u64) -> Option<Arc<Error>> {
        let failures = self.has_failures.load(Relaxed).then(|| lock(&self.failures))?;
        let (orders, error) =
            failures.get(failures.partition_point(|(orders, _)| orders.end <= order))?;
        orders.contains(&order).then(|| error.clone())
    }
}

/// A queue of any kind.
pub trait Task: Send + Sync {
    fn state(&self) -> &QueueState;
    /// Advances the orders up to `last` with `effort`, and later ones lightly.
    fn advance(&self, effort: Effort, last: u64) -> Attempt;
    /// Fails every pending order, and returns how many there were. No step runs after it returns.
    fn abort(&self, error: Error) -> u64;
    /// Whether its orders are collective calls, which peers count on.
    fn is_collective(&self) -> bool;
}
