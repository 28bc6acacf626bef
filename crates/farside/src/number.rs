//! The built-in number types, by what can be done with them.
//!
//! Each trait reaches the engine's through an associated type, which keeps the engine's methods off
//! the users' type parameters.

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
}

/// A number that the operators of [`op`](crate::op) take. It is sealed, and its supertrait is private.
pub trait Number: Pod + sealed::Number {}

/// A number that can be loaded, stored and swapped atomically. It is sealed, and its supertrait is private.
pub trait Atomic: Pod + sealed::Atomic {}

/// An integer with atomic arithmetic, which wraps. It is sealed, and its supertrait is private.
pub trait AtomicInteger: Atomic + Eq + sealed::AtomicInteger {}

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
