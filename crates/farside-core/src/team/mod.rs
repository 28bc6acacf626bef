//! Teams: who belongs, and how their members keep in step.

pub mod butterfly;
pub mod call;
mod copies;
pub mod counters;
mod messages;
mod overlap;
pub mod rounds;
pub mod sequence;
pub mod slot_table;
mod split;
pub mod sync_slots;
pub mod tag;

use crate::context::route::Route;

use crate::error::Result;
use crate::inspect::{CollectiveId, Contribution, Inspector};
use crate::kernel::bytes::Bytes;
use crate::kernel::hash::digest;
use crate::kernel::reduce::{Elementwise, ReduceKind};
use crate::memory::symmetric::Span;
use crate::os::stack::with_enough_stack;
use crate::pe::PeSet;
use crate::progress::agent::{Agent, Outcome, Queue, Request};
use crate::progress::waiter::Wait;
use crate::runtime::Runtime;
use crate::schedule::{CollectiveOp, RankLayout};
use crate::sync::lock;
use crate::transport::shm;
use call::{CollectiveCall, Operands};
use messages::Messages;
use rounds::{Member, RoundCounters};
use sequence::CallSequence;
use slot_table::{Slot, SlotTable, TeamSlots};
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use sync_slots::SyncSlots;
use tag::{Kind, Tag};

/// The two halves of a pair of sync slots.
const BLOCKING: usize = 0;
const NONBLOCKING: usize = 1;

/// Combines two pairs of a minimum and a maximum.
pub(crate) fn widen(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
    [a[0].min(b[0]), a[1].max(b[1])]
}

/// A team that this PE belongs to. One thread at a time makes collective calls on it.
pub struct Team {
    pe_set: PeSet,
    rank: usize,
    /// This member's slot.
    slot: Slot,
    runtime: Arc<Runtime>,
    team_slots: TeamSlots,
    progress: RoundCounters,
    /// Its blocking calls, if it spans nodes. On one node they use the sync slots directly, which takes a
    /// third of the time at 8 bytes.
    spanning: Option<Box<Mutex<CallSequence>>>,
    /// Whether the job is inspected, and the blocking calls that the inspector has seen.
    is_inspected: bool,
    blocking_calls: AtomicU64,
    /// Its nonblocking calls.
    sequence: OnceLock<Arc<Queue<CallSequence>>>,
    /// One more than the number of the last call that was started without a request.
    last_without_request: AtomicU64,
    /// A name that is the same on all members, how often it has been split, and how often its sequence has been reset.
    name: u64,
    splits: AtomicU64,
    resets: AtomicU64,
}

impl Team {
    /// A team of these PEs, on a slot that is set aside for it.
    pub fn predefined(
        runtime: &Arc<Runtime>,
        table: &Arc<SlotTable>,
        pe_set: PeSet,
        slot: Slot,
    ) -> Self {
        let rank = pe_set.rank_of(runtime.locality().me()).expect("this PE is a member");
        Self::new(runtime, table, pe_set, rank, slot.into(), |_| slot)
    }

    /// `slot_of` gives the slot of each member on this node.
    fn new(
        runtime: &Arc<Runtime>,
        table: &Arc<SlotTable>,
        pe_set: PeSet,
        rank: usize,
        name: u64,
        slot_of: impl Fn(usize) -> Slot,
    ) -> Self {
        let team_slots = TeamSlots::new(table, &runtime.agent.waiter, pe_set.clone(), &slot_of);
        let (progress, spanning, sequence, last_without_request, splits, resets) =
            Default::default();
        let mut team = Self {
            pe_set,
            rank,
            slot: slot_of(rank),
            runtime: runtime.clone(),
            team_slots,
            progress,
            spanning,
            is_inspected: runtime.inspector.is_some(),
            blocking_calls: 0.into(),
            sequence,
            last_without_request,
            name,
            splits,
            resets,
        };
        team.spanning = (!runtime.locality().has_all(&team.pe_set))
            .then(|| Box::new(team.sequence_on(BLOCKING).into()));
        team
    }

    /// A number that identifies the team, and is the same on all members.
    pub fn name(&self) -> u64 {
        self.name
    }

    /// Whether it has members on other nodes.
    #[inline(always)]
    pub fn spans_nodes(&self) -> bool {
        self.spanning.is_some()
    }

    /// Makes a blocking call on a team that spans nodes.
    #[inline(never)]
    pub fn run(&self, operands: &Operands) -> Result<()> {
        let sequence = self.spanning.as_ref().expect("it spans nodes");
        lock(sequence).complete(operands, self.team_slots.waiter())
    }

