//! The region table: all memory of this PE that other PEs can name.
//!
//! A remote address is a region and an offset in it. Symmetric memory, the device heap, windows, their
//! control blocks and memory handles are all rows of this table. So one protocol serves them all, and
//! a new kind of memory only has to implement [`Region`].

use super::backing::CHUNK;
use super::{Memory, Offset};
use crate::kernel::accumulate::Opcode;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::kernel::layout::Run;
use crate::pe::Pe;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

/// Names a region among those of one PE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RegionId(pub u64);

impl RegionId {
    /// The symmetric heap and the static data. Its offsets are [`Offset`]s.
    pub const SYMMETRIC: Self = Self(0);
    /// The device heap. Its offsets start at [`Offset::DEVICE`].
    pub const DEVICE: Self = Self(1);
    /// The [`MessageRegion`]s of the checker: for queries of the PE's history, for claims to report a mistake, and for the
    /// state of the PE's waits.
    pub(crate) const HISTORY: Self = Self(2);
    pub(crate) const REPORTS: Self = Self(3);
    pub(crate) const WAITS: Self = Self(4);
    /// The [`MessageRegion`] through which another node asks where this node's PEs are.
    pub(crate) const STATUS: Self = Self(5);
    /// The first id that is not predefined.
    pub(crate) const FIRST_FREE: Self = Self(6);
}

/// A put, a get or an accumulate on a list of strided runs of a region.
#[derive(Clone, Copy)]
pub struct VectorOp<'a> {
    /// What it does to those bytes.
    pub opcode: Opcode,
    /// The offsets of the bytes.
    pub runs: &'a [Run],
    /// The operand, with no gaps.
    pub data: Bytes<'a, Read>,
}

impl VectorOp<'_> {
    /// The most bytes of a region that one may touch if it is sent to another PE.
    pub const MAX_BYTES: usize = 32 << 10;
    /// About the most runs that it may then have.
    pub const MAX_RUNS: usize = 256;
}

/// Memory that other PEs can reach. Its functions run on whichever thread is polling, so they must not
/// wait for the network.
pub trait Region: Send + Sync {
    /// The contiguous part that holds `offset`, and that part's own offset, if the CPU can address it.
    fn part_at(&self, offset: u64) -> Option<(u64, Bytes<'_, Write>)>;

    /// The `len` bytes at `offset`, if one such part holds them all.
    #[inline]
    fn bytes(&self, offset: u64, len: usize) -> Option<Bytes<'_, Write>> {
        let (start, part) = self.part_at(offset)?;
        let skip = (offset - start) as usize;
        (len <= part.len() - skip).then(|| part.part(skip, len))
    }

    /// The same bytes of another PE of this node, if the region is symmetric.
    fn bytes_of(&self, _pe: Pe, _offset: u64, _len: usize) -> Option<Bytes<'_, Write>> {
        None
    }

    /// Does an operation on `len` bytes in all, and fills `reply` with what they held. If it returns
    /// `None`, it has refused and changed nothing. Contiguous puts and gets, and atomics, come here too if
    /// [`Self::bytes`] has none for them.
    fn apply(&self, _op: VectorOp, _len: usize, _reply: Option<Bytes<Write>>) -> Option<()> {
        None
    }

    /// Like [`Self::part_at`], for a NIC, which may reach a GPU's memory too. The result is only registered, and never accessed.
    fn nic_part_at(&self, offset: u64) -> Option<(u64, Bytes<'_, Write>)> {
        self.part_at(offset)
    }

    /// The *segment* that holds `offset`: the offsets to register together when a peer first needs that one.
    /// They are cut to the part that holds it. `None` means that RMA cannot reach the region.
    fn segment_at(&self, _offset: u64) -> Option<Range<u64>> {
        None
    }

    /// The offset of an address of this process, if the region may be registered for a local buffer there. The
    /// region's owner then completes all operations before it frees any memory.
    fn offset_of(&self, _address: usize) -> Option<u64> {
        None
    }
}

