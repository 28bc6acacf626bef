//! Atomic steps. A fetching step takes a pointer for the old value, as the `_nbi` routines do.

use super::edit::{add as add_step, local};
use crate::call::Call;
use crate::handle::PlanHandle;
use farside_core::api::{Atomic, Integer, Scalar, Step, Update, bits};

unsafe fn change<T>(
    call: Call,
    plan: PlanHandle,
    old: Option<*mut T>,
    dest: *mut T,
    atomic: Atomic,
    pe: i32,
) -> i32 {
    add_step(call, plan, &|check| {
        // SAFETY: the C contract.
        let old =
            old.map(|old| unsafe { local("fetch", old.cast(), size_of::<T>()) }).transpose()?;
        Ok(Step::Atomic { word: check.word("dest", dest.addr(), size_of::<T>(), pe)?, atomic, old })
    })
}

pub unsafe fn fetch<T>(
    call: Call,
    plan: PlanHandle,
    old: *mut T,
    source: *const T,
    pe: i32,
) -> i32 {
    add_step(call, plan, &|check| {
        // SAFETY: the C contract.
        let old = unsafe { local("fetch", old.cast(), size_of::<T>()) }?;
        Ok(Step::Fetch { word: check.word("source", source.addr(), size_of::<T>(), pe)?, old })
    })
}

macro_rules! steps {
    ($($bound:ident ($($value:ident),*) $atomic:expr => $($non_fetching:ident)?, $($fetching:ident)?;)*) => {$(
        steps!(@one $($non_fetching)? () None, $bound ($($value),*) $atomic);
        steps!(@one $($fetching)? (old) Some(old), $bound ($($value),*) $atomic);
    )*};
    (@one $name:ident ($($old:ident)?) $old_pointer:expr, $bound:ident ($($value:ident),*) $atomic:expr) => {
        pub unsafe fn $name<T: $bound>(call: Call, plan: PlanHandle, $($old: *mut T,)? dest: *mut T, $($value: T,)* pe: i32) -> i32 {
            let atomic = $atomic;
            // SAFETY: the C contract.
            unsafe { change(call, plan, $old_pointer, dest, atomic, pe) }
        }
    };
    (@one ($($old:ident)?) $($rest:tt)*) => {};
}

steps! {
    Scalar (value) Atomic::Store(bits(value)) => set, ;
    Scalar (value) Atomic::Swap(bits(value)) => , swap;
    Integer (cond, value) Atomic::Update(Update::CompareSwap(bits(cond), bits(value))) => , compare_swap;
    Integer () Atomic::Update(Update::Add(1)) => inc, fetch_inc;
    Integer (value) Atomic::Update(Update::Add(bits(value))) => add, fetch_add;
    Integer (value) Atomic::Update(Update::And(bits(value))) => and, fetch_and;
    Integer (value) Atomic::Update(Update::Or(bits(value))) => or, fetch_or;
    Integer (value) Atomic::Update(Update::Xor(bits(value))) => xor, fetch_xor;
}
