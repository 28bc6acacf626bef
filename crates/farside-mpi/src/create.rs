//! Making and freeing windows.

use crate::abi::Handle;
use crate::comm::Comm;
use crate::export::{routines, window_routines};
use crate::failure::{HandlerOwner, Result, call, failure, non_null, write_result};
use crate::handshake;
use crate::hints::Hints;
use crate::host::host;
use crate::instance::{Instance, WORLD, reaches_outside_world};
use crate::stand_in::StandIn;
use crate::win::{Attributes, WINDOWS, Win};
use farside_core::api::stack::with_enough_stack;
use farside_core::api::window::{Window, WindowMemory};
use farside_core::api::{Bytes, Fault, Write, is_readable};
use std::ffi::c_int;

/// Where a window's memory comes from. `Create` holds the program's base address. `Allocate` and
/// `Shared` hold the pointer through which the new address is returned.
#[derive(Clone, Copy)]
enum Flavour {
    Create(*mut u8),
    Allocate(*mut *mut u8),
    Shared(*mut *mut u8),
    Dynamic,
}

/// Checks the `base` and `size` that the program has passed, and returns that memory.
///
/// # Safety
/// The memory stays valid for as long as it is part of a window.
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

/// Creates a window, or returns `false` on every rank if the host must create it instead. That is
/// so if a rank's memory is not CPU memory, if a rank is from another job, if a shared window would
/// span nodes, or if the host cannot make a stand-in.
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
    if reaches_outside_world(comm)? {
        return Ok(false);
    }
    if WORLD.get().is_none() {
        handshake::await_all_in_session(comm)?;
    }
    let mpi = &host().mpi;
    let instance = Instance::of(comm, false)?;
    let (kind, base, out) = match flavour {
        Flavour::Create(base) => (mpi.WIN_FLAVOR_CREATE, base, None),
        Flavour::Allocate(out) => (mpi.WIN_FLAVOR_ALLOCATE, std::ptr::dangling_mut(), Some(out)),
        Flavour::Shared(out) => (mpi.WIN_FLAVOR_SHARED, std::ptr::dangling_mut(), Some(out)),
        Flavour::Dynamic => (mpi.WIN_FLAVOR_DYNAMIC, std::ptr::null_mut(), None),
    };
    // SAFETY: as above. For a window that allocates its memory, only the length of the result is
    // used.
    let arguments = non_null(win)
        .and(out.map(non_null).transpose())
        .and_then(|_| Ok((unsafe { memory(base, size) }?, unit_of(unit)?)));
    let is_device_memory =
        arguments.is_ok() && kind == mpi.WIN_FLAVOR_CREATE && size > 0 && !is_readable(base.addr());
    let node = instance.registry.engine.memory.locality().node().pe(0).0 as i64;
    let local = StandIn::local(instance).ok();
    let mine = [
        if arguments.is_err() { (comm.size - comm.rank) as i64 } else { 0 },
        is_device_memory.into(),
        (!hints.allows_noncontig()).into(),
        local.is_none().into(),
        kind.into(),
        (-kind).into(),
        node,
        -node,
    ];
    let [failed, has_device_memory, is_contiguous, lacks_stand_in, ranges @ ..] =
        comm.reduce(mpi.MAX, mine)?;
    let [is_one_kind, is_one_node] = [0, 2].map(|at| ranges[at] == -ranges[at + 1]);
    let (bytes, unit) = arguments?;
    if failed != 0 {
        let rank = comm.size - failed as usize;
        return Err(Fault::Peer.of(format_args!("rank {rank} has bad arguments")).into());
    } else if !is_one_kind {
        return Err(Fault::Peer.of("some rank makes another kind of window").into());
    } else if has_device_memory == 1 || kind == mpi.WIN_FLAVOR_SHARED && !is_one_node {
        return Ok(false);
    }
    let local = local.filter(|_| lacks_stand_in == 0);
    let Some(stand_in) = local.or_else(|| StandIn::collective(comm).ok()) else { return Ok(false) };
    let backing = match flavour {
        Flavour::Create(_) => WindowMemory::Given(bytes),
        Flavour::Shared(_) if is_contiguous == 1 => {
            WindowMemory::Adjacent(bytes.len(), hints.alignment())
        }
        Flavour::Shared(_) | Flavour::Allocate(_) => {
            WindowMemory::Allocated(bytes.len(), hints.alignment())
        }
        Flavour::Dynamic => WindowMemory::Dynamic,
    };
    let mut group = comm.group()?;
    // SAFETY: the group is freed after the window, or here if there is none.
    let window = unsafe {
        instance
            .members(comm, group)
            .and_then(|members| {
                Ok(Window::create(instance.registry, members, Ok((backing, unit)))?)
            })
            .inspect_err(|_| _ = call!(Group_free(&mut group)))?
    };
    let base = if out.is_some() { window.base(comm.rank)? } else { base };
    let attributes = Attributes {
        base: base.expose_provenance(),
        size,
        unit: unit as c_int,
        flavour: kind,
        model: mpi.WIN_UNIFIED,
    };
    // SAFETY: as above.
    unsafe {
        host().write(win, Win::register(window, stand_in, instance, group, attributes, hints));
        out.map_or(Ok(()), |out| write_result(out, base)).map(|()| true)
    }
}

