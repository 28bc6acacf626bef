//! What PEs send each other. An active message is a header and then a batch of records, or a piece of a batch
//! that is too long for the back end.
//!
//! Numbers are little-endian. A record starts with a word whose low byte is its kind, and whose other
//! seven bytes are its first field. Decoding accepts any bytes, and reads none outside them.

use crate::kernel::accumulate::Opcode;
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::regions::{RegionId, VectorOp};
use crate::pe::Pe;
use crate::sync::atomic::Update;
use crate::transport::shm::Atomic;

/// The start of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// A random number that only this job's PEs know.
    pub job: u64,
    /// The sender, and which of its streams this is.
    pub origin: u32,
    pub stream: u16,
    /// How many messages that stream has sent to this PE before.
    pub number: u64,
    /// Whether the batch goes on in the stream's next message. On the wire it is the number's top bit.
    pub continues: bool,
}

/// The region that records address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    pub region: RegionId,
    /// If the target refuses an operation on the region, it sends this back. See `refusals`.
    pub owner: u64,
}

impl Selector {
    /// What each batch starts with.
    pub const SYMMETRIC: Self = Self { region: RegionId::SYMMETRIC, owner: 0 };
}

/// Says which collective call a message belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The call sequence.
    pub sequence: u64,
    /// The call's position in it, as the number of rounds that earlier calls took.
    pub base: u64,
    /// The kind and the arguments of the call, as the sender has them.
    pub tag: u64,
}

/// What the PEs of one subtree are doing. The subtree's activity is the first that any of them has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// The program is running, or has outstanding operations.
    Busy,
    /// The program has been waiting for a while, and nothing in its own process can end the wait.
    Waiting,
    /// The program has exited without finalizing.
    Exited,
}

/// A message about the end of a job whose PEs exit without finalizing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The program of this PE has exited.
    Exited(Pe),
    /// The activity of the origin and its descendants has changed.
    Subtree(Activity),
    /// Every program has exited, so the target's process may end.
    Release,
}

/// Something for the target to do. The target performs a stream's records in order, and so replies to
/// them in order. Offsets are in the selected region.
#[derive(Clone, Copy)]
pub enum Record<'a> {
    /// Selects the region of the records that follow it in this batch.
    Select(Selector),
    /// The next record, a put or an atomic with no reply, is for this PE of the target's node.
    For(Pe),
    Put {
        to: u64,
        data: Bytes<'a, Read>,
    },
    /// The reply has the bytes. A get of no bytes is a ping: its reply shows that all earlier records
    /// have been performed.
    Get {
        from: u64,
        len: u16,
    },
    /// On a word of 8 bytes if it `is_wide`, or else of 4. If it `fetches`, the reply is the old value.
    Atomic {
        word: u64,
        is_wide: bool,
        atomic: Atomic,
        fetches: bool,
    },
    /// A strided or accumulating operation. `runs` holds the four words of each run. If it `fetches`,
    /// the reply is what those bytes held.
    Vector {
        opcode: Opcode,
        fetches: bool,
        runs: &'a [u8],
        data: Bytes<'a, Read>,
    },
    /// The reply has the offset and the length of the region's contiguous part there, or two zeros.
    Lookup {
        at: u64,
    },
    /// The reply has the offset and the length of the segment there. If RMA can reach that segment, its
    /// address and its packed key follow.
    KeyRequest {
        at: u64,
    },
    /// The sender takes back the keys for these offsets of one of its regions.
    Revoke {
        region: RegionId,
        start: u64,
        end: u64,
    },
    /// The sender no longer uses the keys of the oldest [`Self::Revoke`] that it had not answered.
    Revoked,
    /// The reply to the oldest open request of that stream of the receiver. If the request was
    /// refused, it is empty.
    Reply {
        stream: u16,
        data: Bytes<'a, Read>,
    },
    /// The sender has refused an operation whose [`Selector`] had this owner.
    Refused {
        owner: u64,
    },
    /// This stream has a private worker, at this address. Replies to its requests go there.
    ReplyTo {
        address: &'a [u8],
    },
    /// A message of a collective call, or a piece of one that `continues` in the next such record.
    Collective {
        envelope: Envelope,
        channel: u8,
        continues: bool,
        data: Bytes<'a, Read>,
    },
    /// The sender has been waiting for the receiver in this collective call.
    Probe {
        envelope: Envelope,
    },
    /// The sender will send no more in this call sequence.
    Closed {
        sequence: u64,
        is_retired: bool,
    },
    /// The job has been ended, as by `shmem_global_exit`.
    End,
    Notice(Notice),
}

