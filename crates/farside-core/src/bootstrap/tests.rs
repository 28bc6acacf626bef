//! Joining jobs of many sizes and placements. Each PE is a thread, with a launcher that counts its calls and a network
//! that reorders its messages.

use super::record::{self, Record};
use super::{Exchange, Launcher, Membership, Messenger};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::limits::MAX_JOB;
use crate::pe::{Node, Pe};
use crate::sync::lock;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

const JOB: u64 = 77;

/// Gives the machine of a PE.
type MachineOf = fn(usize) -> usize;

/// What the PEs of a job share.
struct Job {
    size: usize,
    machine_of: MachineOf,
    barrier: Barrier,
    store: Mutex<HashMap<(Pe, String), String>>,
    inboxes: Mutex<HashMap<Pe, Vec<Vec<u8>>>>,
}

/// One PE's launcher.
struct Client {
    job: Arc<Job>,
    me: Pe,
    calls: Arc<AtomicUsize>,
}

/// One PE's network.
struct Network {
    job: Arc<Job>,
    me: Pe,
    peers: Vec<Pe>,
}

impl Client {
    fn call(&self) -> &Job {
        self.calls.fetch_add(1, Relaxed);
        &self.job
    }
}

impl Exchange for Client {
    fn place(&self) -> Result<(Pe, usize)> {
        Ok((self.me, self.call().size))
    }

    fn machine_pes(&self, size: usize) -> Result<Vec<usize>> {
        let machine_of = self.call().machine_of;
        Ok((0..size).rev().filter(|&pe| machine_of(pe) == machine_of(self.me.0)).collect())
    }

    fn put(&self, key: &str, value: &str) -> Result<()> {
        lock(&self.call().store).insert((self.me, key.into()), value.into());
        Ok(())
    }

    fn fence(&self) -> Result<()> {
        self.call().barrier.wait();
        Ok(())
    }

    fn get(&self, pe: Pe, key: &str) -> Result<String> {
        Ok(lock(&self.call().store)[&(pe, key.into())].clone())
    }
}

fn address_of(pe: Pe) -> Vec<u8> {
    format!("an address that ends in {}", pe.0).into()
}

impl Messenger for Network {
    fn kind(&self) -> String {
        "mock".into()
    }

    fn address(&mut self) -> Result<Vec<u8>> {
        Ok(address_of(self.me))
    }

    fn max_message(&self) -> usize {
        200
    }

    unsafe fn connect(&mut self, pe: Pe, address: &[u8]) -> Result<()> {
        assert_eq!(address, address_of(pe));
        self.peers.push(pe);
        Ok(())
    }

    fn send(&mut self, to: Pe, message: Vec<u8>) {
        assert!(self.peers.contains(&to) && message.len() <= self.max_message());
        lock(&self.job.inboxes).entry(to).or_default().push(message);
    }

    fn poll(&mut self, arrived: &mut Vec<Vec<u8>>) -> Result<bool> {
        let mut inboxes = lock(&self.job.inboxes);
        let inbox = inboxes.entry(self.me).or_default();
        arrived
            .extend((!inbox.is_empty()).then(|| inbox.swap_remove(fastrand::usize(..inbox.len()))));
        Ok(!arrived.is_empty())
    }

    fn is_sending(&self) -> bool {
        false
    }
}

/// What joining gave a PE, its calls to the launcher, and its connections.
type Joined = (Membership, usize, usize);

impl Job {
    /// A job of which `running` PEs will join.
    fn new(size: usize, running: usize, machine_of: MachineOf) -> Arc<Self> {
        let (store, inboxes) = Default::default();
        Self { size, machine_of, barrier: Barrier::new(running), store, inboxes }.into()
    }

