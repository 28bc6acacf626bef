//! Telling the inspector, if the job has one, which call of the program this thread is in.

use bytemuck::Pod;
use farside_core::api::{Bytes, CallGuard, Caller, Read, Site, Subject, describe_words, process};
use std::fmt::Debug;
use std::panic::Location;

/// Tells the inspector that `routine` has begun. The call lasts until the guard is dropped.
#[inline(always)]
#[track_caller]
pub fn enter(routine: &'static str) -> Option<CallGuard<'static>> {
    enter_with_signature(routine, "")
}

/// Like [`enter`], for a collective call whose members must agree on the element type `T`.
#[inline(always)]
#[track_caller]
pub fn enter_on<T>(routine: &'static str) -> Option<CallGuard<'static>> {
    enter_with_signature(routine, std::any::type_name::<T>())
}

/// Like [`enter`], for a collective call whose members must agree on `signature`.
#[inline(always)]
#[track_caller]
pub fn enter_with_signature(
    routine: &'static str,
    signature: &'static str,
) -> Option<CallGuard<'static>> {
    let caller = Caller::Rust(Location::caller());
    process::enter_call(|| Site::of(routine, signature, caller))
}

/// Like [`enter`], for a call whose source line is not known, such as a drop.
#[inline(always)]
pub fn enter_without_line(routine: &'static str) -> Option<CallGuard<'static>> {
    process::enter_call(|| Site::of(routine, "", Caller::Named("")))
}

/// Like [`enter`], for a call that waits for or tests `words`, which hold `T`s.
#[inline(always)]
#[track_caller]
pub fn enter_watching<'a, T, const N: usize>(
    routine: &'static str,
    words: impl FnOnce() -> [Bytes<'a, Read>; N],
) -> Option<CallGuard<'static>> {
    let guard = enter(routine);
    let inspector = process::inspector()?;
    for words in words() {
        inspector.watch_at::<T>(words);
    }
    guard
}

/// What the report of a hang says of a call of `routine` that waits on `word`.
#[inline(always)]
pub fn subject<T: Pod + Debug>(
    routine: &'static str,
    word: Option<Bytes<Read>>,
    condition: Option<(&'static str, T)>,
) -> impl Subject + Copy {
    move |name| (routine, word.map_or(String::new(), |word| describe_words(name, word, condition)))
}
