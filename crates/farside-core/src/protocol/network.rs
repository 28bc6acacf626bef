//! One PE's network: the state that its threads share, and what the program asks of it.

use super::inbound::{Service, Topic};
use super::matching::Trouble;
use super::peers::Stage;
use super::wire::{Envelope, Record};
use super::worker::{CONTROL, State};
use crate::error::{Error, Fatal, Result, cannot};
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::Memory;
use crate::os::cancellation::Uncancellable;
use crate::os::descriptor::Descriptor;
use crate::pe::Pe;
use crate::progress::polling_mutex::{Guard, PollingMutex};
use crate::progress::waiter::{Awaited, Chores, Wait, Waiter};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The longest that a record is held back, and half the longest that a peer's goes unseen.
pub(super) const TICK: Duration = Duration::from_micros(400);

/// One PE's connections to the PEs on other nodes.
pub struct Network {
    pub(super) state: PollingMutex<State>,
    /// Whether the program has polled since the thread last looked.
    pub(super) is_attended: AtomicBool,
    /// Whether the program has exited without finalizing.
    pub(super) has_exited: AtomicBool,
    /// Whether the thread has ended, or has been told to.
    pub(super) is_unserved: AtomicBool,
    /// An eventfd that wakes the thread.
    pub(super) alarm: Descriptor,
    pub(super) waiter: Arc<Waiter>,
    /// Peers may be writing this PE's memory, so a failure cannot be handed to the program.
    pub(super) fatal: Fatal,
    /// The first PE of each node, and then the job's size.
    pub(super) nodes: Vec<usize>,
}

impl Network {
    /// Lets peers reach this PE's memory.
    pub fn offer(&self, memory: &Arc<Memory>) {
        self.lock().memory = Some(memory.clone());
    }

    /// Has `service` do the requests of their lines.
    pub fn offer_service(&self, topic: Topic, service: &'static dyn Service) {
        self.lock().services[topic as usize] = Some(service);
    }

    /// The node of a PE.
    pub fn node_of(&self, pe: Pe) -> usize {
        self.nodes.partition_point(|&first| first <= pe.0) - 1
    }