    /// The default context's route.
    #[inline(always)]
    pub fn route(&self) -> Route<'_> {
        Route(self.runtime.default_stream.as_ref())
    }

    /// The route of accesses to this PE's own memory that are complete when they return.
    #[inline(always)]
    pub fn own_route(&self) -> Route<'_> {
        Route(self.runtime.own_stream.as_ref())
    }

    /// The job's inspector, if it has one.
    #[inline(always)]
    pub fn inspector(&self) -> Option<&Arc<Inspector>> {
        if self.is_inspected { self.runtime.inspector.as_ref() } else { None }
    }

    /// Shows a blocking call to the inspector, if there is one.
    #[inline(always)]
    pub fn inspect_collective<'a>(
        &self,
        tag: Tag,
        contribution: impl FnOnce() -> Contribution<'a>,
    ) -> Result<()> {
        if self.is_inspected { self.inspect_slowly(tag, contribution()) } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn inspect_slowly(&self, tag: Tag, contribution: Contribution) -> Result<()> {
        let (pe_set, rank, name) = (self.pe_set.clone(), self.rank, self.name);
        let id =
            CollectiveId { pe_set, rank, name, number: self.blocking_calls.fetch_add(1, Relaxed) };
        let extremes = |word| self.fold(Kind::Check.into(), [word; 2], widen);
        self.inspector().map_or(Ok(()), |inspector| {
            inspector.inspect_collective(&id, tag, contribution, &extremes)
        })
    }

    /// What this PE's teams share.
    #[inline(always)]
    pub fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    /// Completes the operations of all of this PE's contexts.
    pub fn quiet_all(&self) {
        self.runtime.quiet_all();
    }

    /// Returns once every member has entered. Their earlier stores are then visible.
    #[inline]
    pub fn sync(&self, tag: impl Into<Tag>) -> Result<()> {
        let tag = tag.into();
        self.inspect_collective(tag, Contribution::default)?;
        if self.spans_nodes() {
            return self.run(&Operands::new(
                CollectiveOp::Sync,
                tag,
                None,
                &Span::private(Bytes::of::<u8>(&[])),
            ));
        }
        rounds::barrier(self, tag)
    }

    /// Completes the contexts that every kind of barrier completes: the default context and the shared ones. The caller
    /// then fences this thread's stores.
    #[inline(always)]
    pub fn complete_for_barrier(&self) {
        self.runtime.shared_contexts.complete();
        if let Route(Some(_)) = self.route() {
            self.route().quiet();
            if let Some(inspector) = self.inspector() {
                inspector.note_barrier();
            }
        }
    }

    /// A sync that first completes those contexts. On a node, publishing to a sync slot is a release
    /// followed by a full fence, which completes the stores.
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.complete_for_barrier();
        self.runtime.huge_pages.catch_up();
        self.sync(Kind::Barrier)
    }

    /// Combines every member's `value` with `fold`, in rank order. It is a barrier too.
    pub fn combine<const N: usize>(
        &self,
        tag: impl Into<Tag>,
        value: [u64; N],
        fold: impl Fn([u64; N], [u64; N]) -> [u64; N],
    ) -> Result<[u64; N]> {
        let tag = tag.into();
        self.inspect_collective(tag, Contribution::default)?;
        self.fold(tag, value, fold)
    }

    fn fold<const N: usize>(
        &self,
        tag: Tag,
        mut total: [u64; N],
        fold: impl Fn([u64; N], [u64; N]) -> [u64; N],
    ) -> Result<[u64; N]> {
        const { assert!(cfg!(loom) || N <= sync_slots::WORDS) };
        if self.spans_nodes() {
            let (call, buffer) = (
                CollectiveOp::Reduce { len: 8 * N, element: 8 * N, kind: ReduceKind::All },
                Span::private(Bytes::of_mut(&mut total)),
            );
            // SAFETY: any bytes make words.
            let operator = &unsafe { Elementwise::new(fold) };
            self.run(&Operands {
                operator: Some(operator),
                ..Operands::new(call, tag, Some(&buffer), &buffer.readable())
            })?;
        } else {
            rounds::exchange(
                self,
                tag,
                &mut total,
                N,
                |left, right| *left = fold(*left, *right),
                |_| {},
            )?;
        }
        Ok(total)
    }

    /// The minimum and the maximum of the members' `figure`.
    pub fn extremes(&self, tag: impl Into<Tag>, figure: usize) -> Result<[usize; 2]> {
        Ok(self.combine(tag, [figure as u64; 2], widen)?.map(|figure| figure as usize))
    }

    /// This PE's agent.
    pub fn agent(&self) -> &Arc<Agent> {
        &self.runtime.agent
    }

    fn sequence_id(&self, which: usize) -> u64 {
        digest((self.name, which, if which == BLOCKING { 0 } else { self.resets.load(Relaxed) }))
    }

    fn sequence_on(&self, which: usize) -> CallSequence {
        let network = self
            .runtime
            .network
            .as_ref()
            .filter(|_| !self.runtime.locality().has_all(&self.pe_set));
        let size = self.pe_set.size();
        let layout = network.map_or(RankLayout::uniform(1, size), |network| {
            RankLayout::of_ranks(size, |rank| network.node_of(self.pe_set.pe(rank)))
        });
        let off_node = network.map(|network| (network.clone(), self.sequence_id(which)));
        CallSequence::new(
            Messages::new(
                self.pe_set.clone(),
                self.rank,
                Some((self.team_slots.clone(), which)),
                off_node,
            ),
            layout,
            network.and(self.runtime.collective_stream.clone()),
        )
    }

    /// A call sequence on this team's sync slots for nonblocking calls. Those can serve only one sequence.
    pub(crate) fn new_sequence(&self) -> CallSequence {
        let inspection =
            self.inspector().map(|inspector| (inspector.clone(), self.sequence_id(NONBLOCKING)));
        self.sequence_on(NONBLOCKING).inspected_by(inspection)
    }

    /// A sequence for one call among PEs that have no team, if they span nodes. All give the same `name`.
    pub(crate) fn active_set_sequence(
        &self,
        pe_set: &PeSet,
        rank: usize,
        name: impl Hash,
    ) -> Option<CallSequence> {
        let network =
            self.runtime.network.clone().filter(|_| !self.runtime.locality().has_all(pe_set))?;
        let messages =
            Messages::new(pe_set.clone(), rank, None, Some((network, digest((pe_set, name)))));
        Some(CallSequence::new(
            messages,
            // With no sync slots, each member acts as a node of its own.
            RankLayout::uniform(pe_set.size(), 1),
            self.runtime.collective_stream.clone(),
        ))
    }

    #[inline]
    fn sequence(&self) -> &Arc<Queue<CallSequence>> {
        // A call sequence is large, and the first nonblocking call may come from a thread with a tiny stack.
        self.sequence
            .get_or_init(|| with_enough_stack(|| Queue::new(self.agent(), self.new_sequence())))
    }

    #[inline(always)]
    fn enqueue(&self, mut call: CollectiveCall) -> u64 {
        if self.is_inspected {
            call.note_site();
        }
        if call.is_quiet() {
            self.complete_for_barrier();
            shm::complete_writes();
        }
        self.sequence().start(call)
    }

    /// Starts a nonblocking call and returns its request. It returns `None` if the call has already
    /// succeeded, unless the job is inspected. Nonblocking calls run in the order of their starts,
    /// independently of blocking ones.
    #[inline(always)]
    pub fn start(&self, call: CollectiveCall) -> Option<Request> {
        let (number, sequence) = (self.enqueue(call), self.sequence());
        (self.is_inspected || !sequence.has_succeeded(number)).then(|| sequence.request(number))
    }

    /// Starts a nonblocking call that [`Self::complete`] will wait for.
    pub fn start_without_request(&self, call: CollectiveCall) {
        self.sequence().expect_item_without_request();
        self.last_without_request.store(self.enqueue(call) + 1, Relaxed);
    }

    /// Waits for the calls that were started without a request. A call that fails makes all later ones fail.
    pub fn complete(&self) -> Outcome {
        let last = self.last_without_request.swap(0, Relaxed).checked_sub(1);
        last.map_or(Ok(()), |number| self.sequence().request(number).wait())
    }

    /// Readies a predefined team for a new start. No member has a pending call.
    pub(crate) fn reset_sequence(&self) {
        self.last_without_request.store(0, Relaxed);
        self.resets.fetch_add(1, Relaxed);
        self.sequence.get().into_iter().for_each(|sequence| {
            _ = sequence.edit(|sequence| sequence.reset(self.sequence_id(NONBLOCKING)))
        });
    }
}

impl Member for Team {
    #[inline(always)]
    fn pe_set(&self) -> &PeSet {
        &self.pe_set
    }

    #[inline(always)]
    fn rank(&self) -> usize {
        self.rank
    }

    #[inline(always)]
    fn sync_slots(&self, rank: usize) -> &SyncSlots {
        self.team_slots.get(rank)
    }

    fn numa_domain(&self, rank: usize) -> Option<usize> {
        self.team_slots.waiter().node_table().numa_domain(self.pe_set.pe(rank))
    }

    #[inline(always)]
    fn progress(&self) -> &RoundCounters {
        &self.progress
    }

    #[inline(always)]
    fn waiter(&self) -> &impl Wait {
        self.team_slots.waiter()
    }
}
