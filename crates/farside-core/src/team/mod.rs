//! Teams: who belongs, how they are split and destroyed, and how their members keep in step.

pub mod board;
pub mod butterfly;
pub mod counters;
pub mod lane;
pub mod node;
pub mod order;
pub mod rounds;
pub mod tag;

use crate::agent::{Agent, Outcome, Queue, Request};
use crate::error::{Error, Result};
use crate::pe::Shape;
use crate::sys::waiter::Wait;
use crate::transport::shm;
use board::Board;
use lane::Lane;
use node::{Boards, Node, Slot};
use order::Order;
use rounds::{Member, Progress};
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use tag::{Kind, Tag};

/// A team that this PE belongs to. One thread at a time makes collective calls on it.
pub struct Team {
    shape: Shape,
    rank: usize,
    /// This member's slot.
    slot: Slot,
    boards: Boards,
    progress: Progress,
    /// Its nonblocking calls.
    lane: OnceLock<Arc<Queue<Lane>>>,
    /// One more than the number of the last call that was left to the team.
    entrusted: AtomicU64,
}

impl Team {
    /// A team of all PEs, on a slot that is set aside for it.
    pub fn predefined(node: &Arc<Node>, slot: Slot) -> Self {
        let roster = node.agent.waiter.roster();
        let (size, rank) = (roster.size(), roster.me().0);
        Self::new(node, Shape::world(size), rank, |_| slot)
    }

    fn new(node: &Arc<Node>, shape: Shape, rank: usize, slot_of: impl Fn(usize) -> Slot) -> Self {
        let boards =
            Boards::new(node, (0..shape.size()).map(|rank| (shape.pe(rank), slot_of(rank))));
        let (progress, lane, entrusted) = Default::default();
        Self { shape, rank, slot: slot_of(rank), boards, progress, lane, entrusted }
    }

    /// Returns once every member has entered. Their earlier writes are then visible.
    #[inline]
    pub fn sync(&self, tag: impl Into<Tag>) -> Result<()> {
        rounds::barrier(self, tag.into())
    }

    /// Combines every member's `value` with `fold`, in rank order. It is a barrier too.
    pub fn combine<const N: usize>(
        &self,
        tag: impl Into<Tag>,
        value: [u64; N],
        fold: impl Fn([u64; N], [u64; N]) -> [u64; N],
    ) -> Result<[u64; N]> {
        const { assert!(cfg!(loom) || N <= board::WORDS) };
        let mut total = value;
        rounds::exchange(
            self,
            tag.into(),
            &mut total,
            N,
            |left, right| *left = fold(*left, *right),
            |_| {},
        )?;
        Ok(total)
    }

    /// The least and the greatest of the members' figures.
    pub fn extremes(&self, tag: impl Into<Tag>, figure: usize) -> Result<[usize; 2]> {
        let fold = |a: [u64; 2], b: [u64; 2]| [a[0].min(b[0]), a[1].max(b[1])];
        Ok(self.combine(tag, [figure as u64; 2], fold)?.map(|figure| figure as usize))
    }

    /// This PE's agent.
    pub fn agent(&self) -> &Arc<Agent> {
        &self.boards.node().agent
    }

    /// A lane on this team's second boards, which can serve only one.
    pub(crate) fn new_lane(&self) -> Lane {
        Lane::new(self.shape, self.rank, self.boards.clone())
    }

    #[inline]
    fn lane(&self) -> &Arc<Queue<Lane>> {
        self.lane.get_or_init(|| Queue::new(self.agent(), self.new_lane()))
    }

    #[inline(always)]
    fn enqueue(&self, order: Order) -> u64 {
        if order.is_quiet() {
            shm::complete_writes();
        }
        self.lane().start(order)
    }

    /// Starts a nonblocking call, and returns its request unless it has succeeded already. Such calls
    /// run in the order of their starts, apart from blocking ones.
    #[inline(always)]
    pub fn start(&self, order: Order) -> Option<Request> {
        let (number, lane) = (self.enqueue(order), self.lane());
        (!lane.has_succeeded(number)).then(|| lane.request(number))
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
        self.lane.get().into_iter().for_each(|lane| _ = lane.edit(Lane::reset));
    }

