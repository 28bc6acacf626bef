//! The origin's side of a stream: when a connection admits an operation, and when its batch is sent.
//!
//! The target performs records in order, so a fence costs them nothing. RMA has no order. So after a fence, any
//! operation waits for the earlier RMA to its PE. `transfer` chooses the path of a put or a get.
//!
//! A record is sent at once, unless the program is in a burst of operations. It is then held until its
//! batch is full, until the program waits for anything, or until the next tick of the network's thread.

use super::connection::{Connection, OnReply};
use super::network::{LockedWorker, Network};
use super::stream::Returns;
use super::wire::{Record, Selector};
use super::worker::{Burst, WorkerState};
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::Offset;
use crate::memory::regions::RegionId;
use crate::os::cancellation::Uncancellable;
use crate::pe::Pe;
use crate::progress::polling_mutex::Guard;
use std::sync::Arc;
use std::time::Duration;

/// A pause this long ends a burst.
const PAUSE: Duration = Duration::from_micros(50);
/// How many batches at the start of a burst are sent at once. Someone is usually waiting for a signal, so
/// more of those are.
pub(super) const PROMPT: u32 = 2;
pub(super) const PROMPT_SIGNALS: u32 = 8;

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
    pub(super) fn holding(offset: Offset, pe: Pe) -> Self {
        let id = if offset.is_on_device() { RegionId::DEVICE } else { RegionId::SYMMETRIC };
        Self { pe, id, owner: 0 }
    }
}

/// One user's handle of a stream of the network.
pub struct NetworkStream {
    pub(super) network: Arc<Network>,
    pub(super) worker: Arc<LockedWorker>,
    /// Its index among the worker's streams.
    pub(super) index: usize,
    /// Counts the stream's users.
    _user: Arc<()>,
}

/// A connection whose worker is locked, and that admits another operation.
pub(super) struct Locked<'a> {
    stream: &'a NetworkStream,
    pub state: Guard<'a, WorkerState>,
    pub index: usize,
}

impl Locked<'_> {
    #[inline(always)]
    pub fn connection(&mut self) -> &mut Connection {
        &mut self.state.connections[self.index]
    }

    /// The connection, ready for a record on `region`.
    #[inline(always)]
    pub fn on(&mut self, region: RemoteRegion) -> &mut Connection {
        self.connection().select(region.selector());
        self.connection()
    }

    pub fn wait(self, mut ready: impl FnMut(&mut Connection) -> bool) -> Self {
        let Self { stream, mut state, index } = self;
        state.activate(index);
        let state = stream.wait(state, |state| ready(&mut state.connections[index]));
        Self { stream, state, index }
    }

    /// Sends the batch, or holds it if this burst has had its `prompt` batches. Then it unlocks.
    #[inline(always)]
    pub fn send(mut self, prompt: u32) {
        let batch_size = self.state.back_end.abilities.batch_size;
        let is_held = self.connection().is_active && self.connection().held() < batch_size;
        let burst = &self.state.streams[self.stream.index].burst;
        if !is_held || burst.batches < prompt || burst.waits != self.state.waits {
            self.send_or_hold(prompt);
        }
        self.unlock();
    }

    #[inline(never)]
    fn send_or_hold(&mut self, prompt: u32) {
        let is_full = self.connection().held() >= self.state.back_end.abilities.batch_size;
        let (mut batches, NetworkStream { network, worker, .. }) =
            (self.burst(is_full), self.stream);
        worker.adopt();
        if batches >= prompt && !is_full {
            self.state.activate(self.index);
        } else {
            self.state.transmit(self.index);
            batches = batches.saturating_add(1);
            if is_full {
                let _uncancellable = Uncancellable::begin();
                network.poll_worker(worker, &mut self.state);
            }
        }
        self.set_burst(batches);
    }

    /// How many batches and short RMA puts the stream has sent since it last waited or paused. Filling a batch
    /// takes time, which is no pause.
    pub fn burst(&self, ignores_pause: bool) -> u32 {
        let burst = &self.state.streams[self.stream.index].burst;
        let is_recent =
            || burst.last_use.is_some_and(|last| self.stream.network.now() - last < PAUSE);
        if self.state.waits == burst.waits && (ignores_pause || is_recent()) {
            burst.batches
        } else {
            0
        }
    }

    pub fn set_burst(&mut self, batches: u32) {
        let burst =
            Burst { batches, last_use: Some(self.stream.network.now()), waits: self.state.waits };
        self.state.streams[self.stream.index].burst = burst;
    }

    /// Adds a request whose reply goes to `dest`, and unlocks.
    ///
    /// # Safety
    /// With [`Returns::Started`], `dest` lasts until the reply has come.
    pub unsafe fn request(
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
    pub unsafe fn update(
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
    pub fn unlock(mut self) {
        if !self.connection().is_dirty {
            self.state.set_dirty(self.stream.index, self.index);
        }
        self.stream.network.release(self.state);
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

    pub(super) fn wait<'a>(
        &'a self,
        state: Guard<'a, WorkerState>,
        ready: impl FnMut(&mut WorkerState) -> bool,
    ) -> Guard<'a, WorkerState> {
        self.network.wait(&self.worker, state, ready)
    }

    /// Locks the connection to `pe`, once it admits another operation.
    #[inline(always)]
    pub(super) fn admit<'a>(&'a self, mut state: Guard<'a, WorkerState>, pe: Pe) -> Locked<'a> {
        let index = self.network.or_fail(state.connection(self.index, pe));
        let fences = state.streams[self.index].fences;
        let mut locked = Locked { stream: self, state, index };
        if locked.connection().admits(fences) {
            locked
        } else {
            Self::await_admission(locked, fences)
        }
    }

    /// The program has not asked for this wait, so its burst goes on afterwards.
    #[inline(never)]
    fn await_admission(locked: Locked, fences: u64) -> Locked {
        let batches = locked.burst(false);
        let mut locked = locked.wait(|connection| connection.admits(fences));
        locked.set_burst(batches);
        locked
    }
}
