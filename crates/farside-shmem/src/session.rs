//! Sessions. In a batch session on a created context, non-fetching atomics are buffered, so that
//! their cache misses overlap.

use crate::call::Call;
use crate::constants::{CTX_DEFAULT, CTX_SESSION_BATCH};
use crate::handle::ContextHandle;
use crate::state::CONTEXTS;
use farside_core::api::{Batch, Integer, NonFetching, Update, bits};

/// The batch of the call's context. The default context never has one, because every collective
/// would then have to drain it.
#[inline(always)]
fn batch(call: Call) -> Option<&'static Batch> {
    if call.context == CTX_DEFAULT { None } else { CONTEXTS.get(call.context.0)?.batch.get() }
}

pub fn start(mut call: Call, context: ContextHandle, options: i64, _config: *const u8, _mask: i64) {
    call.context = context;
    let is_wanted = call.context_or_invalid().is_some() && options & CTX_SESSION_BATCH != 0;
    // An inspected job never takes the fast path, so a batch would have nothing to buffer.
    if let Some(created) =
        CONTEXTS.get(context.0).filter(|_| is_wanted && !call.engine().waiter().is_watched())
    {
        let engine = call.engine();
        let shared = created.is_shared.then(|| &engine.runtime.shared_contexts);
        created.batch.get_or_init(|| Batch::new(&engine.runtime.agent, shared)).open();
    }
}

pub fn stop(mut call: Call, context: ContextHandle) {
    call.context = context;
    if let Some(batch) = call.context_or_invalid().and(batch(call)) {
        batch.close();
    }
}

pub fn stop_all() {
    CONTEXTS.values().filter_map(|context| context.batch.get()).for_each(Batch::close);
}

/// Applies the atomics that are buffered in the call's context.
#[inline(always)]
pub fn drain(call: Call) {
    if let Some(batch) = batch(call) {
        batch.drain();
    }
}

/// Performs a non-fetching atomic, or buffers it if the context is in a batch session.
#[inline(always)]
pub fn update<T: Integer>(call: Call, update: Update<T>, address: *mut T, pe: i32) {
    #[inline(never)]
    fn batched<T: Integer>(address: *mut T, update: Update<T>, pe: i32, call: Call, batch: &Batch) {
        let word = call.find_any(&update, address.addr(), pe);
        if !word.is_some_and(|word| batch.hold(word, update.map(bits))) {
            call.perform(NonFetching(update), address, pe);
        }
    }
    match batch(call) {
        Some(batch) => batched(address, update, pe, call, batch),
        None => call.perform(NonFetching(update), address, pe),
    }
}
