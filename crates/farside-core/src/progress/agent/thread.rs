//! The agent: the list of a PE's busy queues, and the thread that runs them.
//!
//! Invariant: a queue with a pending work item is on the list, and the thread sleeps without a time
//! limit only while the list is empty.
//!
//! Waking a thread costs more than a small collective. So a queue stays listed for a while after
//! its last item, and starting an item in that time wakes nobody. The thread finds the item at its
//! next periodic poll, or sooner if a peer that is waiting for the item wakes the thread.

use super::any_queue::{AnyQueue, Attempt, Effort, QueueState};
use super::primitives::{self, JoinHandle};
use crate::error::{Error, Result, cannot};
use crate::os::threads::LibraryThread;
use crate::progress::poll_list::{Pollable, Sources};
use crate::progress::subject::Namer;
use crate::progress::waiter::{Activity, Waiter};
use crate::sync::atomic::{AtomicBool, Ordering::*};
use crate::sync::mutex::{Mutex, MutexGuard, lock};
use crate::topology::cpus;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long an idle queue stays listed.
const LINGER: Duration = Duration::from_millis(20);
/// How long the thread sleeps between polls while queues are listed but none needs it.
const IDLE_POLL_PERIOD: Duration = Duration::from_millis(1);
/// After a step, how long the thread spins for the next step, if it shares a core with the program.
const SPIN_SHARED: Duration = Duration::from_micros(20);
/// After the last activity on any queue, how long the thread spins if it has a core to itself.
const SPIN_ALONE: Duration = Duration::from_millis(10);
/// While the thread spins on its own core, how often it polls the queues without a [`WorkHint`].
/// Each poll costs the queues' owners a cache miss.
const SPIN_POLL_PERIOD: Duration = Duration::from_micros(20);

/// A queue on the agent's list.
pub(super) struct ListedQueue {
    queue: Arc<dyn AnyQueue>,
    /// The queue's count of items started plus attempts that made progress.
    activity: u64,
    /// When the thread first saw that count.
    since: Instant,
}

/// Tells the spinning thread that an item has been started. The flag has its own cache line, since
/// the thread spins on it.
#[derive(Default)]
#[repr(align(128))]
struct WorkHint(AtomicBool);

/// One PE's agent. Its thread starts with the first work item that does not finish at once.
pub struct Agent {
    /// This PE's waiter.
    pub waiter: Arc<Waiter>,
    list: Mutex<Vec<ListedQueue>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    is_stopping: AtomicBool,
    work_hint: WorkHint,
}

impl Agent {
    /// Makes an idle agent, and puts it on the poll list of `waiter`, so that waiting threads
    /// advance its queues too.
    pub fn new(waiter: Arc<Waiter>) -> Arc<Self> {
        let agent = Arc::new(Self {
            waiter,
            list: Mutex::default(),
            thread: Mutex::default(),
            is_stopping: false.into(),
            work_hint: WorkHint::default(),
        });
        agent.waiter.register(Sources::QUEUES, Arc::new(Arc::downgrade(&agent)));
        agent.waiter.set_active(Sources::QUEUES, false);
        agent
    }

