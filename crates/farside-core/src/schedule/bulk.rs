//! Calls with more data than fits in a message. The data is copied directly between the members'
//! buffers. At any team size, the bytes that a member copies are within a small factor of the size
//! of its own `source` and `dest`. Messages only say when a buffer is ready, and when it is free
//! again.

use super::layout::Subgroup;
use super::patterns::Builder;
use super::step::BufferOffset::{Dest, Source};
use super::step::Register::Total;
use super::step::ScheduleStep;
use crate::kernel::reduce::ReduceKind;
use std::ops::Range;

/// Cuts an array of `len` bytes, with elements of `element` bytes, into `parts` slices, and returns
/// the byte range of slice `index`. Slices are whole cache lines, so that two members do not write
/// the same line.
pub fn slice_range(len: usize, element: usize, parts: usize, index: usize) -> Range<usize> {
    let part = len.div_ceil(parts).next_multiple_of(element * (64 / element).max(1));
    len.min(index * part)..len.min((index + 1) * part)
}

impl Builder<'_> {
    /// All indices of `subgroup`, starting from this member's own (or its node's), so that the
    /// members do not all access the same peer at once.
    fn staggered_indices(&self, subgroup: Subgroup) -> impl Iterator<Item = usize> + use<> {
        let first = match subgroup {
            Subgroup::Team => self.rank,
            _ => self.layout.node_of(self.rank),
        };
        (first..self.layout.count(subgroup)).chain(0..first)
    }

    /// Fills the first `len` bytes of this member's `dest` from this node's member of `subgroup`.
    fn copy_on_node(&mut self, subgroup: Subgroup, len: usize) {
        let leader = self.layout.rank(subgroup, self.layout.node_of(self.rank));
        if leader != self.rank {
            // A broadcast's root may have no `dest`.
            let from = if matches!(subgroup, Subgroup::LeadersWith(root) if root == leader) {
                Source
            } else {
                Dest
            };
            self.copy(Dest(self.rank, 0), from(leader, 0), len);
        }
    }

    fn put_to_all(&mut self, subgroup: Subgroup, offset: usize, len: usize) {
        for index in self.staggered_indices(subgroup) {
            self.copy(Dest(self.layout.rank(subgroup, index), offset), Source(self.rank, 0), len);
        }
    }

    pub fn bulk_broadcast(&mut self, len: usize, root: usize) {
        let me = self.rank;
        let layout = self.layout;
        let leaders = Subgroup::LeadersWith(root);
        if !self.spans_nodes() {
            let tree = (Subgroup::Team, root);
            let levels = self.levels(Subgroup::Team);
            self.broadcast_down(tree, levels.clone(), Total, 0);
            self.copy(Dest(me, 0), Source(root, 0), len);
            return self.reduce_up(tree, levels, 0);
        }
        // The leaders each take a part from the root, and then the other parts from each other.
        let part = |node| slice_range(len, 1, layout.nodes(), node);
        let own = layout.index(leaders, me);
        self.barrier();
        if let Some(first) = own.map(|node| if me == root { 0..len } else { part(node) }) {
            self.copy(Dest(me, first.start), Source(root, first.start), first.len());
        }
        self.disseminate(leaders);
        for node in self.staggered_indices(leaders).skip(1).filter(|_| own.is_some() && me != root)
        {
            let holder = layout.rank(leaders, node);
            let part = part(node);
            let from = if holder == root { Source } else { Dest };
            self.copy(Dest(me, part.start), from(holder, part.start), part.len());
        }
        self.broadcast_on_node(leaders, Total, 0);
        self.copy_on_node(leaders, len);
        self.barrier();
    }

    /// Each member reduces one slice of the array on behalf of all members. No other member
    /// accesses that slice, so reducing in place is safe.
    pub fn bulk_reduce(&mut self, len: usize, element: usize, kind: ReduceKind) {
        let combine = |this: &mut Self, subgroup, workers, of_dest| {
            let index = this.layout.index(workers, this.rank).expect("it is a worker");
            let slice = slice_range(len, element, this.layout.count(workers), index);
            if !slice.is_empty() {
                this.push(ScheduleStep::Combine {
                    subgroup,
                    of_dest,
                    offset: slice.start,
                    len: slice.len(),
                    kind,
                });
            }
            this.barrier();
        };
        self.barrier();
        if !self.spans_nodes() || kind != ReduceKind::All {
            return combine(self, Subgroup::Team, Subgroup::Team, false);
        }
        combine(self, self.node(), self.node(), false);
        combine(self, Subgroup::Leaders, Subgroup::Team, true);
        self.copy_on_node(Subgroup::Leaders, len);
        self.reduce_on_node(0);
    }

    pub fn bulk_fcollect(&mut self, len: usize) {
        self.barrier();
        let subgroup = if self.spans_nodes() { Subgroup::Leaders } else { Subgroup::Team };
        self.put_to_all(subgroup, self.rank * len, len);
        self.barrier();
        if self.spans_nodes() {
            self.copy_on_node(Subgroup::Leaders, len * self.layout.size());
            self.reduce_on_node(0);
        }
    }

    /// The other members' lengths are not known when the schedule is built, so each member puts its
    /// part directly to every member.
    pub fn collect(&mut self, len: usize) {
        let own_length = ScheduleStep::Set { register: Total, word: len as u64 };
        self.push(own_length);
        self.team_scan(8, ReduceKind::Exclusive);
        self.push(own_length);
        // The call sequence uses the second word to find out whether some member's `source` lies in
        // the part of `dest` that will be written.
        self.team_all_reduce(16);
        self.push(ScheduleStep::SetDestOffset);
        self.put_to_all(Subgroup::Team, 0, len);
        self.barrier();
    }

    pub fn bulk_alltoall(&mut self, len: usize) {
        self.barrier();
        for peer in self.staggered_indices(Subgroup::Team) {
            self.copy(Dest(peer, self.rank * len), Source(self.rank, peer * len), len);
        }
        self.barrier();
    }
}
