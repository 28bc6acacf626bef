//! What the user of a stream can ask of it: atomics, signals, strided operations, fence and quiet. Contiguous puts and
//! gets are in `transfer`.

use super::outbound::{NetworkStream, RemoteRegion};
use super::rma_queue::Local;
use super::stream::{Action, GetBlocks, Outstanding, Returns, StreamLayer};
use super::transfer::is_worth_splitting;
use super::wire::{Record, Selector};
use crate::kernel::accumulate::Opcode;
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::Offset;
use crate::memory::regions::VectorOp;
use crate::pe::Pe;
use crate::transport::shm::Atomic;
use std::ops::Range;

impl NetworkStream {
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
        let locked =
            if old.is_none() { self.lock_for_update(region).0 } else { self.lock(region.pe) };
        // SAFETY: the caller's promise.
        unsafe { locked.update(region, record, old, returns) }
    }

    /// Changes a word of 8 bytes, after all earlier operations of this stream on its PE. It waits for none
    /// of them, and is sent without delay.
    pub fn signal(&self, region: RemoteRegion, word: u64, atomic: Atomic) {
        let mut locked = self.lock(region.pe);
        locked.connection().rma.mark(Some((region.selector(), signal_record(word, atomic))));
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
        let local = match (op.opcode, reply) {
            (Opcode::Put, None) => Some((Local::Source(op.data), Returns::Done)),
            (Opcode::Get, Some(reply)) => Some((Local::Dest(reply), Returns::Started)),
            _ => None,
        };
        let blocks = op.runs.iter().map(|run| run.count).sum();
        let Some((local, returns)) = local
            .filter(|(local, _)| self.is_rdma() && is_worth_splitting(blocks, local.bytes().len()))
        else {
            let record = Record::vector(op, reply.is_some());
            // SAFETY: the caller's promise.
            return unsafe { self.lock(region.pe).update(region, record, reply, Returns::Started) };
        };
        let mut done = 0;
        for (start, len) in op.runs.iter().flat_map(|run| run.blocks()) {
            // SAFETY: as above.
            unsafe {
                match local.part(done, len) {
                    Local::Source(source) => self.put(region, start as u64, source, returns),
                    Local::Dest(dest) => self.get(region, start as u64, dest, returns),
                }
            }
            done += len;
        }
    }

    fn is_rdma(&self) -> bool {
        self.network.common.transport.abilities().is_rdma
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
                Action::Get(dest) => self.get(region, at, dest, returns),
                // The target's CPU copies a word in one access. A NIC's read is not promised to be atomic.
                Action::Load(dest) => self.get_by_record(region, at, dest, returns),
                Action::Atomic(len, atomic, old) => {
                    self.atomic(region, (at, len), atomic, old, returns)
                }
            }
        }
    }

    fn get_blocks(&self, pe: Pe, blocks: &mut GetBlocks) {
        let count = blocks.size_hint().0;
        for (offset, dest) in blocks {
            let region = RemoteRegion::holding(offset, pe);
            // SAFETY: the replies are awaited below.
            unsafe {
                if is_worth_splitting(count, count * dest.len()) {
                    self.get(region, offset.0, dest, Returns::Started)
                } else {
                    self.get_by_record(region, offset.0, dest, Returns::Started)
                }
            }
        }
        self.await_replies(&|other| other == pe);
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
        self.network.release(self.await_rma(|_| true, false).0);
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.complete(chosen);
    }

    fn outstanding(&self, pe: Pe) -> Option<Box<dyn Outstanding>> {
        Some(Box::new(self.pending(pe)?))
    }
}
