//! Reductions and scans between nodes, on a hypercube (Rabenseifner and Träff, 2004).
//!
//! The corners of the cube are *leaves*: runs of consecutive members whose sizes differ by at most one. At the first level
//! a leaf's members reduce their data. At each later level, two blocks of leaves combine their totals. So operands
//! combine in rank order, and every member gets the same bits.
//!
//! At each level the members either exchange all their data (recursive doubling), or each takes a slice of it onwards,
//! and returns that slice's result on the way back (recursive halving). Short data has leaves of one or two members, of
//! which one goes on. Long data has leaves of two to four, and several go on, each with a slice.

use super::builder::{Builder, slice_range};
use super::cost::halves;
use super::layout::Subgroup;
use super::step::BufferOffset::{self, Work};
use std::ops::Range;

/// The members that combine their data at one level.
struct Level {
    /// Their ranks, in order, and this member's index among them.
    ranks: Vec<usize>,
    me: usize,
    /// How many of them, from the first, go on to the next level.
    workers: usize,
    is_leaf: bool,
    /// Whether their data includes that of the very first member, so that no operand comes before it.
    is_first: bool,
}

/// What is left of a reduction: `len` bytes, to be combined at these levels.
#[derive(Clone, Copy)]
struct Rest<'a> {
    levels: &'a [Level],
    len: usize,
    element: usize,
}

impl<'a> Rest<'a> {
    fn is_halved(self) -> bool {
        self.levels[0].is_leaf || halves(self.len, self.levels.len())
    }

    /// The bytes that this worker of the next level takes onwards.
    fn slice(self, worker: usize) -> Range<usize> {
        let workers = self.levels[0].workers;
        if self.is_halved() {
            slice_range(self.len, self.element, workers, worker)
        } else {
            0..self.len
        }
    }

    /// What is left for this member after the next level.
    fn next(self) -> Self {
        Self { levels: &self.levels[1..], len: self.slice(self.levels[0].me).len(), ..self }
    }

    /// The indices and the ranks of the first `count` members of the next level, but for this one.
    fn others(self, count: usize) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        let Level { ranks, me, .. } = &self.levels[0];
        (0..count).filter(move |index| index != me).map(|index| (index, ranks[index]))
    }
}

