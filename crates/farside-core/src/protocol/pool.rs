//! Who gets which stream.
//!
//! Each context, plan or window gets a stream to itself, so that its quiet waits for nobody else's
//! operations. Streams cost connections, so their number is limited, and past the limit they are shared.
//! A stream that nobody uses any more goes to the next user, with its connections.

use super::network::{LockedWorker, Network};
use super::outbound::NetworkStream;
use super::worker::{CONTROL, StreamState, WorkerState};
use crate::limits::{MAX_PRIVATE_WORKERS, MAX_STREAMS};
use crate::progress::polling_mutex::PollingMutex;
use crate::sync::lock;
use std::sync::Arc;

/// For each stream, a reference count of its users.
#[derive(Default)]
pub struct StreamPool {
    /// The shared worker's streams after its control stream.
    shared: Vec<Arc<()>>,
    /// The private workers' streams.
    private: Vec<Arc<()>>,
}

/// The stream with the fewest users. If all have users and there are fewer than `limit`, `add` makes one.
fn least_used(users: &mut Vec<Arc<()>>, limit: usize, add: impl FnOnce(usize)) -> (usize, Arc<()>) {
    if users.len() < limit && users.iter().all(|users| Arc::strong_count(users) > 1) {
        add(users.len());
        users.push(Arc::default());
    }
    let least = users.iter().enumerate().rev().min_by_key(|(_, users)| Arc::strong_count(users));
    least.map(|(index, users)| (index, users.clone())).expect("there is a stream")
}

impl Network {
    /// A stream of the shared worker, which any number of threads may use.
    pub fn shared_stream(self: &Arc<Self>) -> NetworkStream {
        let add = |_| self.shared.state.lock().streams.push(StreamState::default());
        let (index, user) = least_used(&mut lock(&self.pool).shared, MAX_STREAMS, add);
        NetworkStream::new(self, &self.shared, index + 1, user)
    }

    /// A stream with a worker of its own. Its operations take no lock that another stream's take.
    pub fn private_stream(self: &Arc<Self>) -> NetworkStream {
        let add = |index: usize| {
            let worker = self.or_fail(self.common.transport.new_worker());
            let (number, phase) = (1 + MAX_STREAMS + index, self.shared.state.lock().peers.phase);
            let state =
                self.or_fail(WorkerState::new(worker, self.common.clone(), number as u16, phase));
            let worker = LockedWorker { state: PollingMutex::new(state), bit: 1 << index };
            self.private[index].get_or_init(|| worker.into());
        };
        let (index, user) = least_used(&mut lock(&self.pool).private, MAX_PRIVATE_WORKERS, add);
        NetworkStream::new(self, self.private[index].get().expect("it was made"), CONTROL, user)
    }

    /// Waits until the operations of every stream are complete.
    pub fn quiet_all(self: &Arc<Self>) {
        let shared = (1..self.shared.state.lock().streams.len()).map(|index| (&self.shared, index));
        for (worker, index) in shared.chain(self.private_workers().map(|worker| (worker, CONTROL)))
        {
            NetworkStream::new(self, worker, index, Arc::default()).complete(&|_| true);
        }
    }
}
