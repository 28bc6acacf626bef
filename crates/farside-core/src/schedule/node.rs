//! Trees and dissemination among the members of one node, through their sync slots. Each level of a pattern takes one
//! round. Every node counts the rounds that the largest needs, so that all members agree on round numbers.

use super::builder::Builder;
use super::step::Register::{self, *};
use super::step::ScheduleStep;
use std::ops::Range;

/// How many members communicate at one level. Their reads are in flight together, so a high radix is cheap.
pub const RADIX: usize = 8;

/// One member's place at one level of a pattern.
struct Position {
    /// The distance between neighbouring members that communicate at this level.
    width: usize,
    /// This member's index, counted from the root, and the number of members.
    me: usize,
    count: usize,
    /// The node's first rank, and the root's index from there.
    first: usize,
    root: usize,
}

impl Position {
    /// The team rank of the member at an index, which may wrap round once.
    fn rank(&self, index: usize) -> usize {
        let wrap = |index: usize| if index < self.count { index } else { index - self.count };
        self.first + wrap(wrap(index) + self.root)
    }

    /// The distances, below `limit`, from a member to its peers.
    fn distances(&self, limit: usize) -> impl Iterator<Item = usize> + use<> {
        let width = self.width;
        (1..RADIX).map(move |k| k * width).take_while(move |&distance| distance < limit)
    }

    /// The distance to this member's parent in a tree, or 0 if it is a parent. `None` if it has no part in this level.
    fn parent_distance(&self) -> Option<usize> {
        Some(self.me & (self.width * RADIX - 1)).filter(|_| self.me & (self.width - 1) == 0)
    }
}

impl Builder<'_> {
    pub fn publish(&mut self, data: Register, len: usize) {
        self.push(ScheduleStep::Publish { round: self.schedule.rounds, data, len });
    }

    pub fn read(&mut self, from: usize, data: Register, len: usize) {
        self.push(ScheduleStep::Read { round: self.schedule.rounds, from, data, len });
    }

    pub fn fold_registers(&mut self, out: Register, left: Register, right: Register, len: usize) {
        self.fold(out.start(), left.start(), right.start(), len);
    }

    /// The levels of a tree over a node.
    pub fn levels(&self) -> Range<usize> {
        0..(self.layout.max_node_size() - 1).checked_ilog(RADIX).map_or(0, |log| log as usize + 1)
    }

    /// Calls `round` for each level of a pattern whose root has this rank, and counts a round for each.
    fn each_level(
        &mut self,
        root: usize,
        levels: impl Iterator<Item = usize>,
        mut round: impl FnMut(&mut Self, &Position),
    ) {
        let (first, count) = (self.layout.rank(self.node(), 0), self.layout.count(self.node()));
        let me = (self.rank + count - root) % count;
        for level in levels {
            let width = 1 << (level * RADIX.ilog2() as usize);
            round(self, &Position { width, me, count, first, root: root - first });
            self.schedule.rounds += 1;
        }
    }

    fn broadcast_down(&mut self, root: usize, levels: Range<usize>, data: Register, len: usize) {
        self.each_level(root, levels.rev(), |this, at| match at.parent_distance() {
            Some(0) if at.me + at.width < at.count => this.publish(data, len),
            Some(distance @ 1..) => this.read(at.rank(at.me - distance), data, len),
            _ => {}
        });
    }

    fn reduce_up(&mut self, root: usize, levels: Range<usize>, len: usize) {
        self.each_level(root, levels, |this, at| match at.parent_distance() {
            Some(0) => at.distances(at.count - at.me).for_each(|distance| {
                this.read(at.rank(at.me + distance), Incoming, len);
                this.fold_registers(Total, Total, Incoming, len);
            }),
            Some(_) => this.publish(Total, len),
            None => {}
        });
    }

    /// Broadcasts `data` from the member of rank `root`.
    pub fn broadcast_on_node(&mut self, root: usize, data: Register, len: usize) {
        self.broadcast_down(root, self.levels(), data, len);
    }

    /// Reduces the members' `Total` registers into that of `root`, which is the node's first member unless `len` is 0.
    pub fn reduce_on_node(&mut self, root: usize, len: usize) {
        self.reduce_up(root, self.levels(), len);
    }

    /// Has the members wait until `root` has got here.
    pub fn release_node(&mut self, root: usize) {
        self.broadcast_on_node(root, Total, 0);
    }

    /// Has `root` wait until all members have got here.
    pub fn gather_node(&mut self, root: usize) {
        self.reduce_on_node(root, 0);
    }

    /// Leaves the reduction of all members' `Total` registers in each member's `Total`. Values go
    /// up a tree, the subtree roots (`heads`) at the top level exchange theirs, and the result
    /// comes back down.
    pub fn all_reduce_on_node(&mut self, len: usize) {
        let (Some(top), first) = (self.levels().next_back(), self.layout.rank(self.node(), 0))
        else {
            return;
        };
        self.reduce_up(first, 0..top, len);
        self.each_level(first, top..=top, |this, at| {
            if at.parent_distance().is_none() {
                return;
            }
            this.publish(Total, len);
            // Heads before this member accumulate in `Prefix`. This member's own value and the
            // later heads accumulate in `Total`.
            for head in (0..at.count).step_by(at.width) {
                match head {
                    0 if at.me == 0 => {}
                    0 => this.read(first, Prefix, len),
                    _ if head == at.me => this.fold_registers(Total, Prefix, Total, len),
                    _ => {
                        let so_far = if head < at.me { Prefix } else { Total };
                        this.read(at.rank(head), Incoming, len);
                        this.fold_registers(so_far, so_far, Incoming, len);
                    }
                }
            }
        });
        self.broadcast_down(first, 0..top, Total, len);
    }

    /// A dissemination barrier.
    pub fn barrier_on_node(&mut self) {
        self.each_level(self.layout.rank(self.node(), 0), self.levels(), |this, at| {
            this.publish(Total, 0);
            at.distances(at.count)
                .for_each(|distance| this.read(at.rank(at.me + at.count - distance), Total, 0));
        });
    }

    /// Scans the members' `Total` registers, leaving the inclusive scan in `Total`. The exclusive scan is left in `Prefix`,
    /// but for the first member.
    pub fn scan_on_node(&mut self, len: usize) {
        self.each_level(self.layout.rank(self.node(), 0), self.levels(), |this, at| {
            if at.me + at.width < at.count {
                this.publish(Total, len);
            }
            for distance in at.distances(at.me + 1) {
                this.read(at.rank(at.me - distance), Incoming, len);
                this.fold_registers(Total, Incoming, Total, len);
                match distance {
                    1 => this.assign(Prefix, Incoming, len),
                    _ => this.fold_registers(Prefix, Incoming, Prefix, len),
                }
            }
        });
    }
}
