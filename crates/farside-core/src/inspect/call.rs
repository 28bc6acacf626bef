//! Tracks the library call that each thread is in, and what that call waits for.

use super::Inspector;
use super::trace::CurrentCall;
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::Offset;
use crate::pe::Pe;
use crate::progress::waiter::WaitObserver;
use crate::site::Site;
use std::cell::Cell;
use std::fmt::Write;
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
    /// Formats one word.
    pub show: fn(Bytes<Read>) -> String,
    /// The size of one word in bytes.
    pub element: usize,
}

impl WatchedWords {
    /// `len` bytes of words of type `T`, at `offset` on `pe`.
    pub fn new<T: bytemuck::Pod + std::fmt::Debug>((pe, offset): (Pe, Offset), len: usize) -> Self {
        let show = |word: Bytes<Read>| {
            let mut value = [T::zeroed()];
            Bytes::of_mut(&mut value).copy_from(word);
            format!("{:?}", value[0])
        };
        Self { pe, offset, len, show, element: size_of::<T>() }
    }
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
    /// The comparison's operator, and the value compared with, which has the type of the first
    /// watched words.
    condition: Option<(&'static str, u64)>,
    lock: Option<Offset>,
    /// Where the awaited nonblocking call was started.
    request: Option<&'static Site>,
}

thread_local! {
    static WAIT_STATE: Cell<Option<WaitState>> = const { Cell::new(None) };
    static IS_IN_STEP: Cell<bool> = const { Cell::new(false) };
}

fn edit_wait_state(change: impl FnOnce(&mut WaitState)) {
    if Site::current().is_none() {
        return;
    }
    let mut state = WAIT_STATE.get().unwrap_or_default();
    change(&mut state);
    WAIT_STATE.set(Some(state));
}

/// Whether this thread is running a step of a plan. The step's bounds were checked long ago, when
/// the plan was built, so the checker must check them again.
#[inline]
pub(super) fn is_in_step() -> bool {
    IS_IN_STEP.get()
}

/// Marks the current thread as being in a library call, until it is dropped.
pub struct CallGuard<'a>(&'a Inspector);

impl Drop for CallGuard<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        self.0.leave(None);
        Site::set_current(None);
    }
}

impl Inspector {
    /// Begins a call from the program. Returns `None` if this thread is already in a call.
    #[inline(always)]
    pub fn enter(&self, site: impl FnOnce() -> &'static Site) -> Option<CallGuard<'_>> {
        Site::current().is_none().then(|| self.begin_call(site()))
    }

    #[inline(never)]
    fn begin_call(&self, site: &'static Site) -> CallGuard<'_> {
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
            for (which, &WatchedWords { pe, offset, len, .. }) in
                state.watches.iter().flatten().enumerate()
            {
                if let Some(checker) = &self.checker {
                    checker.saw(pe, offset, len);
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
        let was_in_step = IS_IN_STEP.replace(true);
        Site::set_current(Some(site));
        let interrupted =
            self.tracer.as_ref().filter(|_| is_traced).map(|tracer| tracer.begin(site));
        let outcome = step();
        if is_traced {
            self.leave(interrupted.flatten());
        }
        Site::set_current(outer);
        WAIT_STATE.set(state);
        IS_IN_STEP.set(was_in_step);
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
    pub fn watch_at<T: bytemuck::Pod + std::fmt::Debug>(&self, words: Bytes<Read>) {
        if let Some(location) = self.memory.get().locate(words.start().addr(), words.len()) {
            self.watch(WatchedWords::new::<T>(location, words.len()));
        }
    }

    /// Records how the current call compares the watched words, and with which value.
    #[cold]
    pub fn compare(&self, comparison: &'static str, value: Bytes<Read>) {
        edit_wait_state(|state| state.condition = Some((comparison, word_value(value))));
    }

    /// Records that the current call waits for the lock in `word`.
    pub fn await_lock(&self, word: Offset) {
        edit_wait_state(|state| state.lock = Some(word));
    }

    /// Describes, for a deadlock report, what this thread waits for and the values that it sees.
    fn describe_wait(&self, name: impl Fn(Offset, usize) -> String) -> String {
        /// The maximum number of words to show.
        const SHOWN: usize = 8;
        let WaitState { watches, condition, lock, request } = WAIT_STATE.get().unwrap_or_default();
        let mut text = format!("waits in {}", Site::current_or_unknown());
        for WatchedWords { pe, offset, len, show, element } in watches.into_iter().flatten() {
            let _ = write!(text, " for {}", name(offset, len));
            if pe != self.locality.me() {
                let _ = write!(text, " on {pe}");
            }
            if let Some((comparison, value)) = condition {
                let _ = write!(
                    text,
                    " to be {comparison} {}",
                    show(Bytes::of(&value.to_le_bytes()[..element]))
                );
            }
            let words = self.memory.get().span_at(offset, len).on(pe).readable();
            let seen: Vec<_> = (0..len)
                .step_by(element)
                .take(SHOWN)
                .map(|at| show(words.part(at, element)))
                .collect();
            let _ = write!(
                text,
                ", and sees {}{}",
                seen.join(", "),
                if len > SHOWN * element { ", ..." } else { "" }
            );
        }
        text.extend(lock.map(|word| format!(" for the lock in {}", name(word, 8))));
        text.extend(request.map(|site| format!(" for {site}")));
        text
    }
}

impl WaitObserver for Inspector {
    fn awaits_request(&self, site: &'static Site) {
        edit_wait_state(|state| state.request = Some(site));
    }

    fn look(&self, moves: u64) {
        if let Some(checker) = &self.checker
            && self.memory.is_set()
        {
            // In a job of several nodes, this wait may be inside a stream, which then holds a lock
            // that `deliver` needs.
            if self.locality.is_single_node() {
                self.deliver();
            }
            checker.check_deadlock(
                || self.describe_wait(|offset, len| checker.name(offset, len)),
                moves,
            );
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
