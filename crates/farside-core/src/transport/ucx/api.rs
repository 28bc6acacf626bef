//! The part of `ucp.h` that Farside uses. It is loaded at run time, and has not changed since 1.13.
//!
//! UCX reads only the fields that a mask names, so each struct names its fields up to the last that we set.

use crate::error::{Error, Result};
use crate::os::library;
use crate::os::library::{constants, functions};
use crate::os::sanitizer::has_thread_sanitizer;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

pub type Handle = *mut c_void;
pub type Status = i8;

/// A request, or null for success, or a small negative status.
pub type Started = *mut c_void;

pub const NAME: &CStr = c"libucp.so.0";
pub const VERSION: [c_uint; 2] = [1, 13];

constants! {
    UCS_OK: Status = 0;
    UCS_INPROGRESS: Status = 1;
    UCS_ERR_LAST: Status = -100;
    UCS_THREAD_MODE_SERIALIZED: c_int = 1;
    UCP_PARAM_FIELD_FEATURES: u64 = 1;
    UCP_PARAM_FIELD_MT_WORKERS_SHARED: u64 = 1 << 5;
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS: u64 = 1 << 6;
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN: u64 = 1 << 7;
    UCP_FEATURE_RMA: u64 = 1 << 1;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_FEATURE_AM: u64 = 1 << 6;
    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_int = 1;
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
    UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1;
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    UCP_AM_FLAG_WHOLE_MSG: u32 = 1;
    UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    UCP_OP_ATTR_FIELD_MEMH: u32 = 1 << 8;
}

/// Room for the fields that we leave out, in case a version copies the whole struct.
pub type Rest = [u64; 32];

#[repr(C)]
pub struct Params {
    pub field_mask: u64,
    pub features: u64,
    /// Four fields about requests and tags, which we do not set.
    pub unused: [u64; 4],
    pub mt_workers_shared: c_int,
    pub estimated_num_eps: usize,
    pub estimated_num_ppn: usize,
    pub rest: Rest,
}

#[repr(C)]
pub struct WorkerParams {
    pub field_mask: u64,
    pub thread_mode: c_int,
    pub rest: Rest,
}

#[repr(C)]
pub struct ErrHandler {
    pub cb: unsafe extern "C" fn(*mut c_void, Handle, Status),
    pub arg: *mut c_void,
}

#[repr(C)]
pub struct EpParams {
    pub field_mask: u64,
    pub address: *const u8,
    pub err_mode: c_int,
    pub err_handler: ErrHandler,
    pub rest: Rest,
}

#[repr(C)]
pub struct MemMapParams {
    pub field_mask: u64,
    pub address: *mut u8,
    pub length: usize,
    pub rest: Rest,
}

#[repr(C)]
pub struct AmRecvParam {
    pub recv_attr: u64,
}

#[repr(C)]
pub struct AmHandlerParam {
    pub field_mask: u64,
    pub id: c_uint,
    pub flags: u32,
    pub cb: unsafe extern "C" fn(
        *mut c_void,
        *const u8,
        usize,
        *const u8,
        usize,
        *const AmRecvParam,
    ) -> Status,
    pub arg: *mut c_void,
    pub rest: Rest,
}

#[repr(C)]
pub struct RequestParam {
    pub op_attr_mask: u32,
    pub flags: u32,
    /// Seven fields about callbacks, datatypes and receives, which we do not set.
    pub unused: [u64; 7],
    pub memh: Handle,
    pub rest: Rest,
}

/// It gets a message's file, line and function, and more that is of no use here. If it returns 0, the
/// message is dropped.
pub type LogHandler = unsafe extern "C" fn(*const c_char, c_uint, *const c_char) -> c_int;

