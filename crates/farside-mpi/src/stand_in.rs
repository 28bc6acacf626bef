//! The empty window of the host that stands in for one of ours, and lends it a handle.
//!
//! It has one process, so that making and freeing it costs no communication. Some of Open MPI's one-sided
//! components (`osc`) cannot make such a window, but `sm` always can.

use crate::abi::{Abi, Handle};
use crate::comm::Comm;
use crate::fabric::Fabric;
use crate::failure::{Result, call, failure};
use crate::host::host;
use farside_core::api::lock;

/// A window of the host, which is freed on drop unless it has been [kept](Self::keep).
pub struct StandIn {
    handle: Handle,
    /// Whether it has all the ranks of our window, which must then free it together.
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

    /// One of this process alone.
    pub fn local(fabric: &Fabric) -> Result<Self> {
        // SAFETY: the communicator is the fabric's, and this thread has it.
        unsafe { Self::on(*lock(&fabric.alone), false) }.map_err(|_| {
            failure!(ERR_WIN, "the MPI library cannot make a window of one process; with Open MPI, add sm to the osc parameter")
        })
    }

    /// One of all the ranks of `comm`, for a host that cannot make a local one. All call it together.
    pub fn collective(comm: Comm) -> Result<Self> {
        let mut copy = comm.split_returning_errors(0)?;
        // SAFETY: the communicator is this call's, and a window does not need it to last.
        unsafe {
            let stand_in = Self::on(copy, true);
            call!(Comm_free(&mut copy)).and(stand_in)
        }
    }

    /// Its handle, which the caller is to free.
    pub fn keep(self) -> Handle {
        std::mem::ManuallyDrop::new(self).handle
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // SAFETY: the window is this value's. Making ours fails on all ranks or on none, so all drop together.
        let _ = unsafe { call!(Win_free(&mut self.handle)) };
    }
}

/// Runs the host's `init`, with `sm` added to the components that `mpirun --mca osc` has chosen.
pub fn with_local_windows<T>(init: impl FnOnce() -> T) -> T {
    const VARIABLE: &str = "OMPI_MCA_osc";
    let chosen = std::env::var(VARIABLE).ok().filter(|_| host().abi == Abi::OpenMpi);
    let Some(chosen) = chosen else { return init() };
    // SAFETY: Open MPI's own init changes the environment, so no other thread may be using that.
    let set = |value: &str| unsafe { std::env::set_var(VARIABLE, value) };
    set(&including_sm(&chosen));
    let outcome = init();
    set(&chosen);
    outcome
}

/// A list of components excludes them if it starts with `^`, and allows all if it is empty.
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
