//! Operations on a CUDA stream, and the scope that completes them.
//!
//! Invariant: whatever an operation borrows lives for `'scope`, and the end of the scope waits for
//! the CUDA stream.

use super::memory::Buffer;
use crate::collective::kernel;
use crate::error::{InRoutine, Result};
use crate::number::Number;
use crate::plan::Plan;
use crate::signal::{Signal, SignalOp};
use crate::team::{Team, signed};
use bytemuck::Pod;
use farside_core::api::{BoxedFold, Comparison, Starter};
use farside_cuda::Collective;
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;

/// Enqueues operations that run when a CUDA stream reaches them, in order with its kernels. No
/// method blocks the calling thread.
///
/// A method returns an error if a PE or a root does not exist, and returns
/// [`Gpu`](crate::ErrorKind::Gpu) if the driver fails. It panics if a length is wrong.
pub struct Stream<'scope, 'env: 'scope> {
    inner: &'scope ScopeGuard<'scope>,
    /// Makes both lifetimes invariant, and keeps this type on its thread.
    lifetimes: PhantomData<(*mut &'scope (), *mut &'env ())>,
}

/// Waits, when dropped, for everything that the scope has enqueued, however the scope ends.
struct ScopeGuard<'a> {
    core: farside_cuda::CudaStream<'a>,
    plans: RefCell<Vec<Starter>>,
}

impl Drop for ScopeGuard<'_> {
    fn drop(&mut self) {
        let plans = self.plans.take().into_iter().try_for_each(|plan| self.core.await_plan(plan));
        plans
            .and_then(|()| self.core.quiet())
            .and_then(|()| self.core.synchronise())
            .or_end_job("Gpu::on_stream");
    }
}

pub(super) fn scope<'env, R>(
    core: farside_cuda::CudaStream,
    work: impl for<'scope> FnOnce(&'scope Stream<'scope, 'env>) -> Result<R>,
) -> Result<R> {
    let scope_guard = ScopeGuard { core, plans: RefCell::default() };
    let stream = Stream { inner: &scope_guard, lifetimes: PhantomData };
    crate::panic::guard(|| work(&stream))
}

/// Panics unless `dest` is `times` as long as `source`. Returns both addresses, and the bytes in
/// `source`.
#[track_caller]
fn checked_pair<'a, T: Pod>(
    dest: impl Into<Buffer<'a, T>>,
    source: impl Into<Buffer<'a, T>>,
    times: usize,
) -> ([usize; 2], usize) {
    let (dest, source) = (dest.into(), source.into());
    crate::bounds::check_dest(dest.len, source.len * times);
    ([dest.address, source.address], source.bytes())
}

impl<'scope> Stream<'scope, '_> {
    /// Copies this PE's `source` to `dest` on `pe`. The next [`quiet`](Self::quiet) completes the
    /// put.
    #[track_caller]
    pub fn put<T: Pod>(
        &self,
        dest: impl Into<Buffer<'scope, T>>,
        source: impl Into<Buffer<'scope, T>>,
        pe: usize,
    ) -> Result<()> {
        let ([dest, source], len) = checked_pair(dest, source, 1);
        // SAFETY: the module's invariant.
        unsafe { self.inner.core.put(dest, source, len, None, signed(pe)) }
            .in_routine("Stream::put")
    }

    /// Copies `source` on `pe` to this PE's `dest`.
    #[track_caller]
    pub fn get<T: Pod>(
        &self,
        dest: impl Into<Buffer<'scope, T>>,
        source: impl Into<Buffer<'scope, T>>,
        pe: usize,
    ) -> Result<()> {
        let ([dest, source], len) = checked_pair(dest, source, 1);
        // SAFETY: the module's invariant.
        unsafe { self.inner.core.get(dest, source, len, signed(pe)) }.in_routine("Stream::get")
    }

    /// A [`put`](Self::put), and then a change of `signal` on the same PE that is ordered after it.
    #[track_caller]
    pub fn put_with_signal<T: Pod>(
        &self,
        dest: impl Into<Buffer<'scope, T>>,
        source: impl Into<Buffer<'scope, T>>,
        signal: &'scope Signal<'_>,
        change: SignalOp,
        pe: usize,
    ) -> Result<()> {
        let ([dest, source], len) = checked_pair(dest, source, 1);
        let signal = (signal.as_ptr().addr(), change.in_engine());
        // SAFETY: the module's invariant.
        unsafe { self.inner.core.put(dest, source, len, Some(signal), signed(pe)) }
            .in_routine("Stream::put_with_signal")
    }

    /// Changes `signal` on `pe`. The change is not ordered after any put.
    pub fn send_signal(
        &self,
        signal: &'scope Signal<'_>,
        change: SignalOp,
        pe: usize,
    ) -> Result<()> {
        // SAFETY: the module's invariant.
        unsafe { self.inner.core.signal(signal.as_ptr().addr(), change.in_engine(), signed(pe)) }
            .in_routine("Stream::send_signal")
    }

    /// Blocks the CUDA stream until this PE's `signal` is at least `threshold`. The signal must
    /// stay below 2⁶³.
    pub fn wait_for(&self, signal: &'scope Signal<'_>, threshold: u64) -> Result<()> {
        // SAFETY: the module's invariant.
        unsafe { self.inner.core.wait(signal.as_ptr().addr(), Comparison::AtLeast, threshold) }
            .in_routine("Stream::wait_for")
    }

    /// Blocks the CUDA stream until its earlier operations are complete.
    pub fn quiet(&self) -> Result<()> {
        self.inner.core.quiet().in_routine("Stream::quiet")
    }

    /// Starts `runs` runs of `plan`. The CUDA stream does not wait for them, but the end of the
    /// scope does.
    pub fn start(&self, plan: &'scope Plan<'_>, runs: usize) -> Result<()> {
        let plan = plan.starter();
        let mut plans = self.inner.plans.borrow_mut();
        if !plans.contains(&plan) {
            plans.push(plan.clone());
        }
        self.inner.core.start(plan, runs).in_routine("Stream::start")
    }

    /// Blocks the CUDA stream until every run of `plan` that has been started by then has finished
    /// or been cancelled.
    pub fn wait_for_plan(&self, plan: &'scope Plan<'_>) -> Result<()> {
        self.inner.core.await_plan(plan.starter()).in_routine("Stream::wait_for_plan")
    }
}

