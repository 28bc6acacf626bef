//! The host's communicators.

use crate::abi::Handle;
use crate::failure::{Result, call};
use crate::host::host;
use bytemuck::Pod;
use std::ffi::c_int;

/// A communicator of one group.
#[derive(Clone, Copy)]
pub struct Comm {
    pub handle: Handle,
    pub rank: usize,
    pub size: usize,
}

impl Comm {
    /// It is `None` if the handle is null or joins two groups.
    ///
    /// # Safety
    /// The handle is null, or is live for as long as the result is in use.
    pub unsafe fn of(handle: Handle) -> Result<Option<Self>> {
        let (mut is_inter, mut rank, mut size) = (0, 0, 0);
        // With sessions this is the first call, and only a known host's handles can be cleaned.
        let (null, handle) = (host().mpi.COMM_NULL, handle.clean());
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

    /// How many processes it and `MPI_COMM_WORLD` have together.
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

    /// Every rank's values, of which each has as many.
    pub fn gather<T: Pod>(self, mine: &[T]) -> Result<Vec<T>> {
        let (mut all, len, byte) = (
            vec![T::zeroed(); mine.len() * self.size],
            size_of_val(mine) as c_int,
            host().mpi.BYTE,
        );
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

    pub fn split(self, colour: usize) -> Result<Handle> {
        let mut part = Handle(0);
        // SAFETY: the communicator is live.
        unsafe { call!(Comm_split(self.handle, colour as c_int, 0, &mut part)) }.map(|()| part)
    }

    /// The same, for calls that may fail without ending the job.
    pub fn split_returning_errors(self, colour: usize) -> Result<Handle> {
        let part = self.split(colour)?;
        // SAFETY: the communicator is live.
        unsafe { call!(Comm_set_errhandler(part, host().mpi.ERRORS_RETURN)) }.map(|()| part)
    }
}
