//! What the threads of a process know about its engine.

use crate::bootstrap;
use crate::bootstrap::Launcher;
use crate::engine::Engine;
use crate::inspect::{CallGuard, Inspector};
use crate::pe::Pe;
use crate::site::Site;
use std::sync::OnceLock;
use std::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicUsize,
    Ordering::{Acquire, SeqCst},
};

pub(super) static LAUNCHER: OnceLock<Launcher> = OnceLock::new();
pub(super) static ENGINE: OnceLock<Engine> = OnceLock::new();
/// The engine's inspector, or null. It is one load away, because blocking calls ask for it.
pub(super) static INSPECTOR: AtomicPtr<Inspector> = AtomicPtr::new(std::ptr::null_mut());
// Exit handlers and other threads read these against each other, so all their accesses are sequentially consistent.
/// The faces that have joined and not left.
pub(super) static USERS: AtomicUsize = AtomicUsize::new(0);
pub(super) static FORKED: AtomicBool = AtomicBool::new(false);
pub(super) static ENDING_JOB: AtomicBool = AtomicBool::new(false);
/// Whether it is a signal handler that has called `exit`.
pub(super) static EXITS_BY_SIGNAL: AtomicBool = AtomicBool::new(false);
/// The status that the program is exiting with, once it has begun to.
pub(super) static EXIT_STATUS: OnceLock<i32> = OnceLock::new();

/// The engine, once it has started, whether or not anyone is using it.
#[inline]
pub fn engine() -> Option<&'static Engine> {
    ENGINE.get()
}

/// The engine's inspector, if the job is inspected.
#[inline(always)]
pub fn inspector() -> Option<&'static Inspector> {
    // SAFETY: it is null or points into the engine, which is never dropped. The load pairs with the
    // store that starts the engine.
    unsafe { INSPECTOR.load(Acquire).as_ref() }
}

/// Begins a call of the program, if the job is inspected and this thread is in none.
#[inline(always)]
pub fn enter_call(site: impl FnOnce() -> &'static Site) -> Option<CallGuard<'static>> {
    inspector().and_then(|inspector| {
        std::hint::cold_path();
        inspector.enter(site)
    })
}

/// Whether this process is a PE's child.
pub fn is_forked() -> bool {
    FORKED.load(SeqCst)
}

/// Whether this PE is ending the job. Its exit handlers must then not wait for peers.
pub fn is_ending_job() -> bool {
    ENDING_JOB.load(SeqCst)
}

/// The PE that this process is or will be.
pub fn me() -> Pe {
    engine().map_or_else(bootstrap::expected_pe, Engine::me)
}
