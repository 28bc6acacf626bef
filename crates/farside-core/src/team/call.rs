//! A collective call with its buffers, ready to be run later.

use super::tag::{Kind, Tag};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Scratch, Write};
use crate::kernel::reduce::{Fold, ReduceKind};
use crate::kernel::strided;
use crate::kernel::strided::Blocks;
use crate::memory::Offset;
use crate::memory::symmetric::Span;
use crate::schedule::{Call, PAYLOAD};
use crate::site::Site;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

/// An operator that any thread may run.
pub type Operator = Box<dyn Fold + Send + Sync>;

/// Private memory that an order shares with whoever reads its result.
#[derive(Default)]
pub struct Value([AtomicU64; PAYLOAD / 8]);

impl Value {
    /// Its first `len` bytes.
    pub fn bytes(&self, len: usize) -> Bytes<'_, Write> {
        // SAFETY: atomics may be written through a shared borrow.
        unsafe { Bytes::new(self.0.as_ptr().cast(), PAYLOAD) }.part(0, len)
    }
}

/// The distances between elements, counted in elements.
#[derive(Clone, Copy)]
pub struct Spacing {
    /// In `dest`.
    pub dest: usize,
    /// In `source`.
    pub source: usize,
    /// The bytes in an element.
    pub element: usize,
}

impl Spacing {
    /// Whether an element of `dest` shares a byte with one of `source`. Each range is the extent of its
    /// elements, and arrays that only interleave do not overlap.
    #[inline]
    pub fn overlaps(self, dest: Bytes<Write>, source: Bytes<Read>) -> bool {
        let (first, step) = (source.start().addr(), self.source * self.element);
        let meets_source = |offset: usize| {
            // Only the last element of `source` that starts before this one's end can reach into it.
            let start = dest.start().addr() + offset;
            (start + self.element - 1).checked_sub(first).is_some_and(|reach| {
                first + (reach / step * step).min(source.len() - self.element) + self.element
                    > start
            })
        };
        dest.overlaps(source) && (0..dest.len()).step_by(self.dest * self.element).any(meets_source)
    }

    /// A copy of the first `count` elements of `source`, with no gaps.
    pub fn pack(self, source: Bytes<Read>, count: usize) -> Result<Scratch> {
        let packed = Blocks::new(count, 1, 1, self.element)?;
        let spaced = Blocks::new(count, 1, self.source as isize, self.element)?;
        // SAFETY: the blocks have no gaps, so the copy below writes every byte.
        let mut copy = unsafe { Scratch::new(packed.extent()) };
        strided::copy(copy.bytes(), packed, source.part(0, spaced.extent()), spaced);
        Ok(copy)
    }
}

/// A call and what it works on, as a sequence sees them.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    /// The call.
    pub call: Call,
    /// What members must agree on.
    pub tag: Tag,
    /// Only a broadcast's root may have none.
    pub dest: Option<&'a Span<'a, Write>>,
    /// What this member brings.
    pub source: &'a Span<'a, Read>,
    /// For an alltoall on spaced elements.
    pub spacing: Option<Spacing>,
    /// For a reduction or a scan.
    pub operator: Option<&'a dyn Fold>,
    /// Where a collect leaves its total bytes.
    pub total: Option<Bytes<'a, Write>>,
}

impl<'a> Operands<'a> {
    /// A call that needs only its buffers.
    #[inline(always)]
    pub fn new(
        call: Call,
        tag: Tag,
        dest: Option<&'a Span<'a, Write>>,
        source: &'a Span<'a, Read>,
    ) -> Self {
        Self { call, tag, dest, source, spacing: None, operator: None, total: None }
    }
}

/// One member's side of a call. Its buffers are as long as the call needs, except that a collect's
/// `dest` is whatever room there is.
pub struct CollectiveCall {
    call: Call,
    dest: Span<'static, Write>,
    source: Span<'static, Read>,
    spacing: Option<Spacing>,
    operator: Option<Operator>,
    /// The buffer of a call by value, or where a collect leaves its total.
    value: Option<Arc<Value>>,
    is_quiet: bool,
    is_strict: bool,
    /// A word that must reach this value before it begins.
    gate: Option<(&'static AtomicU64, u64)>,
    /// Where the program asked for it, if the job is inspected.
    site: Option<&'static Site>,
}

impl CollectiveCall {
    /// A call on these buffers.
    #[inline]
    pub fn new(call: Call, dest: Span<'static, Write>, source: Span<'static, Read>) -> Self {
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
        Self::new(Call::Sync, nothing, nothing.readable())
    }

