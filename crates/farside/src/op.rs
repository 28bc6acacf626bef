//! The built-in operators of reductions and scans. Any associative closure can take their place.
//!
//! ```
//! # farside::run(|job| {
//! let most = job.world().reduce_value(job.pe(), farside::op::max)?;
//! assert_eq!(most, job.pes() - 1);
//! # farside::Result::<()>::Ok(()) }).unwrap();
//! ```

use crate::number::Number;
use bytemuck::cast;
use farside_core::api::{Arithmetic, Ordered};
use std::ops::{BitAnd, BitOr, BitXor};

/// The sum. Integers wrap.
#[inline(always)]
pub fn sum<T: Number>(left: T, right: T) -> T {
    cast(T::AsNumber::sum(cast(left), cast(right)))
}

/// The product. Integers wrap.
#[inline(always)]
pub fn product<T: Number>(left: T, right: T) -> T {
    cast(T::AsNumber::prod(cast(left), cast(right)))
}

/// The minimum. If just one operand is NaN, the result is the other operand.
#[inline(always)]
pub fn min<T: Number>(left: T, right: T) -> T {
    cast(T::AsNumber::least(cast(left), cast(right)))
}

/// The maximum. If just one operand is NaN, the result is the other operand.
#[inline(always)]
pub fn max<T: Number>(left: T, right: T) -> T {
    cast(T::AsNumber::greatest(cast(left), cast(right)))
}

/// The bitwise AND.
#[inline(always)]
pub fn and<T: BitAnd<Output = T>>(left: T, right: T) -> T {
    left & right
}

/// The bitwise OR.
#[inline(always)]
pub fn or<T: BitOr<Output = T>>(left: T, right: T) -> T {
    left | right
}

/// The bitwise XOR.
#[inline(always)]
pub fn xor<T: BitXor<Output = T>>(left: T, right: T) -> T {
    left ^ right
}
