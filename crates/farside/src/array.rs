//! Arrays and cells, and the local phase, in which a PE uses its copy of an array as a Rust slice.
//!
//! Invariant: while any PE has such a slice, every PE has its own `Array` borrowed exclusively. The
//! phase lies between two syncs whose tags identify the array, and every way to reach a peer's copy
//! borrows the `Array`, so no peer can access the elements during the phase.

use crate::block::{Block, CACHE_LINE, element_size};
use crate::element::RemoteCell;
use crate::error::{InRoutine, Result};
use crate::inspect;
use crate::panic;
use crate::remote::Remote;
use crate::slice::Slice;
use bytemuck::Pod;
use farside_core::api::{Engine, Kind, Purpose, Tag};
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

/// An array of which every PE has its own copy. It comes from [`Job::array`](crate::Job::array).
///
/// Peers may write the elements at any time, so an array does not dereference to a slice. Use puts
/// and gets, or a [local phase](crate::Job::local).
///
/// Dropping an array does not wait for other PEs. Its memory is freed by the first allocation after
/// every PE has dropped it. To free the memory at once, call [`Job::free`](crate::Job::free).
///
/// ```
/// # farside::run(|job| {
/// let names = job.array::<usize>(job.pes())?;
/// names.on(0).at(job.pe()).put(100 + job.pe());
/// job.barrier()?;
/// assert_eq!(names.on(0).at(0).get(), 100);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
pub struct Array<'j, T> {
    block: Block<'j>,
    element: PhantomData<fn(T) -> T>,
}

impl<'j, T: Pod> Array<'j, T> {
    /// Collective.
    pub(crate) fn new(
        routine: &str,
        engine: &'j Engine,
        purpose: Purpose,
        len: usize,
    ) -> Result<Self> {
        let bytes = len.saturating_mul(element_size::<T>());
        let block = Block::new(routine, engine, purpose, bytes, align_of::<T>())?;
        Ok(Self { block, element: PhantomData })
    }

    /// Collective.
    pub(crate) fn free(self) -> Result<()> {
        self.block.free("Job::free")
    }

    /// Runs `work` on this PE's elements, in a local phase. Collective.
    #[track_caller]
    pub(crate) fn local_phase<R>(&mut self, work: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        let engine = self.block.engine;
        let array_id = (self.block.address() - engine.memory.heap().start()) / CACHE_LINE;
        let call = inspect::enter("Job::local");
        engine.world.quiet_all();
        engine.world.sync(Tag::new(Kind::Local, array_id)).in_routine("Job::local")?;
        drop(call);
        // SAFETY: the elements are aligned plain data. Every PE has passed the sync above with its
        // `Array` borrowed exclusively, and keeps that borrow until the sync below, or dies.
        let elements = unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) };
        let outcome = panic::guard(|| work(elements));
        let _call = inspect::enter("Job::local");
        // If this sync fails, a peer may still hold its slice. Returning would let this PE write to
        // that slice, so the job ends instead.
        engine.world.sync(Tag::new(Kind::LocalEnd, array_id)).or_end_job("Job::local");
        Ok(outcome)
    }

    #[inline(always)]
    fn whole(&self) -> Slice<'_, T> {
        // SAFETY: the block holds aligned `T`s. No PE is in a local phase of the array while `self`
        // is borrowed, by the module's invariant.
        unsafe { Slice::new(self.block.engine, self.block.span) }
    }

    /// The number of elements on each PE.
    #[inline]
    pub fn len(&self) -> usize {
        self.whole().len()
    }

    /// Whether the array has no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.whole().is_empty()
    }

    /// The copy on `pe`, through the default context.
    ///
    /// # Panics
    /// If there is no such PE.
    #[inline(always)]
    #[track_caller]
    pub fn on(&self, pe: usize) -> Remote<'_, T> {
        self.whole().on(pe)
    }

    /// The copy on this PE. Puts and atomics on it take effect at once, as stores do.
    #[inline(always)]
    pub fn own(&self) -> Remote<'_, T> {
        self.whole().own()
    }

    /// The elements at these indices, on every PE.
    ///
    /// # Panics
    /// If the indices are out of range.
    #[inline]
    #[track_caller]
    pub fn slice(&self, indices: impl RangeBounds<usize>) -> Slice<'_, T> {
        self.whole().slice(indices)
    }

    /// The array's symmetric address, for C code in this process. No PE may use it during a local
    /// phase of the array.
    pub fn as_ptr(&self) -> *mut T {
        self.whole().as_ptr()
    }
}

impl<'a, T: Pod> From<&'a Array<'_, T>> for Slice<'a, T> {
    #[inline(always)]
    fn from(array: &'a Array<'_, T>) -> Self {
        array.whole()
    }
}

impl<T: Pod> fmt::Debug for Array<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Array").field("start", &self.as_ptr()).field("len", &self.len()).finish()
    }
}

/// One value of which every PE has its own copy. It comes from [`Job::cell`](crate::Job::cell), and
/// is freed as an [`Array`] is.
pub struct Cell<'j, T>(Array<'j, T>);

impl<'j, T: Pod> Cell<'j, T> {
    /// Collective.
    pub(crate) fn new(engine: &'j Engine, value: T) -> Result<Self> {
        let cell = Self(Array::new("Job::cell", engine, Purpose::Cell, 1)?);
        cell.own().put(value);
        engine.world.sync(Tag::new(Kind::Heap, 2)).in_routine("Job::cell")?;
        Ok(cell)
    }

    /// The copy on `pe`, through the default context.
    ///
    /// # Panics
    /// If there is no such PE.
    #[inline(always)]
    #[track_caller]
    pub fn on(&self, pe: usize) -> RemoteCell<'_, T> {
        self.0.on(pe).at(0)
    }

    /// The copy on this PE. Puts and atomics on it take effect at once, as stores do.
    #[inline(always)]
    pub fn own(&self) -> RemoteCell<'_, T> {
        self.0.own().at(0)
    }

    /// The cell's symmetric address, for C code in this process.
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<'a, T: Pod> From<&'a Cell<'_, T>> for Slice<'a, T> {
    #[inline(always)]
    fn from(cell: &'a Cell<'_, T>) -> Self {
        cell.0.whole()
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for Cell<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cell").field(&self.own().get()).finish()
    }
}
