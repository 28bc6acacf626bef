//! Tests of the protocols: whole engines, many in one process, on the simulated back end.
//!
//! Each test runs on a range of seeds, and a failure names its seed. The same seed gives the same order of
//! events every time. `FARSIDE_TEST_SEEDS=1000` tries more.

mod census;
mod collectives;
mod failure;
mod flow_control;
mod locks;
mod mailboxes;
mod ordering;
mod pinning;
mod rdma;
mod regions;
mod relay;
mod scale;
mod shutdown;
mod windows;

use crate::bootstrap::{Cluster, Membership};
use crate::config::Config;
use crate::context::route::{Route, Routed};
use crate::engine::Engine;
use crate::error::Error;
use crate::heap::Purpose;
use crate::kernel::bytes::{Bytes, Write};
use crate::memory::symmetric::Span;
use crate::os::file::SharedFile;
use crate::pe::{Locality, Pe};
use crate::progress::waiter::{Awaited, Wait};
use crate::transport::Transport;
use crate::transport::simulated::{Crashed, Fabric, Failure, Simulated, Simulation, Traffic};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

/// How long a peer may be silent.
const TIMEOUT: Duration = Duration::from_secs(5);

/// How a PE has ended.
#[derive(Debug, PartialEq)]
enum Ending {
    Finished,
    /// The test has made it crash.
    Crashed,
    /// The engine has ended it, with this message.
    Failed(String),
}

fn fatal(error: Option<&Error>) -> ! {
    resume_unwind(Box::new(
        error.map_or(Ending::Failed("the job has been ended".into()), |error| {
            Ending::Failed(error.to_string())
        }),
    ))
}

/// The seeds of a test that needs `count` of them.
fn seeds(count: u64) -> std::ops::Range<u64> {
    0..std::env::var("FARSIDE_TEST_SEEDS")
        .map_or(count, |count| count.parse().expect("it is a number"))
}

#[derive(Clone, Copy)]
struct Job {
    seed: u64,
    fabric: Fabric,
    nodes: usize,
    pes_per_node: usize,
    /// Whether each PE finalizes when its program returns.
    finalizes: bool,
}

impl Job {
    fn new(seed: u64, nodes: usize) -> Self {
        Self { seed, fabric: Fabric::for_seed(seed), nodes, pes_per_node: 1, finalizes: true }
    }

    /// Runs `program` on every PE. An assertion that fails on one of them fails the test.
    fn try_run(self, program: impl Fn(&Process) + Sync) -> Vec<(Ending, Traffic)> {
        let Self { seed, fabric, nodes, pes_per_node, finalizes } = self;
        let size = nodes * pes_per_node;
        let files: Vec<_> = (0..nodes).map(|_| SharedFile::create().unwrap()).collect();
        let ends = Simulation::run((seed, fabric), size, |transport| {
            let (me, node) = (transport.process, transport.process / pes_per_node);
            let membership = Membership {
                locality: Locality::new(
                    Pe(me),
                    node * pes_per_node..(node + 1) * pes_per_node,
                    size,
                ),
                machine_pes: pes_per_node,
                file: files[node].fd().unwrap().try_clone_to_owned().unwrap().into(),
                cluster: Some(Cluster::in_blocks(
                    seed,
                    (nodes, pes_per_node),
                    Box::new(|pe| Simulated::address_of(pe.0)),
                )),
            };
            let config =
                Config { heap_size: Some(160 << 20), timeout: Some(TIMEOUT), ..Config::default() };
            let back_end = (Arc::new(transport.clone()) as _, transport.new_worker().unwrap());
            let engine = Engine::start(membership, Some(back_end), config, fatal).unwrap().into();
            let process = Process { engine, transport, me, size };
            program(&process);
            if finalizes {
                process.engine.wind_down().unwrap();
            }
        });
        let ending =
            |outcome: std::thread::Result<()>| match outcome.map_err(|panic| panic.downcast()) {
                Ok(()) => Ending::Finished,
                Err(Ok(ending)) => *ending,
                Err(Err(panic)) if panic.is::<Crashed>() => Ending::Crashed,
                Err(Err(_)) => panic!("a PE has panicked, with seed {seed}"),
            };
        ends.into_iter().map(|(outcome, traffic)| (ending(outcome), traffic)).collect()
    }

    /// The same, for a job in which every PE must finish.
    fn run(self, program: impl Fn(&Process) + Sync) -> Vec<Traffic> {
        let (endings, traffic): (Vec<_>, _) = self.try_run(program).into_iter().unzip();
        assert!(
            endings.iter().all(|ending| *ending == Ending::Finished),
            "seed {}: {endings:?}",
            self.seed
        );
        traffic
    }
}

/// One PE, as a test's program sees it.
struct Process {
    engine: Arc<Engine>,
    transport: Simulated,
    me: usize,
    size: usize,
}

impl Process {
    /// A symmetric block of zeros. All PEs call it together.
    fn allocate(&self, len: usize) -> Span<'_, Write> {
        let address = self.engine.heap().allocate(len, 8, Purpose::Bytes).unwrap();
        self.engine.memory.span("the block", address, len).unwrap()
    }

    /// The default context's route.
    fn route(&self) -> Route<'_> {
        self.engine.world.route()
    }

    /// Does an operation on the default context.
    fn perform<O: Routed>(&self, operation: O, target: Span<O::Access>, pe: usize) -> O::Output {
        self.route().perform(operation, target, Pe(pe))
    }

    fn barrier(&self) {
        self.engine.world.barrier().unwrap();
    }

    fn wait_until(&self, ready: impl FnMut() -> bool) {
        self.engine.waiter().until(Awaited::Anyone, ready).unwrap();
    }

    /// Waits until this PE's copy of a word is at least `value`.
    fn await_word(&self, word: Span<Write>, value: u64) {
        self.wait_until(|| word.local().load::<u64>() >= value);
    }

    /// PE 0 does `work(1)`, which fetches its keys, and then `work(2)` while the process of PE 1 is paused. That must
    /// end before the pause does.
    fn while_pe_1_is_paused(&self, mut work: impl FnMut(u8)) {
        const PAUSE: Duration = Duration::from_secs(1);
        if self.me == 0 {
            work(1);
        }
        self.barrier();
        let start = self.transport.now();
        if self.me == 1 {
            self.transport.fail_after(15, Failure::Pause(PAUSE));
        }
        self.wait_until(|| self.transport.now() - start > PAUSE * 3 / 4);
        if self.me == 0 {
            work(2);
            assert!(self.transport.now() - start < PAUSE, "it has waited for the target");
        } else {
            assert!(self.transport.now() - start > PAUSE, "it has not been paused");
        }
        self.barrier();
    }

    fn next(&self) -> usize {
        (self.me + 1) % self.size
    }
}

fn contents(bytes: Bytes<Write>) -> Vec<u8> {
    let mut copy = vec![0; bytes.len()];
    Bytes::of_mut(&mut copy).copy_from(bytes);
    copy
}
