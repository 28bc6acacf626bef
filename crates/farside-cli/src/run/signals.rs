//! The signals that `oshrun` catches, delivered through a descriptor that it can poll.

use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, Signal::*, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use std::os::fd::{AsFd, BorrowedFd};

/// The signals that ask the job to end.
pub const ENDING: [Signal; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
/// The signals that are passed on to the PEs without ending the job.
const OTHERS: [Signal; 5] = [SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGWINCH];

pub struct Signals {
    fd: SignalFd,
    original_mask: SigSet,
}

impl Signals {
    /// Must be called before any thread starts, so that every thread inherits the signal mask.
    pub fn catch() -> nix::Result<Self> {
        // SAFETY: the default action runs no code. It is restored because ignoring SIGCHLD would
        // discard the PEs' exit statuses.
        unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        let wanted = ENDING.into_iter().chain(OTHERS).filter(|&signal| !is_ignored(signal));
        let caught: SigSet = wanted.chain([SIGCHLD]).collect();
        // With SIGTTIN blocked, reading the terminal from the background fails instead of stopping
        // us.
        let original_mask = (caught | SIGTTIN).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let fd = SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { fd, original_mask })
    }

    /// The mask that PEs start with.
    pub fn original_mask(&self) -> SigSet {
        self.original_mask
    }

    pub fn next(&self) -> Option<Signal> {
        Signal::try_from(self.fd.read_signal().ok()??.ssi_signo as i32).ok()
    }

    /// Lets the signals that end a job end this process.
    pub fn release(self) {
        let _ = SigSet::from_iter(ENDING).thread_unblock();
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Whether `oshrun` was started with `signal` ignored, as under `nohup`. Such a signal stays
/// ignored.
fn is_ignored(signal: Signal) -> bool {
    farside_core::api::handler_of(signal as i32) == libc::SIG_IGN
}
