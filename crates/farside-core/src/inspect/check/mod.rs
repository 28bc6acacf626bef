//! The checker: it ends the job at the program's first mistake, and explains it.
//!
//! Bounds are checked where addresses are, in [`crate::memory::objects`].

mod calls;
mod deadlock;
mod history;
mod operations;
mod pending_buffers;
mod race_report;
mod races;
mod sampling;
mod shadow;
pub mod transfers;
mod vector_clock;

pub use calls::Extremes;
pub use operations::StreamId;

use crate::error::{Error, Fatal, Result};
use crate::inspect::shared_mutex::{SharedMutexes, Text};
use crate::kernel::hash::digest;
use crate::memory::{LateMemory, Offset};
use crate::os::file::SharedFile;
use crate::os::stdio::say;
use crate::pe::{Locality, Pe, PeSet};
use crate::site::Site;
use crate::sync::lock;
use deadlock::DeadlockDetector;
use pending_buffers::PendingBuffers;
use races::RaceDetector;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::Duration;

/// The number of a PE's call sites that its peers can name in a report. All further sites share the
/// last index.
const SITES: usize = 1 << 13;
type SiteText = Text<256>;
/// How long a PE waits for another PE to report a mistake and end the job, before it does so
/// itself.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// One PE's checker.
pub struct Checker {
    locality: Locality,
    memory: LateMemory,
    fatal: Fatal,
    /// Each PE's call sites as text, so that any PE can name both sides of a race.
    sites: SharedMutexes,
    recent_calls: calls::RecentCalls,
    /// Whether some PE of the node has found a mistake.
    has_failed: SharedMutexes,
    state: Mutex<CheckerState>,
    deadlock: Option<Mutex<DeadlockDetector>>,
}

struct CheckerState {
    races: Option<RaceDetector>,
    buffers: PendingBuffers,
    /// The locks that this PE holds, and where it took them.
    locks: BTreeMap<u64, &'static Site>,
    /// By site index: whether this PE has written the site's text to `Checker::sites`.
    published: Vec<bool>,
    streams: u64,
}

impl Checker {
    pub fn new(
        file: &SharedFile,
        locality: Locality,
        memory: LateMemory,
        fatal: Fatal,
    ) -> Result<Self> {
        let finds_races = locality.is_single_node() && locality.world().size() <= races::MAX_PES;
        if locality.me() == Pe(0) && !locality.is_single_node() {
            say(format_args!(
                "farside: races and deadlocks are not checked in a job of several nodes"
            ));
        } else if locality.me() == Pe(0) && !finds_races {
            say(format_args!(
                "farside: races are not checked in a job of over {} PEs",
                races::MAX_PES
            ));
        }
        let races = finds_races.then(|| RaceDetector::new(file, locality)).transpose()?;
        let deadlock = locality
            .is_single_node()
            .then(|| DeadlockDetector::new(file, locality))
            .transpose()?
            .map(Mutex::new);
        let sites = SharedMutexes::map(
            file,
            if finds_races { locality.world().size() } else { 0 },
            SITES * size_of::<SiteText>(),
        )?;
        let state = CheckerState {
            races,
            buffers: PendingBuffers::default(),
            locks: BTreeMap::new(),
            published: vec![false; SITES],
            streams: 0,
        }
        .into();
        Ok(Self {
            locality,
            memory,
            fatal,
            sites,
            recent_calls: calls::RecentCalls::new(file)?,
            has_failed: SharedMutexes::map(file, 1, 1)?,
            state,
            deadlock,
        })
    }

    /// Reports `problem` and ends the job. Only the first mistake on a node is reported, since the
    /// others often follow from it.
    #[cold]
    pub fn fail(&self, problem: impl Display) -> ! {
        if self.has_failed.with(0, |mut contents| std::mem::replace(contents.one::<u8>(), 1)) == 1 {
            std::thread::sleep(REPORT_TIMEOUT);
        }
        (self.fatal)(Some(&Error::Mistake(problem.to_string())))
    }

    fn fail_on_error(&self, outcome: Result<(), String>) {
        outcome.unwrap_or_else(|problem| self.fail(problem));
    }

    fn with_races(&self, work: impl FnOnce(&mut RaceDetector)) {
        if let Some(races) = &mut lock(&self.state).races {
            work(races);
        }
    }

