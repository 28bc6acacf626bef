//! Plans: lists of steps that are prepared once, and run any number of times without their owner.
//!
//! A plan's collective steps have a sequence of their own. When a plan runs depends on its signals, so
//! members could not agree on its order among the team's other calls.

use crate::error::Result;
use crate::inspect::Inspector;
use crate::memory::symmetric::Span;
use crate::pe::Pe;
use crate::progress::agent::{Agent, Effort, Executor, Queue, Request, Stop};
use crate::site::Site;

use crate::context::route::{Change, LoadInto, Route};
use crate::kernel::bytes::{Access, Bytes, Read, Scratch, Write};
use crate::kernel::reduce::Fold;
use crate::kernel::strided::Blocks;
use crate::progress::waiter::Wait;
use crate::protocol::stream::Stream;
use crate::team::Team;
use crate::team::call::{CollectiveCall, Operator};
use crate::team::sequence::CallSequence;
use crate::transport::shm::{Atomic, Signal};

use std::sync::Arc;

/// Bytes on one PE.
#[derive(Clone, Copy)]
pub struct Target<A>(pub Span<'static, A>, pub Pe);

impl<A: Access> Target<A> {
    /// Bytes of this process, symmetric or not.
    pub fn local(bytes: Bytes<'static, A>) -> Self {
        Self(Span::private(bytes), Pe(0))
    }
}

/// One thing that a plan does.
#[expect(missing_docs, reason = "each variant's comment names its fields")]
pub enum Step {
    /// Run `k` goes on once the `signal` is at least `threshold + k * stride`.
    Wait { signal: Bytes<'static, Read>, threshold: u64, stride: u64 },
    /// A put or a get.
    Copy { to: Target<Write>, from: Target<Read> },
    /// The same, of blocks.
    Strided { to: Target<Write>, to_blocks: Blocks, from: Target<Read>, blocks: Blocks },
    /// A put-with-signal.
    PutSignal { to: Target<Write>, from: Target<Read>, word: Target<Write>, signal: Signal },
    /// A bare signal.
    Signal { word: Target<Write>, signal: Signal },
    /// An atomic read of an aligned word into `old`.
    Fetch { word: Target<Read>, old: Bytes<'static, Write> },
    /// An atomic on an aligned word. What it gives goes to `old`.
    Atomic { word: Target<Write>, atomic: Atomic, old: Option<Bytes<'static, Write>> },
    /// `dest = dest op source`, on this PE.
    Fold { dest: Bytes<'static, Write>, source: Bytes<'static, Read>, operator: Operator },
    /// A fence.
    Fence,
    /// A quiet.
    Quiet,
    /// A collective call. [`Plan::add_collective`] makes these.
    Collective(CollectiveCall),
}

impl Step {
    /// The bytes that it moves.
    fn bytes(&self) -> usize {
        match self {
            Self::Copy { from, .. } | Self::Strided { from, .. } | Self::PutSignal { from, .. } => {
                from.0.len()
            }
            Self::Fold { source, .. } => source.len(),
            Self::Collective(order) => order.bytes(),
            _ => 0,
        }
    }
}

/// The steps, and where the plan is in them. An order is the number of runs that are left of a start.
struct Runner {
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

impl Runner {
    fn take_turn(&mut self, runs: &mut usize, effort: Effort) -> Result<Stop> {
        /// A turn's worth of steps, and of bytes. Other queues and a cancel then get theirs.
        const TURN: (usize, usize) = (256, 1 << 20);
        if self.steps.is_empty() {
            self.run = self.run.wrapping_add(std::mem::take(runs) as u64);
        }
        let mut spent = (0, 0);
        while *runs > 0 {
            if spent.0 >= TURN.0 || spent.1 >= TURN.1 || !effort.covers(spent.1) {
                return Ok(Stop::Paused);
            }
            match self.take_next(effort)? {
                Stop::Done => spent = (spent.0 + 1, spent.1 + self.steps[self.next].bytes()),
                stop => return Ok(stop),
            }
            (self.next, self.steps_taken) = (self.next + 1, self.steps_taken + 1);
            if self.next == self.steps.len() {
                (self.next, self.run, *runs) = (0, self.run + 1, *runs - 1);
            }
        }
        if effort == Effort::Light && self.stream.is_some() && self.steps_taken > 0 {
            return Ok(Stop::Paused);
        }
        Route(self.stream.as_ref()).quiet();
        Ok(Stop::Done)
    }

    fn push(&mut self, step: Step) {
        self.steps.push(step);
        self.inspection.iter_mut().for_each(|(_, sites)| sites.push(Site::current_or_unknown()));
    }

    #[inline]
    fn take_next(&mut self, effort: Effort) -> Result<Stop> {
        let Some((inspector, sites)) = &self.inspection else { return self.take_step(effort) };
        let (inspector, site) = (inspector.clone(), sites[self.next]);
        match self.steps[self.next] {
            Step::Collective(_) => self.take_step(effort),
            Step::Wait { signal, .. } => self.take_step(effort).inspect(|stop| {
                if let Stop::Done = stop {
                    inspector.on_behalf(site, true, || inspector.watch_at::<u64>(signal));
                }
            }),
            _ if effort == Effort::Light => Ok(Stop::Paused),
            _ => inspector.on_behalf(site, true, || self.take_step(effort)),
        }
    }

    fn take_step(&mut self, effort: Effort) -> Result<Stop> {
        let route = Route(self.stream.as_ref());
        match &self.steps[self.next] {
            Step::Collective(order) => {
                return self.sequence.as_mut().expect("it came with a lane").follow(order, effort);
            }
            step if !effort.covers(step.bytes()) => return Ok(Stop::Paused),
            Step::Wait { signal, threshold, stride } => {
                // A threshold past the largest signal is never reached.
                let threshold = u128::from(*threshold) + u128::from(self.run) * u128::from(*stride);
                let is_reached = || u128::from(signal.load::<u64>()) >= threshold;
                let spins = effort == Effort::Patient;
                if !(is_reached() || spins && self.agent.waiter.soon(is_reached)) {
                    return Ok(Stop::Until(
                        // SAFETY: the agent only loads the word that it waits for.
                        unsafe { signal.as_atomic() },
                        threshold.try_into().unwrap_or(u64::MAX),
                    ));
                }
            }
            // Any of the rest may wait for another node.
            _ if effort == Effort::Light && route.0.is_some() => return Ok(Stop::Paused),
            Step::Copy { to, from } => route.copy((to.0, to.1), (from.0, from.1)),
            Step::Strided { to, to_blocks, from, blocks } => {
                route.copy_blocks((to.0, to.1, *to_blocks), (from.0, from.1, *blocks))
            }
            Step::PutSignal { to, from, word, signal } => {
                route.put_signal(to.0, from.0.on(from.1), word.0, *signal, to.1)
            }
            Step::Signal { word, signal } => route.perform(*signal, word.0, word.1),
            Step::Fetch { word, old } => route.perform(LoadInto(*old), word.0, word.1),
            Step::Atomic { word, atomic, old } => {
                route.perform(
                    Change { atomic: *atomic, len: word.0.len(), old: *old },
                    word.0,
                    word.1,
                );
            }
            Step::Fold { dest, source, operator } => {
                let mut copy = dest.overlaps_shifted(*source).then(|| Scratch::copy_of(*source));
                let source = copy.as_mut().map_or(*source, |copy| copy.bytes().readable());
                Fold::fold(&**operator, *dest, dest.readable(), source);
            }
            Step::Fence => route.fence(),
            Step::Quiet => route.quiet(),
        }
        Ok(Stop::Done)
    }
}

impl Executor for Runner {
    type Work = usize;
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, runs: &mut usize, effort: Effort) -> Result<Stop> {
        let before = self.steps_taken;
        let stop = self.take_turn(runs, effort);
        self.stream.iter().filter(|_| self.steps_taken != before).for_each(|stream| stream.flush());
        stop
    }

    fn steps_taken(&self) -> u64 {
        self.steps_taken + self.sequence.as_ref().map_or(0, CallSequence::steps_taken)
    }

    /// A run counts once it is past its first step. Peers cannot go on with a collective that this
    /// member has left half way, or that such a run will now never reach.
    fn abandon(&mut self) {
        Route(self.stream.as_ref()).quiet();
        let is_begun =
            self.next > 0 || self.sequence.as_ref().is_some_and(CallSequence::is_in_call);
        if is_begun {
            if self.steps[self.next..].iter().any(|step| matches!(step, Step::Collective(_))) {
                self.sequence.iter_mut().for_each(CallSequence::abandon);
            }
            (self.next, self.run) = (0, self.run + 1);
        }
    }
}

/// A plan. Dropping it cancels it, and waits for nobody.
pub struct Plan {
    queue: Arc<Queue<Runner>>,
    /// The copy of the team whose sequence it has.
    own_team: Option<Team>,
}

impl Plan {
    /// A plan of no steps, on the PE that is a member of `team`.
    pub fn new(team: &Team) -> Self {
        let agent = team.agent();
        let runner = Runner {
            agent: agent.clone(),
            stream: team.new_stream(),
            steps: Vec::new(),
            inspection: team.inspector().map(|inspector| (inspector.clone(), Vec::new())),
            sequence: None,
            run: 0,
            next: 0,
            steps_taken: 0,
        };
        Self { queue: Queue::new(agent, runner), own_team: None }
    }

    /// Appends a step that is no collective, unless the plan is running.
    pub fn add(&mut self, step: Step) -> Result<()> {
        assert!(!matches!(step, Step::Collective(_)));
        self.queue.edit(|runner| runner.push(step))
    }

    /// Appends a collective call, unless the plan is running. All members of `team`, which is the same
    /// each time, call it together.
    pub fn add_collective(&mut self, team: &Team, mut order: CollectiveCall) -> Result<()> {
        order.note_site();
        self.queue.edit(|_| ())?;
        team.sync(order.tag().in_plan())?;
        let own_team = match &mut self.own_team {
            Some(own_team) => own_team,
            none => none.insert(team.duplicate()?),
        };
        self.queue.edit(|runner| {
            runner.sequence.get_or_insert_with(|| own_team.new_sequence());
            if order.is_quiet() {
                runner.push(Step::Quiet);
            }
            runner.push(Step::Collective(order));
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
        self.queue.edit(|runner| runner.run)
    }

    /// What lets the agent start it.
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
            .edit(|runner| (runner.steps, runner.sequence) = (Vec::new(), None))
            .is_err()
        {
            self.cancel();
        }
        self.own_team.take().into_iter().for_each(Team::retire);
    }
}

/// Starts a plan from any thread. Once that has been dropped, its runs do nothing.
#[derive(Clone)]
pub struct Starter(Arc<Queue<Runner>>);

impl Starter {
    /// As [`Plan::release`].
    pub fn release(&self, runs: usize) {
        self.0.expect_orphan();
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
