//! A word that threads of any process on the node can sleep on.

use super::atomic::AtomicU32;
use std::time::Duration;

#[derive(Default)]
pub struct Futex {
    pub word: AtomicU32,
    #[cfg(loom)]
    queue: (loom::sync::Mutex<()>, loom::sync::Condvar),
}

#[cfg(not(loom))]
impl Futex {
    /// Sleeps if the word holds `expected`. The sleep may end early, so the caller must check its
    /// condition again.
    pub fn wait(&self, expected: u32, limit: Duration) {
        let limit = nix::sys::time::TimeSpec::from_duration(limit);
        let limit: &libc::timespec = limit.as_ref();
        // SAFETY: the kernel only reads the word and the limit, which outlive the call.
        unsafe {
            libc::syscall(libc::SYS_futex, self.word.as_ptr(), libc::FUTEX_WAIT, expected, limit)
        };
    }

    pub fn wake_all(&self) {
        // SAFETY: the kernel uses only the word's address.
        unsafe { libc::syscall(libc::SYS_futex, self.word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }
}

/// A stand-in for the kernel's futex in the loom models. A sleep with a limit of less than an hour
/// times out as soon as the other threads have had a turn. A longer sleep never times out, so a
/// lost wake-up shows as a deadlock.
#[cfg(loom)]
impl Futex {
    pub fn wait(&self, expected: u32, limit: Duration) {
        if limit < Duration::from_secs(3600) {
            return loom::thread::yield_now();
        }
        let queue = self.queue.0.lock().unwrap();
        if self.word.load(super::atomic::Ordering::Relaxed) == expected {
            drop(self.queue.1.wait(queue));
        }
    }

    pub fn wake_all(&self) {
        let _queue = self.queue.0.lock().unwrap();
        self.queue.1.notify_all();
    }
}
