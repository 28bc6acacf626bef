//! How a process finds its job: alone, through a launcher that speaks PMI-1 or PMIx, or from its parent.

mod connection;
mod detect;
mod directory;
mod exchange;
mod handoff;
mod inherited;
mod mapping;
#[expect(non_snake_case, reason = "the functions have MPI's names")]
mod mpi;
mod nodes;
mod pmi;
#[expect(non_snake_case, reason = "the functions have PMIx's names")]
mod pmix;
mod slurm;
pub mod wire;

pub use exchange::Exchange;
pub use inherited::pass_job_to;

use crate::config::number;
use crate::error::{Error, Result, cannot};
use crate::limits::MAX_JOB;
use crate::os::file::SharedFile;
use crate::os::stdio::say;
use crate::pe::{Locality, Pe};

use detect::Protocol;
use directory::Directory;
use mpi::Mpi;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Where a PE is in its job.
pub struct Membership {
    /// This PE and its node.
    pub locality: Locality,
    /// The PEs on this machine, which may be those of several nodes.
    pub machine_pes: usize,
    /// The node's shared memory.
    pub file: SharedFile,
    /// The other nodes, if there are any.
    pub cluster: Option<Cluster>,
}

/// What a PE knows of a job on several nodes.
pub struct Cluster {
    /// A random number that only this job's PEs know.
    pub job: u64,
    /// The first PE of each node, and then the job's size.
    pub nodes: Vec<usize>,
    /// Gives the network address that a PE has published.
    pub address_of: Box<dyn Fn(Pe) -> Vec<u8> + Send + Sync>,
}

impl Cluster {
    /// A job whose nodes each have `pes_per_node` consecutive PEs.
    #[cfg(test)]
    pub fn in_blocks(
        job: u64,
        (nodes, pes_per_node): (usize, usize),
        address_of: Box<dyn Fn(Pe) -> Vec<u8> + Send + Sync>,
    ) -> Self {
        Self { job, nodes: (0..=nodes * pes_per_node).step_by(pes_per_node).collect(), address_of }
    }

    /// The node of a PE.
    pub fn node_of(&self, pe: Pe) -> usize {
        self.nodes.partition_point(|&first| first <= pe.0) - 1
    }

    /// The PE at `index`, modulo their number, among the PEs on the node of `pe`.
    pub fn neighbour_of(&self, pe: Pe, index: usize) -> Pe {
        let node = self.node_of(pe);
        Pe(self.nodes[node] + index % (self.nodes[node + 1] - self.nodes[node]))
    }

    /// The first PE of each node.
    pub fn first_pes(&self) -> impl Iterator<Item = Pe> {
        self.nodes[..self.nodes.len() - 1].iter().map(|&pe| Pe(pe))
    }
}

/// What a PE knows of a job on several nodes when it opens its network.
#[derive(Clone, Copy)]
pub struct JobShape {
    /// This PE and its node.
    pub locality: Locality,
    /// The PEs on this machine. If those are all of the job's, its nodes are virtual.
    pub machine_pes: usize,
}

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
    /// If the job has several nodes, it calls `open_network`. That returns the kind of network, which must be the same
    /// on all PEs, and the address that this PE publishes.
    pub fn join(
        &self,
        virtual_nodes: Option<usize>,
        open_network: impl FnOnce(JobShape) -> Result<(String, Vec<u8>)>,
    ) -> Result<Membership> {
        if let Some(problem) = self.refusal {
            return Err(Error::Launcher(problem.into()));
        }
        let create = || SharedFile::create().map_err(cannot("create shared memory"));
        let Some(exchange) = self.exchange.as_deref() else {
            return Ok(Membership {
                locality: Locality::alone(),
                machine_pes: 1,
                file: create()?,
                cluster: None,
            });
        };
        let (me, size) = exchange.place()?;
        if me.0 >= size || size > MAX_JOB {
            return Err(Error::Launcher(format!(
                "a job has 1 to {MAX_JOB} PEs, so there is no {me} of {size}"
            )));
        }
        let machines = exchange.machines(size)?;
        let nodes = nodes::cut(&machines, virtual_nodes)?;
        let next = nodes.partition_point(|&first| first <= me.0);
        let locality = Locality::new(me, nodes[next - 1]..nodes[next], size);
        let machine_pes = machines.iter().filter(|&&machine| machine == machines[me.0]).count();

        let mut kind = String::new();
        if !locality.is_single_node() {
            let address;
            (kind, address) = open_network(JobShape { locality, machine_pes })?;
            Directory::publish(exchange, &address)?;
            if me == Pe(0) {
                let job = std::hash::RandomState::new().hash_one(());
                exchange
                    .put("job", &hex::encode([&job.to_le_bytes(), kind.as_bytes()].concat()))?;
            }
        }
        let file = if locality.index() == 0 {
            let failed = cannot("hand shared memory to the other PEs");
            let (file, offer) = (create()?, handoff::Offer::open().map_err(&failed)?);
            exchange.put("node", offer.name())?;
            exchange.fence()?;
            offer.serve(&file, locality.node().size() - 1).map_err(failed)?;
            file
        } else {
            exchange.fence()?;
            handoff::collect(&exchange.get(locality.node().pe(0), "node")?).map_err(cannot(
                "get shared memory from the first PE that the launcher put on this machine",
            ))?
        };
        let cluster = || {
            let value = hex::decode(exchange.get(Pe(0), "job")?).unwrap_or_default();
            let damaged = || Error::Launcher("the job's name is damaged".into());
            let (job, theirs) = value.split_first_chunk().ok_or_else(damaged)?;
            let (job, theirs) = (u64::from_le_bytes(*job), String::from_utf8_lossy(theirs).into());
            if kind != theirs {
                return Err(Error::UnequalTransports { mine: kind, theirs });
            }
            let directory = Directory::gather(exchange, &file, locality)?;
            Ok(Cluster { job, nodes, address_of: Box::new(move |pe| directory.address(pe)) })
        };
        let cluster = (!locality.is_single_node()).then(cluster).transpose()?;
        exchange.started()?;
        Ok(Membership { locality, machine_pes, cluster, file })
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
    Pe(number(name).ok().flatten().unwrap_or(0))
}
