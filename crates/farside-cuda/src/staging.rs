//! Staging between nodes: requests to copy to and from a PE's device heap.
//!
//! The target's network does them in a CUDA context of its own, so that none queues behind the program's work.

use crate::driver::{Context, cu};
use farside_core::api::{Bytes, Error, Line, Pe, Read, Result, Returns, Service, Write, process};
use std::ops::Range;

/// The most bytes in one request.
pub const CHUNK: usize = 32 << 10;

/// The start of a request: an offset, and the bytes to read there. The bytes to write follow it.
type Head = [usize; 2];

/// What serves this PE's device heap, one request at a time.
pub struct Staging {
    context: Context,
    /// A stream of that context, and pinned memory for a request's bytes.
    stream: usize,
    buffer: Bytes<'static, Write>,
    arena: Range<usize>,
}

impl Staging {
    pub fn new(
        context: Context,
        buffer: Bytes<'static, Write>,
        arena: Range<usize>,
    ) -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        let (_current, mut stream) = (context.enter()?, std::ptr::null_mut());
        // SAFETY: it writes one handle.
        unsafe { cu!(cuStreamCreate(&mut stream, NON_BLOCKING)) }?;
        Ok(Self { context, stream: stream.expose_provenance(), buffer, arena })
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

    fn copy(&self, mut request: &[u8], answer: &mut Vec<u8>) -> Result<()> {
        let head = request.split_off(..size_of::<Head>()).map(bytemuck::pod_read_unaligned::<Head>);
        let fits = |&[offset, len]: &Head| {
            len.max(request.len()) <= CHUNK
                && offset.saturating_add(len.max(request.len())) <= self.arena.len()
        };
        let [offset, len] = head
            .filter(fits)
            .ok_or_else(|| Error::Gpu("a peer asks for bytes outside the device heap".into()))?;
        let (device, host) = (self.arena.start + offset, self.buffer.start().expose_provenance());
        if len == 0 {
            self.buffer.part(0, request.len()).copy_from(Bytes::of(request));
            // SAFETY: it fits both.
            return unsafe { self.move_bytes(device, host, request.len()) };
        }
        answer.resize(len, 0);
        // SAFETY: as above.
        unsafe { self.move_bytes(host, device, len) }
            .map(|()| Bytes::of_mut(answer).copy_from(self.buffer.part(0, len)))
    }
}

impl Service for Staging {
    fn serve(&self, request: &[u8], answer: &mut Vec<u8>) -> Result<(), u64> {
        self.copy(request, answer).map_err(|error| process::fail("staging device memory", &error))
    }
}

/// Writes `source` at `offset` of a device heap. It has arrived by the line's next quiet.
pub fn put(line: &Line, (pe, offset): (Pe, usize), source: Bytes<Read>) {
    for done in (0..source.len()).step_by(CHUNK) {
        let (head, data): (Head, _) =
            ([offset + done, 0], source.part(done, CHUNK.min(source.len() - done)));
        // SAFETY: it has no answer.
        unsafe { line.call(pe, (bytemuck::bytes_of(&head), data), None, Returns::Started) };
    }
    line.flush();
}

/// Fills `dest` from there.
pub fn get(line: &Line, (pe, offset): (Pe, usize), dest: Bytes<Write>) {
    for done in (0..dest.len()).step_by(CHUNK) {
        let part = dest.part(done, CHUNK.min(dest.len() - done));
        let head: Head = [offset + done, part.len()];
        // SAFETY: the answers are awaited below.
        unsafe {
            line.call(
                pe,
                (bytemuck::bytes_of(&head), Bytes::of::<u8>(&[])),
                Some(part),
                Returns::Started,
            )
        };
    }
    line.await_answers(&|other| other == pe);
}
