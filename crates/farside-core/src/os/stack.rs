//! Running a call on a spare stack, if the calling thread's own is too small.
//!
//! A thread may have as little as 16 KiB, of which the C library takes about half. The paths within a node
//! fit that. UCX, PMIx, MPI libraries, the CUDA driver and the reader of debug information do not, so whatever may reach
//! them goes through [`with_room`]. A thread with an ordinary stack never switches.

use super::cancellation::Uncancellable;
use super::mapping::Mapping;
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Range;
use std::ptr::null_mut;

/// A call stays on its thread's stack if this much of that is free.
const ROOM: usize = 256 << 10;
/// The size of a spare stack, and of the inaccessible part at its low end. Untouched pages take no memory.
const SPARE: usize = 1 << 20;
const GUARD: usize = 64 << 10;

thread_local! {
    /// The lowest and the highest stack pointer at which a call has room, once that is known.
    static ROOMY: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
    /// The thread's spare stack, while it is not in use. So `exit` cannot unmap the stack that it runs on.
    static IDLE: Cell<Option<Spare>> = const { Cell::new(None) };
}

struct Spare(Mapping);

impl Spare {
    fn map() -> Option<Self> {
        let pages = Mapping::private(SPARE).ok()?;
        // SAFETY: the mapping is new, and is only ever used as a stack.
        unsafe { pages.forbid_access(0..GUARD) }.ok()?;
        Some(Self(pages))
    }
}

/// Whether a call can run where this thread is. A user-level thread's stack has no known bounds, and so no room.
#[inline(always)]
pub fn has_room() -> bool {
    let (marker, (low, high)) = (0u8, ROOMY.get().unwrap_or_else(measure));
    (low..=high).contains(&(&raw const marker).addr())
}

/// If the system does not give the bounds, the stack is taken to be large.
#[cold]
#[inline(never)]
fn measure() -> (usize, usize) {
    let roomy = bounds().map_or((0, usize::MAX), |stack| (stack.start + ROOM, stack.end));
    ROOMY.set(Some(roomy));
    roomy
}

/// The addresses of the calling thread's own stack, if the system gives them.
pub fn bounds() -> Option<Range<usize>> {
    let _uncancellable = Uncancellable::begin();
    let (mut attributes, mut start, mut len) = (MaybeUninit::uninit(), null_mut(), 0);
    // SAFETY: the attributes are read and destroyed only if the first call has filled them in.
    unsafe {
        (libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0).then(|| {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            start.addr()..start.addr() + len
        })
    }
}

/// A closure with its type erased. A trait object would give each of thousands of routines a table to relocate.
type Entry = unsafe extern "C" fn(*mut c_void);

/// Runs `work` on this thread, with at least 256 KiB of stack if the system has the memory.
#[inline(always)]
pub fn with_room<T, F: FnOnce() -> T>(work: F) -> T {
    unsafe extern "C" fn enter<T, F: FnOnce() -> T>(slot: *mut c_void) {
        // SAFETY: it is the slot below, whose closure is taken only here, once.
        unsafe {
            let (work, result) = &mut *slot.cast::<(ManuallyDrop<F>, MaybeUninit<T>)>();
            result.write(ManuallyDrop::take(work)());
        }
    }
    let mut slot = (ManuallyDrop::new(work), MaybeUninit::<T>::uninit());
    // SAFETY: `enter` gets the slot that it expects, and has filled in the result when it returns.
    unsafe {
        dispatch((&raw mut slot).cast(), enter::<T, F>);
        slot.1.assume_init()
    }
}

/// Calls `entry(slot)` once.
///
/// # Safety
/// That call is sound.
#[inline(never)]
unsafe fn dispatch(slot: *mut c_void, entry: Entry) {
    if has_room() {
        // SAFETY: the caller's promise.
        return unsafe { entry(slot) };
    }
    // A thread that is exiting may have lost its variable already.
    let (own, spare) = (ROOMY.get(), IDLE.try_with(Cell::take).ok().flatten().or_else(Spare::map));
    if let Some(spare) = spare {
        ROOMY.set(Some((spare.0.start() + GUARD + ROOM, spare.0.start() + SPARE)));
        // SAFETY: the caller's promise. The stack is mapped, aligned to a page, and this call's alone.
        unsafe { call_on(slot, entry, spare.0.start() + SPARE) };
        let _ = IDLE.try_with(|idle| idle.set(Some(spare)));
    } else {
        ROOMY.set(Some((0, usize::MAX)));
        // SAFETY: the caller's promise.
        unsafe { entry(slot) };
    }
    ROOMY.set(own);
}

/// Calls `entry(slot)` on the stack that ends at `top`. The unwind directives lead back to the thread's own
/// stack, where the checker and debuggers look for the program's line.
///
/// # Safety
/// That call is sound, and `top` is the aligned end of an unused stack.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn call_on(slot: *mut c_void, entry: Entry, top: usize) {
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
    );
}

/// Other processors stay on the thread's stack. On AArch64 and POWER, glibc gives that at least 128 KiB.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn call_on(slot: *mut c_void, entry: Entry, _top: usize) {
    // SAFETY: the caller's promise.
    unsafe { entry(slot) }
}
