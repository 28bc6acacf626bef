//! One rank of a window, and how this PE accesses its memory and its control block.

use super::access::DirectAccess;
use super::attachments::{Attachments, Extent};
use super::control::{ControlBlock, ControlWord, WordUpdate};
use super::region::own_memory;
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
use crate::sync::lock;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

/// The most attachments of one off-node rank that are cached.
const MAX_CACHED: usize = 1 << 18;

/// What this process uses to access a rank of the same node.
pub struct OnNode {
    pub control: ControlBlock,
    pub request_slot: PoolOffset,
    /// `None` if the system forbids cross-memory attach to the rank's process.
    pub process: Option<CrossMemory>,
}

/// The length and the displacement unit of a window's memory, each if it is the same on all ranks.
pub type Shape = [Option<usize>; 2];

/// One rank of a window, as a target of this PE.
pub struct TargetRank {
    /// The rank's memory, if it is mapped in this process. Otherwise empty.
    pub direct: Bytes<'static, Write>,
    /// The displacement unit of `direct`, and that memory's address in the rank's process.
    pub direct_unit: usize,
    pub direct_address: usize,
    pub on_node: Option<OnNode>,
    pub pe: Pe,
    /// The regions of the window's memory and of its control block, on the rank's PE.
    pub id: RegionId,
    control_id: RegionId,
    shape: Shape,
    /// See [`Self::memory`].
    memory: OnceLock<(Extent, usize)>,
    /// For an off-node rank: the lengths of its attachments, by address. They may be out of date,
    /// so the rank checks each transfer again.
    attachment_cache: Mutex<BTreeMap<usize, usize>>,
    /// 0 unless the rank is a target of the access epoch that a start has opened. It is then
    /// [`POSTED`](super::group::POSTED), or else the count of the rank's posts which this rank has still to see.
    pub start: AtomicU64,
    /// The rank's number of notification counters plus 1, or 0 if this rank has not fetched the number yet.
    pub counters: AtomicUsize,
}

/// What this PE needs in order to send requests to a target.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub registry: &'static WindowRegistry,
    pub stream: Option<&'a NetworkStream>,
    /// The number of the window context whose flush reports a refused request, or 0 for none.
    pub context: u64,
}

impl Requester<'_> {
    /// The stream to a target on another node.
    pub fn stream(&self) -> &NetworkStream {
        self.stream.expect("the window spans nodes")
    }

    /// Updates the same control word of several off-node ranks at once, and returns the old values.
    pub fn fetch_each<'t>(
        self,
        targets: impl ExactSizeIterator<Item = &'t TargetRank>,
        word: ControlWord,
        update: WordUpdate,
    ) -> Vec<u64> {
        let mut old = vec![[0]; targets.len()];
        for (target, old) in targets.zip(&mut old) {
            // SAFETY: the replies are awaited below.
            unsafe { target.start_fetch(self, (word, update), old, Returns::Started) };
        }
        self.stream().await_replies(&|_| true);
        old.into_flattened()
    }
}

/// The error of a transfer that its target has refused.
#[cold]
pub fn refusal() -> Error {
    Fault::Range.of(
        "a target has refused a transfer, whose memory was detached or whose handle was released",
    )
}

impl TargetRank {
    /// A rank on another node, with the regions of its memory and of its control block.
    pub fn off_node(pe: Pe, [id, control_id]: [RegionId; 2], shape: Shape) -> Self {
        Self {
            direct: Bytes::of_mut::<u8>(&mut []),
            direct_unit: 1,
            direct_address: 0,
            on_node: None,
            pe,
            id,
            control_id,
            shape,
            memory: OnceLock::new(),
            attachment_cache: Mutex::default(),
            start: 0.into(),
            counters: 0.into(),
        }
    }

    /// A rank on this node. Its memory is not mapped yet.
    pub fn on_node(
        (pe, on_node): (Pe, OnNode),
        regions: [RegionId; 2],
        (memory, unit): (Extent, usize),
    ) -> Self {
        Self {
            direct_unit: unit,
            direct_address: memory.address,
            on_node: Some(on_node),
            memory: (memory, unit).into(),
            ..Self::off_node(pe, regions, Shape::default())
        }
    }

    /// The memory that the rank created the window with, as offsets of its region, and its displacement
    /// unit. The memory is empty in a dynamic window. If the ranks differ in these, the first call asks
    /// an off-node rank.
    #[inline]
    pub fn memory(&self, requester: Requester) -> (Extent, usize) {
        self.memory.get().copied().unwrap_or_else(|| self.learn_memory(requester))
    }

    #[cold]
    fn learn_memory(&self, requester: Requester) -> (Extent, usize) {
        let known_or_read = |known: Option<usize>, word| {
            known.unwrap_or_else(|| self.fetch(requester, word, WordUpdate::Add(0)) as usize)
        };
        let len = known_or_read(self.shape[0], ControlWord::LEN);
        let unit = known_or_read(self.shape[1], ControlWord::UNIT);
        *self
            .memory
            .get_or_init(|| (Extent { address: 0, len, pool_offset: PoolOffset::PRIVATE }, unit))
    }

