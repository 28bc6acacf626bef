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
/// The engine's inspector, or null. It has a static of its own so that a blocking call can find it
/// with one load.
pub(super) static INSPECTOR: AtomicPtr<Inspector> = AtomicPtr::new(std::ptr::null_mut());
// Exit handlers and other threads rely on the order of changes to the next four statics, so every
// access to them is sequentially consistent.
/// How many front ends have joined the job and not left it.
pub(super) static USERS: AtomicUsize = AtomicUsize::new(0);
pub(super) static FORKED: AtomicBool = AtomicBool::new(false);
pub(super) static ENDING_JOB: AtomicBool = AtomicBool::new(false);
/// Whether `exit` was called from a signal handler.
pub(super) static EXITS_BY_SIGNAL: AtomicBool = AtomicBool::new(false);
/// The program's exit status, once it has begun to exit.
pub(super) static EXIT_STATUS: OnceLock<i32> = OnceLock::new();

/// The engine, once it has started, whether or not anyone is using it.
#[inline]
pub fn engine() -> Option<&'static Engine> {
    ENGINE.get()
}

/// The engine's inspector, if the job is inspected.
#[inline(always)]
pub fn inspector() -> Option<&'static Inspector> {
    // SAFETY: the pointer is null or points into the engine, which is never dropped. The load pairs
    // with the store in `process::start`.
    unsafe { INSPECTOR.load(Acquire).as_ref() }
}

/// Tells the inspector that the program has entered the library, if the job is inspected and this
/// thread is not inside a library call already.
#[inline(always)]
pub fn enter_call(site: impl FnOnce() -> &'static Site) -> Option<CallGuard<'static>> {
    inspector().and_then(|inspector| {
        crate::sync::hint::cold_path();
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
