//! One PE's side of race detection: its clock, its contexts, and every PE's history.
//!
//! A PE's threads and plans are treated as one sequential thread, so the checker need not see how
//! they synchronise. That can hide a race but never reports a false one.

use super::history::{BULK, CONTEXTS, History, word_at, word_count};
use super::sampling::AtomicSampler;
use super::shadow::{ATOMIC, RecordedAccess, SYNCHRONOUS, WRITES};
use super::vector_clock::join;
use crate::error::Result;
use crate::inspect::shared_mutex::SharedMutexes;
use crate::memory::Offset;
use crate::os::file::SharedFile;
use crate::pe::{Locality, Pe};

/// The largest job in which races are checked. Vector clocks need memory for every pair of PEs.
pub const MAX_PES: usize = 256;

/// The number of shared vector clocks in which the members of collective calls merge their own.
/// Each call hashes to one.
const SHARED_CLOCKS: usize = 1 << 10;
/// The index of one more shared clock, for the PEs that may have stored through `shmem_ptr`.
const POINTER_STORES_CLOCK: usize = SHARED_CLOCKS;

/// An access, as the caller describes it.
#[derive(Clone, Copy)]
pub struct NewAccess {
    pub pe: Pe,
    pub offset: Offset,
    pub len: usize,
    /// Bits of [`RecordedAccess::kind`].
    pub kind: u8,
    pub context: usize,
    /// Whether the access is a store to this PE's own memory, which a fence of any context orders.
    pub is_store: bool,
    pub site: u16,
}

/// Two accesses to the memory of `pe` that nothing orders.
pub struct Race {
    pub pe: Pe,
    pub earlier: RecordedAccess,
    pub later: RecordedAccess,
    /// Whether the PE of the later access knew that the earlier access had been issued.
    pub knew_of_earlier: bool,
    /// Whether that PE learnt so from a write which a fence would have ordered after the earlier
    /// access.
    pub lacks_only_fence: bool,
    /// Whether the earlier access is on a shared context, and its PE entered a barrier between the
    /// two accesses.
    pub spans_barrier: bool,
}

#[derive(Clone, Copy, Default)]
struct ContextState {
    /// The number of streams that have this context number.
    users: usize,
    /// How many of those are shared contexts.
    shared_users: usize,
    epoch: u64,
    /// A bit for each PE to which the context has outstanding operations.
    dirty: [u64; MAX_PES / 64],
}

impl ContextState {
    fn is_dirty(&self, pe: usize) -> bool {
        self.dirty[pe / 64] >> (pe % 64) & 1 != 0
    }
}

pub struct RaceDetector {
    me: usize,
    clock: Vec<u64>,
    contexts: Vec<ContextState>,
    histories: SharedMutexes,
    shared_clocks: SharedMutexes,
    sampler: AtomicSampler,
}

impl RaceDetector {
    pub fn new(file: &SharedFile, locality: Locality) -> Result<Self> {
        let (me, pes) = (locality.me().0, locality.world().size());
        let clock = (0..pes).map(|pe| (pe == me).into()).collect();
        let histories = SharedMutexes::map(file, pes, History::bytes(pes))?;
        let shared_clocks = SharedMutexes::map(file, SHARED_CLOCKS + 1, 8 * pes)?;
        Ok(Self {
            me,
            clock,
            contexts: vec![ContextState::default(); CONTEXTS],
            histories,
            shared_clocks,
            sampler: AtomicSampler::new(file, pes * word_count(pes))?,
        })
    }

    #[inline]
    fn with_history<T>(&mut self, pe: Pe, work: impl FnOnce(&mut History, &mut [u64]) -> T) -> T {
        let pes = self.clock.len();
        let clock = &mut self.clock;
        self.histories.with(pe.0, |contents| work(&mut History::new(contents, pes), clock))
    }

    /// The sync word that atomics on `offset` of `pe` use: its index in that PE's history, and its
    /// index among the words of all histories.
    #[inline]
    fn atomic_word(&self, pe: Pe, offset: u64) -> (usize, usize) {
        let word = word_at(offset, true, self.clock.len());
        (word, pe.0 * word_count(self.clock.len()) + word)
    }

