//! The device heap as a row of the region table, and the thread that launches a kernel for each request in its copy slot.

use crate::driver::{ContextGuard, CudaContext, RawStream, cu};
use crate::staging::CopySlot;
use crate::wait_kernel::WaitKernel;
use farside_core::api::{
    Bytes, Error, LibraryThread, Offset, Opcode, Region, Result, VectorOp, Write, doubling_segment,
    process,
};
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// This PE's device heap, as a region that other nodes reach. It stays in the region table until the next set-up, since a peer may use it
/// after this PE has finished with its GPU.
pub struct DeviceRegion {
    slot: CopySlot,
    addresses: Range<usize>,
    /// Whether a NIC may register it.
    has_gpudirect: bool,
}

impl DeviceRegion {
    /// Makes the region, and starts the thread that launches a kernel for each request in `slot`. The thread ends with the region.
    pub fn start(
        (context, current): (CudaContext, &ContextGuard),
        (slot, kernel): (CopySlot, WaitKernel),
        addresses: Range<usize>,
        has_gpudirect: bool,
    ) -> Result<Arc<Self>> {
        const NON_BLOCKING: u32 = 1;
        /// CUDA takes this as the highest priority that it has.
        const HIGHEST: i32 = -100;
        /// CUDA asks for this attribute on memory that a NIC uses.
        const SYNC_MEMOPS: i32 = 6;
        let mut stream = std::ptr::null_mut();
        // SAFETY: the first call writes one handle. The launch is of a wait that is over, and comes now because a kernel's first launch
        // may wait for all streams.
        unsafe {
            cu!(cuStreamCreateWithPriority(&mut stream, NON_BLOCKING, HIGHEST))?;
            kernel.launch(current, stream, slot.all_done())?;
            if has_gpudirect {
                cu!(cuPointerSetAttribute(&1, SYNC_MEMOPS, addresses.start))?;
            }
        }
        let region = Arc::new(Self { slot, addresses, has_gpudirect });
        let (weak, stream) = (Arc::downgrade(&region), stream.expose_provenance());
        let launcher = move || {
            let outcome = launch_for_requests(
                &weak,
                context,
                kernel,
                std::ptr::with_exposed_provenance_mut(stream),
            );
            outcome.unwrap_or_else(|error| process::fail("copying device memory", &error));
        };
        LibraryThread::Gpu
            .start(launcher)
            .map_err(|source| Error::System { action: "start a thread", source })?;
        Ok(region)
    }

    fn address(&self, offset: u64, len: usize) -> Option<usize> {
        let skip = offset.checked_sub(Offset::DEVICE.0)? as usize;
        (skip.checked_add(len)? <= self.addresses.len()).then(|| self.addresses.start + skip)
    }
}

fn launch_for_requests(
    region: &Weak<DeviceRegion>,
    context: CudaContext,
    kernel: WaitKernel,
    stream: RawStream,
) -> Result<()> {
    /// In another mode, CUDA would forbid this thread's calls while the program is capturing a graph.
    const RELAXED_CAPTURE: i32 = 2;
    let current = context.enter()?;
    // SAFETY: the call exchanges one number.
    unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut { RELAXED_CAPTURE })) }?;
    while let Some(slot) = region.upgrade().map(|region| region.slot) {
        if slot.sleep_unless_pending(Duration::from_secs(1)) {
            // SAFETY: neither the CUDA stream nor the slot is ever freed.
            let outcome = unsafe {
                kernel
                    .launch(&current, stream, slot.all_done())
                    .and_then(|()| cu!(cuStreamSynchronize(stream)))
            };
            // If the request is done, the program may be exiting, and CUDA may have shut down under this thread.
            outcome.or_else(|error| if slot.is_pending() { Err(error) } else { Ok(()) })?;
        }
    }
    Ok(())
}

impl Region for DeviceRegion {
    fn part_at(&self, _: u64) -> Option<(u64, Bytes<'_, Write>)> {
        None
    }

    fn apply(&self, op: VectorOp, len: usize, reply: Option<Bytes<Write>>) -> Option<()> {
        let [run] = op.runs else { return None };
        let address = self.address(run.start as u64, len).filter(|_| run.count == 1)?;
        // SAFETY: the bytes are in the device heap.
        unsafe {
            match (op.opcode, reply) {
                (Opcode::Put, None) => self.slot.write(address, op.data),
                (Opcode::Get, Some(reply)) => self.slot.read(reply, address),
                (opcode, reply) => self.slot.accumulate(address, len, opcode, op.data, reply)?,
            }
        }
        Some(())
    }

    fn nic_part_at(&self, offset: u64) -> Option<(u64, Bytes<'_, Write>)> {
        let start = std::ptr::with_exposed_provenance(self.addresses.start);
        // SAFETY: the device heap is never freed, and the caller does not access the bytes.
        self.address(offset, 1)
            .map(|_| (Offset::DEVICE.0, unsafe { Bytes::new(start, self.addresses.len()) }))
    }

    fn segment_at(&self, offset: u64) -> Option<Range<u64>> {
        let offsets = Offset::DEVICE.0..Offset::DEVICE.0 + self.addresses.len() as u64;
        (self.has_gpudirect && offsets.contains(&offset)).then(|| doubling_segment(offsets, offset))
    }
}
