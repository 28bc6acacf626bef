//! The origin's side of a stream: turning operations into records and RMA.
//!
//! Small operations become records. The target performs those in order, so a fence costs them nothing.
//! Large puts and gets go as RMA, in no order. After a fence, any operation waits for the earlier RMA to
//! its PE, and a large put also waits for the earlier records.
//!
//! A record is sent at once, unless the program is in a burst of operations. It is then held until its
//! batch is full, until the program waits for anything, or until the next tick of the network's thread.

use super::connection::{Connection, OnReply, RMA_CREDIT, Rma};
use super::keys::RemoteSegment;
use super::network::{LockedWorker, Network};
use super::stream::{Action, GetBlocks, Returns, StreamLayer};
use super::wire::{Record, Selector};
use super::worker::{Burst, WorkerState};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::Offset;
use crate::memory::regions::{RegionId, VectorOp};
use crate::os::cancellation::Uncancellable;
use crate::pe::Pe;
use crate::progress::polling_mutex::Guard;
use crate::transport::shm::Atomic;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

/// RMA goes in parts of this length at most, so that several fit a connection's credit.
const PART: usize = RMA_CREDIT / 4;
/// A pause this long ends a burst.
const PAUSE: Duration = Duration::from_micros(50);
/// How many batches at the start of a burst are sent at once. Someone is usually waiting for a signal, so
/// more of those are.
const PROMPT: u32 = 2;
const PROMPT_SIGNALS: u32 = 8;

/// A region of another PE.
#[derive(Clone, Copy)]
pub struct RemoteRegion {
    /// Its PE.
    pub pe: Pe,
    /// Its id there.
    pub id: RegionId,
    /// Whose flush is to report it if that PE refuses an operation. See [`Network::refusals`].
    pub owner: u64,
}

impl RemoteRegion {
    #[inline(always)]
    pub(super) fn selector(self) -> Selector {
        Selector { region: self.id, owner: self.owner }
    }

    /// The predefined region that holds a symmetric offset.
    #[inline(always)]
    fn holding(offset: Offset, pe: Pe) -> Self {
        let id = if offset.is_on_device() { RegionId::DEVICE } else { RegionId::SYMMETRIC };
        Self { pe, id, owner: 0 }
    }
}

/// A record that is sent once the data before it has arrived.
type Trailer = Option<(Selector, Record<'static>)>;

/// One user's handle of a stream of the network.
pub struct NetworkStream {
    network: Arc<Network>,
    worker: Arc<LockedWorker>,
    /// Its index among the worker's streams.
    index: usize,
    /// Counts the stream's users.
    _user: Arc<()>,
}

/// A connection whose worker is locked, and that admits another operation.
struct Locked<'a> {
    stream: &'a NetworkStream,
    state: Guard<'a, WorkerState>,
    index: usize,
}

