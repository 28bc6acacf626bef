//! Gathering every node's record on every node over the job's own network, so that the launcher is asked for one
//! address only.
//!
//! The nodes' first PEs form a tree. The parent of the node that starts at PE `p` is the node of PE `(p - 1) / 2`, so
//! the tree is binary if the nodes are equal. Records travel up in batches as they come. When node 0 has all of them, it
//! sends them down as one batch, whose pieces each node passes on as they arrive.
//!
//! Invariant: a node knows its children before the first piece comes down. It learns of a child from that child's own
//! record, and node 0 sends nothing until it has that record.
//!
//! A message is the job's number in eight bytes, then four little-endian 32-bit numbers, then a piece of a batch. The
//! numbers are the sender, how many batches it has sent up before, the batch's length, and the piece's offset.

use super::record::{Record, take_numbers};
use crate::error::{Error, Result};
use crate::pe::Pe;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const HEADER: usize = 24;
/// Shorter pieces keep more levels of the tree busy at once.
const LONGEST_MESSAGE: usize = 1 << 16;
/// How long a PE sleeps when the network has nothing for it.
pub const NAP: Duration = Duration::from_micros(200);

/// A network, as start-up uses it. Messages may arrive in any order.
pub trait Messenger: Send + 'static {
    /// The kind of network, which must be the same on all PEs.
    fn kind(&self) -> String;
    /// This PE's address.
    fn address(&mut self) -> Result<Vec<u8>>;
    /// The length of the longest message.
    fn max_message(&self) -> usize;
    /// Starts to connect to `pe`.
    ///
    /// # Safety
    /// `address` came from [`Self::address`] of the same kind of network.
    unsafe fn connect(&mut self, pe: Pe, address: &[u8]) -> Result<()>;
    /// Queues a message for a PE that this one has connected to.
    fn send(&mut self, to: Pe, message: Vec<u8>);
    /// Advances the sends, adds the messages that have come to `arrived`, and returns whether anything has happened.
    fn poll(&mut self, arrived: &mut Vec<Vec<u8>>) -> Result<bool>;
    /// Whether some send is not complete yet.
    fn is_sending(&self) -> bool;
}

/// A PE of the parent of the node that starts at `first`.
pub fn pe_of_parent(first: Pe) -> Option<Pe> {
    first.0.checked_sub(1).map(|pe| Pe(pe / 2))
}

/// One node's part in the allgather.
pub struct Allgather {
    job: u64,
    me: Pe,
    size: usize,
    parent: Option<Pe>,
    children: Vec<Pe>,
    /// The records that have not been sent up. On node 0, those are all that have come.
    unsent: Vec<u8>,
    batches_sent: u32,
    /// On node 0, whether each PE's record has come, and for how many PEs it has not.
    has_come: Vec<bool>,
    missing: usize,
    /// The batches that have partly arrived, by sender and number, with how many of their bytes have.
    partial: BTreeMap<[u32; 2], (Vec<u8>, usize)>,
    /// Every node's record.
    all: Option<Vec<u8>>,
}

impl Allgather {
    /// The part of the node that starts at `me`. The caller has connected to `parent`, that node's first PE.
    pub fn new(job: u64, (me, size): (Pe, usize), parent: Option<Pe>) -> Self {
        let (children, unsent, batches_sent, partial, all) = Default::default();
        let (has_come, missing) = (vec![false; if parent.is_none() { size } else { 0 }], size);
        Self {
            job,
            me,
            size,
            parent,
            children,
            unsent,
            batches_sent,
            has_come,
            missing,
            partial,
            all,
        }
    }

