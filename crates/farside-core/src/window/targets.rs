//! The table of a window's ranks. A rank on another node gets its row when it is first addressed.

use super::agreement::PeOfRank;
use super::target::{Shape, TargetRank};
use crate::memory::regions::RegionId;
use crate::sync::lock;
use std::sync::atomic::{AtomicPtr, Ordering::*};
use std::sync::{Arc, Mutex};

pub struct TargetTable {
    /// By rank: one of `rows`, or null. The system gives memory only to the pages that are written.
    index: Box<[AtomicPtr<TargetRank>]>,
    /// No row is ever removed.
    rows: Mutex<Vec<Arc<TargetRank>>>,
    /// The ranks on this node, in ascending order.
    pub on_node: Box<[usize]>,
    pe_of: PeOfRank,
    /// What the rows of other nodes' ranks have in common: their two regions, and their shape.
    regions: [RegionId; 2],
    shape: Shape,
}

impl TargetTable {
    /// A table of `size` ranks, which starts with the rows of those `on_node`.
    pub fn new(
        (size, pe_of): (usize, PeOfRank),
        on_node: Vec<(usize, TargetRank)>,
        regions: [RegionId; 2],
        shape: Shape,
    ) -> Self {
        let table = Self {
            // SAFETY: zeros are null pointers.
            index: unsafe { Box::new_zeroed_slice(size).assume_init() },
            rows: Mutex::default(),
            on_node: on_node.iter().map(|&(rank, _)| rank).collect(),
            pe_of,
            regions,
            shape,
        };
        on_node.into_iter().for_each(|(rank, target)| _ = table.insert(rank, target));
        table
    }

    /// The number of ranks.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.index.len()
    }

    /// The row of `rank`, if it has one.
    #[inline(always)]
    pub fn get(&self, rank: usize) -> Option<&TargetRank> {
        // SAFETY: a pointer in the index is to a row that lasts as long as the table. The load pairs
        // with the store in `insert`.
        unsafe { self.index.get(rank)?.load(Acquire).as_ref() }
    }

    /// The row of a rank that exists.
    #[inline(always)]
    pub fn row(&self, rank: usize) -> &TargetRank {
        self.get(rank).unwrap_or_else(|| self.add_off_node(rank))
    }

    #[cold]
    fn add_off_node(&self, rank: usize) -> &TargetRank {
        self.insert(rank, TargetRank::off_node((self.pe_of)(rank), self.regions, self.shape))
    }

    /// Adds a row, unless another thread has done so.
    fn insert(&self, rank: usize, target: TargetRank) -> &TargetRank {
        let mut rows = lock(&self.rows);
        if self.get(rank).is_none() {
            let row = Arc::new(target);
            self.index[rank].store(Arc::as_ptr(&row).cast_mut(), Release);
            rows.push(row);
        }
        self.get(rank).expect("it has been added")
    }

    /// Visits the ranks that have a row.
    pub fn for_each(&self, visit: impl Fn(&TargetRank)) {
        lock(&self.rows).iter().for_each(|row| visit(row));
    }
}
