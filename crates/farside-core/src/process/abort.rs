//! Ending the whole job from one PE, and saying why.

use super::state::{
    ENDING_JOB, EXIT_STATUS, EXITS_BY_SIGNAL, LAUNCHER, engine, is_ending_job, is_forked, me,
};
use crate::error::Error;
use crate::os::cancellation::Uncancellable;
use crate::os::stack::with_room;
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
        Some(failure) => fail("network", failure),
        None => {}
    }
    // A PE of another node has ended the job, and leaves this node's PEs to this one.
    if !is_ending_job() {
        engine()
            .into_iter()
            .flat_map(|engine| engine.waiter().node_table().other_processes())
            .for_each(stdio::end);
        stdio::leave();
    }
    loop {
        std::thread::park();
    }
}

/// Ends every other PE, and has the launcher return `status`. The caller then exits.
pub fn end_others(status: i32) {
    /// Lets a peer that is about to explain the same failure do so.
    const LAST_WORDS: Duration = Duration::from_millis(50);
    let _uncancellable = Uncancellable::begin();
    stdio::ignore_end();
    if is_forked() || ENDING_JOB.swap(true, SeqCst) {
        return;
    }
    let launcher = LAUNCHER.get();
    if let Some(launcher) = launcher.filter(|launcher| !launcher.kills_at_once()) {
        launcher.abort(status);
    }
    if let Some(engine) = engine().filter(|engine| engine.world.shape().size() > 1) {
        std::thread::sleep(LAST_WORDS);
        engine.waiter().node_table().other_processes().for_each(stdio::end);
        engine.network.iter().for_each(|network| network.end_others());
    }
    // This kind would drop what the PEs have not flushed and what it has not read, so it hears last.
    if let Some(launcher) = launcher.filter(|launcher| launcher.kills_at_once()) {
        std::thread::sleep(LAST_WORDS);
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
    // The signal may have found a peer inside the library. That peer skips what this PE's exit handler is waiting for.
    if EXITS_BY_SIGNAL.load(SeqCst) && EXIT_STATUS.get() == Some(&0) {
        LAUNCHER.get().into_iter().for_each(|launcher| launcher.finalize(true));
        stdio::flush_and_exit(0);
    }
    // A program that has failed already keeps its own status.
    fail_with(
        EXIT_STATUS.get().copied().filter(|&status| status != 0).unwrap_or(1),
        routine,
        problem,
    )
}

/// The same, with another status.
#[cold]
pub fn fail_with(status: i32, routine: &str, problem: &dyn Display) -> ! {
    let _uncancellable = Uncancellable::begin();
    with_room(|| {
        report(routine, problem);
        end_others(status);
    });
    stdio::flush_and_exit(status)
}
