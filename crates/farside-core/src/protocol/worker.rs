//! The state of one worker: its streams and their connections. `dispatch` handles what arrives on them.
//!
//! A PE has one shared worker, whose address every peer knows. It serves all incoming records, and has
//! the streams of shared contexts, plans, windows and collectives. A private worker has the one stream
//! of a private context, and receives only the replies to that stream's requests.

use super::connection::Connection;
use super::inbound::Sequencer;
use super::keys::RemoteKeys;
use super::last_messages::LastMessages;
use super::matching::MessageQueues;
use super::peers::{JobPhase, Peers};
use super::refusals::Refusals;
use super::registrations::Registrations;
use super::revocation::{Revocations, Revoked};
use super::rma_queue::BackEnd;
use super::termination::Termination;
use super::wire::{Activity, Header, Notice, Record};
use crate::bootstrap::Cluster;
use crate::error::{Error, Result};
use crate::memory::regions::RegionTable;
use crate::pe::{Locality, Pe};
use crate::transport::{Endpoint, Transport, Worker, WorkerEvent};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The index of the stream that carries pings, and on the shared worker also replies and the messages
/// of collectives. On a private worker it is the only stream.
pub const CONTROL: usize = 0;

/// What all of a PE's workers have in common.
pub struct Common {
    pub transport: Arc<dyn Transport>,
    pub locality: Locality,
    pub cluster: Cluster,
    pub regions: Arc<RegionTable>,
    pub refusals: Refusals,
    /// How long a peer may be silent. `None` is for ever.
    pub timeout: Option<Duration>,
}

/// A run of batches that a stream has sent with no pause and no wait between them.
#[derive(Clone, Copy, Default)]
pub struct Burst {
    pub batches: u32,
    /// When the stream was last used, and its worker's count of `waits` then.
    pub last_use: Option<Instant>,
    pub waits: u64,
}

/// What a stream has done with relays since its last quiet. See `relay`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Relaying {
    #[default]
    Unused,
    Used,
    /// It has used them, and will not do so again before the next quiet.
    Stopped,
}

/// The origin's side of one stream.
#[derive(Default)]
pub struct StreamState {
    /// The index of its connection to each PE that it has spoken to.
    connections: FxHashMap<Pe, usize>,
    /// The entry of that map that was used last. A burst often has one target, and the lookup is a quarter of a small put.
    latest: Option<(Pe, usize)>,
    /// The connections that may not be quiet.
    pub dirty: Vec<usize>,
    pub fences: u64,
    pub burst: Burst,
    pub relaying: Relaying,
}

/// How replies reach a peer's private worker. The connection is opened for the first reply.
pub enum ReplyPath {
    Address(Vec<u8>),
    Connection(usize),
}

/// One thread at a time has it.
pub struct WorkerState {
    pub back_end: BackEnd,
    pub common: Arc<Common>,
    /// The number that its first stream has on the wire. It is 0 on the shared worker alone.
    pub first_stream: u16,
    pub streams: Vec<StreamState>,
    pub connections: Vec<Connection>,
    /// The connections that need polling: see [`Self::activate`].
    active: Vec<usize>,
    pub keys: RemoteKeys,
    pub peers: Peers,
    pub sequencer: Sequencer,
    events: Vec<WorkerEvent>,
    /// How often a waiting thread has polled it.
    pub waits: u64,
    /// Whether the network's thread must be woken if the worker becomes active.
    pub is_thread_asleep: bool,

    // Only the shared worker uses the rest.
    /// When a polling thread last put off the tick of the network's thread.
    pub tick_put_off: Option<Instant>,
    pub registrations: Registrations,
    pub revocations: Revocations,
    pub last_messages: LastMessages,
    pub reply_paths: BTreeMap<(Pe, u16), ReplyPath>,
    pub messages: MessageQueues,
    pub termination: Termination,
    /// Whether a peer has said that the job has been ended.
    pub is_job_ended: bool,
}

