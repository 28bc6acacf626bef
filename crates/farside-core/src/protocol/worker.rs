//! All of a PE's links, and moving them on. One thread at a time has it.

use super::endpoint::Link;
use super::inbound::{self, Effect, Sequencer, Services};
use super::matching::Mailbox;
use super::peers::{Peers, Stage};
use super::termination::Termination;
use super::wire::{Activity, Header, Reader, Record};
use crate::bootstrap::{Cluster, Directory};
use crate::error::{Error, Result};
use crate::kernel::bytes::Bytes;
use crate::memory::{Memory, Offset};
use crate::os::cancellation::Uncancellable;
use crate::pe::{Locality, Pe};
use crate::transport::ucx::{Event, Worker, check_descriptors};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The stream of answers and of collectives' messages.
pub const CONTROL: u16 = 0;
/// A batch is sent at this length.
pub const BATCH: usize = 30 << 10;
/// Memory is registered in segments of this size, when a peer first needs one.
pub const SEGMENT: u64 = 64 << 20;

/// The origin's side of one stream.
#[derive(Default)]
pub struct Outbound {
    /// For each PE, one more than the index of its link, or 0.
    links: Vec<u32>,
    /// The links that may not be quiet.
    pub dirty: Vec<usize>,
    pub fences: u64,
    /// The batches in the current burst, when the last was sent, and the network's `waits` then.
    pub burst: (u32, Option<Instant>, u64),
}

pub struct State {
    pub worker: Worker,
    locality: Locality,
    job: u64,
    directory: Directory,
    pub memory: Option<Arc<Memory>>,
    pub services: Services,
    pub streams: Vec<Outbound>,
    pub links: Vec<Link>,
    /// The links that hold records, or that UCX is working on.
    active: Vec<usize>,
    /// The bytes of RMA that UCX is working on.
    rma_bytes: usize,
    sequencer: Sequencer,
    events: Vec<Event>,
    /// For each segment that has been registered, its length then and the answer that says so.
    exposed: HashMap<Offset, (usize, Vec<u8>)>,
    pub mailbox: Mailbox,
    pub peers: Peers,
    pub termination: Termination,
    /// How often the program has waited.
    pub waits: u64,
    /// Whether the network's thread sleeps until a message comes.
    pub is_thread_asleep: bool,
    pub has_ended: bool,
}

impl State {
    pub fn new(
        worker: Worker,
        locality: Locality,
        cluster: Cluster,
        timeout: Option<Duration>,
    ) -> Self {
        Self {
            worker,
            locality,
            job: cluster.job,
            directory: cluster.directory,
            memory: None,
            services: [None; _],
            streams: Vec::new(),
            links: Vec::new(),
            active: Vec::new(),
            rma_bytes: 0,
            sequencer: Sequencer::default(),
            events: Vec::new(),
            exposed: HashMap::new(),
            mailbox: Mailbox::default(),
            peers: Peers::new(timeout),
            termination: Termination::new(locality.me(), locality.world().size()),
            waits: 0,
            is_thread_asleep: false,
            has_ended: false,
        }
    }

    /// The index of a stream's link to `pe`, which is opened on first use.
    #[inline]
    pub fn link(&mut self, stream: u16, pe: Pe) -> Result<usize> {
        match self.streams[usize::from(stream)].links.get(pe.0) {
            Some(&number @ 1..) => Ok(number as usize - 1),
            _ => self.open(stream, pe),
        }
    }

    #[cold]
    fn open(&mut self, stream: u16, pe: Pe) -> Result<usize> {
        // A thread's first hash map makes a system call.
        let _uncancellable = Uncancellable::begin();
        // The default context shares the control stream's connection. A question and its answer then
        // take one socket, and TCP's acknowledgements ride on them.
        let twin = self.streams.get(usize::from(stream ^ 1)).filter(|_| stream <= 1);
        let endpoint = match twin.and_then(|twin| twin.links.get(pe.0)?.checked_sub(1)) {
            Some(index) => Ok(self.links[index as usize].endpoint),
            // SAFETY: each PE published its own worker's address.
            None => unsafe { self.worker.connect(&self.directory.address(pe)) },
        };
        check_descriptors()?;
        let endpoint =
            endpoint.map_err(|error| Error::PeerLost { peer: pe, cause: error.to_string() })?;
        let header =
            Header { job: self.job, origin: self.locality.me().0 as u32, stream, number: 0 };
        self.links.push(Link::new(pe, endpoint, header));
        self.peers.watch(pe);
        let links = &mut self.streams[usize::from(stream)].links;
        links.resize(self.locality.world().size(), 0);
        links[pe.0] = self.links.len() as u32;
        Ok(self.links.len() - 1)
    }

