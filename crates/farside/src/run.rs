//! Joining the job and leaving it.

use crate::error::{Error, ErrorKind, InRoutine, Result};
use crate::inspect;
use crate::job::Job;
use crate::panic;
use farside_core::api::{Engine, Kind, lock, process};
use std::cell::Cell;
use std::sync::Mutex;

const ROUTINE: &str = "farside::run";

/// Held for a run. It keeps the engine after a run that failed, and so did not leave.
static JOINED: Mutex<Option<&Engine>> = Mutex::new(None);

thread_local!(static IS_RUNNING: Cell<bool> = const { Cell::new(false) });

/// Joins the job, runs `program`, and leaves the job once every PE has finished. Collective.
///
/// Nothing symmetric outlives the call. It may be called again, and calls from several threads take
/// turns.
///
/// # Errors
/// If the job cannot start, if the PEs are out of step at its end, or if the call is inside another.
///
/// An error of `program` is returned without waiting for the other PEs. A `main` that returns it ends
/// the whole job.
#[track_caller]
pub fn run<T, E: From<Error>>(program: impl FnOnce(&Job) -> Result<T, E>) -> Result<T, E> {
    struct Running;
    impl Drop for Running {
        fn drop(&mut self) {
            IS_RUNNING.set(false);
        }
    }
    if IS_RUNNING.replace(true) {
        let problem = "called inside another run; pass the `Job` on instead";
        return Err(Error::new(ErrorKind::InvalidInput, ROUTINE, problem).into());
    }
    let _running = Running;
    let mut joined = lock(&JOINED);
    let engine = enter(&mut joined).in_routine(ROUTINE)?;
    let job = Job::new(engine);
    let output = panic::watch(job.pes(), || program(&job))?;
    let call = inspect::enter("the end of farside::run");
    leave(engine).in_routine(ROUTINE)?;
    drop(call);
    *joined = None;
    Ok(output)
}

fn enter(joined: &mut Option<&'static Engine>) -> farside_core::api::Result<&'static Engine> {
    let engine = match *joined {
        Some(engine) if !process::is_forked() => engine,
        _ => *joined.insert(process::join()?),
    };
    // A peer that is still in the last run must not mistake this one's calls for that one's.
    let _call = inspect::enter_unplaced(ROUTINE);
    engine.renew().map(|()| engine)
}

fn leave(engine: &Engine) -> farside_core::api::Result<()> {
    engine.finishing(|| engine.world.sync(Kind::Finalize))?;
    // C code may go on with the heap.
    engine.heap().free_released()?;
    process::leave(engine)
}
