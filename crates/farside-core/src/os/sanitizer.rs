//! Keeping the library's own work out of the reports of a program that is built with a sanitizer.
//!
//! The library and UCX are not instrumented. ThreadSanitizer still sees their calls of `malloc` and
//! `memcpy`, but not the locks that order those calls, and would report races. LeakSanitizer would
//! report what UCX never frees. The checker's recorder would take UCX's locks for the program's.

use super::instrumentation::recorder;
use super::weak::weak;
use std::marker::PhantomData;

weak! {
    static IGNORE_RACES: extern "C" fn() = "__tsan_ignore_thread_begin";
    static FIND_RACES: extern "C" fn() = "__tsan_ignore_thread_end";
    static IGNORE_LEAKS: extern "C" fn() = "__lsan_disable";
    static FIND_LEAKS: extern "C" fn() = "__lsan_enable";
}

/// Whether the program is built with ThreadSanitizer.
pub fn has_thread_sanitizer() -> bool {
    IGNORE_RACES.is_some()
}

/// While this guard exists, the sanitizers ignore the thread.
pub struct Unsanitized(PhantomData<*const ()>);

impl Unsanitized {
    /// Makes the sanitizers ignore this thread. Guards may nest.
    #[inline(always)]
    pub fn begin() -> Self {
        if let Some(ignore) = IGNORE_RACES.or(IGNORE_LEAKS) {
            ignore();
        }
        if let Some(recorder) = recorder() {
            (recorder.begin_ignoring)();
        }
        Self(PhantomData)
    }
}

impl Drop for Unsanitized {
    #[inline(always)]
    fn drop(&mut self) {
        // A program cannot have both sanitizers.
        if let Some(resume) = FIND_RACES.or(FIND_LEAKS) {
            resume();
        }
        if let Some(recorder) = recorder() {
            (recorder.end_ignoring)();
        }
    }
}
