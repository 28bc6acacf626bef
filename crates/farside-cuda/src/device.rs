//! One PE's GPU: the memory that it can address, and what its kernels are given.

use crate::driver::{BusId, CudaContext, Device, IpcHandle, LAZY_PEER_ACCESS, cu};
use crate::graph::{CapturedOperations, MAX_CAPTURED};
use crate::location::{Locations, PeerBases};
use crate::pinning::Pinned;
use crate::region::DeviceRegion;
use crate::ring::{Ring, RingExecutor};
use crate::staging::CopySlot;
use crate::stream_queue::StreamQueues;
use crate::wait_kernel::WaitKernel;
use bytemuck::{Pod, Zeroable};
use farside_core::api::window::WindowRegistry;
use farside_core::api::{
    Awaited, Bytes, Engine, Error, Offset, Pe, Plan, PoolOffset, Queue, RegionId, RequestRing,
    Result, Route, Step, Stream, Wait, Write, page_size,
};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};

/// How many triggers a PE can make.
const MAX_TRIGGERS: usize = 65536;
/// The counters in device memory start with the ring's four, and then the copy slot's `claimed`.
const CLAIMED: usize = 32;
const TRIGGER_COUNTERS: usize = 128;
const EPOCHS: usize = TRIGGER_COUNTERS + 16 * MAX_TRIGGERS;
const COUNTERS_LEN: usize = EPOCHS + 8 * MAX_CAPTURED;

/// The library's pinned memory starts with the stream queues.
const RING: usize = StreamQueues::LEN;
const CAPTURED: usize = RING + Ring::LEN;
/// The word of `staging_turn`, and then the triggers' signals.
const WORDS: usize = CAPTURED + CapturedOperations::LEN;
/// This is a multiple of any page size.
const COPY_SLOT: usize = (WORDS + 8 * (1 + MAX_TRIGGERS)).next_multiple_of(64 << 10);

/// `shmemx_device` of `shmemx_cuda.cuh`.
#[repr(C)]
pub struct DeviceHandle {
    pe: i32,
    pes: i32,
    heap: usize,
    pinned: usize,
    device_heap: usize,
    device_heap_len: usize,
    peers: usize,
    counters: usize,
    ring: usize,
    copy_slot: usize,
    /// Zeros. Compiled programs depend on the struct's size, so future fields go here.
    reserved: [u64; 3],
}

/// `shmemx_trigger` of `shmemx_cuda.cuh`.
#[repr(C)]
pub struct Trigger {
    counters: usize,
    signal: usize,
    arrivals: u64,
    /// How many runs the plan had made when the trigger was created.
    base: u64,
    /// As in [`DeviceHandle`].
    reserved: [u64; 2],
}

/// What a PE publishes so that the node's other PEs can open its device heap.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DeviceInfo {
    handle: IpcHandle,
    bus_id: BusId,
    /// Where the device heap and the copy slot are in that PE's process, and where the slot is in the pool.
    device_heap: usize,
    slot: usize,
    slot_in_pool: usize,
}

/// A GPU whose memory is allocated, but which has not opened its peers' device heaps yet. The
/// memory stays allocated until the process ends, since peers and kernels may have its addresses.
pub struct UnconnectedDevice {
    device: Device,
    context: CudaContext,
    pinned_heaps: Pinned,
    locations: Locations,
    /// The library's pinned memory.
    host_memory: Bytes<'static, Write>,
    /// Device memory that holds the counters, followed by the table of [`PeerBases`].
    control: usize,
    wait_kernel: WaitKernel,
    pub info: DeviceInfo,
}

