//! Waiting for and testing words that peers write.
//!
//! Invariant: each comparison uses one acquire load of one aligned word. So it never sees a torn
//! value, and once the comparison passes, everything that the writer ordered before that value is
//! visible.

use crate::error::Result;
use crate::progress::waiter::{Awaited, Wait};
use std::cell::Cell;

/// How a word is compared with a value.
#[derive(Clone, Copy, Debug)]
pub enum Comparison {
    /// `==`
    Equal = 0b010,
    /// `!=`
    NotEqual = 0b101,
    /// `>`
    Greater = 0b100,
    /// `>=`
    AtLeast = 0b110,
    /// `<`
    Less = 0b001,
    /// `<=`
    AtMost = 0b011,
}

impl Comparison {
    /// The comparison's operator, as written in C.
    pub fn symbol(self) -> &'static str {
        ["", "<", "==", "<=", ">", "!=", ">="][self as usize]
    }

    /// Whether `word` stands in this relation to `value`. Bits 0, 1 and 2 of the discriminant say
    /// whether less, equal and greater are accepted.
    #[inline(always)]
    pub fn holds<T: Ord>(self, word: T, value: T) -> bool {
        self as u8 >> (word.cmp(&value) as i8 + 1) & 1 != 0
    }
}

/// Calls `load` until its result `passes`, and returns that result without loading again.
#[inline(always)]
pub fn wait_until<T: Copy>(
    waiter: impl Wait,
    load: impl Fn() -> T,
    passes: impl Fn(T) -> bool,
) -> Result<T> {
    #[inline(never)]
    fn eventually<T: Copy>(
        waiter: impl Wait,
        load: impl Fn() -> T,
        passes: impl Fn(T) -> bool,
    ) -> Result<T> {
        let mut seen = None;
        waiter.eventually(Awaited::Flag, &mut || passes(*seen.insert(load())))?;
        Ok(seen.expect("the wait has loaded"))
    }
    // The fast path has its own `seen`, so that the compiler can keep it in a register.
    let mut seen = None;
    let passed = waiter.soon(|| passes(*seen.insert(load())));
    match seen {
        Some(seen) if passed => Ok(seen),
        _ => eventually(waiter, load, passes),
    }
}

/// Conditions on the elements of an array, some of which may be masked out.
pub struct Conditions<F> {
    /// The number of elements.
    pub len: usize,
    /// Given an index, returns whether that element passes now, or `None` if it is masked out.
    pub check: F,
}

impl<F: Fn(usize) -> Option<bool>> Conditions<F> {
    /// Whether every element is masked out.
    pub fn is_empty(&self) -> bool {
        (0..self.len).all(|index| (self.check)(index).is_none())
    }

    /// The first element from `start` on that fails.
    pub fn first_failing(&self, start: usize) -> Option<usize> {
        (start..self.len).find(|&index| (self.check)(index) == Some(false))
    }

    /// The elements that pass.
    pub fn passing(&self) -> impl Iterator<Item = usize> {
        (0..self.len).filter(|&index| (self.check)(index) == Some(true))
    }

    /// The index of some element that passes. The search starts at a pseudo-random index, so
    /// repeated calls eventually report every passing element, even if calls on other arrays come
    /// between them.
    pub fn any_passing(&self) -> Option<usize> {
        thread_local!(static STATE: Cell<u64> = const { Cell::new(0) });
        STATE.set(STATE.get().wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1));
        let start = ((u128::from(STATE.get()) * self.len as u128) >> 64) as usize;
        (start..self.len).chain(0..start).find(|&index| (self.check)(index) == Some(true))
    }
}

#[cfg(test)]
mod tests {
    use super::Comparison::*;

    #[test]
    fn comparisons_match_the_operators() {
        for word in [i8::MIN, -1, 0, 1, i8::MAX] {
            let got = [Equal, NotEqual, Greater, AtLeast, Less, AtMost].map(|c| c.holds(word, 0));
            assert_eq!(got, [word == 0, word != 0, word > 0, word >= 0, word < 0, word <= 0]);
        }
    }
}
