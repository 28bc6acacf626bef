//! The buffers of outstanding `_nbi` operations and window transfers. Each must hold the same bytes
//! when its operation completes as when it was recorded. That finds the stores of code that is not instrumented.

use super::access::RecordedAccess;
use super::race_report::BARRIER_NOTE;
use super::stream_id::StreamId;
use crate::kernel::bytes::{Bytes, Read};
use crate::kernel::layout::{Buffer, Mapped};
use crate::os::mapping::is_mapped;
use crate::pe::Pe;
use crate::site::Site;
use std::collections::{BTreeMap, VecDeque};

/// The most pending buffers that are tracked for one stream. Beyond that, the oldest are verified
/// early and forgotten.
const MAX_PER_STREAM: usize = 1 << 14;

pub struct PendingBuffer {
    buffer: Buffer<'static, Read>,
    digest: u64,
    site: &'static Site,
    is_source: bool,
    access: Option<RecordedAccess>,
    /// What a report tells the program to do before it reuses the buffer.
    cure: &'static str,
    /// If the context is shared: the number of barriers that this PE had entered before the
    /// operation.
    barriers: Option<u64>,
}

/// A buffer that has changed.
pub struct Change {
    pub site: &'static Site,
    /// The record of the buffer, if it is a put's source. The change is no mistake if the put is known to have arrived.
    pub source: Option<RecordedAccess>,
    pub text: String,
}

fn digest(buffer: &Buffer<Read>) -> u64 {
    if buffer.layout.is_contiguous() {
        return buffer.memory.0.digest();
    }
    let packed = buffer.pack(buffer.size());
    // SAFETY: `pack` has written every byte.
    unsafe { Bytes::of_filled(&packed) }.digest()
}

impl PendingBuffer {
    /// Records that the current call owns `buffer`, as it is now.
    pub fn new(
        buffer: Buffer<'static, Read>,
        is_source: bool,
        access: Option<RecordedAccess>,
        cure: &'static str,
    ) -> Self {
        let site = Site::current_or_unknown();
        Self { digest: digest(&buffer), buffer, site, is_source, access, cure, barriers: None }
    }

    /// Checks that the buffer is unchanged. `free` may have unmapped it, so this first checks that
    /// it is mapped, unless it has gaps (which need not be mapped) or its first and last 4 KiB
    /// pages are `mapped`, those of the previous buffer.
    fn change(&self, mapped: &mut [usize; 2], barriers: u64) -> Option<Change> {
        let Self { buffer: Buffer { memory: Mapped(bytes, _), layout }, site, cure, .. } = self;
        let pages = [0, bytes.len().saturating_sub(1)].map(|at| (bytes.start().addr() + at) >> 12);
        let is_solid = layout.is_contiguous() && !bytes.is_empty();
        let is_gone = is_solid && *mapped != pages && !is_mapped(*bytes);
        if is_solid && !is_gone {
            *mapped = pages;
        }
        if !is_gone && digest(&self.buffer) == self.digest {
            return None;
        }
        let role = if self.is_source { "source" } else { "destination" };
        let what = if is_gone { "freed" } else { "changed" };
        let has_met_barrier = self.barriers.is_some_and(|before| before < barriers);
        let note = if has_met_barrier { format!("{BARRIER_NOTE} ") } else { String::new() };
        let text = format!(
            "race: the {role} buffer of {site} was {what} while that call owned it\n  \
             {note}Cure: {cure} before the buffer is used again."
        );
        Some(Change { site, source: self.access.filter(|_| self.is_source), text })
    }
}

/// The pending buffers of one PE's streams.
#[derive(Default)]
pub struct PendingBuffers {
    /// By stream number, oldest first, each with its operation's PE.
    by_stream: BTreeMap<u64, VecDeque<(Pe, PendingBuffer)>>,
    barriers: u64,
}

impl PendingBuffers {
    pub fn note_barrier(&mut self) {
        self.barriers += 1;
    }

    /// Adds the buffer of an operation on `pe`, and returns the buffers that must go to make room.
    pub fn add(&mut self, stream: StreamId, pe: Pe, pending: PendingBuffer) -> Vec<PendingBuffer> {
        let buffers = self.by_stream.entry(stream.number).or_default();
        let barriers = stream.is_shared.then_some(self.barriers);
        buffers.push_back((pe, PendingBuffer { barriers, ..pending }));
        let early = if buffers.len() > MAX_PER_STREAM { MAX_PER_STREAM / 8 } else { 0 };
        buffers.drain(..early).map(|(_, pending)| pending).collect()
    }

    /// Removes the buffers of `stream` that `chosen` accepts, given their operation's PE and whether they are sources.
    pub fn end(
        &mut self,
        stream: StreamId,
        chosen: impl Fn(Pe, bool) -> bool,
    ) -> Vec<PendingBuffer> {
        let Some(buffers) = self.by_stream.remove(&stream.number) else { return Vec::new() };
        let (ended, kept): (VecDeque<_>, _) =
            buffers.into_iter().partition(|(pe, pending)| chosen(*pe, pending.is_source));
        if !kept.is_empty() {
            self.by_stream.insert(stream.number, kept);
        }
        ended.into_iter().map(|(_, pending)| pending).collect()
    }

    pub fn end_all(&mut self) -> Vec<PendingBuffer> {
        let all = std::mem::take(&mut self.by_stream).into_values().flatten();
        all.map(|(_, pending)| pending).collect()
    }

    /// The changes of these buffers.
    pub fn changes(&self, buffers: Vec<PendingBuffer>) -> Vec<Change> {
        let mut mapped = [usize::MAX; 2];
        buffers.iter().filter_map(|pending| pending.change(&mut mapped, self.barriers)).collect()
    }
}
