//! The target's side: putting each stream's batches in order, and doing their records.
//!
//! This PE's CPU does them, so they are atomic with what PEs on its node do.

use super::matching::Mailbox;
use super::wire::{HEADER, Header, Notice, Reader, Record};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::{Memory, Offset};
use crate::pe::Pe;
use crate::transport::shm;
use std::collections::{BTreeMap, HashMap};

/// Batches that have come ahead of their turn.
#[derive(Default)]
struct Queue {
    next: u64,
    early: BTreeMap<u64, Vec<u8>>,
}

/// Puts batches in order. UCX may deliver them in any.
#[derive(Default)]
pub struct Sequencer(HashMap<(u32, u16), Queue>);

impl Sequencer {
    /// Takes a batch, and gives those of its stream whose turn has come.
    pub fn arrive(&mut self, header: Header, batch: Vec<u8>) -> Vec<Vec<u8>> {
        let queue = self.0.entry((header.origin, header.stream)).or_default();
        if header.number != queue.next {
            queue.early.extend((header.number > queue.next).then_some((header.number, batch)));
            return Vec::new();
        }
        let next = |_: &_| {
            queue.next += 1;
            queue.early.remove(&queue.next)
        };
        std::iter::successors(Some(batch), next).collect()
    }
}

/// Which service a line's requests are for.
#[derive(Clone, Copy)]
pub enum Topic {
    /// The windows'. Only this one may refuse.
    Windows,
    /// That of the device heap.
    Devices,
}

