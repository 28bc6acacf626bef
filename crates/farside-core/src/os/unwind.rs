//! Finding out, from the calling thread's stack, whether a signal handler is running.

use std::ffi::{c_int, c_void};

type Visitor = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit_frame: Visitor, argument: *mut c_void) -> c_int;
    fn _Unwind_GetIPInfo(frame: *mut c_void, was_interrupted: *mut c_int) -> *const c_void;
}

/// The load address of the shared library or executable that holds `code`. It is null in a
/// statically linked program.
fn object_of(code: *const c_void) -> *mut c_void {
    // SAFETY: zeros are a valid `Dl_info`, and the call only fills it in.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(code, &mut info);
        info.dli_fbase
    }
}

/// The code that a signal handler has interrupted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interrupted {
    /// The program's own code.
    Program,
    /// A call of this library, which may still hold locks. If the library is linked into the
    /// executable, its code cannot be told from the program's, so all code counts as the library's.
    Library,
}

/// What has been interrupted, if this thread is in a signal handler.
pub fn interrupted() -> Option<Interrupted> {
    unsafe extern "C" fn visit_frame(frame: *mut c_void, found: *mut c_void) -> c_int {
        let mut was_interrupted = 0;
        // SAFETY: the unwinder passes a valid frame, and `found` is the variable below.
        let (code, found) = unsafe {
            (
                _Unwind_GetIPInfo(frame, &mut was_interrupted),
                &mut *found.cast::<Option<Interrupted>>(),
            )
        };
        if was_interrupted != 0 {
            found.get_or_insert(Interrupted::Program);
        }
        if found.is_some() && object_of(code) == object_of(visit_frame as *const c_void) {
            *found = Some(Interrupted::Library);
        }
        0
    }
    let mut found: Option<Interrupted> = None;
    // SAFETY: the callback uses `found` only during the call.
    unsafe { _Unwind_Backtrace(visit_frame, (&raw mut found).cast()) };
    found
}
