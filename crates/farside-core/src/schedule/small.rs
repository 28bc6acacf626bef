//! Calls whose data fits in one message. They take a logarithmic number of rounds and steps, and
//! access no peer's buffer. If a team spans nodes, only one member of each node communicates with
//! other nodes.

use super::layout::Subgroup;
use super::patterns::Builder;
use super::step::BufferOffset::{Dest, Scratch, Source};
use super::step::Register::{self, *};
use super::step::ScheduleStep;
use crate::kernel::reduce::ReduceKind;

impl Builder<'_> {
    /// Reduces the `Total` registers of this node's members into that of its first member.
    pub fn reduce_on_node(&mut self, len: usize) {
        self.reduce_up((self.node(), 0), self.levels(self.node()), len);
    }

    /// Broadcasts `data` within this node, from the node's member of `subgroup`.
    pub fn broadcast_on_node(&mut self, subgroup: Subgroup, data: Register, len: usize) {
        let layout = self.layout;
        let node = self.node();
        let root = layout.rank(subgroup, layout.node_of(self.rank)) - layout.rank(node, 0);
        self.broadcast_down((node, root), self.levels(node), data, len);
    }

    pub fn barrier(&mut self) {
        if self.spans_nodes() {
            self.reduce_on_node(0);
            self.disseminate(Subgroup::Leaders);
            self.broadcast_on_node(Subgroup::Leaders, Total, 0);
        } else {
            self.disseminate(Subgroup::Team);
        }
        self.schedule.is_barrier = true;
    }

    /// Leaves the reduction of the whole team's `Total` registers in every member's `Total`.
    pub fn team_all_reduce(&mut self, len: usize) {
        if self.spans_nodes() {
            self.reduce_on_node(len);
            self.all_reduce(Subgroup::Leaders, len);
            self.broadcast_on_node(Subgroup::Leaders, Total, len);
        } else {
            self.all_reduce(Subgroup::Team, len);
        }
        self.schedule.is_barrier = true;
    }

    /// Scans the whole team's `Total` registers, and leaves this member's result in `Saved`.
    pub fn team_scan(&mut self, len: usize, kind: ReduceKind) {
        let has_node_prefix =
            kind == ReduceKind::Inclusive || self.rank > self.layout.rank(self.node(), 0);
        self.scan(self.node(), len);
        match kind {
            ReduceKind::Inclusive => self.assign(Saved, Total, len),
            _ if has_node_prefix => self.assign(Saved, Prefix, len),
            _ => self.push(ScheduleStep::Set { register: Saved, word: 0 }),
        }
        if self.spans_nodes() {
            // The last member of a node now has that node's total.
            self.scan(Subgroup::LastOnNodes, len);
            if self.layout.node_of(self.rank) == 0 {
                self.schedule.rounds += self.levels(self.node()).len();
                return;
            }
            self.broadcast_on_node(Subgroup::LastOnNodes, Prefix, len);
            if has_node_prefix {
                self.fold(Saved, Prefix, Saved, len)
            } else {
                self.assign(Saved, Prefix, len)
            }
        }
    }

    pub fn small_broadcast(&mut self, len: usize, root: usize) {
        let leaders = Subgroup::LeadersWith(root);
        if self.rank == root {
            self.copy(Scratch(Total, 0), Source(root, 0), len);
        }
        if self.spans_nodes() {
            self.broadcast_down(
                (leaders, self.layout.node_of(root)),
                self.levels(leaders),
                Total,
                len,
            );
        }
        self.broadcast_on_node(leaders, Total, len);
        self.copy(Dest(self.rank, 0), Scratch(Total, 0), len);
    }

    pub fn small_reduce(&mut self, len: usize, kind: ReduceKind) {
        self.copy(Scratch(Total, 0), Source(self.rank, 0), len);
        if kind == ReduceKind::All {
            self.team_all_reduce(len)
        } else {
            self.team_scan(len, kind)
        }
        let result = if kind == ReduceKind::All { Total } else { Saved };
        self.copy(Dest(self.rank, 0), Scratch(result, 0), len);
    }

    /// Each member places its part in a register of zeros, so that the sum of the registers is the
    /// concatenation of the parts.
    pub fn small_fcollect(&mut self, len: usize) {
        let whole = len * self.layout.size();
        self.push(ScheduleStep::Set { register: Total, word: 0 });
        self.copy(Scratch(Total, self.rank * len), Source(self.rank, 0), len);
        self.team_all_reduce(whole.next_multiple_of(8));
        self.copy(Dest(self.rank, 0), Scratch(Total, 0), whole);
    }

    /// For a team of at most `RADIX` members. Each member sends its whole `source` to every peer,
    /// and each peer picks out its own part.
    pub fn small_alltoall(&mut self, len: usize) {
        let (me, size) = (self.rank, self.layout.size());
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
