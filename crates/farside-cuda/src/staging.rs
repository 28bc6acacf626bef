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
    arena: Range<usize>,
}

impl Staging {
    pub fn new(
        context: CudaContext,
        buffer: Bytes<'static, Write>,
        arena: Range<usize>,
    ) -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        let (_current, mut stream) = (context.enter()?, std::ptr::null_mut());
        // SAFETY: it writes one handle.
        unsafe { cu!(cuStreamCreate(&mut stream, NON_BLOCKING)) }?;
        Ok(Self { context, stream: stream.expose_provenance(), buffer: buffer.into(), arena })
    }

    /// # Safety
    /// Both have `len` bytes.
    unsafe fn move_bytes(&self, to: usize, from: usize, len: usize) -> Result<()> {
        /// Otherwise the program's capture of a graph would forbid these calls.
        const RELAXED: i32 = 2;
        let (_current, stream, mut mode) =
            (self.context.enter()?, std::ptr::with_exposed_provenance_mut(self.stream), RELAXED);
        // SAFETY: the caller's promise, and the stream is never destroyed.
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
            || offset.saturating_add(len) > self.arena.len()
        {
            return None;
        }
        let guard = lock(&self.buffer);
        let buffer = guard.part(0, len);
        let (device, host) = (self.arena.start + offset, buffer.start().expose_provenance());
        let outcome = match (op.opcode, reply) {
            (Opcode::Put, None) => {
                buffer.copy_from(op.data);
                // SAFETY: both have that length.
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
