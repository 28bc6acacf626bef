//! Teams: who belongs, and how their members keep in step.

pub mod board;
pub mod butterfly;
pub mod counters;
mod courier;
pub mod lane;
mod mover;
pub mod node;
pub mod order;
pub(crate) mod overlap;
pub mod rounds;
mod split;
pub mod tag;

use crate::agent::{Agent, Outcome, Queue, Request};
use crate::context::shared::SharedContexts;
use crate::error::Result;
use crate::inspect::{Inspector, Meeting, Share};
use crate::memory::region::Span;
use crate::pe::Shape;
use crate::schedule::{Call, Placement};
use crate::sys::bytes::Bytes;
use crate::sys::digest;
use crate::sys::lock;
use crate::sys::reduce::{Elementwise, Reach};
use crate::sys::waiter::Wait;
use crate::transport::net::{Line, Topic};
use crate::transport::route::Route;
use crate::transport::shm;
use crate::transport::stream::Stream;
use board::Board;
use courier::Courier;
use lane::Lane;
use node::{Boards, Node, Slot};
use order::{Operands, Order};
use rounds::{Member, Progress};
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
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
    shape: Shape,
    rank: usize,
    /// This member's slot.
    slot: Slot,
    boards: Boards,
    progress: Progress,
    /// Its blocking calls, if it spans nodes. Otherwise they go by rounds.
    spanning: Option<Box<Mutex<Lane>>>,
    /// Whether the job is inspected, and the blocking calls that the inspector has seen.
    is_inspected: bool,
    meetings: AtomicU64,
    /// Its nonblocking calls.
    lane: OnceLock<Arc<Queue<Lane>>>,
    /// One more than the number of the last call that was left to the team.
    entrusted: AtomicU64,
    /// What all members call it, how often it has been split, and how often its lane has been reset.
    name: u64,
    splits: AtomicU64,
    resets: AtomicU64,
}

impl Team {
    /// A team of these PEs, on a slot that is set aside for it.
    pub fn predefined(node: &Arc<Node>, shape: Shape, slot: Slot) -> Self {
        let rank = shape.rank_of(node.home().me()).expect("this PE is a member");
        Self::new(node, shape, rank, slot.into(), |_| slot)
    }

    /// `slot_of` is asked about the members on this node.
    fn new(
        node: &Arc<Node>,
        shape: Shape,
        rank: usize,
        name: u64,
        slot_of: impl Fn(usize) -> Slot,
    ) -> Self {
        let near = |other| if node.home().has(shape.pe(other)) { other } else { rank };
        let boards = Boards::new(
            node,
            (0..shape.size()).map(near).map(|rank| (shape.pe(rank), slot_of(rank))),
        );
        let (progress, spanning, lane, entrusted, splits, resets) = Default::default();
        let mut team = Self {
            shape,
            rank,
            slot: slot_of(rank),
            boards,
            progress,
            spanning,
            is_inspected: node.inspector.is_some(),
            meetings: 0.into(),
            lane,
            entrusted,
            name,
            splits,
            resets,
        };
        team.spanning =
            (!node.home().has_all(shape)).then(|| Box::new(team.lane_on(BLOCKING).into()));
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
        let lane = self.spanning.as_ref().expect("it spans nodes");
        lock(lane).complete(operands, self.boards.waiter())
    }

