//! A simulated back end: the weakest network that the [`Worker`] contract allows.
//!
//! It runs many processes as threads of one. Only one thread runs at a time, and the turn passes when it
//! polls. Time is virtual, and every delay comes from one seed, so a failure can be replayed exactly.
//!
//! Messages, puts and gets overtake each other. A source is read as late as its completion allows, a put
//! arrives in two pieces and only after it has completed, and what a process has sent may be lost when it
//! exits. A use of an unregistered address panics.

use super::{Abilities, Endpoint, Registration, RemoteKey, Ticket, Transport, Worker, WorkerEvent};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::sync::lock;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A poll takes at least this long. One that follows an idle poll takes twice as long, up to the second.
const POLL: Range<Duration> = Duration::from_nanos(200)..Duration::from_millis(20);
/// A process that is still polling at this time has hung.
const END_OF_TIME: Duration = Duration::from_secs(300);

/// What can happen to a process.
#[derive(Clone, Copy, Debug)]
pub enum Failure {
    /// It ends at once, and its peers' endpoints report that.
    Crash,
    /// It and its network card stop for this long, and nothing reports that.
    Stop(Duration),
}

/// The payload with which a crashed process unwinds.
pub struct Crashed;

/// What one process has asked of the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub polls: u64,
    pub workers: usize,
    pub endpoints: usize,
    pub messages: usize,
    pub puts: usize,
    pub gets: usize,
    /// The registrations and the unpacked keys that it has not given back.
    pub registrations: usize,
    pub keys: usize,
    /// The bytes of its messages, puts and gets that are on their way, and the most that have ever been.
    pub bytes_in_flight: usize,
    pub most_bytes_in_flight: usize,
}

#[derive(Default)]
struct Process {
    traffic: Traffic,
    has_ended: bool,
    stopped_until: Duration,
    /// When its poll returns, and how long the next takes.
    wake_at: Duration,
    next_poll: Duration,
    /// What happens to it after how many polls.
    failure: Option<(u64, Failure)>,
}

#[derive(Default)]
struct WorkerEnd {
    process: usize,
    inbox: Vec<WorkerEvent>,
    /// For each endpoint, the worker at its other end, and when its last put will have arrived.
    endpoints: Vec<(usize, Duration)>,
    outstanding: BTreeSet<Ticket>,
    /// What happens at its next poll.
    deferred: Vec<Scheduled>,
}

type Scheduled = Box<dyn FnOnce(&mut World) + Send>;

struct World {
    random: fastrand::Rng,
    now: Duration,
    agenda: BTreeMap<(Duration, u64), Scheduled>,
    /// Numbers actions, tickets and registrations.
    serial: u64,
    processes: Vec<Process>,
    /// The processes that wait for their turn, by the time at which they get it.
    waiting: BTreeSet<(Duration, usize)>,
    running: Option<usize>,
    /// The workers. Worker `p` is the first of process `p`.
    workers: Vec<WorkerEnd>,
    /// The process and the addresses of each registration.
    registered: BTreeMap<usize, (usize, Range<u64>)>,
}

impl World {
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// A random time after `time`. One delay in sixteen is long.
    fn after(&mut self, time: Duration) -> Duration {
        let most = if self.random.u8(..16) == 0 { 300_000 } else { 10_000 };
        time + Duration::from_nanos(self.random.u64(500..most))
    }

    fn at(&mut self, time: Duration, scheduled: impl FnOnce(&mut Self) + Send + 'static) {
        let serial = self.next_serial();
        self.agenda.insert((time, serial), Box::new(scheduled));
    }

    fn process(&mut self, worker: usize) -> &mut Process {
        &mut self.processes[self.workers[worker].process]
    }