/// A region that has no memory. It takes the operand of each operation as a message, and calls a function which
/// writes the reply over that message, or refuses it.
pub struct MessageRegion<F>(F);

impl<F: Fn(&mut [u8]) -> Option<()> + Send + Sync + 'static> MessageRegion<F> {
    pub fn of(serve: F) -> Arc<dyn Region> {
        Arc::new(Self(serve))
    }
}

impl<F: Fn(&mut [u8]) -> Option<()> + Send + Sync> Region for MessageRegion<F> {
    fn part_at(&self, _: u64) -> Option<(u64, Bytes<'_, Write>)> {
        None
    }

    fn apply(&self, op: VectorOp, len: usize, reply: Option<Bytes<Write>>) -> Option<()> {
        let mut message = (op.data.len() == len).then(|| vec![0; len])?;
        Bytes::of_mut(&mut message).copy_from(op.data);
        self.0(&mut message)?;
        if let Some(reply) = reply {
            reply.copy_from(Bytes::of(&message));
        }
        Some(())
    }
}

/// The segment of a large block that holds `offset`. Each segment is as long as all before it. So a block
/// needs few keys, and if peers use only its start then at most twice that much is pinned.
pub fn doubling_segment(block: Range<u64>, offset: u64) -> Range<u64> {
    const LONGEST: u64 = 1 << 30;
    let skip = offset - block.start;
    let len = (1 << skip.max(1).ilog2()).clamp(CHUNK as u64, LONGEST);
    let start = block.start + skip / len * len;
    start..block.end.min(start + len)
}

impl Region for Memory {
    fn part_at(&self, offset: u64) -> Option<(u64, Bytes<'_, Write>)> {
        self.run_around(Offset(offset)).map(|(start, bytes)| (start.0, bytes))
    }

    #[inline]
    fn bytes(&self, offset: u64, len: usize) -> Option<Bytes<'_, Write>> {
        self.at(Offset(offset), len)
    }

    #[inline]
    fn bytes_of(&self, pe: Pe, offset: u64, len: usize) -> Option<Bytes<'_, Write>> {
        self.at(Offset(offset), len)?;
        self.span_at(Offset(offset), len).on_node(pe)
    }

    /// A small block is registered with its chunk, so that its large neighbours stay untouched. The bounds of
    /// static variables are not known, so they are registered 2 MiB at a time.
    fn segment_at(&self, offset: u64) -> Option<Range<u64>> {
        let step = if offset < Offset::STATICS.0 { CHUNK } else { 2 << 20 } as u64;
        Some(match self.large_block_at(offset as usize) {
            Some(block) => doubling_segment(block.start as u64..block.end as u64, offset),
            None => offset / step * step..(offset / step + 1) * step,
        })
    }

    fn offset_of(&self, address: usize) -> Option<u64> {
        self.own_offset(address).map(|offset| offset.0)
    }
}

/// The rows of a table.
pub type Rows = BTreeMap<RegionId, Arc<dyn Region>>;

/// One PE's regions.
#[derive(Default)]
pub struct RegionTable(RwLock<Rows>);

impl RegionTable {
    /// Sets the row of a predefined region.
    pub fn set(&self, id: RegionId, region: Arc<dyn Region>) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).insert(id, region);
    }

    /// Adds a region. Its id is random, so an id that outlives its region will not find another.
    pub fn add(&self, region: Arc<dyn Region>) -> RegionId {
        let id = RegionId(fastrand::u64(RegionId::FIRST_FREE.0..));
        self.set(id, region);
        id
    }

    /// Removes a region, and waits for any thread that is serving a peer's operation on it.
    pub fn remove(&self, id: RegionId) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).remove(&id);
    }

    /// The rows. None is removed while the guard lives.
    pub fn read(&self) -> RwLockReadGuard<'_, Rows> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}