/// # Collectives
///
/// Each enqueues the [`Team`] method of the same name, and counts as one of the team's [nonblocking
/// collectives](crate::Scope).
impl<'scope> Stream<'scope, '_> {
    /// Performs a [`quiet`](Self::quiet), then blocks the CUDA stream until every member's CUDA
    /// stream has reached the barrier.
    pub fn barrier(&self, team: &'scope Team<'_>) -> Result<()> {
        self.inner.core.sync(team.core(), true).in_routine("Stream::barrier")
    }

    fn collective(
        &self,
        routine: &str,
        team: &'scope Team<'_>,
        call: Collective,
        (arrays, len): ([usize; 2], usize),
    ) -> Result<()> {
        // SAFETY: the module's invariant.
        unsafe { self.inner.core.collective(team.core(), call, arrays, len, true) }
            .in_routine(routine)
    }

    /// Fills every member's `dest` with the `source` of rank `root`.
    #[track_caller]
    pub fn broadcast<T: Pod>(
        &self,
        team: &'scope Team<'_>,
        dest: impl Into<Buffer<'scope, T>>,
        source: impl Into<Buffer<'scope, T>>,
        root: usize,
    ) -> Result<()> {
        self.collective(
            "Stream::broadcast",
            team,
            Collective::Broadcast(signed(root)),
            checked_pair(dest, source, 1),
        )
    }

    /// Fills every member's `dest` with the members' `source`s, in rank order.
    #[track_caller]
    pub fn fcollect<T: Pod>(
        &self,
        team: &'scope Team<'_>,
        dest: impl Into<Buffer<'scope, T>>,
        source: impl Into<Buffer<'scope, T>>,
    ) -> Result<()> {
        self.collective(
            "Stream::fcollect",
            team,
            Collective::Fcollect,
            checked_pair(dest, source, team.size()),
        )
    }

    /// Sends part `j` of member `i`'s `source` to part `i` of member `j`'s `dest`.
    #[track_caller]
    pub fn alltoall<T: Pod>(
        &self,
        team: &'scope Team<'_>,
        dest: impl Into<Buffer<'scope, T>>,
        source: impl Into<Buffer<'scope, T>>,
    ) -> Result<()> {
        let (arrays, len) = checked_pair(dest, source, 1);
        let count = len / size_of::<T>();
        let each = crate::collective::alltoall_count(team.size(), (count, 1), (count, 1));
        self.collective(
            "Stream::alltoall",
            team,
            Collective::Alltoall,
            (arrays, each * size_of::<T>()),
        )
    }

    /// Combines the members' `source`s, element by element. The CPU runs `operator`, and a panic
    /// there ends the job.
    #[track_caller]
    pub fn reduce<T: Number>(
        &self,
        team: &'scope Team<'_>,
        dest: impl Into<Buffer<'scope, T>>,
        source: impl Into<Buffer<'scope, T>>,
        operator: impl Fn(T, T) -> T + Clone + Send + Sync + 'static,
    ) -> Result<()> {
        let make = || -> BoxedFold { Box::new(kernel(operator.clone())) };
        self.collective(
            "Stream::reduce",
            team,
            Collective::Reduce(&make),
            checked_pair(dest, source, 1),
        )
    }
}

impl fmt::Debug for Stream<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").finish_non_exhaustive()
    }
}
