//! The steps by which a CUDA stream waits for the engine, in addition to the steps of plans.

use crate::ring::Ring;
use farside_core::api::{
    Bytes, Comparison, Error, Read, Request, RequestRing, Result, Starter, Step, WorkStatus,
};
use std::sync::atomic::{AtomicU64, Ordering::*};

fn callback(function: impl FnMut() -> Result<WorkStatus> + Send + 'static) -> Step {
    Step::Callback(Box::new(function))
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
    let mut goal = None;
    callback(move || {
        let goal = *goal.get_or_insert_with(|| ring.drain_goal());
        Ok(if ring.served.load(Acquire) >= goal {
            WorkStatus::Done
        } else {
            WorkStatus::AwaitingSignal(ring.served, goal)
        })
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
    let mut awaited = None;
    callback(move || match awaited.get_or_insert_with(&request).as_ref().map(Request::outcome) {
        Some(None) => Ok(WorkStatus::Paused),
        Some(Some(Err(error))) if !matches!(*error, Error::Cancelled) => {
            Err(Error::Gpu(error.to_string()))
        }
        _ => Ok(WorkStatus::Done),
    })
}
