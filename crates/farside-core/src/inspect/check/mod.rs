//! The checker: it finds the program's mistakes, and explains them.
//!
//! Bounds are checked where addresses are, in [`crate::memory::objects`].
//!
//! | File | Job |
//! |---|---|
//! | `access`, `shadow`, `vector_clock`, `history` | One PE's history, and the rule for a race |
//! | `histories`, `sites`, `remote`, `windows` | Querying the history of a PE of this node, or of another |
//! | `threads`, `sampling`, `races` | The clocks of this PE's threads, and the state of its contexts |
//! | `stream_id`, `operations`, `transfers`, `plain` | What streams, windows and instrumented code do |
//! | `pending_buffers`, `calls`, `deadlock` | The other mistakes |
//! | `race_report`, `reports`, `suppressions` | What the user is told |

mod access;
mod calls;
mod deadlock;
mod histories;
mod history;
mod operations;
mod pending_buffers;
mod plain;
mod race_report;
mod races;
mod remote;
mod reports;
mod sampling;
mod shadow;
mod sites;
mod stream_id;
mod suppressions;
mod threads;
mod transfers;
mod vector_clock;
mod windows;

pub use access::ByteId;
pub use calls::Extremes;
pub use races::{Completion, SyncObject};
pub use stream_id::StreamId;
pub use transfers::CheckedTransfer;
pub use windows::WindowMemory;

use crate::config::Config;
use crate::error::{Fatal, Result};
use crate::kernel::hash::digest;
use crate::memory::regions::{MessageRegion, RegionId, RegionTable};
use crate::memory::{LateMemory, Offset};
use crate::os::file::SharedFile;
use crate::os::instrumentation::recorder;
use crate::os::stdio::say;
use crate::pe::{Locality, Pe, PeSet};
use crate::protocol::Network;
use crate::site::Site;
use crate::sync::lock;
use deadlock::DeadlockDetector;
use histories::{FoundRaces, Histories};
use pending_buffers::PendingBuffers;
use races::{Location, RaceDetector};
use reports::{REPORT_TIMEOUT, Reports};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use windows::Windows;

/// One PE's checker.
pub struct Checker {
    locality: Locality,
    memory: LateMemory,
    /// Whether the PE is in the job. Outside it, no peer would answer a query.
    is_active: AtomicBool,
    /// Whether the program is instrumented, and whether it has a pointer into a peer's memory.
    is_instrumented: AtomicBool,
    has_pointers: AtomicBool,
    /// Whether the PEs synchronise through an MPI library that the checker cannot see.
    is_blind: bool,
    histories: Option<Arc<Histories>>,
    pub windows: Windows,
    found: FoundRaces,
    recent_calls: calls::RecentCalls,
    /// A thread may wait for the network while it holds this, so nothing that runs in a wait takes it.
    state: Mutex<CheckerState>,
    /// The locks that this PE holds, and where it took them.
    locks: Mutex<BTreeMap<u64, &'static Site>>,
    deadlock: Arc<DeadlockDetector>,
    pub reports: Arc<Reports>,
}

struct CheckerState {
    races: Option<RaceDetector>,
    buffers: PendingBuffers,
    instructions: plain::Instructions,
    streams: u64,
}

impl Checker {
    pub fn new(
        (config, file): (&Config, &SharedFile),
        locality: Locality,
        memory: LateMemory,
        fatal: Fatal,
    ) -> Result<Arc<Self>> {
        let finds_races = locality.world().size() <= races::MAX_PES;
        let is_blind = config.is_hosted && recorder().is_none();
        if locality.me() == Pe(0) && !finds_races {
            let most = races::MAX_PES;
            say(format_args!("farside: races are not checked in a job of over {most} PEs"));
        } else if locality.me() == Pe(0) && is_blind {
            say(format_args!(
                "farside: races between ranks are checked only under `farside mpi --check`"
            ));
        }
        let histories =
            finds_races.then(|| Histories::new(file, locality).map(Arc::new)).transpose()?;
        let state = CheckerState {
            races: histories.clone().map(RaceDetector::new),
            buffers: PendingBuffers::default(),
            instructions: Default::default(),
            streams: 0,
        };
        Ok(Arc::new(Self {
            locality,
            memory,
            is_active: false.into(),
            is_instrumented: false.into(),
            has_pointers: false.into(),
            is_blind,
            histories,
            windows: Windows::default(),
            found: FoundRaces::default(),
            recent_calls: calls::RecentCalls::new(file)?,
            state: state.into(),
            locks: Mutex::default(),
            deadlock: DeadlockDetector::new(file, locality)?.into(),
            reports: Reports::new(config, file, locality, fatal)?.into(),
        }))
    }

