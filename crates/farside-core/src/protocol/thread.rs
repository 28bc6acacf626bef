//! The network's thread. It serves peers while the program does not, sends batches that have been held
//! for a tick, checks that peers are alive, and runs termination detection.
//!
//! A program thread that waits in the library polls the network itself. If the network's thread slept on
//! the back end's descriptor meanwhile, every message would wake it and take the program's core. So while
//! the program polls, the thread only looks in at each tick. It sleeps on the descriptor once the program
//! stops polling. Even those ticks were measured to add 8% to a round trip, so a program that polls all the time keeps
//! putting the next tick off.

use super::network::{Network, TICK};
use super::peers::JobPhase;
use super::wire::Activity;
use super::worker::WorkerState;
use crate::error::{Error, Result, cannot};
use crate::os::threads::LibraryThread;
use crate::os::timer::Timer;
use crate::pe::Pe;
use crate::progress::poll_list::Sources;
use crate::progress::polling_mutex::Guard;
use crate::progress::waiter;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The time between two checks of the peers, and the longest that a tick is put off.
const CHECK_PERIOD: Duration = TICK.saturating_mul(64);
/// An exiting program checks on the network's thread this often.
const EXIT_PAUSE: Duration = Duration::from_micros(500);
/// After this many checks with no heartbeat from its own network thread, the program stops waiting for that thread.
/// A signal handler that has called `exit` may have interrupted the holder of a lock that the thread needs. Checks are
/// counted, and not timed, so that a job can be suspended.
const EXIT_CHECKS: u32 = 2000;
/// The longest that the thread sleeps once some PE has exited, so that its heartbeat goes on.
const LONGEST_SLEEP_AT_EXIT: Duration = Duration::from_millis(50);
/// A PE that tests a lock in a loop keeps asking over the network. So a stalled PE counts as busy only once it has had
/// operations outstanding for this long with no break.
const LONGEST_POLL: Duration = Duration::from_millis(200);

impl Network {
    pub(super) fn start_thread(
        self: &Arc<Self>,
        monitor: Monitor,
        descriptor: Option<BorrowedFd<'static>>,
    ) -> Result<()> {
        const ACTION: &str = "start the network's thread";
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(cannot(ACTION))?;
        self.wakeup.get_or_init(|| OwnedFd::from(wakeup).into());
        let _ = self.tick.set(Timer::new().map_err(cannot(ACTION))?);
        let network = self.clone();
        LibraryThread::Network
            .start(move || network.serve(monitor, descriptor))
            .map(drop)
            .map_err(cannot(ACTION))
    }

    /// Serves this PE's peers until every PE has exited, for a program that has exited without
    /// finalizing. It takes no lock and does not allocate, so a signal handler may call it. Only a simulated network,
    /// which has no thread, is polled here.
    pub fn linger(&self) {
        let node_table = self.waiter.node_table();
        self.has_exited.store(true, Relaxed);
        self.wake_thread();
        let (mut heartbeat, mut checks) = (0, 0);
        while !self.is_stopped.load(Relaxed) && checks < EXIT_CHECKS {
            if self.wakeup.get().is_none() {
                self.waiter.poll(Sources::NETWORK);
                continue;
            }
            std::thread::sleep(EXIT_PAUSE);
            let latest = node_table.heartbeat(node_table.me());
            checks =
                if std::mem::replace(&mut heartbeat, latest) == latest { checks + 1 } else { 0 };
        }
    }

    /// Ends the thread, because the process is exiting and the back end is about to be taken down. An
    /// exit handler that still uses the network polls it while it waits.
    pub fn stop_thread(&self) {
        self.stop();
        // The thread holds the shared worker's lock whenever it is in the back end. So once the lock is
        // free the thread is out for good. The exiting thread itself may hold the lock, so we give up after 100 ms.
        for _ in (0..EXIT_CHECKS / 10).take_while(|_| self.shared.state.try_lock().is_none()) {
            std::thread::sleep(EXIT_PAUSE);
        }
    }

    fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        self.waiter.set_threadless();
    }

    fn serve(&self, mut monitor: Monitor, descriptor: Option<BorrowedFd>) {
        // Whether a private worker may need the next tick, whatever the program does with the shared one.
        let mut is_private_active = true;
        loop {
            let (mut is_armed, mut limit) = (false, TICK);
            let is_polled = self.is_polled.swap(false, Relaxed);
            // A program that uses the network all the time must not keep the liveness check out.
            let must_lock = monitor.is_due(self) || !is_polled;
            let lock = &self.shared.state;
            if let Some(mut state) = if must_lock { Some(lock.lock()) } else { lock.try_lock() } {
                let was_active = state.is_active();
                let Some(turn) = monitor.advance(self, &mut state) else { return self.stop() };
                let mut state = self.exit_if_job_ended(state);
                is_private_active = turn.is_private_active;
                if turn.has_moved && !is_polled {
                    drop(state);
                    if self.waiter.is_active(Sources::QUEUES) {
                        self.waiter.node_table().wake_agent();
                    }
                    continue;
                }
                if !is_polled && descriptor.is_some() {
                    is_armed = state.back_end.worker.arm();
                    if !is_armed {
                        continue;
                    }
                }
                state.is_thread_asleep = is_armed && !was_active && !state.is_active();
                if state.is_thread_asleep && !turn.is_private_active {
                    limit = state.peers.period();
                }
                if state.termination.is_under_way() {
                    limit = limit.min(LONGEST_SLEEP_AT_EXIT);
                }
            }
            let tick = self
                .tick
                .get()
                .filter(|_| is_polled && !is_private_active)
                .and_then(|tick| tick.set(TICK));
            is_private_active |= match tick {
                Some(tick) => self.sleep(Some(tick), CHECK_PERIOD),
                None => self.sleep(descriptor.filter(|_| is_armed), limit),
            };
        }
    }

    /// Gives `state` back, unless a peer has ended the job. Then it ends this process, and does not return.
    fn exit_if_job_ended<'a>(&self, state: Guard<'a, WorkerState>) -> Guard<'a, WorkerState> {
        if state.is_job_ended {
            // A program that lingers must not exit before the node's other PEs have been told.
            if !self.has_exited.load(Relaxed) {
                self.stop();
            }
            // This PE may be ending the job too, and its exit needs the lock.
            drop(state);
            (self.fatal)(None);
        }
        state
    }

    /// Sleeps until the thread is woken, until `descriptor` is readable, or for `limit`. Returns whether it
    /// was woken.
    fn sleep(&self, descriptor: Option<BorrowedFd>, limit: Duration) -> bool {
        let wakeup = || self.wakeup.get().and_then(|wakeup| wakeup.get().ok());
        // If the program has closed the eventfd, the next liveness check reports that.
        let Some(own) = wakeup() else {
            std::thread::sleep(limit);
            return true;
        };
        let mut fds = [own, descriptor.unwrap_or(own)].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = ppoll(&mut fds[..1 + usize::from(descriptor.is_some())], Some(limit.into()), None);
        let is_woken = fds[0].any() == Some(true);
        if is_woken {
            let _ = wakeup().map(|wakeup| nix::unistd::read(wakeup, &mut [0; 8]));
            // Usually the program has woken us because it holds a batch. Give that a tick to fill before sending it.
            std::thread::sleep(TICK);
        }
        is_woken
    }
}

/// What one call of [`Monitor::advance`] has found.
#[derive(Default)]
struct Turn {
    has_moved: bool,
    /// Whether a private worker must be polled again at the next tick.
    is_private_active: bool,
}

/// The periodic work of the network's thread.
#[derive(Clone, Copy)]
pub struct Monitor {
    /// Each PE watches the next, so that the job also notices the loss of a PE that nobody talks to.
    next: Pe,
    /// That PE's last heartbeat, if it is on this node.
    next_heartbeat: u32,
    last_check: Instant,
    /// When this PE was last seen with nothing outstanding, once some PE has exited.
    last_idle: Instant,
}

impl Monitor {
    pub fn new(state: &mut WorkerState) -> Self {
        let locality = state.common.locality;
        let next = Pe((locality.me().0 + 1) % locality.world().size());
        state.peers.watch(next);
        let now = state.common.transport.now();
        Self { next, next_heartbeat: 0, last_check: now, last_idle: now }
    }

