//! The operations that CUDA graphs have captured.
//!
//! A graph freezes its arguments, so a ticket in one would let every replay after the first pass at once. A captured operation has an *epoch*
//! in device memory instead. Its kernel adds 1 to the epoch, copies that to `reached`, and waits until `done` is as large. The agent's side
//! is a plan, which runs once for each change of `reached`.
//!
//! Invariant: no epoch is ever reset, and between replays each equals its `reached`.

use crate::driver::cu;
use crate::steps::callback;
use crate::wait_kernel::{Condition, address_of};
use farside_core::api::{
    Bytes, Error, Plan, Result, Route, Step, Stream, Team, WorkStatus, Write, lock, process,
};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, Weak};

/// How many operations a PE's graphs may hold at once.
pub const MAX_CAPTURED: usize = 16384;

struct Captured {
    /// The graph holds the only strong reference, until it and its executable forms have been destroyed.
    graph: Weak<()>,
    plan: Option<Plan>,
}

pub struct CapturedOperations {
    /// Pinned memory: `reached` and `done` for each operation.
    words: &'static [AtomicU64],
    /// Device memory: the epoch of each operation.
    epochs: usize,
    /// The engine's stream on which the agent takes the steps, if the job needs streams.
    proxy_stream: Option<Stream>,
    operations: Mutex<Vec<Captured>>,
}

impl CapturedOperations {
    pub const LEN: usize = 16 * MAX_CAPTURED;

    /// `memory` and the epochs are all zeros.
    pub fn new(memory: Bytes<'static, Write>, epochs: usize, proxy_stream: Option<Stream>) -> Self {
        Self { words: memory.words(), epochs, proxy_stream, operations: Mutex::default() }
    }

    /// Finds an index that is free, and ties it to the life of `graph`.
    unsafe fn reserve(&self, graph: usize) -> Result<usize> {
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        const MOVE: u32 = 1;
        unsafe extern "C" fn destroy(reference: *const ()) {
            // SAFETY: CUDA calls this once, with the result of `into_raw` below.
            drop(unsafe { Arc::from_raw(reference) });
        }
        let (reference, mut object) = (Arc::new(()), 0);
        let mut operations = lock(&self.operations);
        let mut free = None;
        for (index, operation) in operations
            .iter_mut()
            .enumerate()
            .filter(|(_, operation)| operation.graph.strong_count() == 0)
        {
            (operation.plan, free) = (None, Some(index));
        }
        let (index, operation) = (
            free.unwrap_or(operations.len()),
            Captured { graph: Arc::downgrade(&reference), plan: None },
        );
        match operations.get_mut(index) {
            Some(free) => *free = operation,
            None if index < MAX_CAPTURED => operations.push(operation),
            None => {
                return Err(Error::Gpu(format!(
                    "this PE's graphs hold {MAX_CAPTURED} operations already; destroy a graph first"
                )));
            }
        }
        drop(operations);
        // SAFETY: the caller's promise. The first call writes one handle, and the graph takes that over.
        unsafe {
            cu!(cuUserObjectCreate(
                &mut object,
                Arc::into_raw(reference),
                destroy,
                1,
                NO_DESTRUCTOR_SYNC
            ))?;
            cu!(cuGraphRetainUserObject(graph, object, 1, MOVE))?;
        }
        Ok(index)
    }

    /// The condition that, in replay `k`, `word` is at least `threshold + k * stride`.
    fn condition(&self, index: usize, word: usize, threshold: u64, stride: u64) -> Condition {
        let reached = &self.words[2 * index];
        let value = threshold.wrapping_sub(reached.load(Relaxed).wrapping_mul(stride));
        Condition {
            stride,
            epoch: self.epochs + 8 * index,
            reached: address_of(reached),
            ..Condition::at_least(word, value)
        }
    }

    /// Captures a wait for a word of pinned memory, which needs no agent.
    ///
    /// # Safety
    /// `graph` is being captured.
    pub unsafe fn add_wait(
        &self,
        graph: usize,
        word: usize,
        threshold: u64,
        stride: u64,
    ) -> Result<Condition> {
        // SAFETY: the caller's promise.
        Ok(self.condition(unsafe { self.reserve(graph) }?, word, threshold, stride))
    }

    /// Has the agent take `steps` in each replay, and returns what the replay must wait for. If a step is a collective call, all
    /// members of `team` call this together.
    ///
    /// # Safety
    /// `graph` is being captured.
    pub unsafe fn add(
        &self,
        graph: usize,
        team: &Team,
        steps: impl IntoIterator<Item = Step>,
    ) -> Result<Condition> {
        // SAFETY: the caller's promise.
        let index = unsafe { self.reserve(graph) }?;
        let (reached, done) = (&self.words[2 * index..][..1], &self.words[2 * index + 1]);
        let (mut plan, first) = (Plan::new(team), reached[0].load(Relaxed) + 1);
        done.store(first - 1, Relaxed);
        plan.add(Step::Wait { signal: Bytes::of_atomics(reached), threshold: first, stride: 1 })?;
        for step in steps {
            let proxy = self.proxy_stream.clone();
            match step {
                Step::Collective(call) => plan.add_collective(team, call),
                Step::Wait { .. } => plan.add(step),
                // One quiet completes the operations of all CUDA streams, so they share the proxy's stream. None can receive an error.
                mut step => plan.add(callback(move || {
                    Ok(step
                        .take(Route(proxy.as_ref()), 0)
                        .unwrap_or_else(|error| process::fail("a graph", &error)))
                })),
            }?;
        }
        let proxy = self.proxy_stream.clone();
        plan.add(callback(move || {
            if let Some(proxy) = &proxy {
                proxy.flush();
            }
            done.store(done.load(Relaxed) + 1, Release); // Pairs with the kernel's wait.
            Ok(WorkStatus::Done)
        }))?;
        plan.release(usize::MAX);
        lock(&self.operations)[index].plan = Some(plan);
        Ok(self.condition(index, address_of(done), first, 1))
    }

    /// Ends all the plans. A later replay does nothing, instead of waiting for ever.
    pub fn cancel(&self) {
        lock(&self.operations).clear();
        self.words.iter().skip(1).step_by(2).for_each(|done| done.store(u64::MAX, Release));
    }
}
