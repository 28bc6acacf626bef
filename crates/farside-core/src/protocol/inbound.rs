//! The target's side: putting each stream's batches in order, and performing their records on regions.
//!
//! The target's CPU performs every record. So atomics from other nodes are atomic with those from PEs
//! on the target's own node.

use super::wire::{HEADER, Header, Reader, Record, Selector};
use crate::kernel::accumulate::Opcode;
use crate::kernel::bytes::{Bytes, Read, Write, prefetch};
use crate::kernel::layout::Run;
use crate::memory::regions::{Region, RegionId, Rows, VectorOp};
use crate::pe::Pe;
use crate::transport::shm;
use std::collections::BTreeMap;

/// The number of a stream's next message, and the messages that have arrived before their turn.
#[derive(Default)]
struct StreamOrder {
    next: u64,
    early: BTreeMap<u64, (Vec<u8>, bool)>,
    /// The pieces so far of a batch that takes several messages.
    partial: Option<Vec<u8>>,
}

/// Puts messages in order, by origin and stream. A back end may deliver them in any order.
#[derive(Default)]
pub struct Sequencer(BTreeMap<(u32, u16), StreamOrder>);

impl Sequencer {
    /// Takes a message, and returns the whole batches of its stream whose turn has now come. Each
    /// starts with a header.
    pub fn arrive(&mut self, header: Header, message: Vec<u8>) -> Vec<Vec<u8>> {
        let queue = self.0.entry((header.origin, header.stream)).or_default();
        let (mut due, mut batches) = (Some((message, header.continues)), Vec::new());
        if header.number != queue.next {
            let early = due.take().filter(|_| header.number > queue.next);
            queue.early.extend(early.map(|message| (header.number, message)));
        }
        while let Some((mut batch, continues)) = due {
            if let Some(mut start) = queue.partial.take() {
                start.extend(&batch[HEADER..]);
                batch = start;
            }
            if continues {
                queue.partial = Some(batch)
            } else {
                batches.push(batch)
            }
            queue.next += 1;
            due = queue.early.remove(&queue.next);
        }
        batches
    }
}

