//! Nonblocking collectives.

use crate::call::Call;
use crate::constants::{ERR_FAILED, REQ_INVALID, TEAM_WORLD};
use crate::deferred::collectives;
use crate::handle::{RequestHandle, TeamHandle};
use crate::request;
use farside_core::api::{CollectiveCall, Member, Result};

/// Starts the call that `make` builds from the team's size. A bad argument ends the job, as in the
/// blocking routine, because the other members would otherwise wait forever.
#[inline(never)]
unsafe fn start(
    call: Call,
    team: TeamHandle,
    out: *mut RequestHandle,
    make: &dyn Fn(usize) -> Result<CollectiveCall>,
) -> i32 {
    // SAFETY: the C contract.
    let out = unsafe { out.as_mut() };
    let Some(team) = call.team_or_invalid(team) else {
        call.explain("the team is SHMEM_TEAM_INVALID");
        if let Some(out) = out {
            *out = REQ_INVALID;
        }
        return ERR_FAILED;
    };
    match (make(team.pe_set().size()), out) {
        (Ok(collective), Some(out)) => *out = request::issue(call, team.start(collective)),
        (Ok(collective), None) => team.start_without_request(collective),
        (Err(error), _) => call.fail(error),
    }
    0
}

collectives!(team: TeamHandle, out: *mut RequestHandle, => start);

pub unsafe fn sync(call: Call, team: TeamHandle, out: *mut RequestHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe { start(call, team, out, &|_| Ok(CollectiveCall::sync())) }
}

pub unsafe fn barrier(call: Call, team: TeamHandle, out: *mut RequestHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe { start(call, team, out, &|_| Ok(CollectiveCall::barrier())) }
}

pub unsafe fn sync_all(call: Call, out: *mut RequestHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe { sync(call, TEAM_WORLD, out) }
}

pub unsafe fn barrier_all(call: Call, out: *mut RequestHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe { barrier(call, TEAM_WORLD, out) }
}

pub fn complete(call: Call, team: TeamHandle) -> i32 {
    call.team_or_invalid(team).map_or(ERR_FAILED, |team| request::status(call, team.complete()))
}
