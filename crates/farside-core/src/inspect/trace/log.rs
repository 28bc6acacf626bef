//! A PE's trace log: a file of fixed size that the PE keeps mapped, so that a crash loses nothing.
//!
//! Totals are exact. Events are stored in a ring, which keeps only the latest. A log can be read
//! only by the version of Farside that wrote it.

use crate::inspect::shared_mutex::{Contents, SharedMutexes, Text};
use bytemuck::{Pod, Zeroable};

/// The number of call sites that a log tells apart. All further sites share the last index.
pub const SITES: usize = 512;
/// The number of message size classes. Class `k` counts the messages of more than `2^(k-1)` and at
/// most `2^k` bytes.
pub const SIZES: usize = 48;
/// The value of a PE field that names no PE.
pub const NO_PE: u32 = u32::MAX;
/// The [`Event::surplus`] of a call that did not wait for a word to reach a threshold.
pub const NO_THRESHOLD: u64 = u64::MAX;

/// The start of a log.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LogHeader {
    /// The version of Farside that wrote the log.
    pub version: Text<32>,
    /// An id that is the same in all logs of one job.
    pub job: u64,
    /// The PE that wrote the log.
    pub pe: u32,
    /// The job's size.
    pub pes: u32,
    /// When the log was opened. All times are nanoseconds since 1970.
    pub opened: u64,
    /// The number of events so far, including those that the ring has overwritten.
    pub events: u64,
    /// The program's command line.
    pub command: Text<512>,
    /// The number of messages in each size class.
    pub sizes: [u64; SIZES],
}

impl LogHeader {
    /// The [`Self::version`] that this build writes, and the only one that it reads.
    pub fn current_version() -> String {
        format!("Farside {} log", env!("CARGO_PKG_VERSION"))
    }
}

/// What a PE's operations have moved between it and one peer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PeerBytes {
    /// The bytes to the peer.
    pub sent: u64,
    /// The bytes from it.
    pub fetched: u64,
}

/// The totals of one call site.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SiteTotals {
    /// The number of calls that have begun.
    pub calls: u64,
    /// The total time spent in the calls that have returned.
    pub time: u64,
    /// The part of `time` in which the calls were blocked.
    pub blocked: u64,
    /// The routine.
    pub routine: Text<56>,
    /// The source location of the call, if known.
    pub place: Text<128>,
}

/// A range of bytes in one PE's symmetric memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ByteRange {
    /// The symmetric offset of the first byte.
    pub offset: u64,
    /// The PE that owns the memory, or [`NO_PE`].
    pub pe: u32,
    /// The length in bytes.
    pub len: u32,
}

impl ByteRange {
    /// No range.
    pub const NONE: Self = Self { offset: 0, pe: NO_PE, len: 0 };
}

/// One call, or a polling loop of consecutive test calls.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    /// When the call began.
    pub start: u64,
    /// When the call returned, or 0 if it has not.
    pub end: u64,
    /// How long the call was blocked.
    pub blocked: u64,
    /// The number of bytes that the call moved.
    pub bytes: u64,
    /// For a blocking collective call, a nonzero id that is the same on every member. Otherwise 0.
    pub collective: u64,
    /// The word that the call wrote, which may have ended another PE's wait.
    pub wrote: ByteRange,
    /// The value that the call added to that word, or 0.
    pub added: u64,
    /// The value that the call stored in that word, or 0.
    pub stored: u64,
    /// The words that the call waited for, or tested successfully.
    pub saw: [ByteRange; 2],
    /// By how much the word exceeded the threshold that the call waited for, or [`NO_THRESHOLD`].
    pub surplus: u64,
    /// The call's target PE, or [`NO_PE`] if it had none or several.
    pub peer: u32,
    /// The call site, as an index into [`Log::sites`].
    pub site: u16,
    /// The calling thread. A PE's threads are numbered from 0.
    pub thread: u16,
}

/// A whole log.
pub struct Log<'a> {
    /// The header.
    pub header: &'a mut LogHeader,
    /// The traffic, indexed by peer.
    pub traffic: &'a mut [PeerBytes],
    /// The totals, indexed by call site.
    pub sites: &'a mut [SiteTotals],
    /// The latest events. Event `n` is at index `n` modulo the length.
    pub ring: &'a mut [Event],
}

/// The number of events that each PE keeps. The limit keeps a job's timeline small enough for a
/// browser.
fn capacity(pes: usize) -> usize {
    ((1 << 18) / pes).clamp(64, 1 << 16)
}

impl<'a> Log<'a> {
    /// The size of a log in bytes, in a job of `pes` PEs.
    pub fn bytes(pes: usize) -> usize {
        size_of::<LogHeader>()
            + pes * size_of::<PeerBytes>()
            + SITES * size_of::<SiteTotals>()
            + capacity(pes) * size_of::<Event>()
    }

    /// The size of a log's file, which also holds the lock.
    pub fn file_bytes(pes: usize) -> usize {
        SharedMutexes::stride(Self::bytes(pes))
    }

    #[inline]
    pub(super) fn new(mut contents: Contents<'a>, pes: usize) -> Self {
        let header = contents.one();
        let traffic = contents.take(pes);
        Self { header, traffic, sites: contents.take(SITES), ring: contents.take(capacity(pes)) }
    }

    /// Interprets the contents of a file as a log. Returns `None` unless they are a complete log of
    /// this version.
    pub fn read(file: &'a mut [u64]) -> Option<Self> {
        let len = size_of_val(file);
        let bytes = bytemuck::cast_slice_mut(file);
        let contents: &mut [u8] = bytes.get_mut(crate::inspect::shared_mutex::LOCK_BYTES..)?;
        let LogHeader { version, pe, pes, .. } =
            *bytemuck::from_bytes(contents.get(..size_of::<LogHeader>())?);
        (version.to_string() == LogHeader::current_version()
            && pe < pes
            && len == Self::file_bytes(pes as usize))
        .then(|| Self::new(Contents(contents), pes as usize))
    }

    /// The events still in the ring, oldest first.
    pub fn events(&self) -> impl Iterator<Item = &Event> {
        let count = self.header.events;
        let room = self.ring.len() as u64;
        (count.saturating_sub(room)..count).map(move |number| &self.ring[(number % room) as usize])
    }
}
