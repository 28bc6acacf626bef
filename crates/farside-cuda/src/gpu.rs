//! What all PEs do together: starting, and the device heap.

use crate::device::{DeviceHandle, Newcomer, Offer, ReadyDevice, Trigger};
use crate::driver::{Device, loads_lazily};
use farside_core::api::{
    Allocator, Bytes, Engine, Error, Kind, Pe, Plan, Purpose, Read, Result, Span, Tag, Write, lock,
    say,
};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The least of each heap that is pinned.
const PINNED: usize = 16 << 20;
/// The bytes through which collective calls take device memory, in each direction.
pub const STAGE: usize = 1 << 20;

static IS_STARTED: AtomicBool = AtomicBool::new(false);

/// One PE's side of the job's GPUs. Dropping it waits for its GPU's work, and for no peer.
pub struct Gpu {
    engine: &'static Engine,
    /// `None` on a PE that has no GPU.
    device: Option<ReadyDevice>,
    /// A block of the symmetric heap.
    pub(crate) stage: Span<'static, Write>,
    allocator: Mutex<Allocator>,
    arena_len: usize,
}

fn tag(which: usize) -> Tag {
    Tag::new(Kind::Init, 0x100 + which)
}

/// Gives `mine`, unless some PE has failed.
fn agree<T>(engine: &Engine, mine: Result<T>) -> Result<T> {
    let [first, _] =
        engine.world.extremes(tag(0), if mine.is_ok() { usize::MAX } else { engine.me().0 })?;
    mine.and_then(|mine| {
        (first == usize::MAX)
            .then_some(mine)
            .ok_or_else(|| Error::Gpu(format!("{} could not set its GPU up", Pe(first))))
    })
}

impl Gpu {
    /// All PEs call it together, each with the number of its GPU if it has one. They all succeed or all fail.
    ///
    /// It pins the first `heap_bytes` of the heap, and all that has been allocated. If every PE has a GPU, each
    /// gets a device heap of `device_bytes`. Of each figure, the PEs' greatest counts.
    pub fn start(
        engine: &'static Engine,
        ordinal: Option<i32>,
        heap_bytes: usize,
        device_bytes: usize,
    ) -> Result<Self> {
        let device = match () {
            () if IS_STARTED.load(Relaxed) => {
                Err(Error::Gpu("this PE has set its GPU up already".into()))
            }
            () if engine.config.check => {
                Err(Error::Gpu("--check cannot see what a GPU does; run without it".into()))
            }
            () => ordinal.map(Device::suitable).transpose(),
        };
        let device = agree(engine, device)?;
        if device.is_some() && engine.me() == Pe(0) && loads_lazily() {
            say(format_args!(
                "farside: a kernel's first launch may wait for good behind communication; set CUDA_MODULE_LOADING=EAGER"
            ));
        }
        let [heap_bytes, device_bytes, lacks_one] = engine.world.combine(
            tag(1),
            [heap_bytes, device_bytes, device.is_none().into()].map(|figure| figure as u64),
            |a, b| std::array::from_fn(|index| a[index].max(b[index])),
        )?;
        let arena_len = if lacks_one == 1 { 0 } else { device_bytes as usize };
        let address = engine.heap().allocate(2 * STAGE, 4096, Purpose::Bytes)?;
        IS_STARTED.store(true, Relaxed);
        let stage = engine.memory.span("the stage", address, 2 * STAGE)?;
        let mut gpu =
            Self { engine, device: None, stage, allocator: Allocator::new(0).into(), arena_len };

        let pinned = engine.heap().pin(PINNED.max(heap_bytes as usize))?;
        let newcomer =
            device.map(|device| Newcomer::new(engine, device, pinned, arena_len)).transpose();
        let note = stage.part(0, size_of::<Offer>());
        newcomer
            .iter()
            .flatten()
            .for_each(|newcomer| note.local().copy_from(Bytes::of(&[newcomer.offer])));
        let offer_of = |pe| {
            let mut offer = [bytemuck::Zeroable::zeroed()];
            Bytes::of_mut(&mut offer).copy_from(note.on(pe));
            offer[0]
        };
        let device = agree(engine, newcomer)?.map(|newcomer| newcomer.meet(offer_of)).transpose();
        (gpu.device, gpu.allocator) = (agree(engine, device)?, Allocator::new(arena_len).into());
        Ok(gpu)
    }

    pub(crate) fn device(&self) -> Result<&ReadyDevice> {
        self.device.as_ref().ok_or_else(|| Error::Gpu("this PE has joined without a GPU".into()))
    }

    /// Fails unless all PEs make the same call.
    fn compare(&self, which: usize, figure: usize, what: &str) -> Result<()> {
        let [least, most] = self.engine.world.extremes(tag(which), figure)?;
        (least == most).then_some(()).ok_or_else(|| {
            Error::Gpu(format!(
                "the PEs give {what} from {least} to {most}; all must give the same"
            ))
        })
    }

    /// Allocates from the device heap. All PEs call it together.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut allocator = lock(&self.allocator);
        self.compare(2, bytes, "sizes")?;
        let reason = || match self.arena_len {
            0 => "there is no device heap: none was asked for, or some PE has no GPU".into(),
            len => format!("the device heap was set up with {len} bytes"),
        };
        let block = allocator
            .find(bytes.max(1), ALIGN)
            .ok_or_else(|| Error::OutOfMemory { bytes, reason: reason() })?;
        allocator.take(block.clone());
        Ok(self.device()?.locations.arena.start + block.start)
    }

    /// Frees such a block. All PEs call it together, once their GPUs are through with it.
    pub fn free(&self, address: usize) -> Result<()> {
        let (mut allocator, offset) =
            (lock(&self.allocator), address.wrapping_sub(self.device()?.locations.arena.start));
        self.device()?.settle()?;
        self.engine.world.quiet_all();
        self.compare(3, offset, "offsets")?;
        let block = allocator.block(offset).ok_or_else(|| {
            Error::Gpu(format!("{address:#x} is not the start of a live block of the device heap"))
        })?;
        allocator.give_back(block);
        Ok(())
    }

    /// The address by which this PE's GPU reaches a symmetric byte on `pe`, if it does.
    pub fn pointer(&self, address: usize, pe: isize) -> Option<usize> {
        let locations = &self.device.as_ref()?.locations;
        locations.symmetric::<Read>("", address, 1, locations.pe(pe).ok()?).ok()?.on_gpu()
    }

    /// What a kernel needs in order to communicate. The agent serves kernels from now on.
    pub fn handle(&self) -> Result<DeviceHandle> {
        self.device().map(ReadyDevice::handle)
    }

    /// Appends a step to `plan` that waits for so many arrivals at the trigger, in each run.
    pub fn trigger(&self, plan: &mut Plan, arrivals: u64) -> Result<Trigger> {
        self.device()?.trigger(plan, arrivals)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.device = None;
        self.engine.released.insert(self.stage.local().start().addr());
        IS_STARTED.store(false, Relaxed);
    }
}

/// What blocks of the device heap are aligned to, as those of `cudaMalloc` are.
pub const ALIGN: usize = 256;
