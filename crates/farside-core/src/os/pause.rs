//! Pausing the other threads of the process, so that none writes memory while that memory is being
//! moved.
//!
//! Each thread gets a signal, and waits in the handler. The signal is `SIGSETXID`, with which glibc
//! makes every thread take part in `setuid`. No other signal would do: a thread cannot block this
//! one, and logging threads often block all the others.

use super::threads;
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

const SIGSETXID: c_int = 33;
const SI_QUEUE: c_int = -1;

/// How long one attempt waits for the threads, and how many attempts there are. An attempt fails if
/// a thread starts during it, or if a thread takes no signals at all, like the kernel's workers for
/// `io_uring`.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(100);
const ATTEMPTS: usize = 10;
/// How long the first attempt waits if no thread has started or ended. On a busy machine a thread may get no CPU for a while,
/// and a second signal before it has handled the first would cut its sleep short.
const SLOW_THREAD_TIMEOUT: Duration = Duration::from_secs(1);

/// 1 while the threads must wait.
static IS_PAUSED: AtomicU32 = AtomicU32::new(0);
/// How many threads are waiting in the handler. If the library is linked statically, these statics
/// are among the memory that is being moved, so no thread may change them between the last thread's
/// arrival and the release.
static WAITING: AtomicUsize = AtomicUsize::new(0);
/// glibc's own handler for the signal.
static GLIBC_HANDLER: AtomicUsize = AtomicUsize::new(0);

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// The kernel's `struct sigaction`. The C library's wrapper refuses this signal.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct KernelSigaction {
    handler: usize,
    flags: u64,
    restorer: usize,
    mask: u64,
}

/// Runs `work` while the program's other threads wait. `work` must not allocate, since a paused
/// thread may be inside `malloc`. Only one thread at a time may call this function.
pub fn with_others_paused<R>(work: impl FnOnce() -> R) -> R {
    let mut earlier = KernelSigaction::default();
    // SAFETY: the call only fills in `earlier`.
    unsafe {
        libc::syscall(libc::SYS_rt_sigaction, SIGSETXID, null::<KernelSigaction>(), &mut earlier, 8)
    };
    // glibc installs its handler when it starts a second thread.
    if earlier.handler <= libc::SIG_IGN || !threads::program_has_others() {
        return work();
    }
    GLIBC_HANDLER.store(earlier.handler, SeqCst);
    let flags = earlier.flags | (libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_NODEFER) as u64;
    // SAFETY: the action differs from glibc's only in a handler of the same type, and its flags.
    unsafe {
        install(&KernelSigaction { handler: on_signal as Handler as usize, flags, ..earlier })
    };
    let me = threads::id();
    for attempt in 1..=ATTEMPTS {
        // The list is freed only after the threads have been released.
        let (others, ended): (Vec<_>, Vec<_>) =
            threads::all().filter(|thread| thread.id != me).partition(|thread| !thread.has_ended);
        IS_PAUSED.store(1, SeqCst);
        others.iter().for_each(|thread| signal(thread.id));
        let start = Instant::now();
        // This thread does not wait, nor does a main thread that has ended but is still counted.
        let exempt = 1 + ended.iter().filter(|t| t.is_main()).count();
        let are_all_waiting = loop {
            let (waiting, count) = (WAITING.load(SeqCst), threads::count());
            let is_list_whole = attempt == 1 && others.len() + exempt == count;
            let timeout = if is_list_whole { SLOW_THREAD_TIMEOUT } else { ATTEMPT_TIMEOUT };
            if waiting + exempt == count || start.elapsed() >= timeout {
                break waiting + exempt == count;
            }
            std::thread::sleep(Duration::from_micros(50));
        };
        if are_all_waiting || attempt == ATTEMPTS {
            let outcome = work();
            release();
            // glibc's handler ignores a signal of ours that arrives late.
            // SAFETY: this is the action that glibc had installed.
            unsafe { install(&earlier) };
            return outcome;
        }
        release();
    }
    unreachable!("the last attempt returns")
}

/// # Safety
/// `action` holds a [`Handler`] that does glibc's work for the signal, and glibc's restorer.
unsafe fn install(action: &KernelSigaction) {
    // SAFETY: the caller's promise.
    unsafe {
        libc::syscall(libc::SYS_rt_sigaction, SIGSETXID, action, null_mut::<KernelSigaction>(), 8)
    };
}

fn signal(thread: i32) {
    // SAFETY: zeros are a valid `siginfo_t`, and the call only reads it.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        (info.si_signo, info.si_code) = (SIGSETXID, SI_QUEUE);
        libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), thread, SIGSETXID, &info);
    }
}

fn futex(operation: c_int, value: c_int) {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the word is a static, and there is no time limit to read.
    unsafe { libc::syscall(libc::SYS_futex, &IS_PAUSED, operation, value, null::<c_void>()) };
}

fn release() {
    IS_PAUSED.store(0, SeqCst);
    futex(libc::FUTEX_WAKE, c_int::MAX);
    while WAITING.load(SeqCst) > 0 {
        std::thread::yield_now();
    }
}

unsafe extern "C" fn on_signal(number: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes valid arguments, and `GLIBC_HANDLER` holds a handler of this type.
    unsafe {
        if (*info).si_code != SI_QUEUE {
            return std::mem::transmute::<usize, Handler>(GLIBC_HANDLER.load(SeqCst))(
                number, info, context,
            );
        }
        let errno = nix::errno::Errno::last_raw();
        WAITING.fetch_add(1, SeqCst);
        while IS_PAUSED.load(SeqCst) == 1 {
            futex(libc::FUTEX_WAIT, 1);
        }
        WAITING.fetch_sub(1, SeqCst);
        finish_sleeping(&mut *context.cast());
        nix::errno::Errno::set_raw(errno);
    }
}

/// Resumes the sleep that the signal interrupted.
///
/// A signal handler makes `sleep`, `poll` and timed waits return early, which a watchdog thread
/// would mistake for a time-out. Until the handler returns, the kernel can still resume
/// `nanosleep`, `poll` and futex waits. So this function resumes the call, and stores its result
/// where the interrupted code expects it. Other calls fail with `EINTR`.
fn finish_sleeping(context: &mut libc::ucontext_t) {
    #[cfg(target_arch = "x86_64")]
    let result = &mut context.uc_mcontext.gregs[libc::REG_RAX as usize];
    #[cfg(target_arch = "aarch64")]
    let result = &mut context.uc_mcontext.regs[0];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let (result, _) = (&mut 0i64, context);
    if *result == -i64::from(libc::EINTR) as _ {
        // SAFETY: this only continues the thread's own system call. If there is none to resume, it
        // fails with `EINTR` too.
        let resumed = unsafe { libc::syscall(libc::SYS_restart_syscall) };
        *result =
            if resumed < 0 { -i64::from(nix::errno::Errno::last_raw()) } else { resumed } as _;
    }
}
