//! This PE's side of one window, and the requests that it serves for peers that cannot reach it.

use super::access::{DirectAccess, Mapped, Verb};
use super::attachments::{AttachmentTable, Attachments, Extent, Key};
use super::control::{Change, Control, Word};
use super::layout::Run;
use super::operator::{AccumulateOp, Class, Element, Function, Kernels};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::pool::{Pool, PoolOffset};
use bytemuck::{CheckedBitPattern, NoUninit};
use std::sync::Mutex;

/// The most bytes of the target that one request touches, and about the most runs that it names.
pub const REQUEST: (usize, usize) = (32 << 10, 256);

/// What a peer asks of a window.
#[derive(Clone, Copy)]
pub enum Request<'a> {
    /// A transfer, through a handle unless the key is all zeros. If it `fetches`, the answer is what was there.
    Access { key: Key, verb: Verb, fetches: bool, runs: &'a [Run], data: Bytes<'a, Read> },
    /// The answer is the address and the length of the attached region there, or zeros.
    Find(usize),
    /// The answer is what the word held.
    Change(Word, Change),
}

#[derive(Clone, Copy, NoUninit, CheckedBitPattern)]
#[repr(u8)]
enum Kind {
    Put,
    Get,
    Accumulate,
    Find,
    Add,
    Store,
}

/// The start of a request. Its runs and its data follow.
#[derive(Clone, Copy, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Head {
    /// The window's number on the target.
    pub window: u64,
    /// What a refusal brings back.
    pub ticket: u64,
    figures: [u64; 2],
    runs: u16,
    kind: Kind,
    operator: AccumulateOp,
    fetches: bool,
    spare: u8,
}

impl<'a> Request<'a> {
    /// Its bytes up to its data, and its data.
    pub fn encode(self, window: u64, ticket: u64) -> (Vec<u8>, Bytes<'a, Read>) {
        let operator = AccumulateOp {
            element: Element { class: Class::Opaque, size: 1 },
            function: Function::Keep,
        };
        let head = |kind, figures| Head {
            window,
            ticket,
            figures,
            runs: 0,
            kind,
            operator,
            fetches: false,
            spare: 0,
        };
        let (none, nothing): (&[Run], _) = (&[], Bytes::of::<u8>(&[]));
        let (head, runs, data) = match self {
            Self::Find(address) => (head(Kind::Find, [address as u64, 0]), none, nothing),
            Self::Change(Word(word), Change::Add(value)) => {
                (head(Kind::Add, [word as u64, value]), none, nothing)
            }
            Self::Change(Word(word), Change::Store(value)) => {
                (head(Kind::Store, [word as u64, value]), none, nothing)
            }
            Self::Access { key, verb, fetches, runs, data } => {
                let (kind, operator) = match verb {
                    Verb::Put => (Kind::Put, operator),
                    Verb::Get => (Kind::Get, operator),
                    Verb::Accumulate(operator) => (Kind::Accumulate, operator),
                };
                (
                    Head {
                        runs: runs.len() as u16,
                        operator,
                        fetches,
                        ..head(kind, [key.0, key.1])
                    },
                    runs,
                    data,
                )
            }
        };
        ([bytemuck::bytes_of(&head), bytemuck::cast_slice(runs)].concat(), data)
    }
}

impl Head {
    /// Takes it off the front of a request, unless that is malformed.
    pub fn split_off(request: &mut &[u8]) -> Option<Self> {
        bytemuck::checked::try_pod_read_unaligned(request.split_off(..size_of::<Self>())?).ok()
    }
}

pub struct Exposure {
    pub number: u64,
    pub control: Control,
    /// Its memory, unless the window is dynamic.
    pub memory: Option<Extent>,
    /// The blocks of the pool that end with it.
    pub blocks: Vec<PoolOffset>,
    pub book: Mutex<AttachmentTable>,
}

/// Bytes of this PE that a window holds.
///
/// # Safety
/// The window holds them for `'a`.
pub unsafe fn own<'a>(extent: Extent) -> Mapped<'a, Write> {
    // SAFETY: the caller's promise; whoever puts memory in a window keeps it writable.
    Mapped(
        unsafe { Bytes::new(std::ptr::with_exposed_provenance(extent.address), extent.len) },
        extent.address as isize,
    )
}

/// An extent that holds these runs, if every byte of them is attached. Their origin may have known other regions.
fn attached(regions: Attachments, runs: &[Run]) -> Option<Extent> {
    let hulls =
        runs.iter().map(|run| run.hull().filter(|hull| hull.start >= 0 && run.count <= REQUEST.0));
    let hull =
        hulls.reduce(|a, b| a.zip(b).map(|(a, b)| a.start.min(b.start)..a.end.max(b.end)))??;
    let mut region = regions.find(hull.start as usize)?;
    if region.holds(&hull) {
        return Some(region);
    }
    for (start, len) in runs.iter().flat_map(|run| run.blocks()) {
        let (mut next, end) = (start as usize, start as usize + len);
        while next < end {
            if !(region.address..region.end()).contains(&next) {
                region = regions.find(next)?;
            }
            next = region.end();
        }
    }
    Some(Extent { address: hull.start as usize, len: hull.len(), place: PoolOffset::PRIVATE })
}

