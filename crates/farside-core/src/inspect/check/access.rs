//! One access to memory, as the checker records it.

use crate::memory::Offset;
use bytemuck::{Pod, Zeroable};
use std::ops::Range;

/// The bits of [`RecordedAccess::kind`].
pub const WRITES: u16 = 1;
pub const ATOMIC: u16 = 1 << 1;
/// The access was complete when its call returned.
pub const SYNCHRONOUS: u16 = 1 << 2;
/// The access is to the local buffer of a transfer or a collective call. No fence orders it.
pub const BUFFER: u16 = 1 << 3;
/// The access is a load or a store of the program.
pub const PLAIN: u16 = 1 << 4;
/// A load whose value decides a branch. It polls any write of a single word, and races only with longer ones.
pub const BRANCH: u16 = 1 << 5;
/// The access belongs to a window's transfer. Windows have no fence that orders.
pub const WINDOW: u16 = 1 << 6;
/// A window's transfer that fetches, so that a local flush completes it at its target too.
pub const FETCHES: u16 = 1 << 7;
/// The access was made by a plan or a nonblocking collective.
pub const BACKGROUND: u16 = 1 << 8;

/// Names a byte among all the memory of one PE. A byte of symmetric memory is named by its offset,
/// and any other byte by its address in that PE's process.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct ByteId(pub u64);

impl ByteId {
    const ADDRESS: u64 = 1 << 62;
    const CONTROL: u64 = 1 << 61;

    /// A byte outside symmetric memory.
    #[inline]
    pub fn at(address: usize) -> Self {
        Self(address as u64 | Self::ADDRESS)
    }

    /// A word that the library itself signals, such as a window's notification counter.
    pub fn of_control_word(Offset(name): Offset) -> Self {
        Self((name % (1 << 48)) | Self::CONTROL)
    }

    /// The byte's address, unless it is in symmetric memory.
    #[inline]
    pub fn address(self) -> Option<usize> {
        (self.0 & Self::ADDRESS != 0).then_some((self.0 ^ Self::ADDRESS) as usize)
    }
}

impl From<Offset> for ByteId {
    #[inline]
    fn from(offset: Offset) -> Self {
        Self(offset.0)
    }
}

/// The type of an atomic's elements. Signed and unsigned integers count as one type.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct AtomicType {
    /// The bytes in an element.
    pub size: u8,
    /// [`Self::ANY`], [`Self::INTEGER`], [`Self::FLOAT`], or a larger number for one of MPI's other types.
    pub class: u8,
}

impl AtomicType {
    pub const ANY: u8 = 0;
    pub const INTEGER: u8 = 1;
    pub const FLOAT: u8 = 2;
}

/// The site of a plain access whose line has not been looked up. Only its own process can do that.
pub const UNRESOLVED: u16 = u16::MAX;

/// One access.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, packed(4))]
pub struct RecordedAccess {
    /// The range of [`ByteId`]s.
    pub start: u64,
    pub end: u64,
    /// The logical time of the `thread`.
    pub time: u64,
    /// The operation's position among those of its context. For a plain access, its code's address.
    pub number: u64,
    /// A thread that has seen `version` writes to the sync word `word` knows that the access is complete. 0 means that no word
    /// shows this. For a put's source, `version` is instead where the put starts at its target.
    pub version: u64,
    /// For a byte outside symmetric memory: the recorder's generation before the access.
    pub generation: u32,
    pub word: u16,
    pub origin: u16,
    /// The index in a vector clock of the thread that made the access.
    pub thread: u16,
    /// For a local buffer: the target of its transfer. For a plain access: its [stride](Self::stride).
    pub peer: u16,
    /// An index in the node's table of sites.
    pub site: u16,
    pub kind: u16,
    pub atomic_type: AtomicType,
    pub context: u16,
}

impl RecordedAccess {
    /// An access of `len` bytes, whose other fields are 0.
    #[inline]
    pub fn new(ByteId(start): ByteId, len: usize, kind: u16) -> Self {
        Self { start, end: start + len as u64, kind, ..Self::zeroed() }
    }

    /// Whether it has one of these bits.
    #[inline]
    pub fn is(&self, kind: u16) -> bool {
        self.kind & kind != 0
    }

    /// Whether it is short enough to be a flag.
    #[inline]
    pub fn is_word(&self) -> bool {
        self.end - self.start <= 8
    }

