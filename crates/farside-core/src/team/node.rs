//! What all teams of a PE share: its agent, its network, and the boards of every PE on the node.

use super::sync_slots::SyncSlots;
use crate::context::shared::SharedContexts;
use crate::error::{Error, Result};
use crate::inspect::Inspector;
use crate::limits::MAX_TEAMS;
use crate::memory::huge_pages::HugePages;
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, Atomics, SharedArray};
use crate::pe::{Locality, Pe};
use crate::progress::agent::Agent;
use crate::protocol::stream::Stream;
use crate::protocol::{Network, Streams};
use crate::sync::lock;

use crate::progress::waiter::Waiter;
use std::sync::{Arc, Mutex};

/// A member's boards for one team: that of its blocking calls, and that of its sequence.
pub(super) type Pair = [SyncSlots; 2];

// SAFETY: a board is made of `AtomicU64`s.
unsafe impl Atomics for Pair {}

/// Which of a PE's boards a team uses. Each PE picks its own, so only its own teams limit it.
pub type Slot = u16;

/// The slots of the predefined teams, which are the same on every PE.
pub const WORLD: Slot = 0;
/// See [`WORLD`].
pub const SHARED: Slot = 1;

/// The way to the other nodes.
pub struct Uplink {
    /// The connections.
    pub network: Arc<Network>,
    /// The streams for contexts and plans.
    pub streams: Streams,
    /// The first of them, which shares the connections that answers take. It is the default context's.
    first: Stream,
    /// The one for the data of collectives.
    pub collective: Stream,
}

impl Uplink {
    /// Takes the first two streams of a network.
    pub fn new(network: Arc<Network>, inspector: Option<&Inspector>) -> Self {
        let streams = Streams::new(network.clone());
        let (first, plain) = (streams.take(), streams.take());
        let collective =
            inspector.map_or(plain.clone(), |inspector| inspector.weakened(plain, false));
        Self { network, streams, first, collective }
    }
}

/// The boards of every PE on the node.
pub struct NodeSlots(SharedArray<Pair>);

impl NodeSlots {
    /// Maps them as the file's next section.
    pub fn map(file: &SharedFile, locality: Locality) -> Result<Self> {
        let (bytes, pes) = (MAX_TEAMS * size_of::<Pair>(), locality.node().size());
        let no_room = |_| Error::NoAddressSpace { what: "the teams", bytes, pes };
        Ok(Self(file.map_section(bytes * pes, Alignment::ANY).map_err(no_room)?.0.into()))
    }
}

/// One PE's view of the node.
pub struct Node {
    /// This PE's agent, which has its waiter.
    pub agent: Arc<Agent>,
    /// `None` if the job has one node.
    pub uplink: Option<Uplink>,
    /// `None` unless the job is inspected.
    pub inspector: Option<Arc<Inspector>>,
    /// The default context's stream, if the job needs streams.
    pub default: Option<Stream>,
    /// The other contexts that a barrier completes.
    pub shared: Arc<SharedContexts>,
    /// The huge pages that barriers make.
    pub huge_pages: Arc<HugePages>,
    /// The stream to this PE's own memory, if the job is inspected.
    pub own: Option<Stream>,
    /// Slot by slot, so that the boards of one team tend to share page tables.
    team_slots: SharedArray<Pair>,
    free: Mutex<Vec<Slot>>,
    /// Slots that peers may still be reading, each with its team's size.
    retired: Mutex<Vec<(Slot, usize)>>,
}

impl Node {
    /// Joins the node. It does not wait for the others.
    pub fn join(
        NodeSlots(team_slots): NodeSlots,
        waiter: Arc<Waiter>,
        uplink: Option<Uplink>,
        inspector: Option<Arc<Inspector>>,
    ) -> Self {
        let agent = Agent::new(waiter);
        let free = Mutex::new((SHARED + 1..MAX_TEAMS as Slot).rev().collect());
        let own = inspector.as_ref().map(Inspector::own_stream);
        let node = Self {
            agent,
            uplink,
            inspector,
            default: None,
            shared: Arc::default(),
            huge_pages: Arc::default(),
            own,
            team_slots,
            free,
            retired: Mutex::default(),
        };
        let first = node.uplink.as_ref().map(|uplink| uplink.first.clone());
        Self { default: node.stream_over(first, false), ..node }
    }

