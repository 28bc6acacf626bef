//! Where an address leads, and so who can reach it.

use farside_core::api::{Access, Bytes, Engine, Error, Offset, Pe, Result, Span, Step, Target};
use std::ops::Range;

/// The start of some bytes.
#[derive(Clone, Copy)]
pub enum Location {
    /// The CPU reaches them, and if they are pinned, so does the GPU.
    Host { address: usize, is_pinned: bool },
    /// Only the GPU does.
    Device(usize),
    /// Symmetric memory or the device heap of a PE on another node.
    OffNode(Pe, Offset),
}

impl Location {
    pub fn plus(self, bytes: usize) -> Self {
        match self {
            Self::Host { address, is_pinned } => Self::Host { address: address + bytes, is_pinned },
            Self::Device(address) => Self::Device(address + bytes),
            Self::OffNode(pe, offset) => Self::OffNode(pe, Offset(offset.0 + bytes as u64)),
        }
    }

    /// Whether they are device memory, of this node or of another.
    pub fn is_device_memory(self) -> bool {
        match self {
            Self::Host { .. } => false,
            Self::Device(_) => true,
            Self::OffNode(_, offset) => offset.is_on_device(),
        }
    }

    /// The address by which the GPU reaches them.
    pub fn on_gpu(self) -> Option<usize> {
        match self {
            Self::Host { address, is_pinned: true } | Self::Device(address) => Some(address),
            _ => None,
        }
    }
}

/// What the GPU can address of one PE. A base is 0 if it cannot. `shmemx_cuda.cuh` has the same struct.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct PeerBases {
    pub heap: usize,
    pub arena: usize,
    /// Whether atomics work on its arena.
    pub has_atomics: usize,
}

/// The symmetric memory, as this PE's GPU sees it.
pub struct Locations {
    pub engine: &'static Engine,
    /// The bytes at the start of each near PE's heap that are pinned.
    pub pinned: usize,
    /// The addresses of this PE's device heap.
    pub arena: Range<usize>,
    pub peers: Box<[PeerBases]>,
}

impl Locations {
    /// `len` bytes at a location, for a step that the agent takes. On this node the step is a plain copy, even
    /// under `--reorder`. So it is complete when the agent has taken it, as the GPU's own copies are.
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
                Location::Device(_) => unreachable!("the GPU copies its own memory"),
            }
        }
    }

    /// The step that copies `len` bytes. One location is this process's, and neither is this node's device memory.
    ///
    /// # Safety
    /// As for [`Self::target`].
    pub unsafe fn copy(&self, to: Location, from: Location, len: usize) -> Step {
        // SAFETY: the caller's promise.
        unsafe { Step::Copy { to: self.target(to, len), from: self.target(from, len) } }
    }

    pub fn pe(&self, pe: isize) -> Result<Pe> {
        let size = self.peers.len();
        Some(Pe(pe as usize)).filter(|pe| pe.0 < size).ok_or(Error::NoSuchPe {
            argument: "pe",
            rank: pe,
            size,
        })
    }

    /// The twin on `pe` of `len` symmetric bytes, which an error calls `argument`.
    pub fn symmetric<A: Access>(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
        pe: Pe,
    ) -> Result<Location> {
        if !self.arena.contains(&address) {
            let span = self.engine.memory.span::<A>(argument, address, len)?;
            let is_pinned =
                !span.is_private() && span.offset().0 + len as u64 <= self.pinned as u64;
            let on_node = span.on_node(pe).map(|bytes| Location::Host {
                address: bytes.start().expose_provenance(),
                is_pinned,
            });
            return Ok(on_node.unwrap_or(Location::OffNode(pe, span.offset())));
        }
        let offset = address - self.arena.start;
        match self.peers[pe.0].arena {
            _ if len > self.arena.end - address => {
                Err(Error::PastTheEnd { argument, address, bytes: len, region: "the device heap" })
            }
            0 if self.engine.memory.locality().has(pe) => Err(Error::Gpu(format!(
                "this GPU has no peer access to that of {pe}; use the symmetric heap, or give each PE a node with --virtual-nodes"
            ))),
            0 => Ok(Location::OffNode(pe, Offset(Offset::DEVICE.0 + offset as u64))),
            base => Ok(Location::Device(base + offset)),
        }
    }
}
