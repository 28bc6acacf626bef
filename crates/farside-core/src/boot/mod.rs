//! How a process finds its job: alone, through a launcher that speaks PMI-1, or from its parent.

mod handoff;
mod inherited;
mod pmi;
pub mod wire;

pub use inherited::bequeath;

use crate::error::{Error, Result, cannot};
use crate::limits::MAX_PES;
use crate::pe::Pe;
use crate::sys::file::SharedFile;
use pmi::Pmi;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// A PE's place in its job: all that an engine needs to start.
pub struct Seat {
    /// This PE.
    pub me: Pe,
    /// The number of PEs.
    pub size: usize,
    /// The node's shared memory, still empty.
    pub file: SharedFile,
}

/// Whoever started this process, and whether it has been told of finalize.
pub struct Launcher(Option<Pmi>, AtomicBool);

impl Launcher {
    /// Connects to the launcher that the environment names, if it names one.
    pub fn connect() -> Result<Self> {
        if let Some(fd) = number("PMI_FD")? {
            return Ok(Self(Some(Pmi::connect(fd)?), false.into()));
        }
        // Under these, running alone would silently give several jobs of one PE each.
        for name in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"] {
            if let Some(size @ 2..) = number(name)? {
                return Err(Error::Launcher(format!(
                    "started as one of {size} processes ({name}) by a launcher that offers no \
                     PMI-1 connection; use Farside's oshrun"
                )));
            }
        }
        Ok(Self(None, false.into()))
    }

    /// Whether there is a launcher.
    pub fn is_present(&self) -> bool {
        self.0.is_some()
    }

    /// Meets the other PEs. All call it together.
    pub fn seat(&self) -> Result<Seat> {
        const KEY: &str = "farside-node";
        let create = || SharedFile::create().map_err(cannot("create shared memory"));
        let Some(pmi) = &self.0 else {
            let alone = || Ok(Seat { me: Pe(0), size: 1, file: create()? });
            return inherited::seat()?.map_or_else(alone, Ok);
        };
        let (me, size) = match (number("PMI_RANK")?, number("PMI_SIZE")?) {
            (_, Some(size)) if size > MAX_PES => return Err(Error::TooManyPes(size)),
            (Some(rank), Some(size)) if rank < size => (Pe(rank), size),
            _ => return Err(Error::Launcher("PMI_RANK must be below PMI_SIZE".into())),
        };
        let file = if me == Pe(0) {
            let failed = cannot("hand shared memory to the other PEs");
            let (file, offer) = (create()?, handoff::Offer::open().map_err(&failed)?);
            pmi.put(KEY, offer.name())?;
            pmi.barrier()?;
            offer.serve(&file, size - 1).map_err(failed)?;
            file
        } else {
            pmi.barrier()?;
            handoff::collect(&pmi.get(KEY)?)
                .map_err(cannot("get shared memory from PE 0, which must run on this machine"))?
        };
        Ok(Seat { me, size, file })
    }

    /// Says that this process has finished with the job, and may exit with any status. Most launchers
    /// take that as final, so they hear it only when the process `is_exiting`.
    pub fn finalize(&self, is_exiting: bool) {
        if let Some(pmi) = self.0.as_ref().filter(|pmi| is_exiting || pmi.is_ours())
            && !self.1.swap(true, SeqCst)
        {
            pmi.finalize();
        }
    }

    /// Takes back a finalize.
    pub fn resume(&self) -> Result<()> {
        self.0
            .iter()
            .filter(|pmi| pmi.is_ours() && self.1.swap(false, SeqCst))
            .try_for_each(Pmi::init)
    }

    /// Asks for the job to be ended with `status`.
    pub fn abort(&self, status: i32) {
        self.0.iter().for_each(|pmi| pmi.abort(status));
    }
}

/// The PE that this process is or will be, for messages before the job has started.
pub fn expected_pe() -> Pe {
    Pe(number("PMI_RANK").ok().flatten().unwrap_or(0))
}

fn number(name: &'static str) -> Result<Option<usize>> {
    let Ok(value) = std::env::var(name) else { return Ok(None) };
    let number = value.trim().parse();
    number.map(Some).map_err(|_| Error::BadVariable { name, value, expected: "a number" })
}
