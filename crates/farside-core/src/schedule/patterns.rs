//! Trees and dissemination among some of a team's members. Each takes a round for each level, also
//! from members that have no part in it.

use super::placement::{Among, Placement};
use super::step::Register::{self, *};
use super::step::{BufferOffset, Schedule, ScheduleStep};
use std::ops::Range;

/// The members that meet at one level. Their messages overlap, so a wide level is cheap.
pub const RADIX: usize = 8;

/// Writes one member's steps.
pub struct Builder<'a> {
    pub schedule: &'a mut Schedule,
    pub placement: &'a Placement,
    pub rank: usize,
}

/// The distance between the members that meet at `level`.
fn width(level: usize) -> usize {
    1 << (level * RADIX.ilog2() as usize)
}

impl<'a> Builder<'a> {
    pub fn new(schedule: &'a mut Schedule, placement: &'a Placement, rank: usize) -> Self {
        Self { schedule, placement, rank }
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

    /// The members on this one's node.
    pub fn node(&self) -> Among {
        Among::Node(self.placement.node_of(self.rank))
    }

    pub fn spans_nodes(&self) -> bool {
        self.placement.nodes() > 1
    }

    pub fn levels(&self, among: Among) -> Range<usize> {
        0..(self.placement.most(among) - 1).checked_ilog(RADIX).map_or(0, |log| log as usize + 1)
    }

    /// Calls `round` for each level, with its width, this member's index counted from the member of
    /// index `root`, the count, and the rank of any such index.
    fn each_level(
        &mut self,
        (among, root): (Among, usize),
        levels: impl Iterator<Item = usize>,
        mut round: impl FnMut(&mut Self, usize, usize, usize, &dyn Fn(usize) -> usize),
    ) {
        let (placement, count) = (self.placement, self.placement.count(among));
        let wrap = |index: usize| if index < count { index } else { index - count };
        let me = placement.index(among, self.rank).map(|index| wrap(index + count - root));
        for level in levels {
            if let Some(me) = me {
                round(self, width(level), me, count, &|i| {
                    placement.rank(among, wrap(wrap(i) + root))
                });
            }
            self.schedule.rounds += 1;
        }
    }

    /// Passes the root's `data` down these levels of a tree.
    pub fn down(&mut self, tree: (Among, usize), levels: Range<usize>, data: Register, len: usize) {
        self.each_level(tree, levels.rev(), |this, width, me, count, rank| {
            match me & (width * RADIX - 1) {
                0 => others(width, count - me).for_each(|d| this.send(rank(me + d), data, len)),
                offset if offset & (width - 1) == 0 => this.receive(rank(me - offset), data, len),
                _ => {}
            }
        });
    }

    /// Folds the members' `Total`s up these levels of a tree.
    pub fn up(&mut self, tree: (Among, usize), levels: Range<usize>, len: usize) {
        self.each_level(tree, levels, |this, width, me, count, rank| {
            match me & (width * RADIX - 1) {
                0 => others(width, count - me).for_each(|distance| {
                    this.receive(rank(me + distance), Incoming, len);
                    this.fold(Total, Total, Incoming, len);
                }),
                offset if offset & (width - 1) == 0 => this.send(rank(me - offset), Total, len),
                _ => {}
            }
        });
    }

    /// Gives all the fold of their `Total`s: up a tree whose top members all trade, and down again.
    pub fn all_reduce(&mut self, among: Among, len: usize) {
        let Some(top) = self.levels(among).next_back() else { return };
        self.up((among, 0), 0..top, len);
        self.each_level((among, 0), top..=top, |this, width, me, count, rank| {
            let heads = || (0..count).step_by(width).filter(|_| me & (width - 1) == 0);
            heads().filter(|&head| head != me).for_each(|head| this.send(rank(head), Total, len));
            // The total of the heads so far is in `Prefix` until it takes in this member's own.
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
        self.down((among, 0), 0..top, Total, len);
    }

    /// A barrier.
    pub fn disseminate(&mut self, among: Among) {
        self.each_level((among, 0), self.levels(among), |this, width, me, count, rank| {
            others(width, count).for_each(|distance| this.send(rank(me + distance), Total, 0));
            others(width, count)
                .for_each(|distance| this.receive(rank(me + count - distance), Total, 0));
        });
    }

    /// Folds the `Total`s of the members before this one into `Prefix`, and into its own `Total`.
    pub fn scan(&mut self, among: Among, len: usize) {
        self.each_level((among, 0), self.levels(among), |this, width, me, count, rank| {
            others(width, count - me)
                .for_each(|distance| this.send(rank(me + distance), Total, len));
            for distance in others(width, me + 1) {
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

/// The distances, below `limit`, to the other members that meet at a level of this width.
fn others(width: usize, limit: usize) -> impl Iterator<Item = usize> {
    (1..RADIX).map(move |k| k * width).take_while(move |&distance| distance < limit)
}
