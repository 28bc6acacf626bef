//! Calls with more data than a message holds. It goes straight between the members' buffers, and
//! what a member moves is within a small factor of what it brings and gets, at any size of team.
//! Messages only say when a buffer is ready, and when it is free again.

use super::patterns::Builder;
use super::placement::Among;
use super::step::BufferOffset::{Dest, Source};
use super::step::Register::Total;
use super::step::ScheduleStep;
use crate::kernel::reduce::ReduceKind;
use std::ops::Range;

/// Part `index` of `len` bytes of elements, cut into `parts`. Parts of whole cache lines keep members
/// from writing the same one.
pub fn share(len: usize, element: usize, parts: usize, index: usize) -> Range<usize> {
    let part = len.div_ceil(parts).next_multiple_of(element * (64 / element).max(1));
    len.min(index * part)..len.min((index + 1) * part)
}

impl Builder<'_> {
    /// The indices among those, from this member's own place on, so that not all turn to one at once.
    fn in_turn(&self, among: Among) -> impl Iterator<Item = usize> + use<> {
        let first = match among {
            Among::Team => self.rank,
            _ => self.placement.node_of(self.rank),
        };
        (first..self.placement.count(among)).chain(0..first)
    }

    /// Copies `len` bytes of `dest` from the member of this node that is `among` those.
    fn copy_on_node(&mut self, among: Among, len: usize) {
        let leader = self.placement.rank(among, self.placement.node_of(self.rank));
        if leader != self.rank {
            // A broadcast's root may have no `dest`.
            let from = if matches!(among, Among::LeadersWith(root) if root == leader) {
                Source
            } else {
                Dest
            };
            self.copy(Dest(self.rank, 0), from(leader, 0), len);
        }
    }

    fn put_to_all(&mut self, among: Among, offset: usize, len: usize) {
        for index in self.in_turn(among) {
            self.copy(Dest(self.placement.rank(among, index), offset), Source(self.rank, 0), len);
        }
    }

    pub fn bulk_broadcast(&mut self, len: usize, root: usize) {
        let (me, placement, leaders) = (self.rank, self.placement, Among::LeadersWith(root));
        if !self.spans_nodes() {
            let (tree, levels) = ((Among::Team, root), self.levels(Among::Team));
            self.down(tree, levels.clone(), Total, 0);
            self.copy(Dest(me, 0), Source(root, 0), len);
            return self.up(tree, levels, 0);
        }
        // The leaders each take a part from the root, and then the other parts from each other.
        let part = |node| share(len, 1, placement.nodes(), node);
        let own = placement.index(leaders, me);
        self.barrier();
        if let Some(first) = own.map(|node| if me == root { 0..len } else { part(node) }) {
            self.copy(Dest(me, first.start), Source(root, first.start), first.len());
        }
        self.disseminate(leaders);
        for node in self.in_turn(leaders).skip(1).filter(|_| own.is_some() && me != root) {
            let (holder, part) = (placement.rank(leaders, node), part(node));
            let from = if holder == root { Source } else { Dest };
            self.copy(Dest(me, part.start), from(holder, part.start), part.len());
        }
        self.spread_on_node(leaders, Total, 0);
        self.copy_on_node(leaders, len);
        self.barrier();
    }

    /// Each member takes one slice of the array, for all. Nobody else touches the slice, which makes
    /// working in place safe.
    pub fn bulk_reduce(&mut self, len: usize, element: usize, reach: ReduceKind) {
        let combine = |this: &mut Self, among, workers, of_dest| {
            let index = this.placement.index(workers, this.rank).expect("it is a worker");
            let slice = share(len, element, this.placement.count(workers), index);
            if !slice.is_empty() {
                this.push(ScheduleStep::Combine {
                    among,
                    of_dest,
                    offset: slice.start,
                    len: slice.len(),
                    reach,
                });
            }
            this.barrier();
        };
        self.barrier();
        if !self.spans_nodes() || reach != ReduceKind::All {
            return combine(self, Among::Team, Among::Team, false);
        }
        combine(self, self.node(), self.node(), false);
        combine(self, Among::Leaders, Among::Team, true);
        self.copy_on_node(Among::Leaders, len);
        self.gather_on_node(0);
    }

    pub fn bulk_fcollect(&mut self, len: usize) {
        self.barrier();
        let among = if self.spans_nodes() { Among::Leaders } else { Among::Team };
        self.put_to_all(among, self.rank * len, len);
        self.barrier();
        if self.spans_nodes() {
            self.copy_on_node(Among::Leaders, len * self.placement.size());
            self.gather_on_node(0);
        }
    }

    /// The lengths are not known here, so every member gets every part from its owner.
    pub fn collect(&mut self, len: usize) {
        let own_length = ScheduleStep::Set { register: Total, word: len as u64 };
        self.push(own_length);
        self.prefix(8, ReduceKind::Exclusive);
        self.push(own_length);
        // The second word is the sequence's, which finds with it whether some `source` lies in `dest`.
        self.total(16);
        self.push(ScheduleStep::Locate);
        self.put_to_all(Among::Team, 0, len);
        self.barrier();
    }

    pub fn bulk_alltoall(&mut self, len: usize) {
        self.barrier();
        for peer in self.in_turn(Among::Team) {
            self.copy(Dest(peer, self.rank * len), Source(self.rank, peer * len), len);
        }
        self.barrier();
    }
}
