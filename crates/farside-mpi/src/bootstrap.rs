//! Bootstrapping an engine with the host's collectives in place of a launcher's key-value store.

use crate::comm::Comm;
use crate::failure::{Result, call};
use crate::host::host;
use farside_core::api::{Error, Exchange, Pe, digest, lock};
use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Mutex;

/// A key-value exchange over an MPI communicator. PEs are numbered machine by machine, however the
/// ranks are placed, so a PE's number may differ from its rank.
pub struct Bootstrap {
    comm: Comm,
    /// Each PE's machine and rank. A machine is identified by the lowest rank on it.
    pes: Vec<(usize, usize)>,
    /// The `key value` lines that this rank has put since the last fence.
    unsent: Mutex<String>,
    /// For each fence, the lines that all ranks had put, and where each rank's start and the last one's end.
    received: Mutex<Vec<(Vec<u8>, Vec<c_int>)>>,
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
        Ok(Self { comm, pes, unsent: Mutex::default(), received: Mutex::default() })
    }

    fn exchange(&self) -> Result<()> {
        let mine = std::mem::take(&mut *lock(&self.unsent));
        let (len, mut starts) = (mine.len() as c_int, vec![0 as c_int]);
        let lens = self.comm.gather(&[len])?;
        for (rank, &len) in lens.iter().enumerate() {
            let too_long = || Error::Launcher("the ranks' addresses take over 2 GiB".into());
            starts.push(starts[rank].checked_add(len).ok_or_else(too_long)?);
        }
        let (mut all, byte) = (vec![0; starts[self.comm.size] as usize], host().mpi.BYTE);
        // SAFETY: the buffers have those lengths.
        unsafe {
            call!(Allgatherv(
                mine.as_ptr(),
                len,
                byte,
                all.as_mut_ptr(),
                lens.as_ptr(),
                starts.as_ptr(),
                byte,
                self.comm.handle
            ))
        }?;
        lock(&self.received).push((all, starts));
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

    fn machine_pes(&self, size: usize) -> Result<Vec<usize>, Error> {
        let machine = self.pes[self.place()?.0.0].0;
        Ok((0..size).filter(|&pe| self.pes[pe].0 == machine).collect())
    }

    fn put(&self, key: &str, value: &str) -> Result<(), Error> {
        *lock(&self.unsent) += &format!("{key} {value}\n");
        Ok(())
    }

    fn fence(&self) -> Result<(), Error> {
        self.exchange().map_err(|failure| Error::Launcher(failure.to_string()))
    }

    fn barrier(&self) -> Result<(), Error> {
        // SAFETY: the communicator is live.
        unsafe { call!(Barrier(self.comm.handle)) }
            .map_err(|failure| Error::Launcher(failure.to_string()))
    }

    fn get(&self, pe: Pe, key: &str) -> Result<String, Error> {
        let rank = self.pes[pe.0].1;
        let value = |line: &str| Some(line.strip_prefix(key)?.strip_prefix(' ')?.to_owned());
        let find = |(all, starts): &(Vec<u8>, Vec<c_int>)| {
            let lines = &all[starts[rank] as usize..starts[rank + 1] as usize];
            String::from_utf8_lossy(lines).lines().find_map(value)
        };
        let value = lock(&self.received).iter().find_map(find);
        value.ok_or_else(|| Error::Launcher(format!("{pe} has given no {key}")))
    }
}