impl Locked<'_> {
    #[inline(always)]
    fn connection(&mut self) -> &mut Connection {
        &mut self.state.connections[self.index]
    }

    /// The connection, ready for a record on `region`.
    #[inline(always)]
    fn on(&mut self, region: RemoteRegion) -> &mut Connection {
        self.connection().select(region.selector());
        self.connection()
    }

    fn wait(self, mut ready: impl FnMut(&mut Connection) -> bool) -> Self {
        let Self { stream, mut state, index } = self;
        state.activate(index);
        let state = stream.wait(state, |state| ready(&mut state.connections[index]));
        Self { stream, state, index }
    }

    /// Sends the batch, or holds it if this burst has had its `prompt` batches. Then it unlocks.
    #[inline(always)]
    fn send(mut self, prompt: u32) {
        let batch_size = self.state.abilities.batch_size;
        let is_held = self.connection().is_active && self.connection().held() < batch_size;
        let burst = &self.state.streams[self.stream.index].burst;
        if !is_held || burst.batches < prompt || burst.waits != self.state.waits {
            self.send_or_hold(prompt);
        }
        self.unlock();
    }

    #[inline(never)]
    fn send_or_hold(&mut self, prompt: u32) {
        let (NetworkStream { network, worker, index: stream, .. }, state) =
            (self.stream, &mut *self.state);
        let is_full = state.connections[self.index].held() >= state.abilities.batch_size;
        let (burst, waits) = (state.streams[*stream].burst, state.waits);
        let is_recent = || burst.last_use.is_some_and(|last| network.now() - last < PAUSE);
        let mut batches =
            if waits == burst.waits && (is_full || is_recent()) { burst.batches } else { 0 };
        worker.adopt();
        if batches >= prompt && !is_full {
            state.activate(self.index);
        } else {
            state.transmit(self.index);
            batches = batches.saturating_add(1);
            if is_full {
                let _uncancellable = Uncancellable::begin();
                network.poll_worker(worker, state);
            }
        }
        state.streams[*stream].burst = Burst { batches, last_use: Some(network.now()), waits };
    }

    /// Adds a request whose reply goes to `dest`, and unlocks.
    ///
    /// # Safety
    /// With [`Returns::Started`], `dest` lasts until the reply has come.
    unsafe fn request(
        mut self,
        region: RemoteRegion,
        record: Record,
        dest: Bytes<Write>,
        returns: Returns,
    ) {
        // SAFETY: the caller's promise, or we wait for the reply here.
        let replies = self.on(region).request(record, OnReply::Fill(unsafe { dest.unbound() }));
        match returns {
            Returns::Done => self.wait(|connection| connection.counts.replies >= replies).unlock(),
            Returns::Started => self.send(PROMPT),
        }
    }

    /// Adds a record that writes, and unlocks. It is a request too if its reply has a `dest`.
    ///
    /// # Safety
    /// As for [`Self::request`].
    #[inline(always)]
    unsafe fn update(
        mut self,
        region: RemoteRegion,
        record: Record,
        dest: Option<Bytes<Write>>,
        returns: Returns,
    ) {
        let Some(dest) = dest else {
            self.on(region).write(record);
            return self.send(PROMPT);
        };
        self.connection().counts.writes += 1;
        // SAFETY: the caller's promise.
        unsafe { self.request(region, record, dest, returns) }
    }

    #[inline(always)]
    fn unlock(mut self) {
        if !std::mem::replace(&mut self.connection().is_dirty, true) {
            self.state.streams[self.stream.index].dirty.push(self.index);
        }
        self.stream.network.release(self.state);
    }

    /// The segment of `region` from `at` on. The first transfer to a segment waits for its key.
    fn segment(mut self, region: RemoteRegion, at: u64) -> (Self, RemoteSegment) {
        let endpoint = self.connection().endpoint;
        loop {
            if let Some(segment) = self.state.keys.find(region.id, endpoint, at) {
                return (self, segment);
            }
            let replies = self
                .on(region)
                .request(Record::KeyRequest { at }, OnReply::LearnKey(region.id, at));
            self = self.wait(|connection| connection.counts.replies >= replies);
        }
    }
}

impl NetworkStream {
    pub(super) fn new(
        network: &Arc<Network>,
        worker: &Arc<LockedWorker>,
        index: usize,
        user: Arc<()>,
    ) -> Self {
        Self { network: network.clone(), worker: worker.clone(), index, _user: user }
    }

