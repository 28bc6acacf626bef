//! What the calling thread's wait is for, so that the report of a hang can say so.
//!
//! A wait hands over a closure when it leaves its fast path, and only a report calls that closure.

use crate::kernel::bytes::{Bytes, Read};
use bytemuck::Pod;
use std::cell::Cell;
use std::fmt::Debug;

/// Names the object that holds some bytes of this process.
pub type Namer<'a> = &'a dyn Fn(Bytes<Read>) -> String;

/// Gives the routine that is waiting, or an empty name, and words such as " for `flag` to be == 7, and sees 6".
pub trait Subject: Fn(Namer) -> (&'static str, String) {}
impl<F: Fn(Namer) -> (&'static str, String)> Subject for F {}

thread_local!(static SUBJECT: Cell<Option<*const dyn Subject>> = const { Cell::new(None) });

/// Runs `wait`, which is for `subject`.
#[inline(never)]
pub fn about<T>(subject: impl Subject, wait: impl FnOnce() -> T) -> T {
    // SAFETY: this only erases a lifetime, and the pointer is taken back before `subject` is dropped.
    let pointer = unsafe { std::mem::transmute::<&dyn Subject, *const dyn Subject>(&subject) };
    // Rust's callers may unwind out of a wait, since its condition is theirs.
    struct Restore(Option<*const dyn Subject>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SUBJECT.set(self.0);
        }
    }
    let _outer = Restore(SUBJECT.replace(Some(pointer)));
    wait()
}

/// Runs `work`, which may end the thread without running destructors.
pub fn without_subject(work: impl FnOnce()) {
    let subject = SUBJECT.take();
    work();
    SUBJECT.set(subject);
}

/// The subject of the calling thread's wait, if it has one.
pub fn current(name: Namer) -> Option<(&'static str, String)> {
    // SAFETY: the pointer is set only while `about` runs on this thread.
    SUBJECT.get().map(|subject| unsafe { (*subject)(name) })
}

/// Describes a wait on `words`, which hold `T`s. `condition` is the operator and the value that they are compared with.
#[cold]
pub fn describe_words<T: Pod + Debug>(
    name: Namer,
    words: Bytes<Read>,
    condition: Option<(&str, T)>,
) -> String {
    /// The most words to show.
    const SHOWN: usize = 8;
    let mut values = vec![T::zeroed(); SHOWN.min(words.len() / size_of::<T>())];
    let len = size_of_val(&values[..]);
    Bytes::of_mut(&mut values).copy_from(words.part(0, len));
    let seen: Vec<_> = values.iter().map(|value| format!("{value:?}")).collect();
    let goal = condition.map(|(operator, value)| format!(" to be {operator} {value:?}"));
    let more = if len < words.len() { ", ..." } else { "" };
    format!(" for {}{}, and sees {}{more}", name(words), goal.unwrap_or_default(), seen.join(", "))
}
