//! Why a routine fails, and telling the program.

use crate::abi::Handle;
use crate::host::host;
use farside_core::api::stack::with_room;
use farside_core::api::{Error, Fault, Site, await_reader, say};
use std::ffi::c_int;
use std::fmt::Display;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// An error code of the host, and the cause in words.
pub struct Failure(Box<(c_int, String)>);

/// What has an error handler.
#[derive(Clone, Copy)]
pub enum Blamed {
    Comm(Handle),
    Win(Handle),
}

/// A failure of an error class, such as `ERR_ARG`, with a message.
macro_rules! failure {
    ($class:ident, $($message:tt)*) => {
        $crate::failure::Failure::new($crate::host::host().mpi.$class, format_args!($($message)*))
    };
}

/// Calls a routine of the host, and gives its failure as one.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::failure::Failure::of_host(stringify!($name), ($crate::host::host().call.$name)($($argument),*))
    };
}

pub(crate) use {call, failure};

impl Failure {
    #[cold]
    pub fn new(code: c_int, problem: impl Display) -> Self {
        Self(Box::new((code, problem.to_string())))
    }

    #[inline]
    pub fn of_host(routine: &str, code: c_int) -> Result<()> {
        if code == 0 {
            Ok(())
        } else {
            Err(Self::new(code, format_args!("the MPI library's MPI_{routine} has failed")))
        }
    }

    /// Calls the error handler, and returns the code if that does. The default handler knows only the
    /// class, so the cause is told first.
    #[cold]
    pub fn raise(self, routine: &str, blamed: Blamed) -> c_int {
        let (host, code, mut handler) = (host(), self.0.0, Handle(0));
        let (object, get, call) = match blamed {
            Blamed::Comm(comm) => {
                (comm, host.call.Comm_get_errhandler, host.call.Comm_call_errhandler)
            }
            Blamed::Win(win) => (win, host.call.Win_get_errhandler, host.call.Win_call_errhandler),
        };
        // SAFETY: the object is live, and the handler's handle is this call's to free.
        unsafe {
            if get(object, &mut handler) == 0 {
                if handler == host.mpi.ERRORS_ARE_FATAL {
                    with_room(|| report(routine, &self));
                }
                (host.call.Errhandler_free)(&mut handler);
            }
            call(object, code);
        }
        code
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let mpi = &host().mpi;
        let code = match &error {
            Error::Window(Fault::Range, _) => mpi.ERR_RMA_RANGE,
            Error::Window(Fault::Truncate, _) => mpi.ERR_TRUNCATE,
            Error::Window(Fault::Epoch, _) => mpi.ERR_RMA_SYNC,
            Error::Window(Fault::Rank, _) => mpi.ERR_RANK,
            Error::Window(Fault::Operator, _) => mpi.ERR_OP,
            Error::Window(Fault::Attach, _) => mpi.ERR_RMA_ATTACH,
            Error::Window(Fault::Flavour, _) => mpi.ERR_RMA_FLAVOR,
            Error::Window(Fault::Freed, _) => mpi.ERR_WIN,
            Error::Window(Fault::Argument, _) => mpi.ERR_ARG,
            Error::PoolExhausted(_) => mpi.ERR_NO_MEM,
            _ => mpi.ERR_OTHER,
        };
        Self::new(code, error)
    }
}

/// Says what went wrong in `routine`, with its line if that is known.
pub fn report(routine: &str, problem: &dyn Display) {
    let site = Site::current().map_or(routine.into(), Site::to_string);
    say(format_args!("rank {}: {site}: {problem}", farside_core::api::expected_pe().0));
    // The host may abort next, and its launcher would drop what it has not read.
    await_reader();
}

/// Writes a result for the program.
///
/// # Safety
/// `place` is null, or has room for it.
#[inline]
pub unsafe fn give<T>(place: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { present(place)?.write_unaligned(value) };
    Ok(())
}

#[inline]
pub fn present<T>(place: *mut T) -> Result<*mut T> {
    if place.is_null() {
        Err(failure!(ERR_ARG, "a pointer for a result is null"))
    } else {
        Ok(place)
    }
}
