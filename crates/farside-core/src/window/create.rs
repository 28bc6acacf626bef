//! Making a window. Its ranks exchange cards, and all succeed or all fail.

use super::access::DirectAccess;
use super::attachments::Extent;
use super::control::Control;
use super::group::WindowGroup;
use super::region::{Coverage, Exposure};
use super::registry::WindowRegistry;
use super::target::{OnNode, Target};
use crate::error::{Error, Fault, Result};
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::pool::PoolOffset;
use crate::memory::regions::RegionId;
use crate::os::cross_memory::CrossMemory;
use crate::os::mapping::page_size;
use crate::pe::Pe;
use bytemuck::{Pod, Zeroable};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// What one rank tells the others in one exchange.
pub type ExchangeWords = [usize; 14];

/// Returns every rank's words, in order. All ranks call it together.
pub type Gather<'a> = &'a dyn Fn(ExchangeWords) -> Result<Vec<ExchangeWords>>;

/// Where a rank's memory comes from. All ranks give the same kind.
#[derive(Clone, Copy)]
pub enum WindowMemory {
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
    /// The rows of the rank's memory and of its control block. The first is 0 if the rank has failed.
    id: usize,
    control_id: usize,
    pe: usize,
    process: usize,
    cookie: [usize; 2],
    control: usize,
    request_slot: usize,
    address: usize,
    len: usize,
    place: usize,
    unit: usize,
    is_dynamic: usize,
    unused: usize,
}

/// Gives every rank's words, unless some rank has failed. The first word is not 0.
fn share(gather: Gather, mine: Result<ExchangeWords>) -> Result<Vec<ExchangeWords>> {
    let all = gather(*mine.as_ref().unwrap_or(&ExchangeWords::default()))?;
    mine?;
    match all.iter().position(|words| words[0] == 0) {
        Some(rank) => {
            Err(Fault::Peer.of(format_args!("rank {rank} could not make its side of the window")))
        }
        None => Ok(all),
    }
}

fn tell(figure: usize) -> ExchangeWords {
    std::array::from_fn(|index| if index == 0 { 1 } else { figure })
}

/// The place of all ranks' adjacent memory, its length, and where this rank's starts in it.
fn lay_out(
    registry: &WindowRegistry,
    (rank, gather): (usize, Gather),
    (len, align): (usize, usize),
    blocks: &mut Vec<PoolOffset>,
) -> Result<(PoolOffset, usize, usize)> {
    let lens = share(gather, Ok(tell(len)))?;
    let sum = |ranks: &[ExchangeWords]| {
        ranks.iter().fold(0usize, |sum, words| sum.saturating_add(words[1]))
    };
    let reserve = || {
        registry
            .pool
            .reserve(sum(&lens), align.max(page_size()))
            .inspect(|&place| blocks.push(place))
    };
    let place = (rank == 0).then(reserve).unwrap_or(Ok(PoolOffset::PRIVATE));
    Ok((
        PoolOffset(share(gather, place.map(|place| tell(place.0)))?[0][1]),
        sum(&lens),
        sum(&lens[..rank]),
    ))
}

impl WindowGroup {
    /// `wish` is this rank's memory and its unit, or the reason why it has none. If one rank's is adjacent,
    /// so is every rank's, and none has failed.
    pub(super) fn create(
        registry: &'static WindowRegistry,
        (rank, size): (usize, usize),
        gather: Gather,
        wish: Result<(WindowMemory, usize)>,
    ) -> Result<Self> {
        let mut blocks = Vec::new();
        let adjacent = match wish {
            Ok((WindowMemory::Adjacent(len, align), _)) => {
                Some(lay_out(registry, (rank, gather), (len, align), &mut blocks)?)
            }
            _ => None,
        };
        // One view of it all, so that the ranks' addresses here are adjacent too.
        let whole = || adjacent.map(|(place, len, _)| registry.pool.view(place, len)).transpose();
        let expose = |(backing, unit)| {
            let (place, control) = registry.pool.allocate(Control::len(size), 128)?;
            blocks.push(place);
            control.zero();
            let bytes = match (backing, adjacent.zip(whole()?)) {
                (WindowMemory::Adjacent(len, _), Some(((PoolOffset(start), _, skip), whole))) => {
                    registry.pool.commit(PoolOffset(start + skip), len)?;
                    Some(whole.part(skip, len))
                }
                (WindowMemory::Allocated(len, align), _) => {
                    let (place, bytes) = registry.pool.allocate(
                        len,
                        align.max(if len < page_size() { 128 } else { page_size() }),
                    )?;
                    blocks.push(place);
                    Some(bytes)
                }
                (WindowMemory::Given(bytes), _) => Some(bytes),
                _ => None,
            };
            let memory = bytes.map(|bytes| extent_of(registry, bytes)).transpose()?;
            let control = Control::new(control);
            let exposure = Exposure {
                id: registry
                    .add_region(control, memory.map_or(Coverage::Attached, Coverage::Fixed)),
                control_id: registry.engine.regions.add(Arc::new(control)),
                control,
                memory,
                blocks: std::mem::take(&mut blocks),
                attachments: Default::default(),
                handles: Default::default(),
            };
            Ok((Arc::new(exposure), place, unit))
        };
        let side = wish.and_then(expose);
        blocks.into_iter().for_each(|block| _ = registry.pool.free(block));
        let exposure = side.as_ref().ok().map(|side| side.0.clone());

        let connect = || {
            let cards = share(
                gather,
                side.map(|(exposure, control, unit)| {
                    bytemuck::cast(card_of(registry, &exposure, control, unit))
                }),
            )?;
            let cards: &[Card] = bytemuck::cast_slice(&cards);
            let (whole, mut skip) = (whole()?, 0);
            let next_target = |card: &Card| {
                let adjacent = whole.map(|whole| whole.part(skip, card.len));
                skip = skip.saturating_add(card.len);
                target_of(registry, card, cards, adjacent)
            };
            let (targets, verdict) = match cards.iter().map(next_target).collect() {
                Ok(targets) => (targets, Ok(tell(0))),
                Err(error) => (Box::default(), Err::<_, Error>(error)),
            };
            share(gather, verdict).map(|_| targets)
        };
        match (connect(), exposure) {
            (Ok(targets), Some(exposure)) => {
                Ok(Self::new(registry, rank, exposure, targets, adjacent.is_some()))
            }
            (outcome, exposure) => {
                if let Some(exposure) = exposure {
                    registry.remove(&exposure, std::iter::empty());
                }
                Err(outcome.err().expect("a rank with no side has failed"))
            }
        }
    }
}

