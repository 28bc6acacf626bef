//! A fabric: an engine for a set of the host's processes, which meet through the host.
//!
//! That of `MPI_COMM_WORLD` starts with MPI and serves all its communicators. In a program that has only
//! sessions, each set of processes gets a fabric with its first window.

use crate::abi::{Abi, Handle};
use crate::bootstrap::Bootstrap;
use crate::comm::Comm;
use crate::element::kernel;
use crate::failure::{Result, call, report};
use crate::host::{host, stop};
use farside_core::api::config::Config;
use farside_core::api::stack::with_room;
use farside_core::api::window::WindowRegistry;
use farside_core::api::{
    DELIVERY, Engine, Error, Launcher, Stage, descriptor, digest, flush_and_exit, lock,
};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, OnceLock};

pub struct Fabric {
    pub registry: &'static WindowRegistry,
    /// The same on its processes, and on no others.
    name: u64,
    /// Communicators of all its processes, and of this one alone. One thread at a time uses the second,
    /// which returns its errors.
    all: Handle,
    pub alone: Mutex<Handle>,
}

pub static WORLD: OnceLock<&Fabric> = OnceLock::new();
static FABRICS: Mutex<Vec<&Fabric>> = Mutex::new(Vec::new());
static IS_FORKED: AtomicBool = AtomicBool::new(false);
static HAS_FINALIZED: AtomicBool = AtomicBool::new(false);

fn on_fatal(failure: Option<&Error>) -> ! {
    failure.into_iter().for_each(|failure| report("the network", failure));
    flush_and_exit(1)
}

/// UCX takes itself down as the process exits, so its threads must have stopped by then.
extern "C" fn at_exit() {
    if let Ok(fabrics) = FABRICS.try_lock()
        && !IS_FORKED.load(Relaxed)
    {
        fabrics
            .iter()
            .flat_map(|fabric| &fabric.registry.engine.network)
            .for_each(|network| network.dismiss());
    }
}

/// A forked child has none of the threads, and its stores to `MPI_Alloc_mem`'s blocks must stay its own.
extern "C" fn in_child() {
    if !IS_FORKED.swap(true, Relaxed)
        && let Ok(fabrics) = FABRICS.try_lock()
    {
        fabrics.iter().for_each(|fabric| fabric.registry.pool.unshare());
        // SAFETY: this is the new child, which never calls the engine or UCX.
        unsafe { descriptor::close_in_child() };
    }
}

/// Whether `comm` has a process from outside `MPI_COMM_WORLD`, such as a spawned one, which may not have Farside.
pub fn has_strangers(comm: Comm) -> Result<bool> {
    let Some(world) = WORLD.get() else { return Ok(false) };
    Ok(comm.size_with_world()? > world.registry.engine.memory.locality().world().size())
}

impl Fabric {
    fn name_of(comm: Comm) -> Result<u64> {
        static COOKIE: LazyLock<u64> =
            LazyLock::new(|| fastrand::u64(..) ^ u64::from(std::process::id()));
        let all = comm.gather(&[[*COOKIE, WORLD.get().map_or(0, |world| world.name)]])?;
        let is_in_world = all.iter().all(|&[_, world]| world != 0 && world == all[0][1]);
        let mut cookies: Vec<_> = all.iter().map(|&[cookie, _]| cookie).collect();
        cookies.sort_unstable();
        Ok(if is_in_world { all[0][1] } else { digest(cookies) | 1 })
    }

    /// The fabric of a communicator. All its ranks call it together. Only the world's is inspected.
    pub fn of(comm: Comm, is_world: bool) -> Result<&'static Self> {
        let name = Self::name_of(comm)?;
        if let Some(fabric) = lock(&FABRICS).iter().find(|fabric| fabric.name == name) {
            return Ok(fabric);
        }
        let (all, alone, bootstrap) =
            (comm.split(0)?, comm.split_returning_errors(comm.rank)?.into(), Bootstrap::new(comm)?);
        let courtesy = move || {
            let mpi = &host().mpi;
            // SAFETY: the communicator lasts until finalize, and no host's status is that long.
            let probe =
                || unsafe { call!(Iprobe(mpi.ANY_SOURCE, mpi.ANY_TAG, all, &mut 0, &mut [0; 8])) };
            if !HAS_FINALIZED.load(Relaxed) {
                let _ = with_room(probe);
            }
        };
        let start = || {
            let _fillers = descriptor::fill_standard_streams();
            let mut config = Config { heap_size: Some(0), ..Config::from_env()? };
            if !is_world {
                (config.check, config.reorder, config.trace) = (false, None, None);
            }
            let seat = Launcher::of(Box::new(bootstrap)).seat(config.virtual_nodes)?;
            let engine = &*Box::leak(Box::new(Engine::start(seat, config, on_fatal)?));
            engine.network.iter().for_each(|network| network.enter(Stage::Hosted));
            WindowRegistry::start(engine, kernel, courtesy)
        };
        // The other processes may be waiting in the engine, where an error cannot reach them.
        let registry = start()
            .unwrap_or_else(|error| stop(&format_args!("cannot start the windows: {error}")));
        let fabric = &*Box::leak(Box::new(Self { registry, name, all, alone }));
        lock(&FABRICS).push(fabric);
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe {
            libc::atexit(at_exit);
            libc::pthread_atfork(None, None, Some(in_child));
        }
        Ok(fabric)
    }

    /// Gives back what the host has lent it. All its processes call it together, as MPI ends.
    pub fn finalize(&self) -> Result<()> {
        let network = &self.registry.engine.network;
        network.iter().for_each(|network| network.deliver(DELIVERY));
        network.iter().for_each(|network| network.enter(Stage::Resting));
        HAS_FINALIZED.store(true, Relaxed);
        // SAFETY: both communicators are ours, and are not used again.
        unsafe {
            call!(Barrier(self.all))?;
            call!(Comm_free(&mut { self.all }))?;
            call!(Comm_free(&mut *lock(&self.alone)))?;
        }
        // MPICH 4.0 over TCP may hang as it ends, if one rank begins that while another is still in its barrier.
        // Open MPI may not have sent its last message yet, so it must not be kept waiting.
        if host().abi != Abi::OpenMpi {
            self.registry.engine.leave_network()?;
        }
        Ok(())
    }
}
