//! Plans.
//!
//! Invariant: whatever a plan's steps borrow lives for `'a`. The steps run only inside a scope that
//! borrows the plan, and are dropped with the plan.

use crate::atomic_op::AtomicOp;
use crate::bounds::{check_range, member};
use crate::deferred::{self, Borrowing};
use crate::error::{InRoutine, Result};
use crate::inspect;
use crate::number::Atomic;
use crate::signal::{Signal, SignalOp};
use crate::slice::Slice;
use crate::strides::Strides;
use crate::team::Team;
use bytemuck::Pod;
use farside_core::api::{
    self, Access, CollectiveCall, Member, Read, ReduceKind, Span, Step, Target, Write,
};
use std::fmt;

/// A list of steps that is prepared once, and then runs any number of times without its owner's
/// help.
///
/// Steps start in order. Each has the same meaning as the corresponding direct call, and reads its
/// buffers when it runs, not when it is added. Steps address PEs by their ranks in the plan's team.
/// A plan has a context of its own. [`Scope::start`](crate::Scope::start) starts runs of a plan.
///
/// Adding a step panics if a rank or a length is wrong.
///
/// ```
/// # use farside::{Plan, SignalOp};
/// # farside::run(|job| {
/// let (go, arrived) = (job.signal()?, job.signal()?);
/// let (outbox, inbox) = (job.cell(0)?, job.cell(0)?);
/// let next = (job.pe() + 1) % job.pes();
///
/// // Whenever `go` goes up, pass the outbox on.
/// let mut plan = Plan::new(job.world());
/// plan.wait(&go, 1, 1).put_with_signal(&inbox, &outbox, &arrived, SignalOp::Add(1), next);
///
/// farside::nonblocking(|scope| {
///     scope.start(&plan, 3);
///     for round in 1..=3 {
///         outbox.own().put(round);
///         job.fence();
///         go.send(SignalOp::Add(1), job.pe());
///         arrived.wait_for(round);
///         assert_eq!(inbox.own().get(), round);
///         job.barrier()?;
///     }
///     Ok(())
/// })
/// # }).unwrap();
/// ```
pub struct Plan<'a> {
    core: api::Plan,
    team: &'a Team<'a>,
}

impl<'a> Plan<'a> {
    /// Creates an empty plan. This is not collective: other members need not create one.
    pub fn new(team: &'a Team<'_>) -> Self {
        Self { core: api::Plan::new(team.core()), team }
    }

    pub(crate) fn start(&self, runs: usize) -> api::Request {
        self.core.start(runs)
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn starter(&self) -> api::Starter {
        self.core.starter()
    }

    /// Ends every pending start with [`Cancelled`](crate::ErrorKind::Cancelled). No step runs after
    /// this call returns.
    ///
    /// The plan can be started again. A cancelled run that had passed its first step still counts
    /// in the run numbers that [`wait`](Self::wait) uses. If such a run had a collective step left,
    /// that step fails from then on, on every member, and the plan must be built again.
    pub fn cancel(&self) {
        self.core.cancel();
    }

    fn push(&mut self, step: Step) -> &mut Self {
        self.core.add(step).expect("no scope has the plan");
        self
    }

    #[track_caller]
    fn on<A: Access>(&self, span: Span<'a, A>, rank: usize) -> Target<A> {
        // SAFETY: the module's invariant.
        Target(unsafe { span.unbound() }, member(self.team.core().pe_set(), rank))
    }

    fn here<A: Access>(&self, span: Span<'a, A>) -> Target<A> {
        self.on(span, self.team.rank())
    }

    #[track_caller]
    fn copy_targets<T: Pod>(
        &self,
        dest: (Slice<'a, T>, usize),
        source: (Slice<'a, T>, usize),
    ) -> (Target<Write>, Target<Read>) {
        let (to, from) = crate::collective::checked_pair(dest.0, source.0, 1);
        (self.on(to.span(), dest.1), self.on(from.span().readable(), source.1))
    }

    /// Waits until this PE's `signal` is at least `threshold + k * stride`, where `k` is the number
    /// of the run, counted from 0 over the plan's life.
    #[track_caller]
    pub fn wait(&mut self, signal: &'a Signal<'_>, threshold: u64, stride: u64) -> &mut Self {
        let _call = inspect::enter("Plan::wait");
        let signal = self.here(signal.word().readable()).0.local();
        self.push(Step::Wait { signal, threshold, stride })
    }

    /// Copies this PE's `source` to `dest` on the PE of `rank`. The two must have the same length.
    #[track_caller]
    pub fn put<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
        rank: usize,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::put");
        let (to, from) = self.copy_targets((dest.into(), rank), (source.into(), self.team.rank()));
        self.push(Step::Copy { to, from })
    }

    /// Copies `source` on the PE of `rank` to this PE's `dest`. The two must have the same length.
    #[track_caller]
    pub fn get<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
        rank: usize,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::get");
        let (to, from) = self.copy_targets((dest.into(), self.team.rank()), (source.into(), rank));
        self.push(Step::Copy { to, from })
    }

    /// A [`put`](Self::put), and then a change of `signal` on the same PE that is ordered after it.
    #[track_caller]
    pub fn put_with_signal<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
        signal: &'a Signal<'_>,
        change: SignalOp,
        rank: usize,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::put_with_signal");
        let (to, from) = self.copy_targets((dest.into(), rank), (source.into(), self.team.rank()));
        let word = self.on(signal.word(), rank);
        self.push(Step::PutSignal { to, from, word, signal: change.in_engine() })
    }

