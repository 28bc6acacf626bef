//! The routines of `farside_mpi.h`.

use crate::abi::Handle;
use crate::create::{memory, unit_of};
use crate::datatype::Datatype;
use crate::element::function_of;
use crate::failure::{HandlerOwner, Result, call, failure, non_null, write_result};
use crate::host::host;
use crate::stand_in::StandIn;
use crate::transfer::{OriginArgs, TargetArgs, get_directly, put_directly, transfer};
use crate::win::{Attributes, WINDOWS, Win};
use farside_core::api::lock;
use farside_core::api::window::{AccumulateOp, MemoryHandle, Window};
use std::ffi::c_int;
use std::sync::Arc;

/// The values of the enumerations in `farside_mpi.h`.
const SYNCS: std::ops::RangeInclusive<c_int> = 1..=3;
const OPERATIONS: std::ops::RangeInclusive<c_int> = 1..=4;
const ACCUMULATE: c_int = 3;
const HARDWARE: c_int = 1;
const AGENT: c_int = 2;
const HOST: c_int = 3;

const _: () = assert!(size_of::<MemoryHandle>() <= 128, "MPIX_MAX_MEMHANDLE_SIZE");

/// Registers `window`, which was made from `parent`, and writes its handle to `out`. The new window
/// inherits the parent's error handler.
unsafe fn derive(
    parent: &Win,
    window: Arc<Window>,
    attributes: Attributes,
    info: Handle,
    out: *mut Handle,
) -> Result<()> {
    let out = non_null(out)?;
    let mut handler = Handle(0);
    // SAFETY: the caller keeps the header's rules, and the handler's handle is this call's to free.
    unsafe {
        let hints = lock(&parent.hints).clone().with(info, false)?;
        let handle = Win::register(
            window,
            StandIn::local(parent.instance)?,
            parent.instance,
            parent.copy_group()?,
            attributes,
            hints,
        );
        host().write(out, handle);
        call!(Win_get_errhandler(parent.handle, &mut handler))?;
        call!(Win_set_errhandler(handle, handler))?;
        call!(Errhandler_free(&mut handler))
    }
}

unsafe fn read(handle: *const MemoryHandle) -> Result<MemoryHandle> {
    // SAFETY: the caller passes null or the address of a memory handle.
    Ok(unsafe { non_null(handle.cast_mut())?.read_unaligned() })
}

/// Raises the error for an extension that is called on a window that Farside does not manage.
fn raise_unmanaged(routine: &str, win: Handle) -> c_int {
    let mpi = &host().mpi;
    let owner = if win.is_null(mpi.WIN_NULL) {
        HandlerOwner::Comm(mpi.COMM_WORLD)
    } else {
        HandlerOwner::Win(win)
    };
    failure!(ERR_WIN, "the window is null, or has been left to the MPI library")
        .raise(routine, owner)
}

macro_rules! extensions {
    ($($name:ident($($argument:ident: $type:ty),*) |$win:ident| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the program keeps the header's rules for the routine.
            unsafe {
                match WINDOWS.get($win.masked()) {
                    Some($win) => $win.run(stringify!($name), || Ok($body)),
                    None => raise_unmanaged(stringify!($name), $win),
                }
            }
        }
    )*};
}

