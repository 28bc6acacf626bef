//! The request slot: how a record reaches a PE of the same node, when the sender cannot map the memory
//! that it addresses. Each PE has one slot in shared memory, and polls it.
//!
//! Invariant: a client takes the slot from `FREE` through `TAKEN` to `SUBMITTED`. The slot's owner takes
//! it on through `SERVING` to `DONE` or `REFUSED`, and the client back to `FREE`. The client may also
//! withdraw a request that is still `SUBMITTED`. The buffer belongs to whoever makes the next move.

use super::inbound::{self, Effect};
use super::outbound::RemoteRegion;
use super::wire::Record;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::regions::{RegionTable, VectorOp};
use crate::progress::waiter::{Awaited, Wait, pause};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

const FREE: u64 = 0;
const TAKEN: u64 = 1;
const SUBMITTED: u64 = 2;
const SERVING: u64 = 3;
const DONE: u64 = 4;
const REFUSED: u64 = 5;

/// The bytes before the buffer.
const HEAD: usize = 128;

/// A slot that is mapped in this process.
#[derive(Clone, Copy)]
pub struct RequestSlot(pub Bytes<'static, Write>);

impl RequestSlot {
    /// The bytes in a slot. They hold the longest record.
    pub const LEN: usize = 64 << 10;

    fn state(self) -> &'static AtomicU64 {
        &self.0.words()[0]
    }

    fn request_len(self) -> &'static AtomicU64 {
        &self.0.words()[1]
    }

    /// How many threads of the slot's owner are spinning on it. It is only a hint.
    pub fn pollers(self) -> &'static AtomicU64 {
        &self.0.words()[2]
    }

    // Each acquiring access to the state below pairs with the releasing store of the move before.

    fn take(self) -> bool {
        self.state().compare_exchange(FREE, TAKEN, Acquire, Relaxed).is_ok()
    }

    fn submit(self, region: RemoteRegion, op: VectorOp, fetches: bool) {
        let mut records = Vec::with_capacity(64 + size_of_val(op.runs) + op.data.len());
        Record::Select(region.selector()).write(&mut records);
        Record::vector(op, fetches).write(&mut records);
        self.0.part(HEAD, records.len()).copy_from(Bytes::of(&records));
        self.request_len().store(records.len() as u64, Relaxed);
        self.state().store(SUBMITTED, Release);
    }

    fn is_served(self) -> bool {
        self.state().load(Acquire) >= DONE
    }

    fn collect(self, reply: Option<Bytes<Write>>) -> bool {
        let is_done = self.state().load(Relaxed) == DONE;
        if let Some(reply) = reply.filter(|_| is_done) {
            reply.copy_from(self.0.part(HEAD, reply.len()));
        }
        self.state().store(FREE, Release);
        is_done
    }

    /// Has the slot's owner do `op`, and returns false if it refused. `wake` wakes the owner's agent.
    pub fn apply(
        self,
        waiter: &impl Wait,
        wake: impl Fn(),
        (region, op): (RemoteRegion, VectorOp),
        reply: Option<Bytes<Write>>,
    ) -> Result<bool> {
        waiter.until(Awaited::Anyone, || self.take())?;
        self.submit(region, op, reply.is_some());
        wake();
        waiter.until(Awaited::Anyone, || self.is_served()).map(|()| self.collect(reply))
    }

    /// The same, but it also returns false if the slot is busy, or if the owner does not begin within
    /// `patience`.
    pub fn try_apply(
        self,
        patience: Duration,
        wake: impl Fn(),
        (region, op): (RemoteRegion, VectorOp),
        reply: Option<Bytes<Write>>,
    ) -> bool {
        if !self.take() {
            return false;
        }
        self.submit(region, op, reply.is_some());
        wake();
        let (start, mut tries) = (Instant::now(), 0);
        while !self.is_served() {
            if start.elapsed() > patience
                && self.state().compare_exchange(SUBMITTED, FREE, Release, Relaxed).is_ok()
            {
                return false;
            }
            pause(&mut tries);
        }
        self.collect(reply)
    }

    /// Performs the submitted request on `regions`, and returns whether there was one.
    #[inline]
    pub fn serve(self, regions: &RegionTable) -> bool {
        let state = self.state();
        if state.load(Relaxed) != SUBMITTED
            || state.compare_exchange(SUBMITTED, SERVING, Acquire, Relaxed).is_err()
        {
            return false;
        }
        let len = self.request_len().load(Relaxed) as usize;
        let mut records = vec![0; len];
        Bytes::of_mut(&mut records).copy_from(self.0.part(HEAD, len));
        let outcome = inbound::perform(&records, &regions.read(), |effect| {
            let Effect::Reply(data) = effect else { return None };
            self.0.part(HEAD, data.len()).copy_from(data);
            Some(())
        });
        state.store(if outcome.is_some() { DONE } else { REFUSED }, Release);
        true
    }
}
