//! Teams: who belongs, and how their members keep in step.

pub mod butterfly;
pub mod call;
mod copies;
pub mod counters;
mod messages;
pub mod node;
pub(crate) mod overlap;
pub mod rounds;
pub mod sequence;
mod split;
pub mod sync_slots;
pub mod tag;

use crate::context::route::Route;
use crate::context::shared::SharedContexts;
use crate::error::Result;
use crate::inspect::{CollectiveId, Contribution, Inspector};
use crate::kernel::bytes::Bytes;
use crate::kernel::hash::digest;
use crate::kernel::reduce::{Elementwise, ReduceKind};
use crate::memory::symmetric::Span;
use crate::pe::PeSet;
use crate::progress::agent::{Agent, Outcome, Queue, Request};
use crate::progress::waiter::Wait;
use crate::protocol::stream::Stream;
use crate::protocol::{Line, Topic};
use crate::schedule::{Call, Placement};
use crate::sync::lock;
use crate::transport::shm;
use call::{CollectiveCall, Operands};
use messages::Messages;
use node::{Node, Slot, TeamSlots};
use rounds::{Member, Progress};
use sequence::CallSequence;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use sync_slots::SyncSlots;
use tag::{Kind, Tag};

/// The boards of a pair.
const BLOCKING: usize = 0;
const NONBLOCKING: usize = 1;

/// Combines two pairs of a least and a greatest.
pub(crate) fn widen(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
    [a[0].min(b[0]), a[1].max(b[1])]
}

/// A team that this PE belongs to. One thread at a time makes collective calls on it.
pub struct Team {
    shape: PeSet,
    rank: usize,
    /// This member's slot.
    slot: Slot,
    team_slots: TeamSlots,
    progress: Progress,
    /// Its blocking calls, if it spans nodes. Otherwise they go by rounds.
    spanning: Option<Box<Mutex<CallSequence>>>,
    /// Whether the job is inspected, and the blocking calls that the inspector has seen.
    is_inspected: bool,
    blocking_calls: AtomicU64,
    /// Its nonblocking calls.
    sequence: OnceLock<Arc<Queue<CallSequence>>>,
    /// One more than the number of the last call that was left to the team.
    entrusted: AtomicU64,
    /// What all members call it, how often it has been split, and how often its sequence has been reset.
    name: u64,
    splits: AtomicU64,
    resets: AtomicU64,
}

impl Team {
    /// A team of these PEs, on a slot that is set aside for it.
    pub fn predefined(node: &Arc<Node>, shape: PeSet, slot: Slot) -> Self {
        let rank = shape.rank_of(node.locality().me()).expect("this PE is a member");
        Self::new(node, shape, rank, slot.into(), |_| slot)
    }

    /// `slot_of` is asked about the members on this node.
    fn new(
        node: &Arc<Node>,
        shape: PeSet,
        rank: usize,
        name: u64,
        slot_of: impl Fn(usize) -> Slot,
    ) -> Self {
        let on_node = |other| if node.locality().has(shape.pe(other)) { other } else { rank };
        let team_slots = TeamSlots::new(
            node,
            (0..shape.size()).map(on_node).map(|rank| (shape.pe(rank), slot_of(rank))),
        );
        let (progress, spanning, sequence, entrusted, splits, resets) = Default::default();
        let mut team = Self {
            shape,
            rank,
            slot: slot_of(rank),
            team_slots,
            progress,
            spanning,
            is_inspected: node.inspector.is_some(),
            blocking_calls: 0.into(),
            sequence,
            entrusted,
            name,
            splits,
            resets,
        };
        team.spanning =
            (!node.locality().has_all(shape)).then(|| Box::new(team.sequence_on(BLOCKING).into()));
        team
    }

    /// Whether it has members on other nodes.
    #[inline(always)]
    pub fn spans_nodes(&self) -> bool {
        self.spanning.is_some()
    }

    /// Makes a blocking call on a team that spans nodes.
    #[inline(never)]
    pub fn run(&self, operands: &Operands) -> Result<()> {
        let sequence = self.spanning.as_ref().expect("it spans nodes");
        lock(sequence).complete(operands, self.team_slots.waiter())
    }

