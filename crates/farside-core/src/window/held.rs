//! The transfers that `--reorder` holds back until a flush. Their buffers are read and filled only
//! then.

use super::transfer::{Addressing, Transfer};
use crate::kernel::accumulate::Opcode;
use crate::kernel::bytes::Bytes;
use crate::kernel::layout::Buffer;
use std::mem::MaybeUninit;

/// The longest put that stays held back after a local flush, which has to copy its source.
const MAX_COPIED: usize = 32 << 10;

pub struct HeldTransfer {
    pub transfer: Transfer<'static>,
    pub addressing: Addressing,
    /// The copy that has replaced the program's source buffer.
    pub copy: Option<Box<[MaybeUninit<u8>]>>,
}

impl HeldTransfer {
    /// If this is a short put, copies its source so that the program may reuse that buffer. Returns
    /// whether the transfer is now independent of the program's buffers.
    pub fn copy_source(&mut self) -> bool {
        if let Transfer { opcode: Opcode::Put, source: Some(source), result: None, .. } =
            &mut self.transfer
            && self.copy.is_none()
            && source.size() <= MAX_COPIED
        {
            let copy = self.copy.insert(source.pack(source.size()));
            // SAFETY: `pack` has written every byte, and the copy lives as long as the transfer.
            *source = Buffer::whole(unsafe { Bytes::of_filled(copy).unbound() });
        }
        self.copy.is_some()
    }
}

/// Puts transfers in a random order, except that accumulates keep their order, as MPI requires.
pub fn shuffled(transfers: Vec<HeldTransfer>, random: &mut fastrand::Rng) -> Vec<HeldTransfer> {
    let (mut all, unordered): (Vec<_>, Vec<_>) = transfers
        .into_iter()
        .partition(|held| matches!(held.transfer.opcode, Opcode::Accumulate(_)));
    unordered.into_iter().for_each(|held| all.insert(random.usize(..=all.len()), held));
    all
}
