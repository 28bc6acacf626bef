//! The checker's history of one PE's memory, and the rule that decides whether two accesses race.
//!
//! Two accesses do not race if the thread that makes the later one knows that the earlier one is
//! complete. A thread learns that from its own quiet, or by seeing a word that the earlier access wrote
//! or signalled, or that was written after a fence which followed that access. A thread passes on what
//! it knows with every word that it writes, and whenever it synchronises. A fence by itself
//! completes nothing, and never orders a get.

use super::access::{ATOMIC, BUFFER, FETCHES, PLAIN, RecordedAccess, SYNCHRONOUS, WINDOW, WRITES};
use super::shadow::Shadow;
use super::vector_clock::{Clock, Dimensions, Facts, SharedClocks, knows};
use crate::inspect::shared_mutex::Contents;
use bytemuck::{Pod, Zeroable};

/// The number of a PE's contexts that the checker tells apart. Further contexts share a number, and
/// a fence on one then counts for the others too.
pub const CONTEXTS: usize = 32;

/// The synchronisation state of a word of memory that PEs may wait on. Words whose offsets hash to
/// the same index share one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SyncWord {
    writes: u64,
    facts: Facts,
}

/// What can become known of the operations of one context between the history's PE and another.
#[derive(Clone, Copy, Debug)]
pub enum Milestone {
    /// The other PE's puts and atomics have arrived, because a write after their fence has been seen.
    Delivered,
    /// Its operations have been completed by a quiet or a flush.
    Completed,
    /// Its window transfers that fetch have been completed by a local flush.
    Fetched,
    /// It has entered a barrier with these operations outstanding.
    Barrier,
    /// This PE's sources for transfers to the other PE have been read.
    SourcesRead,
    /// This PE's destinations for transfers from the other PE have been filled.
    DestsFilled,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Progress {
    /// By [`Milestone`].
    facts: [Facts; 6],
    /// One more than the highest number of the other PE's puts that has been recorded.
    recorded: u64,
}

/// Two accesses that nothing orders.
#[derive(Clone, Copy)]
pub struct Conflict {
    pub earlier: RecordedAccess,
    pub later: RecordedAccess,
    /// Whether the thread of the later access knew that the earlier access had been issued.
    pub knew_of_earlier: bool,
    /// Whether that thread learnt so from a write which a fence would have ordered after the earlier
    /// access.
    pub lacks_only_fence: bool,
    /// Whether the earlier access is on a shared context, and its PE entered a barrier between the
    /// two accesses.
    pub spans_barrier: bool,
}

pub struct History<'a> {
    pes: usize,
    /// The library's accesses. They have a table of their own, so that a flood of loads cannot evict a pending one.
    transfers: &'a mut Shadow,
    plain: &'a mut Shadow,
    /// The first word is 1 once another PE has made a plain access to this memory.
    has_visitors: &'a mut [u64; 8],
    /// By context and PE.
    progress: &'a mut [Progress],
    /// Indexed by [`word_at`], and then [`Self::bulk_word`] and [`Self::pointer_word`].
    words: &'a mut [SyncWord],
    /// For each sync word and origin: the context of its last write, in the low byte, and the number below which
    /// that context's operations were fenced.
    last_writes: &'a mut [u64],
    /// For each sync word, the join of its writers' clocks.
    writers: SharedClocks<'a>,
}

/// The number of sync words for the addresses of one PE, in a job of `pes` PEs.
#[inline]
pub fn word_count(pes: usize) -> usize {
    ((1 << 17) / pes.next_power_of_two()).min(1 << 11)
}

/// The index of the sync word for a byte. Atomics and puts get different indices, and nearby bytes
/// never collide.
#[inline]
pub fn word_at(byte: u64, is_atomic: bool, pes: usize) -> usize {
    let unit = byte / 4 + (byte >> 55) * 0x155;
    let half = word_count(pes) as u64 / 2;
    // Folding in the high bits spreads flags that lie on lines or pages of their own.
    let hash = (unit + (unit >> half.ilog2()) + (unit >> (2 * half.ilog2()))) & (half - 1);
    2 * hash as usize + usize::from(is_atomic)
}

