//! The one way to wait: spin, then poll for progress, then yield, then sleep. A sleeping thread also
//! notices when its wait can never end.

use super::liveness::LivenessCheck;
use super::node_table::NodeTable;
use super::poll_list::{PollList, Pollable, Sources};
use super::subject::{Subject, about, without_subject};
use crate::error::{Error, Result};
use crate::os::cancellation::Uncancellable;
use crate::pe::Pe;
use crate::sync::event_count::EventCount;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// Whose write ends a wait.
#[derive(Clone, Copy)]
pub enum Awaited {
    /// A write by this peer, which notifies its own event count afterwards.
    Peer(Pe),
    /// A write by a lock's holder, which notifies the event count of this ticket afterwards.
    Turn(u32),
    /// An active message. The thread that receives it wakes the sleeper.
    Message,
    /// A write by anyone. An active message wakes the sleeper, but a plain store or a NIC's write does not, so it naps.
    Anyone,
    /// As `Anyone`, in a wait that the program asked for. The caller holds no lock, so
    /// `pthread_cancel` may end the thread.
    Flag,
}

/// What a synchronisation algorithm needs in order to wait. The loom models supply their own.
pub trait Wait {
    /// Spins for a moment, if spinning is of use, and returns whether `ready` returned true.
    fn soon(&self, ready: impl FnMut() -> bool) -> bool;
    /// Gives the CPU to others until `ready` has returned true.
    fn eventually(&self, awaited: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()>;
    /// Wakes the threads that wait for this PE. Call it after the write that they wait for.
    fn notify_own(&self);
    /// Wakes the holder of a lock's ticket. Call it after the write that passes the lock on.
    fn notify_turn(&self, ticket: u32);

    /// Returns once `ready` has returned true.
    #[inline(always)]
    fn until(&self, awaited: Awaited, mut ready: impl FnMut() -> bool) -> Result<()> {
        if self.soon(&mut ready) { Ok(()) } else { self.eventually(awaited, &mut ready) }
    }
}

/// Hears of every wait while the job is inspected. Each call is about the calling thread.
pub trait WaitObserver: Send + Sync {
    /// The thread starts background work: a plan or a nonblocking collective.
    fn starts_work(&self);
    /// The thread has found such work to have ended.
    fn joins_work(&self);
    /// A wait is over, after this `time`.
    fn waited(&self, time: Duration);
    /// A test, such as `shmem_test`, has failed.
    fn failed_test(&self);
}

/// What a thread is doing when it looks whether it has been asked where it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// It is in a long wait.
    Waits,
    /// It repeats a test that fails.
    Tests,
    /// It is the agent's thread.
    RunsQueues,
    /// It has nothing to say of the program.
    Serves,
}

/// What a thread calls then.
pub type Look = Box<dyn Fn(Activity) + Send + Sync>;

