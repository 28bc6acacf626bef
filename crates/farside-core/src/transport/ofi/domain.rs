//! The libfabric objects of one worker: a fabric, a domain, an address vector, a completion queue and an endpoint.
//!
//! Each worker has a domain to itself, so under `FI_THREAD_DOMAIN` workers share no lock. The objects are never closed.

use super::api::*;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write};
use crate::transport::hooks::enter;
use crate::transport::{LocalKey, Reach, Registration};
use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, with_exposed_provenance_mut};

/// What depends on the provider.
pub struct Tuning {
    /// The size of the completion queue, or 0 for the provider's own.
    pub cq_size: usize,
    /// The flags of each registration.
    pub mr_flags: u64,
    /// Whether the completion queue should have a descriptor to sleep on.
    pub wants_descriptor: bool,
}

pub struct OpenDomain {
    pub api: &'static Api,
    fabric: *mut Fabric,
    domain: *mut Domain,
    av: *mut Av,
    pub cq: *mut Cq,
    pub ep: *mut Ep,
    pub inject_size: usize,
    pub descriptor: Option<BorrowedFd<'static>>,
    mr_mode: c_int,
    mr_flags: u64,
    /// The last key that was given to a provider that lets the caller choose keys.
    last_key: u64,
}

impl OpenDomain {
    /// # Safety
    /// `info` came from `fi_getinfo`.
    pub unsafe fn new(
        api: &'static Api,
        info: *mut Info,
        pes: usize,
        tuning: Tuning,
    ) -> Result<Self> {
        let (mut fabric, mut domain, mut av, mut cq, mut ep) =
            (null_mut(), null_mut(), null_mut(), null_mut(), null_mut());
        let mut av_attr = AvAttr { kind: FI_AV_TABLE, count: pes, ..AvAttr::default() };
        let cq_attr = |wait_obj| CqAttr {
            size: tuning.cq_size,
            format: FI_CQ_FORMAT_MSG,
            wait_obj,
            ..CqAttr::default()
        };
        let mut fd: c_int = -1;
        // SAFETY: each call gets what the ones before have made. The queue's descriptor stays open as long as the queue.
        unsafe {
            api.check(
                "open the fabric",
                (api.fi_fabric)((*info).fabric_attr, &mut fabric, null_mut()),
            )?;
            api.check(
                "open a domain",
                ((*fabric).ops.domain)(fabric, info, &mut domain, null_mut()),
            )?;
            let ops = (*domain).ops;
            api.check(
                "open an address vector",
                (ops.av_open)(domain, &mut av_attr, &mut av, null_mut()),
            )?;
            // Some providers, such as `efa`, may have no descriptor to sleep on.
            if !tuning.wants_descriptor
                || (ops.cq_open)(domain, &mut cq_attr(FI_WAIT_FD), &mut cq, null_mut()) < 0
            {
                api.check(
                    "open a completion queue",
                    (ops.cq_open)(domain, &mut cq_attr(FI_WAIT_NONE), &mut cq, null_mut()),
                )?;
            } else if control(cq, FI_GETWAIT, (&raw mut fd).cast()) < 0 {
                fd = -1;
            }
            api.check("open an endpoint", (ops.endpoint)(domain, info, &mut ep, null_mut()))?;
            api.check("bind an endpoint", bind(ep, av, 0))?;
            api.check("bind an endpoint", bind(ep, cq, FI_SEND | FI_RECV))?;
            api.check("enable an endpoint", control(ep, FI_ENABLE, null_mut()))?;
            let mr_mode = (*(*info).domain_attr).mr_mode;
            let inject_size = (*(*info).tx_attr).inject_size;
            let descriptor = (fd >= 0).then(|| BorrowedFd::borrow_raw(fd));
            Ok(Self {
                api,
                fabric,
                domain,
                av,
                cq,
                ep,
                inject_size,
                descriptor,
                mr_mode,
                mr_flags: tuning.mr_flags,
                last_key: 0,
            })
        }
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let (mut address, mut len) = (vec![0; 256], 256);
        // SAFETY: it writes `len` bytes at most.
        let status =
            enter(|| unsafe { ((*self.ep).cm.getname)(self.ep, address.as_mut_ptr(), &mut len) });
        address.truncate(len);
        self.api.check("give an address", status).map(|()| address)
    }

    /// Adds an address to the address vector, and returns its `fi_addr_t`.
    ///
    /// # Safety
    /// It starts with an address of this provider.
    pub unsafe fn insert(&mut self, address: &[u8]) -> Result<u64> {
        let mut inserted = FI_ADDR_UNSPEC;
        // SAFETY: the caller's promise.
        let count = enter(|| unsafe {
            ((*self.av).ops.insert)(self.av, address.as_ptr(), 1, &mut inserted, 0, null_mut())
        });
        self.api
            .check("use its address", if count == 0 { -libc::EINVAL } else { count })
            .map(|()| inserted)
    }

    /// # Safety
    /// As for `Worker::register`.
    pub unsafe fn register(&mut self, bytes: Bytes<Write>, reach: Reach) -> Result<Registration> {
        const ACTION: &str = "register memory";
        let remote = if reach == Reach::Remote { FI_REMOTE_READ | FI_REMOTE_WRITE } else { 0 };
        let (access, mut mr) = (FI_SEND | FI_RECV | FI_READ | FI_WRITE | remote, null_mut());
        self.last_key += 1;
        let (Self { api, domain, ep, mr_mode, mr_flags, last_key, .. }, start) =
            (&*self, bytes.start());
        // SAFETY: the caller's promise.
        enter(|| unsafe {
            api.check(
                ACTION,
                ((**domain).mr.reg)(
                    *domain,
                    start,
                    bytes.len(),
                    access,
                    0,
                    *last_key,
                    *mr_flags,
                    &mut mr,
                    null_mut(),
                ),
            )?;
            // `cxi` gives a registration its key only once that belongs to an endpoint.
            if mr_mode & FI_MR_ENDPOINT != 0 {
                let bound = api.check(ACTION, bind(mr, *ep, 0));
                bound
                    .and_then(|()| api.check(ACTION, control(mr, FI_ENABLE, null_mut())))
                    .inspect_err(|_| close(mr))?;
            }
            Ok(Registration {
                packed_key: (*mr).key.to_le_bytes().into(),
                base: if mr_mode & FI_MR_VIRT_ADDR != 0 { start.addr() as u64 } else { 0 },
                local_key: LocalKey(mr.expose_provenance()),
                addresses: start.addr()..start.addr() + bytes.len(),
            })
        })
    }

    /// # Safety
    /// As for `Worker::deregister`.
    pub unsafe fn deregister(&mut self, registration: Registration) {
        // SAFETY: the caller's promise.
        enter(|| unsafe { close(with_exposed_provenance_mut::<Mr>(registration.local_key.0)) });
    }

    /// Asks to be woken through the descriptor. Returns false if there is work to do first.
    pub fn arm(&mut self) -> bool {
        // SAFETY: the objects are live.
        enter(|| unsafe { ((*self.fabric).ops.trywait)(self.fabric, &self.cq.cast(), 1) }) == 0
    }
}

/// What libfabric wants to be given with a local buffer.
///
/// # Safety
/// The key is that of a live registration.
pub unsafe fn descriptor_of(key: Option<LocalKey>) -> Pointer {
    // SAFETY: the caller's promise.
    key.map_or(null_mut(), |key| unsafe { (*with_exposed_provenance_mut::<Mr>(key.0)).mem_desc })
}
