//! Builds the collective calls that the engine runs later, for nonblocking routines and for plans.

use crate::collective::Buffers;
use farside_core::api::{
    BoxedFold, CollectiveCall, CollectiveOp, Error, ReduceKind, Result, Strides,
};

#[inline(never)]
pub fn broadcast(buffers: Buffers, size: usize, count: usize, root: i32) -> Result<CollectiveCall> {
    if root as usize >= size {
        return Err(Error::NoSuchPe { argument: "PE_root", rank: root as isize, size });
    }
    let (dest, source) = (buffers.try_span(count)?, buffers.try_span(count)?);
    Ok(CollectiveCall::new(
        CollectiveOp::Broadcast { len: dest.len(), root: root as usize },
        dest,
        source,
    ))
}

#[inline(never)]
pub fn collect(buffers: Buffers, _: usize, count: usize) -> Result<CollectiveCall> {
    let source = buffers.try_span(count)?;
    Ok(CollectiveCall::new(CollectiveOp::Collect { len: source.len() }, buffers.room()?, source))
}

#[inline(never)]
pub fn fcollect(buffers: Buffers, size: usize, count: usize) -> Result<CollectiveCall> {
    let (dest, source) = (buffers.try_span(count.saturating_mul(size))?, buffers.try_span(count)?);
    Ok(CollectiveCall::new(CollectiveOp::Fcollect { len: source.len() }, dest, source))
}

#[inline(never)]
pub fn alltoall(buffers: Buffers, size: usize, count: usize) -> Result<CollectiveCall> {
    let total = count.saturating_mul(size);
    let (dest, source) = (buffers.try_span(total)?, buffers.try_span(total)?);
    Ok(CollectiveCall::new(CollectiveOp::Alltoall { len: count * buffers.element }, dest, source))
}

#[inline(never)]
pub fn alltoalls(
    buffers: Buffers,
    size: usize,
    dst: isize,
    sst: isize,
    count: usize,
) -> Result<CollectiveCall> {
    let (dest, source) = buffers.strided(count.saturating_mul(size), dst, sst)?;
    let spacing = Strides { dest: dst as usize, source: sst as usize, element: buffers.element };
    Ok(CollectiveCall::new(CollectiveOp::Alltoall { len: count * buffers.element }, dest, source)
        .strided(spacing))
}

#[inline(never)]
pub fn reduce(
    buffers: Buffers,
    count: usize,
    operator: BoxedFold,
    kind: ReduceKind,
) -> Result<CollectiveCall> {
    Ok(CollectiveCall::reduce(buffers.try_span(count)?, buffers.try_span(count)?, operator, kind))
}

/// Defines the C routine of each collective that has buffers.
///
/// `$first` is the parameter before the buffers, and `$last` is an optional parameter at the end.
/// Each routine calls `$submit` with these two and a closure that builds the `CollectiveCall` from
/// the team's size.
macro_rules! collectives {
    ($first:ident: $first_type:ty, $($last:ident: $last_type:ty,)? => $submit:ident) => {
        collectives!(@each ($first: $first_type) ($($last: $last_type)?) $submit:
            broadcast(count: usize, root: i32);
            collect(count: usize);
            fcollect(count: usize);
            alltoall(count: usize);
            alltoalls(dst: isize, sst: isize, count: usize);
            reduce = All;
            inscan = Inclusive;
            exscan = Exclusive;
        );
    };
    (@each $first:tt $last:tt $submit:ident: $($name:ident $(($($list:tt)*))? $(= $kind:ident)?;)*) => {
        $(collectives!(@one $first $last $submit $name $(($($list)*))? $($kind)?);)*
    };
    (@one ($first:ident: $first_type:ty) ($($last:ident: $last_type:ty)?) $submit:ident $name:ident ($($argument:ident: $type:ty),*)) => {
        pub unsafe fn $name<T>(
            call: Call, $first: $first_type, dest: *mut T, source: *const T, $($argument: $type,)* $($last: $last_type)?
        ) -> i32 {
            let buffers = $crate::collective::Buffers::new(call, dest, source);
            // SAFETY: the C contract.
            unsafe { $submit(call, $first, $($last,)? &|size| $crate::deferred::$name(buffers, size, $($argument),*)) }
        }
    };
    (@one ($first:ident: $first_type:ty) ($($last:ident: $last_type:ty)?) $submit:ident $name:ident $kind:ident) => {
        pub unsafe fn $name<T, O: $crate::operator::ReduceOp<T>>(
            call: Call, $first: $first_type, dest: *mut T, source: *const T, count: usize, $($last: $last_type)?
        ) -> i32 {
            let buffers = $crate::collective::Buffers::new(call, dest, source);
            let kind = farside_core::api::ReduceKind::$kind;
            let make = |_| $crate::deferred::reduce(buffers, count, O::boxed(), kind);
            // SAFETY: the C contract.
            unsafe { $submit(call, $first, $($last,)? &make) }
        }
    };
}

pub(crate) use collectives;
