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
}

/// An edge of a broadcast's tree, between indices in the subgroup. The child passes the data on to the rest of its `subtree`.
struct Edge {
    parent: usize,
    child: usize,
    subtree: Range<usize>,
}

/// Halves `count` members again and again, and follows the half that holds `member`. Each time, the member that has the data
/// sends it to the one at its own position in the other half. So a member's peers are the same for every root.
fn edges(count: usize, root: usize, member: usize) -> impl Iterator<Item = Edge> {
    let (mut members, mut parent) = (0..count, root);
    std::iter::from_fn(move || {
        let middle = (members.len() > 1).then(|| members.start + members.len().div_ceil(2))?;
        let (low, high) = (members.start..middle, middle..members.end);
        let (own, other) = if parent < middle { (low, high) } else { (high, low) };
        let child = (other.start + parent - own.start).min(other.end - 1);
        let edge = Edge { parent, child, subtree: other.clone() };
        (members, parent) = if other.contains(&member) { (other, child) } else { (own, parent) };
        Some(edge)
    })
}

impl Builder<'_> {
    fn send_range(&mut self, spread: Spread, to: usize, bytes: Range<usize>) {
        let to = self.layout.rank(spread.subgroup, to);
        self.send(to, spread.buffer_of(self.rank).plus(bytes.start), bytes.len());
    }

    fn receive_range(&mut self, spread: Spread, from: usize, bytes: Range<usize>) {
        let from = self.layout.rank(spread.subgroup, from);
        let [own, theirs] =
            [spread.buffer, spread.buffer_of(from)].map(|start| start.plus(bytes.start));
        self.receive(from, own, theirs, bytes.len());
    }

    /// The index in the subgroup of a broadcast's root.
    fn root_of(&self, spread: Spread) -> Option<usize> {
        self.layout.index(spread.subgroup, spread.root?.0)
    }

    /// Broadcasts the first `len` bytes of the root's buffer.
    pub fn broadcast_between_nodes(&mut self, spread: Spread, len: usize) {
        let (me, count) =
            (self.layout.index(spread.subgroup, self.rank), self.layout.count(spread.subgroup));
        let Some((me, root)) = me.zip(self.root_of(spread)) else { return };
        let (is_scattered, offset) =
            (scatters(len, count), |index: usize| (index * len.div_ceil(count)).min(len));
        for Edge { parent, child, subtree } in edges(count, root, me) {
            let bytes =
                if is_scattered { offset(subtree.start)..offset(subtree.end) } else { 0..len };
            if me == parent {
                self.send_range(spread, child, bytes);
                // The next child would share this member's link with one that has more to pass on.
                self.await_acks();
            } else if me == child {
                self.receive_range(spread, parent, bytes);
                self.acknowledge();
            }
        }
        if is_scattered {
            self.allgather(spread, offset);
        }
    }

    /// Fills the buffer, of which the member at index `i` has the bytes from `offset(i)` to `offset(i + 1)`. In a broadcast it
    /// has those of its whole subtree.
    pub fn allgather(&mut self, spread: Spread, offset: impl Fn(usize) -> usize) {
        let Some(me) = self.layout.index(spread.subgroup, self.rank) else { return };
        let (count, root) = (self.layout.count(spread.subgroup), self.root_of(spread));
        let scattered_to = |member: usize| {
            let Some(root) = root else { return 0..0 };
            edges(count, root, member)
                .find(|edge| edge.child == member)
                .map_or(0..count, |edge| edge.subtree)
        };
        for distance in (0..).map(|level| 1 << level).take_while(|&distance| distance < count) {
            // The bytes that one member sends another now. They may wrap round the end of the buffer.
            let ranges = |from: usize, to: usize| {
                let first = if count.is_power_of_two() { from & !(distance - 1) } else { from };
                let (end, held) = (first + distance.min(count - distance), scattered_to(to));
                std::iter::once(first..end.min(count))
                    .chain((end > count).then(|| 0..end - count))
                    .filter(move |parts| parts.start < held.start || held.end < parts.end)
                    .map(|parts| offset(parts.start)..offset(parts.end))
            };
            let (to, from) = match count.is_power_of_two() {
                true => (me ^ distance, me ^ distance),
                false => ((me + count - distance) % count, (me + distance) % count),
            };
            ranges(me, to).for_each(|bytes| self.send_range(spread, to, bytes));
            ranges(from, me).for_each(|bytes| self.receive_range(spread, from, bytes));
            self.acknowledge();
        }
        self.await_acks();
    }
}
