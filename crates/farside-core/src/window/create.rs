//! Creating a window. Either all ranks succeed or all fail.
//!
//! The ranks agree on the ids of the window's regions, so a rank can address any other without having
//! heard from it. Only the ranks of one node exchange descriptors of their memory.

use super::access::DirectAccess;
use super::agreement::{Descriptor, Members};
use super::attachments::Extent;
use super::control::{ControlBlock, ControlWord};
use super::group::WindowGroup;
use super::region::{LocalWindow, RegionIds};
use super::registry::WindowRegistry;
use super::target::{OnNode, Requester, Shape, TargetRank};
use super::targets::TargetTable;
use crate::error::{Fault, Result};
use crate::inspect::{self, SyncObject};
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::pool::PoolOffset;
use crate::memory::regions::RegionId;
use crate::os::cross_memory::CrossMemory;
use crate::os::mapping::page_size;
use crate::pe::Pe;
use bytemuck::{Pod, Zeroable};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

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

/// What a rank tells the others of its node about its side of the window.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RankDescriptor {
    pe: usize,
    process: usize,
    cookie: [usize; 2],
    control: usize,
    request_slot: usize,
    address: usize,
    len: usize,
    pool_offset: usize,
    unit: usize,
}

/// A window that is being created.
struct Creation<'a> {
    registry: &'static WindowRegistry,
    members: &'a Members<'a>,
    /// The random number that identifies the window.
    id: u64,
}

/// The one block that holds all ranks' adjacent memory.
#[derive(Clone, Copy)]
struct AdjacentBlock {
    offset: PoolOffset,
    len: usize,
    /// Where this rank's part starts in the block.
    skip: usize,
}

/// Agrees on the window's id, and finds what its ranks' memory has in common.
fn agree_on_shape(
    members: &Members,
    requested: Result<(WindowMemory, usize)>,
) -> Result<(u64, Shape)> {
    let figures = requested.map(|(memory, unit)| {
        // A dynamic window counts as having a negative length.
        let len = match memory {
            WindowMemory::Allocated(len, _) | WindowMemory::Adjacent(len, _) => {
                len.min(i64::MAX as usize) as i64
            }
            WindowMemory::Given(bytes) => bytes.len() as i64,
            WindowMemory::Dynamic => -1,
        };
        let ids = RegionId::FIRST_FREE.0 as i64..;
        let id = if members.rank == 0 { fastrand::i64(ids) } else { 0 };
        [id, len, -len, unit as i64, -(unit as i64)]
    });
    let [id, longest, shortest, greatest_unit, least_unit] = members.agree(figures)?;
    if longest >= 0 && -shortest < 0 {
        return Err(Fault::Peer.of("some ranks make a dynamic window, and others do not"));
    }
    let common = |most: i64, least: i64| (most == -least).then_some(most.max(0) as usize);
    Ok((id as u64, [common(longest, shortest), common(greatest_unit, least_unit)]))
}

