//! Checks that every rank has loaded Farside, before the first collective call that needs them all.
//!
//! A rank without Farside goes on to run the program and sends nothing, so only a timeout can
//! detect it. The host's `MPI_Init` waits for every rank and the timeout starts after that, so a
//! rank that starts late does not trip it.

use crate::abi::Handle;
use crate::comm::Comm;
use crate::failure::{Result, call, report};
use crate::host::{exit_with, host};
use farside_core::api::config::{Config, NETWORK_TIMEOUT};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The highest tag that every host allows. If all ranks have Farside, each sends its handshake
/// messages before any message of the program, so the two cannot be confused.
const TAG: c_int = 32767;

/// How long to wait before warning about a silent rank, so that the user need not sit out the whole
/// timeout.
const WARNING: Duration = Duration::from_secs(5);

const REMEDY: &str =
    "start every rank with `farside mpi`, or link every program with libfarside_mpi";

/// Returns whether `request` has completed within `limit`. Time for which the job is suspended does
/// not count.
///
/// # Safety
/// The request is live or null, and its buffers last until it completes.
unsafe fn completes_within(request: &mut Handle, limit: Duration) -> Result<bool> {
    const LONGEST_POLL: Duration = Duration::from_millis(100);
    let (mut waited, mut last, mut is_done) = (Duration::ZERO, Instant::now(), 0);
    loop {
        // SAFETY: the caller's promise, and eight words hold any host's `MPI_Status`.
        unsafe { call!(Test(request, &mut is_done, &mut [0; 8])) }?;
        if is_done != 0 || waited >= limit {
            return Ok(is_done != 0);
        }
        std::thread::yield_now();
        let before = std::mem::replace(&mut last, Instant::now());
        waited += (last - before).min(LONGEST_POLL);
    }
}

/// Sends an empty message to rank `to`, and waits for one from rank `from`. If `limit` passes
/// before that message arrives, the process exits with an explanation.
fn exchange(world: Comm, [to, from]: [usize; 2], limit: Option<Duration>) -> Result<()> {
    let (byte, nothing) = (host().mpi.BYTE, std::ptr::dangling_mut());
    let [mut sent, mut received] = [Handle(0); 2];
    // SAFETY: the messages are empty, and the requests are this call's.
    unsafe {
        call!(Irecv(nothing, 0, byte, from as c_int, TAG, world.handle, &mut received))?;
        call!(Isend(nothing, 0, byte, to as c_int, TAG, world.handle, &mut sent))?;
        if let Some(limit) = limit {
            let silence = |time| {
                format!(
                    "rank {from} has not started Farside's windows after {time:?}, so it seems to run without Farside; {REMEDY}"
                )
            };
            if !completes_within(&mut received, limit.min(WARNING))? && limit > WARNING {
                report("MPI_Init", &silence(WARNING));
            }
            if !completes_within(&mut received, limit.saturating_sub(WARNING))? {
                report("MPI_Init", &silence(limit));
                exit_with(&format_args!(
                    "ending the job; if that rank is only slow, raise {}",
                    NETWORK_TIMEOUT.name
                ));
            }
        }
        call!(Wait(&mut received, &mut [0; 8]))?;
        call!(Wait(&mut sent, &mut [0; 8]))
    }
}

/// Returns once all ranks of `MPI_COMM_WORLD` have called it, at the end of `MPI_Init`.
///
/// This is a dissemination barrier of point-to-point messages, because an MPI collective could
/// match one of the program's own on a rank without Farside. Only the first round has a timeout: in
/// a mixed job some rank with Farside directly follows one without, and can name it.
pub fn await_all(world: Comm) -> Result<()> {
    let mut limit = Some(Config::from_env()?.timeout.unwrap_or(Duration::MAX));
    for round in 0..world.size.next_power_of_two().ilog2() {
        let peers = [1 << round, world.size - (1 << round)];
        exchange(world, peers.map(|ahead| (world.rank + ahead) % world.size), limit.take())?;
    }
    Ok(())
}

/// The check for a program that uses only sessions, made when it creates a window. A rank may reach
/// that call arbitrarily late, so the timeout only prints a warning, once.
pub fn await_all_in_session(comm: Comm) -> Result<()> {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    let (limit, mut request) = (Config::from_env()?.timeout.unwrap_or(Duration::MAX), Handle(0));
    // SAFETY: the communicator is live, and the request is this call's.
    unsafe {
        call!(Ibarrier(comm.handle, &mut request))?;
        if !completes_within(&mut request, limit)? && !HAS_WARNED.swap(true, Relaxed) {
            let problem = format!(
                "still waiting for the other ranks after {limit:?}. If one is not just late, it runs without Farside; {REMEDY}"
            );
            report("making a window", &problem);
        }
        call!(Wait(&mut request, &mut [0; 8]))
    }
}
