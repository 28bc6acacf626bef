//! A stream: the operations of one context, on PEs of other nodes.
//!
//! Small operations become records, which the target does in order, so a fence costs them nothing.
//! Large puts go as RMA, in no order. After a fence, an operation waits for the earlier ones of the
//! other kind to the same PE, and a large put for those of both.
//!
//! A record is sent at once, unless the program is in a burst of them. It is then held until the batch
//! is full, the program waits for anything, or the network's thread ticks.

use super::endpoint::{Link, Question, RMA_WINDOW, Rma};
use super::inbound::Topic;
use super::network::Network;
use super::wire::Record;
use super::worker::{BATCH, SEGMENT, State};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::limits::MAX_STREAMS;
use crate::memory::Offset;
use crate::pe::Pe;
use crate::progress::polling_mutex::Guard;
use crate::protocol::stream::{Action, Blocks, Returns, Stream, StreamLayer};
use crate::sync::lock;
use crate::transport::shm::{Atomic, Signal};
use crate::transport::ucx::Key;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Longer transfers go as RMA.
const SMALL: usize = 16 << 10;
/// RMA goes in parts of this length at most, so that several fit the window.
const PART: usize = RMA_WINDOW / 4;
/// A pause this long ends a burst.
const PAUSE: Duration = Duration::from_micros(50);
/// The batches of a burst that go at once. Someone is waiting for a signal, so more of those do.
const PROMPT: u32 = 2;
const PROMPT_SIGNALS: u32 = 8;

/// The operations of one context, or of several.
struct Outlet {
    network: Arc<Network>,
    id: u16,
    /// Counts the outlets of this stream.
    _share: Arc<()>,
}

/// Hands out a network's streams.
pub struct Streams {
    network: Arc<Network>,
    shares: std::sync::Mutex<Vec<Arc<()>>>,
}

impl Streams {
    /// None has been handed out.
    pub fn new(network: Arc<Network>) -> Self {
        Self { network, shares: Default::default() }
    }

    /// The stream with the fewest users, which is a new one if all are in use and there may be more.
    pub fn take(&self) -> Stream {
        Stream(Arc::new(self.outlet()))
    }

    /// The same, as a line.
    pub fn line(&self, topic: Topic) -> Line {
        Line(self.outlet(), topic)
    }

    fn outlet(&self) -> Outlet {
        let mut shares = lock(&self.shares);
        if shares.len() < MAX_STREAMS && shares.iter().all(|share| Arc::strong_count(share) > 1) {
            shares.push(Arc::default());
            self.network.lock().streams.push(Default::default());
        }
        let least =
            shares.iter().enumerate().rev().min_by_key(|(_, share)| Arc::strong_count(share));
        let (index, share) = least.expect("there is one");
        Outlet { network: self.network.clone(), id: index as u16 + 1, _share: share.clone() }
    }

    /// Waits until what every stream has issued is complete.
    pub fn quiet(&self) {
        let count = self.network.lock().streams.len();
        (1..count as u16).for_each(|id| {
            Outlet { network: self.network.clone(), id, _share: Arc::default() }.quiet_on(&|_| true)
        });
    }
}

/// A stream of requests to other PEs' services, which each does in order.
pub struct Line(Outlet, Topic);

impl Line {
    /// Sends a request, of two parts that are below 64 KiB together. They are free when it returns.
    ///
    /// # Safety
    /// If it `returns` once started, `answer` lasts until [`Self::await_answers`] or a quiet.
    pub unsafe fn call(
        &self,
        pe: Pe,
        (head, data): (&[u8], Bytes<Read>),
        answer: Option<Bytes<Write>>,
        returns: Returns,
    ) {
        let (record, mut turn) = (
            Record::Call { topic: self.1 as u8, head, data, is_answered: answer.is_some() },
            self.0.turn(pe),
        );
        let Some(answer) = answer else {
            turn.link().write(record);
            return turn.send(PROMPT);
        };
        // SAFETY: it lasts until the answer, by `answer` or by the caller's promise.
        let answers = turn.link().ask(record, Question::Reply(unsafe { answer.unbound() }));
        turn.answer(answers, returns);
    }

    /// Says that no more requests will follow soon.
    pub fn flush(&self) {
        self.0.flush();
    }

    /// Waits for the answers that the chosen PEs owe.
    pub fn await_answers(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.0.settle(chosen, false);
    }

    /// Waits until they have done every request.
    pub fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.0.settle(chosen, true);
    }
}

/// A link that is locked, and ready for an operation.
struct Turn<'a> {
    stream: &'a Outlet,
    state: Guard<'a, State>,
    index: usize,
}

