//! A queue of orders for one machine, which carries them out one at a time, in order.
//!
//! Invariant: the pending orders are in the runner or the inbox, and only the runner's holder finishes one.

use super::request::{Attended, Request};
use super::task::{Attempt, Effort, QueueState, Task};
use super::thread::Agent;
use crate::error::{Error, Result};
use crate::os::stdio::say;
use crate::pe::Pe;
use crate::progress::polling_mutex::PollingMutex;
use crate::site::Site;
use crate::sync::atomic::{AtomicBool, Ordering::*};
use crate::sync::mutex::{Mutex, lock};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

/// Why a machine has stopped.
#[derive(Clone, Copy)]
pub enum Stop {
    /// The order is finished.
    Done,
    /// It needs a message from this PE.
    For(Pe),
    /// It needs this signal to reach this value.
    Until(&'static AtomicU64, u64),
    /// It needs more effort, or has had its turn.
    Paused,
}

/// Something that carries out orders, a step at a time.
pub trait Executor: Send + 'static {
    /// What it is asked to do.
    type Work: Send;
    /// Whether its orders are collective calls.
    const IS_COLLECTIVE: bool;
    /// Begins `order`, or goes on with it.
    fn advance(&mut self, order: &mut Self::Work, effort: Effort) -> Result<Stop>;
    /// A count that changes with every step.
    fn steps_taken(&self) -> u64;
    /// Gives up the order that it is in, and any that were to follow.
    fn abandon(&mut self);
}

struct Runner<M: Executor> {
    machine: M,
    order: Option<M::Work>,
    stall: Option<Stall>,
}

/// A wait for one message.
struct Stall {
    since: Instant,
    next_look: Duration,
    is_peer_gone: bool,
}

/// A machine and its orders. Any thread may use it.
pub struct Queue<M: Executor> {
    state: QueueState,
    runner: PollingMutex<Runner<M>>,
    /// Apart from the runner, so that starting an order never waits for a step.
    inbox: Mutex<VecDeque<M::Work>>,
    /// Whether it has had an order that nobody can wait for.
    has_orphans: AtomicBool,
    agent: Arc<Agent>,
}

impl<M: Executor> Queue<M> {
    /// An empty queue.
    pub fn new(agent: &Arc<Agent>, machine: M) -> Arc<Self> {
        let runner = PollingMutex::new(Runner { machine, order: None, stall: None });
        let (state, inbox, has_orphans) = Default::default();
        Arc::new(Self { state, runner, inbox, has_orphans, agent: agent.clone() })
    }

    /// Starts `order`, and returns its number. It waits for nothing.
    #[inline(always)]
    pub fn start(self: &Arc<Self>, order: M::Work) -> u64 {
        let mut runner = self.runner.try_lock();
        let (QueueState { started, .. }, idle) = (&self.state, self.state.finished.load(Relaxed));
        // Both changes of `started` pair with `Agent::unlist`.
        let number = match &mut runner {
            Some(runner) if started.compare_exchange(idle, idle + 1, SeqCst, Relaxed).is_ok() => {
                runner.order = Some(order);
                idle
            }
            _ => {
                let mut inbox = lock(&self.inbox);
                inbox.push_back(order);
                started.fetch_add(1, SeqCst)
            }
        };
        let stop = runner.map(|mut runner| self.run(&mut runner, Effort::Light, 0));
        if !matches!(stop, Some(Stop::Done)) {
            self.hand_over(stop);
        }
        number
    }

    fn hand_over(self: &Arc<Self>, stop: Option<Stop>) {
        self.agent.waiter.node_table().set_neglected(true);
        if !matches!(stop, Some(Stop::For(_))) {
            self.agent.summon();
        }
        // Pairs with `Agent::unlist`.
        if !self.state.is_listed.load(SeqCst)
            && let Err(error) = self.agent.enlist(self.clone())
        {
            self.abort(error);
        }
    }

    /// Says that an order is coming that will have no request, so that a failure must be printed.
    pub fn expect_orphan(&self) {
        self.has_orphans.store(true, Relaxed);
    }

    /// Forgets the failures, unless a request could still ask.
    pub fn forget_failures(self: &Arc<Self>) {
        // The other holders are its owner and the agent's list. The agent may hold it a third time for
        // a moment, and then the next call will do.
        if self.agent.holds_alone(self.state(), || Arc::strong_count(self) - 1) {
            self.state.forget_failures();
        }
    }

    /// The request of an order.
    pub fn request(self: &Arc<Self>, order: u64) -> Request {
        Request {
            task: self.clone(),
            order,
            site: self.agent.waiter.observer().and_then(|_| Site::current()),
        }
    }

    /// Whether an order is known to have ended well.
    #[inline]
    pub fn has_succeeded(&self, order: u64) -> bool {
        self.state.has_finished(order) && self.state.failure(order).is_none()
    }

    /// The orders that have been started.
    pub fn started(&self) -> u64 {
        self.state.started.load(Relaxed)
    }

    /// Changes the machine, unless an order is pending.
    pub fn edit<R>(&self, change: impl FnOnce(&mut M) -> R) -> Result<R> {
        let mut runner = self.runner.lock();
        if self.state.is_pending() { Err(Error::Running) } else { Ok(change(&mut runner.machine)) }
    }

