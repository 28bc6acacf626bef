//! Sync slots: a ring of entries, numbered by round, that one member of a team publishes and the
//! other members read.
//!
//! Invariant: once a cell holds a round's number, its tag and its words belong to that round, until the
//! owner publishes the round that is `RING_LEN` later. The users of the slots see to it that every member has read a
//! cell before then. Rounds count from 1.

use super::counters::COUNTERS;
use super::tag::Tag;
use crate::error::Error;
use crate::kernel::bytes::prefetch;
use crate::pe::Pe;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::*;

/// The number of data words in one entry.
pub const WORDS: usize = if cfg!(loom) { 1 } else { 14 };
/// The number of cells. Round `r` reuses the cell of round `r - RING_LEN`.
pub const RING_LEN: u64 = if cfg!(loom) { 5 } else { 64 };

/// A value of `closed`: the owner has found that members are in different calls, or has abandoned a
/// call half way.
const BROKEN: u64 = 1;
/// A value of `closed`: the owner has left the team.
const RETIRED: u64 = 2;

/// Holds one entry. The first six words share a cache line with `round`, so a reader gets them with
/// no further miss.
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(128))]
pub struct SyncCell {
    round: AtomicU64,
    tag: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl SyncCell {
    /// Whether the cell holds the entry of `round`.
    #[inline(always)]
    pub fn holds(&self, round: u64) -> bool {
        self.round.load(Acquire) == round // Pairs with the store in `publish`.
    }

    /// The tag of the entry in the cell.
    #[inline(always)]
    pub fn tag(&self) -> Tag {
        Tag(self.tag.load(Relaxed))
    }

    /// Fills `words` from the entry in the cell.
    #[inline(always)]
    pub fn read(&self, words: &mut [u64]) {
        words.iter_mut().zip(&self.words).for_each(|(word, from)| *word = from.load(Relaxed));
    }

    /// Stores the words of the next entry, before the owner publishes it.
    #[inline(always)]
    pub fn write(&self, words: &[u64]) {
        self.words.iter().zip(words).for_each(|(to, &word)| to.store(word, Relaxed));
    }

    /// Prefetches the cell, ahead of publishing in it.
    #[inline(always)]
    pub fn prepare(&self) {
        prefetch(self);
    }
}

/// One member's shared state for a team's blocking calls, or for its nonblocking calls. The initial state is all zeros.
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct SyncSlots {
    ring: [SyncCell; RING_LEN as usize],
    /// 0 while the owner may still publish, and then `BROKEN` or `RETIRED`.
    closed: AtomicU64,
    /// The number of members that will not access these slots again.
    members_left: AtomicU64,
    /// The index in the slot table that the owner has chosen for the new team of a split. Successive splits
    /// alternate between the two words.
    pub(super) split_slots: [AtomicU64; 2],
    /// The counters of the last barrier before the team is destroyed. That barrier cannot use the ring, because
    /// a member that leaves it clears its ring while peers could still be reading that.
    pub(super) exit_counters: [AtomicU64; COUNTERS],
}

impl SyncSlots {
    /// The cell of a round.
    #[inline(always)]
    pub fn cell(&self, round: u64) -> &SyncCell {
        &self.ring[(round % RING_LEN) as usize]
    }

    /// Reads every cell, so that its pages are mapped.
    pub fn touch(&self) {
        self.ring.iter().for_each(|cell| _ = std::hint::black_box(cell.holds(0)));
    }

    /// Publishes the entry of `round`. A peer that sees the entry also sees this thread's earlier
    /// writes.
    #[inline(always)]
    pub fn publish(&self, round: u64, tag: Tag, words: &[u64]) {
        let cell = self.cell(round);
        cell.write(words);
        cell.tag.store(tag.0, Relaxed);
        cell.round.store(round, Release); // Pairs with the load in `holds`.
    }

    /// Whether the owner has stopped publishing. If so, all its earlier entries are visible.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire) != 0 // Pairs with the stores below.
    }

    /// Closes the slots, so that members that wait for the owner get an error instead of hanging.
    pub fn close_broken(&self) {
        self.closed.store(BROKEN, Release);
    }

    /// Closes the slots, because the owner has left the team.
    pub fn retire(&self) {
        self.closed.store(RETIRED, Release);
    }

    /// Records that one more member will not access these slots again.
    pub fn mark_left(&self) {
        self.members_left.fetch_add(1, Release); // Pairs with the load in `have_all_left`.
    }

    /// Whether all `size` members have stopped accessing these slots.
    pub fn have_all_left(&self, size: usize) -> bool {
        self.members_left.load(Acquire) == size as u64
    }

    /// The error for a member in the call `mine` that cannot get a matching entry for `round` from
    /// `peer`, the owner of these slots.
    #[cold]
    pub fn disagreement(&self, peer: Pe, round: u64, mine: Tag) -> Error {
        let cell = self.cell(round);
        match cell.holds(round).then(|| cell.tag()) {
            Some(theirs) if theirs != mine => {
                Error::OutOfStep { mine: mine.to_string(), peer, theirs: theirs.to_string() }
            }
            _ if self.closed.load(Relaxed) == RETIRED => {
                Error::PeerLeft { mine: mine.to_string(), peer }
            }
            _ => Error::TeamBroken(peer),
        }
    }

    /// Resets the slots for another team. No peer may be reading them. The counters are back at zero already.
    pub fn wipe(&self) {
        self.ring.iter().for_each(|cell| cell.round.store(0, Relaxed));
        self.closed.store(0, Relaxed);
        self.members_left.store(0, Relaxed);
    }
}