impl Turn<'_> {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.state.links[self.index]
    }

    fn wait(self, mut ready: impl FnMut(&mut Link) -> bool) -> Self {
        let Self { stream, mut state, index } = self;
        state.activate(index);
        Self {
            stream,
            state: stream.network.wait(state, |state| ready(&mut state.links[index])),
            index,
        }
    }

    /// Sends the batch, or holds it if a burst has had its `prompt` ones.
    #[inline(always)]
    fn send(mut self, prompt: u32) {
        let is_held = self.link().is_active && self.link().held() < BATCH;
        if !is_held || self.state.streams[usize::from(self.stream.id)].burst.0 < prompt {
            self.decide(prompt);
        }
        self.end();
    }

    #[inline(never)]
    fn decide(&mut self, prompt: u32) {
        let (id, waits, is_full) =
            (usize::from(self.stream.id), self.state.waits, self.link().held() >= BATCH);
        let (count, sent, waits_then) = self.state.streams[id].burst;
        let is_burst =
            waits == waits_then && (is_full || sent.is_some_and(|sent| sent.elapsed() < PAUSE));
        let count = if is_burst { count } else { 0 };
        if count >= prompt && !is_full {
            self.state.streams[id].burst.1 = Some(Instant::now());
            return self.state.activate(self.index);
        }
        self.state.transmit(self.index);
        if is_full {
            self.stream.network.attend(&mut self.state);
        }
        self.state.streams[id].burst = (count.saturating_add(1), Some(Instant::now()), waits);
    }

    /// Waits for this many answers, or else lets them come later.
    fn answer(self, answers: u64, returns: Returns) {
        match returns {
            Returns::Done => self.wait(|link| link.answers >= answers).end(),
            Returns::Started => self.send(PROMPT),
        }
    }

    /// Waits for this many RMA operations, or else lets them end later.
    fn land(mut self, flights: u64, returns: Returns) {
        self.state.start_rma(self.index);
        self.wait(|link| returns == Returns::Started || link.landed >= flights).end();
    }

    #[inline(always)]
    fn end(mut self) {
        if !std::mem::replace(&mut self.link().is_dirty, true) {
            self.state.streams[usize::from(self.stream.id)].dirty.push(self.index);
        }
        self.stream.network.release(self.state);
    }

    /// Calls `transfer` for each part of `len` bytes at `start`, with its offset in them, its length,
    /// its address and its key.
    fn each_segment(
        mut self,
        start: Offset,
        len: usize,
        mut transfer: impl FnMut(&mut Link, usize, usize, u64, Key),
    ) -> Self {
        let mut done = 0;
        while done < len {
            let at = start.0 + done as u64;
            let segment = self.state.segment_of(Offset(at));
            let skip = (at - segment.0) as usize;
            let part = (len - done).min(PART).min((SEGMENT - at % SEGMENT) as usize);
            // The peer's heap may have grown since it last gave the key.
            if self.link().segments.get(&segment).is_none_or(|known| known.len < skip + part) {
                let answers = self.link().ask(Record::Expose { segment }, Question::Key(segment));
                self = self.wait(|link| link.answers >= answers);
            }
            let known = self.link().segments[&segment];
            assert!(skip + part <= known.len, "the PEs' regions are equally long");
            transfer(self.link(), done, part, known.address + skip as u64, known.key);
            done += part;
        }
        self
    }
}

