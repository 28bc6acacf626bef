//! The client's end of PMI-1.

use super::wire::{MAX_LINE, Message, STORE_PREFIX};
use crate::error::{Error, Result, cannot};
use std::io::{BufRead, BufReader, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::UnixStream;

pub struct Pmi {
    /// Never closed: an MPI library in this process may use it too.
    socket: ManuallyDrop<UnixStream>,
    store: String,
}

impl Pmi {
    pub fn connect(fd: usize) -> Result<Self> {
        let raw = RawFd::try_from(fd).unwrap_or(-1);
        // The flag keeps programs that this PE runs from speaking in its name.
        // SAFETY: on a descriptor that is not open, the call just fails.
        if unsafe { libc::fcntl(raw, libc::F_SETFD, libc::FD_CLOEXEC) } != 0 {
            return Err(Error::Launcher(format!(
                "PMI_FD={fd} is not open; a wrapper must leave it open, and a program that a PE \
                 starts must unset PMI_FD and PMI_SIZE to run alone"
            )));
        }
        // SAFETY: the descriptor is open, the launcher gave it for this use, and we never close it.
        let socket = ManuallyDrop::new(unsafe { UnixStream::from_raw_fd(raw) });
        let mut pmi = Self { socket, store: String::new() };
        pmi.init()?;
        pmi.store = pmi.ask("cmd=get_my_kvsname", "kvsname")?;
        Ok(pmi)
    }

    pub fn init(&self) -> Result<()> {
        self.ask("cmd=init pmi_version=1 pmi_subversion=1", "cmd").map(drop)
    }

    /// Whether the launcher is Farside's, which allows init after finalize.
    pub fn is_ours(&self) -> bool {
        self.store.starts_with(STORE_PREFIX)
    }

    pub fn put(&self, key: &str, value: &str) -> Result<()> {
        self.ask(&format!("cmd=put kvsname={} key={key} value={value}", self.store), "cmd")
            .map(drop)
    }

    pub fn get(&self, key: &str) -> Result<String> {
        self.ask(&format!("cmd=get kvsname={} key={key}", self.store), "value")
    }

    pub fn barrier(&self) -> Result<()> {
        self.ask("cmd=barrier_in", "cmd").map(drop)
    }

    /// The process is leaving, so a launcher that does not answer is no longer its concern.
    pub fn finalize(&self) {
        let _ = self.ask("cmd=finalize", "cmd");
    }

    pub fn abort(&self, status: i32) {
        let _ = self.send(&format!("cmd=abort exitcode={status}"));
    }

    fn send(&self, request: &str) -> std::io::Result<()> {
        (&*self.socket).write_all(format!("{request}\n").as_bytes())
    }

    /// Sends a request and returns one field of the answer.
    fn ask(&self, request: &str, field: &str) -> Result<String> {
        let mut line = String::new();
        self.send(request)
            .and_then(|()| {
                BufReader::new((&*self.socket).take(MAX_LINE as u64)).read_line(&mut line)
            })
            .map_err(cannot("talk to the launcher on PMI_FD"))?;
        let answer = Message(&line);
        let value = answer.get(field).filter(|_| answer.get("rc").is_none_or(|rc| rc == "0"));
        value.map(String::from).ok_or_else(|| {
            Error::Launcher(format!("the launcher answered {request:?} with {:?}", line.trim_end()))
        })
    }
}
