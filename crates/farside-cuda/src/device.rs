//! One PE's GPU: the memory that it can address, and what its kernels are given.

use crate::driver::{
    BusId, CudaContext, Device, IpcHandle, LAZY_PEER_ACCESS, PORTABLE_AND_MAPPED, cu,
};
use crate::location::{Locations, PeerBases};

use crate::ring::{Ring, RingExecutor};
use crate::staging::Staging;
use crate::stream_queue::StreamQueues;
use bytemuck::{Pod, Zeroable};
use farside_core::api::{
    Awaited, Bytes, Engine, Error, Offset, Pe, Plan, Queue, RegionId, RequestRing, Result, Route,
    Step, Stream, VectorOp, Wait, Write, page_size,
};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};

/// How many triggers a PE can make.
const MAX_TRIGGERS: usize = 65536;
/// The bytes of device memory that hold the ring's counters, followed by the triggers' counters.
const COUNTERS_LEN: usize = 128 + 16 * MAX_TRIGGERS;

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
    /// Zeros. Compiled programs depend on the struct's size, so future fields go here.
    reserved: [u64; 4],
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
pub struct DeviceInfo(IpcHandle, BusId);

/// The start addresses of the pinned heaps. Dropping this unpins them.
struct PinnedHeaps(CudaContext, Vec<usize>);

impl Drop for PinnedHeaps {
    fn drop(&mut self) {
        if let Ok(_current) = self.0.enter() {
            for &start in &self.1 {
                // SAFETY: the range at this address was registered.
                let _ = unsafe { cu!(cuMemHostUnregister(start)) };
            }
        }
    }
}

/// A GPU whose memory is allocated, but which has not opened its peers' device heaps yet. The
/// memory stays allocated until the process ends, since peers and kernels may have its addresses.
pub struct UnconnectedDevice {
    device: Device,
    pinned_heaps: PinnedHeaps,
    locations: Locations,
    /// Pinned memory that holds, in order: the stream queues, the ring, the word of `staging_turn`,
    /// the triggers' signals, and the buffer of [`Staging`].
    host_memory: Bytes<'static, Write>,
    /// Device memory that holds the counters, followed by the table of [`PeerBases`].
    control: usize,
    pub info: DeviceInfo,
}

impl UnconnectedDevice {
    const HOST_MEMORY_LEN: usize =
        StreamQueues::LEN + Ring::LEN + 8 * (MAX_TRIGGERS + 1) + VectorOp::MAX_BYTES;

    pub fn new(
        engine: &'static Engine,
        device: Device,
        pinned: usize,
        device_heap_len: usize,
    ) -> Result<Self> {
        let mut pinned_heaps = PinnedHeaps(device.primary_context()?, Vec::new());
        let locality = engine.memory.locality();
        let _current = pinned_heaps.0.enter()?;
        let mut info = DeviceInfo(Zeroable::zeroed(), device.bus_id()?);
        let mut peers: Box<[PeerBases]> =
            vec![PeerBases::default(); locality.world().size()].into();
        let (mut control, mut device_heap) = (0, 0);
        // CUDA does not allocate this memory, because a reset of the device would then free it
        // while the agent is polling it.
        let pages = vec![0u8; Self::HOST_MEMORY_LEN + 2 * page_size()].leak();
        let host_memory = Bytes::of_mut(pages);
        let host_memory = host_memory.part(
            host_memory.start().align_offset(page_size()),
            Self::HOST_MEMORY_LEN.next_multiple_of(page_size()),
        );
        // SAFETY: each heap is mapped and has its pages, and every other range has just been
        // allocated.
        unsafe {
            for pe in (0..locality.node().size()).map(|index| locality.node().pe(index)) {
                let start =
                    engine.memory.span_at(Offset(0), pinned).on(pe).start().expose_provenance();
                cu!(cuMemHostRegister_v2(start, pinned, PORTABLE_AND_MAPPED))?;
                pinned_heaps.1.push(start);
                peers[pe.0].heap = start;
            }
            cu!(cuMemAlloc_v2(&mut control, COUNTERS_LEN + size_of_val(&*peers)))?;
            cu!(cuMemsetD8_v2(control, 0, COUNTERS_LEN))?;
            if device_heap_len > 0 {
                cu!(cuMemAlloc_v2(&mut device_heap, device_heap_len))?;
            }
            if device_heap_len > 0 && locality.node().size() > 1 {
                cu!(cuIpcGetMemHandle(&mut info.0, device_heap))?;
            }
            cu!(cuMemHostRegister_v2(
                host_memory.start().expose_provenance(),
                host_memory.len(),
                PORTABLE_AND_MAPPED
            ))?;
        }
        let locations = Locations {
            engine,
            pinned,
            device_heap: device_heap..device_heap + device_heap_len,
            peers,
        };
        if engine.network().is_some() && device_heap_len > 0 {
            let staging = Staging::new(
                device.new_context()?,
                host_memory.part(Self::HOST_MEMORY_LEN - VectorOp::MAX_BYTES, VectorOp::MAX_BYTES),
                locations.device_heap.clone(),
            )?;
            engine.regions.set(RegionId::DEVICE, Arc::new(staging));
        }
        Ok(Self { device, pinned_heaps, locations, host_memory, control, info })
    }

