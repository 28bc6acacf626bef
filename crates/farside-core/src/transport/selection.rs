//! Choosing the back end.
//!
//! The choice starts from the machine's RDMA cards, so that a job loads only the library that it will use. Slingshot
//! and EFA get libfabric, and all else UCX. If that library is missing or cannot use the card, the other one is tried.

use super::ofi::Ofi;
use super::pinning::{self, blame_pinning};
use super::ucx::Ucx;
use super::{Transport, Worker};
use crate::bootstrap::JobShape;
use crate::config::{NetworkLibrary, value_of};
use crate::error::{Error, Result};
use crate::limits::MAX_PRIVATE_WORKERS;
use crate::os::{descriptor, imports, stdio};
use crate::pe::{Locality, Pe};
use crate::topology::nics::{self, Nic};
use crate::topology::numa::current_domain;
use std::sync::Arc;

/// The variables with which a user picks each library's devices.
const UCX_VARIABLES: [&str; 2] = ["UCX_NET_DEVICES", "UCX_TLS"];
const OFI_VARIABLES: [&str; 1] = ["FI_PROVIDER"];

/// Whether the destructors of a network's library will run before this library's, because it was loaded first.
pub fn is_taken_down_first() -> bool {
    let ours = is_taken_down_first as *const () as usize;
    ["libucp.", "libfabric."].iter().any(|prefix| imports::is_loaded_before(prefix, ours))
}

/// What the choice depends on.
struct Situation<'a> {
    /// `FARSIDE_TRANSPORT`.
    asked: Option<NetworkLibrary>,
    /// The cards that the job should use.
    nics: &'a [Nic],
    /// Whether a variable is set.
    is_set: &'a dyn Fn(&str) -> bool,
}

impl Situation<'_> {
    /// The variable with which the user has picked a library's devices.
    fn variable_of(&self, library: NetworkLibrary) -> Option<&'static str> {
        let names =
            if library == NetworkLibrary::Ucx { &UCX_VARIABLES[..] } else { &OFI_VARIABLES };
        names.iter().copied().find(|name| (self.is_set)(name))
    }

    /// Opens libraries until one suits. Returns that one, and why it was chosen.
    fn choose<T>(
        &self,
        open: impl Fn(NetworkLibrary) -> Result<T>,
        is_rdma: impl Fn(&T) -> bool,
    ) -> Result<(T, String)> {
        use NetworkLibrary::{Ofi, Ucx};
        let special = self.nics.iter().find(|nic| nic.needs_libfabric);
        let [first, second] = if self.asked.map_or(special.is_some(), |asked| asked == Ofi) {
            [Ofi, Ucx]
        } else {
            [Ucx, Ofi]
        };
        let (outcome, nic) = (open(first), special.or(self.nics.first()).map(|nic| &nic.name));
        if self.asked.is_some() {
            return Ok((outcome?, "FARSIDE_TRANSPORT asks for it".into()));
        }
        let is_missing = matches!(outcome, Err(Error::MissingLibrary { .. }));
        let reason = match (self.variable_of(first), nic) {
            (Some(variable), _) if !is_missing => {
                return Ok((outcome?, format!("{variable} picks its devices")));
            }
            (_, None) if !is_missing => {
                return Ok((outcome?, "there is no RDMA card to use".into()));
            }
            (_, Some(nic)) if outcome.as_ref().is_ok_and(&is_rdma) => {
                return Ok((outcome?, format!("it drives {nic}")));
            }
            (_, Some(nic)) if !is_missing => format!("the other library cannot drive {nic}"),
            _ => "the other library is not installed".into(),
        };
        match (outcome, open(second)) {
            (outcome, Ok(other)) if is_rdma(&other) || outcome.is_err() => Ok((other, reason)),
            (outcome, other) => {
                let cause = other.err().map(|error| format!(" ({error})")).unwrap_or_default();
                Ok((outcome?, format!("neither library can drive the card{cause}")))
            }
        }
    }
}

/// A back end that has been opened.
struct Choice {
    transport: Arc<dyn Transport>,
    reason: String,
    /// A card that the job should use, and does not.
    unused: Option<String>,
}