impl Outlet {
    #[inline(always)]
    fn turn(&self, pe: Pe) -> Turn<'_> {
        let mut state = self.network.lock();
        let (index, fences) = (
            self.network.must(state.link(self.id, pe)),
            state.streams[usize::from(self.id)].fences,
        );
        let mut turn = Turn { stream: self, state, index };
        if !turn.link().admits(fences) {
            let id = usize::from(self.id);
            turn.state = self
                .network
                .wait(turn.state, |state| state.links[index].admits(state.streams[id].fences));
        }
        turn
    }

    /// Puts `source` at `to`, and then changes a signal, if one is given.
    ///
    /// # Safety
    /// If it `returns` once started, `source` lasts until the next quiet or local completion.
    unsafe fn put(
        &self,
        pe: Pe,
        to: Offset,
        source: Bytes<Read>,
        signal: Option<(Offset, Signal)>,
        returns: Returns,
    ) {
        let signal = signal.map(|(word, signal)| Record::Atomic {
            word,
            is_wide: true,
            atomic: signal.into(),
            fetches: false,
        });
        if source.len() > SMALL {
            // SAFETY: the caller's promise.
            return unsafe { self.put_large(pe, to, source, signal, returns) };
        }
        let mut turn = self.turn(pe);
        if !source.is_empty() {
            turn.link().write(Record::Put { to, data: source });
        }
        signal.into_iter().for_each(|signal| turn.link().write(signal));
        turn.send(if signal.is_some() { PROMPT_SIGNALS } else { PROMPT });
    }

    /// # Safety
    /// As for [`Self::put`].
    #[inline(never)]
    unsafe fn put_large(
        &self,
        pe: Pe,
        to: Offset,
        source: Bytes<Read>,
        signal: Option<Record<'static>>,
        returns: Returns,
    ) {
        let mut turn = self.turn(pe);
        let fenced = turn.link().fenced_writes;
        turn.link().confirm(fenced);
        let mut turn = turn.wait(|link| link.writes_done >= fenced).each_segment(
            to,
            source.len(),
            |link, done, len, address, key| {
                // SAFETY: the key covers the part, and `source` lasts until it has landed, by `land` or by
                // the caller's promise.
                unsafe {
                    link.launch(Rma::Put(address, key, source.part(done, len).unbound()));
                    link.launch(Rma::Flush(len, signal.filter(|_| done + len == source.len())));
                }
            },
        );
        let puts = turn.link().launched() - 1;
        turn.land(puts, returns);
    }

    /// Fills `dest` from `from`.
    ///
    /// # Safety
    /// If it `returns` once started, `dest` lasts until the next quiet.
    unsafe fn get(&self, pe: Pe, from: Offset, dest: Bytes<Write>, returns: Returns) {
        let mut turn = self.turn(pe);
        if dest.len() <= SMALL {
            // SAFETY: it lasts until the answer, by `answer` or by the caller's promise.
            let question = Question::Data(unsafe { dest.unbound() });
            let answers = turn.link().ask(Record::Get { from, len: dest.len() as u16 }, question);
            return turn.answer(answers, returns);
        }
        let mut turn = turn.each_segment(from, dest.len(), |link, done, len, address, key| {
            // SAFETY: as in `put_large`.
            unsafe { link.launch(Rma::Get(address, key, dest.part(done, len).unbound())) };
        });
        let gets = turn.link().launched();
        turn.land(gets, returns);
    }

    /// Applies `atomic` to a word of `len` bytes, and gives what it held to `old`, if that is given.
    ///
    /// # Safety
    /// If it `returns` once started, `old` lasts until the next quiet.
    unsafe fn atomic(
        &self,
        pe: Pe,
        (word, len): (Offset, usize),
        atomic: Atomic,
        old: Option<Bytes<Write>>,
        returns: Returns,
    ) {
        let (record, mut turn) = (
            Record::Atomic { word, is_wide: len == 8, atomic, fetches: old.is_some() },
            self.turn(pe),
        );
        let Some(old) = old else {
            turn.link().write(record);
            return turn.send(PROMPT);
        };
        turn.link().writes += 1;
        // SAFETY: as in `get`.
        let answers = turn.link().ask(record, Question::Data(unsafe { old.unbound() }));
        turn.answer(answers, returns);
    }

    /// Waits for the RMA operations on the chosen PEs, and returns those PEs' links.
    fn land(&self, chosen: impl Fn(Pe) -> bool) -> (Guard<'_, State>, Vec<(usize, u64)>) {
        let state = self.network.lock();
        let dirty = state.streams[usize::from(self.id)]
            .dirty
            .iter()
            .filter(|&&i| chosen(state.links[i].pe));
        let goals: Vec<_> = dirty.map(|&index| (index, state.links[index].launched())).collect();
        (
            self.network
                .wait(state, |state| goals.iter().all(|&(i, goal)| state.links[i].landed >= goal)),
            goals,
        )
    }
}

impl StreamLayer for Outlet {
    unsafe fn issue(&self, pe: Pe, offset: Offset, action: Action, returns: Returns) {
        // SAFETY: the caller's promise.
        unsafe {
            match action {
                Action::Put(source, signal) => self.put(pe, offset, source, signal, returns),
                // The target copies a word in one access.
                Action::Get(dest) | Action::Load(dest) => self.get(pe, offset, dest, returns),
                Action::Atomic(len, atomic, old) => {
                    self.atomic(pe, (offset, len), atomic, old, returns)
                }
            }
        }
    }

    fn get_blocks(&self, pe: Pe, blocks: &mut Blocks) {
        let mut blocks = blocks.peekable();
        while let Some((offset, dest)) = blocks.next() {
            let returns = if blocks.peek().is_some() { Returns::Started } else { Returns::Done };
            // SAFETY: gets of one length end in order, and the last returns when done.
            unsafe { self.get(pe, offset, dest, returns) }
        }
    }

    fn fence(&self) {
        self.network.lock().streams[usize::from(self.id)].fences += 1;
    }

    fn flush(&self) {
        let mut state = self.network.lock();
        state.push(Some(self.id));
        self.network.release(state);
    }

    fn free_sources(&self) {
        self.network.release(self.land(|_| true).0);
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.settle(chosen, true);
    }
}

impl Outlet {
    /// Waits for the chosen PEs' answers, and if it `confirms`, for their writes too.
    fn settle(&self, chosen: &dyn Fn(Pe) -> bool, confirms: bool) {
        // Landing may add a signal, so the question comes after.
        let (mut state, mut goals) = self.land(chosen);
        for (index, goal) in &mut goals {
            let link = &mut state.links[*index];
            link.confirm(if confirms { link.writes } else { 0 });
            *goal = link.asked();
            state.activate(*index);
        }
        let mut state = self
            .network
            .wait(state, |state| goals.iter().all(|&(i, goal)| state.links[i].answers >= goal));
        let State { streams, links, .. } = &mut *state;
        streams[usize::from(self.id)].dirty.retain(|&index| {
            links[index].is_dirty = !links[index].is_quiet();
            links[index].is_dirty
        });
        self.network.release(state);
    }
}
