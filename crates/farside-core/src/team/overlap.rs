//! How a call sequence runs a call whose `dest` overlaps its `source`.
//!
//! A schedule accesses a member's buffers only between that member's first step and its last. So a
//! member can rearrange its own buffers before the first step or after the last, without telling
//! its peers.

use super::call::{Operands, Strides};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Scratch, Write};
use crate::memory::symmetric::Span;
use crate::schedule::CollectiveOp;

/// What one member does about an overlap.
pub enum Overlap {
    /// The member sends from a private, contiguous copy of its `source`.
    Copied(Scratch),
    /// The member has moved its `source` to its `dest`, and reduces in place. Both arrays are
    /// symmetric, so every member makes the same choice.
    InPlace,
    /// The member is the root of a broadcast, and fills its own `dest` last, once no peer is
    /// reading its `source`.
    RootLast,
}

impl Overlap {
    /// If the buffers of member `rank` overlap in a way that matters to the call, prepares them and
    /// returns how the overlap is handled. `size` is the team's size.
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
            (CollectiveOp::Broadcast { root, .. }, _) => {
                (is_shifted && root == rank).then_some(Self::RootLast)
            }
            (CollectiveOp::Reduce { .. }, _) if is_shifted => {
                dest.copy_from(source);
                Some(Self::InPlace)
            }
            (CollectiveOp::Fcollect { len }, _)
                if dest.part(rank * len, len).start() == source.start() =>
            {
                None
            }
            (CollectiveOp::Alltoall { len }, Some(spacing)) => {
                if spacing.overlaps(dest, source) {
                    Some(Self::Copied(spacing.pack(source, len / spacing.element * size)?))
                } else {
                    None
                }
            }
            (CollectiveOp::Fcollect { .. } | CollectiveOp::Alltoall { .. }, _) => {
                Some(Self::Copied(Scratch::copy_of(source)))
            }
            // A collect's schedule copies `source` away before it writes `dest`.
            (
                CollectiveOp::Sync | CollectiveOp::Reduce { .. } | CollectiveOp::Collect { .. },
                _,
            ) => None,
        })
    }

    /// Calls `run` with the operands that the schedule is to work on.
    pub fn apply<T>(&mut self, operands: &Operands, run: impl FnOnce(&Operands) -> T) -> T {
        match self {
            Self::Copied(copy) => {
                let spacing = operands.spacing.map(|spacing| Strides { source: 1, ..spacing });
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

    /// Completes the handling of the overlap, after the call's last step.
    pub fn finish(self, operands: &Operands) {
        if let (Self::RootLast, Some(dest)) = (self, operands.dest) {
            dest.local().copy_from(operands.source.local());
        }
    }
}
