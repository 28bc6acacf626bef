//! One PE's side of race detection: its threads, its contexts, and the queries that their operations lead to.

use super::access::{
    ATOMIC, BACKGROUND, BUFFER, ByteId, PLAIN, RecordedAccess, SYNCHRONOUS, WRITES,
};
use super::histories::{Histories, NO_SIGNAL, OBJECTS, Operation, Query, Race};
use super::history::{CONTEXTS, Milestone, word_at, word_count};
use super::remote;
use super::sampling::AtomicSampler;
use super::threads::Threads;
use super::vector_clock::Facts;
use crate::inspect::call::is_in_background;
use crate::pe::Pe;
use crate::protocol::NetworkStream;
use crate::site::Site;
use bytemuck::Zeroable;
use std::sync::Arc;

/// The largest job in which races are checked. Vector clocks need memory for every pair of PEs.
pub const MAX_PES: usize = 1024;

/// Something that threads of any PE release and acquire. Its clock is with the history of `home`.
#[derive(Clone, Copy)]
pub struct SyncObject {
    home: Pe,
    index: u64,
}

impl SyncObject {
    /// The indices below this are for [`Self::messages`] and [`Self::pointer_stores`].
    const RESERVED: u64 = 4;
    const SHARE: u64 = (OBJECTS as u64 - Self::RESERVED) / 2;

    /// A collective call, which `key` identifies. `home` is the same member for all.
    pub fn collective(home: Pe, key: u64) -> Self {
        Self { home, index: Self::RESERVED + key % (Self::SHARE / 2) }
    }

    /// A nonblocking call. It shares no clock with a blocking one, which another member may already have gone on to.
    pub fn nonblocking_collective(home: Pe, key: u64) -> Self {
        Self { home, index: Self::RESERVED + Self::SHARE / 2 + key % (Self::SHARE / 2) }
    }

    /// A lock. It shares no clock with a collective call.
    pub fn lock(home: Pe, key: u64) -> Self {
        Self { home, index: Self::RESERVED + Self::SHARE + key % Self::SHARE }
    }

    /// One of the three kinds of MPI's synchronisation.
    pub(super) fn messages(kind: usize) -> Self {
        Self { home: Pe(0), index: 1 + kind as u64 % 3 }
    }

    /// The stores through `shmem_ptr` on the node of `first`, which the checker may not have seen.
    fn pointer_stores(first: Pe) -> Self {
        Self { home: first, index: 0 }
    }
}

/// Bytes of one PE.
#[derive(Clone, Copy)]
pub struct Location {
    pub pe: Pe,
    pub start: ByteId,
    /// Whether other PEs can access them.
    pub is_shared: bool,
}

/// How far a context's operations have got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Completion {
    /// The sources of its puts have been read.
    Sources,
    /// Its local buffers are free, and so all that fetches is complete.
    Local,
    Remote,
}

#[derive(Clone, Copy, Zeroable)]
struct ContextState {
    /// The number of streams that have this context number.
    users: usize,
    /// How many of those are shared contexts.
    shared_users: usize,
    /// The number of the latest operation.
    latest: u64,
    fences: Facts,
    has_buffers: bool,
    /// A bit for each PE to which the context has outstanding operations.
    dirty: [u64; MAX_PES / 64],
}

impl ContextState {
    fn dirty_pes(&self, pes: usize) -> impl Iterator<Item = Pe> + use<> {
        let dirty = self.dirty;
        let pes = if dirty == [0; _] { 0 } else { pes };
        (0..pes).filter(move |pe| dirty[pe / 64] >> (pe % 64) & 1 != 0).map(Pe)
    }
}

pub struct RaceDetector {
    pub histories: Arc<Histories>,
    pub threads: Threads,
    /// The stream for queries that belong to no operation, if the job has several nodes.
    pub network: Option<NetworkStream>,
    /// The races that the latest calls have found.
    pub races: Vec<Race>,
    contexts: Vec<ContextState>,
    /// The contexts that have used local buffers since their last quiet.
    buffer_contexts: usize,
    sampler: AtomicSampler,
    /// By [`Site::index`]: the site's index in the node's table.
    sites: Vec<Option<u16>>,
}

