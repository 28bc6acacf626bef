//! The program's C and C++ output streams, and ways to end the process that do not lose their
//! buffered output.

use super::weak::weak;
use libc::c_int;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    fn fcloseall() -> c_int;
    fn __fbufsize(stream: *mut libc::FILE) -> usize;
}

/// A C++ stream. Its first word points to its virtual functions once the stream has been
/// constructed.
type Ostream = &'static AtomicUsize;

// libstdc++'s streams have buffers of their own after `sync_with_stdio(false)`. Those of libc++
// never do.
weak! {
    static COUT: Ostream = "_ZSt4cout";
    static CLOG: Ostream = "_ZSt4clog";
    static WCOUT: Ostream = "_ZSt5wcout";
    static WCLOG: Ostream = "_ZSt5wclog";
    static FLUSH: unsafe extern "C" fn(Ostream) = "_ZNSo5flushEv";
    static FLUSH_WIDE: unsafe extern "C" fn(Ostream) = "_ZNSt13basic_ostreamIwSt11char_traitsIwEE5flushEv";
}

/// Writes a line to standard error in one piece. Unlike `eprintln!`, this does not panic if the
/// stream is closed.
pub fn say(message: std::fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
}

fn is_pipe(stream: impl AsFd) -> bool {
    nix::sys::stat::fstat(stream).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFIFO)
}

