//! An instance of Farside: the engine and window registry for one set of MPI processes.
//!
//! The instance for `MPI_COMM_WORLD` starts in `MPI_Init` and serves every communicator within it.
//! In a program that uses only sessions, each set of processes starts its own instance when it
//! creates its first window.

use crate::abi::{Abi, Handle};
use crate::bootstrap::Bootstrap;
use crate::comm::{Comm, translate};
use crate::element::kernel;
use crate::failure::{Result, call, report};
use crate::host::{exit_with, host};
use farside_core::api::config::Config;
use farside_core::api::stack::with_enough_stack;
use farside_core::api::window::{Members, WindowRegistry};
use farside_core::api::{
    DELIVERY, Engine, Error, Fault, JobPhase, Launcher, Pe, descriptor, flush_and_exit, lock,
};
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, OnceLock};

pub struct Instance {
    pub registry: &'static WindowRegistry,
    /// Identifies the set of processes: all its members have the same id, and no other set does.
    id: i64,
    /// The group of the instance's processes, the PE of each of its ranks, and its ranks on this node.
    group: Handle,
    pes: Vec<u32>,
    on_node: Vec<c_int>,
    /// A private communicator of all the instance's processes.
    comm_all: Handle,
    /// A private communicator of this process alone, with `MPI_ERRORS_RETURN`. The mutex lets one
    /// thread use it at a time.
    pub comm_self: Mutex<Handle>,
}

pub static WORLD: OnceLock<&Instance> = OnceLock::new();
static INSTANCES: Mutex<Vec<&Instance>> = Mutex::new(Vec::new());
static IS_FORKED: AtomicBool = AtomicBool::new(false);
static HAS_FINALIZED: AtomicBool = AtomicBool::new(false);

fn on_fatal(failure: Option<&Error>) -> ! {
    if let Some(failure) = failure {
        report(if let Error::Mistake(_) = failure { "--check" } else { "the network" }, failure);
    }
    flush_and_exit(1)
}

/// Stops the network threads, because UCX tears itself down as the process exits. Fails if the checker has reported mistakes.
extern "C" fn at_exit() {
    if let Ok(instances) = INSTANCES.try_lock()
        && !IS_FORKED.load(Relaxed)
    {
        instances
            .iter()
            .filter_map(|instance| instance.registry.engine.network())
            .for_each(|network| network.stop_thread());
        let mut inspectors =
            instances.iter().filter_map(|instance| instance.registry.engine.world.inspector());
        if inspectors.any(|inspector| inspector.conclude()) {
            flush_and_exit(1);
        }
    }
}

/// Runs in a forked child, which has none of the parent's threads. The child's stores to blocks
/// from `MPI_Alloc_mem` must not reach the parent, so that memory is made private.
extern "C" fn in_child() {
    if !IS_FORKED.swap(true, Relaxed)
        && let Ok(instances) = INSTANCES.try_lock()
    {
        for instance in instances.iter() {
            instance.registry.pool.unshare();
        }
        // SAFETY: this is the new child, which never calls the engine or UCX.
        unsafe { descriptor::close_in_child() };
    }
}

/// Whether `comm` has a process from outside `MPI_COMM_WORLD`, such as a spawned one, which may not
/// have Farside.
pub fn reaches_outside_world(comm: Comm) -> Result<bool> {
    let Some(world) = WORLD.get() else { return Ok(false) };
    Ok(comm.size_with_world()? > world.registry.engine.memory.locality().world().size())
}

impl Instance {
    /// The id of the instance that serves `comm`. Collective.
    fn id_of(comm: Comm) -> Result<i64> {
        static COOKIE: LazyLock<i64> =
            LazyLock::new(|| fastrand::i64(..) ^ i64::from(std::process::id()));
        let (mpi, world) = (&host().mpi, WORLD.get().map_or(0, |world| world.id));
        let [greatest, least] = comm.reduce(mpi.MAX, [world, !world])?;
        if world != 0 && greatest == !least {
            return Ok(world);
        }
        comm.reduce(mpi.BXOR, [*COOKIE]).map(|[cookies]| cookies | 1)
    }