impl WorkerState {
    pub fn new(
        worker: Box<dyn Worker>,
        common: Arc<Common>,
        first_stream: u16,
        phase: JobPhase,
    ) -> Result<Self> {
        let (abilities, locality) = (common.transport.abilities(), common.locality);
        Ok(Self {
            back_end: BackEnd::new(worker, abilities)?,
            first_stream,
            streams: vec![StreamState::default()],
            connections: Vec::new(),
            active: Vec::new(),
            keys: RemoteKeys::default(),
            peers: Peers::new(phase, common.timeout, common.transport.now()),
            sequencer: Sequencer::default(),
            events: Vec::new(),
            waits: 0,
            is_thread_asleep: true,
            tick_put_off: None,
            registrations: Registrations::new(locality.me()),
            revocations: Revocations::default(),
            last_messages: LastMessages::default(),
            reply_paths: BTreeMap::new(),
            messages: MessageQueues::default(),
            termination: Termination::new(locality.me(), locality.world().size()),
            is_job_ended: false,
            common,
        })
    }

    #[inline(always)]
    pub fn is_private(&self) -> bool {
        self.first_stream != 0
    }

    /// The index of a stream's connection to `pe`, if it has been opened.
    #[inline(always)]
    pub fn find(&self, stream: usize, pe: Pe) -> Option<usize> {
        self.streams.get(stream)?.connections.get(&pe).copied()
    }

    /// The index of a stream's connection to `pe`, which is opened on first use.
    #[inline(always)]
    pub fn connection(&mut self, stream: usize, pe: Pe) -> Result<usize> {
        if let Some((latest, index)) = self.streams[stream].latest
            && latest == pe
        {
            return Ok(index);
        }
        let index = self.find(stream, pe).map_or_else(|| self.open(stream, pe), Ok)?;
        self.streams[stream].latest = Some((pe, index));
        Ok(index)
    }

    #[cold]
    fn open(&mut self, stream: usize, pe: Pe) -> Result<usize> {
        // All streams share one endpoint, so sockets and queue pairs do not grow with the contexts. A request and its
        // reply also take one socket, and TCP's acknowledgements ride on them.
        let endpoint = match (0..self.streams.len()).find_map(|stream| self.find(stream, pe)) {
            Some(index) => self.connections[index].endpoint,
            None => self.connect(pe, &(self.common.cluster.address_of)(pe))?,
        };
        let index = self.add_connection(pe, endpoint, stream);
        if self.is_private() {
            let address = self.back_end.worker.address()?;
            self.connections[index].append(Record::ReplyTo { address: &address });
        }
        self.streams[stream].connections.insert(pe, index);
        Ok(index)
    }

    pub fn connect(&mut self, pe: Pe, address: &[u8]) -> Result<Endpoint> {
        // SAFETY: a PE of this job gave it as the address of one of its workers.
        let endpoint = unsafe { self.back_end.worker.connect(address) };
        self.common.transport.check_health()?;
        self.peers.watch(pe);
        endpoint.map_err(|error| Error::PeerLost { peer: pe, cause: error.to_string() })
    }

    pub fn add_connection(&mut self, pe: Pe, endpoint: Endpoint, stream: usize) -> usize {
        let header = Header {
            job: self.common.cluster.job,
            origin: self.common.locality.me().0 as u32,
            stream: self.first_stream + stream as u16,
            number: 0,
            continues: false,
        };
        self.connections.push(Connection::new(pe, endpoint, header));
        self.connections.len() - 1
    }

    /// Whether a stream has used its connection to `pe` since its last quiet.
    pub fn is_dirty(&self, stream: usize, pe: Pe) -> bool {
        self.find(stream, pe).is_some_and(|index| self.connections[index].is_dirty)
    }

