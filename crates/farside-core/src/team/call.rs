//! A collective call with its buffers, ready to be run later.

use super::tag::{Kind, Tag};
use crate::error::Result;
use crate::inspect::Contribution;
use crate::kernel::bytes::{Bytes, Read, Scratch, Write};
use crate::kernel::reduce::{Fold, ReduceKind};
use crate::kernel::strided;
use crate::kernel::strided::Blocks;
use crate::memory::Offset;
use crate::memory::symmetric::Span;
use crate::schedule::{CollectiveOp, PAYLOAD};
use crate::site::Site;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

/// A reduction operator that any thread may run.
pub type BoxedFold = Box<dyn Fold + Send + Sync>;

/// A small private buffer, shared between a nonblocking call and the code that reads its result.
#[derive(Default)]
pub struct Value([AtomicU64; PAYLOAD / 8]);

impl Value {
    /// The buffer's first `len` bytes.
    pub fn bytes(&self, len: usize) -> Bytes<'_, Write> {
        // SAFETY: atomics may be written through a shared borrow.
        unsafe { Bytes::new(self.0.as_ptr().cast(), PAYLOAD) }.part(0, len)
    }
}

/// The strides of a strided alltoall, counted in elements.
#[derive(Clone, Copy)]
pub struct Strides {
    /// The stride of `dest`.
    pub dest: usize,
    /// The stride of `source`.
    pub source: usize,
    /// The bytes in an element.
    pub element: usize,
}

impl Strides {
    /// Whether an element of `dest` shares a byte with an element of `source`. Each range runs from
    /// its first element to the end of its last. Arrays that only interleave do not overlap.
    #[inline]
    pub fn overlaps(self, dest: Bytes<Write>, source: Bytes<Read>) -> bool {
        let first = source.start().addr();
        let step = self.source * self.element;
        let meets_source = |offset: usize| {
            // Only the last element of `source` that starts before the end of this element of
            // `dest` can overlap it.
            let start = dest.start().addr() + offset;
            (start + self.element - 1).checked_sub(first).is_some_and(|kind| {
                first + (kind / step * step).min(source.len() - self.element) + self.element > start
            })
        };
        dest.overlaps(source) && (0..dest.len()).step_by(self.dest * self.element).any(meets_source)
    }

    /// A copy of the first `count` elements of `source`, with no gaps.
    pub fn pack(self, source: Bytes<Read>, count: usize) -> Result<Scratch> {
        let packed = Blocks::new(count, 1, 1, self.element)?;
        let strided = Blocks::new(count, 1, self.source as isize, self.element)?;
        // SAFETY: the blocks have no gaps, so the copy below writes every byte.
        let mut copy = unsafe { Scratch::new(packed.extent()) };
        strided::copy(copy.bytes(), packed, source.part(0, strided.extent()), strided);
        Ok(copy)
    }
}

/// A call and its borrowed arguments, in the form that a call sequence runs.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// The call.
    pub call: CollectiveOp,
    /// What members must agree on.
    pub tag: Tag,
    /// Where the result goes. Only a broadcast's root may have no `dest`.
    pub dest: Option<&'a Span<'a, Write>>,
    /// This member's input.
    pub source: &'a Span<'a, Read>,
    /// The strides, for a strided alltoall.
    pub spacing: Option<Strides>,
    /// The operator, for a reduction or a scan.
    pub operator: Option<&'a dyn Fold>,
    /// Where a collect stores the total number of bytes.
    pub total: Option<Bytes<'a, Write>>,
}

impl<'a> Operands<'a> {
    /// A call that needs only its buffers.
    #[inline(always)]
    pub fn new(
        call: CollectiveOp,
        tag: Tag,
        dest: Option<&'a Span<'a, Write>>,
        source: &'a Span<'a, Read>,
    ) -> Self {
        Self { call, tag, dest, source, spacing: None, operator: None, total: None }
    }
}

/// One member's part in a nonblocking or planned call. Its buffers have exactly the length that the
/// call needs, except that a collect's `dest` covers all the room that is available.
pub struct CollectiveCall {
    call: CollectiveOp,
    dest: Span<'static, Write>,
    source: Span<'static, Read>,
    spacing: Option<Strides>,
    operator: Option<BoxedFold>,
    /// The buffer of a call made with [`Self::by_value`], or where a collect stores its total.
    value: Option<Arc<Value>>,
    is_quiet: bool,
    is_strict: bool,
    /// A word, and the value that it must reach before the call begins.
    gate: Option<(&'static AtomicU64, u64)>,
    /// Where the program made the call, if the job is inspected.
    site: Option<&'static Site>,
}

impl CollectiveCall {
    /// A call on these buffers.
    #[inline]
    pub fn new(
        call: CollectiveOp,
        dest: Span<'static, Write>,
        source: Span<'static, Read>,
    ) -> Self {
        Self {
            call,
            dest,
            source,
            spacing: None,
            operator: None,
            value: None,
            is_quiet: false,
            is_strict: false,
            gate: None,
            site: None,
        }
    }

