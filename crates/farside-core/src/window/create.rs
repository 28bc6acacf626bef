//! Creating a window. The ranks exchange descriptors of their memory, and either all succeed or all
//! fail.

use super::access::DirectAccess;
use super::attachments::Extent;
use super::control::ControlBlock;
use super::group::WindowGroup;
use super::region::{Coverage, LocalWindow};
use super::registry::WindowRegistry;
use super::target::{OnNode, TargetRank};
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

/// A collective all-gather: it returns every rank's words, in rank order.
pub type Gather<'a> = &'a dyn Fn(ExchangeWords) -> Result<Vec<ExchangeWords>>;

/// Where a rank's memory comes from. All ranks must pass the same variant.
#[derive(Clone, Copy)]
pub enum WindowMemory {
    /// Memory from the pool: a length in bytes, and an alignment that is a power of two.
    Allocated(usize, usize),
    /// Like `Allocated`, but each rank's memory directly follows the previous rank's. All ranks
    /// must be on one node.
    Adjacent(usize, usize),
    /// The program's own memory, which must stay valid until the window has been freed.
    Given(Bytes<'static, Write>),
    /// No memory yet. The program attaches some later.
    Dynamic,
}

/// What a rank tells the others about its side of the window.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RankDescriptor {
    /// The regions of the rank's memory and of its control block. `id` is 0 if the rank has failed.
    id: usize,
    control_id: usize,
    pe: usize,
    process: usize,
    cookie: [usize; 2],
    control: usize,
    request_slot: usize,
    address: usize,
    len: usize,
    pool_offset: usize,
    unit: usize,
    is_dynamic: usize,
    unused: usize,
}

/// Returns every rank's words, or an error if any rank has failed. A rank reports failure by
/// sending zeros, so the first word of `mine` must not be 0.
fn all_gather(gather: Gather, mine: Result<ExchangeWords>) -> Result<Vec<ExchangeWords>> {
    let all = gather(*mine.as_ref().unwrap_or(&ExchangeWords::default()))?;
    mine?;
    match all.iter().position(|words| words[0] == 0) {
        Some(rank) => {
            Err(Fault::Peer.of(format_args!("rank {rank} could not make its side of the window")))
        }
        None => Ok(all),
    }
}

/// Words for [`all_gather`] that carry one number, at index 1.
fn words_of(value: usize) -> ExchangeWords {
    std::array::from_fn(|index| if index == 0 { 1 } else { value })
}

/// Reserves one block for all ranks' adjacent memory. Returns the block's pool offset, its length,
/// and the offset of this rank's part in it.
fn reserve_adjacent(
    registry: &WindowRegistry,
    (rank, gather): (usize, Gather),
    (len, align): (usize, usize),
    blocks: &mut Vec<PoolOffset>,
) -> Result<(PoolOffset, usize, usize)> {
    let lens = all_gather(gather, Ok(words_of(len)))?;
    let sum = |ranks: &[ExchangeWords]| {
        ranks.iter().fold(0usize, |sum, words| sum.saturating_add(words[1]))
    };
    let reserve = || {
        registry
            .pool
            .reserve(sum(&lens), align.max(page_size()))
            .inspect(|&pool_offset| blocks.push(pool_offset))
    };
    let pool_offset = (rank == 0).then(reserve).unwrap_or(Ok(PoolOffset::PRIVATE));
    Ok((
        PoolOffset(
            all_gather(gather, pool_offset.map(|pool_offset| words_of(pool_offset.0)))?[0][1],
        ),
        sum(&lens),
        sum(&lens[..rank]),
    ))
}

