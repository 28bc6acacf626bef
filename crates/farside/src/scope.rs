//! Nonblocking operations, and the scope that completes them.

use crate::deferred::{self, Borrowing};
use crate::element::RemoteCell;
use crate::error::{Error, Result};
use crate::get_request::GetRequest;
use crate::inspect;
use crate::location::Location;
use crate::number::AtomicInteger;
use crate::panic;
use crate::plan::Plan;
use crate::remote::Remote;
use crate::request::Request;
use crate::signal::{Signal, SignalOp};
use crate::slice::Slice;
use crate::team::Team;
use bytemuck::Pod;
use farside_core::api::{
    self, Action, Bytes, CollectiveCall, Error as Cause, Fetch, Get, Nonblocking, Put, ReduceKind,
    Stream, Update, Value, Write,
};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::identity;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

/// Runs `work`, and returns once every operation that it started in the scope is complete.
///
/// An operation borrows its buffers until then. The library, not a guard object, ends the scope, so
/// `mem::forget` cannot release a buffer that is still in use.
///
/// ```
/// # farside::run(|job| {
/// let table = job.array::<u64>(8)?;
/// let mut rows = vec![[1; 8]; job.pes()];
/// farside::nonblocking(|scope| {
///     for (pe, row) in rows.iter_mut().enumerate() {
///         scope.get(table.on(pe), 0, row);
///     }
///     Ok(())
/// })?;
/// assert_eq!(rows[0], [0; 8]);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
///
/// # Errors
/// The error that `work` returns, or else the error of a collective or a plan that failed. A
/// cancelled plan does not count as a failure. If `work` fails, the plans that it has started are
/// cancelled. To return an error type of your own, wrap it in `Ok`.
#[track_caller]
pub fn nonblocking<'env, R>(
    work: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
) -> Result<R> {
    let scope =
        Scope { latest: RefCell::default(), streams: RefCell::default(), lifetimes: PhantomData };
    // In a job of one PE a panic unwinds through here, and the guard then ends the operations.
    let scope_guard = ScopeGuard { latest: &scope.latest, streams: &scope.streams };
    let output = panic::guard(|| work(&scope))?;
    let call = inspect::enter("farside::nonblocking");
    let outcome = scope_guard.wait();
    drop((scope_guard, call));
    outcome.map(|()| output)
}

/// For each queue, the latest request that a scope has started. A queue's requests end in order, so
/// waiting for the latest covers the earlier ones.
type LatestRequests = RefCell<BTreeMap<usize, api::Request>>;

/// Ensures, when dropped, that nothing the scope started is still running, however the scope ends.
struct ScopeGuard<'a> {
    latest: &'a LatestRequests,
    streams: &'a RefCell<Vec<Stream>>,
}

impl ScopeGuard<'_> {
    fn wait(&self) -> Result<()> {
        // The requests stay in the map until all have ended, so that `drop` still finds them if a
        // wait unwinds.
        let outcomes: Vec<_> = self.latest.borrow().values().map(api::Request::wait).collect();
        self.latest.borrow_mut().clear();
        let mut causes = outcomes.into_iter().filter_map(Result::err);
        let cause = causes.find(|cause| !matches!(**cause, Cause::Cancelled));
        cause.map_or(Ok(()), |cause| Err(Error::of_request("farside::nonblocking", &cause)))
    }
}

impl Drop for ScopeGuard<'_> {
    fn drop(&mut self) {
        self.latest.borrow().values().for_each(api::Request::give_up);
        self.streams.borrow().iter().for_each(Stream::quiet);
        let _ = self.wait();
        api::complete_writes();
    }
}

/// Starts operations that are complete by the end of [`nonblocking`].
///
/// The methods panic in the same cases as their blocking forms. Between PEs that share memory, a
/// put, a get or an atomic is carried out immediately, because that is fastest.
pub struct Scope<'scope, 'env: 'scope> {
    latest: LatestRequests,
    /// The streams that the scope's operations have used.
    streams: RefCell<Vec<Stream>>,
    /// Makes both lifetimes invariant, and keeps the scope on its thread.
    lifetimes: PhantomData<(*mut &'scope (), *mut &'env ())>,
}

