//! Exporting routines.
//!
//! Each has its profiling name too. Fortran bindings and profiling tools call that one, and must not take
//! one of our windows to the host. Only the plain name passes a call on to a profiler.

use crate::host::host;
use std::any::Any;
use std::ffi::{CString, c_int};

/// The host's form of a routine.
pub enum Twin {
    Same(usize),
    /// It lacks the form with large counts. A program that finds routines by name takes ours for a sign
    /// that it has one, so this is the form with `int`s.
    Narrow(usize),
    Missing,
}

impl Twin {
    pub fn of(name: &str) -> Self {
        let find = |name| host().routine(&CString::new(format!("P{name}")).ok()?);
        let narrow = || find(name.strip_suffix("_c")?).map(Self::Narrow);
        find(name).map(Self::Same).or_else(narrow).unwrap_or(Self::Missing)
    }

    /// What to call with these arguments, or else an error code. Each `i64` is a large count.
    ///
    /// # Safety
    /// A pointer to one is null, or has room for it.
    pub unsafe fn address(&self, arguments: &[&dyn Any]) -> Result<usize, c_int> {
        let address = match *self {
            Self::Same(address) => return Ok(address),
            Self::Narrow(address) => address,
            Self::Missing => return Err(host().mpi.ERR_WIN),
        };
        for result in arguments.iter().filter_map(|any| any.downcast_ref::<*mut i64>()) {
            // SAFETY: the caller's promise. The host then writes only the low half.
            unsafe { result.as_mut() }.into_iter().for_each(|result| *result = 0);
        }
        let mut counts = arguments.iter().filter_map(|any| any.downcast_ref::<i64>());
        counts
            .all(|&count| c_int::try_from(count).is_ok())
            .then_some(address)
            .ok_or(host().mpi.ERR_COUNT)
    }
}

/// Exports routines with these bodies. Each gets its routine's name, and a function that hands the call
/// to the host. What stands in brackets is tried first, with no frame, and is `Some` if it has done the call.
macro_rules! routines {
    ($($name:ident($($argument:ident: $type:ty),*) $([$quick:expr])? |$forward:ident| $body:expr;)*) => {$(
        const _: () = {
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn forward($($argument: $type),*) -> std::ffi::c_int {
                static TWIN: std::sync::OnceLock<$crate::export::Twin> = std::sync::OnceLock::new();
                let twin = TWIN.get_or_init(|| $crate::export::Twin::of(stringify!($name)));
                // SAFETY: the host's routine of this name has this signature, or one that is passed alike.
                unsafe {
                    twin.address(&[$(&$argument),*]).map_or_else(|code| code, |address| {
                        std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> std::ffi::c_int>(address)($($argument),*)
                    })
                }
            }

            #[inline(never)]
            unsafe extern "C" fn whole($($argument: $type),*) -> std::ffi::c_int {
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
                unsafe { found.map_or(whole as Routine, |address| std::mem::transmute::<usize, Routine>(address))($($argument),*) }
            }

            // With one way out, the quick attempt keeps fewer arguments in registers.
            #[inline(never)]
            unsafe extern "C" fn dispatch($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                unsafe { if PROFILER.is_absent() { whole($($argument),*) } else { find_profiler($($argument),*) } }
            }

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn plain($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                unsafe {
                    $(if PROFILER.is_absent() && $quick.is_some() { return 0; })?
                    dispatch($($argument),*)
                }
            }

            #[unsafe(export_name = concat!("P", stringify!($name)))]
            unsafe extern "C" fn profiled($($argument: $type),*) -> std::ffi::c_int {
                // SAFETY: as above.
                unsafe {
                    $(if $quick.is_some() { return 0; })?
                    whole($($argument),*)
                }
            }
        };
    )*};
}

/// The same for routines on a window. The body has it under the name of its argument, and may fail.
macro_rules! window_routines {
    ($($name:ident($($argument:ident: $type:ty),*) $([$quick:expr])? |$win:ident| $body:expr;)*) => {
        $crate::export::routines! {$(
            $name($($argument: $type),*)
            $([match $crate::win::WINDOWS.quick($win.clean()) { Some($win) => $quick, None => None }])?
            |routine| match $crate::win::WINDOWS.get($win.clean()) {
                Some($win) => $win.run(routine.0, #[inline(always)] || Ok($body)),
                None => routine.1(),
            };
        )*}
    };
}

pub(crate) use {routines, window_routines};
