//! Collective steps. Adding one is itself a collective call on the plan's team.

use super::edit::{self, find};
use crate::call::Call;
use crate::constants::ERR_FAILED;
use crate::deferred::collectives;
use crate::handle::PlanHandle;
use farside_core::api::{CollectiveCall, Error, Result};

/// Adds the call that `make` builds from the team's size. A bad argument ends the job, because the
/// other members would otherwise wait forever. Running out of teams only returns a failure, because
/// every member gets that error.
#[inline(never)]
unsafe fn add(call: Call, plan: PlanHandle, make: &dyn Fn(usize) -> Result<CollectiveCall>) -> i32 {
    let Some(created) = find(call, plan) else { return ERR_FAILED };
    let collective = call.must(make(created.pe_set.size()));
    match created.plan().add_collective(call.team(created.team), collective) {
        outcome @ Err(Error::TooManyTeams) => edit::status(call, outcome),
        outcome => call.must(outcome.map(|()| 0)),
    }
}

collectives!(plan: PlanHandle, => add);

pub unsafe fn sync(call: Call, plan: PlanHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe { add(call, plan, &|_| Ok(CollectiveCall::sync())) }
}

pub unsafe fn barrier(call: Call, plan: PlanHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe { add(call, plan, &|_| Ok(CollectiveCall::barrier())) }
}