impl<'scope> Scope<'scope, '_> {
    /// Records the stream that reaches `location`, so that the end of the scope quiets that stream.
    #[inline(always)]
    fn track_stream(&self, location: Location) {
        if let Some(stream) = location.stream() {
            let mut streams = self.streams.borrow_mut();
            if !streams.iter().any(|known| known.is(stream)) {
                streams.push(stream.clone());
            }
        }
    }

    /// Starts [`Remote::put`].
    #[inline]
    #[track_caller]
    pub fn put<T: Pod>(&self, dest: Remote<'scope, T>, offset: usize, source: &'scope [T]) {
        self.track_stream(dest.location());
        // SAFETY: the buffer is borrowed until the scope's end, which is a quiet of the stream.
        dest.perform("Scope::put", offset, unsafe { Nonblocking::new(Put(Bytes::of(source))) });
    }

    /// Starts [`Remote::get`].
    #[inline]
    #[track_caller]
    pub fn get<T: Pod>(&self, source: Remote<'scope, T>, offset: usize, dest: &'scope mut [T]) {
        self.track_stream(source.location());
        // SAFETY: as in `put`.
        source.perform("Scope::get", offset, unsafe { Nonblocking::new(Get(Bytes::of_mut(dest))) });
    }

    /// Like [`get`](Self::get), but the request gives `dest` back as soon as it is filled, so that you can use it before the scope ends.
    /// Waiting for the request also waits for the context's earlier gets from that PE, and for no other PE.
    ///
    /// ```
    /// # farside::run(|job| {
    /// let table = job.array::<u64>(16)?;
    /// let (mut first, mut second) = ([1; 8], [1; 8]);
    /// let sum: u64 = farside::nonblocking(|scope| {
    ///     let first = scope.get_with_request(table.on(0), 0, &mut first);
    ///     let second = scope.get_with_request(table.on(job.pes() - 1), 8, &mut second);
    ///     Ok(first.wait().iter().sum::<u64>() + second.wait().iter().sum::<u64>())
    /// })?;
    /// assert_eq!(sum, 0);
    /// # farside::Result::<()>::Ok(()) }).unwrap();
    /// ```
    #[track_caller]
    pub fn get_with_request<T: Pod>(
        &self,
        source: Remote<'scope, T>,
        offset: usize,
        dest: &'scope mut [T],
    ) -> GetRequest<'scope, T> {
        let _call = inspect::enter("Scope::get_with_request");
        let (mut dest, location) = (NonNull::from(dest), source.location());
        // SAFETY: the buffer is borrowed for the scope, and the request makes no reference to it until the get is over.
        unsafe {
            self.get(source, offset, dest.as_mut());
            GetRequest::new(
                dest,
                location.stream().and_then(|stream| stream.outstanding(location.pe)),
            )
        }
    }

    /// Starts [`Remote::put_with_signal`].
    #[inline]
    #[track_caller]
    pub fn put_with_signal<T: Pod>(
        &self,
        dest: Remote<'scope, T>,
        offset: usize,
        source: &'scope [T],
        signal: &'scope Signal<'scope>,
        change: SignalOp,
    ) {
        self.track_stream(dest.location());
        let Err(off_node) = dest.bytes::<Write>(offset, source.len()) else {
            return dest.put_with_signal(offset, source, signal, change);
        };
        let signal = Some((signal.word().offset(), change.in_engine()));
        let _call = inspect::enter("Scope::put_with_signal");
        // SAFETY: as in `put`.
        unsafe { off_node.start(Action::Put(Bytes::of(source), signal)) }
    }

    /// Starts [`RemoteCell::fetch_add`], whose result goes to `old`.
    #[inline]
    #[track_caller]
    pub fn fetch_add<T: AtomicInteger>(
        &self,
        cell: RemoteCell<'scope, T>,
        value: T,
        old: &'scope mut T,
    ) {
        self.fetch("Scope::fetch_add", cell, Update::Add(bytemuck::cast(value)), old);
    }

    /// Starts to replace the element by `new` if it equals `current`. When the scope ends, `old` has what the element held, so the
    /// swap has happened if `old` equals `current`.
    #[inline]
    #[track_caller]
    pub fn compare_and_swap<T: AtomicInteger>(
        &self,
        cell: RemoteCell<'scope, T>,
        current: T,
        new: T,
        old: &'scope mut T,
    ) {
        let swap = Update::CompareSwap(bytemuck::cast(current), bytemuck::cast(new));
        self.fetch("Scope::compare_and_swap", cell, swap, old);
    }

    #[inline]
    #[track_caller]
    fn fetch<T: AtomicInteger>(
        &self,
        routine: &'static str,
        cell: RemoteCell<'scope, T>,
        update: Update<T::AsInteger>,
        old: &'scope mut T,
    ) {
        self.track_stream(cell.location());
        let old = Bytes::of_mut(std::slice::from_mut(old));
        // SAFETY: as in `put`.
        cell.perform(routine, unsafe { Nonblocking::new(Fetch(update, old)) });
    }
}

