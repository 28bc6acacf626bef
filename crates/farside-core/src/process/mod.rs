//! The one engine that all front ends in a process share (the C library, the Rust API and the MPI
//! library), and what happens to it at start, fork and exit.
//!
//! The engine starts once and lasts as long as the process. An init after a finalize reuses the
//! engine, with an empty heap.

mod abort;
mod exit;
mod fork;
mod interrupt;
mod state;

pub use abort::{end_others, fail, fail_with, report};
pub use exit::{begin_exit, has_dropped_out};
pub use fork::watch_forks;
pub use state::{engine, enter_call, inspector, is_ending_job, is_forked, me};

use crate::bootstrap::{Launcher, UniqueId};
use crate::config::{self, Config};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::os::cancellation::Uncancellable;
use crate::os::descriptor;
use crate::os::stdio;
use crate::os::stdio::say;
use crate::os::threads::starting_library;
use crate::pe::Pe;
use crate::protocol::JobPhase;
use crate::sync::lock;
use crate::team::tag::{Kind, Tag};
use state::{ENGINE, INSPECTOR, LAUNCHER, USERS};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Release, SeqCst};

static STARTING: Mutex<()> = Mutex::new(());

/// Makes the job of a unique id the one that [`join`] joins, once all its PEs have called this. After an error the process is as before.
pub fn meet(id: &UniqueId, me: Pe, size: usize) -> Result<()> {
    let (_uncancellable, _starting) = (Uncancellable::begin(), lock(&STARTING));
    if is_forked() {
        return Err(Error::Forked);
    } else if LAUNCHER.get().is_some() {
        return Err(Error::Launcher(
            "this process has joined a job before, and cannot join another".into(),
        ));
    }
    let _placeholders = descriptor::fill_standard_streams();
    let launcher = Launcher::by_id(id, (me, size), &Config::from_env()?)?;
    LAUNCHER.get_or_init(|| launcher);
    stdio::fail_with_job();
    Ok(())
}

/// Joins the job, and starts the engine the first time. All PEs call it together.
pub fn join() -> Result<&'static Engine> {
    if is_forked() {
        return Err(Error::Forked);
    }
    let _uncancellable = Uncancellable::begin();
    let _starting = lock(&STARTING);
    let engine = ENGINE.get().map_or_else(start, Ok)?;
    LAUNCHER.get().map_or(Ok(()), Launcher::resume)?;
    if let Some(network) = engine.network() {
        network.enter(JobPhase::Running);
    }
    if let Some(inspector) = inspector() {
        inspector.set_active(true);
    }
    exit::watch_thread();
    USERS.fetch_add(1, SeqCst);
    Ok(engine)
}

fn start() -> Result<&'static Engine> {
    /// How many descriptors start-up needs in a job on one node.
    const STARTUP_DESCRIPTORS: u64 = 64;
    descriptor::allow(STARTUP_DESCRIPTORS);
    let _placeholders = descriptor::fill_standard_streams();
    let launcher = match LAUNCHER.get() {
        Some(launcher) => launcher,
        None => {
            starting_library(Launcher::connect).map(|launcher| LAUNCHER.get_or_init(|| launcher))?
        }
    };
    let config = Config::from_env()?;
    if launcher.is_present() {
        stdio::buffer_by_line();
        stdio::flush_when_ended(launcher.kills_at_once());
    }
    let engine = Engine::join(launcher, config, abort::on_fatal)?;
    let engine = ENGINE.get_or_init(|| engine);
    engine.share_copies();
    if let Some(inspector) = engine.world.inspector() {
        // Pairs with the load in `inspector`.
        INSPECTOR.store(std::sync::Arc::as_ptr(inspector).cast_mut(), Release);
    }
    watch_forks();
    exit::watch();
    if !launcher.surveys_the_job() && engine.memory.locality().world().size() > 1 {
        interrupt::watch();
    }
    print_startup_info(engine);
    Ok(engine)
}

fn print_startup_info(engine: &Engine) {
    let Config { version, info, debug, .. } = engine.config;
    if engine.me() == Pe(0) && (version || info) {
        let variables = if info { config::describe() } else { String::new() };
        let text = format!("Farside {}, OpenSHMEM 1.6\n{variables}", env!("CARGO_PKG_VERSION"));
        let _ = std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes());
    }
    if debug {
        let (heap, capacity) = (engine.memory.heap().start(), engine.layout.capacity);
        let cpus = if engine.waiter().is_crowded() { "more PEs than CPUs" } else { "enough CPUs" };
        say(format_args!("{}: heap of up to {capacity} bytes at {heap:#x}; {cpus}", engine.me()));
    }
}

/// Leaves the job after a barrier. The last front end to leave winds the engine down.
pub fn leave(engine: &Engine) -> Result<()> {
    let _uncancellable = Uncancellable::begin();
    if USERS.load(SeqCst) > 1 {
        engine.world.sync(Tag::new(Kind::Finalize, 1))?;
    } else if let count @ 1.. = engine.wind_down()? {
        let problem = "nonblocking collective calls, which some member never started";
        report("finalize", &format_args!("cancelled {count} {problem}"));
    }
    USERS.fetch_sub(1, SeqCst);
    exit::tell_launcher_if_done();
    Ok(())
}
