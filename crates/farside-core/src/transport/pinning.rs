//! The limit on pinned memory, `ulimit -l`.

use crate::error::Error;
use nix::sys::resource::{RLIM_INFINITY, Resource::RLIMIT_MEMLOCK, getrlimit, setrlimit};

/// Raises the soft limit to the hard one.
pub fn raise_limit() {
    let _ = getrlimit(RLIMIT_MEMLOCK).and_then(|(_, hard)| setrlimit(RLIMIT_MEMLOCK, hard, hard));
}

/// Adds the limit on pinned memory to an error of the back end, if there is such a limit.
pub fn blame_pinning(error: Error) -> Error {
    match getrlimit(RLIMIT_MEMLOCK) {
        Ok((limit, _)) if limit != RLIM_INFINITY && matches!(error, Error::Transport { .. }) => {
            Error::Pinning { cause: error.to_string(), kib: limit >> 10 }
        }
        _ => error,
    }
}
