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
pub enum LibraryThread {
    /// Runs plans and nonblocking collectives.
    Agent,
    /// Serves requests from other nodes.
    Network,
    /// Delivers the operations that `--reorder` has delayed.
    Reorder,
    /// Turns the heap's used pages into huge pages.
    Pages,
    /// Ends the process once the program's last thread has ended.
    Exit,
    /// Passes an MPI library's PMI requests on to Slurm.
    Proxy,
    /// Asks the other nodes where their PEs are.
    Survey,
    /// Stands in for a launcher, in a job that starts from a unique id.
    Rendezvous,
    /// Has the GPU do the copies that other threads and PEs ask of it.
    Gpu,
}

/// The name of each [`LibraryThread`] thread, in the order of the variants.
const THREAD_NAMES: [&str; 9] = [
    "farside-agent",
    "farside-network",
    "farside-reorder",
    "farside-pages",
    "farside-exit",
    "farside-proxy",
    "farside-survey",
    "farside-id",
    "farside-gpu",
];

/// The id and the start time of each thread that UCX or PMIx has started for us.
static DEPENDENCY_THREADS: Mutex<Vec<(i32, u64)>> = Mutex::new(Vec::new());

impl LibraryThread {
    /// Starts the thread with all signals blocked, so that it receives none of the program's.
    pub fn start(self, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
        let thread = std::thread::Builder::new().name(THREAD_NAMES[self as usize].into());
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
    /// The kernel's id for the thread.
    pub id: i32,
    /// Whether the library started the thread, either directly or through UCX or PMIx.
    pub is_ours: bool,
    /// Whether the thread has ended. A main thread that has called `pthread_exit` stays listed.
    pub has_ended: bool,
    stat: Stat,
    directory: PathBuf,
}

/// What a thread is doing.
pub enum ThreadActivity {
    /// Running, or waiting for a CPU.
    Running,
    /// In a system call that may return by itself. This is also the answer if the system does not
    /// say.
    Sleeping,
    /// In a wait that only another thread can end, as in `pthread_join` or an idle thread pool.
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
        let is_ours = THREAD_NAMES.contains(&&*stat.name)
            || lock(&DEPENDENCY_THREADS).contains(&(id, stat.started));
        Some(Thread { id, is_ours, has_ended: stat.has_ended, stat, directory: entry.path() })
    })
}

/// How many threads [`all`] would give. This does not allocate.
pub fn count() -> usize {
    // A directory's link count is the number of its subdirectories plus two.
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
    /// Whether this is the thread that ran `main`.
    pub fn is_main(&self) -> bool {
        self.id as u32 == std::process::id()
    }

    /// What the thread is doing now.
    pub fn activity(&self) -> ThreadActivity {
        let call = std::fs::read_to_string(self.directory.join("syscall")).unwrap_or_default();
        match call.split_whitespace().collect::<Vec<_>>()[..] {
            ["running"] => ThreadActivity::Running,
            // A futex call whose fourth argument, the timeout, is null.
            [number, _, _, _, "0x0", ..] if number.parse() == Ok(libc::SYS_futex) => {
                ThreadActivity::Blocked
            }
            _ => ThreadActivity::Sleeping,
        }
    }
}

/// Runs `start` with all signals blocked. Threads that `start` creates inherit the mask, and so
/// receive none of the program's signals.
pub fn with_signals_blocked<R>(start: impl FnOnce() -> R) -> R {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let started = start();
    let _ = mask.and_then(|mask| mask.thread_set_mask());
    started
}

/// Runs `start`, which initializes another library. The threads which that library creates receive
/// none of the program's signals, and count as ours.
pub fn starting_library<R>(start: impl FnOnce() -> R) -> R {
    let _unsanitized = Unsanitized::begin();
    // The program may have started a thread of its own meanwhile. Ours are recognised by SIGSEGV,
    // which a thread is unlikely to block unless it inherited our mask.
    let has_our_mask =
        |thread: &Thread| thread.stat.blocked >> (Signal::SIGSEGV as u32 - 1) & 1 == 1;
    adopt(|| with_signals_blocked(start), has_our_mask)
}

/// Runs `start`, which initializes the program's MPI library. For the checker, the threads that it creates are not the program's.
pub fn starting_host<R>(start: impl FnOnce() -> R) -> R {
    if super::instrumentation::recorder().is_none() {
        return start();
    }
    let _unsanitized = Unsanitized::begin();
    adopt(start, |_| true)
}

/// Runs `start`. The `chosen` ones of the threads that begin meanwhile count as ours.
fn adopt<R>(start: impl FnOnce() -> R, chosen: impl Fn(&Thread) -> bool) -> R {
    let before: Vec<_> = all().map(|thread| thread.id).collect();
    let started = start();
    let new: Vec<_> = all().filter(|t| !before.contains(&t.id) && chosen(t)).collect();
    lock(&DEPENDENCY_THREADS).extend(new.iter().map(|thread| (thread.id, thread.stat.started)));
    started
}
