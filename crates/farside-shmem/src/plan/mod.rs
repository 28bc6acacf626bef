//! Plans. A routine that fails prints the reason, returns an error code, and changes nothing.

pub mod atomic;
pub mod collective;
pub mod edit;
pub mod steps;

use crate::call::Call;
use crate::constants::{ERR_FAILED, PLAN_INVALID, REQ_INVALID};
use crate::handle::{PlanHandle, RequestHandle, TeamHandle};
use crate::request;
use crate::state::{CreatedPlan, PLANS};
use farside_core::api::limits::MAX_PLANS;
use farside_core::api::{Member, Plan};

pub unsafe fn create(call: Call, team: TeamHandle, out: *mut PlanHandle) -> i32 {
    if let failure @ Err(_) = edit::require_non_null("plan", out.cast(), size_of::<PlanHandle>()) {
        return edit::status(call, failure);
    }
    let handle = call.team_or_invalid(team).and_then(|members| {
        let plan = Plan::new(members).into();
        let handle =
            PLANS.insert(CreatedPlan { plan, pe_set: members.pe_set().clone(), team }, MAX_PLANS);
        if handle.is_none() {
            call.explain(format_args!("a PE can hold {MAX_PLANS} plans; destroy one first"));
        }
        handle
    });
    // SAFETY: the C contract.
    unsafe { out.write(handle.map_or(PLAN_INVALID, PlanHandle)) };
    if handle.is_some() { 0 } else { ERR_FAILED }
}

pub unsafe fn start(call: Call, plan: PlanHandle, runs: usize, out: *mut RequestHandle) -> i32 {
    // SAFETY: the C contract.
    match (edit::find(call, plan), unsafe { out.as_mut() }) {
        (Some(created), Some(out)) => *out = request::issue(call, Some(created.plan().start(runs))),
        (Some(created), None) => created.plan().release(runs),
        (None, out) => {
            if let Some(out) = out {
                *out = REQ_INVALID;
            }
            return ERR_FAILED;
        }
    }
    0
}

pub fn cancel(call: Call, plan: PlanHandle) -> i32 {
    edit::find(call, plan).map(|created| created.plan().cancel()).map_or(ERR_FAILED, |()| 0)
}

pub unsafe fn destroy(call: Call, plan: PlanHandle) {
    if plan != PLAN_INVALID && edit::find(call, plan).is_some() {
        // SAFETY: the C contract.
        drop(unsafe { PLANS.remove(plan.0) });
    }
}
