//! Setting the GPUs up, and the device heap.

use super::memory::{Buffer, DeviceArray};
use super::stream::{self, Stream};
use crate::block::element_size;
use crate::error::{InRoutine, Result};
use crate::job::Job;
use bytemuck::Pod;
use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

/// This PE's access to the job's GPUs. A PE can have one `Gpu` at a time. Dropping it waits for the
/// GPU's work, but not for other PEs.
pub struct Gpu<'j>(farside_cuda::Gpu, PhantomData<&'j Job>);

impl<'j> Gpu<'j> {
    /// Sets up the GPU with number `device`. A PE that has no GPU passes `None`. Collective.
    ///
    /// Kernels can then load from and store to the first `heap_bytes` of each symmetric heap on the
    /// node, or as much as has already been allocated if that is more. If every PE has a GPU, each
    /// also gets `device_bytes` of device memory for [arrays](Self::array).
    ///
    /// # Errors
    /// [`Gpu`](crate::ErrorKind::Gpu) on every PE, if any PE lacks the driver, the device or the
    /// memory.
    pub fn new(
        job: &'j Job,
        device: Option<u16>,
        heap_bytes: usize,
        device_bytes: usize,
    ) -> Result<Self> {
        let core = farside_cuda::Gpu::start(
            job.engine(),
            device.map(Into::into),
            heap_bytes,
            device_bytes,
        );
        Ok(Self(core.in_routine("Gpu::new")?, PhantomData))
    }

    /// Allocates `len` elements of device memory. Collective.
    ///
    /// # Errors
    /// If there is no room, or the PEs ask for different sizes.
    pub fn array<T: Pod>(&self, len: usize) -> Result<DeviceArray<'_, T>> {
        const {
            assert!(
                align_of::<T>() <= farside_cuda::ALIGN,
                "the type is aligned more than device memory is"
            )
        };
        let address =
            self.0.allocate(len.saturating_mul(element_size::<T>())).in_routine("Gpu::array")?;
        Ok(DeviceArray(Buffer::new(address, len)))
    }

    /// Frees an array that [`array`](Self::array) returned. Collective.
    ///
    /// # Errors
    /// If the PEs do not all free the same array.
    pub fn free<T: Pod>(&self, array: DeviceArray<'_, T>) -> Result<()> {
        self.0.free(array.0.address).in_routine("Gpu::free")
    }

    /// Runs `work`, which enqueues operations on the `cudaStream_t` `stream`, and then waits until
    /// they are all complete.
    ///
    /// The call waits for the plans that `work` has started even if `work` fails, so the signals
    /// that those plans wait for must still arrive.
    ///
    /// # Errors
    /// The error that `work` returns. Also fails if this PE has no GPU, or if the CUDA stream is
    /// capturing a graph.
    ///
    /// # Safety
    /// `stream` must be a CUDA stream of this PE's GPU. Until the call returns, it must not be
    /// destroyed or begin a graph capture.
    pub unsafe fn on_stream<'env, R>(
        &'env self,
        stream: *mut c_void,
        work: impl for<'scope> FnOnce(&'scope Stream<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: the caller's promise.
        stream::scope(unsafe { self.0.stream(stream) }.in_routine("Gpu::on_stream")?, work)
    }

    /// Like [`on_stream`](Self::on_stream), on CUDA's default stream.
    ///
    /// # Errors
    /// As for [`on_stream`](Self::on_stream).
    pub fn on_default_stream<'env, R>(
        &'env self,
        work: impl for<'scope> FnOnce(&'scope Stream<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: CUDA's default stream always exists, and cannot be captured.
        unsafe { self.on_stream(std::ptr::null_mut(), work) }
    }
}

impl fmt::Debug for Gpu<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").finish_non_exhaustive()
    }
}
