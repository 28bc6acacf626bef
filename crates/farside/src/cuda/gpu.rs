//! Setting the GPUs up, and the device heap.

use super::memory::{Buffer, DeviceArray};
use super::stream::{self, Stream};
use crate::block::element_size;
use crate::error::{InRoutine, Result};
use crate::job::Job;
use crate::team::signed;
use bytemuck::Pod;
use farside_core::api::{Bytes, Context, Error, Get, Member, Put, Routed};
use std::ffi::c_void;
use std::fmt;

/// This PE's access to the job's GPUs. A PE can have one `Gpu` at a time. Dropping it waits for the
/// GPU's work, but not for other PEs.
pub struct Gpu<'j>(farside_cuda::Gpu, &'j Job);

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
        Ok(Self(core.in_routine("Gpu::new")?, job))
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

    /// Copies `source` to `dest` on `pe`, from the CPU and on the default context. The next quiet or barrier completes the put.
    ///
    /// # Errors
    /// If there is no such PE.
    ///
    /// # Panics
    /// If the lengths differ.
    #[track_caller]
    pub fn put<'a, T: Pod>(
        &self,
        dest: impl Into<Buffer<'a, T>>,
        source: &[T],
        pe: usize,
    ) -> Result<()> {
        let dest = dest.into();
        crate::bounds::check_dest(dest.len, source.len());
        self.perform("Gpu::put", Put(Bytes::of(source)), dest.address, pe)
    }

    /// Fills `dest` from `source` on `pe`, from the CPU. It fails and panics as [`put`](Self::put) does.
    #[track_caller]
    pub fn get<'a, T: Pod>(
        &self,
        dest: &mut [T],
        source: impl Into<Buffer<'a, T>>,
        pe: usize,
    ) -> Result<()> {
        let source = source.into();
        crate::bounds::check_dest(dest.len(), source.len);
        self.perform("Gpu::get", Get(Bytes::of_mut(dest)), source.address, pe)
    }

    #[track_caller]
    fn perform(
        &self,
        routine: &'static str,
        operation: impl Routed<Output = ()>,
        address: usize,
        pe: usize,
    ) -> Result<()> {
        let (_call, engine) = (crate::inspect::enter(routine), self.1.engine());
        let context = Context::new(
            &engine.memory,
            &engine.indirect,
            engine.world.pe_set(),
            engine.world.route(),
        );
        context.perform(operation, address, signed(pe)).in_routine(routine)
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
        let stream = unsafe { self.0.stream(stream) }.and_then(|stream| match stream.is_capturing() {
            true => Err(Error::Gpu("the stream is capturing a graph, whose replays would outlast this call's borrows".into())),
            false => Ok(stream),
        });
        stream::scope(stream.in_routine("Gpu::on_stream")?, work)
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
