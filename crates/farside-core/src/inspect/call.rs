//! Tracks the library call that each thread is in, and what that call waits for.

use super::Inspector;
use super::trace::CurrentCall;
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::Offset;
use crate::os::instrumentation::recorder;
use crate::pe::Pe;
use crate::progress::waiter::WaitObserver;
use crate::site::Site;
use std::cell::Cell;
use std::time::Duration;

/// Words that a call waits for, or tests.
#[derive(Clone, Copy)]
pub struct WatchedWords {
    /// The PE that owns the words.
    pub pe: Pe,
    /// The symmetric offset of the first word.
    pub offset: Offset,
    /// The total length in bytes.
    pub len: usize,
    /// The size of one word in bytes.
    pub element: usize,
}

/// Up to eight bytes, as an unsigned number.
pub(super) fn word_value(word: Bytes<Read>) -> u64 {
    let mut bytes = [0; 8];
    Bytes::of_mut(&mut bytes).part(0, word.len()).copy_from(word);
    u64::from_le_bytes(bytes)
}

/// What a thread's call waits for.
#[derive(Clone, Copy, Default)]
struct WaitState {
    watches: [Option<WatchedWords>; 2],
    /// The address and the length of watched words that are in a registered buffer.
    registered: Option<(usize, usize)>,
    /// The comparison's operator, and the value compared with, which has the type of the first
    /// watched words.
    condition: Option<(&'static str, u64)>,
}

thread_local! {
    static WAIT_STATE: Cell<Option<WaitState>> = const { Cell::new(None) };
    static IS_IN_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

fn edit_wait_state(change: impl FnOnce(&mut WaitState)) {
    if Site::current().is_none() {
        return;
    }
    let mut state = WAIT_STATE.get().unwrap_or_default();
    change(&mut state);
    WAIT_STATE.set(Some(state));
}

/// Whether this thread is taking a step of a plan or of a nonblocking collective. A plan's bounds were checked long ago, when
/// it was built, so the checker must check them again.
#[inline]
pub(super) fn is_in_background() -> bool {
    IS_IN_BACKGROUND.get()
}

/// Runs `work` as part of a plan or a nonblocking collective.
pub fn in_background<T>(work: impl FnOnce() -> T) -> T {
    let before = IS_IN_BACKGROUND.replace(true);
    let outcome = work();
    IS_IN_BACKGROUND.set(before);
    outcome
}

/// Marks the current thread as being in a library call, until it is dropped.
pub struct CallGuard<'a>(&'a Inspector);

impl Drop for CallGuard<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        self.0.leave(None);
        Site::set_current(None);
        if let Some(recorder) = recorder() {
            (recorder.end_ignoring)();
        }
    }
}

/// Marks the current thread as being in the program's code, in the middle of a call, until it is dropped.
pub struct CallPause<'a>(&'a Inspector, &'static Site);

impl Drop for CallPause<'_> {
    fn drop(&mut self) {
        // The call's own guard ends it.
        std::mem::forget(self.0.begin_call(self.1));
    }
}

