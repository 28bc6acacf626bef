//! Memory that joins a window after its creation: attachments and memory handles.

use super::access::DirectAccess;
use super::attachments::{AttachmentTable, Attachments, Extent, HandleKey};
use super::create::extent_of;
use super::handle::Window;
use super::region::Coverage;
use super::transfer::Addressing;
use crate::error::{Fault, Result};
use crate::kernel::bytes::{Bytes, Write};
use crate::kernel::hash::digest;
use crate::memory::pool::PoolOffset;
use crate::memory::regions::RegionId;
use crate::sync::lock;
use bytemuck::{Pod, Zeroable};
use std::sync::Arc;

/// Names some memory of one rank, for the other ranks of one window. A handle is validated before
/// use, so any bit pattern is safe.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MemoryHandle {
    rank: usize,
    key: [u64; 2],
    address: usize,
    len: usize,
    /// A hash of the other fields and of the window's identity.
    checksum: u64,
}

impl MemoryHandle {
    /// The rank whose memory the handle names.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The length of that memory in bytes.
    pub fn bytes(&self) -> usize {
        self.len
    }
}

impl Window {
    fn edit_attachments<T>(
        &self,
        work: impl FnOnce(&mut AttachmentTable, Attachments) -> Result<T>,
    ) -> Result<T> {
        let local = &self.group.local;
        self.group.target(self.rank())?;
        work(&mut lock(&local.attachments), Attachments(local.control, &self.registry().pool))
    }

    /// Whether this is a dynamic window, whose displacements are addresses of attached memory.
    pub fn is_dynamic(&self) -> bool {
        matches!(self.addressing, Addressing::Attached)
    }

    /// If this window is a view of one of this rank's own handles, keeps that handle from being
    /// revoked until the result is dropped.
    pub fn pin(&self) -> Result<Option<impl Drop + use<>>> {
        let (Addressing::Handle(key, ..), true) =
            (self.addressing, self.view_rank == Some(self.rank()))
        else {
            return Ok(None);
        };
        let pinned = Attachments(self.group.local.control, &self.registry().pool).pin(key);
        pinned
            .map(|(_, pin)| Some(pin))
            .ok_or_else(|| Fault::Range.of("the memory handle has been released"))
    }

    fn must_be_dynamic(&self) -> Result<()> {
        self.is_dynamic()
            .then_some(())
            .ok_or_else(|| Fault::Flavour.of("the window is not dynamic"))
    }

    /// Lets peers access `memory` by its addresses. It must stay valid until it has been detached.
    pub fn attach(&self, memory: Bytes<'static, Write>) -> Result<()> {
        self.must_be_dynamic()?;
        self.edit_attachments(|table, attachments| {
            let extent = extent_of(self.registry(), memory)?;
            table
                .attach(attachments, extent)
                .map(|()| self.registry().watch(self.group.local.ids, extent))
        })
    }

    /// Detaches the attachment that starts at `address`. It waits for the peers that have a key for it.
    pub fn detach(&self, address: usize) -> Result<()> {
        self.must_be_dynamic()?;
        let len = self.edit_attachments(|table, attachments| table.detach(attachments, address))?;
        if let Some(checker) = self.group.checker() {
            checker.windows.remove(self.group.id(), Some((self.registry().engine.me(), address)));
        }
        if let Some(network) = self.registry().engine.network() {
            network.revoke(self.group.local.ids.off_node, address as u64..(address + len) as u64);
        }
        Ok(())
    }

    /// The bytes from `address` to the end of the attachment of `rank` that holds it. The result is
    /// empty unless this process can load and store them.
    pub fn shared_at(&self, rank: usize, address: usize) -> Result<Bytes<'static, Write>> {
        self.must_be_dynamic()?;
        let target = self.group.target(rank)?;
        let missing =
            || Fault::Range.of(format_args!("rank {rank} has attached nothing at {address:#x}"));
        let attachment = target.find(self.group.requester(), address, true).ok_or_else(missing)?;
        self.prepare_address(target, attachment)?;
        Ok(match target.direct_access(self.registry(), attachment)? {
            Some(DirectAccess::Mapped(memory)) => {
                memory.part(address as isize, attachment.end() - address)
            }
            _ => Bytes::of_mut::<u8>(&mut []),
        })
    }

    fn checksum(&self, MemoryHandle { rank, key, address, len, .. }: MemoryHandle) -> Option<u64> {
        (rank < self.size())
            .then(|| digest((self.group.local.ids.control.0, rank, key, address, len)))
    }

    fn verified(&self, handle: MemoryHandle) -> Result<HandleKey> {
        let is_valid = self.checksum(handle) == Some(handle.checksum)
            && handle.address.saturating_add(handle.len) <= isize::MAX as usize;
        is_valid
            .then_some(HandleKey(handle.key[0], handle.key[1]))
            .ok_or_else(|| Fault::Argument.of("that is no memory handle of this window"))
    }

    /// Makes a handle of `memory`, which must stay valid until the handle has been revoked.
    pub fn grant(&self, memory: Bytes<'static, Write>) -> Result<MemoryHandle> {
        let extent = extent_of(self.registry(), memory)?;
        let HandleKey(number, token) = self.edit_attachments(|table, attachments| {
            let local = &self.group.local;
            let region = self.registry().region(local.control, Coverage::Handle(extent), 0);
            let id = self.registry().engine.regions.add(region);
            table
                .grant(attachments, extent, id.0)
                .inspect(|_| _ = lock(&local.handles).insert(id))
                .inspect_err(|_| self.registry().engine.regions.remove(id))
        })?;
        let handle = MemoryHandle {
            rank: self.rank(),
            key: [number, token],
            address: extent.address,
            len: extent.len,
            checksum: 0,
        };
        Ok(MemoryHandle { checksum: self.checksum(handle).unwrap_or(0), ..handle })
    }

    /// Revokes a handle of this rank. No peer touches its memory afterwards.
    pub fn revoke(&self, handle: MemoryHandle) -> Result<()> {
        let key = self.verified(handle)?;
        let is_revoked = self.edit_attachments(|table, attachments| {
            Ok(handle.rank == self.rank() && table.revoke(attachments, key))
        })?;
        if !is_revoked {
            return Err(
                Fault::Argument.of("the memory handle is another rank's, or has been released")
            );
        }
        lock(&self.group.local.handles).remove(&RegionId(key.1));
        self.registry().remove_handle(RegionId(key.1));
        Ok(())
    }

    /// Makes a view: a window of the first `len` bytes that a handle names. The call is local, and
    /// waits for no peer.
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
        let extent = Extent { address: handle.address, len, pool_offset: PoolOffset::PRIVATE };
        Ok(self.child(
            self.context.clone(),
            (Addressing::Handle(key, extent, unit), Some(handle.rank)),
        ))
    }
}
