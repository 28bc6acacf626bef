//! The reduce kernels, compiled for each vector width and chosen at run time.

use super::bytes::{Bytes, Read, Write};
use std::marker::PhantomData;
use std::sync::atomic::{Ordering, compiler_fence};

/// Which members' elements go into a member's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceKind {
    /// Every member's: a reduction.
    All,
    /// Those of the ranks up to and including the member's own: an inclusive scan.
    Inclusive,
    /// Those of lower ranks: an exclusive scan. Rank 0 gets zeros.
    Exclusive,
}

/// Combines arrays element by element.
///
/// # Safety
/// [`Self::fold`] writes every whole element of `out`, and reads `out` only where it is an operand.
/// Callers rely on that to fold into uninitialised memory.
pub unsafe trait Fold {
    /// The bytes in one element.
    fn element_size(&self) -> usize;
    /// Sets each element of `out` to `left op right`. The three ranges are equally long. `out` may
    /// be the same range as an operand, but must not overlap one otherwise.
    fn fold(&self, out: Bytes<'_, Write>, left: Bytes<'_, Read>, right: Bytes<'_, Read>);
}

/// A function of two elements as a [`Fold`].
pub struct Elementwise<T, F>(F, PhantomData<fn(T) -> T>);

impl<T: Copy, F: Fn(T, T) -> T> Elementwise<T, F> {
    /// Folds with `operator`.
    ///
    /// # Safety
    /// Any bytes make a valid `T`, and `T` has no padding.
    pub unsafe fn new(operator: F) -> Self {
        Self(operator, PhantomData)
    }

    /// Folds as many whole batches of `N` as `count` elements hold, and returns how many elements
    /// that covered.
    ///
    /// # Safety
    /// `left` and `right` are readable and `out` is writable for `count` elements, at any
    /// alignment.
    #[inline(always)]
    unsafe fn fold_batches<const N: usize>(
        &self,
        out: *mut T,
        left: *const T,
        right: *const T,
        count: usize,
    ) -> usize {
        let (out, left, right) =
            (out.cast::<[T; N]>(), left.cast::<[T; N]>(), right.cast::<[T; N]>());
        for i in 0..count / N {
            // SAFETY: the caller vouches for the three ranges, and `new` for their bytes.
            unsafe {
                let (mut values, right) =
                    (left.add(i).read_unaligned(), right.add(i).read_unaligned());
                // The operator may be a user's, and must not see an operand change under a peer's
                // put.
                compiler_fence(Ordering::Acquire);
                for k in 0..N {
                    values[k] = (self.0)(values[k], right[k]);
                }
                out.add(i).write_unaligned(values);
            }
        }
        count / N * N
    }

    /// Folds `count` elements. Most go in batches of about 64 bytes, which the compiler turns into
    /// vector instructions.
    ///
    /// # Safety
    /// As for [`Self::fold_batches`].
    #[inline(always)]
    unsafe fn run(&self, out: *mut T, left: *const T, right: *const T, count: usize) {
        // SAFETY: the caller's promise. The last call covers only the elements that are left.
        unsafe {
            let done = match size_of::<T>() {
                1 => self.fold_batches::<64>(out, left, right, count),
                2 => self.fold_batches::<32>(out, left, right, count),
                3..8 => self.fold_batches::<16>(out, left, right, count),
                8..16 => self.fold_batches::<8>(out, left, right, count),
                16 => self.fold_batches::<4>(out, left, right, count),
                _ => 0,
            };
            let (left, right) = (left.wrapping_add(done), right.wrapping_add(done));
            self.fold_batches::<1>(out.wrapping_add(done), left, right, count - done);
        }
    }

    /// # Safety
    /// As for [`Self::fold_batches`], and the CPU has the enabled features.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn run_avx2(&self, out: *mut T, left: *const T, right: *const T, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.run(out, left, right, count) };
    }

    /// # Safety
    /// As for [`Self::fold_batches`], and the CPU has the enabled features.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn run_avx512(&self, out: *mut T, left: *const T, right: *const T, count: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.run(out, left, right, count) };
    }

    /// # Safety
    /// As for [`Self::fold_batches`].
    #[inline(never)]
    unsafe fn run_widest(&self, out: *mut T, left: *const T, right: *const T, count: usize) {
        #[cfg(target_arch = "x86_64")]
        match Vectors::detect() {
            // SAFETY: the caller's promise, and the CPU has the features.
            Vectors::Avx512 => return unsafe { self.run_avx512(out, left, right, count) },
            // SAFETY: the caller's promise, and the CPU has the feature.
            Vectors::Avx2 => return unsafe { self.run_avx2(out, left, right, count) },
            Vectors::Baseline => {}
        }
        // SAFETY: the caller's promise.
        unsafe { self.run(out, left, right, count) };
    }
}