/// Describes memory of this PE that is about to be exposed. Peers may need the agent to reach it.
pub(super) fn extent_of(registry: &'static WindowRegistry, bytes: Bytes<Write>) -> Result<Extent> {
    let (address, len) = (bytes.start().expose_provenance(), bytes.len());
    if address.checked_add(len).is_none_or(|end| end > isize::MAX as usize) {
        return Err(Fault::Argument
            .of(format_args!("{len} bytes at {address:#x} are past the address space")));
    }
    let place = registry.pool.locate(address, len);
    if place == PoolOffset::PRIVATE
        && len > 0
        && registry.engine.memory.locality().node().size() > 1
    {
        registry.open_request_slot()?;
    }
    Ok(Extent { address, len, place })
}

fn card_of(
    registry: &WindowRegistry,
    exposure: &Exposure,
    control: PoolOffset,
    unit: usize,
) -> Card {
    let Extent { address, len, place } =
        exposure.memory.unwrap_or(Extent { address: 0, len: 0, place: PoolOffset::PRIVATE });
    Card {
        id: exposure.id.0 as usize,
        control_id: exposure.control_id.0 as usize,
        unused: 0,
        pe: registry.engine.me().0,
        process: std::process::id() as usize,
        cookie: [
            registry.cookie.as_ptr().expose_provenance(),
            registry.cookie.load(Relaxed) as usize,
        ],
        control: control.0,
        request_slot: registry.request_slot.0.0,
        address,
        len,
        place: place.0,
        unit,
        is_dynamic: exposure.memory.is_none().into(),
    }
}

/// `adjacent` is the rank's part of the one view that an adjacent window has.
fn target_of(
    registry: &WindowRegistry,
    card: &Card,
    cards: &[Card],
    adjacent: Option<Bytes<'static, Write>>,
) -> Result<Target> {
    if card.is_dynamic != cards[0].is_dynamic {
        return Err(Fault::Peer.of("some ranks make a dynamic window, and others do not"));
    }
    let on_node = |()| {
        let control =
            Control::new(registry.pool.view(PoolOffset(card.control), Control::len(cards.len()))?);
        // SAFETY: the peer offers this word for the probe, and never changes it.
        let process = unsafe {
            CrossMemory::reach(card.process as u32, card.cookie[0], card.cookie[1] as u64)
        };
        Ok::<_, Error>(OnNode { control, request_slot: PoolOffset(card.request_slot), process })
    };
    let (pe, memory) = (
        Pe(card.pe),
        Extent { address: card.address, len: card.len, place: PoolOffset(card.place) },
    );
    let on_node =
        registry.engine.memory.locality().has(pe).then_some(()).map(on_node).transpose()?;
    let (direct, known) = (Bytes::of_mut::<u8>(&mut []), Default::default());
    let mut target = Target {
        direct,
        unit: card.unit,
        on_node,
        pe,
        id: RegionId(card.id as u64),
        control_id: RegionId(card.control_id as u64),
        memory,
        known,
    };
    match (adjacent, target.reach(registry, memory)?) {
        (Some(part), _) => target.direct = part,
        (_, Some(DirectAccess::Mapped(mapped))) => target.direct = mapped.0,
        _ => {}
    }
    Ok(target)
}
