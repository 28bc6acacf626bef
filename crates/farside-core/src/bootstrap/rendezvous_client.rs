//! A PE's connection to the [rendezvous server](super::rendezvous).

use super::exchange::Exchange;
use super::unique_id::{UniqueId, machine};
use crate::error::{Error, Result, cannot};
use crate::limits::MAX_JOB;
use crate::pe::Pe;
use crate::sync::lock;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;
use std::time::Duration;

/// The seconds that each address gets to greet, in each round. One that cannot be reached must not hold the others up for long.
const ROUNDS: [u64; 3] = [1, 4, 15];

pub struct RendezvousClient {
    /// `None` once the job has started.
    socket: Mutex<Option<BufReader<TcpStream>>>,
    place: (Pe, usize),
    machine_pes: Vec<usize>,
}

fn connect(address: &SocketAddr, id: &UniqueId, timeout: Duration) -> io::Result<TcpStream> {
    let (mut socket, mut greeting) = (TcpStream::connect_timeout(address, timeout)?, [0; 33]);
    socket.set_read_timeout(Some(timeout))?;
    socket.read_exact(&mut greeting)?;
    if !greeting.starts_with(hex::encode(id.greeting).as_bytes()) {
        return Err(io::Error::other("another program listens there"));
    }
    socket.set_read_timeout(None).and(socket.set_nodelay(true)).map(|()| socket)
}

fn find_server(id: &UniqueId) -> Result<TcpStream> {
    let (mut addresses, mut failures) = (id.addresses()?, Vec::new());
    for seconds in ROUNDS {
        for address in std::mem::take(&mut addresses) {
            match connect(&address, id, Duration::from_secs(seconds)) {
                Ok(socket) => return Ok(socket),
                Err(error)
                    if [ErrorKind::TimedOut, ErrorKind::WouldBlock].contains(&error.kind())
                        && ROUNDS.last() != Some(&seconds) =>
                {
                    addresses.push(address)
                }
                Err(error) => failures.push(format!("{address}: {error}")),
            }
        }
    }
    Err(Error::Launcher(format!(
        "cannot reach the process that has made the unique id, which must be running; an id serves one start-up ({})",
        failures.join("; ")
    )))
}

impl RendezvousClient {
    /// Joins as `me` of `size` PEs, and waits until the others have joined, for at most `timeout`.
    pub fn join(id: &UniqueId, (me, size): (Pe, usize), timeout: Option<Duration>) -> Result<Self> {
        if me.0 >= size || size > MAX_JOB {
            let (me, size) = (me.0 as isize, size as isize);
            return Err(Error::Launcher(format!(
                "a job has 1 to {MAX_JOB} PEs, so there is no PE {me} of {size}"
            )));
        }
        let socket = Some(BufReader::new(find_server(id)?)).into();
        let client = Self { socket, place: (me, size), machine_pes: Vec::new() };
        let (secret, timeout) = (
            hex::encode(id.secret),
            timeout.map_or(0, |timeout| timeout.as_millis().clamp(1, 1 << 40)),
        );
        let pes = client.ask(&format!("join {secret} {} {size} {} {timeout}", me.0, machine()))?;
        Ok(Self {
            machine_pes: pes.split(' ').filter_map(|pe| pe.parse().ok()).collect(),
            ..client
        })
    }

    fn with_socket<T>(
        &self,
        work: impl FnOnce(&mut BufReader<TcpStream>) -> io::Result<T>,
    ) -> Result<T> {
        let outcome = lock(&self.socket).as_mut().map_or(Err(ErrorKind::NotConnected.into()), work);
        outcome.map_err(cannot("talk to the process that has made the unique id"))
    }

    fn tell(&self, line: &str) -> Result<()> {
        self.with_socket(|socket| socket.get_mut().write_all(format!("{line}\n").as_bytes()))
    }

    fn ask(&self, line: &str) -> Result<String> {
        // If the server has closed the connection, it may have said why.
        let (told, mut answer) = (self.tell(line), String::new());
        self.with_socket(|socket| socket.read_line(&mut answer))?;
        match answer.trim_end_matches('\n').split_once(' ') {
            Some(("ok", value)) => told.map(|()| value.into()),
            Some((_, problem)) => Err(Error::Launcher(problem.into())),
            None => Err(Error::Launcher(
                "the process that has made the unique id has refused it, or has gone".into(),
            )),
        }
    }
}

impl Exchange for RendezvousClient {
    fn place(&self) -> Result<(Pe, usize)> {
        Ok(self.place)
    }

    fn machine_pes(&self, _: usize) -> Result<Vec<usize>> {
        Ok(self.machine_pes.clone())
    }

    fn put(&self, key: &str, value: &str) -> Result<()> {
        self.tell(&format!("put {key} {value}"))
    }

    fn fence(&self) -> Result<()> {
        self.ask("fence").map(drop)
    }

    fn get(&self, pe: Pe, key: &str) -> Result<String> {
        self.ask(&format!("get {} {key}", pe.0))
    }

    fn started(&self) -> Result<()> {
        self.tell("done").map(|()| *lock(&self.socket) = None)
    }
}
