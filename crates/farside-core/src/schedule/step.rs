//! What a schedule is made of.
//!
//! A plan's steps hold addresses. These hold only offsets and ranks, so a team can keep a schedule and use it again with
//! other buffers. Building the steps for each call was measured to make small collectives 8% to 25% slower.

use crate::kernel::reduce::ReduceKind;

/// The most bytes that an entry of the sync slots holds, which is also the size of a register.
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

/// One of a member's small private buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// What this member has combined so far.
    Total,
    /// Like `Total`, but without this member's own operand.
    Prefix,
    /// The entry that was last read from a peer.
    Incoming,
    /// A value that is needed later.
    Saved,
}

impl Register {
    pub(super) fn start(self) -> BufferOffset {
        BufferOffset::Scratch(self, 0)
    }
}

/// The number of registers.
pub const REGISTERS: usize = Register::Saved as usize + 1;

/// What one register holds.
pub type Registers = [u64; PAYLOAD / 8];

/// A buffer and an offset in bytes. Offsets are counted as if the elements of a strided buffer were contiguous.
#[derive(Clone, Copy, Debug)]
pub enum BufferOffset {
    /// In the `source` of a rank.
    Source(usize, usize),
    /// In the `dest` of a rank.
    Dest(usize, usize),
    /// In a register.
    Scratch(Register, usize),
    /// In the workspace, a private buffer that lasts as long as the call.
    Work(usize),
}

impl BufferOffset {
    /// The place that lies `skip` bytes further on.
    pub(super) fn plus(mut self, skip: usize) -> Self {
        let (Self::Source(_, offset)
        | Self::Dest(_, offset)
        | Self::Scratch(_, offset)
        | Self::Work(offset)) = &mut self;
        *offset += skip;
        self
    }

    /// The same place on another member.
    pub(super) fn on(mut self, other: usize) -> Self {
        if let Self::Source(rank, _) | Self::Dest(rank, _) = &mut self {
            *rank = other;
        }
        self
    }
}

/// A queue of messages from one member to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    /// Data, or the news that it can be fetched.
    Data,
    /// The news that data has been fetched.
    Ack,
}

/// A copy of `len` bytes within the workspace, in blocks of `block` bytes, of which the last may be short.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// For each side: the first block's offset, and the distance from each block to the next.
    pub(super) to: (usize, isize),
    pub(super) from: (usize, isize),
    pub(super) block: usize,
    pub len: usize,
}

impl Blocks {
    /// For each block: its offsets on the destination's side and on the source's, and its length.
    pub fn iter(self) -> impl Iterator<Item = [usize; 3]> {
        (0..self.len).step_by(self.block.max(1)).zip(0..).map(move |(done, index)| {
            let [to, from] = [self.to, self.from]
                .map(|(first, stride)| first.wrapping_add_signed(index * stride));
            [to, from, self.block.min(self.len - done)]
        })
    }
}

/// One thing that a member does. Only `Read` and `Receive` wait for a peer. `Publish` and `Send` come after the member's
/// earlier copies are complete.
#[derive(Clone, Copy, Debug)]
pub enum ScheduleStep {
    /// Publishes the first `len` bytes of a register in this member's sync slots.
    Publish { round: usize, data: Register, len: usize },
    /// Waits for what a member of the same node has published.
    Read { round: usize, from: usize, data: Register, len: usize },
    /// Sends bytes of this member's over the network.
    Send { to: usize, channel: Channel, data: BufferOffset, len: usize },
    /// Waits for a message from the network.
    Receive { from: usize, channel: Channel, data: BufferOffset, len: usize },
    /// A get, or a copy within the node.
    Copy { to: BufferOffset, from: BufferOffset, len: usize },
    /// Packs, unpacks or reverses blocks.
    CopyBlocks(Blocks),
    /// Puts block `j` of this member's `source` into the `dest` of member `j`, at the block of this member's rank.
    PutToAll { len: usize },
    /// Fills private bytes with zeros.
    Zero { buffer: BufferOffset, len: usize },
    /// `out = left op right`, in buffers on the node. If the call has no reduction operator, they are whole registers. `op`
    /// then adds word by word, except that a collect takes the minimum of the second words.
    Fold { out: BufferOffset, left: BufferOffset, right: BufferOffset, len: usize },
    /// Reduces or scans one slice of the `source` arrays of `count` members of the node, from rank `first`. The results go to
    /// that slice of each one's `dest`, or only of the first one's if it is `for_first`.
    Combine {
        first: usize,
        count: usize,
        for_first: bool,
        offset: usize,
        len: usize,
        kind: ReduceKind,
    },
    /// For a collect: sets the first word of `Total` to this length, and the second to the room in `dest`.
    SetLength(usize),
    /// For a collect: has [`Schedule::resume`] write the remaining steps, from this round on.
    Resume { round: usize },
}

impl ScheduleStep {
    /// The ranks that a step of a barrier or a broadcast names.
    pub(super) fn ranks_mut(&mut self) -> impl Iterator<Item = &mut usize> {
        let (peer, places) = match self {
            Self::Publish { .. } => (None, [None, None]),
            Self::Read { from, .. } => (Some(from), [None, None]),
            Self::Send { to: peer, data, .. } | Self::Receive { from: peer, data, .. } => {
                (Some(peer), [Some(data), None])
            }
            Self::Copy { to, from, .. } => (None, [Some(to), Some(from)]),
            step => unreachable!("a barrier or a broadcast has no {step:?}"),
        };
        let owners = places.into_iter().filter_map(|place| match place? {
            BufferOffset::Source(owner, _) | BufferOffset::Dest(owner, _) => Some(owner),
            _ => None,
        });
        owners.chain(peer)
    }
}

/// One member's part in one call.
#[derive(Default)]
pub struct Schedule {
    /// The member's steps, in order.
    pub steps: Vec<ScheduleStep>,
    /// The number of rounds in the call, which is the same on every member.
    pub rounds: usize,
    /// The bytes of workspace that the member needs. The steps write each byte before they read it.
    pub workspace: usize,
    /// Whether no member can finish before all have begun.
    pub is_barrier: bool,
}
