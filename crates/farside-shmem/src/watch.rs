//! Waits and tests.

use crate::call::{Call, bytes_of};
use crate::constants::*;
use crate::state::MAP;
use farside_core::api::{
    self, Awaited, Bytes, Comparison, Conditions, Integer, MapRegion, Read, Subject, Wait, aligned,
    cancellation, describe_words, described, process,
};

#[inline]
pub fn comparison(call: Call, cmp: i32) -> Comparison {
    match cmp {
        CMP_EQ => Comparison::Equal,
        CMP_NE => Comparison::NotEqual,
        CMP_GT => Comparison::Greater,
        CMP_GE => Comparison::AtLeast,
        CMP_LT => Comparison::Less,
        CMP_LE => Comparison::AtMost,
        _ => call.fail(format!("cmp {cmp} is not a SHMEM_CMP_ constant")),
    }
}

/// The `count` words at `address` on this PE. Ends the job unless they are aligned and in memory
/// that peers can write.
#[inline(always)]
pub fn words<T: Integer>(
    call: Call,
    argument: &'static str,
    address: *const T,
    count: usize,
) -> Bytes<'static, Read> {
    #[cold]
    #[inline(never)]
    fn check<T: Integer>(call: Call, argument: &'static str, address: usize, len: usize) {
        let bytes = call.must(call.engine().indirect.watched(argument, address, len));
        call.must(aligned(argument, bytes.start().addr(), size_of::<T>()));
        if let Some(inspector) = process::inspector() {
            inspector.watch_at::<T>(bytes);
        }
    }
    let len = bytes_of::<T>(count);
    // SAFETY: the map describes the process's engine, which is never dropped. An address that the
    // map finds on PE 0 is symmetric, and so is readable here. So is an address that `check`
    // accepts.
    unsafe {
        let is_in =
            |column| MAP.find::<Read>(column, address.addr(), len, size_of::<T>(), 0).is_some();
        if !is_in(MapRegion::Heap) && !is_in(MapRegion::Statics) {
            check::<T>(call, argument, address.addr(), len);
        }
        Bytes::new(address.cast(), len)
    }
}

/// What the report of a hang says of a wait or a test on `words`.
#[inline(always)]
fn subject<T: Integer>(
    call: Call,
    words: Bytes<'static, Read>,
    condition: Option<(Comparison, T)>,
) -> impl Subject + Copy {
    move |name| {
        let condition = condition.map(|(comparison, value)| (comparison.symbol(), value));
        (call.routine(), describe_words(name, words, condition))
    }
}

#[inline(never)]
pub fn wait<T: Integer>(
    call: Call,
    argument: &'static str,
    address: *mut T,
    cmp: i32,
    value: T,
) -> T {
    let word = words(call, argument, address, 1);
    let comparison = comparison(call, cmp);
    if let Some(inspector) = process::inspector() {
        inspector.compare(comparison.symbol(), Bytes::of(&[value]));
    }
    let passes = move |seen| comparison.holds(seen, value);
    let waiter = described(call.engine().waiter(), subject(call, word, Some((comparison, value))));
    call.must(api::wait_until(waiter, move || word.load(), passes))
}

pub fn wait_until<T: Integer>(call: Call, address: *mut T, cmp: i32, value: T) {
    wait(call, "ivar", address, cmp, value);
}

pub fn wait_while<T: Integer>(call: Call, address: *mut T, value: T) {
    wait(call, "ivar", address, CMP_NE, value);
}

#[inline(always)]
fn tested(call: Call, passed: bool, subject: impl Subject) -> bool {
    call.must(call.engine().waiter().tested_for(passed, subject));
    if !passed {
        // SAFETY: a test holds nothing.
        unsafe { cancellation::point() };
    }
    passed
}

#[inline(never)]
pub fn test<T: Integer>(call: Call, address: *mut T, cmp: i32, value: T) -> i32 {
    let (comparison, word) = (comparison(call, cmp), words(call, "ivar", address, 1));
    tested(
        call,
        comparison.holds(word.load(), value),
        subject(call, word, Some((comparison, value))),
    )
    .into()
}

/// What an array is compared with: one value, or an array of them.
pub trait Values<T>: Copy {
    /// Ends the job if an array of `len` values is null.
    fn require(self, _: Call, _len: usize) {}