impl Creation<'_> {
    fn gather_on_node<T>(
        &self,
        mine: Result<RankDescriptor>,
        consume: impl FnOnce(&[RankDescriptor]) -> Result<T>,
    ) -> Result<T> {
        let WindowRegistry { descriptors, pool, engine, .. } = self.registry;
        self.members.gather_on_node(
            (*descriptors, pool, engine.memory.locality()),
            (self.id, mine.map(bytemuck::cast)),
            |all: Vec<Descriptor>| consume(bytemuck::cast_slice(&all)),
        )
    }

    /// Has rank 0 reserve one block for all ranks' adjacent memory.
    fn reserve_adjacent(
        &self,
        (len, align): (usize, usize),
        blocks: &mut Vec<PoolOffset>,
    ) -> Result<AdjacentBlock> {
        let rank = self.members.rank;
        let sum = |ranks: &[RankDescriptor]| {
            ranks.iter().fold(0usize, |sum, rank| sum.saturating_add(rank.len))
        };
        let mine = RankDescriptor { len, ..RankDescriptor::zeroed() };
        let (len, skip) = self.gather_on_node(Ok(mine), |all| Ok((sum(all), sum(&all[..rank]))))?;
        let reserve = || {
            let reserved = self.registry.pool.reserve(len, align.max(page_size()));
            reserved.inspect(|&offset| blocks.push(offset))
        };
        let offset = (rank == 0).then(reserve).unwrap_or(Ok(PoolOffset::PRIVATE));
        let [offset] = self.members.agree(offset.map(|offset| [offset.0 as i64]))?;
        Ok(AdjacentBlock { offset: PoolOffset(offset as usize), len, skip })
    }

    /// Makes this rank's side of the window, which takes over the `blocks`. Returns it with the pool
    /// offset of its control block.
    fn create_local(
        &self,
        (backing, unit): (WindowMemory, usize),
        adjacent: Option<AdjacentBlock>,
        blocks: &mut Vec<PoolOffset>,
    ) -> Result<(LocalWindow, PoolOffset)> {
        let (registry, size) = (self.registry, self.members.size);
        let (control_offset, control) = registry.pool.allocate(ControlBlock::len(size), 128)?;
        blocks.push(control_offset);
        // The notification counters are cleared when the program asks for some.
        control.part(0, ControlWord::counter(0, size).offset() as usize).zero();
        let bytes = match (backing, adjacent) {
            (WindowMemory::Adjacent(len, _), Some(block)) => {
                registry.pool.commit(PoolOffset(block.offset.0 + block.skip), len)?;
                // The whole block is mapped at once, so that the ranks' parts are adjacent in this
                // process too.
                Some(registry.pool.view(block.offset, block.len)?.part(block.skip, len))
            }
            (WindowMemory::Allocated(len, align), _) => {
                let align = align.max(if len < page_size() { 128 } else { page_size() });
                let (offset, bytes) = registry.pool.allocate(len, align)?;
                blocks.push(offset);
                Some(bytes)
            }
            (WindowMemory::Given(bytes), _) => Some(bytes),
            _ => None,
        };
        let memory = bytes.map(|bytes| extent_of(registry, bytes)).transpose()?;
        let control = ControlBlock::new(control);
        // The reductions that follow publish these.
        control.word(ControlWord::LEN).store(memory.map_or(0, |memory| memory.len as u64), Relaxed);
        control.word(ControlWord::UNIT).store(unit as u64, Relaxed);
        let local = LocalWindow {
            ids: RegionIds::of(self.id),
            control,
            memory,
            blocks: std::mem::take(blocks),
            attachments: Default::default(),
            handles: Default::default(),
        };
        registry.add(&local);
        Ok((local, control_offset))
    }

    /// The rows of this node's ranks.
    fn map_on_node(
        &self,
        descriptors: &[RankDescriptor],
        adjacent: Option<AdjacentBlock>,
    ) -> Result<Vec<(usize, TargetRank)>> {
        let whole = adjacent.map(|block| self.registry.pool.view(block.offset, block.len));
        let (whole, mut skip) = (whole.transpose()?, 0);
        let row = |(&rank, descriptor): (&usize, &RankDescriptor)| {
            let part = whole.map(|whole| whole.part(skip, descriptor.len));
            skip = skip.saturating_add(descriptor.len);
            self.target_of(descriptor, part).map(|target| (rank, target))
        };
        self.members.on_node.iter().zip(descriptors).map(row).collect()
    }

    /// Works out how this PE accesses the rank that `descriptor` describes. In an adjacent window,
    /// `adjacent` is that rank's part of the one mapping.
    fn target_of(
        &self,
        descriptor: &RankDescriptor,
        adjacent: Option<Bytes<'static, Write>>,
    ) -> Result<TargetRank> {
        let RankDescriptor { process, cookie, address, len, unit, .. } = *descriptor;
        let control_len = ControlBlock::len(self.members.size);
        let on_node = OnNode {
            control: ControlBlock::new(
                self.registry.pool.view(PoolOffset(descriptor.control), control_len)?,
            ),
            request_slot: PoolOffset(descriptor.request_slot),
            // SAFETY: the peer provides the cookie for this probe, and never changes it.
            process: unsafe { CrossMemory::reach(process as u32, cookie[0], cookie[1] as u64) },
        };
        let memory = Extent { address, len, pool_offset: PoolOffset(descriptor.pool_offset) };
        let ids = RegionIds::of(self.id);
        let mut target = TargetRank::on_node(
            (Pe(descriptor.pe), on_node),
            [ids.on_node, ids.control],
            (memory, unit),
        );
        match (adjacent, target.direct_access(self.registry, memory)?) {
            (Some(part), _) => target.direct = part,
            (_, Some(DirectAccess::Mapped(mapped))) => target.direct = mapped.0,
            _ => {}
        }
        Ok(target)
    }
}

impl WindowGroup {
    /// `requested` is this rank's memory and its displacement unit, or the error that keeps it from
    /// having any. If one rank requests adjacent memory, every rank must do so.
    pub(super) fn create(
        registry: &'static WindowRegistry,
        mut members: Members,
        requested: Result<(WindowMemory, usize)>,
    ) -> Result<Self> {
        members.on_node.sort_unstable();
        let own = requested.as_ref().ok().copied();
        let (id, shape) = agree_on_shape(&members, requested)?;
        let (backing, unit) = own.expect("no rank has failed");
        let (creation, mut blocks) = (Creation { registry, members: &members, id }, Vec::new());
        let adjacent = match backing {
            WindowMemory::Adjacent(len, align) => {
                Some(creation.reserve_adjacent((len, align), &mut blocks)?)
            }
            _ => None,
        };
        let mut local = None;
        let mine = creation.create_local((backing, unit), adjacent, &mut blocks);
        let mine =
            mine.map(|(made, control)| describe_rank(registry, local.insert(made), control, unit));
        blocks.into_iter().for_each(|block| _ = registry.pool.free(block));
        let meeting = registry
            .checker()
            .map(|checker| (checker, SyncObject::collective((members.pe_of)(0), id)));
        if let Some((checker, object)) = meeting {
            checker.release(object);
        }
        let on_node = creation.gather_on_node(mine, |all| creation.map_on_node(all, adjacent));
        if let (Err(_), Some(local)) = (&on_node, &local) {
            registry.remove(local);
        }
        let (on_node, local) = (on_node?, local.expect("no rank has failed"));
        if let Some((checker, object)) = meeting {
            checker.acquire(object);
            for (_, target) in on_node.iter().filter(|(rank, _)| *rank != members.rank) {
                let Extent { address, len, .. } =
                    target.memory(Requester { registry, stream: None, context: 0 }).0;
                let mapped_at = (!target.direct.is_empty()).then(|| target.direct.start().addr());
                checker.windows.add(inspect::WindowMemory {
                    window: id,
                    pe: target.pe,
                    address,
                    len,
                    mapped_at,
                });
            }
        }
        let regions = [local.ids.off_node, local.ids.control];
        let targets = TargetTable::new((members.size, members.pe_of), on_node, regions, shape);
        Ok(Self::new(registry, members.rank, Arc::new(local), targets, adjacent.is_some()))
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
    }
}
