//! A simulated back end: the weakest network that the [`Worker`] contract allows.
//!
//! It runs many processes as threads of one. Only one thread runs at a time, and the turn passes when it
//! polls. Time is virtual, and every delay comes from one seed, so a failure can be replayed exactly.
//!
//! Messages, puts and gets overtake each other. A source is read as late as its completion allows, a put
//! arrives in two pieces and only after it has completed, and what a process has sent may be lost when it
//! exits. A use of an unregistered address panics, and so does a breach of the rules of the [`Fabric`].

mod fabric;
mod worker;

pub use fabric::Fabric;

use super::{Abilities, Endpoint, RemoteAddress, Ticket, Transport, Worker, WorkerEvent};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write};
use crate::sync::lock;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use worker::SimulatedWorker;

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
    /// It stops for this long, as by SIGSTOP. An RDMA card goes on serving its memory.
    Pause(Duration),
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
    /// The bytes of those registrations that peers may reach.
    pub pinned: usize,
    /// The bytes of its messages, puts and gets that are on their way, and the most that have ever been.
    pub bytes_in_flight: usize,
    pub most_bytes_in_flight: usize,
}

#[derive(Default)]
struct Process {
    traffic: Traffic,
    has_ended: bool,
    stopped_until: Duration,
    nic_stopped_until: Duration,
    /// When its poll returns, and how long the next takes.
    wake_at: Duration,
    next_poll: Duration,
    /// What happens to it after how many polls.
    failure: Option<(u64, Failure)>,
}

#[derive(Default)]
struct EndpointEnd {
    /// The worker at its other end.
    to: usize,
    /// When its last put will have reached the target's NIC, and how many of its messages are on their way.
    last_put: Duration,
    messages: usize,
    /// The pieces of its puts that the NIC has not yet written to memory.
    unwritten: Vec<(RemoteAddress, Vec<u8>)>,
}

/// Memory that a worker has registered.
struct Registered {
    worker: usize,
    addresses: Range<usize>,
    /// The address by which peers name its first byte, if they may reach it.
    base: Option<u64>,
}

#[derive(Default)]
struct WorkerEnd {
    process: usize,
    inbox: Vec<WorkerEvent>,
    endpoints: Vec<EndpointEnd>,
    outstanding: BTreeSet<Ticket>,
    /// What happens at its next poll.
    deferred: Vec<Scheduled>,
}

type Scheduled = Box<dyn FnOnce(&mut World) + Send>;

struct World {
    fabric: Fabric,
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
    registered: BTreeMap<usize, Registered>,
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

    /// TCP reports a peer that has ended. An RDMA network closes nothing.
    fn report_loss(&mut self, worker: usize, endpoint: usize) {
        if self.fabric.abilities.is_rdma {
            return;
        }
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
                    if self.workers[self.workers[worker].endpoints[endpoint].to].process == process
                    {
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
        RemoteAddress { address, key }: RemoteAddress,
        len: usize,
    ) -> Option<Bytes<'static, Write>> {
        if self.process(worker).has_ended {
            return None;
        }
        let registered = self.registered.get(&key.0).expect("the key is still valid");
        assert!(registered.worker == worker, "the key is of another worker");
        let skip = address.wrapping_sub(registered.base.expect("peers may reach it")) as usize;
        assert!(
            skip.saturating_add(len) <= registered.addresses.len(),
            "the key does not cover it"
        );
        // SAFETY: the promise of the caller of `register`.
        Some(unsafe {
            Bytes::new(std::ptr::with_exposed_provenance(registered.addresses.start + skip), len)
        })
    }

    /// Has the target's NIC finish the writes of one endpoint.
    fn write_out(&mut self, worker: usize, endpoint: Endpoint) {
        let end = &mut self.workers[worker].endpoints[endpoint.0];
        let to = end.to;
        for (remote, piece) in std::mem::take(&mut end.unwritten) {
            if let Some(dest) = self.remote(to, remote, piece.len()) {
                dest.copy_from(Bytes::of(&piece));
            }
        }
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
        (seed, fabric): (u64, Fabric),
        size: usize,
        program: impl Fn(Simulated) -> T + Sync,
    ) -> Vec<(std::thread::Result<T>, Traffic)> {
        let abilities = fabric.abilities;
        let world = World {
            fabric,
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
            Some((_, failure @ (Failure::Stop(time) | Failure::Pause(time)))) => {
                (process.stopped_until, process.failure) = (now + time, None);
                if matches!(failure, Failure::Stop(_)) || !self.abilities().is_rdma {
                    process.nic_stopped_until = now + time;
                }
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

    fn kind(&self) -> String {
        "a simulated network".into()
    }

    fn describe(&self) -> String {
        self.kind()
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

    fn now(&self) -> Instant {
        self.simulation.start + self.world().now
    }
}
