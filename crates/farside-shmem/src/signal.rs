//! Put-with-signal and the signal routines.

use crate::call::Call;
use crate::constants::{SIGNAL_ADD, SIGNAL_SET};
use crate::watch;
use farside_core::api::{self, Bytes, Error, MapRegion, Put, Read, Returns, Signal};

#[inline(always)]
pub unsafe fn put<T, const IS_BLOCKING: bool>(
    call: Call,
    dest: *mut T,
    source: *const T,
    count: usize,
    word: *mut u64,
    value: u64,
    operator: i32,
    pe: i32,
) {
    // SAFETY: the C contract.
    let source = unsafe { call.local(source, count) };
    // A short message to the heap is latency-bound, so it gets the shortest path.
    if source.len() <= 16
        && let Ok(signal) = signal(operator, value)
        && let Some(dest) = call.find_in(MapRegion::Heap, &Put(source), dest.addr(), pe)
        && let Some(word) = call.find(&signal, word.addr(), pe)
    {
        return api::put_signal(dest, source, word, signal);
    }
    farside_core::api::cold_path();
    // SAFETY: the C contract.
    unsafe { put_bytes::<IS_BLOCKING>(dest.addr(), source, word.addr(), value, operator, pe, call) }
}

#[inline(never)]
unsafe fn put_bytes<const IS_BLOCKING: bool>(
    dest: usize,
    source: Bytes<Read>,
    word: usize,
    value: u64,
    operator: i32,
    pe: i32,
    call: Call,
) {
    let signal = call.must(signal(operator, value));
    match (call.find_any(&Put(source), dest, pe), call.find_any(&signal, word, pe)) {
        (Some(dest), Some(word)) => api::put_signal(dest, source, word, signal),
        _ => call.run_checked(move || {
            let context = call.checked_context();
            let returns = if IS_BLOCKING { Returns::Done } else { Returns::Started };
            // SAFETY: the C contract.
            call.must(unsafe {
                context.put_signal((dest, source), (word, signal), pe as isize, returns)
            });
        }),
    }
}

#[inline(always)]
pub fn signal(operator: i32, value: u64) -> Result<Signal, Error> {
    match operator {
        SIGNAL_SET => Ok(Signal::Set(value)),
        SIGNAL_ADD => Ok(Signal::Add(value)),
        _ => Err(Error::BadSignalOperator(operator)),
    }
}

#[inline(always)]
pub fn set(call: Call, word: *mut u64, value: u64, pe: i32) {
    call.perform(Signal::Set(value), word, pe);
}

#[inline(always)]
pub fn add(call: Call, word: *mut u64, value: u64, pe: i32) {
    call.perform(Signal::Add(value), word, pe);
}

pub fn fetch(call: Call, word: *const u64) -> u64 {
    watch::words(call, "sig_addr", word, 1).load()
}

pub fn wait_until(call: Call, word: *mut u64, cmp: i32, value: u64) -> u64 {
    watch::wait(call, "sig_addr", word, cmp, value)
}