impl<'a> History<'a> {
    /// The size of a history in bytes.
    pub fn bytes(dimensions: Dimensions) -> usize {
        let (pes, words) = (dimensions.pes, word_count(dimensions.pes) + 2);
        2 * size_of::<Shadow>()
            + 64
            + CONTEXTS * pes * size_of::<Progress>()
            + words * (size_of::<SyncWord>() + 8 * pes)
            + SharedClocks::bytes(words, dimensions)
    }

    #[inline]
    pub fn new(mut contents: Contents<'a>, dimensions: Dimensions) -> Self {
        let (pes, words) = (dimensions.pes, word_count(dimensions.pes) + 2);
        Self {
            pes,
            transfers: contents.one(),
            plain: contents.one(),
            has_visitors: contents.one(),
            progress: contents.take(CONTEXTS * pes),
            words: contents.take(words),
            last_writes: contents.take(words * pes),
            writers: SharedClocks::take(&mut contents, words, dimensions),
        }
    }

    /// The sync word of every write of more than 8 bytes.
    #[inline]
    fn bulk_word(&self) -> usize {
        self.words.len() - 2
    }

    /// The sync word of the stores through `shmem_ptr` that the checker has not seen.
    #[inline]
    fn pointer_word(&self) -> usize {
        self.words.len() - 1
    }

    #[inline]
    fn progress(&self, context: u16, pe: u16) -> &Progress {
        &self.progress[usize::from(context) * self.pes + usize::from(pe)]
    }

    #[inline]
    fn progress_mut(&mut self, context: u16, pe: u16) -> &mut Progress {
        &mut self.progress[usize::from(context) * self.pes + usize::from(pe)]
    }

    /// Notes that another PE makes plain accesses to this memory.
    pub fn note_visitor(&mut self) {
        self.has_visitors[0] = 1;
    }

    /// Calls `found` with each earlier access that races with `access`, whose thread has this clock. Given a context of
    /// that PE, `fenced` returns the number below which a fence orders its operations before `access`.
    #[inline]
    pub fn find_races(
        &self,
        access: &RecordedAccess,
        clock: &Clock,
        fenced: impl Fn(u16) -> u64,
        mut found: impl FnMut(&RecordedAccess),
    ) {
        let is_fenced = |earlier: &RecordedAccess| {
            earlier.origin == access.origin
                && earlier.obeys_fences()
                && access.obeys_fences()
                && !earlier.is(PLAIN)
                && earlier.number < fenced(earlier.context)
        };
        let mut check = |earlier: &RecordedAccess| {
            if earlier.conflicts_with(access)
                && !self.is_complete(earlier, clock)
                && !is_fenced(earlier)
                && earlier.common_bytes(access).is_some()
            {
                found(earlier);
            }
        };
        self.transfers.each(access.start, access.end, &mut check);
        if !access.is(PLAIN) || self.has_visitors[0] == 1 {
            self.plain.each(access.start, access.end, check);
        }
    }

    #[inline]
    pub fn insert(&mut self, access: &RecordedAccess) {
        if access.is(PLAIN) {
            return self.plain.insert(access);
        } else if access.kind & (BUFFER | WRITES | ATOMIC) == WRITES
            || access.kind & (BUFFER | WINDOW) == WINDOW
        {
            let recorded = &mut self.progress_mut(access.context, access.origin).recorded;
            *recorded = (access.number + 1).max(*recorded);
        }
        self.transfers.insert(access);
    }

