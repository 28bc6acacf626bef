//! The part of libfabric's headers that Farside uses. It is loaded at run time.
//!
//! libfabric exports a few functions, and all others are calls through the tables of its objects. Later releases only
//! append to a struct, so each one here ends at the last field that we use, unless we allocate it.

use crate::error::{Error, Result};
use crate::os::library::{self, constants, functions};
use crate::transport::hooks::check_descriptors;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

pub const NAME: &CStr = c"libfabric.so.1";
/// The newest version of the interface that Farside asks for. Before 1.18, EFA emulates RMA by default.
const VERSION: u32 = 1 << 16 | 18;

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_COMPLETION: u64 = 1 << 24;
    FI_INJECT_COMPLETE: u64 = 1 << 26;
    FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_CONTEXT: u64 = 1 << 59;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_SOCKADDR_IN: u32 = 2;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_AV_TABLE: c_int = 2;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_EAGAIN: isize = 11;
    FI_EAVAIL: isize = 259;
}

pub type Pointer = *mut c_void;
/// A field or a function that Farside does not use.
type Unused = usize;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    src_addrlen: Unused,
    dest_addrlen: Unused,
    pub src_addr: Pointer,
    dest_addr: Unused,
    handle: Unused,
    pub tx_attr: *mut TxAttr,
    rx_attr: Unused,
    pub ep_attr: *mut EpAttr,
    pub domain_attr: *mut DomainAttr,
    pub fabric_attr: *mut FabricAttr,
}

#[repr(C)]
pub struct TxAttr {
    caps_and_mode: [Unused; 2],
    pub op_flags: u64,
    orders: [Unused; 2],
    pub inject_size: usize,
}

#[repr(C)]
pub struct EpAttr {
    pub kind: c_int,
    protocol: [u32; 2],
    pub max_msg_size: usize,
}

#[repr(C)]
pub struct DomainAttr {
    domain: Unused,
    pub name: *const c_char,
    pub threading: c_int,
    control_progress: c_int,
    pub data_progress: c_int,
    pub resource_mgmt: c_int,
    pub av_type: c_int,
    pub mr_mode: c_int,
}

#[repr(C)]
pub struct FabricAttr {
    fabric: Unused,
    pub name: *const c_char,
    pub prov_name: *const c_char,
}

#[repr(C)]
#[derive(Default)]
pub struct AvAttr {
    pub kind: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub rest: [Unused; 8],
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub rest: [Unused; 8],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CqEntry {
    pub op_context: Pointer,
    pub flags: u64,
    pub len: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct CqError {
    pub op_context: usize,
    unused: [Unused; 6],
    pub err: c_int,
    prov_errno: c_int,
    rest: [Unused; 8],
}

#[repr(C)]
pub struct Msg {
    pub msg_iov: *const libc::iovec,
    pub desc: *const Pointer,
    pub iov_count: usize,
    pub addr: u64,
    pub context: Pointer,
    pub data: u64,
}

#[repr(C)]
pub struct RmaIov {
    pub addr: u64,
    pub len: usize,
    pub key: u64,
}

#[repr(C)]
pub struct MsgRma {
    pub msg_iov: *const libc::iovec,
    pub desc: *const Pointer,
    pub iov_count: usize,
    pub addr: u64,
    pub rma_iov: *const RmaIov,
    pub rma_iov_count: usize,
    pub context: Pointer,
    pub data: u64,
}

/// The start of every object.
#[repr(C)]
pub struct Fid {
    class_and_context: [Unused; 2],
    pub ops: &'static FidOps,
}

#[repr(C)]
pub struct FidOps {
    size: Unused,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, c_int, Pointer) -> c_int,
}

/// An object with one table of its own.
#[repr(C)]
pub struct Object<Ops: 'static> {
    pub fid: Fid,
    pub ops: &'static Ops,
}

pub type Fabric = Object<FabricOps>;
pub type Av = Object<AvOps>;
pub type Cq = Object<CqOps>;

#[repr(C)]
pub struct FabricOps {
    size: Unused,
    pub domain: unsafe extern "C" fn(*mut Fabric, *mut Info, *mut *mut Domain, Pointer) -> c_int,
    unused: [Unused; 3],
    pub trywait: unsafe extern "C" fn(*mut Fabric, *const *mut Fid, c_int) -> c_int,
}