const PUT: u8 = 0;
const PUT_WORD: u8 = 1;
const GET: u8 = 2;
const KEY_REQUEST: u8 = 3;
const REPLY: u8 = 4;
const COLLECTIVE: u8 = 5;
const PROBE: u8 = 6;
const CLOSED: u8 = 7;
const END: u8 = 8;
const VECTOR: u8 = 9;
const REFUSED: u8 = 10;
const EXITED: u8 = 11;
const SUBTREE: u8 = 12;
const RELEASE: u8 = 13;
const SELECT: u8 = 14;
const LOOKUP: u8 = 15;
const REPLY_TO: u8 = 16;
const REVOKE: u8 = 17;
const REVOKED: u8 = 18;
const FOR: u8 = 19;
/// Its low three bits are the operator.
const ATOMIC: u8 = 0x80;
const WIDE: u8 = 0x10;
const FETCHES: u8 = 0x20;

/// The bytes in a header.
pub const HEADER: usize = 22;

impl Header {
    /// Writes the header over the start of `batch`.
    pub fn write(self, batch: &mut [u8]) {
        batch[..8].copy_from_slice(&self.job.to_le_bytes());
        batch[8..12].copy_from_slice(&self.origin.to_le_bytes());
        batch[12..14].copy_from_slice(&self.stream.to_le_bytes());
        batch[14..HEADER]
            .copy_from_slice(&(self.number | u64::from(self.continues) << 63).to_le_bytes());
    }
}

impl<'a> Record<'a> {
    /// The record of a vector operation.
    pub fn vector(VectorOp { opcode, runs, data }: VectorOp<'a>, fetches: bool) -> Self {
        Self::Vector { opcode, fetches, runs: bytemuck::cast_slice(runs), data }
    }

    /// Whether it reads or writes the selected region, or asks about it.
    #[inline(always)]
    pub fn addresses_region(&self) -> bool {
        self.is_request()
            || matches!(self, Self::Put { .. } | Self::Atomic { .. } | Self::Vector { .. })
    }

    /// Whether the target replies to it.
    #[inline(always)]
    pub fn is_request(&self) -> bool {
        match *self {
            Self::Atomic { fetches, .. } | Self::Vector { fetches, .. } => fetches,
            _ => matches!(self, Self::Get { .. } | Self::Lookup { .. } | Self::KeyRequest { .. }),
        }
    }