    /// Locks the thread's handle, and starts the thread if it should be running and is not.
    fn ensure_thread(self: &Arc<Self>) -> Result<MutexGuard<'_, Option<JoinHandle<()>>>> {
        let mut thread = lock(&self.thread);
        let agent = self.clone();
        if thread.is_none() && !self.is_stopping.load(Relaxed) && !self.waiter.is_threadless() {
            *thread = Some(
                primitives::spawn(LibraryThread::Agent, move || agent.run())
                    .map_err(cannot("start the agent's thread"))?,
            );
        }
        Ok(thread)
    }

    /// Starts the thread unless it is running, so that it serves the request slot.
    pub fn start_thread(self: &Arc<Self>) -> Result<()> {
        self.ensure_thread().map(drop)
    }

    /// Lists a queue that has a pending item, unless it is listed already, and wakes the thread.
    #[cold]
    pub(super) fn enlist(self: &Arc<Self>, queue: Arc<dyn AnyQueue>) -> Result<()> {
        let _thread = self.ensure_thread()?;
        let mut list = lock(&self.list);
        if !queue.state().is_listed.swap(true, SeqCst) {
            list.push(ListedQueue { queue, activity: 0, since: primitives::now() });
            self.waiter.set_active(Sources::QUEUES, true);
        }
        drop(list);
        self.waiter.node_table().wake_agent();
        Ok(())
    }

    /// Tells the thread that there is work, in case it is spinning on its own core.
    #[inline]
    pub(super) fn hint_work(&self) {
        self.work_hint.0.store(true, Relaxed);
    }

    /// Whether the list is a queue's only holder. `holders` counts the references to the queue,
    /// leaving out its owner's.
    pub(super) fn is_only_holder(
        &self,
        state: &QueueState,
        holders: impl FnOnce() -> usize,
    ) -> bool {
        let _list = lock(&self.list);
        holders() == usize::from(state.is_listed.load(Relaxed))
    }

    /// Takes the `chosen` queues off the list, except those that have a pending item. Returns
    /// whether any queue is still listed.
    pub(super) fn unlist(&self, mut chosen: impl FnMut(&mut ListedQueue) -> bool) -> bool {
        let mut list = lock(&self.list);
        list.retain_mut(|listed| {
            if !chosen(listed) {
                return true;
            }
            // Either a concurrent `Queue::start` sees this store and lists the queue again, or
            // `is_pending` sees that call's item.
            let state = listed.queue.state();
            state.is_listed.store(false, SeqCst);
            let stays = state.is_pending();
            state.is_listed.store(stays, SeqCst);
            stays
        });
        self.waiter.set_active(Sources::QUEUES, !list.is_empty());
        !list.is_empty()
    }

    /// The queues that have a pending item and are `wanted`. The list is unlocked while the caller
    /// runs a queue, so starting an item never waits for a long step, such as a large copy.
    fn pending(
        &self,
        mut wanted: impl FnMut(&QueueState) -> bool,
    ) -> impl Iterator<Item = Arc<dyn AnyQueue>> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let list = lock(&self.list);
            let is_match = |listed: &ListedQueue| {
                listed.queue.state().is_pending() && wanted(listed.queue.state())
            };
            next += list.get(next..)?.iter().position(is_match)? + 1;
            Some(list[next - 1].queue.clone())
        })
    }

    /// Advances every pending queue once, and polls the request slot. Returns `Skipped` if no queue
    /// needs the caller, because each is idle or held by another thread.
    fn pass(&self) -> Attempt {
        let (mut has_progressed, mut is_blocked, mut has_parked) = (false, false, false);
        let is_ready = |state: &QueueState| {
            let awaits_signal = state.awaits_signal();
            has_parked |= awaits_signal;
            !awaits_signal
        };
        for attempt in self.pending(is_ready).map(|queue| queue.advance(Effort::Full, u64::MAX)) {
            has_progressed |= attempt == Attempt::Progressed;
            is_blocked |= attempt == Attempt::Blocked;
        }
        if self.waiter.poll(Sources::REQUEST_SLOT) || has_progressed {
            self.waiter.count_move();
            return Attempt::Progressed;
        }
        if is_blocked || has_parked { Attempt::Blocked } else { Attempt::Skipped }
    }

    /// The thread's loop.
    fn run(&self) {
        let node_table = self.waiter.node_table();
        let has_core = !self.waiter.is_crowded()
            && node_table.cpus() >= 2 * node_table.size()
            && cpus::allowed().len() > 1;
        let spin = if has_core {
            SPIN_ALONE
        } else if self.waiter.is_crowded() {
            Duration::ZERO
        } else {
            SPIN_SHARED
        };
        let mut last_active = primitives::now();
        let mut last_unlisted = last_active;
        while !self.is_stopping.load(Relaxed) {
            let start = primitives::now();
            let attempt = self.pass();
            let now = primitives::now();
            if attempt == Attempt::Progressed {
                last_active = now;
            }
            // A peer that has just used the request slot often has another request.
            let expects_request = self.waiter.is_active(Sources::REQUEST_SLOT)
                && now - last_active < spin.min(SPIN_SHARED);
            let keeps_polling = expects_request
                || attempt == Attempt::Progressed
                || attempt == Attempt::Blocked && now - last_active < spin;
            if keeps_polling && now - last_unlisted < LINGER {
                continue;
            }
            last_unlisted = now;
            self.waiter.look(Activity::RunsQueues);
            let has_listed = self.unlist(|listed| {
                let state = listed.queue.state();
                let activity = state.started.load(Relaxed) + state.moves.load(Relaxed);
                if std::mem::replace(&mut listed.activity, activity) != activity {
                    listed.since = now;
                    last_active = now;
                }
                now - listed.since > LINGER && !state.is_pending()
            });
            if keeps_polling {
                continue;
            } else if has_core && now - last_active < spin {
                self.spin_for_hint(now + SPIN_POLL_PERIOD);
                continue;
            }
            let limit = match attempt {
                // A pass over thousands of plans is slow. Sleeping for up to 100 times as long as
                // the pass took keeps polling to a small share of the time.
                Attempt::Blocked => sleep_time(now - last_active)
                    .max(((primitives::now() - start) * 100).min((now - last_active) / 8)),
                _ if has_listed => IDLE_POLL_PERIOD,
                _ => Duration::from_secs(86_400),
            };
            let has_work = || {
                !has_listed && !lock(&self.list).is_empty()
                    || self.waiter.poll(Sources::REQUEST_SLOT)
            };
            node_table.agent_sleeps_unless(|| has_work() || self.is_stopping.load(Relaxed), limit);
        }
    }

    /// Spins until there is a hint of work, or until the time `until`.
    fn spin_for_hint(&self, until: Instant) {
        while !self.work_hint.0.load(Relaxed) && primitives::now() < until {
            std::hint::spin_loop();
        }
        self.work_hint.0.store(false, Relaxed);
    }

    /// Whether any work item is pending.
    pub fn is_busy(&self) -> bool {
        self.pending(|_| true).next().is_some()
    }

    /// Where the pending work stands, for the report of a hang.
    pub fn describe(&self, name: Namer) -> String {
        const SHOWN: usize = 3;
        let mut queues = self.pending(|_| true);
        let shown = queues.by_ref().take(SHOWN).filter_map(|queue| queue.describe(name));
        let text: String = shown.map(|state| format!("; {state}")).collect();
        match queues.count() {
            0 => text,
            more => format!("{text}; {more} more are pending"),
        }
    }

    /// Cancels the pending items of the collective queues if `collective`, and otherwise those of
    /// the other queues. Returns how many it cancelled.
    pub fn cancel(&self, collective: bool) -> u64 {
        let chosen = self.pending(|_| true).filter(|queue| queue.is_collective() == collective);
        chosen.map(|queue| queue.abort(Error::Cancelled)).sum()
    }

    /// Ends the thread, and unlists the idle queues. No thread but the agent's may be starting an
    /// item.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        // The lock is released before the join, since the thread needs it to start an item.
        let thread = lock(&self.thread).take();
        if let Some(thread) = thread {
            self.waiter.node_table().wake_agent();
            let _ = thread.join();
        }
        self.is_stopping.store(false, Relaxed);
        self.unlist(|_| true);
    }
}

impl Pollable for Agent {
    fn poll(&self) -> bool {
        self.pass() == Attempt::Progressed
    }
}

/// How long to sleep when a step is not ready. A put notifies no event count, so this is also how
/// late the thread may see a signal. It is a share of the time waited so far, capped where polling
/// already costs almost nothing.
fn sleep_time(waited: Duration) -> Duration {
    (waited / 8).min(Duration::from_millis(2) + waited / 1024).min(Duration::from_millis(10))
}