impl RaceDetector {
    pub fn new(histories: Arc<Histories>) -> Self {
        let dimensions = histories.dimensions;
        Self {
            threads: Threads::new(histories.locality.me(), dimensions),
            histories,
            network: None,
            races: Vec::new(),
            contexts: vec![ContextState::zeroed(); CONTEXTS],
            buffer_contexts: 0,
            sampler: AtomicSampler::new(dimensions.pes * word_count(dimensions.pes)),
            sites: Vec::new(),
        }
    }

    #[inline]
    pub fn me(&self) -> Pe {
        self.histories.locality.me()
    }

    /// Assigns a number to a new context: the one that the fewest streams have.
    pub fn open(&mut self, is_shared: bool) -> u16 {
        let least = (0..CONTEXTS).min_by_key(|&context| self.contexts[context].users);
        let context = least.expect("there are some");
        self.contexts[context].users += 1;
        self.contexts[context].shared_users += usize::from(is_shared);
        context as u16
    }

    pub fn close(&mut self, context: u16, is_shared: bool) {
        self.contexts[usize::from(context)].users -= 1;
        self.contexts[usize::from(context)].shared_users -= usize::from(is_shared);
    }

    /// The index of a site in the node's table.
    #[inline]
    pub fn site_index(&mut self, site: &Site) -> u16 {
        if self.sites.len() <= site.index {
            self.sites.resize(site.index + 1, None);
        }
        *self.sites[site.index]
            .get_or_insert_with(|| self.histories.sites.index_of(&site.to_string()))
    }

    /// An access that the calling thread makes now.
    #[inline]
    pub fn access(&mut self, start: ByteId, len: usize, kind: u16) -> RecordedAccess {
        let (origin, thread) = (self.me().0 as u16, self.threads.current());
        RecordedAccess {
            time: thread.time(),
            thread: thread.index,
            origin,
            ..RecordedAccess::new(start, len, kind)
        }
    }

    /// The common fields of the accesses of the current call's next operation on a context.
    #[inline]
    pub fn next_operation(&mut self, context: u16) -> RecordedAccess {
        let (state, site) = (&mut self.contexts[usize::from(context)], Site::current_or_unknown());
        state.latest += 1;
        let kind =
            if self.threads.recorder.is_some() && is_in_background() { BACKGROUND } else { 0 };
        let (number, site) = (state.latest, self.site_index(site));
        RecordedAccess { number, context, site, ..self.access(ByteId(0), 0, kind) }
    }

    /// The index of the sync word of atomics on a byte of `pe`: in that PE's history, and among all histories.
    #[inline]
    fn atomic_word(&self, pe: Pe, byte: u64) -> (usize, usize) {
        let pes = self.histories.dimensions.pes;
        let word = word_at(byte, true, pes);
        (word, pe.0 * word_count(pes) + word)
    }

    /// Runs a query on the history of `pe`, and returns the answer.
    #[inline]
    fn ask(&mut self, pe: Pe, query: &Query) -> bool {
        let (histories, clock) = (&self.histories, &mut self.threads.current().clock);
        match self.network.as_ref().filter(|_| !histories.locality.has(pe)) {
            Some(stream) => remote::ask(stream, pe, query, (clock, histories.dimensions)),
            None => histories.run(pe, query, clock, &mut self.races),
        }
    }