/// Waits up to 300 ms for the launcher to read what this process has written to its standard output
/// and error.
pub fn await_reader() {
    const LIMIT: Duration = Duration::from_millis(300);
    let start = Instant::now();
    let (output, errors) = (std::io::stdout(), std::io::stderr());
    for pipe in [errors.as_fd(), output.as_fd()].into_iter().filter(|stream| is_pipe(stream)) {
        let mut unread: c_int = 0;
        // SAFETY: this request writes one `int`.
        while unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &mut unread) } == 0
            && unread > 0
            && start.elapsed() < LIMIT
        {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Makes `stdout` line-buffered if it is a pipe to a launcher, so that output shows when it is
/// printed and survives a crash. An unbuffered stream stays so.
pub fn buffer_by_line() {
    if is_pipe(std::io::stdout()) {
        // SAFETY: `stdout` is a valid stream, and the buffer is never freed. The buffer must be
        // new: otherwise a stream that has already been used would not flush after `puts`.
        unsafe {
            if __fbufsize(stdout) != 1 {
                libc::fflush(stdout);
                let buffer = vec![0; libc::BUFSIZ as usize].leak();
                libc::setvbuf(stdout, buffer.as_mut_ptr(), libc::_IOLBF, buffer.len());
            }
        }
    }
}

/// Flushes every C stream, and C++'s standard streams, in a process that is about to exit.
pub fn flush() {
    for (stream, flush) in [(COUT, FLUSH), (CLOG, FLUSH), (WCOUT, FLUSH_WIDE), (WCLOG, FLUSH_WIDE)]
    {
        if let Some((stream, flush)) = stream.filter(|stream| stream.load(Relaxed) != 0).zip(flush)
        {
            // SAFETY: `flush` is the member function of that stream's class, and the stream is
            // never destroyed.
            unsafe { flush(stream) };
        }
    }
    // `fflush(NULL)` would wait for a thread that is blocked in `fgets`. In glibc, `fcloseall` does
    // what `exit` does: it flushes the streams and makes them unbuffered, and exit handlers can
    // still write to them.
    // SAFETY: the call has no preconditions.
    unsafe { fcloseall() };
}

/// Flushes every stream and ends the process without running its exit handlers.
pub fn flush_and_exit(status: c_int) -> ! {
    flush();
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// The signal that tells a PE that its job has ended. Programs take real-time signals from the
/// bottom of the range, and Valgrind takes the top one.
fn job_end_signal() -> c_int {
    libc::SIGRTMAX() - 2
}

static DELAYS_EXIT: AtomicBool = AtomicBool::new(false);
static FAILS_WITH_JOB: AtomicBool = AtomicBool::new(false);

/// Flushes every stream and exits, because another PE has ended the job.
pub fn exit_with_job() -> ! {
    if DELAYS_EXIT.load(Relaxed) {
        flush();
        std::thread::sleep(Duration::from_secs(2));
    }
    flush_and_exit(FAILS_WITH_JOB.load(Relaxed).into())
}

/// Has [`exit_with_job`] exit with 1, because no launcher will say that the job was ended.
pub fn fail_with_job() {
    FAILS_WITH_JOB.store(true, Relaxed);
}

/// Installs a handler so that a peer's [`signal_job_end`] makes this process call
/// [`exit_with_job`], unless the program handles that signal itself. With `delays_exit`, the
/// process waits two seconds before it exits, so that the launcher learns the job's status from the
/// peer first.
///
/// Flushing is not async-signal-safe, but the standard requires it even of PEs that are not in a
/// library call. At worst the handler blocks, and the launcher then kills the PE.
pub fn flush_when_ended(delays_exit: bool) {
    extern "C" fn on_job_end(_: c_int) {
        exit_with_job();
    }
    DELAYS_EXIT.store(delays_exit, Relaxed);
    if handler_of(job_end_signal()) == libc::SIG_DFL {
        // SAFETY: the handler never returns to the code that it interrupts.
        unsafe { libc::signal(job_end_signal(), on_job_end as *const () as usize) };
    }
}

/// A signal's handler, `SIG_DFL` or `SIG_IGN`.
pub fn handler_of(signal: c_int) -> libc::sighandler_t {
    // SAFETY: zeros are a valid action, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// Starts a timer that flushes the streams and exits with `status` after `delay`, whatever the
/// threads are doing then. This function does not allocate, so a signal handler may call it.
pub fn exit_after(delay: Duration, status: c_int) -> Option<Timer> {
    static STATUS: AtomicI32 = AtomicI32::new(0);
    extern "C" fn on_timer(_: c_int) {
        flush_and_exit(STATUS.load(Relaxed));
    }
    STATUS.store(status, Relaxed);
    // SAFETY: the handler never returns to the code that it interrupts.
    unsafe { libc::signal(timer_signal(), on_timer as *const () as usize) };
    raise_after(delay, timer_signal())
}

/// Starts a timer that sends this process `signal` after `delay`, and unblocks the signal. A signal handler may call this.
pub fn raise_after(delay: Duration, signal: c_int) -> Option<Timer> {
    // SAFETY: zeros are a valid set, event and setting.
    unsafe {
        let (mut set, mut event, mut setting): (libc::sigset_t, libc::sigevent, libc::itimerspec) =
            std::mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        setting.it_value.tv_sec = delay.as_secs() as _;
        let mut timer: c_int = 0;
        (libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &event, &mut timer) == 0
            && libc::syscall(libc::SYS_timer_settime, timer, 0, &setting, 0usize) == 0)
            .then_some(Timer(timer))
    }
}

/// The signal of [`exit_after`]'s timer. It is used only in a process that is exiting.
fn timer_signal() -> c_int {
    libc::SIGRTMAX() - 3
}

/// A pending [`raise_after`].
pub struct Timer(c_int);

impl Timer {
    /// Stops the timer.
    pub fn cancel(&self) {
        // SAFETY: deleting a timer touches no memory.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}

/// Ignores [`signal_job_end`] from now on, so that this process finishes its own exit even if
/// another PE also ends the job.
pub fn ignore_job_end() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(job_end_signal(), libc::SIG_IGN) };
}

/// Tells another PE of this node that the job has ended.
pub fn signal_job_end(process: nix::unistd::Pid) {
    // The id is 0 for a process in another PID namespace. The launcher ends such a process instead.
    if process.as_raw() > 0 {
        // SAFETY: sending a signal touches no memory.
        unsafe { libc::kill(process.as_raw(), job_end_signal()) };
    }
}
