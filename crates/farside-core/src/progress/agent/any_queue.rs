//! A queue with its executor's type erased, as the agent and requests see it.

use crate::error::Error;
use crate::progress::subject::Namer;
use crate::sync::atomic::{self, AtomicBool, Ordering::*};
use crate::sync::mutex::{Mutex, lock};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64};

/// How much a thread is willing to do for a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Only steps that take less time than handing them to the agent would.
    Light,
    /// Any step that is ready.
    Full,
    /// Any step. If a step is not ready, the thread spins on it for a moment.
    Patient,
}

impl Effort {
    /// Whether this effort covers a step that moves this many bytes.
    #[inline]
    pub fn covers(self, bytes: usize) -> bool {
        self != Self::Light || bytes <= 2048
    }
}

/// What came of trying to advance a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    /// The queue took a step.
    Progressed,
    /// No step of the queue is ready.
    Blocked,
    /// Another thread is running the queue.
    Skipped,
}

/// How far a queue has got. Work items are numbered from 0, and finish in that order.
#[derive(Default)]
pub struct QueueState {
    pub started: atomic::AtomicU64,
    pub finished: atomic::AtomicU64,
    /// How many attempts have taken a step.
    pub moves: AtomicU64,
    /// The signal that the queue is waiting for, if any, and the value that it must reach. They let
    /// the agent check thousands of untriggered plans without locking any of them.
    signal: AtomicPtr<AtomicU64>,
    threshold: AtomicU64,
    /// Whether the queue is on the agent's list. It changes only under the lock of that list.
    pub is_listed: AtomicBool,
    has_failures: AtomicBool,
    /// The numbers of the failed items, in ascending ranges, and the error of each range.
    failures: Mutex<Vec<(Range<u64>, Arc<Error>)>>,
}

impl QueueState {
    /// Whether an item has started and not finished. The loads pair with the changes of `started`
    /// in `Queue::start`, and with the store of `is_listed` in `Agent::unlist`.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.finished.load(SeqCst) < self.started.load(SeqCst)
    }

    #[inline]
    pub fn has_finished(&self, number: u64) -> bool {
        self.finished.load(Acquire) > number // Pairs with the stores in `fail` and `Queue`.
    }

    /// Records the signal and value that the queue is waiting for, or that it waits for none.
    #[inline]
    pub fn set_awaited_signal(&self, wait: Option<(&'static AtomicU64, u64)>) {
        self.threshold.store(wait.map_or(0, |wait| wait.1), Relaxed);
        self.signal.store(
            wait.map_or(std::ptr::null(), |wait| std::ptr::from_ref(wait.0)).cast_mut(),
            Relaxed,
        );
    }

    /// Whether the queue is waiting for a signal that has not arrived. The answer may be stale
    /// while another thread is running the queue.
    #[inline]
    pub fn awaits_signal(&self) -> bool {
        // SAFETY: the pointer is null or came from a `&'static`.
        let signal = unsafe { self.signal.load(Relaxed).as_ref() };
        signal.is_some_and(|signal| signal.load(Relaxed) < self.threshold.load(Relaxed))
    }

    pub fn forget_failures(&self) {
        if self.has_failures.load(Relaxed) {
            lock(&self.failures).clear();
        }
    }

    /// Finishes the pending items below `end` with `error`. Consecutive items that fail with the
    /// same message share one entry.
    pub fn fail(&self, end: u64, error: Error) {
        let start = self.finished.load(Relaxed);
        let mut failures = lock(&self.failures);
        match failures.last_mut() {
            Some((numbers, last))
                if numbers.end == start && last.to_string() == error.to_string() =>
            {
                numbers.end = end;
            }
            _ => failures.push((start..end, error.into())),
        }
        self.has_failures.store(true, Relaxed);
        self.finished.store(end, Release); // Pairs with `has_finished`.
    }

    /// Why a finished item failed, if it did.
    #[inline]
    pub fn failure(&self, number: u64) -> Option<Arc<Error>> {
        let failures = self.has_failures.load(Relaxed).then(|| lock(&self.failures))?;
        let (numbers, error) =
            failures.get(failures.partition_point(|(numbers, _)| numbers.end <= number))?;
        numbers.contains(&number).then(|| error.clone())
    }
}

/// A queue, whatever its executor.
pub trait AnyQueue: Send + Sync {
    fn state(&self) -> &QueueState;
    /// Advances the items with numbers up to `last` with `effort`, and later items with
    /// `Effort::Light`.
    fn advance(&self, effort: Effort, last: u64) -> Attempt;
    /// Fails every pending item, and returns how many there were. No step of those items runs after
    /// this returns.
    fn abort(&self, error: Error) -> u64;
    /// Whether the items are collective calls, which peers depend on.
    fn is_collective(&self) -> bool;
    /// Where the current item stands, for the report of a hang.
    fn describe(&self, name: Namer) -> Option<String>;
}
