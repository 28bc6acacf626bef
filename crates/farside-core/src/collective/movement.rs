//! The collectives that move data without computing on it.

use super::Group;
use super::overlap::{SourcePosition, bytes_before, scatter};
use crate::error::{Error, Result};
use crate::inspect::Contribution;
use crate::kernel::bytes::{Bytes, Read, Scratch, Write};
use crate::kernel::strided;
use crate::kernel::strided::Blocks;
use crate::memory::Offset;
use crate::memory::symmetric::Span;
use crate::schedule::CollectiveOp;
use crate::team::Team;
use crate::team::call::{Operands, Strides};
use crate::team::rounds::{self, Member};
use crate::team::sync_slots::WORDS;
use crate::team::tag::{Kind, Tag};

/// The number of bytes that fit in one sync slot entry.
const ENTRY_BYTES: usize = WORDS * 8;

/// The most bytes of a collect that fit in an entry, after its two words.
const SHORT_PART: usize = ENTRY_BYTES.saturating_sub(16);

/// In a tag, replaces the offset of an array that only its owner accesses.
const LOCAL: Offset = Offset(0);

/// Copies the root's `source` to each member's `dest`, which has the same length. A PE that passes
/// no `dest` receives nothing.
#[inline(always)]
pub fn broadcast(
    group: Group,
    dest: Option<Span<Write>>,
    source: Span<Read>,
    root: isize,
) -> Result<()> {
    let len = source.len();
    let size = group.size();
    if root as usize >= size {
        return Err(Error::NoSuchPe { argument: "PE_root", rank: root, size });
    }
    let root = root as usize;
    let tag = Tag::new(Kind::Broadcast, len).from_root(root);
    let tag = group.tag(tag, dest.map_or(LOCAL, |dest| dest.offset()), source.offset());
    group.inspect_collective(tag, || {
        let source = (root == group.rank()).then(|| source.local());
        Contribution {
            source,
            dest: dest.map(|dest| dest.local()),
            sent: source.map_or(0, Bytes::len),
        }
    })?;
    if group.spans_nodes() {
        return group.run(&Operands::new(
            CollectiveOp::Broadcast { len, root },
            tag,
            dest.as_ref(),
            &source,
        ));
    }
    let dest = dest.map(|dest| dest.local());
    match group.team() {
        Some(team) if len == 8 => by_sync_slots::<1>(team, tag, root, dest, source.local()),
        _ => broadcast_bytes(group, tag, root, dest, source),
    }
}

/// Like [`broadcast`], in place, for a private `value` of at most `N` words. The caller has checked
/// `root`.
#[inline(always)]
pub fn broadcast_private<const N: usize>(
    team: &Team,
    value: Bytes<Write>,
    root: usize,
) -> Result<()> {
    broadcast_as::<N>(team, Tag::new(Kind::Broadcast, value.len()), value, root)
}

/// Like [`broadcast_private`], with a tag of the caller's choice, so that an internal broadcast
/// cannot be matched with one of the program's.
#[inline(always)]
pub fn broadcast_as<const N: usize>(
    team: &Team,
    tag: Tag,
    value: Bytes<Write>,
    root: usize,
) -> Result<()> {
    let tag = tag.from_root(root);
    team.inspect_collective(tag, || Contribution {
        sent: if root == team.rank() { value.len() } else { 0 },
        ..Contribution::default()
    })?;
    if team.spans_nodes() {
        let call = CollectiveOp::Broadcast { len: value.len(), root };
        let value = Span::private(value);
        return team.run(&Operands::new(call, tag, Some(&value), &value.readable()));
    }
    by_sync_slots::<N>(team, tag, root, Some(value), value.readable())
}

/// Broadcasts at most `N` words through the sync slots. The root does not wait for the other
/// members.
#[inline(always)]
fn by_sync_slots<const N: usize>(
    team: &Team,
    tag: Tag,
    root: usize,
    dest: Option<Bytes<Write>>,
    source: Bytes<Read>,
) -> Result<()> {
    let words = &mut [0; N][..source.len().div_ceil(8)];
    let len = source.len();
    if team.rank() == root {
        Bytes::of_mut(words).part(0, len).copy_from(source);
    }
    rounds::broadcast(team, tag, root, words)?;
    if let Some(dest) = dest {
        dest.copy_from(Bytes::of(words).part(0, len));
    }
    Ok(())
}

