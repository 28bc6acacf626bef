//! The host's communicators.

use crate::abi::Handle;
use crate::failure::{Result, call};
use crate::host::host;
use bytemuck::Pod;
use std::ffi::c_int;

/// The ranks in the group `to` of these ranks of the group `from`. A process that is not in `to` gets a
/// negative one.
///
/// # Safety
/// Both groups are live.
pub unsafe fn translate(from: Handle, ranks: &[c_int], to: Handle) -> Result<Vec<c_int>> {
    let (mut translated, len) = (vec![0; ranks.len()], ranks.len() as c_int);
    // SAFETY: the caller's promise, and both arrays have `len` elements.
    unsafe { call!(Group_translate_ranks(from, len, ranks.as_ptr(), to, translated.as_mut_ptr())) }
        .map(|()| translated)
}

/// An intracommunicator.
#[derive(Clone, Copy)]
pub struct Comm {
    pub handle: Handle,
    pub rank: usize,
    pub size: usize,
}

impl Comm {
    /// Returns `None` for a null handle or an intercommunicator.
    ///
    /// # Safety
    /// The handle is null, or is live for as long as the result is in use.
    pub unsafe fn of(handle: Handle) -> Result<Option<Self>> {
        let (mut is_inter, mut rank, mut size) = (0, 0, 0);
        // In a program that uses only sessions this may be the first call into this library. So
        // `host()` must run before `masked`, which needs to know the width of a handle.
        let (null, handle) = (host().mpi.COMM_NULL, handle.masked());
        if handle.is_null(null) {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        unsafe {
            call!(Comm_test_inter(handle, &mut is_inter))?;
            call!(Comm_rank(handle, &mut rank))?;
            call!(Comm_size(handle, &mut size))?;
        }
        Ok((is_inter == 0).then_some(Self { handle, rank: rank as usize, size: size as usize }))
    }

    /// The number of processes in the union of this communicator and `MPI_COMM_WORLD`.
    pub fn size_with_world(self) -> Result<usize> {
        let (mut groups, mut size) = ([Handle(0); 3], 0);
        // SAFETY: both communicators are live, and the groups are this call's to free.
        unsafe {
            call!(Comm_group(self.handle, &mut groups[0]))?;
            call!(Comm_group(host().mpi.COMM_WORLD, &mut groups[1]))?;
            call!(Group_union(groups[1], groups[0], &mut groups[2]))?;
            call!(Group_size(groups[2], &mut size))?;
            groups.iter_mut().try_for_each(|group| call!(Group_free(group)))?;
        }
        Ok(size as usize)
    }

    /// Allgathers `mine`, which must have the same length on every rank.
    pub fn gather<T: Pod>(self, mine: &[T]) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); mine.len() * self.size];
        let len = size_of_val(mine) as c_int;
        let byte = host().mpi.BYTE;
        // SAFETY: the buffers have those lengths.
        unsafe {
            call!(Allgather(
                mine.as_ptr().cast(),
                len,
                byte,
                all.as_mut_ptr().cast(),
                len,
                byte,
                self.handle
            ))
        }
        .map(|()| all)
    }

    /// Reduces `mine` over the ranks with the predefined `operator`.
    pub fn reduce<const N: usize>(self, operator: Handle, mine: [i64; N]) -> Result<[i64; N]> {
        let (mut all, datatype) = ([0; N], host().mpi.INT64_T);
        // SAFETY: both buffers have `N` elements.
        unsafe {
            call!(Allreduce(
                mine.as_ptr(),
                all.as_mut_ptr(),
                N as c_int,
                datatype,
                operator,
                self.handle
            ))
        }
        .map(|()| all)
    }

    /// A new handle of the communicator's group.
    pub fn group(self) -> Result<Handle> {
        let mut group = Handle(0);
        // SAFETY: the communicator is live.
        unsafe { call!(Comm_group(self.handle, &mut group)) }.map(|()| group)
    }

    pub fn split(self, colour: usize) -> Result<Handle> {
        let mut part = Handle(0);
        // SAFETY: the communicator is live.
        unsafe { call!(Comm_split(self.handle, colour as c_int, 0, &mut part)) }.map(|()| part)
    }

    /// Like [`Self::split`], but the new communicator has `MPI_ERRORS_RETURN`, so that a failed
    /// call on it does not end the job.
    pub fn split_returning_errors(self, colour: usize) -> Result<Handle> {
        let part = self.split(colour)?;
        // SAFETY: the communicator is live.
        unsafe { call!(Comm_set_errhandler(part, host().mpi.ERRORS_RETURN)) }.map(|()| part)
    }
}