    /// Makes another team of the same members.
    pub fn duplicate(&self) -> Result<Team> {
        Ok(self.split([-2, 0, 0], self.shape)?.expect("this PE is a member"))
    }

    /// Makes a team of the ranks `start + i * stride`. Other members get `None`.
    pub fn split_strided(&self, start: isize, stride: isize, size: isize) -> Result<Option<Team>> {
        let bad = Error::BadSubset { start, stride, size, of: self.shape.size() };
        self.split([start, stride, size], self.shape.subset(start, stride, size).ok_or(bad)?)
    }

    /// Lays the ranks out in rows of `width`, and makes this member's row and its column.
    pub fn split_2d(&self, width: isize) -> Result<[Team; 2]> {
        let (size, rank) = (self.shape.size() as isize, self.rank as isize);
        if width < 1 {
            return Err(Error::BadSubset { start: 0, stride: 1, size: width, of: size as usize });
        }
        let width = width.min(size);
        let (x, row_start) = (rank % width, rank / width * width);
        let line = |axis, start, stride, len| {
            let shape = self.shape.subset(start, stride, len).expect("a line is inside its grid");
            Ok(self.split([-1, axis, width], shape)?.expect("a PE is on its own line"))
        };
        let row = line(0, row_start, 1, width.min(size - row_start))?;
        match line(1, x, width, (size - x + width - 1) / width) {
            Ok(column) => Ok([row, column]),
            Err(error) => {
                row.abandon();
                Err(error)
            }
        }
    }

    /// All members call it with the same `arguments`, and with equal or disjoint shapes.
    fn split(&self, arguments: [isize; 3], shape: Shape) -> Result<Option<Team>> {
        match self.try_split(arguments, shape) {
            // That was a barrier, so the teams that these members have retired are now free.
            Err(Error::TooManyTeams) => self.try_split(arguments, shape),
            outcome => outcome,
        }
    }

    fn try_split(&self, arguments: [isize; 3], shape: Shape) -> Result<Option<Team>> {
        const EXHAUSTED: u64 = u64::MAX;
        let rank = shape.rank_of(self.shape.pe(self.rank));
        let slot = rank.and_then(|_| self.boards.node().take_slot());
        let mut highest = [if rank.is_some() { slot.map_or(EXHAUSTED, u64::from) } else { 0 }];
        let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default();
        let tag = Tag::new(Kind::Split, hasher.hash_one(arguments) as usize);
        let higher = |left: &mut [u64; 1], right: &[u64; 1]| *left = *right.max(left);
        let round = rounds::exchange(self, tag, &mut highest, 1, higher, |_| {})?;
        if highest == [EXHAUSTED] {
            slot.into_iter().for_each(|slot| self.boards.node().free_slot(slot));
            return Err(Error::TooManyTeams);
        }
        let slot_of = |rank| {
            let in_parent = self.shape.rank_of(shape.pe(rank)).expect("it is a subset");
            rounds::posted(self, in_parent, round) as Slot
        };
        Ok(rank.map(|rank| Self::new(self.boards.node(), shape, rank, slot_of)))
    }

    /// Destroys a team that came from a split, after its nonblocking calls. All members call it.
    pub fn destroy(self) -> Result<()> {
        let started = self.lane.get().map_or(0, |lane| lane.started());
        match self.extremes(Kind::Destroy, started as usize)? {
            [_, 0] => {}
            // How they ended shows in their requests.
            [least, most] if least == most => _ = self.lane().request(started - 1).wait(),
            [least, most] => return Err(Error::UnequalStarts { least, most }),
        }
        rounds::leave(&self)?;
        self.abandon();
        Ok(())
    }

    /// Gives up a team that came from a split, without waiting. It is destroyed once all members have.
    pub fn retire(self) {
        self.stop_lane();
        self.boards.of_lane(self.rank).retire();
        rounds::retire(&self);
        self.boards.node().retire_slot(self.slot, self.shape.size());
    }

    /// Destroys a team that came from a split, and that no member is using or will use.
    pub fn abandon(self) {
        self.stop_lane();
        self.boards.node().free_slot(self.slot);
    }

    fn stop_lane(&self) {
        self.lane.get().into_iter().for_each(|lane| lane.cancel());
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
