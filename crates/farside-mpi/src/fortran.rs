//! `MPI_WIN_GET_ATTR`, the only window routine that the hosts' Fortran bindings do not pass to C.

use crate::abi::{Abi, Handle};
use crate::host::{exit_with, host};
use crate::loader::find_anywhere;
use crate::object::predefined;
use crate::profiler::Profiler;
use crate::win::WINDOWS;
use std::ffi::c_int;
use std::sync::OnceLock;

type GetAttr = unsafe extern "C" fn(*const c_int, *const c_int, *mut isize, *mut c_int, *mut c_int);

/// The value of the predefined attribute `key`, or `None` if the key is not predefined or Farside
/// does not manage the window.
unsafe fn predefined_value(win: c_int, key: c_int) -> Option<isize> {
    let host = host();
    // SAFETY: the caller has a live handle, and the routine has this signature.
    unsafe {
        let (handle, key) = match host.abi {
            // MPICH's Fortran keys are one greater than its C keys.
            Abi::Mpich => (Handle(win as u32 as usize), key.wrapping_sub(1) | 1),
            abi => {
                let convert = host.routine(if abi == Abi::OpenMpi {
                    c"PMPI_Win_f2c"
                } else {
                    c"PMPI_Win_fromint"
                })?;
                (
                    std::mem::transmute::<usize, unsafe extern "C" fn(c_int) -> Handle>(convert)(
                        win,
                    ),
                    key,
                )
            }
        };
        Some(predefined(WINDOWS.get(handle)?, key)?.1)
    }
}

/// Exports the routine under each of its Fortran symbol names. A name that is followed by profiling
/// names in brackets passes the call on to a profiler, if there is one.
macro_rules! spellings {
    ($($name:ident $symbol:literal $([$($profiling_name:literal),*])?,)*) => {$(
        /// With `mpi_f08`, `error` may be null.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(win: *const c_int, key: *const c_int, value: *mut isize, is_set: *mut c_int, error: *mut c_int) {
            static HOST_ROUTINE: OnceLock<usize> = OnceLock::new();
            let find_host_routine = || find_anywhere($symbol).unwrap_or_else(|| exit_with(&"the MPI library's Fortran bindings are not loaded"));
            // SAFETY: Fortran passes each argument by reference, and the host's routine and a
            // profiler's take the same.
            unsafe {
                let pass_to = |address| std::mem::transmute::<usize, GetAttr>(address)(win, key, value, is_set, error);
                $(
                    static PROFILER: Profiler = Profiler::new();
                    if let Some(address) = PROFILER.find(stringify!($name), &[$($profiling_name),*]) {
                        return pass_to(address);
                    }
                )?
                let Some(found) = predefined_value(*win, *key) else { return pass_to(*HOST_ROUTINE.get_or_init(find_host_routine)) };
                (*value, *is_set) = (found, 1);
                if let Some(error) = error.as_mut() {
                    *error = 0;
                }
            }
        }
    )*};
}

spellings! {
    mpi_win_get_attr_ c"mpi_win_get_attr_" ["pmpi_win_get_attr_"],
    pmpi_win_get_attr_ c"pmpi_win_get_attr_",
    mpi_win_get_attr_f08_ c"mpi_win_get_attr_f08_" ["pmpi_win_get_attr_f08_", "pmpir_win_get_attr_f08_"],
    pmpi_win_get_attr_f08_ c"pmpi_win_get_attr_f08_",
    pmpir_win_get_attr_f08_ c"pmpir_win_get_attr_f08_",
}
