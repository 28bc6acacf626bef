//! The transfers of an inspected job that no flush has completed.
//!
//! Reordering holds them until then, and reads and fills their buffers that late. The checker remembers
//! them, to find a buffer that changes too early and a transfer that races with one of them.

use super::transfer::{Buffer, Space, Transfer};
use crate::kernel::accumulate::Opcode;
use crate::kernel::bytes::{Access, Bytes};
use crate::site::Site;
use std::mem::MaybeUninit;
use std::ops::Range;

/// The most transfers that are kept, and the longest put whose source is copied.
pub const MOST: usize = 256;
const COPIED: usize = 32 << 10;

pub struct Issued {
    pub transfer: Transfer<'static>,
    pub space: Space,
    pub is_held: bool,
    /// The target's addresses, if they have no gaps.
    bytes: Option<Range<isize>>,
    site: &'static Site,
    /// What its buffers held, while it owns them and the job is checked.
    digests: Option<[u64; 2]>,
    /// What has taken its source's place.
    copy: Option<Box<[MaybeUninit<u8>]>>,
}

fn digest<A: Access>(buffer: &Option<Buffer<A>>) -> u64 {
    let Some(buffer) = buffer else { return 0 };
    let packed = buffer.pack(buffer.size());
    // SAFETY: `pack` has written every byte.
    unsafe { Bytes::of_filled(&packed) }.digest()
}

/// What has happened to a buffer since it had this digest, if anything has.
fn fate<A: Access>(buffer: &Option<Buffer<A>>, before: u64) -> Option<&'static str> {
    match buffer {
        Some(buffer) if buffer.is_gone() => Some("freed"),
        _ => (digest(buffer) != before).then_some("changed"),
    }
}

impl Issued {
    /// `start` is the address of its displacement, and it touches `len` bytes of its target.
    pub fn new(
        transfer: Transfer<'static>,
        (space, start, len): (Space, isize, usize),
        is_held: bool,
        is_checked: bool,
    ) -> Self {
        let (hull, digests) = (
            transfer.target.hull(),
            is_checked.then(|| [digest(&transfer.source), digest(&transfer.result)]),
        );
        let bytes = transfer
            .target
            .is_contiguous()
            .then(|| start.wrapping_add(hull.start)..start.wrapping_add(hull.start + len as isize));
        Self {
            transfer,
            space,
            is_held,
            bytes,
            site: Site::current_or_unknown(),
            digests,
            copy: None,
        }
    }

    /// Explains the race, if it has one with a `later` transfer.
    pub fn race_with(&self, later: &Self) -> Option<String> {
        let (mine, theirs) = self.bytes.as_ref().zip(later.bytes.as_ref())?;
        let opcodes = (self.transfer.opcode, later.transfer.opcode);
        let is_allowed = matches!(
            opcodes,
            (Opcode::Get, Opcode::Get) | (Opcode::Accumulate(_), Opcode::Accumulate(_))
        );
        let only_reads = |issued: &Self| issued.transfer.opcode.operand(1) == 0;
        let (rank, common) = (
            self.transfer.rank,
            mine.end.min(theirs.end).saturating_sub(mine.start.max(theirs.start)),
        );
        (rank == later.transfer.rank && common > 0 && !is_allowed && !(only_reads(self) && only_reads(later))).then(|| {
            format!("race on {common} bytes of rank {rank}'s window\n  {} touches them too, and is not complete. Cure: a flush or a fence between the two.", self.site)
        })
    }

    /// Gives its buffers back to the program. It fails if they have been changed.
    pub fn verify(&mut self) -> Result<(), String> {
        let Some([source, result]) = self.digests.take() else { return Ok(()) };
        let fates = (fate(&self.transfer.source, source), fate(&self.transfer.result, result));
        let (role, what) = match fates {
            (Some(what), _) => ("source", what),
            (_, Some(what)) => ("destination", what),
            _ => return Ok(()),
        };
        Err(format!(
            "race: the {role} buffer of {} was {what} while that call owned it\n  Cure: a flush, which may be local, before the buffer is used again.",
            self.site
        ))
    }

    /// Lets go of its buffers without completing, if it can.
    pub fn outlives_buffers(&mut self) -> bool {
        let Some(source) = &self.transfer.source else { return false };
        if self.transfer.result.is_some()
            || self.is_held
                && (source.size() > COPIED || !matches!(self.transfer.opcode, Opcode::Put))
        {
            return false;
        }
        if self.is_held && self.copy.is_none() {
            let copy = self.copy.insert(source.pack(source.size()));
            // SAFETY: `pack` has written the copy's bytes, which stay in place for as long as the transfer.
            self.transfer.source = Some(Buffer::whole(unsafe { Bytes::of_filled(copy).unbound() }));
        }
        true
    }
}

/// Puts transfers in a random order, apart from accumulates, which MPI keeps in theirs.
pub fn shuffled(transfers: Vec<Issued>, random: &mut fastrand::Rng) -> Vec<Issued> {
    let (mut all, free): (Vec<_>, Vec<_>) = transfers
        .into_iter()
        .partition(|issued| matches!(issued.transfer.opcode, Opcode::Accumulate(_)));
    free.into_iter().for_each(|issued| all.insert(random.usize(..=all.len()), issued));
    all
}
