//! Teams: membership and splits. Their collectives are in `collective`.

use crate::context::Context;
use crate::error::{InRoutine, Result};
use crate::inspect;
use crate::staging::Staging;
use farside_core::api::{self, Engine, Kind, Member};
use std::cell::Cell;
use std::fmt;
use std::mem::ManuallyDrop;

enum Core<'j> {
    Predefined(&'j api::Team),
    Split(ManuallyDrop<Box<api::Team>>),
}

/// A group of PEs that this PE belongs to, numbered by rank from 0.
///
/// Only one thread at a time may make a team's collective calls, so a team is `Send` but not
/// `Sync`. Threads that run collectives concurrently each need their own team, from a split.
///
/// Dropping a team does not wait for the other members. A member that goes on using the team gets
/// an error.
///
/// ```
/// # farside::run(|job| {
/// if let Some(even) = job.world().split_strided(0, 2, job.pes().div_ceil(2))? {
///     assert_eq!(even.rank(), job.pe() / 2);
///     even.barrier()?;
/// }
/// # farside::Result::<()>::Ok(()) }).unwrap();
/// ```
pub struct Team<'j> {
    core: Core<'j>,
    engine: &'j Engine,
    /// What the collectives on ordinary slices keep from one call to the next.
    pub(crate) staging: Cell<Option<Staging>>,
}

impl<'j> Team<'j> {
    pub(crate) fn predefined(engine: &'j Engine, team: &'j api::Team) -> Self {
        Self { core: Core::Predefined(team), engine, staging: None.into() }
    }

    pub(crate) fn child(&self, team: api::Team) -> Self {
        Self {
            core: Core::Split(ManuallyDrop::new(Box::new(team))),
            engine: self.engine,
            staging: None.into(),
        }
    }

    #[inline(always)]
    pub(crate) fn core(&self) -> &api::Team {
        match &self.core {
            Core::Predefined(team) => team,
            Core::Split(team) => team,
        }
    }

    /// This PE's rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.core().rank()
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.core().pe_set().size()
    }

    /// The PE that has this rank, or `None` if the rank is out of range.
    pub fn pe_of(&self, rank: usize) -> Option<usize> {
        Some(self.core().pe_set().get(rank)?.0)
    }

    /// The rank of `pe`, if it is a member.
    pub fn rank_of(&self, pe: usize) -> Option<usize> {
        self.core().pe_set().rank_of(farside_core::api::Pe(pe.min(isize::MAX as usize)))
    }

    /// Makes a context that numbers PEs by this team's ranks.
    ///
    /// # Errors
    /// If the transport cannot create another context. No current transport has such a limit.
    pub fn context(&self) -> Result<Context<'j>> {
        Ok(Context::new(self.engine, self.core().pe_set(), self.engine.runtime.new_shared_stream()))
    }

    /// Makes a team of the `size` members of ranks `start + i * stride`. The others get `None`.
    /// Collective.
    ///
    /// # Errors
    /// If the arguments name a rank twice or a rank that does not exist, or if a PE would be in too
    /// many teams.
    #[track_caller]
    pub fn split_strided(&self, start: usize, stride: isize, size: usize) -> Result<Option<Self>> {
        let _call = inspect::enter("Team::split_strided");
        let team = self.core().split_strided(signed(start), stride, signed(size));
        Ok(team.in_routine("Team::split_strided")?.map(|team| self.child(team)))
    }

    /// Lays the ranks out in rows of `width`, and returns this member's row and its column.
    /// Collective.
    ///
    /// # Errors
    /// If `width` is 0, or a PE would be in too many teams.
    #[track_caller]
    pub fn split_2d(&self, width: usize) -> Result<(Self, Self)> {
        let _call = inspect::enter("Team::split_2d");
        Ok(self
            .core()
            .split_2d(signed(width))
            .in_routine("Team::split_2d")?
            .map(|team| self.child(team))
            .into())
    }

    /// Completes this PE's puts on the default context, and waits for every member. Collective.
    ///
    /// It also completes every other context that is not private. OpenSHMEM does not promise that,
    /// so `--check` and `--reorder` expect a quiet on such a context before the barrier.
    ///
    /// # Errors
    /// If a member is in another collective call.
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        let _call = inspect::enter_with_signature("Team::barrier", "barrier");
        self.core().barrier().in_routine("Team::barrier")
    }

    /// Waits for every member. Unlike a barrier, it need not complete any put. Collective.
    ///
    /// # Errors
    /// If a member is in another collective call.
    #[inline]
    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        let _call = inspect::enter("Team::sync");
        self.core().sync(Kind::Barrier).in_routine("Team::sync")
    }
}

/// Converts to `isize`, saturating, so that a number that is too large stays out of range.
pub fn signed(number: usize) -> isize {
    number.try_into().unwrap_or(isize::MAX)
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        if let Core::Split(team) = &mut self.core {
            // SAFETY: the team is not used again.
            unsafe { ManuallyDrop::take(team) }.retire();
        }
    }
}

impl fmt::Debug for Team<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
