//! What a PE knows of a job on several nodes.

use super::directory::Directory;
use crate::pe::{Node, Pe};
use std::sync::Arc;

/// A job's nodes and addresses. Nodes are numbered in the order of their first PEs.
pub struct Cluster {
    /// A random number that only this job's PEs know.
    pub job: u64,
    nodes: Nodes,
    /// Gives the network address that a PE has published.
    pub address_of: Box<dyn Fn(Pe) -> Vec<u8> + Send + Sync>,
}

enum Nodes {
    Listed(Arc<Directory>),
    #[cfg(test)]
    InBlocks {
        nodes: usize,
        pes_per_node: usize,
    },
}

impl Cluster {
    pub(super) fn new(job: u64, directory: Directory) -> Self {
        let directory = Arc::new(directory);
        let nodes = Nodes::Listed(directory.clone());
        Self { job, nodes, address_of: Box::new(move |pe| directory.address(pe)) }
    }

    /// A job whose nodes each have `pes_per_node` consecutive PEs.
    #[cfg(test)]
    pub fn in_blocks(
        job: u64,
        (nodes, pes_per_node): (usize, usize),
        address_of: Box<dyn Fn(Pe) -> Vec<u8> + Send + Sync>,
    ) -> Self {
        Self { job, nodes: Nodes::InBlocks { nodes, pes_per_node }, address_of }
    }

    /// The node of a PE.
    #[inline]
    pub fn node_of(&self, pe: Pe) -> usize {
        match &self.nodes {
            Nodes::Listed(directory) => directory.node_of(pe),
            #[cfg(test)]
            Nodes::InBlocks { pes_per_node, .. } => pe.0 / pes_per_node,
        }
    }

    #[inline]
    fn node(&self, number: usize) -> Node {
        match &self.nodes {
            Nodes::Listed(directory) => directory.node(number),
            #[cfg(test)]
            Nodes::InBlocks { pes_per_node, .. } => {
                Node::consecutive(number * pes_per_node..(number + 1) * pes_per_node)
            }
        }
    }

    /// The PE at `index`, modulo their number, among the PEs on the node of `pe`.
    #[inline]
    pub fn neighbour_of(&self, pe: Pe, index: usize) -> Pe {
        let node = self.node(self.node_of(pe));
        node.pe(index % node.size())
    }

    /// The first PE of each node.
    pub fn first_pes(&self) -> impl Iterator<Item = Pe> {
        let count = match &self.nodes {
            Nodes::Listed(directory) => directory.nodes(),
            #[cfg(test)]
            Nodes::InBlocks { nodes, .. } => *nodes,
        };
        (0..count).map(|number| self.node(number).first())
    }
}
