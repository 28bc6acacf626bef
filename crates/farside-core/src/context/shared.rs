//! The contexts that a barrier completes besides the default one: all that are not private.
//!
//! The standard promises this for the default context alone, but many programs rely on it.
//!
//! Invariant: a shared context's stream is on the list from the moment that a call has issued an
//! operation on it until a barrier has completed that operation. So a barrier spends no time on a
//! stream that has been idle since the previous barrier.

use super::batch_ring::BatchRing;
use crate::memory::Offset;
use crate::pe::Pe;
use crate::protocol::stream::{Action, GetBlocks, Outstanding, Returns, Stream, StreamLayer};
use crate::sync::lock;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, Mutex};

/// The shared contexts of one PE that may have outstanding operations.
#[derive(Default)]
pub struct SharedContexts {
    is_any_listed: AtomicBool,
    /// A barrier holds this lock until all listed contexts are complete. Otherwise another thread's
    /// barrier could find the lists empty and return too early.
    lists: Mutex<Lists>,
}

#[derive(Default)]
struct Lists {
    streams: Vec<Arc<SharedStream>>,
    /// A batch stays listed for as long as it exists, since checking an empty batch takes only two
    /// loads.
    batches: Vec<Arc<BatchRing>>,
}

struct SharedStream {
    stream: Stream,
    is_listed: AtomicBool,
}

impl SharedContexts {
    /// Wraps the network stream of a shared context, so that [`Self::complete`] covers its
    /// operations.
    pub fn track(self: &Arc<Self>, stream: Stream) -> Stream {
        let entry = Arc::new(SharedStream { stream, is_listed: false.into() });
        Stream(Arc::new(Tracked { contexts: self.clone(), entry }))
    }

    pub(super) fn add_batch(&self, ring: &Arc<BatchRing>) {
        self.edit(|lists| lists.batches.push(ring.clone()));
    }

    pub(super) fn remove_batch(&self, ring: &Arc<BatchRing>) {
        self.edit(|lists| lists.batches.retain(|other| !Arc::ptr_eq(other, ring)));
    }

    /// Completes the earlier operations of every shared context. The caller then fences its own
    /// stores.
    #[inline(always)]
    pub fn complete(&self) {
        // Pairs with the store in `edit`: if another thread has emptied the lists, the operations
        // that it completed are visible here.
        if self.is_any_listed.load(Acquire) {
            self.complete_listed();
        }
    }

    #[cold]
    #[inline(never)]
    fn complete_listed(&self) {
        self.edit(|lists| {
            lists.batches.iter().for_each(|ring| ring.drain());
            for entry in lists.streams.drain(..) {
                // If the quiet misses a concurrent operation, the network's lock orders this store
                // before that operation's check of `is_listed`, so the stream is listed again.
                entry.is_listed.store(false, Relaxed);
                entry.stream.quiet();
            }
        });
    }

    fn edit(&self, change: impl FnOnce(&mut Lists)) {
        let mut lists = lock(&self.lists);
        change(&mut lists);
        self.is_any_listed.store(!lists.streams.is_empty() || !lists.batches.is_empty(), Release);
    }
}

/// A stream layer that adds its stream to the list whenever an operation is issued.
struct Tracked {
    contexts: Arc<SharedContexts>,
    entry: Arc<SharedStream>,
}

impl Tracked {
    #[cold]
    fn list(&self) {
        self.contexts.edit(|lists| {
            if !self.entry.is_listed.load(Relaxed) {
                lists.streams.push(self.entry.clone());
                // Set this flag first, because a thread that sees `is_listed` may enter a barrier
                // before `edit` stores it.
                self.contexts.is_any_listed.store(true, Relaxed);
                self.entry.is_listed.store(true, Release);
            }
        });
    }
}

impl StreamLayer for Tracked {
    unsafe fn issue(&self, pe: Pe, offset: Offset, action: Action, returns: Returns) {
        // SAFETY: the caller's promise.
        unsafe { self.entry.stream.issue(pe, offset, action, returns) };
        // Pairs with the store in `list`.
        if !self.entry.is_listed.load(Acquire) {
            self.list();
        }
    }

    /// The gets are complete when this returns, so a barrier has nothing to wait for.
    fn get_blocks(&self, pe: Pe, blocks: &mut GetBlocks) {
        self.entry.stream.get_blocks(pe, blocks);
    }

    fn fence(&self) {
        self.entry.stream.fence();
    }

    fn flush(&self) {
        self.entry.stream.flush();
    }

    fn free_sources(&self) {
        self.entry.stream.free_sources();
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.entry.stream.quiet_on(chosen);
    }

    fn outstanding(&self, pe: Pe) -> Option<Box<dyn Outstanding>> {
        self.entry.stream.outstanding(pe)
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.contexts.edit(|lists| lists.streams.retain(|other| !Arc::ptr_eq(other, &self.entry)));
    }
}
