//! Making and freeing windows.

use crate::abi::Handle;
use crate::comm::Comm;
use crate::export::{routines, window_routines};
use crate::fabric::{Fabric, WORLD, has_strangers};
use crate::failure::{Blamed, Result, call, failure, give, present};
use crate::handshake;
use crate::hints::Hints;
use crate::host::host;
use crate::stand_in::StandIn;
use crate::win::{Attributes, WINDOWS, Win};
use farside_core::api::stack::with_room;
use farside_core::api::window::{Window, WindowMemory, Words};
use farside_core::api::{Bytes, Fault, Write, is_readable};
use std::ffi::c_int;

/// Where a window's memory comes from, and where its address goes.
#[derive(Clone, Copy)]
enum Flavour {
    Create(*mut u8),
    Allocate(*mut *mut u8),
    Shared(*mut *mut u8),
    Dynamic,
}

/// `size` bytes of the program at `base`.
///
/// # Safety
/// They last for as long as they are in a window.
pub unsafe fn memory(base: *mut u8, size: isize) -> Result<Bytes<'static, Write>> {
    match usize::try_from(size) {
        Ok(1..) if base.is_null() => Err(failure!(ERR_BASE, "the base of {size} bytes is null")),
        // SAFETY: the caller's promise.
        Ok(len) => Ok(unsafe { Bytes::new(base, len) }),
        Err(_) => Err(failure!(ERR_SIZE, "size {size} is negative")),
    }
}

pub fn unit_of(unit: isize) -> Result<usize> {
    if unit > 0 {
        Ok(unit as usize)
    } else {
        Err(failure!(ERR_DISP, "disp_unit {unit} is not positive"))
    }
}

/// Returns whether it has made the window. All ranks leave it to the host if one has memory that is not the
/// CPU's or is of another job, if it is to be shared between nodes, or if the host can make no stand-in.
unsafe fn create(
    flavour: Flavour,
    (size, unit): (isize, isize),
    info: Handle,
    comm: Handle,
    win: *mut Handle,
) -> Result<bool> {
    // SAFETY: the caller keeps the standard's rules.
    let (comm, hints) = unsafe { (Comm::of(comm)?, Hints::default().with(info, true)?) };
    let Some(comm) = comm else { return Ok(false) };
    if has_strangers(comm)? {
        return Ok(false);
    }
    if WORLD.get().is_none() {
        handshake::await_all_in_session(comm)?;
    }
    let (mpi, fabric) = (&host().mpi, Fabric::of(comm, false)?);
    let (kind, base, out) = match flavour {
        Flavour::Create(base) => (mpi.WIN_FLAVOR_CREATE, base, None),
        Flavour::Allocate(out) => (mpi.WIN_FLAVOR_ALLOCATE, std::ptr::dangling_mut(), Some(out)),
        Flavour::Shared(out) => (mpi.WIN_FLAVOR_SHARED, std::ptr::dangling_mut(), Some(out)),
        Flavour::Dynamic => (mpi.WIN_FLAVOR_DYNAMIC, std::ptr::null_mut(), None),
    };
    // SAFETY: as above. The bytes of a window that allocates are only counted.
    let asked = present(win)
        .and(out.map(present).transpose())
        .and_then(|_| Ok((unsafe { memory(base, size) }?, unit_of(unit)?)));
    let is_alien =
        asked.is_ok() && kind == mpi.WIN_FLAVOR_CREATE && size > 0 && !is_readable(base.addr());
    let node = fabric.registry.engine.memory.locality().node().pe(0).0;
    let local = StandIn::local(fabric).ok();
    let all = comm.gather(&[[
        asked.is_err().into(),
        kind as usize,
        is_alien.into(),
        hints.may_scatter().into(),
        node,
        local.is_some().into(),
    ]])?;
    let (bytes, unit) = asked?;
    if let Some(rank) = all.iter().position(|other| other[..2] != [0, kind as usize]) {
        return Err(Fault::Peer
            .of(format_args!("rank {rank} has bad arguments, or makes another kind of window"))
            .into());
    } else if all
        .iter()
        .any(|other| other[2] == 1 || kind == mpi.WIN_FLAVOR_SHARED && other[4] != node)
    {
        return Ok(false);
    }
    let local = local.filter(|_| all.iter().all(|other| other[5] == 1));
    let Some(stand_in) = local.or_else(|| StandIn::collective(comm).ok()) else { return Ok(false) };
    let backing = match flavour {
        Flavour::Create(_) => WindowMemory::Given(bytes),
        Flavour::Shared(_) if all.iter().any(|other| other[3] == 0) => {
            WindowMemory::Adjacent(bytes.len(), hints.alignment())
        }
        Flavour::Shared(_) | Flavour::Allocate(_) => {
            WindowMemory::Allocated(bytes.len(), hints.alignment())
        }
        Flavour::Dynamic => WindowMemory::Dynamic,
    };
    let gather = |words: Words| comm.gather(&[words]).map_err(|failure| Fault::Peer.of(failure));
    let window =
        Window::create(fabric.registry, (comm.rank, comm.size), &gather, Ok((backing, unit)))?;
    let (base, mut group) = (if out.is_some() { window.base(comm.rank)? } else { base }, Handle(0));
    let attributes = Attributes {
        base: base.expose_provenance(),
        size,
        unit: unit as c_int,
        flavour: kind,
        model: mpi.WIN_UNIFIED,
    };
    // SAFETY: as above.
    unsafe {
        call!(Comm_group(comm.handle, &mut group))?;
        host().write(win, Win::register(window, stand_in, fabric, group, attributes, hints));
        out.map_or(Ok(()), |out| give(out, base)).map(|()| true)
    }
}

