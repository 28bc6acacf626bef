//! One PE's side of race detection: its clock, its contexts, and every PE's history.
//!
//! A PE's threads and plans count as one sequence. That can hide a race but never makes one up, and the
//! checker need not see how they synchronise.

use super::history::{BULK, CONTEXTS, History, word_at, word_count};
use super::repeats::Repeats;
use super::shadow::{ATOMIC, Access, PROMPT, WRITES};
use super::vector_clock::join;
use crate::error::Result;
use crate::inspect::shared_mutex::SharedMutexes;
use crate::memory::Offset;
use crate::os::file::SharedFile;
use crate::pe::{Locality, Pe};

/// Clocks take room for every pair of PEs.
pub const MAX_PES: usize = 256;

/// The places where the members of a collective call pool their clocks. Calls hash to them.
const HUBS: usize = 1 << 10;
/// One more, for the PEs that may have stored through `shmem_ptr`.
const POINTERS: usize = HUBS;

/// An access, as the caller describes it.
#[derive(Clone, Copy)]
pub struct Touch {
    pub pe: Pe,
    pub offset: Offset,
    pub len: usize,
    /// Bits of [`Access::kind`].
    pub kind: u8,
    pub context: usize,
    /// Whether the CPU writes this PE's own memory, which a fence of any context orders.
    pub is_store: bool,
    pub site: u16,
}

/// Two accesses to the memory of `pe` that nothing orders.
pub struct Race {
    pub pe: Pe,
    pub earlier: Access,
    pub later: Access,
    /// Whether the later one's PE knew that the earlier one had been issued.
    pub was_told: bool,
    /// Whether it was told by a write that a fence would have kept behind the earlier access.
    pub lacks_only_fence: bool,
    /// Whether the earlier one is on a shared context, and its PE entered a barrier between the two.
    pub spans_barrier: bool,
}

#[derive(Clone, Copy, Default)]
struct Context {
    users: usize,
    /// How many of those are shared contexts.
    shared_users: usize,
    epoch: u64,
    /// A bit for each PE on which it has operations that it has not completed.
    dirty: [u64; MAX_PES / 64],
}

impl Context {
    fn is_dirty(&self, pe: usize) -> bool {
        self.dirty[pe / 64] >> (pe % 64) & 1 != 0
    }
}

pub struct Races {
    me: usize,
    clock: Vec<u64>,
    contexts: Vec<Context>,
    histories: SharedMutexes,
    hubs: SharedMutexes,
    flood: Repeats,
}

impl Races {
    pub fn new(file: &SharedFile, locality: Locality) -> Result<Self> {
        let (me, pes) = (locality.me().0, locality.world().size());
        let clock = (0..pes).map(|pe| (pe == me).into()).collect();
        let histories = SharedMutexes::map(file, pes, History::bytes(pes))?;
        let hubs = SharedMutexes::map(file, HUBS + 1, 8 * pes)?;
        Ok(Self {
            me,
            clock,
            contexts: vec![Context::default(); CONTEXTS],
            histories,
            hubs,
            flood: Repeats::new(file, pes * word_count(pes))?,
        })
    }

    #[inline]
    fn on<T>(&mut self, pe: Pe, work: impl FnOnce(&mut History, &mut [u64]) -> T) -> T {
        let (pes, clock) = (self.clock.len(), &mut self.clock);
        self.histories.with(pe.0, |contents| work(&mut History::new(contents, pes), clock))
    }

    /// The word at `offset` as atomics write it: in the history of `pe`, and among all words.
    #[inline]
    fn atomic_word(&self, pe: Pe, offset: u64) -> (usize, usize) {
        let word = word_at(offset, true, self.clock.len());
        (word, pe.0 * word_count(self.clock.len()) + word)
    }

    /// A number for a new context.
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

