//! The buffers of outstanding `_nbi` operations. Each must hold the same bytes when its operation
//! completes as when it was recorded.

use super::race_report::BARRIER_NOTE;
use crate::kernel::bytes::{Bytes, Read};
use crate::os::mapping::is_mapped;
use crate::pe::Pe;
use crate::site::Site;
use std::collections::{BTreeMap, VecDeque};

/// The most pending buffers that are tracked for one stream. Beyond that, the oldest are verified
/// early and forgotten.
const MAX_PER_STREAM: usize = 1 << 14;

struct PendingBuffer {
    buffer: Bytes<'static, Read>,
    digest: u64,
    site: &'static Site,
    pe: Pe,
    is_source: bool,
    /// If the context is shared: the number of barriers that this PE had entered before the
    /// operation.
    barriers: Option<u64>,
}

impl PendingBuffer {
    /// The numbers of the buffer's first and last page, assuming the smallest page size, 4 KiB.
    fn pages(&self) -> [usize; 2] {
        [0, self.buffer.len().saturating_sub(1)]
            .map(|offset| (self.buffer.start().addr() + offset) >> 12)
    }

    /// Checks that the buffer is unchanged. `free` may have unmapped it, so this first checks that
    /// it is mapped, unless its pages are `mapped`, those of the previous buffer. `barriers` is the
    /// number of barriers that this PE has entered by now.
    fn verify(&self, mapped: &mut [usize; 2], barriers: u64) -> Result<(), String> {
        let is_gone =
            std::mem::replace(mapped, self.pages()) != self.pages() && !is_mapped(self.buffer);
        if !is_gone && self.buffer.digest() == self.digest {
            return Ok(());
        }
        let (role, cure) = if self.is_source {
            ("source", "a quiet or shmem_local_complete")
        } else {
            ("destination", "a quiet")
        };
        let site = self.site;
        let what = if is_gone { "freed" } else { "changed" };
        let has_met_barrier = self.barriers.is_some_and(|before| before < barriers);
        let note = if has_met_barrier { format!("{BARRIER_NOTE} ") } else { String::new() };
        Err(format!(
            "race: the {role} buffer of {site} was {what} while that call owned it\n  \
             {note}Cure: call {cure} on its context before the buffer is used again."
        ))
    }
}

fn verify_all(
    buffers: impl IntoIterator<Item = PendingBuffer>,
    barriers: u64,
) -> Result<(), String> {
    let mut mapped = [usize::MAX; 2];
    buffers.into_iter().try_for_each(|pending| pending.verify(&mut mapped, barriers))
}

/// The pending buffers of one PE.
#[derive(Default)]
pub struct PendingBuffers {
    /// By stream number, oldest first.
    by_stream: BTreeMap<u64, VecDeque<PendingBuffer>>,
    barriers: u64,
}

impl PendingBuffers {
    pub fn note_barrier(&mut self) {
        self.barriers += 1;
    }

    /// Notes that the current call owns `buffer`, as it is now, for an operation on `pe`.
    pub fn add(
        &mut self,
        (stream, is_shared): (u64, bool),
        pe: Pe,
        buffer: Bytes<'static, Read>,
        is_source: bool,
    ) -> Result<(), String> {
        let buffers = self.by_stream.entry(stream).or_default();
        let site = Site::current_or_unknown();
        let barriers = is_shared.then_some(self.barriers);
        buffers.push_back(PendingBuffer {
            buffer,
            digest: buffer.digest(),
            site,
            pe,
            is_source,
            barriers,
        });
        let early = if buffers.len() > MAX_PER_STREAM { MAX_PER_STREAM / 8 } else { 0 };
        verify_all(buffers.drain(..early), self.barriers)
    }

    /// Verifies and forgets the buffers of `stream` that `chosen` accepts, given their operation's
    /// PE and whether they are sources.
    pub fn end(&mut self, stream: u64, chosen: impl Fn(Pe, bool) -> bool) -> Result<(), String> {
        let Some(buffers) = self.by_stream.remove(&stream) else { return Ok(()) };
        let (ended, kept): (VecDeque<_>, _) =
            buffers.into_iter().partition(|pending| chosen(pending.pe, pending.is_source));
        if !kept.is_empty() {
            self.by_stream.insert(stream, kept);
        }
        verify_all(ended, self.barriers)
    }

    pub fn end_all(&mut self) -> Result<(), String> {
        verify_all(std::mem::take(&mut self.by_stream).into_values().flatten(), self.barriers)
    }
}
