//! The symmetric heap.

use crate::call::Call;
use crate::state;
use farside_core::api::{Error, Heap, Pe, Purpose, Result, process};
use std::ptr::null_mut;

/// Runs a collective heap `request`, and returns the block's address, or null if memory ran out.
fn block(call: Call, request: impl FnOnce(&mut Heap) -> Result<usize>) -> *mut u8 {
    let engine = call.engine();

    let address = request(&mut engine.heap());
    state::refresh_maps(engine);
    match address {
        Ok(address) => return std::ptr::with_exposed_provenance_mut(address),
        Err(Error::OutOfMemory { .. }) if engine.me() != Pe(0) => {}
        Err(error @ Error::OutOfMemory { .. }) => call.explain(error),
        Err(error) => call.fail(error),
    }
    null_mut()
}

fn allocate(call: Call, size: usize, alignment: usize, purpose: Purpose) -> *mut u8 {
    if size == 0 {
        call.engine();
        return null_mut();
    }
    block(call, |heap| heap.allocate(size, alignment, purpose))
}

pub fn malloc(call: Call, size: usize) -> *mut u8 {
    allocate(call, size, 1, Purpose::Bytes)
}

/// All of the heap suits atomics and signals, so the hints change nothing.
pub fn malloc_with_hints(call: Call, size: usize, _hints: i64) -> *mut u8 {
    malloc(call, size)
}

pub fn calloc(call: Call, count: usize, size: usize) -> *mut u8 {
    allocate(call, count.saturating_mul(size), 1, Purpose::Zeroed)
}

pub fn align(call: Call, alignment: usize, size: usize) -> *mut u8 {
    allocate(call, size, alignment, Purpose::Bytes)
}

pub fn size(call: Call) -> usize {
    call.engine().heap().capacity()
}

pub fn free_space(call: Call) -> usize {
    call.engine().heap().free_space()
}

pub fn realloc(call: Call, address: *mut u8, size: usize) -> *mut u8 {
    if address.is_null() {
        return malloc(call, size);
    }
    block(call, |heap| match size {
        0 => heap.free(address.addr()).map(|()| 0),
        _ => heap.resize(address.addr(), size),
    })
}

pub fn free(call: Call, address: *mut u8) {
    // An exit handler may call this after a global exit, when there are no peers left for a
    // collective call, or while another call of the library is interrupted.
    if !process::has_dropped_out() {
        realloc(call, address, 0);
    }
}