thread_local!(static IS_SLEEPING: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is in a long wait. A signal handler may ask.
pub fn is_sleeping() -> bool {
    IS_SLEEPING.get()
}

impl<W: Wait> Wait for &W {
    #[inline(always)]
    fn soon(&self, ready: impl FnMut() -> bool) -> bool {
        W::soon(self, ready)
    }

    #[inline(always)]
    fn eventually(&self, awaited: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        W::eventually(self, awaited, ready)
    }

    fn notify_own(&self) {
        W::notify_own(self);
    }

    fn notify_turn(&self, ticket: u32) {
        W::notify_turn(self, ticket);
    }
}

/// Some microseconds of spinning: enough for a peer that is running to get to its write.
const SPINS: u32 = 512;
/// Enough for a peer that is in step, so that the usual wait is over before it polls anything.
const SPINS_BEFORE_POLLING: u32 = 24;
/// How long a PE with a core of its own yields before it sleeps.
const YIELD_ALONE: Duration = Duration::from_millis(50);
/// How long a PE that shares a core yields before it sleeps.
const YIELD_CROWDED: Duration = Duration::from_millis(2);
/// The same under a CPU quota, where the time that one PE spends waiting is taken from the others.
const YIELD_THROTTLED: Duration = Duration::from_micros(50);
/// How long a PE whose program has failed still waits for its peers, which may be about to fail in
/// the same way.
const WAIT_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A program that fails this many tests between two liveness checks is in a tight loop. With fewer,
/// it computes between its tests.
const TIGHT: u32 = 5000;

/// The sources that hold this PE's own operations. Even a short wait may depend on them.
fn own_work() -> Sources {
    Sources::NETWORK | Sources::QUEUES
}

/// The waiter of one PE. Any number of threads may use it at once.
pub struct Waiter {
    node_table: NodeTable,
    is_crowded: AtomicBool,
    /// Whether a CPU quota leaves this PE less than one CPU.
    is_throttled: AtomicBool,
    /// Whether the program has failed, and is only running its exit handlers.
    has_failed: AtomicBool,
    /// Whether the library has no threads of its own, so that waiting threads must not sleep.
    is_threadless: AtomicBool,
    /// Whether a simulation decides which PE runs, so that yielding the CPU is of no use.
    is_simulated: AtomicBool,
    /// How often a wait spins before it does anything else.
    spins: AtomicU32,
    poll_list: PollList,
    observer: Option<Arc<dyn WaitObserver>>,
    on_look: OnceLock<Look>,
    /// Boxed, to keep its stores out of the cache line that every wait reads.
    moves: Box<AtomicU64>,
    /// Notified when the network has brought something. It is boxed for the same reason.
    arrivals: Box<EventCount>,
}

impl Waiter {
    /// A waiter that takes the node to be crowded until [`Self::count_cpus`].
    pub fn new(node_table: NodeTable, observer: Option<Arc<dyn WaitObserver>>) -> Self {
        Self {
            node_table,
            is_crowded: true.into(),
            is_throttled: false.into(),
            has_failed: false.into(),
            is_threadless: false.into(),
            is_simulated: false.into(),
            spins: 0.into(),
            poll_list: PollList::default(),
            observer,
            on_look: OnceLock::new(),
            moves: Box::default(),
            arrivals: Box::default(),
        }
    }

    /// The node's PEs.
    #[inline]
    pub fn node_table(&self) -> &NodeTable {
        &self.node_table
    }

    /// Decides whether the machine, which runs `machine_pes` PEs, has more PEs than CPUs. Call it
    /// once all have joined.
    pub fn count_cpus(&self, machine_pes: usize) {
        let node = &self.node_table;
        // We do not know which CPUs the machine's other nodes use. We assume that they share our quota.
        let has_neighbours = machine_pes > node.size();
        let is_throttled = node.cpu_share() * (node.size() as f64) < machine_pes as f64;
        self.is_throttled.store(is_throttled, Relaxed);
        let is_crowded = is_throttled
            || node.size() > node.cpus()
            || has_neighbours && machine_pes > crate::topology::cpus::online();
        self.is_crowded.store(is_crowded, Relaxed);
        self.choose_spins();
    }

    /// Makes long waits fail from now on, because the program has failed and its peers may never come.
    pub fn give_up(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// Says that from now on only waiting threads make progress: the process is exiting, or the
    /// network is simulated.
    pub fn set_threadless(&self) {
        self.is_threadless.store(true, Relaxed);
    }

    /// Says that the network is simulated.
    pub fn set_simulated(&self) {
        self.set_threadless();
        self.is_simulated.store(true, Relaxed);
    }

    /// See [`Self::set_threadless`].
    pub fn is_threadless(&self) -> bool {
        self.is_threadless.load(Relaxed)
    }

    /// Puts a source on the poll list, for good.
    pub fn register(&self, source: Sources, pollable: Arc<dyn Pollable>) {
        self.poll_list.register(source, pollable);
        self.set_active(source, true);
    }

    /// Says whether a source on the poll list may have work.
    pub fn set_active(&self, source: Sources, is_active: bool) {
        self.poll_list.set_active(source, is_active);
        self.choose_spins();
    }

    /// Whether one of these sources may have work.
    #[inline]
    pub fn is_active(&self, sources: Sources) -> bool {
        self.poll_list.is_any_active(sources)
    }

    /// Polls these sources once, and returns whether any had work.
    #[inline]
    pub fn poll(&self, sources: Sources) -> bool {
        self.poll_list.poll(sources)
    }

    fn choose_spins(&self) {
        let spins = if self.is_active(own_work()) { SPINS_BEFORE_POLLING } else { SPINS };
        let spins = if self.is_crowded() || self.observer.is_some() { 0 } else { spins };
        // A needless store would take the cache line from every thread that waits.
        if self.spins.load(Relaxed) != spins {
            self.spins.store(spins, Relaxed);
        }
    }

    /// Notes that background work has advanced, so this PE is not stalled.
    pub fn count_move(&self) {
        self.moves.fetch_add(1, Relaxed);
    }

    /// Wakes the threads whose waits the network may have ended.
    #[inline]
    pub fn notify_arrival(&self) {
        self.arrivals.notify();
    }

    /// A count that changes whenever background work advances.
    pub fn moves(&self) -> u64 {
        self.moves.load(Relaxed)
    }

    /// Has idle threads call `look` now and then.
    pub fn on_look(&self, look: Look) {
        self.on_look.get_or_init(|| look);
    }

    /// Calls that function. The caller may hold the lock of a worker only if it `Serves`.
    pub fn look(&self, activity: Activity) {
        if let Some(look) = self.on_look.get() {
            let _uncancellable = Uncancellable::begin();
            look(activity);
        }
    }

    /// Whether the job is inspected.
    #[inline]
    pub fn is_watched(&self) -> bool {
        self.observer.is_some()
    }

    /// The observer, if the job is inspected.
    #[inline]
    pub fn observer(&self) -> Option<&dyn WaitObserver> {
        self.observer.as_deref()
    }

    /// Whether the node has more PEs than CPUs.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.is_crowded.load(Relaxed)
    }

    /// Takes the outcome of a test. A program that tests in a tight loop is in effect waiting. So it
    /// too yields on a crowded node, and gets an error when no PE is left that could end its loop.
    #[inline]
    pub fn tested(&self, passed: bool) -> Result<()> {
        self.tested_for(passed, |_| ("", String::new()))
    }

    /// Like [`Self::tested`], for a test that has a [subject](super::subject).
    #[inline]
    pub fn tested_for(&self, passed: bool, subject: impl Subject) -> Result<()> {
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
        if let Some(observer) = &self.observer {
            observer.failed_test();
        }
        self.give_way();
        if failures.is_multiple_of(BATCH) {
            about(subject, || self.kept_failing(failures))
        } else {
            Ok(())
        }
    }

    /// Polls the sources of this PE's own operations once, and returns whether any had work.
    #[inline]
    pub fn poll_own_work(&self) -> bool {
        self.poll(own_work())
    }

    /// Polls once. If there was nothing to do, it yields to a PE that has no CPU.
    #[inline]
    pub fn give_way(&self) {
        if !self.poll_own_work() && self.is_crowded() {
            std::thread::yield_now();
        }
    }

    #[cold]
    fn kept_failing(&self, failures: u32) -> Result<()> {
        thread_local!(static STREAK: Cell<Option<(LivenessCheck, u32)>> = const { Cell::new(None) });
        let fresh = || (LivenessCheck::new(), failures);
        let (mut check, since) = STREAK.take().filter(|s| s.1 < failures).unwrap_or_else(fresh);
        STREAK.set(Some(if !check.is_due() {
            (check, since)
        } else if failures - since < TIGHT {
            self.look(Activity::Tests);
            fresh()
        } else {
            self.look(Activity::Tests);
            self.check_liveness(&mut check, Awaited::Anyone)?;
            (check, failures)
        }));
        Ok(())
    }

    fn check_liveness(&self, check: &mut LivenessCheck, awaited: Awaited) -> Result<()> {
        let peer = if let Awaited::Peer(pe) = awaited { Some(pe) } else { None };
        check.run(&self.node_table, peer, self.moves())
    }

    /// The PEs that wait for a lock hold consecutive tickets, so each gets an event count to itself.
    #[inline]
    fn events_of_turn(&self, ticket: u32) -> &EventCount {
        let node = self.node_table.locality().node();
        self.node_table.event_count(node.pe((ticket % node.size() as u32) as usize))
    }

    #[cold]
    fn sleep(
        &self,
        awaited: Awaited,
        ready: &mut dyn FnMut() -> bool,
        start: Instant,
        uncancellable: &Uncancellable,
    ) -> Result<()> {
        let mut check = LivenessCheck::new();
        let event_count = match awaited {
            Awaited::Peer(pe) => self.node_table.event_count(pe),
            Awaited::Turn(ticket) => self.events_of_turn(ticket),
            Awaited::Message | Awaited::Anyone | Awaited::Flag => &self.arrivals,
        };
        loop {
            let is_napping = matches!(awaited, Awaited::Anyone | Awaited::Flag);
            let limit = if is_napping { nap(start.elapsed()) } else { LivenessCheck::PERIOD };
            if event_count.sleep_unless(&mut *ready, limit) || ready() {
                self.node_table.set_stalled(Duration::ZERO);
                return Ok(());
            }
            if let Awaited::Flag = awaited {
                // SAFETY: a caller that passes `Flag` holds nothing, and neither does this function.
                without_subject(|| unsafe { uncancellable.point() });
            }
            if check.is_due() {
                if self.has_failed.load(Relaxed) && start.elapsed() > WAIT_AFTER_FAILURE {
                    return Err(Error::ProgramFailed);
                }
                self.check_liveness(&mut check, awaited)?;
                self.look(Activity::Waits);
            }
        }
    }

    fn poll_then_sleep(&self, awaited: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        let (mut start, uncancellable) = (None, Uncancellable::begin());
        let limit = match (self.is_throttled.load(Relaxed), self.is_crowded()) {
            (true, _) => YIELD_THROTTLED,
            (_, true) => YIELD_CROWDED,
            (_, false) => YIELD_ALONE,
        };
        // If the first spins were cut short in order to poll, the rest come now, between polls.
        let is_cut_short = self.is_active(own_work()) || self.observer.is_some();
        let spins = if is_cut_short && !self.is_crowded() { SPINS / 2 } else { 0 };
        let mut spins_left = spins;
        while !ready() {
            if self.poll(own_work() | Sources::REQUEST_SLOT | Sources::SHARED_COPY) {
                (start, spins_left) = (None, spins);
            } else if spins_left > 0 {
                spins_left -= 1;
                // Polling the network is pause enough.
                if !self.is_active(Sources::NETWORK) {
                    std::hint::spin_loop();
                }
            } else if !self.is_simulated.load(Relaxed) {
                std::thread::yield_now();
                if ready() {
                    break;
                }
                let start = *start.get_or_insert_with(Instant::now);
                if start.elapsed() > limit && !self.is_threadless() {
                    let was_sleeping = IS_SLEEPING.replace(true);
                    let outcome = self.sleep(awaited, ready, start, &uncancellable);
                    IS_SLEEPING.set(was_sleeping);
                    return outcome;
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
        // Loading without a pause is slower: it takes the cache line back while the writer needs it.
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
            return self.poll_then_sleep(awaited, ready);
        };
        let start = Instant::now();
        let outcome = self.poll_then_sleep(awaited, ready);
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

/// How long to sleep when an event count may not be notified. It is a small share of the time waited so
/// far, and grows slowly past a millisecond, so that delays along a chain of waiters do not compound.
fn nap(waited: Duration) -> Duration {
    (waited / 32).min(Duration::from_millis(1) + waited / 4096).min(Duration::from_millis(10))
}

/// Passes the time while another thread does something brief, such as holding a spinlock. It polls nothing.
#[cold]
pub fn pause(tries: &mut u32) {
    *tries = tries.saturating_add(1);
    if *tries < 128 { std::hint::spin_loop() } else { std::thread::yield_now() }
}