    /// A stream for a private context or a plan, if the job needs streams.
    pub fn new_stream(&self) -> Option<Stream> {
        self.stream_over(self.uplink.as_ref().map(|uplink| uplink.streams.take()), false)
    }

    /// The same, for a shared context. Barriers complete it below the checker and the reordering, which
    /// therefore still hold the program to the standard.
    pub fn new_shared_stream(&self) -> Option<Stream> {
        let tracked = |uplink: &Uplink| self.shared.track(uplink.streams.take());
        self.stream_over(self.uplink.as_ref().map(tracked), true)
    }

    fn stream_over(&self, off_node: Option<Stream>, is_shared: bool) -> Option<Stream> {
        match &self.inspector {
            Some(inspector) => Some(inspector.stream(off_node, is_shared)),
            None => off_node,
        }
    }

    /// This PE and its node.
    pub fn locality(&self) -> Locality {
        self.agent.waiter.node_table().locality()
    }

    fn pair(&self, pe: Pe, slot: Slot) -> &Pair {
        let index = self.locality().index_of(pe).expect("it is on this node");
        &self.team_slots[usize::from(slot) * self.locality().node().size() + index]
    }

    fn own_pair(&self, slot: Slot) -> &Pair {
        self.pair(self.agent.waiter.node_table().me(), slot)
    }

    pub(super) fn take_slot(&self) -> Option<Slot> {
        let mut retired = lock(&self.retired);
        let deserted =
            retired.extract_if(.., |(slot, size)| self.own_pair(*slot)[0].is_deserted(*size));
        deserted.for_each(|(slot, _)| self.free_slot(slot));
        lock(&self.free).pop()
    }

    /// Frees a slot once all `size` members of its team have retired.
    pub(super) fn retire_slot(&self, slot: Slot, size: usize) {
        lock(&self.retired).push((slot, size));
    }

    /// Frees a slot whose board no peer is reading.
    pub(super) fn free_slot(&self, slot: Slot) {
        self.own_pair(slot).iter().for_each(SyncSlots::wipe);
        lock(&self.free).push(slot);
    }
}

/// The boards of one team's members, looked up once. This member's own stand in for those on other
/// nodes.
#[derive(Clone)]
pub(super) struct TeamSlots {
    node: Arc<Node>,
    waiter: Arc<Waiter>,
    /// They live as long as `node`, and are never lent for longer.
    team_slots: Box<[&'static Pair]>,
}

impl TeamSlots {
    pub fn new(node: &Arc<Node>, members: impl Iterator<Item = (Pe, Slot)>) -> Self {
        // SAFETY: the node's mapping never moves, and `self.node` keeps it for as long as they are lent.
        let team_slots =
            members.map(|(pe, slot)| unsafe { &*std::ptr::from_ref(node.pair(pe, slot)) });
        Self {
            node: node.clone(),
            waiter: node.agent.waiter.clone(),
            team_slots: team_slots.collect(),
        }
    }

    #[inline(always)]
    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    #[inline(always)]
    pub fn get(&self, rank: usize) -> &SyncSlots {
        &self.team_slots[rank][0]
    }

    #[inline(always)]
    pub fn pair(&self, rank: usize) -> &Pair {
        self.team_slots[rank]
    }

    #[inline(always)]
    pub fn is_on_node(&self, pe: Pe) -> bool {
        self.waiter.node_table().locality().has(pe)
    }

    #[inline(always)]
    pub fn waiter(&self) -> &Waiter {
        &self.waiter
    }
}
