//! Dividing a job into nodes: runs of consecutive PEs that share memory.

use crate::error::{Error, Result};
use crate::limits::MAX_PES;

/// Returns the first PE of each node, followed by the job's size. `machines` holds each PE's
/// machine. `virtual_nodes` splits a job on one machine into that many nodes.
pub fn cut(machines: &[u32], virtual_nodes: Option<usize>) -> Result<Vec<usize>> {
    let size = machines.len();
    let mut nodes: Vec<_> =
        (0..size).filter(|&pe| pe == 0 || machines[pe] != machines[pe - 1]).collect();
    match virtual_nodes.map(|count| count.min(size)) {
        Some(2..) if nodes.len() > 1 => {
            return Err(Error::Launcher(
                "virtual nodes are for a job on one machine, and this has several".into(),
            ));
        }
        Some(count @ 2..) => nodes = (0..count).map(|node| (node * size).div_ceil(count)).collect(),
        _ => {}
    }
    nodes.push(size);
    match nodes.windows(2).map(|pair| pair[1] - pair[0]).find(|&len| len > MAX_PES) {
        Some(len) => Err(Error::TooManyPes(len)),
        None => Ok(nodes),
    }
}

#[cfg(test)]
mod tests {
    use super::cut;

    #[test]
    fn nodes_are_runs_or_equal_shares() {
        assert_eq!(cut(&[7, 7, 3, 7], None).unwrap(), [0, 2, 3, 4]);
        assert_eq!(cut(&[0; 5], Some(2)).unwrap(), [0, 3, 5]);
        assert_eq!(cut(&[0; 2], Some(9)).unwrap(), [0, 1, 2]);
        assert!(cut(&[0, 1], Some(2)).is_err() && cut(&[0; 5000], None).is_err());
    }
}
