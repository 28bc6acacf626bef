//! The steps by which a PE joins its job.
//!
//! Invariant: the number of a PE's calls to the launcher does not depend on the job's size. The launcher tells a PE
//! only which PEs share its machine, how to reach its node's first PE, and that PE how to reach one other node. The
//! rest comes over the network.

use super::allgather::{Allgather, Messenger, NAP, pe_of_parent};
use super::cluster::Cluster;
use super::directory::Directory;
use super::exchange::Exchange;
use super::record::{self, Record};
use super::{handoff, nodes};
use crate::config::Config;
use crate::error::{Error, Result, cannot};
use crate::limits::MAX_JOB;
use crate::os::file::SharedFile;
use crate::os::threads::LibraryThread;
use crate::pe::{Locality, Node, Pe};
use std::hash::BuildHasher;
use std::sync::mpsc::{self, RecvTimeoutError};

/// How many bytes go into one value of the launcher's store.
const PIECE_BYTES: usize = 400;

/// Where a PE is in its job.
pub struct Membership {
    /// This PE and its node.
    pub locality: Locality,
    /// The PEs on this machine, which may be those of several nodes.
    pub machine_pes: usize,
    /// The node's shared memory.
    pub file: SharedFile,
    /// The other nodes, if there are any.
    pub cluster: Option<Cluster>,
}

impl Membership {
    /// That of the only PE of a job.
    pub(super) fn alone() -> Result<Self> {
        Ok(Self { locality: Locality::alone(), machine_pes: 1, file: new_file()?, cluster: None })
    }
}

/// What a PE knows of a job on several nodes when it opens its network.
#[derive(Clone, Copy)]
pub struct JobShape {
    /// This PE and its node.
    pub locality: Locality,
    /// The PEs on this machine. If those are all of the job's, its nodes are virtual.
    pub machine_pes: usize,
}

fn new_file() -> Result<SharedFile> {
    SharedFile::create().map_err(cannot("create shared memory"))
}

pub fn join<M: Messenger>(
    exchange: &dyn Exchange,
    config: &Config,
    open_network: impl FnOnce(JobShape) -> Result<M>,
) -> Result<(Membership, Option<M>)> {
    let (shape @ JobShape { locality, machine_pes }, node) = locate(exchange, config)?;
    let mut network = (!locality.is_single_node()).then(|| open_network(shape)).transpose()?;
    let address = network.as_mut().map(|network| publish(exchange, locality, network));
    let (file, addresses) = share_memory(exchange, locality, address.unwrap_or(Ok(Vec::new()))?)?;
    let mut cluster = None;
    if let Some(mut messenger) = network.take() {
        let (job, size) = (job_of(exchange, &messenger)?, locality.world().size());
        // A PE whose network is of another kind does not get here, so no PE connects to it.
        exchange.barrier()?;
        let directory = if locality.index() == 0 {
            let parent = connect_to_parent(exchange, node, &mut messenger)?;
            let own = record::encode(node, &addresses);
            let allgather = Allgather::new(job, (node.first(), size), parent);
            let all = allgather.run(&mut messenger, &own, config.timeout)?;
            // Other nodes may be waiting for this one's last messages.
            let (directory, polled) = while_polling(messenger, || {
                let records = Record::split(&all).ok_or(Error::Malformed(Pe(0)))?;
                let directory = Directory::write(&file, size, records)?;
                exchange.barrier().map(|()| directory)
            })?;
            messenger = polled;
            directory
        } else {
            exchange.barrier().and_then(|()| Directory::open(&file, size))?
        };
        // That polling would have dropped a message of the engine's, so none is sent until it has ended everywhere.
        exchange.barrier()?;
        (cluster, network) = (Some(Cluster::new(job, directory)), Some(messenger));
    }
    exchange.started()?;
    Ok((Membership { locality, machine_pes, cluster, file }, network))
}

/// Finds this PE's number and its node.
fn locate(exchange: &dyn Exchange, config: &Config) -> Result<(JobShape, Node)> {
    let (me, size) = exchange.place()?;
    if me.0 >= size || size > MAX_JOB {
        return Err(Error::Launcher(format!(
            "a job has 1 to {MAX_JOB} PEs, so there is no {me} of {size}"
        )));
    }
    let mut machine = exchange.machine_pes(size)?;
    machine.sort_unstable();
    machine.dedup();
    if !machine.contains(&me.0) || machine.last() >= Some(&size) {
        return Err(Error::Launcher(format!(
            "the launcher says that the machine of {me} of {size} has the PEs {machine:?}"
        )));
    }
    let node = nodes::own(me, size, &machine, config.virtual_nodes)?;
    Ok((JobShape { locality: Locality::on(me, node, size), machine_pes: machine.len() }, node))
}

