//! The thread that serves the network while the program does not: its start, its loop and its end.
//!
//! A thread that waits in the library polls the network itself. If the network's thread slept on UCX's
//! descriptor then, every message would wake it and take the program's core. So while the program
//! polls, that thread only looks in at each tick; it sleeps on the descriptor once the program stops.

use super::network::{Network, TICK};
use super::peers::Stage;
use super::worker::State;
use crate::bootstrap::Cluster;
use crate::error::{Error, Fatal, Result, cannot};
use crate::os::threads::Own;
use crate::pe::{Locality, Pe};
use crate::progress::polling_mutex::PollingMutex;
use crate::progress::waiter::Waiter;
use crate::transport::ucx::Worker;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// An exiting program looks at the thread this often.
const LOOK: Duration = Duration::from_micros(500);
/// After this many looks with no sign of life, it gives the thread up. A signal handler that has called `exit` may
/// have interrupted the holder of a lock that the thread needs. Looks are counted, and not timed, so that a job can
/// be suspended.
const LOOKS: u32 = 2000;

/// Starts to serve. `timeout` is how long a peer may be silent.
pub fn start(
    mut worker: Worker,
    (locality, mut cluster): (Locality, Cluster),
    waiter: &Arc<Waiter>,
    timeout: Option<Duration>,
    fatal: Fatal,
) -> Result<Arc<Network>> {
    let (descriptor, nodes) = (worker.descriptor()?, std::mem::take(&mut cluster.nodes));
    let mut state = State::new(worker, locality, cluster, timeout);
    state.streams.push(Default::default());
    // Each PE watches the next, so that one which nobody is talking to is missed too.
    let next = Pe((locality.me().0 + 1) % locality.world().size());
    state.peers.watch(next);
    const ACTION: &str = "start the network's thread";
    let alarm = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
        .map_err(cannot(ACTION))?;
    let network = Arc::new(Network {
        state: PollingMutex::new(state),
        is_attended: false.into(),
        has_exited: false.into(),
        is_unserved: false.into(),
        alarm: OwnedFd::from(alarm).into(),
        waiter: waiter.clone(),
        fatal,
        nodes,
    });
    network.waiter.connect(network.clone());
    let thread =
        Thread { network: network.clone(), next, next_heartbeat: 0, last_patrol: Instant::now() };
    Own::Network.start(move || thread.serve(descriptor)).map_err(cannot(ACTION))?;
    Ok(network)
}

/// Serves this PE's peers until every PE has exited, for a program that has exited without finalizing. It takes no
/// lock and does not allocate, so a signal handler may call it.
pub fn linger(network: &Network) {
    let node_table = network.waiter.node_table();
    network.has_exited.store(true, Relaxed);
    network.wake_thread();
    let (mut heartbeat, mut looks) = (0, 0);
    while !network.is_unserved.load(Relaxed) && looks < LOOKS {
        std::thread::sleep(LOOK);
        let latest = node_table.heartbeat(node_table.me());
        looks = if std::mem::replace(&mut heartbeat, latest) == latest { looks + 1 } else { 0 };
    }
}

impl Network {
    /// Ends the thread, because the process is exiting and UCX is about to be taken down. An exit
    /// handler that still uses the network serves it by waiting.
    pub fn dismiss(&self) {
        self.is_unserved.store(true, Relaxed);
        // Once the lock is free the thread is out of UCX. So it is if the exiting thread itself has the lock.
        for _ in (0..LOOKS / 10).take_while(|_| self.state.try_lock().is_none()) {
            std::thread::sleep(LOOK);
        }
    }
}

struct Thread {
    network: Arc<Network>,
    /// The PE that this one watches, and that PE's last heartbeat if it is on this node.
    next: Pe,
    next_heartbeat: u32,
    last_patrol: Instant,
}

