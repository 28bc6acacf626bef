//! The collectives that move data without computing on it.

use super::Group;
use super::overlap::{Source, scatter};
use crate::error::{Error, Result};
use crate::inspect::Contribution;
use crate::kernel::bytes::{Bytes, Read, Scratch, Write};
use crate::kernel::strided;
use crate::kernel::strided::Blocks;
use crate::memory::Offset;
use crate::memory::symmetric::Span;
use crate::schedule::Call;
use crate::team::Team;
use crate::team::call::{Operands, Spacing};
use crate::team::overlap::bytes_before;
use crate::team::rounds::{self, Member};
use crate::team::sync_slots::WORDS;
use crate::team::tag::{Kind, Tag};

/// The bytes that fit a post.
const POST: usize = WORDS * 8;

/// Stands for an array that only its owner touches.
const LOCAL: Offset = Offset(0);

/// Copies the root's `source` to `dest`, which is as long. A PE that gives no `dest` gets nothing.
#[inline(always)]
pub fn broadcast(
    group: Group,
    dest: Option<Span<Write>>,
    source: Span<Read>,
    root: isize,
) -> Result<()> {
    let (len, size) = (source.len(), group.size());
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
            Call::Broadcast { len, root },
            tag,
            dest.as_ref(),
            &source,
        ));
    }
    let dest = dest.map(|dest| dest.local());
    match group.team() {
        Some(team) if len == 8 => by_post::<1>(team, tag, root, dest, source.local()),
        _ => broadcast_bytes(group, tag, root, dest, source),
    }
}

/// The same for private bytes that fit `N` words, in place. The root exists.
#[inline(always)]
pub fn broadcast_private<const N: usize>(
    team: &Team,
    value: Bytes<Write>,
    root: usize,
) -> Result<()> {
    broadcast_as::<N>(team, Tag::new(Kind::Broadcast, value.len()), value, root)
}

/// The same under another tag, so that no call of the program can pass for it.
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
        let (call, value) = (Call::Broadcast { len: value.len(), root }, Span::private(value));
        return team.run(&Operands::new(call, tag, Some(&value), &value.readable()));
    }
    by_post::<N>(team, tag, root, Some(value), value.readable())
}

/// Broadcasts bytes that fit `N` words. The root waits for nobody.
#[inline(always)]
fn by_post<const N: usize>(
    team: &Team,
    tag: Tag,
    root: usize,
    dest: Option<Bytes<Write>>,
    source: Bytes<Read>,
) -> Result<()> {
    let (words, len) = (&mut [0; N][..source.len().div_ceil(8)], source.len());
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
        Some(team) if len <= POST => {
            return by_post::<WORDS>(team, tag, root, dest, source.local());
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
    // Only the root's own `dest` can overlap that.
    if let Some(dest) = dest {
        dest.copy_from(source);
    }
    Ok(())
}

/// Puts every member's `source`, all of one length, into `dest` in rank order.
pub fn fcollect(group: Group, dest: Span<Write>, source: Bytes<Read>) -> Result<()> {
    let (len, tag) =
        (source.len(), group.tag(Tag::new(Kind::Fcollect, source.len()), dest.offset(), LOCAL));
    group.inspect_collective(tag, || Contribution {
        source: Some(source),
        dest: Some(dest.local()),
        sent: len,
    })?;
    if group.spans_nodes() {
        return group.run(&Operands::new(
            Call::Fcollect { len },
            tag,
            Some(&dest),
            &Span::private(source),
        ));
    }
    if let Some(team) = group.team().filter(|_| len <= POST) {
        return fcollect_by_post(team, tag, dest.local(), source);
    }
    let (offset, mut copy) = (group.rank() * len, None);
    let (place, source) = match dest.local() {
        own if own.part(offset, len).start() == source.start() => (Source::OwnPart, source),
        own => secured(own.overlaps(source), source, &mut copy),
    };
    scatter(group, tag, place, || spread(group, dest, offset, source))
}

/// Where `source` lies, and what to send from: itself, or if it `overlaps` its `dest`, a `copy`.
#[inline(always)]
fn secured<'a>(
    overlaps: bool,
    source: Bytes<'a, Read>,
    copy: &'a mut Option<Scratch>,
) -> (Source, Bytes<'a, Read>) {
    match overlaps {
        true => (Source::Overlapping, copy.insert(Scratch::copy_of(source)).bytes().readable()),
        false => (Source::Apart, source),
    }
}