    /// A sync that comes after a quiet.
    pub fn barrier() -> Self {
        Self { is_quiet: true, ..Self::sync() }
    }

    /// Whether whoever starts it must first complete its puts.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    /// A reduction or a scan.
    #[inline]
    pub fn reduce(
        dest: Span<'static, Write>,
        source: Span<'static, Read>,
        operator: Operator,
        reach: ReduceKind,
    ) -> Self {
        let call = Call::Reduce { len: source.len(), element: operator.element_size(), reach };
        Self { operator: Some(operator), ..Self::new(call, dest, source) }
    }

    /// The order that `make` gives for the first `len` bytes of `value`, as both of its buffers.
    ///
    /// # Safety
    /// `make` does nothing else with the buffers.
    pub unsafe fn by_value(
        value: &Arc<Value>,
        len: usize,
        make: impl FnOnce(Span<'static, Write>, Span<'static, Read>) -> Self,
    ) -> Self {
        // SAFETY: the order keeps `value` for as long as it has the buffers.
        let buffer = unsafe { Span::private(value.bytes(len)).unbound() };
        make(buffer, buffer.readable()).reporting_to(value)
    }

    /// The same collect, which leaves its total bytes in the first word of `value`.
    pub fn reporting_to(self, value: &Arc<Value>) -> Self {
        Self { value: Some(value.clone()), ..self }
    }

    /// The same alltoall, on spaced elements.
    pub fn spaced(self, spacing: Spacing) -> Self {
        Self { spacing: Some(spacing), ..self }
    }

    /// The same call, whose members also compare where their arrays are.
    #[inline]
    pub fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// The same call, which begins only once a word has reached a value. Later calls wait behind it.
    pub fn behind(self, gate: (&'static AtomicU64, u64)) -> Self {
        Self { gate: Some(gate), ..self }
    }

    /// That word and value, until then.
    #[inline]
    pub(super) fn closed_gate(&self) -> Option<(&'static AtomicU64, u64)> {
        self.gate.filter(|(word, value)| word.load(Acquire) < *value) // Pairs with its opener's store.
    }

    /// Notes that the current call is asking for it.
    pub(crate) fn note_site(&mut self) {
        self.site = Site::current();
    }

    /// Where it was asked for.
    pub(super) fn site(&self) -> &'static Site {
        self.site.unwrap_or_else(Site::current_or_unknown)
    }

    /// What a sequence needs of it.
    #[inline(always)]
    pub fn operands(&self) -> Operands<'_> {
        Operands {
            spacing: self.spacing,
            operator: self.operator.as_deref().map(|operator| operator as &dyn Fold),
            total: self.value.as_ref().map(|value| value.bytes(8)),
            ..Operands::new(self.call, self.tag(), Some(&self.dest), &self.source)
        }
    }

    /// The bytes that this member brings.
    pub fn bytes(&self) -> usize {
        self.source.len()
    }

    /// What members must agree on.
    #[inline]
    pub fn tag(&self) -> Tag {
        let tag = match self.call {
            Call::Sync => Kind::Barrier.into(),
            Call::Broadcast { len, root } => Tag::new(Kind::Broadcast, len).from_root(root),
            Call::Reduce { len, reach, .. } => Tag::of_reduction(reach, len),
            Call::Fcollect { len } => Tag::new(Kind::Fcollect, len),
            Call::Collect { .. } => Kind::Collect.into(),
            Call::Alltoall { len } => Tag::new(Kind::Alltoall, len),
        };
        match self.call {
            _ if !self.is_strict => tag,
            Call::Broadcast { .. } | Call::Reduce { .. } => {
                tag.on(self.dest.offset(), self.source.offset())
            }
            _ => tag.on(self.dest.offset(), Offset(0)),
        }
    }
}
