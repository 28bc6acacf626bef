//! UCX, as much as the network needs: messages, puts and gets on one worker.
//!
//! UCX promises no order among any of these, and none is assumed. A finished put has only freed its
//! source: a flush of its endpoint says that it has arrived. Its atomics are not used, because a
//! network card's are not atomic with the CPU's.
//!
//! A worker lasts as long as its process, and so do its endpoints and keys.

mod api;
mod hooks;

pub use hooks::check_descriptors;

use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::limits::MAX_STREAMS;
use crate::os::cancellation::Uncancellable;
use crate::os::descriptor;
use crate::os::imports;
use crate::os::stack::with_room;
use crate::os::stdio;
use crate::os::threads::starting_library;
use api::*;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};

/// The version of UCX that would be used.
pub fn version() -> Result<String> {
    Api::get().map(Api::version)
}

/// Whether UCX's destructors will run before this library's, because UCX was loaded first.
pub fn is_taken_down_first() -> bool {
    let ours = is_taken_down_first as *const () as usize;
    imports::is_loaded_before("libucp.", ours)
}

/// A connection to one worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Endpoint(Handle);

/// The right to reach some memory through one endpoint.
#[derive(Clone, Copy)]
pub struct Key(Handle);

/// An operation that has been started, and perhaps has ended.
pub struct Operation(Started);

/// What [`Worker::progress`] has found.
pub enum Event {
    /// A message.
    Message(Vec<u8>),
    /// A connection has failed.
    Lost(Endpoint, String),
}

/// One process's end of the network.
pub struct Worker {
    api: &'static Api,
    context: Handle,
    handle: Handle,
    /// The callbacks add to it, which they do only within a call on the worker.
    events: *mut Vec<Event>,
}

// SAFETY: the worker is in UCX's serialized mode, in which threads may take turns.
unsafe impl Send for Worker {}
// SAFETY: these are used only through the worker.
unsafe impl Send for Endpoint {}
// SAFETY: as above.
unsafe impl Send for Key {}
// SAFETY: as above.
unsafe impl Send for Operation {}

/// Makes a call of UCX. Those need a large stack, and make system calls in which a thread must not be cancelled.
#[inline(always)]
fn enter<T>(call: impl FnOnce() -> T) -> T {
    let _uncancellable = Uncancellable::begin();
    with_room(call)
}

const PLAIN: RequestParam = RequestParam { op_attr_mask: 0, flags: 0, rest: [0; _] };

unsafe extern "C" fn on_message(
    events: *mut c_void,
    _: *const u8,
    _: usize,
    data: *const u8,
    len: usize,
    param: *const AmRecvParam,
) -> Status {
    // SAFETY: `events` is the worker's, and UCX gives `len` bytes unless it offers a rendezvous,
    // which no PE sends.
    unsafe {
        if len > 0 && (*param).recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV == 0 {
            (*events.cast::<Vec<Event>>())
                .push(Event::Message(std::slice::from_raw_parts(data, len).into()));
        }
    }
    UCS_OK
}

unsafe extern "C" fn on_failure(events: *mut c_void, endpoint: Handle, status: Status) {
    let cause = Api::get().map_or(String::new(), |api| api.explain(status));
    // SAFETY: `events` is the worker's.
    unsafe { (*events.cast::<Vec<Event>>()).push(Event::Lost(Endpoint(endpoint), cause)) };
}

/// The settings of TCP's segment sizes, unless the user has made any. By default UCX makes a system call
/// for each 8 KiB of a put. Old releases know only the short names, and new ones only the long.
fn segment_settings() -> &'static [&'static CStr] {
    let is_set = |name: &[u8]| name.starts_with(b"UCX_") && name.ends_with(b"X_SEG_SIZE");
    if std::env::vars_os().any(|(name, _)| is_set(name.as_encoded_bytes())) {
        return &[];
    }
    &[c"TX_SEG_SIZE", c"RX_SEG_SIZE", c"TCP_TX_SEG_SIZE", c"TCP_RX_SEG_SIZE"]
}

/// Drops two messages. When two PEs connect to each other at once, UCX 1.13 may report an error on the socket
/// that it has discarded; a real one also reaches [`on_failure`], which knows the PE. And UCX warns of the
/// [`segment_settings`] that it has no use for.
unsafe extern "C" fn on_log(_: *const c_char, _: c_uint, function: *const c_char) -> c_int {
    // UCX may abort after it has lost a descriptor or failed to get one, and would not say why.
    if let Err(error) = check_descriptors() {
        stdio::say(format_args!("farside: network: {error}"));
        stdio::flush_and_exit(1);
    }
    // SAFETY: UCX gives the name of one of its functions.
    let function = unsafe { CStr::from_ptr(function) };
    (![c"uct_tcp_ep_handle_io_err", c"ucp_warn_unused_uct_config"].contains(&function)).into()
}