impl Exposure {
    /// Does a request and fills `answer`. If it gives `None`, it has changed nothing.
    pub fn serve(
        &self,
        (pool, kernels): (&Pool, Kernels),
        head: Head,
        mut rest: &[u8],
        answer: &mut Vec<u8>,
    ) -> Option<()> {
        let (regions, [first, second]) = (Attachments(self.control, pool), head.figures);
        let verb = match head.kind {
            Kind::Put => Verb::Put,
            Kind::Get => Verb::Get,
            Kind::Accumulate => Verb::Accumulate(head.operator),
            Kind::Find => {
                let found = regions
                    .find(first as usize)
                    .map_or([0; 2], |region| [region.address, region.len]);
                answer.extend(bytemuck::bytes_of(&found));
                return Some(());
            }
            Kind::Add | Kind::Store => {
                let change = if matches!(head.kind, Kind::Add) {
                    Change::Add(second)
                } else {
                    Change::Store(second)
                };
                let word = Some(Word(first as usize)).filter(|&word| self.control.has(word))?;
                answer.extend(self.control.change(word, change).to_ne_bytes());
                return Some(());
            }
        };
        let runs = rest.split_off(..usize::from(head.runs) * size_of::<Run>())?;
        let runs: Vec<Run> =
            runs.chunks(size_of::<Run>()).map(bytemuck::pod_read_unaligned).collect();
        let (extent, _pin) = match (first, self.memory) {
            (0, Some(memory)) => (memory, None),
            (0, None) => (attached(regions, &runs)?, None),
            _ => regions.pin(Key(first, second)).map(|(extent, pin)| (extent, Some(pin)))?,
        };
        let len = runs.iter().try_fold(0usize, |len, run| {
            run.hull().filter(|hull| extent.holds(hull))?;
            len.checked_add(run.block.checked_mul(run.count)?).filter(|&len| len <= REQUEST.0)
        })?;
        if rest.len() != verb.operand(len) || !len.is_multiple_of(verb.element()) {
            return None;
        }
        answer.resize(if head.fetches { len } else { 0 }, 0);
        let reply = head.fetches.then(|| Bytes::of_mut(answer));
        // SAFETY: it is the memory of the window, is pinned, or is attached, and no rank may detach what a
        // transfer is using.
        DirectAccess::Mapped(unsafe { own(extent) })
            .apply((self.control, kernels), verb, (&runs, len), Bytes::of(rest), reply)
            .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::file::SharedFile;
    use crate::pe::Locality;
    use crate::window::operator::kernel;

    #[test]
    fn no_request_reaches_outside_the_window() {
        let pool = Pool::new(SharedFile::create().unwrap().into(), Locality::alone()).unwrap();
        let (mut memory, mut random, mut served) =
            (vec![0u8; 3000], fastrand::Rng::with_seed(13), 0);
        let address = memory[1000..].as_mut_ptr().expose_provenance();
        let exposure = Exposure {
            number: 1,
            control: Control::new(pool.allocate(Control::len(1), 128).unwrap().1),
            memory: Some(Extent { address, len: 1000, place: PoolOffset::PRIVATE }),
            blocks: Vec::new(),
            book: Mutex::default(),
        };
        let or = AccumulateOp {
            element: Element { class: Class::Unsigned, size: 2 },
            function: Function::Or,
        };
        for _ in 0..50_000 {
            let start = address as isize + random.isize(-50..1050);
            let runs = [Run {
                start,
                block: random.usize(..9),
                count: random.usize(..9),
                stride: random.isize(-30..30),
            }];
            let (verb, data) = (
                [Verb::Put, Verb::Accumulate(or)][random.usize(..2)],
                Bytes::of(&[1u8; 64][..runs[0].size()]),
            );
            let (mut request, _) = Request::Access {
                key: Key::default(),
                verb,
                fetches: random.bool(),
                runs: &runs,
                data,
            }
            .encode(1, 1);
            // The kind stays, since a change of the control block is a peer's right.
            let at = random.usize(35..request.len() + 20);
            request.get_mut(at).into_iter().for_each(|byte| *byte = random.u8(..));
            request.resize(request.len() + data.len(), 1);
            let mut rest = &request[..];
            let outcome = Head::split_off(&mut rest)
                .and_then(|head| exposure.serve((&pool, kernel), head, rest, &mut Vec::new()));
            served += usize::from(outcome.is_some());
        }
        assert!((1000..40_000).contains(&served) && memory[1000..2000].contains(&1));
        assert!(memory[..1000].iter().chain(&memory[2000..]).all(|&byte| byte == 0));
    }
}
