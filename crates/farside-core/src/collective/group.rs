//! The PEs that take part in a collective, and how they synchronise.

use crate::context::aligned;
use crate::error::{Error, Result};
use crate::inspect::{CollectiveId, Contribution, Inspector};
use crate::kernel::bytes::{Bytes, Write};
use crate::kernel::hash::digest;
use crate::kernel::reduce::{Elementwise, ReduceKind};
use crate::memory::symmetric::Span;
use crate::memory::{Memory, Offset};
use crate::pe::{Pe, PeSet};
use crate::progress::waiter::Waiter;
use crate::schedule::CollectiveOp;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::Relaxed;
use crate::team::call::Operands;
use crate::team::counters::{self, COUNTERS};
use crate::team::rounds::Member;
use crate::team::sequence::CallSequence;
use crate::team::tag::{Kind, Tag};
use crate::team::{Team, widen};
use std::cell::RefCell;

/// The number of words of `pSync` that an active set uses: the barrier's counters, and two words in
/// which each member publishes values.
pub const SYNC_WORDS: usize = COUNTERS + 2;

/// PEs that are not a team, and synchronise through the `pSync` array that the program passes.
pub struct ActiveSet<'a> {
    pe_set: PeSet,
    rank: usize,
    sync: Span<'a, Write>,
    waiter: &'a Waiter,
    /// Runs the call if the set spans nodes. The offset of `pSync` then only identifies the
    /// sequence, and the array is not accessed.
    sequence: Option<Box<RefCell<CallSequence>>>,
    inspector: Option<&'a Inspector>,
}

impl<'a> ActiveSet<'a> {
    /// The active set of the PEs in `pe_set`. `sync` is the address of its zeroed symmetric `pSync`
    /// array.
    pub fn new(memory: &'a Memory, world: &'a Team, pe_set: PeSet, sync: usize) -> Result<Self> {
        let waiter = &*world.agent().waiter;
        let rank = pe_set.rank_of(waiter.node_table().me()).ok_or(Error::NotAMember)?;
        aligned("pSync", sync, 8)?;
        let sync = memory.span("pSync", sync, SYNC_WORDS * 8)?;
        let sequence = world
            .active_set_sequence(&pe_set, rank, sync.offset())
            .map(|sequence| Box::new(sequence.into()));
        Ok(Self {
            pe_set,
            rank,
            sync,
            waiter,
            sequence,
            inspector: world.inspector().map(|inspector| &**inspector),
        })
    }

    fn word(&self, rank: usize, index: usize) -> &'a AtomicU64 {
        self.sync.on(self.pe_set.pe(rank)).part(index * 8, 8).atomic::<u64>()
    }

    fn barrier(&self) -> Result<()> {
        counters::barrier(&self.pe_set, self.rank, self.waiter, |rank, k| self.word(rank, k))
    }

    /// Runs `work` between two barriers, provided that every member calls this function. A member
    /// whose arrays do not overlap takes part in the first barrier only. This function then fails
    /// with an overlap error, in which `how` describes the overlap.
    pub(super) fn while_all_marked(&self, work: &dyn Fn(), how: &'static str) -> Result<()> {
        /// Says that a member is in this function. It differs from any length or offset that a
        /// later call may publish in the same word.
        const MARK: u64 = 1 << 63;
        let mark = |rank| self.word(rank, COUNTERS);
        mark(self.rank).store(MARK, Relaxed);
        self.barrier()?;
        if (0..self.pe_set.size()).any(|rank| mark(rank).load(Relaxed) != MARK) {
            return Err(Error::Overlap(how));
        }
        work();
        self.barrier()?;
        mark(self.rank).store(0, Relaxed);
        Ok(())
    }

    /// Publishes this member's `words`, and runs `work` between two barriers. `work` receives a
    /// function from a rank to the words that the member of that rank published.
    pub(super) fn with_words<T>(
        &self,
        words: [u64; 2],
        work: impl FnOnce(&dyn Fn(usize) -> [u64; 2]) -> Result<T>,
    ) -> Result<T> {
        let words_of = |rank| [0, 1].map(|index| self.word(rank, COUNTERS + index));
        let publish = |words: [u64; 2]| {
            words_of(self.rank)
                .into_iter()
                .zip(words)
                .for_each(|(own, word)| own.store(word, Relaxed));
        };
        publish(words);
        self.barrier()?;
        let outcome = work(&|rank| words_of(rank).map(|word| word.load(Relaxed)));
        self.barrier()?;
        publish([0; 2]);
        outcome
    }

    /// The minimum and the maximum of the `word`s that the members pass.
    fn extremes(&self, word: u64) -> Result<[u64; 2]> {
        let group = Group::Set(self);
        let tag = Kind::Check.into();
        let mut min_max = [word; 2];
        if !group.spans_nodes() {
            return self.with_words([word, 0], |words_of| {
                Ok((0..group.size()).map(|rank| [words_of(rank)[0]; 2]).fold(min_max, widen))
            });
        }
        let call = CollectiveOp::Reduce { len: 16, element: 16, kind: ReduceKind::All };
        let buffer = Span::private(Bytes::of_mut(&mut min_max));
        // SAFETY: every bit pattern is a valid `[u64; 2]`.
        let operator = &unsafe { Elementwise::new(widen) };
        group.run(&Operands {
            operator: Some(operator),
            ..Operands::new(call, tag, Some(&buffer), &buffer.readable())
        })?;
        Ok(min_max)
    }

    #[inline(never)]
    fn inspect_collective(
        &self,
        inspector: &Inspector,
        tag: Tag,
        contribution: Contribution,
    ) -> Result<()> {
        let (pe_set, rank) = (self.pe_set.clone(), self.rank);
        let name = digest((&pe_set, self.sync.offset()));
        let id = CollectiveId { pe_set, rank, name, number: inspector.count_call(name) };
        inspector.inspect_collective(&id, tag, contribution, &|word| self.extremes(word))
    }
}

