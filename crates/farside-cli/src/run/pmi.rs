//! The launcher's end of PMI-1.

use farside_core::boot::wire::{MAX_LINE, Message, STORE_PREFIX};
use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// How far a PE has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It has not spoken. It may not be an OpenSHMEM program.
    Silent,
    Initialized,
    Finalized,
    /// It has asked for the job to end with this status.
    Aborted(i32),
}

struct Client {
    /// `None` once the PE has closed it, or has not kept to the protocol.
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    stage: Stage,
    /// Those that have initialized and not finalized: Farside, and perhaps MPI.
    libraries: usize,
    in_barrier: bool,
}

pub struct Server {
    clients: Vec<Client>,
    in_barrier: usize,
    store: HashMap<String, String>,
}

impl Server {
    pub fn new(sockets: Vec<UnixStream>) -> io::Result<Self> {
        let client = |socket: UnixStream| {
            socket.set_nonblocking(true)?;
            Ok(Client {
                socket: Some(socket),
                unread: Vec::new(),
                stage: Stage::Silent,
                libraries: 0,
                in_barrier: false,
            })
        };
        let clients = sockets.into_iter().map(client).collect::<io::Result<Vec<_>>>()?;
        // MPI libraries read from this key that all PEs share a node.
        let mapping = ("PMI_process_mapping".into(), format!("(vector,(0,1,{}))", clients.len()));
        Ok(Self { clients, in_barrier: 0, store: [mapping].into() })
    }

    pub fn sockets(&self) -> impl Iterator<Item = (usize, BorrowedFd<'_>)> {
        self.clients.iter().enumerate().filter_map(|(pe, c)| Some((pe, c.socket.as_ref()?.as_fd())))
    }

    pub fn stage(&self, pe: usize) -> Stage {
        self.clients[pe].stage
    }

    /// Whether some PEs wait for all the others.
    pub fn is_in_barrier(&self) -> bool {
        self.in_barrier > 0
    }

    /// Answers what `pe` has sent.
    pub fn serve(&mut self, pe: usize) {
        let client = &mut self.clients[pe];
        let Some(socket) = &client.socket else { return };
        let read = socket.take(MAX_LINE as u64).read_to_end(&mut client.unread);
        while let Some(end) = self.clients[pe].unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<u8> = self.clients[pe].unread.drain(..=end).collect();
            if let Some(answer) = self.answer(pe, Message(&String::from_utf8_lossy(&line))) {
                self.clients[pe].send(&answer);
            }
        }
        let is_open =
            read.map_or_else(|e| e.kind() == io::ErrorKind::WouldBlock, |bytes| bytes > 0);
        if !is_open || self.clients[pe].unread.len() >= MAX_LINE {
            self.clients[pe].socket = None;
        }
    }

    fn answer(&mut self, pe: usize, request: Message) -> Option<String> {
        let size = self.clients.len();
        let client = &mut self.clients[pe];
        let key = request.get("key").unwrap_or_default();
        Some(match request.get("cmd").unwrap_or_default() {
            "init" => {
                (client.stage, client.libraries) = (Stage::Initialized, client.libraries + 1);
                "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into()
            }
            "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => "appnum appnum=0".into(),
            "get_universe_size" => format!("universe_size size={size}"),
            "get_my_kvsname" => format!("my_kvsname kvsname={STORE_PREFIX}{}", std::process::id()),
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
                    client.stage = Stage::Finalized;
                }
                "finalize_ack".into()
            }
            "abort" => {
                client.stage = Stage::Aborted(
                    request.get("exitcode").and_then(|s| s.parse().ok()).unwrap_or(1),
                );
                return None;
            }
            _ => "error rc=-1 msg=unknown_command".into(),
        })
    }
}

impl Client {
    /// A PE reads each answer before it asks again, so there is room unless it is broken or gone.
    fn send(&mut self, answer: &str) {
        self.socket
            .take_if(|socket| socket.write_all(format!("cmd={answer}\n").as_bytes()).is_err());
    }
}
