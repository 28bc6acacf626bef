//! Ending the whole job from one PE, and saying why.

use super::state::{
    ENDING_JOB, EXIT_STATUS, EXITS_BY_SIGNAL, LAUNCHER, engine, is_ending_job, is_forked, me,
};
use crate::error::Error;
use crate::os::cancellation::Uncancellable;
use crate::os::stack::with_enough_stack;
use crate::os::stdio;
use crate::os::stdio::say;
use crate::site::Site;
use crate::team::rounds::Member;
use std::fmt::Display;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

pub(super) fn on_fatal(failure: Option<&Error>) -> ! {
    match failure {
        Some(mistake @ Error::Mistake(_)) => fail(Site::current_or_unknown().routine, mistake),
        Some(
            failure @ (Error::NotSymmetric { .. } | Error::PastTheEnd { .. } | Error::Window(..)),
        ) => fail("a transfer", failure),
        Some(failure) => fail("network", failure),
        None => {}
    }
    // A PE on another node has ended the job, and relies on this PE to tell the rest of this node.
    if !is_ending_job() {
        if let Some(engine) = engine() {
            engine.waiter().node_table().other_processes().for_each(stdio::signal_job_end);
        }
        stdio::exit_with_job();
    }
    loop {
        std::thread::park();
    }
}

/// Ends every other PE, and has the launcher return `status`. The caller then exits.
pub fn end_others(status: i32) {
    /// Gives a peer that is about to report the same failure the time to print its message.
    const GRACE_PERIOD: Duration = Duration::from_millis(50);
    let _uncancellable = Uncancellable::begin();
    stdio::ignore_job_end();
    if is_forked() || ENDING_JOB.swap(true, SeqCst) {
        return;
    }
    let launcher = LAUNCHER.get();
    if let Some(launcher) = launcher.filter(|launcher| !launcher.kills_at_once()) {
        launcher.abort(status);
    }
    if let Some(engine) = engine().filter(|engine| engine.world.pe_set().size() > 1) {
        std::thread::sleep(GRACE_PERIOD);
        engine.waiter().node_table().other_processes().for_each(stdio::signal_job_end);
        if let Some(network) = engine.network() {
            network.end_others();
        }
    }
    // A launcher that kills at once would lose the output that the PEs have not flushed or that it
    // has not read yet, so it is told last.
    if let Some(launcher) = launcher.filter(|launcher| launcher.kills_at_once()) {
        std::thread::sleep(GRACE_PERIOD);
        stdio::await_reader();
        launcher.abort(status);
    }
}

/// Reports what went wrong in `routine` on this PE.
pub fn report(routine: &str, problem: &dyn Display) {
    match Site::current().filter(|site| site.routine == routine) {
        Some(site) => say(format_args!("{}: {site}: {problem}", me())),
        None => say(format_args!("{}: {routine}: {problem}", me())),
    }
}

/// Reports a mistake that the program cannot recover from, and ends the job.
#[cold]
pub fn fail(routine: &str, problem: &dyn Display) -> ! {
    // This PE is exiting with 0 from a signal handler. The same signal may have interrupted a peer
    // inside the library, and such a peer skips the calls that this PE's exit handler is waiting
    // for. That is no failure.
    if EXITS_BY_SIGNAL.load(SeqCst) && EXIT_STATUS.get() == Some(&0) {
        if let Some(launcher) = LAUNCHER.get() {
            launcher.finalize(true);
        }
        stdio::flush_and_exit(0);
    }
    // A program that has failed already keeps its own status.
    fail_with(
        EXIT_STATUS.get().copied().filter(|&status| status != 0).unwrap_or(1),
        routine,
        problem,
    )
}

/// Like [`fail`], but the job ends with `status`.
#[cold]
pub fn fail_with(status: i32, routine: &str, problem: &dyn Display) -> ! {
    let _uncancellable = Uncancellable::begin();
    with_enough_stack(|| {
        report(routine, problem);
        end_others(status);
    });
    stdio::flush_and_exit(status)
}
