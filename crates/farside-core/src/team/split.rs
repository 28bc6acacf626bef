//! Splitting teams, and destroying them.
//!
//! Invariant: a team's sync slots are cleared for reuse only after every member has stopped reading them.

use super::rounds::{self, Member};
use super::slot_table::Slot;
use super::tag::{Kind, Tag};
use super::{BLOCKING, NONBLOCKING, Team};
use crate::error::{Error, Result};
use crate::kernel::hash::digest;
use crate::pe::PeSet;
use std::sync::atomic::Ordering::Relaxed;

impl Team {
    /// Makes another team of the same members.
    pub fn duplicate(&self) -> Result<Team> {
        Ok(self.split([-2, 0, 0], Some(&self.pe_set))?.expect("this PE is a member"))
    }

    /// Makes a team of the ranks `start + i * stride`. Other members get `None`.
    pub fn split_strided(&self, start: isize, stride: isize, size: isize) -> Result<Option<Team>> {
        let bad = Error::BadSubset { start, stride, size, of: self.pe_set.size() };
        let pe_set = self.pe_set.subset(start, stride, size).ok_or(bad)?;
        self.split([start, stride, size], Some(&pe_set))
    }

    /// Makes a team of the members with these distinct `ranks`, in that order. Each of them gives the same ranks. A member that is
    /// to be in no team gives none.
    pub fn split_listed(&self, ranks: &[usize]) -> Result<Option<Team>> {
        let pes: Vec<_> = ranks.iter().map(|&rank| self.pe_set.pe(rank)).collect();
        self.split([-3, 0, 0], (!pes.is_empty()).then(|| PeSet::listed(&pes)).as_ref())
    }

    /// Lays the ranks out in rows of `width`, and makes this member's row and its column.
    pub fn split_2d(&self, width: isize) -> Result<[Team; 2]> {
        let (size, rank) = (self.pe_set.size() as isize, self.rank as isize);
        if width < 1 {
            return Err(Error::BadSubset { start: 0, stride: 1, size: width, of: size as usize });
        }
        let width = width.min(size);
        let (x, row_start) = (rank % width, rank / width * width);
        let line = |axis, start, stride, len| {
            let pe_set = self.pe_set.subset(start, stride, len).expect("a line is inside its grid");
            Ok(self.split([-1, axis, width], Some(&pe_set))?.expect("a PE is on its own line"))
        };
        let row = line(0, row_start, 1, width.min(size - row_start))?;
        match line(1, x, width, (size - x + width - 1) / width) {
            Ok(column) => Ok([row, column]),
            Err(error) => {
                row.abandon();
                Err(error)
            }
        }
    }

    /// All members call it with the same `arguments`, and with sets of PEs that are equal or disjoint.
    fn split(&self, arguments: [isize; 3], pe_set: Option<&PeSet>) -> Result<Option<Team>> {
        match self.try_split(arguments, pe_set) {
            // That was a barrier, so the teams that these members have retired are now free.
            Err(Error::TooManyTeams) => self.try_split(arguments, pe_set),
            outcome => outcome,
        }
    }

    fn try_split(&self, arguments: [isize; 3], pe_set: Option<&PeSet>) -> Result<Option<Team>> {
        let rank = pe_set.and_then(|pe_set| pe_set.rank_of(self.pe_set.pe(self.rank)));
        let slot = rank.and_then(|_| self.team_slots.table().take_slot());
        // No member starts the split after the next before all have finished this one.
        let number = self.splits.fetch_add(1, Relaxed);
        let published = |rank| &self.sync_slots(rank).split_slots[number as usize % 2];
        published(self.rank).store(slot.map_or(0, u64::from), Relaxed);
        let (tag, is_exhausted) =
            (Tag::new(Kind::Split, digest(arguments) as usize), rank.is_some() && slot.is_none());
        if self.extremes(tag, is_exhausted.into())? != [0, 0] {
            if let Some(slot) = slot {
                self.team_slots.table().free_slot(slot);
            }
            return Err(Error::TooManyTeams);
        }
        let Some(pe_set) = pe_set else { return Ok(None) };
        let slot_of = |rank| {
            published(self.pe_set.rank_of(pe_set.pe(rank)).expect("it is a subset")).load(Relaxed)
                as Slot
        };
        Ok(rank.map(|rank| {
            Self::new(
                &self.runtime,
                self.team_slots.table(),
                pe_set.clone(),
                rank,
                digest((self.name, number)),
                slot_of,
            )
        }))
    }

    /// Destroys a team that came from a split, after its nonblocking calls. All members call it.
    pub fn destroy(self) -> Result<()> {
        let started = self.sequence.get().map_or(0, |sequence| sequence.started());
        match self.extremes(Kind::Destroy, started as usize)? {
            [_, 0] => {}
            // How they ended shows in their requests.
            [least, most] if least == most => _ = self.sequence().request(started - 1).wait(),
            [least, most] => return Err(Error::UnequalStarts { least, most }),
        }
        if self.spans_nodes() {
            return self.sync(Kind::Destroy).map(|()| self.retire());
        }
        rounds::leave(&self)?;
        self.abandon();
        Ok(())
    }

    /// Gives up a team that came from a split, without waiting. Its slot is reused once all members have done so.
    pub fn retire(self) {
        self.close_sequences();
        self.team_slots.pair(self.rank)[NONBLOCKING].retire();
        rounds::retire(&self);
        self.team_slots.table().retire_slot(self.slot, self.pe_set.size());
    }

    /// Destroys a team that came from a split, and that no member is using or will use.
    pub fn abandon(self) {
        self.close_sequences();
        self.team_slots.table().free_slot(self.slot);
    }

    fn close_sequences(&self) {
        if let Some(sequence) = self.sequence.get() {
            sequence.cancel();
        }
        if let Some(network) = self.runtime.network.as_ref().filter(|_| self.spans_nodes()) {
            for which in [BLOCKING, NONBLOCKING] {
                network.close(self.sequence_id(which), true);
            }
        }
    }
}
