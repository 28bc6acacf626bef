//! The operators of accumulates, in a form that a target's PE can be told.

use crate::kernel::reduce::{Arithmetic, Elementwise, Fold, Ordered};
use bytemuck::{CheckedBitPattern, NoUninit};

/// What sort of value an element is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub enum Class {
    /// Bytes, which can only be moved and compared.
    Opaque,
    /// An integer with a sign.
    Signed,
    /// One without, or a truth value.
    Unsigned,
    /// An IEEE number.
    Float,
    /// Two of those.
    Complex,
    /// C's `long double`.
    Extended,
    /// Two of those.
    ExtendedComplex,
    /// An integer, and a 32-bit index right after it.
    IndexedInteger,
    /// An IEEE number, and such an index.
    IndexedFloat,
    /// A `long double`, and such an index.
    IndexedExtended,
    /// An IEEE number, and an index of the same type.
    FloatPair,
}

/// The type of an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Element {
    /// What sort it is.
    pub class: Class,
    /// Its bytes, without padding.
    pub size: u8,
}

/// What an accumulate does with the target's element and the origin's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
#[expect(missing_docs, reason = "they have MPI's meanings")]
pub enum Function {
    Sum,
    Replace,
    /// It leaves the target as it is, and has no operand.
    Keep,
    Product,
    Min,
    Max,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    And,
    Or,
    Xor,
    MinLoc,
    MaxLoc,
    /// Its operand is a new element, and then the one that the target must hold for that to replace it.
    CompareSwap,
}

/// A function on elements of one type.
#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct AccumulateOp {
    /// The type.
    pub element: Element,
    /// The function.
    pub function: Function,
}

/// What a transfer does at its target.
#[derive(Clone, Copy, Debug)]
pub enum Opcode {
    /// It writes.
    Put,
    /// It reads.
    Get,
    /// It combines atomically, and may read what was there.
    Accumulate(AccumulateOp),
}

impl Opcode {
    /// The verb that fetches the same bytes, and changes nothing.
    #[inline]
    pub(crate) fn reading(self) -> Self {
        match self {
            Self::Accumulate(operator) => {
                Self::Accumulate(AccumulateOp { function: Function::Keep, ..operator })
            }
            _ => Self::Get,
        }
    }

    /// The size of an element. A transfer is never cut inside one.
    #[inline]
    pub(crate) fn element(self) -> usize {
        if let Self::Accumulate(operator) = self { operator.element.size.max(1).into() } else { 1 }
    }

    /// The bytes that the origin brings for `len` of the target's.
    #[inline]
    pub(crate) fn operand(self, len: usize) -> usize {
        match self {
            Self::Get | Self::Accumulate(AccumulateOp { function: Function::Keep, .. }) => 0,
            Self::Accumulate(AccumulateOp { function: Function::CompareSwap, .. }) => 2 * len,
            _ => len,
        }
    }
}

/// The code of a function that computes.
pub type Kernel = &'static (dyn Fold + Sync);

/// Finds an operator's kernel, if its function computes and suits its type.
pub type Kernels = fn(AccumulateOp) -> Option<Kernel>;

/// A function of two numbers as a kernel. It has no size, so nothing is allocated.
#[inline(always)]
fn each<T: Copy + 'static>(function: impl Fn(T, T) -> T + Sync + 'static) -> Option<Kernel> {
    // SAFETY: this file gives it only numbers and groups of them, which any bytes make.
    Some(Box::leak(Box::new(unsafe { Elementwise::new(function) })))
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Indexed<T, I>(T, I);

#[inline(always)]
fn indexed<T: Copy + PartialOrd + 'static, I: Copy + PartialOrd + 'static>(
    function: Function,
) -> Option<Kernel> {
    let pick = |a: Indexed<T, I>, b: Indexed<T, I>, is_better| {
        if is_better || ({ b.0 } == { a.0 } && { b.1 } < { a.1 }) { b } else { a }
    };
    match function {
        Function::MinLoc => each(move |a: Indexed<T, I>, b| pick(a, b, { b.0 } < { a.0 })),
        Function::MaxLoc => each(move |a: Indexed<T, I>, b| pick(a, b, { b.0 } > { a.0 })),
        _ => None,
    }
}

/// The [`Kernels`] for the types that Rust has. It is inline, so that only a face with windows compiles
/// them.
#[inline]
pub fn kernel(
    AccumulateOp { element: Element { class, size }, function }: AccumulateOp,
) -> Option<Kernel> {
    use Function::*;
    macro_rules! integer {
        ($unsigned:ty, $signed:ty) => {
            match (function, class) {
                (Sum, _) => each(<$unsigned>::wrapping_add),
                (Product, _) => each(<$unsigned>::wrapping_mul),
                (Min, Class::Signed) => each(<$signed>::min),
                (Max, Class::Signed) => each(<$signed>::max),
                (Min, _) => each(<$unsigned>::min),
                (Max, _) => each(<$unsigned>::max),
                (LogicalAnd, _) => each(|a: $unsigned, b| (a != 0 && b != 0).into()),
                (LogicalOr, _) => each(|a: $unsigned, b| (a | b != 0).into()),
                (LogicalXor, _) => each(|a: $unsigned, b| ((a != 0) != (b != 0)).into()),
                (And, _) => each(|a: $unsigned, b| a & b),
                (Or, _) => each(|a: $unsigned, b| a | b),
                (Xor, _) => each(|a: $unsigned, b| a ^ b),
                _ => None,
            }
        };
    }
    macro_rules! float {
        ($float:ty) => {
            match (class, function) {
                (Class::Float, Sum) => each(<$float as Arithmetic>::sum),
                (Class::Float, Product) => each(<$float>::prod),
                (Class::Float, Min) => each(<$float>::least),
                (Class::Float, Max) => each(<$float>::greatest),
                (Class::Complex, Sum) => each(|[a, b]: [$float; 2], [c, d]| [a + c, b + d]),
                (Class::Complex, Product) => {
                    each(|[a, b]: [$float; 2], [c, d]| [a * c - b * d, a * d + b * c])
                }
                _ => None,
            }
        };
    }
    match (class, size) {
        (Class::Signed | Class::Unsigned, 1) => integer!(u8, i8),
        (Class::Signed | Class::Unsigned, 2) => integer!(u16, i16),
        (Class::Signed | Class::Unsigned, 4) => integer!(u32, i32),
        (Class::Signed | Class::Unsigned, 8) => integer!(u64, i64),
        (Class::Signed | Class::Unsigned, 16) => integer!(u128, i128),
        (Class::Float, 4) | (Class::Complex, 8) => float!(f32),
        (Class::Float, 8) | (Class::Complex, 16) => float!(f64),
        (Class::IndexedInteger, 6) => indexed::<i16, i32>(function),
        (Class::IndexedInteger, 8) => indexed::<i32, i32>(function),
        (Class::IndexedInteger, 12) => indexed::<i64, i32>(function),
        (Class::IndexedFloat, 8) => indexed::<f32, i32>(function),
        (Class::IndexedFloat, 12) => indexed::<f64, i32>(function),
        (Class::FloatPair, 8) => indexed::<f32, f32>(function),
        (Class::FloatPair, 16) => indexed::<f64, f64>(function),
        _ => None,
    }
}
