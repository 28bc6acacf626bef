//! The synchronisation routines. Every assertion is validated, but only `MPI_MODE_NOCHECK` on a
//! lock and `MPI_MODE_NOSUCCEED` on a fence have an effect.

use crate::abi::Handle;
use crate::comm::translate;
use crate::export::window_routines;
use crate::failure::{Result, call, failure, write_result};
use crate::host::host;
use crate::win::Win;
use farside_core::api::window::LockType;
use std::ffi::c_int;

/// Translates the members of `group` to their ranks in the window.
unsafe fn ranks_of(win: &Win, group: Handle) -> Result<Vec<usize>> {
    let mut size = 0;
    if group.is_null(host().mpi.GROUP_NULL) {
        return Err(failure!(ERR_GROUP, "the group is null"));
    }
    // SAFETY: the group is live.
    unsafe { call!(Group_size(group, &mut size)) }?;
    // SAFETY: both groups are live.
    let ranks = unsafe { translate(group, &(0..size).collect::<Vec<_>>(), win.group) }?;
    ranks
        .iter()
        .map(|&rank| {
            rank.try_into().map_err(|_| {
                failure!(ERR_GROUP, "the group has a process that the window does not")
            })
        })
        .collect()
}

#[inline(always)]
fn check_assertions(assertions: c_int, allowed: c_int) -> Result<()> {
    match assertions & !allowed {
        0 => Ok(()),
        others => Err(failure!(ERR_ASSERT, "assertion {others:#x} does not apply to this routine")),
    }
}

#[inline(always)]
fn lock_of(kind: c_int, assertions: c_int) -> Result<LockType> {
    let mpi = &host().mpi;
    check_assertions(assertions, mpi.MODE_NOCHECK)?;
    if kind != mpi.LOCK_EXCLUSIVE && kind != mpi.LOCK_SHARED {
        Err(failure!(
            ERR_LOCKTYPE,
            "lock type {kind} is neither MPI_LOCK_EXCLUSIVE nor MPI_LOCK_SHARED"
        ))
    } else if assertions & mpi.MODE_NOCHECK != 0 {
        Ok(LockType::Unchecked)
    } else if kind == mpi.LOCK_EXCLUSIVE {
        Ok(LockType::Exclusive)
    } else {
        Ok(LockType::Shared)
    }
}

/// Calls `work` with `rank`, unless the rank is `MPI_PROC_NULL`.
#[inline(always)]
fn unless_proc_null(
    rank: c_int,
    work: impl FnOnce(usize) -> farside_core::api::Result<()>,
) -> Result<()> {
    if rank < 0 && rank == host().mpi.PROC_NULL { Ok(()) } else { Ok(work(rank as usize)?) }
}

#[inline(always)]
fn flush(win: &Win, rank: Option<usize>) -> farside_core::api::Result<()> {
    win.window.check_flush(rank)?;
    win.window.flush(rank)
}

#[inline(always)]
fn flush_local(win: &Win, rank: Option<usize>) -> farside_core::api::Result<()> {
    win.window.check_flush(rank)?;
    win.window.flush_local(rank)
}

window_routines! {
    MPI_Win_fence(assertions: c_int, win: Handle) |win| {
        let mpi = &host().mpi;
        check_assertions(assertions, mpi.MODE_NOSTORE | mpi.MODE_NOPUT | mpi.MODE_NOPRECEDE | mpi.MODE_NOSUCCEED)?;
        win.window.check_fence()?;
        win.window.fence(assertions & mpi.MODE_NOSUCCEED == 0)?;
    };

    MPI_Win_post(group: Handle, assertions: c_int, win: Handle) |win| {
        let mpi = &host().mpi;
        check_assertions(assertions, mpi.MODE_NOCHECK | mpi.MODE_NOSTORE | mpi.MODE_NOPUT)?;
        win.window.check_no_fence_epoch()?;
        win.window.post(&ranks_of(win, group)?)?;
    };
    MPI_Win_start(group: Handle, assertions: c_int, win: Handle) |win| {
        check_assertions(assertions, host().mpi.MODE_NOCHECK)?;
        win.window.check_start()?;
        win.window.start(ranks_of(win, group)?, false)?;
    };
    MPI_Win_complete(win: Handle) |win| win.window.end_access()?;
    MPI_Win_wait(win: Handle) |win| _ = win.window.end_exposure(true)?;
    MPI_Win_test(win: Handle, is_over: *mut c_int) |win| write_result(is_over, win.window.end_exposure(false)?.into())?;

    MPI_Win_lock(kind: c_int, rank: c_int, assertions: c_int, win: Handle) |win| {
        let lock = lock_of(kind, assertions)?;
        unless_proc_null(rank, |rank| win.window.prepare_lock().and_then(|()| win.window.lock(rank, lock)))?;
    };
    MPI_Win_unlock(rank: c_int, win: Handle) |win| unless_proc_null(rank, |rank| win.window.unlock(rank))?;
    MPI_Win_lock_all(assertions: c_int, win: Handle) |win| {
        let lock = lock_of(host().mpi.LOCK_SHARED, assertions)?;
        win.window.prepare_lock()?;
        win.window.lock_all(lock)?;
    };
    MPI_Win_unlock_all(win: Handle) |win| win.window.unlock_all()?;

    MPI_Win_flush(rank: c_int, win: Handle) [win.window.flush_directly(rank as usize)] |win| unless_proc_null(rank, |rank| flush(win, Some(rank)))?;
    MPI_Win_flush_all(win: Handle) |win| flush(win, None)?;
    MPI_Win_flush_local(rank: c_int, win: Handle) [win.window.flush_local_directly(rank as usize)] |win| unless_proc_null(rank, |rank| flush_local(win, Some(rank)))?;
    MPI_Win_flush_local_all(win: Handle) |win| flush_local(win, None)?;
    MPI_Win_sync(win: Handle) |win| win.window.sync();
}
