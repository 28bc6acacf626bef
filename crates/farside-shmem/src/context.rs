//! Contexts.

use crate::call::Call;
use crate::constants::*;
use crate::handle::{ContextHandle, TeamHandle};
use crate::session;
use crate::state::{CONTEXTS, CreatedContext};
use farside_core::api::Member;
use farside_core::api::limits::MAX_CONTEXTS;

fn is_valid(mut call: Call, context: ContextHandle) -> bool {
    call.context = context;
    call.context_or_invalid().is_some()
}

pub unsafe fn create(call: Call, options: i64, out: *mut ContextHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe { create_on(call, TEAM_WORLD, options, out) }
}

/// Of the options, only `SHMEM_CTX_PRIVATE` has an effect: a private context has a worker of its own
/// between nodes, and barriers do not complete it.
pub unsafe fn create_on(
    call: Call,
    team: TeamHandle,
    options: i64,
    out: *mut ContextHandle,
) -> i32 {
    let is_shared = options & CTX_PRIVATE == 0;
    let handle = call.team_or_invalid(team).and_then(|members| {
        let handle = CONTEXTS.insert(
            CreatedContext {
                pe_set: members.pe_set().clone(),
                team,
                is_shared,
                stream: if is_shared {
                    members.runtime().new_shared_stream()
                } else {
                    members.runtime().new_private_stream()
                },
                batch: Default::default(),
            },
            MAX_CONTEXTS - 1,
        );
        if handle.is_none() {
            call.explain(format_args!("a PE can hold {MAX_CONTEXTS} contexts; destroy one first"));
        }
        handle
    });
    // SAFETY: the C contract.
    unsafe { call.write_result("ctx", out, handle.map_or(CTX_INVALID, ContextHandle)) };
    if handle.is_some() { 0 } else { -1 }
}

pub unsafe fn destroy(mut call: Call, context: ContextHandle) {
    call.context = context;
    if let Some(checked) = call.context_or_invalid() {
        session::drain(call);
        checked.route.quiet();
        // SAFETY: the C contract.
        if unsafe { CONTEXTS.remove(context.0) }.is_none() {
            call.fail("SHMEM_CTX_DEFAULT cannot be destroyed");
        }
    }
}

pub unsafe fn get_team(call: Call, context: ContextHandle, out: *mut TeamHandle) -> i32 {
    let team = || CONTEXTS.get(context.0).map_or(TEAM_WORLD, |context| context.team);
    let team = is_valid(call, context).then(team);
    // SAFETY: the C contract.
    unsafe { call.write_result("team", out, team.unwrap_or(TEAM_INVALID)) };
    if team.is_some() { 0 } else { -1 }
}