impl Inspector {
    /// Interrupts the call that this thread is in, if any, to run a function of the program.
    pub fn pause_call(&self) -> Option<CallPause<'_>> {
        let site = Site::current()?;
        drop(CallGuard(self));
        Some(CallPause(self, site))
    }

    /// Begins a call from the program. Returns `None` if this thread is already in a call.
    #[inline(always)]
    pub fn enter(&self, site: impl FnOnce() -> &'static Site) -> Option<CallGuard<'_>> {
        Site::current().is_none().then(|| self.begin_call(site()))
    }

    #[inline(never)]
    fn begin_call(&self, site: &'static Site) -> CallGuard<'_> {
        if let Some(checker) = &self.checker {
            checker.catch_up();
        }
        if let Some(recorder) = recorder() {
            (recorder.begin_ignoring)();
        }
        Site::set_current(Some(site));
        if let Some(tracer) = &self.tracer {
            tracer.begin(site);
        }
        CallGuard(self)
    }

    #[inline]
    fn leave(&self, outer: Option<CurrentCall>) {
        if let Some(state) = WAIT_STATE.get() {
            WAIT_STATE.set(None);
            if let Some((checker, (address, len))) = self.checker.as_ref().zip(state.registered) {
                checker.saw_in_window(address, len);
            }
            for (which, &WatchedWords { pe, offset, len, .. }) in
                state.watches.iter().flatten().enumerate()
            {
                if let Some(checker) = &self.checker {
                    checker.saw(pe, offset.into(), len);
                }
                if let Some(tracer) = &self.tracer {
                    tracer.saw(which, pe, offset, len);
                }
            }
            if let Some(tracer) = &self.tracer
                && let Some(surplus) = self.surplus(state)
            {
                tracer.passed_threshold(surplus);
            }
        }
        if let Some(tracer) = &self.tracer {
            tracer.end(outer);
        }
    }

    /// If the call waited for a single word to reach a threshold: by how much the word now exceeds
    /// it.
    fn surplus(&self, state: WaitState) -> Option<u64> {
        let WatchedWords { pe, offset, len, .. } =
            state.watches[0].filter(|watch| watch.len == watch.element)?;
        let least = match state.condition? {
            (">=" | "==", value) => value,
            (">", value) => value.checked_add(1)?,
            _ => return None,
        };
        word_value(self.memory.get().span_at(offset, len).on_node(pe)?.readable())
            .checked_sub(least)
    }

    /// Runs `step` as part of the call that was made at `site`, such as a plan's step or a
    /// nonblocking collective. The call that this thread is in, if any, is restored afterwards.
    pub fn run_as_call<T>(
        &self,
        site: &'static Site,
        is_traced: bool,
        step: impl FnOnce() -> T,
    ) -> T {
        let outer = Site::current();
        let state = WAIT_STATE.take();
        Site::set_current(Some(site));
        let interrupted =
            self.tracer.as_ref().filter(|_| is_traced).map(|tracer| tracer.begin(site));
        let outcome = in_background(step);
        if is_traced {
            in_background(|| self.leave(interrupted.flatten()));
        }
        Site::set_current(outer);
        WAIT_STATE.set(state);
        outcome
    }

    /// Records that the current call waits for or tests these words. A call may watch up to two
    /// ranges.
    pub fn watch(&self, watch: WatchedWords) {
        edit_wait_state(|state| {
            state.watches[usize::from(state.watches[0].is_some())] =
                Some(watch).filter(|_| watch.len > 0)
        });
    }

    /// Like [`Self::watch`], for words of type `T` that are given by their address in this process.
    pub fn watch_at<T>(&self, words: Bytes<Read>) {
        let (address, len) = (words.start().addr(), words.len());
        match self.memory.get().locate(address, len) {
            Some((pe, offset)) => {
                self.watch(WatchedWords { pe, offset, len, element: size_of::<T>() })
            }
            None => {
                edit_wait_state(|state| state.registered = Some((address, len)).filter(|_| len > 0))
            }
        }
    }

    /// Records how the current call compares the watched words, and with which value.
    #[cold]
    pub fn compare(&self, comparison: &'static str, value: Bytes<Read>) {
        edit_wait_state(|state| state.condition = Some((comparison, word_value(value))));
    }

    /// Notes that this thread's long wait is still not over, and returns whether the checker has found a deadlock. `moves` counts the PE's background work.
    pub fn is_deadlocked(&self, moves: u64) -> bool {
        let Some(checker) = self.checker.as_ref().filter(|_| self.memory.is_set()) else {
            return false;
        };
        // In a job of several nodes, this wait may be inside a stream, which then holds a lock
        // that `deliver` needs.
        if self.locality.is_single_node() {
            self.deliver();
        }
        checker.is_deadlocked(moves)
    }
}

impl WaitObserver for Inspector {
    fn starts_work(&self) {
        if let Some(checker) = &self.checker {
            checker.meet_background(true);
        }
    }

    fn joins_work(&self) {
        if let Some(checker) = &self.checker {
            checker.meet_background(false);
        }
    }

    fn waited(&self, time: Duration) {
        if let Some(checker) = &self.checker {
            checker.woke();
        }
        if let Some(tracer) = &self.tracer {
            tracer.blocked(time);
        }
    }

    fn failed_test(&self) {
        if let Some(tracer) = &self.tracer {
            tracer.failed_test();
        }
    }
}