fn created(
    (routine, forward): (&str, impl FnOnce() -> c_int),
    comm: Handle,
    create: impl FnOnce() -> Result<bool>,
) -> c_int {
    match with_room(create) {
        Ok(is_made) => {
            if is_made {
                0
            } else {
                forward()
            }
        }
        Err(failure) => failure.raise(routine, Blamed::Comm(comm)),
    }
}

macro_rules! constructors {
    ($($name:ident, $large:ident: $flavour:ident;)*) => {
        routines! {$(
            $name(size: isize, unit: c_int, info: Handle, comm: Handle, base: *mut *mut u8, win: *mut Handle) |routine|
                created(routine, comm, || create(Flavour::$flavour(base), (size, unit as isize), info, comm, win));
            $large(size: isize, unit: i64, info: Handle, comm: Handle, base: *mut *mut u8, win: *mut Handle) |routine|
                created(routine, comm, || create(Flavour::$flavour(base), (size, unit as isize), info, comm, win));
        )*}
    };
}

constructors! {
    MPI_Win_allocate, MPI_Win_allocate_c: Allocate;
    MPI_Win_allocate_shared, MPI_Win_allocate_shared_c: Shared;
}

routines! {
    MPI_Win_create(base: *mut u8, size: isize, unit: c_int, info: Handle, comm: Handle, win: *mut Handle) |routine|
        created(routine, comm, || create(Flavour::Create(base), (size, unit as isize), info, comm, win));
    MPI_Win_create_c(base: *mut u8, size: isize, unit: i64, info: Handle, comm: Handle, win: *mut Handle) |routine|
        created(routine, comm, || create(Flavour::Create(base), (size, unit as isize), info, comm, win));
    MPI_Win_create_dynamic(info: Handle, comm: Handle, win: *mut Handle) |routine|
        created(routine, comm, || create(Flavour::Dynamic, (0, 1), info, comm, win));

    MPI_Win_free(place: *mut Handle) |routine| match (!place.is_null()).then(|| WINDOWS.share(host().read(place))).flatten() {
        Some(win) => win.run(routine.0, || {
            win.window.check_no_fence_epoch()?;
            win.window.close()?;
            with_room(|| win.unregister()).map(|()| host().write(place, host().mpi.WIN_NULL))
        }),
        None => routine.1(),
    };
}

window_routines! {
    MPI_Win_attach(win: Handle, base: *mut u8, size: isize) |win| win.window.attach(memory(base, size)?)?;
    MPI_Win_detach(win: Handle, base: *const u8) |win| win.window.detach(base.addr())?;
}
