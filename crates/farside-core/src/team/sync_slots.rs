//! A board: the ring of numbered posts that one member of a team writes and the others read.
//!
//! Invariant: once a cell holds a round's number, its tag and its words are that round's.

use super::counters::COUNTERS;
use super::tag::Tag;
use crate::error::Error;
use crate::kernel::bytes::prefetch;
use crate::pe::Pe;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::*;

/// The words that one post carries.
pub const WORDS: usize = if cfg!(loom) { 1 } else { 14 };
/// Round `r` takes the cell of round `r - RING`.
pub const RING: u64 = if cfg!(loom) { 5 } else { 64 };

/// The owner has found the team out of step, or has given up a call half way.
const BROKEN: u64 = 1;
/// The owner has given the team up.
const RETIRED: u64 = 2;

/// Up to six words share a cache line with the round, and arrive with it.
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(128))]
pub struct Cell {
    round: AtomicU64,
    tag: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl Cell {
    /// Whether it holds the post of `round`.
    #[inline(always)]
    pub fn holds(&self, round: u64) -> bool {
        self.round.load(Acquire) == round // Pairs with the store in `post`.
    }

    /// The tag of the post that it holds.
    #[inline(always)]
    pub fn tag(&self) -> Tag {
        Tag(self.tag.load(Relaxed))
    }

    /// Fills `words` from the post that it holds.
    #[inline(always)]
    pub fn read(&self, words: &mut [u64]) {
        words.iter_mut().zip(&self.words).for_each(|(word, from)| *word = from.load(Relaxed));
    }

    /// Sets the words of the next post, which its owner has yet to make.
    #[inline(always)]
    pub fn write(&self, words: &[u64]) {
        self.words.iter().zip(words).for_each(|(to, &word)| to.store(word, Relaxed));
    }

    /// Starts to fetch it for a post.
    #[inline(always)]
    pub fn prepare(&self) {
        prefetch(self);
    }
}

/// One member's shared state for one sequence of calls. All zeros is a new one.
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct SyncSlots {
    ring: [Cell; RING as usize],
    /// Not 0 once the owner will post no more.
    closed: AtomicU64,
    /// The members that have retired.
    retired: AtomicU64,
    /// The slot that the owner brings to a split, for two splits in turn.
    pub(super) slots: [AtomicU64; 2],
    pub(super) farewell: [AtomicU64; COUNTERS],
}

impl SyncSlots {
    /// The cell of a round.
    #[inline(always)]
    pub fn cell(&self, round: u64) -> &Cell {
        &self.ring[(round % RING) as usize]
    }

    /// Reads every cell, so that its pages are mapped.
    pub fn touch(&self) {
        self.ring.iter().for_each(|cell| _ = std::hint::black_box(cell.holds(0)));
    }

    /// Posts, after everything that this thread has written.
    #[inline(always)]
    pub fn post(&self, round: u64, tag: Tag, words: &[u64]) {
        let cell = self.cell(round);
        cell.write(words);
        cell.tag.store(tag.0, Relaxed);
        cell.round.store(round, Release); // Pairs with the load in `holds`.
    }

    /// Whether the owner will post no more. Its posts so far are then visible.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire) != 0 // Pairs with the stores below.
    }

    /// Closes it, so that members that wait for the owner get an error instead of a hang.
    pub fn break_off(&self) {
        self.closed.store(BROKEN, Release);
    }

    /// Closes it, because the owner has given the team up.
    pub fn retire(&self) {
        self.closed.store(RETIRED, Release);
    }

    /// Says that a member will not touch it again.
    pub fn desert(&self) {
        self.retired.fetch_add(1, Release); // Pairs with the load in `is_deserted`.
    }

    /// Whether all `size` members have deserted it.
    pub fn is_deserted(&self, size: usize) -> bool {
        self.retired.load(Acquire) == size as u64
    }

    /// Why a member in the call `mine` cannot have the post of `round` from `peer`, the owner.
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

    /// Readies it for another team. No peer may be reading it.
    pub fn wipe(&self) {
        self.ring.iter().for_each(|cell| cell.round.store(0, Relaxed));
        self.closed.store(0, Relaxed);
        self.retired.store(0, Relaxed);
    }
}
