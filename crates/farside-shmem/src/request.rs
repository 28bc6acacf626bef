//! Requests: testing and waiting, for one and for several.

use crate::call::Call;
use crate::constants::{ERR_CANCELLED, ERR_FAILED, ERR_NO_REQUEST, PENDING, REQ_INVALID};
use crate::handle::RequestHandle;
use crate::state::REQUESTS;
use farside_core::api::limits::MAX_REQUESTS;
use farside_core::api::{Error, Outcome, Request};

/// The handle shared by all operations that succeeded immediately. It takes no slot in the table.
const SUCCEEDED: RequestHandle = RequestHandle(1);

/// Makes a handle for `request`. `None` stands for an operation that succeeded immediately.
#[inline]
pub fn issue(call: Call, request: Option<Request>) -> RequestHandle {
    let Some(request) = request else { return SUCCEEDED };
    // A full table ends the job: the operation has already started, so an error code would mislead.
    RequestHandle(REQUESTS.insert(request, MAX_REQUESTS).unwrap_or_else(|| {
        call.fail(format_args!("a PE can hold {MAX_REQUESTS} requests; test or wait for each one"))
    }))
}

/// Under `--check`, reports a request that the program has not completed by the time it finalizes.
pub fn report_leaks() {
    if let Some(inspector) = farside_core::api::process::inspector()
        && let Some(site) = REQUESTS.values().next().and_then(|request| request.site)
    {
        inspector.report_mistake(format_args!(
            "the request of {site} is leaked; wait for it, or pass no request pointer"
        ));
    }
}

/// The C return code for an operation that has ended.
#[inline]
pub fn status(call: Call, outcome: Outcome) -> i32 {
    match outcome {
        Ok(()) => 0,
        Err(error) if matches!(*error, Error::Cancelled) => ERR_CANCELLED,
        Err(error) => {
            call.explain(error);
            ERR_FAILED
        }
    }
}

#[cold]
fn stale(call: Call, handle: RequestHandle) -> ! {
    call.fail(format_args!("request {:#x} has been completed, or was never started", handle.0))
}

/// The request of a handle, or `None` for `SHMEM_REQ_INVALID` and [`SUCCEEDED`].
#[inline]
pub fn find(call: Call, handle: RequestHandle) -> Option<&'static Request> {
    let needs_one = ![REQ_INVALID, SUCCEEDED].contains(&handle);
    needs_one.then(|| REQUESTS.get(handle.0).unwrap_or_else(|| stale(call, handle)))
}

/// Waits for a request, frees its handle, and returns its status. The handle must not be
/// `SHMEM_REQ_INVALID`.
#[inline]
unsafe fn finish(call: Call, handle: &mut RequestHandle) -> i32 {
    match std::mem::replace(handle, REQ_INVALID) {
        SUCCEEDED => 0,
        // Free the handle before waiting, so that this work overlaps with the operation.
        // SAFETY: the C contract.
        handle => status(
            call,
            unsafe { REQUESTS.remove(handle.0) }.unwrap_or_else(|| stale(call, handle)).wait(),
        ),
    }
}

/// # Safety
/// The C contract.
unsafe fn list<'a>(
    call: Call,
    requests: *mut RequestHandle,
    count: usize,
) -> &'a mut [RequestHandle] {
    call.engine();
    match count {
        0 => &mut [],
        _ if requests.is_null() => call.fail("the pointer to the request is null"),
        // SAFETY: the caller's promise.
        _ => unsafe { std::slice::from_raw_parts_mut(requests, count) },
    }
}

#[inline(never)]
pub unsafe fn wait(call: Call, request: *mut RequestHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe {
        match &mut list(call, request, 1)[0] {
            &mut REQ_INVALID => ERR_NO_REQUEST,
            handle => finish(call, handle),
        }
    }
}

#[inline(never)]
pub unsafe fn test(call: Call, request: *mut RequestHandle) -> i32 {
    // SAFETY: the C contract.
    unsafe {
        match find(call, list(call, request, 1)[0]) {
            Some(pending) if pending.test().is_none() => PENDING,
            _ => wait(call, request),
        }
    }
}

pub unsafe fn wait_all(call: Call, requests: *mut RequestHandle, count: usize) -> i32 {
    // SAFETY: the C contract.
    unsafe {
        let active =
            list(call, requests, count).iter_mut().filter(|handle| **handle != REQ_INVALID);
        active.map(|handle| finish(call, handle)).fold(0, i32::min)
    }
}

pub unsafe fn test_all(call: Call, requests: *mut RequestHandle, count: usize) -> i32 {
    // SAFETY: the C contract.
    unsafe {
        let mut pending =
            list(call, requests, count).iter().filter_map(|&handle| find(call, handle));
        if pending.all(|request| request.test().is_some()) {
            wait_all(call, requests, count)
        } else {
            PENDING
        }
    }
}

/// Finishes up to `most` requests that have ended, and stores their positions at `indices`. If
/// `waits`, first waits for one to end. Returns the worst status, and how many were finished.
unsafe fn finish_ended(
    call: Call,
    handles: &mut [RequestHandle],
    (indices, most): (*mut usize, usize),
    waits: bool,
) -> (i32, usize) {
    if !handles.contains(&SUCCEEDED) {
        Request::any(handles.iter().filter_map(|&handle| find(call, handle)), waits);
    }
    let (mut worst, mut count, mut is_any_pending) = (0, 0, false);
    for (index, handle) in
        handles.iter_mut().enumerate().filter(|(_, handle)| **handle != REQ_INVALID)
    {
        if count == most {
            break;
        } else if find(call, *handle).is_some_and(|request| request.outcome().is_none()) {
            is_any_pending = true;
        } else {
            // SAFETY: the C contract.
            unsafe {
                worst = worst.min(finish(call, handle));
                indices.add(count).write(index);
            }
            count += 1;
        }
    }
    (if count == 0 && is_any_pending { PENDING } else { worst }, count)
}

pub unsafe fn any<const WAITS: bool>(
    call: Call,
    requests: *mut RequestHandle,
    count: usize,
    index: *mut usize,
) -> i32 {
    // SAFETY: the C contract.
    unsafe {
        call.write_result("which", index, usize::MAX);
        finish_ended(call, list(call, requests, count), (index, 1), WAITS).0
    }
}

pub unsafe fn some<const WAITS: bool>(
    call: Call,
    requests: *mut RequestHandle,
    count: usize,
    indices: *mut usize,
    finished: *mut usize,
) -> i32 {
    call.require("indices", indices, count);
    call.require("ndone", finished, 1);
    // SAFETY: the C contract.
    unsafe {
        let (status, count) =
            finish_ended(call, list(call, requests, count), (indices, count), WAITS);
        finished.write(count);
        status
    }
}
