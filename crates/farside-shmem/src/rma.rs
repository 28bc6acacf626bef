//! Puts and gets.

use crate::call::{Call, bytes_of};
use farside_core::sys::atomic::Scalar;
use farside_core::sys::bytes::{Access, Bytes, Read, Write};
use farside_core::sys::strided::Blocks;
use farside_core::transport::shm::{Get, Load, Operation, Put, Store, Strided};
use std::marker::PhantomData;

#[inline(always)]
pub fn p<T: Scalar>(call: Call, dest: *mut T, value: T, pe: i32) {
    /// Unlike an atomic, it may be misaligned, as in a packed struct.
    #[cold]
    #[inline(never)]
    fn as_bytes<T: Scalar>(dest: *mut T, value: T, pe: i32, call: Call) {
        call.perform(Put(Bytes::of(&[value])), dest, pe);
    }
    match call.find(&Store(value), dest.addr(), pe) {
        Some(target) => Store(value).apply(target),
        None => as_bytes(dest, value, pe, call),
    }
}

#[inline(always)]
pub fn g<T: Scalar + Default>(call: Call, source: *const T, pe: i32) -> T {
    #[cold]
    #[inline(never)]
    fn as_bytes<T: Scalar + Default>(source: *const T, pe: i32, call: Call) -> T {
        let mut value = [T::default()];
        call.perform(Get(Bytes::of_mut(&mut value)), source, pe);
        value[0]
    }
    match call.find(&Load::<T>(PhantomData), source.addr(), pe) {
        Some(target) => target.load(),
        None => as_bytes(source, pe, call),
    }
}

#[inline(always)]
pub unsafe fn put<T>(call: Call, dest: *mut T, source: *const T, count: usize, pe: i32) {
    #[inline(never)]
    fn of_bytes(dest: *mut u8, source: Bytes<Read>, pe: i32, call: Call) {
        call.perform(Put(source), dest, pe);
    }
    // SAFETY: the C contract.
    of_bytes(dest.cast(), unsafe { Bytes::new(source.cast(), bytes_of::<T>(count)) }, pe, call);
}

#[inline(always)]
pub unsafe fn get<T>(call: Call, dest: *mut T, source: *const T, count: usize, pe: i32) {
    #[inline(never)]
    fn of_bytes(dest: Bytes<Write>, source: *const u8, pe: i32, call: Call) {
        call.perform(Get(dest), source, pe);
    }
    // SAFETY: the C contract.
    of_bytes(unsafe { Bytes::new(dest.cast(), bytes_of::<T>(count)) }, source.cast(), pe, call);
}

/// The standard asks for strides of at least a block. Any stride works here, as in older libraries.
#[inline(never)]
unsafe fn strided<A: Access>(
    call: Call,
    (local, local_stride): (*const u8, isize),
    (remote, remote_stride): (*const u8, isize),
    [count, block, element]: [usize; 3],
    pe: i32,
) where
    for<'a> Strided<'a, A>: Operation,
{
    let here = call.must(Blocks::new(count, block, local_stride, element));
    let there = call.must(Blocks::new(count, block, remote_stride, element));
    // SAFETY: the C contract covers the blocks, and the kernel touches nothing between them.
    let local = unsafe { Bytes::<A>::new(local.wrapping_sub(here.lead()), here.extent()) };
    call.perform(Strided { local, here, there }, remote.wrapping_sub(there.lead()), pe);
}

pub unsafe fn ibput<T>(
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
    unsafe { strided::<Read>(call, (source.cast(), sst), (dest.cast(), dst), sizes, pe) }
}

pub unsafe fn ibget<T>(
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
    unsafe { strided::<Write>(call, (dest.cast(), dst), (source.cast(), sst), sizes, pe) }
}

pub unsafe fn iput<T>(
    call: Call,
    dest: *mut T,
    source: *const T,
    dst: isize,
    sst: isize,
    count: usize,
    pe: i32,
) {
    // SAFETY: the C contract.
    unsafe { ibput(call, dest, source, dst, sst, 1, count, pe) }
}

pub unsafe fn iget<T>(
    call: Call,
    dest: *mut T,
    source: *const T,
    dst: isize,
    sst: isize,
    count: usize,
    pe: i32,
) {
    // SAFETY: the C contract.
    unsafe { ibget(call, dest, source, dst, sst, 1, count, pe) }
}
