//! `MPI_Init`, the hook in `MPI_Finalize`, and `MPI_Alloc_mem`, whose memory on-node peers can map.

use crate::abi::Handle;
use crate::comm::Comm;
use crate::export::routines;
use crate::failure::{HandlerOwner, Result, call, failure, write_result};
use crate::handshake;
use crate::hints::Hints;
use crate::host::{copy_nothing, exit_with, host};
use crate::instance::{Instance, WORLD};
use crate::stand_in::with_local_windows;
use crate::win::WINDOWS;
use farside_core::api::{MAX_POOL_ALIGN, PoolOffset, starting_host};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// The delete callback of an attribute on `MPI_COMM_SELF`. `MPI_Finalize` calls these in reverse
/// order of setting, so the program's own callbacks run earlier and may still use windows.
unsafe extern "C" fn finalize(_: Handle, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    // A host may complain about windows that were never freed, so free their stand-ins. The
    // windows' memory stays, for peers that have not finished. Collective stand-ins are skipped,
    // because the ranks would free them in different orders.
    for win in WINDOWS.values().iter().filter(|win| !win.is_stand_in_collective) {
        let _ = win.unregister();
    }
    if let Some(world) = WORLD.get() {
        let _ = world.finalize();
    }
    0
}

fn start() -> Result<()> {
    let (mpi, mut key) = (&host().mpi, 0);
    // SAFETY: MPI has started, and the callbacks have the standard's signatures.
    unsafe {
        if let Some(world) = Comm::of(mpi.COMM_WORLD)? {
            handshake::await_all(world)?;
            let _ = WORLD.set(Instance::of(world, true)?);
        }
        call!(Comm_create_keyval(copy_nothing as _, finalize as _, &mut key, null_mut()))?;
        call!(Comm_set_attr(mpi.COMM_SELF, key, null_mut()))
    }
}

/// Runs the host's `MPI_Init` or `MPI_Init_thread`, then starts Farside. Either of those may call
/// the other, so Farside may have started already.
fn init(host_init: impl FnOnce() -> c_int) -> c_int {
    let code = starting_host(|| with_local_windows(host_init));
    if code == 0 && WORLD.get().is_none() {
        start().unwrap_or_else(|failure| {
            exit_with(&format_args!("cannot start the windows: {failure}"))
        });
    }
    code
}

unsafe fn allocate(world: &Instance, size: isize, info: Handle, base: *mut *mut u8) -> Result<()> {
    let len = usize::try_from(size).map_err(|_| failure!(ERR_ARG, "size {size} is negative"))?;
    // SAFETY: the caller keeps the standard's rules.
    unsafe {
        let align =
            Hints::default().with(info, true)?.alignment().max(if len >= 64 { 64 } else { 1 });
        write_result(base, world.registry.pool.allocate(len, align)?.1.start())
    }
}

routines! {
    MPI_Init(argc: *mut c_int, argv: *mut c_void) |routine| init(routine.1);
    MPI_Init_thread(argc: *mut c_int, argv: *mut c_void, required: c_int, provided: *mut c_int) |routine| init(routine.1);

    MPI_Alloc_mem(size: isize, info: Handle, base: *mut *mut u8) |routine| match WORLD.get().filter(|_| Hints::default().with(info, true).is_ok_and(|hints| hints.alignment() <= MAX_POOL_ALIGN)) {
        Some(world) => allocate(world, size, info, base)
            .map_or_else(|failure| failure.raise(routine.0, HandlerOwner::Comm(host().mpi.COMM_WORLD)), |()| 0),
        None => routine.1(),
    };
    MPI_Free_mem(base: *mut u8) |routine| match WORLD.get().map(|world| (&world.registry.pool, world.registry.pool.locate(base.addr(), 0))) {
        None | Some((_, PoolOffset::PRIVATE)) => routine.1(),
        Some((pool, offset)) if pool.free(offset) => 0,
        Some(_) => failure!(ERR_BASE, "{base:?} is not the start of a block from MPI_Alloc_mem")
            .raise(routine.0, HandlerOwner::Comm(host().mpi.COMM_WORLD)),
    };
}
