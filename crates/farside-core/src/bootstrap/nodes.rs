//! Finding a PE's node: the PEs of its machine with which it shares memory.

use crate::config::VirtualNodes;
use crate::error::{Error, Result};
use crate::limits::MAX_PES;
use crate::pe::{Node, Pe};

/// The node of `me` in a job of `size` PEs. `machine` lists the PEs on its machine in ascending order.
pub fn own(me: Pe, size: usize, machine: &[usize], split: Option<VirtualNodes>) -> Result<Node> {
    let node = match split.filter(|split| split.count.min(size) > 1) {
        Some(_) if machine.len() < size => {
            return Err(Error::Launcher(
                "virtual nodes are for a job on one machine, and this has several".into(),
            ));
        }
        Some(VirtualNodes { count, block }) => {
            let count = count.min(size);
            let node_of = |pe: usize| block.map_or(pe * count / size, |block| pe / block % count);
            let pes: Vec<_> = (0..size).filter(|&pe| node_of(pe) == node_of(me.0)).collect();
            node_among(me, &pes)
        }
        None => node_among(me, machine),
    };
    if node.size() > MAX_PES { Err(Error::TooManyPes(node.size())) } else { Ok(node) }
}

/// Divides ascending `pes` into nodes, and returns that of `me`. PEs that were dealt out in turn make one node.
/// Otherwise a new node starts wherever the pattern breaks, but never inside a run of consecutive PEs.
fn node_among(me: Pe, pes: &[usize]) -> Node {
    let mut runs = pes.chunk_by(|a, b| a + 1 == *b).peekable();
    loop {
        let run = runs.next().expect("a PE is on its own machine");
        let (first, block, mut len) = (run[0], run.len(), run.len());
        let period = runs.peek().map_or(0, |next| next[0] - first);
        while let Some(run) = runs.next_if(|run| {
            len % block == 0 && run[0] == first + len / block * period && run.len() <= block
        }) {
            len += run.len();
        }
        let node = Node::dealt(first as u32, block as u32, period as u32, len as u32);
        if let Some(node) = node.filter(|node| node.index_of(me).is_some()) {
            return node;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nodes of a job whose PEs are on the machines that the letters name.
    fn nodes(machines: &str, split: &str) -> Result<String> {
        let (size, machines) = (machines.len(), machines.as_bytes());
        let own = |me: usize| {
            let machine: Vec<_> = (0..size).filter(|&pe| machines[pe] == machines[me]).collect();
            own(Pe(me), size, &machine, VirtualNodes::parse(split))
        };
        let nodes = (0..size).map(own).collect::<Result<Vec<_>>>()?;
        assert!(nodes.iter().all(|node| node.pes().all(|pe| nodes[pe.0] == *node)));
        Ok(nodes.iter().map(|node| node.first().0.to_string()).collect())
    }

    #[test]
    fn a_machine_is_one_node_if_its_pes_were_dealt_out_in_turn() {
        for (machines, expected) in [
            ("aaabb", "00033"),
            ("abcabcab", "01201201"),
            ("aabbaabba", "002200220"),
            ("abbabb", "011011"),
            // Machine c is full after two turns, which breaks the others' stride.
            ("abcabcabab", "0120120189"),
            ("abaaa", "01222"),
        ] {
            assert_eq!(nodes(machines, "").unwrap(), expected, "{machines}");
        }
    }

    #[test]
    fn all_pes_of_any_placement_agree_on_their_nodes() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let machines: String = (0..10).map(|_| random.char('a'..='c')).collect();
            let (nodes, machines) =
                (nodes(&machines, "").unwrap().into_bytes(), machines.as_bytes());
            for pe in 1..10 {
                assert_eq!(machines[usize::from(nodes[pe] - b'0')], machines[pe]);
                assert_eq!(nodes[pe] == nodes[pe - 1], machines[pe] == machines[pe - 1]);
            }
        }
    }

    #[test]
    fn virtual_nodes_are_equal_shares_or_are_dealt_out() {
        for (split, expected) in [
            ("2", "00033"),
            ("9", "01234"),
            ("0", "00000"),
            ("2:cyclic", "01010"),
            ("2:cyclic=2", "00220"),
            ("3:cyclic=9", "00000"),
        ] {
            assert_eq!(nodes("aaaaa", split).unwrap(), expected, "{split}");
        }
        assert!(nodes("ab", "2").is_err());
        assert!(own(Pe(0), 5000, &Vec::from_iter(0..5000), None).is_err());
        for text in ["two", "2:", "2:cyclic=0", "2:cyclic2", ":cyclic", "2:block"] {
            assert_eq!(VirtualNodes::parse(text), None, "{text}");
        }
    }
}
