//! What a PE asks of the heap, in a form that PEs can compare.

use crate::error::{Error, Result};
use crate::memory::allocator::GRANULE;
use crate::pe::Pe;
use crate::team::Team;
use crate::team::rounds::Member;
use crate::team::tag::Kind;

/// What a block is for. All PEs must agree on it, since PEs that used one block for different
/// things would break each other's protocols. Every kind of block but `Bytes` starts as zeros.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Plain bytes, as from `shmem_malloc`.
    Bytes,
    /// Zeroed bytes, as from `shmem_calloc`.
    Zeroed,
    /// An array, with elements of this many bytes.
    Array(usize),
    /// A single value: the Rust API's `Cell`.
    Cell,
    /// Signals.
    Signals,
    /// A lock.
    Lock,
    /// A channel.
    Channel {
        /// The most bytes in a message.
        message: usize,
        /// The size of the header before each message, a power of two.
        header: usize,
    },
}

/// A heap call in three words. The first holds the kind of call in its low byte, and above that a
/// detail such as the element size. The second is the size. The third is the alignment, or the
/// offset of an existing block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct HeapRequest([u64; 3]);

const BYTES: u8 = 0;
const ZEROED: u8 = 1;
const ARRAY: u8 = 2;
const SIGNALS: u8 = 3;
const LOCK: u8 = 4;
const CHANNEL: u8 = 5;
const RESIZE: u8 = 6;
const FREE: u8 = 7;
const CELL: u8 = 8;

impl HeapRequest {
    pub fn allocate(purpose: Purpose, size: usize, align: usize) -> Self {
        let (kind, detail) = match purpose {
            Purpose::Bytes => (BYTES, 0),
            Purpose::Zeroed => (ZEROED, 0),
            Purpose::Array(element) => (ARRAY, element),
            Purpose::Cell => (CELL, 0),
            Purpose::Signals => (SIGNALS, 0),
            Purpose::Lock => (LOCK, 0),
            Purpose::Channel { message, header } => {
                (CHANNEL, message << 8 | header.ilog2() as usize)
            }
        };
        Self([(detail as u64) << 8 | u64::from(kind), size as u64, align.max(GRANULE) as u64])
    }

    pub fn resize(offset: usize, size: usize) -> Self {
        Self([RESIZE.into(), size as u64, offset as u64])
    }

    pub fn free(offset: usize) -> Self {
        Self([FREE.into(), 0, offset as u64])
    }

    fn describe(self) -> String {
        let [kind, size, other] = self.0;
        let detail = kind >> 8;
        let what = match kind as u8 {
            FREE => return format!("to free the block at offset {other:#x}"),
            RESIZE => return format!("to resize the block at offset {other:#x} to {size} bytes"),
            ZEROED => format!("{size} zeroed bytes"),
            ARRAY => format!("{} elements of {detail} bytes", size / detail.max(1)),
            SIGNALS => format!("{size} bytes of signals"),
            CELL => format!("a cell of {size} bytes"),
            LOCK => "a lock".into(),
            CHANNEL => format!("a channel of {size} bytes, with messages of {}", detail >> 8),
            _ => format!("{size} bytes"),
        };
        match other as usize {
            GRANULE => format!("for {what}"),
            align => format!("for {what} aligned to {align}"),
        }
    }

    /// Checks that all PEs make this request. The same exchange returns the minimum of `room` over
    /// all PEs.
    pub fn agree(self, world: &Team, room: u64) -> Result<u64> {
        let [kind, size, other] = self.0;
        let me = world.rank() as u64;
        // Reduce to the least request and its PE, the greatest request and its PE, and the least
        // `room`.
        let mine = [kind, size, other, me, kind, size, other, me, room];
        let all = world.combine(Kind::Heap, mine, |mut left, right| {
            if right[..4] < left[..4] {
                left[..4].copy_from_slice(&right[..4]);
            }
            if right[4..8] > left[4..8] {
                left[4..8].copy_from_slice(&right[4..8]);
            }
            left[8] = left[8].min(right[8]);
            left
        })?;
        for &[kind, size, other, pe] in all.as_chunks().0 {
            let theirs = Self([kind, size, other]);
            if theirs != self {
                let (mine, theirs) = (self.describe(), theirs.describe());
                let error = Error::UnequalRequests { mine, peer: Pe(pe as usize), theirs };
                if let Some(inspector) = world.inspector() {
                    inspector.report_mistake(&error);
                }
                return Err(error);
            }
        }
        Ok(all[8])
    }
}
