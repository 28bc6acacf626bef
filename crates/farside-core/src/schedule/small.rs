//! Calls whose data fits in a register. They access no peer's buffer. If a team spans nodes, only one member of each
//! node communicates with other nodes.

use super::builder::Builder;
use super::layout::Subgroup::{LastOnNodes, Leaders, LeadersWith};
use super::spread::Spread;
use super::step::BufferOffset::{Dest, Scratch, Source};
use super::step::Register::*;
use super::step::ScheduleStep;
use crate::kernel::reduce::ReduceKind;

impl Builder<'_> {
    /// Between nodes, a barrier is a reduction of no bytes.
    pub fn barrier(&mut self) {
        if self.spans_nodes() {
            self.reduce_totals(0, 1)
        } else {
            self.barrier_on_node()
        }
        self.schedule.is_barrier = true;
    }

    /// Leaves the reduction of the whole team's `Total` registers in every member's `Total`.
    fn reduce_totals(&mut self, len: usize, element: usize) {
        self.combine_totals(len, |this| {
            this.reduce_between_nodes(Leaders, [Total.start(); 2], len, element)
        });
    }

    /// Reduces each node's `Total` registers, has the leaders combine theirs `between_nodes`, and gives all the result.
    fn combine_totals(&mut self, len: usize, between_nodes: impl FnOnce(&mut Self)) {
        if self.spans_nodes() {
            self.reduce_on_node(self.leader(Leaders), len);
            between_nodes(self);
            self.broadcast_on_node(self.leader(Leaders), Total, len);
        } else {
            self.all_reduce_on_node(len);
        }
        self.schedule.is_barrier = true;
    }

    /// Scans the whole team's `Total` registers, and leaves this member's result in `Saved`.
    fn scan_totals(&mut self, len: usize, element: usize, kind: ReduceKind) {
        let has_node_prefix = kind == ReduceKind::Inclusive || self.rank > self.leader(Leaders);
        self.scan_on_node(len);
        match kind {
            ReduceKind::Inclusive => self.assign(Saved, Total, len),
            _ if has_node_prefix => self.assign(Saved, Prefix, len),
            _ => self.push(ScheduleStep::Zero { buffer: Saved.start(), len }),
        }
        if self.spans_nodes() {
            // The last member of a node now has that node's total.
            self.scan_between_nodes(LastOnNodes, [Prefix.start(), Total.start()], len, element);
            if self.layout.node_of(self.rank) == 0 {
                self.schedule.rounds += self.levels().len();
                return;
            }
            self.broadcast_on_node(self.leader(LastOnNodes), Prefix, len);
            if has_node_prefix {
                self.fold_registers(Saved, Prefix, Saved, len)
            } else {
                self.assign(Saved, Prefix, len)
            }
        }
    }

    pub fn small_broadcast(&mut self, len: usize, root: usize) {
        let (subgroup, buffer) = (LeadersWith(root), Total.start());
        if self.rank == root {
            self.copy(buffer, Source(root, 0), len);
        }
        self.broadcast_between_nodes(Spread { subgroup, buffer, root: Some((root, buffer)) }, len);
        self.broadcast_on_node(self.leader(subgroup), Total, len);
        self.copy(Dest(self.rank, 0), buffer, len);
    }

    pub fn small_reduce(&mut self, len: usize, element: usize, kind: ReduceKind) {
        self.copy(Total.start(), Source(self.rank, 0), len);
        if kind == ReduceKind::All {
            self.reduce_totals(len, element)
        } else {
            self.scan_totals(len, element, kind)
        }
        let result = if kind == ReduceKind::All { Total } else { Saved };
        self.copy(Dest(self.rank, 0), result.start(), len);
    }

    /// Each member places its part in a register of zeros, so that the sum of a node's registers is the
    /// concatenation of their parts.
    pub fn small_fcollect(&mut self, len: usize) {
        let (layout, whole) = (self.layout, len * self.layout.size());
        self.push(ScheduleStep::Zero { buffer: Total.start(), len: whole.next_multiple_of(8) });
        self.copy(Scratch(Total, self.rank * len), Source(self.rank, 0), len);
        self.combine_totals(whole.next_multiple_of(8), |this| {
            let spread = Spread { subgroup: Leaders, buffer: Total.start(), root: None };
            this.allgather(spread, |node| layout.first_rank(node) * len);
        });
        self.copy(Dest(self.rank, 0), Total.start(), whole);
    }
}
