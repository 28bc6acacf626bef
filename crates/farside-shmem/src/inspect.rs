//! Entering a C routine in an inspected job, and checking the thread level, which only the C
//! library has.

use crate::constants::{THREAD_MULTIPLE, THREAD_SERIALIZED};
use crate::state::{self, THREAD_LEVEL};
use farside_core::api::{CallGuard, Caller, Inspector, Site, lock};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

thread_local!(static IS_MAIN: Cell<bool> = const { Cell::new(false) });
thread_local!(static HOLDS_ACTIVE_CALL: Cell<bool> = const { Cell::new(false) });

/// The call in progress, when the thread level allows only one thread in the library at a time.
static ACTIVE_CALL: Mutex<Option<&Site>> = Mutex::new(None);

/// Notes that this thread is the one that initializes.
pub fn claim_main_thread() {
    IS_MAIN.set(true);
}

/// Ends the call when it is dropped.
pub struct Guard {
    _call: CallGuard<'static>,
    holds_active_call: bool,
}

impl Drop for Guard {
    #[inline(never)]
    fn drop(&mut self) {
        if self.holds_active_call {
            *lock(&ACTIVE_CALL) = None;
            HOLDS_ACTIVE_CALL.set(false);
        }
    }
}

/// Begins an inspected call, and reports a call that the thread level forbids. Finding the caller's
/// source line takes a microsecond, so a trace omits the line if the call `is_small`.
pub fn enter(
    inspector: &'static Inspector,
    routine: &'static str,
    signature: &'static str,
    is_small: bool,
) -> Option<Guard> {
    let source_line = || {
        if inspector.checks() || inspector.traces() && !is_small {
            farside_caller::place(routine)
        } else {
            ""
        }
    };
    let guard = inspector.enter(|| Site::of(routine, signature, Caller::Named(source_line())))?;
    let level = THREAD_LEVEL.load(Relaxed);
    let is_limited = inspector.checks() && level < THREAD_MULTIPLE && state::engine().is_some();
    let name = ["SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE"][level as usize];
    let advice = "ask shmem_init_thread for a higher level";
    if is_limited && level < THREAD_SERIALIZED && !IS_MAIN.get() {
        inspector.report_mistake(format_args!(
            "the thread level is SHMEM_THREAD_{name}, but this is not the thread that initialized; {advice}"
        ));
    }
    // A mailbox's handler runs inside a call of its own thread.
    let is_limited = is_limited && !HOLDS_ACTIVE_CALL.replace(true);
    let other =
        if is_limited { lock(&ACTIVE_CALL).replace(Site::current_or_unknown()) } else { None };
    if let Some(other) = other {
        inspector.report_mistake(format_args!(
            "the thread level is SHMEM_THREAD_{name}, but another thread is in {other}; {advice}"
        ));
    }
    Some(Guard { _call: guard, holds_active_call: is_limited })
}