/// The PEs that take part in a collective call.
#[derive(Clone, Copy)]
pub enum Group<'a> {
    /// A team.
    Team(&'a Team),
    /// A team whose members also check that they pass the same array offsets. The C library does
    /// not ask for this, since C programs break that rule harmlessly.
    Strict(&'a Team),
    /// An active set.
    Set(&'a ActiveSet<'a>),
}

impl<'a> Group<'a> {
    /// The team, or `None` for an active set.
    #[inline(always)]
    pub(super) fn team(self) -> Option<&'a Team> {
        match self {
            Self::Team(team) | Self::Strict(team) => Some(team),
            Self::Set(_) => None,
        }
    }

    /// Whether the group has members on other nodes.
    #[inline(always)]
    pub(super) fn spans_nodes(self) -> bool {
        match self {
            Self::Team(team) | Self::Strict(team) => team.spans_nodes(),
            Self::Set(set) => set.sequence.is_some(),
        }
    }

    /// Reports a call to the inspector, if the job is inspected.
    #[inline(always)]
    pub(super) fn inspect_collective<'s>(
        self,
        tag: Tag,
        contribution: impl FnOnce() -> Contribution<'s>,
    ) -> Result<()> {
        match self {
            Self::Team(team) | Self::Strict(team) => team.inspect_collective(tag, contribution),
            Self::Set(set) => set
                .inspector
                .map_or(Ok(()), |inspector| set.inspect_collective(inspector, tag, contribution())),
        }
    }

    /// Runs a call as a schedule. The group must span nodes.
    #[inline(never)]
    pub(super) fn run(self, operands: &Operands) -> Result<()> {
        match self {
            Self::Team(team) | Self::Strict(team) => team.run(operands),
            Self::Set(set) => set
                .sequence
                .as_ref()
                .expect("it spans nodes")
                .borrow_mut()
                .complete(operands, set.waiter),
        }
    }

    /// The tag of a call whose members access each other's arrays at these offsets. Only a `Strict`
    /// group includes the offsets in the tag.
    #[inline(always)]
    pub(super) fn tag(self, tag: Tag, dest: Offset, source: Offset) -> Tag {
        if let Self::Strict(_) = self { tag.on(dest, source) } else { tag }
    }

    #[inline]
    fn pe_set(self) -> &'a PeSet {
        match self {
            Self::Team(team) | Self::Strict(team) => team.pe_set(),
            Self::Set(set) => &set.pe_set,
        }
    }

    /// The number of members.
    #[inline]
    pub fn size(self) -> usize {
        self.pe_set().size()
    }

    /// This PE's rank.
    #[inline]
    pub fn rank(self) -> usize {
        match self {
            Self::Team(team) | Self::Strict(team) => team.rank(),
            Self::Set(set) => set.rank,
        }
    }

    #[inline]
    pub(super) fn pe(self, rank: usize) -> Pe {
        self.pe_set().pe(rank)
    }

    /// Every rank, starting from this PE's, so that the members do not all access the same peer at
    /// once.
    pub(super) fn staggered_ranks(self) -> impl Iterator<Item = usize> {
        (self.rank()..self.size()).chain(0..self.rank())
    }

    /// Returns once every member has entered the call. The members' earlier writes are then
    /// visible.
    pub fn sync(self, tag: impl Into<Tag>) -> Result<()> {
        let tag = tag.into();
        if let Self::Set(_) = self {
            self.inspect_collective(tag, Contribution::default)?;
        }
        match self {
            Self::Team(team) | Self::Strict(team) => team.sync(tag),
            Self::Set(set) if set.sequence.is_some() => {
                self.run(&Operands::new(CollectiveOp::Sync, tag, None, &set.sync.readable()))
            }
            Self::Set(set) => set.barrier(),
        }
    }

    /// A barrier for use while words are published. For an active set it bypasses the checker,
    /// whose comparison of calls would overwrite the published words.
    pub(super) fn sync_again(self, tag: Tag) -> Result<()> {
        match self {
            Self::Team(team) | Self::Strict(team) => team.sync(tag),
            Self::Set(set) => set.barrier(),
        }
    }
}
