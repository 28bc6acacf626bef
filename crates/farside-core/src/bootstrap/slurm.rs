//! What `srun --mpi=pmi2` needs beyond PMI-1.
//!
//! Slurm accepts one init and one finalize from each process, and never replies to a second init.
//! It also ignores the status in an abort, and kills the job step with SIGKILL.

use super::connection::PmiConnection;
use super::detect::variable;
use super::wire::PmiMessage;
use crate::os::threads::LibraryThread;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

/// Whether `store` has the form of Slurm's names for key-value stores: `JOB.STEP`.
pub fn owns(store: &str) -> bool {
    store
        .split_once('.')
        .is_some_and(|ids| [ids.0, ids.1].iter().all(|id| id.parse::<u64>().is_ok()))
}

/// The tasks on this machine, if Slurm lists them. Its `PMI_process_mapping` cannot be relied on: under
/// `--distribution=arbitrary` that gives each task a machine of its own.
pub fn machine_pes() -> Option<Vec<usize>> {
    variable("SLURM_GTIDS")?.split(',').map(|task| task.parse().ok()).collect()
}

/// Waits until a connection has data to read or the time is up, and returns which connections have
/// data.
pub fn readable<const N: usize>(
    connections: [PmiConnection; N],
    timeout: impl Into<PollTimeout> + Copy,
) -> io::Result<[bool; N]> {
    let mut polled = Vec::new();
    for connection in connections {
        // SAFETY: the descriptor is open, and `poll` only reports on it if the program closes it.
        polled.push(PollFd::new(
            unsafe { BorrowedFd::borrow_raw(connection.fd()?) },
            PollFlags::POLLIN,
        ));
    }
    while poll(&mut polled, timeout) == Err(nix::Error::EINTR) {}
    Ok(std::array::from_fn(|index| polled[index].any() == Some(true)))
}

/// Replaces the descriptor `pmi_fd` with a socket to a proxy thread, for an MPI library that
/// initializes later. The proxy replies to init and finalize itself, and forwards all other
/// requests to `launcher`. From now on only the proxy reads replies from `launcher`.
///
/// # Safety
/// Nothing in this process owns `pmi_fd`, whose file is replaced.
pub unsafe fn start_proxy(launcher: PmiConnection, pmi_fd: RawFd) -> io::Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    // SAFETY: the caller's promise.
    nix::Error::result(unsafe { libc::dup3(theirs.as_raw_fd(), pmi_fd, libc::O_CLOEXEC) })?;
    let library = PmiConnection::from(OwnedFd::from(ours));
    let serve = move || -> io::Result<()> {
        loop {
            let [has_request, has_reply] = readable([library, launcher], PollTimeout::NONE)?;
            if has_reply {
                library.send(launcher.receive()?.as_bytes())?;
            }
            if has_request {
                let request = library.receive()?;
                match own_reply(PmiMessage(&request)) {
                    Some(reply) => library.send(format!("cmd={reply}\n").as_bytes())?,
                    None => launcher.send(request.as_bytes())?,
                }
            }
        }
    };
    // The thread ends when either side closes its socket.
    LibraryThread::Proxy.start(move || drop(serve())).map(drop)
}

fn own_reply(request: PmiMessage) -> Option<&'static str> {
    match (request.get("cmd")?, request.get("pmi_version")) {
        ("init", Some("1")) => Some("response_to_init rc=0 pmi_version=1 pmi_subversion=1"),
        ("init", _) => Some("response_to_init rc=-1 pmi_version=1 pmi_subversion=1"),
        ("finalize", _) => Some("finalize_ack rc=0"),
        _ => None,
    }
}

/// Sends `abort` only if the PEs on this machine have not all exited after ten seconds, so that the
/// job normally ends with their own statuses. This process is about to exit, so a child does the
/// waiting.
pub fn abort_later(launcher: PmiConnection, abort: &[u8]) -> io::Result<()> {
    const TIMEOUT_MS: libc::c_int = 10_000;
    let fd = launcher.fd()?;
    let mut hangup = libc::pollfd { fd, events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: the raw call forks without running fork handlers. The child shares the program's
    // variables with its parent, so it only makes system calls, and never returns.
    unsafe {
        match libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                // Slurm and the other PEs wait for the parent's pipes and sockets to close.
                libc::syscall(libc::SYS_close_range, 0, fd - 1, 0);
                libc::syscall(libc::SYS_close_range, fd + 1, u32::MAX, 0);
                if libc::poll(&mut hangup, 1, TIMEOUT_MS) == 0 {
                    libc::send(fd, abort.as_ptr().cast(), abort.len(), libc::MSG_NOSIGNAL);
                }
                libc::_exit(0)
            }
            _ => Ok(()),
        }
    }
}
