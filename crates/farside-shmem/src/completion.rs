//! Ordering and completion.

use crate::call::Call;
use crate::constants::CTX_DEFAULT;
use crate::session;
use crate::state::{CONTEXTS, MAP};
use farside_core::api::{self, Route, cancellation};
use std::collections::BTreeSet;

/// Runs `on_node` if the fast path is active and the context is valid. Otherwise runs `routed` on
/// the context's route, or does nothing for `SHMEM_CTX_INVALID`.
#[inline(always)]
fn on_context(call: Call, on_node: fn(), routed: fn(Route)) {
    #[cold]
    #[inline(never)]
    fn checked(call: Call, routed: fn(Route)) {
        // SAFETY: the routine holds no lock or other resource here.
        unsafe { cancellation::point() };
        call.run_checked(|| {
            if let Some(context) = call.context_or_invalid() {
                routed(context.route);
            }
        });
    }
    session::drain(call);
    if MAP.is_active() && (call.context == CTX_DEFAULT || CONTEXTS.get(call.context.0).is_some()) {
        on_node();
    } else {
        checked(call, routed);
    }
}

#[inline(always)]
pub fn fence(call: Call) {
    on_context(call, api::order_writes, |route| route.fence());
}

#[inline(always)]
pub fn quiet(call: Call) {
    on_context(call, api::complete_writes, |route| route.quiet());
}

/// A CPU cannot complete its stores to selected PEs only, so all on-node stores are completed.
pub unsafe fn pe_quiet(call: Call, ranks: *const i32, count: usize) {
    if let Some(context) = call.context_or_invalid().filter(|_| count > 0) {
        call.require("target_pes", ranks, count);
        // SAFETY: the C contract.
        let pes = unsafe { std::slice::from_raw_parts(ranks, count) }
            .iter()
            .map(|&rank| call.must(context.pe(rank as isize)));
        session::drain(call);
        api::complete_writes();
        match context.route.0 {
            Some(stream) => {
                let pes: BTreeSet<_> = pes.collect();
                stream.quiet_on(&|pe| pes.contains(&pe));
            }
            // Nothing is left to complete, but the ranks must still be checked.
            None => pes.for_each(drop),
        }
    }
}

/// On a node, a nonblocking put has read its source by the time it returns.
pub fn local_complete(call: Call) {
    on_context(
        call,
        || {},
        |route| {
            if let Some(stream) = route.0 {
                stream.free_sources();
            }
        },
    );
}

/// The cache routines of early Crays. Caches are coherent, so they have nothing to do.
pub fn cache(_: Call) {}

pub fn cache_line(_: Call, _line: *mut u8) {}
