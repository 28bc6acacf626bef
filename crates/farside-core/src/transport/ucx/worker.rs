//! A UCP worker, as a [`Worker`].

use super::api::*;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::transport::hooks::{self, check_descriptors, enter};
use crate::transport::{
    Endpoint, LocalKey, Reach, Registration, RemoteAddress, RemoteKey, Ticket, Worker, WorkerEvent,
};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut, with_exposed_provenance_mut};

const PLAIN: RequestParam =
    RequestParam { op_attr_mask: 0, flags: 0, unused: [0; _], memh: null_mut(), rest: [0; _] };

/// The parameters of a put or a get. UCX 1.13 ignores the key, and finds the registration in its cache.
fn with_key(local: Option<LocalKey>) -> RequestParam {
    local.map_or(PLAIN, |LocalKey(memh)| RequestParam {
        op_attr_mask: UCP_OP_ATTR_FIELD_MEMH,
        memh: with_exposed_provenance_mut(memh),
        ..PLAIN
    })
}

/// What UCX's callbacks have reported. They run only within a call on the worker.
#[derive(Default)]
struct Reports {
    messages: Vec<WorkerEvent>,
    failures: Vec<(Handle, Status)>,
}

pub struct UcpWorker {
    api: &'static Api,
    context: Handle,
    handle: Handle,
    has_wakeups: bool,
    /// It is never freed, since UCX keeps its address.
    reports: *mut Reports,
    endpoints: Vec<Handle>,
    /// UCX's requests for the operations that are not known to be complete, and the last ticket.
    requests: BTreeMap<Ticket, Started>,
    last_ticket: u64,
}

// SAFETY: the worker is in UCX's serialized mode, in which threads may take turns.
unsafe impl Send for UcpWorker {}

unsafe extern "C" fn on_message(
    reports: *mut c_void,
    _: *const u8,
    _: usize,
    data: *const u8,
    len: usize,
    param: *const AmRecvParam,
) -> Status {
    // SAFETY: `reports` is the worker's. UCX gives `len` bytes unless it offers a rendezvous, which
    // no PE sends.
    unsafe {
        if len > 0 && (*param).recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV == 0 {
            let message = std::slice::from_raw_parts(data, len).into();
            (*reports.cast::<Reports>()).messages.push(WorkerEvent::Message(message));
        }
    }
    UCS_OK
}

unsafe extern "C" fn on_failure(reports: *mut c_void, endpoint: Handle, status: Status) {
    // SAFETY: `reports` is the worker's.
    unsafe { (*reports.cast::<Reports>()).failures.push((endpoint, status)) };
}

impl UcpWorker {
    pub fn new(api: &'static Api, context: Handle, has_wakeups: bool) -> Result<Self> {
        let (reports, mut handle) = (Box::into_raw(Box::<Reports>::default()), null_mut());
        let params = WorkerParams {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            rest: [0; _],
        };
        let handler = AmHandlerParam {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: 0,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: on_message,
            arg: reports.cast(),
            rest: [0; _],
        };
        // SAFETY: the context is live, and `reports` is never freed.
        unsafe {
            api.check("start", (api.ucp_worker_create)(context, &params, &mut handle))?;
            api.check("start", (api.ucp_worker_set_am_recv_handler)(handle, &handler))?;
        }
        let (endpoints, requests) = Default::default();
        Ok(Self { api, context, handle, has_wakeups, reports, endpoints, requests, last_ticket: 0 })
    }

    /// Makes a call that starts an operation on an endpoint.
    #[inline(always)]
    fn start(
        &mut self,
        on: Endpoint,
        call: impl FnOnce(&Api, Handle) -> Started,
    ) -> Result<Ticket> {
        let started = enter(|| call(self.api, self.endpoints[on.0]));
        if (UCS_ERR_LAST.into()..=0).contains(&(started.addr() as isize)) {
            return self.api.check("reach it", started.addr() as Status).map(|()| Ticket::COMPLETE);
        }
        self.last_ticket += 1;
        self.requests.insert(Ticket(self.last_ticket), started);
        Ok(Ticket(self.last_ticket))
    }
}

impl Worker for UcpWorker {
    fn address(&mut self) -> Result<Vec<u8>> {
        let (api, mut start, mut len) = (self.api, null_mut(), 0);
        // SAFETY: on success UCX lends that many bytes until they are released.
        enter(|| unsafe {
            api.check(
                "give an address",
                (api.ucp_worker_get_address)(self.handle, &mut start, &mut len),
            )?;
            let address = std::slice::from_raw_parts(start, len).into();
            (api.ucp_worker_release_address)(self.handle, start);
            Ok(address)
        })
    }