    /// Appends the record. Each of its byte strings is shorter than 64 KiB.
    #[inline(always)]
    pub fn write(self, batch: &mut Vec<u8>) {
        let mut words = |kind: u8, first: u64, rest: &[u64]| {
            batch.extend((first << 8 | u64::from(kind)).to_le_bytes());
            rest.iter().for_each(|word| batch.extend(word.to_le_bytes()));
        };
        match self {
            Self::Select(Selector { region, owner }) => words(SELECT, 0, &[region.0, owner]),
            Self::For(pe) => words(FOR, pe.0 as u64, &[]),
            Self::Put { to, data } if data.len() == 8 => {
                let mut word = [0; 8];
                Bytes::of_mut(&mut word).copy_from(data);
                words(PUT_WORD, to, &[u64::from_le_bytes(word)]);
            }
            Self::Put { to, data } => {
                words(PUT, to, &[]);
                write_string(batch, data);
            }
            Self::Get { from, len } => {
                words(GET, from, &[]);
                batch.extend(len.to_le_bytes());
            }
            Self::Atomic { word, is_wide, atomic, fetches } => {
                let kind =
                    ATOMIC | if is_wide { WIDE } else { 0 } | if fetches { FETCHES } else { 0 };
                let (operator, value) = match atomic {
                    Atomic::Store(value) => (0, value),
                    Atomic::Swap(value) => (1, value),
                    Atomic::Update(Update::Add(value)) => (2, value),
                    Atomic::Update(Update::And(value)) => (3, value),
                    Atomic::Update(Update::Or(value)) => (4, value),
                    Atomic::Update(Update::Xor(value)) => (5, value),
                    Atomic::Update(Update::CompareSwap(old, new)) => {
                        return words(kind | 6, word, &[old, new]);
                    }
                };
                words(kind | operator, word, &[value]);
            }
            Self::Vector { opcode, fetches, runs, data } => {
                let (kind, [class, size, function]) = match opcode {
                    Opcode::Put => (0, [0; 3]),
                    Opcode::Get => (1, [0; 3]),
                    Opcode::Accumulate(operator) => (2, bytemuck::cast(operator)),
                };
                let first = [kind, class, size, function, fetches.into(), 0, 0, 0];
                words(VECTOR, u64::from_le_bytes(first), &[]);
                write_string(batch, Bytes::of(runs));
                write_string(batch, data);
            }
            Self::Lookup { at } => words(LOOKUP, 0, &[at]),
            Self::KeyRequest { at } => words(KEY_REQUEST, at, &[]),
            Self::Revoke { region, start, end } => words(REVOKE, 0, &[region.0, start, end]),
            Self::Revoked => words(REVOKED, 0, &[]),
            Self::Reply { stream, data } => {
                words(REPLY, stream.into(), &[]);
                write_string(batch, data);
            }
            Self::Refused { owner } => words(REFUSED, 0, &[owner]),
            Self::ReplyTo { address } => {
                words(REPLY_TO, 0, &[]);
                write_string(batch, Bytes::of(address));
            }
            Self::Collective {
                envelope: Envelope { sequence, base, tag },
                channel,
                continues,
                data,
            } => {
                words(
                    COLLECTIVE,
                    u64::from(channel) << 1 | u64::from(continues),
                    &[sequence, base, tag],
                );
                write_string(batch, data);
            }
            Self::Probe { envelope: Envelope { sequence, base, tag } } => {
                words(PROBE, 0, &[sequence, base, tag])
            }
            Self::Closed { sequence, is_retired } => words(CLOSED, is_retired.into(), &[sequence]),
            Self::End => words(END, 0, &[]),
            Self::Notice(Notice::Exited(pe)) => words(EXITED, pe.0 as u64, &[]),
            Self::Notice(Notice::Subtree(activity)) => words(SUBTREE, activity as u64, &[]),
            Self::Notice(Notice::Release) => words(RELEASE, 0, &[]),
        }
    }
}

/// Appends a length of two bytes, and then that many bytes.
#[inline(always)]
fn write_string(batch: &mut Vec<u8>, data: Bytes<Read>) {
    batch.extend(u16::try_from(data.len()).expect("the caller cuts it up").to_le_bytes());
    append(batch, data);
}

#[inline(always)]
pub fn append(vector: &mut Vec<u8>, data: Bytes<Read>) {
    vector.reserve(data.len());
    // SAFETY: the copy writes all the bytes that the vector gains, and reads none of them.
    unsafe {
        Bytes::of_uninit(&mut vector.spare_capacity_mut()[..data.len()]).copy_from(data);
        vector.set_len(vector.len() + data.len());
    }
}

