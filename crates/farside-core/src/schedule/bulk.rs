//! Calls with more data than fits in a register. On a node the data is copied directly between the members' buffers,
//! and the sync slots only say when a buffer is ready, and when it is free again. One member of each node
//! exchanges the node's data with the other nodes.

use super::builder::{Builder, slice_range};
use super::layout::Subgroup::{LastOnNodes, Leaders, LeadersWith};
use super::spread::Spread;
use super::step::BufferOffset::{self, Dest, Source, Work};
use super::step::ScheduleStep;
use crate::kernel::reduce::ReduceKind;

impl Builder<'_> {
    /// Fills the first `len` bytes of each member's `dest` from a buffer of the node's `leader`.
    pub fn copy_from_leader(&mut self, leader: usize, buffer: BufferOffset, len: usize) {
        self.release_node(leader);
        if self.rank != leader || matches!(buffer, Source(..)) {
            self.copy(Dest(self.rank, 0), buffer, len);
        }
        self.gather_node(leader);
    }

    pub fn bulk_broadcast(&mut self, len: usize, root: usize) {
        let (subgroup, source) = (LeadersWith(root), Source(root, 0));
        let spread = Spread { subgroup, buffer: Dest(self.rank, 0), root: Some((root, source)) };
        self.broadcast_between_nodes(spread, len);
        // The root may have no `dest`.
        let leader = self.leader(subgroup);
        self.copy_from_leader(leader, if leader == root { source } else { Dest(leader, 0) }, len);
    }

    /// Each member reduces or scans one slice of its node's arrays, on behalf of all of them. No other member
    /// accesses that slice, so doing it in place is safe.
    fn combine_on_node(&mut self, len: usize, element: usize, kind: ReduceKind) {
        let (first, count) = (self.leader(Leaders), self.layout.count(self.node()));
        let slice = slice_range(len, element, count, self.rank - first);
        self.barrier_on_node();
        if !slice.is_empty() {
            let for_first = kind == ReduceKind::All && self.spans_nodes();
            self.push(ScheduleStep::Combine {
                first,
                count,
                for_first,
                offset: slice.start,
                len: slice.len(),
                kind,
            });
        }
    }

    pub fn bulk_reduce(&mut self, len: usize, element: usize, kind: ReduceKind) {
        if !self.spans_nodes() {
            self.combine_on_node(len, element, kind);
            return self.barrier();
        }
        let is_scan = kind != ReduceKind::All;
        let leader = self.leader(if is_scan { LastOnNodes } else { Leaders });
        let mut input = Source(leader, 0);
        if self.layout.max_node_size() > 1 {
            self.combine_on_node(len, element, if is_scan { ReduceKind::Inclusive } else { kind });
            self.gather_node(leader);
            input = Dest(leader, 0);
        }
        if is_scan {
            return self.finish_scan(input, len, element, kind);
        }
        self.reduce_between_nodes(Leaders, [Dest(leader, 0), input], len, element);
        self.copy_from_leader(leader, Dest(leader, 0), len);
        self.schedule.is_barrier = true;
    }

    /// Finishes a scan that is done within each node, inclusively. `scanned` is the result of the node's last member, which
    /// is the node's total.
    fn finish_scan(&mut self, scanned: BufferOffset, len: usize, element: usize, kind: ReduceKind) {
        let (me, last) = (self.rank, self.leader(LastOnNodes));
        let (is_first_node, result) = (self.layout.node_of(me) == 0, Work(self.allocate(len)));
        let on_node = match kind {
            ReduceKind::Inclusive => Some(scanned.on(me)),
            _ => (me > self.leader(Leaders)).then(|| scanned.on(me - 1)),
        };
        let work_out_result = |this: &mut Self, earlier_nodes| match (on_node, is_first_node) {
            (Some(on_node), false) => this.fold(result, earlier_nodes, on_node, len),
            (Some(on_node), true) => this.copy(result, on_node, len),
            (None, false) => this.copy(result, earlier_nodes, len),
            (None, true) => this.push(ScheduleStep::Zero { buffer: result, len }),
        };
        if me == last {
            let earlier_nodes = Work(self.allocate(len));
            self.scan_between_nodes(LastOnNodes, [earlier_nodes, scanned], len, element);
            work_out_result(self, earlier_nodes);
            // The other members cannot read the workspace, so this member lends them its `dest`.
            if !is_first_node && self.layout.count(self.node()) > 1 {
                self.copy(Dest(me, 0), earlier_nodes, len);
            }
        }
        self.release_node(last);
        if me != last {
            work_out_result(self, Dest(last, 0));
        }
        self.barrier_on_node();
        self.copy(Dest(me, 0), result, len);
    }

    pub fn bulk_fcollect(&mut self, len: usize) {
        let (me, layout) = (self.rank, self.layout);
        if self.spans_nodes() {
            self.release_node(self.leader(Leaders));
            self.gather_parts(me * len, len, |node| layout.first_rank(node) * len);
            self.copy_from_leader(
                self.leader(Leaders),
                Dest(self.leader(Leaders), 0),
                len * layout.size(),
            );
            self.schedule.is_barrier = true;
        } else {
            self.barrier();
            // Each starts with its own, so that the members do not all access the same peer at once.
            for peer in (me..layout.size()).chain(0..me) {
                self.copy(Dest(peer, me * len), Source(me, 0), len);
            }
            self.barrier();
        }
    }

    /// Copies `len` bytes of this member's `source` to `offset` of its leader's `dest`. The leaders then exchange the
    /// parts of their nodes, which start at `node_offset`.
    pub fn gather_parts(
        &mut self,
        offset: usize,
        len: usize,
        node_offset: impl Fn(usize) -> usize,
    ) {
        let leader = self.leader(Leaders);
        self.copy(Dest(leader, offset), Source(self.rank, 0), len);
        self.gather_node(leader);
        self.allgather(
            Spread { subgroup: Leaders, buffer: Dest(leader, 0), root: None },
            node_offset,
        );
    }
}
