//! One PE's network: its workers, waiting on them, and what the rest of the engine asks of them.

use super::matching::Mismatch;
use super::peers::JobPhase;
use super::pool::StreamPool;
use super::refusals::Refusals;
use super::wire::{Envelope, Record};
use super::worker::{CONTROL, Common, WorkerState};
use crate::error::{Error, Fatal, Result, cannot};
use crate::kernel::bytes::{Bytes, Read};
use crate::limits::MAX_PRIVATE_WORKERS;
use crate::os::cancellation::Uncancellable;
use crate::os::descriptor::Descriptor;
use crate::os::timer::Timer;
use crate::pe::Pe;
use crate::progress::poll_list::Pollable;
use crate::progress::polling_mutex::{Guard, PollingMutex};
use crate::progress::waiter::{Awaited, Wait, Waiter};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

/// How often the network's thread looks in. A record is held back, and a peer's goes unseen, for three ticks at most.
pub(super) const TICK: Duration = Duration::from_micros(400);

/// A worker behind its lock, on cache lines of its own.
#[repr(align(128))]
pub(super) struct LockedWorker {
    pub state: PollingMutex<WorkerState>,
    /// Its bit in [`PRIVATE_IN_USE`], or 0 if it is the shared worker.
    pub bit: u64,
}

thread_local! {
    /// The private workers on which this thread may have outstanding operations. Its waits poll these,
    /// and leave other threads' workers alone.
    static PRIVATE_IN_USE: Cell<u64> = const { Cell::new(0) };
}

impl LockedWorker {
    /// Has the calling thread's waits poll this worker until it is idle.
    #[inline]
    pub fn adopt(&self) {
        if self.bit != 0 {
            PRIVATE_IN_USE.set(PRIVATE_IN_USE.get() | self.bit);
        }
    }
}

/// One PE's connections to the PEs on other nodes.
pub struct Network {
    pub(super) common: Arc<Common>,
    pub(super) shared: Arc<LockedWorker>,
    /// They are made in order, and last as long as the network.
    pub(super) private: [OnceLock<Arc<LockedWorker>>; MAX_PRIVATE_WORKERS],
    pub(super) pool: Mutex<StreamPool>,
    /// Whether the program has polled the shared worker since the network's thread last looked.
    pub(super) is_polled: AtomicBool,
    /// Whether the program has exited without finalizing.
    pub(super) has_exited: AtomicBool,
    /// Whether the network's thread has ended, or has been told to.
    pub(super) is_stopped: AtomicBool,
    /// The eventfd that wakes that thread, if there is a thread.
    pub(super) wakeup: OnceLock<Descriptor>,
    /// The timer of that thread's next tick.
    pub(super) tick: OnceLock<Timer>,
    pub(super) waiter: Arc<Waiter>,
    /// Peers may be writing to this PE's buffers, so a failure cannot be returned to the program.
    pub(super) fatal: Fatal,
}

impl Network {
    /// The node of a PE.
    pub fn node_of(&self, pe: Pe) -> usize {
        self.common.cluster.node_of(pe)
    }

    /// The number that only this job's PEs know.
    pub fn job(&self) -> u64 {
        self.common.cluster.job
    }

    /// The first PE of each other node.
    pub fn other_nodes(&self) -> impl Iterator<Item = Pe> {
        self.common.cluster.first_pes().filter(|&pe| !self.common.locality.has(pe))
    }

    /// Whether no operation of this PE is outstanding.
    pub fn is_idle(&self) -> bool {
        self.workers().all(|worker| worker.state.try_lock().is_some_and(|state| state.is_idle()))
    }

    /// The back end's clock.
    pub fn now(&self) -> Instant {
        self.common.transport.now()
    }

    /// The bytes of the shared worker's buffers for batches.
    #[cfg(test)]
    pub fn buffer_size(&self) -> usize {
        self.shared.state.lock().connections.iter().map(|connection| connection.buffer_size()).sum()
    }

    /// Whether the targets' NICs serve puts and gets.
    pub fn is_rdma(&self) -> bool {
        self.shared.state.lock().back_end.abilities.is_rdma
    }

    /// The operations that their targets have refused.
    pub fn refusals(&self) -> &Refusals {
        &self.common.refusals
    }

    pub(super) fn private_workers(&self) -> impl Iterator<Item = &Arc<LockedWorker>> {
        self.private.iter().map_while(OnceLock::get)
    }