    /// Opens the device heaps of the node's PEs. A heap that cannot be opened causes an error only
    /// when it is used.
    pub fn connect(self, info_of: impl Fn(Pe) -> DeviceInfo) -> Result<ReadyDevice> {
        let Self { device, pinned_heaps, mut locations, host_memory, control, .. } = self;
        let engine = locations.engine;
        let has_device_heap = !locations.device_heap.is_empty();
        let _current = pinned_heaps.0.enter()?;
        let node = engine.memory.locality().node();
        for pe in (0..node.size()).map(|index| node.pe(index)).filter(|_| has_device_heap) {
            let DeviceInfo(handle, bus_id) = info_of(pe);
            let mut device_heap = locations.device_heap.start;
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
        let proxy_stream = engine.runtime.new_stream();
        let (staging_turn, triggers) = host_memory
            .part(StreamQueues::LEN + Ring::LEN, 8 * (MAX_TRIGGERS + 1))
            .words()
            .split_first()
            .expect("it has words");
        Ok(ReadyDevice {
            context: pinned_heaps.0,
            _pinned_heaps: pinned_heaps,
            locations: locations.into(),
            stream_queues: StreamQueues::new(
                host_memory.part(0, StreamQueues::LEN),
                &engine.runtime.agent,
                &proxy_stream,
            ),
            proxy_stream,
            ring: Ring::new(host_memory.part(StreamQueues::LEN, Ring::LEN)),
            ring_queue: OnceLock::new(),
            control,
            triggers: (triggers, 0.into()),
            staging_turn: (staging_turn, 0.into()),
        })
    }
}

/// A GPU that is ready to communicate. Dropping it waits for the GPU's work, and completes the
/// operations that the work issued.
pub struct ReadyDevice {
    pub context: CudaContext,
    _pinned_heaps: PinnedHeaps,
    pub locations: Arc<Locations>,
    pub stream_queues: StreamQueues,
    /// The engine's stream on which the agent does the requests of CUDA streams and kernels, if the
    /// job needs streams.
    proxy_stream: Option<Stream>,
    ring: Ring,
    /// Started by the first call of [`Self::handle`], since no kernel can use the ring before that.
    ring_queue: OnceLock<Arc<Queue<RingExecutor>>>,
    control: usize,
    /// The triggers' signals, and how many triggers have been made.
    triggers: (&'static [AtomicU64], AtomicUsize),
    /// A ticket lock on the staging buffer of collective calls: how many calls have finished with
    /// the buffer, and how many have asked for it.
    pub staging_turn: (&'static AtomicU64, Mutex<u64>),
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
        let Locations { engine, pinned, ref device_heap, ref peers } = *self.locations;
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
            counters: self.control + 128 + 16 * index,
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
        Route(self.proxy_stream.as_ref()).quiet();
    }
}