    /// Describes a range of symmetric memory for a report: which object it is in, and which bytes
    /// of the object.
    pub fn name(&self, offset: Offset, len: usize) -> String {
        let memory = self.memory.get();
        let objects = memory.objects().expect("a checked job knows its objects");
        objects.name(memory.span_at(offset, len).local().start().addr(), len)
    }

    /// Notes that a wait or a test has read these bytes.
    pub fn saw(&self, pe: Pe, offset: Offset, len: usize) {
        self.with_races(|races| races.saw(pe, offset, len));
    }

    /// Notes that every context is complete.
    pub fn quiet_all(&self) {
        self.with_races(RaceDetector::quiet_all);
        let outcome = lock(&self.state).buffers.end_all();
        self.fail_on_error(outcome);
    }

    /// Notes a barrier, so that a report can say when the program has relied on it for a shared
    /// context.
    pub fn note_barrier(&self) {
        self.with_races(RaceDetector::note_barrier);
        lock(&self.state).buffers.note_barrier();
    }

    /// Notes that this PE may go on to store through `shmem_ptr`.
    pub fn may_store(&self) {
        self.with_races(RaceDetector::release_to_waits);
    }

    /// Notes that this PE has obtained its first pointer into the memory of `pe`.
    pub fn expose(&self, pe: Pe) {
        self.with_races(|races| races.expose(pe));
        self.may_store();
    }

    pub fn locked(&self, word: Offset) {
        lock(&self.state).locks.insert(word.0, Site::current_or_unknown());
        self.with_races(|races| races.fetched(Pe(0), word));
    }

    pub fn unlocking(&self, word: Offset) {
        if lock(&self.state).locks.remove(&word.0).is_none() {
            self.fail(format_args!("this PE does not hold the lock in {}", self.name(word, 8)));
        }
        self.with_races(|races| races.unlock(word));
    }

    /// Checks that all members are making the same blocking collective call, which `key`
    /// identifies, and joins their vector clocks.
    pub fn inspect_collective(
        &self,
        key: u64,
        member: (PeSet, usize),
        call: impl Display,
        extremes: Extremes,
    ) -> Result<()> {
        let site = Site::current_or_unknown();
        let call = call.to_string();
        self.with_races(|races| races.release(key));
        let describe = || format!("{site}: {call}");
        if let Some(problem) =
            calls::compare(member, digest((&call, site.signature)), describe, extremes)?
        {
            // Every member has the same report, so the others leave it to rank 0.
            std::thread::sleep(if member.1 == 0 { Duration::ZERO } else { REPORT_TIMEOUT });
            self.fail(problem);
        }
        self.with_races(|races| races.acquire(key));
        Ok(())
    }

    /// Like [`Self::inspect_collective`], at the start of a nonblocking call. It does not wait for
    /// the other members.
    pub fn begin_nonblocking(&self, key: u64, call: impl Display) {
        let site = Site::current_or_unknown();
        let call = call.to_string();
        let describe = || format!("{site}: {call}");
        let problem = self.recent_calls.enter(
            key,
            self.locality.me(),
            digest((&call, site.signature)),
            describe,
        );
        self.fail_on_error(problem.map_or(Ok(()), Err));
        self.with_races(|races| races.release(key));
    }

    /// Notes the end of a nonblocking collective call.
    pub fn finish_nonblocking(&self, key: u64) {
        self.with_races(|races| races.acquire(key));
    }

    /// Notes that this thread's wait is still unsatisfied, and ends the job if there is a deadlock.
    /// `wait` describes the wait, and `moves` counts the PE's background work.
    pub fn check_deadlock(&self, wait: impl FnOnce() -> String, moves: u64) {
        let Some(deadlock) = &self.deadlock else { return };
        let locks = lock(&self.state).locks.clone();
        let held = locks
            .iter()
            .map(|(&word, site)| format!(", holding {} since {site}", self.name(Offset(word), 8)));
        let report = lock(deadlock).poll(held.fold(wait(), |text, held| text + &held), moves);
        self.fail_on_error(report.map_or(Ok(()), Err));
    }

    /// Notes that this thread's wait is over.
    pub fn woke(&self) {
        if let Some(deadlock) = &self.deadlock {
            lock(deadlock).woke();
        }
    }
}
