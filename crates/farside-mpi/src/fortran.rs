//! `MPI_WIN_GET_ATTR`, the only window routine that the hosts' Fortran bindings do not pass to C.

use crate::abi::{Abi, Handle};
use crate::host::{host, stop};
use crate::loader::find_anywhere;
use crate::object::predefined;
use crate::profiler::Profiler;
use crate::win::WINDOWS;
use std::ffi::c_int;
use std::sync::OnceLock;

type GetAttr = unsafe extern "C" fn(*const c_int, *const c_int, *mut isize, *mut c_int, *mut c_int);

/// The value of a predefined attribute of one of our windows.
unsafe fn ours(win: c_int, key: c_int) -> Option<isize> {
    let host = host();
    // SAFETY: the caller has a live handle, and the routine has this signature.
    unsafe {
        let (handle, key) = match host.abi {
            // Its Fortran keys are one above C's.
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

/// Exports the routine under each name. One that has profiling names in brackets passes the call on to a profiler.
macro_rules! spellings {
    ($($name:ident $symbol:literal $([$($profiling_name:literal),*])?,)*) => {$(
        /// With `mpi_f08`, `error` may be null.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(win: *const c_int, key: *const c_int, value: *mut isize, is_set: *mut c_int, error: *mut c_int) {
            static THEIRS: OnceLock<usize> = OnceLock::new();
            let theirs = || find_anywhere($symbol).unwrap_or_else(|| stop(&"the MPI library's Fortran bindings are not loaded"));
            // SAFETY: Fortran passes each argument by reference, and the host's routine and a profiler's take the same.
            unsafe {
                let pass_to = |address| std::mem::transmute::<usize, GetAttr>(address)(win, key, value, is_set, error);
                $(
                    static PROFILER: Profiler = Profiler::new();
                    if let Some(address) = PROFILER.find(stringify!($name), &[$($profiling_name),*]) {
                        return pass_to(address);
                    }
                )?
                let Some(found) = ours(*win, *key) else { return pass_to(*THEIRS.get_or_init(theirs)) };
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