    /// The value, if there is just one.
    fn single(self) -> Option<T> {
        None
    }

    /// # Safety
    /// If `self` is an array, `index` is within it.
    unsafe fn at(self, index: usize) -> T;
}

impl<T: Integer> Values<T> for T {
    fn single(self) -> Option<T> {
        Some(self)
    }

    unsafe fn at(self, _: usize) -> T {
        self
    }
}

impl<T: Integer> Values<T> for *const T {
    fn require(self, call: Call, len: usize) {
        call.require("cmp_values", self, len);
    }

    unsafe fn at(self, index: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe { self.add(index).read() }
    }
}

unsafe fn conditions<T: Integer>(
    call: Call,
    address: *mut T,
    len: usize,
    status: *const i32,
    cmp: i32,
    values: impl Values<T>,
) -> (Conditions<impl Fn(usize) -> Option<bool>>, impl Subject + Copy) {
    let words = words(call, "ivars", address, len);
    let comparison = comparison(call, cmp);
    values.require(call, len);
    let check = move |index| {
        let word = words.part(index * size_of::<T>(), size_of::<T>());
        // SAFETY: the C contract; `part` has checked that the index is below `len`.
        unsafe {
            let is_included = status.is_null() || status.add(index).read() == 0;
            is_included.then(|| comparison.holds(word.load(), values.at(index)))
        }
    };
    (
        Conditions { len, check },
        subject(call, words, values.single().map(|value| (comparison, value))),
    )
}

/// Waits until `ready`, unless there is nothing to wait for.
fn wait_for(
    call: Call,
    set: &Conditions<impl Fn(usize) -> Option<bool>>,
    subject: impl Subject + Copy,
    ready: impl FnMut() -> bool,
) {
    if !set.is_empty() {
        call.must(described(call.engine().waiter(), subject).until(Awaited::Flag, ready));
    }
}

/// Writes the indices of the elements that satisfy their condition to `indices`, and returns how
/// many there are.
unsafe fn list(set: &Conditions<impl Fn(usize) -> Option<bool>>, indices: *mut usize) -> usize {
    // SAFETY: the C contract gives room for every index.
    set.passing().enumerate().map(|(n, index)| unsafe { indices.add(n).write(index) }).count()
}

/// Defines a wait or a test on an array. `$body` sees the elements' conditions as `$set`, and what it waits for as `$subject`.
macro_rules! on_array {
    ($name:ident($call:ident, $set:ident, $subject:ident $(, $indices:ident)?) -> $result:ty $body:block) => {
        #[inline(never)]
        pub unsafe fn $name<T: Integer>(
            $call: Call,
            address: *mut T,
            len: usize,
            $($indices: *mut usize,)?
            status: *const i32,
            cmp: i32,
            values: impl Values<T>,
        ) -> $result {
            $($call.require("indices", $indices, len);)?
            // SAFETY: the C contract.
            unsafe {
                let ($set, $subject) = conditions($call, address, len, status, cmp, values);
                $body
            }
        }
    };
}

on_array!(wait_until_all(call, set, subject) -> () {
    // An element that has passed is not looked at again.
    let mut failing = Some(0);
    wait_for(call, &set, subject, || {
        failing = failing.and_then(|index| set.first_failing(index));
        failing.is_none()
    });
});

on_array!(wait_until_any(call, set, subject) -> usize {
    let mut found = None;
    wait_for(call, &set, subject, || {
        found = set.any_passing();
        found.is_some()
    });
    found.unwrap_or(usize::MAX)
});

on_array!(wait_until_some(call, set, subject, indices) -> usize {
    let mut count = 0;
    wait_for(call, &set, subject, || {
        count = list(&set, indices);
        count > 0
    });
    count
});

on_array!(test_all(call, set, subject) -> i32 {
    tested(call, set.first_failing(0).is_none(), subject).into()
});

on_array!(test_any(call, set, subject) -> usize {
    let found = set.any_passing();
    tested(call, found.is_some(), subject);
    found.unwrap_or(usize::MAX)
});

on_array!(test_some(call, set, subject, indices) -> usize {
    let count = list(&set, indices);
    tested(call, count > 0, subject);
    count
});