/// What performing a batch needs from its caller.
pub enum Effect<'a> {
    /// Send this reply to the origin.
    Reply(Bytes<'a, Read>),
    /// Tell the origin that an operation was refused, before any later reply.
    Refuse { owner: u64 },
    /// Reply with the key for an offset of this region.
    ReplyWithKey(RegionId, &'a dyn Region, u64),
    /// Handle a record that addresses no region.
    Other(Record<'a>),
}

/// Performs records in order. It stops with `None` when `effect` does, or at a record that is malformed
/// or is out of the bounds of a predefined region. An operation on any other region is refused in that
/// case, since a correct peer cannot always know that its memory has been detached.
pub fn perform(
    records: &[u8],
    rows: &Rows,
    mut effect: impl FnMut(Effect) -> Option<()>,
) -> Option<()> {
    let (mut reader, mut selector) = (Reader(records), Selector::SYMMETRIC);
    let find = |selector: Selector| rows.get(&selector.region).map(|region| &**region);
    let (mut region, mut reply) = (find(selector), Vec::new());
    while !reader.0.is_empty() {
        // The origin's fences are not sent, so we act as if one stood before every record.
        shm::order_writes();
        let record = reader.record()?;
        let outcome = match (record, region) {
            (Record::Select(next), _) => {
                (selector, region) = (next, find(next));
                continue;
            }
            (Record::For(pe), _) => {
                relay(region?, pe, &mut reader)?;
                continue;
            }
            (Record::Put { to, data }, _) => {
                region.and_then(|region| put(region, to, data)).map(|()| None)
            }
            (Record::Atomic { fetches: false, .. }, Some(region)) => {
                // Updates of a large table miss the cache, and each atomic would wait for its miss in turn.
                if let Some(later) = reader.peek_atomic().and_then(|word| region.bytes(word, 4)) {
                    prefetch(later.start());
                }
                access(region, record, &mut reply)
            }
            (Record::Get { len: 0, .. }, _) => Some(Some(Bytes::of::<u8>(&[]))),
            (Record::KeyRequest { at }, Some(region)) => {
                effect(Effect::ReplyWithKey(selector.region, region, at))?;
                continue;
            }
            _ if record.addresses_region() => {
                region.and_then(|region| access(region, record, &mut reply))
            }
            _ => {
                effect(Effect::Other(record))?;
                continue;
            }
        };
        let reply = match outcome {
            Some(reply) => reply,
            None if selector.region <= RegionId::DEVICE => return None,
            None => {
                effect(Effect::Refuse { owner: selector.owner })?;
                record.is_request().then(|| Bytes::of::<u8>(&[]))
            }
        };
        if let Some(reply) = reply {
            // A reply tells the origin that its earlier writes are complete.
            shm::complete_writes();
            effect(Effect::Reply(reply))?;
        }
    }
    Some(())
}

#[inline(always)]
fn put(region: &dyn Region, to: u64, data: Bytes<Read>) -> Option<()> {
    let Some(bytes) = region.bytes(to, data.len()) else {
        let runs = &[Run::whole(to as isize, data.len())];
        return region.apply(VectorOp { opcode: Opcode::Put, runs, data }, data.len(), None);
    };
    bytes.copy_from(data);
    Some(())
}

/// Performs the next record in the memory of `pe`, a neighbour on this node.
fn relay(region: &dyn Region, pe: Pe, reader: &mut Reader) -> Option<()> {
    match reader.record()? {
        Record::Put { to, data } => region.bytes_of(pe, to, data.len())?.copy_from(data),
        Record::Atomic { word, is_wide, atomic, fetches: false } => {
            if let Some(later) =
                reader.peek_relayed_atomic().and_then(|(pe, word)| region.bytes_of(pe, word, 4))
            {
                prefetch(later.start());
            }
            let len = if is_wide { 8 } else { 4 };
            atomic.apply(region.bytes_of(pe, word, len).filter(is_aligned)?, None);
        }
        _ => return None,
    }
    Some(())
}

fn is_aligned(word: &Bytes<Write>) -> bool {
    word.start().addr().is_multiple_of(word.len())
}

/// Performs a record that addresses `region`, and returns its reply if it has one. That may lie in `buffer`.
#[inline(always)]
fn access<'a>(
    region: &'a dyn Region,
    record: Record,
    buffer: &'a mut Vec<u8>,
) -> Option<Option<Bytes<'a, Read>>> {
    buffer.clear();
    match record {
        Record::Get { from, len } => {
            if let Some(bytes) = region.bytes(from, len.into()) {
                return Some(Some(bytes.readable()));
            }
            let runs = &[Run::whole(from as isize, len.into())];
            let get = VectorOp { opcode: Opcode::Get, runs, data: Bytes::of::<u8>(&[]) };
            apply_vector(region, get, Some(buffer))?;
        }
        Record::Atomic { word, is_wide, atomic, fetches } => {
            let len = if is_wide { 8 } else { 4 };
            let old = fetches.then(|| {
                buffer.resize(len, 0);
                Bytes::of_mut(buffer)
            });
            match region.bytes(word, len) {
                Some(word) => atomic.apply(Some(word).filter(is_aligned)?, old),
                None => atomic.as_accumulate(len, |opcode, data| {
                    region.apply(
                        VectorOp { opcode, runs: &[Run::whole(word as isize, len)], data },
                        len,
                        old,
                    )
                })?,
            }
        }
        Record::Vector { opcode, fetches, runs, data } => {
            let (runs, []) = runs.as_chunks::<{ size_of::<Run>() }>() else { return None };
            let runs: Vec<Run> = runs.iter().map(|run| bytemuck::pod_read_unaligned(run)).collect();
            apply_vector(
                region,
                VectorOp { opcode, runs: &runs, data },
                fetches.then_some(buffer),
            )?;
        }
        Record::Lookup { at } => {
            let part =
                region.part_at(at).map_or([0; 2], |(start, part)| [start, part.len() as u64]);
            buffer.extend(part.into_iter().flat_map(u64::to_le_bytes));
        }
        _ => return None,
    }
    Some(record.is_request().then(|| Bytes::of(buffer)))
}

