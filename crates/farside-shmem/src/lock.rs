//! Distributed locks.

use crate::call::Call;
use crate::state::MAP;
use farside_core::api::{Bytes, Lock, Pe, Route, RoutedLock, Store, Subject, aligned, described};

/// The lock at `address`: `Ok` if loads and stores reach its word, or `Err` if this job's
/// operations go through streams. `Err` is not a failure here.
#[inline(always)]
fn lock(call: Call, address: *mut i64) -> Result<Lock<'static>, RoutedLock<'static>> {
    if let Some(word) = call.find(&Store(0i64), address.addr(), 0).filter(|_| MAP.is_active()) {
        return Ok(Lock::in_word(word, address.addr()));
    }
    farside_core::api::cold_path();
    let engine = call.engine();
    let address = address.addr();
    let word = call.must(engine.memory.span("lock", address, 8));
    call.must(aligned("lock", address, 8));
    match engine.world.route() {
        Route(None) => Ok(Lock::in_word(word.on(Pe(0)), address)),
        _ => Err(RoutedLock::new(&engine.runtime, word)),
    }
}

/// What the report of a hang says of a wait for the lock at `address`.
#[inline(always)]
fn subject(call: Call, address: *mut i64) -> impl Subject + Copy {
    move |name| {
        // SAFETY: a call that waits has found the word to be symmetric.
        let word = unsafe { Bytes::new(address.cast(), 8) };
        (call.routine(), format!(" for the lock in {}", name(word)))
    }
}

pub fn set(call: Call, address: *mut i64) {
    let waiter = &described(call.engine().waiter(), subject(call, address));
    call.must(
        lock(call, address).map_or_else(|lock| lock.acquire(waiter), |lock| lock.acquire(waiter)),
    );
}

pub fn test(call: Call, address: *mut i64) -> i32 {
    let acquired =
        lock(call, address).map_or_else(|lock| lock.try_acquire(), |lock| lock.try_acquire());
    call.must(call.engine().waiter().tested_for(acquired, subject(call, address)));
    (!acquired).into()
}

/// Releasing orders this thread's writes before the next holder, and ends with a full fence. On a
/// node that is all that the standard's quiet does.
pub fn clear(call: Call, address: *mut i64) {
    let waiter = call.engine().waiter();
    call.must(
        lock(call, address).map_or_else(|lock| lock.release(waiter), |lock| lock.release(waiter)),
    );
}
