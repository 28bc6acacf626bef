//! Starting and ending with the host, and the memory that peers can map.

use crate::abi::Handle;
use crate::comm::Comm;
use crate::export::routines;
use crate::fabric::{Fabric, WORLD};
use crate::failure::{Blamed, Result, call, failure, give};
use crate::handshake;
use crate::hints::Hints;
use crate::host::{copy_nothing, host, stop};
use crate::stand_in::with_local_windows;
use crate::win::WINDOWS;
use farside_core::api::{HUGE_PAGE, PoolOffset};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// The host calls it last of the callbacks of `MPI_COMM_SELF`, so the program's may still use windows.
unsafe extern "C" fn finalize(_: Handle, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    // A host may object to windows that are left. Their memory stays, for peers that have not finished.
    // A collective stand-in is left to the host, since the ranks would free theirs in different orders.
    for win in WINDOWS.values().iter().filter(|win| !win.is_stand_in_collective) {
        let _ = win.unregister();
    }
    WORLD.get().into_iter().for_each(|world| _ = world.finalize());
    0
}

fn start() -> Result<()> {
    let (mpi, mut key) = (&host().mpi, 0);
    // SAFETY: MPI has started, and the callbacks have the standard's signatures.
    unsafe {
        if let Some(world) = Comm::of(mpi.COMM_WORLD)? {
            handshake::await_all(world)?;
            let _ = WORLD.set(Fabric::of(world, true)?);
        }
        call!(Comm_create_keyval(copy_nothing as _, finalize as _, &mut key, null_mut()))?;
        call!(Comm_set_attr(mpi.COMM_SELF, key, null_mut()))
    }
}

/// One of the host's two routines may call the other.
fn init(host_init: impl FnOnce() -> c_int) -> c_int {
    let code = with_local_windows(host_init);
    if code == 0 && WORLD.get().is_none() {
        start()
            .unwrap_or_else(|failure| stop(&format_args!("cannot start the windows: {failure}")));
    }
    code
}

unsafe fn allocate(world: &Fabric, size: isize, info: Handle, base: *mut *mut u8) -> Result<()> {
    let len = usize::try_from(size).map_err(|_| failure!(ERR_ARG, "size {size} is negative"))?;
    // SAFETY: the caller keeps the standard's rules.
    unsafe {
        let align =
            Hints::default().with(info, true)?.alignment().max(if len >= 64 { 64 } else { 1 });
        give(base, world.registry.pool.allocate(len, align)?.1.start())
    }
}

routines! {
    MPI_Init(argc: *mut c_int, argv: *mut c_void) |routine| init(routine.1);
    MPI_Init_thread(argc: *mut c_int, argv: *mut c_void, required: c_int, provided: *mut c_int) |routine| init(routine.1);

    MPI_Alloc_mem(size: isize, info: Handle, base: *mut *mut u8) |routine| match WORLD.get().filter(|_| Hints::default().with(info, true).is_ok_and(|hints| hints.alignment() <= HUGE_PAGE)) {
        Some(world) => allocate(world, size, info, base)
            .map_or_else(|failure| failure.raise(routine.0, Blamed::Comm(host().mpi.COMM_WORLD)), |()| 0),
        None => routine.1(),
    };
    MPI_Free_mem(base: *mut u8) |routine| match WORLD.get().map(|world| (&world.registry.pool, world.registry.pool.locate(base.addr(), 0))) {
        None | Some((_, PoolOffset::PRIVATE)) => routine.1(),
        Some((pool, place)) if pool.free(place) => 0,
        Some(_) => failure!(ERR_BASE, "{base:?} is not the start of a block from MPI_Alloc_mem")
            .raise(routine.0, Blamed::Comm(host().mpi.COMM_WORLD)),
    };
}
