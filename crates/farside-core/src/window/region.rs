//! This PE's side of one window, and its regions.
//!
//! The window's memory is two regions, its control block is a third, and each memory handle is one
//! more. Offsets in the regions of memory are addresses in this process, with one exception. Other
//! nodes count from the start of the memory that the window was made with, so that they need not
//! learn each rank's address.

use super::access::DirectAccess;
use super::attachments::{AttachmentTable, Attachments, Extent};
use super::control::ControlBlock;
use crate::kernel::accumulate::KernelLookup;
use crate::kernel::bytes::{Bytes, Write};
use crate::kernel::layout::{Mapped, Run};
use crate::memory::pool::{Pool, PoolOffset};
use crate::memory::regions::{Region, RegionId, VectorOp, doubling_segment};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;

/// The regions of a window, which have the same ids on all its ranks.
#[derive(Clone, Copy)]
pub struct RegionIds {
    /// The window's memory, as other nodes name it.
    pub off_node: RegionId,
    /// The same memory, as the request slot names it.
    pub on_node: RegionId,
    pub control: RegionId,
}

impl RegionIds {
    /// The ids of the window that the number `id` identifies.
    pub fn of(id: u64) -> Self {
        Self { off_node: RegionId(id), on_node: RegionId(id + 1), control: RegionId(id + 2) }
    }
}

/// What this PE has in one window.
pub struct LocalWindow {
    pub ids: RegionIds,
    pub control: ControlBlock,
    /// This PE's memory, unless the window is dynamic.
    pub memory: Option<Extent>,
    /// The blocks of the pool that are freed with the window.
    pub blocks: Vec<PoolOffset>,
    pub attachments: Mutex<AttachmentTable>,
    /// The regions of this PE's live memory handles.
    pub handles: Mutex<BTreeSet<RegionId>>,
}

/// Which memory a [`WindowRegion`] stands for.
#[derive(Clone, Copy)]
pub enum Coverage {
    /// The memory that the window was made with. It stays until all ranks have freed the window.
    Fixed(Extent),
    /// The memory of a handle, which this PE may release at any time.
    Handle(Extent),
    /// Whatever is attached to a dynamic window.
    Attached,
}

/// The region of a window's memory, or of a memory handle.
pub struct WindowRegion {
    pub coverage: Coverage,
    /// The address that the region's offsets count from.
    pub origin: usize,
    pub control: ControlBlock,
    pub pool: &'static Pool,
    pub kernels: KernelLookup,
}

/// The bytes of `extent`, which is in this process.
///
/// # Safety
/// The bytes must stay in a window for `'a`.
pub unsafe fn own_memory<'a>(extent: Extent) -> Mapped<'a, Write> {
    // SAFETY: the caller's promise; whoever puts memory in a window keeps it writable.
    Mapped(
        unsafe { Bytes::new(std::ptr::with_exposed_provenance(extent.address), extent.len) },
        extent.address as isize,
    )
}

/// An extent that holds these runs, if every byte of them is attached. The runs may span several
/// attachments, since the origin's cache may be out of date.
fn attached(attachments: Attachments, runs: &[Run]) -> Option<Extent> {
    let hulls = runs
        .iter()
        .map(|run| run.hull().filter(|hull| hull.start >= 0 && run.count <= VectorOp::MAX_BYTES));
    let hull =
        hulls.reduce(|a, b| a.zip(b).map(|(a, b)| a.start.min(b.start)..a.end.max(b.end)))??;
    let mut attachment = attachments.find(hull.start as usize)?;
    if attachment.holds(&hull) {
        return Some(attachment);
    }
    for (start, len) in runs.iter().flat_map(|run| run.blocks()) {
        let (mut next, end) = (start as usize, start as usize + len);
        while next < end {
            if !(attachment.address..attachment.end()).contains(&next) {
                attachment = attachments.find(next)?;
            }
            next = attachment.end();
        }
    }
    Some(Extent { address: hull.start as usize, len: hull.len(), pool_offset: PoolOffset::PRIVATE })
}

