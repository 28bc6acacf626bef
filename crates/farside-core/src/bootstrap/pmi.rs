//! The client's end of PMI-1, which `oshrun`, Hydra and `srun --mpi=pmi2` speak.
//!
//! An MPI library in the process talks to the same launcher. Only `oshrun` counts inits and
//! finalizes. Under any other launcher, whichever of Farside and MPI opens the session must also
//! close it.

use super::connection::{PmiConnection, Port};
use super::detect::variable;
use super::exchange::Exchange;
use super::wire::{PmiMessage, STORE_PREFIX};
use super::{mapping, slurm};
use crate::config::number;
use crate::error::{Error, Result, cannot};
use crate::pe::Pe;
use crate::sync::lock;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const INIT: &str = "cmd=init pmi_version=1 pmi_subversion=1";
/// How long to wait for Slurm's first reply. Slurm replies to an init at once or never.
const SLURM_TIMEOUT_MS: u16 = 20_000;

pub struct Pmi {
    connection: Mutex<PmiConnection>,
    /// The value of `PMI_FD`, if that is how the launcher is reached.
    pmi_fd: Option<RawFd>,
    me: Pe,
    size: usize,
    store: String,
    /// Whether the session is ours to close.
    owns_session: bool,
    /// Whether every PE has joined. The flag guards no other data, so relaxed accesses suffice.
    has_started: AtomicBool,
}

impl Pmi {
    /// Connects through `PMI_FD`. `mpi_has_session` says that an MPI library has sent the init.
    pub fn on_fd(mpi_has_session: bool) -> Result<Self> {
        let fd = number("PMI_FD")?.unwrap_or(usize::MAX);
        let raw = RawFd::try_from(fd).unwrap_or(-1);
        // SAFETY: by the protocol, `PMI_FD` names the launcher's socket.
        let connection = unsafe { PmiConnection::share(raw) }.map_err(|error| match error.raw_os_error() {
            Some(libc::EBADF) => Error::Launcher(format!(
                "PMI_FD={fd} is not open; a wrapper must leave it open, and a program that a PE \
                 starts must unset PMI_FD and PMI_SIZE to run alone"
            )),
            _ => cannot("use PMI_FD")(error),
        })?;
        let missing = || Error::Launcher("PMI_FD is set, but PMI_RANK or PMI_SIZE is not".into());
        let (me, size) = number("PMI_RANK")?.zip(number("PMI_SIZE")?).ok_or_else(missing)?;
        Self { pmi_fd: Some(raw), size, ..Self::new(connection, me, !mpi_has_session) }.open()
    }

    /// Connects through `PMI_PORT`. Hydra identifies a process by its one connection, so if an MPI
    /// library has connected already, this shares that connection.
    pub fn on_port() -> Result<Self> {
        let port = Port::parse(variable("PMI_PORT").unwrap_or_default())?;
        let missing = || Error::Launcher("PMI_PORT is set, but PMI_ID is not".into());
        let id = number("PMI_ID")?.ok_or_else(missing)?;
        let mut pmi = match port.other_connection() {
            Some(fd) => {
                // SAFETY: the descriptor is connected to the launcher's port.
                let connection = unsafe { PmiConnection::share(fd) };
                Self::new(connection.map_err(cannot("use PMI_PORT"))?, id, false)
            }
            None => Self::new(port.connect()?, id, true),
        };
        pmi.request(&format!("cmd=initack pmiid={id}"), "cmd")?;
        // Three more lines follow the reply.
        let settings = [pmi.receive()?, pmi.receive()?, pmi.receive()?].concat();
        let setting = |key| PmiMessage(&settings).get(key)?.parse().ok();
        let (me, size) = setting("rank").zip(setting("size")).ok_or_else(|| {
            Error::Launcher(format!("the launcher gave no rank and size in {settings:?}"))
        })?;
        (pmi.me, pmi.size) = (Pe(me), size);
        pmi.open()
    }

    fn new(connection: PmiConnection, me: usize, owns_session: bool) -> Self {
        let (pmi_fd, size, store, has_started) = Default::default();
        Self {
            connection: connection.into(),
            pmi_fd,
            me: Pe(me),
            size,
            store,
            owns_session,
            has_started,
        }
    }

    fn open(mut self) -> Result<Self> {
        if self.owns_session {
            self.request_with_timeout(INIT, "cmd")?;
        }
        self.store = self.request_with_timeout("cmd=get_my_kvsname", "kvsname")?;
        if self.is_oshrun() && !self.owns_session {
            self.owns_session = true;
            self.resume()?;
        }
        Ok(self)
    }

    fn is_oshrun(&self) -> bool {
        self.store.starts_with(STORE_PREFIX)
    }

    fn is_slurm(&self) -> bool {
        slurm::owns(&self.store)
    }

