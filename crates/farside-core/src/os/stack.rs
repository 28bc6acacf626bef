//! Running a call on a spare stack, if the calling thread's own is too small.
//!
//! A thread may have as little as 16 KiB of stack, of which the C library takes about half. On-node
//! operations fit in the rest. UCX, PMIx, MPI libraries, the CUDA driver and the reader of debug
//! information do not, so any call that may reach them goes through [`with_enough_stack`]. A thread with an
//! ordinary stack never switches.

use super::cancellation::Uncancellable;
use super::mapping::Mapping;
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Range;
use std::ptr::null_mut;

/// A call stays on its thread's own stack if this many bytes of that stack are free.
const MIN_FREE: usize = 256 << 10;
/// The size of a spare stack. Untouched pages take no memory.
const SPARE_SIZE: usize = 1 << 20;
/// The size of the inaccessible part at a spare stack's low end.
const GUARD_SIZE: usize = 64 << 10;

thread_local! {
    /// The lowest and the highest stack pointer at which enough stack is free. `None` until the
    /// thread has measured its stack.
    static SAFE_POINTERS: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
    /// The thread's spare stack. A call takes the stack out of here while it runs on it, so that
    /// `exit`, which destroys thread-local variables, cannot unmap a stack that is in use.
    static IDLE_STACK: Cell<Option<SpareStack>> = const { Cell::new(None) };
}

struct SpareStack(Mapping);

impl SpareStack {
    fn map() -> Option<Self> {
        let pages = Mapping::private(SPARE_SIZE).ok()?;
        // SAFETY: the mapping is new, and is only ever used as a stack.
        unsafe { pages.forbid_access(0..GUARD_SIZE) }.ok()?;
        Some(Self(pages))
    }
}

/// Whether enough of the current stack is free. The bounds of a user-level thread's stack are
/// unknown, so such a stack counts as too small.
#[inline(always)]
pub fn has_enough_stack() -> bool {
    let marker = 0u8;
    let (low, high) = SAFE_POINTERS.get().unwrap_or_else(measure);
    (low..=high).contains(&(&raw const marker).addr())
}

/// Sets [`SAFE_POINTERS`]. If the system does not give the stack's bounds, the stack is assumed to
/// be large.
#[cold]
#[inline(never)]
fn measure() -> (usize, usize) {
    let pointers = bounds().map_or((0, usize::MAX), |stack| (stack.start + MIN_FREE, stack.end));
    SAFE_POINTERS.set(Some(pointers));
    pointers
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

/// A closure with its type erased. With a trait object, each of the library's thousands of routines
/// would need a vtable that the loader has to relocate.
type ErasedClosure = unsafe extern "C" fn(*mut c_void);

/// Runs `work` on this thread, with at least 256 KiB of stack if the system has the memory.
#[inline(always)]
pub fn with_enough_stack<T, F: FnOnce() -> T>(work: F) -> T {
    unsafe extern "C" fn enter<T, F: FnOnce() -> T>(slot: *mut c_void) {
        // SAFETY: `slot` is the variable of that name below, whose closure is taken only here,
        // once.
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

/// Calls `entry(slot)` once, on the spare stack if the current stack is too small.
///
/// # Safety
/// Calling `entry(slot)` is sound.
#[inline(never)]
unsafe fn dispatch(slot: *mut c_void, entry: ErasedClosure) {
    if has_enough_stack() {
        // SAFETY: the caller's promise.
        return unsafe { entry(slot) };
    }
    let own = SAFE_POINTERS.get();
    // In a thread that is exiting, `IDLE_STACK` may have been destroyed already.
    let spare = IDLE_STACK.try_with(Cell::take).ok().flatten().or_else(SpareStack::map);
    if let Some(spare) = spare {
        SAFE_POINTERS
            .set(Some((spare.0.start() + GUARD_SIZE + MIN_FREE, spare.0.start() + SPARE_SIZE)));
        // SAFETY: the caller's promise. The stack is mapped, aligned to a page, and used by this
        // call alone.
        unsafe { call_on(slot, entry, spare.0.start() + SPARE_SIZE) };
        let _ = IDLE_STACK.try_with(|idle| idle.set(Some(spare)));
    } else {
        SAFE_POINTERS.set(Some((0, usize::MAX)));
        // SAFETY: the caller's promise.
        unsafe { entry(slot) };
    }
    SAFE_POINTERS.set(own);
}

/// Calls `entry(slot)` on the stack that ends at `top`. The unwind directives lead back to the
/// thread's own stack, where the checker and debuggers look for the program's line.
///
/// # Safety
/// Calling `entry(slot)` is sound, and `top` is the aligned end of an unused stack.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
unsafe extern "C" fn call_on(slot: *mut c_void, entry: ErasedClosure, top: usize) {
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

/// # Safety
/// As on x86-64.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
unsafe extern "C" fn call_on(slot: *mut c_void, entry: ErasedClosure, top: usize) {
    std::arch::naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        ".cfi_def_cfa_register sp",
        "ldp x29, x30, [sp], 16",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    );
}

/// Other processors stay on the thread's stack.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
unsafe fn call_on(slot: *mut c_void, entry: ErasedClosure, _top: usize) {
    // SAFETY: the caller's promise.
    unsafe { entry(slot) }
}
