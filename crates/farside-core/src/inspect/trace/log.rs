//! A PE's log: a file of a fixed size that it keeps mapped, so that a crash loses nothing.
//!
//! Totals are exact. Events lie in a ring, which keeps the latest. Only the version of Farside that
//! wrote a log reads it.

use crate::inspect::shared_mutex::{Contents, SharedMutexes, Text};
use bytemuck::{Pod, Zeroable};

/// The sites that a PE tells apart. The last stands for all the rest.
pub const SITES: usize = 512;
/// Class `k` holds the messages of over `2^(k-1)` and up to `2^k` bytes.
pub const SIZES: usize = 48;
/// Stands for no PE, and for no word.
pub const NOBODY: u32 = u32::MAX;
/// The surplus of a call that did not wait for a word to reach some value.
pub const NO_THRESHOLD: u64 = u64::MAX;

/// The start of a log.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// What wrote it.
    pub version: Text<32>,
    /// The same in the logs of one job.
    pub job: u64,
    /// Whose it is.
    pub pe: u32,
    /// The job's size.
    pub pes: u32,
    /// When it was opened. Times are nanoseconds since 1970.
    pub opened: u64,
    /// The events so far, kept or not.
    pub events: u64,
    /// The program's command line.
    pub command: Text<512>,
    /// The messages in each class of size.
    pub sizes: [u64; SIZES],
}

impl Header {
    /// What [`Self::version`] is in a log that can be read.
    pub fn current_version() -> String {
        format!("Farside {} log", env!("CARGO_PKG_VERSION"))
    }
}

/// What a PE's operations have moved between it and one peer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Traffic {
    /// The bytes to the peer.
    pub sent: u64,
    /// The bytes from it.
    pub fetched: u64,
}

/// The totals of one site.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tally {
    /// The calls that have begun.
    pub calls: u64,
    /// The time in those that have returned.
    pub time: u64,
    /// The part of it in which they were blocked.
    pub blocked: u64,
    /// The routine.
    pub routine: Text<56>,
    /// Where it is called, if that is known.
    pub place: Text<128>,
}

/// Bytes of one PE's symmetric memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Words {
    /// Where they start.
    pub offset: u64,
    /// Their PE, or [`NOBODY`].
    pub pe: u32,
    /// How many there are.
    pub len: u32,
}

impl Words {
    /// None.
    pub const NONE: Self = Self { offset: 0, pe: NOBODY, len: 0 };
}

/// One call, or a run of tests.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    /// When it began.
    pub start: u64,
    /// When it returned, or 0.
    pub end: u64,
    /// For how long it was blocked.
    pub blocked: u64,
    /// The bytes that it moved.
    pub bytes: u64,
    /// Not 0 in a blocking collective call, and then the same on every member.
    pub collective: u64,
    /// The word that it wrote, which a wait may be for.
    pub wrote: Words,
    /// What it added to that word, or 0.
    pub added: u64,
    /// What it stored there, or 0.
    pub stored: u64,
    /// The words whose change it saw.
    pub saw: [Words; 2],
    /// How far the word was past the threshold that it waited for, or [`NO_THRESHOLD`].
    pub surplus: u64,
    /// The PE that it reached, or [`NOBODY`].
    pub peer: u32,
    /// An index of the tallies.
    pub site: u16,
    /// Threads are numbered from 0.
    pub thread: u16,
}

/// A whole log.
pub struct Log<'a> {
    /// Its start.
    pub header: &'a mut Header,
    /// By peer.
    pub traffic: &'a mut [Traffic],
    /// By site.
    pub tallies: &'a mut [Tally],
    /// Event `n` lies at `n` modulo the length.
    pub ring: &'a mut [Event],
}

/// The events that each PE keeps. A job's timeline then stays small enough for a browser.
fn capacity(pes: usize) -> usize {
    ((1 << 18) / pes).clamp(64, 1 << 16)
}

impl<'a> Log<'a> {
    /// The bytes that one takes, in a job of `pes`.
    pub fn bytes(pes: usize) -> usize {
        size_of::<Header>()
            + pes * size_of::<Traffic>()
            + SITES * size_of::<Tally>()
            + capacity(pes) * size_of::<Event>()
    }

    /// The bytes of its file.
    pub fn file_bytes(pes: usize) -> usize {
        SharedMutexes::stride(Self::bytes(pes))
    }

    #[inline]
    pub(super) fn new(mut contents: Contents<'a>, pes: usize) -> Self {
        let (header, traffic) = (contents.one(), contents.take(pes));
        Self { header, traffic, tallies: contents.take(SITES), ring: contents.take(capacity(pes)) }
    }

    /// The log in a file's words, unless they are not a whole one of this version.
    pub fn read(file: &'a mut [u64]) -> Option<Self> {
        let (len, bytes) = (size_of_val(file), bytemuck::cast_slice_mut(file));
        let contents: &mut [u8] = bytes.get_mut(crate::inspect::shared_mutex::LOCK_BYTES..)?;
        let Header { version, pe, pes, .. } =
            *bytemuck::from_bytes(contents.get(..size_of::<Header>())?);
        (version.to_string() == Header::current_version()
            && pe < pes
            && len == Self::file_bytes(pes as usize))
        .then(|| Self::new(Contents(contents), pes as usize))
    }

    /// The events that it has kept, from the oldest on.
    pub fn events(&self) -> impl Iterator<Item = &Event> {
        let (count, room) = (self.header.events, self.ring.len() as u64);
        (count.saturating_sub(room)..count).map(move |number| &self.ring[(number % room) as usize])
    }
}
