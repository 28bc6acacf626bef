//! What a window shares with its duplicates and views: its ranks, and the state of its
//! active-target epochs (fence, and post/start/complete/wait).
//!
//! Invariant: every word that a rank waits for is in its own control block, and no peer ever lowers such a word.

use super::control::{ControlWord, WordUpdate};
use super::region::LocalWindow;
use super::registry::WindowRegistry;
use super::sync::{self, EpochCounts};
use super::target::{Requester, TargetRank};
use super::targets::TargetTable;
use crate::error::{Error, Fault, Result};
use crate::inspect::{Checker, SyncObject};
use crate::kernel::bytes::Bytes;
use crate::memory::Offset;
use crate::pe::Pe;
use crate::progress::described::described;
use crate::progress::subject::describe_words;
use crate::progress::waiter::Wait;
use crate::sync::lock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::*};
use std::sync::{Arc, Mutex};

/// A target whose post this rank has seen.
pub const POSTED: u64 = u64::MAX;

/// This rank's epochs of post/start/complete/wait.
#[derive(Default)]
struct PscwState {
    /// The targets of the access epoch, if one is open.
    access: Option<Vec<usize>>,
    /// Whether an exposure epoch is open.
    is_exposed: bool,
    counts: EpochCounts,
}

/// The state of a rank's active-target access epoch.
#[derive(Clone, Copy)]
pub enum ActiveEpoch {
    None,
    /// A fence has been called. It opens an epoch only if a transfer follows.
    FenceCalled,
    /// A transfer has followed the fence, and no later fence or barrier has completed it yet.
    FenceInUse,
    /// A start has opened the epoch.
    Started,
}

pub struct WindowGroup {
    pub registry: &'static WindowRegistry,
    pub rank: usize,
    pub local: Arc<LocalWindow>,
    pub targets: TargetTable,
    /// Whether each rank's memory starts where the previous rank's ends.
    pub is_adjacent: bool,
    pub is_freed: AtomicBool,
    /// This rank's current [`ActiveEpoch`].
    epoch: AtomicU8,
    /// Whether the program has been given an address in a peer's memory.
    pub has_lent_addresses: AtomicBool,
    pscw: Mutex<PscwState>,
    /// The number of barriers that this rank has entered. It has its own mutex because other
    /// threads may post and complete during a barrier.
    barriers: Mutex<u64>,
}

impl WindowGroup {
    pub fn new(
        registry: &'static WindowRegistry,
        rank: usize,
        local: Arc<LocalWindow>,
        targets: TargetTable,
        is_adjacent: bool,
    ) -> Self {
        Self {
            registry,
            rank,
            local,
            is_adjacent,
            is_freed: Default::default(),
            epoch: Default::default(),
            has_lent_addresses: is_adjacent.into(),
            pscw: Default::default(),
            barriers: Default::default(),
            targets,
        }
    }

    /// Whether some rank is on another node.
    #[inline(always)]
    pub fn spans_nodes(&self) -> bool {
        self.targets.on_node.len() < self.targets.size()
    }

    #[inline(always)]
    pub fn is_in(&self, epoch: ActiveEpoch) -> bool {
        self.epoch.load(Relaxed) == epoch as u8
    }

    #[inline(always)]
    pub fn enter(&self, epoch: ActiveEpoch) {
        self.epoch.store(epoch as u8, Relaxed);
    }

    /// Enters `to` if this rank is in `from`, and returns whether it was. A correct program does
    /// not synchronise while another thread uses the epoch, so this need not be one atomic step.
    #[inline(always)]
    pub fn advance(&self, from: ActiveEpoch, to: ActiveEpoch) -> bool {
        self.is_in(from).then(|| self.enter(to)).is_some()
    }

