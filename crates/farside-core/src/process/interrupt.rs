//! Saying where each PE is when a launcher other than `oshrun` ends the job with SIGTERM or SIGINT. `oshrun` asks the PEs
//! itself, before it passes the signal on.
//!
//! The handler allocates and takes locks, which is not async-signal-safe. But the signal was going to end the process
//! anyway, so the handler first starts a timer that raises the signal again. At worst the report is lost.

use super::state::{USERS, engine, is_ending_job, is_forked};
use crate::os::stdio::{self, say};
use crate::pe::Pe;
use crate::progress::waiter::{Activity, is_sleeping};
use libc::c_int;
use nix::sys::signal::{Signal, raise};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// How long the signal is put off at most.
const DELAY: Duration = Duration::from_secs(3);

/// Installs the handler for each of the two signals that the program has left alone.
pub(super) fn watch() {
    for signal in [libc::SIGTERM, libc::SIGINT] {
        if stdio::handler_of(signal) == libc::SIG_DFL {
            // SAFETY: the handler is a function of this library, which is never unloaded.
            unsafe { libc::signal(signal, on_signal as *const () as usize) };
        }
    }
}

extern "C" fn on_signal(number: c_int) {
    let Ok(signal) = Signal::try_from(number) else { return };
    // A handler that the program has installed since may have called this one.
    if ![libc::SIG_DFL, on_signal as *const () as usize].contains(&stdio::handler_of(number)) {
        return;
    }
    // SAFETY: the default action runs no code.
    unsafe { libc::signal(number, libc::SIG_DFL) };
    let engine = engine().filter(|_| USERS.load(SeqCst) > 0 && !is_forked() && !is_ending_job());
    if let Some(engine) = engine
        && let Some(respondent) = &engine.respondent
        && stdio::raise_after(DELAY, number).is_some()
    {
        let activity = if is_sleeping() { Activity::Waits } else { Activity::Serves };
        // The timer ends this loop, unless the launcher does.
        while engine.me() != Pe(0) {
            respondent.answer(activity);
            std::thread::sleep(Duration::from_millis(20));
        }
        let report = respondent.survey(activity);
        say(format_args!("farside: the job is being ended by {signal}. Its PEs are here:{report}"));
        stdio::await_reader();
    }
    let _ = raise(signal);
}
