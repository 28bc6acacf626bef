//! Messages to a [`MessageRegion`](crate::memory::regions::MessageRegion) of another PE. A message is an accumulate that replaces
//! bytes, so it is a record like any other, and its reply is as long as it is.

use super::outbound::{NetworkStream, RemoteRegion};
use super::stream::Outstanding;
use crate::kernel::accumulate::{AccumulateOp, Class, Element, Function, Opcode};
use crate::kernel::bytes::{Bytes, Write};
use crate::kernel::layout::Run;
use crate::memory::regions::{RegionId, VectorOp};
use crate::pe::Pe;
use std::time::{Duration, Instant};

impl NetworkStream {
    /// # Safety
    /// `reply` lasts until it has come.
    unsafe fn start_message(
        &self,
        pe: Pe,
        id: RegionId,
        message: &[u8],
        reply: Option<Bytes<Write>>,
    ) {
        let element = Element { class: Class::Opaque, size: 1 };
        let op = VectorOp {
            opcode: Opcode::Accumulate(AccumulateOp { element, function: Function::Replace }),
            runs: &[Run::whole(0, message.len())],
            data: Bytes::of(message),
        };
        // SAFETY: the caller's promise.
        unsafe { self.apply(RemoteRegion { pe, id, owner: 0 }, op, reply) }
    }

    /// Sends a message of at most [`VectorOp::MAX_BYTES`]. It counts as a write of the stream.
    pub fn send_message(&self, pe: Pe, id: RegionId, message: &[u8]) {
        // SAFETY: there is no reply.
        unsafe { self.start_message(pe, id, message, None) }
    }

    /// Sends a message, and replaces it by its reply.
    pub fn exchange_message(&self, pe: Pe, id: RegionId, message: &mut [u8]) {
        let sent = message.to_vec();
        // SAFETY: the reply is awaited here.
        unsafe { self.start_message(pe, id, &sent, Some(Bytes::of_mut(message))) };
        self.await_replies(&|other| other == pe);
    }

    /// Sends one message to each of `pes`, and returns the replies that have come before the PEs were silent for `limit`.
    pub fn exchange_with_all(
        &self,
        pes: &[Pe],
        id: RegionId,
        message: &[u8],
        limit: Duration,
    ) -> Vec<Option<Vec<u8>>> {
        let start = |&pe: &Pe| {
            let mut reply = std::mem::ManuallyDrop::new(vec![0; message.len()]);
            // SAFETY: the buffer is leaked unless its reply comes.
            unsafe { self.start_message(pe, id, message, Some(Bytes::of_mut(&mut reply))) };
            (reply, self.pending(pe))
        };
        let mut replies: Vec<_> = pes.iter().map(start).collect();
        let mut latest = Instant::now();
        while replies.iter().any(|(_, pending)| pending.is_some()) && latest.elapsed() < limit {
            for (_, pending) in &mut replies {
                if pending.take_if(|pending| pending.test()).is_some() {
                    latest = Instant::now();
                }
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let finish = |(reply, pending): (_, Option<_>)| {
            pending.is_none().then(|| std::mem::ManuallyDrop::into_inner(reply))
        };
        replies.into_iter().map(finish).collect()
    }
}