    /// Ends the poll of a worker's process, because there is news for it.
    fn wake(&mut self, worker: usize) {
        let index = self.workers[worker].process;
        let process = &mut self.processes[index];
        process.next_poll = POLL.start;
        if self.waiting.remove(&(process.wake_at, index)) {
            process.wake_at = self.now.max(process.stopped_until);
            self.waiting.insert((process.wake_at, index));
        }
    }

    fn complete(&mut self, worker: usize, ticket: Ticket) {
        self.workers[worker].outstanding.remove(&ticket);
        self.wake(worker);
    }

    fn report_loss(&mut self, worker: usize, endpoint: usize) {
        let time = self.after(self.now);
        self.at(time, move |world| {
            world.workers[worker]
                .inbox
                .push(WorkerEvent::Lost(Endpoint(endpoint), "it has ended".into()));
            world.wake(worker);
        });
    }

    fn end(&mut self, process: usize) {
        if !std::mem::replace(&mut self.processes[process].has_ended, true) {
            for worker in 0..self.workers.len() {
                for endpoint in 0..self.workers[worker].endpoints.len() {
                    if self.workers[self.workers[worker].endpoints[endpoint].0].process == process {
                        self.report_loss(worker, endpoint);
                    }
                }
            }
        }
    }

    /// The registered bytes of a worker's process, unless that has ended.
    fn remote(
        &mut self,
        worker: usize,
        key: RemoteKey,
        address: u64,
        len: usize,
    ) -> Option<Bytes<'static, Write>> {
        if self.process(worker).has_ended {
            return None;
        }
        let (process, range) = self.registered.get(&key.0).expect("the key is still valid");
        assert!(*process == self.workers[worker].process, "the key is of another process");
        assert!(
            range.start <= address && address + len as u64 <= range.end,
            "the key does not cover it"
        );
        // SAFETY: the promise of the caller of `register`.
        Some(unsafe { Bytes::new(std::ptr::with_exposed_provenance(address as usize), len) })
    }

    /// Lets time pass until some process's poll returns, and gives that process the turn.
    fn pass_turn(&mut self) {
        self.running = None;
        while let Some(&(wake_at, process)) = self.waiting.first() {
            if let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= wake_at) {
                self.now = next.key().0;
                next.remove()(self);
            } else {
                self.waiting.pop_first();
                (self.now, self.running) = (wake_at, Some(process));
                return;
            }
        }
    }
}

/// One simulated network.
pub struct Simulation {
    abilities: Abilities,
    start: Instant,
    world: Mutex<World>,
    turns: Vec<Condvar>,
}

impl Simulation {
    /// Runs `program` on each of `size` processes, and returns how each has ended, and its traffic.
    pub fn run<T: Send>(
        (seed, abilities): (u64, Abilities),
        size: usize,
        program: impl Fn(Simulated) -> T + Sync,
    ) -> Vec<(std::thread::Result<T>, Traffic)> {
        let world = World {
            random: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            agenda: BTreeMap::new(),
            serial: 0,
            processes: (0..size).map(|_| Process::default()).collect(),
            waiting: (1..size).map(|process| (Duration::ZERO, process)).collect(),
            running: Some(0),
            workers: (0..size)
                .map(|process| WorkerEnd { process, ..WorkerEnd::default() })
                .collect(),
            registered: BTreeMap::new(),
        };
        let turns = (0..size).map(|_| Condvar::new()).collect();
        let simulation =
            &Arc::new(Self { abilities, start: Instant::now(), world: world.into(), turns });
        let run = |process: usize| {
            drop(simulation.await_turn(lock(&simulation.world), process));
            // The library draws the ids of regions from this generator.
            fastrand::seed(seed << 20 | process as u64);
            let transport = Simulated { simulation: simulation.clone(), process };
            let outcome = catch_unwind(AssertUnwindSafe(|| program(transport)));
            let mut world = lock(&simulation.world);
            world.end(process);
            simulation.pass_turn(&mut world);
            (outcome, world.processes[process].traffic)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..size).map(|process| scope.spawn(move || run(process))).collect();
            threads.into_iter().map(|thread| thread.join().expect("it catches panics")).collect()
        })
    }

    fn pass_turn(&self, world: &mut World) {
        // A misuse that is found here is no process's own, and no process could go on after it.
        if catch_unwind(AssertUnwindSafe(|| world.pass_turn())).is_err() {
            std::process::abort();
        }
        if let Some(process) = world.running {
            self.turns[process].notify_one();
        }
    }

    fn await_turn<'a>(
        &self,
        world: MutexGuard<'a, World>,
        process: usize,
    ) -> MutexGuard<'a, World> {
        let waited = self.turns[process].wait_while(world, |world| world.running != Some(process));
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

