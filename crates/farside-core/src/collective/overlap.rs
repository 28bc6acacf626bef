//! Handles a `dest` that overlaps `source`, in the calls where each member writes its peers'
//! `dest`.
//!
//! A member with separate arrays writes at once, without waiting for its peers to arrive. A member
//! whose arrays overlap copies its `source`, and writes only after a barrier. In a team, that
//! barrier is the one that normally ends the call. It carries a word of flags that tells all
//! members whether a second barrier must follow, so calls with no overlap take no extra round.

use super::Group;
use super::group::ActiveSet;
use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::team::tag::Tag;

/// Where one member's `source` lies relative to its `dest`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SourcePosition {
    /// Outside its `dest`.
    Disjoint,
    /// It is the member's own part of `dest`, which no peer writes.
    OwnPart,
    /// Where a write to `dest` would change it.
    Overlapping,
}

/// The flags that the barrier combines. They say that some member has written already, that some
/// member has deferred its writes, and that some member has a `source` which an early write would
/// change.
const WROTE: u64 = 1;
const DEFERRED: u64 = 2;
const OVERLAPS: u64 = 4;

/// Runs `write`, which fills this member's part of every `dest`, as soon as that is safe. Returns
/// once all members have written. If `source` is [`SourcePosition::Overlapping`], `write` must read
/// from a copy.
#[inline(always)]
pub fn scatter(group: Group, tag: Tag, source: SourcePosition, write: impl Fn()) -> Result<()> {
    let team = match group {
        Group::Team(team) | Group::Strict(team) => team,
        Group::Set(set) => return scatter_in_set(set, tag, source, write),
    };
    let mine = match source {
        SourcePosition::Disjoint => {
            write();
            WROTE
        }
        // Defer the write even so. If every member's `source` is the start of `dest`, that is rank
        // 0's own part, but rank 0's write would overwrite its peers' sources.
        SourcePosition::OwnPart => DEFERRED,
        SourcePosition::Overlapping => DEFERRED | OVERLAPS,
    };
    let [all] = team.combine(tag, [mine], |[left], [right]| [left | right])?;
    if all == WROTE {
        return Ok(());
    } else if all & (WROTE | OVERLAPS) == WROTE | OVERLAPS {
        return Err(Error::Overlap("on some PEs, but not on all"));
    } else if mine != WROTE {
        write();
    }
    team.sync(tag)
}

/// An active set's barrier carries no data. So only the members whose arrays overlap can check that
/// all the others' arrays do too.
#[inline(always)]
fn scatter_in_set(
    set: &ActiveSet,
    tag: Tag,
    source: SourcePosition,
    write: impl Fn(),
) -> Result<()> {
    if source == SourcePosition::Overlapping {
        set.while_all_marked(
            &write,
            "on this PE, in a part that another PE of the active set writes",
        )
    } else {
        write();
        Group::Set(set).sync(tag)
    }
}

/// How many bytes a collect can write to `dest` before it reaches `source`. If the collect's total
/// length exceeds this value on any member, all members copy their sources first.
#[inline]
pub(super) fn bytes_before(dest: Bytes<Write>, source: Bytes<Read>) -> u64 {
    if dest.overlaps(source) {
        source.start().addr().saturating_sub(dest.start().addr()) as u64
    } else {
        u64::MAX
    }
}
