//! Every PE's node and network address, kept once for each node in its shared memory.
//!
//! The directory is filled at start-up, because later an MPI library in the process may be using the launcher's
//! connection, or may have closed it. The node's first PE writes it, and the others read only the pages that they need.

use super::record::Record;
use crate::error::{Result, cannot};
use crate::kernel::bytes::Bytes;
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, Mapping, SharedArray};
use crate::pe::{Node, Pe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub struct Directory {
    /// The number of nodes and the length of `records`, and then each PE's node. Then comes a row for each node:
    /// its fields, and where its record starts and ends.
    index: SharedArray<AtomicU64>,
    size: usize,
    records: Mapping,
}

const HEADER: usize = 2;
const ROW: usize = 6;

fn map(file: &SharedFile, len: usize) -> Result<Mapping> {
    Ok(file.map_section(len, Alignment::ANY).map_err(cannot("map the PEs' addresses"))?.0)
}

fn map_index(file: &SharedFile, size: usize) -> Result<SharedArray<AtomicU64>> {
    map(file, (HEADER + (1 + ROW) * size) * 8).map(SharedArray::from)
}

impl Directory {
    /// Writes the directory of a job of `size` PEs as the file's next sections. `records` hold each PE once.
    pub fn write(file: &SharedFile, size: usize, mut records: Vec<Record>) -> Result<Self> {
        let len = records.iter().map(|record| record.bytes.len()).sum();
        let directory = Self { index: map_index(file, size)?, size, records: map(file, len)? };
        let set = |words: &[AtomicU64], values: &[usize]| {
            words.iter().zip(values).for_each(|(word, &value)| word.store(value as u64, Relaxed));
        };
        set(&directory.index, &[records.len(), len]);
        records.sort_unstable_by_key(|record| record.node.first());
        let mut start = 0;
        for (number, Record { node, bytes }) in records.into_iter().enumerate() {
            node.pes().for_each(|pe| set(&directory.index[HEADER + pe.0..], &[number]));
            set(directory.row(number), &node.fields().map(|field| field as usize));
            set(&directory.row(number)[4..], &[start, start + bytes.len()]);
            directory.records.bytes().part(start, bytes.len()).copy_from(Bytes::of(bytes));
            start += bytes.len();
        }
        Ok(directory)
    }

    /// Maps the directory that the node's first PE has written. The system calls of the launcher's barrier in between
    /// have made that PE's stores visible.
    pub fn open(file: &SharedFile, size: usize) -> Result<Self> {
        let index = map_index(file, size)?;
        Ok(Self { records: map(file, index[1].load(Relaxed) as usize)?, index, size })
    }

    fn row(&self, node: usize) -> &[AtomicU64] {
        &self.index[HEADER + self.size + ROW * node..][..ROW]
    }

    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.index[0].load(Relaxed) as usize
    }

    /// The node of `pe`. Nodes are numbered in the order of their first PEs.
    #[inline]
    pub fn node_of(&self, pe: Pe) -> usize {
        self.index[HEADER + pe.0].load(Relaxed) as usize
    }

    /// The PEs of the node of this number.
    #[inline]
    pub fn node(&self, number: usize) -> Node {
        let [first, block, period, len] =
            [0, 1, 2, 3].map(|at| self.row(number)[at].load(Relaxed) as u32);
        Node::dealt(first, block, period, len).expect("they are the fields of a node")
    }

    /// The address of `pe`.
    pub fn address(&self, pe: Pe) -> Vec<u8> {
        let [start, end] = [4, 5].map(|at| self.row(self.node_of(pe))[at].load(Relaxed) as usize);
        let mut bytes = vec![0; end - start];
        Bytes::of_mut(&mut bytes)
            .copy_from(self.records.bytes().part(start, end - start).readable());
        let address = Record::split(&bytes).and_then(|records| records.first()?.address(pe));
        address.expect("a PE of this job wrote the record")
    }
}
