//! Running deep calls on a spare stack, for a thread whose own stack is small.
//!
//! A program may give a thread as little as 16 KiB. That is too little for UCX to connect to a peer, for the
//! checker to read debug information, and often for the host's collectives. The libraries' thread-local variables
//! come out of it too, and under Open MPI 5 they leave too little even for a compare-and-swap.

use farside_core::sys::mapping::{Mapping, page_size};
use std::cell::OnceCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;

/// A thread with less room than this gets a spare stack of the second length. Pages cost only once touched.
const ENOUGH: usize = 128 << 10;
const SPARE: usize = 1 << 20;

struct Stacks {
    /// The addresses of the thread's own stack at which it has too little room left.
    shallow: Range<usize>,
    spare: OnceCell<Option<Mapping>>,
}

thread_local! {
    static STACKS: Stacks = {
        let own = own_stack();
        Stacks { shallow: own.start..own.end.min(own.start + ENOUGH), spare: OnceCell::new() }
    };
}

/// The addresses of this thread's stack, or none if the system does not say.
fn own_stack() -> Range<usize> {
    let (mut start, mut len, mut attributes) = (std::ptr::null_mut(), 0, MaybeUninit::uninit());
    // SAFETY: the attributes are used only if they have been filled in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    start.addr()..start.addr() + len
}

/// The top of this thread's spare stack, if the thread is short of room. One that is on any stack but its
/// own, such as the spare or a coroutine's, stays there.
#[inline(never)]
fn spare_if_needed() -> Option<usize> {
    let guarded = || {
        Mapping::private(SPARE).ok().filter(|pages| pages.protect(0..page_size(), false).is_ok())
    };
    let top = |stacks: &Stacks| {
        let here = (&raw const stacks).addr();
        let spare = stacks.shallow.contains(&here).then(|| stacks.spare.get_or_init(guarded))?;
        Some(spare.as_ref()?.start() + SPARE)
    };
    STACKS.try_with(top).ok()?
}

/// Runs `work` with room for deep calls.
#[inline]
pub fn with_room<T>(work: impl FnOnce() -> T) -> T {
    unsafe extern "C" fn start(work: *mut c_void) {
        // SAFETY: it is the reference below.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() }
    }
    let (mut work, mut result) = (Some(work), None);
    let mut run: &mut dyn FnMut() = &mut || result = work.take().map(|work| work());
    match spare_if_needed() {
        // SAFETY: the spare stack lasts as long as this thread, which is not on it. A panic aborts in `start`.
        Some(top) => unsafe { call_on_stack((&raw mut run).cast(), start, top) },
        None => run(),
    }
    result.expect("the work has run")
}

type Start = unsafe extern "C" fn(*mut c_void);

/// Calls `start(argument)` with `top` as the stack pointer. The frame pointer keeps the old one, and the
/// unwind table says so, so that the checker and debuggers still find the program's frames.
///
/// # Safety
/// `top` is the aligned end of memory that nothing else uses.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn call_on_stack(argument: *mut c_void, start: Start, top: usize) {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}

/// Other processors stay on the thread's stack. On AArch64 and POWER, glibc gives that at least 128 KiB.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn call_on_stack(argument: *mut c_void, start: Start, _top: usize) {
    // SAFETY: the caller's promise.
    unsafe { start(argument) }
}
