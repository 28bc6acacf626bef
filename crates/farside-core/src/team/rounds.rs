//! Barriers and small collectives, as numbered posts on each member's board.
//!
//! A member writes only its own board, and in every round it posts a tag and a few words there.
//!
//! Invariants:
//! - A member that has posted round `r` has finished reading all earlier rounds.
//! - `settled` is a round that every member is known to have posted.
//! - Round `r` takes the cell of round `r - RING`, and is posted only if that is below `settled`.
//! - A member rings its event count after a post that others read, before it gives way or returns. It does
//!   not ring at once, because the event count's fence would keep its reads from overlapping its write.
//!
//! An exchange settles its first round. In a broadcast or a report, some members wait for nobody, so
//! those settle nothing.

use super::butterfly::{levels, sources};
use super::counters;
use super::sync_slots::{RING, SyncSlots};
use super::tag::{Kind, Tag};
use crate::error::{Error, Result};
use crate::limits::MAX_PES;
use crate::pe::PeSet;
use crate::sync::atomic::Ordering::Relaxed;

use crate::progress::waiter::{Awaited, Wait};

/// The rounds of the largest team's barrier.
const LEVELS: u64 = levels(if cfg!(loom) { 4 } else { MAX_PES }) as u64;
const _: () = assert!(RING > 2 * LEVELS);

/// One member's private state for one team. Its threads take turns, so relaxed accesses do.
#[derive(Default)]
pub struct Progress {
    posted: std::sync::atomic::AtomicU64,
    settled: std::sync::atomic::AtomicU64,
}

/// One member's side of a team. The models supply their own.
pub trait Member {
    /// The team's PEs.
    fn shape(&self) -> PeSet;
    /// This member's rank.
    fn rank(&self) -> usize;
    /// The board of a member.
    fn sync_slots(&self, rank: usize) -> &SyncSlots;
    /// This member's progress.
    fn progress(&self) -> &Progress;
    /// This PE's waiter.
    fn waiter(&self) -> &impl Wait;
}

/// Starts to fetch the cell of this member's next post. Called early, it hides the work before the
/// post behind the time that taking the line back from a waiting peer needs anyway.
#[inline(always)]
pub fn prepare(member: &impl Member) {
    member.sync_slots(member.rank()).cell(member.progress().posted.load(Relaxed) + 1).prepare();
}

/// Takes now the page faults that this member's first lap of the ring would meet.
pub fn warm_up(member: &impl Member) {
    let (size, rank) = (member.shape().size(), member.rank());
    (0..levels(size))
        .flat_map(|level| sources(size, rank, level))
        .for_each(|source| member.sync_slots(source).touch());
}

/// Returns once every member has entered.
#[inline(never)]
pub fn barrier(member: &impl Member, tag: Tag) -> Result<()> {
    exchange(member, tag, &mut [], 0, |_, _| {}, |_| {})
}

/// A barrier that also combines the first `words` of every member's `value`, in rank order, and
/// leaves the total there. `fold` adds its right to its left. `earlier` is given partial totals that
/// together cover the lower ranks, the nearest first.
#[inline(always)]
pub fn exchange<const N: usize>(
    member: &impl Member,
    tag: Tag,
    value: &mut [u64; N],
    words: usize,
    mut fold: impl FnMut(&mut [u64; N], &[u64; N]),
    mut earlier: impl FnMut(&[u64; N]),
) -> Result<()> {
    let (size, rank) = (member.shape().size(), member.rank());
    let first = member.progress().posted.load(Relaxed) + 1;
    for level in 0..levels(size) {
        let tag = tag.at_step(level);
        let round = post(member, tag, &value[..words])?;
        let own = *value;
        for (index, source) in sources(size, rank, level).enumerate() {
            let mut part = own;
            if source != rank {
                read(member, source, round, tag, &mut part[..words])?;
            } else if index > 0 {
                earlier(value);
            }
            if index == 0 { *value = part } else { fold(value, &part) }
        }
        member.waiter().notify_own();
    }
    member.progress().settled.store(first, Relaxed);
    Ok(())
}

