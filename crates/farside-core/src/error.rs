//! The engine's errors. A message names the offending value and the remedy. The front end that
//! reports an error adds the PE and the routine.

use crate::limits::{MAX_PES, MAX_TEAMS};
use crate::pe::Pe;
use std::io;

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A function that ends this process, for an error that cannot be returned to the program. Given
/// `None`, it ends the process quietly, because another PE has ended the job.
pub type Fatal = fn(Option<&Error>) -> !;

/// Why an engine call failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("{name}={value:?} is not {expected}")]
    BadVariable { name: &'static str, value: String, expected: &'static str },
    #[error("{0}")]
    Launcher(String),
    #[error("{0} PEs are past the limit of {MAX_PES} on one node")]
    TooManyPes(usize),
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: io::Error },
    #[error(
        "this PE needs more than the {0} open files that `ulimit -n` allows; raise the hard limit, `ulimit -Hn`"
    )]
    TooManyFiles(u64),
    #[error("the program has failed on this PE, and the other PEs are not ending")]
    ProgramFailed,
    #[error(
        "cannot reserve {bytes} bytes of address space for {what} of each of {pes} PEs; \
         raise `ulimit -v` and `ulimit -f`, or ask for less"
    )]
    NoAddressSpace { what: &'static str, bytes: usize, pes: usize },
    #[error("{need}; install {packages} ({cause})")]
    MissingLibrary { need: &'static str, packages: &'static str, cause: String },
    #[error("{library} cannot {action}: {cause}")]
    Transport { library: &'static str, action: &'static str, cause: String },
    #[error(
        "{cause}; RDMA pins memory, and `ulimit -l` allows only {kib} KiB, so raise that to unlimited"
    )]
    Pinning { cause: String, kib: u64 },
    #[error(
        "this PE would use {mine}, but PE 0 uses {theirs}; set FARSIDE_TRANSPORT, and FI_PROVIDER for libfabric, to what all nodes have"
    )]
    UnequalTransports { mine: String, theirs: String },
    #[error("lost {peer}, which has not finalized: {cause}")]
    PeerLost { peer: Pe, cause: String },
    #[error(
        "{peer} has not answered for {timeout:?} (FARSIDE_NETWORK_TIMEOUT); it is stopped, or its node or a link is down"
    )]
    PeerSilent { peer: Pe, timeout: std::time::Duration },
    #[error(
        "{0} sent a message that is malformed or out of bounds; do all PEs run the same program?"
    )]
    Malformed(Pe),
    #[error("cannot write the trace's log {}: {source}", .path.display())]
    NoTrace { path: std::path::PathBuf, source: io::Error },
    #[error(
        "the PEs differ in FARSIDE_CHECK, FARSIDE_REORDER or FARSIDE_TRACE; set each for all or for none"
    )]
    UnequalModes,
    #[error("{0}")]
    Mistake(String),
    #[error("cannot use the suppression file {}: {problem}", path.display())]
    Suppressions { path: std::path::PathBuf, problem: String },
    #[error("this process was forked from a PE, and is not a PE itself")]
    Forked,

    #[error("{argument} {rank} is out of range; the PEs here are numbered 0 to {}", .size - 1)]
    NoSuchPe { argument: &'static str, rank: isize, size: usize },
    #[error("{argument} {address:#x} {place}; use shmem_malloc or a static variable")]
    NotSymmetric { argument: &'static str, address: usize, place: &'static str },
    #[error(
        "{argument} {address:#x} is static data, which is not symmetric because the PEs run different executables; \
         use shmem_malloc"
    )]
    DifferentPrograms { argument: &'static str, address: usize },
    #[error("{argument} {address:#x} plus {bytes} bytes runs past the end of {region}")]
    PastTheEnd { argument: &'static str, address: usize, bytes: usize, region: &'static str },
    #[error(
        "{argument} {address:#x} is in device memory, which this call cannot use there; use the symmetric heap"
    )]
    OnDevice { argument: &'static str, address: usize },
    #[error("{argument} {address:#x} is misaligned; this access needs a multiple of {align}")]
    Misaligned { argument: &'static str, address: usize, align: usize },
    #[error("{count} blocks at a stride of {stride} span more than the address space")]
    StrideOverflow { count: usize, stride: isize },

    #[error("{argument} {address:#x} cannot hold {bytes} bytes")]
    NoBuffer { argument: &'static str, address: usize, bytes: usize },
    #[error("sig_op {0} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD")]
    BadSignalOperator(i32),
    #[error("strides must be at least 1, not dst {dst} and sst {sst}")]
    BadStrides { dst: isize, sst: isize },
    #[error("dest has room for {room} bytes, but the PEs bring {bytes}")]
    DestTooShort { room: usize, bytes: usize },

    #[error("{0:#x} is not the start of a live block of the symmetric heap")]
    NotAllocated(usize),
    #[error("alignment {0} is not a power of two")]
    BadAlignment(usize),
    #[error("no room for {bytes} bytes on every PE: {reason}")]
    OutOfMemory { bytes: usize, reason: String },
    #[error("this PE asked {mine}, but {peer} asked {theirs}; every PE must ask the same")]
    UnequalRequests { mine: String, peer: Pe, theirs: String },

    #[error(
        "this PE is in {mine}, but {peer} is in {theirs}; \
         a team's PEs must make the same collective calls in the same order"
    )]
    OutOfStep { mine: String, peer: Pe, theirs: String },
    #[error("the team's PEs made different collective calls, or {0} gave one up half way")]
    TeamBroken(Pe),
    #[error("this PE is in {mine}, but {peer} has dropped the team or the plan")]
    PeerLeft { mine: String, peer: Pe },
    #[error("start {start}, stride {stride} and size {size} do not pick distinct PEs out of {of}")]
    BadSubset { start: isize, stride: isize, size: isize, of: usize },
    #[error("this PE is not in the active set")]
    NotAMember,
    #[error("a PE would belong to more than {MAX_TEAMS} teams; destroy one first")]
    TooManyTeams,
    #[error("the team's PEs have started from {least} to {most} nonblocking collective calls")]
    UnequalStarts { least: usize, most: usize },
    #[error("it was cancelled")]
    Cancelled,
    #[error("the plan was cancelled, because a scope that had started it failed")]
    GivenUp,
    #[error("the plan is running; wait for it or cancel it first")]
    Running,
    #[error("an operator panicked")]
    OperatorPanicked,
    #[error("a mailbox's handler may send, but must not create, drain or destroy a mailbox")]
    InHandler,
    #[error(
        "the mailbox is closed, or belongs to another thread; only the thread that has created it may use it"
    )]
    ForeignMailbox,
    #[error(
        "the PEs ask for items of {least} to {most} bytes, where 0 means that a PE has failed; all must ask the same"
    )]
    UnequalMailboxes { least: usize, most: usize },
    #[error(transparent)]
    Background(std::sync::Arc<Error>),
    #[error("the lock at {0:#x} is not held")]
    LockNotHeld(usize),
    #[error("{0} exited without finalizing, and this PE still needs it")]
    PeerGone(Pe),
    #[error("{0} exited without finalizing, and every PE that has not exited is waiting")]
    AllWaiting(Pe),
    #[error("no room for {0} bytes of shared memory")]
    PoolExhausted(usize),
    #[error("{0}")]
    Gpu(String),
    #[error("{1}")]
    Window(Fault, String),
    #[error("{argument} is null, but the call needs {bytes} bytes there")]
    NullBuffer { argument: &'static str, bytes: usize },
    #[error("dest overlaps source {0}; give the call separate arrays")]
    Overlap(&'static str),
}

/// What is wrong with a call on a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The call names bytes that are outside the target's part of the window.
    Range,
    /// The data does not fit the receiving buffer.
    Truncate,
    /// The call is not allowed in the epochs that are open.
    Epoch,
    /// The rank does not exist.
    Rank,
    /// The operator does not suit the type.
    Operator,
    /// The region overlaps another, or is not attached.
    Attach,
    /// The call is for another kind of window.
    Flavour,
    /// The window has been freed.
    Freed,
    /// The call has failed on another rank.
    Peer,
    /// Some other argument is wrong.
    Argument,
}

impl Fault {
    /// An error of this kind, with `problem` as its message.
    #[cold]
    pub fn of(self, problem: impl std::fmt::Display) -> Error {
        Error::Window(self, problem.to_string())
    }
}

/// For `map_err`: says which `action` a system call was part of.
pub(crate) fn cannot<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Error {
    move |source| Error::System { action, source: source.into() }
}
