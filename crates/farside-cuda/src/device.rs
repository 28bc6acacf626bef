//! One PE's GPU: the memory that it can address, and what its kernels are given.

use crate::driver::{
    BusId, CudaContext, Device, IpcHandle, LAZY_PEER_ACCESS, PORTABLE_AND_MAPPED, cu,
};
use crate::location::{Locations, PeerBases};

use crate::ring::{Drain, Ring};
use crate::staging::Staging;
use crate::stream_queue::StreamQueues;
use bytemuck::{Pod, Zeroable};
use farside_core::api::{
    Awaited, Bytes, Engine, Error, Offset, Pe, Plan, Queue, RegionId, RequestRing, Result, Route,
    Step, Stream, VectorOp, Wait, Write, page_size,
};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock};

/// The triggers that a PE can make.
const TRIGGERS: usize = 65536;
/// The bytes of device memory that hold the ring's counters, and then those of the triggers.
const COUNTERS: usize = 128 + 16 * TRIGGERS;

/// `shmemx_device` of `shmemx_cuda.cuh`.
#[repr(C)]
pub struct DeviceHandle {
    pe: i32,
    pes: i32,
    heap: usize,
    pinned: usize,
    arena: usize,
    arena_len: usize,
    peers: usize,
    counters: usize,
    ring: usize,
    /// Zeros. Programs have room for this size, so later fields go here.
    reserved: [u64; 4],
}

/// `shmemx_trigger` of `shmemx_cuda.cuh`.
#[repr(C)]
pub struct Trigger {
    counters: usize,
    signal: usize,
    arrivals: u64,
    /// The runs that the plan had made before.
    base: u64,
    /// As in [`DeviceHandle`].
    reserved: [u64; 2],
}

/// What a PE tells its node.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Offer(IpcHandle, BusId);

/// Heaps that are pinned, for as long as it lives.
struct Pins(CudaContext, Vec<usize>);

impl Drop for Pins {
    fn drop(&mut self) {
        if let Ok(_current) = self.0.enter() {
            // SAFETY: each was registered.
            self.1.iter().for_each(|&start| _ = unsafe { cu!(cuMemHostUnregister(start)) });
        }
    }
}

/// A GPU that has its memory, and has not met its peers. What it has allocated stays until the process ends,
/// since peers and kernels may have those addresses.
pub struct Newcomer {
    device: Device,
    pins: Pins,
    locations: Locations,
    /// Pinned memory for the lanes, the ring, the words and the porter.
    mailbox: Bytes<'static, Write>,
    /// Device memory for the counters, and then the peers.
    control: usize,
    pub offer: Offer,
}

impl Newcomer {
    const MAILBOX: usize = StreamQueues::LEN + Ring::LEN + 8 * (TRIGGERS + 1) + VectorOp::MAX_BYTES;

    pub fn new(
        engine: &'static Engine,
        device: Device,
        pinned: usize,
        arena_len: usize,
    ) -> Result<Self> {
        let (mut pins, locality) =
            (Pins(device.primary_context()?, Vec::new()), engine.memory.locality());
        let (_current, mut offer) = (pins.0.enter()?, Offer(Zeroable::zeroed(), device.bus_id()?));
        let mut peers: Box<[PeerBases]> =
            vec![PeerBases::default(); locality.world().size()].into();
        let (mut control, mut arena) = (0, 0);
        // It is not CUDA's, which a reset of the device would free while the agent looks at it.
        let pages = vec![0u8; Self::MAILBOX + 2 * page_size()].leak();
        let mailbox = Bytes::of_mut(pages);
        let mailbox = mailbox.part(
            mailbox.start().align_offset(page_size()),
            Self::MAILBOX.next_multiple_of(page_size()),
        );
        // SAFETY: each heap is mapped and has its pages, and each other range has just been allocated.
        unsafe {
            for pe in (0..locality.node().size()).map(|index| locality.node().pe(index)) {
                let start =
                    engine.memory.span_at(Offset(0), pinned).on(pe).start().expose_provenance();
                cu!(cuMemHostRegister_v2(start, pinned, PORTABLE_AND_MAPPED))?;
                pins.1.push(start);
                peers[pe.0].heap = start;
            }
            cu!(cuMemAlloc_v2(&mut control, COUNTERS + size_of_val(&*peers)))?;
            cu!(cuMemsetD8_v2(control, 0, COUNTERS))?;
            if arena_len > 0 {
                cu!(cuMemAlloc_v2(&mut arena, arena_len))?;
            }
            if arena_len > 0 && locality.node().size() > 1 {
                cu!(cuIpcGetMemHandle(&mut offer.0, arena))?;
            }
            cu!(cuMemHostRegister_v2(
                mailbox.start().expose_provenance(),
                mailbox.len(),
                PORTABLE_AND_MAPPED
            ))?;
        }
        let locations = Locations { engine, pinned, arena: arena..arena + arena_len, peers };
        if engine.network().is_some() && arena_len > 0 {
            let staging = Staging::new(
                device.new_context()?,
                mailbox.part(Self::MAILBOX - VectorOp::MAX_BYTES, VectorOp::MAX_BYTES),
                locations.arena.clone(),
            )?;
            engine.regions.set(RegionId::DEVICE, Arc::new(staging));
        }
        Ok(Self { device, pins, locations, mailbox, control, offer })
    }

