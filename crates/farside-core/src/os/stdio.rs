//! The program's C and C++ streams, which hold output that the end of a job must not lose.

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

/// A C++ stream. Its first word points to its virtual functions once the stream has been constructed.
type Ostream = &'static AtomicUsize;

// libstdc++'s streams have buffers of their own after `sync_with_stdio(false)`. Those of libc++ never do.
weak! {
    static COUT: Ostream = "_ZSt4cout";
    static CLOG: Ostream = "_ZSt4clog";
    static WCOUT: Ostream = "_ZSt5wcout";
    static WCLOG: Ostream = "_ZSt5wclog";
    static FLUSH: unsafe extern "C" fn(Ostream) = "_ZNSo5flushEv";
    static FLUSH_WIDE: unsafe extern "C" fn(Ostream) = "_ZNSt13basic_ostreamIwSt11char_traitsIwEE5flushEv";
}

/// Writes a message to standard error in one piece. A closed stream is no reason to panic.
pub fn say(message: std::fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
}

fn is_pipe(stream: impl AsFd) -> bool {
    nix::sys::stat::fstat(stream).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFIFO)
}

/// Waits a while for the launcher to read what this process has written.
pub fn await_reader() {
    const LIMIT: Duration = Duration::from_millis(300);
    let (start, output, errors) = (Instant::now(), std::io::stdout(), std::io::stderr());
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
        // SAFETY: `stdout` is a valid stream, and the buffer is never freed. Without a new one, a stream that has been
        // used would not flush after `puts`.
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
            // SAFETY: it is the member function of that stream's class, and the stream is never destroyed.
            unsafe { flush(stream) };
        }
    }
    // `fflush(NULL)` would wait for a thread that is blocked in `fgets`. In glibc this call does what `exit` does: it
    // flushes the streams and makes them unbuffered, and exit handlers can still write to them.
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
fn end_signal() -> c_int {
    libc::SIGRTMAX() - 2
}

static LINGERS: AtomicBool = AtomicBool::new(false);

/// Flushes every stream and exits, because another PE has ended the job.
pub fn leave() -> ! {
    if LINGERS.load(Relaxed) {
        flush();
        std::thread::sleep(Duration::from_secs(2));
    }
    flush_and_exit(0)
}

/// Has [`end`] make this process [`leave`], unless the program uses that signal. If it `lingers`, it gives the
/// launcher time to hear the job's status first.
///
/// Flushing is not safe in a signal handler, but the standard asks for it from PEs that are not in
/// the library. At worst it blocks, and the launcher then kills the PE.
pub fn flush_when_ended(lingers: bool) {
    extern "C" fn ended(_: c_int) {
        leave();
    }
    LINGERS.store(lingers, Relaxed);
    // SAFETY: zeros are a valid action, and the handler never returns to the code that it interrupts.
    unsafe {
        let mut before: libc::sigaction = std::mem::zeroed();
        libc::sigaction(end_signal(), std::ptr::null(), &mut before);
        if before.sa_sigaction == libc::SIG_DFL {
            libc::signal(end_signal(), ended as *const () as usize);
        }
    }
}

/// Has this process flush its streams and exit with `status` after `delay`, whatever its threads are doing then.
/// Returns a way to call that off. It does not allocate, so a signal handler may call it.
pub fn exit_after(delay: Duration, status: c_int) -> Option<Timer> {
    static STATUS: AtomicI32 = AtomicI32::new(0);
    extern "C" fn due(_: c_int) {
        flush_and_exit(STATUS.load(Relaxed));
    }
    STATUS.store(status, Relaxed);
    // SAFETY: zeros are a valid set, event and setting. The handler never returns to the code that it interrupts.
    unsafe {
        let (mut set, mut event, mut setting): (libc::sigset_t, libc::sigevent, libc::itimerspec) =
            std::mem::zeroed();
        libc::signal(timer_signal(), due as *const () as usize);
        libc::sigaddset(&mut set, timer_signal());
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, timer_signal());
        setting.it_value.tv_sec = delay.as_secs() as _;
        let mut timer: c_int = 0;
        (libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &event, &mut timer) == 0
            && libc::syscall(libc::SYS_timer_settime, timer, 0, &setting, 0usize) == 0)
            .then_some(Timer(timer))
    }
}

/// It is used only in a process that is exiting.
fn timer_signal() -> c_int {
    libc::SIGRTMAX() - 3
}

/// A pending [`exit_after`].
pub struct Timer(c_int);

impl Timer {
    /// Calls it off.
    pub fn cancel(&self) {
        // SAFETY: deleting a timer touches no memory.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}

/// Lets this process finish its own exit, whoever else ends the job.
pub fn ignore_end() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(end_signal(), libc::SIG_IGN) };
}

/// Tells another PE that the job has ended.
pub fn end(process: nix::unistd::Pid) {
    // The id is 0 for a process in another PID namespace, which the launcher ends instead.
    if process.as_raw() > 0 {
        // SAFETY: sending a signal touches no memory.
        unsafe { libc::kill(process.as_raw(), end_signal()) };
    }
}