#[inline(never)]
fn broadcast_bytes(
    group: Group,
    tag: Tag,
    root: usize,
    dest: Option<Bytes<Write>>,
    source: Span<Read>,
) -> Result<()> {
    let len = source.len();
    match group.team() {
        Some(team) if len <= ENTRY_BYTES => {
            return by_sync_slots::<WORDS>(team, tag, root, dest, source.local());
        }
        Some(team) => rounds::broadcast(team, tag, root, &mut [])?,
        None => group.sync(tag)?,
    }
    let source = source.on(group.pe(root));
    let mut dest = dest.filter(|dest| dest.start() != source.start());
    if let Some(dest) = dest.take_if(|dest| !dest.overlaps(source)) {
        dest.copy_from(source);
    }
    // The root's `source` is in use until all have copied it.
    group.team().map_or_else(|| group.sync(tag), |team| rounds::report(team, tag, root))?;
    // What is left is a `dest` that overlaps the root's `source`, which can only be the root's own.
    if let Some(dest) = dest {
        dest.copy_from(source);
    }
    Ok(())
}

/// Puts every member's `source`, all of one length, into `dest` in rank order.
pub fn fcollect(group: Group, dest: Span<Write>, source: Bytes<Read>) -> Result<()> {
    let len = source.len();
    let tag = group.tag(Tag::new(Kind::Fcollect, len), dest.offset(), LOCAL);
    group.inspect_collective(tag, || Contribution {
        source: Some(source),
        dest: Some(dest.local()),
        sent: len,
    })?;
    if group.spans_nodes() {
        return group.run(&Operands::new(
            CollectiveOp::Fcollect { len },
            tag,
            Some(&dest),
            &Span::private(source),
        ));
    }
    if let Some(team) = group.team().filter(|_| len <= ENTRY_BYTES) {
        return fcollect_by_sync_slots(team, tag, dest.local(), source);
    }
    let offset = group.rank() * len;
    let mut copy = None;
    let (position, source) = match dest.local() {
        own if own.part(offset, len).start() == source.start() => (SourcePosition::OwnPart, source),
        own => copy_if_overlapping(own.overlaps(source), source, &mut copy),
    };
    scatter(group, tag, position, || write_to_all(group, dest, offset, source))
}

/// Returns the position of `source`, and the bytes to send. If `source` `overlaps` `dest`, these
/// are a private copy, which is kept in `copy`.
#[inline(always)]
fn copy_if_overlapping<'a>(
    overlaps: bool,
    source: Bytes<'a, Read>,
    copy: &'a mut Option<Scratch>,
) -> (SourcePosition, Bytes<'a, Read>) {
    if overlaps {
        (SourcePosition::Overlapping, copy.insert(Scratch::copy_of(source)).bytes().readable())
    } else {
        (SourcePosition::Disjoint, source)
    }
}

/// Each part travels in its member's sync slot, so no two members write the same cache line of
/// `dest`.
fn fcollect_by_sync_slots(
    team: &Team,
    tag: Tag,
    dest: Bytes<Write>,
    source: Bytes<Read>,
) -> Result<()> {
    let len = source.len();
    let mut words = [0; WORDS];
    Bytes::of_mut(&mut words).part(0, len).copy_from(source);
    let round = rounds::publish(team, tag, &words[..len.div_ceil(8)])?;
    for rank in 0..team.pe_set().size() {
        team.sync_slots(rank).cell(round).read(&mut words[..len.div_ceil(8)]);
        dest.part(rank * len, len).copy_from(Bytes::of(&words).part(0, len));
    }
    Ok(())
}

