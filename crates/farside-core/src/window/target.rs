//! One rank of a window, as this PE reaches it.

use super::access::DirectAccess;
use super::attachments::{Attachments, Extent};
use super::control::{Change, Control, Word};
use super::region::own;
use super::registry::WindowRegistry;
use crate::error::{Error, Fault, Result};
use crate::kernel::bytes::{Bytes, Write};
use crate::kernel::layout::Mapped;
use crate::memory::pool::PoolOffset;
use crate::memory::regions::{RegionId, VectorOp};
use crate::os::cross_memory::CrossMemory;
use crate::pe::Pe;
use crate::protocol::stream::Returns;
use crate::protocol::{NetworkStream, RemoteRegion, RequestSlot};
use crate::sync::atomic::Update;
use crate::sync::lock;
use crate::transport::shm::Atomic;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The regions of a rank on another node that are remembered.
const REMEMBERED: usize = 1 << 18;

/// What a rank of this node has.
pub struct OnNode {
    pub control: Control,
    pub request_slot: PoolOffset,
    /// `None` if the system keeps this process out of that one.
    pub process: Option<CrossMemory>,
}

pub struct Target {
    /// Its memory, if a transfer is no more than a copy there. Otherwise it is empty.
    pub direct: Bytes<'static, Write>,
    /// The bytes in one step of a displacement.
    pub unit: usize,
    pub on_node: Option<OnNode>,
    pub pe: Pe,
    /// The rows of the window's memory and of its control block there.
    pub id: RegionId,
    pub control_id: RegionId,
    /// It is empty in a dynamic window.
    pub memory: Extent,
    /// The lengths of regions that it has had attached. It checks each transfer again.
    pub known: Mutex<BTreeMap<usize, usize>>,
}

/// What this PE's requests go out with.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub registry: &'static WindowRegistry,
    pub stream: Option<&'a NetworkStream>,
    /// The number of their context, or 0.
    pub context: u64,
}

impl Origin<'_> {
    /// The stream to a target on another node.
    pub fn stream(&self) -> &NetworkStream {
        self.stream.expect("the window spans nodes")
    }
}

/// The error of a transfer that its target has refused.
#[cold]
pub fn refusal() -> Error {
    Fault::Range.of(
        "a target has refused a transfer, whose memory was detached or whose handle was released",
    )
}

