//! Starting a PE's network, and opening streams on it.

use super::network::{LockedWorker, Network};
use super::outbound::NetworkStream;
use super::peers::JobPhase;
use super::refusals::Refusals;
use super::thread::Monitor;
use super::worker::{CONTROL, Common, StreamState, WorkerState};
use crate::bootstrap::Cluster;
use crate::error::{Fatal, Result};
use crate::limits::MAX_STREAMS;
use crate::memory::regions::RegionTable;
use crate::progress::poll_list::{Pollable, Sources};
use crate::progress::polling_mutex::PollingMutex;
use crate::progress::waiter::Waiter;
use crate::sync::lock;
use crate::transport::{Transport, Worker};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

/// What a PE needs in order to reach other nodes.
pub struct Connectivity {
    /// The back end.
    pub transport: Arc<dyn Transport>,
    /// The worker whose address this PE has published.
    pub worker: Box<dyn Worker>,
    /// The other PEs.
    pub cluster: Cluster,
}

impl Network {
    /// Starts to serve `regions` to the other nodes. `timeout` is how long a peer may be silent.
    pub fn start(
        Connectivity { transport, mut worker, cluster }: Connectivity,
        regions: Arc<RegionTable>,
        waiter: &Arc<Waiter>,
        timeout: Option<Duration>,
        fatal: Fatal,
    ) -> Result<Arc<Self>> {
        let (locality, descriptor) = (waiter.node_table().locality(), worker.descriptor()?);
        let has_thread = transport.abilities().allows_threads;
        let refusals = Refusals::default();
        let common = Arc::new(Common { transport, locality, cluster, regions, refusals, timeout });
        let mut state = WorkerState::new(worker, common.clone(), 0, JobPhase::Running)?;
        let monitor = Monitor::new(&mut state);
        let network = Arc::new(Self {
            common,
            shared: Arc::new(LockedWorker { state: PollingMutex::new(state), bit: 0 }),
            private: [const { OnceLock::new() }; _],
            pool: Mutex::default(),
            is_polled: false.into(),
            has_exited: false.into(),
            is_stopped: false.into(),
            wakeup: OnceLock::new(),
            tick: OnceLock::new(),
            waiter: waiter.clone(),
            fatal,
        });
        if has_thread {
            waiter.register(Sources::NETWORK, network.clone());
            network.start_thread(monitor, descriptor)?;
        } else {
            // With no thread to keep it, the network ends with its engine. Polling threads do the checks.
            let (network, monitor) = (Arc::downgrade(&network), Mutex::new(monitor));
            let poll = move || {
                network.upgrade().is_some_and(|network| {
                    let has_moved = network.poll();
                    lock(&monitor).stand_in(&network);
                    has_moved
                })
            };
            waiter.register(Sources::NETWORK, Arc::new(poll));
            waiter.set_simulated();
        }
        Ok(network)
    }

    /// A stream of the shared worker, which any number of threads may use.
    pub fn shared_stream(self: &Arc<Self>) -> NetworkStream {
        let add = |_| self.shared.state.lock().streams.push(StreamState::default());
        let (index, user) = lock(&self.pool).take_shared(add);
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
        let (index, user) = lock(&self.pool).take_private(add);
        NetworkStream::new(self, self.private[index].get().expect("it was made"), CONTROL, user)
    }
}
