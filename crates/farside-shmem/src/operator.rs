//! The reduction operators.

use farside_core::api::{Arithmetic, Elementwise, Fold, Integer, Ordered};
use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

/// An operator on elements of type `T`.
pub trait ReduceOp<T> {
    fn kernel() -> impl Fold + Send + Sync + 'static;

    /// The kernel in a box. A kernel is zero-sized, so this allocates nothing.
    fn boxed() -> Box<dyn Fold + Send + Sync> {
        Box::new(Self::kernel())
    }
}

macro_rules! operators {
    ($($name:ident: [$($bounds:tt)*] $function:path;)*) => {$(
        pub struct $name;

        impl<T: $($bounds)*> ReduceOp<T> for $name {
            fn kernel() -> impl Fold + Send + Sync + 'static {
                // SAFETY: any bytes make a valid number.
                unsafe { Elementwise::<T, _>::new($function) }
            }
        }
    )*};
}

operators! {
    And: [Integer + BitAnd<Output = T>] BitAnd::bitand;
    Or: [Integer + BitOr<Output = T>] BitOr::bitor;
    Xor: [Integer + BitXor<Output = T>] BitXor::bitxor;
    Max: [Ordered] Ordered::greatest;
    Min: [Ordered] Ordered::least;
    Sum: [Arithmetic] Arithmetic::sum;
    Prod: [Arithmetic] Arithmetic::prod;
}

/// A C complex number: its real part, then its imaginary part.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Complex<T>(T, T);

// SAFETY: it is two values of one such type, so it has no padding either.
unsafe impl<T: Arithmetic + Add<Output = T> + Sub<Output = T> + Mul<Output = T>> Arithmetic
    for Complex<T>
{
    #[inline(always)]
    fn sum(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1)
    }

    #[inline(always)]
    fn prod(self, other: Self) -> Self {
        Self(self.0 * other.0 - self.1 * other.1, self.0 * other.1 + self.1 * other.0)
    }
}
