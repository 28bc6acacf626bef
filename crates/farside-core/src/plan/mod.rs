//! Plans: lists of steps that are prepared once, and run any number of times without their owner.
//!
//! A plan's collective steps have a call sequence of their own. When a plan runs depends on its signals,
//! so the members could not agree on its order among the team's other calls.

mod step;

pub use step::{Step, Target};

use crate::context::indirect::IndirectMemory;
use crate::context::route::Route;
use crate::error::Result;
use crate::inspect::{Inspector, in_background};
use crate::os::stack::with_enough_stack;
use crate::progress::agent::{Agent, Effort, Executor, Queue, Request, WorkStatus};
use crate::progress::subject::{Namer, describe_words};
use crate::progress::waiter::Wait;
use crate::protocol::stream::Stream;
use crate::site::Site;
use crate::team::Team;
use crate::team::call::CollectiveCall;
use crate::team::sequence::CallSequence;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A plan's steps, and how far it has got. Each work item is one start: the number of runs that it has left.
struct PlanExecutor {
    agent: Arc<Agent>,
    stream: Option<Stream>,
    steps: Vec<Step>,
    /// In an inspected job: the inspector, and where each step was added.
    inspection: Option<(Arc<Inspector>, Vec<&'static Site>)>,
    sequence: Option<CallSequence>,
    run: u64,
    next: usize,
    steps_taken: u64,
}

impl PlanExecutor {
    fn take_turn(&mut self, runs: &mut usize, effort: Effort) -> Result<WorkStatus> {
        /// The steps and the bytes after which it pauses, so that other queues and a cancel get a turn.
        const TURN: (usize, usize) = (256, 1 << 20);
        if self.steps.is_empty() {
            self.run = self.run.wrapping_add(std::mem::take(runs) as u64);
        }
        let mut spent = (0, 0);
        while *runs > 0 {
            if spent.0 >= TURN.0 || spent.1 >= TURN.1 || !effort.covers(spent.1) {
                return Ok(WorkStatus::Paused);
            }
            match self.take_next(effort)? {
                WorkStatus::Done => spent = (spent.0 + 1, spent.1 + self.steps[self.next].bytes()),
                stop => return Ok(stop),
            }
            (self.next, self.steps_taken) = (self.next + 1, self.steps_taken + 1);
            if self.next == self.steps.len() {
                (self.next, self.run, *runs) = (0, self.run + 1, *runs - 1);
            }
        }
        if effort == Effort::Light && self.stream.is_some() && self.steps_taken > 0 {
            return Ok(WorkStatus::Paused);
        }
        Route(self.stream.as_ref()).quiet();
        Ok(WorkStatus::Done)
    }

    fn push(&mut self, step: Step) {
        self.steps.push(step);
        if let Some((_, sites)) = &mut self.inspection {
            sites.push(Site::current_or_unknown());
        }
    }

    #[inline]
    fn take_next(&mut self, effort: Effort) -> Result<WorkStatus> {
        let Some((inspector, sites)) = &self.inspection else { return self.take_step(effort) };
        let (inspector, site) = (inspector.clone(), sites[self.next]);
        match self.steps[self.next] {
            Step::Collective(_) => self.take_step(effort),
            Step::Wait { signal, .. } => self.take_step(effort).inspect(|stop| {
                if let WorkStatus::Done = stop {
                    inspector.run_as_call(site, true, || inspector.watch_at::<u64>(signal));
                }
            }),
            _ if effort == Effort::Light => Ok(WorkStatus::Paused),
            _ => inspector.run_as_call(site, true, || self.take_step(effort)),
        }
    }

    fn take_step(&mut self, effort: Effort) -> Result<WorkStatus> {
        let route = Route(self.stream.as_ref());
        match &mut self.steps[self.next] {
            Step::Collective(call) => {
                self.sequence.as_mut().expect("it came with a sequence").run_call(call, effort)
            }
            step if !effort.covers(step.bytes()) => Ok(WorkStatus::Paused),
            step @ Step::Wait { .. } => match step.take(route, self.run)? {
                WorkStatus::AwaitingSignal(word, threshold)
                    if effort == Effort::Patient
                        && self.agent.waiter.soon(|| word.load(Relaxed) >= threshold) =>
                {
                    step.take(route, self.run)
                }
                stop => Ok(stop),
            },
            // Any other step may wait for another node.
            _ if effort == Effort::Light && route.0.is_some() => Ok(WorkStatus::Paused),
            step => step.take(route, self.run),
        }
    }
}

impl Executor for PlanExecutor {
    type Work = usize;
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, runs: &mut usize, effort: Effort) -> Result<WorkStatus> {
        let before = self.steps_taken;
        let stop = match self.inspection {
            None => self.take_turn(runs, effort),
            Some(_) => in_background(|| self.take_turn(runs, effort)),
        };
        if let Some(stream) = self.stream.as_ref().filter(|_| self.steps_taken != before) {
            stream.flush();
        }
        stop
    }

    fn steps_taken(&self) -> u64 {
        self.steps_taken + self.sequence.as_ref().map_or(0, CallSequence::steps_taken)
    }

