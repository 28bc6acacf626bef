//! Where a view's elements are: at an address that loads and stores reach, or behind a stream.

use crate::inspect;
use farside_core::api::{
    Access, Bytes, Offset, Pe, Read, Route, Routed, Signal, Span, Stream, StreamTarget, Write,
};

/// The start of some symmetric memory on one PE, as reached through one context. It is not `Send`.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub pe: Pe,
    /// A mapped address if `stream` is `None`, and otherwise an [`Offset`].
    start: *mut u8,
    stream: Option<&'a Stream>,
}

impl<'a> Location<'a> {
    #[inline(always)]
    pub fn new(span: Span<'a, Write>, pe: Pe, route: impl FnOnce() -> Route<'a>) -> Self {
        match span.direct(pe) {
            Some(bytes) => Self { pe, start: bytes.start(), stream: None },
            None => {
                farside_core::api::cold_path();
                let StreamTarget { stream, offset, .. } = route().off_node(span.offset(), pe);
                Self {
                    pe,
                    start: std::ptr::without_provenance_mut(offset.0 as usize),
                    stream: Some(stream),
                }
            }
        }
    }

    #[inline(always)]
    pub fn plus(self, bytes: usize) -> Self {
        Self { start: self.start.wrapping_add(bytes), ..self }
    }

    /// The stream that reaches the location, or `None` if loads and stores reach it.
    #[inline(always)]
    pub fn stream(self) -> Option<&'a Stream> {
        self.stream
    }

    /// The location's symmetric offset, if a stream reaches it.
    #[inline(always)]
    pub fn offset(self) -> Option<Offset> {
        self.stream.map(|_| Offset(self.start.addr() as u64))
    }

    /// The `len` bytes here as `Ok` if loads and stores reach them, or as `Err` the target to give
    /// a stream. `Err` is not a failure.
    ///
    /// # Safety
    /// The bytes are inside the object, no PE has a Rust reference to them during `'a`, and they
    /// start at a multiple of `align`.
    #[inline(always)]
    pub unsafe fn bytes<A: Access>(
        self,
        len: usize,
        align: usize,
    ) -> Result<Bytes<'a, A>, StreamTarget<'a>> {
        match self.stream {
            // SAFETY: the caller's promise.
            None => Ok(unsafe {
                std::hint::assert_unchecked(self.start.addr().is_multiple_of(align));
                Bytes::new(self.start, len)
            }),
            Some(stream) => {
                Err(StreamTarget { stream, pe: self.pe, offset: Offset(self.start.addr() as u64) })
            }
        }
    }
}

/// A put-with-signal through a stream.
#[cold]
#[inline(never)]
#[track_caller]
pub fn put_signal(
    routine: &'static str,
    off_node: StreamTarget,
    source: Bytes<Read>,
    word: Offset,
    signal: Signal,
) {
    let _call = inspect::enter(routine);
    off_node.put_signal(source, word, signal);
}

/// Applies `operation` to a result of [`Location::bytes`], directly or through the stream.
#[inline(always)]
#[track_caller]
pub fn perform<O: Routed>(
    routine: &'static str,
    operation: O,
    target: Result<Bytes<O::Access>, StreamTarget>,
) -> O::Output {
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn send<O: Routed>(routine: &'static str, operation: O, off_node: StreamTarget) -> O::Output {
        let _call = inspect::enter(routine);
        operation.send(off_node)
    }
    match target {
        Ok(bytes) => operation.apply(bytes),
        Err(off_node) => send(routine, operation, off_node),
    }
}