    #[inline]
    pub(super) fn lock(&self) -> Guard<'_, State> {
        self.state.lock()
    }

    /// Unlocks, and sees to it that what is under way goes on without the caller.
    #[inline]
    pub(super) fn release(&self, mut state: Guard<'_, State>) {
        if state.is_thread_asleep && state.is_active() {
            state.is_thread_asleep = false;
            drop(state);
            self.wake_thread();
        }
    }

    pub(super) fn wake_thread(&self) {
        let _uncancellable = Uncancellable::begin();
        let alarm = self.must(self.alarm.get().map_err(cannot("go on")));
        let _ = nix::unistd::write(alarm, &1u64.to_ne_bytes());
    }

    #[inline]
    pub(super) fn must<T>(&self, result: Result<T>) -> T {
        result.unwrap_or_else(|error| (self.fatal)(Some(&error)))
    }

    /// Polls on behalf of the program.
    pub(super) fn attend(&self, state: &mut State) -> bool {
        self.is_attended.store(true, Relaxed);
        self.must(state.poll())
    }

    /// Waits until the state is `ready`, and returns it so.
    pub(super) fn wait<'a>(
        &'a self,
        mut state: Guard<'a, State>,
        mut ready: impl FnMut(&mut State) -> bool,
    ) -> Guard<'a, State> {
        if ready(&mut state) {
            return state;
        }
        state.push(None);
        self.release(state);
        let mut found = None;
        self.must(self.waiter.eventually(Awaited::Anyone, &mut || {
            found = self.state.try_lock().and_then(|mut state| ready(&mut state).then_some(state));
            found.is_some()
        }));
        found.expect("the wait is over")
    }

    /// Says which peers this PE needs from now on.
    pub fn enter(&self, stage: Stage) {
        let mut state = self.lock();
        state.peers.stage = stage;
        // UCX would report each peer that exits, on standard output.
        state.worker.set_silent(!matches!(stage, Stage::Running | Stage::Hosted));
    }

    /// Sends a message of a collective call. It never waits: a call sends only a few.
    pub fn post(&self, to: Pe, envelope: Envelope, round: u8, data: Bytes<Read>) {
        let mut state = self.lock();
        let index = self.must(state.tell(to, Record::Post { envelope, round, data }));
        state.links[index].writes += 1;
        state.transmit(index);
        self.release(state);
    }

    /// Takes a message of a collective call, if it has come. Unless calls are `numbered`, none is known
    /// to be out of step.
    pub fn collect(
        &self,
        from: Pe,
        mine: Envelope,
        round: u8,
        numbered: bool,
    ) -> Result<Option<Vec<u8>>, Trouble> {
        let mut state = self.lock();
        let taken = state.mailbox.take(from, mine, round, numbered);
        if matches!(taken, Ok(None)) && state.termination.is_under_way() {
            // A PE says that it has exited after all that it has posted.
            if state.termination.has_exited(from) {
                (self.fatal)(Some(&Error::PeerGone(from)));
            } else if !self.waiter.node_table().locality().has(from)
                && state.termination.should_ask(from)
            {
                self.must(state.ping(from));
                self.release(state);
            }
        }
        taken
    }

    /// Tells a PE which call this one is waiting in, so that one of them finds out if they differ.
    pub fn probe(&self, pe: Pe, envelope: Envelope) {
        let mut state = self.lock();
        let index = self.must(state.tell(pe, Record::Probe { envelope }));
        state.transmit(index);
        self.release(state);
    }

    /// Notes that this PE will post no more on a sequence.
    pub fn close(&self, sequence: u64, is_retired: bool) {
        self.lock().mailbox.close(sequence, is_retired);
    }

    /// Waits until every PE has the messages that this one has posted and has answered its pings, or has gone; for
    /// `limit` at most.
    pub fn deliver(&self, limit: Duration) {
        let (mut state, start) = (self.lock(), Instant::now());
        let indices: Vec<_> = state.links_of(CONTROL).collect();
        for &index in &indices {
            let writes = state.links[index].writes;
            state.links[index].confirm(writes);
            state.activate(index);
        }
        let goals: Vec<_> =
            indices.into_iter().map(|index| (index, state.links[index].asked())).collect();
        self.release(self.wait(state, |State { links, peers, .. }| {
            let is_done = |&(i, asked): &(usize, u64)| {
                links[i].answers >= asked || peers.is_lost(links[i].pe)
            };
            goals.iter().all(is_done) || start.elapsed() > limit
        }));
    }

    /// Tells the first PE of every other node that the job has been ended, if that can be done soon.
    pub fn end_others(&self) {
        const LIMIT: Duration = Duration::from_millis(500);
        let (start, locality) = (Instant::now(), self.waiter.node_table().locality());
        let mut leaders = self.nodes[..self.nodes.len() - 1]
            .iter()
            .map(|&pe| Pe(pe))
            .filter(|&pe| !locality.has(pe));
        let mut has_told = false;
        while start.elapsed() < if has_told { LIMIT } else { LIMIT / 10 } {
            // This very thread may have it, if it is the network that has failed.
            if let Some(mut state) = self.state.try_lock() {
                has_told = true;
                state.peers.stage = Stage::Resting;
                leaders.by_ref().for_each(|pe| _ = state.tell(pe, Record::End));
                if state.poll().is_err() || !state.is_active() {
                    return;
                }
            }
            std::thread::sleep(TICK);
        }
    }
}

impl Chores for Network {
    fn are_neglected(&self) -> bool {
        self.is_unserved.load(Relaxed)
    }

    fn attempt(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        state.waits += 1;
        state.push(None);
        let has_moved = self.attend(&mut state);
        self.release(state);
        has_moved
    }
}
