//! The server that stands in for a launcher in a job that starts from a [`UniqueId`]. It is a thread of the process that has made the id,
//! and ends when the job has started or has failed to.
//!
//! Each message is a line. The server greets, and then answers `ok VALUE` or `error TEXT` to these:
//!
//! | Request | Answer |
//! |---|---|
//! | `join SECRET PE SIZE MACHINE MILLISECONDS` | The PEs of that machine, once all PEs have joined. 0 ms means no timeout |
//! | `put KEY VALUE` | None |
//! | `fence` | An empty value, once all PEs have sent it |
//! | `get PE KEY` | The value |
//! | `done` | None; the connection is closed |
//!
//! Invariant: a connection that has not joined with the secret changes nothing, and is sent nothing but the greeting.

use super::unique_id::UniqueId;
use crate::error::{Result, cannot};
use crate::limits::MAX_JOB;
use crate::os::descriptor;
use crate::os::threads::LibraryThread;
use crate::pe::{Pe, name_pes};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{Backlog, MsgFlags, listen, recv};
use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

const MAX_LINE: usize = 2048;
/// How long a connection may last without having joined.
const GRACE: Duration = Duration::from_secs(10);
/// How often the server looks at the clock, in milliseconds.
const TICK: u16 = 100;
/// The listener's key. A connection's is its serial number.
const LISTENER: u64 = 0;

struct Client {
    socket: TcpStream,
    input: Vec<u8>,
    connected: Instant,
    /// Its PE, once it has joined.
    pe: Option<usize>,
}

impl Client {
    /// A failure shows when the socket is next read.
    fn say(&self, line: &str) {
        let _ = (&self.socket).write_all(format!("{line}\n").as_bytes());
    }
}

#[derive(Default)]
struct Server {
    secret: String,
    clients: HashMap<u64, Client>,
    size: usize,
    /// The machine of each PE that has joined.
    machines: BTreeMap<usize, String>,
    /// When the first PE's patience ends, and how long that is.
    deadline: Option<(Instant, Duration)>,
    values: HashMap<(usize, String), String>,
    fenced: usize,
    done: usize,
}

/// The reason why the job cannot start.
type Outcome = Result<(), String>;

/// Makes an id, and starts its server.
pub fn serve() -> Result<UniqueId> {
    let failed = cannot("listen for the job's PEs");
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).map_err(&failed)?;
    let id = UniqueId::new(listener.local_addr().map_err(&failed)?.port())?;
    let prepare = || {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        listen(&listener, Backlog::MAXALLOWABLE)?;
        listener.set_nonblocking(true).map(|()| epoll)
    };
    let epoll = prepare().map_err(&failed)?;
    let run = move || {
        let mut server = Server { secret: hex::encode(id.secret), ..Server::default() };
        if let Err(problem) = server.run(&listener, &epoll, &hex::encode(id.greeting)) {
            server.pes().for_each(|(_, client)| client.say(&format!("error {problem}")));
        }
    };
    LibraryThread::Rendezvous.start(run).map(|_| id).map_err(failed)
}

impl Server {
    fn pes(&self) -> impl Iterator<Item = (usize, &Client)> {
        self.clients.values().filter_map(|client| Some((client.pe?, client)))
    }

    fn run(&mut self, listener: &TcpListener, epoll: &Epoll, greeting: &str) -> Outcome {
        let (mut events, mut serial, mut swept) =
            ([EpollEvent::empty(); 64], LISTENER, Instant::now());
        while self.size == 0 || self.done < self.size {
            let count = epoll.wait(&mut events, TICK).unwrap_or(0);
            for key in events[..count].iter().map(EpollEvent::data) {
                if key != LISTENER {
                    self.receive(key).map(|is_open| is_open || self.close(key, epoll))?;
                } else if let Ok((socket, _)) = listener.accept() {
                    serial += 1;
                    let _ = epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, serial));
                    let client =
                        Client { socket, input: Vec::new(), connected: Instant::now(), pe: None };
                    client.say(greeting);
                    self.clients.insert(serial, client);
                } else {
                    // The process may be out of descriptors.
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
            if swept.elapsed() > Duration::from_millis(TICK.into()) {
                swept = Instant::now();
                self.check_clock(epoll)?;
            }
        }
        Ok(())
    }

    /// A forked child may keep the socket open, so it is shut down and taken off the list.
    fn close(&mut self, key: u64, epoll: &Epoll) -> bool {
        let client = self.clients.remove(&key);
        client.is_some_and(|Client { socket, .. }| {
            epoll.delete(&socket).is_ok() & socket.shutdown(std::net::Shutdown::Both).is_ok()
        })
    }

