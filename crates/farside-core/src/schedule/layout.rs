//! Which of a team's ranks share a node.

use std::ops::Range;

/// The runs of consecutive ranks that share a node. Each run is treated as a separate node, even if
/// two runs are on one machine. That keeps operands in rank order wherever the launcher put the
/// PEs.
#[derive(Clone, Debug, Default)]
pub struct RankLayout {
    /// Most teams have one or two, however many nodes they span.
    spans: Vec<EqualNodes>,
    size: usize,
    nodes: usize,
    max_node_size: usize,
    /// The true nodes, if the runs go round them in turn. Calls that have no operands to order use these.
    pub(super) dealt: Option<Box<Dealt>>,
}

/// Consecutive nodes with the same number of ranks.
#[derive(Clone, Copy, Debug)]
struct EqualNodes {
    first_node: usize,
    first_rank: usize,
    node_size: usize,
}

/// A subset of a team's members. Its members are indexed from 0, in rank order.
#[derive(Clone, Copy, Debug)]
pub enum Subgroup {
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
        let mut layout = Self::default();
        sizes.into_iter().for_each(|node_size| layout.add(1, node_size));
        layout
    }

    /// A placement on `nodes` nodes with `node_size` ranks each.
    pub fn uniform(nodes: usize, node_size: usize) -> Self {
        let mut layout = Self::default();
        layout.add(nodes, node_size);
        layout
    }

    /// The placement of `size` ranks, each on the node that `node_of` gives.
    pub fn of_ranks(size: usize, node_of: impl Fn(usize) -> usize) -> Self {
        let mut nodes = (0..size).map(&node_of).peekable();
        let runs = Self::new(std::iter::from_fn(|| {
            let node = nodes.next()?;
            Some(1 + std::iter::from_fn(|| nodes.next_if_eq(&node)).count())
        }));
        Self { dealt: Dealt::find(size, &node_of).map(Box::new), ..runs }
    }

    fn add(&mut self, nodes: usize, node_size: usize) {
        if self.spans.last().is_none_or(|last| last.node_size != node_size) {
            self.spans.push(EqualNodes {
                first_node: self.nodes,
                first_rank: self.size,
                node_size,
            });
        }
        self.nodes += nodes;
        self.size += nodes * node_size;
        self.max_node_size = self.max_node_size.max(node_size);
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The number of nodes.
    #[inline]
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// The number of ranks on the largest node.
    #[inline]
    pub(super) fn max_node_size(&self) -> usize {
        self.max_node_size
    }

    /// The node of a rank.
    #[inline]
    pub fn node_of(&self, rank: usize) -> usize {
        let span = self.spans[self.spans.partition_point(|span| span.first_rank <= rank) - 1];
        span.first_node + (rank - span.first_rank) / span.node_size
    }

    /// The first rank of a node. For the node after the last, it is the team's size.
    #[inline]
    pub(super) fn first_rank(&self, node: usize) -> usize {
        let span = self.spans[self.spans.partition_point(|span| span.first_node <= node) - 1];
        span.first_rank + (node - span.first_node) * span.node_size
    }

    #[inline]
    fn ranks(&self, node: usize) -> Range<usize> {
        self.first_rank(node)..self.first_rank(node + 1)
    }

    /// The number of members in `subgroup`.
    #[inline]
    pub fn count(&self, subgroup: Subgroup) -> usize {
        if let Subgroup::Node(node) = subgroup { self.ranks(node).len() } else { self.nodes }
    }

    /// The team rank of the member at `index` in `subgroup`.
    #[inline]
    pub fn rank(&self, subgroup: Subgroup, index: usize) -> usize {
        match subgroup {
            Subgroup::Node(node) => self.first_rank(node) + index,
            Subgroup::LastOnNodes => self.first_rank(index + 1) - 1,
            Subgroup::LeadersWith(rank) if self.ranks(index).contains(&rank) => rank,
            Subgroup::Leaders | Subgroup::LeadersWith(_) => self.first_rank(index),
        }
    }

    /// The index of `rank` in `subgroup`, which has one member of each node, or `None` if the rank is not in it.
    #[inline]
    pub fn index(&self, subgroup: Subgroup, rank: usize) -> Option<usize> {
        Some(self.node_of(rank)).filter(|&node| self.rank(subgroup, node) == rank)
    }
}

/// Ranks that a launcher has dealt out to the nodes in turn, `block` at a time. A member's *position* counts the members
/// node by node, so a node's positions are consecutive.
#[derive(Clone, Debug)]
pub(super) struct Dealt {
    block: usize,
    /// Which positions share a node.
    pub layout: RankLayout,
}

impl Dealt {
    /// The pattern of `size` ranks, each on the node that `node_of` gives, if it has more than one turn.
    fn find(size: usize, node_of: impl Fn(usize) -> usize) -> Option<Self> {
        let block = (1..size).find(|&rank| node_of(rank) != node_of(0))?;
        let turn = (block..size).step_by(block).find(|&rank| node_of(rank) == node_of(0))?;
        let node_size =
            |first| size / turn * block + (size % turn).saturating_sub(first).min(block);
        let repeats = (0..size).all(|rank| node_of(rank) == node_of(rank % turn / block * block));
        let moves_on = (block..turn).step_by(block).all(|rank| node_of(rank) != node_of(rank - 1));
        (repeats && moves_on).then(|| Self {
            block,
            layout: RankLayout::new((0..turn).step_by(block).map(node_size)),
        })
    }

    /// The ranks in one turn.
    fn turn(&self) -> usize {
        self.block * self.layout.nodes()
    }

    /// The position of the member of a rank.
    pub fn position(&self, rank: usize) -> usize {
        let first = self.layout.first_rank(rank % self.turn() / self.block);
        first + rank / self.turn() * self.block + rank % self.block
    }

    /// The rank of the member at a position.
    pub fn rank(&self, position: usize) -> usize {
        let node = self.layout.node_of(position);
        let index = position - self.layout.first_rank(node);
        index / self.block * self.turn() + node * self.block + index % self.block
    }
}