    fn is_due(&self, network: &Network) -> bool {
        network.now() - self.last_check > CHECK_PERIOD
    }

    /// Does the thread's work once, for a network that has no thread.
    pub fn stand_in(&mut self, network: &Network) {
        let mut state = network.shared.state.lock();
        if self.advance(network, &mut state).is_none() {
            network.stop();
        }
        network.exit_if_job_ended(state);
    }

    /// Polls every worker, and checks the peers if that is due. Returns `None` if the thread is to end.
    fn advance(&mut self, network: &Network, state: &mut WorkerState) -> Option<Turn> {
        // A program that has finalized may close our descriptors. If it then calls init again, that fails.
        let is_closed = state.peers.phase == JobPhase::Finalized
            && network.wakeup.get().is_some_and(|wakeup| wakeup.get().is_err());
        if is_closed || network.is_stopped.load(Relaxed) {
            return None;
        }
        let has_exited = network.has_exited.load(Relaxed);
        let outcome = self.poll_all(network, state, has_exited);
        // The loss of a peer is no failure for a program that has exited, and nothing is for one that has finalized.
        let may_leave = matches!(outcome, Err(Error::PeerLost { .. }))
            || state.termination.is_released()
                && !state.is_active()
                && state.are_last_messages_safe();
        let has_finished = state.peers.phase == JobPhase::Finalized && outcome.is_err();
        if has_exited && may_leave || has_finished { None } else { Some(network.or_fail(outcome)) }
    }

    fn poll_all(
        &mut self,
        network: &Network,
        shared: &mut WorkerState,
        has_exited: bool,
    ) -> Result<Turn> {
        let (is_due, next, me) = (self.is_due(network), self.next, shared.common.locality.me());
        let poll = |state: &mut WorkerState| {
            if has_exited && !state.termination.has_exited(me) {
                state.exit();
                // UCX would report each peer that ends.
                network.common.transport.set_silent(true);
            }
            state.send_all();
            state.poll()
        };
        let mut turn = Turn { has_moved: poll(shared)?, ..Turn::default() };
        for worker in network.private_workers() {
            // A thread that holds a private worker never waits for the shared one, so this cannot deadlock.
            let state = if is_due { Some(worker.state.lock()) } else { worker.state.try_lock() };
            let Some(mut state) = state else {
                turn.is_private_active = true;
                continue;
            };
            if is_due || has_exited || state.is_active() {
                state.confirm_active();
                turn.has_moved |= poll(&mut state)?;
            }
            if is_due {
                state.check_peers(next)?;
            }
            state.is_thread_asleep = !state.is_active();
            turn.is_private_active |= state.is_active();
        }
        if turn.has_moved {
            network.waiter.notify_arrival();
        }
        if is_due {
            self.check_peers(network, shared)?;
        }
        if shared.termination.is_under_way() {
            let (is_idle, now) = (shared.is_idle() && !turn.is_private_active, network.now());
            if is_idle {
                self.last_idle = now;
            }
            let is_waiting =
                network.waiter.node_table().is_stalled() && now - self.last_idle < LONGEST_POLL;
            shared.report_activity(match has_exited {
                true if is_idle => Activity::Exited,
                false if is_waiting => Activity::Waiting,
                _ => Activity::Busy,
            })?;
        }
        Ok(turn)
    }

    /// Shows that this PE is running, and checks that its peers are. A PE of this node needs no ping.
    fn check_peers(&mut self, network: &Network, state: &mut WorkerState) -> Result<()> {
        let (node_table, next) = (network.waiter.node_table(), self.next);
        self.last_check = network.now();
        node_table.count_heartbeat();
        network.waiter.look(waiter::Activity::Serves);
        if node_table.locality().has(next) {
            let heartbeat = node_table.heartbeat(next);
            if std::mem::replace(&mut self.next_heartbeat, heartbeat) != heartbeat {
                state.peers.hear(next);
            } else if node_table.has_ended(next) {
                state.peers.lose(next, "its process has ended");
            }
        }
        network.common.transport.check_health()?;
        state.check_peers(next)
    }
}