// SAFETY: `fold_batches` writes every element of `out`, and reads only the operands.
unsafe impl<T: Copy, F: Fn(T, T) -> T> Fold for Elementwise<T, F> {
    fn element_size(&self) -> usize {
        size_of::<T>()
    }

    fn fold(&self, out: Bytes<'_, Write>, left: Bytes<'_, Read>, right: Bytes<'_, Read>) {
        assert!(left.len() == out.len() && right.len() == out.len());
        let count = out.len() / size_of::<T>();
        let [out, left, right] = [out.start(), left.start(), right.start()].map(<*mut u8>::cast);
        // SAFETY: all three ranges hold `count` elements, and `out` is writable.
        unsafe {
            if count == 1 {
                self.fold_batches::<1>(out, left, right, 1);
            } else {
                self.run_widest(out, left, right, count);
            }
        }
    }
}

/// A C function of `out`, `left`, `right` and a count of elements.
pub type Kernel = unsafe extern "C" fn(*mut u8, *const u8, *const u8, usize);

/// A C kernel and its element size as a [`Fold`], for a type that Rust does not have, such as `long
/// double`.
pub struct Compiled(usize, Kernel);

impl Compiled {
    /// Folds elements of `size` bytes with `kernel`.
    ///
    /// # Safety
    /// `kernel` accepts any bytes at any alignment. It writes exactly `count` elements of `out`,
    /// and reads only that many of each operand.
    pub const unsafe fn new(size: usize, kernel: Kernel) -> Self {
        Self(size, kernel)
    }
}

// SAFETY: the contract of `Compiled::new`.
unsafe impl Fold for Compiled {
    fn element_size(&self) -> usize {
        self.0
    }

    fn fold(&self, out: Bytes<'_, Write>, left: Bytes<'_, Read>, right: Bytes<'_, Read>) {
        assert!(left.len() == out.len() && right.len() == out.len());
        // SAFETY: all three ranges hold that many elements.
        unsafe { (self.1)(out.start(), left.start(), right.start(), left.len() / self.0) }
    }
}

/// The widest vector instructions that this CPU has kernels for.
#[derive(Clone, Copy, Debug)]
pub enum Vectors {
    /// SSE2 or NEON, which every CPU of the architecture has.
    Baseline,
    /// 256 bits.
    Avx2,
    /// 512 bits.
    Avx512,
}

impl Vectors {
    /// Asks the CPU what it supports.
    #[inline]
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
        {
            return Self::Avx512;
        } else if is_x86_feature_detected!("avx2") {
            return Self::Avx2;
        }
        Self::Baseline
    }

    /// The usual name of the instruction set.
    pub fn name(self) -> &'static str {
        match self {
            Self::Baseline if cfg!(target_arch = "x86_64") => "SSE2",
            Self::Baseline => "NEON",
            Self::Avx2 => "AVX2",
            Self::Avx512 => "AVX-512",
        }
    }
}

/// A number that can be summed and multiplied. Integers wrap.
///
/// # Safety
/// Any bytes make a valid value, and the type has no padding.
pub unsafe trait Arithmetic: Copy + 'static {
    /// The sum.
    fn sum(self, other: Self) -> Self;
    /// The product.
    fn prod(self, other: Self) -> Self;
}

/// A number that can be compared. Given a NaN and a number, both operators return the number.
pub trait Ordered: Arithmetic {
    /// The lesser.
    fn least(self, other: Self) -> Self;
    /// The greater.
    fn greatest(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($sum:path, $prod:path, $($number:ty),*) => {$(
        // SAFETY: it is a primitive integer or float.
        unsafe impl Arithmetic for $number {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                $sum(self, other)
            }
            #[inline(always)]
            fn prod(self, other: Self) -> Self {
                $prod(self, other)
            }
        }
        impl Ordered for $number {
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}

numbers!(
    Self::wrapping_add,
    Self::wrapping_mul,
    u8,
    u16,
    u32,
    u64,
    usize,
    i8,
    i16,
    i32,
    i64,
    isize
);
numbers!(std::ops::Add::add, std::ops::Mul::mul, f32, f64);
