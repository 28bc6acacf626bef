//! The UCX back end: one UCP context for the process, and its settings.
//!
//! UCX's atomics are not used, because a network card's are not atomic with the CPU's. Its fence is not
//! used either, because it may flush the whole worker. The context, its workers and their endpoints
//! last as long as the process.

mod api;
mod settings;
mod worker;

use super::hooks::{self, check_descriptors, enter};
use super::pinning::blame_pinning;
use super::{Abilities, PutCompletion, Transport, Worker};
use crate::bootstrap::JobShape;
use crate::error::{Error, Result, cannot};
use crate::os::stdio;
use crate::os::threads::starting_library;
use api::*;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr::{null, null_mut};

/// Ends the process when UCX cannot go on, and drops two messages. When two PEs connect to each other at once, UCX 1.13 may report an error on the socket
/// that it has discarded; a real one also reaches the endpoint's error handler, which knows the PE. And UCX warns of the
/// [settings](settings::settings) that it has no use for.
unsafe extern "C" fn on_log(_: *const c_char, _: c_uint, function: *const c_char) -> c_int {
    // UCX may abort after it has lost a descriptor or failed to get one, and would not say why.
    if let Err(error) = check_descriptors() {
        stdio::say(format_args!("farside: network: {error}"));
        stdio::flush_and_exit(1);
    }
    // SAFETY: UCX gives the name of one of its functions.
    let function = unsafe { CStr::from_ptr(function) };
    // UCX would retry for ever.
    if function == c"ucs_mpool_grow" {
        let error = Error::Transport {
            library: "UCX",
            action: "allocate buffers",
            cause: "no memory".into(),
        };
        stdio::say(format_args!("farside: network: {}", blame_pinning(error)));
        stdio::flush_and_exit(1);
    }
    (![c"uct_tcp_ep_handle_io_err", c"ucp_warn_unused_uct_config"].contains(&function)).into()
}

/// A UCP context.
pub struct Ucx {
    api: &'static Api,
    context: Handle,
    /// The transports and devices that it may use, such as `rc_verbs` and `mlx5_0:1`.
    resources: Vec<(String, String)>,
    abilities: Abilities,
}

// SAFETY: the context is made with `mt_workers_shared`, so UCX locks it.
unsafe impl Send for Ucx {}
// SAFETY: as above.
unsafe impl Sync for Ucx {}

/// Whether a transport's puts and gets are served by the NIC. `srd` is that of EFA.
fn is_rdma(transport: &str) -> bool {
    ["rc_", "dc_", "gga_", "srd", "ugni_rdma"].iter().any(|prefix| transport.starts_with(prefix))
}

/// The resources in what `ucp_context_print_info` has printed, apart from those that only set connections up. UCX 1.13
/// has no other way to list them.
fn resources_in(text: &str) -> Vec<(String, String)> {
    let resource = |line: &str| {
        let (flags, name) =
            line.split_once(" resource ")?.1.split_once(" flags ")?.1.split_once(' ')?;
        let (transport, device) = name.split_once('/').filter(|_| !flags.contains('a'))?;
        Some((transport.into(), device.into()))
    };
    text.lines().filter_map(resource).collect()
}

impl Ucx {
    /// Starts UCX. It uses every device that its variables allow, or only TCP over loopback if the job
    /// `is_loopback`. `nics` is the number of RDMA cards in this machine.
    pub fn open(job: JobShape, is_loopback: bool, nics: usize) -> Result<Self> {
        let start = |for_gpus: &[&str]| {
            let (api, context) =
                starting_library(|| enter(|| Self::start(job, is_loopback, for_gpus)))?;
            Ok::<_, Error>((api, context, resources_in(&api.context_info(context)?)))
        };
        let (api, mut context, mut resources) = start(&[])?;
        // UCX 1.13 warns if it is told to leave out a transport that it does not have. So we look first.
        let for_gpus: Vec<_> = resources
            .iter()
            .map(|(transport, _)| &**transport)
            .filter(|name| settings::is_for_gpus(name))
            .collect();
        if !for_gpus.is_empty() {
            // SAFETY: the context has no worker yet, and is not used again.
            enter(|| unsafe { (api.ucp_cleanup)(context) });
            (_, context, resources) = start(&for_gpus)?;
        }
        let is_rdma = resources.iter().any(|(transport, _)| is_rdma(transport));
        // A full batch and one more record fit one TCP segment of 64 KiB.
        let abilities = Abilities {
            is_rdma,
            eager_limit: 16 << 10,
            batch_size: 30 << 10,
            max_message: usize::MAX,
            put_completion: if is_rdma && nics > 1 {
                PutCompletion::FlushAndGet
            } else {
                PutCompletion::Flush
            },
            allows_threads: true,
        };
        Ok(Self { api, context, resources, abilities })
    }

