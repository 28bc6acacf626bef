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
use crate::schedule::Call;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::Relaxed;
use crate::team::call::Operands;
use crate::team::counters::{self, COUNTERS};
use crate::team::rounds::{self, Member};
use crate::team::sequence::CallSequence;
use crate::team::tag::{Kind, Tag};
use crate::team::{Team, widen};
use std::cell::RefCell;

/// The words of `pSync` that an active set uses: the counters, and two that each member publishes.
pub const SYNC_WORDS: usize = COUNTERS + 2;

/// PEs that have no team, and synchronise through an array that the program gives.
pub struct ActiveSet<'a> {
    shape: PeSet,
    rank: usize,
    sync: Span<'a, Write>,
    waiter: &'a Waiter,
    /// What runs its call, if it spans nodes. `pSync` is then only a name.
    sequence: Option<Box<RefCell<CallSequence>>>,
    inspector: Option<&'a Inspector>,
}

impl<'a> ActiveSet<'a> {
    /// The PEs of `shape`, with the zeroed symmetric array at `sync`.
    pub fn new(memory: &'a Memory, world: &'a Team, shape: PeSet, sync: usize) -> Result<Self> {
        let waiter = &*world.agent().waiter;
        let rank = shape.rank_of(waiter.node_table().me()).ok_or(Error::NotAMember)?;
        aligned("pSync", sync, 8)?;
        let sync = memory.span("pSync", sync, SYNC_WORDS * 8)?;
        let sequence = world
            .active_set_sequence(shape, rank, sync.offset())
            .map(|sequence| Box::new(sequence.into()));
        Ok(Self {
            shape,
            rank,
            sync,
            waiter,
            sequence,
            inspector: world.inspector().map(|inspector| &**inspector),
        })
    }

    fn word(&self, rank: usize, index: usize) -> &'a AtomicU64 {
        self.sync.on(self.shape.pe(rank)).part(index * 8, 8).atomic::<u64>()
    }

    fn barrier(&self) -> Result<()> {
        counters::barrier(self.shape, self.rank, self.waiter, |rank, k| self.word(rank, k))
    }

    /// Runs `work` between two barriers, if every member makes this call. Any other member has been in the
    /// first barrier alone, and the error then says `how` the arrays overlap.
    pub(super) fn while_all_marked(&self, work: &dyn Fn(), how: &'static str) -> Result<()> {
        /// No length or offset that a later call publishes has this value.
        const MARK: u64 = 1 << 63;
        let mark = |rank| self.word(rank, COUNTERS);
        mark(self.rank).store(MARK, Relaxed);
        self.barrier()?;
        if (0..self.shape.size()).any(|rank| mark(rank).load(Relaxed) != MARK) {
            return Err(Error::Overlap(how));
        }
        work();
        self.barrier()?;
        mark(self.rank).store(0, Relaxed);
        Ok(())
    }

    /// The least and the greatest of the members' words.
    fn extremes(&self, word: u64) -> Result<[u64; 2]> {
        let (group, tag, mut ends) = (Group::Set(self), Kind::Check.into(), [word; 2]);
        if !group.spans_nodes() {
            return group.with_words(tag, [word, 0], |of| {
                Ok((0..group.size()).map(|rank| [of(rank)[0]; 2]).fold(ends, widen))
            });
        }
        let (call, buffer) = (
            Call::Reduce { len: 16, element: 16, reach: ReduceKind::All },
            Span::private(Bytes::of_mut(&mut ends)),
        );
        // SAFETY: any bytes make words.
        let operator = &unsafe { Elementwise::new(widen) };
        group.run(&Operands {
            operator: Some(operator),
            ..Operands::new(call, tag, Some(&buffer), &buffer.readable())
        })?;
        Ok(ends)
    }

    #[inline(never)]
    fn inspect_collective(
        &self,
        inspector: &Inspector,
        tag: Tag,
        share: Contribution,
    ) -> Result<()> {
        let Self { shape, rank, .. } = *self;
        let name = digest((shape, self.sync.offset()));
        let id = CollectiveId { shape, rank, name, number: inspector.count_call(name) };
        inspector.inspect_collective(id, tag, share, &|word| self.extremes(word))
    }
}