impl Region for WindowRegion {
    fn part_at(&self, offset: u64) -> Option<(u64, Bytes<'_, Write>)> {
        let address = self.origin.checked_add(offset as usize)?;
        let extent = match self.coverage {
            Coverage::Fixed(extent) | Coverage::Handle(extent) => {
                Some(extent).filter(|extent| (extent.address..extent.end()).contains(&address))
            }
            Coverage::Attached => Attachments(self.control, self.pool).find(address),
        }?;
        // SAFETY: a region is removed before its memory is freed, and no rank may detach memory
        // that a transfer is using.
        Some(((extent.address - self.origin) as u64, unsafe { own_memory(extent) }.0))
    }

    fn apply(&self, op: VectorOp, len: usize, reply: Option<Bytes<Write>>) -> Option<()> {
        let shifted: Vec<_>;
        let op = if self.origin == 0 {
            op
        } else {
            let shift = |run: &Run| {
                run.start.checked_add_unsigned(self.origin).map(|start| Run { start, ..*run })
            };
            shifted = op.runs.iter().map(shift).collect::<Option<_>>()?;
            VectorOp { runs: &shifted, ..op }
        };
        let extent = match self.coverage {
            Coverage::Fixed(extent) | Coverage::Handle(extent) => extent,
            Coverage::Attached => attached(Attachments(self.control, self.pool), op.runs)?,
        };
        op.runs
            .iter()
            .all(|run| run.hull().is_some_and(|hull| extent.holds(&hull)))
            .then_some(())?;
        // SAFETY: as in `part_at`.
        let memory = DirectAccess::Mapped(unsafe { own_memory(extent) });
        memory.apply((self.control, self.kernels), op.opcode, (op.runs, len), op.data, reply).ok()
    }

    fn segment_at(&self, offset: u64) -> Option<Range<u64>> {
        let (start, part) = self.part_at(offset)?;
        Some(doubling_segment(start..start + part.len() as u64, offset))
    }
}

impl Region for ControlBlock {
    fn part_at(&self, offset: u64) -> Option<(u64, Bytes<'_, Write>)> {
        (offset < self.block().len() as u64).then_some((0, self.block()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::accumulate::{AccumulateOp, Class, Element, Function, Opcode, kernel};
    use crate::os::file::SharedFile;
    use crate::pe::Locality;

    #[test]
    fn no_operation_reaches_outside_the_window() {
        let pool = Pool::new(SharedFile::create().unwrap().into(), Locality::alone()).unwrap();
        let pool = &*Box::leak(Box::new(pool));
        let mut memory = vec![0u8; 3000];
        let mut random = fastrand::Rng::with_seed(13);
        let mut served = 0;
        let address = memory[1000..].as_mut_ptr().expose_provenance();
        let mut region = WindowRegion {
            origin: 0,
            coverage: Coverage::Fixed(Extent {
                address,
                len: 1000,
                pool_offset: PoolOffset::PRIVATE,
            }),
            control: ControlBlock::new(pool.allocate(ControlBlock::len(1), 128).unwrap().1),
            pool,
            kernels: kernel,
        };
        let or = AccumulateOp {
            element: Element { class: Class::Unsigned, size: 1 },
            function: Function::Or,
        };
        for _ in 0..50_000 {
            region.origin = [0, address][random.usize(..2)];
            let start = (address - region.origin) as isize + random.isize(-300..1300);
            let run = Run {
                start,
                block: random.usize(..9),
                count: random.usize(..9),
                stride: random.isize(-30..30),
            };
            let opcode = [Opcode::Put, Opcode::Accumulate(or)][random.usize(..2)];
            let data = Bytes::of(&[1u8; 64][..run.size()]);
            served += usize::from(
                region.apply(VectorOp { opcode, runs: &[run], data }, run.size(), None).is_some(),
            );
            if let Some(bytes) = region.bytes(start as u64, data.len()) {
                bytes.copy_from(data);
            }
        }
        assert!((1000..40_000).contains(&served) && memory[1000..2000].contains(&1));
        assert!(memory[..1000].iter().chain(&memory[2000..]).all(|&byte| byte == 0));
    }
}
