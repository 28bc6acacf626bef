//! The histories of a node's PEs, and the queries that threads make of them.
//!
//! A PE's history lies in the shared memory of its node. A thread of that node runs its query itself.
//! A thread of another node sends the query to that PE, which runs the same code: see `remote`.

use super::access::{ATOMIC, AtomicType, PLAIN, RecordedAccess, WRITES};
use super::history::{Conflict, History, Milestone, word_at, word_count};
use super::sites::SiteTable;
use super::vector_clock::{Clock, Dimensions, SharedClocks};
use crate::error::{Result, cannot};
use crate::inspect::shared_mutex::SharedMutexes;
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, SharedArray};
use crate::pe::{Locality, Pe};
use crate::sync::lock;
use bytemuck::{CheckedBitPattern, NoUninit};
use rustc_hash::FxHashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*, fence};

/// The number of clocks that each PE keeps for synchronisation objects: collective calls, locks and MPI's
/// messages. Each object hashes to one.
pub const OBJECTS: usize = 1 << 10;

/// What a [`Query`] asks for.
#[derive(Clone, Copy, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum Operation {
    /// Records the access, and its signal at `argument` unless that is [`NO_SIGNAL`].
    Record,
    /// The thread has waited on the bytes of the access.
    Saw,
    /// An atomic has fetched the word of the access.
    Fetched,
    /// The [`Milestone`]s of those names.
    Completed,
    FetchedLocally,
    Barrier,
    /// On the synchronisation object `argument`.
    Release,
    Acquire,
    /// Whether the put whose source is the access has arrived.
    HasArrived,
}

pub const NO_SIGNAL: u64 = u64::MAX;

/// A query, apart from the clock of its thread.
#[derive(Clone, Copy, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Query {
    pub operation: Operation,
    pub access: RecordedAccess,
    pub argument: u64,
    /// The number below which a fence orders the context's operations before the access.
    pub fenced: u64,
    /// Unless this is 0, the access counts its bytes from the start of the window that has this id.
    pub window: u64,
}

impl Query {
    #[inline]
    pub fn new(operation: Operation, access: RecordedAccess, argument: u64) -> Self {
        Self { operation, access, argument, fenced: 0, window: 0 }
    }
}

/// A race on the memory of `pe`.
pub struct Race {
    pub pe: Pe,
    pub conflict: Conflict,
    /// If the earlier access is a put's source, this is no race once the put has arrived. Only the put's target can tell whether
    /// a thread with this clock, the later access's, knew that.
    pub excuse: Option<Vec<u64>>,
}

/// Races that have been found and not yet reported.
#[derive(Default)]
pub struct FoundRaces {
    is_any: AtomicBool,
    races: Mutex<Vec<Race>>,
}

impl FoundRaces {
    pub fn add(&self, races: impl IntoIterator<Item = Race>) {
        /// A PE that stays out of the library reports nothing meanwhile.
        const MOST: usize = 1 << 12;
        let mut all = lock(&self.races);
        all.extend(races);
        all.truncate(MOST);
        self.is_any.store(!all.is_empty(), Relaxed);
    }

    #[inline]
    pub fn is_any(&self) -> bool {
        self.is_any.load(Relaxed)
    }

    pub fn take(&self) -> Vec<Race> {
        let mut all = lock(&self.races);
        self.is_any.store(false, Relaxed);
        std::mem::take(&mut all)
    }
}

pub struct Histories {
    pub locality: Locality,
    pub dimensions: Dimensions,
    pub sites: SiteTable,
    histories: SharedMutexes,
    objects: SharedMutexes,
    /// For each PE of the node and each of its sync words: the number of atomics that have been announced there.
    announcements: SharedArray<AtomicU64>,
    /// The pairs of sites whose race this process has dealt with.
    pub settled: Mutex<FxHashSet<[u16; 2]>>,
}

impl Histories {
    pub fn new(file: &SharedFile, locality: Locality) -> Result<Self> {
        let (dimensions, pes) = (Dimensions::of(locality.world().size()), locality.node().size());
        let counters = file.map_section(8 * pes * word_count(dimensions.pes), Alignment::ANY);
        Ok(Self {
            locality,
            dimensions,
            announcements: counters.map_err(cannot("map the checker's memory"))?.0.into(),
            sites: SiteTable::new(file)?,
            histories: SharedMutexes::map(file, pes, History::bytes(dimensions))?,
            objects: SharedMutexes::map(file, pes, SharedClocks::bytes(OBJECTS, dimensions))?,
            settled: Mutex::default(),
        })
    }

    #[inline]
    fn index(&self, pe: Pe) -> usize {
        self.locality.index_of(pe).expect("the PE is on this node")
    }