    unsafe fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let params = EpParams {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ErrHandler { cb: on_failure, arg: self.reports.cast() },
            rest: [0; _],
        };
        check_descriptors()?;
        let mut endpoint = null_mut();
        // SAFETY: the caller's promise.
        let status =
            enter(|| unsafe { (self.api.ucp_ep_create)(self.handle, &params, &mut endpoint) });
        self.api.check("connect", status)?;
        self.endpoints.push(endpoint);
        Ok(Endpoint(self.endpoints.len() - 1))
    }

    unsafe fn register(&mut self, bytes: Bytes<Write>, _: Reach) -> Result<Registration> {
        const ACTION: &str = "register memory";
        let (Self { api, context, .. }, address) = (&*self, bytes.start().expose_provenance());
        let field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
        let params =
            MemMapParams { field_mask, address: bytes.start(), length: bytes.len(), rest: [0; _] };
        let (mut memory, mut start, mut len) = (null_mut(), null_mut(), 0);
        // SAFETY: the caller's promise. On success UCX lends the key's bytes until they are released.
        enter(|| unsafe {
            api.check(ACTION, (api.ucp_mem_map)(*context, &params, &mut memory))?;
            api.check(ACTION, (api.ucp_rkey_pack)(*context, memory, &mut start, &mut len))?;
            let packed_key = std::slice::from_raw_parts(start, len).into();
            (api.ucp_rkey_buffer_release)(start);
            let local_key = LocalKey(memory.expose_provenance());
            Ok(Registration {
                packed_key,
                base: address as u64,
                local_key,
                addresses: address..address + bytes.len(),
            })
        })
    }

    unsafe fn deregister(&mut self, Registration { local_key, addresses, .. }: Registration) {
        // SAFETY: the caller's promise. The second call unmaps nothing. It tells UCX's cache of registrations to
        // drop the pages, which it would otherwise keep pinned.
        enter(|| unsafe {
            (self.api.ucp_mem_unmap)(self.context, with_exposed_provenance_mut(local_key.0));
            (self.api.ucm_vm_munmap)(with_exposed_provenance_mut(addresses.start), addresses.len());
        });
    }

    unsafe fn send(&mut self, to: Endpoint, message: &[u8]) -> Result<Ticket> {
        const EAGER: RequestParam = RequestParam {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_AM_SEND_FLAG_EAGER,
            ..PLAIN
        };
        // SAFETY: the caller's promise.
        self.start(to, |api, to| unsafe {
            (api.ucp_am_send_nbx)(to, 0, null(), 0, message.as_ptr(), message.len(), &EAGER)
        })
    }

    unsafe fn put(
        &mut self,
        (to, RemoteAddress { address, key }): (Endpoint, RemoteAddress),
        source: Bytes<Read>,
        local: Option<LocalKey>,
    ) -> Result<Ticket> {
        let key = with_exposed_provenance_mut(key.0);
        // SAFETY: the caller's promise.
        self.start(to, |api, to| unsafe {
            (api.ucp_put_nbx)(to, source.start(), source.len(), address, key, &with_key(local))
        })
    }

    unsafe fn get(
        &mut self,
        (from, RemoteAddress { address, key }): (Endpoint, RemoteAddress),
        dest: Bytes<Write>,
        local: Option<LocalKey>,
    ) -> Result<Ticket> {
        let key = with_exposed_provenance_mut(key.0);
        // SAFETY: the caller's promise.
        self.start(from, |api, from| unsafe {
            (api.ucp_get_nbx)(from, dest.start(), dest.len(), address, key, &with_key(local))
        })
    }

    fn flush(&mut self, endpoint: Endpoint) -> Result<Ticket> {
        // SAFETY: endpoints are never closed.
        self.start(endpoint, |api, endpoint| unsafe { (api.ucp_ep_flush_nbx)(endpoint, &PLAIN) })
    }

    fn test(&mut self, ticket: Ticket) -> Result<bool> {
        let Some(&request) = self.requests.get(&ticket) else { return Ok(true) };
        // SAFETY: a request is live for as long as it is in the map.
        let status = unsafe { (self.api.ucp_request_check_status)(request) };
        if status == UCS_INPROGRESS {
            return Ok(false);
        }
        self.requests.remove(&ticket);
        // SAFETY: as above.
        unsafe { (self.api.ucp_request_free)(request) };
        self.api.check("reach it", status).map(|()| true)
    }

    unsafe fn unpack_key(&mut self, endpoint: Endpoint, packed: &[u8]) -> Result<RemoteKey> {
        let (endpoint, mut key) = (self.endpoints[endpoint.0], null_mut());
        // SAFETY: the caller's promise.
        let status =
            enter(|| unsafe { (self.api.ucp_ep_rkey_unpack)(endpoint, packed.as_ptr(), &mut key) });
        self.api.check("use a key", status).map(|()| RemoteKey(key.expose_provenance()))
    }

    unsafe fn release_key(&mut self, key: RemoteKey) {
        // SAFETY: the caller's promise.
        enter(|| unsafe { (self.api.ucp_rkey_destroy)(with_exposed_provenance_mut(key.0)) });
    }

    fn progress(&mut self, events: &mut Vec<WorkerEvent>) -> Result<bool> {
        // SAFETY: the worker is ours.
        let has_moved = enter(|| unsafe { (self.api.ucp_worker_progress)(self.handle) }) != 0;
        // SAFETY: no callback runs outside a call on the worker.
        let reports = unsafe { &mut *self.reports };
        events.append(&mut reports.messages);
        for (failed, status) in reports.failures.drain(..) {
            let index = self.endpoints.iter().position(|&endpoint| endpoint == failed);
            events.extend(
                index.map(|index| WorkerEvent::Lost(Endpoint(index), self.api.explain(status))),
            );
        }
        if hooks::has_run_out() {
            check_descriptors()?;
        }
        Ok(has_moved || !events.is_empty())
    }

    fn descriptor(&mut self) -> Result<Option<BorrowedFd<'static>>> {
        let mut fd = -1;
        // SAFETY: the descriptor stays open as long as the worker, which is never destroyed.
        unsafe {
            self.api
                .check("give a descriptor", (self.api.ucp_worker_get_efd)(self.handle, &mut fd))?;
            Ok(self.has_wakeups.then(|| BorrowedFd::borrow_raw(fd)))
        }
    }

    fn arm(&mut self) -> bool {
        // SAFETY: the worker is ours.
        enter(|| unsafe { (self.api.ucp_worker_arm)(self.handle) }) == UCS_OK
    }
}