    /// The connection to the launcher. If the program has closed it and the launcher is `oshrun`,
    /// this reconnects through the socket that has the store's name.
    fn connection(&self) -> io::Result<PmiConnection> {
        let mut connection = lock(&self.connection);
        if connection.fd().is_err() && self.is_oshrun() {
            let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&self.store)?)?;
            *connection = OwnedFd::from(socket).into();
            connection.send(format!("cmd=reconnect rank={}\n", self.me.0).as_bytes())?;
            connection.receive()?;
        }
        Ok(*connection)
    }

    fn send(&self, request: &str) -> Result<()> {
        let sent = self.connection().and_then(|to| to.send(format!("{request}\n").as_bytes()));
        sent.map_err(cannot("write to the launcher"))
    }

    fn receive(&self) -> Result<String> {
        self.connection().and_then(|from| from.receive()).map_err(cannot("read from the launcher"))
    }

    /// Receives the reply to a request that has been sent, and returns one of its fields.
    fn receive_reply(&self, request: &str, field: &str) -> Result<String> {
        let line = self.receive()?;
        let reply = PmiMessage(&line);
        let value = reply.get(field).filter(|_| reply.get("rc").is_none_or(|rc| rc == "0"));
        value.map(String::from).ok_or_else(|| {
            Error::Launcher(format!("the launcher answered {request:?} with {:?}", line.trim_end()))
        })
    }

    /// Sends a request and returns one field of the reply.
    fn request(&self, request: &str, field: &str) -> Result<String> {
        self.send(request).and_then(|()| self.receive_reply(request, field))
    }

    /// Like [`Self::request`], but fails if Slurm does not reply, which happens when another
    /// library has already used the session.
    fn request_with_timeout(&self, request: &str, field: &str) -> Result<String> {
        self.send(request)?;
        if variable("PMI_JOBID").is_some()
            && matches!(slurm::readable([*lock(&self.connection)], SLURM_TIMEOUT_MS), Ok([false]))
        {
            return Err(Error::Launcher(
                "Slurm does not answer on PMI_FD, which another library or program has used; an MPI \
                 library must be linked dynamically and speak PMI-1, or else use srun --mpi=pmix"
                    .into(),
            ));
        }
        self.receive_reply(request, field)
    }

    fn read(&self, key: &str) -> Result<String> {
        self.request(&format!("cmd=get kvsname={} key={key}", self.store), "value")
    }
}

impl Exchange for Pmi {
    fn place(&self) -> Result<(Pe, usize)> {
        Ok((self.me, self.size))
    }

    fn machine_pes(&self, size: usize) -> Result<Vec<usize>> {
        if self.is_slurm()
            && let Some(pes) = slurm::machine_pes().filter(|pes| pes.contains(&self.me.0))
        {
            return Ok(pes);
        }
        let text = self.read("PMI_process_mapping")?;
        mapping::machine_pes(&text, self.me, size)
            .ok_or_else(|| Error::Launcher(format!("cannot read the launcher's mapping {text:?}")))
    }

    fn put(&self, key: &str, value: &str) -> Result<()> {
        let (store, me) = (&self.store, self.me.0);
        self.request(
            &format!("cmd=put kvsname={store} key=farside-{me}-{key} value={value}"),
            "cmd",
        )
        .map(drop)
    }

    fn fence(&self) -> Result<()> {
        self.request("cmd=barrier_in", "cmd").map(drop)
    }

    fn get(&self, pe: Pe, key: &str) -> Result<String> {
        self.read(&format!("farside-{}-{key}", pe.0))
    }

    fn started(&self) -> Result<()> {
        self.has_started.store(true, Relaxed);
        match self.pmi_fd {
            Some(fd) if self.is_slurm() && self.owns_session => {
                // SAFETY: the session is ours, so no MPI library has taken `PMI_FD`, and our own
                // connection is a duplicate.
                unsafe { slurm::start_proxy(*lock(&self.connection), fd) }
                    .map_err(cannot("share PMI_FD"))
            }
            _ => Ok(()),
        }
    }

    fn finalize(&self) {
        if self.owns_session {
            // Under Slurm the proxy thread may consume the reply. This call still returns, because
            // Slurm then closes the socket.
            let _ = self.request("cmd=finalize", "cmd");
        }
    }

    fn can_resume(&self) -> bool {
        self.is_oshrun()
    }

    fn resume(&self) -> Result<()> {
        self.request(INIT, "cmd").map(drop)
    }

    fn kills_at_once(&self) -> bool {
        !self.is_oshrun() && !self.is_slurm()
    }

    fn abort(&self, status: i32) {
        let request = format!("cmd=abort exitcode={status}\n");
        // Once started, the PEs end each other without Slurm's help. Slurm's abort is put off,
        // since it would replace their exit statuses with 137.
        let can_wait = self.is_slurm() && self.has_started.load(Relaxed);
        if let Ok(connection) = self.connection()
            && !(can_wait && slurm::abort_later(connection, request.as_bytes()).is_ok())
        {
            let _ = connection.send(request.as_bytes());
        }
    }
}