    /// Changes `signal` on the PE of `rank`. It is not ordered after any put.
    #[track_caller]
    pub fn send_signal(
        &mut self,
        signal: &'a Signal<'_>,
        change: SignalOp,
        rank: usize,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::send_signal");
        self.push(Step::Signal { word: self.on(signal.word(), rank), signal: change.in_engine() })
    }

    /// A [`put`](Self::put) of blocks, from the start of each slice.
    #[track_caller]
    pub fn put_strided<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
        strides: Strides,
        rank: usize,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::put_strided");
        let (dest, source) = (dest.into(), source.into());
        let [blocks, to_blocks] = strides.blocks::<T>(source.len());
        check_range(0, to_blocks.extent() / size_of::<T>(), dest.len());
        let to = self.on(dest.span().part(0, to_blocks.extent()), rank);
        let from = self.here(source.span().part(0, blocks.extent()).readable());
        self.push(Step::Strided { to, to_blocks, from, blocks })
    }

    /// A [`get`](Self::get) of blocks, from the start of each slice.
    #[track_caller]
    pub fn get_strided<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
        strides: Strides,
        rank: usize,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::get_strided");
        let (dest, source) = (dest.into(), source.into());
        let [to_blocks, blocks] = strides.blocks::<T>(dest.len());
        check_range(0, blocks.extent() / size_of::<T>(), source.len());
        let to = self.here(dest.span().part(0, to_blocks.extent()));
        let from = self.on(source.span().part(0, blocks.extent()).readable(), rank);
        self.push(Step::Strided { to, to_blocks, from, blocks })
    }

    /// Applies `atomic` to `cell`, a slice of one element, on the PE of `rank`.
    #[track_caller]
    pub fn atomic<T: Atomic>(
        &mut self,
        cell: impl Into<Slice<'a, T>>,
        atomic: AtomicOp<T>,
        rank: usize,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::atomic");
        let word = self.on(single_element(cell.into()), rank);
        self.push(Step::Atomic { word, atomic: atomic.0, old: None })
    }

    /// Like [`atomic`](Self::atomic), and stores what the element held in this PE's `old`.
    #[track_caller]
    pub fn fetch_atomic<T: Atomic>(
        &mut self,
        old: impl Into<Slice<'a, T>>,
        cell: impl Into<Slice<'a, T>>,
        atomic: AtomicOp<T>,
        rank: usize,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::fetch_atomic");
        let word = self.on(single_element(cell.into()), rank);
        let old = self.here(single_element(old.into())).0.local();
        let atomic = match atomic.0 {
            api::Atomic::Store(bits) => api::Atomic::Swap(bits),
            atomic => atomic,
        };
        self.push(Step::Atomic { word, atomic, old: Some(old) })
    }

    /// Reads `cell` on the PE of `rank` atomically, into this PE's `dest`. Both have one element.
    #[track_caller]
    pub fn load<T: Atomic>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        cell: impl Into<Slice<'a, T>>,
        rank: usize,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::load");
        let word = self.on(single_element(cell.into()).readable(), rank);
        self.push(Step::Fetch { word, old: self.here(single_element(dest.into())).0.local() })
    }

    /// Sets each element of this PE's `dest` to `operator(dest, source)`. The two must have the
    /// same length.
    #[track_caller]
    pub fn reduce_local<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
        operator: impl Fn(T, T) -> T + Send + Sync + 'a,
    ) -> &mut Self {
        let _call = inspect::enter("Plan::reduce_local");
        let (to, from) =
            self.copy_targets((dest.into(), self.team.rank()), (source.into(), self.team.rank()));
        // SAFETY: the module's invariant.
        let operator = unsafe { deferred::operator(operator).unbind() };
        self.push(Step::Fold { dest: to.0.local(), source: from.0.local(), operator })
    }

    /// A [`fence`](crate::Context::fence) of the plan's own puts.
    #[track_caller]
    pub fn fence(&mut self) -> &mut Self {
        let _call = inspect::enter("Plan::fence");
        self.push(Step::Fence)
    }

    /// A [`quiet`](crate::Context::quiet) of the plan's own puts.
    #[track_caller]
    pub fn quiet(&mut self) -> &mut Self {
        let _call = inspect::enter("Plan::quiet");
        self.push(Step::Quiet)
    }
}

