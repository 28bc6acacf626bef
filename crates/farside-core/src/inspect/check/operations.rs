//! Checking the operations of a stream.

use super::access::{ATOMIC, AtomicType, ByteId, RecordedAccess, SYNCHRONOUS, WRITES};
use super::pending_buffers::{PendingBuffer, PendingBuffers};
use super::races::{Completion, RaceDetector};
use super::stream_id::StreamId;
use super::vector_clock::knows;
use super::{Checker, CheckerState};
use crate::kernel::bytes::{Bytes, Read};
use crate::kernel::layout::Buffer;
use crate::memory::Offset;
use crate::pe::Pe;
use crate::protocol::NetworkStream;
use crate::protocol::stream::{Action, Returns};
use crate::site::Site;
use crate::sync::lock;

/// An operation's access to its local buffer, as it has been recorded.
#[derive(Clone, Copy)]
pub struct BufferAccess(pub(super) Option<RecordedAccess>);

impl Checker {
    /// Registers a new stream. The first stream is the default context's, so that gets context
    /// number 0.
    pub fn open(&self, is_shared: bool) -> StreamId {
        let state = &mut *lock(&self.state);
        state.streams += 1;
        let context = state.races.as_mut().map_or(0, |races| races.open(is_shared));
        StreamId { number: state.streams, context, is_synchronous: false, is_shared }
    }

    pub fn close(&self, stream: StreamId) {
        if !stream.is_synchronous {
            self.complete(stream, &|_| true, Completion::Remote);
            if let Some(races) = &mut lock(&self.state).races {
                races.close(stream.context, stream.is_shared);
            }
        }
    }

    /// Checks an operation that is about to be issued. `network` is the stream that carries it to another node.
    #[inline]
    pub fn before(
        &self,
        (stream, network): (StreamId, Option<&NetworkStream>),
        (pe, offset): (Pe, Offset),
        action: Action,
        returns: Returns,
    ) -> BufferAccess {
        let own = if stream.is_synchronous { SYNCHRONOUS } else { 0 };
        let waited = if returns == Returns::Done { SYNCHRONOUS } else { own };
        // The buffer of a blocking atomic is the library's own.
        let (kind, signal, buffer) = match action {
            Action::Put(source, signal) => {
                (WRITES | own, signal.map(|(word, _)| word), Some((source, waited)))
            }
            Action::Get(dest) => (waited, None, Some((dest.readable(), WRITES | waited))),
            Action::Load(dest) => {
                (ATOMIC | waited, None, (waited == 0).then(|| (dest.readable(), WRITES)))
            }
            Action::Atomic(_, _, None) => (WRITES | ATOMIC | own, None, None),
            Action::Atomic(_, _, Some(old)) => {
                (WRITES | ATOMIC | waited, None, (waited == 0).then(|| (old.readable(), WRITES)))
            }
        };
        let len = action.extent();
        if signal
            .is_some_and(|word| len > 0 && word.0 < offset.0 + len as u64 && offset.0 < word.0 + 8)
        {
            let payload = self.name(offset, len);
            self.reports.fail(format_args!("the signal overlaps its payload, {payload}"));
        }
        if let Some((buffer, kind)) = buffer {
            self.check_bounds(if kind & WRITES == 0 { "source" } else { "dest" }, buffer);
        }
        let class = match Site::current_or_unknown().is_on_floats {
            None => AtomicType::ANY,
            Some(false) => AtomicType::INTEGER,
            Some(true) => AtomicType::FLOAT,
        };
        let mut recorded = None;
        self.with_races(|races| {
            let operation = races.next_operation(stream.context);
            if let Some((buffer, kind)) = buffer {
                recorded =
                    self.record_buffer(races, (operation, kind), buffer, (pe, offset.into()));
            }
            let access = RecordedAccess {
                start: offset.0,
                end: offset.0 + len as u64,
                kind: operation.kind | kind,
                atomic_type: AtomicType { size: len as u8, class },
                ..operation
            };
            races.record((pe, 0), access, signal.map(ByteId::from), network);
        });
        BufferAccess(recorded)
    }

    /// Notes what an operation has read.
    #[inline]
    pub fn after(&self, pe: Pe, offset: Offset, action: Action) {
        if let Action::Load(_) | Action::Atomic(_, _, Some(_)) = action {
            self.with_races(|races| races.fetched(pe, offset.into()));
        }
    }