    pub(super) fn workers(&self) -> impl Iterator<Item = &Arc<LockedWorker>> {
        [&self.shared].into_iter().chain(self.private_workers())
    }

    /// Unlocks a worker, and makes sure that its outstanding operations advance without the caller.
    #[inline]
    pub(super) fn release(&self, mut state: Guard<'_, WorkerState>) {
        if state.is_thread_asleep && state.is_active() {
            state.is_thread_asleep = false;
            drop(state);
            self.wake_thread();
        }
    }

    pub(super) fn wake_thread(&self) {
        let (Some(wakeup), _uncancellable) = (self.wakeup.get(), Uncancellable::begin()) else {
            return;
        };
        let wakeup = self.or_fail(wakeup.get().map_err(cannot("go on")));
        let _ = nix::unistd::write(wakeup, &1u64.to_ne_bytes());
    }

    /// The value, or else the end of the job.
    #[inline]
    pub(super) fn or_fail<T>(&self, result: Result<T>) -> T {
        result.unwrap_or_else(|error| (self.fatal)(Some(&error)))
    }

    /// Polls a worker on a thread of the program.
    pub(super) fn poll_worker(&self, worker: &LockedWorker, state: &mut WorkerState) -> bool {
        if worker.bit == 0 {
            self.is_polled.store(true, Relaxed);
        }
        let has_moved = self.or_fail(state.poll());
        if has_moved {
            self.waiter.notify_arrival();
        }
        has_moved
    }