/// Each part travels in its member's post, so no two members write one cache line of `dest`.
fn fcollect_by_post(team: &Team, tag: Tag, dest: Bytes<Write>, source: Bytes<Read>) -> Result<()> {
    let (len, mut words) = (source.len(), [0; WORDS]);
    Bytes::of_mut(&mut words).part(0, len).copy_from(source);
    let round = rounds::publish(team, tag, &words[..len.div_ceil(8)])?;
    for rank in 0..team.shape().size() {
        team.sync_slots(rank).cell(round).read(&mut words[..len.div_ceil(8)]);
        dest.part(rank * len, len).copy_from(Bytes::of(&words).part(0, len));
    }
    Ok(())
}

/// Like [`fcollect`], for any lengths. Returns the total, which `dest` must have room for.
pub fn collect(group: Group, dest: Span<Write>, source: Bytes<Read>) -> Result<usize> {
    let tag = group.tag(Kind::Collect.into(), dest.offset(), LOCAL);
    group.inspect_collective(tag, || Contribution {
        source: Some(source),
        dest: None,
        sent: source.len(),
    })?;
    if group.spans_nodes() {
        let (call, source, mut total) =
            (Call::Collect { len: source.len() }, Span::private(source), [0]);
        group.run(&Operands {
            total: Some(Bytes::of_mut(&mut total)),
            ..Operands::new(call, tag, Some(&dest), &source)
        })?;
        return Ok(total[0]);
    }
    let mine = [source.len() as u64, bytes_before(dest.local(), source)];
    group.with_words(tag, mine, |words_of| {
        let (mut bytes, mut offset, mut free) = (0, 0, u64::MAX);
        for rank in 0..group.size() {
            let [len, before] = words_of(rank);
            offset = if rank == group.rank() { bytes } else { offset };
            (bytes, free) = (bytes + len as usize, free.min(before));
        }
        if bytes > dest.len() {
            return Err(Error::DestTooShort { room: dest.len(), bytes });
        }
        if bytes as u64 <= free {
            spread(group, dest, offset, source);
        } else {
            let mut copy = Scratch::copy_of(source);
            group.sync_again(tag)?;
            spread(group, dest, offset, copy.bytes().readable());
        }
        Ok(bytes)
    })
}

/// Copies `source` to `offset` of every member's `dest`.
fn spread(group: Group, dest: Span<Write>, offset: usize, source: Bytes<Read>) {
    for rank in group.ranks_in_turn() {
        dest.on(group.pe(rank)).part(offset, source.len()).copy_from(source);
    }
}

/// Sends part `j` of member `i`'s `source` to part `i` of member `j`'s `dest`, which is as long.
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
            Call::Alltoall { len },
            tag,
            Some(&dest),
            &Span::private(source),
        ));
    }
    let mut copy = None;
    let (place, source) = secured(dest.local().overlaps(source), source, &mut copy);
    scatter(group, tag, place, || {
        for rank in group.ranks_in_turn() {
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
    let spacing = Spacing { dest: dest_stride, source: source_stride, element };
    if group.spans_nodes() {
        let (call, source) = (Call::Alltoall { len: count * element }, Span::private(source));
        let spacing = Some(spacing);
        return group.run(&Operands { spacing, ..Operands::new(call, tag, Some(&dest), &source) });
    }
    let mut copy;
    let (place, source, source_stride) = if spacing.overlaps(dest.local(), source) {
        copy = spacing.pack(source, count * group.size())?;
        (Source::Overlapping, copy.bytes().readable(), 1)
    } else {
        (Source::Apart, source, source_stride)
    };
    let to_blocks = Blocks::new(count, 1, dest_stride as isize, element)?;
    let blocks = Blocks::new(count, 1, source_stride as isize, element)?;
    scatter(group, tag, place, || {
        for rank in group.ranks_in_turn() {
            let offset = group.rank() * count * dest_stride * element;
            let to = dest.on(group.pe(rank)).part(offset, to_blocks.extent());
            let from = source.part(rank * count * source_stride * element, blocks.extent());
            strided::copy(to, to_blocks, from, blocks);
        }
    })
}