/// One process's [`Transport`], and its controls over the simulation.
#[derive(Clone)]
pub struct Simulated {
    simulation: Arc<Simulation>,
    pub process: usize,
}

impl Simulated {
    /// Abilities that vary with the seed. The sizes are small, so that short tests take every path.
    pub fn abilities_for(seed: u64) -> Abilities {
        Abilities {
            eager_limit: [64, 1024, 16 << 10][seed as usize % 3],
            batch_size: [200, 30 << 10][seed as usize / 3 % 2],
            completes_puts_remotely: seed % 5 == 4,
            allows_threads: false,
        }
    }

    /// The address of the first worker of a process.
    pub fn address_of(process: usize) -> Vec<u8> {
        process.to_le_bytes().into()
    }

    fn world(&self) -> MutexGuard<'_, World> {
        lock(&self.simulation.world)
    }

    /// Has this process fail at a poll. 0 is its next.
    pub fn fail_after(&self, polls: u64, failure: Failure) {
        let process = &mut self.world().processes[self.process];
        process.failure = Some((process.traffic.polls + polls, failure));
    }

    /// This process's traffic so far.
    pub fn traffic(&self) -> Traffic {
        self.world().processes[self.process].traffic
    }

    /// Lets the other processes run for a moment, or until this one has news.
    fn poll(&self) -> MutexGuard<'_, World> {
        let mut world = self.world();
        let (now, process) = (world.now, &mut world.processes[self.process]);
        let failure = process.failure.filter(|&(polls, _)| polls <= process.traffic.polls);
        process.traffic.polls += 1;
        match failure {
            Some((_, Failure::Crash)) => {
                drop(world);
                resume_unwind(Box::new(Crashed));
            }
            Some((_, Failure::Stop(time))) => {
                (process.stopped_until, process.failure) = (now + time, None)
            }
            None => {}
        }
        let time = process.next_poll.clamp(POLL.start, POLL.end);
        (process.wake_at, process.next_poll) = (process.stopped_until.max(now + time), 2 * time);
        let entry = (process.wake_at, self.process);
        assert!(now < END_OF_TIME, "process {} has hung", self.process);
        world.waiting.insert(entry);
        self.simulation.pass_turn(&mut world);
        self.simulation.await_turn(world, self.process)
    }
}

impl Transport for Simulated {
    fn abilities(&self) -> Abilities {
        self.simulation.abilities
    }

    fn new_worker(&self) -> Result<Box<dyn Worker>> {
        let (mut world, process) = (self.world(), self.process);
        world.processes[process].traffic.workers += 1;
        let mut id = process;
        if world.processes[process].traffic.workers > 1 {
            id = world.workers.len();
            world.workers.push(WorkerEnd { process, ..WorkerEnd::default() });
        }
        Ok(Box::new(SimulatedWorker { transport: self.clone(), id }))
    }

    unsafe fn register(&self, bytes: Bytes<Write>) -> Result<Registration> {
        let (mut world, start) = (self.world(), bytes.start().expose_provenance() as u64);
        let handle = world.next_serial() as usize;
        world.registered.insert(handle, (self.process, start..start + bytes.len() as u64));
        world.processes[self.process].traffic.registrations += 1;
        Ok(Registration { packed_key: handle.to_le_bytes().into(), handle })
    }