    /// Waits until the state of `worker` is `ready`, and returns it locked.
    pub(super) fn wait<'a>(
        &self,
        worker: &'a LockedWorker,
        mut state: Guard<'a, WorkerState>,
        mut ready: impl FnMut(&mut WorkerState) -> bool,
    ) -> Guard<'a, WorkerState> {
        if ready(&mut state) {
            return state;
        }
        state.send_all();
        worker.adopt();
        self.release(state);
        let mut found = None;
        self.or_fail(self.waiter.eventually(Awaited::Anyone, &mut || {
            found =
                worker.state.try_lock().and_then(|mut state| ready(&mut state).then_some(state));
            found.is_some()
        }));
        found.expect("the wait is over")
    }

    /// Says which peers this PE depends on from now on.
    pub fn enter(&self, phase: JobPhase) {
        self.workers().for_each(|worker| worker.state.lock().peers.phase = phase);
        // UCX would report each peer that exits, on standard output.
        self.common.transport.set_silent(!matches!(phase, JobPhase::Running | JobPhase::Hosted));
    }

    /// Sends a message of a collective call, or holds it for the next if it `has_more`. A call sends only a few, and a member
    /// runs only a few calls ahead, so this needs no credit and never waits.
    pub fn send(
        &self,
        to: Pe,
        (envelope, channel): (Envelope, u8),
        mut data: Bytes<Read>,
        has_more: bool,
    ) {
        const PIECE: usize = 60 << 10;
        let mut state = self.shared.state.lock();
        let index = loop {
            let (len, continues) = (data.len().min(PIECE), data.len() > PIECE);
            let record =
                Record::Collective { envelope, channel, continues, data: data.part(0, len) };
            let index = self.or_fail(state.send_control(to, record));
            if !continues {
                break index;
            }
            data = data.part(len, data.len() - len);
        };
        state.connections[index].counts.writes += 1;
        // The receiver may exit as soon as it has this message, and an RDMA network would not report that. So the
        // message itself asks for the reply that `deliver` will wait for.
        if state.peers.phase == JobPhase::Leaving {
            state.connections[index].ping();
        }
        if !has_more {
            state.transmit(index);
        }
        self.release(state);
    }

    /// Takes a message of a collective call, if it has come. A mismatch between two PEs' calls can be
    /// found only if the calls are `numbered`, as a team's are and an active set's are not.
    pub fn try_receive(
        &self,
        from: Pe,
        (mine, channel): (Envelope, Option<u8>),
        numbered: bool,
    ) -> Result<Option<Vec<u8>>, Mismatch> {
        let mut state = self.shared.state.lock();
        let taken = state.messages.take(from, mine, channel, numbered);
        let is_missing = matches!(taken, Ok(None));
        state.peers.awaited =
            Some(from).filter(|&from| is_missing && !self.common.locality.has(from));
        if is_missing && state.termination.is_under_way() {
            // A PE's notice of its exit comes after all its messages, so this one will never come.
            if state.termination.has_exited(from) {
                (self.fatal)(Some(&Error::PeerGone(from)));
            } else if !self.common.locality.has(from) && state.termination.should_ask(from) {
                self.or_fail(state.ping(from));
                self.release(state);
            }
        }
        taken
    }

    /// Tells a PE which call this PE is waiting in, so that one of the two notices if their calls differ.
    pub fn probe(&self, pe: Pe, envelope: Envelope) {
        let mut state = self.shared.state.lock();
        let index = self.or_fail(state.send_control(pe, Record::Probe { envelope }));
        state.transmit(index);
        self.release(state);
    }

    /// Notes that this PE will send no more in a call sequence.
    pub fn close(&self, sequence: u64, is_retired: bool) {
        self.shared.state.lock().messages.close(sequence, is_retired);
    }

    /// Waits until each peer has got this PE's collective messages and has replied to its pings, or is
    /// lost. It gives up after `limit`.
    pub fn deliver(&self, limit: Duration) {
        let deadline = self.now() + limit;
        for worker in self.workers() {
            let mut state = worker.state.lock();
            let mut goals = Vec::new();
            for index in state.connections_of(CONTROL) {
                let connection = &mut state.connections[index];
                connection.confirm(connection.counts.writes);
                goals.push((index, connection.requests_issued()));
                state.activate(index);
            }
            self.release(self.wait(worker, state, |WorkerState { connections, peers, .. }| {
                let is_done = |&(index, goal): &(usize, u64)| {
                    connections[index].counts.replies >= goal
                        || peers.is_lost(connections[index].pe)
                };
                goals.iter().all(is_done) || self.now() > deadline
            }));
        }
    }

    /// Waits until the replies that this PE has sent while leaving the job would survive its exit.
    pub fn flush_replies(&self) {
        let mut state = self.shared.state.lock();
        state.send_all();
        self.release(self.wait(&self.shared, state, WorkerState::are_last_messages_safe));
    }

    /// Tells the first PE of every other node that the job has been ended, if that can be done soon.
    pub fn end_others(&self) {
        const LIMIT: Duration = Duration::from_millis(500);
        let _uncancellable = Uncancellable::begin();
        let (start, mut untold, mut has_told) = (Instant::now(), self.other_nodes(), false);
        while start.elapsed() < if has_told { LIMIT } else { LIMIT / 10 } {
            // If it is the network that has failed, this very thread may hold the lock.
            if let Some(mut state) = self.shared.state.try_lock() {
                has_told = true;
                state.peers.phase = JobPhase::Finalized;
                untold.by_ref().for_each(|pe| _ = state.send_control(pe, Record::End));
                if state.poll().is_err() || !state.is_active() {
                    return;
                }
            }
            std::thread::sleep(TICK);
        }
    }

    /// Spares the network's thread its next tick, because the caller is polling the shared worker. Only that thread
    /// acts on the end of a job.
    fn put_off_tick(&self, state: &mut WorkerState) {
        let Some(tick) = self.tick.get() else { return };
        let now = self.now();
        if state.tick_put_off.is_none_or(|last| now - last > TICK)
            && !state.is_job_ended
            && !state.termination.is_under_way()
        {
            state.tick_put_off = Some(now);
            tick.set(TICK * 3 / 2);
        }
    }

    /// Sends what a worker holds and polls it, unless another thread has it. Returns whether anything
    /// happened, and whether the worker still needs polling.
    fn poll_for_wait(&self, worker: &LockedWorker) -> (bool, bool) {
        let Some(mut state) = worker.state.try_lock() else { return (false, true) };
        state.waits += 1;
        state.send_all();
        let outcome = (self.poll_worker(worker, &mut state), state.is_active());
        if worker.bit == 0 && !outcome.0 && state.waits.is_multiple_of(8) {
            self.put_off_tick(&mut state);
        }
        self.release(state);
        outcome
    }
}

impl Pollable for Network {
    /// Polls the shared worker, and the private workers that this thread is using.
    fn poll(&self) -> bool {
        let (mut has_moved, mut in_use) = (false, PRIVATE_IN_USE.get());
        while in_use != 0 {
            let index = in_use.trailing_zeros();
            in_use &= in_use - 1;
            let worker = self.private[index as usize].get();
            let (has_its_moved, is_active) =
                worker.map_or((false, false), |w| self.poll_for_wait(w));
            has_moved |= has_its_moved;
            if !is_active {
                PRIVATE_IN_USE.set(PRIVATE_IN_USE.get() & !(1 << index));
            }
        }
        has_moved |= self.poll_for_wait(&self.shared).0;
        has_moved
    }
}
