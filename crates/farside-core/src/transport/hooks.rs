//! Replacements for some of the C library's functions, which only the calls of the network's library reach.
//!
//! UCX and libfabric open sockets at any time, even on a thread of their own, and do not mark them
//! close-on-exec. With these replacements, each descriptor is [adopted](descriptor::adopt) as it is
//! opened, and the library neither writes to nor closes a number that the program has since reused.

use crate::error::{Error, Result, cannot};
use crate::os::cancellation::Uncancellable;
use crate::os::clock;
use crate::os::descriptor::Descriptor;
use crate::os::imports::{Redirection, redirect};
use crate::os::sanitizer::Unsanitized;
use crate::os::stack::with_enough_stack;
use crate::os::{descriptor, library};
use nix::errno::Errno;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

static HAS_RUN_OUT: AtomicBool = AtomicBool::new(false);

/// A descriptor whose number lies among those of the library. If the program has closed this descriptor, it
/// has closed the library's too.
static CANARY: OnceLock<Option<Descriptor>> = OnceLock::new();

/// Fails if the program has closed the library's descriptors, or if the library could not open one.
pub fn check_descriptors() -> Result<()> {
    check_canary()?;
    if has_run_out() { Err(Error::TooManyFiles(descriptor::limits().0)) } else { Ok(()) }
}

fn check_canary() -> Result<()> {
    let canary = CANARY.get().and_then(Option::as_ref);
    canary.map_or(Ok(()), |canary| canary.get().map(drop).map_err(cannot("go on")))
}

/// Whether the program has closed this socket of the library's. A system call for each message would slow
/// TCP down, so a successful check is trusted for 100 µs. That is less time than a program needs to
/// open the hundreds of files that it takes to reach the library's numbers.
fn is_lost_socket(fd: c_int) -> bool {
    !is_canary_alive(100) && descriptor::is_lost(fd)
}

/// Checks the canary, unless it was found alive within so many microseconds.
fn is_canary_alive(microseconds: u64) -> bool {
    static FOUND_ALIVE: AtomicU64 = AtomicU64::new(0);
    let now = clock::now().as_micros() as u64;
    now < FOUND_ALIVE.load(Relaxed) + microseconds
        || check_canary().map(|()| FOUND_ALIVE.store(now, Relaxed)).is_ok()
}

/// A poll renews the check early, so that the check seldom delays a message. A poll harms no file.
fn renew_check(_: c_int) -> bool {
    is_canary_alive(75);
    false
}

/// Whether the library has failed to open a descriptor because the process has too many.
pub fn has_run_out() -> bool {
    HAS_RUN_OUT.load(Relaxed)
}

/// Adopts the descriptor that a call has opened, or passes the call's failure on.
///
/// # Safety
/// `result` is what a call that opens a descriptor has just returned.
unsafe fn adopted(result: c_int) -> c_int {
    if result < 0 {
        HAS_RUN_OUT.fetch_or(Errno::last() == Errno::EMFILE, Relaxed);
        return result;
    }
    // SAFETY: the caller's promise.
    descriptor::adopt(unsafe { OwnedFd::from_raw_fd(result) })
}

/// Defines replacements that open a descriptor and adopt it, and a function `openers` that lists
/// them.
macro_rules! openers {
    ($($symbol:literal fn $name:ident($($parameter:ident: $type:ty),*) = $call:expr;)*) => {
        $(unsafe extern "C" fn $name($($parameter: $type),*) -> c_int {
            // SAFETY: the caller keeps the contract of the C library's function.
            unsafe { adopted($call) }
        })*

        fn openers() -> Vec<Redirection> {
            vec![$(($symbol, $name as *const () as usize)),*]
        }
    };
}

openers! {
    c"socket" fn socket(domain: c_int, kind: c_int, protocol: c_int) =
        libc::socket(domain, kind | libc::SOCK_CLOEXEC, protocol);
    c"accept" fn accept(listener: c_int, address: *mut libc::sockaddr, len: *mut libc::socklen_t) =
        libc::accept4(listener, address, len, libc::SOCK_CLOEXEC);
    c"epoll_create" fn epoll_create(_size: c_int) = libc::epoll_create1(libc::EPOLL_CLOEXEC);
    c"epoll_create1" fn epoll_create1(flags: c_int) = libc::epoll_create1(flags | libc::EPOLL_CLOEXEC);
    c"eventfd" fn eventfd(count: c_uint, flags: c_int) = libc::eventfd(count, flags | libc::EFD_CLOEXEC);
    c"timerfd_create" fn timerfd_create(clock: c_int, flags: c_int) =
        libc::timerfd_create(clock, flags | libc::TFD_CLOEXEC);
}

/// Adopts the two descriptors that a call has opened, or passes the call's failure on.
///
/// # Safety
/// `result` is what a call that fills `ends` has just returned.
unsafe fn both_adopted(result: c_int, ends: *mut [c_int; 2]) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if result != 0 {
            return adopted(-1);
        }
        *ends = (*ends).map(|end| adopted(end));
    }
    0
}

unsafe extern "C" fn pipe(ends: *mut [c_int; 2]) -> c_int {
    // SAFETY: the caller keeps the contract of the C library's function.
    unsafe { both_adopted(libc::pipe2(ends.cast(), libc::O_CLOEXEC), ends) }
}

unsafe extern "C" fn socketpair(
    domain: c_int,
    kind: c_int,
    protocol: c_int,
    ends: *mut [c_int; 2],
) -> c_int {
    // SAFETY: as above.
    unsafe {
        both_adopted(
            libc::socketpair(domain, kind | libc::SOCK_CLOEXEC, protocol, ends.cast()),
            ends,
        )
    }
}