impl Target {
    /// How this process reaches some of its memory, if it does.
    #[inline]
    pub fn reach(
        &self,
        registry: &WindowRegistry,
        extent: Extent,
    ) -> Result<Option<DirectAccess<'static>>> {
        Ok(match &self.on_node {
            _ if self.pe == registry.engine.me() => {
                // SAFETY: a transfer names only memory that is in the window until the transfer is complete.
                Some(DirectAccess::Mapped(unsafe { own(extent) }))
            }
            Some(_) if extent.place != PoolOffset::PRIVATE => Some(DirectAccess::Mapped(Mapped(
                registry.pool.view(extent.place, extent.len)?,
                extent.address as isize,
            ))),
            on_node => {
                on_node.as_ref().and_then(|on_node| on_node.process).map(DirectAccess::CrossMemory)
            }
        })
    }

    /// One of its PE's regions, as `origin` addresses it.
    #[inline]
    pub fn region(&self, origin: Origin, id: RegionId) -> RemoteRegion {
        RemoteRegion { pe: self.pe, id, owner: origin.context }
    }

    /// Has its PE do `op` on region `id`: through the network, or on this node through the request slot.
    ///
    /// # Safety
    /// `reply` lasts until the stream's replies from that PE have come.
    pub unsafe fn send(
        &self,
        origin: Origin,
        id: RegionId,
        op: VectorOp,
        reply: Option<Bytes<Write>>,
    ) -> Result<()> {
        let (region, waiter) = (self.region(origin, id), origin.registry.engine.waiter());
        let Some(on_node) = &self.on_node else {
            // SAFETY: the caller's promise.
            unsafe { origin.stream().apply(region, op, reply) };
            return Ok(());
        };
        let slot = RequestSlot(origin.registry.pool.view(on_node.request_slot, RequestSlot::LEN)?);
        let wake = || waiter.node_table().wake_agent_of(self.pe);
        if slot.apply(waiter, wake, (region, op), reply)? { Ok(()) } else { Err(refusal()) }
    }

    /// Offers `op`, which touches `len` bytes, to the request slot of a PE of this node, if that is likely to beat
    /// cross-memory attach. The kernel pins each block by itself, so many short blocks are slow there. Returns
    /// whether the operation has been done.
    pub fn offer(
        &self,
        origin: Origin,
        id: RegionId,
        (op, len): (VectorOp, usize),
        reply: Option<Bytes<Write>>,
    ) -> bool {
        /// About what the kernel takes for a call and for a block, and what waking a thread takes.
        const CALL: Duration = Duration::from_nanos(1000);
        const BLOCK: Duration = Duration::from_nanos(300);
        const WAKE: Duration = Duration::from_micros(30);
        /// The request slot copies three times, so it loses with blocks longer than this.
        const BLOCK_BYTES: usize = 1024;
        let blocks: usize = op.runs.iter().map(|run| run.count).sum();
        let Some(on_node) =
            self.on_node.as_ref().filter(|_| len <= VectorOp::MAX_BYTES.min(blocks * BLOCK_BYTES))
        else {
            return false;
        };
        let Ok(slot) =
            origin.registry.pool.view(on_node.request_slot, RequestSlot::LEN).map(RequestSlot)
        else {
            return false;
        };
        let patience = CALL + BLOCK * blocks as u32;
        let wake = || {
            if patience > WAKE {
                origin.registry.engine.waiter().node_table().wake_agent_of(self.pe)
            }
        };
        (patience > WAKE || slot.pollers().load(Relaxed) > 0)
            && slot.try_apply(patience, wake, (self.region(origin, id), op), reply)
    }

    /// Adds to a word of its control block, and returns the old value.
    #[inline(always)]
    pub fn fetch_add(&self, origin: Origin, word: Word, value: u64) -> u64 {
        match &self.on_node {
            Some(on_node) => Change::Add(value).apply(on_node.control.word(word)),
            None => self.fetch_add_off_node(origin, word, value),
        }
    }

    #[inline(never)]
    fn fetch_add_off_node(&self, origin: Origin, word: Word, value: u64) -> u64 {
        let (region, add, mut old) =
            (self.region(origin, self.control_id), Atomic::Update(Update::Add(value)), [0]);
        // SAFETY: it returns when done.
        unsafe {
            origin.stream().atomic(
                region,
                (word.offset(), 8),
                add,
                Some(Bytes::of_mut(&mut old)),
                Returns::Done,
            )
        };
        old[0]
    }

    /// Changes a word of its control block, after the earlier transfers to it. It waits for nothing.
    #[inline(always)]
    pub fn signal(&self, origin: Origin, word: Word, change: Change) {
        match &self.on_node {
            Some(on_node) => _ = change.apply(on_node.control.word(word)),
            None => origin.stream().signal(
                self.region(origin, self.control_id),
                word.offset(),
                match change {
                    Change::Add(value) => Atomic::Update(Update::Add(value)),
                    Change::Store(value) => Atomic::Store(value),
                },
            ),
        }
    }

    /// The attached region that holds the byte at `address`. Unless it must be `fresh`, it may be one
    /// that was attached earlier.
    #[inline]
    pub fn find(&self, origin: Origin, address: usize, fresh: bool) -> Option<Extent> {
        match &self.on_node {
            Some(on_node) => Attachments(on_node.control, &origin.registry.pool).find(address),
            None => self.find_off_node(origin, address, fresh),
        }
    }

    fn find_off_node(&self, origin: Origin, address: usize, fresh: bool) -> Option<Extent> {
        let extent = |(&address, &len)| Extent { address, len, place: PoolOffset::PRIVATE };
        let known = lock(&self.known).range(..=address).next_back().map(extent);
        if let Some(region) = known.filter(|region| address < region.end() && !fresh) {
            return Some(region);
        }
        let found = origin.stream().look_up(self.region(origin, self.id), address as u64);
        let (start, len) = (found.start as usize, (found.end - found.start) as usize);
        let (mut known, end) = (lock(&self.known), (start + len).max(address + 1));
        if known.len() >= REMEMBERED {
            known.clear();
        }
        let lowest = if len == 0 { address } else { start };
        while let Some((&old, _)) =
            known.range(..end).next_back().filter(|&(old, len)| old + len > lowest)
        {
            known.remove(&old);
        }
        known.extend((len > 0).then_some((start, len)));
        (len > 0).then_some(Extent { address: start, len, place: PoolOffset::PRIVATE })
    }
}