/// Who takes part.
#[derive(Clone, Copy)]
pub enum Group<'a> {
    /// A team.
    Team(&'a Team),
    /// A team whose members also compare where their arrays are. C programs get that wrong harmlessly.
    Strict(&'a Team),
    /// An active set.
    Set(&'a ActiveSet<'a>),
}

impl<'a> Group<'a> {
    /// The team, unless it is an active set.
    #[inline(always)]
    pub(super) fn team(self) -> Option<&'a Team> {
        match self {
            Self::Team(team) | Self::Strict(team) => Some(team),
            Self::Set(_) => None,
        }
    }

    /// Whether it has members on other nodes.
    #[inline(always)]
    pub(super) fn spans_nodes(self) -> bool {
        match self {
            Self::Team(team) | Self::Strict(team) => team.spans_nodes(),
            Self::Set(set) => set.sequence.is_some(),
        }
    }

    /// Shows a call to the job's inspector, if it has one.
    #[inline(always)]
    pub(super) fn inspect_collective<'s>(
        self,
        tag: Tag,
        share: impl FnOnce() -> Contribution<'s>,
    ) -> Result<()> {
        match self {
            Self::Team(team) | Self::Strict(team) => team.inspect_collective(tag, share),
            Self::Set(set) => set
                .inspector
                .map_or(Ok(()), |inspector| set.inspect_collective(inspector, tag, share())),
        }
    }

    /// Makes a call on a group that spans nodes.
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

    /// The tag of a call in which members reach each other's arrays at these offsets.
    #[inline(always)]
    pub(super) fn tag(self, tag: Tag, dest: Offset, source: Offset) -> Tag {
        if let Self::Strict(_) = self { tag.on(dest, source) } else { tag }
    }

    #[inline]
    fn shape(self) -> PeSet {
        match self {
            Self::Team(team) | Self::Strict(team) => team.shape(),
            Self::Set(set) => set.shape,
        }
    }

    /// The number of members.
    #[inline]
    pub fn size(self) -> usize {
        self.shape().size()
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
        self.shape().pe(rank)
    }

    /// Every rank, starting from this PE's, so that members do not all turn to one peer at once.
    pub(super) fn ranks_in_turn(self) -> impl Iterator<Item = usize> {
        (self.rank()..self.size()).chain(0..self.rank())
    }

    /// Returns once every member has entered. Their earlier writes are then visible.
    pub fn sync(self, tag: impl Into<Tag>) -> Result<()> {
        let tag = tag.into();
        if let Self::Set(_) = self {
            self.inspect_collective(tag, Contribution::default)?;
        }
        match self {
            Self::Team(team) | Self::Strict(team) => team.sync(tag),
            Self::Set(set) if set.sequence.is_some() => {
                self.run(&Operands::new(Call::Sync, tag, None, &set.sync.readable()))
            }
            Self::Set(set) => set.barrier(),
        }
    }

    /// A barrier inside [`Self::with_words`]. An active set's is not shown to the checker, whose comparison
    /// would overwrite the words.
    pub(super) fn sync_again(self, tag: Tag) -> Result<()> {
        match self {
            Self::Team(team) | Self::Strict(team) => team.sync(tag),
            Self::Set(set) => set.barrier(),
        }
    }

    /// Runs `work` between two barriers, with a way to read the `words` that each member brought.
    pub(super) fn with_words<T>(
        self,
        tag: Tag,
        words: [u64; 2],
        work: impl FnOnce(&dyn Fn(usize) -> [u64; 2]) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Team(team) | Self::Strict(team) => {
                let round = rounds::publish(team, tag, &words)?;
                let outcome = work(&|rank| {
                    let mut words = [0; 2];
                    team.sync_slots(rank).cell(round).read(&mut words);
                    words
                });
                team.sync(tag).and(outcome)
            }
            Self::Set(set) => {
                let of = |rank| [0, 1].map(|index| set.word(rank, COUNTERS + index));
                let publish = |words: [u64; 2]| {
                    of(set.rank)
                        .into_iter()
                        .zip(words)
                        .for_each(|(own, word)| own.store(word, Relaxed));
                };
                publish(words);
                set.barrier()?;
                let outcome = work(&|rank| of(rank).map(|word| word.load(Relaxed)));
                set.barrier()?;
                publish([0; 2]);
                outcome
            }
        }
    }
}
