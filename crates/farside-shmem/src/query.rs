//! Queries about the job and the library.

use crate::call::Call;
use crate::constants::*;
use crate::handle::TeamHandle;
use crate::state::{self, THREAD_LEVEL};
use farside_core::api::{Member, PeSet, Team, process, stack};

use std::ffi::c_char;
use std::sync::atomic::Ordering::Relaxed;

/// The world team. Unlike [`Call::engine`], this works after finalize and in a forked child, where
/// programs often print their PE number.
#[inline]
fn world(call: Call) -> &'static Team {
    &process::engine().unwrap_or_else(|| call.not_initialized()).world
}

pub fn my_pe(call: Call) -> i32 {
    world(call).rank() as i32
}

pub fn n_pes(call: Call) -> i32 {
    world(call).pe_set().size() as i32
}

pub fn pe_accessible(call: Call, pe: i32) -> i32 {
    call.engine().world.pe_set().get(pe as usize).is_some().into()
}

pub fn addr_accessible(call: Call, address: *const u8, pe: i32) -> i32 {
    let (engine, address) = (call.engine(), address.addr());
    let is_symmetric =
        engine.memory.byte(address).is_some() || engine.indirect.find(address, 1).is_some();
    (is_symmetric && pe_accessible(call, pe) == 1).into()
}

pub fn ptr(call: Call, address: *const u8, pe: i32) -> *mut u8 {
    team_ptr(call, TEAM_WORLD, address, pe)
}

pub fn team_ptr(call: Call, team: TeamHandle, address: *const u8, rank: i32) -> *mut u8 {
    let peer_copy = |members: &PeSet| {
        let span = call.engine().memory.byte(address.addr())?;
        let pe = members
            .get(rank as usize)
            .filter(|&pe| call.engine().waiter().node_table().locality().has(pe))?;
        if let Some(inspector) = process::inspector() {
            stack::with_enough_stack(|| inspector.expose(pe));
        }
        Some(span.on(pe).start())
    };
    call.team_or_invalid(team).and_then(|team| peer_copy(team.pe_set())).unwrap_or_default()
}

pub unsafe fn initialized(call: Call, initialized: *mut i32) {
    // SAFETY: the C contract.
    unsafe { call.write_result("initialized", initialized, state::engine().is_some().into()) }
}

pub unsafe fn thread_level(call: Call, provided: *mut i32) {
    // SAFETY: the C contract.
    unsafe { call.write_result("provided", provided, THREAD_LEVEL.load(Relaxed)) }
}

pub unsafe fn version(call: Call, major: *mut i32, minor: *mut i32) {
    // SAFETY: the C contract.
    unsafe {
        call.write_result("major", major, MAJOR_VERSION);
        call.write_result("minor", minor, MINOR_VERSION);
    }
}

pub unsafe fn name(call: Call, name: *mut c_char) {
    const { assert!(VENDOR_STRING.count_bytes() < MAX_NAME_LEN as usize) };
    call.require("name", name, MAX_NAME_LEN as usize);
    // SAFETY: the C contract gives room for `MAX_NAME_LEN` bytes.
    unsafe { name.copy_from(VENDOR_STRING.as_ptr(), VENDOR_STRING.count_bytes() + 1) }
}

/// Seconds since a fixed moment, which is the same for the PEs of a node.
pub fn wtime(_: Call) -> f64 {
    farside_core::api::clock::now().as_secs_f64()
}