    /// Has a stream's next quiet look at a connection.
    pub fn set_dirty(&mut self, stream: usize, index: usize) {
        self.connections[index].is_dirty = true;
        self.streams[stream].dirty.push(index);
        // Another thread may have relayed an update for this PE while the caller waited.
        if self.streams[stream].relaying == Relaying::Used
            && self.busy_relay(stream, self.connections[index].pe).is_some()
        {
            self.streams[stream].relaying = Relaying::Stopped;
        }
    }

    /// The PE that performs this PE's batched updates on the node of `pe`. See `relay`.
    pub fn relay_for(&self, pe: Pe) -> Pe {
        self.common.cluster.neighbour_of(pe, self.common.locality.me().0)
    }

    /// A stream's connection to the relay for `pe`, if that is another PE, and has updates outstanding for its neighbours.
    pub fn busy_relay(&self, stream: usize, pe: Pe) -> Option<usize> {
        let relay = Some(self.relay_for(pe)).filter(|&relay| relay != pe)?;
        self.find(stream, relay).filter(|&index| self.connections[index].is_relaying())
    }

    /// The indices of a stream's connections.
    pub fn connections_of(&self, stream: usize) -> Vec<usize> {
        self.streams[stream].connections.values().copied().collect()
    }

    /// Has a connection polled until it holds no record and the back end is done with it. A back end may
    /// need more polls even after a send is complete, and nothing wakes a thread for a private worker. So there a
    /// connection is polled until a reply has confirmed all its operations.
    #[inline]
    pub fn activate(&mut self, index: usize) {
        if !std::mem::replace(&mut self.connections[index].is_active, true) {
            self.active.push(index);
        }
    }

    /// Whether any connection needs polling.
    #[inline]
    pub fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Whether nothing is outstanding.
    pub fn is_idle(&self) -> bool {
        !self.is_active() && !self.connections.iter().any(Connection::awaits_reply)
    }

    /// Sends the records that a connection holds.
    pub fn transmit(&mut self, index: usize) {
        let (is_private, connection) = (self.is_private(), &mut self.connections[index]);
        if let Err(error) = connection.transmit(&mut self.back_end) {
            self.peers.lose(connection.pe, error);
        } else if connection.is_busy() || is_private && !connection.is_quiet() {
            self.activate(index);
        }
    }

    /// Starts the RMA operations that a connection has just queued, as far as there is credit.
    pub fn start_rma(&mut self, index: usize) {
        self.activate(index);
        let connection = &mut self.connections[index];
        if let Err(error) = connection.advance(&mut self.back_end) {
            self.peers.lose(connection.pe, error);
        }
    }

    /// Adds a record to the control stream, and returns the connection. It is sent by the next poll.
    pub fn send_control(&mut self, pe: Pe, record: Record) -> Result<usize> {
        self.connection(CONTROL, pe).inspect(|&index| self.append(index, record))
    }

    pub fn append(&mut self, index: usize, record: Record) {
        self.connections[index].append(record);
        self.activate(index);
        if self.connections[index].held() >= self.back_end.abilities.batch_size {
            self.transmit(index);
        }
    }

    /// Advances the active connections, and sends the records that they hold: those of every stream, or
    /// of `only` one.
    fn advance(&mut self, only: Option<usize>) {
        let is_private = self.is_private();
        let Self { active, connections, back_end, peers, .. } = self;
        active.retain(|&index| {
            let connection = &mut connections[index];
            let sends = only.is_none_or(|stream| stream == connection.header.stream.into());
            // Puts that have been issued since the last poll get their marker now.
            connection.rma.close();
            let sent = if sends { connection.transmit(back_end) } else { Ok(()) };
            connection.is_active = match sent.and_then(|()| connection.advance(back_end)) {
                Ok(()) => {
                    connection.is_busy()
                        || connection.held() > 0
                        || is_private && !connection.is_quiet()
                }
                Err(error) => {
                    peers.lose(connection.pe, error);
                    false
                }
            };
            connection.is_active
        });
    }