    /// Records an operation, and its signal if it has one. It comes before the operation itself, so that
    /// whoever sees the data finds the record.
    #[inline]
    pub fn touch(&mut self, touch: Touch, signal: Option<Offset>) -> Option<Race> {
        let Touch { pe, offset: Offset(start), len, kind, context, is_store, site } = touch;
        let (pes, (word, among_all)) =
            (self.clock.len(), self.atomic_word(pe, signal.map_or(start, |word| word.0)));
        if kind & PROMPT == 0 {
            self.contexts[context].dirty[pe.0 / 64] |= 1 << (pe.0 % 64);
        }
        if kind & !PROMPT == WRITES | ATOMIC && self.flood.skips(among_all, context) {
            return None;
        }
        let mut access = Access {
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
        let is_fenced = |earlier: &Access| {
            let its_context = usize::from(earlier.context);
            (is_store || its_context == context) && earlier.epoch < self.contexts[its_context].epoch
        };
        let clock = &self.clock;
        let race = self.histories.with(pe.0, |contents| {
            let mut history = History::new(contents, pes);
            if let Some(Offset(start)) = signal {
                let mut change = Access { start, end: start + 8, kind: kind | ATOMIC, ..access };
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
            self.flood.announced((signal.is_some() || access.is(ATOMIC)).then_some(among_all));
            self.clock[self.me] += u64::from(!self.flood.is_on());
        }
        race.map(|(earlier, later)| self.diagnose(pe, earlier, later))
    }

    #[cold]
    fn diagnose(&mut self, pe: Pe, earlier: Access, later: Access) -> Race {
        let origin = Pe(earlier.origin.into());
        let spans_barrier = self.on(origin, |history, clock| {
            history.barriers[usize::from(earlier.context)].prove(earlier.time, clock)
        });
        Race {
            pe,
            earlier,
            later,
            was_told: self.clock[origin.0] >= earlier.time,
            lacks_only_fence: self
                .on(pe, |history, clock| history.lacks_only_fence(&earlier, clock)),
            spans_barrier: spans_barrier && !earlier.is(PROMPT),
        }
    }

    /// Notes that this PE enters a barrier, which leaves its shared contexts as they are.
    pub fn note_barrier(&mut self) {
        for context in 0..CONTEXTS {
            let (me, Context { shared_users, dirty, .. }) = (self.me, self.contexts[context]);
            if shared_users > 0 && dirty != [0; _] {
                self.on(Pe(me), |history, clock| {
                    history.barriers[context].learn(clock[me] + 1, me, clock)
                });
            }
        }
    }

    /// Learns what a word can tell, after an atomic has read it.
    #[inline]
    pub fn fetched(&mut self, pe: Pe, Offset(offset): Offset) {
        let (me, (word, among_all)) = (self.me, self.atomic_word(pe, offset));
        if self.flood.has_changed(among_all) {
            let before: u64 = self.clock.iter().sum();
            self.on(pe, |history, clock| history.observe(word, me, clock));
            if self.clock.iter().sum::<u64>() != before {
                self.flood.has_news();
            }
        }
    }

    /// The same, after a wait or a test.
    pub fn saw(&mut self, pe: Pe, Offset(start): Offset, len: usize) {
        let me = self.me;
        self.on(pe, |history, clock| history.observe_all(start, start + len as u64, me, clock));
        self.gather_at(POINTERS);
    }

    pub fn fence(&mut self, context: usize) {
        self.flood.end();
        self.contexts[context].epoch += 1;
    }

    /// Notes that a context's operations on the chosen PEs are complete.
    pub fn quiet(&mut self, context: usize, chosen: &dyn Fn(Pe) -> bool) {
        self.flood.end();
        let (me, before @ Context { epoch, dirty, .. }) = (self.me, self.contexts[context]);
        if dirty == [0; _] {
            return;
        }
        let mut pes =
            (0..self.clock.len()).filter(|&pe| before.is_dirty(pe) && chosen(Pe(pe))).peekable();
        if pes.peek().is_some() {
            self.fence(context);
        }
        for pe in pes {
            self.on(Pe(pe), |history, clock| history.complete(me, context, epoch + 1, clock));
            self.contexts[context].dirty[pe / 64] &= !(1 << (pe % 64));
        }
    }

    /// Notes that plain stores to the `chosen` PEs may follow a context's last fence. A later wait on the
    /// memory of such a PE may have seen one, and so learns that the fenced writes have arrived there.
    pub fn announce_stores(&mut self, context: usize, chosen: &dyn Fn(Pe) -> bool) {
        let state = self.contexts[context];
        let (origin, context, epoch) = (self.me as u16, context as u8, state.epoch);
        let store = Access { origin, context, epoch, ..bytemuck::Zeroable::zeroed() };
        for pe in (0..self.clock.len()).filter(|&pe| state.is_dirty(pe) && chosen(Pe(pe))) {
            self.on(Pe(pe), |history, clock| history.announce_store(store, clock));
        }
    }

    /// The same for every context, once the program has its first pointer into the memory of `pe`.
    pub fn expose(&mut self, pe: Pe) {
        let me = Pe(self.me);
        (0..CONTEXTS).for_each(|context| self.announce_stores(context, &|to| to == pe || to == me));
    }

    pub fn quiet_all(&mut self) {
        (0..CONTEXTS).for_each(|context| self.quiet(context, &|_| true));
    }

    /// Passes on what this PE knows to whoever next takes a lock.
    pub fn unlock(&mut self, Offset(offset): Offset) {
        let (word, among_all) = self.atomic_word(Pe(0), offset);
        let mut release = Access { origin: self.me as u16, ..bytemuck::Zeroable::zeroed() };
        self.on(Pe(0), |history, clock| history.announce(word, &mut release, clock));
        self.flood.announced(Some(among_all));
        self.flood.end();
        self.clock[self.me] += 1;
    }

    /// Passes it on to the other members of the collective call that `key` names.
    pub fn offer(&mut self, key: u64) {
        self.offer_at(key as usize % HUBS);
    }

    /// Learns what they have offered.
    pub fn gather(&mut self, key: u64) {
        self.gather_at(key as usize % HUBS);
    }

    /// Passes it on to any wait, because a store that the checker cannot see may be about to end one.
    pub fn offer_to_waits(&mut self) {
        self.offer_at(POINTERS);
    }

    fn offer_at(&mut self, hub: usize) {
        self.flood.end();
        self.hubs.with(hub, |mut pool| join(pool.take(self.clock.len()), &self.clock));
        self.clock[self.me] += 1;
    }

    fn gather_at(&mut self, hub: usize) {
        self.flood.end();
        let pes = self.clock.len();
        self.hubs.with(hub, |mut pool| join(&mut self.clock, pool.take(pes)));
    }
}
