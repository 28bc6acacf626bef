//! Joining the job and leaving it.

use crate::error::{Error, ErrorKind, InRoutine, Result};
use crate::inspect;
use crate::job::Job;
use crate::panic;
use farside_core::api::{Engine, Kind, Locality, lock, process};
use std::cell::Cell;
use std::sync::Mutex;

const ROUTINE: &str = "farside::run";

/// Locked for the length of a run. After a run that failed, and so did not leave the job, it holds
/// the engine for the next run.
static JOINED: Mutex<Option<&Engine>> = Mutex::new(None);

thread_local!(static IS_RUNNING: Cell<bool> = const { Cell::new(false) });

/// Joins the job, runs `program`, and leaves the job once every PE has finished. Collective.
///
/// No symmetric object outlives the call. A program may call `run` again, and calls from several
/// threads run one after another.
///
/// # Errors
/// If the job cannot start, if the PEs are in different collective calls at its end, or if `run` is
/// called inside another `run`.
///
/// An error from `program` is returned without waiting for the other PEs. If `main` returns that
/// error, the whole job ends.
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
    let output = panic::end_job_on_panic(job.pes(), || program(&job))?;
    let call = inspect::enter("the end of farside::run");
    leave(engine).in_routine(ROUTINE)?;
    drop(call);
    *joined = None;
    Ok(output)
}

#[track_caller]
fn locality() -> Locality {
    process::engine()
        .expect("this process has not joined a job; call farside::run first")
        .memory
        .locality()
}

/// This PE's number. Unlike [`Job::pe`], any thread may call it.
///
/// # Panics
/// If the process has not joined a job yet.
#[track_caller]
pub fn pe() -> usize {
    locality().me().0
}

/// The number of PEs. Unlike [`Job::pes`], any thread may call it.
///
/// # Panics
/// If the process has not joined a job yet.
#[track_caller]
pub fn pes() -> usize {
    locality().world().size()
}

fn enter(joined: &mut Option<&'static Engine>) -> farside_core::api::Result<&'static Engine> {
    let engine = match *joined {
        Some(engine) if !process::is_forked() => engine,
        _ => *joined.insert(process::join()?),
    };
    // `renew` is a barrier, so a peer that is still in the previous run cannot match this run's
    // collective calls with its own.
    let _call = inspect::enter_without_line(ROUTINE);
    engine.renew().map(|()| engine)
}

fn leave(engine: &Engine) -> farside_core::api::Result<()> {
    engine.finishing(|| engine.world.sync(Kind::Finalize))?;
    // Free the dropped blocks, because C code in this process may go on using the heap.
    engine.heap().free_released()?;
    process::leave(engine)
}
