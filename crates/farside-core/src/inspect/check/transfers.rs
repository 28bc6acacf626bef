//! Checking the incomplete transfers of windows: their buffers must not change, and two transfers
//! of one window context must not conflict. No peer takes part, so this works across nodes too.

use super::pending_buffers::{PendingBuffer, verify_all};
use crate::inspect::Inspector;
use crate::kernel::accumulate::Opcode;
use crate::kernel::bytes::{Read, Write};
use crate::kernel::layout::Buffer;
use crate::site::Site;
use std::ops::Range;

/// The most transfers of one window context that are checked, or that `--reorder` holds back. With
/// one limit for both, the checker has forgotten a get's buffer before an early delivery fills it.
pub const MAX_TRANSFERS: usize = 256;

/// A transfer's source and result.
type Buffers<'a> = (&'a Option<Buffer<'static, Read>>, &'a Option<Buffer<'static, Write>>);

pub struct IncompleteTransfer {
    rank: usize,
    opcode: Opcode,
    /// The target's addresses that it touches, or `None` if they have gaps.
    bytes: Option<Range<isize>>,
    site: &'static Site,
    /// Empty after a local flush.
    buffers: Vec<PendingBuffer>,
}

impl Inspector {
    /// Checks the current call's transfer against its context's `incomplete` ones. If `buffers` are
    /// given, the transfer joins that list, and they must stay valid until it leaves the list.
    pub(crate) fn check_transfer(
        &self,
        incomplete: &mut Vec<IncompleteTransfer>,
        (rank, opcode, bytes): (usize, Opcode, Option<Range<isize>>),
        buffers: Option<Buffers>,
    ) {
        let Some(checker) = &self.checker else { return };
        for earlier in incomplete.iter().filter(|earlier| earlier.rank == rank) {
            let Some((first, second)) = earlier.bytes.as_ref().zip(bytes.as_ref()) else {
                continue;
            };
            let common = first.end.min(second.end).saturating_sub(first.start.max(second.start));
            let both = |test: fn(Opcode) -> bool| test(earlier.opcode) && test(opcode);
            let both_read = both(|opcode| opcode.operand(1) == 0);
            if common > 0 && !both_read && !both(|opcode| matches!(opcode, Opcode::Accumulate(_))) {
                checker.fail(format_args!(
                    "race on {common} bytes of rank {rank}'s window\n  {} touches them too, and is \
                     not complete. Cure: a flush or a fence between the two.",
                    earlier.site
                ));
            }
        }
        let Some((source, result)) = buffers else { return };
        let cure = "a flush, which may be local,";
        let source = source.clone().map(|source| PendingBuffer::new(source, true, cure));
        let result = result.as_ref().map(|dest| PendingBuffer::new(dest.readable(), false, cure));
        let buffers = source.into_iter().chain(result).collect();
        let site = Site::current_or_unknown();
        incomplete.push(IncompleteTransfer { rank, opcode, bytes, site, buffers });
        if incomplete.len() > MAX_TRANSFERS {
            checker.fail_on_error(verify_all(incomplete.remove(0).buffers, 0));
        }
    }

    /// Notes a flush of the transfers to one rank, or to all, and verifies their buffers. A flush
    /// that `is_local` completes only the transfers that fetch.
    pub(crate) fn check_flush(
        &self,
        incomplete: &mut Vec<IncompleteTransfer>,
        rank: Option<usize>,
        is_local: bool,
    ) {
        let mut freed = Vec::new();
        incomplete.retain_mut(|transfer| {
            if rank.is_some_and(|rank| rank != transfer.rank) {
                return true;
            }
            let fetches = transfer.buffers.iter().any(|buffer| !buffer.is_source);
            freed.append(&mut transfer.buffers);
            is_local && !fetches
        });
        verify_all(freed, 0).unwrap_or_else(|race| self.report_mistake(race));
    }
}
