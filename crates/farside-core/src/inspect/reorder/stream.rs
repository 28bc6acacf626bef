//! Reordering streams, and the timer thread that delivers their operations when they are due.
//!
//! Invariant: a stream that holds an operation is on the timer's list, with a time no later than
//! that operation's due time.

use super::backlog::Backlog;
use crate::error::{Result, cannot};
use crate::memory::Offset;
use crate::os::threads::LibraryThread;
use crate::pe::Pe;
use crate::progress::poll_list::without_queues;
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
    /// The timer's list, by stream number: each stream that may hold an operation, and when to
    /// check it.
    listed: Mutex<BTreeMap<u64, (Instant, Arc<Reordered>)>>,
    changed: Condvar,
}

impl Reorder {
    /// Starts the timer.
    pub fn start() -> Result<Arc<Self>> {
        let reorder = Arc::new(Self::default());
        let timed = reorder.clone();
        LibraryThread::Reorder
            .start(move || timed.run_timer())
            .map_err(cannot("start the reordering thread"))?;
        Ok(reorder)
    }

    /// Sets this PE's seed, before any stream is used.
    pub fn seed(&self, seed: u64) {
        self.seed.store(seed, Relaxed);
    }

    /// A seed that differs from every stream's.
    pub fn new_seed(&self) -> u64 {
        self.seed_of(self.streams.fetch_add(1, Relaxed))
    }

    fn seed_of(&self, number: u64) -> u64 {
        self.seed.load(Relaxed) ^ number.wrapping_mul(0xd134_2543_de82_ef95)
    }

    /// A stream that passes its operations to `below`, late and out of order. `is_shared` says that
    /// the stream belongs to a shared context, which a barrier would complete in a run without
    /// `--reorder`.
    pub fn over(self: &Arc<Self>, below: Stream, is_shared: bool) -> Stream {
        let reorder = self.clone();
        let number = self.streams.fetch_add(1, Relaxed);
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

    fn run_timer(&self) {
        loop {
            let listed = lock(&self.listed);
            let now = Instant::now();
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
    /// The backlog, which is created on first use, and this stream's time on the timer's list.
    state: Mutex<(Option<Backlog>, Option<Instant>)>,
}

impl Reordered {
    /// Runs `work` on the backlog, and updates the timer's list. Other threads only ever move a
    /// listed time earlier, so they seldom have to wake the timer.
    fn with(&self, is_timer: bool, work: impl FnOnce(&mut Backlog)) {
        let (backlog, listed) = &mut *lock(&self.state);
        let seed = || self.reorder.seed_of(self.number);
        let backlog = backlog.get_or_insert_with(|| Backlog::new(self.below.clone(), seed()));
        // The stream below may wait. Polling for progress during that wait could re-enter this
        // stream, whose lock is held.
        without_queues(|| work(backlog));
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
        // SAFETY: the backlog keeps the buffer only if `returns` is `Started`. It then stops using
        // the buffer by the next quiet or local completion, and the caller has promised that the
        // buffer lasts until then.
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
