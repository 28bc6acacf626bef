//! The checker: it ends the job at the program's first mistake, and explains it.
//!
//! Bounds are checked where addresses are, in [`crate::memory::objects`].

mod calls;
mod deadlock;
mod history;
mod operations;
mod pending_buffers;
mod races;
mod repeats;
mod shadow;
mod vector_clock;
mod verdict;

pub use calls::Extremes;
pub use operations::Account;

use crate::error::{Error, Fatal, Result};
use crate::inspect::shared_mutex::{SharedMutexes, Text};
use crate::kernel::hash::digest;
use crate::memory::{LateMemory, Offset};
use crate::os::file::SharedFile;
use crate::os::stdio::say;
use crate::pe::{Locality, Pe, PeSet};
use crate::site::Site;
use crate::sync::lock;
use deadlock::Deadlock;
use pending_buffers::PendingBuffers;
use races::Races;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::Duration;

/// The sites of a PE that its peers can name. The last stands for all the rest.
const SITES: usize = 1 << 13;
type SiteText = Text<256>;
/// How long a PE leaves it to another to end the job.
const PATIENCE: Duration = Duration::from_secs(5);

/// One PE's checker.
pub struct Checker {
    locality: Locality,
    memory: LateMemory,
    fatal: Fatal,
    /// Each PE's sites, in words.
    sites: SharedMutexes,
    register: calls::Register,
    /// Whether some PE of the node has found a mistake.
    is_refused: SharedMutexes,
    state: Mutex<State>,
    deadlock: Option<Mutex<Deadlock>>,
}

struct State {
    races: Option<Races>,
    buffers: PendingBuffers,
    /// The locks that this PE holds, and where it took them.
    locks: BTreeMap<u64, &'static Site>,
    /// Which sites its peers can name.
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
        let finds_races = locality.is_whole() && locality.world().size() <= races::MAX_PES;
        if locality.me() == Pe(0) && !locality.is_whole() {
            say(format_args!(
                "farside: races and deadlocks are not checked in a job of several nodes"
            ));
        } else if locality.me() == Pe(0) && !finds_races {
            say(format_args!(
                "farside: races are not checked in a job of over {} PEs",
                races::MAX_PES
            ));
        }
        let races = finds_races.then(|| Races::new(file, locality)).transpose()?;
        let deadlock =
            locality.is_whole().then(|| Deadlock::new(file, locality)).transpose()?.map(Mutex::new);
        let sites = SharedMutexes::map(
            file,
            if finds_races { locality.world().size() } else { 0 },
            SITES * size_of::<SiteText>(),
        )?;
        let (buffers, locks) = Default::default();
        let state =
            State { races, buffers, locks, published: vec![false; SITES], streams: 0 }.into();
        Ok(Self {
            locality,
            memory,
            fatal,
            sites,
            register: calls::Register::new(file)?,
            is_refused: SharedMutexes::map(file, 1, 1)?,
            state,
            deadlock,
        })
    }

    /// Ends the job. On a node only the first mistake is explained, since others often follow from it.
    #[cold]
    pub fn refuse(&self, problem: impl Display) -> ! {
        if self.is_refused.with(0, |mut contents| std::mem::replace(contents.one::<u8>(), 1)) == 1 {
            std::thread::sleep(PATIENCE);
        }
        (self.fatal)(Some(&Error::Mistake(problem.to_string())))
    }

    fn must(&self, outcome: Result<(), String>) {
        outcome.unwrap_or_else(|problem| self.refuse(problem));
    }

    fn with_races(&self, work: impl FnOnce(&mut Races)) {
        if let Some(races) = &mut lock(&self.state).races {
            work(races);
        }
    }

    /// Says which bytes of which object these are.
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
        self.with_races(Races::quiet_all);
        let outcome = lock(&self.state).buffers.end_all();
        self.must(outcome);
    }

    /// Notes a barrier, so that a report can say when the program has relied on it for a shared context.
    pub fn note_barrier(&self) {
        self.with_races(Races::note_barrier);
        lock(&self.state).buffers.note_barrier();
    }

    /// Notes that this PE may go on to store through `shmem_ptr`.
    pub fn may_store(&self) {
        self.with_races(Races::offer_to_waits);
    }

    /// Notes that it has its first pointer into the memory of `pe`.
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
            self.refuse(format_args!("this PE does not hold the lock in {}", self.name(word, 8)));
        }
        self.with_races(|races| races.unlock(word));
    }

    /// Compares a blocking collective call, which `key` names, and synchronises the members' clocks.
    pub fn inspect_collective(
        &self,
        key: u64,
        member: (PeSet, usize),
        call: impl Display,
        extremes: Extremes,
    ) -> Result<()> {
        let (site, call) = (Site::current_or_unknown(), call.to_string());
        self.with_races(|races| races.offer(key));
        let describe = || format!("{site}: {call}");
        if let Some(problem) =
            calls::compare(member, digest((&call, site.signature)), describe, extremes)?
        {
            // One message is enough.
            std::thread::sleep(if member.1 == 0 { Duration::ZERO } else { PATIENCE });
            self.refuse(problem);
        }
        self.with_races(|races| races.gather(key));
        Ok(())
    }

    /// The same for the beginning of a nonblocking call, which waits for nobody.
    pub fn begin(&self, key: u64, call: impl Display) {
        let (site, call) = (Site::current_or_unknown(), call.to_string());
        let describe = || format!("{site}: {call}");
        let problem =
            self.register.enter(key, self.locality.me(), digest((&call, site.signature)), describe);
        self.must(problem.map_or(Ok(()), Err));
        self.with_races(|races| races.offer(key));
    }

    /// Notes the end of that call.
    pub fn finish(&self, key: u64) {
        self.with_races(|races| races.gather(key));
    }

    /// Notes that this thread's wait has failed again.
    pub fn look(&self, wait: impl FnOnce() -> String, moves: u64) {
        let Some(deadlock) = &self.deadlock else { return };
        let locks = lock(&self.state).locks.clone();
        let held = locks
            .iter()
            .map(|(&word, site)| format!(", holding {} since {site}", self.name(Offset(word), 8)));
        let report = lock(deadlock).look(held.fold(wait(), |text, held| text + &held), moves);
        self.must(report.map_or(Ok(()), Err));
    }

    /// Notes that it is over.
    pub fn woke(&self) {
        self.deadlock.iter().for_each(|deadlock| lock(deadlock).woke());
    }
}
