//! The queries about a window that the host would answer wrongly, since it knows only the empty
//! stand-in.

use crate::abi::Handle;
use crate::datatype::Datatype;
use crate::export::{routines, window_routines};
use crate::failure::{Result, non_null, write_result};
use crate::host::host;
use crate::win::{WINDOWS, Win};
use farside_core::api::lock;
use std::ffi::c_int;

/// A predefined attribute's value for C (a pointer) and for Fortran (an integer).
pub fn predefined(win: &Win, key: c_int) -> Option<(usize, isize)> {
    let (mpi, values) = (&host().mpi, &win.attributes);
    let int = |value: &c_int| (std::ptr::from_ref(value).expose_provenance(), *value as isize);
    [
        (mpi.WIN_BASE, (values.base, values.base as isize)),
        (mpi.WIN_SIZE, ((&raw const values.size).expose_provenance(), values.size)),
        (mpi.WIN_DISP_UNIT, int(&values.unit)),
        (mpi.WIN_CREATE_FLAVOR, int(&values.flavour)),
        (mpi.WIN_MODEL, int(&values.model)),
    ]
    .into_iter()
    .find_map(|(known, value)| (known == key).then_some(value))
}

/// The body of `MPI_Win_shared_query`. Returns the rank's displacement unit. `MPI_PROC_NULL` stands
/// for the first rank that has memory.
unsafe fn query(win: &Win, rank: c_int, size: *mut isize, base: *mut *mut u8) -> Result<usize> {
    let window = &win.window;
    let first = || {
        window
            .ranks_on_node()
            .iter()
            .copied()
            .find(|&rank| window.shared(rank).is_ok_and(|bytes| !bytes.is_empty()))
    };
    let rank = if rank == host().mpi.PROC_NULL { first().unwrap_or(0) } else { rank as usize };
    let bytes = window.shared(rank)?;
    // SAFETY: the caller keeps the standard's rules.
    unsafe {
        write_result(size, bytes.len() as isize).and(write_result(base, window.base(rank)?))
    }?;
    Ok(window.len_and_unit(rank)?.1)
}

window_routines! {
    MPI_Win_shared_query(win: Handle, rank: c_int, size: *mut isize, unit: *mut c_int, base: *mut *mut u8) |win|
        write_result(unit, query(win, rank, size, base)? as c_int)?;
    MPI_Win_shared_query_c(win: Handle, rank: c_int, size: *mut isize, unit: *mut i64, base: *mut *mut u8) |win|
        write_result(unit, query(win, rank, size, base)? as i64)?;
    MPI_Win_get_group(win: Handle, group: *mut Handle) |win| host().write(non_null(group)?, win.copy_group()?);
    MPI_Win_get_info(win: Handle, info: *mut Handle) |win| lock(&win.hints).export(non_null(info)?)?;
    MPI_Win_set_info(win: Handle, info: Handle) |win| {
        let mut hints = lock(&win.hints);
        *hints = hints.clone().with(info, false)?;
    };
}

routines! {
    MPI_Type_set_name(datatype: Handle, name: *const u8) |routine| {
        let _ = Datatype::remember_if_predefined(datatype);
        routine.1()
    };
    MPI_Win_get_attr(win: Handle, key: c_int, value: *mut usize, is_set: *mut c_int) |routine|
        match WINDOWS.get(win.masked()).and_then(|win| Some((win, predefined(win, key)?.0))) {
            Some((win, found)) => win.run(routine.0, || write_result(value, found).and(write_result(is_set, 1))),
            None => routine.1(),
        };
}
