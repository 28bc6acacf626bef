//! The operators of accumulates, in a form that can be sent to a target, and their kernels.

use crate::kernel::reduce::{Arithmetic, Elementwise, Fold, Ordered};
use bytemuck::{CheckedBitPattern, NoUninit};

/// What sort of value an element is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub enum Class {
    /// Bytes, which can only be moved and compared.
    Opaque,
    /// A signed integer.
    Signed,
    /// An unsigned integer, or a Boolean.
    Unsigned,
    /// An IEEE floating-point number.
    Float,
    /// A complex number: two IEEE numbers.
    Complex,
    /// C's `long double`.
    Extended,
    /// A complex number: two `long double`s.
    ExtendedComplex,
    /// An integer, and a 32-bit index right after it.
    IndexedInteger,
    /// An IEEE number, and a 32-bit index right after it.
    IndexedFloat,
    /// A `long double`, and a 32-bit index right after it.
    IndexedExtended,
    /// An IEEE number, and an index of the same type.
    FloatPair,
}

/// The type of an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Element {
    /// What sort of value the element is.
    pub class: Class,
    /// The element's size in bytes, without padding.
    pub size: u8,
}

/// What an accumulate does with the target's element and the origin's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
#[expect(missing_docs, reason = "they have MPI's meanings")]
pub enum Function {
    Sum,
    Replace,
    /// `MPI_NO_OP`: leaves the target as it is, and has no operand.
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
    /// The operand is two elements: the new value, and then the value that the target must hold in
    /// order to be replaced.
    CompareSwap,
}

/// A function on elements of one type.
#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct AccumulateOp {
    /// The type of the elements.
    pub element: Element,
    /// The function that combines them.
    pub function: Function,
}

/// What a transfer does at its target.
#[derive(Clone, Copy, Debug)]
pub enum Opcode {
    /// Writes the target's bytes.
    Put,
    /// Reads the target's bytes.
    Get,
    /// Combines an operand with the target's elements atomically, and may fetch their previous
    /// values.
    Accumulate(AccumulateOp),
}

impl Opcode {
    /// An accumulate on one unsigned word of `len` bytes.
    pub fn on_word(len: usize, function: Function) -> Self {
        Self::Accumulate(AccumulateOp {
            element: Element { class: Class::Unsigned, size: len as u8 },
            function,
        })
    }

    /// The opcode that fetches the same bytes with the same atomicity, and changes nothing.
    #[inline]
    pub(crate) fn reading(self) -> Self {
        match self {
            Self::Accumulate(operator) => {
                Self::Accumulate(AccumulateOp { function: Function::Keep, ..operator })
            }
            _ => Self::Get,
        }
    }

    /// The size of an element in bytes. A transfer is never split inside an element.
    #[inline]
    pub(crate) fn element(self) -> usize {
        if let Self::Accumulate(operator) = self { operator.element.size.max(1).into() } else { 1 }
    }

    /// The size of the operand in bytes, for `len` bytes of the target.
    #[inline]
    pub(crate) fn operand(self, len: usize) -> usize {
        match self {
            Self::Get | Self::Accumulate(AccumulateOp { function: Function::Keep, .. }) => 0,
            Self::Accumulate(AccumulateOp { function: Function::CompareSwap, .. }) => 2 * len,
            _ => len,
        }
    }
}

/// The loop that applies a function to arrays of elements.
pub type AccumulateKernel = &'static (dyn Fold + Sync);

/// Finds an operator's kernel. There is none if the function only moves or compares bytes, or does
/// not apply to the element type.
pub type KernelLookup = fn(AccumulateOp) -> Option<AccumulateKernel>;

/// Makes a kernel of a function of two numbers. The closure is zero-sized, so the box allocates
/// nothing.
#[inline(always)]
fn elementwise<T: Copy + 'static>(
    function: impl Fn(T, T) -> T + Sync + 'static,
) -> Option<AccumulateKernel> {
    // SAFETY: in this file `T` is always a number or a group of numbers, so any bytes are a valid
    // `T`.
    Some(Box::leak(Box::new(unsafe { Elementwise::new(function) })))
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Indexed<T, I>(T, I);

#[inline(always)]
fn indexed<T: Copy + PartialOrd + 'static, I: Copy + PartialOrd + 'static>(
    function: Function,
) -> Option<AccumulateKernel> {
    let pick = |a: Indexed<T, I>, b: Indexed<T, I>, is_better| {
        if is_better || ({ b.0 } == { a.0 } && { b.1 } < { a.1 }) { b } else { a }
    };
    match function {
        Function::MinLoc => elementwise(move |a: Indexed<T, I>, b| pick(a, b, { b.0 } < { a.0 })),
        Function::MaxLoc => elementwise(move |a: Indexed<T, I>, b| pick(a, b, { b.0 } > { a.0 })),
        _ => None,
    }
}

/// The [`KernelLookup`] for the types that Rust has. It is inline, so that only a front end with
/// windows compiles the kernels.
#[inline]
pub fn kernel(
    AccumulateOp { element: Element { class, size }, function }: AccumulateOp,
) -> Option<AccumulateKernel> {
    use Function::*;
    macro_rules! integer {
        ($unsigned:ty, $signed:ty) => {
            match (function, class) {
                (Sum, _) => elementwise(<$unsigned>::wrapping_add),
                (Product, _) => elementwise(<$unsigned>::wrapping_mul),
                (Min, Class::Signed) => elementwise(<$signed>::min),
                (Max, Class::Signed) => elementwise(<$signed>::max),
                (Min, _) => elementwise(<$unsigned>::min),
                (Max, _) => elementwise(<$unsigned>::max),
                (LogicalAnd, _) => elementwise(|a: $unsigned, b| (a != 0 && b != 0).into()),
                (LogicalOr, _) => elementwise(|a: $unsigned, b| (a | b != 0).into()),
                (LogicalXor, _) => elementwise(|a: $unsigned, b| ((a != 0) != (b != 0)).into()),
                (And, _) => elementwise(|a: $unsigned, b| a & b),
                (Or, _) => elementwise(|a: $unsigned, b| a | b),
                (Xor, _) => elementwise(|a: $unsigned, b| a ^ b),
                _ => None,
            }
        };
    }
    macro_rules! float {
        ($float:ty) => {
            match (class, function) {
                (Class::Float, Sum) => elementwise(<$float as Arithmetic>::sum),
                (Class::Float, Product) => elementwise(<$float>::prod),
                (Class::Float, Min) => elementwise(<$float>::least),
                (Class::Float, Max) => elementwise(<$float>::greatest),
                (Class::Complex, Sum) => elementwise(|[a, b]: [$float; 2], [c, d]| [a + c, b + d]),
                (Class::Complex, Product) => {
                    elementwise(|[a, b]: [$float; 2], [c, d]| [a * c - b * d, a * d + b * c])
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
