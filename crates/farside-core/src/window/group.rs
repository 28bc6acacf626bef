//! What a window shares with its duplicates: its ranks, and the epochs in which targets take part.
//!
//! Invariant: every word that a rank waits for is in its own control block, and no peer lowers it.

use super::control::{Change, Word};
use super::region::Exposure;
use super::registry::WindowRegistry;
use super::sync::{self, EpochCounts};
use super::target::{Origin, Target};
use crate::error::{Error, Fault, Result};
use crate::memory::Offset;
use crate::pe::Pe;
use crate::sync::lock;
use crate::transport::shm::Signal;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex};

/// This rank's epochs of post/start/complete/wait.
#[derive(Default)]
struct Active {
    /// The targets of the access epoch, if one is open.
    access: Option<Vec<usize>>,
    /// Whether an exposure epoch is open.
    is_exposed: bool,
    counts: EpochCounts,
}

/// A rank's access epoch of the active kind.
#[derive(Clone, Copy)]
pub enum Epoch {
    None,
    /// A fence has been called. It opens an epoch only if a transfer follows.
    FenceCalled,
    /// A transfer has followed, and no fence or barrier has completed it yet.
    FenceInUse,
    Started,
}

pub struct WindowGroup {
    pub registry: &'static WindowRegistry,
    pub rank: usize,
    pub exposure: Arc<Exposure>,
    pub targets: Box<[Target]>,
    /// Whether each rank's memory starts where the previous rank's ends.
    pub is_adjacent: bool,
    pub is_freed: AtomicBool,
    /// The latest [`Epoch`] that this rank has opened.
    epoch: AtomicU8,
    /// Whether each rank is in the access epoch of a start.
    pub is_started: Box<[AtomicBool]>,
    /// One more than each rank's number of counters, or 0 if it has not been asked.
    pub counters: Box<[AtomicUsize]>,
    active: Mutex<Active>,
    /// The barriers that it has entered. Other threads may post and complete during one.
    barriers: Mutex<u64>,
}

impl WindowGroup {
    pub fn new(
        registry: &'static WindowRegistry,
        rank: usize,
        exposure: Arc<Exposure>,
        targets: Box<[Target]>,
        is_adjacent: bool,
    ) -> Self {
        let (is_started, counters) = (
            targets.iter().map(|_| false.into()).collect(),
            targets.iter().map(|_| 0.into()).collect(),
        );
        let (is_freed, epoch, active, barriers) = Default::default();
        Self {
            registry,
            rank,
            exposure,
            targets,
            is_adjacent,
            is_freed,
            epoch,
            is_started,
            counters,
            active,
            barriers,
        }
    }

    #[inline(always)]
    pub fn is_in(&self, epoch: Epoch) -> bool {
        self.epoch.load(Relaxed) == epoch as u8
    }

    #[inline(always)]
    pub fn enter(&self, epoch: Epoch) {
        self.epoch.store(epoch as u8, Relaxed);
    }

    /// Enters `to` if this rank is in `from`, and returns whether it was. A correct program does not
    /// synchronise while another thread uses the epoch, so this need not be one atomic step.
    #[inline(always)]
    pub fn advance(&self, from: Epoch, to: Epoch) -> bool {
        self.is_in(from).then(|| self.enter(to)).is_some()
    }

