//! The macros that export MPI routines.
//!
//! Each routine is exported as both `MPI_X` and `PMPI_X`. Fortran bindings and profiling tools call
//! `PMPI_X`, and the host's `PMPI_X` would act on the empty stand-in of a Farside window. Only
//! `MPI_X` passes a call on to a profiler.

use crate::host::host;
use std::any::Any;
use std::ffi::{CString, c_int};

/// The host's implementation of a routine that this library exports.
pub enum HostRoutine {
    /// The address of the host's routine of the same name.
    Same(usize),
    /// The address of the form with `int` counts, because the host lacks the large-count (`_c`)
    /// form. A program that looks routines up by name finds Farside's `_c` form, and then calls it
    /// on the host's windows too.
    IntCounts(usize),
    Missing,
}

impl HostRoutine {
    pub fn of(name: &str) -> Self {
        let find = |name| host().routine(&CString::new(format!("P{name}")).ok()?);
        let int_counts = || find(name.strip_suffix("_c")?).map(Self::IntCounts);
        find(name).map(Self::Same).or_else(int_counts).unwrap_or(Self::Missing)
    }

    /// The address to call with these arguments, or else an MPI error code. Every `i64` argument is
    /// a large count, and every `*mut i64` receives a large count.
    ///
    /// # Safety
    /// Every `*mut i64` argument is null or valid for writes.
    pub unsafe fn address(&self, arguments: &[&dyn Any]) -> Result<usize, c_int> {
        let address = match *self {
            Self::Same(address) => return Ok(address),
            Self::IntCounts(address) => address,
            Self::Missing => return Err(host().mpi.ERR_WIN),
        };
        for result in arguments.iter().filter_map(|any| any.downcast_ref::<*mut i64>()) {
            // SAFETY: the caller's promise.
            if let Some(result) = unsafe { result.as_mut() } {
                // The host writes an `int`, which fills only the low half.
                *result = 0;
            }
        }
        let mut counts = arguments.iter().filter_map(|any| any.downcast_ref::<i64>());
        counts
            .all(|&count| c_int::try_from(count).is_ok())
            .then_some(address)
            .ok_or(host().mpi.ERR_COUNT)
    }
}

/// Exports routines, each written as `NAME(arguments) [fast path] |routine| body;`.
///
/// In the body, `routine.0` is the routine's name and `routine.1` is a closure that forwards the
/// call to the host. The optional fast path is tried first, before a stack frame is set up, and
/// yields `Some` if it has completed the call.
macro_rules! routines {
    ($($name:ident($($argument:ident: $type:ty),*) $([$fast_path:expr])? |$forward:ident| $body:expr;)*) => {$(
        const _: () = {
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn forward($($argument: $type),*) -> std::ffi::c_int {
                static HOST_ROUTINE: std::sync::OnceLock<$crate::export::HostRoutine> = std::sync::OnceLock::new();
                let host_routine = HOST_ROUTINE.get_or_init(|| $crate::export::HostRoutine::of(stringify!($name)));
                // SAFETY: the host's routine has this signature, or one whose arguments are passed
                // in the same way.
                unsafe {
                    host_routine.address(&[$(&$argument),*]).map_or_else(|code| code, |address| {
                        std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> std::ffi::c_int>(address)($($argument),*)
                    })
                }
            }

            #[inline(never)]
            unsafe extern "C" fn slow_path($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: the program keeps the standard's rules for the routine.
                unsafe {
                    let $forward = (stringify!($name), move || forward($($argument),*));
                    $body
                }
            }

            static PROFILER: $crate::profiler::Profiler = $crate::profiler::Profiler::new();

            #[cold]
            #[inline(never)]
            unsafe extern "C" fn find_profiler($($argument: $type),*) -> std::ffi::c_int {
                type Routine = unsafe extern "C" fn($($type),*) -> std::ffi::c_int;
                let found = PROFILER.find(stringify!($name), &[concat!("P", stringify!($name))]);
                // SAFETY: a profiler's routine has the standard's signature.
                unsafe { found.map_or(slow_path as Routine, |address| std::mem::transmute::<usize, Routine>(address))($($argument),*) }
            }

            // A separate function leaves `plain` a single call to fall back on, so its fast path
            // keeps fewer arguments live in registers.
            #[inline(never)]
            unsafe extern "C" fn dispatch($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                unsafe { if PROFILER.is_absent() { slow_path($($argument),*) } else { find_profiler($($argument),*) } }
            }

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn plain($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                unsafe {
                    $(if PROFILER.is_absent() && $fast_path.is_some() { return 0; })?
                    dispatch($($argument),*)
                }
            }

            #[unsafe(export_name = concat!("P", stringify!($name)))]
            unsafe extern "C" fn profiled($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                unsafe {
                    $(if $fast_path.is_some() { return 0; })?
                    slow_path($($argument),*)
                }
            }
        };
    )*};
}

/// Like `routines!`, for routines that take a window. In the body, the window argument's name is
/// rebound to its `Win`, and `?` raises an error on that window. Calls on the host's own windows
/// are forwarded.
macro_rules! window_routines {
    ($($name:ident($($argument:ident: $type:ty),*) $([$fast_path:expr])? |$win:ident| $body:expr;)*) => {
        $crate::export::routines! {$(
            $name($($argument: $type),*)
            $([match $crate::win::WINDOWS.get_cached($win.masked()) { Some($win) => $fast_path, None => None }])?
            |routine| match $crate::win::WINDOWS.get($win.masked()) {
                Some($win) => $win.run(routine.0, #[inline(always)] || Ok($body)),
                None => routine.1(),
            };
        )*}
    };
}

pub(crate) use {routines, window_routines};
