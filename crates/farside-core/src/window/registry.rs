//! What all of a PE's windows share: the pool, the request slot, a stream, and a way to wait.

use super::agreement::DescriptorTable;
use super::attachments::{AttachmentTable, Extent};
use super::control::ControlBlock;
use super::region::{Coverage, LocalWindow, RegionIds, WindowRegion};
use crate::engine::Engine;
use crate::error::Result;
use crate::inspect::{Checker, WindowMemory};
use crate::kernel::accumulate::{KernelLookup, kernel};
use crate::memory::pool::{Pool, PoolOffset};
use crate::memory::regions::RegionId;
use crate::os::cross_memory;
use crate::progress::poll_list::Sources;
use crate::progress::waiter::{Awaited, Wait};
use crate::protocol::{Network, NetworkStream, RequestSlot};
use crate::sync::lock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// One PE's window registry. It lives as long as the process.
pub struct WindowRegistry {
    /// The PE's engine.
    pub engine: &'static Engine,
    /// The shared memory that windows are allocated from.
    pub pool: Pool,
    pub(super) kernels: KernelLookup,
    /// If the job has several nodes: the stream that all windows share. A duplicate has its own.
    pub(super) stream: Option<Arc<NetworkStream>>,
    pub(super) request_slot: (PoolOffset, RequestSlot),
    pub(super) descriptors: DescriptorTable,
    /// A random word, which peers read by cross-memory attach to make sure that they have the right
    /// process.
    pub(super) cookie: AtomicU64,
    /// How many contexts have been made.
    pub(super) contexts: AtomicU64,
}