    /// The ranks of `comm`, whose processes are all the instance's.
    ///
    /// # Safety
    /// `group` is the group of `comm`, and stays live for as long as the members' window is in use.
    pub unsafe fn members(&'static self, comm: Comm, group: Handle) -> Result<Members<'static>> {
        let pe_of = move |rank: usize| {
            // SAFETY: the caller's promise, and the instance's group lasts until finalize.
            let ranks = unsafe { translate(group, &[rank as c_int], self.group) }
                .unwrap_or_else(|failure| exit_with(&failure));
            Pe(self.pes[ranks[0] as usize] as usize)
        };
        let max = move |mine| {
            comm.reduce(host().mpi.MAX, mine).map_err(|failure| Fault::Peer.of(failure))
        };
        // SAFETY: as above.
        let on_node = unsafe { translate(self.group, &self.on_node, group) }?;
        Ok(Members {
            rank: comm.rank,
            size: comm.size,
            on_node: on_node.into_iter().filter_map(|rank| rank.try_into().ok()).collect(),
            pe_of: Box::new(pe_of),
            max: Box::new(max),
        })
    }

    /// The instance that serves `comm`, which is started if there is none yet. Collective. Only the
    /// instance of `MPI_COMM_WORLD` runs under `--check`, `--reorder` or `--trace`.
    pub fn of(comm: Comm, is_world: bool) -> Result<&'static Self> {
        let id = Self::id_of(comm)?;
        if let Some(instance) = lock(&INSTANCES).iter().find(|instance| instance.id == id) {
            return Ok(instance);
        }
        let comm_all = comm.split(0)?;
        let comm_self = comm.split_returning_errors(comm.rank)?.into();
        let bootstrap = Bootstrap::new(comm)?;
        // Long waits call this, so that the host's own messages keep moving meanwhile.
        let poll_host = move || {
            let mpi = &host().mpi;
            // SAFETY: the communicator lasts until finalize, and eight words hold any host's
            // `MPI_Status`.
            let probe = || unsafe {
                call!(Iprobe(mpi.ANY_SOURCE, mpi.ANY_TAG, comm_all, &mut 0, &mut [0; 8]))
            };
            if !HAS_FINALIZED.load(Relaxed) {
                let _ = with_enough_stack(probe);
            }
        };
        let start = || {
            let _fillers = descriptor::fill_standard_streams();
            let mut config = Config { heap_size: Some(0), is_hosted: true, ..Config::from_env()? };
            if !is_world {
                (config.check, config.reorder, config.trace) = (None, None, None);
            }
            farside_caller::install_reader();
            let launcher = Launcher::of(Box::new(bootstrap));
            let engine = &*Box::leak(Box::new(Engine::join(&launcher, config, on_fatal)?));
            if let Some(network) = engine.network() {
                network.enter(JobPhase::Hosted);
            }
            WindowRegistry::start(engine, kernel, poll_host)
        };
        // Exit instead of returning an error: the other processes may be waiting for this one
        // inside the engine's start-up, where an MPI error cannot reach them.
        let registry = start()
            .unwrap_or_else(|error| exit_with(&format_args!("cannot start the windows: {error}")));
        let (group, locality) = (comm.group()?, registry.engine.memory.locality());
        let pes = comm.gather(&[locality.me().0 as u32])?;
        let on_node = (0..).zip(&pes).filter(|&(_, &pe)| locality.has(Pe(pe as usize)));
        let on_node = on_node.map(|(rank, _)| rank).collect();
        let instance =
            &*Box::leak(Box::new(Self { registry, id, group, pes, on_node, comm_all, comm_self }));
        lock(&INSTANCES).push(instance);
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe {
            libc::atexit(at_exit);
            libc::pthread_atfork(None, None, Some(in_child));
        }
        Ok(instance)
    }

    /// Delivers outstanding messages and frees the instance's communicators. Collective; it runs
    /// inside `MPI_Finalize`.
    pub fn finalize(&self) -> Result<()> {
        if let Some(inspector) = self.registry.engine.world.inspector() {
            inspector.set_active(false);
        }
        if let Some(network) = self.registry.engine.network() {
            network.deliver(DELIVERY);
            network.enter(JobPhase::Finalized);
        }
        HAS_FINALIZED.store(true, Relaxed);
        // SAFETY: the group and both communicators are ours, and are not used again.
        unsafe {
            call!(Barrier(self.comm_all))?;
            call!(Group_free(&mut { self.group }))?;
            call!(Comm_free(&mut { self.comm_all }))?;
            call!(Comm_free(&mut *lock(&self.comm_self)))?;
        }
        // MPICH 4.0 over TCP may hang if one rank starts to shut down while another is still in the
        // barrier above, so the ranks synchronise once more over Farside's network. Open MPI must
        // skip that: it may not have sent its last barrier message yet, and cannot send it while we
        // wait.
        if host().abi != Abi::OpenMpi {
            self.registry.engine.leave_network()?;
        }
        Ok(())
    }
}
