//! This process's threads.

use std::path::PathBuf;

/// One of them.
pub struct Thread {
    /// Its id.
    pub id: i32,
    /// Whether the library started it.
    pub is_ours: bool,
    directory: PathBuf,
}

/// What a thread is doing.
pub enum Activity {
    /// It has a CPU, or wants one.
    Running,
    /// It is in a system call that may end by itself, or the system does not say.
    Sleeping,
    /// Only another thread can wake it, as in `pthread_join` or an idle pool.
    Blocked,
}

/// The calling thread's id.
pub fn id() -> i32 {
    nix::unistd::gettid().as_raw()
}

/// All of them.
pub fn all() -> impl Iterator<Item = Thread> {
    std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten().filter_map(|entry| {
        let name = std::fs::read_to_string(entry.path().join("comm")).unwrap_or_default();
        let id = entry.file_name().to_str()?.parse().ok()?;
        Some(Thread { id, is_ours: name.starts_with("farside-"), directory: entry.path() })
    })
}

impl Thread {
    /// What it is doing now.
    pub fn activity(&self) -> Activity {
        let call = std::fs::read_to_string(self.directory.join("syscall")).unwrap_or_default();
        match call.split_whitespace().collect::<Vec<_>>()[..] {
            ["running"] => Activity::Running,
            // The fourth argument is the time limit.
            [number, _, _, _, "0x0", ..] if number.parse() == Ok(libc::SYS_futex) => {
                Activity::Blocked
            }
            _ => Activity::Sleeping,
        }
    }
}
