//! One PE's copy of a symmetric array: puts and gets.

use crate::bounds::check_range;
use crate::element::RemoteCell;
use crate::inspect;
use crate::location::{self, Location};
use crate::signal::{Signal, SignalOp};
use crate::strides::Strides;
use bytemuck::Pod;
use farside_core::api::{
    self, Access, Bytes, Engine, Get, Put, Read, Routed, StreamTarget, Strided, Write,
};
use std::fmt;
use std::marker::PhantomData;

/// The elements of an array on one PE, which may be this one.
///
/// It comes from [`Array::on`](crate::Array::on) or [`Context::on`](crate::Context::on), and stays
/// on the thread that made it. A get returns once it has the data. A put returns once its source
/// may be reused, and its data arrives by the next [quiet](crate::Context::quiet) or barrier.
///
/// Every method panics if the elements that it names are out of range.
#[derive(Clone, Copy)]
pub struct Remote<'a, T> {
    engine: &'a Engine,
    location: Location<'a>,
    len: usize,
    element: PhantomData<T>,
}

impl<'a, T: Pod> Remote<'a, T> {
    /// # Safety
    /// `location` holds `len` aligned `T`s, to which no PE has a Rust reference during `'a`.
    #[inline(always)]
    pub(crate) unsafe fn new(engine: &'a Engine, location: Location<'a>, len: usize) -> Self {
        Self { engine, location, len, element: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn location(&self) -> Location<'a> {
        self.location
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn bytes<A: Access>(
        &self,
        offset: usize,
        count: usize,
    ) -> Result<Bytes<'a, A>, StreamTarget<'a>> {
        check_range(offset, count, self.len);
        // SAFETY: the elements are among those that `new`'s caller vouched for.
        unsafe { self.location.plus(offset * size_of::<T>()).bytes(count * size_of::<T>(), 1) }
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn perform<O: Routed>(
        &self,
        routine: &'static str,
        offset: usize,
        operation: O,
    ) -> O::Output {
        let target = self.bytes(offset, operation.extent() / size_of::<T>());
        location::perform(routine, operation, target)
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The element at `index`.
    #[inline(always)]
    #[track_caller]
    pub fn at(&self, index: usize) -> RemoteCell<'a, T> {
        check_range(index, 1, self.len);
        // SAFETY: it is one of the elements that `new`'s caller vouched for.
        unsafe { RemoteCell::new(self.engine, self.location.plus(index * size_of::<T>())) }
    }

    /// Writes `source` to the elements starting at `offset`.
    #[inline]
    #[track_caller]
    pub fn put(&self, offset: usize, source: &[T]) {
        self.perform("Remote::put", offset, Put(Bytes::of(source)));
    }

    /// Fills `dest` with the elements starting at `offset`.
    #[inline]
    #[track_caller]
    pub fn get(&self, offset: usize, dest: &mut [T]) {
        self.perform("Remote::get", offset, Get(Bytes::of_mut(dest)));
    }

    /// Reads all the elements.
    #[track_caller]
    pub fn to_vec(&self) -> Vec<T> {
        let mut elements = vec![T::zeroed(); self.len];
        self.get(0, &mut elements);
        elements
    }

    /// Writes `source` to the elements starting at `offset`, then changes `signal` on the same PE.
    ///
    /// A PE that sees the signal change also sees this call's data. The signal is not ordered after
    /// earlier puts.
    #[inline]
    #[track_caller]
    pub fn put_with_signal(&self, offset: usize, source: &[T], signal: &Signal, change: SignalOp) {
        let (word, change) = (signal.word(), change.in_engine());
        match self.bytes(offset, source.len()) {
            Ok(dest) => api::put_signal(dest, Bytes::of(source), word.on(self.location.pe), change),
            Err(off_node) => location::put_signal(
                "Remote::put_with_signal",
                off_node,
                Bytes::of(source),
                word.offset(),
                change,
            ),
        }
    }

    /// Writes blocks of `source`, the first at `offset`.
    #[inline]
    #[track_caller]
    pub fn put_strided(&self, offset: usize, source: &[T], strides: Strides) {
        let [here, there] = strides.blocks::<T>(source.len());
        let local = Bytes::of(source).part(0, here.extent());
        self.perform("Remote::put_strided", offset, Strided { local, here, there });
    }

    /// Reads blocks into `dest`, the first from `offset`.
    #[inline]
    #[track_caller]
    pub fn get_strided(&self, offset: usize, dest: &mut [T], strides: Strides) {
        let [here, there] = strides.blocks::<T>(dest.len());
        let local = Bytes::of_mut(dest).part(0, here.extent());
        self.perform("Remote::get_strided", offset, Strided { local, here, there });
    }

    /// Copies all of `source` to the elements starting at `offset`. An intermediate buffer is
    /// needed only if both `self` and `source` are on other nodes.
    ///
    /// If `source` comes from [`Array::own`](crate::Array::own), this is a put. If `self` does,
    /// this is a get.
    #[inline]
    #[track_caller]
    pub fn copy_from(&self, offset: usize, source: Remote<'_, T>) {
        const ROUTINE: &str = "Remote::copy_from";
        match (self.bytes::<Write>(offset, source.len), source.bytes::<Read>(0, source.len)) {
            (Ok(dest), _) => source.perform(ROUTINE, 0, Get(dest)),
            (_, Ok(bytes)) => self.perform(ROUTINE, offset, Put(bytes)),
            _ => {
                let _call = inspect::enter(ROUTINE);
                self.put(offset, &source.to_vec())
            }
        }
    }
}

impl<T> fmt::Debug for Remote<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("pe", &self.location.pe.0).field("len", &self.len).finish()
    }
}