#[repr(C)]
pub struct Domain {
    fid: Fid,
    pub ops: &'static DomainOps,
    pub mr: &'static MrOps,
}

#[repr(C)]
pub struct DomainOps {
    size: Unused,
    pub av_open: unsafe extern "C" fn(*mut Domain, *mut AvAttr, *mut *mut Av, Pointer) -> c_int,
    pub cq_open: unsafe extern "C" fn(*mut Domain, *mut CqAttr, *mut *mut Cq, Pointer) -> c_int,
    pub endpoint: unsafe extern "C" fn(*mut Domain, *mut Info, *mut *mut Ep, Pointer) -> c_int,
}

#[repr(C)]
pub struct MrOps {
    size: Unused,
    /// The bytes, the access, an offset, the requested key and flags.
    pub reg: unsafe extern "C" fn(
        *mut Domain,
        *const u8,
        usize,
        u64,
        u64,
        u64,
        u64,
        *mut *mut Mr,
        Pointer,
    ) -> c_int,
}

#[repr(C)]
pub struct Mr {
    fid: Fid,
    pub mem_desc: Pointer,
    pub key: u64,
}

#[repr(C)]
pub struct AvOps {
    size: Unused,
    pub insert: unsafe extern "C" fn(*mut Av, *const u8, usize, *mut u64, u64, Pointer) -> c_int,
}

#[repr(C)]
pub struct CqOps {
    size: Unused,
    pub read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
    readfrom: Unused,
    pub readerr: unsafe extern "C" fn(*mut Cq, *mut CqError, u64) -> isize,
}

#[repr(C)]
pub struct Ep {
    fid: Fid,
    ops: Unused,
    pub cm: &'static CmOps,
    pub msg: &'static MsgOps,
    pub rma: &'static RmaOps,
}

#[repr(C)]
pub struct CmOps {
    unused: [Unused; 2],
    pub getname: unsafe extern "C" fn(*mut Ep, *mut u8, *mut usize) -> c_int,
}

#[repr(C)]
pub struct MsgOps {
    size: Unused,
    pub recv: unsafe extern "C" fn(*mut Ep, *mut u8, usize, Pointer, u64, Pointer) -> isize,
    unused: [Unused; 4],
    pub sendmsg: unsafe extern "C" fn(*mut Ep, *const Msg, u64) -> isize,
    pub inject: unsafe extern "C" fn(*mut Ep, *const u8, usize, u64) -> isize,
}

#[repr(C)]
pub struct RmaOps {
    unused: [Unused; 3],
    pub readmsg: unsafe extern "C" fn(*mut Ep, *const MsgRma, u64) -> isize,
    unused_too: [Unused; 2],
    pub writemsg: unsafe extern "C" fn(*mut Ep, *const MsgRma, u64) -> isize,
}

/// `fi_control`.
///
/// # Safety
/// `object` is live and starts with a [`Fid`], and `argument` suits the command.
pub unsafe fn control<T>(object: *mut T, command: c_int, argument: Pointer) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { ((*object.cast::<Fid>()).ops.control)(object.cast(), command, argument) }
}

/// `fi_ep_bind` and `fi_mr_bind`.
///
/// # Safety
/// Both are live and start with a [`Fid`].
pub unsafe fn bind<T, U>(object: *mut T, to: *mut U, flags: u64) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { ((*object.cast::<Fid>()).ops.bind)(object.cast(), to.cast(), flags) }
}

/// `fi_close`.
///
/// # Safety
/// `object` is live, starts with a [`Fid`], and is not used again.
pub unsafe fn close<T>(object: *mut T) {
    // SAFETY: the caller's promise.
    unsafe { ((*object.cast::<Fid>()).ops.close)(object.cast()) };
}

functions! {
    Api:
    fn fi_version() -> u32;
    fn fi_strerror(c_int) -> *const c_char;
    fn fi_dupinfo(*const Info) -> *mut Info [@ c"FABRIC_1.3"];
    fn fi_freeinfo(*mut Info) -> () [@ c"FABRIC_1.3"];
    fn fi_getinfo(u32, *const c_char, *const c_char, u64, *const Info, *mut *mut Info) -> c_int [@ c"FABRIC_1.3"];
    fn fi_fabric(*mut FabricAttr, *mut *mut Fabric, Pointer) -> c_int [@ c"FABRIC_1.1"];
}