    /// Records an operation's access to its target, before the operation is issued on `stream`. Unless `window` is 0, the access counts
    /// its bytes from the start of that window.
    #[inline]
    pub fn record(
        &mut self,
        (pe, window): (Pe, u64),
        access: RecordedAccess,
        signal: Option<ByteId>,
        stream: Option<&NetworkStream>,
    ) {
        let state = &mut self.contexts[usize::from(access.context)];
        if !access.is(SYNCHRONOUS) {
            state.dirty[pe.0 / 64] |= 1 << (pe.0 % 64);
        }
        if access.kind & (WRITES | ATOMIC | PLAIN) == WRITES | ATOMIC
            && signal.is_none()
            && window == 0
        {
            let word = self.atomic_word(pe, access.start).1;
            if access.is_word() && self.sampler.skips(word, access.thread, access.context) {
                return;
            }
        }
        self.record_unsampled((pe, window), access, signal, stream);
    }

    #[inline(never)]
    fn record_unsampled(
        &mut self,
        (pe, window): (Pe, u64),
        access: RecordedAccess,
        signal: Option<ByteId>,
        stream: Option<&NetworkStream>,
    ) {
        let Self { histories, threads, contexts, races, .. } = self;
        let thread = threads.current();
        let fenced =
            |context: u16| contexts[usize::from(context)].fences.known_below(&thread.clock);
        let query = Query {
            fenced: if access.is(PLAIN) { 0 } else { fenced(access.context) },
            window,
            ..Query::new(Operation::Record, access, signal.map_or(NO_SIGNAL, |word| word.0))
        };
        match stream.filter(|_| !histories.locality.has(pe)) {
            // A fence of any context orders a store.
            None if access.kind & (SYNCHRONOUS | WRITES) == SYNCHRONOUS | WRITES
                && (access.is(PLAIN) || pe == histories.locality.me()) =>
            {
                histories.record(pe, &query, &thread.clock, fenced, races)
            }
            None => _ = histories.run(pe, &query, &mut thread.clock, races),
            Some(stream) => {
                let site = Site::current_or_unknown().to_string();
                remote::tell(stream, pe, &query, &thread.clock, &site);
                // A long get would overtake its record.
                if !access.is(WRITES | ATOMIC) {
                    remote::confirm(stream, &|other| other == pe);
                }
            }
        }
        if (access.is(WRITES) || signal.is_some()) && !self.sampler.is_on() {
            thread.tick();
        }
    }

    /// Whether an access to memory that no other PE can reach could be part of a race.
    #[inline]
    pub fn watches_private_memory(&self) -> bool {
        self.buffer_contexts > 0 || self.threads.share_private_memory()
    }

    /// Records accesses to the memory of one PE of this node which set no flag: loads, stores and the local buffers of operations. Each
    /// comes with whether other PEs can reach its bytes.
    #[inline]
    pub fn record_local(&mut self, pe: Pe, accesses: &[(RecordedAccess, bool)]) {
        let (me, keeps_private) = (self.me(), self.threads.share_private_memory());
        let Self { histories, threads, contexts, races, .. } = self;
        let clock = &threads.current().clock;
        let fenced = |context: u16| contexts[usize::from(context)].fences.known_below(clock);
        histories.with(pe, |history| {
            if pe != me {
                history.note_visitor();
            }
            for (access, is_shared) in accesses {
                histories.find_races((pe, history), (access, clock), fenced, races);
                if *is_shared || keeps_private || !access.is(SYNCHRONOUS) {
                    history.insert(access);
                }
            }
        });
    }

    /// Records an operation's access to a local buffer, whose bytes are at `location`. Unless the access is
    /// synchronous, the operation's target is `peer`.
    #[inline]
    pub fn record_buffer(&mut self, location: Location, mut access: RecordedAccess, peer: Pe) {
        access.kind |= BUFFER | if location.pe == self.me() { 0 } else { SYNCHRONOUS };
        if access.is(SYNCHRONOUS) {
            access.version = 0;
        } else {
            let state = &mut self.contexts[usize::from(access.context)];
            self.buffer_contexts += usize::from(!std::mem::replace(&mut state.has_buffers, true));
            state.dirty[peer.0 / 64] |= 1 << (peer.0 % 64);
            access.peer = peer.0 as u16;
        }
        if let Some(recorder) = self.threads.recorder.filter(|_| !location.is_shared) {
            access.generation = (recorder.next_generation)();
        }
        self.record_local(location.pe, &[(access, location.is_shared)]);
    }

