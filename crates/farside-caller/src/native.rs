//! Finds a compiled program's call site from its stack and its debug information.

use crate::machine_code::tail_calls;
use farside_core::api::lock;
use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::sync::Mutex;

/// Frames in shared objects with these prefixes are skipped. They are Farside's, or an MPI
/// library's Fortran bindings.
const LIBRARY_PREFIXES: [&str; 3] = ["libshmem.so", "libfarside_", "libmpi"];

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

/// The file and the line of the call of `routine`, or its function if the program was built without `-g`.
pub fn place(routine: &'static str) -> &'static str {
    /// For each return address seen so far and each routine: the call site, or `None` if the address is inside
    /// Farside.
    static KNOWN: Mutex<BTreeMap<(usize, usize), Option<&str>>> = Mutex::new(BTreeMap::new());
    let mut found = None;
    // SAFETY: on Linux the unwinder needs no lock.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            let key = (frame.ip().addr(), routine.as_ptr().addr());
            found = *lock(&KNOWN).entry(key).or_insert_with(|| describe_call(frame.ip(), routine));
            found.is_none()
        });
    }
    found.unwrap_or_default()
}

/// Like [`place`], for the call that returns to `address`.
pub fn place_of(address: usize) -> &'static str {
    static KNOWN: Mutex<BTreeMap<usize, &str>> = Mutex::new(BTreeMap::new());
    let describe =
        || describe(std::ptr::without_provenance_mut(address), false).unwrap_or_default();
    lock(&KNOWN).entry(address).or_insert_with(describe)
}

/// The outermost routine of Farside that this thread is in, and the place of its call.
pub fn current_call() -> (Option<String>, String) {
    let (mut routine, mut place, mut has_left) = (None::<String>, "", false);
    // SAFETY: as above.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            // A signal handler's frames, which come first, include the C library's trampoline.
            if object_of(frame.ip())
                .is_some_and(|(_, name)| name.starts_with("libc.so") || name.contains("vdso"))
            {
                return !has_left;
            }
            let found = describe_call(frame.ip(), routine.as_deref().unwrap_or_default());
            (place, has_left) = (found.unwrap_or_default(), found.is_some());
            backtrace::resolve(frame.ip(), |symbol| {
                let name = symbol.name().and_then(|name| name.as_str()).unwrap_or_default();
                let name = name.strip_prefix(['p', 'P']).unwrap_or(name);
                if !has_left && (name.starts_with("shmem") || name.starts_with("MPI")) {
                    routine = Some(name.into());
                }
            });
            !has_left
        });
    }
    (routine, place.into())
}

/// The address of the function `name`, or 0.
fn address_of(name: &str) -> usize {
    // SAFETY: it only looks a name up.
    CString::new(name)
        .map_or(0, |name| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).addr() })
}

/// Like [`describe`], for the frame that has called `routine`. A function that ends in a tail call has left no frame, so its jumps are described instead.
fn describe_call(address: *mut c_void, routine: &str) -> Option<&'static str> {
    /// The most jumps that are listed.
    const LISTED: usize = 3;
    let place = describe(address, true)?;
    let jumps = Some(address_of(routine))
        .filter(|&routine| routine != 0)
        .map(|routine| tail_calls(address.addr(), routine));
    let mut places: Vec<_> = jumps.into_iter().flatten().map(place_of).collect();
    places.sort_unstable();
    places.dedup();
    Some(match places[..] {
        [only] => only,
        _ if (2..=LISTED).contains(&places.len()) => places.join(" or ").leak(),
        _ => place,
    })
}

/// Whether the function `name` belongs to Farside. A program may give its own function a name that
/// starts with `shmem`. When Farside is a shared library, its real routines can be told apart by
/// their `pshmem` aliases.
fn is_ours(name: &str) -> bool {
    let has_profiling_alias = |name: &str| address_of(&format!("p{name}")) != 0;
    let is_programs_own = name.starts_with("shmem")
        && has_profiling_alias("shmem_init")
        && !has_profiling_alias(name);
    FUNCTION_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && !is_programs_own
}

/// The place of the call that returns to `address`. If it `may_be_ours`, the result is `None` for a place inside Farside.
fn describe(address: *mut c_void, may_be_ours: bool) -> Option<&'static str> {
    let object = object_of(address);
    // When Farside is linked statically this test misses it, and the function names below decide.
    if object
        .as_ref()
        .is_some_and(|(_, name)| LIBRARY_PREFIXES.iter().any(|ours| name.starts_with(ours)))
    {
        return None;
    }
    let (mut place, mut is_named, mut is_in_header) = (None, false, false);
    backtrace::resolve(address, |symbol| {
        let name = symbol.name().map(|name| format!("{name:#}")).unwrap_or_default();
        is_named = true;
        let is_header = symbol.filename().is_some_and(|file| file.starts_with("/usr/include"));
        // The names come from the innermost inlined function outwards. One from a system header, such as a vector's, says little.
        if (place.is_none() || is_in_header) && !(may_be_ours && is_ours(&name)) {
            is_in_header = is_header;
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
