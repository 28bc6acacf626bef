//! The agent: the list of a PE's busy queues, and the thread that runs them.
//!
//! Invariant: a queue with a pending order is on the list, and the thread sleeps without a time limit
//! only while the list is empty.
//!
//! Waking a thread costs more than a small collective. So a queue stays listed for a while after its
//! last order, and a start then wakes nobody: the thread looks in by itself, or a stuck peer nudges it.

use super::primitives::{self, JoinHandle};
use super::task::{Attempt, Effort, QueueState, Task};
use crate::error::{Error, Result, cannot};
use crate::os::threads::LibraryThread;
use crate::progress::poll_list::{Pollable, Sources};
use crate::progress::waiter::Waiter;
use crate::sync::atomic::{AtomicBool, Ordering::*};
use crate::sync::mutex::{Mutex, MutexGuard, lock};
use crate::topology::cpus;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long an idle queue stays listed.
const LINGER: Duration = Duration::from_millis(20);
/// The time between two looks while nothing needs the thread.
const LOOK: Duration = Duration::from_millis(1);
/// After a step, how long it spins for the next on a core that it shares with the program.
const SPIN_SHARED: Duration = Duration::from_micros(20);
/// On a core of its own, how long it spins after the last sign of use, and how often it then looks at
/// queues that have not called for it. Each look costs their owners a cache miss.
const SPIN_ALONE: Duration = Duration::from_millis(10);
const GLANCE: Duration = Duration::from_micros(20);

pub(super) struct Listed {
    task: Arc<dyn Task>,
    /// Its count of orders and steps, and when the thread first saw that count.
    events: u64,
    since: Instant,
}

/// A cache line to itself, since the thread spins on it.
#[derive(Default)]
#[repr(align(128))]
struct Summons(AtomicBool);

/// One PE's agent. Its thread starts with the first order that does not finish at once.
pub struct Agent {
    /// This PE's waiter.
    pub waiter: Arc<Waiter>,
    list: Mutex<Vec<Listed>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    is_stopping: AtomicBool,
    summons: Summons,
}

impl Agent {
    /// An agent with nothing to do. Threads that wait on `waiter` will do its work.
    pub fn new(waiter: Arc<Waiter>) -> Arc<Self> {
        let (list, thread, is_stopping, summons) = Default::default();
        let agent = Arc::new(Self { waiter, list, thread, is_stopping, summons });
        agent.waiter.register(Sources::QUEUES, &agent);
        agent.waiter.set_active(Sources::QUEUES, false);
        agent
    }