fn open(asked: Option<NetworkLibrary>, job: JobShape) -> Result<Choice> {
    let (pes, is_set) = (job.locality.world().size(), |name: &str| value_of(name).is_some());
    // Over TCP each worker may need two sockets for each peer, and a few descriptors of
    // its own. UCX takes no descriptor from a million up.
    let needed = 2 * (1 + MAX_PRIVATE_WORKERS) * pes + 16 * MAX_PRIVATE_WORKERS;
    descriptor::allow((descriptor::limits().0 + needed as u64).min(1_000_000));
    pinning::raise_limit();

    // Virtual nodes stay on loopback unless the user names a device or a provider.
    let (is_virtual, all) = (job.machine_pes == pes, nics::list("/sys".as_ref(), current_domain()));
    let open = |library| -> Result<Arc<dyn Transport>> {
        Ok(match library {
            NetworkLibrary::Ucx => {
                Arc::new(Ucx::open(job, is_virtual && !is_set("UCX_NET_DEVICES"), all.len())?)
            }
            NetworkLibrary::Ofi => Arc::new(Ofi::open(job, is_virtual, &all)?),
        })
    };
    let nics = if is_virtual { &[] } else { &all[..] };
    let (transport, reason) = Situation { asked, nics, is_set: &is_set }
        .choose(open, |transport| transport.abilities().is_rdma)
        .map_err(|error| if nics.is_empty() { error } else { blame_pinning(error) })?;
    let unused =
        nics.first().filter(|_| !transport.abilities().is_rdma).map(|nic| nic.name.clone());
    Ok(Choice { transport, reason, unused })
}

/// Opens the back end for a job, and makes its first worker. PE 0 warns if the job will not use a card that it has.
pub fn start(
    asked: Option<NetworkLibrary>,
    job: JobShape,
) -> Result<(Arc<dyn Transport>, Box<dyn Worker>)> {
    let Choice { transport, reason, unused } = open(asked, job)?;
    if let Some(nic) = unused.filter(|_| job.locality.me() == Pe(0)) {
        stdio::say(format_args!(
            "farside: warning: this job falls back to TCP, although the machine has the RDMA card {nic}. It uses {}, because {reason}",
            transport.describe()
        ));
    }
    let is_rdma = transport.abilities().is_rdma;
    let worker = transport
        .new_worker()
        .map_err(|error| if is_rdma { blame_pinning(error) } else { error })?;
    Ok((transport, worker))
}

/// Lines that say which back end a job on several machines would use, and why.
pub fn explain(asked: Option<NetworkLibrary>) -> Result<Vec<String>> {
    let job = JobShape { locality: Locality::new(Pe(0), 0..1, 2), machine_pes: 1 };
    let Choice { transport, reason, unused } = open(asked, job)?;
    let service = match unused {
        _ if transport.abilities().is_rdma => "RDMA: the NIC serves puts and gets".into(),
        Some(nic) => format!(
            "no RDMA, although the machine has {nic}: the target's CPU serves puts and gets"
        ),
        None => "no RDMA: the target's CPU serves puts and gets".into(),
    };
    Ok(vec![transport.describe(), format!("chosen because {reason}"), service])
}

#[test]
fn the_choice_is_the_fastest_network_unless_the_user_has_made_one() {
    use NetworkLibrary::{Ofi, Ucx};
    // For each library: whether it has RDMA here, or `None` if it is not installed.
    let (rdma, tcp) = (Some(true), Some(false));
    for (asked, card, variable, [ucx, ofi], expected) in [
        (None, "", "", [tcp, tcp], Some(Ucx)),
        (None, "", "", [None, tcp], Some(Ofi)),
        (None, "", "", [None, None], None),
        (None, "mlx5_0", "", [rdma, rdma], Some(Ucx)),
        (None, "mlx5_0", "", [tcp, rdma], Some(Ofi)),
        (None, "mlx5_0", "", [tcp, tcp], Some(Ucx)),
        (None, "mlx5_0", "UCX_TLS", [tcp, rdma], Some(Ucx)),
        (None, "cxi0", "", [rdma, rdma], Some(Ofi)),
        (None, "cxi0", "UCX_TLS", [tcp, rdma], Some(Ofi)),
        (None, "cxi0", "", [tcp, None], Some(Ucx)),
        (Some(Ofi), "mlx5_0", "", [rdma, tcp], Some(Ofi)),
        (Some(Ucx), "cxi0", "", [None, rdma], None),
    ] {
        let nic = Nic { name: card.into(), needs_libfabric: card == "cxi0", rate: 0, distance: 0 };
        let nics = Vec::from_iter((!card.is_empty()).then_some(nic));
        let missing = || Error::MissingLibrary { need: "", packages: "", cause: String::new() };
        let open =
            |library| Ok((library, if library == Ucx { ucx } else { ofi }.ok_or_else(missing)?));
        let chosen = Situation { asked, nics: &nics, is_set: &|name| name == variable }
            .choose(open, |opened| opened.1);
        assert_eq!(
            chosen.ok().map(|(opened, _)| opened.0),
            expected,
            "{asked:?} {card} {variable} {ucx:?} {ofi:?}"
        );
    }
}
