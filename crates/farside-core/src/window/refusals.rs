//! The transfers that other nodes have turned down, until the flush that covers each reports it.

use crate::error::{Error, Fault};
use crate::pe::Pe;
use crate::sync::lock;
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The bits of a ticket that name the target.
const PE_BITS: u32 = 20;

/// What a request carries, and its refusal brings back: the number of its context, and its target.
pub fn ticket(context: u64, target: Pe) -> u64 {
    context << PE_BITS | target.0 as u64
}

fn target_of(ticket: u64) -> Pe {
    Pe(ticket as usize % (1 << PE_BITS))
}

/// The error of a transfer that its target has turned down.
#[cold]
pub fn refusal() -> Error {
    Fault::Range.of(
        "a target has refused a transfer, whose memory was detached or whose handle was released",
    )
}

#[derive(Default)]
pub struct Refusals {
    /// The network's lock orders this before the answer that a flush waits for.
    has_had_any: AtomicBool,
    tickets: Mutex<BTreeSet<u64>>,
}

impl Refusals {
    pub fn note(&self, ticket: u64) {
        lock(&self.tickets).insert(ticket);
        self.has_had_any.store(true, Relaxed);
    }

    /// Forgets which of the `chosen` targets have refused a context, and returns them.
    pub fn take(&self, context: u64, chosen: impl Fn(Pe) -> bool) -> Vec<Pe> {
        if !self.has_had_any.load(Relaxed) {
            return Vec::new();
        }
        let its = ticket(context, Pe(0))..ticket(context + 1, Pe(0));
        lock(&self.tickets)
            .extract_if(its, |&ticket| chosen(target_of(ticket)))
            .map(target_of)
            .collect()
    }
}
