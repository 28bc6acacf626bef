//! The built-in number types, by what can be done with them.
//!
//! Each trait refers to the engine's matching trait through an associated type. As a supertrait,
//! the engine's trait would make its methods callable on users' type parameters.

use bytemuck::Pod;
use farside_core::api::{Integer, Ordered, Scalar};

mod sealed {
    use super::*;

    pub trait Number {
        type AsNumber: Ordered + Pod;
    }

    pub trait Atomic {
        type AsScalar: Scalar;
    }

    pub trait AtomicInteger {
        type AsInteger: Integer;
    }

    pub trait AtomicFloat {
        /// The integer that has the same size.
        type Bits: super::AtomicInteger;
    }
}

/// A number that the operators of [`op`](crate::op) accept. The trait is sealed.
pub trait Number: Pod + sealed::Number {}

/// A number that can be loaded, stored and swapped atomically. The trait is sealed.
pub trait Atomic: Pod + sealed::Atomic {}

/// An integer with atomic arithmetic, which wraps on overflow. The trait is sealed.
pub trait AtomicInteger: Atomic + Eq + sealed::AtomicInteger {}

/// A floating-point number that can be added to atomically. The trait is sealed.
pub trait AtomicFloat: Atomic + std::ops::Add<Output = Self> + sealed::AtomicFloat {}

impl AtomicFloat for f32 {}
impl sealed::AtomicFloat for f32 {
    type Bits = u32;
}

impl AtomicFloat for f64 {}
impl sealed::AtomicFloat for f64 {
    type Bits = u64;
}

macro_rules! implement {
    ($name:ident, $associated:ident: $($number:ty),*) => {$(
        impl sealed::$name for $number {
            type $associated = Self;
        }
        impl $name for $number {}
    )*};
}

implement!(Number, AsNumber: u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64);
implement!(Atomic, AsScalar: u32, u64, usize, i32, i64, isize, f32, f64);
implement!(AtomicInteger, AsInteger: u32, u64, usize, i32, i64, isize);