impl Worker {
    /// Starts UCX for a job of `pes`, on every device that its variables allow, or else on TCP over loopback alone.
    pub fn new(pes: usize, is_loopback: bool) -> Result<Self> {
        // Over TCP each stream may need two sockets for each peer. UCX takes no descriptor from a million up.
        let needed = descriptor::limits().0 + (2 * (MAX_STREAMS + 1) * pes) as u64;
        descriptor::allow(needed.min(1_000_000));
        starting_library(|| enter(|| Self::start(is_loopback)))
    }

    fn start(is_loopback: bool) -> Result<Self> {
        let (api, events) = (Api::get()?, Box::into_raw(Box::default()));
        // SAFETY: the address is the one that the loader gives for `__tls_get_addr`.
        unsafe { hooks::install(api.tls_get_addr()) };
        let mut worker = Self { api, context: null_mut(), handle: null_mut(), events };
        let (mut config, mut context, mut handle) = (null_mut(), null_mut(), null_mut());
        let features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP;
        let params = Params { field_mask: UCP_PARAM_FIELD_FEATURES, features, rest: [0; _] };
        let worker_params = WorkerParams {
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
            arg: events.cast(),
            rest: [0; _],
        };
        static FILTER: std::sync::Once = std::sync::Once::new();
        if std::env::var_os("UCX_LOG_LEVEL").is_none() {
            // SAFETY: the handler reads only its third argument, and this library is never unloaded.
            FILTER.call_once(|| unsafe { (api.ucs_log_push_handler)(on_log) });
        }
        let check = |status| worker.check("start", status);
        // SAFETY: each call gets what the one before has made, and `events` is never freed.
        unsafe {
            check((api.ucp_config_read)(null(), null(), &mut config))?;
            for (name, value) in
                [(c"TLS", c"tcp"), (c"NET_DEVICES", c"lo")].iter().filter(|_| is_loopback)
            {
                check((api.ucp_config_modify)(config, name.as_ptr(), value.as_ptr()))?;
            }
            for name in segment_settings() {
                (api.ucp_config_modify)(config, name.as_ptr(), c"64k".as_ptr());
            }
            let status =
                (api.ucp_init_version)(VERSION[0], VERSION[1], &params, config, &mut context);
            (api.ucp_config_release)(config);
            check(status)?;
            check((api.ucp_worker_create)(context, &worker_params, &mut handle))?;
            check((api.ucp_worker_set_am_recv_handler)(handle, &handler))?;
        }
        (worker.context, worker.handle) = (context, handle);
        Ok(worker)
    }

    fn check(&self, action: &'static str, status: Status) -> Result<()> {
        if status == UCS_OK {
            Ok(())
        } else {
            check_descriptors()?;
            Err(Error::Ucx { action, cause: self.api.explain(status) })
        }
    }

    /// Turns UCX's messages off or on, unless the user has set their level.
    pub fn set_silent(&mut self, is_silent: bool) {
        if std::env::var_os("UCX_LOG_LEVEL").is_none() {
            let level = if is_silent { c"fatal" } else { c"warn" };
            // SAFETY: it only reads the strings.
            unsafe { (self.api.ucs_global_opts_set_value)(c"LOG_LEVEL".as_ptr(), level.as_ptr()) };
        }
    }

    /// What others need in order to connect.
    pub fn address(&mut self) -> Result<Vec<u8>> {
        let (mut start, mut len) = (null_mut(), 0);
        // SAFETY: on success UCX lends that many bytes until they are released.
        unsafe {
            self.check(
                "give an address",
                (self.api.ucp_worker_get_address)(self.handle, &mut start, &mut len),
            )?;
            let address = std::slice::from_raw_parts(start, len).into();
            (self.api.ucp_worker_release_address)(self.handle, start);
            Ok(address)
        }
    }