    /// The indices of a stream's links.
    pub fn links_of(&self, stream: u16) -> impl Iterator<Item = usize> {
        self.streams[usize::from(stream)]
            .links
            .iter()
            .filter_map(|&number| (number as usize).checked_sub(1))
    }

    /// The start of the segment that holds a symmetric byte. It is the same on every PE.
    pub fn segment_of(&self, at: Offset) -> Offset {
        let (start, _) =
            self.memory.as_ref().and_then(|memory| memory.run_around(at)).expect("it was checked");
        Offset(start.0.max(at.0 - at.0 % SEGMENT))
    }

    /// Has a link looked after until it holds nothing and UCX is done with it.
    #[inline]
    pub fn activate(&mut self, index: usize) {
        if !std::mem::replace(&mut self.links[index].is_active, true) {
            self.active.push(index);
        }
    }

    /// Whether any link needs looking after.
    #[inline]
    pub fn is_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// Sends what a link holds.
    pub fn transmit(&mut self, index: usize) {
        let link = &mut self.links[index];
        if let Err(error) = link.transmit(&mut self.worker) {
            self.peers.lose(link.pe, error.to_string());
        } else if link.is_busy() {
            self.activate(index);
        }
    }

    /// Starts the RMA operations that a link has just been given, as far as they fit its window.
    pub fn start_rma(&mut self, index: usize) {
        self.activate(index);
        let link = &mut self.links[index];
        if let Err(error) = link.reap(&mut self.worker, &mut self.rma_bytes) {
            self.peers.lose(link.pe, error.to_string());
        }
    }

    /// Adds a record to the control stream, to go with the next that are sent.
    pub fn tell(&mut self, pe: Pe, record: Record) -> Result<usize> {
        let index = self.link(CONTROL, pe)?;
        self.links[index].tell(record);
        self.activate(index);
        if self.links[index].held() >= BATCH {
            self.transmit(index);
        }
        Ok(index)
    }

    /// Sends what the links hold, of every stream or of one, and notes what UCX has finished.
    pub fn push(&mut self, only: Option<u16>) {
        let Self { active, links, worker, peers, streams, rma_bytes, .. } = self;
        active.retain(|&index| {
            let link = &mut links[index];
            let sends = only.is_none_or(|s| {
                streams[usize::from(s)].links.get(link.pe.0) == Some(&(index as u32 + 1))
            });
            let sent = if sends { link.transmit(worker) } else { Ok(()) };
            let outcome = sent.and_then(|()| link.reap(worker, rma_bytes));
            link.is_active = outcome.is_ok() && (link.is_busy() || link.held() > 0);
            outcome.unwrap_or_else(|error| peers.lose(link.pe, error.to_string()));
            link.is_active
        });
    }

    /// Does what has come in, and answers it. Returns whether anything has happened.
    pub fn poll(&mut self) -> Result<bool> {
        let _uncancellable = Uncancellable::begin();
        let mut events = std::mem::take(&mut self.events);
        let has_moved = self.worker.progress(&mut events)?;
        for event in events.drain(..) {
            match event {
                Event::Message(batch) => self.receive(batch)?,
                Event::Lost(endpoint, cause) => {
                    let link = self.links.iter().find(|link| link.endpoint == endpoint);
                    link.into_iter().for_each(|link| self.peers.lose(link.pe, cause.clone()));
                }
            }
        }
        self.events = events;
        self.push(Some(CONTROL));
        Ok(has_moved)
    }

    fn receive(&mut self, batch: Vec<u8>) -> Result<()> {
        // It may be a stray from another job that had this address.
        let is_ours = |header: &Header| {
            header.job == self.job && (header.origin as usize) < self.locality.world().size()
        };
        let Some(header) = Reader(&batch).header().filter(is_ours) else { return Ok(()) };
        let origin = Pe(header.origin as usize);
        self.peers.hear(origin);
        self.termination.introduce(origin);
        for batch in self.sequencer.arrive(header, batch) {
            let (memory, mut mailbox, mut failure) =
                (self.memory.clone(), std::mem::take(&mut self.mailbox), None);
            let services = self.services;
            let effect = |effect: Effect| {
                self.take_effect(header, effect).map_err(|error| failure = Some(error)).ok()
            };
            let outcome = inbound::perform(
                (header, &batch),
                (memory.as_deref(), services),
                &mut mailbox,
                effect,
            );
            self.mailbox = mailbox;
            outcome.ok_or_else(|| failure.unwrap_or(Error::Malformed(origin)))?;
        }
        Ok(())
    }