    /// How this process can access `extent`, a range of the rank's memory, if it can do so
    /// directly.
    #[inline]
    pub fn direct_access(
        &self,
        registry: &WindowRegistry,
        extent: Extent,
    ) -> Result<Option<DirectAccess<'static>>> {
        Ok(match &self.on_node {
            _ if self.pe == registry.engine.me() => {
                // SAFETY: a transfer names only memory that is in the window until the transfer is
                // complete.
                Some(DirectAccess::Mapped(unsafe { own_memory(extent) }))
            }
            Some(_) if extent.pool_offset != PoolOffset::PRIVATE => {
                Some(DirectAccess::Mapped(Mapped(
                    registry.pool.view(extent.pool_offset, extent.len)?,
                    extent.address as isize,
                )))
            }
            on_node => {
                on_node.as_ref().and_then(|on_node| on_node.process).map(DirectAccess::CrossMemory)
            }
        })
    }

    /// A region of the rank's PE, as `requester` addresses it.
    #[inline]
    pub fn region(&self, requester: Requester, id: RegionId) -> RemoteRegion {
        RemoteRegion { pe: self.pe, id, owner: requester.context }
    }

    /// Has the rank's PE apply `op` to region `id`. The request goes through the network, or
    /// through the request slot if that PE is on this node.
    ///
    /// # Safety
    /// `reply` must stay valid until the stream's replies from that PE have arrived.
    pub unsafe fn send(
        &self,
        requester: Requester,
        id: RegionId,
        op: VectorOp,
        reply: Option<Bytes<Write>>,
    ) -> Result<()> {
        let region = self.region(requester, id);
        let waiter = requester.registry.engine.waiter();
        let Some(on_node) = &self.on_node else {
            // SAFETY: the caller's promise.
            unsafe { requester.stream().apply(region, op, reply) };
            return Ok(());
        };
        let slot =
            RequestSlot(requester.registry.pool.view(on_node.request_slot, RequestSlot::LEN)?);
        let wake = || waiter.node_table().wake_agent_of(self.pe);
        if slot.apply(waiter, wake, (region, op), reply)? { Ok(()) } else { Err(refusal()) }
    }

    /// Offers `op`, which touches `len` bytes, to the request slot of a PE of this node, if that is
    /// likely to beat cross-memory attach. The kernel pins each block by itself, so many short
    /// blocks are slow there. Returns whether the operation has been done.
    pub fn try_request_slot(
        &self,
        requester: Requester,
        id: RegionId,
        (op, len): (VectorOp, usize),
        reply: Option<Bytes<Write>>,
    ) -> bool {
        /// Roughly what the kernel takes for one call and for each block, and what waking a thread
        /// takes.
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
            requester.registry.pool.view(on_node.request_slot, RequestSlot::LEN).map(RequestSlot)
        else {
            return false;
        };
        let timeout = CALL + BLOCK * blocks as u32;
        let wake = || {
            if timeout > WAKE {
                requester.registry.engine.waiter().node_table().wake_agent_of(self.pe)
            }
        };
        (timeout > WAKE || slot.pollers().load(Relaxed) > 0)
            && slot.try_apply(timeout, wake, (self.region(requester, id), op), reply)
    }

    /// Updates a word of the rank's control block, and returns the old value.
    #[inline(always)]
    pub fn fetch(&self, requester: Requester, word: ControlWord, update: WordUpdate) -> u64 {
        if let Some(on_node) = &self.on_node {
            return update.apply(on_node.control.word(word));
        }
        let mut old = [0];
        // SAFETY: with `Returns::Done`, the call returns only after it has written `old`.
        unsafe { self.start_fetch(requester, (word, update), &mut old, Returns::Done) };
        old[0]
    }

    /// Starts a [fetch](Self::fetch) from an off-node rank.
    ///
    /// # Safety
    /// With [`Returns::Started`], `old` is left alone until the stream's replies have arrived.
    #[inline(never)]
    unsafe fn start_fetch(
        &self,
        requester: Requester,
        (word, update): (ControlWord, WordUpdate),
        old: &mut [u64; 1],
        returns: Returns,
    ) {
        let (region, old) = (self.region(requester, self.control_id), Some(Bytes::of_mut(old)));
        // SAFETY: the caller's promise.
        unsafe {
            requester.stream().atomic(region, (word.offset(), 8), update.into(), old, returns)
        }
    }

    /// Updates a word of the rank's control block, after the earlier transfers to that rank. It
    /// does not wait.
    #[inline(always)]
    pub fn signal(&self, requester: Requester, word: ControlWord, update: WordUpdate) {
        match &self.on_node {
            Some(on_node) => _ = update.apply(on_node.control.word(word)),
            None => requester.stream().signal(
                self.region(requester, self.control_id),
                word.offset(),
                update.into(),
            ),
        }
    }

    /// The attachment that holds the byte at `address`. Unless `fresh` is set, the result may come
    /// from the cache, and may have been detached since.
    #[inline]
    pub fn find(&self, requester: Requester, address: usize, fresh: bool) -> Option<Extent> {
        match &self.on_node {
            Some(on_node) => Attachments(on_node.control, &requester.registry.pool).find(address),
            None => self.find_off_node(requester, address, fresh),
        }
    }

    fn find_off_node(&self, requester: Requester, address: usize, fresh: bool) -> Option<Extent> {
        let extent = |(&address, &len)| Extent { address, len, pool_offset: PoolOffset::PRIVATE };
        let cached = lock(&self.attachment_cache).range(..=address).next_back().map(extent);
        if let Some(attachment) = cached.filter(|attachment| address < attachment.end() && !fresh) {
            return Some(attachment);
        }
        let found = requester.stream().look_up(self.region(requester, self.id), address as u64);
        let (start, len) = (found.start as usize, (found.end - found.start) as usize);
        let mut cached = lock(&self.attachment_cache);
        let end = (start + len).max(address + 1);
        if cached.len() >= MAX_CACHED {
            cached.clear();
        }
        // Drop the cached attachments that the reply shows to be out of date.
        let lowest = if len == 0 { address } else { start };
        while let Some((&old, _)) =
            cached.range(..end).next_back().filter(|&(old, len)| old + len > lowest)
        {
            cached.remove(&old);
        }
        cached.extend((len > 0).then_some((start, len)));
        (len > 0).then_some(Extent { address: start, len, pool_offset: PoolOffset::PRIVATE })
    }
}
