//! Errors, and raising them through MPI's error handlers.

use crate::abi::Handle;
use crate::host::host;
use farside_core::api::stack::with_enough_stack;
use farside_core::api::{Error, Fault, Site, await_reader, say};
use std::ffi::c_int;
use std::fmt::Display;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// An MPI error code, with the host's numbering, and a message that gives the cause.
pub struct Failure(Box<(c_int, String)>);

/// The object whose error handler is to be called.
#[derive(Clone, Copy)]
pub enum HandlerOwner {
    Comm(Handle),
    Win(Handle),
}

/// A failure of an error class, such as `ERR_ARG`, with a message.
macro_rules! failure {
    ($class:ident, $($message:tt)*) => {
        $crate::failure::Failure::new($crate::host::host().mpi.$class, format_args!($($message)*))
    };
}

/// Calls one of the host's routines, and turns its return code into a `Result`.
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

    /// Calls the error handler of `owner`, and returns the error code if the handler returns.
    /// `MPI_ERRORS_ARE_FATAL` can print only the error class, so in that case the cause is printed
    /// first.
    #[cold]
    pub fn raise(self, routine: &str, owner: HandlerOwner) -> c_int {
        let host = host();
        let code = self.0.0;
        let mut handler = Handle(0);
        let (object, get, call) = match owner {
            HandlerOwner::Comm(comm) => {
                (comm, host.call.Comm_get_errhandler, host.call.Comm_call_errhandler)
            }
            HandlerOwner::Win(win) => {
                (win, host.call.Win_get_errhandler, host.call.Win_call_errhandler)
            }
        };
        // SAFETY: the object is live, and the handler's handle is this call's to free.
        unsafe {
            if get(object, &mut handler) == 0 {
                if handler == host.mpi.ERRORS_ARE_FATAL {
                    with_enough_stack(|| report(routine, &self));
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

/// Prints what went wrong in `routine`, with the source line of the call if that is known.
pub fn report(routine: &str, problem: &dyn Display) {
    let site = Site::current().map_or(routine.into(), Site::to_string);
    say(format_args!("rank {}: {site}: {problem}", farside_core::api::expected_pe().0));
    // The host may abort next, and its launcher would then discard any output that it has not read
    // yet.
    await_reader();
}

/// Writes the value of an output argument.
///
/// # Safety
/// `out` is null or valid for a write of `T`.
#[inline]
pub unsafe fn write_result<T>(out: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { non_null(out)?.write_unaligned(value) };
    Ok(())
}

#[inline]
pub fn non_null<T>(out: *mut T) -> Result<*mut T> {
    if out.is_null() { Err(failure!(ERR_ARG, "a pointer for a result is null")) } else { Ok(out) }
}
