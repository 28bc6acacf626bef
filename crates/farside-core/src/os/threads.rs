//! This process's threads.

use super::procfs::Stat;
use super::sanitizer::Unsanitized;
use crate::sync::lock;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread::JoinHandle;

/// A thread that the library starts.
#[derive(Clone, Copy)]
pub enum Own {
    /// It runs plans and nonblocking collectives.
    Agent,
    /// It serves other nodes.
    Network,
    /// It delivers what was held back.
    Reorder,
    /// It turns the heap's used pages into huge pages.
    Pages,
    /// It ends the process after the program's last thread.
    Exit,
    /// It passes an MPI library's requests on to Slurm.
    Proxy,
}

/// Their names.
const OURS: [&str; 6] = [
    "farside-agent",
    "farside-network",
    "farside-reorder",
    "farside-pages",
    "farside-exit",
    "farside-proxy",
];

/// The id and the start time of each thread that UCX or PMIx has started for us.
static FOREIGN: Mutex<Vec<(i32, u64)>> = Mutex::new(Vec::new());

impl Own {
    /// Starts it. It takes none of the program's signals.
    pub fn start(self, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
        let thread = std::thread::Builder::new().name(OURS[self as usize].into());
        let _unsanitized = Unsanitized::begin();
        with_signals_blocked(|| {
            thread.spawn(|| {
                let _unsanitized = Unsanitized::begin();
                work();
            })
        })
    }
}

/// A thread of the process.
pub struct Thread {
    /// Its id.
    pub id: i32,
    /// Whether the library started it, or UCX or PMIx did for the library.
    pub is_ours: bool,
    /// Whether it has ended. A main thread that has called `pthread_exit` stays listed.
    pub has_ended: bool,
    stat: Stat,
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

/// The threads of the process.
pub fn all() -> impl Iterator<Item = Thread> {
    std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten().filter_map(|entry| {
        let (id, stat) = (entry.file_name().to_str()?.parse().ok()?, Stat::read(&entry.path())?);
        let is_ours = OURS.contains(&&*stat.name) || lock(&FOREIGN).contains(&(id, stat.started));
        Some(Thread { id, is_ours, has_ended: stat.has_ended, stat, directory: entry.path() })
    })
}

/// How many threads [`all`] would give. It does not allocate.
pub fn count() -> usize {
    // A directory has a link for each directory in it, and two more.
    nix::sys::stat::stat(c"/proc/self/task").map_or(0, |stat| stat.st_nlink as usize - 2)
}

/// Whether the program has a running thread besides the calling one.
pub fn program_has_others() -> bool {
    let me = id();
    count() > 1 && all().any(|thread| thread.id != me && !thread.is_ours && !thread.has_ended)
}

/// Whether only the library's threads are left.
pub fn has_program_ended() -> bool {
    // A thread may start another and end while the list is being read, so the list is read twice.
    Stat::of(std::process::id()).is_some_and(|main| main.has_ended)
        && !program_has_others()
        && !program_has_others()
}

impl Thread {
    /// Whether it is the thread that ran `main`.
    pub fn is_main(&self) -> bool {
        self.id as u32 == std::process::id()
    }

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

/// Runs `start`, whose new threads then take none of the program's signals.
pub fn with_signals_blocked<R>(start: impl FnOnce() -> R) -> R {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let started = start();
    let _ = mask.and_then(|mask| mask.thread_set_mask());
    started
}

/// Runs `start`, which starts another library. That library's new threads take none of the program's signals, and
/// count as ours.
pub fn starting_library<R>(start: impl FnOnce() -> R) -> R {
    let _unsanitized = Unsanitized::begin();
    let before: Vec<_> = all().map(|thread| thread.id).collect();
    let started = with_signals_blocked(start);
    // The program may have started a thread meanwhile. Few threads would block this signal unless they inherited that.
    let has_our_mask =
        |thread: &Thread| thread.stat.blocked >> (Signal::SIGSEGV as u32 - 1) & 1 == 1;
    let new: Vec<_> = all().filter(|t| !before.contains(&t.id) && has_our_mask(t)).collect();
    lock(&FOREIGN).extend(new.iter().map(|thread| (thread.id, thread.stat.started)));
    started
}
