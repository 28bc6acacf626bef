//! Passing the node's shared memory from its first PE to the others.
//!
//! The file's descriptor goes over a Unix socket in the abstract namespace, which needs no file, no
//! network port and no ptrace rights. Such a socket has no permissions, so each end checks that the
//! other belongs to the same user.

use crate::os::file::SharedFile;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sendmsg, sockopt,
};
use std::hash::BuildHasher;
use std::io::{self, IoSlice, IoSliceMut};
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

    /// Gives the file to `peers` processes of this user, and closes the socket.
    pub fn serve(self, file: &SharedFile, mut peers: usize) -> io::Result<()> {
        let fds = [file.fd()?.as_raw_fd()];
        while peers > 0 {
            let (peer, _) = self.listener.accept()?;
            if is_same_user(&peer)? {
                let (data, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&fds)]);
                sendmsg::<()>(peer.as_raw_fd(), &data, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
                peers -= 1;
            }
        }
        Ok(())
    }
}

/// Receives the file from the [`Offer`] with this name.
pub fn collect(name: &str) -> io::Result<SharedFile> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if !is_same_user(&socket)? {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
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
