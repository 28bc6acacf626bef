//! The checker's history of one PE's memory, and the rule that decides whether two accesses race.
//!
//! Two accesses do not race if the PE that makes the later one knows that the earlier one is
//! complete. A PE learns that from its own quiet, or by seeing a word that the earlier access wrote
//! or signalled, or that was written after a fence which followed that access. A PE passes on what
//! it knows with every word that it writes, and in every collective call. A fence by itself
//! completes nothing, and never orders a get.

use super::shadow::{ATOMIC, RecordedAccess, SYNCHRONOUS, Shadow, WRITES};
use super::vector_clock::{Clock, Facts, join};
use crate::inspect::shared_mutex::Contents;
use bytemuck::{Pod, Zeroable};

/// The number of a PE's contexts that the checker tells apart. Further contexts share a number, and
/// a fence on one then counts for the others too.
pub const CONTEXTS: usize = 32;

/// The index of the sync word that, besides its own offsets, represents every put of more than 8
/// bytes.
pub const BULK: usize = 0;

/// The synchronisation state of a word of memory that PEs may wait on. Words whose offsets hash to
/// the same index share one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SyncWord {
    writes: u64,
    facts: Facts,
}

/// What is known of the epochs of one context of one origin.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EpochFacts {
    /// The epochs whose puts and atomics have arrived, because a write issued after their fence has
    /// been seen.
    delivered: Facts,
    /// The epochs whose operations have all been completed by a quiet.
    completed: Facts,
}

pub struct History<'a> {
    pes: usize,
    shadow: &'a mut Shadow,
    /// By origin and context.
    progress: &'a mut [EpochFacts],
    /// For each context of the PE that owns this memory: the logical times that were followed by a
    /// barrier while the context had outstanding operations.
    pub barriers: &'a mut [Facts],
    /// Indexed by `word_at`. An extra last element represents every store through `shmem_ptr`.
    words: &'a mut [SyncWord],
    /// For each sync word, `2 * pes` values: the join of its writers' vector clocks, and then each
    /// origin's last write, as `epoch << 8 | context`.
    writers: &'a mut [u64],
}

/// The number of sync words in a history, in a job of `pes` PEs.
#[inline]
pub fn word_count(pes: usize) -> usize {
    ((1 << 17) / pes.next_power_of_two()).min(1 << 11)
}

/// The index of the sync word for the byte at `offset`. Atomics and puts get different indices, and
/// nearby offsets never collide.
#[inline]
pub fn word_at(offset: u64, is_atomic: bool, pes: usize) -> usize {
    let unit = offset / 4 + (offset >> 55) * 0x155;
    let half = word_count(pes) as u64 / 2;
    // Folding in the high bits spreads flags that lie on lines or pages of their own.
    let hash = (unit + (unit >> half.ilog2()) + (unit >> (2 * half.ilog2()))) & (half - 1);
    2 * hash as usize + usize::from(is_atomic)
}

impl<'a> History<'a> {
    /// The size of a history in bytes.
    pub fn bytes(pes: usize) -> usize {
        size_of::<Shadow>()
            + CONTEXTS * (pes * size_of::<EpochFacts>() + size_of::<Facts>())
            + (word_count(pes) + 1) * (size_of::<SyncWord>() + 16 * pes)
    }

    #[inline]
    pub fn new(mut contents: Contents<'a>, pes: usize) -> Self {
        let shadow = contents.one();
        let progress = contents.take(pes * CONTEXTS);
        let barriers = contents.take(CONTEXTS);
        let count = word_count(pes) + 1;
        let words = contents.take(count);
        let writers = contents.take(count * 2 * pes);
        Self { pes, shadow, progress, barriers, words, writers }
    }

    /// Records `access` by a PE with this clock, and returns an earlier access that races with it,
    /// if any. `is_fenced` tells whether a fence lies between a given earlier access of the same PE
    /// and `access`.
    #[inline]
    pub fn record(
        &mut self,
        access: &RecordedAccess,
        clock: &Clock,
        is_fenced: impl Fn(&RecordedAccess) -> bool,
    ) -> Option<RecordedAccess> {
        let is_ordered = |earlier: &RecordedAccess| {
            earlier.origin == access.origin
                && earlier.obeys_fences()
                && access.obeys_fences()
                && is_fenced(earlier)
        };
        let races = |earlier: &RecordedAccess| {
            (earlier.is(WRITES) || access.is(WRITES))
                && !(earlier.is(ATOMIC) && access.is(ATOMIC))
                && !is_ordered(earlier)
                && !self.is_complete(earlier, clock)
        };
        let race = self.shadow.find(access.start, access.end, races);
        self.shadow.insert(access);
        race
    }