/// Makes a call of the network's library. Such calls need a large stack, and make system calls in which a
/// thread must not be cancelled. What they allocate is no leak of the program's.
#[inline(always)]
pub fn enter<T>(call: impl FnOnce() -> T) -> T {
    let _guards = (Uncancellable::begin(), Unsanitized::begin());
    with_enough_stack(call)
}

fn not_open() -> c_int {
    Errno::EBADF.set();
    -1
}

/// Defines replacements that make the system call, but fail with `EBADF` on a descriptor for which `$is_lost` is
/// true. Also defines a function `transfers` that lists them.
///
/// The C library's own functions are cancellation points, which costs two atomic operations for each call. The library
/// makes these calls for every poll and every message, and must not be cancelled in them anyway.
macro_rules! transfers {
    ($($symbol:literal fn $name:ident($($parameter:ident: $type:ty),*) -> $result:ty
        = $call:ident($($more:expr),*) unless $is_lost:expr;)*) => {
        $(unsafe extern "C" fn $name(fd: c_int, $($parameter: $type),*) -> $result {
            if $is_lost(fd) {
                return not_open() as $result;
            }
            // SAFETY: the caller keeps the contract of the C library's function, which is the system call's.
            unsafe { libc::syscall(libc::$call, fd, $($parameter,)* $($more),*) as $result }
        })*

        fn transfers() -> Vec<Redirection> {
            vec![$(($symbol, $name as *const () as usize)),*]
        }
    };
}

transfers! {
    c"write" fn write(data: *const c_void, len: usize) -> isize
        = SYS_write() unless descriptor::is_lost;
    c"send" fn send(data: *const c_void, len: usize, flags: c_int) -> isize
        = SYS_sendto(0usize, 0usize) unless is_lost_socket;
    c"sendmsg" fn sendmsg(message: *const libc::msghdr, flags: c_int) -> isize
        = SYS_sendmsg() unless is_lost_socket;
    c"recv" fn recv(data: *mut c_void, len: usize, flags: c_int) -> isize
        = SYS_recvfrom(0usize, 0usize) unless is_lost_socket;
    c"recvmsg" fn recvmsg(message: *mut libc::msghdr, flags: c_int) -> isize
        = SYS_recvmsg() unless is_lost_socket;
    c"epoll_wait" fn epoll_wait(events: *mut libc::epoll_event, count: c_int, timeout: c_int) -> c_int
        = SYS_epoll_pwait(0usize, 0usize) unless renew_check;
}

/// UCX aborts if it cannot change what it watches. So a change to a descriptor that the program has closed
/// does nothing, and succeeds. The program may close it at any moment, so a failure is checked as well.
unsafe extern "C" fn epoll_ctl(
    set: c_int,
    change: c_int,
    fd: c_int,
    event: *mut libc::epoll_event,
) -> c_int {
    if is_lost_socket(set) || is_lost_socket(fd) {
        return 0;
    }
    // SAFETY: the caller keeps the contract of the C library's function.
    let (result, errno) = (unsafe { libc::epoll_ctl(set, change, fd, event) }, Errno::last());
    if result < 0 && (descriptor::is_lost(set) || descriptor::is_lost(fd)) {
        return 0;
    }
    errno.set();
    result
}

unsafe extern "C" fn close(fd: c_int) -> c_int {
    // SAFETY: the caller keeps the contract of the C library's function.
    if descriptor::disown(fd) { unsafe { libc::close(fd) } } else { not_open() }
}

/// Opens `/proc/thread-self/net` in place of `/proc/net`. The latter belongs to the main thread and
/// vanishes after that thread's `pthread_exit`, which would make UCX abort.
unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    // SAFETY: the caller keeps the contract of the C library's function.
    unsafe {
        let name = CStr::from_ptr(path).to_bytes().strip_prefix(b"/proc/net/");
        let own =
            name.and_then(|name| CString::new([b"/proc/thread-self/net/", name].concat()).ok());
        libc::fopen(own.as_ref().map_or(path, |own| own.as_ptr()), mode)
    }
}

/// UCX's destructors destroy a lock that its own thread has used, which ThreadSanitizer would
/// report.
unsafe extern "C" fn destroy_lock(lock: *mut libc::pthread_rwlock_t) -> c_int {
    let _unsanitized = Unsanitized::begin();
    // SAFETY: the caller keeps the contract of the C library's function.
    unsafe { libc::pthread_rwlock_destroy(lock) }
}

/// Installs the replacements in the loaded libraries whose file names start with one of `prefixes`. `soname` is that
/// of the main one.
///
/// They must also call the loader's `__tls_get_addr` directly, because AddressSanitizer wraps it, and guesses the size of
/// a loaded library's thread-local block from the block's address. In GCC 12 the guess is wrong for
/// UCX's block, and the leak check at exit then crashes.
pub fn install(soname: &CStr, prefixes: &[&str]) {
    let tls_get_addr = library::dependency_symbol(soname, c"__tls_get_addr");
    CANARY.get_or_init(|| std::io::pipe().ok().map(|(reader, _)| OwnedFd::from(reader).into()));
    let mut redirections = [openers(), transfers()].concat();
    let others = [
        (c"pipe", pipe as *const ()),
        (c"socketpair", socketpair as _),
        (c"epoll_ctl", epoll_ctl as _),
        (c"close", close as _),
        (c"fopen", fopen as _),
        (c"pthread_rwlock_destroy", destroy_lock as _),
    ];
    redirections.extend(others.map(|(name, function)| (name, function as usize)));
    redirections.extend(tls_get_addr.map(|function| (c"__tls_get_addr", function)));
    // SAFETY: each replacement has the signature of the function that it replaces, and this library
    // is never unloaded.
    unsafe { redirect(prefixes, &redirections) };
}