    /// Starts to serve the checkers of other nodes, and to reach them.
    pub fn connect(self: &Arc<Self>, network: &Arc<Network>, regions: &RegionTable) {
        let (checker, reports, deadlock) =
            (Arc::downgrade(self), self.reports.clone(), self.deadlock.clone());
        let query = move |message: &mut [u8]| {
            let checker = checker.upgrade()?;
            remote::serve(checker.histories.as_ref()?, (&checker.windows, &checker.found), message)
        };
        regions.set(RegionId::HISTORY, MessageRegion::of(query));
        regions.set(RegionId::REPORTS, MessageRegion::of(move |message| reports.serve(message)));
        regions.set(RegionId::WAITS, MessageRegion::of(move |message| deadlock.serve(message)));
        self.reports.connect(network);
        self.deadlock.connect(network);
        if let Some(races) = &mut lock(&self.state).races {
            races.network = Some(network.shared_stream());
        }
    }

    /// Says whether this PE is in the job. Before it leaves, it reports what it has found.
    pub fn set_active(&self, is_active: bool) {
        self.catch_up();
        self.is_active.store(is_active, Relaxed);
    }

    /// Checks the calling thread's loads and stores so far, and reports the races that other nodes' operations have had here.
    #[inline]
    pub fn catch_up(&self) {
        if let Some(recorder) = recorder() {
            (recorder.flush)();
        }
        self.report_found();
    }

    #[inline]
    fn with_state<T>(&self, work: impl FnOnce(&mut CheckerState) -> T) -> Option<T> {
        let mut state = self.is_active.load(Relaxed).then(|| lock(&self.state))?;
        let outcome = work(&mut state);
        if let Some(races) = state.races.as_mut().filter(|races| !races.races.is_empty()) {
            self.keep_real_races(races);
        }
        drop(state);
        self.report_found();
        Some(outcome)
    }

    #[inline]
    fn with_races(&self, work: impl FnOnce(&mut RaceDetector)) {
        self.with_state(|state| state.races.as_mut().map(work));
    }

    /// Where these bytes of this process are.
    #[inline]
    fn locate(&self, address: usize, len: usize) -> Location {
        if let Some((pe, offset)) = self.memory.get().locate_shared(address, len) {
            return Location { pe, start: offset.into(), is_shared: true };
        }
        let window = self.windows.locate(address, len);
        let (pe, address) = window.unwrap_or((self.locality.me(), address));
        Location { pe, start: ByteId::at(address), is_shared: window.is_some() }
    }

    /// Describes a range of symmetric memory for a report: which object it is in, and which bytes
    /// of the object.
    pub fn name(&self, offset: Offset, len: usize) -> String {
        let memory = self.memory.get();
        memory.name(memory.span_at(offset, len).local().start().addr(), len)
    }

    /// Notes that a wait or a test has read these bytes.
    pub fn saw(&self, pe: Pe, start: ByteId, len: usize) {
        self.with_races(|races| {
            races.saw((pe, 0), start, len);
            plain::acquire_flag_stores(races);
        });
    }

    /// Like [`Self::saw`], for bytes of this PE's part of a window.
    pub fn saw_in_window(&self, address: usize, len: usize) {
        self.saw(self.locality.me(), ByteId::at(address), len);
    }

    /// Notes a barrier, so that a report can say when the program has relied on it for a shared
    /// context.
    pub fn note_barrier(&self) {
        self.with_state(|state| {
            state.buffers.note_barrier();
            state.races.as_mut().map(RaceDetector::note_barrier)
        });
    }

