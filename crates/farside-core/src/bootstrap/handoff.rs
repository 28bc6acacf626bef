//! Passing the node's shared memory from its first PE to the others, which give that PE their network addresses.
//!
//! The file's descriptor goes over a Unix socket in the abstract namespace, which needs no file, no
//! network port and no ptrace rights. Such a socket has no permissions, so each end checks that the
//! other belongs to the same user.

use crate::os::file::SharedFile;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, sockopt,
};
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

/// The socket on which the node's first PE hands out the file.
pub struct Offer {
    name: String,
    listener: UnixListener,
}

impl Offer {
    pub fn open() -> io::Result<Self> {
        let name = format!("farside-{:016x}", std::hash::RandomState::new().hash_one(()));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        Ok(Self { name, listener })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Gives the file to the node's `peers` other PEs, and closes the socket. Returns their addresses, in the order of
    /// their indices.
    pub fn serve(self, file: &SharedFile, peers: usize) -> io::Result<Vec<Vec<u8>>> {
        let (fds, mut addresses) = ([file.fd()?.as_raw_fd()], BTreeMap::new());
        while addresses.len() < peers {
            let (mut peer, _) = self.listener.accept()?;
            if is_same_user(&peer)? {
                let (mut index, mut address) = ([0; _], Vec::new());
                peer.read_exact(&mut index).and_then(|()| peer.read_to_end(&mut address))?;
                addresses.insert(usize::from_ne_bytes(index), address);
                let (data, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&fds)]);
                sendmsg::<()>(peer.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
            }
        }
        Ok(addresses.into_values().collect())
    }
}

/// Receives the file from the [`Offer`] with this name, as the PE that has this `index` on the node and this `address`.
pub fn collect(name: &str, index: usize, address: &[u8]) -> io::Result<SharedFile> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if !is_same_user(&socket)? {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    (&socket).write_all(&[&index.to_ne_bytes(), address].concat())?;
    socket.shutdown(Shutdown::Write)?;
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    loop {
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = match recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), flags) {
            Err(nix::Error::EINTR) => continue,
            message => message?,
        };
        return match message.cmsgs()?.next() {
            Some(ControlMessageOwned::ScmRights(fds)) if fds.len() == 1 => {
                // SAFETY: the kernel has just opened this descriptor for us.
                Ok(unsafe { OwnedFd::from_raw_fd(fds[0]) }.into())
            }
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        };
    }
}

fn is_same_user(socket: &UnixStream) -> io::Result<bool> {
    Ok(getsockopt(socket, sockopt::PeerCredentials)?.uid() == nix::unistd::geteuid().as_raw())
}
