//! Which of a team's ranks share a node.

use std::ops::Range;

/// The runs of consecutive ranks that share a node. Each run is treated as a separate node, even if
/// two runs are on one machine. That keeps operands in rank order wherever the launcher put the
/// PEs.
#[derive(Clone, Debug)]
pub struct RankLayout {
    /// The first rank of each node, and then the team's size.
    starts: Vec<usize>,
    /// The number of ranks on the largest node.
    max_node_size: usize,
}

/// A subset of a team's members. Its members are indexed from 0, in rank order.
#[derive(Clone, Copy, Debug)]
pub enum Subgroup {
    /// Every member.
    Team,
    /// The members on the given node.
    Node(usize),
    /// The first member of each node.
    Leaders,
    /// The last member of each node.
    LastOnNodes,
    /// Like `Leaders`, but the given rank replaces the first member of its own node.
    LeadersWith(usize),
}

impl RankLayout {
    /// A placement on nodes with these numbers of ranks. No size may be 0.
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        let mut starts = vec![0];
        let mut max_node_size = 0;
        for size in sizes {
            starts.push(starts[starts.len() - 1] + size);
            max_node_size = max_node_size.max(size);
        }
        Self { starts, max_node_size }
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.starts[self.nodes()]
    }

    /// The number of nodes.
    #[inline]
    pub fn nodes(&self) -> usize {
        self.starts.len() - 1
    }

    /// The node of a rank.
    #[inline]
    pub fn node_of(&self, rank: usize) -> usize {
        self.starts.partition_point(|&start| start <= rank) - 1
    }

    #[inline]
    fn ranks(&self, node: usize) -> Range<usize> {
        self.starts[node]..self.starts[node + 1]
    }

    /// The number of members in `subgroup`.
    #[inline]
    pub fn count(&self, subgroup: Subgroup) -> usize {
        match subgroup {
            Subgroup::Team => self.size(),
            Subgroup::Node(node) => self.ranks(node).len(),
            _ => self.nodes(),
        }
    }

    /// The size of the largest subgroup of the same kind: for a node, that of the largest node. All
    /// nodes take the number of rounds that the largest needs.
    #[inline]
    pub(super) fn max_count(&self, subgroup: Subgroup) -> usize {
        if let Subgroup::Node(_) = subgroup { self.max_node_size } else { self.count(subgroup) }
    }

    /// The team rank of the member at `index` in `subgroup`.
    #[inline]
    pub fn rank(&self, subgroup: Subgroup, index: usize) -> usize {
        match subgroup {
            Subgroup::Team => index,
            Subgroup::Node(node) => self.starts[node] + index,
            Subgroup::LastOnNodes => self.starts[index + 1] - 1,
            Subgroup::LeadersWith(rank) if self.ranks(index).contains(&rank) => rank,
            Subgroup::Leaders | Subgroup::LeadersWith(_) => self.starts[index],
        }
    }

    /// The index of `rank` in `subgroup`, or `None` if the rank is not in it.
    #[inline]
    pub fn index(&self, subgroup: Subgroup, rank: usize) -> Option<usize> {
        let index = match subgroup {
            Subgroup::Team => rank,
            Subgroup::Node(node) => rank.checked_sub(self.starts[node])?,
            _ => self.node_of(rank),
        };
        (index < self.count(subgroup) && self.rank(subgroup, index) == rank).then_some(index)
    }
}