impl Builder<'_> {
    /// This member's levels in a reduction of `len` bytes. There are none if it is not in `subgroup`.
    fn hypercube(&self, subgroup: Subgroup, len: usize) -> Vec<Level> {
        let Some(index) = self.layout.index(subgroup, self.rank) else { return Vec::new() };
        let count = self.layout.count(subgroup);
        let log = count.ilog2() as usize;
        let dimensions = log - usize::from(log > 0 && halves(len, log));
        let (leaves, workers) = (1 << dimensions, count >> dimensions);
        let start = |leaf: usize| leaf * count / leaves;
        let leaf = ((index + 1) * leaves - 1) / count;
        let (me, rank) = (index - start(leaf), |index| self.layout.rank(subgroup, index));
        let ranks: Vec<_> = (start(leaf)..start(leaf + 1)).map(rank).collect();
        let first = (ranks.len() > 1).then_some(Level {
            ranks,
            me,
            workers,
            is_leaf: true,
            is_first: leaf == 0,
        });
        let later = (0..dimensions).filter(|_| me < workers).map(|bit| Level {
            ranks: [leaf & !(1 << bit), leaf | 1 << bit].map(|leaf| rank(start(leaf) + me)).into(),
            me: leaf >> bit & 1,
            workers: 2,
            is_leaf: false,
            is_first: leaf >> bit <= 1,
        });
        first.into_iter().chain(later).collect()
    }

    /// Reduces the `input` of the members of `subgroup`, of which there are several, into each one's `out`. That may be `input`.
    pub fn reduce_between_nodes(
        &mut self,
        subgroup: Subgroup,
        [out, input]: [BufferOffset; 2],
        len: usize,
        element: usize,
    ) {
        self.reduce_levels(
            Rest { levels: &self.hypercube(subgroup, len), len, element },
            out,
            input,
        );
        self.await_acks();
    }

    /// The same for an exclusive scan. The first member's `out` is left alone, and `out` does not overlap `input`.
    pub fn scan_between_nodes(
        &mut self,
        subgroup: Subgroup,
        [out, input]: [BufferOffset; 2],
        len: usize,
        element: usize,
    ) {
        self.scan_levels(Rest { levels: &self.hypercube(subgroup, len), len, element }, out, input);
        self.await_acks();
    }

    /// Sends each worker of the next level its slice of `input`. If this member is a worker, it returns where each member's
    /// part of its own slice now is.
    fn exchange_slices(&mut self, rest: Rest, input: BufferOffset) -> Option<Vec<BufferOffset>> {
        let Level { ref ranks, me, workers, .. } = rest.levels[0];
        for (worker, rank) in rest.others(workers) {
            let slice = rest.slice(worker);
            self.send(rank, input.plus(slice.start), slice.len());
        }
        let slice = (me < workers).then(|| rest.slice(me))?;
        let mut operands = vec![input.plus(slice.start); ranks.len()];
        for (member, rank) in rest.others(ranks.len()) {
            operands[member] = Work(self.allocate(slice.len()));
            self.receive(rank, operands[member], operands[me], slice.len());
        }
        self.acknowledge();
        Some(operands)
    }

    /// Receives the other workers' slices of `out`, if the next level halves the data. `theirs` gives the place of a slice
    /// on its sender from its place here.
    fn gather_slices(
        &mut self,
        rest: Rest,
        out: BufferOffset,
        theirs: fn(BufferOffset) -> BufferOffset,
    ) {
        for (worker, rank) in rest.others(rest.levels[0].workers).filter(|_| rest.is_halved()) {
            let slice = rest.slice(worker);
            self.receive(rank, out.plus(slice.start), theirs(out.plus(slice.start)), slice.len());
        }
        self.acknowledge();
    }

    fn reduce_levels(&mut self, rest: Rest, out: BufferOffset, input: BufferOffset) {
        let Some(level) = rest.levels.first() else { return };
        if let Some(operands) = self.exchange_slices(rest, input) {
            let (own, len) = (out.plus(rest.slice(level.me).start), rest.next().len);
            let mut left = operands[0];
            for member in 1..operands.len() {
                // This member's operand may lie in `out`, so the total goes there only once that operand is in it.
                let total = if member < level.me { operands[0] } else { own };
                self.fold(total, left, operands[member], len);
                left = total;
            }
            self.reduce_levels(rest.next(), own, own);
            for (_, rank) in rest.others(operands.len()).filter(|_| rest.is_halved()) {
                self.send(rank, own, len);
            }
        }
        self.gather_slices(rest, out, |place| place);
    }

    fn scan_levels(&mut self, rest: Rest, out: BufferOffset, input: BufferOffset) {
        let Some(level) = rest.levels.first() else { return };
        if let Some(mut totals) = self.exchange_slices(rest, input) {
            let (next, len) = (rest.next(), rest.next().len);
            // Each total is to include those before it. All lie in the workspace, as the receivers expect.
            let own = std::mem::replace(&mut totals[level.me], Work(self.allocate(len)));
            self.copy(totals[level.me], own, len);
            for member in 1..totals.len() - usize::from(next.levels.is_empty()) {
                self.fold(totals[member], totals[member - 1], totals[member], len);
            }
            let earlier = Work(self.allocate(len));
            self.scan_levels(next, earlier, totals[totals.len() - 1]);
            let members = usize::from(level.is_first)..totals.len();
            for member in members.filter(|&member| member == level.me || rest.is_halved()) {
                let prefix = member.checked_sub(1).map_or(earlier, |before| totals[before]);
                if member > 0 && !level.is_first {
                    self.fold(prefix, earlier, prefix, len);
                }
                if member == level.me {
                    self.copy(out.plus(rest.slice(member).start), prefix, len);
                } else {
                    self.send(level.ranks[member], prefix, len);
                }
            }
        }
        if level.me > 0 || !level.is_first {
            self.gather_slices(rest, out, |_| Work(0));
        }
    }
}
