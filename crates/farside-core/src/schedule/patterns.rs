//! Tree and dissemination patterns within a subgroup of a team. Each level of a pattern takes one
//! round. Members outside the subgroup count those rounds too, so that all members agree on round
//! numbers.

use super::layout::{RankLayout, Subgroup};
use super::step::Register::{self, *};
use super::step::{BufferOffset, Schedule, ScheduleStep};
use std::ops::Range;

/// How many members communicate at one level. Their messages are in flight together, so a high
/// radix is cheap.
pub const RADIX: usize = 8;

/// Writes one member's steps.
pub struct Builder<'a> {
    pub schedule: &'a mut Schedule,
    pub layout: &'a RankLayout,
    pub rank: usize,
}

/// The distance, in subgroup indices, between neighbouring members that communicate at `level`.
fn width(level: usize) -> usize {
    1 << (level * RADIX.ilog2() as usize)
}

impl<'a> Builder<'a> {
    pub fn new(schedule: &'a mut Schedule, layout: &'a RankLayout, rank: usize) -> Self {
        Self { schedule, layout, rank }
    }

    pub fn push(&mut self, step: ScheduleStep) {
        self.schedule.steps.push(step);
    }

    pub fn copy(&mut self, to: BufferOffset, from: BufferOffset, len: usize) {
        if len > 0 {
            self.push(ScheduleStep::Copy { to, from, len });
        }
    }

    pub fn assign(&mut self, to: Register, from: Register, len: usize) {
        self.copy(BufferOffset::Scratch(to, 0), BufferOffset::Scratch(from, 0), len);
    }

    pub fn fold(&mut self, out: Register, left: Register, right: Register, len: usize) {
        if len > 0 {
            self.push(ScheduleStep::Fold { out, left, right, len });
        }
    }

    pub fn send(&mut self, to: usize, data: Register, len: usize) {
        self.push(ScheduleStep::Send { round: self.schedule.rounds, to, data, len });
    }

    pub fn receive(&mut self, from: usize, data: Register, len: usize) {
        self.push(ScheduleStep::Receive { round: self.schedule.rounds, from, data, len });
    }

    /// The members on this member's node.
    pub fn node(&self) -> Subgroup {
        Subgroup::Node(self.layout.node_of(self.rank))
    }

    pub fn spans_nodes(&self) -> bool {
        self.layout.nodes() > 1
    }

    /// The levels of a tree over `subgroup`.
    pub fn levels(&self, subgroup: Subgroup) -> Range<usize> {
        0..(self.layout.max_count(subgroup) - 1)
            .checked_ilog(RADIX)
            .map_or(0, |log| log as usize + 1)
    }

    /// Counts one round for each level. If this member is in `subgroup`, also calls
    /// `round(builder, width, me, count, rank)` for the level. `me` is this member's index relative
    /// to `root`, `count` is the subgroup's size, and `rank` converts a relative index to a team
    /// rank.
    fn each_level(
        &mut self,
        (subgroup, root): (Subgroup, usize),
        levels: impl Iterator<Item = usize>,
        mut round: impl FnMut(&mut Self, usize, usize, usize, &dyn Fn(usize) -> usize),
    ) {
        let layout = self.layout;
        let count = self.layout.count(subgroup);
        let wrap = |index: usize| if index < count { index } else { index - count };
        let me = layout.index(subgroup, self.rank).map(|index| wrap(index + count - root));
        for level in levels {
            if let Some(me) = me {
                round(self, width(level), me, count, &|i| {
                    layout.rank(subgroup, wrap(wrap(i) + root))
                });
            }
            self.schedule.rounds += 1;
        }
    }

    /// Broadcasts the root's `data` down these levels of a tree. `tree` is a subgroup and the index
    /// of its root.
    pub fn broadcast_down(
        &mut self,
        tree: (Subgroup, usize),
        levels: Range<usize>,
        data: Register,
        len: usize,
    ) {
        self.each_level(tree, levels.rev(), |this, width, me, count, rank| {
            match me & (width * RADIX - 1) {
                0 => peer_distances(width, count - me)
                    .for_each(|d| this.send(rank(me + d), data, len)),
                offset if offset & (width - 1) == 0 => this.receive(rank(me - offset), data, len),
                _ => {}
            }
        });
    }

    /// Reduces the members' `Total` registers up these levels of a tree, towards the root.
    pub fn reduce_up(&mut self, tree: (Subgroup, usize), levels: Range<usize>, len: usize) {
        self.each_level(tree, levels, |this, width, me, count, rank| {
            match me & (width * RADIX - 1) {
                0 => peer_distances(width, count - me).for_each(|distance| {
                    this.receive(rank(me + distance), Incoming, len);
                    this.fold(Total, Total, Incoming, len);
                }),
                offset if offset & (width - 1) == 0 => this.send(rank(me - offset), Total, len),
                _ => {}
            }
        });
    }

    /// Leaves the reduction of all members' `Total` registers in each member's `Total`. Values go
    /// up a tree, the subtree roots (`heads`) at the top level exchange theirs, and the result
    /// comes back down.
    pub fn all_reduce(&mut self, subgroup: Subgroup, len: usize) {
        let Some(top) = self.levels(subgroup).next_back() else { return };
        self.reduce_up((subgroup, 0), 0..top, len);
        self.each_level((subgroup, 0), top..=top, |this, width, me, count, rank| {
            let heads = || (0..count).step_by(width).filter(|_| me & (width - 1) == 0);
            heads().filter(|&head| head != me).for_each(|head| this.send(rank(head), Total, len));
            // Heads before this member accumulate in `Prefix`. This member's own value and the
            // later heads accumulate in `Total`.
            for head in heads() {
                match head {
                    0 if me == 0 => {}
                    0 => this.receive(rank(0), Prefix, len),
                    _ if head == me => this.fold(Total, Prefix, Total, len),
                    _ => {
                        let so_far = if head < me { Prefix } else { Total };
                        this.receive(rank(head), Incoming, len);
                        this.fold(so_far, so_far, Incoming, len);
                    }
                }
            }
        });
        self.broadcast_down((subgroup, 0), 0..top, Total, len);
    }

    /// A dissemination barrier.
    pub fn disseminate(&mut self, subgroup: Subgroup) {
        self.each_level((subgroup, 0), self.levels(subgroup), |this, width, me, count, rank| {
            peer_distances(width, count)
                .for_each(|distance| this.send(rank(me + distance), Total, 0));
            peer_distances(width, count)
                .for_each(|distance| this.receive(rank(me + count - distance), Total, 0));
        });
    }

    /// Scans the members' `Total` registers, leaving the exclusive scan in `Prefix` and the
    /// inclusive scan in `Total`.
    pub fn scan(&mut self, subgroup: Subgroup, len: usize) {
        self.each_level((subgroup, 0), self.levels(subgroup), |this, width, me, count, rank| {
            peer_distances(width, count - me)
                .for_each(|distance| this.send(rank(me + distance), Total, len));
            for distance in peer_distances(width, me + 1) {
                this.receive(rank(me - distance), Incoming, len);
                this.fold(Total, Incoming, Total, len);
                match distance {
                    1 => this.assign(Prefix, Incoming, len),
                    _ => this.fold(Prefix, Incoming, Prefix, len),
                }
            }
        });
    }
}

/// The distances, below `limit`, from a member to its peers at a level of this `width`.
fn peer_distances(width: usize, limit: usize) -> impl Iterator<Item = usize> {
    (1..RADIX).map(move |k| k * width).take_while(move |&distance| distance < limit)
}
