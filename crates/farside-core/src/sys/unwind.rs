//! Looking at the calling thread's stack.

use std::ffi::{c_int, c_void};

type Visitor = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: Visitor, argument: *mut c_void) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, was_interrupted: *mut c_int) -> *const c_void;
}

/// Where the library or the executable that holds `code` is loaded. It is null in a statically linked program.
fn object_of(code: *const c_void) -> *mut c_void {
    // SAFETY: zeros are a valid `Dl_info`, and the call only fills it in.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(code, &mut info);
        info.dli_fbase
    }
}

/// Whether this thread is in a signal handler that has interrupted a call of the library, so that the call may
/// still hold locks. Where the library is linked into the executable, any handler counts.
pub fn has_interrupted_library() -> bool {
    #[derive(Default)]
    struct Search {
        is_below_handler: bool,
        has_found: bool,
    }
    unsafe extern "C" fn visit(frame: *mut c_void, search: *mut c_void) -> c_int {
        let mut was_interrupted = 0;
        // SAFETY: the unwinder passes a valid frame, and `search` is the variable below.
        let (code, search) = unsafe {
            (_Unwind_GetIPInfo(frame, &mut was_interrupted), &mut *search.cast::<Search>())
        };
        search.is_below_handler |= was_interrupted != 0;
        search.has_found |=
            search.is_below_handler && object_of(code) == object_of(visit as *const c_void);
        0
    }
    let mut search = Search::default();
    // SAFETY: the callback uses `search` only during the call.
    unsafe { _Unwind_Backtrace(visit, (&raw mut search).cast()) };
    search.has_found
}