    /// Whether a thread with this clock knows that `access` is complete.
    #[inline]
    fn is_complete(&self, access: &RecordedAccess, clock: &Clock) -> bool {
        let has_reached = |milestone: Milestone, pe| {
            self.progress(access.context, pe).facts[milestone as usize].prove(access.number, clock)
        };
        if access.is(SYNCHRONOUS) {
            knows(clock, access.thread, access.time) || self.is_seen(access, clock)
        } else if access.is_pending_source() {
            has_reached(Milestone::SourcesRead, access.peer)
        } else if access.is(BUFFER) {
            has_reached(Milestone::DestsFilled, access.peer)
        } else {
            has_reached(Milestone::Completed, access.origin)
                || access.obeys_fences() && has_reached(Milestone::Delivered, access.origin)
                || access.is(FETCHES) && has_reached(Milestone::Fetched, access.origin)
                || self.is_seen(access, clock)
        }
    }

    /// Whether a thread with this clock knows that the word which `write` changed or signalled has been
    /// seen since.
    #[inline]
    fn is_seen(&self, write: &RecordedAccess, clock: &Clock) -> bool {
        write.version > 0
            && self.words[usize::from(write.word)].facts.prove(write.version - 1, clock)
    }

    /// Whether a thread with this clock knows that the put of `source` has arrived in this memory. A put that the history has
    /// forgotten counts as arrived.
    pub fn has_arrived(&self, source: &RecordedAccess, clock: &Clock) -> bool {
        let identity = |access: &RecordedAccess| (access.origin, access.context, access.number);
        let (mut is_listed, mut is_complete) = (false, false);
        let look = |put: &RecordedAccess| {
            if identity(put) == identity(source) && !put.is(BUFFER) {
                (is_listed, is_complete) = (true, is_complete || self.is_complete(put, clock));
            }
        };
        // An origin on another node does not know the addresses of a window.
        match source.is(WINDOW) {
            true => self.transfers.all().for_each(look),
            false => self.transfers.each(source.version, source.version + 1, look),
        }
        is_complete
            || !is_listed && source.number < self.progress(source.context, source.origin).recorded
    }

    /// Works out what would have ordered two accesses that race. The later one's thread has this clock.
    #[cold]
    pub fn diagnose(
        &self,
        earlier: RecordedAccess,
        later: RecordedAccess,
        clock: &Clock,
    ) -> Conflict {
        let is_transfer = !earlier.is(SYNCHRONOUS | BUFFER | WINDOW);
        let is_seen_later = |write: &RecordedAccess| {
            (write.origin, write.context) == (earlier.origin, earlier.context)
                && write.number > earlier.number
                && write.obeys_fences()
                && self.is_seen(write, clock)
        };
        let barriers = &self.progress(earlier.context, earlier.origin).facts;
        Conflict {
            earlier,
            later,
            knew_of_earlier: knows(clock, earlier.thread, earlier.time),
            lacks_only_fence: is_transfer
                && earlier.obeys_fences()
                && self.transfers.all().any(is_seen_later),
            spans_barrier: is_transfer
                && barriers[Milestone::Barrier as usize].prove(earlier.number, clock),
        }
    }

    /// Records that `write`, from a thread with this clock, changes a word, and returns the index of its sync word. Stores that and
    /// its new version in `write`: a thread that sees that version knows that `write` is complete. It also knows that the
    /// context's operations below `fenced` have arrived.
    #[inline]
    pub fn announce(&mut self, write: &mut RecordedAccess, fenced: u64, clock: &Clock) -> usize {
        let word = match write.is_word() {
            true => word_at(write.start, write.is(ATOMIC | PLAIN), self.pes),
            false => self.bulk_word(),
        };
        self.announce_on(word, write, fenced, clock);
        word
    }

    /// Like [`Self::announce`], for a plain store. Its address is unknown, so it may end any wait
    /// on this memory.
    pub fn announce_store(&mut self, mut store: RecordedAccess, fenced: u64, clock: &Clock) {
        self.announce_on(self.pointer_word(), &mut store, fenced, clock);
    }

