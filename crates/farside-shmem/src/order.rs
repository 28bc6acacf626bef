//! Ordering and completion.

use crate::call::Call;
use crate::constants::CTX_DEFAULT;
use crate::state::{CONTEXTS, MAP};
use farside_core::transport::shm;

/// Runs `action`, unless the context is `SHMEM_CTX_INVALID`.
#[inline(always)]
fn on_context(call: Call, action: fn()) {
    #[cold]
    #[inline(never)]
    fn checked(call: Call, action: fn()) {
        if call.context_or_invalid().is_some() {
            action();
        }
    }
    if MAP.is_active() && (call.context == CTX_DEFAULT || CONTEXTS.get(call.context.0).is_some()) {
        action();
    } else {
        checked(call, action);
    }
}

#[inline(always)]
pub fn fence(call: Call) {
    on_context(call, shm::order_writes);
}

#[inline(always)]
pub fn quiet(call: Call) {
    on_context(call, shm::complete_writes);
}

/// A CPU cannot complete its writes to some PEs alone, so this completes them all.
pub unsafe fn pe_quiet(call: Call, ranks: *const i32, count: usize) {
    if let Some(context) = call.context_or_invalid().filter(|_| count > 0) {
        // SAFETY: the C contract.
        for &rank in unsafe { std::slice::from_raw_parts(ranks, count) } {
            call.must(context.pe(rank as isize));
        }
        shm::complete_writes();
    }
}

/// On a node, a nonblocking put has read its source by the time it returns.
pub fn local_complete(call: Call) {
    on_context(call, || {});
}

/// The cache routines of early Crays. Caches are coherent, so they have nothing to do.
pub fn cache(_: Call) {}

pub fn cache_line(_: Call, _line: *mut u8) {}
