//! The libfabric back end: choosing a provider and a NIC.
//!
//! It asks for reliable datagram endpoints with messages and RMA, and accepts every mode that `cxi`, `efa`, `verbs` and
//! `tcp` require. It asks for no order, no fence and no atomics. A put completes once it is visible at its target.

mod api;
mod domain;
mod worker;

use super::hooks::{self, check_descriptors, enter};
use super::{Abilities, PutCompletion, Transport, Worker};
use crate::bootstrap::JobShape;
use crate::config::value_of;
use crate::error::{Error, Result};
use crate::os::threads::starting_library;
use crate::topology::nics::{self, Nic};
use api::*;
use std::ffi::{CStr, c_char};
use std::net::Ipv4Addr;
use std::ptr::{null, null_mut};

/// The providers whose NICs serve puts and gets, from the most wanted. Any other is used only if `FI_PROVIDER` leaves no
/// `tcp`.
const RDMA_PROVIDERS: [&str; 3] = ["cxi", "efa", "verbs"];

/// A flag of `fi_mr_reg` that only the `verbs` provider defines. Without it, that provider's cache keeps memory pinned after
/// its registration has been closed.
const VERBS_NO_CACHE: u64 = 1 << 60;

/// One provider on one NIC or interface, as `fi_getinfo` has described it. The description is never freed.
#[derive(Clone, Copy)]
struct Offer(*mut Info);

impl Offer {
    fn info(&self) -> &Info {
        // SAFETY: it came from `fi_getinfo`, and libfabric only reads it.
        unsafe { &*self.0 }
    }

    fn text(&self, field: unsafe fn(&Info) -> *const c_char) -> &str {
        // SAFETY: `fi_getinfo` fills in all attributes, and a name is null or a C string.
        unsafe {
            field(self.info())
                .as_ref()
                .and_then(|text| CStr::from_ptr(text).to_str().ok())
                .unwrap_or("")
        }
    }

    /// The provider's name, such as `verbs;ofi_rxm`.
    fn provider(&self) -> &str {
        // SAFETY: see `text`.
        self.text(|info| unsafe { (*info.fabric_attr).prov_name })
    }

    /// The name of the NIC or interface, such as `cxi0` or `rdmap0s6-rdm`.
    fn device(&self) -> &str {
        // SAFETY: see `text`.
        self.text(|info| unsafe { (*info.domain_attr).name })
    }

    fn core_provider(&self) -> &str {
        self.provider().split(';').next().unwrap_or_default()
    }

    fn is_rdma(&self) -> bool {
        RDMA_PROVIDERS.contains(&self.core_provider())
    }

    fn is_loopback(&self) -> bool {
        let Info { addr_format, src_addr, .. } = *self.info();
        // SAFETY: the address is null or has that format.
        let address = unsafe { src_addr.cast::<libc::sockaddr_in>().as_ref() }
            .filter(|_| addr_format == FI_SOCKADDR_IN);
        address.is_some_and(|address| {
            Ipv4Addr::from(u32::from_be(address.sin_addr.s_addr)).is_loopback()
        })
    }

    /// Lower is better. `ofi_rxd` emulates RMA over datagrams, and `efa-direct` lacks the protocols with which
    /// `efa` retries and resizes. From 1.18 on, `tcp` needs no `ofi_rxm` above it.
    fn rank(&self) -> (usize, bool) {
        let position =
            RDMA_PROVIDERS.iter().chain(&["tcp"]).position(|&name| name == self.core_provider());
        // SAFETY: see `text`.
        let is_direct = self.text(|info| unsafe { (*info.fabric_attr).name }) == "efa-direct";
        (
            position.filter(|_| !self.provider().ends_with("ofi_rxd")).unwrap_or(usize::MAX),
            is_direct || self.provider().contains(';'),
        )
    }
}

/// A provider of libfabric, on one NIC.
pub struct Ofi {
    api: &'static Api,
    offer: Offer,
    abilities: Abilities,
    pes: usize,
}

// SAFETY: nothing writes to the offer, and each worker opens a fabric and a domain of its own.
unsafe impl Send for Ofi {}
// SAFETY: as above.
unsafe impl Sync for Ofi {}

