//! Telling the user of mistakes: ending the job at the first, or under `--check=all`, reporting each once.

use super::suppressions::Suppressions;
use crate::config::{Check, Config};
use crate::error::{Error, Fatal, Result};
use crate::inspect::shared_mutex::SharedMutexes;
use crate::kernel::hash::digest;
use crate::memory::regions::RegionId;
use crate::os::file::SharedFile;
use crate::os::stdio::say;
use crate::pe::{Locality, Pe};
use crate::progress::poll_list::without_queues;
use crate::protocol::{Network, NetworkStream};
use crate::site::Site;
use crate::sync::lock;
use std::collections::HashSet;
use std::fmt::Display;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

/// How long a PE waits for another PE to report a mistake and end the job, before it does so
/// itself.
pub const REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The most mistakes that a job reports.
const MAX_REPORTS: usize = 1000;
/// Stands for the mistake that ends the job.
const FATAL: u64 = 1;

pub struct Reports {
    locality: Locality,
    fatal: Fatal,
    goes_on: bool,
    suppressions: Suppressions,
    /// The hashes of the mistakes that some PE has taken on to report. PE 0's node has those of the whole job.
    claimed: SharedMutexes,
    network: OnceLock<NetworkStream>,
    /// The hashes of the mistakes that this PE has dealt with, and the sites of those that were races.
    settled: Mutex<(HashSet<u64>, HashSet<String>)>,
    printed: AtomicUsize,
}

impl Reports {
    pub fn new(
        config: &Config,
        file: &SharedFile,
        locality: Locality,
        fatal: Fatal,
    ) -> Result<Self> {
        let suppressions = config.suppressions.as_deref().map(Suppressions::read).transpose()?;
        Ok(Self {
            locality,
            fatal,
            goes_on: config.check == Some(Check::All),
            suppressions: suppressions.unwrap_or_default(),
            claimed: SharedMutexes::map(file, 1, 8 * (MAX_REPORTS + 1))?,
            network: OnceLock::new(),
            settled: Mutex::default(),
            printed: 0.into(),
        })
    }

    pub fn connect(&self, network: &Arc<Network>) {
        if !self.locality.has(Pe(0)) {
            self.network.get_or_init(|| network.shared_stream());
        }
    }

    /// Whether no PE of this node has claimed this mistake before.
    fn claim_on_node(&self, hash: u64) -> bool {
        self.claimed.with(0, |mut contents| {
            let (fatal, others) = contents.take::<u64>(MAX_REPORTS + 1).split_at_mut(1);
            let entries = if hash == FATAL { fatal } else { others };
            let entry = entries.iter_mut().find(|entry| [0, hash].contains(entry));
            entry.is_some_and(|entry| std::mem::replace(entry, hash) == 0)
        })
    }

    /// Answers another node's claim.
    pub fn serve(&self, message: &mut [u8]) -> Option<()> {
        let word: &mut [u8; 8] = message.try_into().ok()?;
        *word = u64::from(self.claim_on_node(u64::from_le_bytes(*word))).to_le_bytes();
        Some(())
    }

    fn claim(&self, hash: u64) -> bool {
        let Some(stream) = self.network.get() else { return self.claim_on_node(hash) };
        let mut message = hash.to_le_bytes();
        without_queues(|| stream.exchange_message(Pe(0), RegionId::REPORTS, &mut message));
        message[0] == 1
    }

    /// Reports `problem` and ends the job. Only the first such mistake on a node is reported, since the
    /// others often follow from it.
    #[cold]
    pub fn fail(&self, problem: impl Display) -> ! {
        if !self.claim_on_node(FATAL) {
            std::thread::sleep(REPORT_TIMEOUT);
        }
        (self.fatal)(Some(&Error::Mistake(problem.to_string())))
    }

    /// Reports a mistake that the program can go on after, unless it is suppressed. It involves these two sites, which may be the same.
    #[cold]
    pub fn report(&self, sites: [&str; 2], problem: impl Display) {
        let hash = digest((sites[0].min(sites[1]), sites[0].max(sites[1]))) | 2;
        if !lock(&self.settled).0.insert(hash) || self.suppressions.cover(sites) {
            return;
        } else if !self.goes_on {
            self.fail(problem);
        }
        if self.claim(hash) {
            self.printed.fetch_add(1, Relaxed);
            say(format_args!("{}: {}: {problem}", self.locality.me(), Site::current_or_unknown()));
        }
    }

    /// Like [`Self::report`], for a race between two accesses.
    pub fn report_race(&self, sites: [&str; 2], problem: impl Display) {
        lock(&self.settled).1.extend(sites.map(str::to_owned));
        self.report(sites, problem);
    }

    /// Whether this PE has dealt with a race that involves this site.
    pub fn has_race_at(&self, site: &str) -> bool {
        lock(&self.settled).1.contains(site)
    }

    /// If this PE has reported mistakes and gone on, says so, and returns true. Its process must then fail.
    pub fn conclude(&self) -> bool {
        let (me, count) = (self.locality.me(), self.printed.swap(0, Relaxed));
        if count > 0 {
            let mistakes = if count == 1 { "mistake" } else { "mistakes" };
            say(format_args!("{me}: --check has reported {count} {mistakes} on this PE"));
        }
        count > 0
    }
}
