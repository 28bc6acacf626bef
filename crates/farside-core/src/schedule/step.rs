//! What a schedule is made of.
//!
//! A plan's steps hold addresses. These hold only offsets and ranks, so a team can keep a schedule and use it again with
//! other buffers. Building the steps for each call was measured to make small collectives 8% to 25% slower.

use super::layout::Subgroup;
use crate::kernel::reduce::ReduceKind;

/// The maximum size of a message in bytes, which is also the size of a register.
pub const PAYLOAD: usize = 112;

/// A collective call. Each `len` is in bytes, and is one member's part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the standard defines them")]
pub enum CollectiveOp {
    Sync,
    Broadcast { len: usize, root: usize },
    Reduce { len: usize, element: usize, kind: ReduceKind },
    Fcollect { len: usize },
    Collect { len: usize },
    Alltoall { len: usize },
}

impl CollectiveOp {
    /// The number of bytes that member `rank` sends to each other member. It is 0 for a reduction,
    /// whose traffic depends on the algorithm.
    pub fn sent_by(self, rank: usize) -> usize {
        match self {
            Self::Broadcast { len, root } if rank == root => len,
            Self::Fcollect { len } | Self::Collect { len } | Self::Alltoall { len } => len,
            _ => 0,
        }
    }
}

/// One of a member's private scratch buffers. The registers hold all the state of a running call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// What this member has combined so far.
    Total,
    /// Like `Total`, but without this member's own operand.
    Prefix,
    /// The latest message.
    Incoming,
    /// A value that is needed later.
    Saved,
}

/// The number of registers.
pub const REGISTERS: usize = Register::Saved as usize + 1;

/// The start of a copy's source or destination: a buffer and an offset in bytes. Offsets are
/// counted as if the elements of a strided buffer were contiguous.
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
    /// Sets a register's first word to `word`, and the rest to zero. In a collect, the call
    /// sequence also sets the second word, to the number of bytes of `dest` that can be written
    /// without overwriting `source`.
    Set { register: Register, word: u64 },
    /// `out = left op right`. If the call has no reduction operator, `op` adds word by word, except
    /// that a collect takes the minimum of the second words.
    Fold { out: Register, left: Register, right: Register, len: usize },
    /// Reduces one slice of the `source` arrays of the members in `subgroup` (of their `dest`
    /// arrays, if `of_dest`), and writes the results to that slice of each member's `dest`.
    Combine { subgroup: Subgroup, of_dest: bool, offset: usize, len: usize, kind: ReduceKind },
    /// For a collect: checks that `dest` has room for `Total` bytes, and adds `Saved` to the offset
    /// of every later copy to `dest`.
    SetDestOffset,
}

/// One member's part in one call.
#[derive(Default)]
pub struct Schedule {
    /// The member's steps, in order.
    pub steps: Vec<ScheduleStep>,
    /// The number of rounds in the call, which is the same on every member.
    pub rounds: usize,
    /// Whether no member can finish before all have begun.
    pub is_barrier: bool,
}
