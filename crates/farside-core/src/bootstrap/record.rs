//! A node's record: its PEs and their network addresses, as they cross the network and lie in the directory.
//!
//! A record starts with five little-endian 32-bit numbers: its length in bytes, and the four fields of its [`Node`].
//! Each PE's address follows, as its length in four bytes and then groups that stand for eight bytes each. A group is
//! a mask of the bytes that differ from the previous address, and then those bytes. The addresses of a node's PEs
//! differ in little but their ports, so that saves most of their length.

use crate::pe::{Node, Pe};

/// A whole record.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub node: Node,
    pub bytes: &'a [u8],
}

/// Takes `N` little-endian numbers from the start of `bytes`.
pub fn take_numbers<const N: usize>(bytes: &mut &[u8]) -> Option<[u32; N]> {
    let numbers = bytes.split_off(..4 * N)?.as_chunks().0;
    Some(std::array::from_fn(|index| u32::from_le_bytes(numbers[index])))
}

/// The record of a node whose PEs have these addresses.
pub fn encode(node: Node, addresses: &[Vec<u8>]) -> Vec<u8> {
    let (mut bytes, mut previous) = (vec![0; 4], Vec::new());
    bytes.extend(node.fields().into_iter().flat_map(u32::to_le_bytes));
    for address in addresses {
        bytes.extend((address.len() as u32).to_le_bytes());
        previous.resize(address.len(), 0);
        for (new, old) in address.chunks(8).zip(previous.chunks(8)) {
            let changed = || (0..new.len()).filter(|&at| new[at] != old[at]);
            bytes.push(changed().map(|at| 1 << at).sum());
            bytes.extend(changed().map(|at| new[at]));
        }
        previous.copy_from_slice(address);
    }
    let len = bytes.len() as u32;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    bytes
}

impl<'a> Record<'a> {
    /// The records that `bytes` holds, or `None` if it is damaged.
    pub fn split(mut bytes: &'a [u8]) -> Option<Vec<Self>> {
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let [len, first, block, period, pes] = take_numbers(&mut { bytes })?;
            let node = Node::dealt(first, block, period, pes).filter(|_| len >= 20)?;
            records.push(Self { node, bytes: bytes.split_off(..len as usize)? });
        }
        Some(records)
    }

    /// The address of `pe`, or `None` if the record does not hold it.
    pub fn address(self, pe: Pe) -> Option<Vec<u8>> {
        let (mut rest, mut address) = (&self.bytes[20..], Vec::new());
        for _ in 0..=self.node.index_of(pe)? {
            let [len] = take_numbers(&mut rest).filter(|&[len]| len as usize <= 8 * rest.len())?;
            address.resize(len as usize, 0);
            for group in address.chunks_mut(8) {
                let mask = rest.split_off_first()?;
                for at in (0..8).filter(|at| mask >> at & 1 == 1) {
                    *group.get_mut(at)? = *rest.split_off_first()?;
                }
            }
        }
        Some(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_of_any_length_come_back_and_damage_is_no_panic() {
        let (mut random, node) = (fastrand::Rng::with_seed(4), Node::dealt(5, 2, 7, 5).unwrap());
        for _ in 0..2000 {
            let mut address = |_| (0..random.usize(..30)).map(|_| random.u8(..3)).collect();
            let addresses: Vec<_> = node.pes().map(&mut address).collect();
            let mut bytes = encode(node, &addresses).repeat(2);
            let [_, record] = Record::split(&bytes).unwrap()[..] else { panic!("there are two") };
            assert!(node.pes().map(|pe| record.address(pe).unwrap()).eq(addresses));
            assert_eq!(record.address(Pe(7)), None);
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            Record::split(&bytes).into_iter().flatten().for_each(|r| _ = r.address(Pe(19)));
        }
    }
}
