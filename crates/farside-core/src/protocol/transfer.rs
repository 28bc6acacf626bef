//! The path of a put or a get: RMA, or records.
//!
//! | Operation | With RDMA | Where RMA is emulated |
//! |---|---|---|
//! | Longer than the eager limit | RMA | RMA |
//! | A shorter get | RMA | A record |
//! | A put of at least [`RMA_PUT`] bytes | RMA | A record |
//! | A shorter put | RMA at the start of a burst, and then records | A record |
//! | A shorter put-with-signal | Two records in one message | The same |
//!
//! A short operation becomes a record anyway if it must follow records that are not yet confirmed, since the order
//! then costs nothing. It does so too while its key is being fetched. A long put waits in both cases.

use super::bounce;
use super::keys::RemoteSegment;
use super::outbound::{Locked, NetworkStream, PROMPT, PROMPT_SIGNALS, RemoteRegion};
use super::rma_queue::{Local, PART, Trailer};
use super::stream::Returns;
use super::wire::Record;
use super::worker::WorkerState;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::regions::{RegionId, VectorOp};
use crate::transport::LocalKey;
use std::ops::Range;

/// From this length on, batching saves a NIC less than it costs the target's CPU.
const RMA_PUT: usize = 512;
/// This many shorter puts at the start of a burst go to the NIC, which covers the neighbours of a halo exchange.
const PROMPT_RMA: u32 = 8;

/// Whether a strided transfer should go to a NIC block by block. Many tiny blocks are faster as a batch.
pub(super) fn is_worth_splitting(blocks: usize, bytes: usize) -> bool {
    blocks <= PROMPT_RMA as usize || bytes >= blocks * RMA_PUT
}

impl Locked<'_> {
    /// Whether the keys for these offsets are at hand. If one is not known yet, the batch asks for it.
    fn has_keys(&mut self, region: RemoteRegion, offsets: Range<u64>) -> bool {
        let endpoint = self.connection().endpoint;
        self.state.keys.cover(region.id, endpoint, offsets).unwrap_or_else(|unknown| {
            if self.connection().counts.replies >= self.connection().key_reply {
                self.on(region).request_key(unknown);
            }
            false
        })
    }

    /// Whether a short put with no signal goes to the NIC.
    #[inline(never)]
    fn sends_put_to_nic(&mut self, region: RemoteRegion, to: u64, len: usize) -> bool {
        let counts = &self.connection().counts;
        let (writes_done, writes) = (counts.writes_done, counts.writes);
        let is_ordered = writes_done >= if len < RMA_PUT { writes } else { counts.fenced_writes };
        let burst = self.burst(false);
        if !is_ordered && burst == 0 && !self.connection().awaits_reply() {
            // The put is not part of a flood. With the reply, the next such put can go to the NIC.
            self.connection().confirms_batch = true;
        }
        let is_chosen = is_ordered
            && (len >= RMA_PUT || burst < PROMPT_RMA)
            && self.has_keys(region, to..to + len as u64);
        if is_chosen {
            self.set_burst(burst.saturating_add(1));
        }
        is_chosen
    }

    /// The segment of `region` from `at` on. The first transfer to a segment waits for its key.
    fn segment(mut self, region: RemoteRegion, at: u64) -> (Self, RemoteSegment) {
        let endpoint = self.connection().endpoint;
        loop {
            if let Some(segment) = self.state.keys.find(region.id, endpoint, at) {
                return (self, segment);
            }
            let replies = self.on(region).request_key(at);
            self = self.wait(|connection| connection.counts.replies >= replies);
        }
    }

    /// The key for the start of a local buffer, and the most bytes of it that one RMA operation may move. With RDMA
    /// a long buffer in symmetric memory is used in place, and any other goes through bounce buffers. A private worker
    /// registers no symmetric memory, which would count as pinned once more.
    fn local_key(&mut self, local: Bytes<Read>) -> (Option<LocalKey>, usize) {
        let is_private = self.state.is_private();
        let WorkerState { back_end, registrations, common, .. } = &mut *self.state;
        if !back_end.abilities.is_rdma {
            return (None, PART);
        }
        let addresses = local.start().addr()..local.start().addr() + local.len();
        let rows = (local.len() > back_end.abilities.eager_limit && !is_private)
            .then(|| common.regions.read());
        let symmetric = rows.as_ref().and_then(|rows| rows.get(&RegionId::SYMMETRIC));
        symmetric
            .and_then(|symmetric| {
                registrations.local_key(&mut *back_end.worker, &**symmetric, addresses)
            })
            .map_or((None, bounce::LONGEST), |(key, len)| (Some(key), len.min(PART)))
    }
}

fn get_record(from: u64, dest: Bytes<Write>) -> Record<'static> {
    Record::Get { from, len: dest.len() as u16 }
}

