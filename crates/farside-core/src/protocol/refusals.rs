//! Operations that their targets have refused, kept until the flush that covers each can report it.
//!
//! A target refuses an operation on memory that it has detached or released. Streams are shared, so
//! each operation names an *owner*, such as a window's context, and the refusal brings that back.

use crate::pe::Pe;
use crate::sync::lock;
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// One PE's refused operations.
#[derive(Default)]
pub struct Refusals {
    /// The worker's lock orders the store before the reply that a flush waits for.
    has_had_any: AtomicBool,
    by_owner: Mutex<BTreeSet<(u64, Pe)>>,
}

impl Refusals {
    /// Notes that `target` has refused an operation of `owner`.
    pub fn note(&self, owner: u64, target: Pe) {
        lock(&self.by_owner).insert((owner, target));
        self.has_had_any.store(true, Relaxed);
    }

    /// Returns those of the `chosen` targets that have refused an operation of `owner`, and forgets them.
    pub fn take(&self, owner: u64, chosen: impl Fn(Pe) -> bool) -> Vec<Pe> {
        if !self.has_had_any.load(Relaxed) {
            return Vec::new();
        }
        let owned = (owner, Pe(0))..=(owner, Pe(usize::MAX));
        lock(&self.by_owner).extract_if(owned, |&(_, pe)| chosen(pe)).map(|(_, pe)| pe).collect()
    }
}
