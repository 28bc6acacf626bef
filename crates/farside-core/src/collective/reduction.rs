//! Reductions and scans.
//!
//! The order in which elements combine depends only on the group's size and the array's length, so
//! a reduction gives the same bits on every PE and in every run. `dest` may be `source`.

use super::Group;
use crate::error::Result;
use crate::memory::region::Span;
use crate::sys::bytes::{Bytes, Read, Write};
use crate::sys::reduce::Fold;
use crate::team::Team;
use crate::team::butterfly::levels;
use crate::team::rounds::{self, WORDS};
use crate::team::tag::{Kind, Tag};
use std::mem::MaybeUninit;

/// Which members' elements go into a member's result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// All.
    All,
    /// Those up to and including its own rank.
    Inclusive,
    /// Those of lower ranks. Rank 0 gets zeros.
    Exclusive,
}

/// Combines the members' `source` arrays into `dest`, which is as long.
#[inline(always)]
pub fn reduce(
    group: Group,
    dest: Span<Write>,
    source: Span<Read>,
    fold: &dyn Fold,
    reach: Reach,
) -> Result<()> {
    let tag = tag(reach, source.len());
    match group {
        Group::Team(team) if source.len() == 8 => {
            by_post::<1>(team, tag, dest.local(), source.local(), fold, reach)
        }
        _ => reduce_bytes(group, tag, dest, source, fold, reach),
    }
}

/// The same for private bytes that fit `N` words, in place.
#[inline(always)]
pub fn reduce_private<const N: usize>(
    team: &Team,
    value: Bytes<Write>,
    fold: &dyn Fold,
    reach: Reach,
) -> Result<()> {
    by_post::<N>(team, tag(reach, value.len()), value, value.readable(), fold, reach)
}

#[inline(always)]
fn tag(reach: Reach, len: usize) -> Tag {
    Tag::new(if reach == Reach::All { Kind::Reduce } else { Kind::Scan }, len)
}

#[inline(never)]
fn reduce_bytes(
    group: Group,
    tag: Tag,
    dest: Span<Write>,
    source: Span<Read>,
    fold: &dyn Fold,
    reach: Reach,
) -> Result<()> {
    let (len, size) = (source.len(), group.size());
    let step = WORDS * 8 / fold.element_size() * fold.element_size();
    // Posts take log n steps for each few words; slices take two barriers and n steps in all.
    match group {
        Group::Team(team) if (1..=step * (size / (4 * levels(size))).max(2)).contains(&len) => {
            (0..len).step_by(step).try_for_each(|offset| {
                let len = step.min(len - offset);
                let (dest, source) =
                    (dest.local().part(offset, len), source.local().part(offset, len));
                by_post::<WORDS>(team, tag, dest, source, fold, reach)
            })
        }
        _ => by_slices(group, tag, dest, source, fold, reach),
    }
}

/// Reduces bytes that fit `N` words.
#[inline(always)]
fn by_post<const N: usize>(
    team: &Team,
    tag: Tag,
    dest: Bytes<Write>,
    source: Bytes<Read>,
    fold: &dyn Fold,
    reach: Reach,
) -> Result<()> {
    let len = source.len();
    let add = |left: &mut [u64; N], right: &[u64; N]| {
        let left = Bytes::of_mut(left).part(0, len);
        fold.fold(left, left.readable(), Bytes::of(right).part(0, len));
    };
    let mut total = [0; N];
    Bytes::of_mut(&mut total).part(0, len).copy_from(source);
    let mut prefix = (reach == Reach::Inclusive).then_some(total);
    rounds::exchange(team, tag, &mut total, len.div_ceil(8), add, |part| match &mut prefix {
        _ if reach == Reach::All => {}
        Some(prefix) => {
            let nearer = std::mem::replace(prefix, *part);
            add(prefix, &nearer);
        }
        None => prefix = Some(*part),
    })?;
    if reach != Reach::All {
        total = prefix.unwrap_or([0; N]);
    }
    dest.copy_from(Bytes::of(&total).part(0, len));
    Ok(())
}

/// Small enough that a tile and its operands stay in the first-level cache.
const TILE: usize = 4096;

#[repr(align(64))]
struct Tiles([MaybeUninit<u8>; 2 * TILE]);

/// Each member takes one slice of the array: it reads that slice of every `source`, and writes it in
/// every `dest`. Nobody else touches the slice, which makes working in place safe.
fn by_slices(
    group: Group,
    tag: Tag,
    dest: Span<Write>,
    source: Span<Read>,
    fold: &dyn Fold,
    reach: Reach,
) -> Result<()> {
    let (len, element) = (source.len(), fold.element_size());
    // Slices of whole cache lines keep members from writing the same one.
    let slice = len.div_ceil(group.size()).next_multiple_of(element * (64 / element).max(1));
    let mine = len.min(group.rank() * slice)..len.min((group.rank() + 1) * slice);
    let tile = (TILE / element).max(1) * element;
    let (mut on_stack, mut on_heap) = (Tiles([MaybeUninit::uninit(); _]), Box::default());
    if tile > TILE {
        on_heap = Box::new_uninit_slice(2 * tile);
    }
    let scratch = Bytes::of_uninit(if tile > TILE { &mut on_heap } else { &mut on_stack.0 });

    group.sync(tag)?;
    for offset in mine.clone().step_by(tile) {
        let len = tile.min(mine.end - offset);
        let (total, saved) = (scratch.part(0, len), scratch.part(tile, len));
        let from = |rank| source.on(group.pe(rank)).part(offset, len);
        let to = |rank| dest.on(group.pe(rank)).part(offset, len);
        match reach {
            Reach::All => {
                // This PE's `dest` can hold the running total, unless it is an operand still to come.
                let own = to(group.rank());
                let is_free = group.rank() < 2 || own.start() != from(group.rank()).start();
                let out = if is_free { own } else { total };
                let result = (1..group.size()).fold(from(0), |left, rank| {
                    fold.fold(out, left, from(rank));
                    out.readable()
                });
                let others =
                    group.ranks_in_turn().map(to).filter(|to| to.start() != result.start());
                others.for_each(|to| to.copy_from(result));
            }
            Reach::Inclusive => {
                to(0).copy_from(from(0));
                (1..group.size())
                    .for_each(|rank| fold.fold(to(rank), to(rank - 1).readable(), from(rank)));
            }
            Reach::Exclusive => {
                total.copy_from(from(0));
                to(0).zero();
                for rank in 1..group.size() {
                    saved.copy_from(from(rank));
                    to(rank).copy_from(total);
                    fold.fold(total, total.readable(), saved.readable());
                }
            }
        }
    }
    group.sync(tag)
}
