//! A queue of work items for one executor, which carries them out one at a time, in order.
//!
//! Invariant: each pending item is either the current item of the [`Execution`] or in the backlog,
//! and only a thread that has locked the `Execution` finishes an item.

use super::any_queue::{AnyQueue, Attempt, Effort, QueueState};
use super::request::{QueueWithAgent, Request};
use super::thread::Agent;
use crate::error::{Error, Result};
use crate::os::stdio::say;
use crate::pe::Pe;
use crate::progress::polling_mutex::PollingMutex;
use crate::progress::subject::Namer;
use crate::site::Site;
use crate::sync::atomic::{AtomicBool, Ordering::*};
use crate::sync::mutex::{Mutex, lock};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

/// Where a work item stands when its executor returns.
#[derive(Clone, Copy)]
pub enum WorkStatus {
    /// The item is finished.
    Done,
    /// The item needs a message from the given peer.
    AwaitingPeer(Pe),
    /// The item needs this signal to reach this value.
    AwaitingSignal(&'static AtomicU64, u64),
    /// The item needs more [`Effort`], or has run long enough that other queues should get a turn.
    Paused,
}

/// Something that carries out work items, a step at a time.
pub trait Executor: Send + 'static {
    /// A work item.
    type Work: Send;
    /// Whether the items are collective calls.
    const IS_COLLECTIVE: bool;
    /// Begins `item`, or continues it.
    fn advance(&mut self, item: &mut Self::Work, effort: Effort) -> Result<WorkStatus>;
    /// A count that changes with every step.
    fn steps_taken(&self) -> u64;
    /// Gives up the current item, and any that were to follow.
    fn abandon(&mut self);
    /// Where the current item stands, for the report of a hang.
    fn describe(&self, _item: &Self::Work, _name: Namer) -> Option<String> {
        None
    }
}

/// The executor and its current item. The thread that locks this runs the queue.
struct Execution<E: Executor> {
    executor: E,
    item: Option<E::Work>,
    peer_wait: Option<PeerWait>,
}

/// A wait for one message from a peer.
struct PeerWait {
    since: Instant,
    /// How far into the wait to check again whether the peer is alive.
    next_check: Duration,
    is_peer_gone: bool,
}

/// An executor and its work items. Any thread may use the queue.
pub struct Queue<E: Executor> {
    state: QueueState,
    execution: PollingMutex<Execution<E>>,
    /// The items that have been started, and that the executor has not got to yet. They have their own lock, so that starting an item never
    /// waits for a step.
    backlog: Mutex<VecDeque<E::Work>>,
    /// Whether an item has been started without a request, so that nobody would see its error.
    has_item_without_request: AtomicBool,
    agent: Arc<Agent>,
}

impl<E: Executor> Queue<E> {
    /// An empty queue.
    pub fn new(agent: &Arc<Agent>, executor: E) -> Arc<Self> {
        let execution = PollingMutex::new(Execution { executor, item: None, peer_wait: None });
        Arc::new(Self {
            state: QueueState::default(),
            execution,
            backlog: Mutex::default(),
            has_item_without_request: false.into(),
            agent: agent.clone(),
        })
    }

    /// Starts `item` without waiting, and returns its number.
    #[inline(always)]
    pub fn start(self: &Arc<Self>, item: E::Work) -> u64 {
        if let Some(observer) = self.agent.waiter.observer() {
            observer.starts_work();
        }
        let mut execution = self.execution.try_lock();
        let started = &self.state.started;
        let finished = self.state.finished.load(Relaxed);
        // If every earlier item has finished, this item skips the backlog.
        // Both changes of `started` pair with `Agent::unlist`: either the agent sees the new item and keeps the
        // queue on its list, or `hand_over` sees that the queue is off the list.
        let number = match &mut execution {
            Some(execution)
                if started.compare_exchange(finished, finished + 1, SeqCst, Relaxed).is_ok() =>
            {
                execution.item = Some(item);
                finished
            }
            _ => {
                let mut backlog = lock(&self.backlog);
                backlog.push_back(item);
                started.fetch_add(1, SeqCst)
            }
        };
        let status = execution.map(|mut execution| self.run(&mut execution, Effort::Light, 0));
        if !matches!(status, Some(WorkStatus::Done)) {
            self.hand_over(status);
        }
        number
    }

