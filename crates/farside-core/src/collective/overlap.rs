//! The calls in which each member writes its peers' `dest`, when that may overlap their `source`.
//!
//! A member with separate arrays writes at once, and does not wait for its peers to arrive. A member whose
//! arrays overlap copies its `source`, and writes only after a barrier. In a team that barrier is the call's
//! usual one, and carries a word that tells all members whether a second must follow. So calls with no
//! overlap take no further round.

use super::Group;
use super::group::ActiveSet;
use crate::error::{Error, Result};
use crate::team::tag::Tag;

/// Where one member's `source` lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// Outside its `dest`.
    Apart,
    /// It is the member's own part of `dest`, which no peer writes.
    OwnPart,
    /// Where a write to `dest` would change it.
    Overlapping,
}

/// The bits of the word that the barrier carries. Some member has written at once, has put its writes off,
/// or has a `source` that an early write would change.
const WROTE: u64 = 1;
const WAITS: u64 = 2;
const OVERLAPS: u64 = 4;

/// Runs `write`, which fills this member's part of every `dest`, at a time when that is safe, and returns once
/// all members have. If `source` is [`Source::Overlapping`], `write` reads from a copy.
#[inline(always)]
pub fn scatter(group: Group, tag: Tag, source: Source, write: impl Fn()) -> Result<()> {
    let team = match group {
        Group::Team(team) | Group::Strict(team) => team,
        Group::Set(set) => return scatter_in_set(set, tag, source, write),
    };
    let mine = match source {
        Source::Apart => {
            write();
            WROTE
        }
        // In an fcollect from the start of `dest`, rank 0 is such a member, and its peers' sources are at risk.
        Source::OwnPart => WAITS,
        Source::Overlapping => WAITS | OVERLAPS,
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

/// An active set's barrier carries nothing, so only the members whose arrays overlap can look for the others.
#[inline(always)]
fn scatter_in_set(set: &ActiveSet, tag: Tag, source: Source, write: impl Fn()) -> Result<()> {
    if source == Source::Overlapping {
        set.while_all_marked(
            &write,
            "on this PE, in a part that another PE of the active set writes",
        )
    } else {
        write();
        Group::Set(set).sync(tag)
    }
}