    /// Whether it is the source of a put that had not been read when its call returned.
    #[inline]
    pub fn is_pending_source(&self) -> bool {
        self.kind & (BUFFER | WRITES | SYNCHRONOUS) == BUFFER
    }

    /// Whether the access is a put, an atomic, a signal or a store. A fence orders such accesses with each
    /// other.
    #[inline]
    pub fn obeys_fences(&self) -> bool {
        self.is(WRITES | ATOMIC) && !self.is(BUFFER | WINDOW)
    }

    /// Whether its range overlaps the bytes from `start` to `end`.
    #[inline]
    pub fn overlaps(&self, start: u64, end: u64) -> bool {
        self.start < end && start < self.end
    }

    /// The distance between its elements, whose size is that of `atomic_type`. It is 0 unless the access is a plain one with gaps.
    #[inline]
    fn stride(&self) -> u64 {
        if self.is(PLAIN) { self.peer.into() } else { 0 }
    }

    /// The parts of `bytes` that it touches.
    fn within(&self, bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
        let (stride, size) = match self.stride() {
            0 => (self.end - self.start, self.end - self.start),
            stride => (stride, self.atomic_type.size.into()),
        };
        let first = self.start + bytes.start.saturating_sub(self.start) / stride * stride;
        let starts = (first..self.end.min(bytes.end)).step_by(stride as usize);
        starts
            .map(move |start| start.max(bytes.start)..bytes.end.min(start + size))
            .filter(|part| !part.is_empty())
    }

    /// The first bytes that both accesses touch. Neither is empty.
    pub fn common_bytes(&self, other: &Self) -> Option<Range<u64>> {
        self.within(other.start..other.end).find_map(|part| other.within(part).next())
    }

    /// Whether both are atomics, and are atomic with each other: their elements have one type and coincide.
    #[inline]
    pub fn is_atomic_with(&self, other: &Self) -> bool {
        let (mine, theirs) = (self.atomic_type, other.atomic_type);
        let distance = self.start.abs_diff(other.start);
        self.kind & other.kind & ATOMIC != 0
            && mine.size == theirs.size
            && (mine.class == theirs.class || mine.class.min(theirs.class) == AtomicType::ANY)
            && (distance == 0 || distance.is_multiple_of(mine.size.into()))
    }

    /// Whether the two accesses, which overlap, race unless something orders them. Two plain accesses of one
    /// process are ThreadSanitizer's business.
    #[inline]
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let polls = |load: &Self, write: &Self| load.is(BRANCH) && write.is_word();
        (self.kind | other.kind) & WRITES != 0
            && !self.is_atomic_with(other)
            && (self.kind & other.kind & PLAIN == 0 || self.origin != other.origin)
            && !polls(self, other)
            && !polls(other, self)
    }

    /// Whether this access can replace `earlier` in a shadow, because whatever races with
    /// `earlier` from now on is likely to race with this access too.
    #[inline]
    pub fn replaces(&self, earlier: &Self) -> bool {
        let is_like = self.kind == earlier.kind && self.thread == earlier.thread;
        (self.start <= earlier.start && earlier.end <= self.end)
            && (self.stride() == 0
                || (self.start, self.stride()) == (earlier.start, earlier.stride()))
            && (is_like || self.kind & (WRITES | ATOMIC | PLAIN) == WRITES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accesses_with_gaps_share_bytes_exactly_where_their_elements_do() {
        let mut random = fastrand::Rng::with_seed(17);
        let mut draw = || {
            let (start, size, count) = (random.u64(..40), random.u64(1..9), random.u64(1..6));
            let stride = size + random.u64(..12);
            let mut access =
                RecordedAccess::new(ByteId(start), (stride * (count - 1) + size) as usize, PLAIN);
            (access.peer, access.atomic_type.size) =
                (if stride == size { 0 } else { stride as u16 }, size as u8);
            let bytes =
                (0..count).flat_map(|index| start + index * stride..start + index * stride + size);
            (access, bytes.collect::<Vec<_>>())
        };
        for _ in 0..20_000 {
            let ((a, its_bytes), (b, others)) = (draw(), draw());
            let first = its_bytes.into_iter().find(|byte| others.contains(byte));
            assert_eq!(a.common_bytes(&b).map(|bytes| bytes.start), first, "{a:?} {b:?}");
        }
    }
}