fn offers(api: &Api, is_virtual: bool) -> Result<Vec<Offer>> {
    let mut first = null_mut();
    // SAFETY: given null, `fi_dupinfo` allocates a description and all its attributes, filled with zeros.
    unsafe {
        let hints = (api.fi_dupinfo)(null()).as_mut().expect("there is memory");
        // Recent releases do not offer loopback to a caller that wants to reach other machines.
        hints.caps = FI_MSG | FI_RMA | if is_virtual { 0 } else { FI_REMOTE_COMM };
        hints.mode = FI_CONTEXT | FI_CONTEXT2;
        (*hints.ep_attr).kind = FI_EP_RDM;
        (*hints.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
        let domain = &mut *hints.domain_attr;
        (domain.threading, domain.data_progress) = (FI_THREAD_DOMAIN, FI_PROGRESS_MANUAL);
        (domain.resource_mgmt, domain.av_type) = (FI_RM_ENABLED, FI_AV_TABLE);
        domain.mr_mode =
            FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
        let status = (api.fi_getinfo)(api.interface(), null(), null(), 0, hints, &mut first);
        (api.fi_freeinfo)(hints);
        api.check(
            "find a provider with reliable messages and RMA (see FI_PROVIDER and `fi_info`)",
            status,
        )?;
    }
    let offer = |info: *mut Info| (!info.is_null()).then_some(Offer(info));
    Ok(std::iter::successors(offer(first), |last| offer(last.info().next)).collect())
}

impl Ofi {
    /// Starts libfabric on the best of the providers that its variables allow. If the nodes are virtual, it uses TCP
    /// on loopback, unless the variables name another provider or interface.
    pub fn open(job: JobShape, is_virtual: bool, nics: &[Nic]) -> Result<Self> {
        let (api, mut offers) = starting_library(|| {
            enter(|| {
                let api = Api::get()?;
                hooks::install(NAME, &["libfabric"]);
                Ok::<_, Error>((api, offers(api, is_virtual)?))
            })
        })?;
        if is_virtual && value_of("FI_PROVIDER").is_none() {
            offers.retain(|offer| offer.core_provider() == "tcp");
        }
        let wants_loopback = is_virtual && value_of("FI_TCP_IFACE").is_none();
        offers.retain(|offer| !wants_loopback || offer.is_rdma() || offer.is_loopback());
        let rank = |offer: &Offer| (offer.rank(), offer.is_loopback() && !wants_loopback);
        let best = offers.iter().map(rank).min();
        offers.retain(|offer| Some(rank(offer)) == best);
        // A NIC may have several offers, and libfabric lists the one that it prefers first.
        let offer_of = |nic: &Nic| {
            offers.iter().find(|offer| offer.device().split('-').next() == Some(&nic.name))
        };
        let usable: Vec<_> = nics.iter().filter(|nic| offer_of(nic).is_some()).collect();
        let nearest =
            nics::choose(&usable, job.locality.me().0).and_then(|index| offer_of(usable[index]));
        let cause = "it offers no tcp provider on that interface".into();
        let offer = *nearest.or(offers.first()).ok_or(Error::Transport {
            library: "libfabric",
            action: "use loopback",
            cause,
        })?;

        // RDMA providers copy a message of up to 8 KiB through their own buffers, and EFA sends it as one packet.
        let (eager_limit, batch_size, longest) = if offer.is_rdma() {
            (4 << 10, 6 << 10, 8 << 10)
        } else {
            (16 << 10, 30 << 10, 64 << 10)
        };
        let abilities = Abilities {
            is_rdma: offer.is_rdma(),
            eager_limit,
            batch_size,
            // SAFETY: `fi_getinfo` fills in all attributes.
            max_message: unsafe { (*offer.info().ep_attr).max_msg_size }.min(longest),
            put_completion: PutCompletion::Arrived,
            allows_threads: true,
        };
        Ok(Self { api, offer, abilities, pes: job.locality.world().size() })
    }
}

impl Transport for Ofi {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn kind(&self) -> String {
        format!("libfabric's {}", self.offer.provider())
    }

    fn describe(&self) -> String {
        let (version, offer) = (self.api.version(), &self.offer);
        format!(
            "libfabric {}.{}, with {} on {}",
            version >> 16,
            version & 0xffff,
            offer.provider(),
            offer.device()
        )
    }

    fn new_worker(&self) -> Result<Box<dyn Worker>> {
        let tuning = domain::Tuning {
            // A NIC's queue must not overflow. A queue in software grows.
            cq_size: if self.abilities.is_rdma { 0 } else { 256 },
            mr_flags: if self.offer.core_provider() == "verbs" { VERBS_NO_CACHE } else { 0 },
            // With this provider a descriptor was measured to add a fifth to a round trip.
            wants_descriptor: self.offer.provider() != "tcp;ofi_rxm",
        };
        // SAFETY: the offer came from this library.
        let open = || unsafe { domain::OpenDomain::new(self.api, self.offer.0, self.pes, tuning) };
        Ok(Box::new(starting_library(|| {
            enter(|| worker::OfiWorker::new(open()?, self.abilities))
        })?))
    }

    fn check_health(&self) -> Result<()> {
        check_descriptors()
    }
}
