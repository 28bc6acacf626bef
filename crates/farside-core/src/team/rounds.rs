//! Barriers and small collectives, as numbered posts on each member's board.
//!
//! A member writes only its own board, and in every round it posts a tag and a few words there.
//!
//! Invariants:
//! - A member that has posted round `r` has finished reading all earlier rounds.
//! - `settled` is a round that every member is known to have posted.
//! - Round `r` takes the cell of round `r - RING`, and is posted only if that is below `settled`.
//!
//! An exchange settles its first round. A broadcast waits for the root alone and settles nothing, so
//! it runs a barrier first when it would leave no room for one.

use super::butterfly::{levels, sources};
use super::counters::{self, COUNTERS};
use super::tag::{Kind, Tag};
use crate::error::{Error, Result};
use crate::limits::MAX_PES;
use crate::pe::Shape;
use crate::sys::atomic::{AtomicU64, Ordering::*};
use crate::sys::waiter::{Awaited, Wait};

/// The words that one post carries.
pub const WORDS: usize = if cfg!(loom) { 1 } else { 14 };
const RING: u64 = if cfg!(loom) { 5 } else { 32 };
const _: () = assert!(cfg!(loom) || RING > 2 * levels(MAX_PES) as u64);

/// The contents of a post, aligned for any element.
#[derive(Clone, Copy, Default)]
#[repr(align(16))]
pub struct Payload(pub [u64; WORDS]);

/// Up to six words share a cache line with the round, and arrive with it.
#[derive(Default)]
#[repr(C, align(128))]
struct Cell {
    round: AtomicU64,
    tag: AtomicU64,
    words: [AtomicU64; WORDS],
}

/// One member's shared state for one team. All zeros is a new one.
#[derive(Default)]
#[repr(C)]
pub struct Board {
    ring: [Cell; RING as usize],
    /// Set once the owner has found the team out of step. It then posts no more.
    broken: AtomicU64,
    farewell: [AtomicU64; COUNTERS],
}

impl Board {
    #[inline(always)]
    fn cell(&self, round: u64) -> &Cell {
        &self.ring[(round % RING) as usize]
    }

    /// Readies it for another team. No peer may be reading it.
    pub fn wipe(&self) {
        self.ring.iter().for_each(|cell| cell.round.store(0, Relaxed));
        self.broken.store(0, Relaxed);
    }
}

/// One member's private state for one team. Its threads take turns, so relaxed accesses do.
#[derive(Default)]
pub struct Progress {
    posted: std::sync::atomic::AtomicU64,
    settled: std::sync::atomic::AtomicU64,
}

/// One member's side of a team. The models supply their own.
pub trait Member {
    /// The team's PEs.
    fn shape(&self) -> Shape;
    /// This member's rank.
    fn rank(&self) -> usize;
    /// The board of a member.
    fn board(&self, rank: usize) -> &Board;
    /// This member's progress.
    fn progress(&self) -> &Progress;
    /// This PE's waiter.
    fn waiter(&self) -> &impl Wait;
}

/// Returns once every member has entered.
#[inline]
pub fn barrier(member: &impl Member, tag: Tag) -> Result<()> {
    exchange(member, tag, &mut Payload::default(), 0, |_, _| {}, |_| {}).map(drop)
}

/// A barrier that also combines the first `words` of every member's `value`, in rank order, and
/// leaves the total there. `fold` adds its right to its left. `earlier` is given partial totals that
/// together cover the lower ranks. Returns the round in which the members' own values are posted.
#[inline]
pub fn exchange(
    member: &impl Member,
    tag: Tag,
    value: &mut Payload,
    words: usize,
    mut fold: impl FnMut(&mut Payload, &Payload),
    mut earlier: impl FnMut(&Payload),
) -> Result<u64> {
    let (size, rank) = (member.shape().size(), member.rank());
    let first = member.progress().posted.load(Relaxed) + 1;
    for level in 0..levels(size) {
        let round = post(member, tag, &value.0[..words])?;
        let own = *value;
        let mut theirs = Payload::default();
        for (index, source) in sources(size, rank, level).enumerate() {
            if source != rank {
                read(member, source, round, tag, &mut theirs.0[..words])?;
            }
            let part = if source == rank { &own } else { &theirs };
            if source < rank {
                earlier(part);
            }
            if index == 0 { *value = *part } else { fold(value, part) }
        }
    }
    member.progress().settled.store(first, Relaxed);
    Ok(first)
}

