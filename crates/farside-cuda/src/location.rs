//! Where an address leads, and so who can reach it.

use farside_core::api::{Access, Engine, Error, Offset, Pe, Result};
use std::ops::Range;

/// The start of some bytes.
#[derive(Clone, Copy)]
pub enum Location {
    /// The CPU reaches them, and if they are pinned, so does the GPU.
    Host { address: usize, is_pinned: bool },
    /// Only the GPU does.
    Device(usize),
    /// Symmetric memory of another node's CPU.
    OffNode(Pe, Offset),
    /// The device heap of another node's PE, from this offset on.
    OffNodeDevice(Pe, usize),
}

impl Location {
    pub fn plus(self, bytes: usize) -> Self {
        match self {
            Self::Host { address, is_pinned } => Self::Host { address: address + bytes, is_pinned },
            Self::Device(address) => Self::Device(address + bytes),
            Self::OffNode(pe, offset) => Self::OffNode(pe, Offset(offset.0 + bytes as u64)),
            Self::OffNodeDevice(pe, offset) => Self::OffNodeDevice(pe, offset + bytes),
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
pub struct Peer {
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
    pub peers: Box<[Peer]>,
}

impl Locations {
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
            0 => Ok(Location::OffNodeDevice(pe, offset)),
            base => Ok(Location::Device(base + offset)),
        }
    }
}
