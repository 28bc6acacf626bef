//! The atomic operations, as values for a plan's steps.

use crate::number::{Atomic, AtomicInteger};
use farside_core::api::{self, Update, bits};
use std::marker::PhantomData;

/// What an atomic step of a [`Plan`](crate::Plan) does. Each constructor stands for the
/// [`RemoteCell`](crate::RemoteCell) method of the same name.
#[derive(Clone, Copy, Debug)]
pub struct AtomicOp<T>(pub(crate) api::Atomic, PhantomData<T>);

impl<T: Atomic> AtomicOp<T> {
    /// Writes `value`. With [`Plan::fetch_atomic`](crate::Plan::fetch_atomic), this is a swap.
    pub fn store(value: T) -> Self {
        Self(api::Atomic::Store(bits(value)), PhantomData)
    }
}

impl<T: AtomicInteger> AtomicOp<T> {
    fn update(update: Update<T>) -> Self {
        Self(api::Atomic::Update(update.map(bits)), PhantomData)
    }

    /// Writes `new` if the element holds `current`.
    pub fn compare_exchange(current: T, new: T) -> Self {
        Self::update(Update::CompareSwap(current, new))
    }

    /// Adds `value`.
    pub fn add(value: T) -> Self {
        Self::update(Update::Add(value))
    }

    /// Applies a bitwise AND with `value`.
    pub fn and(value: T) -> Self {
        Self::update(Update::And(value))
    }

    /// Applies a bitwise OR with `value`.
    pub fn or(value: T) -> Self {
        Self::update(Update::Or(value))
    }

    /// Applies a bitwise XOR with `value`.
    pub fn xor(value: T) -> Self {
        Self::update(Update::Xor(value))
    }
}
