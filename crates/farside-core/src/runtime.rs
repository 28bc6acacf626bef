//! What all of a PE's teams, plans and windows share: its agent, its network and its inspector, and the
//! streams that are built from those.

use crate::context::shared::SharedContexts;
use crate::inspect::Inspector;
use crate::memory::huge_pages::HugePages;
use crate::pe::Locality;
use crate::progress::agent::Agent;
use crate::progress::waiter::Waiter;
use crate::protocol::stream::Stream;
use crate::protocol::{Network, NetworkStream};
use crate::transport::shm;
use std::sync::Arc;

/// One PE's runtime. A job *needs streams* if it has several nodes or is inspected. In any other job,
/// every operation is a load or a store, and each stream here is `None`.
pub struct Runtime {
    /// The agent, which has the waiter.
    pub agent: Arc<Agent>,
    /// `None` if the job has one node.
    pub network: Option<Arc<Network>>,
    /// `None` unless the job is inspected.
    pub inspector: Option<Arc<Inspector>>,
    /// The default context's stream.
    pub default_stream: Option<Stream>,
    /// The stream for the data of collectives, if the job has several nodes.
    pub collective_stream: Option<Stream>,
    /// The stream to this PE's own memory, if the job is inspected.
    pub own_stream: Option<Stream>,
    /// The contexts that a barrier completes besides the default one.
    pub shared_contexts: Arc<SharedContexts>,
    /// The parts of the heap that barriers turn into huge pages.
    pub huge_pages: Arc<HugePages>,
}

impl Runtime {
    /// Starts an agent, and takes the network's first streams.
    pub fn new(
        waiter: Arc<Waiter>,
        network: Option<Arc<Network>>,
        inspector: Option<Arc<Inspector>>,
    ) -> Self {
        let mut runtime = Self {
            agent: Agent::new(waiter),
            network,
            own_stream: inspector.as_ref().map(Inspector::own_stream),
            inspector,
            default_stream: None,
            collective_stream: None,
            shared_contexts: Arc::default(),
            huge_pages: Arc::default(),
        };
        runtime.default_stream = runtime.new_stream();
        runtime.collective_stream =
            runtime.network.as_ref().map(|network| Stream(Arc::new(network.shared_stream()))).map(
                |stream| match &runtime.inspector {
                    Some(inspector) => inspector.reordered(stream, false),
                    None => stream,
                },
            );
        runtime
    }

    /// This PE and its node.
    pub fn locality(&self) -> Locality {
        self.agent.waiter.node_table().locality()
    }

    /// A stream for a plan or the GPU's proxy, which any thread may advance.
    pub fn new_stream(&self) -> Option<Stream> {
        self.context_stream(self.network.as_ref().map(Network::shared_stream), false)
    }

    /// A stream for a private context. It has a worker of its own.
    pub fn new_private_stream(&self) -> Option<Stream> {
        self.context_stream(self.network.as_ref().map(Network::private_stream), false)
    }

    /// A stream for a shared context. Barriers complete it below the checker and the reordering, which
    /// therefore still hold the program to the standard.
    pub fn new_shared_stream(&self) -> Option<Stream> {
        self.context_stream(self.network.as_ref().map(Network::shared_stream), true)
    }

    fn context_stream(&self, network: Option<NetworkStream>, is_shared: bool) -> Option<Stream> {
        let network = network.map(Arc::new);
        let track = |stream| if is_shared { self.shared_contexts.track(stream) } else { stream };
        let off_node = network.clone().map(|stream| track(Stream(stream)));
        match &self.inspector {
            Some(inspector) => Some(inspector.stream(off_node, network, is_shared)),
            None => off_node,
        }
    }

    /// Completes the operations of all of this PE's contexts.
    pub fn quiet_all(&self) {
        if let Some(inspector) = &self.inspector {
            inspector.quiet_all();
        }
        self.shared_contexts.complete();
        shm::complete_writes();
        if let Some(network) = &self.network {
            network.quiet_all();
        }
    }
}
