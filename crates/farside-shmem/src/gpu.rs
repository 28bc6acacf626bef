//! The routines for GPUs. A routine that fails prints the reason and returns an error code.

use crate::call::{Call, bytes_of};
use crate::constants::{CUDA_NO_DEVICE, ERR_FAILED, REQ_INVALID, TEAM_WORLD};
use crate::handle::{PlanHandle, RequestHandle, TeamHandle};
use crate::operator::ReduceOp;
use crate::plan::edit::{find, status};
use crate::state;
use farside_core::api::{Error, Result, Team};
use farside_cuda::{Collective, CudaStream, DeviceHandle, Gpu, RawStream, Trigger};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock};

/// This PE's GPU state, or why the last attempt to set it up failed. The message is empty if there
/// has been no attempt.
static GPU: RwLock<Result<Arc<Gpu>, String>> = RwLock::new(Err(String::new()));

fn set(state: Result<Arc<Gpu>, String>) {
    // Dropping the old state waits for the GPU, so drop it after the lock is released.
    let _old = std::mem::replace(&mut *GPU.write().unwrap_or_else(PoisonError::into_inner), state);
}

fn gpu(call: Call) -> Result<Arc<Gpu>> {
    call.engine();
    GPU.read().unwrap_or_else(PoisonError::into_inner).clone().map_err(|cause| {
        Error::Gpu(if cause.is_empty() {
            "call shmemx_cuda_init first".into()
        } else {
            format!("shmemx_cuda_init has failed: {cause}")
        })
    })
}

/// Waits for the GPU's work and releases the GPU state. The last finalize calls this.
pub fn close() {
    set(Err(String::new()));
}

pub fn init(call: Call, device: i32, heap_bytes: usize, device_bytes: usize) -> i32 {
    let outcome = Gpu::start(
        call.engine(),
        Some(device).filter(|&device| device != CUDA_NO_DEVICE),
        heap_bytes,
        device_bytes,
    );
    state::refresh_maps(call.engine());
    // From now on any waiting thread may make progress on GPU work, and driver calls need a large
    // stack.
    state::NEEDS_STACK.fetch_or(outcome.is_ok(), Relaxed);
    if let (Err(error), Err(_)) = (&outcome, gpu(call)) {
        set(Err(error.to_string()));
    }
    status(call, outcome.map(|gpu| set(Ok(gpu.into()))))
}

pub fn malloc(call: Call, size: usize) -> *mut u8 {
    let address = gpu(call).and_then(|gpu| if size == 0 { Ok(0) } else { gpu.allocate(size) });
    std::ptr::with_exposed_provenance_mut(address.map_err(|error| call.explain(error)).unwrap_or(0))
}

pub fn free(call: Call, block: *mut u8) {
    if !block.is_null() && !farside_core::api::process::is_ending_job() {
        call.must(gpu(call).and_then(|gpu| gpu.free(block.addr())));
    }
}

pub fn ptr(call: Call, address: *const u8, pe: i32) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(
        gpu(call).ok().and_then(|gpu| gpu.pointer(address.addr(), pe as isize)).unwrap_or(0),
    )
}

/// Writes the result of `make` to `out`, which must be valid for a write or null. Null is an error.
unsafe fn write_result<T>(call: Call, out: *mut T, make: impl FnOnce(&Gpu) -> Result<T>) -> i32 {
    let gpu = gpu(call).and_then(|gpu| {
        (!out.is_null())
            .then_some(gpu)
            .ok_or(Error::NullBuffer { argument: "the result", bytes: size_of::<T>() })
    });
    // SAFETY: the C contract.
    status(call, gpu.and_then(|gpu| make(&gpu)).map(|value| unsafe { out.write(value) }))
}

pub unsafe fn device(call: Call, out: *mut DeviceHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe { write_result(call, out, Gpu::handle) }
}

pub unsafe fn trigger(call: Call, plan: PlanHandle, arrivals: u64, out: *mut Trigger) -> i32 {
    // SAFETY: the C contract.
    find(call, plan).map_or(ERR_FAILED, |created| unsafe {
        write_result(call, out, |gpu| gpu.trigger(&mut created.plan(), arrivals))
    })
}

#[inline(never)]
unsafe fn enqueue(call: Call, stream: RawStream, work: &dyn Fn(&CudaStream) -> Result<()>) -> i32 {
    // SAFETY: the C contract.
    status(call, gpu(call).and_then(|gpu| work(&unsafe { gpu.stream(stream) }?)))
}

