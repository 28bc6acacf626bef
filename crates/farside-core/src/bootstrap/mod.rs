//! How a process finds its job: alone, through a launcher that speaks PMI-1 or PMIx, from its parent, or by a unique id.

mod allgather;
mod cluster;
mod connection;
mod detect;
mod directory;
mod exchange;
mod handoff;
mod inherited;
mod join;
mod mapping;
#[expect(non_snake_case, reason = "the functions have MPI's names")]
mod mpi;
mod nodes;
mod pmi;
#[expect(non_snake_case, reason = "the functions have PMIx's names")]
mod pmix;
mod record;
mod rendezvous;
mod rendezvous_client;
mod slurm;
#[cfg(all(test, not(loom)))]
mod tests;
mod unique_id;
pub mod wire;

pub use allgather::Messenger;
pub use cluster::Cluster;
pub use exchange::Exchange;
pub use inherited::pass_job_to;
pub use join::{JobShape, Membership};
pub use rendezvous::serve as serve_rendezvous;
pub use unique_id::UniqueId;

use crate::config::{Config, number};
use crate::error::{Error, Result};
use crate::os::stdio::say;
use crate::pe::Pe;
use crate::sync::lock;

use detect::Protocol;
use mpi::Mpi;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The PE that the program has last asked to be, by a unique id.
static CHOSEN_PE: Mutex<Option<Pe>> = Mutex::new(None);

/// Whoever started this process.
#[derive(Default)]
pub struct Launcher {
    exchange: Option<Box<dyn Exchange>>,
    has_finalized: AtomicBool,
    /// Why the job must not start. It is reported once the launcher can be asked to end the job.
    refusal: Option<&'static str>,
    /// Whether this PE has still to look for an MPI library that was loaded after init.
    awaits_mpi: AtomicBool,
}

impl Launcher {
    /// Connects to the launcher that the environment names, if it names one.
    pub fn connect() -> Result<Self> {
        let protocol = detect::innermost();
        // A parent that leaves its children a job removes PMI_FD, but not other launchers' variables.
        if protocol != Some(Protocol::PmiFd)
            && let Some(inherited) = inherited::Inherited::connect()?
        {
            return Ok(Self::of(Box::new(inherited)));
        }
        let Some(protocol) = protocol else {
            detect::check_alone()?;
            return Ok(Self::default());
        };
        if protocol == Protocol::Pmix && !protocol.is_offered() {
            detect::check_alone()?;
        }
        let mpi = Mpi::find();
        let mismatch = mpi.as_ref().and_then(|mpi| Some((mpi.mismatch()?, mpi.is_initialized)));
        let exchange: Box<dyn Exchange> = match protocol {
            Protocol::PmiFd => {
                Box::new(pmi::Pmi::on_fd(mpi.as_ref().is_some_and(Mpi::has_pmi_session))?)
            }
            Protocol::PmiPort => Box::new(pmi::Pmi::on_port()?),
            Protocol::Pmix => Box::new(pmix::Pmix::connect()?),
        };
        let ((me, size), mut launcher) = (exchange.place()?, Self::of(exchange));
        let speaks = me == Pe(0) && size > 1;
        match mismatch {
            Some((problem, true)) if size > 1 => launcher.refusal = Some(problem),
            // A program may be linked to MPI and never use it.
            Some((problem, false)) if speaks => {
                say(format_args!("farside: if this program calls MPI_Init: {problem}"));
            }
            _ => launcher.awaits_mpi = (speaks && mpi.is_none()).into(),
        }
        Ok(launcher)
    }

    /// Connects to the server of a unique id, as `me` of `size` PEs, and waits for the other PEs.
    pub fn by_id(id: &UniqueId, (me, size): (Pe, usize), config: &Config) -> Result<Self> {
        *lock(&CHOSEN_PE) = Some(me).filter(|me| me.0 < size);
        let client = rendezvous_client::RendezvousClient::join(id, (me, size), config.timeout)?;
        Ok(Self::of(Box::new(client)))
    }

    /// Uses `exchange` as the launcher. It may stand for another library of the process, such as MPI.
    pub fn of(exchange: Box<dyn Exchange>) -> Self {
        Self { exchange: Some(exchange), ..Self::default() }
    }

    /// Whether there is a launcher.
    pub fn is_present(&self) -> bool {
        self.exchange.is_some()
    }

    /// Joins the job. All PEs call it together.
    ///
    /// If the job has several nodes, it calls `open_network`, and returns that network when start-up is done with it.
    pub fn join<M: Messenger>(
        &self,
        config: &Config,
        open_network: impl FnOnce(JobShape) -> Result<M>,
    ) -> Result<(Membership, Option<M>)> {
        match (self.refusal, self.exchange.as_deref()) {
            (Some(problem), _) => Err(Error::Launcher(problem.into())),
            (None, Some(exchange)) => join::join(exchange, config, open_network),
            (None, None) => Ok((Membership::alone()?, None)),
        }
    }

    /// Says that this process has finished with the job, and may exit with any status. Most launchers
    /// take that as final, so they hear it only when the process `is_exiting`.
    pub fn finalize(&self, is_exiting: bool) {
        if self.awaits_mpi.swap(false, SeqCst)
            && let Some(problem) =
                Mpi::find().filter(|mpi| mpi.is_initialized).and_then(|mpi| mpi.mismatch())
        {
            say(format_args!("farside: {problem}"));
        }
        if let Some(exchange) =
            self.exchange.as_ref().filter(|exchange| is_exiting || exchange.can_resume())
            && !self.has_finalized.swap(true, SeqCst)
        {
            exchange.finalize();
        }
    }

    /// Whether the launcher lets a job go on after a process has exited with 0 and without a [`Self::finalize`].
    pub fn allows_early_exit(&self) -> bool {
        self.exchange.as_ref().is_none_or(|exchange| exchange.can_resume())
    }

    /// Whether the launcher, if there is one, is `oshrun`, which asks the PEs where they are before it ends them.
    pub fn surveys_the_job(&self) -> bool {
        self.allows_early_exit()
    }

    /// Tells the launcher that this process uses the job again after [`Self::finalize`].
    pub fn resume(&self) -> Result<()> {
        let exchange = self.exchange.as_ref().filter(|exchange| exchange.can_resume());
        exchange
            .filter(|_| self.has_finalized.swap(false, SeqCst))
            .map_or(Ok(()), |exchange| exchange.resume())
    }

    /// Whether [`Self::abort`] leaves the PEs no time to exit by themselves.
    pub fn kills_at_once(&self) -> bool {
        self.exchange.as_ref().is_some_and(|exchange| exchange.kills_at_once())
    }

    /// Asks for the job to be ended with `status`.
    pub fn abort(&self, status: i32) {
        if let Some(exchange) = &self.exchange {
            exchange.abort(status);
        }
    }
}

/// The PE that this process is or will be, for messages before the job has started.
pub fn expected_pe() -> Pe {
    let name = match detect::innermost() {
        Some(Protocol::Pmix) => "PMIX_RANK",
        Some(Protocol::PmiPort) => "PMI_ID",
        _ => "PMI_RANK",
    };
    lock(&CHOSEN_PE).unwrap_or(Pe(number(name).ok().flatten().unwrap_or(0)))
}
