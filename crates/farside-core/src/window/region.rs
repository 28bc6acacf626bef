//! This PE's side of one window, as rows of the region table.
//!
//! The window's memory is one row, its control block is another, and each memory handle is one more. The
//! offsets of the memory and of the handles are this process's addresses.

use super::access::DirectAccess;
use super::attachments::{AttachmentTable, Attachments, Extent};
use super::control::Control;
use crate::kernel::accumulate::Kernels;
use crate::kernel::bytes::{Bytes, Write};
use crate::kernel::layout::{Mapped, Run};
use crate::memory::pool::{Pool, PoolOffset};
use crate::memory::regions::{Region, RegionId, VectorOp};
use std::collections::BTreeSet;
use std::sync::Mutex;

/// What this PE has in one window.
pub struct Exposure {
    /// The rows of its memory and of its control block.
    pub id: RegionId,
    pub control_id: RegionId,
    pub control: Control,
    /// Its memory, unless the window is dynamic.
    pub memory: Option<Extent>,
    /// The blocks of the pool that are freed with the window.
    pub blocks: Vec<PoolOffset>,
    pub attachments: Mutex<AttachmentTable>,
    /// The rows of its live memory handles.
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

/// The row of a window's memory, or of a memory handle.
pub struct WindowRegion {
    pub coverage: Coverage,
    pub control: Control,
    pub pool: &'static Pool,
    pub kernels: Kernels,
}

/// Bytes of this PE that a window holds.
///
/// # Safety
/// The window holds them for `'a`.
pub unsafe fn own<'a>(extent: Extent) -> Mapped<'a, Write> {
    // SAFETY: the caller's promise; whoever puts memory in a window keeps it writable.
    Mapped(
        unsafe { Bytes::new(std::ptr::with_exposed_provenance(extent.address), extent.len) },
        extent.address as isize,
    )
}

/// An extent that holds these runs, if every byte of them is attached. Their origin may have known other regions.
fn attached(regions: Attachments, runs: &[Run]) -> Option<Extent> {
    let hulls = runs
        .iter()
        .map(|run| run.hull().filter(|hull| hull.start >= 0 && run.count <= VectorOp::MAX_BYTES));
    let hull =
        hulls.reduce(|a, b| a.zip(b).map(|(a, b)| a.start.min(b.start)..a.end.max(b.end)))??;
    let mut region = regions.find(hull.start as usize)?;
    if region.holds(&hull) {
        return Some(region);
    }
    for (start, len) in runs.iter().flat_map(|run| run.blocks()) {
        let (mut next, end) = (start as usize, start as usize + len);
        while next < end {
            if !(region.address..region.end()).contains(&next) {
                region = regions.find(next)?;
            }
            next = region.end();
        }
    }
    Some(Extent { address: hull.start as usize, len: hull.len(), place: PoolOffset::PRIVATE })
}

impl Region for WindowRegion {
    fn part_at(&self, offset: u64) -> Option<(u64, Bytes<'_, Write>)> {
        let address = offset as usize;
        let extent = match self.coverage {
            Coverage::Fixed(extent) | Coverage::Handle(extent) => {
                Some(extent).filter(|extent| (extent.address..extent.end()).contains(&address))
            }
            Coverage::Attached => Attachments(self.control, self.pool).find(address),
        }?;
        // SAFETY: a row is removed before its memory ends, and no rank may detach what a transfer is using.
        Some((extent.address as u64, unsafe { own(extent) }.0))
    }

    fn apply(&self, op: VectorOp, len: usize, reply: Option<Bytes<Write>>) -> Option<()> {
        let extent = match self.coverage {
            Coverage::Fixed(extent) | Coverage::Handle(extent) => extent,
            Coverage::Attached => attached(Attachments(self.control, self.pool), op.runs)?,
        };
        op.runs
            .iter()
            .all(|run| run.hull().is_some_and(|hull| extent.holds(&hull)))
            .then_some(())?;
        // SAFETY: as in `part_at`.
        let memory = DirectAccess::Mapped(unsafe { own(extent) });
        memory.apply((self.control, self.kernels), op.opcode, (op.runs, len), op.data, reply).ok()
    }

    /// A key cannot be taken back from a peer, so only fixed memory gets one.
    fn allows_rma(&self) -> bool {
        matches!(self.coverage, Coverage::Fixed(_))
    }
}

impl Region for Control {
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
        let (mut memory, mut random, mut served) =
            (vec![0u8; 3000], fastrand::Rng::with_seed(13), 0);
        let address = memory[1000..].as_mut_ptr().expose_provenance();
        let region = WindowRegion {
            coverage: Coverage::Fixed(Extent { address, len: 1000, place: PoolOffset::PRIVATE }),
            control: Control::new(pool.allocate(Control::len(1), 128).unwrap().1),
            pool,
            kernels: kernel,
        };
        let or = AccumulateOp {
            element: Element { class: Class::Unsigned, size: 1 },
            function: Function::Or,
        };
        for _ in 0..50_000 {
            let start = address as isize + random.isize(-300..1300);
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