impl<'scope> Scope<'scope, '_> {
    #[inline]
    fn track_request(&self, request: &api::Request) {
        self.latest.borrow_mut().insert(request.queue(), request.clone());
    }

    /// Starts `runs` runs of `plan`, after any that are pending. The request completes when the
    /// runs have finished and their puts have arrived.
    ///
    /// The end of the scope waits for the runs. If they may never be triggered,
    /// [cancel](Plan::cancel) the plan first.
    #[track_caller]
    pub fn start(&self, plan: &'scope Plan<'_>, runs: usize) -> Request<'scope> {
        let _call = inspect::enter("Scope::start");
        let request = plan.start(runs);
        self.track_request(&request);
        Request::new(Some(request), None, identity)
    }
}

/// # Collectives
///
/// Each starts the [`Team`] method of the same name, and returns without waiting for a peer. All
/// members must start the same collectives in the same order. They run in that order, independently
/// of the team's blocking calls.
///
/// No member needs to be ready beforehand: a PE's `dest` and `source` are not accessed until that
/// PE has started the call. Once all members have started it, the call completes on each member
/// even if the others never call the library again.
///
/// ```
/// # farside::run(|job| {
/// let pes = farside::nonblocking(|scope| {
///     let count = scope.reduce_value(job.world(), 1, farside::op::sum);
///     // Other work goes here.
///     count.wait()
/// })?;
/// assert_eq!(job.pes(), pes);
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
impl<'scope> Scope<'scope, '_> {
    #[inline]
    fn submit<T: Pod>(
        &self,
        team: &Team,
        call: Borrowing<'scope, CollectiveCall>,
        value: Option<Arc<Value>>,
        convert: fn(T) -> T,
    ) -> Request<'scope, T> {
        // SAFETY: the engine drops a call before its request ends, and the scope waits for that.
        let request = team.core().start(unsafe { call.unbind() });
        if let Some(request) = &request {
            self.track_request(request);
        }
        Request::new(request, value, convert)
    }

    #[inline]
    fn submit_without_value(
        &self,
        team: &Team,
        call: Borrowing<'scope, CollectiveCall>,
    ) -> Request<'scope> {
        self.submit(team, call, None, identity)
    }

    /// [`Team::barrier`]. It completes the puts that this PE has made so far.
    #[track_caller]
    pub fn barrier(&self, team: &'scope Team<'_>) -> Request<'scope> {
        let _call = inspect::enter_with_signature("Scope::barrier", "barrier");
        self.submit_without_value(team, deferred::sync(true))
    }

    /// [`Team::sync`].
    #[track_caller]
    pub fn sync(&self, team: &'scope Team<'_>) -> Request<'scope> {
        let _call = inspect::enter("Scope::sync");
        self.submit_without_value(team, deferred::sync(false))
    }

    /// [`Team::broadcast`].
    #[track_caller]
    pub fn broadcast<T: Pod>(
        &self,
        team: &'scope Team<'_>,
        dest: impl Into<Slice<'scope, T>>,
        source: impl Into<Slice<'scope, T>>,
        root: usize,
    ) -> Request<'scope> {
        let _call = inspect::enter_on::<T>("Scope::broadcast");
        self.submit_without_value(team, deferred::broadcast(team, dest.into(), source.into(), root))
    }

    /// [`Team::broadcast_value`].
    #[track_caller]
    pub fn broadcast_value<T: Pod>(
        &self,
        team: &'scope Team<'_>,
        value: T,
        root: usize,
    ) -> Request<'scope, T> {
        let _call = inspect::enter_on::<T>("Scope::broadcast_value");
        let (call, value) = deferred::broadcast_value(team, value, root);
        self.submit(team, call, Some(value), identity)
    }

    /// [`Team::fcollect`].
    #[track_caller]
    pub fn fcollect<T: Pod>(
        &self,
        team: &'scope Team<'_>,
        dest: impl Into<Slice<'scope, T>>,
        source: impl Into<Slice<'scope, T>>,
    ) -> Request<'scope> {
        let _call = inspect::enter_on::<T>("Scope::fcollect");
        self.submit_without_value(team, deferred::fcollect(team, dest.into(), source.into()))
    }

    /// [`Team::collect`]. If `dest` is too short, the team's later nonblocking calls fail too.
    #[track_caller]
    pub fn collect<T: Pod>(
        &self,
        team: &'scope Team<'_>,
        dest: impl Into<Slice<'scope, T>>,
        source: impl Into<Slice<'scope, T>>,
    ) -> Request<'scope, usize> {
        let _call = inspect::enter_on::<T>("Scope::collect");
        let (call, bytes) = deferred::collect(dest.into(), source.into());
        self.submit(team, call, Some(bytes), |bytes| bytes / size_of::<T>())
    }

    /// [`Team::alltoall`].
    #[track_caller]
    pub fn alltoall<T: Pod>(
        &self,
        team: &'scope Team<'_>,
        dest: impl Into<Slice<'scope, T>>,
        source: impl Into<Slice<'scope, T>>,
    ) -> Request<'scope> {
        let _call = inspect::enter_on::<T>("Scope::alltoall");
        self.alltoall_strided(team, dest, 1, source, 1)
    }

    /// [`Team::alltoall_strided`].
    #[track_caller]
    pub fn alltoall_strided<T: Pod>(
        &self,
        team: &'scope Team<'_>,
        dest: impl Into<Slice<'scope, T>>,
        dest_stride: usize,
        source: impl Into<Slice<'scope, T>>,
        source_stride: usize,
    ) -> Request<'scope> {
        let _call = inspect::enter_on::<T>("Scope::alltoall_strided");
        self.submit_without_value(
            team,
            deferred::alltoall(team, (dest.into(), dest_stride), (source.into(), source_stride)),
        )
    }
}

