//! The id of a job whose processes no launcher has started. It says where the job's rendezvous server listens, and holds the secret that admits a PE.

use crate::error::{Error, Result, cannot};
use crate::kernel::hash::digest;
use bytemuck::{Pod, Zeroable};
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};

const MAGIC: [u8; 6] = *b"fsid01";

/// An id, in the form that programs pass round.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct UniqueId {
    magic: [u8; 6],
    port: [u8; 2],
    /// The server's [`machine`].
    machine: [u8; 8],
    /// The server says this first, so that a PE gives the secret to no other listener.
    pub(super) greeting: [u8; 16],
    pub(super) secret: [u8; 16],
    /// The machine's IPv4 addresses, and then zeros.
    addresses: [[u8; 4]; 20],
}

/// A number that is equal in the processes that can share a node: those with one kernel, one user, and the same namespaces for
/// sockets and for process ids.
pub fn machine() -> u64 {
    let namespaces =
        ["net", "pid"].map(|kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).ok());
    let kernel = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    digest((kernel, namespaces, nix::unistd::geteuid().as_raw()))
}

impl UniqueId {
    /// A fresh id for a server on this machine's `port`.
    pub(super) fn new(port: u16) -> Result<Self> {
        let (machine, port) = (machine().to_le_bytes(), port.to_le_bytes());
        let mut id = Self { magic: MAGIC, port, machine, ..Self::zeroed() };
        std::fs::File::open("/dev/urandom")
            .and_then(|mut random| {
                random.read_exact(&mut id.greeting).and(random.read_exact(&mut id.secret))
            })
            .map_err(cannot("make a secret"))?;
        let interfaces =
            nix::ifaddrs::getifaddrs().map_err(cannot("list this machine's addresses"))?;
        let addresses = interfaces
            .filter(|interface| {
                interface.flags.contains(nix::net::if_::InterfaceFlags::IFF_RUNNING)
            })
            .filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()))
            .filter(|address| !address.is_loopback());
        id.addresses
            .iter_mut()
            .zip(addresses)
            .for_each(|(place, address)| *place = address.octets());
        Ok(id)
    }

    /// Where this process may reach the server.
    pub(super) fn addresses(&self) -> Result<Vec<SocketAddr>> {
        if self.magic != MAGIC {
            return Err(Error::Launcher(
                "these bytes are not a unique id; pass all 128 on unchanged".into(),
            ));
        }
        let mut hosts: Vec<_> =
            self.addresses.iter().map(|&octets| Ipv4Addr::from(octets)).collect();
        hosts.retain(|host| !host.is_unspecified());
        // Another user's process may be on a machine that has no other address.
        if self.machine == machine().to_le_bytes() || hosts.is_empty() {
            hosts = vec![Ipv4Addr::LOCALHOST];
        }
        Ok(hosts.into_iter().map(|host| (host, u16::from_le_bytes(self.port)).into()).collect())
    }
}
