//! What a schedule is made of.

use super::placement::Among;
use crate::kernel::reduce::ReduceKind;

/// The most bytes in a message, and the bytes in a register.
pub const PAYLOAD: usize = 112;

/// A collective call. Each `len` is in bytes, and is one member's part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the standard defines them")]
pub enum Call {
    Sync,
    Broadcast { len: usize, root: usize },
    Reduce { len: usize, element: usize, reach: ReduceKind },
    Fcollect { len: usize },
    Collect { len: usize },
    Alltoall { len: usize },
}

impl Call {
    /// The bytes that each other member gets from the member of `rank`. A reduction has no such figure.
    pub fn sent_by(self, rank: usize) -> usize {
        match self {
            Self::Broadcast { len, root } if rank == root => len,
            Self::Fcollect { len } | Self::Collect { len } | Self::Alltoall { len } => len,
            _ => 0,
        }
    }
}

/// A member's private scratch space. It is all the state that a running call has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// What this member has combined so far.
    Total,
    /// The same, without its own operand.
    Prefix,
    /// The latest message.
    Incoming,
    /// A value that is needed later.
    Saved,
}

/// The number of registers.
pub const REGISTERS: usize = Register::Saved as usize + 1;

/// Where a copy starts: a buffer and an offset in bytes, counted as if no buffer had a stride.
#[derive(Clone, Copy, Debug)]
pub enum BufferOffset {
    /// In the `source` of a rank.
    Source(usize, usize),
    /// In the `dest` of a rank.
    Dest(usize, usize),
    /// In a register.
    Scratch(Register, usize),
}

/// One thing that a member does. Only `Receive` can wait.
#[derive(Clone, Copy, Debug)]
pub enum ScheduleStep {
    /// Sends the first `len` bytes of a register `to` a rank, after this member's earlier copies.
    Send { round: usize, to: usize, data: Register, len: usize },
    /// Waits for a rank's message.
    Receive { round: usize, from: usize, data: Register, len: usize },
    /// A put, a get or a local copy.
    Copy { to: BufferOffset, from: BufferOffset, len: usize },
    /// Fills a register with one word and then zeros. In a collect, the sequence supplies a second word.
    Set { register: Register, word: u64 },
    /// `out = left op right`. A call with no operator of its own adds words, except that a collect
    /// takes the least of the second words.
    Fold { out: Register, left: Register, right: Register, len: usize },
    /// Folds one slice of several members' `source`s, or of their `dest`s, into each one's `dest`.
    Combine { among: Among, of_dest: bool, offset: usize, len: usize, reach: ReduceKind },
    /// Checks that `dest` has room for `Total` bytes, and moves later copies to it up by `Saved`.
    Locate,
}

/// One member's part in one call.
#[derive(Default)]
pub struct Schedule {
    /// What it does, in order.
    pub steps: Vec<ScheduleStep>,
    /// The rounds of the call.
    pub rounds: usize,
    /// Whether no member can finish before all have begun.
    pub is_barrier: bool,
}