/// # Collective steps
///
/// Each adds the [`Team`] method of the same name as a step. As in a [nonblocking
/// collective](crate::Scope#collectives), no member needs to be ready beforehand.
///
/// Adding such a step is itself a collective call on the team. It fails if the members add
/// different steps, or if a PE would be in too many teams: a plan with collective steps counts as a
/// team.
impl<'a> Plan<'a> {
    fn push_collective(&mut self, call: Borrowing<'a, CollectiveCall>) -> Result<&mut Self> {
        // SAFETY: the module's invariant.
        let call = unsafe { call.unbind() };
        self.core.add_collective(self.team.core(), call).in_routine("Plan").map(|()| self)
    }

    /// [`Team::barrier`], which completes the plan's own puts.
    #[track_caller]
    pub fn barrier(&mut self) -> Result<&mut Self> {
        let _call = inspect::enter_with_signature("Plan::barrier", "barrier");
        self.push_collective(deferred::sync(true))
    }

    /// [`Team::sync`].
    #[track_caller]
    pub fn sync(&mut self) -> Result<&mut Self> {
        let _call = inspect::enter("Plan::sync");
        self.push_collective(deferred::sync(false))
    }

    /// [`Team::broadcast`].
    #[track_caller]
    pub fn broadcast<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
        root: usize,
    ) -> Result<&mut Self> {
        let _call = inspect::enter_on::<T>("Plan::broadcast");
        self.push_collective(deferred::broadcast(self.team, dest.into(), source.into(), root))
    }

    /// [`Team::fcollect`].
    #[track_caller]
    pub fn fcollect<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
    ) -> Result<&mut Self> {
        let _call = inspect::enter_on::<T>("Plan::fcollect");
        self.push_collective(deferred::fcollect(self.team, dest.into(), source.into()))
    }

    /// [`Team::collect`].
    #[track_caller]
    pub fn collect<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
    ) -> Result<&mut Self> {
        let _call = inspect::enter_on::<T>("Plan::collect");
        self.push_collective(deferred::collect(dest.into(), source.into()).0)
    }

    /// [`Team::alltoall`].
    #[track_caller]
    pub fn alltoall<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        source: impl Into<Slice<'a, T>>,
    ) -> Result<&mut Self> {
        let _call = inspect::enter_on::<T>("Plan::alltoall");
        self.alltoall_strided(dest, 1, source, 1)
    }

    /// [`Team::alltoall_strided`].
    #[track_caller]
    pub fn alltoall_strided<T: Pod>(
        &mut self,
        dest: impl Into<Slice<'a, T>>,
        dest_stride: usize,
        source: impl Into<Slice<'a, T>>,
        source_stride: usize,
    ) -> Result<&mut Self> {
        let _call = inspect::enter_on::<T>("Plan::alltoall_strided");
        self.push_collective(deferred::alltoall(
            self.team,
            (dest.into(), dest_stride),
            (source.into(), source_stride),
        ))
    }
}

macro_rules! reductions {
    ($($name:ident: $kind:ident),*) => {
        impl<'a> Plan<'a> {$(
            #[doc = concat!("[`Team::", stringify!($name), "`], as a [collective step](#collective-steps).")]
            #[track_caller]
            pub fn $name<T: Pod>(
                &mut self,
                dest: impl Into<Slice<'a, T>>,
                source: impl Into<Slice<'a, T>>,
                operator: impl Fn(T, T) -> T + Send + Sync + 'a,
            ) -> Result<&mut Self> {
                let _call = inspect::enter_on::<T>(concat!("Plan::", stringify!($name)));
                let operator = deferred::operator(operator);
                self.push_collective(deferred::reduce(dest.into(), source.into(), operator, ReduceKind::$kind))
            }
        )*}
    };
}

reductions!(reduce: All, inclusive_scan: Inclusive, exclusive_scan: Exclusive);

#[track_caller]
fn single_element<T: Pod>(cell: Slice<'_, T>) -> Span<'_, Write> {
    assert!(cell.len() == 1, "an atomic step takes one element, not {}", cell.len());
    cell.span()
}

/// Does nothing, but makes the borrow checker keep what the steps borrow alive until they are
/// dropped.
impl Drop for Plan<'_> {
    fn drop(&mut self) {}
}

impl fmt::Debug for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("team", self.team).finish_non_exhaustive()
    }
}
