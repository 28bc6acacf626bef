//! Which of a team's ranks share a node.

use std::ops::Range;

/// The runs of consecutive ranks that share a node. Each run counts as a node of its own, which
/// keeps operands in rank order wherever the launcher put the PEs.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The first rank of each node, and then the team's size.
    starts: Vec<usize>,
    widest: usize,
}

/// Some of a team's members.
#[derive(Clone, Copy, Debug)]
pub enum Among {
    /// All.
    Team,
    /// Those on one node.
    Node(usize),
    /// The first on each node.
    Leaders,
    /// The last on each node.
    Tails,
    /// This rank, and the first on each other node.
    LeadersWith(usize),
}

impl Placement {
    /// Nodes of these sizes, none of which is 0.
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        let (mut starts, mut widest) = (vec![0], 0);
        for size in sizes {
            starts.push(starts[starts.len() - 1] + size);
            widest = widest.max(size);
        }
        Self { starts, widest }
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

    /// How many members that is.
    #[inline]
    pub fn count(&self, among: Among) -> usize {
        match among {
            Among::Team => self.size(),
            Among::Node(node) => self.ranks(node).len(),
            _ => self.nodes(),
        }
    }

    /// The greatest count of any such group, which fixes the rounds that all of them take.
    #[inline]
    pub(super) fn most(&self, among: Among) -> usize {
        if let Among::Node(_) = among { self.widest } else { self.count(among) }
    }

    /// The rank at `index` among them.
    #[inline]
    pub fn rank(&self, among: Among, index: usize) -> usize {
        match among {
            Among::Team => index,
            Among::Node(node) => self.starts[node] + index,
            Among::Tails => self.starts[index + 1] - 1,
            Among::LeadersWith(rank) if self.ranks(index).contains(&rank) => rank,
            Among::Leaders | Among::LeadersWith(_) => self.starts[index],
        }
    }

    /// The index of `rank` among them, if it is one of them.
    #[inline]
    pub fn index(&self, among: Among, rank: usize) -> Option<usize> {
        let index = match among {
            Among::Team => rank,
            Among::Node(node) => rank.checked_sub(self.starts[node])?,
            _ => self.node_of(rank),
        };
        (index < self.count(among) && self.rank(among, index) == rank).then_some(index)
    }
}
