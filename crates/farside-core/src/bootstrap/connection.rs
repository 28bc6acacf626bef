//! A socket that carries PMI-1's lines.

use super::wire::MAX_LINE;
use crate::error::{Error, Result, cannot};
use crate::os::descriptor::Descriptor;
use nix::sys::socket::{MsgFlags, recv, send};
use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// A PMI-1 socket. It stays open until the process ends or the program closes it.
#[derive(Clone, Copy)]
pub struct PmiConnection(&'static Descriptor);

impl From<OwnedFd> for PmiConnection {
    fn from(socket: OwnedFd) -> Self {
        Self(Box::leak(Box::new(socket.into())))
    }
}

impl PmiConnection {
    /// Duplicates a descriptor that an MPI library may use too, and may close when it finalizes.
    /// Both descriptors are closed on exec, so a program that this PE runs cannot talk to the
    /// launcher as this PE.
    ///
    /// # Safety
    /// `fd` is the launcher's socket, or is not open.
    pub unsafe fn share(fd: RawFd) -> io::Result<Self> {
        // SAFETY: on a descriptor that is not open, the call just fails.
        nix::Error::result(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
        // SAFETY: the descriptor is open, and it is the launcher's socket, which is there for this
        // use.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?.into())
    }

    /// The socket's descriptor. Fails if the program has closed it.
    pub fn fd(&self) -> io::Result<RawFd> {
        Ok(self.0.get()?.as_raw_fd())
    }

    /// Sends all of `bytes`.
    pub fn send(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match send(self.fd()?, bytes, MsgFlags::MSG_NOSIGNAL) {
                Err(nix::Error::EINTR) => {}
                sent => bytes = &bytes[sent?..],
            }
        }
        Ok(())
    }

    /// Waits for one line, and leaves whatever follows it in the socket.
    pub fn receive(&self) -> io::Result<String> {
        let (mut line, mut buffer) = (Vec::new(), [0; MAX_LINE]);
        while !line.ends_with(b"\n") && line.len() < MAX_LINE {
            let ready = match recv(self.fd()?, &mut buffer, MsgFlags::MSG_PEEK) {
                Err(nix::Error::EINTR) => continue,
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                ready => ready?,
            };
            let end = buffer[..ready].iter().position(|&byte| byte == b'\n');
            let len =
                recv(self.fd()?, &mut buffer[..end.map_or(ready, |at| at + 1)], MsgFlags::empty())?;
            line.extend(&buffer[..len]);
        }
        Ok(String::from_utf8_lossy(&line).into())
    }
}

/// The TCP port that `PMI_PORT` names.
pub struct Port(SocketAddr);

impl Port {
    /// Parses `HOST:PORT`. The listener is the launcher's daemon on this machine, so the machine's
    /// own name is taken to mean the loopback address. Resolving a name would also break static
    /// linking.
    pub fn parse(value: String) -> Result<Self> {
        let own = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let short = |name: &str| name.trim().split('.').next().map(str::to_ascii_lowercase);
        let address = value.rsplit_once(':').and_then(|(host, port)| {
            let is_own = host == "localhost" || short(host) == short(&own);
            let host = host.parse::<IpAddr>().ok().or(is_own.then_some(Ipv4Addr::LOCALHOST.into()));
            Some(SocketAddr::new(host?, port.parse().ok()?))
        });
        let expected = "an address or this machine's name, then a colon and a port";
        address.map(Self).ok_or(Error::BadVariable { name: "PMI_PORT", value, expected })
    }

    pub fn connect(&self) -> Result<PmiConnection> {
        let socket =
            TcpStream::connect(self.0).map_err(cannot("reach the launcher at PMI_PORT"))?;
        Ok(OwnedFd::from(socket).into())
    }

    /// The descriptor of a connection to this port that an MPI library in this process has made.
    pub fn other_connection(&self) -> Option<RawFd> {
        let descriptors = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
        descriptors.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(|&fd| {
            // SAFETY: the descriptor is never closed here, and `peer_addr` just fails if it is not
            // a TCP socket.
            let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
            socket.peer_addr().is_ok_and(|peer| peer.port() == self.0.port())
        })
    }
}
