//! The atomics that every protocol uses, swapped for loom's when the models run.

#[cfg(loom)]
use loom::sync::atomic;
#[cfg(not(loom))]
use std::sync::atomic;

pub use atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};

/// A number that the CPU reads or writes in one access.
///
/// # Safety
/// `Atomic` has the size of `Self`, that size as its alignment, and no invalid bit pattern.
pub unsafe trait Scalar: bytemuck::Pod + Send + Sync + std::fmt::Debug {
    /// The atomic type through which a `Self` in shared memory is accessed.
    type Atomic: Sync;
    /// Reads the word.
    fn load(word: &Self::Atomic, order: Ordering) -> Self;
    /// Writes the word.
    fn store(word: &Self::Atomic, value: Self, order: Ordering);
    /// Writes the word and returns its old value.
    fn swap(word: &Self::Atomic, value: Self, order: Ordering) -> Self;
}

/// A read-modify-write of an integer.
#[derive(Clone, Copy, Debug)]
pub enum Update<T> {
    /// Wrapping addition.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Writes the second value if the word holds the first.
    CompareSwap(T, T),
}

impl<T> Update<T> {
    /// The same update, with its operands converted to another type.
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> Update<U> {
        match self {
            Self::Add(value) => Update::Add(convert(value)),
            Self::And(value) => Update::And(convert(value)),
            Self::Or(value) => Update::Or(convert(value)),
            Self::Xor(value) => Update::Xor(convert(value)),
            Self::CompareSwap(expected, value) => {
                Update::CompareSwap(convert(expected), convert(value))
            }
        }
    }
}

/// A scalar with atomic arithmetic.
pub trait Integer: Scalar + Ord {
    /// What an increment adds.
    const ONE: Self;
    /// Applies `update` and returns the word's old value. `order` must not be `AcqRel`.
    fn update(word: &Self::Atomic, update: Update<Self>, order: Ordering) -> Self;
}

macro_rules! scalar {
    ($number:ty, $atomic:ident, $to_bits:path, $from_bits:path) => {
        // SAFETY: the standard library gives each atomic integer that layout.
        unsafe impl Scalar for $number {
            type Atomic = atomic::$atomic;
            #[inline(always)]
            fn load(word: &Self::Atomic, order: Ordering) -> Self {
                $from_bits(word.load(order))
            }
            #[inline(always)]
            fn store(word: &Self::Atomic, value: Self, order: Ordering) {
                word.store($to_bits(value), order)
            }
            #[inline(always)]
            fn swap(word: &Self::Atomic, value: Self, order: Ordering) -> Self {
                $from_bits(word.swap($to_bits(value), order))
            }
        }
    };
}

macro_rules! integers {
    ($($number:ty: $atomic:ident),*) => {$(
        scalar!($number, $atomic, std::convert::identity, std::convert::identity);
        impl Integer for $number {
            const ONE: Self = 1;
            #[inline(always)]
            fn update(word: &Self::Atomic, update: Update<Self>, order: Ordering) -> Self {
                match update {
                    Update::Add(value) => word.fetch_add(value, order),
                    Update::And(value) => word.fetch_and(value, order),
                    Update::Or(value) => word.fetch_or(value, order),
                    Update::Xor(value) => word.fetch_xor(value, order),
                    Update::CompareSwap(expected, value) => word
                        .compare_exchange(expected, value, order, Ordering::Acquire)
                        .unwrap_or_else(|found| found),
                }
            }
        }
    )*};
}

integers!(u8: AtomicU8, u16: AtomicU16, u32: AtomicU32, u64: AtomicU64, usize: AtomicUsize);
integers!(i8: AtomicI8, i16: AtomicI16, i32: AtomicI32, i64: AtomicI64, isize: AtomicIsize);
scalar!(f32, AtomicU32, f32::to_bits, f32::from_bits);
scalar!(f64, AtomicU64, f64::to_bits, f64::from_bits);
