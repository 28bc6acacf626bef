//! The requests of `MPI_Rput`, `MPI_Rget` and the request-based accumulates.
//!
//! Each is a generalized request of the host. The host has no portable way to poll Farside, so it is told at once that
//! the request is complete. But it calls back before it lets the program see that, and the callback waits for the
//! transfer. So every routine of the host gives the right result. The test routines must not wait, so this file wraps
//! them, and hides the unfinished requests from the host.

use crate::abi::Handle;
use crate::export::routines;
use crate::failure::{Result, call, non_null};
use crate::host::host;
use crate::win::Win;
use farside_core::api::stack::with_enough_stack;
use farside_core::api::{Outstanding, Pending, lock};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What the host passes to the callbacks of a request whose transfer was unfinished when it was made.
struct State {
    handle: Handle,
    pending: Pending,
}

/// The address of the state of each such request, by its handle, and how many there are.
static STATES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" fn query(state: *const State, status: *mut c_void) -> c_int {
    let host = host();
    // SAFETY: the state is null or live, and the host gives a status to fill in.
    unsafe {
        if let Some(state) = state.as_ref() {
            with_enough_stack(|| state.pending.wait());
        }
        (host.call.Status_set_cancelled)(status, 0)
            | (host.call.Status_set_elements)(status, host.mpi.BYTE, 0)
    }
}

unsafe extern "C" fn free(state: *mut State) -> c_int {
    if !state.is_null() {
        // SAFETY: `start` has made it, and the host frees a request once.
        let state = unsafe { Box::from_raw(state) };
        // A host need not query a request whose status the program ignores.
        with_enough_stack(|| state.pending.wait());
        lock(&STATES).remove(&state.handle.0);
        COUNT.fetch_sub(1, Relaxed);
    }
    0
}

extern "C" fn cancel() -> c_int {
    0
}

/// Gives the program a request for the transfer that it has just started.
///
/// # Safety
/// `request` is null or valid for a write of a handle.
pub unsafe fn start(win: &Win, rank: c_int, request: *mut Handle) -> Result<()> {
    let pending =
        if rank == host().mpi.PROC_NULL { None } else { win.window.pending(rank as usize)? };
    let request = non_null(request)?;
    let state = pending.map_or(std::ptr::null_mut(), |pending| {
        Box::into_raw(Box::new(State { handle: Handle(0), pending }))
    });
    // SAFETY: the caller's promise. The host makes no callback until the program has the request.
    unsafe {
        call!(Grequest_start(query as _, free as _, cancel as _, state.cast(), request))?;
        let handle = host().read(request);
        if !state.is_null() {
            (*state).handle = handle;
            lock(&STATES).insert(handle.0, state.expose_provenance());
            COUNT.fetch_add(1, Relaxed);
        }
        call!(Grequest_complete(handle))
    }
}

/// The places and the handles of the unfinished transfers among the program's `count` requests.
///
/// # Safety
/// The array has that many requests, which no other thread is using.
unsafe fn unfinished(count: c_int, requests: *mut Handle) -> Vec<(*mut Handle, Handle)> {
    if COUNT.load(Relaxed) == 0 || requests.is_null() {
        return Vec::new();
    }
    let host = host();
    // SAFETY: the caller's promise. Only this thread could free one of these requests, and its state with it.
    unsafe {
        let places = (0..count.max(0) as usize)
            .map(|index| requests.byte_add(index * host.abi.handle_bytes()));
        let is_unfinished = |(_, handle): &(_, Handle)| {
            let state = lock(&STATES).get(&handle.0).copied();
            state.is_some_and(|state| {
                !(*std::ptr::with_exposed_provenance::<State>(state)).pending.test()
            })
        };
        with_enough_stack(|| {
            places.map(|place| (place, host.read(place))).filter(is_unfinished).collect()
        })
    }
}

/// Has the host test the requests, unless one is an unfinished transfer. Then it only clears `flag`.
///
/// # Safety
/// As for [`unfinished`], and `flag` is null or valid for a write.
unsafe fn test_all(
    count: c_int,
    requests: *mut Handle,
    flag: *mut c_int,
    forward: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if flag.is_null() || unfinished(count, requests).is_empty() {
            return forward();
        }
        *flag = 0;
    }
    0
}

/// Has the host test the requests that are not unfinished transfers. If it has hidden any from the host, it then calls
/// `correct`, since the host may have found no active request.
///
/// # Safety
/// As for [`unfinished`].
unsafe fn test_others(
    count: c_int,
    requests: *mut Handle,
    forward: impl FnOnce() -> c_int,
    correct: impl FnOnce(),
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let hidden = unfinished(count, requests);
        hidden.iter().for_each(|&(place, _)| host().write(place, host().mpi.REQUEST_NULL));
        let code = forward();
        hidden.iter().for_each(|&(place, handle)| host().write(place, handle));
        if code == 0 && !hidden.is_empty() {
            correct();
        }
        code
    }
}

routines! {
    MPI_Test(request: *mut Handle, flag: *mut c_int, status: *mut c_void) |routine| test_all(1, request, flag, routine.1);
    MPI_Request_get_status(request: Handle, flag: *mut c_int, status: *mut c_void) |routine|
        test_all(1, &mut { request }, flag, routine.1);
    MPI_Testall(count: c_int, requests: *mut Handle, flag: *mut c_int, statuses: *mut c_void) |routine|
        test_all(count, requests, flag, routine.1);
    MPI_Testany(count: c_int, requests: *mut Handle, index: *mut c_int, flag: *mut c_int, status: *mut c_void) |routine|
        test_others(count, requests, routine.1, || *flag = (*index != host().mpi.UNDEFINED).into());
    MPI_Testsome(count: c_int, requests: *mut Handle, done: *mut c_int, indices: *mut c_int, statuses: *mut c_void) |routine|
        test_others(count, requests, routine.1, || *done = (*done).max(0));
}
