//! The steps by which a CUDA stream waits for the engine, in addition to the steps of plans. A graph takes a step again in each replay.

use crate::location::{Location, Locations};
use crate::ring::Ring;
use farside_core::api::{
    Bytes, Comparison, Error, Read, Request, RequestRing, Result, Route, Starter, Step, Stream,
    WorkStatus,
};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};

pub fn callback(function: impl FnMut() -> Result<WorkStatus> + Send + 'static) -> Step {
    Step::Callback(Box::new(function))
}

/// Copies between any kinds of memory, on the engine's stream `proxy`.
///
/// # Safety
/// As for [`Locations::copy`], for as long as the step can be taken.
pub unsafe fn copy(
    locations: Arc<Locations>,
    proxy: Option<Stream>,
    [to, from]: [Location; 2],
    len: usize,
) -> Step {
    callback(move || {
        // SAFETY: the caller's promise.
        unsafe { locations.copy(Route(proxy.as_ref()), to, from, len) }.map(|()| WorkStatus::Done)
    })
}

/// Waits until it can change a lock's state to `is_held`.
pub fn set_lock(lock: &'static AtomicBool, is_held: bool) -> Step {
    callback(move || {
        Ok(if lock.swap(is_held, AcqRel) == is_held {
            WorkStatus::Paused
        } else {
            WorkStatus::Done
        })
    })
}

/// Waits until `comparison` holds between `word` and `value`.
pub fn wait(word: Bytes<'static, Read>, comparison: Comparison, value: u64) -> Step {
    callback(move || {
        Ok(if comparison.holds(word.load::<u64>(), value) {
            WorkStatus::Done
        } else {
            WorkStatus::Paused
        })
    })
}

/// Waits until the agent has served every request that kernels submitted before this step was
/// reached.
pub fn drain(ring: Ring) -> Step {
    let mut pending = None;
    callback(move || {
        let goal = pending.take().unwrap_or_else(|| ring.drain_goal());
        pending = (ring.served.load(Acquire) < goal).then_some(goal);
        Ok(pending.map_or(WorkStatus::Done, |goal| WorkStatus::AwaitingSignal(ring.served, goal)))
    })
}

/// Lets the collective call that is gated by this word and value begin.
pub fn open_gate((word, value): (&'static AtomicU64, u64)) -> Step {
    callback(move || {
        word.store(value, Release); // Pairs with the call's load of its gate.
        Ok(WorkStatus::Done)
    })
}

/// Starts `runs` runs of a plan.
pub fn start(plan: Starter, runs: usize) -> Step {
    callback(move || {
        plan.release(runs);
        Ok(WorkStatus::Done)
    })
}

/// Calls `request` when the step is reached, and waits for the request that it returns, if any.
pub fn await_request(request: impl Fn() -> Option<Request> + Send + 'static) -> Step {
    let mut pending = None;
    callback(move || {
        let Some(awaited) = pending.take().or_else(&request) else { return Ok(WorkStatus::Done) };
        match awaited.outcome() {
            None => pending = Some(awaited),
            Some(Err(error)) if !matches!(*error, Error::Cancelled) => {
                return Err(Error::Gpu(error.to_string()));
            }
            Some(_) => return Ok(WorkStatus::Done),
        }
        Ok(WorkStatus::Paused)
    })
}
