//! Finds a compiled program's call site from its stack and its debug information.

use farside_core::api::lock;
use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::sync::Mutex;

/// Frames in shared objects with these prefixes are skipped. They are Farside's, or an MPI
/// library's Fortran bindings.
const LIBRARY_PREFIXES: [&str; 3] = ["libshmem.so", "libfarside_mpi.so", "libmpi"];

/// Frames of functions with these prefixes are skipped. They are Farside's, including its inline
/// routines, or a profiling tool's.
const FUNCTION_PREFIXES: [&str; 9] = [
    "shmem",
    "pshmem",
    "farside",
    "<shmem",
    "<farside",
    "backtrace::",
    "core::",
    "<core::",
    "std::",
];

/// The file and the line of the call, or its function if the program was built without `-g`.
pub fn place() -> &'static str {
    /// The call site of each return address seen so far, or `None` if the address is inside
    /// Farside.
    static KNOWN: Mutex<BTreeMap<usize, Option<&str>>> = Mutex::new(BTreeMap::new());
    let mut found = None;
    // SAFETY: on Linux the unwinder needs no lock.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            found = *lock(&KNOWN).entry(frame.ip().addr()).or_insert_with(|| describe(frame.ip()));
            found.is_none()
        });
    }
    found.unwrap_or_default()
}

/// Whether the function `name` belongs to Farside. A program may give its own function a name that
/// starts with `shmem`. When Farside is a shared library, its real routines can be told apart by
/// their `pshmem` aliases.
fn is_ours(name: &str) -> bool {
    let has_profiling_alias = |name: &str| {
        // SAFETY: it only looks a name up.
        CString::new(format!("p{name}")).is_ok_and(|alias| unsafe {
            !libc::dlsym(libc::RTLD_DEFAULT, alias.as_ptr()).is_null()
        })
    };
    let is_programs_own = name.starts_with("shmem")
        && has_profiling_alias("shmem_init")
        && !has_profiling_alias(name);
    FUNCTION_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !is_programs_own
}

fn describe(address: *mut c_void) -> Option<&'static str> {
    let object = object_of(address);
    // When Farside is linked statically this test misses it, and the function names below decide.
    if object
        .as_ref()
        .is_some_and(|(_, name)| LIBRARY_PREFIXES.iter().any(|ours| name.starts_with(ours)))
    {
        return None;
    }
    let (mut place, mut is_named) = (None, false);
    backtrace::resolve(address, |symbol| {
        let name = symbol.name().map(|name| format!("{name:#}")).unwrap_or_default();
        is_named = true;
        if place.is_none() && !is_ours(&name) {
            place = Some(match symbol.filename().zip(symbol.lineno()) {
                Some((file, line)) => super::line(file, line),
                None => format!("{name}() (build with -g for lines)"),
            });
        }
    });
    let bare = || {
        object
            .map(|(base, name)| format!("{name}+{:#x}", address.addr() - base))
            .unwrap_or_default()
    };
    Some((if is_named { place? } else { bare() }).leak())
}

/// The load address and file name of the shared object that holds `address`.
fn object_of(address: *mut c_void) -> Option<(usize, String)> {
    // SAFETY: all zeros is a valid `Dl_info`, which the call fills in. The file name is valid while
    // the object is loaded, and one of the object's functions is on the stack.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null()).then(|| {
            let path = std::ffi::CStr::from_ptr(info.dli_fname).to_string_lossy();
            (info.dli_fbase.addr(), path.rsplit('/').next().unwrap_or_default().to_owned())
        })
    }
}