/// What is left of a batch.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    /// The next word.
    pub fn word(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn short(&mut self) -> Option<u16> {
        self.take().map(u16::from_le_bytes)
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let len = self.short()?.into();
        self.0.split_off(..len)
    }

    fn data(&mut self) -> Option<Bytes<'a, Read>> {
        self.string().map(Bytes::of)
    }

    fn envelope(&mut self) -> Option<Envelope> {
        Some(Envelope { sequence: self.word()?, base: self.word()?, tag: self.word()? })
    }

    /// Guesses the word of an atomic some records ahead. The guess is right in a run of plain atomics, which all
    /// have the same length.
    #[inline(always)]
    pub fn peek_atomic(&self) -> Option<u64> {
        const AHEAD: usize = 8 * 16;
        let first = Reader(self.0.get(AHEAD..)?).word()?;
        (first as u8 >= ATOMIC).then_some(first >> 8)
    }

    /// The same in a run of atomics for other PEs. It returns the PE too.
    #[inline(always)]
    pub fn peek_relayed_atomic(&self) -> Option<(Pe, u64)> {
        const AHEAD: usize = 8 * 24;
        let mut ahead = Reader(self.0.get(AHEAD..)?);
        let (prefix, first) = (ahead.word()?, ahead.word()?);
        (prefix as u8 == FOR && first as u8 >= ATOMIC)
            .then_some((Pe((prefix >> 8) as usize), first >> 8))
    }

    /// The header, unless the batch is too short.
    pub fn header(&mut self) -> Option<Header> {
        let (job, origin) = (self.word()?, u32::from_le_bytes(self.take()?));
        let (stream, number) = (self.short()?, self.word()?);
        Some(Header { job, origin, stream, number: number << 1 >> 1, continues: number >> 63 == 1 })
    }

    /// The next record, or `None` if the bytes are not a record.
    #[inline]
    pub fn record(&mut self) -> Option<Record<'a>> {
        let first = self.word()?;
        let (kind, field) = (first as u8, first >> 8);
        Some(match kind {
            PUT => Record::Put { to: field, data: self.data()? },
            PUT_WORD => Record::Put { to: field, data: Bytes::of(self.0.split_off(..8)?) },
            GET => Record::Get { from: field, len: self.short()? },
            KEY_REQUEST => Record::KeyRequest { at: field },
            REVOKE => Record::Revoke {
                region: RegionId(self.word()?),
                start: self.word()?,
                end: self.word()?,
            },
            REVOKED => Record::Revoked,
            REPLY => Record::Reply { stream: field.try_into().ok()?, data: self.data()? },
            COLLECTIVE => Record::Collective {
                channel: (field >> 1).try_into().ok()?,
                continues: field & 1 == 1,
                envelope: self.envelope()?,
                data: self.data()?,
            },
            PROBE => Record::Probe { envelope: self.envelope()? },
            CLOSED => Record::Closed { is_retired: field != 0, sequence: self.word()? },
            END => Record::End,
            EXITED => Record::Notice(Notice::Exited(Pe(field as usize))),
            SUBTREE => Record::Notice(Notice::Subtree(
                *[Activity::Busy, Activity::Waiting, Activity::Exited].get(field as usize)?,
            )),
            RELEASE => Record::Notice(Notice::Release),
            VECTOR => {
                let [kind, class, size, function, fetches, ..] = field.to_le_bytes();
                let opcode = match kind {
                    0 => Opcode::Put,
                    1 => Opcode::Get,
                    _ => Opcode::Accumulate(
                        bytemuck::checked::try_cast([class, size, function]).ok()?,
                    ),
                };
                Record::Vector {
                    opcode,
                    fetches: fetches != 0,
                    runs: self.string()?,
                    data: self.data()?,
                }
            }
            SELECT => {
                Record::Select(Selector { region: RegionId(self.word()?), owner: self.word()? })
            }
            FOR => Record::For(Pe(field as usize)),
            LOOKUP => Record::Lookup { at: self.word()? },
            REPLY_TO => Record::ReplyTo { address: self.string()? },
            REFUSED => Record::Refused { owner: self.word()? },
            _ => {
                let value = self.word()?;
                let atomic = match (kind & !(WIDE | FETCHES)).checked_sub(ATOMIC)? {
                    0 => Atomic::Store(value),
                    1 => Atomic::Swap(value),
                    2 => Atomic::Update(Update::Add(value)),
                    3 => Atomic::Update(Update::And(value)),
                    4 => Atomic::Update(Update::Or(value)),
                    5 => Atomic::Update(Update::Xor(value)),
                    6 => Atomic::Update(Update::CompareSwap(value, self.word()?)),
                    _ => return None,
                };
                Record::Atomic {
                    word: field,
                    is_wide: kind & WIDE != 0,
                    atomic,
                    fetches: kind & FETCHES != 0,
                }
            }
        })
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::kernel::accumulate::{AccumulateOp, Class, Element, Function};

    /// A valid record, whose offsets are below `reach`.
    pub fn random_record<'a>(random: &mut fastrand::Rng, reach: u64, data: &'a [u8]) -> Record<'a> {
        let (at, value) = (random.u64(..reach), random.u64(..));
        let data = Bytes::of(&data[..[8, random.usize(..=data.len())][random.usize(..2)]]);
        let envelope = Envelope { sequence: random.u64(..3), base: random.u64(..), tag: value };
        let updates = [Update::Add, Update::And, Update::Or, Update::Xor, |v: u64| {
            Update::CompareSwap(v, !v)
        }];
        let atomic = match random.usize(..7) {
            5 => Atomic::Store(value),
            6 => Atomic::Swap(value),
            index => Atomic::Update(updates[index](value)),
        };
        match random.u8(..20) {
            19 => Record::For(Pe(random.usize(..2))),
            0 => Record::Put { to: at, data },
            1 => Record::Get { from: at, len: random.u16(..) },
            2 => Record::KeyRequest { at },
            3 => Record::Reply { stream: random.u16(..), data },
            4 => Record::Collective {
                envelope,
                channel: random.u8(..),
                continues: random.bool(),
                data,
            },
            5 => Record::Probe { envelope },
            6 => Record::Closed { sequence: value, is_retired: random.bool() },
            7 => Record::End,
            8 => {
                let or = AccumulateOp {
                    element: Element { class: Class::Unsigned, size: 2 },
                    function: Function::Or,
                };
                let opcode = [Opcode::Put, Opcode::Get, Opcode::Accumulate(or)][random.usize(..3)];
                Record::Vector { opcode, fetches: random.bool(), runs: &[1; 32], data }
            }
            9 => Record::Refused { owner: value },
            13 => Record::Select(Selector { region: RegionId(random.u64(..3)), owner: value }),
            16 => Record::Revoke { region: RegionId(value), start: at, end: !at },
            17 => Record::Revoked,
            14 => Record::Lookup { at },
            15 => Record::ReplyTo { address: b"address" },
            10 => Record::Notice(Notice::Exited(Pe(random.usize(..1 << 20)))),
            11 => Record::Notice(Notice::Subtree(Activity::Waiting)),
            12 => Record::Notice(Notice::Release),
            _ => {
                Record::Atomic { word: at, is_wide: random.bool(), atomic, fetches: random.bool() }
            }
        }
    }

    /// Writes again what can be read.
    fn rewritten(bytes: &[u8]) -> Vec<u8> {
        let (mut reader, mut again) = (Reader(bytes), Vec::new());
        std::iter::from_fn(|| reader.record()).for_each(|record| record.write(&mut again));
        again
    }

    #[test]
    fn records_decode_as_written_and_damaged_ones_within_their_bounds() {
        let mut random = fastrand::Rng::with_seed(8);
        let data: Vec<u8> = (0..=200).collect();
        for _ in 0..20_000 {
            let mut batch = Vec::new();
            (0..random.usize(1..6))
                .for_each(|_| random_record(&mut random, 1 << 56, &data).write(&mut batch));
            assert_eq!(rewritten(&batch), batch);

            for _ in 0..random.usize(..4) {
                let at = random.usize(..batch.len());
                batch[at] = random.u8(..);
            }
            batch.truncate(random.usize(..=batch.len()));
            let read = rewritten(&batch);
            assert!(read.len() <= batch.len() && rewritten(&read) == read);
        }
    }

    #[test]
    fn a_header_decodes_as_written() {
        let (header, mut batch) = (
            Header {
                job: u64::MAX - 1,
                origin: 70_000,
                stream: 9,
                number: 1 << 40,
                continues: true,
            },
            [0; HEADER],
        );
        header.write(&mut batch);
        assert_eq!((Reader(&batch).header(), Reader(&batch[1..]).header()), (Some(header), None));
    }
}
