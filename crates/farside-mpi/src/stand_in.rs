//! The empty host window that stands in for a Farside window and supplies its `MPI_Win` handle.
//!
//! A stand-in normally spans one process, so that creating and freeing it needs no communication.
//! Some of Open MPI's one-sided components (`osc`) cannot make such a window, but `sm` always can.

use crate::abi::{Abi, Handle};
use crate::comm::Comm;
use crate::failure::{Result, call, failure};
use crate::host::host;
use crate::instance::Instance;
use farside_core::api::lock;

/// A window of the host, which is freed on drop unless it has been [kept](Self::keep).
pub struct StandIn {
    handle: Handle,
    /// Whether the stand-in spans all ranks of the Farside window, which must then free it
    /// together.
    pub is_collective: bool,
}

impl StandIn {
    /// # Safety
    /// `comm` is live, and no other thread is using it.
    unsafe fn on(comm: Handle, is_collective: bool) -> Result<Self> {
        let mut handle = Handle(0);
        // SAFETY: the caller's promise.
        unsafe { call!(Win_allocate(0, 1, host().mpi.INFO_NULL, comm, &mut 0, &mut handle)) }?;
        Ok(Self { handle, is_collective })
    }

    /// A stand-in that spans this process alone.
    pub fn local(instance: &Instance) -> Result<Self> {
        // SAFETY: the instance keeps the communicator alive, and this thread holds its mutex.
        unsafe { Self::on(*lock(&instance.comm_self), false) }.map_err(|_| {
            failure!(ERR_WIN, "the MPI library cannot make a window of one process; with Open MPI, add sm to the osc parameter")
        })
    }

    /// A stand-in that spans all ranks of `comm`, for a host that cannot make a local one.
    /// Collective.
    pub fn collective(comm: Comm) -> Result<Self> {
        let mut copy = comm.split_returning_errors(0)?;
        // SAFETY: only this call uses `copy`, and a window may outlive its communicator.
        unsafe {
            let stand_in = Self::on(copy, true);
            call!(Comm_free(&mut copy)).and(stand_in)
        }
    }

    /// Gives up ownership and returns the handle, which the caller must free.
    pub fn keep(self) -> Handle {
        std::mem::ManuallyDrop::new(self).handle
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // SAFETY: this value owns the window. Creating a Farside window fails on all ranks or on
        // none, so all ranks drop a collective stand-in together.
        let _ = unsafe { call!(Win_free(&mut self.handle)) };
    }
}

/// Runs the host's `init`, with `sm` added to the components that `mpirun --mca osc` has chosen.
pub fn with_local_windows<T>(init: impl FnOnce() -> T) -> T {
    const VARIABLE: &str = "OMPI_MCA_osc";
    let chosen = std::env::var(VARIABLE).ok().filter(|_| host().abi == Abi::OpenMpi);
    let Some(chosen) = chosen else { return init() };
    // SAFETY: Open MPI's own init changes the environment, so no other thread may be using the
    // environment now.
    let set = |value: &str| unsafe { std::env::set_var(VARIABLE, value) };
    set(&including_sm(&chosen));
    let outcome = init();
    set(&chosen);
    outcome
}

/// Changes an MCA component list so that it allows `sm`. A list that starts with `^` names the
/// components to exclude, and an empty list allows all.
fn including_sm(chosen: &str) -> String {
    let others =
        chosen.trim_start_matches('^').split(',').filter(|name| !["", "sm"].contains(name));
    match (others.collect::<Vec<_>>().join(","), chosen.starts_with('^')) {
        (others, true) if !others.is_empty() => format!("^{others}"),
        (_, true) => String::new(),
        (others, false) if others.is_empty() => chosen.into(),
        (others, false) => format!("{others},sm"),
    }
}

#[test]
fn sm_is_added_and_the_other_choices_stay() {
    let chosen = ["", "sm", "rdma", "sm,ucx", "^sm", "^ucx,sm,pt2pt", "^rdma"];
    assert_eq!(
        chosen.map(including_sm),
        ["", "sm", "rdma,sm", "ucx,sm", "", "^ucx,pt2pt", "^rdma"]
    );
}
