//! The line of a compiled program, from its stack and its debug information.

use farside_core::api::lock;
use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::sync::Mutex;

/// Files with these prefixes are the library's, or an MPI library's Fortran bindings.
const LIBRARIES: [&str; 3] = ["libshmem.so", "libfarside_mpi.so", "libmpi"];

/// Functions with these prefixes are the library's, its inline forms, or a profiling tool's.
const OURS: [&str; 9] = [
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
    /// For each return address, its place, unless it is in the library.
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

/// A function of the program may be named like a routine. Where the library is shared, only real
/// routines have profiling twins.
fn is_ours(name: &str) -> bool {
    let has_twin = |name: &str| {
        // SAFETY: it only looks a name up.
        CString::new(format!("p{name}"))
            .is_ok_and(|twin| unsafe { !libc::dlsym(libc::RTLD_DEFAULT, twin.as_ptr()).is_null() })
    };
    let is_impostor = name.starts_with("shmem") && has_twin("shmem_init") && !has_twin(name);
    OURS.iter().any(|prefix| name.starts_with(prefix)) && !is_impostor
}

fn describe(address: *mut c_void) -> Option<&'static str> {
    let object = object_of(address);
    // Linked statically, the library is in the program's own file, and only names tell them apart.
    if object.as_ref().is_some_and(|(_, name)| LIBRARIES.iter().any(|ours| name.starts_with(ours)))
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

/// Where the file that holds `address` is loaded, and its name.
fn object_of(address: *mut c_void) -> Option<(usize, String)> {
    // SAFETY: all zeros is a valid description, which the call fills in. Its name lasts while the file
    // is loaded, and a function of that file is on the stack.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null()).then(|| {
            let path = std::ffi::CStr::from_ptr(info.dli_fname).to_string_lossy();
            (info.dli_fbase.addr(), path.rsplit('/').next().unwrap_or_default().to_owned())
        })
    }
}
