//! Calls whose data fits a message. They take a logarithmic number of rounds and steps, and touch no
//! peer's buffer. Where a team spans nodes, one member of each talks across them.

use super::patterns::Builder;
use super::placement::Among;
use super::step::BufferOffset::{Dest, Scratch, Source};
use super::step::Register::{self, *};
use super::step::ScheduleStep;
use crate::kernel::reduce::ReduceKind;

impl Builder<'_> {
    /// Folds the `Total`s on this node into its first member's.
    pub fn gather_on_node(&mut self, len: usize) {
        self.up((self.node(), 0), self.levels(self.node()), len);
    }

    /// Passes `data` to this node's members from the one of them that is `among` those.
    pub fn spread_on_node(&mut self, among: Among, data: Register, len: usize) {
        let (placement, node) = (self.placement, self.node());
        let root = placement.rank(among, placement.node_of(self.rank)) - placement.rank(node, 0);
        self.down((node, root), self.levels(node), data, len);
    }

    pub fn barrier(&mut self) {
        if self.spans_nodes() {
            self.gather_on_node(0);
            self.disseminate(Among::Leaders);
            self.spread_on_node(Among::Leaders, Total, 0);
        } else {
            self.disseminate(Among::Team);
        }
        self.schedule.is_barrier = true;
    }

    /// Gives every member the fold of all `Total`s.
    pub fn total(&mut self, len: usize) {
        if self.spans_nodes() {
            self.gather_on_node(len);
            self.all_reduce(Among::Leaders, len);
            self.spread_on_node(Among::Leaders, Total, len);
        } else {
            self.all_reduce(Among::Team, len);
        }
        self.schedule.is_barrier = true;
    }

    /// Scans the `Total`s into `Saved`.
    pub fn prefix(&mut self, len: usize, reach: ReduceKind) {
        let has_part =
            reach == ReduceKind::Inclusive || self.rank > self.placement.rank(self.node(), 0);
        self.scan(self.node(), len);
        match reach {
            ReduceKind::Inclusive => self.assign(Saved, Total, len),
            _ if has_part => self.assign(Saved, Prefix, len),
            _ => self.push(ScheduleStep::Set { register: Saved, word: 0 }),
        }
        if self.spans_nodes() {
            // The last member of a node now has that node's total.
            self.scan(Among::Tails, len);
            if self.placement.node_of(self.rank) == 0 {
                self.schedule.rounds += self.levels(self.node()).len();
                return;
            }
            self.spread_on_node(Among::Tails, Prefix, len);
            if has_part {
                self.fold(Saved, Prefix, Saved, len)
            } else {
                self.assign(Saved, Prefix, len)
            }
        }
    }

    pub fn small_broadcast(&mut self, len: usize, root: usize) {
        let leaders = Among::LeadersWith(root);
        if self.rank == root {
            self.copy(Scratch(Total, 0), Source(root, 0), len);
        }
        if self.spans_nodes() {
            self.down((leaders, self.placement.node_of(root)), self.levels(leaders), Total, len);
        }
        self.spread_on_node(leaders, Total, len);
        self.copy(Dest(self.rank, 0), Scratch(Total, 0), len);
    }

    pub fn small_reduce(&mut self, len: usize, reach: ReduceKind) {
        self.copy(Scratch(Total, 0), Source(self.rank, 0), len);
        if reach == ReduceKind::All {
            self.total(len)
        } else {
            self.prefix(len, reach)
        }
        let result = if reach == ReduceKind::All { Total } else { Saved };
        self.copy(Dest(self.rank, 0), Scratch(result, 0), len);
    }

    /// Each member brings zeros around its own part, so the sum is all the parts.
    pub fn small_fcollect(&mut self, len: usize) {
        let whole = len * self.placement.size();
        self.push(ScheduleStep::Set { register: Total, word: 0 });
        self.copy(Scratch(Total, self.rank * len), Source(self.rank, 0), len);
        self.total(whole.next_multiple_of(8));
        self.copy(Dest(self.rank, 0), Scratch(Total, 0), whole);
    }

    /// In a team of one level, each member sends all its parts to all, and each picks its own.
    pub fn small_alltoall(&mut self, len: usize) {
        let (me, size) = (self.rank, self.placement.size());
        let peers = || (me + 1..size).chain(0..me);
        self.copy(Scratch(Total, 0), Source(me, 0), len * size);
        peers().for_each(|peer| self.send(peer, Total, len * size));
        self.copy(Dest(me, me * len), Scratch(Total, me * len), len);
        for peer in peers() {
            self.receive(peer, Incoming, len * size);
            self.copy(Dest(me, peer * len), Scratch(Incoming, me * len), len);
        }
        self.schedule.rounds += 1;
        self.schedule.is_barrier = true;
    }
}
