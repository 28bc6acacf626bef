//! Finding, in the environment, which launcher started this process.
//!
//! Launchers can be nested, and a launcher passes on the variables of the launcher that started it.
//! So the variables of several launchers may be set.

use crate::config::{number, value_of};
use crate::error::{Error, Result};
use crate::os::procfs::ancestors;
use crate::os::stdio::say;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use std::os::fd::BorrowedFd;

/// A way to reach a launcher.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// PMI-1, on an inherited socket.
    PmiFd,
    Pmix,
    /// PMI-1, on a TCP port.
    PmiPort,
}

impl Protocol {
    /// The variables that a launcher sets when it offers this protocol. The first is required.
    fn variables(self) -> [&'static str; 2] {
        match self {
            Self::PmiFd => ["PMI_FD", "PMI_RANK"],
            Self::Pmix => ["PMIX_RANK", "PMIX_NAMESPACE"],
            Self::PmiPort => ["PMI_PORT", "PMI_ID"],
        }
    }

    /// Whether the protocol's required variable is set.
    fn is_named(self) -> bool {
        variable(self.variables()[0]).is_some()
    }

    /// Whether a launcher set the protocol's variables, and not this process itself. An Open MPI
    /// that finds no launcher sets PMIx's variables on its own.
    pub fn is_offered(self) -> bool {
        self.is_named() && self.was_given_to("self").unwrap_or(true)
    }

    /// Whether `process` was started with the values that the protocol's variables have in this
    /// process. `None` if the system does not say.
    fn was_given_to(self, process: &str) -> Option<bool> {
        let block = std::fs::read(format!("/proc/{process}/environ")).ok()?;
        let own = |name| Some(format!("{name}={}", std::env::var(name).ok()?));
        let has = |setting: String| block.split(|&byte| byte == 0).any(|s| s == setting.as_bytes());
        Some(self.variables().into_iter().filter_map(own).all(has))
    }

    /// How many of this process's ancestors, from its parent up, were started with the same values
    /// of the variables. The first ancestor that was not is the launcher that set them.
    fn distance(self) -> usize {
        ancestors(std::process::id())
            .take_while(|process| self.was_given_to(&process.to_string()) == Some(true))
            .count()
    }
}

/// The value of a launcher's variable. An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    Some(value_of(name)?.to_str()?.trim().to_owned())
}

/// The protocol of the innermost launcher.
pub fn innermost() -> Option<Protocol> {
    let mut named = vec![Protocol::PmiFd, Protocol::Pmix, Protocol::PmiPort];
    named.retain(|protocol| protocol.is_named());
    if named.len() < 2 {
        return named.pop();
    }
    named.retain(|&protocol| protocol != Protocol::PmiFd || pmi_fd_is_connected());
    named.into_iter().min_by_key(|protocol| (!protocol.is_offered(), protocol.distance()))
}

/// Whether `PMI_FD` is a Unix socket that another process made. An inner launcher may have closed
/// the descriptor, and this process may then have reused the number.
fn pmi_fd_is_connected() -> bool {
    let Some(fd @ 0..) = variable("PMI_FD").and_then(|fd| fd.parse().ok()) else { return false };
    // SAFETY: the number is only passed to a system call that reads an option, and fails if it is
    // not open.
    let peer = getsockopt(&unsafe { BorrowedFd::borrow_raw(fd) }, PeerCredentials);
    // Other kinds of socket have no user.
    peer.is_ok_and(|peer| peer.uid() != u32::MAX && peer.pid() as u32 != std::process::id())
}

/// The variables that hold the job's size under launchers that can be told to offer PMI-1 or PMIx.
const SIZES_WITHOUT_PMI: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// Launchers whose jobs Farside cannot join. Each row holds the launcher's name, a variable that
/// only its processes have, and the variable that holds the number of processes.
const UNSUPPORTED_LAUNCHERS: [(&str, &str, &str); 7] = [
    ("torchrun or a similar launcher", "RANK", "WORLD_SIZE"),
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"),
    ("MVAPICH's launcher", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("PALS", "PALS_RANKID", "PALS_LOCAL_SIZE"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("POE", "MP_CHILD", "MP_PROCS"),
];

/// Checks a process to which no launcher has offered a protocol. If a launcher started it as one of
/// several, each would silently run as a job of one PE, so this fails or warns.
pub fn check_alone() -> Result<()> {
    for name in SIZES_WITHOUT_PMI {
        if let Some(size @ 2..) = number(name)? {
            return Err(Error::Launcher(format!(
                "started as one of {size} processes ({name}) by a launcher that offers neither \
                 PMI-1 nor PMIx; use Farside's oshrun, or srun with --mpi=pmi2 or --mpi=pmix"
            )));
        }
    }
    for (launcher, rank, name) in UNSUPPORTED_LAUNCHERS {
        if let Some(size @ 2..) = variable(rank).and(number(name).ok().flatten()) {
            say(format_args!(
                "farside: running as a job of one PE, because Farside cannot join the job of \
                 {launcher} ({name}={size}); start the program with oshrun, mpiexec or srun"
            ));
            break;
        }
    }
    Ok(())
}
