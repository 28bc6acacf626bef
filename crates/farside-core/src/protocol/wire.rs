//! What PEs send each other: numbered batches of records. Numbers are little-endian.
//!
//! Decoding takes any bytes, and reads none outside them.

use crate::kernel::bytes::{Bytes, Read};
use crate::memory::Offset;
use crate::pe::Pe;
use crate::sync::atomic::Update;
use crate::transport::shm::Atomic;

/// The start of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// A random number that only this job's PEs know.
    pub job: u64,
    pub origin: u32,
    pub stream: u16,
    /// Its place among the origin's batches on this stream to this PE.
    pub number: u64,
}

/// A message of a collective call, or a note about one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Which sequence of calls it belongs to.
    pub sequence: u64,
    /// Which call, as the rounds before it.
    pub base: u64,
    /// What its sender takes that call to be.
    pub tag: u64,
}

/// What the PEs of one subtree are doing. The first that applies to any of them counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// The program is running, or has operations under way.
    Busy,
    /// It has been waiting for a while, and nothing in its own process can end the wait.
    Waiting,
    /// It has exited without finalizing.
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

/// Something for the target to do. It does a stream's records in order.
#[derive(Clone, Copy)]
pub enum Record<'a> {
    Put {
        to: Offset,
        data: Bytes<'a, Read>,
    },
    /// Answered with the bytes. With none, the answer just says that the earlier records are done.
    Get {
        from: Offset,
        len: u16,
    },
    /// On a word of 8 bytes, or else 4. If it `fetches`, it is answered with the old value.
    Atomic {
        word: Offset,
        is_wide: bool,
        atomic: Atomic,
        fetches: bool,
    },
    /// Answered with the address, the length and the key of the segment that starts there.
    Expose {
        segment: Offset,
    },
    /// The answer to the oldest question that is open on that stream of the target.
    Answer {
        stream: u16,
        data: Bytes<'a, Read>,
    },
    Post {
        envelope: Envelope,
        round: u8,
        data: Bytes<'a, Read>,
    },
    /// The origin has been waiting for the target in this call.
    Probe {
        envelope: Envelope,
    },
    /// The origin will post no more on this sequence.
    Closed {
        sequence: u64,
        is_retired: bool,
    },
    /// The job has been ended.
    End,
    Notice(Notice),
    /// A request to the target's service: `head`, and then `data`. It is read back as all `head`.
    Call {
        topic: u8,
        head: &'a [u8],
        data: Bytes<'a, Read>,
        is_answered: bool,
    },
    /// The origin's service has refused a request, and this is what it says about it.
    Refused {
        ticket: u64,
    },
}

const PUT: u8 = 0;
const PUT_WORD: u8 = 1;
const GET: u8 = 2;
const EXPOSE: u8 = 3;
const ANSWER: u8 = 4;
const POST: u8 = 5;
const PROBE: u8 = 6;
const CLOSED: u8 = 7;
const END: u8 = 8;
const CALL: u8 = 9;
const REFUSED: u8 = 10;
const EXITED: u8 = 11;
const SUBTREE: u8 = 12;
const RELEASE: u8 = 13;
/// Its low three bits are the operator.
const ATOMIC: u8 = 0x80;
const WIDE: u8 = 0x10;
const FETCHES: u8 = 0x20;

/// The bytes in a header.
pub const HEADER: usize = 22;

impl Header {
    /// Writes it over the start of `batch`.
    pub fn write(self, batch: &mut [u8]) {
        batch[..8].copy_from_slice(&self.job.to_le_bytes());
        batch[8..12].copy_from_slice(&self.origin.to_le_bytes());
        batch[12..14].copy_from_slice(&self.stream.to_le_bytes());
        batch[14..HEADER].copy_from_slice(&self.number.to_le_bytes());
    }
}