    /// Notes that this PE may go on to store through a pointer into a peer's memory.
    pub fn may_store(&self) {
        self.has_pointers.store(true, Relaxed);
        self.with_races(RaceDetector::release_to_waits);
    }

    /// Notes that this PE has obtained its first pointer into the memory of `pe`.
    pub fn expose(&self, pe: Pe) {
        self.catch_up();
        self.with_races(|races| races.expose(pe));
        self.may_store();
    }

    /// What the calling thread has done so far comes before what any thread does after it next acquires `object`.
    pub fn release(&self, object: SyncObject) {
        self.catch_up();
        self.with_races(|races| races.release(object));
    }

    pub fn acquire(&self, object: SyncObject) {
        self.with_races(|races| races.acquire(object));
    }

    /// Notes that the calling thread starts a plan or a nonblocking collective, or has found one to have ended.
    pub fn meet_background(&self, starts: bool) {
        if self.is_instrumented.load(Relaxed) {
            self.with_races(|races| match starts {
                true => races.threads_to_change().start_background(),
                false => races.threads_to_change().join_background(),
            });
        }
    }

    fn lock_object(&self, Offset(word): Offset) -> SyncObject {
        let key = digest(word);
        SyncObject::lock(Pe((key >> 32) as usize % self.locality.world().size()), key)
    }

    pub fn locked(&self, word: Offset) {
        lock(&self.locks).insert(word.0, Site::current_or_unknown());
        self.acquire(self.lock_object(word));
    }

    pub fn unlocking(&self, word: Offset) {
        if lock(&self.locks).remove(&word.0).is_none() {
            let name = self.name(word, 8);
            self.reports.fail(format_args!("this PE does not hold the lock in {name}"));
        }
        self.release(self.lock_object(word));
    }

    /// Describes the locks that this PE holds, for the report of a hang.
    pub fn held_locks(&self) -> String {
        let describe = |(&word, site): (&u64, &&Site)| {
            format!(", holding {} since {site}", self.name(Offset(word), 8))
        };
        lock(&self.locks).iter().map(describe).collect()
    }

    /// Checks that all members are making the same blocking collective call, which `key`
    /// identifies, and joins their vector clocks.
    pub fn inspect_collective(
        &self,
        key: u64,
        member: (&PeSet, usize),
        call: impl Display,
        extremes: Extremes,
    ) -> Result<()> {
        let site = Site::current_or_unknown();
        let (call, object) = (call.to_string(), SyncObject::collective(member.0.pe(0), key));
        self.release(object);
        let describe = || format!("{site}: {call}");
        if let Some(problem) =
            calls::compare(member, digest((&call, site.signature)), describe, extremes)?
        {
            // Every member has the same report, so the others leave it to rank 0.
            std::thread::sleep(if member.1 == 0 { Duration::ZERO } else { REPORT_TIMEOUT });
            self.reports.fail(problem);
        }
        self.acquire(object);
        Ok(())
    }

    /// Like [`Self::inspect_collective`], at the start of a nonblocking call. It does not wait for
    /// the other members.
    pub fn begin_nonblocking(&self, key: u64, members: &PeSet, call: impl Display) {
        let site = Site::current_or_unknown();
        let call = call.to_string();
        let describe = || format!("{site}: {call}");
        let identity = digest((&call, site.signature));
        if let Some(problem) = self.recent_calls.enter(key, self.locality.me(), identity, describe)
        {
            self.reports.fail(problem);
        }
        self.with_races(|races| {
            races.release(SyncObject::nonblocking_collective(members.pe(0), key))
        });
    }

    /// Notes that this thread's wait is still unsatisfied, and returns whether this PE has found a deadlock. `moves` counts
    /// the PE's background work.
    pub fn is_deadlocked(&self, moves: u64) -> bool {
        self.report_found();
        self.is_active.load(Relaxed) && self.deadlock.poll(moves)
    }

    /// Notes that this thread's wait is over.
    pub fn woke(&self) {
        self.deadlock.woke();
    }
}
