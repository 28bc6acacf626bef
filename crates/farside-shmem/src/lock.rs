//! Distributed locks.

use crate::call::Call;
use farside_core::lock::Lock;

#[inline]
fn lock(call: Call, address: *mut i64) -> Lock<'static> {
    call.must(Lock::at(&call.engine().memory, address.addr()))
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