impl Record<'_> {
    /// Appends it. A record starts with a word whose low byte is its kind. Data is below 64 KiB.
    #[inline(always)]
    pub fn write(self, batch: &mut Vec<u8>) {
        let mut words = |kind: u8, first: u64, rest: &[u64]| {
            batch.extend((first << 8 | u64::from(kind)).to_le_bytes());
            rest.iter().for_each(|word| batch.extend(word.to_le_bytes()));
        };
        let mut prefix = &[][..];
        let data = match self {
            Self::Call { topic, head, data, is_answered } => {
                prefix = head;
                (words(CALL, (topic << 1 | u8::from(is_answered)).into(), &[]), data).1
            }
            Self::Refused { ticket } => return words(REFUSED, 0, &[ticket]),
            Self::Put { to, data } if data.len() == 8 => {
                let mut word = [0; 8];
                Bytes::of_mut(&mut word).copy_from(data);
                return words(PUT_WORD, to.0, &[u64::from_le_bytes(word)]);
            }
            Self::Put { to, data } => (words(PUT, to.0, &[]), data).1,
            Self::Answer { stream, data } => (words(ANSWER, stream.into(), &[]), data).1,
            Self::Post { envelope: Envelope { sequence, base, tag }, round, data } => {
                (words(POST, round.into(), &[sequence, base, tag]), data).1
            }
            Self::Get { from, len } => {
                return (words(GET, from.0, &[]), batch.extend(len.to_le_bytes())).1;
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
                        return words(kind | 6, word.0, &[old, new]);
                    }
                };
                return words(kind | operator, word.0, &[value]);
            }
            Self::Expose { segment } => return words(EXPOSE, segment.0, &[]),
            Self::Probe { envelope: Envelope { sequence, base, tag } } => {
                return words(PROBE, 0, &[sequence, base, tag]);
            }
            Self::Closed { sequence, is_retired } => {
                return words(CLOSED, is_retired.into(), &[sequence]);
            }
            Self::End => return words(END, 0, &[]),
            Self::Notice(Notice::Exited(pe)) => return words(EXITED, pe.0 as u64, &[]),
            Self::Notice(Notice::Subtree(activity)) => return words(SUBTREE, activity as u64, &[]),
            Self::Notice(Notice::Release) => return words(RELEASE, 0, &[]),
        };
        batch.extend(
            u16::try_from(prefix.len() + data.len()).expect("the caller cuts it up").to_le_bytes(),
        );
        batch.extend_from_slice(prefix);
        let start = batch.len();
        batch.resize(start + data.len(), 0);
        Bytes::of_mut(&mut batch[start..]).copy_from(data);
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

    fn data(&mut self) -> Option<Bytes<'a, Read>> {
        let len = self.short()?.into();
        self.0.split_off(..len).map(Bytes::of)
    }

    fn envelope(&mut self) -> Option<Envelope> {
        Some(Envelope { sequence: self.word()?, base: self.word()?, tag: self.word()? })
    }

    /// The header, unless the batch is too short.
    pub fn header(&mut self) -> Option<Header> {
        let (job, origin) = (self.word()?, u32::from_le_bytes(self.take()?));
        Some(Header { job, origin, stream: self.short()?, number: self.word()? })
    }

    /// The next record, unless the bytes are none.
    #[inline]
    pub fn record(&mut self) -> Option<Record<'a>> {
        let first = self.word()?;
        let (kind, figure) = (first as u8, first >> 8);
        Some(match kind {
            PUT => Record::Put { to: Offset(figure), data: self.data()? },
            PUT_WORD => Record::Put { to: Offset(figure), data: Bytes::of(self.0.split_off(..8)?) },
            GET => Record::Get { from: Offset(figure), len: self.short()? },
            EXPOSE => Record::Expose { segment: Offset(figure) },
            ANSWER => Record::Answer { stream: figure.try_into().ok()?, data: self.data()? },
            POST => Record::Post {
                round: figure.try_into().ok()?,
                envelope: self.envelope()?,
                data: self.data()?,
            },
            PROBE => Record::Probe { envelope: self.envelope()? },
            CLOSED => Record::Closed { is_retired: figure != 0, sequence: self.word()? },
            END => Record::End,
            EXITED => Record::Notice(Notice::Exited(Pe(figure as usize))),
            SUBTREE => Record::Notice(Notice::Subtree(
                *[Activity::Busy, Activity::Waiting, Activity::Exited].get(figure as usize)?,
            )),
            RELEASE => Record::Notice(Notice::Release),
            CALL => {
                let len = self.short()?.into();
                Record::Call {
                    topic: (figure >> 1) as u8,
                    head: self.0.split_off(..len)?,
                    data: Bytes::of::<u8>(&[]),
                    is_answered: figure & 1 != 0,
                }
            }
            REFUSED => Record::Refused { ticket: self.word()? },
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
                    word: Offset(figure),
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

    /// A valid record, whose offsets are below `reach`.
    pub fn random_record<'a>(random: &mut fastrand::Rng, reach: u64, data: &'a [u8]) -> Record<'a> {
        let (at, value) = (Offset(random.u64(..reach)), random.u64(..));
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
        match random.u8(..14) {
            0 => Record::Put { to: at, data },
            1 => Record::Get { from: at, len: random.u16(..) },
            2 => Record::Expose { segment: at },
            3 => Record::Answer { stream: random.u16(..), data },
            4 => Record::Post { envelope, round: random.u8(..), data },
            5 => Record::Probe { envelope },
            6 => Record::Closed { sequence: value, is_retired: random.bool() },
            7 => Record::End,
            8 => Record::Call {
                topic: random.u8(..3),
                head: b"head",
                data,
                is_answered: random.bool(),
            },
            9 => Record::Refused { ticket: value },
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
    fn records_survive_the_trip_and_damaged_ones_are_read_within_their_bounds() {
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
    fn a_header_survives_the_trip() {
        let (header, mut batch) =
            (Header { job: u64::MAX - 1, origin: 70_000, stream: 9, number: 1 << 40 }, [0; HEADER]);
        header.write(&mut batch);
        assert_eq!((Reader(&batch).header(), Reader(&batch[1..]).header()), (Some(header), None));
    }
}
