//! Symmetric memory that operations on a CUDA stream can use.

use crate::array::{Array, Cell};
use crate::bounds::range;
use crate::slice::Slice;
use bytemuck::Pod;
use std::marker::PhantomData;
use std::ops::RangeBounds;

/// An array in each PE's device memory. It comes from [`Gpu::array`](super::Gpu::array), and its
/// initial contents are unspecified. Dropping it does not free the memory; call
/// [`Gpu::free`](super::Gpu::free) for that.
#[derive(Debug)]
pub struct DeviceArray<'g, T>(pub(super) Buffer<'g, T>);

impl<T: Pod> DeviceArray<'_, T> {
    /// The number of elements on each PE.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the array has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The array's device address, for this PE's kernels. The CPU cannot dereference it.
    pub fn as_ptr(&self) -> *mut T {
        std::ptr::without_provenance_mut(self.0.address)
    }

    /// The elements at these indices, on every PE.
    ///
    /// # Panics
    /// If the indices are out of range.
    #[track_caller]
    pub fn slice(&self, indices: impl RangeBounds<usize>) -> Buffer<'_, T> {
        let indices = range(indices, self.0.len);
        Buffer::new(self.0.address + indices.start * size_of::<T>(), indices.len())
    }
}

/// Symmetric elements in host or device memory. An array, a cell, a slice and a device array all
/// convert to a `Buffer`.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a, T> {
    pub(super) address: usize,
    pub(super) len: usize,
    borrow: PhantomData<&'a fn(T) -> T>,
}

impl<T> Buffer<'_, T> {
    pub(super) fn new(address: usize, len: usize) -> Self {
        Self { address, len, borrow: PhantomData }
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }
}

impl<'a, T: Pod> From<Slice<'a, T>> for Buffer<'a, T> {
    fn from(slice: Slice<'a, T>) -> Self {
        Self::new(slice.as_ptr().expose_provenance(), slice.len())
    }
}

impl<'a, T: Pod> From<&'a Array<'_, T>> for Buffer<'a, T> {
    fn from(array: &'a Array<'_, T>) -> Self {
        Slice::from(array).into()
    }
}

impl<'a, T: Pod> From<&'a Cell<'_, T>> for Buffer<'a, T> {
    fn from(cell: &'a Cell<'_, T>) -> Self {
        Slice::from(cell).into()
    }
}

impl<'a, T: Pod> From<&'a DeviceArray<'_, T>> for Buffer<'a, T> {
    fn from(array: &'a DeviceArray<'_, T>) -> Self {
        array.0
    }
}
