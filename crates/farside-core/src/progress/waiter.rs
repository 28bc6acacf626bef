//! The one way to wait: spin, do the agent's work, yield, then sleep, and notice when the wait can never end.

use super::liveness::LivenessCheck;
use super::node_table::NodeTable;
use crate::error::{Error, Result};
use crate::os::cancellation::Uncancellable;
use crate::pe::Pe;
use crate::sync::event_count::EventCount;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

/// Whose write ends a wait.
#[derive(Clone, Copy)]
pub enum Awaited {
    /// This PE's, and it rings its own event count afterwards.
    Peer(Pe),
    /// That of a lock's holder, who rings the event count of this ticket afterwards.
    Turn(u32),
    /// Anyone's, perhaps by a plain store, so no event count rings.
    Anyone,
    /// The same, in a wait of the program's own. The caller holds nothing, so `pthread_cancel` may end the thread.
    Flag,
}

/// What protocols need in order to wait. The models supply their own.
pub trait Wait {
    /// Spins for a moment, if that is of use, and returns whether `ready` returned true.
    fn soon(&self, ready: impl FnMut() -> bool) -> bool;
    /// Gives the CPU to others until `ready` has returned true.
    fn eventually(&self, awaited: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()>;
    /// Wakes those who wait for this PE, after this thread has written.
    fn notify_own(&self);
    /// Wakes the holder of a lock's ticket, after this thread has written.
    fn notify_turn(&self, ticket: u32);

    /// Returns once `ready` has returned true.
    #[inline(always)]
    fn until(&self, awaited: Awaited, mut ready: impl FnMut() -> bool) -> Result<()> {
        if self.soon(&mut ready) { Ok(()) } else { self.eventually(awaited, &mut ready) }
    }
}

/// Work that a waiting thread can do.
pub trait Chores: Send + Sync {
    /// Does what is ready, and returns whether anything was.
    fn attempt(&self) -> bool;
    /// Whether no thread of their own does them, so that a waiter must not sleep.
    fn are_neglected(&self) -> bool {
        false
    }
    /// A count that changes when anyone does one.
    fn moves(&self) -> u64 {
        0
    }
}

/// What hears of every wait, while the job is inspected.
pub trait WaitObserver: Send + Sync {
    /// This thread's wait is long, and has failed once more. `moves` counts background work.
    fn look(&self, moves: u64);
    /// It is over, after this `time`.
    fn waited(&self, time: Duration);
    /// This thread's test has failed.
    fn failed_test(&self);
}

thread_local! {
    /// A chore may wait for the network, and chores must not nest without end.
    static IS_IN_CHORE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, whose waits do none of the agent's chores.
pub fn without_chores<T>(work: impl FnOnce() -> T) -> T {
    let (before, outcome) = (IS_IN_CHORE.replace(true), work());
    IS_IN_CHORE.set(before);
    outcome
}

/// Some microseconds: enough to cover a peer that is running.
const SPINS: u32 = 512;
/// Enough to cover a peer that is in step, and so to keep chores out of the usual wait.
const SPINS_BEFORE_CHORES: u32 = 24;
/// How long a PE with a core of its own keeps that core.
const YIELD_ALONE: Duration = Duration::from_millis(50);
/// How long a PE that shares a core stays in its run queue.
const YIELD_CROWDED: Duration = Duration::from_millis(2);
/// The same under a CPU quota, where the time that one PE spends waiting is taken from the others.
const YIELD_THROTTLED: Duration = Duration::from_micros(50);
/// How long a PE whose program has failed still waits for its peers. They may be about to fail in the same way.
const WAIT_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// With fewer failures between two patrols, the program computes between its tests.
const TIGHT: u32 = 5000;

/// The waiter of one PE. Any number of threads may use it at once.
pub struct Waiter {
    node_table: NodeTable,
    crowded: AtomicBool,
    /// Whether it is a CPU quota that leaves this PE less than a CPU.
    throttled: AtomicBool,
    /// Whether the program has failed, and is only running its exit handlers.
    has_failed: AtomicBool,
    /// How long a wait spins before it does anything else.
    spins: AtomicU32,
    has_chores: AtomicBool,
    /// The agent's, which `has_chores` is about, and the network's.
    chores: OnceLock<Weak<dyn Chores>>,
    network: OnceLock<Arc<dyn Chores>>,
    /// What it does for peers, while it has a CPU of its own.
    favours: OnceLock<Arc<dyn Chores>>,
    observer: Option<Arc<dyn WaitObserver>>,
}

impl Waiter {
    /// A waiter that assumes the node is crowded until [`Self::count_cpus`].
    pub fn new(node_table: NodeTable, observer: Option<Arc<dyn WaitObserver>>) -> Self {
        let (spins, has_chores, chores, network, favours) = Default::default();
        Self {
            node_table,
            crowded: AtomicBool::new(true),
            throttled: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            spins,
            has_chores,
            chores,
            network,
            favours,
            observer,
        }
    }

    /// The node's PEs.
    #[inline]
    pub fn node_table(&self) -> &NodeTable {
        &self.node_table
    }

    /// Decides whether the machine, which has this many PEs, is crowded. Call it once all have joined.
    pub fn count_cpus(&self, machine_pes: usize) {
        // Of other nodes on the machine, we do not know which CPUs they are on.
        let has_neighbours = machine_pes > self.node_table.size();
        // They are taken to share this node's quota.
        let is_throttled =
            self.node_table.cpu_share() * (self.node_table.size() as f64) < machine_pes as f64;
        self.throttled.store(is_throttled, Relaxed);
        let is_crowded = is_throttled
            || self.node_table.size() > self.node_table.cpus()
            || has_neighbours && machine_pes > crate::topology::cpus::online();
        self.crowded.store(is_crowded, Relaxed);
        self.set_has_chores(false);
    }

    /// Makes long waits fail from now on, because the program has failed and its peers may never come.
    pub fn give_up(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// Gives waiting threads their chores, for good.
    pub fn assign(&self, chores: Weak<dyn Chores>) {
        self.chores.get_or_init(|| chores);
    }

    /// Has waiting threads poll the network, for good.
    pub fn connect(&self, network: Arc<dyn Chores>) {
        self.network.get_or_init(|| network);
    }

    /// Has threads that wait for long do `favours` for peers, for good.
    pub fn employ(&self, favours: Arc<dyn Chores>) {
        self.favours.get_or_init(|| favours);
    }

    /// Wakes the agent if it has work, because something has come over the network.
    pub fn wake_agent(&self) {
        if self.has_chores.load(Relaxed) {
            self.node_table.wake_agent();
        }
    }

    #[inline]
    fn may_have_chores(&self) -> bool {
        self.has_chores.load(Relaxed) || self.network.get().is_some()
    }

    /// Says whether attempting the chores may be of use.
    pub fn set_has_chores(&self, has_chores: bool) {
        let spins =
            if has_chores || self.network.get().is_some() { SPINS_BEFORE_CHORES } else { SPINS };
        let spins = if self.is_crowded() || self.observer.is_some() { 0 } else { spins };
        // A needless store would take the line from every thread that waits.
        if (self.spins.load(Relaxed), self.has_chores.load(Relaxed)) != (spins, has_chores) {
            self.spins.store(spins, Relaxed);
            self.has_chores.store(has_chores, Relaxed);
        }
    }

    /// Returns whether there was one to do.
    #[inline]
    fn do_chores(&self) -> bool {
        self.may_have_chores() && self.attempt_chores()
    }

    fn attempt_chores(&self) -> bool {
        let _uncancellable = Uncancellable::begin();
        let mut has_moved = self.network.get().is_some_and(|network| network.attempt());
        if self.has_chores.load(Relaxed) && !IS_IN_CHORE.replace(true) {
            has_moved |=
                self.chores.get().and_then(Weak::upgrade).is_some_and(|chores| chores.attempt());
            IS_IN_CHORE.set(false);
        }
        has_moved
    }

    /// Whether it has an onlooker.
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.observer.is_some()
    }

    /// Whether the node has more PEs than CPUs.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowded.load(Relaxed)
    }

    /// Takes the outcome of a test. A program that tests in a tight loop is waiting, so it too gives
    /// way on a crowded node, and learns when no PE is left to end the loop.
    #[inline]
    pub fn tested(&self, passed: bool) -> Result<()> {
        /// Failed tests between two looks at the clock.
        const BATCH: u32 = 64;
        thread_local!(static FAILURES: Cell<u32> = const { Cell::new(0) });
        let failures = FAILURES.get().wrapping_add(1);
        FAILURES.set(if passed { 0 } else { failures });
        if passed {
            if failures > TIGHT {
                self.node_table.set_stalled(Duration::ZERO);
            }
            return Ok(());
        }
        self.observer.iter().for_each(|observer| observer.failed_test());
        self.give_way();
        if failures.is_multiple_of(BATCH) { self.kept_failing(failures) } else { Ok(()) }
    }

    /// Does a chore, or else lets a PE that has no CPU have this one.
    #[inline]
    pub fn give_way(&self) {
        if !self.do_chores() && self.is_crowded() {
            std::thread::yield_now();
        }
    }

    #[cold]
    fn kept_failing(&self, failures: u32) -> Result<()> {
        thread_local!(static STREAK: Cell<Option<(LivenessCheck, u32)>> = const { Cell::new(None) });
        let fresh = || (LivenessCheck::new(), failures);
        let (mut patrol, since) = STREAK.take().filter(|s| s.1 < failures).unwrap_or_else(fresh);
        STREAK.set(Some(if !patrol.is_due() {
            (patrol, since)
        } else if failures - since < TIGHT {
            fresh()
        } else {
            self.look(&mut patrol, Awaited::Anyone)?;
            (patrol, failures)
        }));
        Ok(())
    }

    fn look(&self, patrol: &mut LivenessCheck, awaited: Awaited) -> Result<()> {
        let peer = if let Awaited::Peer(pe) = awaited { Some(pe) } else { None };
        patrol.look(&self.node_table, peer, self.moves())
    }

    fn moves(&self) -> u64 {
        self.chores.get().and_then(Weak::upgrade).map_or(0, |chores| chores.moves())
    }

    /// Waiters hold consecutive tickets, so each gets a event count to itself.
    #[inline]
    fn events_of_turn(&self, ticket: u32) -> &EventCount {
        self.node_table.event_count(
            self.node_table.locality().node().pe((ticket % self.node_table.size() as u32) as usize),
        )
    }

    #[cold]
    fn sleep(
        &self,
        awaited: Awaited,
        ready: &mut dyn FnMut() -> bool,
        start: Instant,
        uncancellable: &Uncancellable,
    ) -> Result<()> {
        let mut patrol = LivenessCheck::new();
        let event_count = match awaited {
            Awaited::Peer(pe) => Some(self.node_table.event_count(pe)),
            Awaited::Turn(ticket) => Some(self.events_of_turn(ticket)),
            Awaited::Anyone | Awaited::Flag => None,
        };
        loop {
            let woke_ready = match event_count {
                Some(event_count) => event_count.sleep_unless(&mut *ready, LivenessCheck::PERIOD),
                None => {
                    std::thread::sleep(nap(start.elapsed()));
                    false
                }
            };
            if woke_ready || ready() {
                self.node_table.set_stalled(Duration::ZERO);
                return Ok(());
            }
            if let Awaited::Flag = awaited {
                // SAFETY: a caller that passes `Flag` holds nothing, and neither does this function.
                unsafe { uncancellable.point() };
            }
            if patrol.is_due() {
                if self.has_failed.load(Relaxed) && start.elapsed() > WAIT_AFTER_FAILURE {
                    return Err(Error::ProgramFailed);
                }
                self.look(&mut patrol, awaited)?;
                self.observer.iter().for_each(|observer| observer.look(self.moves()));
            }
        }
    }

    fn persist(&self, awaited: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        let (mut start, uncancellable) = (None, Uncancellable::begin());
        let limit = match (self.throttled.load(Relaxed), self.is_crowded()) {
            (true, _) => YIELD_THROTTLED,
            (_, true) => YIELD_CROWDED,
            (_, false) => YIELD_ALONE,
        };
        // The spins that were cut short for the chores' sake come now, with chores in between.
        let is_cut_short = self.may_have_chores() || self.observer.is_some();
        let spins = if is_cut_short && !self.is_crowded() { SPINS / 2 } else { 0 };
        let mut spins_left = spins;
        while !ready() {
            if self.do_chores() || self.favours.get().is_some_and(|favours| favours.attempt()) {
                (start, spins_left) = (None, spins);
            } else if spins_left > 0 {
                spins_left -= 1;
                std::hint::spin_loop();
            } else {
                std::thread::yield_now();
                if ready() {
                    break;
                }
                let start = *start.get_or_insert_with(Instant::now);
                if start.elapsed() > limit
                    && !self.network.get().is_some_and(|network| network.are_neglected())
                {
                    return self.sleep(awaited, ready, start, &uncancellable);
                }
            }
        }
        Ok(())
    }
}

impl Wait for Waiter {
    #[inline(always)]
    fn soon(&self, mut ready: impl FnMut() -> bool) -> bool {
        if ready() {
            return true;
        }
        // Looking without a pause is slower: it takes the line back while the writer is getting it.
        for _ in 0..self.spins.load(Relaxed) {
            std::hint::spin_loop();
            if ready() {
                return true;
            }
        }
        false
    }

    #[inline(never)]
    fn eventually(&self, awaited: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        thread_local!(static IS_TIMED: Cell<bool> = const { Cell::new(false) });
        let Some(observer) = self.observer.as_ref().filter(|_| !IS_TIMED.replace(true)) else {
            return self.persist(awaited, ready);
        };
        let (start, outcome) = (Instant::now(), self.persist(awaited, ready));
        IS_TIMED.set(false);
        observer.waited(start.elapsed());
        outcome
    }

    #[inline(always)]
    fn notify_own(&self) {
        self.node_table.own_events().notify();
    }

    #[inline(always)]
    fn notify_turn(&self, ticket: u32) {
        self.events_of_turn(ticket).notify();
    }
}

/// How long to sleep when no event count will ring. It is a small share of the time waited so far, and
/// grows slowly past a millisecond, so that the delays along a chain of waiters do not compound.
fn nap(waited: Duration) -> Duration {
    (waited / 32).min(Duration::from_millis(1) + waited / 4096).min(Duration::from_millis(10))
}
