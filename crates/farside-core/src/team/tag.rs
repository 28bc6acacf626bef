//! What a PE believes a collective call to be. Peers compare tags, to find programs out of step.

use crate::sys::reduce::Reach;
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
}

/// For each kind, what to call it and whether its figure counts bytes.
const DESCRIPTIONS: [(&str, bool); Kind::LocalEnd as usize + 1] = [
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
];

/// What all members of a team must agree on. From the lowest bit: a kind in 5 bits, a level in 2,
/// `IN_PLAN`, a root in 16 bits, and a figure in 40.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub(super) u64);

const IN_PLAN: u64 = 1 << 7;

impl Tag {
    /// A call of this kind, with a figure such as its length in bytes.
    #[inline]
    pub fn new(kind: Kind, figure: usize) -> Self {
        Self((figure as u64) << 24 | kind as u64)
    }

    /// A reduction or a scan of `len` bytes.
    #[inline]
    pub fn of_reduction(reach: Reach, len: usize) -> Self {
        let kind = match reach {
            Reach::All => Kind::Reduce,
            Reach::Inclusive => Kind::InclusiveScan,
            Reach::Exclusive => Kind::ExclusiveScan,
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
        Self(self.0 | u64::from((root as u16).wrapping_add(1)) << 8)
    }

    /// The same call, at one level of an exchange. Without it, a member that is a level behind in
    /// a like call would pass for one that has heard from its whole block.
    #[inline]
    pub(super) fn at_level(self, level: usize) -> Self {
        Self(self.0 | (level as u64) << 5)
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
        let (name, in_bytes) = DESCRIPTIONS.get(self.0 as usize & 31).unwrap_or(&("a call", false));
        write!(f, "{}{name}", if self.0 & IN_PLAN != 0 { "the planning of " } else { "" })?;
        match self.0 >> 24 {
            bytes if *in_bytes => write!(f, " of {bytes} bytes")?,
            0 => {}
            figure => write!(f, " (arguments {figure:#x})")?,
        }
        match ((self.0 >> 8) as u16).checked_sub(1) {
            Some(root) => write!(f, " from root {root}"),
            None => Ok(()),
        }
    }
}