    fn running(self: &Arc<Self>) -> Result<MutexGuard<'_, Option<JoinHandle<()>>>> {
        let (mut thread, agent) = (lock(&self.thread), self.clone());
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
        self.running().map(drop)
    }

    /// Takes on a queue that has a pending order and is not listed.
    #[cold]
    pub(super) fn enlist(self: &Arc<Self>, task: Arc<dyn Task>) -> Result<()> {
        let _thread = self.running()?;
        let mut list = lock(&self.list);
        if !task.state().is_listed.swap(true, SeqCst) {
            list.push(Listed { task, events: 0, since: primitives::now() });
            self.waiter.set_active(Sources::QUEUES, true);
        }
        drop(list);
        self.waiter.node_table().wake_agent();
        Ok(())
    }

    /// Tells a thread that is spinning on a core of its own that there is work for it.
    #[inline]
    pub(super) fn summon(&self) {
        self.summons.0.store(true, Relaxed);
    }

    /// Whether a queue's `holders` are none but the list.
    pub(super) fn holds_alone(&self, state: &QueueState, holders: impl FnOnce() -> usize) -> bool {
        let _list = lock(&self.list);
        holders() == usize::from(state.is_listed.load(Relaxed))
    }

    /// Takes the `chosen` queues off the list unless they are pending, and returns whether any is left.
    pub(super) fn unlist(&self, mut chosen: impl FnMut(&mut Listed) -> bool) -> bool {
        let mut list = lock(&self.list);
        list.retain_mut(|listed| {
            !chosen(listed) || {
                // Either a start sees this store, or we see its order.
                listed.task.state().is_listed.store(false, SeqCst);
                let stays = listed.task.state().is_pending();
                listed.task.state().is_listed.store(stays, SeqCst);
                stays
            }
        });
        self.waiter.set_active(Sources::QUEUES, !list.is_empty());
        !list.is_empty()
    }

    /// The pending queues that are `wanted`. The list is not locked while one runs, so starting never
    /// waits for a copy.
    fn pending(
        &self,
        mut wanted: impl FnMut(&QueueState) -> bool,
    ) -> impl Iterator<Item = Arc<dyn Task>> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let list = lock(&self.list);
            let is_it =
                |listed: &Listed| listed.task.state().is_pending() && wanted(listed.task.state());
            next += list.get(next..)?.iter().position(is_it)? + 1;
            Some(list[next - 1].task.clone())
        })
    }

    /// Advances every pending queue. It is `Taken` if none needs the caller.
    fn pass(&self) -> Attempt {
        let (mut has_moved, mut is_stuck, mut has_parked) = (false, false, false);
        let is_ready = |state: &QueueState| {
            let is_parked = state.is_parked();
            has_parked |= is_parked;
            !is_parked
        };
        for attempt in self.pending(is_ready).map(|task| task.advance(Effort::Full, u64::MAX)) {
            has_moved |= attempt == Attempt::Moved;
            is_stuck |= attempt == Attempt::Stuck;
        }
        if self.waiter.poll(Sources::REQUEST_SLOT) || has_moved {
            self.waiter.count_move();
            return Attempt::Moved;
        }
        if is_stuck || has_parked { Attempt::Stuck } else { Attempt::Taken }
    }

    fn run(&self) {
        let node_table = self.waiter.node_table();
        let has_core = !self.waiter.is_crowded()
            && node_table.cpus() >= 2 * node_table.size()
            && cpus::allowed().len() > 1;
        let spin = match (has_core, self.waiter.is_crowded()) {
            (true, _) => SPIN_ALONE,
            (_, false) => SPIN_SHARED,
            (_, true) => Duration::ZERO,
        };
        let (mut used, mut tidied) = (primitives::now(), primitives::now());
        while !self.is_stopping.load(Relaxed) {
            let (start, attempt, now) = (primitives::now(), self.pass(), primitives::now());
            if attempt == Attempt::Moved {
                used = now;
            }
            // A peer that has handed it work often has more.
            let expects =
                self.waiter.is_active(Sources::REQUEST_SLOT) && now - used < spin.min(SPIN_SHARED);
            let goes_on = expects
                || attempt == Attempt::Moved
                || attempt == Attempt::Stuck && now - used < spin;
            if goes_on && now - tidied < LINGER {
                continue;
            }
            tidied = now;
            let is_busy = self.unlist(|listed| {
                let state = listed.task.state();
                let events = state.started.load(Relaxed) + state.moves.load(Relaxed);
                if std::mem::replace(&mut listed.events, events) != events {
                    (listed.since, used) = (now, now);
                }
                now - listed.since > LINGER && !state.is_pending()
            });
            if goes_on {
                continue;
            } else if has_core && now - used < spin {
                self.await_summons(now + GLANCE);
                continue;
            }
            let limit = match attempt {
                // Where looking is dear, as with thousands of plans, it stays a small share of the time.
                Attempt::Stuck => {
                    nap(now - used).max(((primitives::now() - start) * 100).min((now - used) / 8))
                }
                _ if is_busy => LOOK,
                _ => Duration::from_secs(86_400),
            };
            let has_work = || {
                !is_busy && !lock(&self.list).is_empty() || self.waiter.poll(Sources::REQUEST_SLOT)
            };
            node_table.agent_sleeps_unless(|| has_work() || self.is_stopping.load(Relaxed), limit);
        }
    }

    fn await_summons(&self, until: Instant) {
        while !self.summons.0.load(Relaxed) && primitives::now() < until {
            std::hint::spin_loop();
        }
        self.summons.0.store(false, Relaxed);
    }

    /// Whether any order is pending.
    pub fn is_busy(&self) -> bool {
        self.pending(|_| true).next().is_some()
    }

    /// Cancels the pending orders of collective queues, or of the others, and returns their number.
    pub fn cancel(&self, collective: bool) -> u64 {
        let chosen = self.pending(|_| true).filter(|task| task.is_collective() == collective);
        chosen.map(|task| task.abort(Error::Cancelled)).sum()
    }

    /// Ends the thread, and forgets the queues that are idle. No other thread may be starting an order.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        // The thread may be starting an order, for which it needs this lock.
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
        self.pass() == Attempt::Moved
    }
}

/// How long to sleep on a step that is not ready. A put rings no event count, so this is how late a signal
/// may be seen: a share of the time waited so far, up to where looking costs next to nothing.
fn nap(waited: Duration) -> Duration {
    (waited / 8).min(Duration::from_millis(2) + waited / 1024).min(Duration::from_millis(10))
}
