//! How a panic ends a job of several PEs.

use farside_core::api::process;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// What a Rust program exits with after a panic.
const STATUS: i32 = 101;

/// Whether this PE has peers, which would wait forever if it unwound.
static HAS_PEERS: AtomicBool = AtomicBool::new(false);

/// Runs `program` as one PE of a job of `pes`. If there are other PEs, a panic ends the job.
pub fn end_job_on_panic<R>(pes: usize, program: impl FnOnce() -> R) -> R {
    static HOOK: Once = Once::new();
    if pes > 1 {
        // A thread that panics may never be joined, so the job ends here and not after unwinding.
        HOOK.call_once(|| {
            let earlier = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                earlier(panic);
                if HAS_PEERS.load(SeqCst) {
                    // A test harness may have captured what the earlier hook printed.
                    let message = panic.payload_as_str().unwrap_or("no message");
                    let location = panic.location().map_or(String::new(), |at| format!(" at {at}"));
                    process::fail_with(STATUS, &format!("panic{location}"), &message);
                }
            }));
        });
    }
    HAS_PEERS.store(pes > 1, SeqCst);
    let outcome = guard(program);
    HAS_PEERS.store(false, SeqCst);
    outcome
}

/// Runs `work`, and ends the job if `work` unwinds while this PE has peers. The panic hook is not
/// enough, because the program can replace it or bypass it with `resume_unwind`.
pub fn guard<R>(work: impl FnOnce() -> R) -> R {
    struct Unwinding;
    impl Drop for Unwinding {
        fn drop(&mut self) {
            if HAS_PEERS.load(SeqCst) {
                process::fail_with(STATUS, "panic", &"the other PEs cannot go on without this one");
            }
        }
    }
    let unwinding = Unwinding;
    let outcome = work();
    std::mem::forget(unwinding);
    outcome
}
