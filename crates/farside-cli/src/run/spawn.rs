//! Starting one PE.
//!
//! Each PE leads its own process group. A signal to the group therefore reaches the PE's children
//! too, and a terminal's signals reach the PE only once, through `oshrun`. A [`KillPipe`] kills the
//! group when `oshrun` exits.

use super::kill_pipe::KillPipe;
use super::program::Program;
use anyhow::{Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{setsockopt, sockopt::PassCred};
use nix::unistd::Pid;
use std::io::{self, IsTerminal, PipeReader};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};

/// Variables that an outer launcher may have set. They would make a PE or its MPI library connect
/// to that launcher instead of `oshrun`.
const OUTER_VARIABLES: [&str; 6] =
    ["PMI_PORT", "PMI_ID", "PMI_JOBID", "PMI_SPAWNED", "PMIX_RANK", "PMIX_NAMESPACE"];

/// A PE's process group. Dropping it kills what is left of the group.
pub struct Process {
    pub id: Pid,
    _kill_pipe: KillPipe,
}

pub struct Spawned {
    pub process: Process,
    /// `oshrun`'s end of the PE's PMI connection.
    pub socket: UnixStream,
    /// The PE's standard output and standard error.
    pub output: [PipeReader; 2],
    /// The PE's standard input, if terminal input must be relayed to it.
    pub input: Option<ChildStdin>,
}

pub struct Spawner {
    pes: usize,
    mask: SigSet,
    file_limits: (u64, u64),
}

impl Spawner {
    pub fn new(pes: usize, mask: SigSet) -> Result<Self> {
        let file_limits @ (_, most) = getrlimit(RLIMIT_NOFILE)?;
        let needed = 5 * pes as u64 + 32;
        ensure!(
            needed <= most,
            "{pes} PEs need {needed} open files, but `ulimit -Hn` allows {most}"
        );
        setrlimit(RLIMIT_NOFILE, most, most)?;
        Ok(Self { pes, mask, file_limits })
    }

    pub fn start(
        &self,
        pe: usize,
        program: &Program,
        cpus: Option<&[usize]>,
    ) -> io::Result<Spawned> {
        let (socket, their_socket) = UnixStream::pair()?;
        // The kernel then says which process has written, which may be the child of a wrapper.
        setsockopt(&socket, PassCred, &true)?;
        let kill_pipe = KillPipe::new()?;
        let ((out, their_out), (err, their_err)) = (io::pipe()?, io::pipe()?);
        let mut command = Command::new(&program.command[0]);
        command.args(&program.command[1..]).process_group(0).stdout(their_out).stderr(their_err);
        command.stdin(match pe {
            0 if io::stdin().is_terminal() => Stdio::piped(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        });
        if let Some(directory) = &program.directory {
            command.current_dir(directory).env("PWD", directory);
        }
        for name in OUTER_VARIABLES {
            command.env_remove(name);
        }
        command.envs(program.assignments.iter().cloned());
        command.env("PMI_FD", their_socket.as_raw_fd().to_string());
        command.env("PMI_RANK", pe.to_string()).env("PMI_SIZE", self.pes.to_string());

        let mut set = CpuSet::new();
        for &cpu in cpus.unwrap_or_default() {
            set.set(cpu)?;
        }
        let cpus = cpus.map(|_| set);
        let (launcher, mask, (soft, hard)) = (Pid::this(), self.mask, self.file_limits);
        let arm_kill_pipe = kill_pipe.arming();
        let prepare = move || {
            // The kill pipe misses a PE that leaves its process group, but the parent-death signal
            // does not.
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            if Pid::parent() != launcher {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            arm_kill_pipe()?;
            fcntl(&their_socket, FcntlArg::F_SETFD(FdFlag::empty()))?;
            if let Some(cpus) = &cpus {
                // If the system refuses the binding, the PE runs unbound.
                let _ = sched_setaffinity(Pid::from_raw(0), cpus);
            }
            setrlimit(RLIMIT_NOFILE, soft, hard)?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: `prepare` only makes system calls: it neither allocates nor locks.
        let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let process = Process { id: Pid::from_raw(child.id() as i32), _kill_pipe: kill_pipe };
        Ok(Spawned { process, socket, output: [out, err], input: child.stdin.take() })
    }
}