    fn describe(&self, _: &usize, name: Namer) -> Option<String> {
        let (number, steps, run) = (self.next + 1, self.steps.len(), self.run);
        let step = match self.steps.get(self.next)? {
            Step::Wait { signal, threshold, stride } => {
                let goal = threshold.saturating_add(run.saturating_mul(*stride));
                format!(", which waits{}", describe_words(name, *signal, Some((">=", goal))))
            }
            Step::Collective(call) => format!(", which is {}", call.tag()),
            _ => String::new(),
        };
        let site = self.inspection.as_ref().map(|(_, sites)| format!(" ({})", sites[self.next]));
        Some(format!(
            "a plan is at step {number} of {steps}{} in run {run}{step}",
            site.unwrap_or_default()
        ))
    }

    /// A run that is past its first step counts as made. If it has a collective step still to come or to
    /// finish, the other members can never complete that, so the call sequence is closed.
    fn abandon(&mut self) {
        Route(self.stream.as_ref()).quiet();
        let is_begun =
            self.next > 0 || self.sequence.as_ref().is_some_and(CallSequence::is_in_call);
        if is_begun {
            if let Some(sequence) = &mut self.sequence
                && self.steps[self.next..].iter().any(|step| matches!(step, Step::Collective(_)))
            {
                sequence.abandon();
            }
            (self.next, self.run) = (0, self.run + 1);
        }
    }
}

/// A plan. Dropping it cancels it, and waits for nobody.
pub struct Plan {
    queue: Arc<Queue<PlanExecutor>>,
    /// The duplicate of its team, whose call sequence its collective steps use.
    own_team: Option<Team>,
    /// Whether its stream has the layer for indirect memory.
    is_indirect: bool,
}

impl Plan {
    /// A plan of no steps, on the PE that is a member of `team`.
    pub fn new(team: &Team) -> Self {
        let agent = team.agent();
        let executor = PlanExecutor {
            agent: agent.clone(),
            stream: team.runtime().new_stream(),
            steps: Vec::new(),
            inspection: team.inspector().map(|inspector| (inspector.clone(), Vec::new())),
            sequence: None,
            run: 0,
            next: 0,
            steps_taken: 0,
        };
        Self { queue: Queue::new(agent, executor), own_team: None, is_indirect: false }
    }

    /// Appends a step other than a collective call, unless the plan is running.
    pub fn add(&mut self, step: Step) -> Result<()> {
        assert!(!matches!(step, Step::Collective(_)));
        self.queue.edit(|executor| executor.push(step))
    }

    /// Like [`Self::add`], for a step whose target may be in `indirect` memory. One side of a transfer is a [`Target::local`].
    pub fn add_reaching(&mut self, indirect: &Arc<IndirectMemory>, step: Step) -> Result<()> {
        if step.is_indirect(indirect)? && !self.is_indirect {
            self.queue.edit(|executor| {
                executor.stream = Some(indirect.layer(Route(executor.stream.as_ref())))
            })?;
            self.is_indirect = true;
        }
        self.add(step)
    }

    /// Appends a collective call, unless the plan is running. All members of `team`, which is the same
    /// each time, call it together.
    pub fn add_collective(&mut self, team: &Team, mut call: CollectiveCall) -> Result<()> {
        call.note_site();
        self.queue.edit(|_| ())?;
        team.sync(call.tag().in_plan())?;
        let own_team = match &mut self.own_team {
            Some(own_team) => own_team,
            none => none.insert(team.duplicate()?),
        };
        self.queue.edit(|executor| {
            with_enough_stack(|| {
                _ = executor.sequence.get_or_insert_with(|| own_team.new_sequence())
            });
            if call.is_quiet() {
                executor.push(Step::Quiet);
            }
            executor.push(Step::Collective(call));
        })
    }

    /// Starts `runs` runs, after those that are pending.
    pub fn start(&self, runs: usize) -> Request {
        self.queue.forget_failures();
        self.queue.request(self.queue.start(runs))
    }

    /// The same, for runs that nobody will wait for.
    pub fn release(&self, runs: usize) {
        self.queue.forget_failures();
        self.starter().release(runs);
    }

    /// The runs that it has made, unless it is running.
    pub fn runs_made(&self) -> Result<u64> {
        self.queue.edit(|executor| executor.run)
    }

    /// A handle by which another thread, such as the agent's, can start it.
    pub fn starter(&self) -> Starter {
        Starter(self.queue.clone())
    }

    /// Ends every pending start. No step runs after it returns.
    pub fn cancel(&self) {
        self.queue.cancel();
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // A request or a starter may keep the queue, but the steps' buffers and operators are good only until now.
        while self
            .queue
            .edit(|executor| (executor.steps, executor.sequence) = (Vec::new(), None))
            .is_err()
        {
            self.cancel();
        }
        if let Some(team) = self.own_team.take() {
            team.retire();
        }
    }
}

/// Starts a plan from any thread. Once the plan has been dropped, its runs do nothing.
#[derive(Clone)]
pub struct Starter(Arc<Queue<PlanExecutor>>);

impl Starter {
    /// As [`Plan::release`].
    pub fn release(&self, runs: usize) {
        self.0.expect_item_without_request();
        self.0.start(runs);
    }

    /// The request of the plan's latest start, which ends after all earlier ones.
    pub fn latest(&self) -> Option<Request> {
        Some(self.0.request(self.0.started().checked_sub(1)?))
    }
}

impl PartialEq for Starter {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