/// A PE's service for each topic.
pub type Services = [Option<&'static dyn Service>; 2];

/// What does the requests of other PEs' lines. It must not wait for the network.
pub trait Service: Sync {
    /// Does one and fills `answer`, or refuses it with a ticket.
    fn serve(&self, request: &[u8], answer: &mut Vec<u8>) -> Result<(), u64>;
    /// Hears that a peer has refused one of this PE's, before any later answer of that peer.
    fn refused(&self, _ticket: u64) {}
}

/// What doing a record asks of the rest of the network.
pub enum Effect<'a> {
    /// Send this to the origin.
    Reply(Record<'a>),
    /// The origin wants the key of the segment there.
    Expose(Offset),
    /// The origin has answered a question of this stream.
    Answered(u16, Bytes<'a, Read>),
    /// The job has been ended.
    End,
    /// The origin has news of PEs that exit without finalizing.
    Notice(Notice),
}

/// Does a batch's records. It stops with `None` at one that is malformed or out of bounds, or when
/// `effect` does.
pub fn perform(
    (header, batch): (Header, &[u8]),
    (memory, services): (Option<&Memory>, Services),
    mailbox: &mut Mailbox,
    mut effect: impl FnMut(Effect) -> Option<()>,
) -> Option<()> {
    let (origin, mut reader) = (Pe(header.origin as usize), Reader(&batch[HEADER..]));
    let bytes = |at: Offset, len: usize| -> Option<Bytes<Write>> {
        if len == 0 { Some(Bytes::of_mut::<u8>(&mut [])) } else { memory?.at(at, len) }
    };
    let answer = |effect: &mut dyn FnMut(Effect) -> Option<()>, data: Bytes<Read>| {
        // An answer tells the origin that its earlier writes are complete.
        shm::complete_writes();
        effect(Effect::Reply(Record::Answer { stream: header.stream, data }))
    };
    while !reader.0.is_empty() {
        // The origin's fences are not sent, so one stands before every record.
        shm::order_writes();
        match reader.record()? {
            Record::Put { to, data } => bytes(to, data.len())?.copy_from(data),
            Record::Get { from, len } => answer(&mut effect, bytes(from, len.into())?.readable())?,
            Record::Atomic { word, is_wide, atomic, fetches } => {
                let (len, mut old) = (if is_wide { 8 } else { 4 }, [0u8; 8]);
                let word =
                    bytes(word, len).filter(|word| word.start().addr().is_multiple_of(len))?;
                let old = Bytes::of_mut(&mut old[..len]);
                atomic.apply(word, fetches.then_some(old));
                if fetches {
                    answer(&mut effect, old.readable())?;
                }
            }
            Record::Expose { segment } => effect(Effect::Expose(segment))?,
            Record::Answer { stream, data } => effect(Effect::Answered(stream, data))?,
            Record::Post { envelope, round, data } => mailbox.post(origin, envelope, round, data),
            Record::Probe { envelope } => {
                if let Some(is_retired) = mailbox.probe(origin, envelope) {
                    effect(Effect::Reply(Record::Closed {
                        sequence: envelope.sequence,
                        is_retired,
                    }))?;
                }
            }
            Record::Closed { sequence, is_retired } => {
                mailbox.peer_has_closed(origin, sequence, is_retired)
            }
            Record::End => effect(Effect::End)?,
            Record::Notice(notice) => effect(Effect::Notice(notice))?,
            Record::Call { topic, head, is_answered, .. } => {
                let mut reply = Vec::new();
                if let Err(ticket) = (*services.get(usize::from(topic))?)?.serve(head, &mut reply) {
                    reply.clear();
                    effect(Effect::Reply(Record::Refused { ticket }))?;
                }
                if is_answered {
                    answer(&mut effect, Bytes::of(&reply))?;
                }
            }
            Record::Refused { ticket } => services[Topic::Windows as usize]?.refused(ticket),
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::symmetric::SymmetricRegion;
    use crate::os::file::SharedFile;
    use crate::pe::Locality;
    use crate::protocol::wire::tests::random_record;

    const FIRST: Header = Header { job: 0, origin: 0, stream: 0, number: 0 };

    #[test]
    fn batches_are_done_in_order_and_once_however_they_arrive() {
        let mut random = fastrand::Rng::with_seed(9);
        let mut arrivals: Vec<_> = (0..600).map(|i| (i % 3, i / 3 % 100)).collect();
        random.shuffle(&mut arrivals);
        let (mut sequencer, mut done) = (Sequencer::default(), [const { Vec::new() }; 3]);
        for (stream, number) in arrivals {
            let header = Header { stream, number: number.into(), ..FIRST };
            done[usize::from(stream)].extend(sequencer.arrive(header, vec![number as u8]).concat());
        }
        assert_eq!(done, [(); 3].map(|()| (0..100).collect::<Vec<u8>>()));
    }

    #[test]
    fn no_batch_reaches_past_the_allocated_heap() {
        const EXTENT: usize = 4096;
        let file = SharedFile::create().unwrap().into();
        let memory = Memory::new(
            SymmetricRegion::map(&file, Locality::alone(), 4 * EXTENT, 1).unwrap(),
            None,
            None,
        );
        memory.extend_heap(EXTENT).unwrap();
        let (mut random, mut refused) = (fastrand::Rng::with_seed(10), 0);
        for _ in 0..50_000 {
            let mut batch = vec![0; HEADER];
            (0..3).for_each(|_| random_record(&mut random, 4500, &[0xff; 500]).write(&mut batch));
            let at = random.usize(..batch.len());
            batch[at] = random.u8(..);
            let outcome = perform(
                (FIRST, &batch),
                (Some(&memory), [None; _]),
                &mut Mailbox::default(),
                |effect| {
                    assert!(
                        !matches!(effect, Effect::Reply(Record::Answer { data, .. }) if data.len() > EXTENT)
                    );
                    Some(())
                },
            );
            refused += usize::from(outcome.is_none());
        }
        let mut heap = vec![0u8; 4 * EXTENT];
        Bytes::of_mut(&mut heap)
            .copy_from(memory.heap().span::<Read>(memory.heap().start(), 4 * EXTENT).local());
        assert!(heap[..EXTENT].contains(&0xff) && heap[EXTENT..].iter().all(|&byte| byte == 0));
        assert!((1000..49_000).contains(&refused));
    }
}
