//! Atomic memory operations.

use crate::call::Call;
use farside_core::api::{Bytes, Fetch, Integer, Load, Nonblocking, Scalar, Store, Swap, Update};
use std::marker::PhantomData;

/// Defines an atomic that returns the old value, its `_nbi` form, and optionally its non-fetching
/// form.
macro_rules! fetching {
    ($name:ident $nbi:ident $non_fetching:ident, $bound:ident $kind:ident, $pointer:ty, ($($value:ident),*) => $operation:expr) => {
        fetching!($name $nbi, $bound $kind, $pointer, ($($value),*) => $operation);

        #[inline(always)]
        pub fn $non_fetching<T: $bound>(call: Call, address: $pointer, $($value: T,)* pe: i32) {
            crate::session::update(call, $operation, address, pe);
        }
    };
    ($name:ident $nbi:ident, $bound:ident $kind:ident, $pointer:ty, ($($value:ident),*) => $operation:expr) => {
        #[inline(always)]
        pub fn $name<T: $bound>(call: Call, address: $pointer, $($value: T,)* pe: i32) -> T {
            call.perform($operation, address, pe)
        }

        #[inline(always)]
        pub unsafe fn $nbi<T: $bound>(call: Call, old: *mut T, address: $pointer, $($value: T,)* pe: i32) {
            call.require("fetch", old, 1);
            // SAFETY: the C contract.
            let fetch = unsafe { Nonblocking::new(Fetch::<$kind<T>>($operation, Bytes::new(old.cast(), size_of::<T>()))) };
            call.perform(fetch, address, pe);
        }
    };
}

fetching!(fetch fetch_nbi, Scalar Load, *const T, () => Load(PhantomData));
fetching!(swap swap_nbi, Scalar Swap, *mut T, (value) => Swap(value));
fetching!(compare_swap compare_swap_nbi, Integer Update, *mut T, (cond, value) => Update::CompareSwap(cond, value));
fetching!(fetch_inc fetch_inc_nbi inc, Integer Update, *mut T, () => Update::Add(T::ONE));
fetching!(fetch_add fetch_add_nbi add, Integer Update, *mut T, (value) => Update::Add(value));
fetching!(fetch_and fetch_and_nbi and, Integer Update, *mut T, (value) => Update::And(value));
fetching!(fetch_or fetch_or_nbi or, Integer Update, *mut T, (value) => Update::Or(value));
fetching!(fetch_xor fetch_xor_nbi xor, Integer Update, *mut T, (value) => Update::Xor(value));

#[inline(always)]
pub fn set<T: Scalar>(call: Call, address: *mut T, value: T, pe: i32) {
    call.perform(Store(value), address, pe);
}
