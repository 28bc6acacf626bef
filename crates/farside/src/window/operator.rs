//! What accumulates take.

use bytemuck::Pod;
use farside_core::api::window::{self, Class, Function};

mod sealed {
    pub trait Element {
        const CLASS: super::Class;
    }
}

/// What an accumulate takes: a number, or a pair of a value and its index. It is sealed, and its supertrait is private.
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

/// What an accumulate leaves in the target's element. One that does not suit the type is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operator {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The lesser.
    Min,
    /// The greater.
    Max,
    /// The bits that both integers have.
    And,
    /// The bits that either has.
    Or,
    /// The bits that just one has.
    Xor,
    /// The pair with the lesser value, or of equal values, with the lesser index.
    MinLoc,
    /// The pair with the greater value, or of equal values, with the lesser index.
    MaxLoc,
    /// The origin's element.
    Replace,
    /// What it held, so a fetching accumulate is an atomic read.
    Keep,
}

impl Operator {
    #[inline]
    pub(super) fn on<T: Element>(self) -> window::AccumulateOp {
        applied::<T>(match self {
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
pub(super) fn applied<T: Element>(function: Function) -> window::AccumulateOp {
    let element = window::Element { class: T::CLASS, size: size_of::<T>() as u8 };
    window::AccumulateOp { element, function }
}