impl NetworkStream {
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
    pub(super) unsafe fn put_then(
        &self,
        region: RemoteRegion,
        to: u64,
        source: Bytes<Read>,
        signal: Trailer,
        returns: Returns,
    ) {
        let len = source.len();
        let is_update = signal.is_none() && (1..RMA_PUT).contains(&len);
        let (mut locked, is_relayed) =
            if is_update { self.lock_for_update(region) } else { (self.lock(region.pe), false) };
        let abilities = &locked.state.back_end.abilities;
        // A tiny put that joins a batch is the common case in a flood, and skips the rest of the choice.
        let uses_rma = !is_relayed
            && (len > abilities.eager_limit
                || abilities.is_rdma
                    && signal.is_none()
                    && (len >= RMA_PUT || len > 0 && locked.connection().held() == 0)
                    && locked.sends_put_to_nic(region, to, len));
        if uses_rma {
            // SAFETY: the caller's promise.
            return unsafe {
                self.transfer(locked, (region, to), Local::Source(source), signal, returns)
            };
        } else if len > 0 {
            locked.on(region).write(Record::Put { to, data: source });
        }
        if let Some((selector, signal)) = signal {
            locked.connection().select(selector);
            locked.connection().write(signal);
        }
        locked.send(if signal.is_some() { PROMPT_SIGNALS } else { PROMPT });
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
        let mut locked = self.lock(region.pe);
        let (abilities, counts) = (locked.state.back_end.abilities, &locked.connection().counts);
        let uses_rma = dest.len() > abilities.eager_limit
            || abilities.is_rdma
                && counts.writes_done == counts.writes
                && locked.has_keys(region, from..from + dest.len() as u64);
        // SAFETY: the caller's promise.
        unsafe {
            if uses_rma {
                self.transfer(locked, (region, from), Local::Dest(dest), None, returns)
            } else {
                locked.request(region, get_record(from, dest), dest, returns)
            }
        }
    }

    /// Like [`Self::get`], for a few bytes that the target's CPU is to read.
    ///
    /// # Safety
    /// As for [`Self::get`].
    pub(super) unsafe fn get_by_record(
        &self,
        region: RemoteRegion,
        from: u64,
        dest: Bytes<Write>,
        returns: Returns,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.lock(region.pe).request(region, get_record(from, dest), dest, returns) }
    }

    /// Whether this stream has the keys for these offsets. Their owner revokes keys before it takes memory away, so
    /// the offsets are then known to be valid.
    pub fn has_keys(&self, region: RemoteRegion, offsets: Range<u64>) -> bool {
        let state = self.worker.state.lock();
        let endpoint =
            state.find(self.index, region.pe).map(|index| state.connections[index].endpoint);
        endpoint.is_some_and(|endpoint| state.keys.cover(region.id, endpoint, offsets) == Ok(true))
    }

    /// Does a put or a get by RMA, and by records where a segment has no key. Then it unlocks.
    ///
    /// # Safety
    /// With [`Returns::Started`], `local` lasts until the next quiet or local completion.
    #[inline(never)]
    unsafe fn transfer<'a>(
        &'a self,
        mut locked: Locked<'a>,
        (region, mut at): (RemoteRegion, u64),
        mut local: Local,
        signal: Trailer,
        returns: Returns,
    ) {
        let (is_put, is_rdma) =
            (matches!(local, Local::Source(_)), locked.state.back_end.abilities.is_rdma);
        let fenced = locked.connection().counts.fenced_writes;
        if is_put && locked.connection().counts.writes_done < fenced {
            locked.connection().confirm(fenced);
            locked = locked.wait(|connection| connection.counts.writes_done >= fenced);
        }
        // The connection's counts at which `local` is free again.
        let (mut started, mut done, mut replies) = (0, 0, 0);
        while let left @ 1.. = local.bytes().len() {
            let segment;
            (locked, segment) = locked.segment(region, at);
            let (key, most) = match segment.rma {
                Some(_) => locked.local_key(local.bytes()),
                None => (None, VectorOp::MAX_BYTES),
            };
            let len = left.min(segment.len).min(most);
            // SAFETY: the keys cover the part. It lasts long enough, by the caller's promise or because we wait below.
            unsafe {
                match (segment.rma, local.part(0, len)) {
                    (Some(remote), part) => {
                        let count = locked.connection().rma.push(remote, part, key);
                        *if is_put && is_rdma && key.is_none() {
                            &mut started
                        } else {
                            &mut done
                        } = count;
                    }
                    (None, Local::Source(data)) => {
                        locked.on(region).write(Record::Put { to: at, data });
                        locked.send(PROMPT);
                        locked = self.lock(region.pe);
                    }
                    (None, Local::Dest(dest)) => {
                        replies = locked.connection().requests_issued() + 1;
                        locked.request(region, get_record(at, dest), dest, Returns::Started);
                        locked = self.lock(region.pe);
                    }
                }
            }
            (at, local) = (at + len as u64, local.part(len, left - len));
        }
        if signal.is_some() {
            locked.connection().rma.mark(signal);
        } else if !is_rdma {
            // The back end may hold a copy of the data, which only a marker charges to the credit.
            locked.connection().rma.close();
        }
        self.worker.adopt();
        locked.state.start_rma(locked.index);
        if returns == Returns::Done {
            locked = locked.wait(|connection| {
                connection.rma.started() >= started
                    && connection.rma.done() >= done
                    && connection.counts.replies >= replies
            });
        }
        locked.unlock();
    }
}