impl Api {
    /// Loads libfabric, once.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<std::result::Result<Api, String>> = OnceLock::new();
        // SAFETY: the signatures are the header's, as a test checks.
        let api = API.get_or_init(|| unsafe { library::load(NAME, Self::find) });
        api.as_ref().map_err(|cause| Error::MissingLibrary {
            need: "this job needs libfabric 1.17 or later",
            packages: "Debian's libfabric1 or conda-forge's libfabric",
            cause: cause.clone(),
        })
    }

    /// The library's version, as `major << 16 | minor`.
    pub fn version(&self) -> u32 {
        // SAFETY: it has no requirement.
        unsafe { (self.fi_version)() }
    }

    /// The version of the interface to ask for.
    pub fn interface(&self) -> u32 {
        self.version().min(VERSION)
    }

    pub fn explain(&self, error: c_int) -> String {
        // SAFETY: it returns a C string, for any number.
        unsafe { CStr::from_ptr((self.fi_strerror)(error.abs())) }.to_string_lossy().into()
    }

    /// Turns a call's return value into a result. `action` completes "libfabric cannot ...".
    pub fn check(&self, action: &'static str, value: c_int) -> Result<()> {
        if value >= 0 {
            return Ok(());
        }
        check_descriptors()?;
        Err(Error::Transport { library: "libfabric", action, cause: self.explain(value) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::library::tests::{compiles, offsets};

    #[test]
    fn the_declarations_match_the_header() {
        let mut facts = offsets! {
            "struct fi_info" Info: next, caps, mode, addr_format, src_addr, tx_attr, ep_attr, domain_attr, fabric_attr;
            "struct fi_tx_attr" TxAttr: op_flags, inject_size;
            "struct fi_ep_attr" EpAttr: kind as "type", max_msg_size;
            "struct fi_domain_attr" DomainAttr: name, threading, data_progress, resource_mgmt, av_type, mr_mode;
            "struct fi_fabric_attr" FabricAttr: name, prov_name;
            "struct fi_av_attr" AvAttr: kind as "type", count;
            "struct fi_cq_attr" CqAttr: size, format, wait_obj;
            "struct fi_cq_msg_entry" CqEntry: op_context, flags, len;
            "struct fi_cq_err_entry" CqError: op_context, err;
            "struct fi_msg" Msg: msg_iov, desc, iov_count, addr, context, data;
            "struct fi_rma_iov" RmaIov: addr, len, key;
            "struct fi_msg_rma" MsgRma: msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count, context, data;
            "struct fid" Fid: ops;
            "struct fi_ops" FidOps: close, bind, control;
            "struct fid_fabric" Fabric: fid, ops;
            "struct fid_av" Av: ops;
            "struct fid_cq" Cq: ops;
            "struct fi_ops_fabric" FabricOps: domain, trywait;
            "struct fid_domain" Domain: ops, mr;
            "struct fi_ops_domain" DomainOps: av_open, cq_open, endpoint;
            "struct fi_ops_mr" MrOps: reg;
            "struct fid_mr" Mr: mem_desc, key;
            "struct fi_ops_av" AvOps: insert;
            "struct fi_ops_cq" CqOps: read, readerr;
            "struct fid_ep" Ep: cm, msg, rma;
            "struct fi_ops_cm" CmOps: getname;
            "struct fi_ops_msg" MsgOps: recv, sendmsg, inject;
            "struct fi_ops_rma" RmaOps: readmsg, writemsg;
        };
        facts.extend(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
        facts.push(format!("sizeof(struct fi_cq_msg_entry) == {}", size_of::<CqEntry>()));
        facts.push(format!("sizeof(struct fi_cq_err_entry) <= {}", size_of::<CqError>()));
        let flags = ["-include", "rdma/fi_cm.h", "-include", "rdma/fi_errno.h"];
        compiles("rdma/fi_rma.h", &flags, &facts, Api::CALLS);
    }
}
