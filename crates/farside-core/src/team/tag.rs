//! Tags: one-word summaries of collective calls. Peers compare tags to detect that they are in
//! different calls.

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

/// For each kind: its name in error messages, and whether its tag's argument is a length in bytes.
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

/// What all members of a team must agree on in a call. The fields, from the lowest bit:
/// - 4 bits: the kind
/// - 3 bits: the round within the call, or 7 for any later one
/// - 2 bits: `IN_PLAN` and `HAS_ARRAYS`
/// - 21 bits: the detail, which is the root plus one, or 0
/// - 34 bits: an argument, such as the length
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub(super) u64);

const STEP_SHIFT: u32 = 4;
const IN_PLAN: u64 = 1 << 7;
/// Set if a digest of the arrays' offsets has been mixed into the detail, so the root cannot be
/// read back.
const HAS_ARRAYS: u64 = 1 << 8;
const DETAIL_SHIFT: u32 = 9;
const ARGUMENT_SHIFT: u32 = 30;
const DETAILS: u64 = 1 << (ARGUMENT_SHIFT - DETAIL_SHIFT);
const _: () = assert!((crate::limits::MAX_JOB as u64) < DETAILS);
const _: () = assert!(DESCRIPTIONS.len() <= 1 << STEP_SHIFT);

impl Tag {
    /// A call of this kind, with an `argument` such as its length in bytes.
    #[inline]
    pub fn new(kind: Kind, argument: usize) -> Self {
        Self((argument as u64) << ARGUMENT_SHIFT | kind as u64)
    }

    /// A reduction or a scan of `len` bytes.
    #[inline]
    pub fn of_reduction(kind: ReduceKind, len: usize) -> Self {
        let kind = match kind {
            ReduceKind::All => Kind::Reduce,
            ReduceKind::Inclusive => Kind::InclusiveScan,
            ReduceKind::Exclusive => Kind::ExclusiveScan,
        };
        Self::new(kind, len)
    }

    /// The tag for adding this call to a plan, as opposed to running it.
    pub fn in_plan(self) -> Self {
        Self(self.0 | IN_PLAN)
    }

    /// The same call, from a root of this rank.
    #[inline]
    pub fn from_root(self, root: usize) -> Self {
        Self(self.0 ^ ((root as u64 + 1) % DETAILS) << DETAIL_SHIFT)
    }

    /// The same call, on the arrays that start at these offsets.
    #[inline]
    pub fn on(self, Offset(dest): Offset, Offset(source): Offset) -> Self {
        let digest = (dest ^ source.rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48;
        Self((self.0 | HAS_ARRAYS) ^ digest << DETAIL_SHIFT)
    }

    /// The same call, in one of its rounds. Without the round, the first entry of a member that has
    /// fallen behind in a similar call could be mistaken for a later entry, which implies that the
    /// member has heard from others.
    #[inline]
    pub(super) fn at_step(self, step: usize) -> Self {
        Self(self.0 | (step as u64).min(7) << STEP_SHIFT)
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
            DESCRIPTIONS.get(self.0 as usize % (1 << STEP_SHIFT)).unwrap_or(&("a call", false));
        write!(f, "{}{name}", if self.0 & IN_PLAN != 0 { "the planning of " } else { "" })?;
        match self.0 >> ARGUMENT_SHIFT {
            bytes if *in_bytes => write!(f, " of {bytes} bytes")?,
            0 => {}
            argument => write!(f, " (arguments {argument:#x})")?,
        }
        match (self.0 >> DETAIL_SHIFT) % DETAILS {
            digest if self.0 & HAS_ARRAYS != 0 => write!(f, " (slices and root {digest:#x})"),
            0 => Ok(()),
            detail => write!(f, " from root {}", detail - 1),
        }
    }
}
