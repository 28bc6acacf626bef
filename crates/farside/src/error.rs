//! The errors that a caller can handle. Any other error ends the job.

use farside_core::api::{Error as Cause, Fault, process};
use std::fmt;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The job could not start: a bad variable, a launcher that failed, or a refused system call.
    Setup,
    /// There is not enough memory. If the symmetric heap is exhausted, every PE gets this error.
    OutOfMemory,
    /// PEs made different collective calls. After mismatched allocations or frees, the job can go
    /// on. After calls of different kinds, every later collective call on that team fails too.
    OutOfStep,
    /// The arguments describe something that cannot exist, such as a team of no PEs.
    InvalidInput,
    /// A fixed limit was reached, such as the number of teams.
    Limit,
    /// The other end of a channel was dropped.
    Closed,
    /// A plan was cancelled.
    Cancelled,
    /// A nonblocking operation needs a PE that has exited.
    PeerGone,
    /// A window's target does not have the elements that a transfer names.
    OutOfRange,
    /// Another member could not create its part of a window.
    PeerFailed,
    /// A GPU or its driver is missing, or the driver returned an error.
    Gpu,
}

/// Why a call failed. Its message names the PE, the routine and the cause.
#[derive(Clone)]
pub struct Error(Box<(ErrorKind, String)>);

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, routine: &str, problem: impl fmt::Display) -> Self {
        Self(Box::new((kind, format!("{}: {routine}: {problem}", process::me()))))
    }

    #[cold]
    fn of_call(routine: &str, cause: Cause) -> Self {
        // A barrier that fails because a peer has exited may have let other PEs through. Memory
        // safety depends on barriers, so the job cannot go on.
        if let Cause::PeerGone(_) = cause {
            process::fail(routine, &cause);
        }
        Self::of_request(routine, &cause)
    }

    #[cold]
    pub(crate) fn of_request(routine: &str, cause: &Cause) -> Self {
        let kind = match cause {
            Cause::Background(cause) => return Self::of_request(routine, cause),
            Cause::PeerGone(_) => ErrorKind::PeerGone,
            Cause::Gpu(_) => ErrorKind::Gpu,
            Cause::Cancelled | Cause::GivenUp => ErrorKind::Cancelled,
            Cause::OutOfMemory { .. } | Cause::PoolExhausted(_) => ErrorKind::OutOfMemory,
            Cause::Window(Fault::Range, _) => ErrorKind::OutOfRange,
            Cause::Window(Fault::Peer, _) => ErrorKind::PeerFailed,
            Cause::UnequalRequests { .. }
            | Cause::UnequalMailboxes { .. }
            | Cause::OutOfStep { .. }
            | Cause::TeamBroken(_)
            | Cause::PeerLeft { .. } => ErrorKind::OutOfStep,
            Cause::TooManyTeams | Cause::TooManyPes(_) => ErrorKind::Limit,
            Cause::BadVariable { .. }
            | Cause::Launcher(_)
            | Cause::NoTrace { .. }
            | Cause::UnequalModes
            | Cause::MissingLibrary { .. }
            | Cause::Transport { .. }
            | Cause::Pinning { .. }
            | Cause::UnequalTransports { .. }
            | Cause::System { .. }
            | Cause::NoAddressSpace { .. }
            | Cause::Forked => ErrorKind::Setup,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, routine, cause)
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

/// Prints the message, because a `main` that returns an error prints it with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl std::error::Error for Error {}

/// The result of an engine call, made on behalf of a public routine.
pub(crate) trait InRoutine<T> {
    /// Converts an error to the public type, with `routine` in its message.
    fn in_routine(self, routine: &str) -> Result<T>;
    /// Ends the job on an error.
    fn or_end_job(self, routine: &str) -> T;
}

impl<T> InRoutine<T> for Result<T, Cause> {
    #[inline(always)]
    fn in_routine(self, routine: &str) -> Result<T> {
        self.map_err(|cause| Error::of_call(routine, cause))
    }

    #[inline(always)]
    fn or_end_job(self, routine: &str) -> T {
        self.unwrap_or_else(|cause| process::fail(routine, &cause))
    }
}