    fn wait<'a>(
        &'a self,
        state: Guard<'a, WorkerState>,
        ready: impl FnMut(&mut WorkerState) -> bool,
    ) -> Guard<'a, WorkerState> {
        self.network.wait(&self.worker, state, ready)
    }

    /// Locks the connection to `pe`, once it admits another operation.
    #[inline(always)]
    fn lock(&self, pe: Pe) -> Locked<'_> {
        let mut state = self.worker.state.lock();
        let index = self.network.or_fail(state.connection(self.index, pe));
        let admits = |state: &mut WorkerState| {
            state.connections[index].admits(state.streams[self.index].fences)
        };
        if !admits(&mut state) {
            state = self.wait(state, admits);
        }
        Locked { stream: self, state, index }
    }

    /// Puts `source` at offset `to` of `region`.
    ///
    /// # Safety
    /// With [`Returns::Started`], `source` lasts until the next quiet or local completion.
    pub unsafe fn put(&self, region: RemoteRegion, to: u64, source: Bytes<Read>, returns: Returns) {
        // SAFETY: the caller's promise.
        unsafe { self.put_then(region, to, source, None, returns) }
    }

    /// # Safety
    /// As for [`Self::put`].
    #[inline(always)]
    unsafe fn put_then(
        &self,
        region: RemoteRegion,
        to: u64,
        source: Bytes<Read>,
        signal: Trailer,
        returns: Returns,
    ) {
        let mut locked = self.lock(region.pe);
        if source.len() > locked.state.abilities.eager_limit {
            // SAFETY: the caller's promise.
            return unsafe { self.put_large(locked, (region, to), source, signal, returns) };
        } else if !source.is_empty() {
            locked.on(region).write(Record::Put { to, data: source });
        }
        if let Some((selector, signal)) = signal {
            locked.connection().select(selector);
            locked.connection().write(signal);
        }
        locked.send(if signal.is_some() { PROMPT_SIGNALS } else { PROMPT });
    }

    /// # Safety
    /// As for [`Self::put`].
    #[inline(never)]
    unsafe fn put_large<'a>(
        &'a self,
        mut locked: Locked<'a>,
        (region, to): (RemoteRegion, u64),
        source: Bytes<Read>,
        mut signal: Trailer,
        returns: Returns,
    ) {
        let fenced = locked.connection().counts.fenced_writes;
        locked.connection().confirm(fenced);
        locked = locked.wait(|connection| connection.counts.writes_done >= fenced);
        let (mut done, mut last_put) = (0, 0);
        while done < source.len() {
            let segment;
            let at = to + done as u64;
            (locked, segment) = locked.segment(region, at);
            let most = if segment.rma.is_some() { PART } else { VectorOp::MAX_BYTES };
            let data = source.part(done, (source.len() - done).min(segment.len).min(most));
            done += data.len();
            let Some((address, key)) = segment.rma else {
                locked.on(region).write(Record::Put { to: at, data });
                locked.send(PROMPT);
                locked = self.lock(region.pe);
                continue;
            };
            let (connection, signal) =
                (locked.connection(), signal.take_if(|_| done == source.len()));
            // SAFETY: the key covers the part. `source` lasts until the put is complete, by the caller's
            // promise or because we wait below.
            unsafe {
                connection.queue(Rma::Put(address, key, data.unbound()));
                last_put = connection.rma_issued();
                connection.queue(Rma::Flush { bytes: data.len(), signal });
            }
        }
        if signal.is_some() {
            // SAFETY: it has no bytes.
            unsafe { locked.connection().queue(Rma::Flush { bytes: 0, signal }) };
        }
        self.start_rma(locked, if returns == Returns::Done { last_put } else { 0 });
    }

    /// Starts the queued RMA operations, waits until `count` are complete, and unlocks.
    fn start_rma(&self, mut locked: Locked, count: u64) {
        self.worker.adopt();
        locked.state.start_rma(locked.index);
        locked.wait(|connection| connection.counts.rma_done >= count).unlock();
    }

    /// Fills `dest` from offset `from` of `region`.
    ///
    /// # Safety
    /// With [`Returns::Started`], `dest` lasts until the next quiet or [`Self::await_replies`].
    pub unsafe fn get(
        &self,
        region: RemoteRegion,
        from: u64,
        dest: Bytes<Write>,
        returns: Returns,
    ) {
        let record = |from, dest: Bytes<Write>| Record::Get { from, len: dest.len() as u16 };
        let (mut locked, mut done, mut replies) = (self.lock(region.pe), 0, 0);
        if dest.len() <= locked.state.abilities.eager_limit {
            // SAFETY: the caller's promise.
            return unsafe { locked.request(region, record(from, dest), dest, returns) };
        }
        while done < dest.len() {
            let segment;
            let at = from + done as u64;
            (locked, segment) = locked.segment(region, at);
            let most = if segment.rma.is_some() { PART } else { VectorOp::MAX_BYTES };
            let part = dest.part(done, (dest.len() - done).min(segment.len).min(most));
            done += part.len();
            // SAFETY: as in `put_large`.
            unsafe {
                if let Some((address, key)) = segment.rma {
                    locked.connection().queue(Rma::Get(address, key, part.unbound()));
                } else {
                    replies = locked.connection().requests_issued() + 1;
                    locked.request(region, record(at, part), part, Returns::Started);
                    locked = self.lock(region.pe);
                }
            }
        }
        if returns == Returns::Started {
            return self.start_rma(locked, 0);
        }
        let gets = locked.connection().rma_issued();
        self.start_rma(locked.wait(|connection| connection.counts.replies >= replies), gets);
    }

    /// Applies `atomic` to a word of `len` bytes. Its old value goes to `old`, if that is given.
    ///
    /// # Safety
    /// With [`Returns::Started`], `old` lasts until the next quiet or [`Self::await_replies`].
    #[inline]
    pub unsafe fn atomic(
        &self,
        region: RemoteRegion,
        (word, len): (u64, usize),
        atomic: Atomic,
        old: Option<Bytes<Write>>,
        returns: Returns,
    ) {
        let record = Record::Atomic { word, is_wide: len == 8, atomic, fetches: old.is_some() };
        // SAFETY: the caller's promise.
        unsafe { self.lock(region.pe).update(region, record, old, returns) }
    }

    /// Changes a word of 8 bytes, after all earlier operations of this stream on its PE. It waits for none
    /// of them, and is sent without delay.
    pub fn signal(&self, region: RemoteRegion, word: u64, atomic: Atomic) {
        let mut locked = self.lock(region.pe);
        let signal = Some((region.selector(), signal_record(word, atomic)));
        // SAFETY: it has no bytes.
        unsafe { locked.connection().queue(Rma::Flush { bytes: 0, signal }) };
        locked.state.start_rma(locked.index);
        locked.state.flush(self.index);
        locked.unlock();
    }

    /// Starts a strided or accumulating operation. What its bytes held goes to `reply`, if that is given.
    /// Its operand is free when this returns.
    ///
    /// # Safety
    /// `reply` lasts until the next quiet or [`Self::await_replies`].
    pub unsafe fn apply(&self, region: RemoteRegion, op: VectorOp, reply: Option<Bytes<Write>>) {
        let record = Record::vector(op, reply.is_some());
        // SAFETY: the caller's promise.
        unsafe { self.lock(region.pe).update(region, record, reply, Returns::Started) }
    }

    /// The offsets of the contiguous part of `region` that holds `at`. They are empty if no part does.
    pub fn look_up(&self, region: RemoteRegion, at: u64) -> Range<u64> {
        let mut reply = [0u64; 2];
        let dest = Bytes::of_mut(&mut reply);
        // SAFETY: it returns when done.
        unsafe { self.lock(region.pe).request(region, Record::Lookup { at }, dest, Returns::Done) };
        let [start, len] = reply.map(u64::from_le);
        start..start.saturating_add(len)
    }

    /// Waits until the earlier operations on the chosen PEs no longer use their local buffers.
    pub fn await_replies(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.settle(chosen, false);
    }

    /// Waits until they are complete at their targets too.
    pub fn complete(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.settle(chosen, true);
    }

    /// Waits for the RMA operations on the chosen PEs, and returns those PEs' connections.
    fn await_rma(
        &self,
        chosen: impl Fn(Pe) -> bool,
    ) -> (Guard<'_, WorkerState>, Vec<(usize, u64)>) {
        let state = self.worker.state.lock();
        let dirty =
            state.streams[self.index].dirty.iter().map(|&index| (index, &state.connections[index]));
        let goals: Vec<_> =
            dirty.filter(|(_, c)| chosen(c.pe)).map(|(index, c)| (index, c.rma_issued())).collect();
        let is_done = |state: &mut WorkerState| {
            goals.iter().all(|&(index, goal)| state.connections[index].counts.rma_done >= goal)
        };
        (self.wait(state, is_done), goals)
    }

    /// Waits for the chosen PEs' replies. If it `confirms`, one reply of each follows all writes.
    fn settle(&self, chosen: &dyn Fn(Pe) -> bool, confirms: bool) {
        // The completion of a put may send a signal, so the ping comes after it.
        let (mut state, mut goals) = self.await_rma(chosen);
        for (index, goal) in &mut goals {
            let connection = &mut state.connections[*index];
            connection.confirm(if confirms { connection.counts.writes } else { 0 });
            *goal = connection.requests_issued();
            state.activate(*index);
        }
        let mut state = self.wait(state, |state| {
            goals.iter().all(|&(index, goal)| state.connections[index].counts.replies >= goal)
        });
        let WorkerState { streams, connections, .. } = &mut *state;
        streams[self.index].dirty.retain(|&index| {
            connections[index].is_dirty = !connections[index].is_quiet();
            connections[index].is_dirty
        });
        self.network.release(state);
    }
}

