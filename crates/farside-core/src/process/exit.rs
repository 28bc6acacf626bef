//! How a PE's process exits.
//!
//! The library acts twice during `exit`. Before the program's exit handlers run, it records the
//! exit status, because a handler that finalizes must not wait for peers if the program has failed.
//! After the handlers, which may still communicate, it leaves the job. A program that exits with 0
//! without finalizing counts as having finished its work, and its peers may run on for a long time.

use super::state::{
    EXIT_STATUS, EXITS_BY_SIGNAL, LAUNCHER, USERS, engine, inspector, is_ending_job, is_forked,
};
use crate::engine::Engine;
use crate::os::cancellation::Uncancellable;
use crate::os::stack::with_enough_stack;
use crate::os::stdio;
use crate::os::stdio::Timer;
use crate::os::threads;
use crate::os::threads::LibraryThread;
use crate::os::unwind;
use crate::os::unwind::Interrupted;

use crate::transport::selection;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{LazyLock, Once, OnceLock};
use std::time::Duration;

/// How long the exit handlers may run if a signal has interrupted a call of the library. A handler
/// that calls the library could otherwise wait for ever for a lock that the interrupted call holds.
const HANDLER_TIMEOUT: Duration = Duration::from_secs(5);

/// Set if a signal handler has called `exit` in the middle of a call of the library. It holds the
/// timer that limits the exit handlers.
static INTERRUPTION: OnceLock<Option<Timer>> = OnceLock::new();

fn on_exit(handler: extern "C" fn(c_int, *mut c_void)) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe { on_exit(handler, null_mut()) };
}

/// The last destructor of the library or executable that holds the engine. It runs after the
/// program's exit handlers and destructors, and before the destructors of libraries that were
/// loaded later, as UCX and PMIx normally are.
#[used]
#[unsafe(link_section = ".fini_array.00100")]
static AFTER_HANDLERS: extern "C" fn() = after_handlers;

/// Registers the library's exit handler, which runs before the handlers that have been registered
/// so far.
pub(super) fn watch() {
    extern "C" fn at_exit(status: c_int, argument: *mut c_void) {
        before_handlers(status, argument);
        // Leaving the job is put off until `AFTER_HANDLERS` only if the program may yet finalize,
        // and the network's library will still be usable by then.
        if USERS.load(SeqCst) == 0 || is_ending_job() || selection::is_taken_down_first() {
            after_handlers();
        }
    }
    on_exit(at_exit);
}

extern "C" fn before_handlers(status: c_int, _: *mut c_void) {
    with_enough_stack(|| begin_exit(status & 0xff));
}

/// Arranges to notice when the calling thread, which has initialized the library, calls `exit` or
/// ends.
pub(super) fn watch_thread() {
    /// `exit` destroys the calling thread's thread-local variables before it runs any handler. So a
    /// handler that this destructor registers runs before all the others.
    struct BeforeHandlers;
    impl Drop for BeforeHandlers {
        fn drop(&mut self) {
            on_exit(before_handlers);
        }
    }
    thread_local!(static BEFORE_HANDLERS: BeforeHandlers = const { BeforeHandlers });
    let _ = BEFORE_HANDLERS.try_with(|_| {});

    // The destructor of a pthread key runs when a thread ends, even the main thread, but not in
    // `exit`.
    static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: the destructor is a function of this library, which is never unloaded.
        (unsafe { libc::pthread_key_create(&mut key, Some(on_thread_end)) } == 0).then_some(key)
    });
    if let Some(key) = *KEY {
        // SAFETY: the key exists. The destructor runs for any value but null, and does not use it.
        unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
    }
}

/// A process normally exits with 0 when its last thread ends, but the library's threads would keep
/// it alive. So this starts a thread that calls `exit` once the program's threads have all ended.
extern "C" fn on_thread_end(_: *mut c_void) {
    fn exit_after_the_program() {
        const POLL_INTERVAL: Duration = Duration::from_millis(50);
        // The count is 0 where the system does not show the threads.
        while threads::count() > 0 {
            std::thread::sleep(POLL_INTERVAL);
            if threads::has_program_ended() {
                // SAFETY: no thread of the program is left that could call `exit` too.
                unsafe { libc::exit(0) };
            }
        }
    }
    static ONCE: Once = Once::new();
    if !is_forked() {
        ONCE.call_once(|| _ = LibraryThread::Exit.start(exit_after_the_program));
    }
}