    /// A sync.
    pub fn sync() -> Self {
        let nothing = Span::private(Bytes::of_mut::<u8>(&mut []));
        Self::new(CollectiveOp::Sync, nothing, nothing.readable())
    }

    /// A sync that comes after a quiet.
    pub fn barrier() -> Self {
        Self { is_quiet: true, ..Self::sync() }
    }

    /// Whether the PE must complete its outstanding puts before it starts the call.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    /// A reduction or a scan.
    #[inline]
    pub fn reduce(
        dest: Span<'static, Write>,
        source: Span<'static, Read>,
        operator: BoxedFold,
        kind: ReduceKind,
    ) -> Self {
        let call =
            CollectiveOp::Reduce { len: source.len(), element: operator.element_size(), kind };
        Self { operator: Some(operator), ..Self::new(call, dest, source) }
    }

    /// Builds a call that works in place on the first `len` bytes of `value`. `make` receives those
    /// bytes as both `dest` and `source`.
    ///
    /// # Safety
    /// `make` must use the buffers only to build the call that it returns.
    pub unsafe fn by_value(
        value: &Arc<Value>,
        len: usize,
        make: impl FnOnce(Span<'static, Write>, Span<'static, Read>) -> Self,
    ) -> Self {
        // SAFETY: the call keeps `value` alive for as long as it holds the buffers.
        let buffer = unsafe { Span::private(value.bytes(len)).unbound() };
        make(buffer, buffer.readable()).with_total_in(value)
    }

    /// Makes a collect store its total number of bytes in the first word of `value`.
    pub fn with_total_in(self, value: &Arc<Value>) -> Self {
        Self { value: Some(value.clone()), ..self }
    }

    /// Makes an alltoall strided.
    pub fn strided(self, spacing: Strides) -> Self {
        Self { spacing: Some(spacing), ..self }
    }

    /// Makes the members also check that they pass the same array offsets.
    #[inline]
    pub fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// Delays the call until the `gate`'s word has reached the `gate`'s value. Later calls in the
    /// sequence wait behind it.
    pub fn gated_by(self, gate: (&'static AtomicU64, u64)) -> Self {
        Self { gate: Some(gate), ..self }
    }

    /// The gate's word and value, if the word has not reached the value yet.
    #[inline]
    pub(super) fn closed_gate(&self) -> Option<(&'static AtomicU64, u64)> {
        self.gate.filter(|(word, value)| word.load(Acquire) < *value) // Pairs with the store that opens the gate.
    }

    /// Records the program's current call site as the origin of this call.
    pub(crate) fn note_site(&mut self) {
        self.site = Site::current();
    }

    /// Where the program made the call.
    pub(super) fn site(&self) -> &'static Site {
        self.site.unwrap_or_else(Site::current_or_unknown)
    }

    /// The call's arguments, in the form that a call sequence runs.
    #[inline(always)]
    pub fn operands(&self) -> Operands<'_> {
        Operands {
            spacing: self.spacing,
            operator: self.operator.as_deref().map(|operator| operator as &dyn Fold),
            total: self.value.as_ref().map(|value| value.bytes(8)),
            ..Operands::new(self.call, self.tag(), Some(&self.dest), &self.source)
        }
    }

    /// What the member of this `rank` reads and writes. It leaves out arrays of which the call may touch only a part, and those that are the library's own.
    pub(super) fn contribution(&self, rank: usize) -> Contribution<'_> {
        let is_whole = self.spacing.is_none() && self.value.is_none();
        let (reads, writes) = match self.call {
            CollectiveOp::Broadcast { root, .. } => (root == rank, root != rank),
            CollectiveOp::Collect { .. } => (true, false),
            _ => (true, true),
        };
        Contribution {
            source: (is_whole && reads).then(|| self.source.local()),
            dest: (is_whole && writes).then(|| self.dest.local()),
            sent: self.call.sent_by(rank),
        }
    }

    /// The length of this member's `source`.
    pub fn bytes(&self) -> usize {
        self.source.len()
    }

    /// What members must agree on.
    #[inline]
    pub fn tag(&self) -> Tag {
        let tag = match self.call {
            CollectiveOp::Sync => Kind::Barrier.into(),
            CollectiveOp::Broadcast { len, root } => Tag::new(Kind::Broadcast, len).from_root(root),
            CollectiveOp::Reduce { len, kind, .. } => Tag::of_reduction(kind, len),
            CollectiveOp::Fcollect { len } => Tag::new(Kind::Fcollect, len),
            CollectiveOp::Collect { .. } => Kind::Collect.into(),
            CollectiveOp::Alltoall { len } => Tag::new(Kind::Alltoall, len),
        };
        match self.call {
            _ if !self.is_strict => tag,
            CollectiveOp::Broadcast { .. } | CollectiveOp::Reduce { .. } => {
                tag.on(self.dest.offset(), self.source.offset())
            }
            _ => tag.on(self.dest.offset(), Offset(0)),
        }
    }
}