    /// Leaves the pending items to the agent. `status` is `None` if another thread holds the queue.
    fn hand_over(self: &Arc<Self>, status: Option<WorkStatus>) {
        self.agent.waiter.node_table().set_needs_agent(true);
        // An item that waits for a peer gives the agent nothing to do yet. That peer wakes the agent if it must.
        if !matches!(status, Some(WorkStatus::AwaitingPeer(_))) {
            self.agent.hint_work();
        }
        // Pairs with `Agent::unlist`.
        if !self.state.is_listed.load(SeqCst)
            && let Err(error) = self.agent.enlist(self.clone())
        {
            self.abort(error);
        }
    }

    /// Call this before starting an item that will have no request. The queue then prints its next
    /// failure, since no caller could receive the error.
    pub fn expect_item_without_request(&self) {
        self.has_item_without_request.store(true, Relaxed);
    }

    /// Frees the recorded errors, unless a request that could ask for one still exists.
    pub fn forget_failures(self: &Arc<Self>) {
        // Besides requests, the queue's owner and the agent's list hold references. So does a
        // thread that is polling the queue, and in that case a later call frees the errors.
        if self.agent.is_only_holder(self.state(), || Arc::strong_count(self) - 1) {
            self.state.forget_failures();
        }
    }

    /// Makes a request for the item with this number.
    pub fn request(self: &Arc<Self>, number: u64) -> Request {
        Request {
            queue: self.clone(),
            number,
            site: self.agent.waiter.observer().map(|_| Site::current_or_unknown()),
        }
    }

    /// Whether the item with this number is known to have finished without an error.
    #[inline]
    pub fn has_succeeded(&self, number: u64) -> bool {
        self.state.has_finished(number) && self.state.failure(number).is_none()
    }

    /// How many items have been started.
    pub fn started(&self) -> u64 {
        self.state.started.load(Relaxed)
    }

    /// Changes the executor. Fails if an item is pending.
    pub fn edit<R>(&self, change: impl FnOnce(&mut E) -> R) -> Result<R> {
        let mut execution = self.execution.lock();
        if self.state.is_pending() {
            Err(Error::Running)
        } else {
            Ok(change(&mut execution.executor))
        }
    }

    /// Cancels every pending item. No step of those items runs after this returns.
    pub fn cancel(&self) {
        self.abort(Error::Cancelled);
        if let Some(observer) = self.agent.waiter.observer() {
            observer.joins_work();
        }
    }

    /// Runs items until one cannot finish, or none is left. Items with numbers up to `last` get
    /// `effort`, and later items get `Effort::Light`.
    fn run(&self, execution: &mut Execution<E>, effort: Effort, last: u64) -> WorkStatus {
        /// The most items that one call runs, so that a thread which is helping gets back to its
        /// own work.
        const MAX_ITEMS: u64 = 64;
        let first = self.state.finished.load(Relaxed);
        self.state.set_awaited_signal(None);
        for number in first..first + MAX_ITEMS {
            if execution.item.is_none() && number < self.state.started.load(Relaxed) {
                let mut backlog = lock(&self.backlog);
                execution.item = backlog.pop_front();
                if backlog.is_empty() {
                    backlog.shrink_to(256);
                }
            }
            if execution.item.is_none() {
                return WorkStatus::Done;
            }
            let effort = if number <= last { effort } else { Effort::Light };
            let advance = || -> Result<WorkStatus> {
                let status = execution
                    .executor
                    .advance(execution.item.as_mut().expect("checked above"), effort)?;
                drop(execution.item.take_if(|_| matches!(status, WorkStatus::Done)));
                Ok(status)
            };
            // A reduction's operator may be the program's, so calling or dropping it may panic.
            match catch_unwind(AssertUnwindSafe(advance)).map_err(std::mem::forget) {
                Ok(Ok(WorkStatus::Done)) => {}
                Ok(Ok(status)) => {
                    if let WorkStatus::AwaitingSignal(signal, threshold) = status {
                        self.state.set_awaited_signal(Some((signal, threshold)));
                    }
                    return status;
                }
                Ok(Err(error)) => _ = self.fail(execution, error),
                Err(()) => _ = self.fail(execution, Error::OperatorPanicked),
            }
            // A failure has finished this item and all that were pending.
            if self.state.has_finished(number) {
                break;
            }
            self.state.finished.store(number + 1, Release); // Pairs with `QueueState::has_finished`.
        }
        WorkStatus::Paused
    }