extensions! {
    MPIX_Win_dup_with_info(win: Handle, info: Handle, new: *mut Handle) |win|
        derive(win, win.window.duplicate()?, win.attributes, info, new)?;

    MPIX_Memhandle_create(base: *mut u8, size: isize, _info: Handle, win: Handle, handle: *mut MemoryHandle, len: *mut c_int) |win| {
        write_result(len, size_of::<MemoryHandle>() as c_int)?;
        write_result(non_null(handle)?, win.window.grant(memory(base, size)?)?)?;
    };
    MPIX_Win_from_memhandle(handle: *const MemoryHandle, size: isize, unit: c_int, info: Handle, rank: c_int, win: Handle, new: *mut Handle) |win| {
        let (handle, len) = (read(handle)?, usize::try_from(size).map_err(|_| failure!(ERR_SIZE, "size {size} is negative"))?);
        let view = win.window.view(handle, len, unit_of(unit as isize)?)?;
        if handle.rank() != rank as usize {
            return Err(failure!(ERR_RANK, "the memory handle is of rank {}, not of rank {rank}", handle.rank()));
        }
        derive(win, view, Attributes { base: 0, size: 0, unit, ..win.attributes }, info, new)?;
    };
    MPIX_Memhandle_release(handle: *const MemoryHandle, win: Handle) |win| win.window.revoke(read(handle)?)?;

    MPIX_Put_notify(from: *const u8, n: c_int, ty: Handle, rank: c_int, at: isize, m: c_int, target_type: Handle, index: c_int, win: Handle) |win| {
        let (origin_args, target_args) = (OriginArgs(from, n.into(), ty), TargetArgs(rank, at, m.into(), target_type));
        let is_done = win.window.notify_directly(rank as usize, index as usize, || put_directly(win, origin_args, target_args));
        is_done.map_or_else(|| transfer(win, None, Some(origin_args), None, target_args, Some(index)), Ok)?
    };
    MPIX_Get_notify(to: *mut u8, n: c_int, ty: Handle, rank: c_int, at: isize, m: c_int, target_type: Handle, index: c_int, win: Handle) |win| {
        let (origin_args, target_args) = (OriginArgs(to, n.into(), ty), TargetArgs(rank, at, m.into(), target_type));
        let is_done = win.window.notify_directly(rank as usize, index as usize, || get_directly(win, origin_args, target_args));
        is_done.map_or_else(|| transfer(win, None, None, Some(origin_args), target_args, Some(index)), Ok)?
    };
    MPIX_Win_set_num_notify(win: Handle, _info: Handle, count: c_int) |win| win.window.set_counters(count as usize)?;
    MPIX_Win_get_num_notify(win: Handle, rank: c_int, count: *mut c_int) |win| write_result(count, win.window.counters(rank as usize)? as c_int)?;
    MPIX_Win_get_notify_value(win: Handle, index: c_int, value: *mut u64) |win| write_result(value, win.window.notifications(index as usize, false)?)?;
    MPIX_Win_reset_notify_value(win: Handle, index: c_int, value: *mut u64) |win|
        write_result(non_null(value)?, win.window.notifications(index as usize, true)?)?;
    MPIX_Win_wait_notify(win: Handle, index: c_int, threshold: i64) |win| _ = win.window.await_notifications(index as usize, threshold.max(0) as u64)?;

    MPIX_Win_shared_query_at(win: Handle, rank: c_int, address: usize, size: *mut usize, base: *mut *mut u8) |win| {
        let bytes = win.window.shared_at(rank as usize, address)?;
        write_result(size, bytes.len()).and(write_result(base, if bytes.is_empty() { std::ptr::null_mut() } else { bytes.start() }))?;
    };
    MPIX_Win_barrier(win: Handle) |win| win.window.barrier()?;
}

/// The result depends only on the window and the rank. The other arguments are still validated, so
/// that an operation that would fail gives an error here too.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPIX_Win_query_progress(
    win: Handle,
    rank: c_int,
    sync: c_int,
    operation: c_int,
    datatype: Handle,
    op: Handle,
    progress: *mut c_int,
) -> c_int {
    const ROUTINE: &str = "MPIX_Win_query_progress";
    // SAFETY: the program keeps the header's rules for the routine.
    unsafe {
        let Some(win) = WINDOWS.get(win.masked()) else {
            let is_window = !win.is_null(host().mpi.WIN_NULL);
            return if is_window && write_result(progress, HOST).is_ok() {
                0
            } else {
                raise_unmanaged(ROUTINE, win)
            };
        };
        win.run(ROUTINE, || {
            if !SYNCS.contains(&sync) || !OPERATIONS.contains(&operation) {
                return Err(failure!(ERR_ARG, "sync {sync} is no MPIX_SYNC_ value, or operation {operation} is no MPIX_RMA_ value"));
            }
            let element = Datatype::of(datatype, &win.instance.comm_self)?.element;
            if operation == ACCUMULATE {
                let element = element.ok_or_else(|| failure!(ERR_TYPE, "an accumulate's datatype must consist of one predefined type"))?;
                win.window.supports(AccumulateOp { element, function: function_of(op)? })?;
            }
            write_result(progress, if win.window.is_accessed_directly(rank as usize)? { HARDWARE } else { AGENT })
        })
    }
}
