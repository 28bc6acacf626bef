//! The agent's thread and its clock, swapped for deterministic ones when the loom models run.

use crate::os::threads::LibraryThread;
use std::time::Instant;

#[cfg(loom)]
pub use loom::thread::JoinHandle;
#[cfg(not(loom))]
pub use std::thread::JoinHandle;

#[cfg(not(loom))]
pub fn spawn(
    thread: LibraryThread,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    thread.start(work)
}

#[cfg(not(loom))]
#[inline]
pub fn now() -> Instant {
    Instant::now()
}

#[cfg(loom)]
pub fn spawn(
    _: LibraryThread,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    Ok(loom::thread::spawn(work))
}

/// Each reading is a second after the previous one, so the agent never spins, and it takes an idle
/// queue off its list as early as it can.
#[cfg(loom)]
pub fn now() -> Instant {
    // All the threads of one model share this, since loom runs them on one real thread.
    thread_local!(static TIME: std::cell::Cell<Instant> = Instant::now().into());
    TIME.set(TIME.get() + std::time::Duration::from_secs(1));
    TIME.get()
}
