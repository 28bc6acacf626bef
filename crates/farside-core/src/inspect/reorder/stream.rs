//! Reordering streams, and the thread that delivers what they hold when its time is over.
//!
//! Invariant: a stream that holds an operation is on the timer's list, no later than that one is due.

use super::backlog::Backlog;
use crate::error::{Result, cannot};
use crate::memory::Offset;
use crate::os::threads::Own;
use crate::pe::Pe;
use crate::progress::waiter::without_chores;
use crate::protocol::stream::{Action, Returns, Stream, StreamLayer};
use crate::sync::lock;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

/// The reordering of one PE's streams.
#[derive(Default)]
pub struct Reorder {
    seed: AtomicU64,
    streams: AtomicU64,
    /// By their numbers, the streams that may hold something, and when to look at them.
    listed: Mutex<BTreeMap<u64, (Instant, Arc<Reordered>)>>,
    changed: Condvar,
}

impl Reorder {
    /// Starts the timer.
    pub fn start() -> Result<Arc<Self>> {
        let reorder = Arc::new(Self::default());
        let timed = reorder.clone();
        Own::Reorder
            .start(move || timed.keep_time())
            .map_err(cannot("start the reordering thread"))?;
        Ok(reorder)
    }

    /// Sets this PE's seed, before any stream is used.
    pub fn seed(&self, seed: u64) {
        self.seed.store(seed, Relaxed);
    }

    /// A seed that no stream has.
    pub fn new_seed(&self) -> u64 {
        self.seed_of(self.streams.fetch_add(1, Relaxed))
    }

    fn seed_of(&self, number: u64) -> u64 {
        self.seed.load(Relaxed) ^ number.wrapping_mul(0xd134_2543_de82_ef95)
    }

    /// A stream that hands its operations to `below`, late and out of order. It `is_shared` if it
    /// belongs to a context that a barrier would complete without reordering.
    pub fn over(self: &Arc<Self>, below: Stream, is_shared: bool) -> Stream {
        let (reorder, number) = (self.clone(), self.streams.fetch_add(1, Relaxed));
        let stream = |me: &Weak<_>| Reordered {
            me: me.clone(),
            reorder,
            number,
            is_shared,
            below,
            state: Mutex::default(),
        };
        Stream(Arc::new_cyclic(stream))
    }

    /// Completes the operations that any stream is holding.
    pub fn quiet(&self) {
        self.listed_streams().iter().for_each(|stream| stream.quiet_on(&|_| true));
    }

    /// Whether the stream of some shared context is holding an operation.
    pub fn holds_shared(&self) -> bool {
        let holds = |stream: &Reordered| lock(&stream.state).0.as_ref().and_then(Backlog::next_due);
        self.listed_streams().iter().any(|stream| stream.is_shared && holds(stream).is_some())
    }

    fn listed_streams(&self) -> Vec<Arc<Reordered>> {
        lock(&self.listed).values().map(|(_, stream)| stream.clone()).collect()
    }

    fn keep_time(&self) {
        loop {
            let (listed, now) = (lock(&self.listed), Instant::now());
            match listed.values().min_by_key(|(due, _)| *due).cloned() {
                Some((due, stream)) if due <= now => {
                    drop(listed);
                    stream.with(true, |backlog| backlog.deliver_due(now));
                }
                next => {
                    let time = next.map_or(Duration::MAX, |(due, _)| due - now);
                    drop(
                        self.changed
                            .wait_timeout(listed, time)
                            .unwrap_or_else(PoisonError::into_inner),
                    );
                }
            }
        }
    }
}

struct Reordered {
    me: Weak<Self>,
    reorder: Arc<Reorder>,
    number: u64,
    is_shared: bool,
    below: Stream,
    /// The backlog, from the first use on, and the time that the timer's list has for it.
    state: Mutex<(Option<Backlog>, Option<Instant>)>,
}

impl Reordered {
    /// Only the timer makes a listed time later, which spares it most wake-ups.
    fn with(&self, is_timer: bool, work: impl FnOnce(&mut Backlog)) {
        let (backlog, listed) = &mut *lock(&self.state);
        let seed = || self.reorder.seed_of(self.number);
        let backlog = backlog.get_or_insert_with(|| Backlog::new(self.below.clone(), seed()));
        // The stream below may wait, and a chore might then come back to this one.
        without_chores(|| work(backlog));
        let due = backlog.next_due();
        if is_timer || due.is_some_and(|due| listed.is_none_or(|listed| due < listed)) {
            let mut list = lock(&self.reorder.listed);
            match due.zip(self.me.upgrade()) {
                Some(entry) => list.insert(self.number, entry),
                None => list.remove(&self.number),
            };
            *listed = due;
            self.reorder.changed.notify_one();
        }
    }
}

impl StreamLayer for Reordered {
    unsafe fn issue(&self, pe: Pe, offset: Offset, action: Action, returns: Returns) {
        // SAFETY: the backlog keeps the buffer only if it returns once started, and then gives it up by
        // the time that the caller has promised.
        let action = unsafe { std::mem::transmute::<Action<'_>, Action<'static>>(action) };
        self.with(false, |backlog| backlog.issue(pe, offset, action, returns));
    }

    fn fence(&self) {
        self.with(false, Backlog::fence);
    }

    fn flush(&self) {
        self.below.flush();
    }

    fn free_sources(&self) {
        self.with(false, Backlog::free_sources);
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.with(false, |backlog| backlog.quiet_on(chosen));
    }
}