/// A barrier that returns the round in which every member has posted its `words`. They stay there until
/// this member's next call.
pub fn publish(member: &impl Member, tag: Tag, words: &[u64]) -> Result<u64> {
    let round = member.progress().posted.load(Relaxed) + 1;
    member.sync_slots(member.rank()).cell(round).write(words);
    barrier(member, tag).map(|()| round)
}

/// Gives every member the root's `words`. Only the root is waited for.
#[inline(always)]
pub fn broadcast(member: &impl Member, tag: Tag, root: usize, words: &mut [u64]) -> Result<()> {
    make_room(member, tag)?;
    if member.rank() == root {
        post(member, tag, words).map(|_| member.waiter().notify_own())
    } else {
        // Only a member that is out of step reads this post.
        read(member, root, post(member, tag, &[])?, tag, words).map(|()| prepare(member))
    }
}

/// Returns on the root once every member has entered, and on the others perhaps at once.
pub fn report(member: &impl Member, tag: Tag, root: usize) -> Result<()> {
    let size = member.shape().size();
    if levels(size) > 1 {
        return barrier(member, tag);
    }
    make_room(member, tag)?;
    let round = post(member, tag, &[])?;
    if member.rank() == root {
        (0..size).try_for_each(|source| read(member, source, round, tag, &mut []))
    } else {
        member.waiter().notify_own();
        Ok(())
    }
}

/// Runs a barrier if a round that settles nothing would leave no room for one.
#[inline(always)]
fn make_room(member: &impl Member, tag: Tag) -> Result<()> {
    let Progress { posted, settled } = member.progress();
    if posted.load(Relaxed) + 1 + LEVELS >= settled.load(Relaxed) + RING {
        barrier(member, tag)?;
    }
    Ok(())
}

/// Returns once no member will read this member's board again.
pub fn leave(member: &impl Member) -> Result<()> {
    barrier(member, Kind::Destroy.into())?;
    // That cannot tell whether a peer has finished reading its last round; this can.
    let counter = |rank, k| &member.sync_slots(rank).farewell[k];
    counters::barrier(member.shape(), member.rank(), member.waiter(), counter)
}

/// Gives the team up without waiting. Members that go on with it get an error.
pub fn retire(member: &impl Member) {
    member.sync_slots(member.rank()).retire();
    member.waiter().notify_own();
    (0..member.shape().size()).for_each(|rank| member.sync_slots(rank).desert());
}

#[inline(always)]
fn post(member: &impl Member, tag: Tag, words: &[u64]) -> Result<u64> {
    let sync_slots = member.sync_slots(member.rank());
    if sync_slots.is_closed() {
        return Err(Error::TeamBroken(member.shape().pe(member.rank())));
    }
    let round = member.progress().posted.load(Relaxed) + 1;
    sync_slots.post(round, tag, words);
    member.progress().posted.store(round, Relaxed);
    Ok(round)
}

#[inline(always)]
fn read(
    member: &impl Member,
    source: usize,
    round: u64,
    tag: Tag,
    words: &mut [u64],
) -> Result<()> {
    let cell = member.sync_slots(source).cell(round);
    if !member.waiter().soon(|| cell.holds(round)) || cell.tag() != tag {
        await_post(member, source, round, tag)?;
    }
    cell.read(words);
    Ok(())
}

#[inline(never)]
fn await_post(member: &impl Member, source: usize, round: u64, tag: Tag) -> Result<()> {
    let (sync_slots, peer) = (member.sync_slots(source), member.shape().pe(source));
    let cell = sync_slots.cell(round);
    member.waiter().notify_own();
    member
        .waiter()
        .eventually(Awaited::Peer(peer), &mut || cell.holds(round) || sync_slots.is_closed())?;
    if cell.holds(round) && cell.tag() == tag {
        return Ok(());
    }
    member.sync_slots(member.rank()).break_off();
    member.waiter().notify_own();
    Err(sync_slots.disagreement(peer, round, tag))
}