    /// Fails every pending item, and returns how many there were.
    #[cold]
    fn fail(&self, execution: &mut Execution<E>, error: Error) -> u64 {
        let (end, items) = {
            let mut backlog = lock(&self.backlog);
            (self.started(), std::mem::take(&mut *backlog))
        };
        let count = end - self.state.finished.load(Relaxed);
        if count > 0 {
            execution.executor.abandon();
            // An item may borrow from the thread that waits for it, so the items are dropped before
            // they are marked as finished.
            for item in execution.item.take().into_iter().chain(items) {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(item))).map_err(std::mem::forget);
            }
            execution.peer_wait = None;
            self.state.set_awaited_signal(None);
            if !matches!(error, Error::Cancelled)
                && self.has_item_without_request.swap(false, Relaxed)
            {
                let me = self.agent.waiter.node_table().me();
                say(format_args!("{me}: an operation that has no request failed: {error}"));
            }
            self.state.fail(end, error);
        }
        count
    }

    /// Called when an attempt is blocked on `peer`. It wakes the peer's agent if the wait goes on,
    /// and fails the pending items if the peer is gone.
    fn check_on_peer(&self, execution: &mut Execution<E>, peer: Pe) {
        /// In a shorter wait, the peer may be about to send the message without being woken.
        const WAKE_PEER_AFTER: Duration = Duration::from_micros(10);
        /// The launcher knows why a PE has ended, so it gets this long to report that first.
        const FIRST_CHECK: Duration = Duration::from_millis(400);
        const CHECK_PERIOD: Duration = Duration::from_millis(100);
        let new_wait =
            || PeerWait { since: Instant::now(), next_check: FIRST_CHECK, is_peer_gone: false };
        let peer_wait = execution.peer_wait.get_or_insert_with(new_wait);
        let node_table = self.agent.waiter.node_table();
        let waited = peer_wait.since.elapsed();
        // The step has been tried again since the peer was found to be gone, so the peer did not
        // send the message before it ended.
        if peer_wait.is_peer_gone {
            self.fail(execution, Error::PeerGone(peer));
        } else if waited > peer_wait.next_check {
            peer_wait.next_check = waited + CHECK_PERIOD;
            peer_wait.is_peer_gone = node_table.is_gone(peer);
        } else if waited > WAKE_PEER_AFTER {
            node_table.wake_agent_if_needed(peer);
        }
    }
}

impl<E: Executor> AnyQueue for Queue<E> {
    #[inline]
    fn state(&self) -> &QueueState {
        &self.state
    }

    fn advance(&self, effort: Effort, last: u64) -> Attempt {
        let Some(execution) = &mut self.execution.try_lock() else { return Attempt::Skipped };
        // The owner has come back to wait, and polls every queue meanwhile. So peers need not wake the agent.
        if effort == Effort::Patient {
            self.agent.waiter.node_table().set_needs_agent(false);
        }
        let position = |execution: &Execution<E>| {
            (execution.executor.steps_taken(), self.state.finished.load(Relaxed))
        };
        let before = position(execution);
        let status = self.run(execution, effort, last);
        if let WorkStatus::AwaitingPeer(peer) = status
            && position(execution) == before
        {
            self.check_on_peer(execution, peer);
        }
        if position(execution) == before {
            return Attempt::Blocked;
        }
        execution.peer_wait = None;
        self.state.moves.store(self.state.moves.load(Relaxed) + 1, Relaxed);
        Attempt::Progressed
    }

    fn abort(&self, error: Error) -> u64 {
        self.fail(&mut self.execution.lock(), error)
    }

    fn is_collective(&self) -> bool {
        E::IS_COLLECTIVE
    }

    fn describe(&self, name: Namer) -> Option<String> {
        // A waiting thread takes the lock again and again, and one that is in a step may keep it for ever.
        const TRIES: usize = 1000;
        let pause = || std::thread::sleep(Duration::from_micros(20));
        let execution = (0..TRIES).find_map(|_| {
            self.execution.try_lock().or_else(|| {
                pause();
                None
            })
        });
        let Some(execution) = execution else {
            return Some("a plan or a collective is in a step".into());
        };
        execution.executor.describe(execution.item.as_ref()?, name)
    }
}

impl<E: Executor> QueueWithAgent for Queue<E> {
    fn agent(&self) -> &Agent {
        &self.agent
    }
}
