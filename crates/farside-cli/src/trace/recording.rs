//! The trace logs of all the PEs of one job, merged.

use anyhow::{Context, Result, bail};
use farside_core::api::trace_log::{Event, Log, LogHeader, SIZES};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// The most rows and columns in a matrix. A job with more PEs is shown in groups of consecutive
/// PEs.
const GROUPS: usize = 32;

/// A routine's name, and the source location that calls it.
pub type TracedSite = Rc<(String, String)>;

/// One event of one PE.
pub struct TracedCall {
    pub pe: usize,
    pub site: TracedSite,
    pub event: Event,
}

/// The totals of one site.
pub struct Totals {
    pub calls: u64,
    pub time: u64,
    /// The time spent blocked, for each group of PEs.
    pub blocked: Vec<u64>,
}

pub struct Recording {
    /// The log files that were merged.
    pub logs: Vec<PathBuf>,
    pub command: String,
    pub pes: usize,
    /// The first and the last time in any log.
    pub start: u64,
    pub end: u64,
    /// Sorted by start time.
    pub calls: Vec<TracedCall>,
    pub dropped: u64,
    /// The bytes from one group of PEs to another.
    pub traffic: Vec<Vec<u64>>,
    pub sizes: [u64; SIZES],
    pub sites: BTreeMap<TracedSite, Totals>,
}

fn with_log<T>(path: &Path, work: impl FnOnce(&Log) -> T) -> Result<Option<T>> {
    let read = || {
        let mut file = std::fs::File::open(path)?;
        let mut words = vec![0u64; file.metadata()?.len() as usize / 8];
        file.read_exact(bytemuck::cast_slice_mut(&mut words)).map(|()| words)
    };
    let mut words = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(Log::read(&mut words).as_ref().map(work))
}

impl Recording {
    /// Reads the logs of the most recent job among `paths`. Incomplete logs are skipped, since a PE
    /// that was killed during start-up may have left one.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut headers = Vec::new();
        for path in paths {
            headers.extend(with_log(path, |log| (*log.header, path))?);
        }
        let Some(&(latest, _)) = headers.iter().max_by_key(|(header, _)| header.opened) else {
            bail!(
                "no PE has left a {} there; did the program initialize?",
                LogHeader::current_version()
            )
        };
        headers.retain(|(header, _)| (header.job, header.pes) == (latest.job, latest.pes));
        headers.sort_by_key(|(header, _)| header.pe);
        let pes = latest.pes as usize;
        let start = headers.iter().fold(latest.opened, |first, (h, _)| first.min(h.opened));
        let groups = pes.div_ceil(pes.div_ceil(GROUPS));
        let mut all = Self {
            logs: headers.iter().map(|(_, path)| path.to_path_buf()).collect(),
            command: headers[0].0.command.to_string(),
            pes,
            start,
            end: start,
            calls: Vec::new(),
            dropped: 0,
            traffic: vec![vec![0; groups]; groups],
            sizes: [0; SIZES],
            sites: BTreeMap::new(),
        };
        for (_, path) in headers {
            with_log(path, |log| all.add(log))?;
        }
        all.calls.sort_by_key(|call| call.event.start);
        all.end =
            all.calls.iter().fold(start, |end, call| end.max(call.event.start).max(call.event.end));
        Ok(all)
    }

    fn add(&mut self, log: &Log) {
        let (pe, groups) = (log.header.pe as usize, self.traffic.len());
        let own = self.group(pe);
        for (peer, traffic) in log.traffic.iter().enumerate() {
            let other = self.group(peer);
            self.traffic[own][other] += traffic.sent;
            self.traffic[other][own] += traffic.fetched;
        }
        for (total, count) in self.sizes.iter_mut().zip(log.header.sizes) {
            *total += count;
        }
        let mut sites = BTreeMap::new();
        for (index, tally) in log.sites.iter().enumerate().filter(|(_, tally)| tally.calls > 0) {
            let site = Rc::new((tally.routine.to_string(), tally.place.to_string()));
            let totals = self.sites.entry(site.clone()).or_insert(Totals {
                calls: 0,
                time: 0,
                blocked: vec![0; groups],
            });
            (totals.calls, totals.time) = (totals.calls + tally.calls, totals.time + tally.time);
            totals.blocked[own] += tally.blocked;
            sites.insert(index as u16, site);
        }
        let call =
            |&event: &Event| Some(TracedCall { pe, site: sites.get(&event.site)?.clone(), event });
        self.calls.extend(log.events().filter_map(call));
        self.dropped += log.header.events.saturating_sub(log.ring.len() as u64);
    }

    /// The number of PEs in each group.
    pub fn group_size(&self) -> usize {
        self.pes.div_ceil(GROUPS)
    }

    pub fn group(&self, pe: usize) -> usize {
        pe / self.group_size()
    }

    /// Messages for the user about dropped events and missing logs.
    pub fn notices(&self) -> Vec<String> {
        let (kept, dropped, missing) = (self.calls.len(), self.dropped, self.pes - self.logs.len());
        let mut notices = Vec::new();
        notices.extend((dropped > 0).then(|| {
            format!("The trace dropped {dropped} early events and kept the latest {kept}. Totals count them all.")
        }));
        notices.extend(
            (missing > 0).then(|| format!("{missing} of the {} PEs left no log.", self.pes)),
        );
        notices
    }
}