    unsafe fn deregister(&self, registration: Registration) {
        let mut world = self.world();
        world.registered.remove(&registration.handle).expect("it is registered");
        world.processes[self.process].traffic.registrations -= 1;
    }

    fn now(&self) -> Instant {
        self.simulation.start + self.world().now
    }
}

struct SimulatedWorker {
    transport: Simulated,
    id: usize,
}

/// An operation that has just been started.
#[derive(Clone, Copy)]
struct Started {
    from: usize,
    to: usize,
    ticket: Ticket,
    len: usize,
    /// When the network gets to it.
    begins: Duration,
}

impl Started {
    /// Counts it as no longer on its way, and returns whether its origin is still there.
    fn retire(self, world: &mut World) -> bool {
        world.process(self.from).traffic.bytes_in_flight -= self.len;
        !world.process(self.from).has_ended
    }
}

fn copy_of(bytes: Bytes<Read>) -> Vec<u8> {
    let mut copy = vec![0; bytes.len()];
    Bytes::of_mut(&mut copy).copy_from(bytes);
    copy
}

fn number_in(bytes: &[u8]) -> usize {
    usize::from_le_bytes(*bytes.first_chunk().expect("it is a whole address or key"))
}

impl SimulatedWorker {
    fn start(&self, world: &mut World, endpoint: Endpoint, len: usize) -> Started {
        let (to, ticket) =
            (world.workers[self.id].endpoints[endpoint.0].0, Ticket(world.next_serial()));
        world.workers[self.id].outstanding.insert(ticket);
        let Process { traffic, next_poll, .. } = world.process(self.id);
        *next_poll = POLL.start;
        traffic.bytes_in_flight += len;
        traffic.most_bytes_in_flight = traffic.most_bytes_in_flight.max(traffic.bytes_in_flight);
        let earliest = world.now.max(world.process(to).stopped_until);
        Started { from: self.id, to, ticket, len, begins: world.after(earliest) }
    }
}

impl Worker for SimulatedWorker {
    fn address(&mut self) -> Result<Vec<u8>> {
        Ok(Simulated::address_of(self.id))
    }

