//! What the checker keeps about one PE's memory, and the rule that tells a race.
//!
//! An earlier access is safe from a later one if the later one's PE knows it to be complete. A PE learns
//! that by its own quiet, or by seeing a word that the access wrote, signalled or was fenced before. It
//! passes on what it knows with every word that it writes, and in every collective call. A fence by itself
//! completes nothing, and never orders a get.

use super::shadow::{ATOMIC, Access, PROMPT, Shadow, WRITES};
use super::vector_clock::{Clock, Facts, join};
use crate::inspect::shared_mutex::Contents;
use bytemuck::{Pod, Zeroable};

/// A PE's contexts are told apart up to this many. Those that share a number share their fences.
pub const CONTEXTS: usize = 32;

/// Stands for all the words that long puts write, too.
pub const BULK: usize = 0;

/// The words that hash alike, as things that PEs synchronise on.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Word {
    writes: u64,
    facts: Facts,
}

/// What is known of the epochs of one context of one origin.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Progress {
    /// Their puts and atomics have arrived, since a write from after their fence has been seen.
    delivered: Facts,
    /// A quiet has completed all their operations.
    completed: Facts,
}

pub struct History<'a> {
    pes: usize,
    shadow: &'a mut Shadow,
    /// By origin and context.
    progress: &'a mut [Progress],
    /// By context of the PE that owns this memory: the times before which it has entered a barrier.
    pub barriers: &'a mut [Facts],
    /// One more follows those that offsets hash to. It stands for every store through `shmem_ptr`.
    words: &'a mut [Word],
    /// For each word, its writers' clocks joined, and then each origin's last write: the epoch, above
    /// the context's 8 bits.
    writers: &'a mut [u64],
}

/// The words that a history tells apart, in a job of `pes`.
#[inline]
pub fn word_count(pes: usize) -> usize {
    ((1 << 17) / pes.next_power_of_two()).min(1 << 11)
}

/// The word that holds the byte at `offset`, as atomics write it or as puts do. Near ones never hash alike.
#[inline]
pub fn word_at(offset: u64, is_atomic: bool, pes: usize) -> usize {
    let (unit, half) = (offset / 4 + (offset >> 55) * 0x155, word_count(pes) as u64 / 2);
    // Folding in the high bits spreads flags that lie on lines or pages of their own.
    let hash = (unit + (unit >> half.ilog2()) + (unit >> (2 * half.ilog2()))) & (half - 1);
    2 * hash as usize + usize::from(is_atomic)
}

impl<'a> History<'a> {
    /// The bytes that one takes.
    pub fn bytes(pes: usize) -> usize {
        size_of::<Shadow>()
            + CONTEXTS * (pes * size_of::<Progress>() + size_of::<Facts>())
            + (word_count(pes) + 1) * (size_of::<Word>() + 16 * pes)
    }

    #[inline]
    pub fn new(mut contents: Contents<'a>, pes: usize) -> Self {
        let (shadow, progress) = (contents.one(), contents.take(pes * CONTEXTS));
        let (barriers, count) = (contents.take(CONTEXTS), word_count(pes) + 1);
        let (words, writers) = (contents.take(count), contents.take(count * 2 * pes));
        Self { pes, shadow, progress, barriers, words, writers }
    }

    /// Records `access` by a PE with this clock, and returns an earlier one that it races with.
    /// `is_fenced` tells whether a fence of that PE lies between one of its earlier accesses and this one.
    #[inline]
    pub fn record(
        &mut self,
        access: &Access,
        clock: &Clock,
        is_fenced: impl Fn(&Access) -> bool,
    ) -> Option<Access> {
        let is_ordered = |earlier: &Access| {
            earlier.origin == access.origin
                && earlier.obeys_fences()
                && access.obeys_fences()
                && is_fenced(earlier)
        };
        let races = |earlier: &Access| {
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
    fn is_complete(&self, access: &Access, clock: &Clock) -> bool {
        let origin = usize::from(access.origin);
        let Progress { delivered, completed } =
            &self.progress[origin * CONTEXTS + usize::from(access.context)];
        let by_itself = match access.is(PROMPT) {
            true => clock[origin] >= access.time,
            false => {
                completed.prove(access.epoch, clock)
                    || access.obeys_fences() && delivered.prove(access.epoch, clock)
            }
        };
        by_itself || self.is_seen(access, clock)
    }

    /// Whether a PE with this clock knows that the word which `write` changed or signalled has been seen since.
    fn is_seen(&self, write: &Access, clock: &Clock) -> bool {
        write.version > 0
            && self.words[usize::from(write.word)].facts.prove(write.version - 1, clock)
    }

    /// Whether a fence right after `access` would have told a PE with this clock that it is complete. That
    /// takes a later write on the same context to the same PE, which has been seen.
    #[cold]
    pub fn lacks_only_fence(&self, access: &Access, clock: &Clock) -> bool {
        let follows = |write: &Access| {
            (write.origin, write.context) == (access.origin, access.context)
                && write.time > access.time
                && write.obeys_fences()
        };
        access.obeys_fences()
            && self.shadow.all().any(|write| follows(write) && self.is_seen(write, clock))
    }

    /// Notes that `write`, from a PE with this clock, changes `word`, and makes that its witness.
    #[inline]
    pub fn announce(&mut self, word: usize, write: &mut Access, clock: &Clock) {
        let (origin, pes) = (usize::from(write.origin), self.pes);
        let (known, lasts) = self.writers[word * 2 * pes..][..2 * pes].split_at_mut(pes);
        join(known, clock);
        let last =
            std::mem::replace(&mut lasts[origin], write.epoch << 8 | u64::from(write.context));
        if last as u8 != write.context {
            self.progress[origin * CONTEXTS + usize::from(last as u8)].delivered.concede(last >> 8);
        }
        self.words[word].writes += 1;
        (write.word, write.version) = (word as u16, self.words[word].writes);
    }

    /// The same for a plain store, which may end any wait on this memory.
    pub fn announce_store(&mut self, mut store: Access, clock: &Clock) {
        self.announce(word_count(self.pes), &mut store, clock);
    }

    /// Has `pe`, whose clock this is, learn all that the writes to `word` so far can tell it.
    #[inline]
    pub fn observe(&mut self, word: usize, pe: usize, clock: &mut Clock) {
        let (Word { writes, facts }, pes) = (&mut self.words[word], self.pes);
        if *writes == 0 {
            return;
        }
        let (known, lasts) = self.writers[word * 2 * pes..][..2 * pes].split_at(pes);
        join(clock, known);
        facts.learn(*writes, pe, clock);
        for (origin, &last) in lasts.iter().enumerate().filter(|(_, last)| **last >> 8 > 0) {
            self.progress[origin * CONTEXTS + usize::from(last as u8)].delivered.learn(
                last >> 8,
                pe,
                clock,
            );
        }
    }

    /// The same for every word in these bytes. Old programs wait for a part of a long put, or of a payload.
    pub fn observe_all(&mut self, start: u64, end: u64, pe: usize, clock: &mut Clock) {
        for offset in (start & !3..end).step_by(4).take(self.words.len()) {
            for is_atomic in [false, true] {
                self.observe(word_at(offset, is_atomic, self.pes), pe, clock);
            }
        }
        self.observe(word_count(self.pes), pe, clock);
        let is_around = |write: &Access| {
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
