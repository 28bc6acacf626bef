//! Choosing the NUMA domain of shared pages before they exist.

use std::ffi::{c_int, c_uint, c_ulong};
use std::ops::Range;
use std::ptr::null;

const MPOL_DEFAULT: c_int = 0;
const MPOL_PREFERRED: c_int = 1;
const MPOL_LOCAL: c_int = 4;
/// The most domains that Linux supports.
const DOMAINS: usize = 1024;

/// The NUMA domain that this thread is running in.
pub fn current_domain() -> usize {
    let mut domain: c_uint = 0;
    // SAFETY: the call only fills in the variable.
    unsafe { libc::syscall(libc::SYS_getcpu, null::<c_uint>(), &mut domain, null::<c_uint>()) };
    domain as usize
}

/// Places the shared pages at `addresses` where this thread's own pages would go, whichever process
/// touches them first. That is the NUMA domain that the thread runs in, unless the user has set
/// another policy, as with `numactl --interleave`.
pub fn place_near_caller(addresses: Range<usize>) {
    let mut mode = MPOL_DEFAULT;
    let mut mask = [0 as c_ulong; DOMAINS / 64];
    // SAFETY: the first call only fills in these variables, and `mbind` changes no contents. If
    // the system refuses, each page goes to the domain that first touches it.
    unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &mut mode, &mut mask, DOMAINS, 0usize, 0usize);
        if matches!(mode, MPOL_DEFAULT | MPOL_LOCAL) {
            let domain = current_domain();
            mode = MPOL_PREFERRED;
            mask[domain / 64] = 1 << (domain % 64);
        }
        libc::syscall(
            libc::SYS_mbind,
            addresses.start,
            addresses.len(),
            mode,
            &mask,
            DOMAINS + 1,
            0usize,
        );
    }
}