    #[inline(always)]
    pub fn origin(&self) -> Origin<'_> {
        Origin { registry: self.registry, stream: self.registry.stream.as_deref(), context: 0 }
    }

    #[inline(always)]
    pub fn target(&self, rank: usize) -> Result<&Target> {
        match self.targets.get(rank) {
            Some(target) if !self.is_freed.load(Relaxed) => Ok(target),
            _ => Err(self.no_target(rank)),
        }
    }

    /// Whether `pe` is that of `rank`, or no rank is given.
    #[inline]
    pub fn is_chosen(&self, rank: Option<usize>, pe: Pe) -> bool {
        rank.is_none_or(|rank| self.targets[rank].pe == pe)
    }

    #[cold]
    fn no_target(&self, rank: usize) -> Error {
        if self.is_freed.load(Relaxed) {
            return Fault::Freed.of("the window that this one was made from has been freed");
        }
        Fault::Rank.of(format_args!(
            "rank {} is out of range; the window's are 0 to {}",
            rank as isize,
            self.targets.len() - 1
        ))
    }

    /// What a trace calls a word of a rank.
    fn traced(target: &Target, Word(word): Word) -> Offset {
        Offset((target.id.0 << 24) + 8 * word as u64)
    }

    /// Adds to a word that `target` waits for.
    #[inline]
    pub fn signal(&self, origin: Origin, target: &Target, word: Word) {
        if let Some(inspector) = self.registry.engine.world.inspector() {
            inspector.trace_signal(target.pe, Self::traced(target, word), Signal::Add(1));
        }
        target.signal(origin, word, Change::Add(1))
    }

    fn increment(&self, rank: usize, word: Word) {
        self.signal(self.origin(), &self.targets[rank], word);
    }

    /// Waits until a word of this rank is at least `threshold`, and returns it.
    #[inline]
    pub fn await_word(&self, word: Word, threshold: u64) -> Result<u64> {
        let own = self.target(self.rank)?;
        let value = sync::await_count(self.exposure.control.word(word), threshold, self.registry)?;
        if let Some(inspector) = self.registry.engine.world.inspector() {
            inspector.trace_wait(Self::traced(own, word), value - threshold);
        }
        Ok(value)
    }

    fn barrier_on(&self, word: fn(usize) -> Word, count: u64) -> Result<()> {
        let size = self.targets.len();
        if let Some(inspector) = self.registry.engine.world.inspector() {
            inspector.trace_collective(crate::kernel::hash::digest((
                self.targets[0].id.0,
                word(0).0,
                count,
            )));
        }
        self.target(self.rank)?;
        sync::barrier(
            (self.rank, size),
            (word, count),
            |rank, word, change| self.targets[rank].signal(self.origin(), word, change),
            |word| self.exposure.control.word(word),
            self.registry,
        )
    }

    /// Returns once every rank has entered.
    pub fn barrier(&self) -> Result<()> {
        let mut barriers = lock(&self.barriers);
        *barriers += 1;
        self.barrier_on(Word::round, *barriers)
    }

    /// The same, and then takes the window down. A rank leaves only after every word that is sent to it.
    pub fn free(&self) -> Result<()> {
        self.barrier_on(Word::last_round, 1)?;
        self.is_freed.store(true, Relaxed);
        Ok(())
    }

    pub fn is_active(&self) -> bool {
        let active = lock(&self.active);
        active.access.is_some() || active.is_exposed
    }

    /// Lets these origins begin their access.
    pub fn post(&self, origins: &[usize]) -> Result<()> {
        let mut active = lock(&self.active);
        origins.iter().try_for_each(|&rank| self.target(rank).map(drop))?;
        if std::mem::replace(&mut active.is_exposed, true) {
            return Err(Fault::Epoch.of("the window is posted already; wait for that epoch first"));
        }
        active.counts.post(self.rank, origins, |rank, word| self.increment(rank, word));
        Ok(())
    }

    /// Ends the exposure epoch if all its origins have completed, or if it `blocks`, once they have.
    pub fn end_exposure(&self, blocks: bool) -> Result<bool> {
        let (word, completions) = match &*lock(&self.active) {
            Active { is_exposed: true, counts, .. } => counts.wait(),
            _ => return Err(Fault::Epoch.of("the window has not been posted")),
        };
        self.target(self.rank)?;
        if !blocks && self.exposure.control.word(word).load(Relaxed) < completions {
            self.registry.give_way();
            return Ok(false);
        }
        self.await_word(word, completions)?;
        lock(&self.active).is_exposed = false;
        Ok(true)
    }

    /// Waits until these targets have posted, so that no transfer has to.
    pub fn start(&self, targets: Vec<usize>) -> Result<()> {
        targets.iter().try_for_each(|&rank| self.target(rank).map(drop))?;
        if lock(&self.active).access.is_some() {
            return Err(Fault::Epoch.of("an access epoch is open already; complete it first"));
        }
        for &rank in &targets {
            // The mutex is not held during the wait, because another thread may post meanwhile.
            let (word, starts) = lock(&self.active).counts.start(rank, self.targets.len());
            self.await_word(word, starts)?;
            self.is_started[rank].store(true, Relaxed);
        }
        self.enter(Epoch::Started);
        lock(&self.active).access = Some(targets);
        Ok(())
    }

    /// Tells them that the access is over. Its transfers are complete, or ahead on the same line.
    pub fn complete(&self) -> Result<()> {
        let targets = lock(&self.active)
            .access
            .take()
            .ok_or_else(|| Fault::Epoch.of("no access epoch has been started"))?;
        self.advance(Epoch::Started, Epoch::None);
        targets.into_iter().try_for_each(|rank| {
            self.is_started[rank].store(false, Relaxed);
            self.target(rank)?;
            EpochCounts::complete(rank, |rank, word| self.increment(rank, word));
            Ok(())
        })
    }
}