    /// Cancels every pending order. No step runs after it returns.
    pub fn cancel(&self) {
        self.abort(Error::Cancelled);
    }

    /// Runs orders until one stops, or none is left.
    fn run(&self, runner: &mut Runner<M>, effort: Effort, last: u64) -> Stop {
        /// The orders that a thread runs for others before it goes back to its own business.
        const FAVOURS: u64 = 64;
        let first = self.state.finished.load(Relaxed);
        self.state.park(None);
        for number in first..first + FAVOURS {
            if runner.order.is_none() && number < self.state.started.load(Relaxed) {
                let mut inbox = lock(&self.inbox);
                runner.order = inbox.pop_front();
                if inbox.is_empty() {
                    inbox.shrink_to(256);
                }
            }
            if runner.order.is_none() {
                return Stop::Done;
            }
            let effort = if number <= last { effort } else { Effort::Light };
            let advance = || -> Result<Stop> {
                let stop =
                    runner.machine.advance(runner.order.as_mut().expect("it has one"), effort)?;
                drop(runner.order.take_if(|_| matches!(stop, Stop::Done)));
                Ok(stop)
            };
            // An operator may be the program's, and so may what its drop does.
            match catch_unwind(AssertUnwindSafe(advance)).map_err(std::mem::forget) {
                Ok(Ok(Stop::Done)) => {}
                Ok(Ok(stop)) => {
                    if let Stop::Until(signal, threshold) = stop {
                        self.state.park(Some((signal, threshold)));
                    }
                    return stop;
                }
                Ok(Err(error)) => _ = self.fail(runner, error),
                Err(()) => _ = self.fail(runner, Error::OperatorPanicked),
            }
            if self.state.has_finished(number) {
                break;
            }
            self.state.finished.store(number + 1, Release); // Pairs with `QueueState::has_finished`.
        }
        Stop::Paused
    }

    /// Fails every pending order, and returns how many there were.
    #[cold]
    fn fail(&self, runner: &mut Runner<M>, error: Error) -> u64 {
        let (end, orders) = {
            let mut inbox = lock(&self.inbox);
            (self.started(), std::mem::take(&mut *inbox))
        };
        let count = end - self.state.finished.load(Relaxed);
        if count > 0 {
            runner.machine.abandon();
            // An order may borrow from whoever waits for it, so it goes first.
            for order in runner.order.take().into_iter().chain(orders) {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(order))).map_err(std::mem::forget);
            }
            runner.stall = None;
            self.state.park(None);
            if !matches!(error, Error::Cancelled) && self.has_orphans.swap(false, Relaxed) {
                let me = self.agent.waiter.node_table().me();
                say(format_args!("{me}: an operation that has no request failed: {error}"));
            }
            self.state.fail(end, error);
        }
        count
    }

    /// Looks after a wait for `peer`: it may need a nudge, or be gone.
    fn attend(&self, runner: &mut Runner<M>, peer: Pe) {
        /// Until then, the peer may be about to do its part by itself.
        const NUDGE: Duration = Duration::from_micros(10);
        /// The launcher knows why a PE has ended, so it speaks first.
        const FIRST_LOOK: Duration = Duration::from_millis(400);
        const NEXT_LOOK: Duration = Duration::from_millis(100);
        let fresh = || Stall { since: Instant::now(), next_look: FIRST_LOOK, is_peer_gone: false };
        let (stall, node_table) =
            (runner.stall.get_or_insert_with(fresh), self.agent.waiter.node_table());
        let waited = stall.since.elapsed();
        // The step has been tried once more since, so the peer did not send it before it went.
        if stall.is_peer_gone {
            self.fail(runner, Error::PeerGone(peer));
        } else if waited > stall.next_look {
            (stall.next_look, stall.is_peer_gone) = (waited + NEXT_LOOK, node_table.is_gone(peer));
        } else if waited > NUDGE {
            node_table.nudge(peer);
        }
    }
}

impl<M: Executor> Task for Queue<M> {
    #[inline]
    fn state(&self) -> &QueueState {
        &self.state
    }

    fn advance(&self, effort: Effort, last: u64) -> Attempt {
        let Some(runner) = &mut self.runner.try_lock() else { return Attempt::Taken };
        if effort == Effort::Patient {
            self.agent.waiter.node_table().set_neglected(false);
        }
        let place =
            |runner: &Runner<M>| (runner.machine.steps_taken(), self.state.finished.load(Relaxed));
        let before = place(runner);
        let stop = self.run(runner, effort, last);
        if let (Stop::For(peer), true) = (stop, place(runner) == before) {
            self.attend(runner, peer);
        }
        if place(runner) == before {
            return Attempt::Stuck;
        }
        runner.stall = None;
        self.state.moves.store(self.state.moves.load(Relaxed) + 1, Relaxed);
        Attempt::Moved
    }

    fn abort(&self, error: Error) -> u64 {
        self.fail(&mut self.runner.lock(), error)
    }

    fn is_collective(&self) -> bool {
        M::IS_COLLECTIVE
    }
}

impl<M: Executor> Attended for Queue<M> {
    fn agent(&self) -> &Agent {
        &self.agent
    }
}
