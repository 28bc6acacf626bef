//! Starting and ending.

use crate::call::Call;
use crate::constants::*;
use crate::request;
use crate::state::{self, CONTEXTS, IS_CONCURRENT, PLANS, REQUESTS, TEAMS, THREAD_LEVEL};
use farside_core::api::stack::with_enough_stack;
use farside_core::api::unwind::{self, Interrupted};
use farside_core::api::{Engine, Error, Kind, Pe, Result, UniqueId, process, serve_rendezvous};

use std::ffi::c_void;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The inits that no finalize has matched yet.
static DEPTH: AtomicUsize = AtomicUsize::new(0);

/// Runs when the library is loaded, before the program can register fork handlers of its own.
#[used]
#[unsafe(link_section = ".init_array.00100")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        extern "C" fn in_child() {
            state::close();
        }
        process::watch_forks();
        // SAFETY: the handler is a function of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    on_load
};

fn start(level: i32) -> Result<()> {
    let engine = state::engine().map_or_else(open, Ok)?;
    THREAD_LEVEL.fetch_max(level, Relaxed);
    // The `combine` is also a barrier. It keeps peers from writing to this PE's static data while
    // `open` is still moving that data to shared memory.
    let mine = [THREAD_LEVEL.load(Relaxed) as u64];
    let [highest] = engine.world.combine(Kind::Init, mine, |[a], [b]| [a.max(b)])?;
    IS_CONCURRENT.store(highest == THREAD_MULTIPLE as u64, Relaxed);
    DEPTH.fetch_add(1, Relaxed);
    Ok(())
}

fn open() -> Result<&'static Engine> {
    farside_caller::install_reader();
    let engine = process::join()?;
    if let Some(statics) = engine.memory.statics() {
        statics
            .share()
            .map_err(|source| Error::System { action: "share the static data", source })?;
    }
    THREAD_LEVEL.store(THREAD_SINGLE, Relaxed);
    crate::inspect::claim_main_thread();
    farside_caller::on_uncaught_exception(|| process::begin_exit(1));
    state::open(engine);
    Ok(engine)
}

pub fn init(call: Call) {
    call.must(start(THREAD_SERIALIZED));
}

pub unsafe fn init_thread(call: Call, requested: i32, provided: *mut i32) -> i32 {
    if !(THREAD_SINGLE..=THREAD_MULTIPLE).contains(&requested) {
        call.fail(format_args!("requested {requested} is not a SHMEM_THREAD_ level"));
    }
    // Few programs look at the result, and the peers are waiting, so a failure ends the job.
    call.must(start(requested));
    // SAFETY: the C contract.
    if let Some(provided) = unsafe { provided.as_mut() } {
        *provided = THREAD_LEVEL.load(Relaxed);
    }
    0
}

pub unsafe fn get_unique_id(call: Call, id: *mut UniqueId) -> i32 {
    call.require("id", id, 1);
    // SAFETY: the C contract.
    let made = serve_rendezvous().map(|made| unsafe { id.write(made) });
    made.map_err(|error| call.explain(error)).map_or(ERR_FAILED, |()| 0)
}

pub unsafe fn init_by_id(call: Call, id: *const UniqueId, me: i32, size: i32) -> i32 {
    call.require("id", id, 1);
    // SAFETY: the C contract.
    let has_met = process::meet(unsafe { &*id }, Pe(me as usize), size as usize);
    has_met.map_err(|error| call.explain(error)).map(|()| init(call)).map_or(ERR_FAILED, |()| 0)
}

pub fn start_pes(call: Call, _npes: i32) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(i32, *mut c_void), argument: *mut c_void) -> i32;
    }
    /// A PE that exits with a failure ends the job instead of waiting for the others.
    extern "C" fn finalize_at_exit(status: i32, _: *mut c_void) {
        if status == 0 {
            DEPTH.fetch_min(1, Relaxed);
            // SAFETY: the program is over.
            with_enough_stack(|| unsafe { finalize(Call::new(c"exit", CTX_DEFAULT)) });
        }
    }
    static ONCE: Once = Once::new();
    if state::engine().is_none() {
        init(call);
    }
    // SAFETY: the handler is a function of this library, which is never unloaded.
    ONCE.call_once(|| _ = unsafe { on_exit(finalize_at_exit, std::ptr::null_mut()) });
}

pub unsafe fn finalize(call: Call) {
    // Exit handlers may call finalize in any state, even after a global exit or an earlier
    // finalize.
    if process::has_dropped_out() || (process::engine().is_some() && state::engine().is_none()) {
        return;
    }
    // If a signal handler has interrupted the library, the interrupted call may hold locks that
    // finalize needs. The PE then exits as if it had never called finalize.
    if unwind::interrupted() == Some(Interrupted::Library) {
        return;
    }
    // A Python `atexit` handler may call finalize before our own handler has seen the exception.
    if farside_caller::has_uncaught_exception() {
        process::begin_exit(1);
    }
    let engine = call.engine();
    let _call = call.enter("");
    crate::session::stop_all();
    engine.world.quiet_all();
    if DEPTH.fetch_sub(1, Relaxed) > 1 {
        return call.must(engine.world.sync(Kind::Barrier));
    }
    request::report_leaks();
    crate::gpu::close();
    call.must(process::leave(engine));
    // SAFETY: the C contract.
    unsafe { crate::mailbox::close_all(call) };
    state::close();
    // SAFETY: the C contract. Every PE has finalized, so none is using a team.
    unsafe {
        REQUESTS.remove_all(|_| true);
        PLANS.remove_all(|_| true);
        crate::region::abandon_all();
        CONTEXTS.remove_all(|_| true);
        TEAMS.remove_all(|_| true).into_iter().for_each(|split| split.team.abandon());
    }
}

pub fn global_exit(_: Call, status: i32) -> ! {
    farside_core::api::flush();
    process::end_others(status);
    // SAFETY: `exit` runs the program's own handlers.
    unsafe { libc::exit(status) }
}

/// Does nothing: it exists for profiling tools to replace. The C routine is variadic, but the
/// calling convention lets the callee ignore the extra arguments.
pub fn pcontrol(_: Call, _level: i32) {}
