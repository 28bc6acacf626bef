//! What a PE asks of the heap, in a form that PEs can compare.

use crate::error::{Error, Result};
use crate::memory::allocator::GRANULE;
use crate::pe::Pe;
use crate::team::Team;
use crate::team::rounds::Member;
use crate::team::tag::Kind;

/// What a block is for. PEs that used one block for different things would break each other's
/// protocols. All but `Bytes` start as zeros.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Anything.
    Bytes,
    /// Anything.
    Zeroed,
    /// An array, with elements of this many bytes.
    Array(usize),
    /// A cell.
    Cell,
    /// Signals.
    Signals,
    /// A lock.
    Lock,
    /// A channel.
    Channel {
        /// The most bytes in a message.
        message: usize,
        /// The bytes before each, a power of two.
        header: usize,
    },
}

/// A call: its kind, with a figure above the low byte, then two arguments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Request([u64; 3]);

const BYTES: u8 = 0;
const ZEROED: u8 = 1;
const ARRAY: u8 = 2;
const SIGNALS: u8 = 3;
const LOCK: u8 = 4;
const CHANNEL: u8 = 5;
const RESIZE: u8 = 6;
const FREE: u8 = 7;
const CELL: u8 = 8;

impl Request {
    pub fn allocate(purpose: Purpose, size: usize, align: usize) -> Self {
        let (kind, figure) = match purpose {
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
        Self([(figure as u64) << 8 | u64::from(kind), size as u64, align.max(GRANULE) as u64])
    }

    pub fn resize(offset: usize, size: usize) -> Self {
        Self([RESIZE.into(), size as u64, offset as u64])
    }

    pub fn free(offset: usize) -> Self {
        Self([FREE.into(), 0, offset as u64])
    }

    fn describe(self) -> String {
        let [kind, size, other] = self.0;
        let figure = kind >> 8;
        let what = match kind as u8 {
            FREE => return format!("to free the block at offset {other:#x}"),
            RESIZE => return format!("to resize the block at offset {other:#x} to {size} bytes"),
            ZEROED => format!("{size} zeroed bytes"),
            ARRAY => format!("{} elements of {figure} bytes", size / figure.max(1)),
            SIGNALS => format!("{size} bytes of signals"),
            CELL => format!("a cell of {size} bytes"),
            LOCK => "a lock".into(),
            CHANNEL => format!("a channel of {size} bytes, with messages of {}", figure >> 8),
            _ => format!("{size} bytes"),
        };
        match other as usize {
            GRANULE => format!("for {what}"),
            align => format!("for {what} aligned to {align}"),
        }
    }

    /// Checks that all PEs make this request, and returns the least of their `figure`s.
    pub fn agree(self, world: &Team, figure: u64) -> Result<u64> {
        let ([kind, size, other], me) = (self.0, world.rank() as u64);
        // The least request with its PE, the greatest with its PE, and the figure.
        let mine = [kind, size, other, me, kind, size, other, me, figure];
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
                world
                    .inspector()
                    .into_iter()
                    .for_each(|inspector| inspector.report_mistake(&error));
                return Err(error);
            }
        }
        Ok(all[8])
    }
}