/// The first word that a member brought to the latest exchange, which returned `round`.
pub fn posted(member: &impl Member, rank: usize, round: u64) -> u64 {
    member.board(rank).cell(round).words[0].load(Relaxed)
}

/// Gives every member the root's `words`. Only the root is waited for.
#[inline]
pub fn broadcast(member: &impl Member, tag: Tag, root: usize, words: &mut [u64]) -> Result<()> {
    let Progress { posted, settled } = member.progress();
    let needed = posted.load(Relaxed) + 1 + levels(member.shape().size()) as u64;
    if needed >= settled.load(Relaxed) + RING {
        barrier(member, tag)?;
    }
    if member.rank() == root {
        post(member, tag, words).map(drop)
    } else {
        read(member, root, post(member, tag, &[])?, tag, words)
    }
}

/// Returns once no member will read this member's board again.
pub fn leave(member: &impl Member) -> Result<()> {
    barrier(member, Kind::Destroy.into())?;
    // That cannot tell whether a peer has finished reading its last round; this can.
    let counter = |rank, k| &member.board(rank).farewell[k];
    counters::barrier(member.shape(), member.rank(), member.waiter(), counter)
}

#[inline(always)]
fn post(member: &impl Member, tag: Tag, words: &[u64]) -> Result<u64> {
    let (board, me) = (member.board(member.rank()), member.shape().pe(member.rank()));
    if board.broken.load(Relaxed) != 0 {
        return Err(Error::TeamBroken(me));
    }
    let round = member.progress().posted.load(Relaxed) + 1;
    member.progress().posted.store(round, Relaxed);
    let cell = board.cell(round);
    cell.words.iter().zip(words).for_each(|(to, &word)| to.store(word, Relaxed));
    cell.tag.store(tag.0, Relaxed);
    cell.round.store(round, Release); // Pairs with the load in `read`.
    member.waiter().ring(Awaited::Peer(me));
    Ok(round)
}

#[inline(always)]
fn read(member: &impl Member, source: usize, round: u64, tag: Tag, words: &mut [u64]) -> Result<()> {
    let (board, peer) = (member.board(source), member.shape().pe(source));
    let cell = board.cell(round);
    // The first load pairs with the store in `post`, the second with the one in `give_up`.
    let has_posted = || cell.round.load(Acquire) == round;
    member.waiter().until(Awaited::Peer(peer), || has_posted() || board.broken.load(Acquire) != 0)?;
    if !has_posted() || cell.tag.load(Relaxed) != tag.0 {
        return Err(give_up(member, source, round, tag));
    }
    words.iter_mut().zip(&cell.words).for_each(|(word, from)| *word = from.load(Relaxed));
    Ok(())
}

/// Marks the team broken, so that members who wait for this one get an error instead of a hang.
#[cold]
fn give_up(member: &impl Member, source: usize, round: u64, mine: Tag) -> Error {
    member.board(member.rank()).broken.store(1, Release);
    member.waiter().ring(Awaited::Peer(member.shape().pe(member.rank())));
    let (cell, peer) = (member.board(source).cell(round), member.shape().pe(source));
    if cell.round.load(Acquire) != round {
        return Error::TeamBroken(peer);
    }
    let theirs = Tag(cell.tag.load(Relaxed)).to_string();
    Error::OutOfStep { mine: mine.to_string(), peer, theirs }
}
