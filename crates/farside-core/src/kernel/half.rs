//! 16-bit floating-point numbers, for reductions.
//!
//! An operator works in `f32`, and rounds its result to the nearest 16-bit number, with ties to even. The conversions have no branch
//! that the compiler cannot turn into a selection, so a loop over them is vectorised.

use super::reduce::{Arithmetic, Ordered};

/// IEEE 754's binary16: 5 bits of exponent, and 10 of fraction.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Half(u16);

/// The upper half of an `f32`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bfloat16(u16);

/// Shifts `bits` right, and rounds to even.
#[inline(always)]
fn round_off(bits: u32, shift: u32) -> u32 {
    bits.wrapping_add((1 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift
}

impl Half {
    /// The difference between the two types' biases, in the place of an `f32`'s exponent.
    const REBIAS: u32 = (127 - 15) << 23;
    /// The smallest step between two values.
    const STEP: f32 = 1.0 / (1 << 24) as f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        let (sign, rest) = (u32::from(self.0 & 0x8000) << 16, u32::from(self.0 & 0x7fff));
        let subnormal = (rest as i32 as f32 * Self::STEP).to_bits();
        let normal = (rest << 13) + if rest >= 0x7c00 { 2 * Self::REBIAS } else { Self::REBIAS };
        f32::from_bits(sign | if rest < 0x400 { subnormal } else { normal })
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        let (sign, size) = (value.to_bits() >> 16 & 0x8000, value.abs());
        // The last bit of an `f32` near 0.5 is worth one step, so the addition rounds.
        let subnormal = (size + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let normal = round_off(size.to_bits().wrapping_sub(Self::REBIAS), 13).min(0x7c00);
        let rest = if size < 1024.0 * Self::STEP { subnormal } else { normal };
        Self((sign | if value.is_nan() { 0x7e00 } else { rest }) as u16)
    }
}

impl Bfloat16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn round(value: f32) -> Self {
        Self(if value.is_nan() { 0x7fc0 } else { round_off(value.to_bits(), 16) } as u16)
    }
}

macro_rules! through_f32 {
    ($($number:ty),*) => {$(
        // SAFETY: it is a `u16`.
        unsafe impl Arithmetic for $number {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                Self::round(self.widen() + other.widen())
            }
            #[inline(always)]
            fn prod(self, other: Self) -> Self {
                Self::round(self.widen() * other.widen())
            }
        }
        impl Ordered for $number {
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                if other.widen() < self.widen() || self.widen().is_nan() { other } else { self }
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                if other.widen() > self.widen() || self.widen().is_nan() { other } else { self }
            }
        }
    )*};
}

through_f32!(Half, Bfloat16);

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks every number of a type that has this many bits of fraction, and the values around each midpoint.
    fn converts_exactly(fraction: i32, widen: fn(u16) -> f32, round: fn(f32) -> u16) {
        let (infinity, bias) = (0x7fff >> fraction << fraction, (1 << (14 - fraction)) - 1);
        let exact = |bits: u16| {
            let (exponent, rest) = (i32::from(bits >> fraction), bits % (1 << fraction));
            let leading = u16::from(exponent > 0) << fraction;
            f64::from(leading + rest) * 2f64.powi(exponent.max(1) - bias - fraction)
        };
        for bits in 0..infinity {
            let middle = ((exact(bits) + exact(bits + 1)) / 2.0) as f32;
            let values = [widen(bits), middle.next_down(), middle, middle.next_up()];
            let nearest = [bits, bits, bits + bits % 2, bits + 1];
            assert_eq!((f64::from(widen(bits)), widen(bits | 0x8000)), (exact(bits), -widen(bits)));
            assert_eq!(values.map(round), nearest);
            assert_eq!(values.map(|value| round(-value) ^ 0x8000), nearest);
        }
        assert_eq!([f32::MAX, widen(infinity)].map(round), [infinity; 2]);
        assert!(widen(infinity).is_infinite() && widen(round(widen(infinity + 1))).is_nan());
    }

    #[test]
    fn every_value_is_rounded_to_the_nearest_with_ties_to_even() {
        converts_exactly(10, |bits| Half(bits).widen(), |value| Half::round(value).0);
        converts_exactly(7, |bits| Bfloat16(bits).widen(), |value| Bfloat16::round(value).0);
    }
}
