//! One call from C: its fast path, its checked path, and how it reports a mistake.

use crate::constants::*;
use crate::handle::{ContextHandle, TeamHandle};
use crate::inspect::{self, Guard};
use crate::state::{self, CONTEXTS, MAP, NEEDS_STACK, TEAMS};
use farside_core::api::{
    Access, Bytes, Context, Engine, Error, MapRegion, Member, Operation, Result, Route, Routed,
    Team, cancellation, process, stack,
};

use std::convert::Infallible;
use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

/// The routine that the program called, and the context that the call uses. It fits two registers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Call {
    routine: *const c_char,
    pub context: ContextHandle,
}

impl Call {
    #[inline(always)]
    pub fn new(routine: &'static CStr, context: ContextHandle) -> Self {
        Self { routine: routine.as_ptr(), context }
    }

    pub fn routine(self) -> &'static str {
        // SAFETY: the pointer came from a static C string.
        unsafe { CStr::from_ptr(self.routine) }.to_str().unwrap_or_default()
    }

    /// Runs the routine's `body` with enough stack for the engine, and as an inspected call if the
    /// job is inspected. The members of a collective call must agree on `signature`.
    #[inline(always)]
    pub fn run<T>(self, signature: &'static str, body: impl FnOnce() -> T) -> T {
        let result = stack::with_enough_stack(move || {
            let _call = self.enter(signature);
            body()
        });
        keep_frame();
        result
    }

    /// Like [`Self::run`], for a routine whose on-node path is short and needs little stack.
    #[inline(always)]
    pub fn run_short<T>(self, signature: &'static str, body: impl FnOnce() -> T) -> T {
        if NEEDS_STACK.load(Relaxed) {
            farside_core::api::cold_path();
            return self.run(signature, body);
        }
        body()
    }

    /// Like [`Self::run_short`], but `body` is never a tail call. So the report of a hang finds the routine's name on the stack.
    #[inline(always)]
    pub fn run_named<T>(self, signature: &'static str, body: impl FnOnce() -> T) -> T {
        let result = self.run_short(signature, body);
        keep_frame();
        result
    }

    /// Runs the slow path of a routine, as an inspected call if the job is inspected.
    #[inline(always)]
    pub fn run_checked<T>(self, body: impl FnOnce() -> T) -> T {
        // Only the inspector needs extra stack here. The network code ensures its own when it calls
        // UCX.
        if process::inspector().is_none() {
            return body();
        }
        let entered = move || {
            let _call = self.enter_small();
            body()
        };
        // Skip `with_enough_stack` if the stack is already large enough: its extra frames would slow the
        // checker's search for the caller's source line.
        if stack::has_enough_stack() { entered() } else { stack::with_enough_stack(entered) }
    }

    /// Begins the call, if the job is inspected. A collective call's members must agree on
    /// `signature`.
    #[inline(always)]
    pub fn enter(self, signature: &'static str) -> Option<Guard> {
        process::inspector().and_then(|_| self.enter_inspected(signature, false))
    }

    /// Like [`Self::enter`], for the slow path of a small operation such as a put.
    #[inline(always)]
    fn enter_small(self) -> Option<Guard> {
        process::inspector().and_then(|_| self.enter_inspected("", true))
    }

    #[cold]
    #[inline(never)]
    fn enter_inspected(self, signature: &'static str, is_small: bool) -> Option<Guard> {
        inspect::enter(process::inspector()?, self.routine(), signature, is_small)
    }

    /// Ends the job with a message.
    #[cold]
    #[inline(never)]
    pub fn fail(self, problem: impl Display) -> ! {
        self.end_job(&problem)
    }

    #[cold]
    #[inline(never)]
    fn end_job(self, problem: &dyn Display) -> ! {
        match self.run_checked(|| -> Infallible { process::fail(self.routine(), problem) }) {}
    }

    /// Unwraps `result`, or ends the job with its error.
    #[inline(always)]
    pub fn must<T>(self, result: Result<T>) -> T {
        result.unwrap_or_else(|error| self.fail(error))
    }

    /// Like [`Self::must`], for a routine that exit handlers may call. It ignores errors after a
    /// global exit, when there are no peers left to wait for.
    #[inline(always)]
    pub fn must_unless_ending(self, result: Result<()>) {
        result.unwrap_or_else(|error| {
            if !process::is_ending_job() {
                self.fail(error)
            }
        });
    }

    /// Ends the job if `pointer` is null and `count` is not 0. `argument` is the standard's name
    /// for the pointer.
    #[inline(always)]
    pub fn require<T>(self, argument: &'static str, pointer: *const T, count: usize) {
        if pointer.is_null() {
            farside_core::api::cold_path();
            if count > 0 {
                self.null_buffer(argument, bytes_of::<T>(count));
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn null_buffer(self, argument: &'static str, bytes: usize) -> ! {
        self.fail(Error::NullBuffer { argument, bytes })
    }

    /// The local side of a transfer of `count` values: the `source` of a put, or the `dest` of a
    /// get.
    ///
    /// # Safety
    /// The C contract, for `'a`.
    #[inline(always)]
    pub unsafe fn local<'a, A: Access, T>(self, pointer: *const T, count: usize) -> Bytes<'a, A> {
        self.require(if A::WRITES { "dest" } else { "source" }, pointer, count);
        // SAFETY: the caller's promise.
        unsafe { Bytes::new(pointer.cast(), bytes_of::<T>(count)) }
    }

    /// Stores a result at `out`, which the standard calls `argument`.
    ///
    /// # Safety
    /// The C contract.
    #[inline]
    pub unsafe fn write_result<T>(self, argument: &'static str, out: *mut T, value: T) {
        self.require(argument, out, 1);
        // SAFETY: the caller's promise.
        unsafe { out.write(value) }
    }

    /// Prints why the routine returns a failure. Each routine prints only once, unless debugging is
    /// on.
    #[cold]
    pub fn explain(self, problem: impl Display) {
        static EXPLAINED: Mutex<Vec<&str>> = Mutex::new(Vec::new());
        let Ok(mut explained) = EXPLAINED.lock() else { return };
        let is_first = !explained.contains(&self.routine());
        if is_first {
            explained.push(self.routine());
        }
        if is_first || state::engine().is_none_or(|engine| engine.config.debug) {
            process::report(self.routine(), &problem);
        }
    }

    #[inline(always)]
    pub fn engine(self) -> &'static Engine {
        state::engine().unwrap_or_else(|| self.not_initialized())
    }

    #[cold]
    #[inline(never)]
    pub fn not_initialized(self) -> ! {
        match process::engine() {
            _ if process::is_forked() => self.fail(Error::Forked),
            Some(_) => self.fail("called after shmem_finalize"),
            None => self.fail("called before shmem_init"),
        }
    }

    /// The team of a handle, or `None` for `SHMEM_TEAM_INVALID`.
    #[inline]
    pub fn team_or_invalid(self, handle: TeamHandle) -> Option<&'static Team> {
        let engine = self.engine();
        match handle {
            TEAM_WORLD => Some(&engine.world),
            TEAM_SHARED => Some(&engine.shared),
            TEAM_INVALID => None,
            TeamHandle(handle) => match TEAMS.get(handle) {
                Some(split) => Some(&split.team),
                None => self.fail(format_args!("team {handle:#x} was destroyed, or never created")),
            },
        }
    }

    #[inline]
    pub fn team(self, handle: TeamHandle) -> &'static Team {
        self.team_or_invalid(handle).unwrap_or_else(|| self.fail("the team is SHMEM_TEAM_INVALID"))
    }

    /// This call's context, or `None` for `SHMEM_CTX_INVALID`.
    pub fn context_or_invalid(self) -> Option<Context<'static>> {
        let engine = self.engine();
        let (members, route) = match self.context {
            CTX_DEFAULT => (engine.world.pe_set(), engine.world.route()),
            CTX_INVALID => return None,
            ContextHandle(handle) => match CONTEXTS.get(handle) {
                Some(context) => (&context.pe_set, Route(context.stream.as_ref())),
                None => {
                    self.fail(format_args!("context {handle:#x} was destroyed, or never created"))
                }
            },
        };
        Some(Context::new(&engine.memory, &engine.indirect, members, route))
    }

    /// This call's context, for an operation on the slow path. Ends the job if the handle is
    /// invalid.
    pub fn checked_context(self) -> Context<'static> {
        let context = self.context_or_invalid();
        context.unwrap_or_else(|| self.fail("the context is SHMEM_CTX_INVALID"))
    }

    /// The fast path's lookup: the bytes that `operation` on `address` accesses on the PE of
    /// `rank`. Returns `None` if the call must take the slow path, for example because the PE is
    /// off-node or an argument is wrong. PEs from 4096 up are left to [`Self::find_high`].
    #[inline(always)]
    pub fn find<O: Operation>(
        self,
        operation: &O,
        address: usize,
        rank: i32,
    ) -> Option<Bytes<'static, O::Access>> {
        let find = |column| self.find_in(column, operation, address, rank);
        find(MapRegion::Heap).or_else(|| find(MapRegion::Statics))
    }

    /// Like [`Self::find`], but searches only one region.
    #[inline(always)]
    pub fn find_in<O: Operation>(
        self,
        column: MapRegion,
        operation: &O,
        address: usize,
        rank: i32,
    ) -> Option<Bytes<'static, O::Access>> {
        let pe = self.mapped_pe(rank)?;
        // SAFETY: the map describes the process's engine, which is never dropped.
        unsafe { MAP.find(column, address, operation.extent(), O::ALIGN, pe) }
    }

    /// Like [`Self::find`], for the PEs from 4096 up.
    #[inline(always)]
    pub fn find_high<O: Operation>(
        self,
        operation: &O,
        address: usize,
        rank: i32,
    ) -> Option<Bytes<'static, O::Access>> {
        let pe = self.mapped_pe(rank)?;
        // SAFETY: as above.
        let find =
            |column| unsafe { MAP.find_high(column, address, operation.extent(), O::ALIGN, pe) };
        find(MapRegion::Heap).or_else(|| find(MapRegion::Statics))
    }

    /// Like [`Self::find`], for any PE.
    #[inline(always)]
    pub fn find_any<O: Operation>(
        self,
        operation: &O,
        address: usize,
        rank: i32,
    ) -> Option<Bytes<'static, O::Access>> {
        self.find(operation, address, rank).or_else(|| {
            farside_core::api::cold_path();
            self.find_high(operation, address, rank)
        })
    }

    /// The number to look up in the map. It need not be that of a PE.
    #[inline(always)]
    fn mapped_pe(self, rank: i32) -> Option<usize> {
        let rank = rank as u32 as usize;
        Some(match self.context {
            CTX_DEFAULT => rank,
            ContextHandle(handle) => CONTEXTS.get(handle)?.pe_set.get_strided(rank)?.0,
        })
    }

    #[inline(always)]
    pub fn perform<O: Routed, T>(self, operation: O, address: *const T, rank: i32) -> O::Output {
        self.perform_or(operation, address, rank, perform_checked)
    }

    /// Takes the fast path if it can, and calls `otherwise` if not.
    #[inline(always)]
    pub fn perform_or<O: Operation, T>(
        self,
        operation: O,
        address: *const T,
        rank: i32,
        otherwise: impl FnOnce(usize, O, i32, Call) -> O::Output,
    ) -> O::Output {
        if let Some(target) = self.find_in(MapRegion::Heap, &operation, address.addr(), rank) {
            return operation.apply(target);
        }
        farside_core::api::cold_path();
        let Some(target) = self.find_in(MapRegion::Statics, &operation, address.addr(), rank)
        else {
            return perform_high(address.addr(), operation, rank, self, otherwise);
        };
        let output = operation.apply(target);
        // SAFETY: the assembly is empty. It stops the compiler from merging the heap path with this
        // one, which would add a taken branch to the heap path.
        unsafe { std::arch::asm!("", options(nostack, preserves_flags)) };
        output
    }
}