/// Publishes what other nodes may ask the launcher for, and returns this PE's address.
fn publish(
    exchange: &dyn Exchange,
    locality: Locality,
    network: &mut impl Messenger,
) -> Result<Vec<u8>> {
    let address = network.address()?;
    exchange.put("first", &locality.node().pe(0).0.to_string())?;
    if locality.index() == 0 {
        put_bytes(exchange, "address", &address)?;
    }
    if locality.me() == Pe(0) {
        let job = std::hash::RandomState::new().hash_one(());
        put_bytes(exchange, "job", &[&job.to_le_bytes(), network.kind().as_bytes()].concat())?;
    }
    Ok(address)
}

/// Fences the store, and returns the node's shared memory. The node's first PE also gets the addresses of all its PEs.
fn share_memory(
    exchange: &dyn Exchange,
    locality: Locality,
    address: Vec<u8>,
) -> Result<(SharedFile, Vec<Vec<u8>>)> {
    if locality.index() > 0 {
        exchange.fence()?;
        let name = exchange.get(locality.node().pe(0), "node")?;
        let failed =
            cannot("get shared memory from the first PE that the launcher put on this machine");
        return Ok((handoff::collect(&name, locality.index(), &address).map_err(failed)?, vec![]));
    }
    let failed = cannot("hand shared memory to the other PEs");
    let (file, offer) = (new_file()?, handoff::Offer::open().map_err(&failed)?);
    exchange.put("node", offer.name())?;
    exchange.fence()?;
    let mut addresses = offer.serve(&file, locality.node().size() - 1).map_err(failed)?;
    addresses.insert(0, address);
    Ok((file, addresses))
}

/// The job's number. It fails if PE 0 has another kind of network.
fn job_of(exchange: &dyn Exchange, network: &impl Messenger) -> Result<u64> {
    let value = get_bytes(exchange, Pe(0), "job")?;
    let (job, theirs) = value.split_first_chunk().ok_or_else(|| damaged(Pe(0), "job"))?;
    let (mine, theirs) = (network.kind(), String::from_utf8_lossy(theirs).into());
    if mine != theirs {
        return Err(Error::UnequalTransports { mine, theirs });
    }
    Ok(u64::from_le_bytes(*job))
}

/// Connects to the first PE of the node's parent in the allgather's tree, and returns that PE.
fn connect_to_parent(
    exchange: &dyn Exchange,
    node: Node,
    network: &mut impl Messenger,
) -> Result<Option<Pe>> {
    let Some(pe) = pe_of_parent(node.first()) else { return Ok(None) };
    let parent = Pe(exchange.get(pe, "first")?.parse().map_err(|_| damaged(pe, "node"))?);
    let address = get_bytes(exchange, parent, "address")?;
    // SAFETY: that PE has published it, and has checked that its network is of the same kind.
    unsafe { network.connect(parent, &address) }.map(|()| Some(parent))
}

/// Runs `work` while a thread polls the network, and gives the network back.
fn while_polling<M: Messenger, T>(
    mut network: M,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, M)> {
    let ((stop, stopped), (give_back, given_back)) = (mpsc::channel::<()>(), mpsc::channel());
    let poll = move || {
        while stopped.recv_timeout(5 * NAP) == Err(RecvTimeoutError::Timeout) {
            while let Ok(true) = network.poll(&mut Vec::new()) {}
        }
        let _ = give_back.send(network);
    };
    let thread = LibraryThread::Network.start(poll).map_err(cannot("start a thread"))?;
    let outcome = work();
    drop(stop);
    let network =
        thread.join().ok().and(given_back.recv().ok()).expect("the thread does not panic");
    Ok((outcome?, network))
}

fn damaged(pe: Pe, what: &str) -> Error {
    Error::Launcher(format!("the {what} that {pe} has published is damaged"))
}

/// Publishes `bytes` in pieces. The last piece is shorter than the others, and may be empty.
fn put_bytes(exchange: &dyn Exchange, key: &str, bytes: &[u8]) -> Result<()> {
    let last = bytes.len().is_multiple_of(PIECE_BYTES).then_some(&[][..]);
    // No launcher accepts an empty value, so each value starts with `x`.
    bytes.chunks(PIECE_BYTES).chain(last).enumerate().try_for_each(|(index, piece)| {
        exchange.put(&format!("{key}{index}"), &format!("x{}", hex::encode(piece)))
    })
}

fn get_bytes(exchange: &dyn Exchange, pe: Pe, key: &str) -> Result<Vec<u8>> {
    let (mut bytes, mut pieces) = (Vec::new(), 0);
    while bytes.len() == pieces * PIECE_BYTES {
        let value = exchange.get(pe, &format!("{key}{pieces}"))?;
        let piece = value.strip_prefix('x').and_then(|digits| hex::decode(digits).ok());
        bytes.extend(piece.ok_or_else(|| damaged(pe, key))?);
        pieces += 1;
    }
    Ok(bytes)
}