/// Checks that the lengths of `op` agree with each other, and has `region` do it.
fn apply_vector(region: &dyn Region, op: VectorOp, reply: Option<&mut Vec<u8>>) -> Option<()> {
    let len = op.runs.iter().try_fold(0usize, |len, run| {
        run.hull()?;
        len.checked_add(run.block.checked_mul(run.count)?).filter(|&len| len <= VectorOp::MAX_BYTES)
    })?;
    if op.data.len() != op.opcode.operand(len) || !len.is_multiple_of(op.opcode.element()) {
        return None;
    }
    let reply = reply.map(|reply| {
        reply.resize(len, 0);
        Bytes::of_mut(reply)
    });
    region.apply(op, len, reply)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Memory;
    use crate::memory::symmetric::SymmetricRegion;
    use crate::os::file::SharedFile;
    use crate::pe::Locality;
    use crate::protocol::wire::tests::random_record;
    use std::sync::Arc;

    const FIRST: Header = Header { job: 0, origin: 0, stream: 0, number: 0, continues: false };

    #[test]
    fn batches_are_done_in_order_and_once_however_they_arrive() {
        let mut random = fastrand::Rng::with_seed(9);
        let mut arrivals: Vec<_> = (0..600).map(|i| (i % 3, i / 3 % 100)).collect();
        random.shuffle(&mut arrivals);
        let (mut sequencer, mut done) = (Sequencer::default(), [const { Vec::new() }; 3]);
        for (stream, number) in arrivals {
            let header =
                Header { stream, number: number.into(), continues: number % 5 < 2, ..FIRST };
            let batches = sequencer.arrive(header, vec![number as u8; HEADER + 1]);
            done[usize::from(stream)].extend(batches.iter().map(|batch| batch[HEADER..].to_vec()));
        }
        let batches =
            (0..100).step_by(5).flat_map(|n| [vec![n, n + 1, n + 2], vec![n + 3], vec![n + 4]]);
        assert_eq!(done, [(); 3].map(|()| batches.clone().collect::<Vec<_>>()));
    }

    #[test]
    fn no_batch_reaches_past_the_allocated_heap() {
        const EXTENT: usize = 4096;
        let file = SharedFile::create().unwrap().into();
        let heap = SymmetricRegion::map(&file, Locality::alone(), 4 * EXTENT, 1).unwrap();
        let memory = Arc::new(Memory::new(heap, None, None));
        memory.extend_heap(EXTENT).unwrap();
        let rows = Rows::from([(RegionId::SYMMETRIC, memory.clone() as _)]);
        let (mut random, mut malformed) = (fastrand::Rng::with_seed(10), 0);
        for _ in 0..50_000 {
            let mut batch = Vec::new();
            (0..3).for_each(|_| random_record(&mut random, 4500, &[0xff; 500]).write(&mut batch));
            let at = random.usize(..batch.len());
            batch[at] = random.u8(..);
            let outcome = perform(&batch, &rows, |effect| {
                assert!(!matches!(effect, Effect::Reply(data) if data.len() > EXTENT));
                Some(())
            });
            malformed += usize::from(outcome.is_none());
        }
        let mut heap = vec![0u8; 4 * EXTENT];
        Bytes::of_mut(&mut heap)
            .copy_from(memory.heap().span::<Read>(memory.heap().start(), 4 * EXTENT).local());
        assert!(heap[..EXTENT].contains(&0xff) && heap[EXTENT..].iter().all(|&byte| byte == 0));
        assert!((1000..49_000).contains(&malformed));
    }
}