    /// Assigns a number to a new context: the one that the fewest streams have.
    pub fn open(&mut self, is_shared: bool) -> usize {
        let least = (0..CONTEXTS).min_by_key(|&context| self.contexts[context].users);
        let context = least.expect("there are some");
        self.contexts[context].users += 1;
        self.contexts[context].shared_users += usize::from(is_shared);
        context
    }

    pub fn close(&mut self, context: usize, is_shared: bool) {
        self.contexts[context].users -= 1;
        self.contexts[context].shared_users -= usize::from(is_shared);
    }

    /// Records an operation, and its signal if it has one, and returns a race that it is part of.
    /// Call this before issuing the operation, so that any PE that sees the data also finds it in
    /// the history.
    #[inline]
    pub fn record(&mut self, description: NewAccess, signal: Option<Offset>) -> Option<Race> {
        let NewAccess { pe, offset: Offset(start), len, kind, context, is_store, site } =
            description;
        let pes = self.clock.len();
        let (word, global_word) = self.atomic_word(pe, signal.map_or(start, |word| word.0));
        if kind & SYNCHRONOUS == 0 {
            self.contexts[context].dirty[pe.0 / 64] |= 1 << (pe.0 % 64);
        }
        if kind & !SYNCHRONOUS == WRITES | ATOMIC && self.sampler.skips(global_word, context) {
            return None;
        }
        let mut access = RecordedAccess {
            start,
            end: start + len as u64,
            time: self.clock[self.me],
            epoch: self.contexts[context].epoch,
            version: 0,
            word: 0,
            origin: self.me as u16,
            site,
            context: context as u8,
            kind,
        };
        let is_fenced = |earlier: &RecordedAccess| {
            let its_context = usize::from(earlier.context);
            (is_store || its_context == context) && earlier.epoch < self.contexts[its_context].epoch
        };
        let clock = &self.clock;
        let race = self.histories.with(pe.0, |contents| {
            let mut history = History::new(contents, pes);
            if let Some(Offset(start)) = signal {
                let mut change =
                    RecordedAccess { start, end: start + 8, kind: kind | ATOMIC, ..access };
                history.announce(word, &mut change, clock);
                (access.word, access.version) = (change.word, change.version);
                if let Some(earlier) = history.record(&change, clock, is_fenced) {
                    return Some((earlier, change));
                }
            } else if access.is(WRITES) {
                history.announce(
                    if len <= 8 { word_at(start, access.is(ATOMIC), pes) } else { BULK },
                    &mut access,
                    clock,
                );
            }
            (len > 0)
                .then(|| history.record(&access, clock, is_fenced))?
                .map(|earlier| (earlier, access))
        });
        if kind & WRITES != 0 {
            self.sampler.announced((signal.is_some() || access.is(ATOMIC)).then_some(global_word));
            self.clock[self.me] += u64::from(!self.sampler.is_on());
        }
        race.map(|(earlier, later)| self.diagnose(pe, earlier, later))
    }

    #[cold]
    fn diagnose(&mut self, pe: Pe, earlier: RecordedAccess, later: RecordedAccess) -> Race {
        let origin = Pe(earlier.origin.into());
        let spans_barrier = self.with_history(origin, |history, clock| {
            history.barriers[usize::from(earlier.context)].prove(earlier.time, clock)
        });
        Race {
            pe,
            earlier,
            later,
            knew_of_earlier: self.clock[origin.0] >= earlier.time,
            lacks_only_fence: self
                .with_history(pe, |history, clock| history.lacks_only_fence(&earlier, clock)),
            spans_barrier: spans_barrier && !earlier.is(SYNCHRONOUS),
        }
    }

    /// Notes that this PE enters a barrier. For the checker, that does not complete its shared
    /// contexts.
    pub fn note_barrier(&mut self) {
        for context in 0..CONTEXTS {
            let me = self.me;
            let ContextState { shared_users, dirty, .. } = self.contexts[context];
            if shared_users > 0 && dirty != [0; _] {
                self.with_history(Pe(me), |history, clock| {
                    history.barriers[context].learn(clock[me] + 1, me, clock)
                });
            }
        }
    }

    /// Notes that an atomic has read a word, and so synchronises with the word's writers.
    #[inline]
    pub fn fetched(&mut self, pe: Pe, Offset(offset): Offset) {
        let me = self.me;
        let (word, global_word) = self.atomic_word(pe, offset);
        if self.sampler.has_changed(global_word) {
            let before: u64 = self.clock.iter().sum();
            self.with_history(pe, |history, clock| history.observe(word, me, clock));
            if self.clock.iter().sum::<u64>() != before {
                self.sampler.clock_changed();
            }
        }
    }