macro_rules! reductions {
    ($($kind:ident: $of_slices:ident, $of_value:ident;)*) => {
        impl<'scope> Scope<'scope, '_> {$(
            #[doc = concat!("[`Team::", stringify!($of_slices), "`], as a [nonblocking collective](#collectives).")]
            #[track_caller]
            pub fn $of_slices<T: Pod>(
                &self,
                team: &'scope Team<'_>,
                dest: impl Into<Slice<'scope, T>>,
                source: impl Into<Slice<'scope, T>>,
                operator: impl Fn(T, T) -> T + Send + Sync + 'scope,
            ) -> Request<'scope> {
                let _call = inspect::enter_on::<T>(concat!("Scope::", stringify!($of_slices)));
                let operator = deferred::operator(operator);
                self.submit_without_value(team, deferred::reduce(dest.into(), source.into(), operator, ReduceKind::$kind))
            }

            #[doc = concat!("[`Team::", stringify!($of_value), "`], as a [nonblocking collective](#collectives).")]
            #[track_caller]
            pub fn $of_value<T: Pod>(
                &self,
                team: &'scope Team<'_>,
                value: T,
                operator: impl Fn(T, T) -> T + Send + Sync + 'scope,
            ) -> Request<'scope, T> {
                let _call = inspect::enter_on::<T>(concat!("Scope::", stringify!($of_value)));
                let (call, value) = deferred::reduce_value(value, deferred::operator(operator), ReduceKind::$kind);
                self.submit(team, call, Some(value), identity)
            }
        )*}
    };
}

reductions! {
    All: reduce, reduce_value;
    Inclusive: inclusive_scan, inclusive_scan_value;
    Exclusive: exclusive_scan, exclusive_scan_value;
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