    /// Whether a PE with this clock knows that `access` is complete.
    fn is_complete(&self, access: &RecordedAccess, clock: &Clock) -> bool {
        let origin = usize::from(access.origin);
        let EpochFacts { delivered, completed } =
            &self.progress[origin * CONTEXTS + usize::from(access.context)];
        let by_itself = if access.is(SYNCHRONOUS) {
            clock[origin] >= access.time
        } else {
            completed.prove(access.epoch, clock)
                || access.obeys_fences() && delivered.prove(access.epoch, clock)
        };
        by_itself || self.is_seen(access, clock)
    }

    /// Whether a PE with this clock knows that the word which `write` changed or signalled has been
    /// seen since.
    fn is_seen(&self, write: &RecordedAccess, clock: &Clock) -> bool {
        write.version > 0
            && self.words[usize::from(write.word)].facts.prove(write.version - 1, clock)
    }

    /// Whether a fence right after `access` would have let a PE with this clock know that `access`
    /// is complete. That is so if the PE knows that a later write, on the same context and to the
    /// same target, has been seen.
    #[cold]
    pub fn lacks_only_fence(&self, access: &RecordedAccess, clock: &Clock) -> bool {
        let follows = |write: &RecordedAccess| {
            (write.origin, write.context) == (access.origin, access.context)
                && write.time > access.time
                && write.obeys_fences()
        };
        access.obeys_fences()
            && self.shadow.all().any(|write| follows(write) && self.is_seen(write, clock))
    }

    /// Records that `write`, from a PE with this clock, changes the sync word `word`. Stores the
    /// word and its new version in `write`: a PE that sees that version knows that `write` is
    /// complete.
    #[inline]
    pub fn announce(&mut self, word: usize, write: &mut RecordedAccess, clock: &Clock) {
        let origin = usize::from(write.origin);
        let pes = self.pes;
        let (known, last_writes) = self.writers[word * 2 * pes..][..2 * pes].split_at_mut(pes);
        join(known, clock);
        let last = std::mem::replace(
            &mut last_writes[origin],
            write.epoch << 8 | u64::from(write.context),
        );
        if last as u8 != write.context {
            self.progress[origin * CONTEXTS + usize::from(last as u8)]
                .delivered
                .assume_known(last >> 8);
        }
        self.words[word].writes += 1;
        (write.word, write.version) = (word as u16, self.words[word].writes);
    }

    /// Like [`Self::announce`], for a plain store. Its address is unknown, so it may end any wait
    /// on this memory.
    pub fn announce_store(&mut self, mut store: RecordedAccess, clock: &Clock) {
        self.announce(word_count(self.pes), &mut store, clock);
    }

    /// Records that `pe` has read the sync word `word`. Merges the writers' clocks into `clock`,
    /// and records that `pe` knows that the writes so far, and those fenced before them, have
    /// arrived.
    #[inline]
    pub fn observe(&mut self, word: usize, pe: usize, clock: &mut Clock) {
        let SyncWord { writes, facts } = &mut self.words[word];
        let pes = self.pes;
        if *writes == 0 {
            return;
        }
        let (known, last_writes) = self.writers[word * 2 * pes..][..2 * pes].split_at(pes);
        join(clock, known);
        facts.learn(*writes, pe, clock);
        for (origin, &last) in last_writes.iter().enumerate().filter(|(_, last)| **last >> 8 > 0) {
            self.progress[origin * CONTEXTS + usize::from(last as u8)].delivered.learn(
                last >> 8,
                pe,
                clock,
            );
        }
    }

    /// Like [`Self::observe`], for every word from `start` to `end`. It also observes an incomplete
    /// write that covers these bytes, because old programs wait on a part of a long put or of a
    /// signal's payload.
    pub fn observe_all(&mut self, start: u64, end: u64, pe: usize, clock: &mut Clock) {
        for offset in (start & !3..end).step_by(4).take(self.words.len()) {
            for is_atomic in [false, true] {
                self.observe(word_at(offset, is_atomic, self.pes), pe, clock);
            }
        }
        self.observe(word_count(self.pes), pe, clock);
        let is_around = |write: &RecordedAccess| {
            let is_payload =
                usize::from(write.word) != word_at(write.start, write.is(ATOMIC), self.pes);
            write.is(WRITES)
                && (write.start < start || write.end - write.start > 8 || is_payload)
                && !self.is_complete(write, clock)
        };
        if let Some(write) = self.shadow.find(start, end, is_around) {
            self.observe(BULK, pe, clock);
            self.observe(write.word.into(), pe, clock);
        }
    }

    /// Notes that `pe` has completed the epochs below `epoch` of one of its contexts.
    pub fn complete(&mut self, pe: usize, context: usize, epoch: u64, clock: &Clock) {
        self.progress[pe * CONTEXTS + context].completed.learn(epoch, pe, clock);
    }
}