    /// Like [`Self::fetched`], for the bytes that a wait or a test has read.
    pub fn saw(&mut self, pe: Pe, Offset(start): Offset, len: usize) {
        let me = self.me;
        self.with_history(pe, |history, clock| {
            history.observe_all(start, start + len as u64, me, clock)
        });
        self.acquire_from(POINTER_STORES_CLOCK);
    }

    pub fn fence(&mut self, context: usize) {
        self.sampler.end();
        self.contexts[context].epoch += 1;
    }

    /// Notes that a context's operations on the chosen PEs are complete.
    pub fn quiet(&mut self, context: usize, chosen: &dyn Fn(Pe) -> bool) {
        self.sampler.end();
        let me = self.me;
        let before @ ContextState { epoch, dirty, .. } = self.contexts[context];
        if dirty == [0; _] {
            return;
        }
        let mut pes =
            (0..self.clock.len()).filter(|&pe| before.is_dirty(pe) && chosen(Pe(pe))).peekable();
        if pes.peek().is_some() {
            self.fence(context);
        }
        for pe in pes {
            self.with_history(Pe(pe), |history, clock| {
                history.complete(me, context, epoch + 1, clock)
            });
            self.contexts[context].dirty[pe / 64] &= !(1 << (pe % 64));
        }
    }

    /// Notes that plain stores to the `chosen` PEs may follow a context's last fence. A later wait
    /// on the memory of such a PE may have seen one, and so learns that the fenced writes have
    /// arrived there.
    pub fn announce_stores(&mut self, context: usize, chosen: &dyn Fn(Pe) -> bool) {
        let state = self.contexts[context];
        let origin = self.me as u16;
        let context = context as u8;
        let epoch = state.epoch;
        let store = RecordedAccess { origin, context, epoch, ..bytemuck::Zeroable::zeroed() };
        for pe in (0..self.clock.len()).filter(|&pe| state.is_dirty(pe) && chosen(Pe(pe))) {
            self.with_history(Pe(pe), |history, clock| history.announce_store(store, clock));
        }
    }

    /// Calls [`Self::announce_stores`] for every context, when the program gets its first pointer
    /// into the memory of `pe`.
    pub fn expose(&mut self, pe: Pe) {
        let me = Pe(self.me);
        (0..CONTEXTS).for_each(|context| self.announce_stores(context, &|to| to == pe || to == me));
    }

    pub fn quiet_all(&mut self) {
        (0..CONTEXTS).for_each(|context| self.quiet(context, &|_| true));
    }

    /// Publishes this PE's vector clock to the next PE that takes the lock.
    pub fn unlock(&mut self, Offset(offset): Offset) {
        let (word, global_word) = self.atomic_word(Pe(0), offset);
        let mut release = RecordedAccess { origin: self.me as u16, ..bytemuck::Zeroable::zeroed() };
        self.with_history(Pe(0), |history, clock| history.announce(word, &mut release, clock));
        self.sampler.announced(Some(global_word));
        self.sampler.end();
        self.clock[self.me] += 1;
    }

    /// Publishes this PE's vector clock to the other members of the collective call that `key`
    /// identifies.
    pub fn release(&mut self, key: u64) {
        self.release_to(key as usize % SHARED_CLOCKS);
    }

    /// Merges the clocks that the members of that call have published into this PE's clock.
    pub fn acquire(&mut self, key: u64) {
        self.acquire_from(key as usize % SHARED_CLOCKS);
    }

    /// Publishes this PE's vector clock to every later wait, because a store that the checker
    /// cannot see may be about to end one.
    pub fn release_to_waits(&mut self) {
        self.release_to(POINTER_STORES_CLOCK);
    }

    fn release_to(&mut self, index: usize) {
        self.sampler.end();
        self.shared_clocks
            .with(index, |mut shared| join(shared.take(self.clock.len()), &self.clock));
        self.clock[self.me] += 1;
    }

    fn acquire_from(&mut self, index: usize) {
        self.sampler.end();
        let pes = self.clock.len();
        self.shared_clocks.with(index, |mut shared| join(&mut self.clock, shared.take(pes)));
    }
}
