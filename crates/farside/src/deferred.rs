//! Builds the collective calls that scopes and plans hand to the engine to run later. Their buffers
//! and operators are only borrowed, which [`Borrowing`] tracks.

use crate::bounds::member;
use crate::collective::{alltoall_count, checked_pair, is_one_word, kernel};
use crate::slice::Slice;
use crate::team::Team;
use bytemuck::Pod;
use farside_core::api::{
    BoxedFold, Bytes, CollectiveCall, CollectiveOp, Fold, Member, Read, ReduceKind, Span, Strides,
    Value, Write,
};
use std::marker::PhantomData;
use std::sync::Arc;

/// A value whose type claims to be `'static`, but which really holds borrows that last for `'a`.
pub struct Borrowing<'a, T>(T, PhantomData<&'a ()>);

impl<'a, T> Borrowing<'a, T> {
    /// Removes the lifetime, so that the engine can store the value.
    ///
    /// # Safety
    /// The result is not used after `'a`. If it holds an operator, it is also dropped within `'a`.
    #[inline]
    pub unsafe fn unbind(self) -> T {
        self.0
    }
}

/// Boxes `operator` as a reduction kernel for the engine.
pub fn operator<'a, T: Pod>(
    operator: impl Fn(T, T) -> T + Send + Sync + 'a,
) -> Borrowing<'a, BoxedFold> {
    let kernel: Box<dyn Fold + Send + Sync + 'a> = Box::new(kernel(operator));
    // SAFETY: only the lifetime changes, and the result keeps it.
    Borrowing(
        unsafe { std::mem::transmute::<Box<dyn Fold + Send + Sync + 'a>, BoxedFold>(kernel) },
        PhantomData,
    )
}

#[inline]
fn on_slices<'a, T: Pod>(
    (dest, source): (Slice<'a, T>, Slice<'a, T>),
    make: impl FnOnce(Span<'static, Write>, Span<'static, Read>) -> CollectiveCall,
) -> Borrowing<'a, CollectiveCall> {
    // SAFETY: every `make` in this module stores the buffers only in the call that it returns, and
    // the result keeps `'a`.
    Borrowing(
        unsafe { make(dest.span().unbound(), source.span().readable().unbound()) }.strict(),
        PhantomData,
    )
}

fn on_value<'a, T: Pod>(
    value: T,
    make: impl FnOnce(Span<'static, Write>, Span<'static, Read>) -> CollectiveCall,
) -> (Borrowing<'a, CollectiveCall>, Arc<Value>) {
    is_one_word::<T>();
    let buffer = Arc::<Value>::default();
    buffer.bytes(size_of::<T>()).copy_from(Bytes::of(&[value]));
    // SAFETY: every `make` in this module stores the buffers only in the call that it returns.
    (
        Borrowing(unsafe { CollectiveCall::by_value(&buffer, size_of::<T>(), make) }, PhantomData),
        buffer,
    )
}

pub fn sync<'a>(is_quiet: bool) -> Borrowing<'a, CollectiveCall> {
    Borrowing(
        if is_quiet { CollectiveCall::barrier() } else { CollectiveCall::sync() },
        PhantomData,
    )
}

#[inline]
#[track_caller]
pub fn broadcast<'a, T: Pod>(
    team: &Team,
    dest: Slice<'a, T>,
    source: Slice<'a, T>,
    root: usize,
) -> Borrowing<'a, CollectiveCall> {
    member(team.core().pe_set(), root);
    on_slices(checked_pair(dest, source, 1), |dest, source| {
        CollectiveCall::new(CollectiveOp::Broadcast { len: dest.len(), root }, dest, source)
    })
}

#[track_caller]
pub fn broadcast_value<'a, T: Pod>(
    team: &Team,
    value: T,
    root: usize,
) -> (Borrowing<'a, CollectiveCall>, Arc<Value>) {
    member(team.core().pe_set(), root);
    on_value(value, |dest, source| {
        CollectiveCall::new(CollectiveOp::Broadcast { len: dest.len(), root }, dest, source)
    })
}

#[track_caller]
pub fn fcollect<'a, T: Pod>(
    team: &Team,
    dest: Slice<'a, T>,
    source: Slice<'a, T>,
) -> Borrowing<'a, CollectiveCall> {
    on_slices(checked_pair(dest, source, team.size()), |dest, source| {
        CollectiveCall::new(CollectiveOp::Fcollect { len: source.len() }, dest, source)
    })
}

/// When the call completes, the returned `Value` holds the total number of bytes collected.
pub fn collect<'a, T: Pod>(
    dest: Slice<'a, T>,
    source: Slice<'a, T>,
) -> (Borrowing<'a, CollectiveCall>, Arc<Value>) {
    let total = Arc::default();
    let call = on_slices((dest, source), |dest, source| {
        CollectiveCall::new(CollectiveOp::Collect { len: source.len() }, dest, source)
            .with_total_in(&total)
    });
    (call, total)
}

#[inline]
#[track_caller]
pub fn alltoall<'a, T: Pod>(
    team: &Team,
    dest: (Slice<'a, T>, usize),
    source: (Slice<'a, T>, usize),
) -> Borrowing<'a, CollectiveCall> {
    let len = alltoall_count(team.size(), (dest.0.len(), dest.1), (source.0.len(), source.1))
        * size_of::<T>();
    let spacing = Strides { dest: dest.1, source: source.1, element: size_of::<T>() };
    on_slices((dest.0, source.0), |dest, source| {
        let call = CollectiveCall::new(CollectiveOp::Alltoall { len }, dest, source);
        if (spacing.dest, spacing.source) == (1, 1) { call } else { call.strided(spacing) }
    })
}

#[inline]
#[track_caller]
pub fn reduce<'a, T: Pod>(
    dest: Slice<'a, T>,
    source: Slice<'a, T>,
    operator: Borrowing<'a, BoxedFold>,
    kind: ReduceKind,
) -> Borrowing<'a, CollectiveCall> {
    on_slices(checked_pair(dest, source, 1), |dest, source| {
        CollectiveCall::reduce(dest, source, operator.0, kind)
    })
}

pub fn reduce_value<'a, T: Pod>(
    value: T,
    operator: Borrowing<'a, BoxedFold>,
    kind: ReduceKind,
) -> (Borrowing<'a, CollectiveCall>, Arc<Value>) {
    on_value(value, |dest, source| CollectiveCall::reduce(dest, source, operator.0, kind))
}
