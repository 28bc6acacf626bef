//! Contexts.

use crate::bounds::member;
use crate::inspect;
use crate::remote::Remote;
use crate::signal::{Signal, SignalOp};
use crate::slice::Slice;
use bytemuck::Pod;
use farside_core::api::{Engine, PeSet, Route, Stream};
use std::fmt;
use std::marker::PhantomData;

/// Marks a [`Context`] that any number of threads may use.
#[derive(Debug)]
pub struct Shared(());

/// Marks a [`Context`] that stays on the thread that made it.
#[derive(Debug)]
pub struct Private(PhantomData<*const ()>);

/// A sequence of puts and atomics that is ordered and completed independently of other contexts.
///
/// A context addresses PEs by their ranks in the team that created it. The default context is
/// [`Job::context`](crate::Job::context).
///
/// ```
/// # farside::run(|job| {
/// let hits = job.array::<u64>(2)?;
/// std::thread::scope(|threads| {
///     for index in 0..2 {
///         let (context, hits) = (job.context(), &hits);
///         threads.spawn(move || {
///             let context = context.private().unwrap();
///             context.on(hits, 0).at(index).add(1);
///             context.quiet();
///         });
///     }
/// });
/// job.barrier()?;
/// assert_eq!(hits.on(0).to_vec(), [job.pes() as u64; 2]);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
pub struct Context<'j, S = Shared> {
    engine: &'j Engine,
    pe_set: PeSet,
    stream: Option<Stream>,
    sharing: PhantomData<S>,
}

impl<'j, S> Context<'j, S> {
    pub(crate) fn new(engine: &'j Engine, pe_set: &PeSet, stream: Option<Stream>) -> Self {
        Self { engine, pe_set: pe_set.clone(), stream, sharing: PhantomData }
    }

    #[inline(always)]
    fn route(&self) -> Route<'_> {
        Route(self.stream.as_ref())
    }

    /// Makes a context on the same team, for the calling thread alone. Its operations on other nodes
    /// take no lock that other threads take.
    ///
    /// # Errors
    /// If the transport cannot create another context. No current transport has such a limit.
    pub fn private(&self) -> crate::error::Result<Context<'j, Private>> {
        Ok(Context::new(self.engine, &self.pe_set, self.engine.runtime.new_private_stream()))
    }

    /// The elements of `object` on the PE of `rank`, through this context.
    ///
    /// # Panics
    /// If the team has no such rank.
    #[inline(always)]
    #[track_caller]
    pub fn on<'a, T: Pod>(&'a self, object: impl Into<Slice<'a, T>>, rank: usize) -> Remote<'a, T> {
        object.into().on_pe(member(&self.pe_set, rank), || self.route())
    }

    /// Changes `signal` on the PE of `rank`. It is not ordered after any put.
    ///
    /// # Panics
    /// If the team has no such rank.
    #[inline]
    #[track_caller]
    pub fn send_signal(&self, signal: &Signal, change: SignalOp, rank: usize) {
        signal.send_to("Context::send_signal", member(&self.pe_set, rank), change, self.route());
    }

    /// Ensures that each PE receives this context's earlier puts, atomics and signals before its
    /// later ones. A fence does not wait for them to arrive.
    #[inline]
    #[track_caller]
    pub fn fence(&self) {
        let _call = if self.stream.is_some() { inspect::enter("Context::fence") } else { None };
        self.route().fence();
    }

    /// Waits until this context's earlier puts, atomics and signals have arrived.
    #[inline]
    #[track_caller]
    pub fn quiet(&self) {
        let _call = if self.stream.is_some() { inspect::enter("Context::quiet") } else { None };
        self.route().quiet();
    }
}

/// Dropping a context completes its operations, as [`quiet`](Context::quiet) does.
impl<S> Drop for Context<'_, S> {
    fn drop(&mut self) {
        let _call = inspect::enter_without_line("Context::drop");
        self.quiet();
    }
}

impl<S> fmt::Debug for Context<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("pes", &self.pe_set.size()).finish_non_exhaustive()
    }
}