    /// Starts to connect.
    ///
    /// # Safety
    /// `address` came from [`Self::address`].
    pub unsafe fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let params = EpParams {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ErrHandler { cb: on_failure, arg: self.events.cast() },
            rest: [0; _],
        };
        check_descriptors()?;
        let mut endpoint = null_mut();
        // SAFETY: the caller's promise.
        let status =
            enter(|| unsafe { (self.api.ucp_ep_create)(self.handle, &params, &mut endpoint) });
        self.check("connect", status)?;
        Ok(Endpoint(endpoint))
    }

    /// Starts to send a message.
    ///
    /// # Safety
    /// Its bytes stay as they are until the operation has ended.
    pub unsafe fn send(&mut self, to: Endpoint, message: &[u8]) -> Operation {
        const EAGER: RequestParam = RequestParam {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_AM_SEND_FLAG_EAGER,
            ..PLAIN
        };
        // SAFETY: the caller's promise.
        Operation(enter(|| unsafe {
            (self.api.ucp_am_send_nbx)(to.0, 0, null(), 0, message.as_ptr(), message.len(), &EAGER)
        }))
    }

    /// Starts a put.
    ///
    /// # Safety
    /// `source` lasts until the operation has ended, and `key` is this endpoint's and covers the target.
    pub unsafe fn put(
        &mut self,
        to: Endpoint,
        address: u64,
        key: Key,
        source: Bytes<Read>,
    ) -> Operation {
        // SAFETY: the caller's promise.
        Operation(enter(|| unsafe {
            (self.api.ucp_put_nbx)(to.0, source.start(), source.len(), address, key.0, &PLAIN)
        }))
    }

    /// Starts a get.
    ///
    /// # Safety
    /// As for [`Self::put`].
    pub unsafe fn get(
        &mut self,
        from: Endpoint,
        address: u64,
        key: Key,
        dest: Bytes<Write>,
    ) -> Operation {
        // SAFETY: the caller's promise.
        Operation(enter(|| unsafe {
            (self.api.ucp_get_nbx)(from.0, dest.start(), dest.len(), address, key.0, &PLAIN)
        }))
    }

    /// Starts an operation that ends when the endpoint's earlier puts have arrived.
    pub fn flush(&mut self, endpoint: Endpoint) -> Operation {
        // SAFETY: endpoints are never closed.
        Operation(enter(|| unsafe { (self.api.ucp_ep_flush_nbx)(endpoint.0, &PLAIN) }))
    }

    /// How an operation has ended, if it has.
    pub fn outcome(&mut self, operation: &mut Operation) -> Option<Result<()>> {
        let status = match operation.0.addr() as isize {
            code @ ..=0 if code >= UCS_ERR_LAST.into() => code as Status,
            // SAFETY: it is a request, which is replaced by its status as it is freed.
            _ => unsafe {
                let status = Some((self.api.ucp_request_check_status)(operation.0));
                let status = status.filter(|&status| status != UCS_INPROGRESS)?;
                (self.api.ucp_request_free)(operation.0);
                operation.0 = std::ptr::without_provenance_mut(status as usize);
                status
            },
        };
        Some(self.check("reach it", status))
    }

    /// Lets peers put to and get from `bytes`, and returns their key in a form that can be sent.
    /// RDMA hardware pins the pages.
    ///
    /// # Safety
    /// The same pages stay mapped there for good.
    pub unsafe fn expose(&mut self, bytes: Bytes<Write>) -> Result<Vec<u8>> {
        const ACTION: &str = "register memory (see `ulimit -l`)";
        let field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
        let params =
            MemMapParams { field_mask, address: bytes.start(), length: bytes.len(), rest: [0; _] };
        let (mut memory, mut start, mut len) = (null_mut(), null_mut(), 0);
        // SAFETY: the caller's promise; on success UCX lends the key's bytes until they are released.
        unsafe {
            self.check(
                ACTION,
                enter(|| (self.api.ucp_mem_map)(self.context, &params, &mut memory)),
            )?;
            self.check(
                ACTION,
                (self.api.ucp_rkey_pack)(self.context, memory, &mut start, &mut len),
            )?;
            let key = std::slice::from_raw_parts(start, len).into();
            (self.api.ucp_rkey_buffer_release)(start);
            Ok(key)
        }
    }

    /// Readies a key for use on `endpoint`.
    ///
    /// # Safety
    /// `packed` came from [`Self::expose`] on the worker at its other end.
    pub unsafe fn unpack(&mut self, endpoint: Endpoint, packed: &[u8]) -> Result<Key> {
        let mut key = null_mut();
        // SAFETY: the caller's promise.
        let status = enter(|| unsafe {
            (self.api.ucp_ep_rkey_unpack)(endpoint.0, packed.as_ptr(), &mut key)
        });
        self.check("use a key", status)?;
        Ok(Key(key))
    }

    /// Moves everything on, adds what has happened to `events`, and returns whether anything did move.
    pub fn progress(&mut self, events: &mut Vec<Event>) -> Result<bool> {
        // SAFETY: the worker is ours, and no callback runs outside a call on it.
        let has_moved = unsafe {
            let has_moved = enter(|| (self.api.ucp_worker_progress)(self.handle)) != 0;
            events.append(&mut *self.events);
            has_moved
        };
        if hooks::has_run_out() {
            check_descriptors()?;
        }
        Ok(has_moved || !events.is_empty())
    }

    /// The descriptor that becomes readable when there is work, after [`Self::arm`].
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'static>> {
        let mut fd = -1;
        // SAFETY: the descriptor stays open as long as the worker, which is never destroyed.
        unsafe {
            self.check("give a descriptor", (self.api.ucp_worker_get_efd)(self.handle, &mut fd))?;
            Ok(BorrowedFd::borrow_raw(fd))
        }
    }

    /// Asks to be woken, unless there is work already. Returns whether it did.
    pub fn arm(&mut self) -> bool {
        // SAFETY: the worker is ours.
        enter(|| unsafe { (self.api.ucp_worker_arm)(self.handle) }) == UCS_OK
    }
}