/// Like [`fcollect`], but the members' lengths may differ. Returns the total length, and fails if
/// `dest` is shorter.
#[cfg_attr(
    loom,
    expect(
        clippy::out_of_bounds_indexing,
        clippy::absurd_extreme_comparisons,
        reason = "an entry of the models has one word, and no model collects"
    )
)]
pub fn collect(group: Group, dest: Span<Write>, source: Bytes<Read>) -> Result<usize> {
    let tag = group.tag(Kind::Collect.into(), dest.offset(), LOCAL);
    group.inspect_collective(tag, || Contribution {
        source: Some(source),
        dest: None,
        sent: source.len(),
    })?;
    if group.spans_nodes() {
        let call = CollectiveOp::Collect { len: source.len() };
        let source = Span::private(source);
        let mut total = [0];
        group.run(&Operands {
            total: Some(Bytes::of_mut(&mut total)),
            ..Operands::new(call, tag, Some(&dest), &source)
        })?;
        return Ok(total[0]);
    }
    let mine = [source.len() as u64, bytes_before(dest.local(), source)];
    let copy_parts = |words_of: &dyn Fn(usize) -> [u64; 2]| {
        let mut bytes = 0;
        let mut offset = 0;
        let mut before_any_source = u64::MAX;
        for rank in 0..group.size() {
            let [len, before] = words_of(rank);
            if rank == group.rank() {
                offset = bytes;
            }
            bytes += len as usize;
            before_any_source = before_any_source.min(before);
        }
        if bytes > dest.len() {
            return Err(Error::DestTooShort { room: dest.len(), bytes });
        }
        if bytes as u64 <= before_any_source {
            write_to_all(group, dest, offset, source);
        } else {
            let mut copy = Scratch::copy_of(source);
            group.sync_again(tag)?;
            write_to_all(group, dest, offset, copy.bytes().readable());
        }
        Ok(bytes)
    };
    let team = match group {
        Group::Team(team) | Group::Strict(team) => team,
        Group::Set(set) => return set.with_words(mine, copy_parts),
    };
    // A short part travels with its length. If all are short, the call needs no second barrier.
    let (mut words, len) = ([0; WORDS], if source.len() <= SHORT_PART { source.len() } else { 0 });
    words[..2].copy_from_slice(&mine);
    Bytes::of_mut(&mut words[2..]).part(0, len).copy_from(source.part(0, len));
    let round = rounds::publish(team, tag, &words[..2 + len.div_ceil(8)])?;
    let words_of = |rank| {
        let mut words = [0; 2];
        team.sync_slots(rank).cell(round).read(&mut words);
        words
    };
    let lengths = (0..group.size()).map(|rank| words_of(rank)[0] as usize);
    let Some(bytes) =
        lengths.clone().try_fold(0, |sum, len| (len <= SHORT_PART).then_some(sum + len))
    else {
        let outcome = copy_parts(&words_of);
        return team.sync(tag).and(outcome);
    };
    if bytes > dest.len() {
        return Err(Error::DestTooShort { room: dest.len(), bytes });
    }
    Ok(lengths.enumerate().fold(0, |offset, (rank, len)| {
        team.sync_slots(rank).cell(round).read(&mut words[..2 + len.div_ceil(8)]);
        dest.local().part(offset, len).copy_from(Bytes::of(&words[2..]).part(0, len));
        offset + len
    }))
}

/// Copies `source` to `offset` of every member's `dest`.
fn write_to_all(group: Group, dest: Span<Write>, offset: usize, source: Bytes<Read>) {
    for rank in group.staggered_ranks() {
        dest.on(group.pe(rank)).part(offset, source.len()).copy_from(source);
    }
}

/// Sends part `j` of member `i`'s `source` to part `i` of member `j`'s `dest`. Both arrays have the
/// same length.
pub fn alltoall(group: Group, dest: Span<Write>, source: Bytes<Read>) -> Result<()> {
    let len = source.len() / group.size();
    let tag = group.tag(Tag::new(Kind::Alltoall, len), dest.offset(), LOCAL);
    group.inspect_collective(tag, || Contribution {
        source: Some(source),
        dest: Some(dest.local()),
        sent: len,
    })?;
    if group.spans_nodes() {
        return group.run(&Operands::new(
            CollectiveOp::Alltoall { len },
            tag,
            Some(&dest),
            &Span::private(source),
        ));
    }
    let mut copy = None;
    let (position, source) = copy_if_overlapping(dest.local().overlaps(source), source, &mut copy);
    scatter(group, tag, position, || {
        for rank in group.staggered_ranks() {
            let to = dest.on(group.pe(rank)).part(group.rank() * len, len);
            to.copy_from(source.part(rank * len, len));
        }
    })
}

/// Like [`alltoall`], for parts of `count` elements of `element` bytes, at strides of at least 1.
pub fn alltoall_strided(
    group: Group,
    (dest, dest_stride): (Span<Write>, usize),
    (source, source_stride): (Bytes<Read>, usize),
    count: usize,
    element: usize,
) -> Result<()> {
    let tag = group.tag(Tag::new(Kind::Alltoall, count * element), dest.offset(), LOCAL);
    group.inspect_collective(tag, || Contribution {
        sent: count * element,
        ..Contribution::default()
    })?;
    let spacing = Strides { dest: dest_stride, source: source_stride, element };
    if group.spans_nodes() {
        let call = CollectiveOp::Alltoall { len: count * element };
        let source = Span::private(source);
        let spacing = Some(spacing);
        return group.run(&Operands { spacing, ..Operands::new(call, tag, Some(&dest), &source) });
    }
    let mut copy;
    let (position, source, source_stride) = if spacing.overlaps(dest.local(), source) {
        copy = spacing.pack(source, count * group.size())?;
        (SourcePosition::Overlapping, copy.bytes().readable(), 1)
    } else {
        (SourcePosition::Disjoint, source, source_stride)
    };
    let to_blocks = Blocks::new(count, 1, dest_stride as isize, element)?;
    let blocks = Blocks::new(count, 1, source_stride as isize, element)?;
    scatter(group, tag, position, || {
        for rank in group.staggered_ranks() {
            let offset = group.rank() * count * dest_stride * element;
            let to = dest.on(group.pe(rank)).part(offset, to_blocks.extent());
            let from = source.part(rank * count * source_stride * element, blocks.extent());
            strided::copy(to, to_blocks, from, blocks);
        }
    })
}