/// Notes that the program is about to exit with `status`. Only the first call counts.
pub fn begin_exit(status: i32) {
    let Some(engine) = engine().filter(|_| !is_forked()) else { return };
    if EXIT_STATUS.set(status).is_err() || is_ending_job() {
        return;
    }
    if status != 0 {
        engine.waiter().give_up();
    }
    let interrupted = unwind::interrupted();
    EXITS_BY_SIGNAL.store(interrupted.is_some(), SeqCst);
    if interrupted == Some(Interrupted::Library) {
        INTERRUPTION.get_or_init(|| stdio::exit_after(HANDLER_TIMEOUT, status));
    }
}

/// Whether the process is exiting from a signal handler that has interrupted a call of the library.
fn is_exit_interrupting() -> bool {
    INTERRUPTION.get().is_some()
}

/// Whether this PE is exiting, and can no longer take part in collective calls. If an exit handler
/// then calls finalize or free, the call does nothing.
pub fn has_dropped_out() -> bool {
    let has_exited = |engine: &Engine| engine.waiter().node_table().is_gone(engine.me());
    is_ending_job() || is_exit_interrupting() || engine().is_some_and(has_exited)
}

/// Leaves the job. This takes effect once, at the latest point of `exit` at which UCX and the
/// launcher's library are still usable.
extern "C" fn after_handlers() {
    if engine().is_some() {
        with_enough_stack(leave_job);
    }
}

fn leave_job() {
    /// How long a PE that has failed tries to deliver its last messages.
    const DELIVERY_TIMEOUT: Duration = Duration::from_millis(500);
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    let Some(engine) = engine().filter(|_| !is_forked() && !HAS_RUN.swap(true, SeqCst)) else {
        return;
    };
    let _uncancellable = Uncancellable::begin();
    let is_in_job = USERS.load(SeqCst) > 0 && !is_ending_job();
    let has_finished = is_in_job && EXIT_STATUS.get() == Some(&0);
    if let Some(inspector) = inspector().filter(|_| !is_ending_job() && !is_exit_interrupting()) {
        inspector.set_active(false);
        inspector.deliver();
    }
    if let Some(respondent) = &engine.respondent {
        respondent.set_exited();
    }
    if is_in_job {
        // Flush now, since another PE's failure may end the job before this process has exited.
        stdio::flush();
    }
    if let Some(Some(timer)) = INTERRUPTION.get() {
        timer.cancel();
    }
    if let Some(network) = engine.network() {
        if has_finished {
            engine.waiter().node_table().set_exited();
            network.linger();
        } else if is_in_job && !is_exit_interrupting() {
            // Peers still need the messages of the last barrier, to get as far as their own error
            // messages.
            network.deliver(DELIVERY_TIMEOUT);
        }
        network.stop_thread();
    }
    // Launchers other than `oshrun` kill a job as soon as a process exits without having told them.
    match LAUNCHER.get() {
        Some(launcher) if has_finished && !launcher.allows_early_exit() => launcher.finalize(true),
        _ => tell_launcher_if_done(),
    }
    if inspector().is_some_and(|inspector| inspector.conclude()) && EXIT_STATUS.get() == Some(&0) {
        stdio::flush_and_exit(1);
    }
}

/// Tells the launcher that this PE has finalized, if it has. A program may finalize from an exit
/// handler that runs after ours, so both finalize and our exit handler call this.
pub(super) fn tell_launcher_if_done() {
    if let Some(launcher) = LAUNCHER.get()
        && USERS.load(SeqCst) == 0
        && !is_forked()
        && !is_ending_job()
    {
        launcher.finalize(EXIT_STATUS.get().is_some());
    }
}