impl WindowRegistry {
    /// Starts the engine's only registry. It waits for no peer. Long waits call `poll_host`, so
    /// that an MPI library in the process makes progress too.
    pub fn start(
        engine: &'static Engine,
        kernels: KernelLookup,
        poll_host: impl Fn() + Send + Sync + 'static,
    ) -> Result<&'static Self> {
        let pool = Pool::new(engine.file.clone(), engine.memory.locality())?;
        let descriptors = DescriptorTable::new(&pool)?;
        let waiter = engine.waiter();
        let (offset, bytes) = pool.allocate(RequestSlot::LEN, 128)?;
        let slot = RequestSlot(bytes);
        let server = Arc::new(move || slot.serve(&engine.regions));
        let host = Arc::new(move || {
            poll_host();
            false
        });
        waiter.register(Sources::REQUEST_SLOT, server);
        waiter.set_active(Sources::REQUEST_SLOT, false);
        waiter.register(Sources::HOST, host);
        cross_memory::admit(waiter.node_table().other_processes().map(|id| id.as_raw() as u32));
        Ok(Box::leak(Box::new(Self {
            engine,
            pool,
            kernels,
            stream: engine.network().map(Network::shared_stream).map(Arc::new),
            request_slot: (offset, slot),
            descriptors,
            cookie: fastrand::u64(..).into(),
            contexts: 0.into(),
        })))
    }

    /// The registry of the process's one engine, for the front ends that no MPI library hosts. The first call starts it.
    pub fn of_process(engine: &'static Engine) -> Result<&'static Self> {
        static REGISTRY: Mutex<Option<&WindowRegistry>> = Mutex::new(None);
        match &mut *lock(&REGISTRY) {
            Some(registry) => Ok(registry),
            none => Ok(none.insert(Self::start(engine, kernel, || ())?)),
        }
    }

    /// The checker, if `--check` is on.
    #[inline(always)]
    pub(super) fn checker(&self) -> Option<&'static Checker> {
        self.engine.world.inspector()?.checker().map(|checker| &**checker)
    }

    /// Tells the checker that this PE has some memory in a window.
    pub(super) fn watch(&self, ids: RegionIds, Extent { address, len, .. }: Extent) {
        if let Some(checker) = self.checker() {
            let (window, pe) = (ids.off_node.0, self.engine.me());
            checker.windows.add(WindowMemory {
                window,
                pe,
                address,
                len,
                mapped_at: Some(address),
            });
        }
    }

    /// A region for memory of the window that has this control block, whose offsets count from `origin`.
    pub(super) fn region(
        &'static self,
        control: ControlBlock,
        coverage: Coverage,
        origin: usize,
    ) -> Arc<WindowRegion> {
        Arc::new(WindowRegion {
            coverage,
            origin,
            control,
            pool: &self.pool,
            kernels: self.kernels,
        })
    }

    /// Adds a new window's regions.
    pub(super) fn add(&'static self, &LocalWindow { ids, control, memory, .. }: &LocalWindow) {
        let coverage = memory.map_or(Coverage::Attached, Coverage::Fixed);
        if let Some(memory) = memory {
            self.watch(ids, memory);
        }
        let start = memory.map_or(0, |memory| memory.address);
        self.engine.regions.set(ids.off_node, self.region(control, coverage, start));
        self.engine.regions.set(ids.on_node, self.region(control, coverage, 0));
        self.engine.regions.set(ids.control, Arc::new(control));
    }

    /// Removes the region of a memory handle. No peer on another node touches its memory afterwards.
    pub(super) fn remove_handle(&self, id: RegionId) {
        self.engine.regions.remove(id);
        if let Some(network) = self.engine.network() {
            network.revoke(id, 0..u64::MAX);
        }
    }

    /// Removes a window's regions and frees its memory, once no rank is using it.
    pub(super) fn remove(&self, local: &LocalWindow) {
        std::mem::take(&mut *lock(&local.handles))
            .into_iter()
            .for_each(|id| self.remove_handle(id));
        let RegionIds { off_node, on_node, control } = local.ids;
        if let Some(checker) = self.checker() {
            checker.windows.remove(off_node.0, None);
        }
        for id in [off_node, on_node, control] {
            self.engine.regions.remove(id);
        }
        if let Some(network) = self.engine.network() {
            // SAFETY: every rank has completed its transfers before the barrier that frees the
            // window.
            unsafe { network.forget_regions(off_node, [off_node].into_iter()) };
        }
        let AttachmentTable { segments, .. } = std::mem::take(&mut *lock(&local.attachments));
        local.blocks.iter().chain(&segments).for_each(|&block| _ = self.pool.free(block));
    }

    /// Spins, and serves the request slot meanwhile. A thread that is spinning anyway performs a
    /// peer's short transfer sooner than the peer's system call would.
    #[inline(never)]
    fn spin_at_request_slot(&self, ready: &mut dyn FnMut() -> bool) -> bool {
        let slot = self.request_slot.1;
        slot.pollers().fetch_add(1, Relaxed);
        let is_ready = self.engine.waiter().soon(|| {
            slot.serve(&self.engine.regions);
            ready()
        });
        slot.pollers().fetch_sub(1, Relaxed);
        is_ready
    }

    /// Starts serving the request slot, for peers on this node that cannot map some memory of this
    /// PE.
    pub(super) fn open_request_slot(&self) -> Result<()> {
        self.engine.waiter().set_active(Sources::REQUEST_SLOT, true);
        self.engine.runtime.agent.start_thread()
    }

    /// Lets others make progress, because the program seems to be polling.
    #[cold]
    pub(super) fn give_way(&self) {
        self.engine.waiter().poll(Sources::HOST);
        self.engine.waiter().give_way();
    }
}

/// A window waits as the engine does, but also serves the request slot and polls the host.
impl Wait for WindowRegistry {
    #[inline(always)]
    fn soon(&self, mut ready: impl FnMut() -> bool) -> bool {
        let waiter = self.engine.waiter();
        if ready() {
            true
        } else if waiter.is_active(Sources::REQUEST_SLOT) {
            self.spin_at_request_slot(&mut ready)
        } else {
            waiter.soon(&mut ready)
        }
    }

    /// The peer that this wait needs may itself be waiting for this process in an MPI call.
    #[inline(never)]
    fn eventually(&self, awaited: Awaited, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        let waiter = self.engine.waiter();
        waiter.eventually(awaited, &mut || ready() || waiter.poll(Sources::HOST) && ready())
    }

    fn notify_own(&self) {
        self.engine.waiter().notify_own();
    }

    fn notify_turn(&self, ticket: u32) {
        self.engine.waiter().notify_turn(ticket);
    }
}
