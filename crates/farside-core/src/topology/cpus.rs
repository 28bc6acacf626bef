//! The CPUs that this process may run on.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

/// The numbers of the allowed CPUs, ascending. Empty if the system will not say.
pub fn allowed() -> Vec<usize> {
    let set = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect()
}

/// How many of the machine's CPUs are online.
pub fn online() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize
}