/// Keeps the compiler from turning the call before this into a jump.
#[inline(always)]
fn keep_frame() {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
}

/// The fast path of the PEs from 4096 up. It is out of line, so that it adds nothing to that of the others.
#[cold]
#[inline(never)]
fn perform_high<O: Operation>(
    address: usize,
    operation: O,
    rank: i32,
    call: Call,
    otherwise: impl FnOnce(usize, O, i32, Call) -> O::Output,
) -> O::Output {
    match call.find_high(&operation, address, rank) {
        Some(target) => operation.apply(target),
        None => otherwise(address, operation, rank, call),
    }
}

/// The slow path of [`Call::perform`]. The arguments are in the same order as in most C routines,
/// which keeps register moves out of the fast path.
#[cold]
#[inline(never)]
fn perform_checked<O: Routed>(address: usize, operation: O, rank: i32, call: Call) -> O::Output {
    // Only an operation that waits for a reply is a cancellation point. The check would be too
    // costly for a write that is merely added to a batch.
    if !O::Access::WRITES || size_of::<O::Output>() > 0 {
        // SAFETY: the routine has not begun, so it holds no lock or other resource.
        unsafe { cancellation::point() };
    }
    call.run_checked(
        #[inline(always)]
        || {
            let (engine, context) = (call.engine(), call.checked_context());
            // Rust code in this process may have grown the heap.
            if context
                .pe(rank as isize)
                .is_ok_and(|pe| engine.waiter().node_table().locality().has(pe))
            {
                state::refresh_maps(engine);
            }
            call.must(context.perform(operation, address, rank as isize))
        },
    )
}

/// The bytes in `count` elements. A count that overflows gives a length that no range check passes.
#[inline(always)]
pub fn bytes_of<T>(count: usize) -> usize {
    count.saturating_mul(size_of::<T>())
}
