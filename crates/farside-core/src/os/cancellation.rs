//! Choosing where `pthread_cancel` may end a thread that is inside the library.
//!
//! Most system calls are cancellation points. A thread that was cancelled in a system call of ours
//! or of UCX's would never release its locks, or would abandon a buffer that a peer is about to
//! fill. So the library disables cancellation around those calls, and acts on a pending request
//! only where the thread holds nothing.

use std::ffi::c_int;
use std::marker::PhantomData;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
    fn pthread_testcancel();
}

fn set_state(state: c_int) -> c_int {
    let mut before = 0;
    // SAFETY: the call only fills in `before`.
    unsafe { pthread_setcancelstate(state, &mut before) };
    before
}

/// While this guard exists, a request to cancel the thread stays pending.
pub struct Uncancellable {
    before: c_int,
    thread: PhantomData<*const ()>,
}

impl Uncancellable {
    /// Disables cancellation. Guards may nest.
    #[inline]
    pub fn begin() -> Self {
        Self { before: set_state(PTHREAD_CANCEL_DISABLE), thread: PhantomData }
    }

    /// Acts as a cancellation [`point`], unless cancellation was already disabled when the guard
    /// was made.
    ///
    /// # Safety
    /// As for [`point`].
    pub unsafe fn point(&self) {
        set_state(self.before);
        // SAFETY: the caller's promise.
        unsafe { point() };
        set_state(PTHREAD_CANCEL_DISABLE);
    }
}

impl Drop for Uncancellable {
    #[inline]
    fn drop(&mut self) {
        set_state(self.before);
    }
}

/// Ends this thread if it has been cancelled.
///
/// # Safety
/// No frame between this call and the program's own code holds a lock, or anything else whose
/// destructor must run.
#[inline]
pub unsafe fn point() {
    // SAFETY: the caller's promise.
    unsafe { pthread_testcancel() };
}