    /// Whether a thread with this clock knows that the put which has this source has arrived, as it does after the target's reply.
    pub fn has_arrived(&self, source: &RecordedAccess, clock: &mut Vec<u64>) -> bool {
        let (pe, query) = (Pe(source.peer.into()), Query::new(Operation::HasArrived, *source, 0));
        let Some(stream) = self.network.as_ref().filter(|_| !self.histories.locality.has(pe))
        else {
            return self.histories.run(pe, &query, clock, &mut Vec::new());
        };
        remote::ask(stream, pe, &query, (clock, self.histories.dimensions))
    }

    /// Notes that an atomic has read a word, and so synchronises with the word's writers.
    #[inline]
    pub fn fetched(&mut self, pe: Pe, start: ByteId) {
        let (word, global_word) = self.atomic_word(pe, start.0);
        let (thread, count) = (self.threads.current(), self.histories.announcements(pe, word));
        if count.is_none_or(|count| self.sampler.has_changed(global_word, thread.index, count)) {
            let before: u64 = thread.clock.iter().sum();
            let access = self.access(start, 0, 0);
            self.ask(pe, &Query::new(Operation::Fetched, access, 0));
            if self.threads.current().clock.iter().sum::<u64>() != before {
                self.sampler.clock_changed();
            }
        }
    }

    /// Like [`Self::fetched`], for the bytes that a wait, a test or a polling load has read.
    pub fn saw(&mut self, (pe, window): (Pe, u64), start: ByteId, len: usize) {
        let access = self.access(start, len, 0);
        self.ask(pe, &Query { window, ..Query::new(Operation::Saw, access, 0) });
        self.acquire(self.pointer_stores());
    }

    /// Like [`Self::saw`], for a load whose value decides a branch. It observes only writes of single words.
    pub fn tested(&mut self, pe: Pe, start: ByteId, len: usize) {
        self.sampler.clock_changed();
        let access = self.access(start, len, 0);
        let clock = &mut self.threads.current().clock;
        self.histories.with(pe, |history| history.observe_flags(&access, clock));
    }

    pub fn fence(&mut self, context: u16) {
        self.sampler.end();
        let (state, thread) = (&mut self.contexts[usize::from(context)], self.threads.current());
        state.fences.learn(state.latest + 1, thread.index, &thread.clock);
    }

    /// A stand-in for a context's latest operation on `peer`, made by the calling thread.
    fn latest(&mut self, context: u16, peer: Pe) -> RecordedAccess {
        let number = self.contexts[usize::from(context)].latest;
        RecordedAccess { number, context, peer: peer.0 as u16, ..self.access(ByteId(0), 0, 0) }
    }

    /// Runs a query that has no answer on the history of each of `pes`, and waits for them all at once.
    fn tell_all(&mut self, pes: impl Iterator<Item = Pe>, query: &Query) {
        let (histories, clock) = (&self.histories, &mut self.threads.current().clock);
        for pe in pes {
            match self.network.as_ref().filter(|_| !histories.locality.has(pe)) {
                Some(stream) => remote::tell(stream, pe, query, clock, ""),
                None => _ = histories.run(pe, query, clock, &mut self.races),
            }
        }
        if let Some(stream) = &self.network {
            remote::confirm(stream, &|_| true);
        }
    }

