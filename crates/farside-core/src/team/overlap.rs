//! How a sequence runs a call whose `dest` overlaps its `source`.
//!
//! A schedule touches a member's buffers only between that member's first step and its last. So a member
//! can prepare its own buffers before the first step, or finish them after the last, and no peer need know.

use super::call::{Operands, Spacing};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Scratch, Write};
use crate::memory::symmetric::Span;
use crate::schedule::Call;

/// What one member does about an overlap.
pub enum Overlap {
    /// It sends from a private copy of its `source`, which has no gaps.
    Copied(Scratch),
    /// It has moved its `source` to its `dest`, and reduces in place. Both arrays are symmetric, so every
    /// member does.
    InPlace,
    /// It is the root of a broadcast, and fills its own `dest` once no peer reads its `source`.
    RootLast,
}

impl Overlap {
    /// Prepares the buffers of the member of `rank` among `size`, if the call needs that.
    #[inline(always)]
    pub fn prepare(operands: &Operands, rank: usize, size: usize) -> Result<Option<Self>> {
        match operands.dest.map(Span::local) {
            Some(dest) if dest.overlaps(operands.source.local()) => {
                Self::choose(operands, dest, rank, size)
            }
            _ => Ok(None),
        }
    }

    #[inline(never)]
    fn choose(
        operands: &Operands,
        dest: Bytes<Write>,
        rank: usize,
        size: usize,
    ) -> Result<Option<Self>> {
        let source = operands.source.local();
        let is_shifted = dest.start() != source.start();
        Ok(match (operands.call, operands.spacing) {
            (Call::Broadcast { root, .. }, _) => {
                (is_shifted && root == rank).then_some(Self::RootLast)
            }
            (Call::Reduce { .. }, _) if is_shifted => {
                dest.copy_from(source);
                Some(Self::InPlace)
            }
            (Call::Fcollect { len }, _) if dest.part(rank * len, len).start() == source.start() => {
                None
            }
            (Call::Alltoall { len }, Some(spacing)) => match spacing.overlaps(dest, source) {
                true => Some(Self::Copied(spacing.pack(source, len / spacing.element * size)?)),
                false => None,
            },
            (Call::Fcollect { .. } | Call::Alltoall { .. }, _) => {
                Some(Self::Copied(Scratch::copy_of(source)))
            }
            // How much of `dest` a collect fills is known only once it runs: see `bytes_before`.
            (Call::Sync | Call::Reduce { .. } | Call::Collect { .. }, _) => None,
        })
    }

    /// Calls `run` with the operands that the schedule is to work on.
    pub fn apply<T>(&mut self, operands: &Operands, run: impl FnOnce(&Operands) -> T) -> T {
        match self {
            Self::Copied(copy) => {
                let spacing = operands.spacing.map(|spacing| Spacing { source: 1, ..spacing });
                run(&Operands {
                    source: &Span::private(copy.bytes().readable()),
                    spacing,
                    ..*operands
                })
            }
            Self::InPlace => {
                let dest = operands.dest.expect("a reduction has a dest");
                run(&Operands { source: &dest.readable(), ..*operands })
            }
            Self::RootLast => run(&Operands { dest: None, ..*operands }),
        }
    }

    /// Comes after the call's last step.
    pub fn finish(self, operands: &Operands) {
        if let (Self::RootLast, Some(dest)) = (self, operands.dest) {
            dest.local().copy_from(operands.source.local());
        }
    }
}

/// How many bytes a collect can write to `dest` before it reaches `source`. If the total of all members is
/// more than the least such figure, they copy their sources first.
#[inline]
pub fn bytes_before(dest: Bytes<Write>, source: Bytes<Read>) -> u64 {
    match dest.overlaps(source) {
        true => source.start().addr().saturating_sub(dest.start().addr()) as u64,
        false => u64::MAX,
    }
}