    /// Runs `work`, which must be brief, on the history of a PE of this node.
    #[inline]
    pub fn with<T>(&self, pe: Pe, work: impl FnOnce(&mut History) -> T) -> T {
        self.histories
            .with(self.index(pe), |contents| work(&mut History::new(contents, self.dimensions)))
    }

    /// A count that changes when an atomic is announced on this sync word of `pe`, if that PE is on this node.
    #[inline]
    pub fn announcements(&self, pe: Pe, word: usize) -> Option<&AtomicU64> {
        let index = self.locality.index_of(pe)?;
        Some(&self.announcements[index * word_count(self.dimensions.pes) + word])
    }

    /// Adds the races of `access` with what is in `history` to `races`. See [`History::find_races`].
    #[inline]
    pub fn find_races(
        &self,
        (pe, history): (Pe, &History),
        (access, clock): (&RecordedAccess, &Clock),
        fenced: impl Fn(u16) -> u64,
        races: &mut Vec<Race>,
    ) {
        history.find_races(access, clock, fenced, |earlier| {
            let identity =
                |access: &RecordedAccess| (access.site, access.is(PLAIN).then_some(access.number));
            let is_listed = |Race { conflict, .. }: &Race| {
                !earlier.is_pending_source()
                    && (identity(&conflict.earlier), identity(&conflict.later))
                        == (identity(earlier), identity(access))
            };
            if !races.iter().any(is_listed)
                && !lock(&self.settled).contains(&[earlier.site, access.site])
            {
                let conflict = history.diagnose(*earlier, *access, clock);
                let may_be_excused = earlier.is_pending_source() && conflict.knew_of_earlier;
                races.push(Race { pe, conflict, excuse: may_be_excused.then(|| clock.to_vec()) });
            }
        });
    }

    /// Records an access, and its signal if it has one. A write that `announces` may be a flag. Call this before making the
    /// access, so that any thread that sees the data also finds it in the history.
    #[inline]
    pub fn record(
        &self,
        pe: Pe,
        &Query { mut access, argument: signal, fenced: own_fenced, .. }: &Query,
        clock: &Clock,
        fenced: impl Fn(u16) -> u64,
        races: &mut Vec<Race>,
    ) {
        let word = self.with(pe, |history| {
            let mut word = None;
            if signal != NO_SIGNAL {
                let mut change = RecordedAccess {
                    start: signal,
                    end: signal + 8,
                    kind: access.kind | WRITES | ATOMIC,
                    atomic_type: AtomicType { size: 8, class: AtomicType::INTEGER },
                    ..access
                };
                word = Some(history.announce(&mut change, own_fenced, clock));
                (access.word, access.version) = (change.word, change.version);
                self.find_races((pe, history), (&change, clock), &fenced, races);
                history.insert(&change);
            } else if access.is(WRITES) {
                let index = history.announce(&mut access, own_fenced, clock);
                word = (access.is(ATOMIC | PLAIN) && access.is_word()).then_some(index);
            }
            if access.end > access.start {
                self.find_races((pe, history), (&access, clock), &fenced, races);
                history.insert(&access);
            }
            word
        });
        if let Some(count) = word.and_then(|word| self.announcements(pe, word)) {
            count.fetch_add(1, Release);
        }
        fence(Release); // Pairs with the acquiring read of the write that follows.
    }

    /// Runs a query on the history of a PE of this node. `clock` is that of the querying thread.
    #[inline]
    pub fn run(&self, pe: Pe, query: &Query, clock: &mut Vec<u64>, races: &mut Vec<Race>) -> bool {
        let Query { operation, access, argument, fenced, .. } = query;
        let learn = |milestone| self.with(pe, |history| history.learn(milestone, access, clock));
        match operation {
            Operation::Record => {
                let fenced = |context| if context == access.context { *fenced } else { 0 };
                self.record(pe, query, clock, fenced, races);
            }
            Operation::Saw => self.with(pe, |history| history.observe_all(access, clock)),
            Operation::Fetched => {
                let word = word_at(access.start, true, self.dimensions.pes);
                self.with(pe, |history| history.observe(word, access.thread, clock));
            }
            Operation::Completed => learn(Milestone::Completed),
            Operation::FetchedLocally => learn(Milestone::Fetched),
            Operation::Barrier => learn(Milestone::Barrier),
            Operation::Release | Operation::Acquire => {
                self.objects.with(self.index(pe), |mut contents| {
                    let mut objects = SharedClocks::take(&mut contents, OBJECTS, self.dimensions);
                    match operation {
                        Operation::Release => objects.release(*argument as usize % OBJECTS, clock),
                        _ => objects.acquire(*argument as usize % OBJECTS, clock),
                    }
                })
            }
            Operation::HasArrived => {
                return self.with(pe, |history| history.has_arrived(access, clock));
            }
        }
        false
    }
}
