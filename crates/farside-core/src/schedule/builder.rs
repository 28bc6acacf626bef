//! Writing one member's steps.

use super::layout::{RankLayout, Subgroup};
use super::step::{BufferOffset, Register, Schedule, ScheduleStep};
use std::ops::Range;

/// Appends to a schedule. The algorithms are its methods, in the other files of this module.
pub struct Builder<'a> {
    pub schedule: &'a mut Schedule,
    pub layout: &'a RankLayout,
    pub rank: usize,
    /// The members whose data this one is fetching, and those that are fetching this one's.
    pub acks_owed: Vec<usize>,
    pub acks_awaited: Vec<usize>,
}

/// Cuts an array of `len` bytes, with elements of `element` bytes, into `parts` slices, and returns
/// the byte range of slice `index`. Slices are whole cache lines, so that two members do not write
/// the same line.
pub fn slice_range(len: usize, element: usize, parts: usize, index: usize) -> Range<usize> {
    let part = len.div_ceil(parts).next_multiple_of(element * (64 / element).max(1));
    len.min(index * part)..len.min((index + 1) * part)
}

impl<'a> Builder<'a> {
    pub fn new(schedule: &'a mut Schedule, layout: &'a RankLayout, rank: usize) -> Self {
        Self { schedule, layout, rank, acks_owed: Vec::new(), acks_awaited: Vec::new() }
    }

    pub fn push(&mut self, step: ScheduleStep) {
        self.schedule.steps.push(step);
    }

    /// Sets `len` bytes of the workspace aside, and returns their offset.
    pub fn allocate(&mut self, len: usize) -> usize {
        let offset = self.schedule.workspace;
        self.schedule.workspace += len.next_multiple_of(64);
        offset
    }

    pub fn copy(&mut self, to: BufferOffset, from: BufferOffset, len: usize) {
        if len > 0 {
            self.push(ScheduleStep::Copy { to, from, len });
        }
    }

    pub fn assign(&mut self, to: Register, from: Register, len: usize) {
        self.copy(to.start(), from.start(), len);
    }

    pub fn fold(&mut self, out: BufferOffset, left: BufferOffset, right: BufferOffset, len: usize) {
        if len > 0 {
            self.push(ScheduleStep::Fold { out, left, right, len });
        }
    }

    /// The members on this member's node.
    pub fn node(&self) -> Subgroup {
        Subgroup::Node(self.layout.node_of(self.rank))
    }

    /// The member of `subgroup` on this member's node.
    pub fn leader(&self, subgroup: Subgroup) -> usize {
        self.layout.rank(subgroup, self.layout.node_of(self.rank))
    }

    pub fn spans_nodes(&self) -> bool {
        self.layout.nodes() > 1
    }
}
