//! The UCX back end: one UCP context for the process, and its settings.
//!
//! UCX's atomics are not used, because a network card's are not atomic with the CPU's. Its fence is not
//! used either, because it may flush the whole worker. The context, its workers and their endpoints
//! last as long as the process.

mod api;
mod hooks;
mod worker;

use super::{Abilities, Registration, Transport, Worker};
use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Write};
use crate::limits::{MAX_PRIVATE_WORKERS, MAX_STREAMS};
use crate::os::cancellation::Uncancellable;
use crate::os::stack::with_enough_stack;
use crate::os::threads::starting_library;
use crate::os::{descriptor, imports, stdio};
use api::*;
use hooks::check_descriptors;
use std::ffi::{CStr, c_char, c_int, c_uint};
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

/// Makes a call of UCX. Such calls need a large stack, and make system calls in which a thread must
/// not be cancelled.
#[inline(always)]
fn enter<T>(call: impl FnOnce() -> T) -> T {
    let _uncancellable = Uncancellable::begin();
    with_enough_stack(call)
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
/// that it has discarded; a real one also reaches the endpoint's error handler, which knows the PE. And UCX warns of the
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

/// A UCP context.
#[derive(Clone, Copy)]
pub struct Ucx {
    api: &'static Api,
    context: Handle,
}

// SAFETY: the context is made with `mt_workers_shared`, so UCX locks it.
unsafe impl Send for Ucx {}
// SAFETY: as above.
unsafe impl Sync for Ucx {}

impl Ucx {
    /// Starts UCX for a job of `pes`. It uses every device that its variables allow, or only TCP over
    /// loopback if the job `is_loopback`.
    pub fn open(pes: usize, is_loopback: bool) -> Result<Self> {
        // Over TCP each stream may need two sockets for each peer, and each worker a few descriptors of
        // its own. UCX takes no descriptor from a million up.
        let needed = 2 * (1 + MAX_STREAMS + MAX_PRIVATE_WORKERS) * pes + 16 * MAX_PRIVATE_WORKERS;
        descriptor::allow((descriptor::limits().0 + needed as u64).min(1_000_000));
        starting_library(|| enter(|| Self::start(is_loopback)))
    }

    fn start(is_loopback: bool) -> Result<Self> {
        let api = Api::get()?;
        // SAFETY: the address is the one that the loader gives for `__tls_get_addr`.
        unsafe { hooks::install(api.tls_get_addr()) };
        let (mut config, mut context) = (null_mut(), null_mut());
        let params = Params {
            field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features: UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
            unused: [0; _],
            mt_workers_shared: 1,
            rest: [0; _],
        };
        static FILTER: std::sync::Once = std::sync::Once::new();
        if std::env::var_os("UCX_LOG_LEVEL").is_none() {
            // SAFETY: the handler reads only its third argument, and this library is never unloaded.
            FILTER.call_once(|| unsafe { (api.ucs_log_push_handler)(on_log) });
        }
        // SAFETY: each call gets what the one before has made.
        unsafe {
            api.check("start", (api.ucp_config_read)(null(), null(), &mut config))?;
            if is_loopback {
                for (name, value) in [(c"TLS", c"tcp"), (c"NET_DEVICES", c"lo")] {
                    api.check(
                        "start",
                        (api.ucp_config_modify)(config, name.as_ptr(), value.as_ptr()),
                    )?;
                }
            }
            for name in segment_settings() {
                (api.ucp_config_modify)(config, name.as_ptr(), c"64k".as_ptr());
            }
            let status =
                (api.ucp_init_version)(VERSION[0], VERSION[1], &params, config, &mut context);
            (api.ucp_config_release)(config);
            api.check("start", status)?;
        }
        Ok(Self { api, context })
    }
}

impl Api {
    /// Turns a status into a result. `action` completes "UCX cannot ...".
    fn check(&self, action: &'static str, status: Status) -> Result<()> {
        if status == UCS_OK {
            return Ok(());
        }
        check_descriptors()?;
        Err(Error::Ucx { action, cause: self.explain(status) })
    }
}

impl Transport for Ucx {
    fn abilities(&self) -> Abilities {
        // A full batch and one more record fit one TCP segment of 64 KiB.
        Abilities {
            eager_limit: 16 << 10,
            batch_size: 30 << 10,
            completes_puts_remotely: false,
            allows_threads: true,
        }
    }

    fn new_worker(&self) -> Result<Box<dyn Worker>> {
        Ok(Box::new(starting_library(|| enter(|| worker::UcpWorker::new(*self)))?))
    }

    unsafe fn register(&self, bytes: Bytes<Write>) -> Result<Registration> {
        const ACTION: &str = "register memory (see `ulimit -l`)";
        let Self { api, context } = *self;
        let field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
        let params =
            MemMapParams { field_mask, address: bytes.start(), length: bytes.len(), rest: [0; _] };
        let (mut memory, mut start, mut len) = (null_mut(), null_mut(), 0);
        // SAFETY: the caller's promise. On success UCX lends the key's bytes until they are released.
        enter(|| unsafe {
            api.check(ACTION, (api.ucp_mem_map)(context, &params, &mut memory))?;
            api.check(ACTION, (api.ucp_rkey_pack)(context, memory, &mut start, &mut len))?;
            let packed_key = std::slice::from_raw_parts(start, len).into();
            (api.ucp_rkey_buffer_release)(start);
            Ok(Registration { packed_key, handle: memory.expose_provenance() })
        })
    }

    unsafe fn deregister(&self, registration: Registration) {
        let memory = std::ptr::with_exposed_provenance_mut(registration.handle);
        // SAFETY: the caller's promise.
        enter(|| unsafe { (self.api.ucp_mem_unmap)(self.context, memory) });
    }

    fn check_health(&self) -> Result<()> {
        check_descriptors()
    }

    /// A level that the user has set stays.
    fn set_silent(&self, is_silent: bool) {
        if std::env::var_os("UCX_LOG_LEVEL").is_none() {
            let level = if is_silent { c"fatal" } else { c"warn" };
            // SAFETY: it only reads the strings.
            unsafe { (self.api.ucs_global_opts_set_value)(c"LOG_LEVEL".as_ptr(), level.as_ptr()) };
        }
    }
}
