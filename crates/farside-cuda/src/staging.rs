//! The device heap as a region. Other nodes' puts and gets are staged through pinned memory.
//!
//! The copies run in a CUDA context of their own, so that none queues behind the program's work.

use crate::driver::{CudaContext, cu};
use farside_core::api::{Bytes, Offset, Opcode, Region, Result, VectorOp, Write, lock, process};
use std::ops::Range;
use std::sync::Mutex;

/// This PE's device heap, as other nodes reach it.
pub struct Staging {
    context: CudaContext,
    /// A CUDA stream of that context.
    stream: usize,
    /// Pinned memory of [`VectorOp::MAX_BYTES`].
    buffer: Mutex<Bytes<'static, Write>>,
    device_heap: Range<usize>,
}

impl Staging {
    pub fn new(
        context: CudaContext,
        buffer: Bytes<'static, Write>,
        device_heap: Range<usize>,
    ) -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        let _current = context.enter()?;
        let mut stream = std::ptr::null_mut();
        // SAFETY: the call writes one handle.
        unsafe { cu!(cuStreamCreate(&mut stream, NON_BLOCKING)) }?;
        Ok(Self { context, stream: stream.expose_provenance(), buffer: buffer.into(), device_heap })
    }

    /// # Safety
    /// `to` and `from` each have `len` bytes.
    unsafe fn move_bytes(&self, to: usize, from: usize, len: usize) -> Result<()> {
        /// `CU_STREAM_CAPTURE_MODE_RELAXED`. In another mode, CUDA would forbid these calls while
        /// the program is capturing a graph.
        const RELAXED: i32 = 2;
        let _current = self.context.enter()?;
        let stream = std::ptr::with_exposed_provenance_mut(self.stream);
        let mut mode = RELAXED;
        // SAFETY: the caller's promise, and the CUDA stream is never destroyed.
        unsafe {
            cu!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let outcome = cu!(cuMemcpyAsync(to, from, len, stream))
                .and_then(|()| cu!(cuStreamSynchronize(stream)));
            outcome.and(cu!(cuThreadExchangeStreamCaptureMode(&mut mode)))
        }
    }
}

impl Region for Staging {
    fn part_at(&self, _: u64) -> Option<(u64, Bytes<'_, Write>)> {
        None
    }

    fn apply(&self, op: VectorOp, len: usize, reply: Option<Bytes<Write>>) -> Option<()> {
        let [run] = op.runs else { return None };
        let offset = (run.start as u64).checked_sub(Offset::DEVICE.0)? as usize;
        if run.count != 1
            || len > VectorOp::MAX_BYTES
            || offset.saturating_add(len) > self.device_heap.len()
        {
            return None;
        }
        let guard = lock(&self.buffer);
        let buffer = guard.part(0, len);
        let (device, host) = (self.device_heap.start + offset, buffer.start().expose_provenance());
        let outcome = match (op.opcode, reply) {
            (Opcode::Put, None) => {
                buffer.copy_from(op.data);
                // SAFETY: both ranges have that length.
                unsafe { self.move_bytes(device, host, len) }
            }
            (Opcode::Get, Some(reply)) => {
                // SAFETY: as above.
                unsafe { self.move_bytes(host, device, len) }.map(|()| reply.copy_from(buffer))
            }
            _ => return None,
        };
        outcome.unwrap_or_else(|error| process::fail("staging device memory", &error));
        Some(())
    }
}