    fn start(
        job: JobShape,
        is_loopback: bool,
        for_gpus: &[&str],
    ) -> Result<(&'static Api, Handle)> {
        let api = Api::get()?;
        hooks::install(NAME, &["libucs", "libuct", "libucp"]);
        let (mut config, mut context) = (null_mut(), null_mut());
        let params = Params {
            field_mask: UCP_PARAM_FIELD_FEATURES
                | UCP_PARAM_FIELD_MT_WORKERS_SHARED
                | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS
                | UCP_PARAM_FIELD_ESTIMATED_NUM_PPN,
            features: UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
            unused: [0; _],
            mt_workers_shared: 1,
            // From these UCX decides when to change to its scalable transport, DC.
            estimated_num_eps: job.locality.world().size(),
            estimated_num_ppn: job.machine_pes,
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
            let mut minor = 0;
            (api.ucp_get_version)(&mut 0, &mut minor, &mut 0);
            for (name, value) in settings::settings(minor, is_loopback, for_gpus) {
                let status = (api.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
                // These two decide where the job listens. A release may refuse another because it has no such setting.
                if [c"TLS", c"NET_DEVICES"].contains(&name) {
                    api.check("start", status)?;
                }
            }
            let status =
                (api.ucp_init_version)(VERSION[0], VERSION[1], &params, config, &mut context);
            (api.ucp_config_release)(config);
            api.check("start", status)?;
        }
        Ok((api, context))
    }
}

impl Api {
    /// Turns a status into a result. `action` completes "UCX cannot ...".
    fn check(&self, action: &'static str, status: Status) -> Result<()> {
        if status == UCS_OK {
            return Ok(());
        }
        check_descriptors()?;
        Err(Error::Transport { library: "UCX", action, cause: self.explain(status) })
    }

    fn context_info(&self, context: Handle) -> Result<String> {
        let (mut start, mut len) = (null_mut(), 0);
        // SAFETY: the context is live. Closing the stream leaves `len` bytes from `malloc` at `start`.
        enter(|| unsafe {
            let stream = libc::open_memstream(&mut start, &mut len);
            if stream.is_null() {
                return Err(cannot("list UCX's devices")(std::io::Error::last_os_error()));
            }
            (self.ucp_context_print_info)(context, stream);
            libc::fclose(stream);
            let text =
                String::from_utf8_lossy(std::slice::from_raw_parts(start.cast(), len)).into();
            libc::free(start.cast());
            Ok(text)
        })
    }
}

impl Transport for Ucx {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn kind(&self) -> String {
        "UCX".into()
    }

    fn describe(&self) -> String {
        let used = |transport: &str| {
            if self.abilities.is_rdma { is_rdma(transport) } else { transport != "self" }
        };
        let resources = self.resources.iter().filter(|(transport, _)| used(transport));
        let names: Vec<_> =
            resources.map(|(transport, device)| format!("{transport} on {device}")).collect();
        format!("UCX {}, with {}", self.api.version(), names.join(", "))
    }

    fn new_worker(&self) -> Result<Box<dyn Worker>> {
        // EFA's transport never makes the descriptor readable.
        let has_wakeups = !self.resources.iter().any(|(transport, _)| transport == "srd");
        let new = || worker::UcpWorker::new(self.api, self.context, has_wakeups);
        Ok(Box::new(starting_library(|| enter(new))?))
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