#[inline(always)]
fn signal_record(word: u64, atomic: Atomic) -> Record<'static> {
    Record::Atomic { word, is_wide: true, atomic, fetches: false }
}

impl StreamLayer for NetworkStream {
    unsafe fn issue(&self, pe: Pe, offset: Offset, action: Action, returns: Returns) {
        let (region, at) = (RemoteRegion::holding(offset, pe), offset.0);
        // SAFETY: the caller's promise.
        unsafe {
            match action {
                Action::Put(source, signal) => {
                    let signal = signal.map(|(word, signal)| {
                        (Selector::SYMMETRIC, signal_record(word.0, signal.into()))
                    });
                    self.put_then(region, at, source, signal, returns);
                }
                // The target copies a word in one access, so a get of one is atomic.
                Action::Get(dest) | Action::Load(dest) => self.get(region, at, dest, returns),
                Action::Atomic(len, atomic, old) => {
                    self.atomic(region, (at, len), atomic, old, returns)
                }
            }
        }
    }

    fn get_blocks(&self, pe: Pe, blocks: &mut GetBlocks) {
        let mut blocks = blocks.peekable();
        while let Some((offset, dest)) = blocks.next() {
            let returns = if blocks.peek().is_some() { Returns::Started } else { Returns::Done };
            // SAFETY: gets of one length complete in order, and the last returns when done.
            unsafe { self.get(RemoteRegion::holding(offset, pe), offset.0, dest, returns) }
        }
    }

    fn fence(&self) {
        self.worker.state.lock().streams[self.index].fences += 1;
    }

    fn flush(&self) {
        let mut state = self.worker.state.lock();
        state.flush(self.index);
        self.network.release(state);
    }

    fn free_sources(&self) {
        self.network.release(self.await_rma(|_| true).0);
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.complete(chosen);
    }
}