impl UnconnectedDevice {
    pub fn new(
        engine: &'static Engine,
        device: Device,
        pinned: usize,
        device_heap_len: usize,
    ) -> Result<Self> {
        let (context, locality) = (device.primary_context()?, engine.memory.locality());
        let current = context.enter()?;
        let (mut pinned_heaps, mut pinned_for_good) = (Pinned::new(context), Pinned::new(context));
        let mut peers: Box<[PeerBases]> =
            vec![PeerBases::default(); locality.world().size()].into();
        let (mut control, mut device_heap, mut handle) = (0, 0, IpcHandle::zeroed());
        // CUDA does not allocate this memory, because a reset of the device would then free it while the agent is polling it. It
        // comes from the pool, because the node's other PEs use the copy slot.
        let len = (COPY_SLOT + CopySlot::LEN).next_multiple_of(page_size());
        let (in_pool, host_memory) =
            WindowRegistry::of_process(engine)?.pool.allocate(len, page_size())?;
        host_memory.zero();
        let host_start = host_memory.start().expose_provenance();
        // SAFETY: each heap is mapped and has its pages, and every other range has just been
        // allocated.
        let slot = unsafe {
            for pe in (0..locality.node().size()).map(|index| locality.node().pe(index)) {
                let start =
                    engine.memory.span_at(Offset(0), pinned).on(pe).start().expose_provenance();
                pinned_heaps.add(&current, start..start + pinned)?;
                peers[pe.0].heap = start;
            }
            cu!(cuMemAlloc_v2(&mut control, COUNTERS_LEN + size_of_val(&*peers)))?;
            cu!(cuMemsetD8_v2(control, 0, COUNTERS_LEN))?;
            // The memset may still be running, and the library's own stream would not wait for it.
            cu!(cuCtxSynchronize())?;
            if device_heap_len > 0 {
                cu!(cuMemAlloc_v2(&mut device_heap, device_heap_len))?;
            }
            if device_heap_len > 0 && locality.node().size() > 1 {
                cu!(cuIpcGetMemHandle(&mut handle, device_heap))?;
            }
            pinned_for_good.add(&current, host_start..host_start + len)?;
            CopySlot::new(host_memory.part(COPY_SLOT, CopySlot::LEN), host_start + COPY_SLOT)
        };
        std::mem::forget(pinned_for_good);
        let wait_kernel = WaitKernel::load(&current, slot.address, control + CLAIMED)?;
        pinned_heaps.ends.sort_unstable();
        let locations = Locations {
            engine,
            pinned,
            device_heap: device_heap..device_heap + device_heap_len,
            peers,
            pinned_ends: std::mem::take(&mut pinned_heaps.ends),
            slots: [(engine.me(), (slot, device_heap))].into(),
        };
        if device_heap_len > 0 {
            let has_gpudirect = engine.config.allows_gpudirect
                && engine.network().is_some_and(|network| network.is_rdma())
                && device.has_gpudirect();
            let region = DeviceRegion::start(
                (context, &current),
                (slot, wait_kernel),
                locations.device_heap.clone(),
                has_gpudirect,
            )?;
            engine.regions.set(RegionId::DEVICE, region);
            // Peers may have keys for the device heap of an earlier set-up.
            if let Some(network) = engine.network() {
                network.revoke(RegionId::DEVICE, 0..u64::MAX);
            }
        }
        let info = DeviceInfo {
            handle,
            bus_id: device.bus_id()?,
            device_heap,
            slot: slot.address,
            slot_in_pool: in_pool.0 + COPY_SLOT,
        };
        Ok(Self {
            device,
            context,
            pinned_heaps,
            locations,
            host_memory,
            control,
            wait_kernel,
            info,
        })
    }

    /// Opens the device heaps of the node's PEs. A heap that cannot be opened is reached through its owner's copy slot.
    pub fn connect(self, info_of: impl Fn(Pe) -> DeviceInfo) -> Result<ReadyDevice> {
        let Self {
            device,
            context,
            pinned_heaps,
            mut locations,
            host_memory,
            control,
            wait_kernel,
            ..
        } = self;
        let engine = locations.engine;
        let has_device_heap = !locations.device_heap.is_empty();
        let _current = context.enter()?;
        let (node, pool) =
            (engine.memory.locality().node(), &WindowRegistry::of_process(engine)?.pool);
        for pe in (0..node.size()).map(|index| node.pe(index)).filter(|_| has_device_heap) {
            let DeviceInfo { handle, bus_id, mut device_heap, slot, slot_in_pool } = info_of(pe);
            // SAFETY: that PE has made a slot there.
            let slot =
                unsafe { CopySlot::new(pool.view(PoolOffset(slot_in_pool), CopySlot::LEN)?, slot) };
            locations.slots.insert(pe, (slot, device_heap));
            // SAFETY: the handle is of memory that is never freed.
            let mut open = || unsafe {
                cu!(cuIpcOpenMemHandle_v2(&mut device_heap, handle, LAZY_PEER_ACCESS))
            };
            if pe == engine.me() || open().is_ok() {
                let has_atomics = (pe == engine.me() || device.has_atomics_on(&bus_id)).into();
                locations.peers[pe.0] =
                    PeerBases { device_heap, has_atomics, ..locations.peers[pe.0] };
            }
        }
        let table: &[u8] = bytemuck::cast_slice(&locations.peers);
        // SAFETY: `control` was allocated with room for the table.
        unsafe {
            cu!(cuMemcpyHtoD_v2(control + COUNTERS_LEN, table.as_ptr(), table.len()))
                .and_then(|()| cu!(cuCtxSynchronize()))
        }?;
        let (proxy_stream, locations) = (engine.runtime.new_stream(), Arc::new(locations));
        // The region outlasts this set-up, since plans go on until every PE has finalized.
        if has_device_heap {
            engine.indirect.add(locations.clone());
        }
        let (staging_turn, triggers) = host_memory
            .part(WORDS, 8 * (1 + MAX_TRIGGERS))
            .words()
            .split_first()
            .expect("it has words");
        Ok(ReadyDevice {
            context,
            _pinned_heaps: pinned_heaps,
            locations,
            wait_kernel,
            stream_queues: StreamQueues::new(
                host_memory.part(0, StreamQueues::LEN),
                &engine.runtime.agent,
                &proxy_stream,
            ),
            captured: CapturedOperations::new(
                host_memory.part(CAPTURED, CapturedOperations::LEN),
                control + EPOCHS,
                proxy_stream.clone(),
            ),
            proxy_stream,
            ring: Ring::new(host_memory.part(RING, Ring::LEN)),
            ring_queue: OnceLock::new(),
            control,
            triggers: (triggers, 0.into()),
            staging_turn: (staging_turn, 0.into()),
            graph_staging_lock: Box::leak(Box::default()),
        })
    }
}