    fn check_clock(&mut self, epoll: &Epoll) -> Outcome {
        let is_stale = |client: &Client| client.pe.is_none() && client.connected.elapsed() > GRACE;
        let stale = self.clients.iter().filter(|(_, client)| is_stale(client)).map(|(&key, _)| key);
        for key in stale.collect::<Vec<_>>() {
            self.close(key, epoll);
        }
        match self.deadline {
            Some((deadline, timeout))
                if self.machines.len() < self.size && deadline < Instant::now() =>
            {
                let absent: Vec<_> =
                    (0..self.size).filter(|pe| !self.machines.contains_key(pe)).collect();
                Err(format!(
                    "{} has not joined within {timeout:?} (FARSIDE_NETWORK_TIMEOUT)",
                    name_pes(&absent)
                ))
            }
            _ => Ok(()),
        }
    }

    /// Reads and answers what a client has sent, and returns whether its connection stays open.
    fn receive(&mut self, key: u64) -> Result<bool, String> {
        let Some(client) = self.clients.get_mut(&key) else { return Ok(false) };
        let mut buffer = [0; MAX_LINE];
        match recv(client.socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
            Err(nix::Error::EAGAIN | nix::Error::EINTR) => {}
            Ok(len @ 1..) if client.input.len() < MAX_LINE => client.input.extend(&buffer[..len]),
            _ => {
                return client
                    .pe
                    .map_or(Ok(false), |pe| Err(format!("{} has gone during start-up", Pe(pe))));
            }
        }
        let whole = client.input.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let lines: Vec<_> = client.input.drain(..whole).collect();
        for line in String::from_utf8_lossy(&lines).lines() {
            if !self.answer(key, line)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Like [`Self::receive`], for one line.
    fn answer(&mut self, key: u64, line: &str) -> Result<bool, String> {
        let words: Vec<_> = line.split(' ').collect();
        match (self.clients[&key].pe, &words[..]) {
            (None, &["join", secret, pe, size, machine, timeout]) if self.is_secret(secret) => {
                let (Ok(pe), Ok(size), Ok(timeout)) = (pe.parse(), size.parse(), timeout.parse())
                else {
                    return Ok(false);
                };
                self.clients.entry(key).and_modify(|client| client.pe = Some(pe));
                self.join((pe, size), machine, Duration::from_millis(timeout))?;
            }
            (None, _) => return Ok(false),
            (Some(pe), &["put", name, value]) => {
                _ = self.values.insert((pe, name.into()), value.into())
            }
            (Some(_), ["fence"]) => {
                self.fenced += 1;
                if self.fenced.is_multiple_of(self.size) {
                    self.pes().for_each(|(_, client)| client.say("ok "));
                }
            }
            (Some(_), &["get", pe, name]) => {
                let value = pe.parse().ok().and_then(|pe| self.values.get(&(pe, name.into())));
                let value = value.ok_or_else(|| format!("PE {pe} has published no {name}"))?;
                self.clients[&key].say(&format!("ok {value}"));
            }
            (Some(_), ["done"]) => {
                self.done += 1;
                return Ok(false);
            }
            (Some(pe), _) => return Err(format!("{} has sent a malformed request", Pe(pe))),
        }
        Ok(true)
    }

    /// The time that this takes does not depend on which digits are right.
    fn is_secret(&self, text: &str) -> bool {
        let differences = text.bytes().zip(self.secret.bytes()).fold(0, |all, (a, b)| all | a ^ b);
        text.len() == self.secret.len() && differences == 0
    }

    fn join(&mut self, (pe, size): (usize, usize), machine: &str, timeout: Duration) -> Outcome {
        if self.size == 0 && size <= MAX_JOB {
            self.size = size;
            self.deadline = (!timeout.is_zero()).then(|| (Instant::now() + timeout, timeout));
            descriptor::allow(size as u64 + 1024);
        }
        if size != self.size || pe >= size {
            return Err(format!(
                "{} counts {size} PEs, but another PE counts {}",
                Pe(pe),
                self.size
            ));
        } else if self.machines.insert(pe, machine.into()).is_some() {
            return Err(format!("two processes have joined as {}", Pe(pe)));
        } else if self.machines.len() < size {
            return Ok(());
        }
        let mut answers = HashMap::new();
        for (pe, machine) in &self.machines {
            *answers.entry(machine).or_insert_with(|| "ok".to_owned()) += &format!(" {pe}");
        }
        self.pes().for_each(|(pe, client)| client.say(&answers[&self.machines[&pe]]));
        Ok(())
    }
}