    #[inline]
    fn check_bounds(&self, argument: &'static str, buffer: Bytes<Read>) {
        let memory = self.memory.get();
        if let Some((_, offset)) = memory.locate(buffer.start().addr(), buffer.len()) {
            memory.check_bounds(argument, offset, buffer.len());
        }
    }

    /// Records that `operation` accesses its local buffer, in the way that `kind` says. Its target starts at `start` on `peer`.
    #[inline]
    pub(super) fn record_buffer(
        &self,
        races: &mut RaceDetector,
        (operation, kind): (RecordedAccess, u16),
        buffer: Bytes<Read>,
        (peer, start): (Pe, ByteId),
    ) -> Option<RecordedAccess> {
        let location = self.locate(buffer.start().addr(), buffer.len());
        let is_idle =
            kind & SYNCHRONOUS != 0 && !location.is_shared && !races.watches_private_memory();
        if buffer.is_empty() || is_idle {
            return None;
        }
        let access = RecordedAccess {
            start: location.start.0,
            end: location.start.0 + buffer.len() as u64,
            kind: operation.kind | kind,
            version: start.0,
            peer: peer.0 as u16,
            ..operation
        };
        races.record_buffer(location, access, peer);
        Some(access)
    }

    /// Checks an access by the current collective call to one of its arrays.
    pub fn check_buffer(&self, argument: &'static str, buffer: Bytes<Read>, writes: bool) {
        self.check_bounds(argument, buffer);
        self.with_races(|races| {
            let kind = if writes { SYNCHRONOUS | WRITES } else { SYNCHRONOUS };
            let (operation, me) = (races.next_operation(0), races.me());
            self.record_buffer(races, (operation, kind), buffer, (me, ByteId(0)));
        });
    }

    /// Records that the program must not change `buffer` until the stream completes the current
    /// call's operation.
    ///
    /// # Safety
    /// The buffer must stay valid until the operation is complete.
    pub unsafe fn add_pending_buffer(
        &self,
        (stream, pe): (StreamId, Pe),
        (buffer, BufferAccess(access)): (Bytes<Read>, BufferAccess),
        is_source: bool,
    ) {
        let cure = match is_source {
            true => "call a quiet or shmem_local_complete on its context",
            false => "call a quiet on its context",
        };
        // SAFETY: the caller's promise.
        let buffer = Buffer::whole(unsafe { buffer.unbound() });
        let pending = PendingBuffer::new(buffer, is_source, access, cure);
        self.verify_buffers(|buffers| buffers.add(stream, pe, pending), |_| {});
    }

    /// Verifies the buffers that `take` removes from the pending ones, and then runs `complete`.
    pub(super) fn verify_buffers(
        &self,
        take: impl FnOnce(&mut PendingBuffers) -> Vec<PendingBuffer>,
        complete: impl FnOnce(&mut RaceDetector),
    ) {
        let changes = self.with_state(|CheckerState { buffers, races, .. }| {
            let ended = take(buffers);
            let mut changes = buffers.changes(ended);
            if let Some(races) = races {
                // This comes first, since every put has arrived once it is complete.
                changes.retain(|change| {
                    let mut clock = races.threads.current().clock.clone();
                    !change.source.is_some_and(|put| {
                        knows(&clock, put.thread, put.time) && races.has_arrived(&put, &mut clock)
                    })
                });
                complete(races);
            }
            changes
        });
        for change in changes.into_iter().flatten() {
            let site = change.site.to_string();
            if !self.reports.has_race_at(&site) {
                self.reports.report([&site; 2], &change.text);
            }
        }
    }

    /// Notes a fence. `takes_stores` selects the PEs to which the program may then make plain
    /// stores, which the checker does not see at once.
    pub fn fence(&self, stream: StreamId, takes_stores: &dyn Fn(Pe) -> bool) {
        self.with_races(|races| {
            races.fence(stream.context);
            races.announce_stores(stream.context, takes_stores);
        });
    }

    /// Notes how far a stream's operations on the `chosen` PEs have got.
    pub fn complete(&self, stream: StreamId, chosen: &dyn Fn(Pe) -> bool, completion: Completion) {
        let is_free =
            |pe, is_source| chosen(pe) && (is_source || completion != Completion::Sources);
        self.verify_buffers(
            |buffers| buffers.end(stream, is_free),
            |races| races.complete(stream.context, chosen, completion),
        );
    }

    /// Notes that every context is complete.
    pub fn quiet_all(&self) {
        self.verify_buffers(PendingBuffers::end_all, RaceDetector::quiet_all);
    }
}
