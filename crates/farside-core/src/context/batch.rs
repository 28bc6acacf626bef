//! Batches of on-node atomics. Each target word is prefetched when the atomic is issued, and
//! updated a few calls later when its cache line has arrived, so that the cache misses overlap.
//!
//! While the batch is open the agent drains it periodically, so no atomic is delayed for long.

use super::batch_ring::BatchRing;
use super::shared::SharedContexts;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write};
use crate::progress::agent::{Agent, Effort, Executor, Queue, WorkStatus};
use crate::sync::atomic::Update;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The agent's task for a batch. Each time it is polled, it applies the atomics that were already
/// pending at the previous poll.
struct Sweeper {
    ring: Arc<BatchRing>,
    seen: usize,
}

impl Executor for Sweeper {
    type Work = ();
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, (): &mut (), _: Effort) -> Result<WorkStatus> {
        self.ring.drain_to(std::mem::replace(&mut self.seen, self.ring.head()));
        Ok(if self.ring.is_open.load(Relaxed) { WorkStatus::Paused } else { WorkStatus::Done })
    }

    /// Always 0. Reporting progress would make the agent spin, and compete with the owning thread.
    fn steps_taken(&self) -> u64 {
        0
    }

    fn abandon(&mut self) {
        self.ring.is_open.store(false, Relaxed);
    }
}

/// The atomics that one context is holding back.
pub struct Batch {
    owner: usize,
    ring: Arc<BatchRing>,
    sweeper: Arc<Queue<Sweeper>>,
    /// The list through which barriers drain the batch, or `None` for a private context.
    shared: Option<Arc<SharedContexts>>,
}

/// A number that no other living thread has.
#[inline(always)]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl Batch {
    /// A closed batch, which only the calling thread may fill. For a private context, `shared` is
    /// `None`.
    pub fn new(agent: &Arc<Agent>, shared: Option<&Arc<SharedContexts>>) -> Self {
        let ring = Arc::<BatchRing>::default();
        let sweeper = Queue::new(agent, Sweeper { ring: ring.clone(), seen: 0 });
        if let Some(shared) = shared {
            shared.add_batch(&ring);
        }
        Self { owner: this_thread(), ring, sweeper, shared: shared.cloned() }
    }

    /// Starts to accept atomics.
    pub fn open(&self) {
        self.ring.is_open.store(true, Relaxed);
        // If the sweeper's previous work item is still pending, its next poll finds the batch open,
        // so no new one is needed.
        if self.sweeper.edit(|_| ()).is_ok() {
            self.sweeper.start(());
        }
    }

    /// Applies the pending atomics, and accepts no more.
    pub fn close(&self) {
        self.ring.is_open.store(false, Relaxed);
        self.drain();
    }

    /// Applies the pending atomics.
    #[inline]
    pub fn drain(&self) {
        self.ring.drain();
    }

    /// Queues an update of a word of 4 or 8 bytes. Returns `false`, and does nothing, if the batch
    /// is closed or belongs to another thread.
    #[inline(always)]
    pub fn hold(&self, word: Bytes<'static, Write>, update: Update<u64>) -> bool {
        let ring = &*self.ring;
        if !ring.is_open.load(Relaxed) || this_thread() != self.owner {
            return false;
        }
        ring.push(word, update);
        true
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.close();
        if let Some(shared) = &self.shared {
            shared.remove_batch(&self.ring);
        }
    }
}