    /// Asks for the replies that let a private worker's connections become inactive.
    pub fn confirm_active(&mut self) {
        for &index in &self.active {
            let connection = &mut self.connections[index];
            connection.confirm(connection.counts.writes);
        }
    }

    /// Sends the records that any stream holds.
    pub fn send_all(&mut self) {
        self.advance(None);
    }

    /// Sends the records that one stream holds.
    pub fn flush(&mut self, stream: usize) {
        self.advance(Some(usize::from(self.first_stream) + stream));
    }

    /// Performs what has arrived, and sends the replies. Returns whether anything has happened. The
    /// caller has disabled `pthread_cancel`.
    pub fn poll(&mut self) -> Result<bool> {
        let mut events = std::mem::take(&mut self.events);
        let has_moved = self.back_end.worker.progress(&mut events)?;
        for event in events.drain(..) {
            match event {
                WorkerEvent::Message(batch) => self.receive(batch)?,
                WorkerEvent::Lost(endpoint, cause) => {
                    if let Some(lost) = self.connections.iter().find(|c| c.endpoint == endpoint) {
                        self.peers.lose(lost.pe, cause);
                    }
                }
            }
        }
        self.events = events;
        // Replies are in stream 0 on the wire, so this leaves a private worker's batches to fill.
        self.advance(Some(0));
        while let Some(Revoked { owner, keys, .. }) = self.revocations.take_due(&self.connections) {
            // SAFETY: the keys are in no table, and the transfers that had them are done.
            keys.into_iter().for_each(|key| unsafe { self.back_end.worker.release_key(key) });
            self.send_control(owner, Record::Revoked).map(|index| self.transmit(index))?;
        }
        Ok(has_moved)
    }

    /// Pings a PE on the control stream.
    pub fn ping(&mut self, pe: Pe) -> Result<()> {
        let index = self.connection(CONTROL, pe)?;
        self.connections[index].ping();
        self.transmit(index);
        Ok(())
    }

    /// Pings the peers that have been silent, and fails if one is lost. If `next` is on this node, the
    /// caller follows its heartbeat instead. Idle connections free their buffers.
    pub fn check_peers(&mut self, next: Pe) -> Result<()> {
        let locality = self.common.locality;
        if self.peers.is_due(self.common.transport.now()) {
            self.connections.iter_mut().for_each(Connection::trim);
        }
        // A PE that is about to end opens no connection for this, since its peer may be about to end too.
        let may_connect =
            self.peers.phase == JobPhase::Running && !self.termination.has_exited(locality.me());
        for pe in self.peers.check(self.common.transport.now())? {
            if self.find(CONTROL, pe).is_some() || may_connect && !locality.has(pe) {
                self.ping(pe)?;
            } else if pe != next || !locality.has(pe) {
                // Its silence means nothing, since it has not been pinged.
                self.peers.hear(pe);
            }
        }
        Ok(())
    }

    /// Starts to complete this worker's operations, because the program has exited without finalizing.
    pub fn exit(&mut self) {
        self.termination.exit();
        for stream in 0..self.streams.len() {
            for index in self.connections_of(stream) {
                // The reply shows that the connection is up, and that the last operations are complete.
                self.connections[index].ping();
                self.activate(index);
                self.termination.introduce(self.connections[index].pe);
            }
        }
    }

    /// Reports this PE's activity to termination detection, and sends the notices that follow from it.
    pub fn report_activity(&mut self, activity: Activity) -> Result<()> {
        for (pe, notice) in self.termination.advance(activity, self.common.transport.now())? {
            let index = self.send_control(pe, Record::Notice(notice))?;
            self.transmit(index);
            if notice == Notice::Release {
                self.last_messages.add(self.connections[index].endpoint);
            }
        }
        Ok(())
    }

    /// Whether the messages that peers need in order to end would survive this process's exit.
    pub fn are_last_messages_safe(&mut self) -> bool {
        self.last_messages.are_safe(&mut *self.back_end.worker, self.common.transport.now())
    }
}
