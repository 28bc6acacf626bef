//! Teams.

use crate::call::Call;
use crate::constants::*;
use crate::handle::TeamHandle;
use crate::state::{CONTEXTS, SplitTeam, TEAMS};
use farside_core::api::limits::MAX_TEAMS;
use farside_core::api::{Error, Member, Result, Team};

/// A `shmem_team_config_t`.
#[repr(C)]
pub struct TeamConfig {
    num_contexts: i32,
}

pub fn my_pe(call: Call, team: TeamHandle) -> i32 {
    call.team_or_invalid(team).map_or(-1, |team| team.rank() as i32)
}

pub fn n_pes(call: Call, team: TeamHandle) -> i32 {
    call.team_or_invalid(team).map_or(-1, |team| team.pe_set().size() as i32)
}

pub fn translate_pe(call: Call, from: TeamHandle, rank: i32, to: TeamHandle) -> i32 {
    let translated = || {
        let pe = call.team_or_invalid(from)?.pe_set().get(rank as usize)?;
        call.team_or_invalid(to)?.pe_set().rank_of(pe)
    };
    translated().map_or(-1, |rank| rank as i32)
}

pub unsafe fn get_config(call: Call, team: TeamHandle, mask: i64, config: *mut TeamConfig) -> i32 {
    if call.team_or_invalid(team).is_none() || !is_usable(call, config, mask) {
        return -1;
    }
    if mask & TEAM_NUM_CONTEXTS != 0 {
        let num_contexts = TEAMS.get(team.0).map_or(0, |split| split.num_contexts);
        // SAFETY: the C contract.
        unsafe { config.write(TeamConfig { num_contexts }) };
    }
    0
}

fn is_usable(call: Call, config: *const TeamConfig, mask: i64) -> bool {
    if mask & !TEAM_NUM_CONTEXTS != 0 {
        call.explain(format_args!(
            "config_mask {mask:#x} is neither 0 nor SHMEM_TEAM_NUM_CONTEXTS"
        ));
    } else if mask != 0 && config.is_null() {
        call.explain("config is null, but its mask is not 0");
    } else {
        return true;
    }
    false
}

/// The arguments of a split for one new team: its configuration, and where to store its handle.
struct NewTeam {
    config: *const TeamConfig,
    mask: i64,
    handle: *mut TeamHandle,
    /// What the standard calls `handle`.
    argument: &'static str,
}

unsafe fn split<const N: usize>(
    call: Call,
    parent: TeamHandle,
    new_teams: [NewTeam; N],
    make: impl FnOnce(&Team) -> Result<[Option<Team>; N]>,
) -> i32 {
    for new_team in &new_teams {
        // SAFETY: the C contract.
        unsafe { call.write_result(new_team.argument, new_team.handle, TEAM_INVALID) };
    }
    let Some(parent) = call.team_or_invalid(parent) else { return -1 };
    if !new_teams.iter().all(|new_team| is_usable(call, new_team.config, new_team.mask)) {
        return -1;
    }
    let teams = match make(parent) {
        Ok(teams) => teams,
        Err(error @ (Error::BadSubset { .. } | Error::TooManyTeams)) => {
            if parent.rank() == 0 {
                call.explain(error);
            }
            return -1;
        }
        Err(error) => call.fail(error),
    };
    for (NewTeam { config, mask, handle, .. }, team) in new_teams.into_iter().zip(teams) {
        let Some(team) = team else { continue };
        // SAFETY: the C contract.
        unsafe {
            let num_contexts = if mask == 0 { 0 } else { (*config).num_contexts };
            let stored = TEAMS.insert(SplitTeam { team, num_contexts }, MAX_TEAMS);
            handle.write(TeamHandle(stored.expect("the engine allows no more teams than handles")));
        }
    }
    0
}

pub unsafe fn split_strided(
    call: Call,
    parent: TeamHandle,
    start: i32,
    stride: i32,
    size: i32,
    config: *const TeamConfig,
    mask: i64,
    handle: *mut TeamHandle,
) -> i32 {
    let make = |parent: &Team| {
        Ok([parent.split_strided(start as isize, stride as isize, size as isize)?])
    };
    // SAFETY: the C contract.
    unsafe { split(call, parent, [NewTeam { config, mask, handle, argument: "new_team" }], make) }
}

pub unsafe fn split_2d(
    call: Call,
    parent: TeamHandle,
    width: i32,
    x_config: *const TeamConfig,
    x_mask: i64,
    x_handle: *mut TeamHandle,
    y_config: *const TeamConfig,
    y_mask: i64,
    y_handle: *mut TeamHandle,
) -> i32 {
    let row = NewTeam { config: x_config, mask: x_mask, handle: x_handle, argument: "xaxis_team" };
    let column =
        NewTeam { config: y_config, mask: y_mask, handle: y_handle, argument: "yaxis_team" };
    // SAFETY: the C contract.
    unsafe {
        split(call, parent, [row, column], |parent| Ok(parent.split_2d(width as isize)?.map(Some)))
    }
}

pub unsafe fn destroy(call: Call, team: TeamHandle) {
    if call.team_or_invalid(team).is_none() {
        return;
    }
    // SAFETY: the C contract.
    let Some(split) = (unsafe { TEAMS.remove(team.0) }) else {
        call.fail("SHMEM_TEAM_WORLD and SHMEM_TEAM_SHARED cannot be destroyed")
    };
    split.team.quiet_all();
    // SAFETY: the C contract, which covers the team's contexts.
    unsafe { CONTEXTS.remove_all(|context| context.team == team) };
    call.must_unless_ending(split.team.destroy());
}