    #[inline]
    fn announce_on(&mut self, word: usize, write: &mut RecordedAccess, fenced: u64, clock: &Clock) {
        self.writers.release(word, clock);
        if fenced > 0 {
            let last_write = &mut self.last_writes[word * self.pes + usize::from(write.origin)];
            let (last, context) = (*last_write, u64::from(write.context));
            let is_same = last & 0xff == context;
            *last_write = (fenced << 8 | context).max(if is_same { last } else { 0 });
            if !is_same {
                self.progress_mut(last as u16 & 0xff, write.origin).facts
                    [Milestone::Delivered as usize]
                    .assume_known(last >> 8);
            }
        }
        self.words[word].writes += 1;
        (write.word, write.version) = (word as u16, self.words[word].writes);
    }

    /// Records that `thread` has read the sync word `word`. Merges the writers' clocks into `clock`,
    /// and records that the thread knows that the writes so far, and those fenced before them, have
    /// arrived.
    #[inline]
    pub fn observe(&mut self, word: usize, thread: u16, clock: &mut Vec<u64>) {
        let SyncWord { writes, facts } = &mut self.words[word];
        if *writes == 0 {
            return;
        }
        self.writers.acquire(word, clock);
        facts.learn(*writes, thread, clock);
        let last_writes = self.last_writes[word * self.pes..][..self.pes].iter().enumerate();
        for (origin, &last) in last_writes.filter(|(_, last)| **last > 0) {
            self.progress[(last & 0xff) as usize * self.pes + origin].facts
                [Milestone::Delivered as usize]
                .learn(last >> 8, thread, clock);
        }
    }

    /// Like [`Self::observe`], for the words of `read`. It also observes an incomplete write that covers these bytes,
    /// because old programs wait on a part of a long put or of a signal's payload.
    pub fn observe_all(&mut self, read: &RecordedAccess, clock: &mut Vec<u64>) {
        self.observe_words(read, clock);
        self.observe(self.pointer_word(), read.thread, clock);
        let pes = self.pes;
        self.observe_writes(read, clock, |write| {
            let is_payload = usize::from(write.word) != word_at(write.start, write.is(ATOMIC), pes);
            write.start < read.start || !write.is_word() || is_payload
        });
    }

    /// Like [`Self::observe`], for the writes of single words that a load may be polling for. A long run of
    /// loads would meet every sync word, so it observes only the writes that are still in the shadow.
    pub fn observe_flags(&mut self, load: &RecordedAccess, clock: &mut Vec<u64>) {
        if load.end - load.start <= 64 {
            self.observe_words(load, clock);
        }
        self.observe_writes(load, clock, RecordedAccess::is_word);
    }

    fn observe_words(&mut self, read: &RecordedAccess, clock: &mut Vec<u64>) {
        for byte in (read.start & !3..read.end).step_by(4).take(self.words.len()) {
            for is_atomic in [false, true] {
                self.observe(word_at(byte, is_atomic, self.pes), read.thread, clock);
            }
        }
    }

    fn observe_writes(
        &mut self,
        read: &RecordedAccess,
        clock: &mut Vec<u64>,
        chosen: impl Fn(&RecordedAccess) -> bool,
    ) {
        let mut words = Vec::new();
        self.transfers.each(read.start, read.end, |write| {
            if write.kind & (WRITES | BUFFER) == WRITES
                && chosen(write)
                && !self.is_complete(write, clock)
            {
                words.push(write.word);
            }
        });
        words.into_iter().for_each(|word| self.observe(word.into(), read.thread, clock));
    }

    /// Notes that the thread of `latest` knows that the operations of its context up to `latest` have reached a
    /// milestone. They are those between the history's PE and `latest.peer`.
    pub fn learn(&mut self, milestone: Milestone, latest: &RecordedAccess, clock: &Clock) {
        self.progress_mut(latest.context, latest.peer).facts[milestone as usize].learn(
            latest.number + 1,
            latest.thread,
            clock,
        );
    }
}
