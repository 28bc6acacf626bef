//! A borrowed range of symmetric elements.

use crate::block::element_size;
use crate::bounds::{member, range};
use crate::error::{InRoutine, Result};
use crate::location::Location;
use crate::remote::Remote;
use bytemuck::Pod;
use farside_core::api::{Engine, Pe, Route, Span, Write, aligned};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

/// The same range of an [`Array`](crate::Array) on every PE.
///
/// Whatever takes an `impl Into<Slice>` also takes a reference to an array or a cell.
#[derive(Clone, Copy)]
pub struct Slice<'a, T> {
    engine: &'a Engine,
    span: Span<'a, Write>,
    element: PhantomData<fn(T) -> T>,
}

impl<'a, T: Pod> Slice<'a, T> {
    /// # Safety
    /// `span` holds aligned `T`s, to which no PE has a Rust reference during `'a`.
    #[inline(always)]
    pub(crate) unsafe fn new(engine: &'a Engine, span: Span<'a, Write>) -> Self {
        Self { engine, span, element: PhantomData }
    }

    /// # Safety
    /// As for [`Job::slice_from_raw_parts`](crate::Job::slice_from_raw_parts).
    pub(crate) unsafe fn at(engine: &'a Engine, address: usize, len: usize) -> Result<Self> {
        let span = aligned("start", address, align_of::<T>()).and_then(|()| {
            engine.memory.span("start", address, len.saturating_mul(element_size::<T>()))
        });
        // SAFETY: the caller's promise, and the checks above.
        Ok(unsafe { Self::new(engine, span.in_routine("Job::slice_from_raw_parts")?) })
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> Span<'a, Write> {
        self.span
    }

    #[inline(always)]
    pub(crate) fn on_pe(&self, pe: Pe, route: impl FnOnce() -> Route<'a>) -> Remote<'a, T> {
        // SAFETY: the promise of `new`'s caller.
        unsafe { Remote::new(self.engine, Location::new(self.span, pe, route), self.len()) }
    }

    /// The number of elements on each PE.
    #[inline]
    pub fn len(&self) -> usize {
        self.span.len() / size_of::<T>()
    }

    /// Whether the slice has no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }

    /// The elements on `pe`, through the default context.
    ///
    /// # Panics
    /// If there is no such PE.
    #[inline(always)]
    #[track_caller]
    pub fn on(&self, pe: usize) -> Remote<'a, T> {
        self.on_pe(member(&self.span.world(), pe), || self.engine.world.route())
    }

    /// The elements on this PE. Puts and atomics on them take effect at once, as stores do.
    #[inline(always)]
    pub fn own(&self) -> Remote<'a, T> {
        self.on_pe(self.span.owner(), || self.engine.world.own_route())
    }

    /// The elements at these indices.
    ///
    /// # Panics
    /// If the indices are out of range.
    #[inline]
    #[track_caller]
    #[must_use]
    pub fn slice(&self, indices: impl RangeBounds<usize>) -> Self {
        let Range { start, end } = range(indices, self.len());
        Self {
            span: self.span.part(start * size_of::<T>(), (end - start) * size_of::<T>()),
            ..*self
        }
    }

    /// The symmetric address of the first element, for C code in this process.
    pub fn as_ptr(&self) -> *mut T {
        self.span.local().start().cast()
    }
}

impl<T: Pod> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slice").field("start", &self.as_ptr()).field("len", &self.len()).finish()
    }
}