impl WindowGroup {
    /// `requested` is this rank's memory and its displacement unit, or the error that keeps it from
    /// having any. If one rank requests adjacent memory, every rank must do so, and none may pass
    /// an error.
    pub(super) fn create(
        registry: &'static WindowRegistry,
        (rank, size): (usize, usize),
        gather: Gather,
        requested: Result<(WindowMemory, usize)>,
    ) -> Result<Self> {
        let mut blocks = Vec::new();
        let adjacent = match requested {
            Ok((WindowMemory::Adjacent(len, align), _)) => {
                Some(reserve_adjacent(registry, (rank, gather), (len, align), &mut blocks)?)
            }
            _ => None,
        };
        // The whole block is mapped at once, so that the ranks' parts are adjacent in this process
        // too.
        let whole = || {
            adjacent.map(|(pool_offset, len, _)| registry.pool.view(pool_offset, len)).transpose()
        };
        let create_local = |(backing, unit)| {
            let (pool_offset, control) = registry.pool.allocate(ControlBlock::len(size), 128)?;
            blocks.push(pool_offset);
            control.zero();
            let bytes = match (backing, adjacent.zip(whole()?)) {
                (WindowMemory::Adjacent(len, _), Some(((PoolOffset(start), _, skip), whole))) => {
                    registry.pool.commit(PoolOffset(start + skip), len)?;
                    Some(whole.part(skip, len))
                }
                (WindowMemory::Allocated(len, align), _) => {
                    let (pool_offset, bytes) = registry.pool.allocate(
                        len,
                        align.max(if len < page_size() { 128 } else { page_size() }),
                    )?;
                    blocks.push(pool_offset);
                    Some(bytes)
                }
                (WindowMemory::Given(bytes), _) => Some(bytes),
                _ => None,
            };
            let memory = bytes.map(|bytes| extent_of(registry, bytes)).transpose()?;
            let control = ControlBlock::new(control);
            let local = LocalWindow {
                id: registry
                    .add_region(control, memory.map_or(Coverage::Attached, Coverage::Fixed)),
                control_id: registry.engine.regions.add(Arc::new(control)),
                control,
                memory,
                blocks: std::mem::take(&mut blocks),
                attachments: Default::default(),
                handles: Default::default(),
            };
            Ok((Arc::new(local), pool_offset, unit))
        };
        let created = requested.and_then(create_local);
        blocks.into_iter().for_each(|block| _ = registry.pool.free(block));
        let local = created.as_ref().ok().map(|(local, ..)| local.clone());

        let connect = || {
            let descriptors = all_gather(
                gather,
                created.map(|(local, control, unit)| {
                    bytemuck::cast(describe_rank(registry, &local, control, unit))
                }),
            )?;
            let descriptors: &[RankDescriptor] = bytemuck::cast_slice(&descriptors);
            let whole = whole()?;
            let mut skip = 0;
            let next_target = |descriptor: &RankDescriptor| {
                let adjacent = whole.map(|whole| whole.part(skip, descriptor.len));
                skip = skip.saturating_add(descriptor.len);
                target_of(registry, descriptor, descriptors, adjacent)
            };
            let (targets, outcome) = match descriptors.iter().map(next_target).collect() {
                Ok(targets) => (targets, Ok(words_of(0))),
                Err(error) => (Box::default(), Err::<_, Error>(error)),
            };
            all_gather(gather, outcome).map(|_| targets)
        };
        match (connect(), local) {
            (Ok(targets), Some(local)) => {
                Ok(Self::new(registry, rank, local, targets, adjacent.is_some()))
            }
            (outcome, local) => {
                if let Some(local) = local {
                    registry.remove(&local, std::iter::empty());
                }
                Err(outcome.err().expect("a rank with no local window has failed"))
            }
        }
    }
}

/// Describes memory of this PE that is about to join a window. If the node's other PEs cannot map
/// that memory, this also opens the request slot for them.
pub(super) fn extent_of(registry: &'static WindowRegistry, bytes: Bytes<Write>) -> Result<Extent> {
    let (address, len) = (bytes.start().expose_provenance(), bytes.len());
    if address.checked_add(len).is_none_or(|end| end > isize::MAX as usize) {
        return Err(Fault::Argument
            .of(format_args!("{len} bytes at {address:#x} are past the address space")));
    }
    let pool_offset = registry.pool.locate(address, len);
    if pool_offset == PoolOffset::PRIVATE
        && len > 0
        && registry.engine.memory.locality().node().size() > 1
    {
        registry.open_request_slot()?;
    }
    Ok(Extent { address, len, pool_offset })
}

fn describe_rank(
    registry: &WindowRegistry,
    local: &LocalWindow,
    control: PoolOffset,
    unit: usize,
) -> RankDescriptor {
    let Extent { address, len, pool_offset } =
        local.memory.unwrap_or(Extent { address: 0, len: 0, pool_offset: PoolOffset::PRIVATE });
    RankDescriptor {
        id: local.id.0 as usize,
        control_id: local.control_id.0 as usize,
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
        pool_offset: pool_offset.0,
        unit,
        is_dynamic: local.memory.is_none().into(),
    }
}

/// Works out how this PE accesses the rank that `descriptor` describes. In an adjacent window,
/// `adjacent` is that rank's part of the one mapping.
fn target_of(
    registry: &WindowRegistry,
    descriptor: &RankDescriptor,
    descriptors: &[RankDescriptor],
    adjacent: Option<Bytes<'static, Write>>,
) -> Result<TargetRank> {
    if descriptor.is_dynamic != descriptors[0].is_dynamic {
        return Err(Fault::Peer.of("some ranks make a dynamic window, and others do not"));
    }
    let map_on_node = || {
        let control = ControlBlock::new(
            registry
                .pool
                .view(PoolOffset(descriptor.control), ControlBlock::len(descriptors.len()))?,
        );
        // SAFETY: the peer provides the cookie for this probe, and never changes it.
        let process = unsafe {
            CrossMemory::reach(
                descriptor.process as u32,
                descriptor.cookie[0],
                descriptor.cookie[1] as u64,
            )
        };
        Ok::<_, Error>(OnNode {
            control,
            request_slot: PoolOffset(descriptor.request_slot),
            process,
        })
    };
    let pe = Pe(descriptor.pe);
    let memory = Extent {
        address: descriptor.address,
        len: descriptor.len,
        pool_offset: PoolOffset(descriptor.pool_offset),
    };
    let on_node = registry.engine.memory.locality().has(pe).then(map_on_node).transpose()?;

    let mut target = TargetRank {
        direct: Bytes::of_mut::<u8>(&mut []),
        unit: descriptor.unit,
        on_node,
        pe,
        id: RegionId(descriptor.id as u64),
        control_id: RegionId(descriptor.control_id as u64),
        memory,
        attachment_cache: Default::default(),
    };
    match (adjacent, target.direct_access(registry, memory)?) {
        (Some(part), _) => target.direct = part,
        (_, Some(DirectAccess::Mapped(mapped))) => target.direct = mapped.0,
        _ => {}
    }
    Ok(target)
}