    /// Opens the device heaps of the node. One that cannot be opened is an error only when it is used.
    pub fn meet(self, offer_of: impl Fn(Pe) -> Offer) -> Result<ReadyDevice> {
        let Self { device, pins, mut locations, mailbox, control, .. } = self;
        let (engine, has_arena, _current) =
            (locations.engine, !locations.arena.is_empty(), pins.0.enter()?);
        let node = engine.memory.locality().node();
        for pe in (0..node.size()).map(|index| node.pe(index)).filter(|_| has_arena) {
            let (Offer(handle, bus_id), mut arena) = (offer_of(pe), locations.arena.start);
            // SAFETY: the handle is of memory that is never freed.
            let mut open =
                || unsafe { cu!(cuIpcOpenMemHandle_v2(&mut arena, handle, LAZY_PEER_ACCESS)) };
            if pe == engine.me() || open().is_ok() {
                let has_atomics = (pe == engine.me() || device.has_atomics_on(&bus_id)).into();
                locations.peers[pe.0] = PeerBases { arena, has_atomics, ..locations.peers[pe.0] };
            }
        }
        let table: &[u8] = bytemuck::cast_slice(&locations.peers);
        // SAFETY: there is room for it.
        unsafe {
            cu!(cuMemcpyHtoD_v2(control + COUNTERS, table.as_ptr(), table.len()))
                .and_then(|()| cu!(cuCtxSynchronize()))
        }?;
        let proxy = engine.runtime.new_stream();
        let (stage_turn, triggers) = mailbox
            .part(StreamQueues::LEN + Ring::LEN, 8 * (TRIGGERS + 1))
            .words()
            .split_first()
            .expect("it has words");
        Ok(ReadyDevice {
            context: pins.0,
            _pins: pins,
            locations: locations.into(),
            stream_queues: StreamQueues::new(
                mailbox.part(0, StreamQueues::LEN),
                &engine.runtime.agent,
                &proxy,
            ),
            proxy,
            ring: Ring::new(mailbox.part(StreamQueues::LEN, Ring::LEN)),
            drain: OnceLock::new(),
            control,
            triggers: (triggers, 0.into()),
            stage_turn: (stage_turn, 0.into()),
        })
    }
}

/// A GPU that is ready. Dropping it waits for its work, and completes that.
pub struct ReadyDevice {
    pub context: CudaContext,
    _pins: Pins,
    pub locations: Arc<Locations>,
    pub stream_queues: StreamQueues,
    /// The engine's stream on which the agent does what CUDA streams and kernels ask, if the job needs streams.
    proxy: Option<Stream>,
    ring: Ring,
    /// The agent watches the ring only once a kernel could use it.
    drain: OnceLock<Arc<Queue<Drain>>>,
    control: usize,
    /// Their signals, and how many have been made.
    triggers: (&'static [AtomicU64], AtomicUsize),
    /// The collective calls that are through with the stage, and those that have asked for it.
    pub stage_turn: (&'static AtomicU64, Mutex<u64>),
}

impl ReadyDevice {
    /// The ring, if kernels may have used it.
    pub fn ring(&self) -> Option<Ring> {
        self.drain.get().map(|_| self.ring)
    }

    /// Waits until the agent has done what kernels have asked so far.
    pub fn settle(&self) -> Result<()> {
        let asked = self.ring.drain_goal();
        self.locations
            .engine
            .waiter()
            .until(Awaited::Anyone, || self.ring.done.load(Acquire) >= asked)
    }

    pub fn handle(&self) -> DeviceHandle {
        let Locations { engine, pinned, ref arena, ref peers } = *self.locations;
        self.drain.get_or_init(|| {
            let drain = Drain {
                ring: self.ring,
                locations: self.locations.clone(),
                proxy: self.proxy.clone(),
            };
            let queue = Queue::new(&engine.runtime.agent, drain);
            queue.start(());
            queue
        });
        DeviceHandle {
            reserved: [0; _],
            pe: engine.me().0 as i32,
            pes: peers.len() as i32,
            heap: engine.memory.heap().start(),
            pinned,
            arena: arena.start,
            arena_len: arena.len(),
            peers: self.control + COUNTERS,
            counters: self.control,
            ring: self.ring.address(),
        }
    }

    pub fn trigger(&self, plan: &mut Plan, arrivals: u64) -> Result<Trigger> {
        if arrivals == 0 {
            return Err(Error::Gpu("a trigger needs at least one arrival".into()));
        }
        let (base, index) = (plan.runs_made()?, self.triggers.1.fetch_add(1, Relaxed));
        let word = self
            .triggers
            .0
            .get(index..=index)
            .ok_or_else(|| Error::Gpu(format!("a PE can make {TRIGGERS} triggers")))?;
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
        // It fails if a kernel has, or if the process is exiting. Nothing is running then either.
        // SAFETY: it takes no argument.
        let _ = self.context.enter().and_then(|_current| unsafe { cu!(cuCtxSynchronize()) });
        let _ = self.settle();
        self.drain.get().into_iter().for_each(|drain| drain.cancel());
        self.stream_queues.cancel();
        Route(self.proxy.as_ref()).quiet();
    }
}
