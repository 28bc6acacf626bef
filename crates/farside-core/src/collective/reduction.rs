//! Reductions and scans.
//!
//! The order in which elements combine depends only on the group's size and the array's length, so
//! a reduction gives the same bits on every PE and in every run. `dest` may overlap `source`.

use super::Group;
use crate::error::Result;
use crate::inspect::Contribution;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::kernel::combine::combine;
use crate::kernel::reduce::{Fold, ReduceKind};
use crate::memory::symmetric::Span;
use crate::schedule::{CollectiveOp, slice_range};
use crate::team::Team;
use crate::team::butterfly::levels;
use crate::team::call::Operands;
use crate::team::rounds;
use crate::team::sync_slots::WORDS;
use crate::team::tag::Tag;

/// Reduces or scans the members' `source` arrays into `dest`, which has the same length.
#[inline(always)]
pub fn reduce(
    group: Group,
    dest: Span<Write>,
    source: Span<Read>,
    fold: &dyn Fold,
    kind: ReduceKind,
) -> Result<()> {
    let tag = group.tag(Tag::of_reduction(kind, source.len()), dest.offset(), source.offset());
    group.inspect_collective(tag, || Contribution {
        source: Some(source.local()),
        dest: Some(dest.local()),
        sent: 0,
    })?;
    if group.spans_nodes() {
        return by_schedule(group, tag, dest, source, fold, kind);
    }
    match group.team() {
        Some(team) if source.len() == 8 => {
            by_sync_slots::<1>(team, tag, dest.local(), source.local(), fold, kind)
        }
        _ => reduce_bytes(group, tag, dest, source, fold, kind),
    }
}

/// Like [`reduce`], in place, for a private `value` of at most `N` words.
#[inline(always)]
pub fn reduce_private<const N: usize>(
    team: &Team,
    value: Bytes<Write>,
    fold: &dyn Fold,
    kind: ReduceKind,
) -> Result<()> {
    let tag = Tag::of_reduction(kind, value.len());
    team.inspect_collective(tag, Contribution::default)?;
    if team.spans_nodes() {
        return by_schedule(
            Group::Team(team),
            tag,
            Span::private(value),
            Span::private(value.readable()),
            fold,
            kind,
        );
    }
    by_sync_slots::<N>(team, tag, value, value.readable(), fold, kind)
}

#[inline(never)]
fn by_schedule(
    group: Group,
    tag: Tag,
    dest: Span<Write>,
    source: Span<Read>,
    fold: &dyn Fold,
    kind: ReduceKind,
) -> Result<()> {
    let call = CollectiveOp::Reduce { len: source.len(), element: fold.element_size(), kind };
    group.run(&Operands { operator: Some(fold), ..Operands::new(call, tag, Some(&dest), &source) })
}

#[inline(never)]
fn reduce_bytes(
    group: Group,
    tag: Tag,
    dest: Span<Write>,
    source: Span<Read>,
    fold: &dyn Fold,
    kind: ReduceKind,
) -> Result<()> {
    let len = source.len();
    let size = group.size();
    // If the arrays overlap at a shift, move `source` to `dest` and reduce in place. Both arrays
    // are symmetric, so every member makes the same choice.
    let source = if dest.local().overlaps_shifted(source.local()) {
        dest.local().copy_from(source.local());
        dest.readable()
    } else {
        source
    };
    let step = WORDS * 8 / fold.element_size() * fold.element_size();
    // With n members, the sync slots take log n steps for each chunk of `step` bytes. Slices take
    // two barriers and n steps for the whole array.
    match group.team() {
        Some(team) if (1..=step * (size / (4 * levels(size))).max(2)).contains(&len) => {
            (0..len).step_by(step).try_for_each(|offset| {
                let len = step.min(len - offset);
                let (dest, source) =
                    (dest.local().part(offset, len), source.local().part(offset, len));
                by_sync_slots::<WORDS>(team, tag, dest, source, fold, kind)
            })
        }
        _ => by_slices(group, tag, dest, source, fold, kind),
    }
}

/// Reduces or scans at most `N` words through the sync slots.
#[inline(always)]
fn by_sync_slots<const N: usize>(
    team: &Team,
    tag: Tag,
    dest: Bytes<Write>,
    source: Bytes<Read>,
    fold: &dyn Fold,
    kind: ReduceKind,
) -> Result<()> {
    let len = source.len();
    let add = |left: &mut [u64; N], right: &[u64; N]| {
        let left = Bytes::of_mut(left).part(0, len);
        fold.fold(left, left.readable(), Bytes::of(right).part(0, len));
    };
    let mut total = [0; N];
    Bytes::of_mut(&mut total).part(0, len).copy_from(source);
    let mut prefix = (kind == ReduceKind::Inclusive).then_some(total);
    rounds::exchange(team, tag, &mut total, len.div_ceil(8), add, |part| match &mut prefix {
        _ if kind == ReduceKind::All => {}
        Some(prefix) => {
            let nearer = std::mem::replace(prefix, *part);
            add(prefix, &nearer);
        }
        None => prefix = Some(*part),
    })?;
    if kind != ReduceKind::All {
        total = prefix.unwrap_or([0; N]);
    }
    dest.copy_from(Bytes::of(&total).part(0, len));
    Ok(())
}

/// Each member reduces one slice of the array: it reads that slice of every `source`, and writes
/// that slice of every `dest`. No other member accesses the slice, so reducing in place is safe.
fn by_slices(
    group: Group,
    tag: Tag,
    dest: Span<Write>,
    source: Span<Read>,
    fold: &dyn Fold,
    kind: ReduceKind,
) -> Result<()> {
    let mine = slice_range(source.len(), fold.element_size(), group.size(), group.rank());
    let (dest, source) = (dest.part(mine.start, mine.len()), source.part(mine.start, mine.len()));
    group.sync(tag)?;
    let (to, from) = (|rank| dest.on(group.pe(rank)), |rank| source.on(group.pe(rank)));
    combine(group.size(), group.rank(), to, from, fold, kind);
    group.sync(tag)
}
