//! The element types and operators of accumulates.

use bytemuck::Pod;
use farside_core::api::window::{self, Class, Function};

mod sealed {
    pub trait Element {
        const CLASS: super::Class;
    }
}

/// An element type for accumulates: a number, or a pair of a value and its index. The trait is
/// sealed.
pub trait Element: Pod + sealed::Element {}

macro_rules! elements {
    ($($class:ident: $($element:ty),*;)*) => {$($(
        impl sealed::Element for $element {
            const CLASS: Class = Class::$class;
        }
        impl Element for $element {}
    )*)*};
}

elements! {
    Signed: i8, i16, i32, i64, isize;
    Unsigned: u8, u16, u32, u64, usize;
    Float: f32, f64;
    IndexedInteger: [i32; 2];
    FloatPair: [f32; 2], [f64; 2];
}

/// What an accumulate leaves in the target's element. An operator that is not defined for the
/// element type gives an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operator {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The minimum.
    Min,
    /// The maximum.
    Max,
    /// The bitwise AND of integers.
    And,
    /// The bitwise OR of integers.
    Or,
    /// The bitwise XOR of integers.
    Xor,
    /// The pair with the smaller value. On a tie, the pair with the smaller index.
    MinLoc,
    /// The pair with the larger value. On a tie, the pair with the smaller index.
    MaxLoc,
    /// The origin's element.
    Replace,
    /// The target's element, unchanged. With this operator a fetching accumulate is an atomic read.
    Keep,
}

impl Operator {
    #[inline]
    pub(super) fn on<T: Element>(self) -> window::AccumulateOp {
        accumulate_op::<T>(match self {
            Self::Sum => Function::Sum,
            Self::Product => Function::Product,
            Self::Min => Function::Min,
            Self::Max => Function::Max,
            Self::And => Function::And,
            Self::Or => Function::Or,
            Self::Xor => Function::Xor,
            Self::MinLoc => Function::MinLoc,
            Self::MaxLoc => Function::MaxLoc,
            Self::Replace => Function::Replace,
            Self::Keep => Function::Keep,
        })
    }
}

#[inline]
pub(super) fn accumulate_op<T: Element>(function: Function) -> window::AccumulateOp {
    let element = window::Element { class: T::CLASS, size: size_of::<T>() as u8 };
    window::AccumulateOp { element, function }
}