    fn take_effect(&mut self, header: Header, effect: Effect) -> Result<()> {
        let origin = Pe(header.origin as usize);
        match effect {
            Effect::Reply(record) => _ = self.tell(origin, record)?,
            Effect::Expose(segment) => {
                let answer = self.expose(segment)?.ok_or(Error::Malformed(origin))?;
                self.tell(
                    origin,
                    Record::Answer { stream: header.stream, data: Bytes::of(&answer) },
                )?;
            }
            Effect::Answered(stream, data) => {
                let number =
                    self.streams.get(usize::from(stream)).and_then(|s| s.links.get(origin.0));
                let index = number
                    .and_then(|number| number.checked_sub(1))
                    .ok_or(Error::Malformed(origin))?;
                self.links[index as usize].answer(&mut self.worker, data)?;
            }
            Effect::End => self.has_ended = true,
            Effect::Notice(notice) => self.termination.hear(origin, notice),
        }
        Ok(())
    }

    /// Registers as much of a segment as is allocated, unless it has been, and describes it.
    fn expose(&mut self, segment: Offset) -> Result<Option<Vec<u8>>> {
        let Some((start, run)) = self.memory.as_ref().and_then(|memory| memory.run_around(segment))
        else {
            return Ok(None);
        };
        let skip = (segment.0 - start.0) as usize;
        let bytes =
            run.part(skip, (run.len() - skip).min((SEGMENT - segment.0 % SEGMENT) as usize));
        if self.exposed.get(&segment).is_none_or(|&(len, _)| len < bytes.len()) {
            // SAFETY: the network keeps the regions, and in a job that has one no page is given back.
            let key = unsafe { self.worker.expose(bytes) }?;
            let [address, len] =
                [bytes.start().addr(), bytes.len()].map(|word| (word as u64).to_le_bytes());
            self.exposed.insert(segment, (bytes.len(), [&address[..], &len, &key].concat()));
        }
        Ok(Some(self.exposed[&segment].1.clone()))
    }

    /// Asks a PE for an answer that shows that it is there, and has done all that the control stream has sent it.
    pub fn ping(&mut self, pe: Pe) -> Result<()> {
        let index = self.link(CONTROL, pe)?;
        self.links[index].ping();
        self.transmit(index);
        Ok(())
    }

    /// Pings the peers that have been silent, and fails if one is lost. The caller follows the heartbeat of `next`
    /// if that is on this node.
    pub fn patrol(&mut self, next: Pe) -> Result<()> {
        check_descriptors()?;
        // A PE that is about to end opens no connection for this, since its peer may be about to end too.
        let may_connect =
            self.peers.stage == Stage::Running && !self.termination.has_exited(self.locality.me());
        for pe in self.peers.round(Instant::now())? {
            let is_connected = self.links_of(CONTROL).any(|index| self.links[index].pe == pe);
            if is_connected || may_connect && !self.locality.has(pe) {
                self.ping(pe)?;
            } else if pe != next || !self.locality.has(pe) {
                // Its silence means nothing, since it has not been asked.
                self.peers.hear(pe);
            }
        }
        Ok(())
    }

    /// Whether nothing is under way.
    pub fn is_idle(&self) -> bool {
        !self.is_active() && !self.links.iter().any(Link::is_asking)
    }

    /// Begins this PE's part in the end of a job that has not finalized.
    pub fn exit(&mut self) {
        self.termination.exit();
        for index in 0..self.links.len() {
            // The answer shows that the connection is up, and that the program's last operations are complete.
            self.links[index].ping();
            self.activate(index);
            self.termination.introduce(self.links[index].pe);
        }
    }

    /// Sends the notices that the end of such a job needs. `is_stalled` says that the program's wait is long.
    pub fn terminate(&mut self, is_stalled: bool) -> Result<()> {
        if !self.termination.is_under_way() {
            return Ok(());
        }
        let activity = match self.is_idle() {
            true if self.termination.has_exited(self.locality.me()) => Activity::Exited,
            true if is_stalled => Activity::Waiting,
            _ => Activity::Busy,
        };
        for (pe, notice) in self.termination.advance(activity, Instant::now())? {
            let index = self.tell(pe, Record::Notice(notice))?;
            self.transmit(index);
        }
        Ok(())
    }
}