    unsafe fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let (mut world, to) = (self.transport.world(), number_in(address));
        let endpoint = world.workers[self.id].endpoints.len();
        world.workers[self.id].endpoints.push((to, Duration::ZERO));
        world.process(self.id).traffic.endpoints += 1;
        if world.process(to).has_ended {
            world.report_loss(self.id, endpoint);
        }
        Ok(Endpoint(endpoint))
    }

    unsafe fn send(&mut self, to: Endpoint, message: &[u8]) -> Result<Ticket> {
        let world = &mut *self.transport.world();
        let send = self.start(world, to, message.len());
        world.process(self.id).traffic.messages += 1;
        let deliver = move |world: &mut World, message| {
            let arrival = world.after(world.now);
            world.at(arrival, move |world| {
                if send.retire(world) || world.random.bool() {
                    world.workers[send.to].inbox.push(WorkerEvent::Message(message));
                    world.wake(send.to);
                }
            });
        };
        // A real network copies a message at once only while it has room.
        let stopped_until = world.process(send.to).stopped_until;
        if stopped_until <= world.now
            && world.process(self.id).traffic.bytes_in_flight < 64 << 10
            && world.random.bool()
        {
            world.workers[self.id].outstanding.remove(&send.ticket);
            let message = message.into();
            // As with a short write to a socket, the rest may leave only when this very worker is polled.
            if world.random.bool() {
                deliver(world, message);
            } else {
                world.workers[self.id]
                    .deferred
                    .push(Box::new(move |world| deliver(world, message)));
            }
            return Ok(Ticket::COMPLETE);
        }
        // SAFETY: the caller's promise covers the time until the completion below.
        let message = unsafe { Bytes::of(message).unbound() };
        world.at(send.begins, move |world| {
            if !world.process(send.from).has_ended {
                deliver(world, copy_of(message));
                world.complete(send.from, send.ticket);
            }
        });
        Ok(send.ticket)
    }

    unsafe fn put(
        &mut self,
        to: Endpoint,
        address: u64,
        key: RemoteKey,
        source: Bytes<Read>,
    ) -> Result<Ticket> {
        let world = &mut *self.transport.world();
        let put = self.start(world, to, source.len());
        world.process(self.id).traffic.puts += 1;
        let tail_arrives = world.after(put.begins);
        let head_arrives = world.after(tail_arrives);
        let last = &mut world.workers[self.id].endpoints[to.0].1;
        *last = head_arrives.max(*last);
        let is_remote = self.transport.abilities().completes_puts_remotely;
        // SAFETY: as in `send`.
        let source = unsafe { source.unbound() };
        world.at(put.begins, move |world| {
            if world.process(put.from).has_ended {
                return;
            }
            let mut head = copy_of(source);
            let tail = head.split_off(put.len / 2);
            for (time, skip, piece) in [(tail_arrives, head.len(), tail), (head_arrives, 0, head)] {
                world.at(time, move |world| {
                    if let Some(dest) =
                        world.remote(put.to, key, address + skip as u64, piece.len())
                    {
                        dest.copy_from(Bytes::of(&piece));
                    }
                });
            }
            world.at(head_arrives, move |world| _ = put.retire(world));
            world.at(if is_remote { head_arrives } else { world.now }, move |world| {
                world.complete(put.from, put.ticket)
            });
        });
        Ok(put.ticket)
    }

    unsafe fn get(
        &mut self,
        from: Endpoint,
        address: u64,
        key: RemoteKey,
        dest: Bytes<Write>,
    ) -> Result<Ticket> {
        let world = &mut *self.transport.world();
        let get = self.start(world, from, dest.len());
        world.process(self.id).traffic.gets += 1;
        // SAFETY: as in `send`.
        let dest = unsafe { dest.unbound() };
        world.at(get.begins, move |world| {
            let Some(source) = world.remote(get.to, key, address, get.len) else { return };
            let (data, arrival) = (copy_of(source.readable()), world.after(world.now));
            world.at(arrival, move |world| {
                if get.retire(world) {
                    dest.copy_from(Bytes::of(&data));
                    world.complete(get.from, get.ticket);
                }
            });
        });
        Ok(get.ticket)
    }

    fn flush(&mut self, endpoint: Endpoint) -> Result<Ticket> {
        let world = &mut *self.transport.world();
        let flush = self.start(world, endpoint, 0);
        let time = world.after(flush.begins.max(world.workers[self.id].endpoints[endpoint.0].1));
        world.at(time, move |world| {
            if !world.process(flush.to).has_ended {
                world.complete(flush.from, flush.ticket);
            }
        });
        Ok(flush.ticket)
    }

    fn test(&mut self, ticket: Ticket) -> Result<bool> {
        Ok(!self.transport.world().workers[self.id].outstanding.contains(&ticket))
    }

    unsafe fn unpack_key(&mut self, _: Endpoint, packed: &[u8]) -> Result<RemoteKey> {
        self.transport.world().process(self.id).traffic.keys += 1;
        Ok(RemoteKey(number_in(packed)))
    }

    unsafe fn release_key(&mut self, _: RemoteKey) {
        self.transport.world().process(self.id).traffic.keys -= 1;
    }

    fn progress(&mut self, events: &mut Vec<WorkerEvent>) -> Result<bool> {
        let mut world = self.transport.world();
        std::mem::take(&mut world.workers[self.id].deferred)
            .into_iter()
            .for_each(|action| action(&mut world));
        drop(world);
        events.append(&mut self.transport.poll().workers[self.id].inbox);
        Ok(!events.is_empty())
    }
}
