//! Broadcasts and allgathers between nodes.
//!
//! A broadcast is a binomial tree. For long data it is a scatter along that tree, and then an allgather (van de Geijn). An
//! allgather is recursive doubling if the number of members is a power of two, and otherwise Bruck's algorithm.

use super::builder::Builder;
use super::cost::scatters;
use super::layout::Subgroup;
use super::step::BufferOffset;
use std::ops::Range;

/// A buffer that every member of a subgroup is to have whole.
#[derive(Clone, Copy)]
pub struct Spread {
    pub subgroup: Subgroup,
    /// Its place on this member. The others have it in the same place.
    pub buffer: BufferOffset,
    /// For a broadcast: the root's rank, and the place there. The root receives nothing.
    pub root: Option<(usize, BufferOffset)>,
}

impl Spread {
    fn buffer_of(self, rank: usize) -> BufferOffset {
        self.root.filter(|root| root.0 == rank).map_or(self.buffer, |root| root.1)
    }

    fn is_root(self, rank: usize) -> bool {
        self.root.is_some_and(|root| root.0 == rank)
    }
}

impl Builder<'_> {
    fn send_range(&mut self, spread: Spread, to: usize, bytes: Range<usize>) {
        let to = self.layout.rank(spread.subgroup, to);
        if !spread.is_root(to) {
            self.send(to, spread.buffer_of(self.rank).plus(bytes.start), bytes.len());
        }
    }

    fn receive_range(&mut self, spread: Spread, from: usize, bytes: Range<usize>) {
        let from = self.layout.rank(spread.subgroup, from);
        if !spread.is_root(self.rank) {
            let [own, theirs] =
                [spread.buffer, spread.buffer_of(from)].map(|start| start.plus(bytes.start));
            self.receive(from, own, theirs, bytes.len());
        }
    }

    /// Broadcasts the first `len` bytes of the root's buffer.
    pub fn broadcast_between_nodes(&mut self, spread: Spread, len: usize) {
        let count = self.layout.count(spread.subgroup);
        if scatters(len, count) {
            let offset = |index: usize| (index * len.div_ceil(count)).min(len);
            self.scatter(spread, |members| offset(members.start)..offset(members.end));
            self.allgather(spread, offset);
        } else {
            self.scatter(spread, |_| 0..len);
        }
    }

    /// Halves the subgroup again and again. Each time, the member that has the data sends the `bytes` for the other half to
    /// the member at its own position there. So a member's peers are the same for every root.
    fn scatter(&mut self, spread: Spread, bytes: impl Fn(Range<usize>) -> Range<usize>) {
        let index = |rank| self.layout.index(spread.subgroup, rank);
        let (Some(me), Some(mut holder)) =
            (index(self.rank), spread.root.and_then(|root| index(root.0)))
        else {
            return;
        };
        let mut members = 0..self.layout.count(spread.subgroup);
        while members.len() > 1 {
            let middle = members.start + members.len().div_ceil(2);
            let (low, high) = (members.start..middle, middle..members.end);
            let (own, other) = if holder < middle { (low, high) } else { (high, low) };
            let partner = (other.start + holder - own.start).min(other.end - 1);
            if me == holder {
                self.send_range(spread, partner, bytes(other.clone()));
                // The next child would share this member's link with one that has more to pass on.
                self.await_acks();
            } else if me == partner {
                self.receive_range(spread, holder, bytes(other.clone()));
                self.acknowledge();
            }
            (members, holder) = if other.contains(&me) { (other, partner) } else { (own, holder) };
        }
    }

    /// Fills the buffer, of which the member at index `i` has the bytes from `offset(i)` to `offset(i + 1)`.
    pub fn allgather(&mut self, spread: Spread, offset: impl Fn(usize) -> usize) {
        let Some(me) = self.layout.index(spread.subgroup, self.rank) else { return };
        let count = self.layout.count(spread.subgroup);
        for distance in (0..).map(|level| 1 << level).take_while(|&distance| distance < count) {
            // The parts that a member sends now. They may wrap round the end of the buffer.
            let ranges = |member: usize| {
                let first = if count.is_power_of_two() { member & !(distance - 1) } else { member };
                let end = first + distance.min(count - distance);
                let wrapped = (end > count).then(|| offset(0)..offset(end - count));
                std::iter::once(offset(first)..offset(end.min(count))).chain(wrapped)
            };
            let (to, from) = match count.is_power_of_two() {
                true => (me ^ distance, me ^ distance),
                false => ((me + count - distance) % count, (me + distance) % count),
            };
            ranges(me).for_each(|bytes| self.send_range(spread, to, bytes));
            ranges(from).for_each(|bytes| self.receive_range(spread, from, bytes));
            self.acknowledge();
        }
        self.await_acks();
    }
}