    /// The default context's route.
    #[inline(always)]
    pub fn route(&self) -> Route<'_> {
        Route(self.team_slots.node().default.as_ref())
    }

    /// The route of accesses to this PE's own memory that are complete when they return.
    #[inline(always)]
    pub fn own_route(&self) -> Route<'_> {
        Route(self.team_slots.node().own.as_ref())
    }

    /// The job's inspector, if it has one.
    #[inline(always)]
    pub fn inspector(&self) -> Option<&Arc<Inspector>> {
        if self.is_inspected { self.team_slots.node().inspector.as_ref() } else { None }
    }

    /// Shows a blocking call to the inspector, if there is one.
    #[inline(always)]
    pub fn inspect_collective<'a>(
        &self,
        tag: Tag,
        share: impl FnOnce() -> Contribution<'a>,
    ) -> Result<()> {
        if self.is_inspected { self.inspect_slowly(tag, share()) } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn inspect_slowly(&self, tag: Tag, share: Contribution) -> Result<()> {
        let Self { shape, rank, name, .. } = *self;
        let id =
            CollectiveId { shape, rank, name, number: self.blocking_calls.fetch_add(1, Relaxed) };
        let extremes = |word| self.fold(Kind::Check.into(), [word; 2], widen);
        self.inspector()
            .map_or(Ok(()), |inspector| inspector.inspect_collective(id, tag, share, &extremes))
    }

    /// A stream for a private context or a plan, if the job needs streams.
    pub fn new_stream(&self) -> Option<Stream> {
        self.team_slots.node().new_stream()
    }

    /// The same, for a context that barriers complete.
    pub fn new_shared_stream(&self) -> Option<Stream> {
        self.team_slots.node().new_shared_stream()
    }

    /// This PE's contexts of that kind.
    #[inline(always)]
    pub fn shared_contexts(&self) -> &Arc<SharedContexts> {
        &self.team_slots.node().shared
    }

    /// A line for requests to a service, if the job has several nodes.
    pub fn new_line(&self, topic: Topic) -> Option<Line> {
        self.team_slots.node().uplink.as_ref().map(|uplink| uplink.streams.line(topic))
    }

    /// Completes the operations of all of this PE's contexts.
    pub fn quiet_all(&self) {
        self.inspector().into_iter().for_each(|inspector| inspector.quiet_all());
        self.shared_contexts().complete();
        shm::complete_writes();
        self.team_slots.node().uplink.iter().for_each(|uplink| uplink.streams.quiet());
    }

    /// Returns once every member has entered. Their earlier stores are then visible.
    #[inline]
    pub fn sync(&self, tag: impl Into<Tag>) -> Result<()> {
        let tag = tag.into();
        self.inspect_collective(tag, Contribution::default)?;
        if self.spans_nodes() {
            return self.run(&Operands::new(
                Call::Sync,
                tag,
                None,
                &Span::private(Bytes::of::<u8>(&[])),
            ));
        }
        rounds::barrier(self, tag)
    }

    /// Completes what every kind of barrier does: the default context and the shared ones. The caller
    /// then fences this thread's stores.
    #[inline(always)]
    pub fn complete_for_barrier(&self) {
        self.shared_contexts().complete();
        if let Route(Some(_)) = self.route() {
            self.route().quiet();
            if let Some(inspector) = self.inspector() {
                inspector.note_barrier();
            }
        }
    }

    /// A sync that first completes those contexts. On a node, a post is a release followed by a full
    /// fence, which completes the stores.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.complete_for_barrier();
        self.team_slots.node().huge_pages.catch_up();
        self.sync(Kind::Barrier)
    }

    /// Combines every member's `value` with `fold`, in rank order. It is a barrier too.
    pub fn combine<const N: usize>(
        &self,
        tag: impl Into<Tag>,
        value: [u64; N],
        fold: impl Fn([u64; N], [u64; N]) -> [u64; N],
    ) -> Result<[u64; N]> {
        let tag = tag.into();
        self.inspect_collective(tag, Contribution::default)?;
        self.fold(tag, value, fold)
    }

    fn fold<const N: usize>(
        &self,
        tag: Tag,
        mut total: [u64; N],
        fold: impl Fn([u64; N], [u64; N]) -> [u64; N],
    ) -> Result<[u64; N]> {
        const { assert!(cfg!(loom) || N <= sync_slots::WORDS) };
        if self.spans_nodes() {
            let (call, buffer) = (
                Call::Reduce { len: 8 * N, element: 8 * N, reach: ReduceKind::All },
                Span::private(Bytes::of_mut(&mut total)),
            );
            // SAFETY: any bytes make words.
            let operator = &unsafe { Elementwise::new(fold) };
            self.run(&Operands {
                operator: Some(operator),
                ..Operands::new(call, tag, Some(&buffer), &buffer.readable())
            })?;
        } else {
            rounds::exchange(
                self,
                tag,
                &mut total,
                N,
                |left, right| *left = fold(*left, *right),
                |_| {},
            )?;
        }
        Ok(total)
    }

    /// The least and the greatest of the members' figures.
    pub fn extremes(&self, tag: impl Into<Tag>, figure: usize) -> Result<[usize; 2]> {
        Ok(self.combine(tag, [figure as u64; 2], widen)?.map(|figure| figure as usize))
    }

    /// This PE's agent.
    pub fn agent(&self) -> &Arc<Agent> {
        &self.team_slots.node().agent
    }

    fn sequence_id(&self, which: usize) -> u64 {
        digest((self.name, which, if which == BLOCKING { 0 } else { self.resets.load(Relaxed) }))
    }

    fn sequence_on(&self, which: usize) -> CallSequence {
        let node = self.team_slots.node();
        let uplink = node.uplink.as_ref().filter(|_| !node.locality().has_all(self.shape));
        let nodes: Vec<_> = (0..self.shape.size())
            .map(|rank| uplink.map_or(0, |up| up.network.node_of(self.shape.pe(rank))))
            .collect();
        let mail = uplink.map(|uplink| (uplink.network.clone(), self.sequence_id(which)));
        let messages =
            Messages::new(self.shape, self.rank, Some((self.team_slots.clone(), which)), mail);
        CallSequence::new(
            messages,
            Placement::new(nodes.chunk_by(|a, b| a == b).map(<[_]>::len)),
            uplink.map(|up| up.collective.clone()),
        )
    }

    /// A sequence on this team's second boards, which can serve only one.
    pub(crate) fn new_sequence(&self) -> CallSequence {
        let inspection =
            self.inspector().map(|inspector| (inspector.clone(), self.sequence_id(NONBLOCKING)));
        self.sequence_on(NONBLOCKING).inspected_by(inspection)
    }

    /// A sequence for one call among PEs that have no team, if they span nodes. All give the same `name`.
    pub(crate) fn active_set_sequence(
        &self,
        shape: PeSet,
        rank: usize,
        name: impl Hash,
    ) -> Option<CallSequence> {
        let uplink = self
            .team_slots
            .node()
            .uplink
            .as_ref()
            .filter(|_| !self.team_slots.node().locality().has_all(shape))?;
        let messages =
            Messages::new(shape, rank, None, Some((uplink.network.clone(), digest((shape, name)))));
        Some(CallSequence::new(
            messages,
            Placement::new([shape.size()]),
            Some(uplink.collective.clone()),
        ))
    }

    #[inline]
    fn sequence(&self) -> &Arc<Queue<CallSequence>> {
        self.sequence.get_or_init(|| Queue::new(self.agent(), self.new_sequence()))
    }

    #[inline(always)]
    fn enqueue(&self, mut order: CollectiveCall) -> u64 {
        if self.is_inspected {
            order.note_site();
        }
        if order.is_quiet() {
            self.complete_for_barrier();
            shm::complete_writes();
        }
        self.sequence().start(order)
    }

    /// Starts a nonblocking call, and returns its request unless it has succeeded already and the job is not
    /// inspected. Such calls run in the order of their starts, apart from blocking ones.
    #[inline(always)]
    pub fn start(&self, order: CollectiveCall) -> Option<Request> {
        let (number, sequence) = (self.enqueue(order), self.sequence());
        (self.is_inspected || !sequence.has_succeeded(number)).then(|| sequence.request(number))
    }

    /// Starts a nonblocking call that [`Self::complete`] will wait for.
    pub fn start_without_request(&self, order: CollectiveCall) {
        self.sequence().expect_orphan();
        self.entrusted.store(self.enqueue(order) + 1, Relaxed);
    }

    /// Waits for the calls that were left to the team. A call that fails makes all later ones fail.
    pub fn complete(&self) -> Outcome {
        let last = self.entrusted.swap(0, Relaxed).checked_sub(1);
        last.map_or(Ok(()), |number| self.sequence().request(number).wait())
    }

    /// Readies a predefined team for a new start. No member has a pending call.
    pub(crate) fn reset_sequence(&self) {
        self.entrusted.store(0, Relaxed);
        self.resets.fetch_add(1, Relaxed);
        self.sequence.get().into_iter().for_each(|sequence| {
            _ = sequence.edit(|sequence| sequence.reset(self.sequence_id(NONBLOCKING)))
        });
    }
}

impl Member for Team {
    #[inline(always)]
    fn shape(&self) -> PeSet {
        self.shape
    }

    #[inline(always)]
    fn rank(&self) -> usize {
        self.rank
    }

    #[inline(always)]
    fn sync_slots(&self, rank: usize) -> &SyncSlots {
        self.team_slots.get(rank)
    }

    #[inline(always)]
    fn progress(&self) -> &Progress {
        &self.progress
    }

    #[inline(always)]
    fn waiter(&self) -> &impl Wait {
        self.team_slots.waiter()
    }
}
