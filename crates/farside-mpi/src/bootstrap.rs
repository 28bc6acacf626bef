//! Bootstrapping an engine with the host's collectives in place of a launcher's key-value store.

use crate::comm::Comm;
use crate::failure::Result;
use farside_core::api::{Error, Exchange, Pe, digest, lock};
use std::collections::HashMap;
use std::sync::Mutex;

/// A key-value exchange over an MPI communicator. PEs are numbered machine by machine, however the
/// ranks are placed, so a PE's number may differ from its rank.
pub struct Bootstrap {
    comm: Comm,
    /// Each PE's machine and rank. A machine is identified by the lowest rank on it.
    pes: Vec<(usize, usize)>,
    /// The `key value` lines that this rank has put since the last fence.
    unsent: Mutex<String>,
    /// For each rank, the `key value` lines that it has put before a fence.
    received: Mutex<Vec<String>>,
}

impl Bootstrap {
    pub fn new(comm: Comm) -> Result<Self> {
        // Two ranks can share memory only if they run on the same kernel and in the same network
        // namespace, since the memory's descriptor is passed over a socket.
        let machine = digest((
            std::fs::read("/proc/sys/kernel/random/boot_id").ok(),
            std::fs::read_link("/proc/self/ns/net").ok(),
        ));
        let mut first = HashMap::new();
        let machines = comm.gather(&[machine])?.into_iter().enumerate();
        let mut pes: Vec<_> =
            machines.map(|(rank, machine)| (*first.entry(machine).or_insert(rank), rank)).collect();
        pes.sort_unstable();
        Ok(Self {
            comm,
            pes,
            unsent: Mutex::default(),
            received: vec![String::new(); comm.size].into(),
        })
    }

    fn exchange(&self) -> Result<()> {
        let mut mine = std::mem::take(&mut *lock(&self.unsent)).into_bytes();
        let len = self.comm.gather(&[mine.len()])?.into_iter().fold(1, usize::max);
        mine.resize(len, b'\n');
        let all = self.comm.gather(&mine)?;
        for (received, new) in lock(&self.received).iter_mut().zip(all.chunks(len)) {
            *received += &String::from_utf8_lossy(new);
        }
        Ok(())
    }
}

impl Exchange for Bootstrap {
    fn place(&self) -> Result<(Pe, usize), Error> {
        Ok((
            Pe(self.pes.iter().position(|&(_, rank)| rank == self.comm.rank).unwrap_or(0)),
            self.comm.size,
        ))
    }

    fn machines(&self, _: usize) -> Result<Vec<u32>, Error> {
        Ok(self.pes.iter().map(|&(machine, _)| machine as u32).collect())
    }

    fn put(&self, key: &str, value: &str) -> Result<(), Error> {
        *lock(&self.unsent) += &format!("{key} {value}\n");
        Ok(())
    }

    fn fence(&self) -> Result<(), Error> {
        self.exchange().map_err(|failure| Error::Launcher(failure.to_string()))
    }

    fn get(&self, pe: Pe, key: &str) -> Result<String, Error> {
        let value = |line: &str| Some(line.strip_prefix(key)?.strip_prefix(' ')?.to_owned());
        lock(&self.received)[self.pes[pe.0].1]
            .lines()
            .find_map(value)
            .ok_or_else(|| Error::Launcher(format!("{pe} has given no {key}")))
    }
}