    /// The default context's route.
    #[inline(always)]
    pub fn route(&self) -> Route<'_> {
        Route(self.boards.node().default.as_ref())
    }

    /// The route of accesses to this PE's own memory that are complete when they return.
    #[inline(always)]
    pub fn own_route(&self) -> Route<'_> {
        Route(self.boards.node().own.as_ref())
    }

    /// The job's inspector, if it has one.
    #[inline(always)]
    pub fn inspector(&self) -> Option<&Arc<Inspector>> {
        if self.is_inspected { self.boards.node().inspector.as_ref() } else { None }
    }

    /// Shows a blocking call to the inspector, if there is one.
    #[inline(always)]
    pub fn meet<'a>(&self, tag: Tag, share: impl FnOnce() -> Share<'a>) -> Result<()> {
        if self.is_inspected { self.meet_inspected(tag, share()) } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn meet_inspected(&self, tag: Tag, share: Share) -> Result<()> {
        let Self { shape, rank, name, .. } = *self;
        let meeting = Meeting { shape, rank, name, number: self.meetings.fetch_add(1, Relaxed) };
        let extremes = |word| self.fold(Kind::Check.into(), [word; 2], widen);
        self.inspector().map_or(Ok(()), |inspector| inspector.meet(meeting, tag, share, &extremes))
    }

    /// A stream for a private context or a plan, if the job needs streams.
    pub fn new_stream(&self) -> Option<Stream> {
        self.boards.node().new_stream()
    }

    /// The same, for a context that barriers complete.
    pub fn new_shared_stream(&self) -> Option<Stream> {
        self.boards.node().new_shared_stream()
    }

    /// This PE's contexts of that kind.
    #[inline(always)]
    pub fn shared_contexts(&self) -> &Arc<SharedContexts> {
        &self.boards.node().shared
    }

    /// A line for requests to a service, if the job has several nodes.
    pub fn new_line(&self, topic: Topic) -> Option<Line> {
        self.boards.node().uplink.as_ref().map(|uplink| uplink.streams.line(topic))
    }

    /// Completes the operations of all of this PE's contexts.
    pub fn quiet_all(&self) {
        self.inspector().into_iter().for_each(|inspector| inspector.quiet_all());
        self.shared_contexts().complete();
        shm::complete_writes();
        self.boards.node().uplink.iter().for_each(|uplink| uplink.streams.quiet());
    }

    /// Returns once every member has entered. Their earlier stores are then visible.
    #[inline]
    pub fn sync(&self, tag: impl Into<Tag>) -> Result<()> {
        let tag = tag.into();
        self.meet(tag, Share::default)?;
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
        self.boards.node().huge_pages.catch_up();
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
        self.meet(tag, Share::default)?;
        self.fold(tag, value, fold)
    }

    fn fold<const N: usize>(
        &self,
        tag: Tag,
        mut total: [u64; N],
        fold: impl Fn([u64; N], [u64; N]) -> [u64; N],
    ) -> Result<[u64; N]> {
        const { assert!(cfg!(loom) || N <= board::WORDS) };
        if self.spans_nodes() {
            let (call, buffer) = (
                Call::Reduce { len: 8 * N, element: 8 * N, reach: Reach::All },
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
        &self.boards.node().agent
    }

    fn name_of_lane(&self, which: usize) -> u64 {
        digest((self.name, which, if which == BLOCKING { 0 } else { self.resets.load(Relaxed) }))
    }

    fn lane_on(&self, which: usize) -> Lane {
        let node = self.boards.node();
        let uplink = node.uplink.as_ref().filter(|_| !node.home().has_all(self.shape));
        let nodes: Vec<_> = (0..self.shape.size())
            .map(|rank| uplink.map_or(0, |up| up.network.node_of(self.shape.pe(rank))))
            .collect();
        let mail = uplink.map(|uplink| (uplink.network.clone(), self.name_of_lane(which)));
        let courier = Courier::new(self.shape, self.rank, Some((self.boards.clone(), which)), mail);
        Lane::new(
            courier,
            Placement::new(nodes.chunk_by(|a, b| a == b).map(<[_]>::len)),
            uplink.map(|up| up.collective.clone()),
        )
    }

    /// A lane on this team's second boards, which can serve only one.
    pub(crate) fn new_lane(&self) -> Lane {
        let inspection =
            self.inspector().map(|inspector| (inspector.clone(), self.name_of_lane(NONBLOCKING)));
        self.lane_on(NONBLOCKING).inspected_by(inspection)
    }

    /// A lane for one call among PEs that have no team, if they span nodes. All give the same `name`.
    pub(crate) fn passing_lane(&self, shape: Shape, rank: usize, name: impl Hash) -> Option<Lane> {
        let uplink = self
            .boards
            .node()
            .uplink
            .as_ref()
            .filter(|_| !self.boards.node().home().has_all(shape))?;
        let courier =
            Courier::new(shape, rank, None, Some((uplink.network.clone(), digest((shape, name)))));
        Some(Lane::new(courier, Placement::new([shape.size()]), Some(uplink.collective.clone())))
    }

    #[inline]
    fn lane(&self) -> &Arc<Queue<Lane>> {
        self.lane.get_or_init(|| Queue::new(self.agent(), self.new_lane()))
    }

    #[inline(always)]
    fn enqueue(&self, mut order: Order) -> u64 {
        if self.is_inspected {
            order.note_site();
        }
        if order.is_quiet() {
            self.complete_for_barrier();
            shm::complete_writes();
        }
        self.lane().start(order)
    }

    /// Starts a nonblocking call, and returns its request unless it has succeeded already and the job is not
    /// inspected. Such calls run in the order of their starts, apart from blocking ones.
    #[inline(always)]
    pub fn start(&self, order: Order) -> Option<Request> {
        let (number, lane) = (self.enqueue(order), self.lane());
        (self.is_inspected || !lane.has_succeeded(number)).then(|| lane.request(number))
    }

    /// Starts a nonblocking call that [`Self::complete`] will wait for.
    pub fn entrust(&self, order: Order) {
        self.lane().expect_orphan();
        self.entrusted.store(self.enqueue(order) + 1, Relaxed);
    }

    /// Waits for the calls that were left to the team. A call that fails makes all later ones fail.
    pub fn complete(&self) -> Outcome {
        let last = self.entrusted.swap(0, Relaxed).checked_sub(1);
        last.map_or(Ok(()), |number| self.lane().request(number).wait())
    }

    /// Readies a predefined team for a new start. No member has a pending call.
    pub(crate) fn reset_lane(&self) {
        self.entrusted.store(0, Relaxed);
        self.resets.fetch_add(1, Relaxed);
        self.lane
            .get()
            .into_iter()
            .for_each(|lane| _ = lane.edit(|lane| lane.reset(self.name_of_lane(NONBLOCKING))));
    }
}

impl Member for Team {
    #[inline(always)]
    fn shape(&self) -> Shape {
        self.shape
    }

    #[inline(always)]
    fn rank(&self) -> usize {
        self.rank
    }

    #[inline(always)]
    fn board(&self, rank: usize) -> &Board {
        self.boards.get(rank)
    }

    #[inline(always)]
    fn progress(&self) -> &Progress {
        &self.progress
    }

    #[inline(always)]
    fn waiter(&self) -> &impl Wait {
        self.boards.waiter()
    }
}
