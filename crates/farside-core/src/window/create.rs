//! Making a window. Its ranks exchange cards, and all succeed or all fail.

use super::access::Reach;
use super::control::Control;
use super::exposure::Exposure;
use super::family::Family;
use super::hub::Hub;
use super::regions::Extent;
use super::target::{Near, Target};
use crate::error::{Error, Fault, Result};
use crate::memory::pool::Place;
use crate::pe::Pe;
use crate::sys::bytes::{Bytes, Write};
use crate::sys::foreign::Foreign;
use crate::sys::mapping::page_size;
use bytemuck::{Pod, Zeroable};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// What one rank tells the others in one exchange.
pub type Words = [usize; 12];

/// Returns every rank's words, in order. All ranks call it together.
pub type Gather<'a> = &'a dyn Fn(Words) -> Result<Vec<Words>>;

/// Where a rank's memory comes from. All ranks give the same kind.
#[derive(Clone, Copy)]
pub enum Backing {
    /// So many bytes from the pool, at a multiple of this power of two.
    Allocated(usize, usize),
    /// The same, with each rank's right after the last one's. All ranks are on one node.
    Adjacent(usize, usize),
    /// The program's own, which lasts until the window has been freed.
    Given(Bytes<'static, Write>),
    /// What is attached later.
    Dynamic,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    /// 0 if the rank has failed.
    number: usize,
    pe: usize,
    process: usize,
    cookie: [usize; 2],
    control: usize,
    desk: usize,
    address: usize,
    len: usize,
    place: usize,
    unit: usize,
    is_dynamic: usize,
}

/// Gives every rank's words, unless some rank has failed. The first word is not 0.
fn share(gather: Gather, mine: Result<Words>) -> Result<Vec<Words>> {
    let all = gather(*mine.as_ref().unwrap_or(&Words::default()))?;
    mine?;
    match all.iter().position(|words| words[0] == 0) {
        Some(rank) => {
            Err(Fault::Peer.of(format_args!("rank {rank} could not make its side of the window")))
        }
        None => Ok(all),
    }
}

fn tell(figure: usize) -> Words {
    std::array::from_fn(|index| if index == 0 { 1 } else { figure })
}

/// The place of all ranks' adjacent memory, its length, and where this rank's starts in it.
fn lay_out(
    hub: &Hub,
    (rank, gather): (usize, Gather),
    (len, align): (usize, usize),
    blocks: &mut Vec<Place>,
) -> Result<(Place, usize, usize)> {
    let lens = share(gather, Ok(tell(len)))?;
    let sum =
        |ranks: &[Words]| ranks.iter().fold(0usize, |sum, words| sum.saturating_add(words[1]));
    let reserve = || {
        hub.pool.reserve(sum(&lens), align.max(page_size())).inspect(|&place| blocks.push(place))
    };
    let place = (rank == 0).then(reserve).unwrap_or(Ok(Place::PRIVATE));
    Ok((
        Place(share(gather, place.map(|place| tell(place.0)))?[0][1]),
        sum(&lens),
        sum(&lens[..rank]),
    ))
}

impl Family {
    /// `wish` is this rank's memory and its unit, or the reason why it has none. If one rank's is adjacent,
    /// so is every rank's, and none has failed.
    pub(super) fn create(
        hub: &'static Hub,
        (rank, size): (usize, usize),
        gather: Gather,
        wish: Result<(Backing, usize)>,
    ) -> Result<Self> {
        let mut blocks = Vec::new();
        let adjacent = match wish {
            Ok((Backing::Adjacent(len, align), _)) => {
                Some(lay_out(hub, (rank, gather), (len, align), &mut blocks)?)
            }
            _ => None,
        };
        // One view of it all, so that the ranks' addresses here are adjacent too.
        let whole = || adjacent.map(|(place, len, _)| hub.pool.view(place, len)).transpose();
        let expose = |(backing, unit)| {
            let (place, control) = hub.pool.allocate(Control::len(size), 128)?;
            blocks.push(place);
            control.zero();
            let bytes = match (backing, adjacent.zip(whole()?)) {
                (Backing::Adjacent(len, _), Some(((Place(start), _, skip), whole))) => {
                    hub.pool.commit(Place(start + skip), len)?;
                    Some(whole.part(skip, len))
                }
                (Backing::Allocated(len, align), _) => {
                    let (place, bytes) = hub.pool.allocate(
                        len,
                        align.max(if len < page_size() { 128 } else { page_size() }),
                    )?;
                    blocks.push(place);
                    Some(bytes)
                }
                (Backing::Given(bytes), _) => Some(bytes),
                _ => None,
            };
            let memory = bytes.map(|bytes| extent_of(hub, bytes)).transpose()?;
            let (number, control) = (fastrand::u64(1..), Control::new(control));
            let (blocks, book) = (std::mem::take(&mut blocks), Default::default());
            Ok((Arc::new(Exposure { number, control, memory, blocks, book }), place, unit))
        };
        let side = wish.and_then(expose);
        blocks.into_iter().for_each(|block| _ = hub.pool.free(block));
        let exposure = side.as_ref().ok().map(|side| side.0.clone());
        exposure.iter().for_each(|exposure| hub.enter(exposure));

        let connect = || {
            let cards = share(
                gather,
                side.map(|(exposure, control, unit)| {
                    bytemuck::cast(card_of(hub, &exposure, control, unit))
                }),
            )?;
            let cards: &[Card] = bytemuck::cast_slice(&cards);
            let (whole, mut skip) = (whole()?, 0);
            let next_target = |card: &Card| {
                let adjacent = whole.map(|whole| whole.part(skip, card.len));
                skip = skip.saturating_add(card.len);
                target_of(hub, card, cards, adjacent)
            };
            let (targets, verdict) = match cards.iter().map(next_target).collect() {
                Ok(targets) => (targets, Ok(tell(0))),
                Err(error) => (Box::default(), Err::<_, Error>(error)),
            };
            share(gather, verdict).map(|_| targets)
        };
        match (connect(), exposure) {
            (Ok(targets), Some(exposure)) => {
                Ok(Self::new(hub, rank, exposure, targets, adjacent.is_some()))
            }
            (outcome, exposure) => {
                exposure.iter().for_each(|exposure| hub.remove(exposure));
                Err(outcome.err().expect("a rank with no side has failed"))
            }
        }
    }
}

/// Describes memory of this PE that is about to be exposed. Peers may need the agent to reach it.
pub(super) fn extent_of(hub: &'static Hub, bytes: Bytes<Write>) -> Result<Extent> {
    let (address, len) = (bytes.start().expose_provenance(), bytes.len());
    if address.checked_add(len).is_none_or(|end| end > isize::MAX as usize) {
        return Err(Fault::Argument
            .of(format_args!("{len} bytes at {address:#x} are past the address space")));
    }
    let place = hub.pool.locate(address, len);
    if place == Place::PRIVATE && len > 0 && hub.engine.memory.home().node().size() > 1 {
        hub.open_desk()?;
    }
    Ok(Extent { address, len, place })
}

fn card_of(hub: &Hub, exposure: &Exposure, control: Place, unit: usize) -> Card {
    let Extent { address, len, place } =
        exposure.memory.unwrap_or(Extent { address: 0, len: 0, place: Place::PRIVATE });
    Card {
        number: exposure.number as usize,
        pe: hub.engine.me().0,
        process: std::process::id() as usize,
        cookie: [hub.cookie.as_ptr().expose_provenance(), hub.cookie.load(Relaxed) as usize],
        control: control.0,
        desk: hub.desk.0.0,
        address,
        len,
        place: place.0,
        unit,
        is_dynamic: exposure.memory.is_none().into(),
    }
}

/// `adjacent` is the rank's part of the one view that an adjacent window has.
fn target_of(
    hub: &Hub,
    card: &Card,
    cards: &[Card],
    adjacent: Option<Bytes<'static, Write>>,
) -> Result<Target> {
    if card.is_dynamic != cards[0].is_dynamic {
        return Err(Fault::Peer.of("some ranks make a dynamic window, and others do not"));
    }
    let near = |()| {
        let control = Control::new(hub.pool.view(Place(card.control), Control::len(cards.len()))?);
        let process = Foreign::reach(card.process as u32, card.cookie[0], card.cookie[1] as u64);
        Ok::<_, Error>(Near { control, desk: Place(card.desk), process })
    };
    let (pe, memory) =
        (Pe(card.pe), Extent { address: card.address, len: card.len, place: Place(card.place) });
    let near = hub.engine.memory.home().has(pe).then_some(()).map(near).transpose()?;
    let (direct, known) = (Bytes::of_mut::<u8>(&mut []), Default::default());
    let mut target =
        Target { direct, unit: card.unit, near, pe, number: card.number as u64, memory, known };
    match (adjacent, target.reach(hub, memory)?) {
        (Some(part), _) => target.direct = part,
        (_, Some(Reach::Mapped(mapped))) => target.direct = mapped.0,
        _ => {}
    }
    Ok(target)
}