    fn join(
        self: &Arc<Self>,
        pes: impl Iterator<Item = Pe>,
        config: &Config,
    ) -> Vec<Result<Joined>> {
        let join = |me| {
            let calls = Arc::new(AtomicUsize::new(0));
            let client = Client { job: self.clone(), me, calls: calls.clone() };
            let open = |_| Ok(Network { job: self.clone(), me, peers: Vec::new() });
            let (membership, network) = Launcher::of(Box::new(client)).join(config, open)?;
            Ok((membership, calls.load(Relaxed), network.map_or(0, |network| network.peers.len())))
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = pes.map(|me| scope.spawn(move || join(me))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// Publishes what the PEs that do not run would have, for the node that starts at `first`.
    fn publish_for(&self, first: Pe, parent: Pe) {
        let bytes = |bytes: &[u8]| format!("x{}", hex::encode(bytes));
        lock(&self.store).extend([
            ((Pe(0), "job0".into()), bytes(&[&JOB.to_le_bytes()[..], b"mock"].concat())),
            ((Pe((first.0 - 1) / 2), "first".into()), parent.0.to_string()),
            ((parent, "address0".into()), bytes(&address_of(parent))),
        ]);
    }
}

#[test]
fn a_pe_makes_as_many_calls_and_connections_in_a_job_of_any_size() {
    let placements: [(usize, usize, MachineOf); 7] = [
        (8, 8, |pe| pe),
        (64, 64, |pe| pe),
        (16, 4, |pe| pe / 4),
        (256, 64, |pe| pe / 4),
        (35, 8, |pe| pe % 8),
        (256, 32, |pe| pe % 32),
        (200, 16, |pe| pe / 3 % 16),
    ];
    for (size, nodes, machine_of) in placements {
        let joined = Job::new(size, size, machine_of).join((0..size).map(Pe), &Config::default());
        for (me, joined) in joined.into_iter().enumerate() {
            let (Membership { locality, cluster, .. }, calls, connections) = joined.unwrap();
            let (cluster, is_first) = (cluster.unwrap(), locality.index() == 0);
            assert_eq!(
                calls,
                if me == 0 {
                    11
                } else if is_first {
                    12
                } else {
                    9
                }
            );
            assert!(connections <= if is_first { 3 } else { 0 });
            for pe in (0..size).map(Pe) {
                assert_eq!(cluster.node_of(pe), machine_of(pe.0));
                assert_eq!(locality.has(pe), machine_of(pe.0) == machine_of(me));
                assert_eq!((cluster.address_of)(pe), address_of(pe));
            }
            let first_of = |node| (0..size).find(|&pe| machine_of(pe) == node).map(Pe);
            assert!(cluster.first_pes().eq((0..nodes).filter_map(first_of)));
        }
    }
}

#[test]
fn the_last_node_of_the_largest_job_joins_it_with_the_same_calls() {
    const PES: usize = 16;
    let node = |number| Node::consecutive(number * PES..(number + 1) * PES);
    let (last, job) = (node(MAX_JOB / PES - 1), Job::new(MAX_JOB, PES, |pe| pe / PES));
    let parent = node((last.first().0 - 1) / 2 / PES).first();
    job.publish_for(last.first(), parent);
    let record = |node: Node| record::encode(node, &Vec::from_iter(node.pes().map(address_of)));
    let all: Vec<_> = (0..MAX_JOB / PES).rev().map(node).flat_map(record).collect();
    assert!(all.len() < 14 * MAX_JOB, "the addresses have 30 bytes, but differ in few");
    let header = [0, 0, all.len() as u32, 0].map(u32::to_le_bytes);
    let down = [&JOB.to_le_bytes(), header.as_flattened(), &all].concat();
    lock(&job.inboxes).insert(last.first(), vec![down, b"from another job".into()]);

    for (index, joined) in job.join(last.pes(), &Config::default()).into_iter().enumerate() {
        let (Membership { locality, cluster, .. }, calls, _) = joined.unwrap();
        assert_eq!((locality.index(), calls), (index, if index == 0 { 12 } else { 9 }));
        let cluster = cluster.unwrap();
        for pe in (index..MAX_JOB).step_by(9973).chain([MAX_JOB - 1]).map(Pe) {
            assert_eq!(
                (cluster.node_of(pe), (cluster.address_of)(pe)),
                (pe.0 / PES, address_of(pe))
            );
        }
    }
    let up: Vec<_> = lock(&job.inboxes)[&parent].iter().flat_map(|up| up[24..].to_vec()).collect();
    assert!(Record::split(&up).unwrap().iter().map(|record| record.node).eq([last]));
}

#[test]
fn a_silent_peer_is_named_and_too_large_a_job_is_refused() {
    let config = Config { timeout: Some(Duration::from_millis(10)), ..Config::default() };
    for (me, silent) in [(0, 1), (5, 2)] {
        let job = Job::new(8, 1, |pe| pe);
        job.publish_for(Pe(5), Pe(2));
        let error = job.join([Pe(me)].into_iter(), &config).remove(0).err();
        assert!(matches!(error, Some(Error::PeerSilent { peer, .. }) if peer == Pe(silent)));
    }
    let error =
        Job::new(MAX_JOB + 1, 1, |pe| pe).join([Pe(0)].into_iter(), &config).remove(0).err();
    assert!(error.unwrap().to_string().contains("a job has 1 to 1048576 PEs"));
}
