//! Memory that joins a window after it has been made: attached regions, and memory handles.

use super::access::DirectAccess;
use super::attachments::{AttachmentTable, Attachments, Extent, Key};
use super::create::extent_of;
use super::handle::Window;
use super::region::Coverage;
use super::transfer::Space;
use crate::error::{Fault, Result};
use crate::kernel::bytes::{Bytes, Write};
use crate::kernel::hash::digest;
use crate::memory::pool::PoolOffset;
use crate::memory::regions::RegionId;
use crate::sync::lock;
use bytemuck::{Pod, Zeroable};
use std::sync::Arc;

/// Names some memory of one rank, for the other ranks of one window. Any bytes are safe to use as one.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MemoryHandle {
    rank: usize,
    key: [u64; 2],
    address: usize,
    len: usize,
    /// Of the rest, and of the window.
    seal: u64,
}

impl MemoryHandle {
    /// The rank whose memory it names.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The bytes that it names.
    pub fn bytes(&self) -> usize {
        self.len
    }
}

impl Window {
    fn edit<T>(
        &self,
        work: impl FnOnce(&mut AttachmentTable, Attachments) -> Result<T>,
    ) -> Result<T> {
        let exposure = &self.group.exposure;
        self.group.target(self.rank())?;
        work(&mut lock(&exposure.attachments), Attachments(exposure.control, &self.registry().pool))
    }

    /// Whether its displacements are the addresses of attached regions.
    pub fn is_dynamic(&self) -> bool {
        matches!(self.space, Space::Attached)
    }

    /// If it is the view of a handle of this rank, that is not revoked while the result lives.
    pub fn pin(&self) -> Result<Option<impl Drop + use<>>> {
        let (Space::Handle(key, ..), true) = (self.space, self.only == Some(self.rank())) else {
            return Ok(None);
        };
        let pinned = Attachments(self.group.exposure.control, &self.registry().pool).pin(key);
        pinned
            .map(|(_, pin)| Some(pin))
            .ok_or_else(|| Fault::Range.of("the memory handle has been released"))
    }

    fn must_be_dynamic(&self) -> Result<()> {
        self.is_dynamic()
            .then_some(())
            .ok_or_else(|| Fault::Flavour.of("the window is not dynamic"))
    }

    /// Lets peers reach `memory` by its addresses. It lasts until it has been detached.
    pub fn attach(&self, memory: Bytes<'static, Write>) -> Result<()> {
        self.must_be_dynamic()?;
        self.edit(|book, regions| book.attach(regions, extent_of(self.registry(), memory)?))
    }

    /// Ends that for the region that starts at `address`.
    pub fn detach(&self, address: usize) -> Result<()> {
        self.must_be_dynamic()?;
        self.edit(|book, regions| book.detach(regions, address))
    }

    /// What `rank` has attached from `address` on, if this process can load and store it. Otherwise none.
    pub fn shared_at(&self, rank: usize, address: usize) -> Result<Bytes<'static, Write>> {
        self.must_be_dynamic()?;
        let target = self.group.target(rank)?;
        let missing =
            || Fault::Range.of(format_args!("rank {rank} has attached nothing at {address:#x}"));
        let region = target.find(self.group.origin(), address, true).ok_or_else(missing)?;
        self.invalidate_holes(target, region)?;
        Ok(match target.reach(self.registry(), region)? {
            Some(DirectAccess::Mapped(memory)) => {
                memory.part(address as isize, region.end() - address)
            }
            _ => Bytes::of_mut::<u8>(&mut []),
        })
    }

    fn seal(&self, MemoryHandle { rank, key, address, len, .. }: MemoryHandle) -> Option<u64> {
        Some(digest((self.group.targets.get(rank)?.id.0, key, address, len)))
    }

    fn verified(&self, handle: MemoryHandle) -> Result<Key> {
        let is_whole = self.seal(handle) == Some(handle.seal)
            && handle.address.saturating_add(handle.len) <= isize::MAX as usize;
        is_whole
            .then_some(Key(handle.key[0], handle.key[1]))
            .ok_or_else(|| Fault::Argument.of("that is no memory handle of this window"))
    }

    /// Makes a handle of `memory`, which lasts until that has been revoked.
    pub fn grant(&self, memory: Bytes<'static, Write>) -> Result<MemoryHandle> {
        let extent = extent_of(self.registry(), memory)?;
        let Key(number, token) = self.edit(|book, regions| {
            let exposure = &self.group.exposure;
            let id = self.registry().add_region(exposure.control, Coverage::Handle(extent));
            lock(&exposure.handles).insert(id);
            book.grant(regions, extent, id.0)
        })?;
        let handle = MemoryHandle {
            rank: self.rank(),
            key: [number, token],
            address: extent.address,
            len: extent.len,
            seal: 0,
        };
        Ok(MemoryHandle { seal: self.seal(handle).unwrap_or(0), ..handle })
    }

    /// Ends a handle of this rank. No peer touches its memory afterwards.
    pub fn revoke(&self, handle: MemoryHandle) -> Result<()> {
        let key = self.verified(handle)?;
        let is_revoked =
            self.edit(|book, regions| Ok(handle.rank == self.rank() && book.revoke(regions, key)))?;
        if !is_revoked {
            return Err(
                Fault::Argument.of("the memory handle is another rank's, or has been released")
            );
        }
        lock(&self.group.exposure.handles).remove(&RegionId(key.1));
        self.registry().engine.regions.remove(RegionId(key.1));
        Ok(())
    }

    /// A window of the first `len` bytes that a handle names. It waits for nobody.
    pub fn view(
        self: &Arc<Self>,
        handle: MemoryHandle,
        len: usize,
        unit: usize,
    ) -> Result<Arc<Self>> {
        let key = self.verified(handle)?;
        if len > handle.len {
            return Err(Fault::Range
                .of(format_args!("the memory handle has {} bytes, not {len}", handle.len)));
        }
        let extent = Extent { address: handle.address, len, place: PoolOffset::PRIVATE };
        Ok(self.child(self.context.clone(), (Space::Handle(key, extent, unit), Some(handle.rank))))
    }
}
