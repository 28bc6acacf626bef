//! Starting one PE.
//!
//! Each PE leads a process group, so a signal reaches what it has started too, and a terminal's
//! signals reach it only once, through `oshrun`. The group holds the reading end of a pipe, its
//! lifeline, and has asked the kernel for SIGKILL when that pipe closes. So however `oshrun` ends,
//! nothing survives it.

use super::options::Options;
use anyhow::{Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, OwnedFd};

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};

/// A PE's process group. Dropping it kills what is left of the group.
pub struct Process {
    pub id: Pid,
    _lifeline: PipeWriter,
}

pub struct Started {
    pub process: Process,
    /// Our end of its PMI connection.
    pub socket: UnixStream,
    /// Its standard output and standard error.
    pub output: [PipeReader; 2],
    /// Its standard input, if it needs the terminal's relayed.
    pub input: Option<ChildStdin>,
}

pub struct Spawner<'a> {
    options: &'a Options,
    mask: SigSet,
    file_limits: (u64, u64),
}

impl<'a> Spawner<'a> {
    pub fn new(options: &'a Options, mask: SigSet) -> Result<Self> {
        let file_limits @ (_, most) = getrlimit(RLIMIT_NOFILE)?;
        let (pes, needed) = (options.pes, 4 * u64::from(options.pes) + 32);
        ensure!(
            needed <= most,
            "{pes} PEs need {needed} open files, but `ulimit -Hn` allows {most}"
        );
        setrlimit(RLIMIT_NOFILE, most, most)?;
        Ok(Self { options, mask, file_limits })
    }

    pub fn start(&self, pe: usize, cpus: Option<&[usize]>) -> io::Result<Started> {
        let (socket, their_socket) = UnixStream::pair()?;
        let (their_lifeline, lifeline) = io::pipe()?;
        let ((out, their_out), (err, their_err)) = (io::pipe()?, io::pipe()?);
        let mut command = Command::new(&self.options.command[0]);
        command
            .args(&self.options.command[1..])
            .process_group(0)
            .stdout(their_out)
            .stderr(their_err);
        command.stdin(match pe {
            0 if io::stdin().is_terminal() => Stdio::piped(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        });
        command.envs(self.options.assignments());
        command.env("PMI_FD", their_socket.as_raw_fd().to_string());
        command.env("PMI_RANK", pe.to_string()).env("PMI_SIZE", self.options.pes.to_string());

        let mut set = CpuSet::new();
        cpus.into_iter().flatten().try_for_each(|&cpu| set.set(cpu))?;
        let cpus = cpus.map(|_| set);
        let (launcher, mask, (soft, hard)) = (Pid::this(), self.mask, self.file_limits);
        let kept: [OwnedFd; 2] = [their_socket.into(), their_lifeline.into()];
        let prepare = move || {
            // The lifeline misses a PE that closes its descriptors; this does not.
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            if Pid::parent() != launcher {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            arm(&kept[1])?;
            for fd in &kept {
                fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty()))?;
            }
            if let Some(cpus) = &cpus {
                // A job runs unbound where the system refuses.
                let _ = sched_setaffinity(Pid::from_raw(0), cpus);
            }
            setrlimit(RLIMIT_NOFILE, soft, hard)?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: `prepare` only makes system calls: it neither allocates nor locks.
        let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let process = Process { id: Pid::from_raw(child.id() as i32), _lifeline: lifeline };
        Ok(Started { process, socket, output: [out, err], input: child.stdin.take() })
    }
}

/// Has the kernel kill this process's group when the pipe's writer closes.
fn arm(lifeline: &OwnedFd) -> nix::Result<()> {
    const F_SETSIG: i32 = 10;
    let group = -Pid::this().as_raw();
    for (request, value) in
        [(libc::F_SETOWN, group), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
    {
        // SAFETY: each of these requests takes an integer, and the descriptor is open.
        nix::errno::Errno::result(unsafe { libc::fcntl(lifeline.as_raw_fd(), request, value) })?;
    }
    Ok(())
}