functions! {
    Api:
    fn ucs_status_string(Status) -> *const c_char;
    fn ucs_global_opts_set_value(*const c_char, *const c_char) -> Status;
    fn ucs_log_push_handler(LogHandler) -> ();
    fn ucm_vm_munmap(*mut u8, usize) -> ();
    fn ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint) -> ();
    fn ucp_context_print_info(Handle, *mut libc::FILE) -> ();
    fn ucp_get_version_string() -> *const c_char;
    fn ucp_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
    fn ucp_config_modify(Handle, *const c_char, *const c_char) -> Status;
    fn ucp_config_release(Handle) -> ();
    fn ucp_init_version(c_uint, c_uint, *const Params, Handle, *mut Handle) -> Status;
    fn ucp_cleanup(Handle) -> ();
    fn ucp_worker_create(Handle, *const WorkerParams, *mut Handle) -> Status;
    fn ucp_worker_get_address(Handle, *mut *mut u8, *mut usize) -> Status;
    fn ucp_worker_release_address(Handle, *mut u8) -> ();
    fn ucp_worker_set_am_recv_handler(Handle, *const AmHandlerParam) -> Status;
    fn ucp_worker_progress(Handle) -> c_uint;
    fn ucp_worker_get_efd(Handle, *mut c_int) -> Status;
    fn ucp_worker_arm(Handle) -> Status;
    fn ucp_ep_create(Handle, *const EpParams, *mut Handle) -> Status;
    fn ucp_ep_flush_nbx(Handle, *const RequestParam) -> Started;
    fn ucp_am_send_nbx(Handle, c_uint, *const u8, usize, *const u8, usize, *const RequestParam) -> Started;
    fn ucp_put_nbx(Handle, *const u8, usize, u64, Handle, *const RequestParam) -> Started;
    fn ucp_get_nbx(Handle, *mut u8, usize, u64, Handle, *const RequestParam) -> Started;
    fn ucp_request_check_status(Handle) -> Status;
    fn ucp_request_free(Handle) -> ();
    fn ucp_mem_map(Handle, *const MemMapParams, *mut Handle) -> Status;
    fn ucp_mem_unmap(Handle, Handle) -> Status;
    fn ucp_rkey_destroy(Handle) -> ();
    fn ucp_rkey_pack(Handle, Handle, *mut *mut u8, *mut usize) -> Status;
    fn ucp_rkey_buffer_release(*mut u8) -> ();
    fn ucp_ep_rkey_unpack(Handle, *const u8, *mut Handle) -> Status;
}

impl Api {
    /// Loads UCX, once.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<std::result::Result<Api, String>> = OnceLock::new();
        let api = API.get_or_init(|| {
            // UCX's hook on `madvise` takes a lock as a thread exits, when ThreadSanitizer has dropped that thread's
            // state. UCX installs its hooks as it is loaded, and only this variable stops it.
            if has_thread_sanitizer() {
                // SAFETY: both are C strings. Start-up may change the environment, as PMIx's and MPI's also do.
                unsafe { libc::setenv(c"UCX_MEM_EVENTS".as_ptr(), c"no".as_ptr(), 0) };
            }
            // SAFETY: the signatures are the header's, as a test checks.
            unsafe { library::load(NAME, Self::find) }
        });
        api.as_ref().map_err(|cause| Error::MissingLibrary {
            need: "a job on several nodes needs UCX 1.13 or later",
            packages: "Debian's libucx0 or conda-forge's ucx",
            cause: cause.clone(),
        })
    }

    pub fn version(&self) -> String {
        // SAFETY: it returns a static string.
        unsafe { CStr::from_ptr((self.ucp_get_version_string)()) }.to_string_lossy().into()
    }

    pub fn explain(&self, status: Status) -> String {
        // SAFETY: it returns a C string, for any status.
        unsafe { CStr::from_ptr((self.ucs_status_string)(status)) }.to_string_lossy().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::library::tests::{compiles, offsets};

    #[test]
    fn the_declarations_match_the_header() {
        let mut facts = offsets! {
            "ucp_params_t" Params: field_mask, features, mt_workers_shared, estimated_num_eps, estimated_num_ppn;
            "ucp_worker_params_t" WorkerParams: field_mask, thread_mode;
            "ucp_err_handler_t" ErrHandler: cb, arg;
            "ucp_ep_params_t" EpParams: field_mask, address, err_mode, err_handler;
            "ucp_mem_map_params_t" MemMapParams: field_mask, address, length;
            "ucp_am_recv_param_t" AmRecvParam: recv_attr;
            "ucp_am_handler_param_t" AmHandlerParam: field_mask, id, flags, cb, arg;
            "ucp_request_param_t" RequestParam: op_attr_mask, flags, memh;
        };
        facts.extend(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
        facts.push("UCS_LOG_FUNC_RC_STOP == 0 && UCS_LOG_FUNC_RC_CONTINUE == 1".into());
        facts.push("sizeof(ucs_status_t) == 1".into());
        compiles(
            "ucp/api/ucp.h",
            &[
                "-include",
                "ucs/config/global_opts.h",
                "-include",
                "ucs/debug/log_def.h",
                "-include",
                "ucm/api/ucm.h",
            ],
            &facts,
            Api::CALLS,
        );
        assert!(Api::get().unwrap().version().starts_with("1."));
    }
}