/// Runs `create`, and forwards the call to the host if `create` declines. An error is raised on
/// `comm`.
fn create_or_forward(
    (routine, forward): (&'static str, impl FnOnce() -> c_int),
    comm: Handle,
    create: impl FnOnce() -> Result<bool>,
) -> c_int {
    let inspector = WORLD.get().and_then(|world| world.registry.engine.world.inspector());
    let create = || {
        let _call = inspector.and_then(|inspector| Win::enter(inspector, routine));
        create()
    };
    match with_enough_stack(create) {
        Ok(true) => 0,
        Ok(false) => forward(),
        Err(failure) => failure.raise(routine, HandlerOwner::Comm(comm)),
    }
}

macro_rules! constructors {
    ($($name:ident, $large:ident: $flavour:ident;)*) => {
        routines! {$(
            $name(size: isize, unit: c_int, info: Handle, comm: Handle, base: *mut *mut u8, win: *mut Handle) |routine|
                create_or_forward(routine, comm, || create(Flavour::$flavour(base), (size, unit as isize), info, comm, win));
            $large(size: isize, unit: i64, info: Handle, comm: Handle, base: *mut *mut u8, win: *mut Handle) |routine|
                create_or_forward(routine, comm, || create(Flavour::$flavour(base), (size, unit as isize), info, comm, win));
        )*}
    };
}

constructors! {
    MPI_Win_allocate, MPI_Win_allocate_c: Allocate;
    MPI_Win_allocate_shared, MPI_Win_allocate_shared_c: Shared;
}

routines! {
    MPI_Win_create(base: *mut u8, size: isize, unit: c_int, info: Handle, comm: Handle, win: *mut Handle) |routine|
        create_or_forward(routine, comm, || create(Flavour::Create(base), (size, unit as isize), info, comm, win));
    MPI_Win_create_c(base: *mut u8, size: isize, unit: i64, info: Handle, comm: Handle, win: *mut Handle) |routine|
        create_or_forward(routine, comm, || create(Flavour::Create(base), (size, unit as isize), info, comm, win));
    MPI_Win_create_dynamic(info: Handle, comm: Handle, win: *mut Handle) |routine|
        create_or_forward(routine, comm, || create(Flavour::Dynamic, (0, 1), info, comm, win));

    MPI_Win_free(win_pointer: *mut Handle) |routine| match (!win_pointer.is_null()).then(|| WINDOWS.get_shared(host().read(win_pointer))).flatten() {
        Some(win) => win.run(routine.0, || {
            win.window.check_no_fence_epoch()?;
            win.window.close()?;
            with_enough_stack(|| win.unregister()).map(|()| host().write(win_pointer, host().mpi.WIN_NULL))
        }),
        None => routine.1(),
    };
}

window_routines! {
    MPI_Win_attach(win: Handle, base: *mut u8, size: isize) |win| win.window.attach(memory(base, size)?)?;
    MPI_Win_detach(win: Handle, base: *const u8) |win| win.window.detach(base.addr())?;
}