    #[inline(always)]
    pub fn requester(&self) -> Requester<'_> {
        Requester { registry: self.registry, stream: self.registry.stream.as_deref(), context: 0 }
    }

    #[inline(always)]
    pub fn target(&self, rank: usize) -> Result<&TargetRank> {
        if rank < self.targets.size() && !self.is_freed.load(Relaxed) {
            Ok(self.targets.row(rank))
        } else {
            Err(self.no_target(rank))
        }
    }

    /// Whether `pe` is the PE of `rank`. If `rank` is `None`, every PE is chosen.
    #[inline]
    pub fn is_chosen(&self, rank: Option<usize>, pe: Pe) -> bool {
        rank.is_none_or(|rank| self.targets.get(rank).is_some_and(|target| target.pe == pe))
    }

    #[cold]
    fn no_target(&self, rank: usize) -> Error {
        if self.is_freed.load(Relaxed) {
            return Fault::Freed.of("the window that this one was made from has been freed");
        }
        Fault::Rank.of(format_args!(
            "rank {} is out of range; the window's are 0 to {}",
            rank as isize,
            self.targets.size() - 1
        ))
    }

    /// The number that identifies the window on all its ranks.
    pub fn id(&self) -> u64 {
        self.local.ids.off_node.0
    }

    /// The checker, if `--check` is on.
    #[inline(always)]
    pub fn checker(&self) -> Option<&'static Checker> {
        self.registry.checker()
    }

    /// The offset that stands for a control word when the job is inspected.
    pub fn name_of(&self, ControlWord(word): ControlWord) -> Offset {
        Offset((self.local.ids.control.0 << 24) + 8 * word as u64)
    }

    /// Adds 1 to a word that `target` waits for.
    #[inline]
    pub fn signal(&self, requester: Requester, target: &TargetRank, word: ControlWord) {
        if let Some(inspector) = self.registry.engine.world.inspector() {
            inspector.before_signal((target.pe, self.name_of(word)), requester.stream);
        }
        target.signal(requester, word, WordUpdate::Add(1))
    }

    fn increment(&self, rank: usize, word: ControlWord) {
        self.signal(self.requester(), self.targets.row(rank), word);
    }

    /// Waits until a word of this rank is at least `threshold`, and returns it.
    #[inline]
    pub fn await_word(&self, word: ControlWord, threshold: u64) -> Result<u64> {
        self.target(self.rank)?;
        let counter = self.local.control.word(word);
        let waiter = described(self.registry, move |_| {
            let (name, value) =
                (|_: Bytes<_>| "a counter of the window".into(), [counter.load(Relaxed)]);
            ("", describe_words(&name, Bytes::of(&value), Some((">=", threshold))))
        });
        let value = sync::await_count(counter, threshold, &waiter)?;
        if let Some(inspector) = self.registry.engine.world.inspector() {
            inspector.saw_signal(self.name_of(word), Some(value - threshold));
        }
        Ok(value)
    }

    fn barrier_on(&self, word: fn(usize) -> ControlWord, count: u64) -> Result<()> {
        self.target(self.rank)?;
        let Some(inspector) = self.registry.engine.world.inspector() else {
            return self.disseminate(word, count);
        };
        let key = crate::kernel::hash::digest((self.id(), word(0).0)).wrapping_add(count);
        inspector.trace_collective(key);
        let Some(checker) = inspector.checker() else { return self.disseminate(word, count) };
        let object = SyncObject::collective(self.targets.row(0).pe, key);
        checker.release(object);
        self.disseminate(word, count).map(|()| checker.acquire(object))
    }

    #[inline]
    fn disseminate(&self, word: fn(usize) -> ControlWord, count: u64) -> Result<()> {
        let size = self.targets.size();
        sync::barrier(
            (self.rank, size),
            (word, count),
            |rank, word, update| self.targets.row(rank).signal(self.requester(), word, update),
            |word| self.local.control.word(word),
            self.registry,
        )
    }

    /// Returns once every rank has entered.
    pub fn barrier(&self) -> Result<()> {
        let mut barriers = lock(&self.barriers);
        *barriers += 1;
        self.barrier_on(ControlWord::round, *barriers)
    }

    /// A last barrier, after which the window counts as freed. A rank leaves only after every
    /// signal to it has arrived, so it can then free its control block.
    pub fn free(&self) -> Result<()> {
        self.barrier_on(ControlWord::last_round, 1)?;
        self.is_freed.store(true, Relaxed);
        Ok(())
    }

    pub fn has_pscw_epoch(&self) -> bool {
        let pscw = lock(&self.pscw);
        pscw.access.is_some() || pscw.is_exposed
    }

    /// Opens an exposure epoch, which lets these origins begin their access.
    pub fn post(&self, origins: &[usize]) -> Result<()> {
        let mut pscw = lock(&self.pscw);
        origins.iter().try_for_each(|&rank| self.target(rank).map(drop))?;
        if std::mem::replace(&mut pscw.is_exposed, true) {
            return Err(Fault::Epoch.of("the window is posted already; wait for that epoch first"));
        }
        pscw.counts.post(self.rank, origins, |rank, word| self.increment(rank, word));
        Ok(())
    }

    /// Ends the exposure epoch if all its origins have completed, and returns whether it did. If
    /// `blocks`, it waits for them.
    pub fn end_exposure(&self, blocks: bool) -> Result<bool> {
        let (word, completions) = match &*lock(&self.pscw) {
            PscwState { is_exposed: true, counts, .. } => counts.wait(),
            _ => return Err(Fault::Epoch.of("the window has not been posted")),
        };
        self.target(self.rank)?;
        if !blocks && self.local.control.word(word).load(Relaxed) < completions {
            self.registry.give_way();
            return Ok(false);
        }
        self.await_word(word, completions)?;
        lock(&self.pscw).is_exposed = false;
        Ok(true)
    }

    /// Whether `rank` is a target of the open access epoch.
    #[inline]
    pub fn has_started(&self, rank: usize) -> bool {
        self.targets.get(rank).is_some_and(|target| target.start.load(Relaxed) != 0)
    }

    /// Whether it is such a target, and its post has been seen.
    #[inline(always)]
    pub fn has_seen_post(&self, rank: usize) -> bool {
        // Pairs with the store in `await_post`, which another thread may have made.
        self.targets.get(rank).is_some_and(|target| target.start.load(Acquire) == POSTED)
    }

    /// If `rank` is a target of the open access epoch, waits for its post.
    #[inline]
    pub fn await_post(&self, rank: usize) -> Result<()> {
        match self.targets.row(rank).start.load(Acquire) {
            0 | POSTED => Ok(()),
            posts => self
                .await_word(ControlWord::posts(rank), posts)
                .map(|_| self.targets.row(rank).start.store(POSTED, Release)),
        }
    }

    /// Opens an access epoch. Unless it `waits` for the targets' posts, the first transfer to each target does. The
    /// library sees no plain load or store, so it always waits for a target whose memory the program may address.
    pub fn start(&self, targets: Vec<usize>, waits: bool) -> Result<()> {
        targets.iter().try_for_each(|&rank| self.target(rank).map(drop))?;
        if lock(&self.pscw).access.is_some() {
            return Err(Fault::Epoch.of("an access epoch is open already; complete it first"));
        }
        let mut may_spin = true;
        for &rank in &targets {
            // The mutex is not held during the wait, because another thread may post meanwhile.
            let (word, starts) = lock(&self.pscw).counts.start(rank);
            self.targets.row(rank).start.store(starts, Relaxed);
            let is_on_node = self.targets.row(rank).on_node.is_some();
            let has_posted = || self.local.control.word(word).load(Relaxed) >= starts;
            // A post from this node is usually about to come, and only after it can a transfer take the fast path.
            if is_on_node && may_spin {
                may_spin = self.registry.soon(has_posted);
            }
            if waits || is_on_node && self.has_lent_addresses.load(Relaxed) || has_posted() {
                self.await_post(rank)?;
            }
        }
        self.enter(ActiveEpoch::Started);
        lock(&self.pscw).access = Some(targets);
        Ok(())
    }

    /// Tells the targets that the access epoch has ended. Its transfers must be complete, or be
    /// ahead of this signal on the same stream.
    pub fn complete(&self) -> Result<()> {
        let targets = lock(&self.pscw)
            .access
            .take()
            .ok_or_else(|| Fault::Epoch.of("no access epoch has been started"))?;
        self.advance(ActiveEpoch::Started, ActiveEpoch::None);
        targets.into_iter().try_for_each(|rank| {
            // A completion that came before its post would count for an earlier exposure epoch.
            let outcome = self.target(rank).and_then(|_| self.await_post(rank));
            self.targets.row(rank).start.store(0, Relaxed);
            outcome?;
            EpochCounts::complete(rank, |rank, word| self.increment(rank, word));
            Ok(())
        })
    }
}
