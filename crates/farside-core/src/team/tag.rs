//! What a PE believes a collective call to be. Peers compare tags, to find programs out of step.

use crate::kernel::reduce::ReduceKind;
use crate::memory::Offset;
use std::fmt;

/// A kind of collective call.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "`DESCRIPTIONS` documents the variants")]
pub enum Kind {
    Init,
    Finalize,
    Barrier,
    Heap,
    Split,
    Destroy,
    Broadcast,
    Collect,
    Fcollect,
    Alltoall,
    Reduce,
    InclusiveScan,
    ExclusiveScan,
    Local,
    LocalEnd,
    Check,
}

/// For each kind, what to call it and whether its figure counts bytes.
const DESCRIPTIONS: [(&str, bool); Kind::Check as usize + 1] = [
    ("init", false),
    ("finalize", false),
    ("a barrier", false),
    ("an allocation or a free", false),
    ("a team split", false),
    ("a team's destruction", false),
    ("a broadcast", true),
    ("a collect", false),
    ("an fcollect", true),
    ("an alltoall", true),
    ("a reduction", true),
    ("an inclusive scan", true),
    ("an exclusive scan", true),
    ("the start of a local phase", false),
    ("the end of a local phase", false),
    ("a checked call", false),
];

/// What all members of a team must agree on. From the lowest bit: a kind in 4 bits, a step in 5, two
/// flags, a detail in 16, and a figure in 37.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub(super) u64);

const STEP: u32 = 4;
const IN_PLAN: u64 = 1 << 9;
/// The detail is not just a root: it has a digest of the arrays mixed in.
const HAS_ARRAYS: u64 = 1 << 10;
const DETAIL: u32 = 11;
const FIGURE: u32 = 27;
const _: () = assert!(DESCRIPTIONS.len() <= 1 << STEP);

impl Tag {
    /// A call of this kind, with a figure such as its length in bytes.
    #[inline]
    pub fn new(kind: Kind, figure: usize) -> Self {
        Self((figure as u64) << FIGURE | kind as u64)
    }

    /// A reduction or a scan of `len` bytes.
    #[inline]
    pub fn of_reduction(reach: ReduceKind, len: usize) -> Self {
        let kind = match reach {
            ReduceKind::All => Kind::Reduce,
            ReduceKind::Inclusive => Kind::InclusiveScan,
            ReduceKind::Exclusive => Kind::ExclusiveScan,
        };
        Self::new(kind, len)
    }

    /// The adding of this call to a plan.
    pub fn in_plan(self) -> Self {
        Self(self.0 | IN_PLAN)
    }

    /// The same call, from a root of this rank.
    #[inline]
    pub fn from_root(self, root: usize) -> Self {
        Self(self.0 ^ u64::from((root as u16).wrapping_add(1)) << DETAIL)
    }

    /// The same call, on the arrays that start at these offsets.
    #[inline]
    pub fn on(self, Offset(dest): Offset, Offset(source): Offset) -> Self {
        let digest = (dest ^ source.rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48;
        Self((self.0 | HAS_ARRAYS) ^ digest << DETAIL)
    }

    /// The same call, in one of its rounds. Without it, a member that is a round behind in a like
    /// call would pass for one that has heard from others.
    #[inline]
    pub(super) fn at_step(self, step: usize) -> Self {
        Self(self.0 | (step as u64 % 32) << STEP)
    }
}

impl From<Kind> for Tag {
    #[inline]
    fn from(kind: Kind) -> Self {
        Self::new(kind, 0)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, in_bytes) =
            DESCRIPTIONS.get(self.0 as usize % (1 << STEP)).unwrap_or(&("a call", false));
        write!(f, "{}{name}", if self.0 & IN_PLAN != 0 { "the planning of " } else { "" })?;
        match self.0 >> FIGURE {
            bytes if *in_bytes => write!(f, " of {bytes} bytes")?,
            0 => {}
            figure => write!(f, " (arguments {figure:#x})")?,
        }
        match (self.0 >> DETAIL) as u16 {
            digest if self.0 & HAS_ARRAYS != 0 => write!(f, " (slices and root {digest:#x})"),
            0 => Ok(()),
            detail => write!(f, " from root {}", detail - 1),
        }
    }
}
