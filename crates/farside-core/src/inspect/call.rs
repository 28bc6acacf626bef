//! A visit: the time that one thread spends in one call, and what it waits for there.

use super::Inspector;
use super::trace::Open;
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
pub struct Watch {
    /// Their PE.
    pub pe: Pe,
    /// Where they start.
    pub offset: Offset,
    /// The bytes in all.
    pub len: usize,
    /// Writes one word as text.
    pub show: fn(Bytes<Read>) -> String,
    /// The bytes in one.
    pub element: usize,
}

impl Watch {
    /// `len` bytes of words that are `T`s.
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
pub(super) fn number(word: Bytes<Read>) -> u64 {
    let mut bytes = [0; 8];
    Bytes::of_mut(&mut bytes).part(0, word.len()).copy_from(word);
    u64::from_le_bytes(bytes)
}

/// What a thread's call waits for.
#[derive(Clone, Copy, Default)]
struct Goal {
    watches: [Option<Watch>; 2],
    /// A comparison, and a value of the first watch's type.
    condition: Option<(&'static str, u64)>,
    lock: Option<Offset>,
    /// A call of this PE that goes on in the background.
    request: Option<&'static Site>,
}

thread_local! {
    static GOAL: Cell<Option<Goal>> = const { Cell::new(None) };
    static IS_IN_STEP: Cell<bool> = const { Cell::new(false) };
}

fn edit(change: impl FnOnce(&mut Goal)) {
    if Site::current().is_none() {
        return;
    }
    let mut goal = GOAL.get().unwrap_or_default();
    change(&mut goal);
    GOAL.set(Some(goal));
}

/// Whether this thread is running a plan's step, whose bounds were checked long ago.
#[inline]
pub(super) fn is_in_step() -> bool {
    IS_IN_STEP.get()
}

/// Says that the current call waits for what was started at `site`.
pub fn await_request(site: &'static Site) {
    edit(|goal| goal.request = Some(site));
}

/// Ends a call when it is dropped.
pub struct CallGuard<'a>(&'a Inspector);

impl Drop for CallGuard<'_> {
    #[inline(never)]
    fn drop(&mut self) {
        self.0.leave(None);
        Site::set_current(None);
    }
}

impl Inspector {
    /// Begins a call of the program, unless this thread is in one already.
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
    fn leave(&self, outer: Option<Open>) {
        if let Some(goal) = GOAL.get() {
            GOAL.set(None);
            for (which, &Watch { pe, offset, len, .. }) in goal.watches.iter().flatten().enumerate()
            {
                self.checker.iter().for_each(|checker| checker.saw(pe, offset, len));
                self.tracer.iter().for_each(|tracer| tracer.saw(which, pe, offset, len));
            }
            if let Some(tracer) = &self.tracer {
                self.surplus(goal).into_iter().for_each(|surplus| tracer.passed_threshold(surplus));
            }
        }
        self.tracer.iter().for_each(|tracer| tracer.end(outer));
    }

    /// How far the one word that a call has waited for is past its threshold.
    fn surplus(&self, goal: Goal) -> Option<u64> {
        let Watch { pe, offset, len, .. } =
            goal.watches[0].filter(|watch| watch.len == watch.element)?;
        let least = match goal.condition? {
            (">=" | "==", value) => value,
            (">", value) => value.checked_add(1)?,
            _ => return None,
        };
        number(self.memory.get().span_at(offset, len).on_node(pe)?.readable()).checked_sub(least)
    }

    /// Runs a `step` of work that was asked for at `site`, whatever call this thread is in.
    pub fn on_behalf<T>(
        &self,
        site: &'static Site,
        is_traced: bool,
        step: impl FnOnce() -> T,
    ) -> T {
        let (outer, goal, was_in_step) = (Site::current(), GOAL.take(), IS_IN_STEP.replace(true));
        Site::set_current(Some(site));
        let interrupted =
            self.tracer.as_ref().filter(|_| is_traced).map(|tracer| tracer.begin(site));
        let outcome = step();
        if is_traced {
            self.leave(interrupted.flatten());
        }
        Site::set_current(outer);
        GOAL.set(goal);
        IS_IN_STEP.set(was_in_step);
        outcome
    }

    /// Says that the current call reads these words until they change. It may name two runs of them.
    pub fn watch(&self, watch: Watch) {
        edit(|goal| {
            goal.watches[usize::from(goal.watches[0].is_some())] =
                Some(watch).filter(|_| watch.len > 0)
        });
    }

    /// The same, for the `T`s at an address of this process.
    pub fn watch_at<T: bytemuck::Pod + std::fmt::Debug>(&self, words: Bytes<Read>) {
        let place = self.memory.get().locate(words.start().addr(), words.len());
        place.into_iter().for_each(|place| self.watch(Watch::new::<T>(place, words.len())));
    }

    /// Says how the call compares them, and with which value.
    #[cold]
    pub fn compare(&self, comparison: &'static str, value: Bytes<Read>) {
        edit(|goal| goal.condition = Some((comparison, number(value))));
    }

    /// Says that the current call waits for the lock in `word`.
    pub fn await_lock(&self, word: Offset) {
        edit(|goal| goal.lock = Some(word));
    }

    /// What this thread waits for, and what it sees.
    fn describe_wait(&self, name: impl Fn(Offset, usize) -> String) -> String {
        /// The words that are shown.
        const SHOWN: usize = 8;
        let Goal { watches, condition, lock, request } = GOAL.get().unwrap_or_default();
        let mut text = format!("waits in {}", Site::current_or_unknown());
        for Watch { pe, offset, len, show, element } in watches.into_iter().flatten() {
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
    fn look(&self, moves: u64) {
        for checker in self.checker.iter().filter(|_| self.memory.is_set()) {
            // Between nodes this may be a stream's own wait, which holds what delivering would lock.
            if self.locality.is_whole() {
                self.deliver();
            }
            checker.look(|| self.describe_wait(|offset, len| checker.name(offset, len)), moves);
        }
    }

    fn waited(&self, time: Duration) {
        self.checker.iter().for_each(|checker| checker.woke());
        self.tracer.iter().for_each(|tracer| tracer.blocked(time));
    }

    fn failed_test(&self) {
        self.tracer.iter().for_each(|tracer| tracer.failed_test());
    }
}