/// A GPU that is ready to communicate. Dropping it waits for the GPU's work, and completes the
/// operations that the work issued.
pub struct ReadyDevice {
    pub context: CudaContext,
    _pinned_heaps: Pinned,
    pub locations: Arc<Locations>,
    pub wait_kernel: WaitKernel,
    pub stream_queues: StreamQueues,
    pub captured: CapturedOperations,
    /// The engine's stream on which the agent does the requests of CUDA streams and kernels, if the
    /// job needs streams.
    pub proxy_stream: Option<Stream>,
    ring: Ring,
    /// Started by the first call of [`Self::handle`], since no kernel can use the ring before that.
    ring_queue: OnceLock<Arc<Queue<RingExecutor>>>,
    control: usize,
    /// The triggers' signals, and how many triggers have been made.
    triggers: (&'static [AtomicU64], AtomicUsize),
    /// A ticket lock on the staging buffer of collective calls: how many calls have finished with
    /// the buffer, and how many have asked for it.
    pub staging_turn: (&'static AtomicU64, Mutex<u64>),
    /// Whether a replay of a graph is using the staging buffer for captured calls.
    pub graph_staging_lock: &'static AtomicBool,
}

impl ReadyDevice {
    /// The ring, if kernels may have used it.
    pub fn ring(&self) -> Option<Ring> {
        self.ring_queue.get().map(|_| self.ring)
    }

    /// Waits until the agent has served the requests that kernels have submitted so far.
    pub fn drain_ring(&self) -> Result<()> {
        let goal = self.ring.drain_goal();
        self.locations
            .engine
            .waiter()
            .until(Awaited::Anyone, || self.ring.served.load(Acquire) >= goal)
    }

    pub fn handle(&self) -> DeviceHandle {
        let Locations { engine, pinned, ref device_heap, ref peers, ref slots, .. } =
            *self.locations;
        self.ring_queue.get_or_init(|| {
            let executor = RingExecutor {
                ring: self.ring,
                locations: self.locations.clone(),
                proxy_stream: self.proxy_stream.clone(),
            };
            let queue = Queue::new(&engine.runtime.agent, executor);
            queue.start(());
            queue
        });
        DeviceHandle {
            reserved: [0; _],
            pe: engine.me().0 as i32,
            pes: peers.len() as i32,
            heap: engine.memory.heap().start(),
            pinned,
            device_heap: device_heap.start,
            device_heap_len: device_heap.len(),
            peers: self.control + COUNTERS_LEN,
            counters: self.control,
            ring: self.ring.address(),
            copy_slot: slots[&engine.me()].0.address,
        }
    }

    pub fn trigger(&self, plan: &mut Plan, arrivals: u64) -> Result<Trigger> {
        if arrivals == 0 {
            return Err(Error::Gpu("a trigger needs at least one arrival".into()));
        }
        let base = plan.runs_made()?;
        let index = self.triggers.1.fetch_add(1, Relaxed);
        let word = self
            .triggers
            .0
            .get(index..=index)
            .ok_or_else(|| Error::Gpu(format!("a PE can make {MAX_TRIGGERS} triggers")))?;
        plan.add(Step::Wait { signal: Bytes::of_atomics(word), threshold: 1, stride: 1 })?;
        Ok(Trigger {
            counters: self.control + TRIGGER_COUNTERS + 16 * index,
            signal: word.as_ptr().expose_provenance(),
            arrivals,
            base,
            reserved: [0; _],
        })
    }
}

impl Drop for ReadyDevice {
    fn drop(&mut self) {
        // Synchronising fails if a kernel has failed or the process is exiting. In both cases
        // nothing is running on the GPU any more.
        // SAFETY: the call takes no argument.
        let _ = self.context.enter().and_then(|_current| unsafe { cu!(cuCtxSynchronize()) });
        let _ = self.drain_ring();
        if let Some(queue) = self.ring_queue.get() {
            queue.cancel();
        }
        self.stream_queues.cancel();
        self.captured.cancel();
        Route(self.proxy_stream.as_ref()).quiet();
    }
}
