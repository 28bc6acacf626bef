//! Distributed locks.

use crate::call::Call;
use farside_core::lock::Lock;
use farside_core::transport::shm::Store;

#[inline(always)]
fn lock(call: Call, address: *mut i64) -> Lock<'static> {
    match call.find(&Store(0i64), address.addr(), 0) {
        Some(word) => Lock::in_word(word, address.addr()),
        None => call.must(Lock::at(&call.engine().memory, address.addr())),
    }
}

pub fn set(call: Call, address: *mut i64) {
    call.must(lock(call, address).acquire(call.engine().waiter()));
}

pub fn test(call: Call, address: *mut i64) -> i32 {
    let acquired = lock(call, address).try_acquire();
    call.must(call.engine().waiter().tested(acquired));
    (!acquired).into()
}

/// Releasing orders this thread's writes before the next holder, and ends with a full fence. On a
/// node that is all that the standard's quiet does.
pub fn clear(call: Call, address: *mut i64) {
    call.must(lock(call, address).release(call.engine().waiter()));
}