impl Thread {
    fn serve(mut self, descriptor: BorrowedFd) {
        let network = &*self.network.clone();
        loop {
            let (mut is_armed, mut limit) = (false, TICK);
            let is_attended = network.is_attended.swap(false, Relaxed);
            // A program that is busy with the network all the time must not keep the patrol out.
            let is_due = self.last_patrol.elapsed() > 64 * TICK;
            let must_lock = is_due || !is_attended;
            if let Some(mut state) =
                if must_lock { Some(network.lock()) } else { network.state.try_lock() }
            {
                let was_active = state.is_active();
                let Some(has_moved) = self.advance(&mut state, is_due) else {
                    return network.is_unserved.store(true, Relaxed);
                };
                if state.has_ended {
                    // A program that lingers must not exit before the node's other PEs have been told.
                    network.is_unserved.store(!network.has_exited.load(Relaxed), Relaxed);
                    // This PE may be ending the job too, and its exit needs the state.
                    drop(state);
                    (network.fatal)(None);
                }
                if has_moved && !is_attended {
                    drop(state);
                    network.waiter.wake_agent();
                    continue;
                }
                is_armed = !is_attended && state.worker.arm();
                if !is_attended && !is_armed {
                    continue;
                }
                state.is_thread_asleep = is_armed && !was_active && !state.is_active();
                limit = if state.is_thread_asleep { state.peers.period() } else { TICK };
                if state.termination.is_under_way() {
                    limit = limit.min(LOOK * LOOKS / 20);
                }
            }
            self.sleep(descriptor, is_armed, limit);
        }
    }

    /// Moves the network on, and returns whether anything happened, or `None` if the thread is to end.
    fn advance(&mut self, state: &mut State, patrols: bool) -> Option<bool> {
        let network = &*self.network.clone();
        let (node_table, has_exited) =
            (network.waiter.node_table(), network.has_exited.load(Relaxed));
        // A program that has finalized may close our descriptors. A later init then fails.
        let is_closed = state.peers.stage == Stage::Resting && network.alarm.get().is_err();
        if is_closed || network.is_unserved.load(Relaxed) {
            return None;
        }
        if has_exited && !state.termination.has_exited(node_table.me()) {
            state.exit();
            // UCX would report each peer that ends.
            state.worker.set_silent(true);
        }
        state.push(None);
        let outcome = state.poll().and_then(|has_moved| {
            if patrols {
                self.patrol(state)?;
            }
            let is_stalled = state.termination.is_under_way() && node_table.is_stalled();
            state.terminate(is_stalled).map(|()| has_moved)
        });
        // A peer that could not stay is no failure for a program that has finished.
        let is_over = matches!(outcome, Err(Error::PeerLost { .. }))
            || state.termination.is_released() && !state.is_active();
        (!has_exited || !is_over).then(|| network.must(outcome))
    }

    /// Sleeps until the alarm, the `limit`, or UCX's `descriptor` if that `is_armed`.
    fn sleep(&self, descriptor: BorrowedFd, is_armed: bool, limit: Duration) {
        // Without the alarm, the next patrol finds out what has become of it.
        let Ok(alarm) = self.network.alarm.get() else { return std::thread::sleep(limit) };
        let mut fds = [alarm, descriptor].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = ppoll(&mut fds[..1 + usize::from(is_armed)], Some(limit.into()), None);
        if fds[0].any() == Some(true) {
            let _ = self.network.alarm.get().map(|alarm| nix::unistd::read(alarm, &mut [0; 8]));
            // The program is in a burst, so what it holds can wait for a tick.
            std::thread::sleep(TICK);
        }
    }

    /// Shows that this PE is running, and looks whether its peers are. A PE of this node needs no ping.
    fn patrol(&mut self, state: &mut State) -> Result<()> {
        let (node_table, next) = (self.network.waiter.node_table(), self.next);
        self.last_patrol = Instant::now();
        node_table.beat();
        if node_table.locality().has(next) {
            let heartbeat = node_table.heartbeat(next);
            if std::mem::replace(&mut self.next_heartbeat, heartbeat) != heartbeat {
                state.peers.hear(next);
            } else if node_table.has_ended(next) {
                state.peers.lose(next, "its process has ended".into());
            }
        }
        state.patrol(next)
    }
}