    /// Contributes this node's record, and returns those of all nodes. It fails if nothing happens for `timeout`.
    ///
    /// The last messages may need more polls in order to arrive.
    pub fn run(
        mut self,
        network: &mut impl Messenger,
        own: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Vec<u8>> {
        self.add_records(network, self.me, own)?;
        let (mut arrived, mut silence) = (Vec::new(), Duration::ZERO);
        loop {
            self.send_records(network)?;
            if let Some(all) = self.all.take_if(|_| !network.is_sending()) {
                return Ok(all);
            } else if network.poll(&mut arrived)? {
                arrived.drain(..).try_for_each(|message| self.receive(network, &message))?;
                silence = Duration::ZERO;
            } else if let Some(timeout) = timeout.filter(|&timeout| silence > timeout) {
                return Err(Error::PeerSilent { peer: self.awaited(), timeout });
            } else {
                let start = Instant::now();
                std::thread::sleep(NAP);
                // A far longer nap means that the job was suspended.
                silence += start.elapsed().min(500 * NAP);
            }
        }
    }

    fn awaited(&self) -> Pe {
        let missing = self.has_come.iter().position(|&has_come| !has_come).map(Pe);
        let neighbour =
            self.parent.filter(|_| self.all.is_none()).or(self.children.first().copied());
        missing.or(neighbour).unwrap_or(self.me)
    }

    fn add_records(&mut self, network: &mut impl Messenger, from: Pe, batch: &[u8]) -> Result<()> {
        for record in Record::split(batch).ok_or(Error::Malformed(from))? {
            if record.node.first() == from && from != self.me {
                let address = record.address(from).ok_or(Error::Malformed(from))?;
                // SAFETY: that PE has put its own address there, and all PEs have checked the kind of their networks.
                unsafe { network.connect(from, &address) }?;
                self.children.push(from);
            }
            for pe in record.node.pes().take_while(|_| self.parent.is_none()) {
                let has_come = self.has_come.get_mut(pe.0).filter(|has_come| !**has_come);
                *has_come.ok_or_else(|| {
                    let size = self.size;
                    Error::Launcher(format!("the PEs disagree about the node of {pe} of {size}"))
                })? = true;
                self.missing -= 1;
            }
        }
        self.unsent.extend(batch);
        Ok(())
    }

    fn send_records(&mut self, network: &mut impl Messenger) -> Result<()> {
        if self.unsent.is_empty() || self.parent.is_none() && self.missing > 0 {
            return Ok(());
        }
        let batch = std::mem::take(&mut self.unsent);
        let len = u32::try_from(batch.len()).map_err(|_| {
            Error::Launcher("the PEs' addresses take over 4 GiB; name fewer network devices".into())
        })?;
        let step = network.max_message().min(LONGEST_MESSAGE) - HEADER;
        for (index, piece) in batch.chunks(step).enumerate() {
            let numbers = [self.me.0 as u32, self.batches_sent, len, (index * step) as u32];
            let message =
                [&self.job.to_le_bytes(), numbers.map(u32::to_le_bytes).as_flattened(), piece]
                    .concat();
            match self.parent {
                Some(parent) => network.send(parent, message),
                None => self.send_down(network, &message),
            }
        }
        self.batches_sent += 1;
        self.all = self.parent.is_none().then_some(batch);
        Ok(())
    }

    fn send_down(&self, network: &mut impl Messenger, message: &[u8]) {
        self.children.iter().for_each(|&child| network.send(child, message.into()));
    }

    fn receive(&mut self, network: &mut impl Messenger, message: &[u8]) -> Result<()> {
        // It may be meant for an earlier job that had this address.
        let Some(mut piece) = message.strip_prefix(&self.job.to_le_bytes()) else { return Ok(()) };
        let Some([sender, number, len, offset]) = take_numbers(&mut piece) else { return Ok(()) };
        let (from, len) = (Pe(sender as usize), len as usize);
        let (batch, filled) =
            self.partial.entry([sender, number]).or_insert_with(|| (vec![0; len], 0));
        let room = batch.get_mut(offset as usize..offset as usize + piece.len());
        room.ok_or(Error::Malformed(from))?.copy_from_slice(piece);
        *filled += piece.len();
        let whole = if *filled == len { self.partial.remove(&[sender, number]) } else { None };
        // The pieces that come down keep PE 0 as their sender.
        if from == Pe(0) {
            self.send_down(network, message);
            self.all = whole.map(|(all, _)| all);
            return Ok(());
        }
        whole.map_or(Ok(()), |(batch, _)| self.add_records(network, from, &batch))
    }
}
