//! The loops that copy, reduce and hash memory which other PEs may be using.

pub mod accumulate;
pub mod bytes;
pub mod combine;
mod copy;
pub mod half;
pub mod hash;
pub mod layout;
pub mod reduce;
pub mod strided;