/// Defines routines whose last argument is a CUDA stream, on which they enqueue an operation.
macro_rules! on_stream {
    ($($name:ident $(<$($generic:ident $(: $bound:path)?),*>)? ($($argument:ident: $type:ty),*) |$call:ident, $stream:ident| $body:expr;)*) => {$(
        pub unsafe fn $name $(<$($generic $(: $bound)?),*>)? ($call: Call, $($argument: $type,)* $stream: RawStream) -> i32 {
            // SAFETY: the C contract.
            unsafe { enqueue($call, $stream, &|$stream| $body) }
        }
    )*};
}

fn team(call: Call, team: TeamHandle) -> Result<&'static Team> {
    call.team_or_invalid(team).ok_or_else(|| Error::Gpu("the team is SHMEM_TEAM_INVALID".into()))
}

fn starter(call: Call, plan: PlanHandle) -> Result<farside_core::api::Starter> {
    find(call, plan)
        .map(|created| created.plan().starter())
        .ok_or_else(|| Error::Gpu("it has no plan to work on".into()))
}

on_stream! {
    put<T>(dest: *mut T, source: *const T, count: usize, pe: i32) |call, stream|
        stream.put(dest.addr(), source.expose_provenance(), bytes_of::<T>(count), None, pe as isize);
    get<T>(dest: *mut T, source: *const T, count: usize, pe: i32) |call, stream|
        stream.get(dest.expose_provenance(), source.addr(), bytes_of::<T>(count), pe as isize);
    put_signal<T>(dest: *mut T, source: *const T, count: usize, word: *mut u64, value: u64, operator: i32, pe: i32) |call, stream| {
        let signal = (word.addr(), crate::signal::signal(operator, value)?);
        stream.put(dest.addr(), source.expose_provenance(), bytes_of::<T>(count), Some(signal), pe as isize)
    };
    signal(word: *mut u64, value: u64, operator: i32, pe: i32) |call, stream| stream.signal(word.addr(), crate::signal::signal(operator, value)?, pe as isize);
    wait(word: *mut u64, cmp: i32, value: u64) |call, stream| stream.wait(word.addr(), crate::watch::comparison(call, cmp), value);
    wait_epoch(word: *mut u64, threshold: u64, stride: u64) |call, stream| stream.wait_by_epoch(word.addr(), threshold, stride);
    quiet() |call, stream| stream.quiet();

    barrier_all() |call, stream| stream.sync(team(call, TEAM_WORLD)?, true);
    sync_all() |call, stream| stream.sync(team(call, TEAM_WORLD)?, false);
    barrier(members: TeamHandle) |call, stream| stream.sync(team(call, members)?, true);
    sync(members: TeamHandle) |call, stream| stream.sync(team(call, members)?, false);
    broadcast<T>(members: TeamHandle, dest: *mut T, source: *const T, count: usize, root: i32) |call, stream|
        stream.collective(team(call, members)?, Collective::Broadcast(root as isize), [dest.addr(), source.addr()], bytes_of::<T>(count), false);
    fcollect<T>(members: TeamHandle, dest: *mut T, source: *const T, count: usize) |call, stream|
        stream.collective(team(call, members)?, Collective::Fcollect, [dest.addr(), source.addr()], bytes_of::<T>(count), false);
    alltoall<T>(members: TeamHandle, dest: *mut T, source: *const T, count: usize) |call, stream|
        stream.collective(team(call, members)?, Collective::Alltoall, [dest.addr(), source.addr()], bytes_of::<T>(count), false);
    reduce<T, O: ReduceOp<T>>(members: TeamHandle, dest: *mut T, source: *const T, count: usize) |call, stream|
        stream.collective(team(call, members)?, Collective::Reduce(&O::boxed), [dest.addr(), source.addr()], bytes_of::<T>(count), false);

    start_plan(plan: PlanHandle, runs: usize) |call, stream| stream.start(starter(call, plan)?, runs);
    await_plan(plan: PlanHandle) |call, stream| stream.await_plan(starter(call, plan)?);
    await_request(request: RequestHandle) |call, stream| match request {
        REQ_INVALID => Err(Error::Gpu("the request is SHMEM_REQ_INVALID".into())),
        _ => crate::request::find(call, request).map_or(Ok(()), |request| stream.await_request(request.clone())),
    };
}
