//! The launcher's end of PMI-1.

use farside_core::api::pmi::{MAX_LINE, PmiMessage, STORE_PREFIX};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, getsockopt, recvmsg, sockopt};
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::io::{self, BufRead, BufReader, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

/// A PE's state, as far as its PMI messages show.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PeState {
    /// The PE has not initialized. It may not be an OpenSHMEM program at all.
    Uninitialized,
    Initialized,
    Finalized,
    /// The PE has asked for the job to end with this status.
    Aborted(i32),
}

struct Client {
    /// `None` once the PE has closed it, or has not kept to the protocol.
    socket: Option<UnixStream>,
    /// The index of the program that this PE runs.
    appnum: usize,
    /// The process that last wrote to the socket.
    process: Option<i32>,
    unread: Vec<u8>,
    state: PeState,
    /// How many libraries in the PE have initialized and not yet finalized: Farside, and perhaps
    /// MPI.
    libraries: usize,
    in_barrier: bool,
}

pub struct Server {
    clients: Vec<Client>,
    in_barrier: usize,
    store: HashMap<String, String>,
    /// The store's name, which is also the listener's address.
    name: String,
    /// Where a PE connects again after the program has closed its descriptors.
    listener: UnixListener,
}

impl Server {
    /// Takes each PE's socket and the index of its program.
    pub fn new(sockets: Vec<UnixStream>, appnums: Vec<usize>) -> io::Result<Self> {
        let client = |(socket, appnum): (UnixStream, usize)| {
            socket.set_nonblocking(true)?;
            Ok(Client {
                socket: Some(socket),
                appnum,
                process: None,
                unread: Vec::new(),
                state: PeState::Uninitialized,
                libraries: 0,
                in_barrier: false,
            })
        };
        let clients =
            sockets.into_iter().zip(appnums).map(client).collect::<io::Result<Vec<_>>>()?;
        // MPI libraries read from this key that all PEs share a node.
        let mapping = ("PMI_process_mapping".into(), format!("(vector,(0,1,{}))", clients.len()));
        let name = format!("{STORE_PREFIX}{:016x}", std::hash::RandomState::new().hash_one(()));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { clients, in_barrier: 0, store: [mapping].into(), name, listener })
    }

    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// Takes a waiting connection as a PE's new socket, if it is from this user and names a PE.
    pub fn reconnect(&mut self) -> Option<(usize, BorrowedFd<'_>)> {
        let (socket, _) = self.listener.accept().ok()?;
        let user = getsockopt(&socket, sockopt::PeerCredentials).ok()?.uid();
        (user == nix::unistd::geteuid().as_raw()).then_some(())?;
        // The PE sends one line straight after connecting, and waits for the reply.
        socket.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
        let mut line = String::new();
        BufReader::new((&socket).take(MAX_LINE as u64)).read_line(&mut line).ok()?;
        let pe = PmiMessage(&line).get("rank")?.parse().ok()?;
        let client: &mut Client = self.clients.get_mut(pe)?;
        socket.set_nonblocking(true).ok()?;
        (client.socket, client.unread) = (Some(socket), Vec::new());
        client.send("reconnected rc=0");
        Some((pe, client.socket.as_ref()?.as_fd()))
    }

    /// The id of the process that last sent a message for `pe`. It may be the child of a wrapper
    /// script.
    pub fn process(&self, pe: usize) -> Option<i32> {
        self.clients[pe].process
    }

    pub fn sockets(&self) -> impl Iterator<Item = (usize, BorrowedFd<'_>)> {
        self.clients.iter().enumerate().filter_map(|(pe, c)| Some((pe, c.socket.as_ref()?.as_fd())))
    }

    pub fn state(&self, pe: usize) -> PeState {
        self.clients[pe].state
    }

    /// Whether any PE is waiting in the PMI barrier.
    pub fn is_in_barrier(&self) -> bool {
        self.in_barrier > 0
    }

    /// Replies to the requests that `pe` has sent.
    pub fn serve(&mut self, pe: usize) {
        let is_open = self.clients[pe].receive();
        while let Some(end) = self.clients[pe].unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = self.clients[pe].unread.drain(..=end).collect();
            if let Some(reply) = self.reply(pe, PmiMessage(&String::from_utf8_lossy(&line))) {
                self.clients[pe].send(&reply);
            }
        }
        if !is_open || self.clients[pe].unread.len() >= MAX_LINE {
            self.clients[pe].socket = None;
        }
    }

    fn reply(&mut self, pe: usize, request: PmiMessage) -> Option<String> {
        let size = self.clients.len();
        let client = &mut self.clients[pe];
        let key = request.get("key").unwrap_or_default();
        Some(match request.get("cmd").unwrap_or_default() {
            "init" => {
                (client.state, client.libraries) = (PeState::Initialized, client.libraries + 1);
                "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into()
            }
            "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => format!("appnum appnum={}", client.appnum),
            "get_universe_size" => format!("universe_size size={size}"),
            "get_my_kvsname" => format!("my_kvsname kvsname={}", self.name),
            "put" => {
                self.store.insert(key.into(), request.get("value").unwrap_or_default().into());
                "put_result rc=0".into()
            }
            "get" => match self.store.get(key) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=-1 msg=no_such_key".into(),
            },
            "barrier_in" => {
                self.in_barrier += usize::from(!std::mem::replace(&mut client.in_barrier, true));
                if self.in_barrier == size {
                    self.in_barrier = 0;
                    for client in &mut self.clients {
                        client.in_barrier = false;
                        client.send("barrier_out");
                    }
                }
                return None;
            }
            "finalize" => {
                client.libraries = client.libraries.saturating_sub(1);
                if client.libraries == 0 {
                    client.state = PeState::Finalized;
                }
                "finalize_ack".into()
            }
            "abort" => {
                client.state = PeState::Aborted(
                    request.get("exitcode").and_then(|s| s.parse().ok()).unwrap_or(1),
                );
                return None;
            }
            _ => "error rc=-1 msg=unknown_command".into(),
        })
    }
}

impl Client {
    /// Reads what has arrived, and returns whether the socket is still open.
    fn receive(&mut self) -> bool {
        let Some(socket) = &self.socket else { return false };
        let (mut buffer, mut control) = ([0; MAX_LINE], nix::cmsg_space!(libc::ucred));
        let mut data = [IoSliceMut::new(&mut buffer)];
        let len = match recvmsg::<()>(
            socket.as_raw_fd(),
            &mut data,
            Some(&mut control),
            MsgFlags::empty(),
        ) {
            Ok(message) if message.bytes > 0 => {
                if let Some(ControlMessageOwned::ScmCredentials(sender)) =
                    message.cmsgs().into_iter().flatten().next()
                {
                    self.process = Some(sender.pid());
                }
                message.bytes
            }
            outcome => return matches!(outcome, Err(nix::Error::EAGAIN | nix::Error::EINTR)),
        };
        self.unread.extend(&buffer[..len]);
        true
    }

    /// Sends a reply, and closes the socket if that fails. A PE reads each reply before its next
    /// request, so the socket has room unless the PE is broken or gone.
    fn send(&mut self, reply: &str) {
        self.socket
            .take_if(|socket| socket.write_all(format!("cmd={reply}\n").as_bytes()).is_err());
    }
}
