//! Which kind of memory an address is in, and so whether the CPU or the GPU can reach it.

use crate::staging::CopySlot;
use farside_core::api::{Access, Bytes, Engine, Error, Offset, Pe, Result, Span, Target};
use std::collections::BTreeMap;
use std::ops::Range;

/// Where a buffer starts.
#[derive(Clone, Copy)]
pub enum Location {
    /// Host memory of this node. The CPU can reach it, and so can the GPU if it is pinned as one piece.
    Host { address: usize, is_pinned: bool },
    /// Device memory that this PE's GPU can address.
    Device(usize),
    /// A buffer of this process on another GPU. Only a CUDA stream's own copies reach it.
    OtherGpu(usize),
    /// The device heap of a PE of this node to which this GPU has no peer access, at an address of that PE's process.
    Peer(Pe, usize),
    /// Symmetric memory or the device heap of a PE on another node.
    OffNode(Pe, Offset),
}

impl Location {
    pub fn plus(self, bytes: usize) -> Self {
        match self {
            Self::Host { address, is_pinned } => Self::Host { address: address + bytes, is_pinned },
            Self::Device(address) => Self::Device(address + bytes),
            Self::OtherGpu(address) => Self::OtherGpu(address + bytes),
            Self::Peer(pe, address) => Self::Peer(pe, address + bytes),
            Self::OffNode(pe, offset) => Self::OffNode(pe, Offset(offset.0 + bytes as u64)),
        }
    }

    /// Whether this is device memory, of this node or of another.
    pub fn is_device_memory(self) -> bool {
        match self {
            Self::Host { .. } => false,
            Self::Device(_) | Self::OtherGpu(_) | Self::Peer(..) => true,
            Self::OffNode(_, offset) => offset.is_on_device(),
        }
    }

    /// The address by which a CUDA stream reaches this location, if it can.
    pub fn on_gpu(self) -> Option<usize> {
        match self {
            Self::Host { address, is_pinned: true }
            | Self::Device(address)
            | Self::OtherGpu(address) => Some(address),
            _ => None,
        }
    }
}

/// The addresses at which this PE's GPU sees one PE's heaps, or 0 for a heap that it cannot reach.
/// The layout is that of `peer` in `shmemx_cuda.cuh`.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct PeerBases {
    pub heap: usize,
    pub device_heap: usize,
    /// Whether this GPU's atomics work on that PE's device heap.
    pub has_atomics: usize,
}

/// The symmetric memory, as this PE's GPU sees it.
pub struct Locations {
    pub engine: &'static Engine,
    /// How many bytes are pinned at the start of each on-node PE's symmetric heap.
    pub pinned: usize,
    /// The addresses of this PE's device heap.
    pub device_heap: Range<usize>,
    pub peers: Box<[PeerBases]>,
    /// In ascending order, where each of CUDA's registrations of the pinned heaps ends.
    pub pinned_ends: Vec<usize>,
    /// For this PE, and for the node's others if they have device heaps: the copy slot, and where the device heap starts in that PE's process.
    pub slots: BTreeMap<Pe, (CopySlot, usize)>,
}

impl Locations {
    /// The `len` bytes at a location, as the operand of a step that the agent takes. On this node
    /// the step is a plain copy, even under `--reorder`. So the step is complete as soon as the
    /// agent has taken it, like the GPU's own copies.
    ///
    /// # Safety
    /// The location has those bytes, and they allow access `A` until the step has been taken.
    pub unsafe fn target<A: Access>(&self, location: Location, len: usize) -> Target<A> {
        // SAFETY: the caller's promise, and an `OffNode` location names a PE of another node.
        unsafe {
            match location {
                Location::Host { address, .. } => {
                    Target::local(Bytes::new(std::ptr::with_exposed_provenance(address), len))
                }
                Location::OffNode(pe, offset) => {
                    Target(Span::off_node(offset, len, self.engine.memory.locality()), pe)
                }
                _ => {
                    unreachable!("only a GPU reaches this node's device memory")
                }
            }
        }
    }

    /// Host memory that lies in the pinned part of a heap.
    pub fn in_pinned_heap(&self, address: usize, len: usize) -> Location {
        let end = self.pinned_ends.get(self.pinned_ends.partition_point(|&end| end <= address));
        Location::Host { address, is_pinned: end.is_some_and(|&end| len <= end - address) }
    }

    /// A byte of the device heap of `pe`.
    pub fn in_device_heap(&self, offset: usize, pe: Pe) -> Location {
        match (self.peers[pe.0].device_heap, self.slots.get(&pe)) {
            (0, Some((_, start))) => Location::Peer(pe, start + offset),
            (0, None) => Location::OffNode(pe, Offset(Offset::DEVICE.0 + offset as u64)),
            (start, _) => Location::Device(start + offset),
        }
    }

    pub fn pe(&self, pe: isize) -> Result<Pe> {
        let size = self.peers.len();
        Some(Pe(pe as usize)).filter(|pe| pe.0 < size).ok_or(Error::NoSuchPe {
            argument: "pe",
            rank: pe,
            size,
        })
    }

    /// Finds `pe`'s copy of the `len` symmetric bytes at `address`. `argument` is the name that an
    /// error gives to the address.
    pub fn symmetric<A: Access>(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
        pe: Pe,
    ) -> Result<Location> {
        if !self.device_heap.contains(&address) {
            let span = self.engine.memory.span::<A>(argument, address, len)?;
            let is_pinned =
                !span.is_private() && span.offset().0 + len as u64 <= self.pinned as u64;
            return Ok(match span.on_node(pe).map(|bytes| bytes.start().expose_provenance()) {
                Some(address) if is_pinned => self.in_pinned_heap(address, len),
                Some(address) => Location::Host { address, is_pinned },
                None => Location::OffNode(pe, span.offset()),
            });
        } else if len > self.device_heap.end - address {
            return Err(Error::PastTheEnd {
                argument,
                address,
                bytes: len,
                region: "the device heap",
            });
        }
        Ok(self.in_device_heap(address - self.device_heap.start, pe))
    }
}