    /// Notes how far a context's operations on the chosen PEs have got.
    pub fn complete(&mut self, context: u16, chosen: &dyn Fn(Pe) -> bool, completion: Completion) {
        self.sampler.end();
        let (me, state) = (self.me(), &self.contexts[usize::from(context)]);
        let has_buffers = state.has_buffers;
        let pes: Vec<_> =
            state.dirty_pes(self.histories.dimensions.pes).filter(|&pe| chosen(pe)).collect();
        if pes.is_empty() {
            return;
        }
        let latest = self.latest(context, me);
        if has_buffers {
            let clock = &self.threads.current().clock;
            self.histories.with(me, |history| {
                for pe in &pes {
                    let latest = RecordedAccess { peer: pe.0 as u16, ..latest };
                    history.learn(Milestone::SourcesRead, &latest, clock);
                    if completion != Completion::Sources {
                        history.learn(Milestone::DestsFilled, &latest, clock);
                    }
                }
            });
        }
        let operation = match completion {
            Completion::Sources => return,
            Completion::Local => Operation::FetchedLocally,
            Completion::Remote => Operation::Completed,
        };
        self.tell_all(pes.iter().copied(), &Query::new(operation, latest, 0));
        // Another thread's quiet must still find these operations: this thread's may be unknown to it.
        if completion == Completion::Remote && !self.threads.are_several() {
            let state = &mut self.contexts[usize::from(context)];
            pes.iter().for_each(|pe| state.dirty[pe.0 / 64] &= !(1 << (pe.0 % 64)));
            if state.dirty == [0; _] && std::mem::take(&mut state.has_buffers) {
                self.buffer_contexts -= 1;
            }
        }
    }

    pub fn quiet_all(&mut self) {
        (0..CONTEXTS as u16)
            .for_each(|context| self.complete(context, &|_| true, Completion::Remote));
    }

    /// Notes that this PE enters a barrier. For the checker, that does not complete its shared
    /// contexts.
    pub fn note_barrier(&mut self) {
        for context in 0..CONTEXTS {
            let state = &self.contexts[context];
            if state.shared_users > 0 && state.dirty != [0; _] {
                let pes = state.dirty_pes(self.histories.dimensions.pes);
                let latest = self.latest(context as u16, self.me());
                self.tell_all(pes, &Query::new(Operation::Barrier, latest, 0));
            }
        }
    }

    /// Notes that plain stores to the `chosen` PEs, which are on this node, may follow a context's last fence. A later wait
    /// on the memory of such a PE may have seen one, and so learns that the fenced writes have
    /// arrived there.
    pub fn announce_stores(&mut self, context: u16, chosen: &dyn Fn(Pe) -> bool) {
        let store = self.latest(context, self.me());
        let (state, clock) = (&self.contexts[usize::from(context)], &self.threads.current().clock);
        let fenced = state.fences.known_below(clock);
        for pe in state.dirty_pes(self.histories.dimensions.pes).filter(|&pe| chosen(pe)) {
            self.histories.with(pe, |history| history.announce_store(store, fenced, clock));
        }
    }

    /// Calls [`Self::announce_stores`] for every context, when the program gets its first pointer
    /// into the memory of `pe`.
    pub fn expose(&mut self, pe: Pe) {
        let me = self.me();
        (0..CONTEXTS as u16)
            .for_each(|context| self.announce_stores(context, &|to| to == pe || to == me));
    }

    fn pointer_stores(&self) -> SyncObject {
        SyncObject::pointer_stores(self.histories.locality.node().pe(0))
    }

    /// Passes the calling thread's clock to every later wait on this node, because a store that the checker
    /// does not see at once may be about to end one.
    pub fn release_to_waits(&mut self) {
        self.release(self.pointer_stores());
    }

    /// Passes the calling thread's clock to the threads that acquire `object` from now on.
    pub fn release(&mut self, object: SyncObject) {
        self.synchronise(Operation::Release, object);
        self.threads.current().tick();
    }

    pub fn acquire(&mut self, object: SyncObject) {
        self.synchronise(Operation::Acquire, object);
    }

    fn synchronise(&mut self, operation: Operation, SyncObject { home, index }: SyncObject) {
        self.sampler.end();
        let access = self.access(ByteId(0), 0, 0);
        self.ask(home, &Query::new(operation, access, index));
    }

    /// The threads, for a change of their clocks.
    pub fn threads_to_change(&mut self) -> &mut Threads {
        self.sampler.end();
        &mut self.threads
    }
}
