//! Puts and gets.

use crate::call::Call;
use crate::constants::CTX_DEFAULT;
use farside_core::api::{
    Access, Blocks, Bytes, Get, Load, Nonblocking, Put, Read, Routed, Scalar, Store, Strided, Write,
};
use std::marker::PhantomData;

#[inline(always)]
pub fn p<T: Scalar>(call: Call, dest: *mut T, value: T, pe: i32) {
    /// The slow path copies bytes, because unlike an atomic's target, `dest` may be misaligned, as
    /// in a packed struct.
    #[cold]
    #[inline(never)]
    fn as_bytes<T: Scalar>(dest: usize, Store(value): Store<T>, pe: i32, call: Call) {
        call.perform(Put(Bytes::of(&[value])), dest as *const T, pe);
    }
    call.perform_or(Store(value), dest, pe, as_bytes);
}

#[inline(always)]
pub fn g<T: Scalar + Default>(call: Call, source: *const T, pe: i32) -> T {
    #[cold]
    #[inline(never)]
    fn as_bytes<T: Scalar + Default>(source: usize, _: Load<T>, pe: i32, call: Call) -> T {
        let mut value = [T::default()];
        call.perform(Get(Bytes::of_mut(&mut value)), source as *const T, pe);
        value[0]
    }
    call.perform_or(Load(PhantomData), source, pe, as_bytes)
}

/// Performs a put or a get out of line, so that all element types share the code. There are two
/// copies of that code: the one for the default context skips the context lookup.
#[inline(always)]
fn transfer<O: Routed<Output = ()>>(call: Call, operation: O, address: *const u8, pe: i32) {
    #[inline(never)]
    fn on<O: Routed<Output = ()>, const DEFAULT: bool>(
        address: *const u8,
        operation: O,
        pe: i32,
        mut call: Call,
    ) {
        if DEFAULT {
            call.context = CTX_DEFAULT;
        }
        call.perform(operation, address, pe);
    }
    match call.context {
        CTX_DEFAULT => on::<O, true>(address, operation, pe, call),
        _ => on::<O, false>(address, operation, pe, call),
    }
}

#[inline(always)]
pub unsafe fn put<T>(call: Call, dest: *mut T, source: *const T, count: usize, pe: i32) {
    // SAFETY: the C contract.
    transfer(call, Put(unsafe { call.local(source, count) }), dest.cast(), pe);
}

#[inline(always)]
pub unsafe fn get<T>(call: Call, dest: *mut T, source: *const T, count: usize, pe: i32) {
    // SAFETY: the C contract.
    transfer(call, Get(unsafe { call.local(dest, count) }), source.cast(), pe);
}

#[inline(always)]
pub unsafe fn put_nbi<T>(call: Call, dest: *mut T, source: *const T, count: usize, pe: i32) {
    // SAFETY: the C contract.
    let put = unsafe { Nonblocking::new(Put(call.local(source, count))) };
    transfer(call, put, dest.cast(), pe);
}

#[inline(always)]
pub unsafe fn get_nbi<T>(call: Call, dest: *mut T, source: *const T, count: usize, pe: i32) {
    // SAFETY: the C contract.
    let get = unsafe { Nonblocking::new(Get(call.local(dest, count))) };
    transfer(call, get, source.cast(), pe);
}

/// The standard asks for strides of at least a block. Any stride works here, as in older libraries.
#[inline(never)]
unsafe fn strided<A: Access>(
    call: Call,
    (local, local_stride): (*const u8, isize),
    (remote, remote_stride): (*const u8, isize),
    [count, block, element]: [usize; 3],
    (pe, blocks): (i32, bool),
) where
    for<'a> Strided<'a, A>: Routed<Output = ()>,
    for<'a> Nonblocking<Strided<'a, A>>: Routed<Output = ()>,
{
    let here = call.must(Blocks::new(count, block, local_stride, element));
    let there = call.must(Blocks::new(count, block, remote_stride, element));
    call.require(if A::WRITES { "dest" } else { "source" }, local, here.extent());
    // SAFETY: the C contract covers the blocks, and the kernel touches nothing between them.
    let local = unsafe { Bytes::<A>::new(local.wrapping_sub(here.lead()), here.extent()) };
    let (transfer, remote) = (Strided { local, here, there }, remote.wrapping_sub(there.lead()));
    if blocks {
        call.perform(transfer, remote, pe)
    } else {
        // SAFETY: the C contract.
        call.perform(unsafe { Nonblocking::new(transfer) }, remote, pe)
    }
}

pub unsafe fn ibput<T, const BLOCKS: bool>(
    call: Call,
    dest: *mut T,
    source: *const T,
    dst: isize,
    sst: isize,
    block: usize,
    count: usize,
    pe: i32,
) {
    let sizes = [count, block, size_of::<T>()];
    // SAFETY: the C contract.
    unsafe { strided::<Read>(call, (source.cast(), sst), (dest.cast(), dst), sizes, (pe, BLOCKS)) }
}

pub unsafe fn ibget<T, const BLOCKS: bool>(
    call: Call,
    dest: *mut T,
    source: *const T,
    dst: isize,
    sst: isize,
    block: usize,
    count: usize,
    pe: i32,
) {
    let sizes = [count, block, size_of::<T>()];
    // SAFETY: the C contract.
    unsafe { strided::<Write>(call, (dest.cast(), dst), (source.cast(), sst), sizes, (pe, BLOCKS)) }
}

pub unsafe fn iput<T, const BLOCKS: bool>(
    call: Call,
    dest: *mut T,
    source: *const T,
    dst: isize,
    sst: isize,
    count: usize,
    pe: i32,
) {
    // SAFETY: the C contract.
    unsafe { ibput::<T, BLOCKS>(call, dest, source, dst, sst, 1, count, pe) }
}

pub unsafe fn iget<T, const BLOCKS: bool>(
    call: Call,
    dest: *mut T,
    source: *const T,
    dst: isize,
    sst: isize,
    count: usize,
    pe: i32,
) {
    // SAFETY: the C contract.
    unsafe { ibget::<T, BLOCKS>(call, dest, source, dst, sst, 1, count, pe) }
}
