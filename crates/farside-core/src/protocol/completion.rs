//! Waiting for the operations of a stream.

use super::network::{LockedWorker, Network};
use super::outbound::NetworkStream;
use super::stream::Outstanding;
use super::worker::{CONTROL, Relaying, WorkerState};
use crate::pe::Pe;
use crate::progress::poll_list::Pollable;
use crate::progress::polling_mutex::Guard;
use std::sync::Arc;

/// The operations that one stream had issued to one PE at some moment.
pub struct Pending {
    network: Arc<Network>,
    worker: Arc<LockedWorker>,
    connection: usize,
    /// The counts at which they are locally complete.
    rma: u64,
    replies: u64,
}

impl Pending {
    fn is_reached(&self, state: &WorkerState) -> bool {
        let connection = &state.connections[self.connection];
        connection.rma.done() >= self.rma && connection.counts.replies >= self.replies
    }
}

impl Outstanding for Pending {
    fn test(&self) -> bool {
        let is_reached = || self.is_reached(&self.worker.state.lock());
        is_reached() || self.network.poll() && is_reached()
    }

    fn wait(&self) {
        let (network, worker) = (&self.network, &self.worker);
        network.release(network.wait(worker, worker.state.lock(), |state| self.is_reached(state)));
    }
}

impl NetworkStream {
    /// The operations on `pe` that still use their local buffers, if there are any.
    pub fn pending(&self, pe: Pe) -> Option<Pending> {
        let state = self.worker.state.lock();
        let connection = state.find(self.index, pe)?;
        let (rma, replies) = (
            state.connections[connection].rma.issued(),
            state.connections[connection].requests_issued(),
        );
        Some(Pending {
            network: self.network.clone(),
            worker: self.worker.clone(),
            connection,
            rma,
            replies,
        })
        .filter(|pending| !pending.is_reached(&state))
    }

    /// Waits until the earlier operations on the chosen PEs no longer use their local buffers.
    pub fn await_replies(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.settle(chosen, false);
    }

    /// Waits until they are complete at their targets too.
    pub fn complete(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.settle(chosen, true);
    }

    /// Waits for the RMA operations on the chosen PEs, and returns those PEs' connections. If it `confirms`, the
    /// puts have arrived by then.
    pub(super) fn await_rma(
        &self,
        chosen: impl Fn(Pe) -> bool,
        confirms: bool,
    ) -> (Guard<'_, WorkerState>, Vec<(usize, u64)>) {
        let mut state = self.worker.state.lock();
        let WorkerState { streams, connections, .. } = &mut *state;
        let goal = |&index: &usize| {
            let connection = Some(&mut connections[index]).filter(|connection| {
                chosen(connection.pe) || confirms && connection.is_relaying()
            })?;
            Some((index, if confirms { connection.rma.close() } else { connection.rma.issued() }))
        };
        let goals: Vec<_> = streams[self.index].dirty.iter().filter_map(goal).collect();
        let is_done = |state: &mut WorkerState| {
            goals.iter().all(|&(index, goal)| state.connections[index].rma.done() >= goal)
        };
        (self.wait(state, is_done), goals)
    }

    /// Waits for the chosen PEs' replies. If it `confirms`, one reply of each follows all writes.
    fn settle(&self, chosen: &dyn Fn(Pe) -> bool, confirms: bool) {
        // The completion of a put may send a signal, so the ping comes after it.
        let (mut state, mut goals) = self.await_rma(chosen, confirms);
        for (index, goal) in &mut goals {
            let connection = &mut state.connections[*index];
            if confirms {
                connection.confirm_all();
            }
            *goal = connection.requests_issued();
            if connection.held() > 0 {
                state.activate(*index);
            }
        }
        let mut state = self.wait(state, |state| {
            goals.iter().all(|&(index, goal)| state.connections[index].counts.replies >= goal)
        });
        let WorkerState { streams, connections, .. } = &mut *state;
        streams[self.index].dirty.retain(|&index| {
            connections[index].is_dirty = !connections[index].is_quiet();
            connections[index].is_dirty
        });
        if streams[self.index].dirty.is_empty() {
            streams[self.index].relaying = Relaying::Unused;
        }
        self.network.release(state);
    }
}

impl Network {
    /// Waits until the operations of every stream are complete.
    pub fn quiet_all(self: &Arc<Self>) {
        let shared = (1..self.shared.state.lock().streams.len()).map(|index| (&self.shared, index));
        for (worker, index) in shared.chain(self.private_workers().map(|worker| (worker, CONTROL)))
        {
            NetworkStream::new(self, worker, index, Arc::default()).complete(&|_| true);
        }
    }
}
