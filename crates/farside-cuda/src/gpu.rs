//! The collective calls that set up the GPUs and manage the device heap.

use crate::device::{DeviceHandle, DeviceInfo, ReadyDevice, Trigger, UnconnectedDevice};
use crate::driver::{Device, loads_lazily};
use farside_core::api::{
    Allocator, Bytes, Engine, Error, Kind, Pe, Plan, Purpose, Read, Result, Span, Tag, Write, lock,
    say,
};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// At least this many bytes of each symmetric heap are pinned.
const MIN_PINNED: usize = 16 << 20;
/// The size of each half of a staging buffer. Collective calls on device memory send their data
/// through one half, and receive through the other. Captured calls have a second staging buffer.
pub const STAGING_LEN: usize = 1 << 20;

static IS_STARTED: AtomicBool = AtomicBool::new(false);

/// One PE's state for GPU communication. Dropping it waits for this PE's GPU, but not for any peer.
pub struct Gpu {
    engine: &'static Engine,
    /// `None` on a PE that has no GPU.
    device: Option<ReadyDevice>,
    /// The two staging buffers of collective calls, which are one block of the symmetric heap.
    pub(crate) staging_buffer: Span<'static, Write>,
    allocator: Mutex<Allocator>,
    device_heap_len: usize,
}

fn tag(which: usize) -> Tag {
    Tag::new(Kind::Init, 0x100 + which)
}

/// Returns this PE's result, `mine`, or an error if another PE has failed. It is collective.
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
    /// Sets up GPU communication. All PEs call it together, each with the ordinal of its GPU if it
    /// has one. They all succeed or all fail.
    ///
    /// It pins the first `heap_bytes` of the symmetric heap, and everything allocated so far. If
    /// every PE has a GPU, each gets a device heap of `device_bytes`. If the PEs give different
    /// sizes, the largest is used.
    pub fn start(
        engine: &'static Engine,
        ordinal: Option<i32>,
        heap_bytes: usize,
        device_bytes: usize,
    ) -> Result<Self> {
        let device = if IS_STARTED.load(Relaxed) {
            Err(Error::Gpu("this PE has set its GPU up already".into()))
        } else if engine.config.check.is_some() {
            Err(Error::Gpu("--check cannot see what a GPU does; run without it".into()))
        } else {
            ordinal.map(Device::suitable).transpose()
        };
        let device = agree(engine, device)?;
        if device.is_some() && engine.me() == Pe(0) && loads_lazily() {
            say(format_args!(
                "farside: a kernel's first launch may wait for good behind communication; set CUDA_MODULE_LOADING=EAGER"
            ));
        }
        let [heap_bytes, device_bytes, some_pe_lacks_gpu] = engine.world.combine(
            tag(1),
            [heap_bytes, device_bytes, device.is_none().into()].map(|value| value as u64),
            |a, b| std::array::from_fn(|index| a[index].max(b[index])),
        )?;
        let device_heap_len = if some_pe_lacks_gpu == 1 { 0 } else { device_bytes as usize };
        let address = engine.heap().allocate(4 * STAGING_LEN, 4096, Purpose::Bytes)?;
        IS_STARTED.store(true, Relaxed);
        let staging_buffer = engine.memory.span("the staging buffer", address, 4 * STAGING_LEN)?;
        let mut gpu = Self {
            engine,
            device: None,
            staging_buffer,
            allocator: Allocator::new(0).into(),
            device_heap_len,
        };

        let pinned = engine.heap().pin(MIN_PINNED.max(heap_bytes as usize))?;
        let unconnected = device
            .map(|device| UnconnectedDevice::new(engine, device, pinned, device_heap_len))
            .transpose();
        // Each PE publishes its `DeviceInfo` at the start of its staging buffer.
        let published = staging_buffer.part(0, size_of::<DeviceInfo>());
        if let Ok(Some(unconnected)) = &unconnected {
            published.local().copy_from(Bytes::of(&[unconnected.info]));
        }
        let info_of = |pe| {
            let mut info = [bytemuck::Zeroable::zeroed()];
            Bytes::of_mut(&mut info).copy_from(published.on(pe));
            info[0]
        };
        let device =
            agree(engine, unconnected)?.map(|unconnected| unconnected.connect(info_of)).transpose();
        gpu.device = agree(engine, device)?;
        gpu.allocator = Allocator::new(device_heap_len).into();
        Ok(gpu)
    }

    pub(crate) fn device(&self) -> Result<&ReadyDevice> {
        self.device.as_ref().ok_or_else(|| Error::Gpu("this PE has joined without a GPU".into()))
    }

    /// Fails unless all PEs make the same call with the same `value`.
    fn check_same(&self, which: usize, value: usize, what: &str) -> Result<()> {
        let [least, most] = self.engine.world.extremes(tag(which), value)?;
        (least == most).then_some(()).ok_or_else(|| {
            Error::Gpu(format!(
                "the PEs give {what} from {least} to {most}; all must give the same"
            ))
        })
    }

    /// Allocates from the device heap. All PEs call it together.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut allocator = lock(&self.allocator);
        self.check_same(2, bytes, "sizes")?;
        let reason = || match self.device_heap_len {
            0 => "there is no device heap: none was asked for, or some PE has no GPU".into(),
            len => format!("the device heap was set up with {len} bytes"),
        };
        let block = allocator
            .find(bytes.max(1), ALIGN)
            .ok_or_else(|| Error::OutOfMemory { bytes, reason: reason() })?;
        allocator.take(block.clone());
        Ok(self.device()?.locations.device_heap.start + block.start)
    }

    /// Frees a block of the device heap. All PEs call it together, once their GPUs have finished
    /// with the block.
    pub fn free(&self, address: usize) -> Result<()> {
        let mut allocator = lock(&self.allocator);
        let offset = address.wrapping_sub(self.device()?.locations.device_heap.start);
        self.device()?.drain_ring()?;
        self.engine.world.quiet_all();
        self.check_same(3, offset, "offsets")?;
        let block = allocator.block(offset).ok_or_else(|| {
            Error::Gpu(format!("{address:#x} is not the start of a live block of the device heap"))
        })?;
        allocator.give_back(block);
        Ok(())
    }

    /// The address by which this PE's GPU reaches a symmetric byte on `pe`, if it can reach it.
    pub fn pointer(&self, address: usize, pe: isize) -> Option<usize> {
        let locations = &self.device.as_ref()?.locations;
        locations.symmetric::<Read>("", address, 1, locations.pe(pe).ok()?).ok()?.on_gpu()
    }

    /// What a kernel needs in order to communicate. The agent serves kernels from now on.
    pub fn handle(&self) -> Result<DeviceHandle> {
        self.device().map(ReadyDevice::handle)
    }

    /// Makes a trigger, and appends a step to `plan` that waits, in each run, for that many
    /// `arrivals` at the trigger.
    pub fn trigger(&self, plan: &mut Plan, arrivals: u64) -> Result<Trigger> {
        self.device()?.trigger(plan, arrivals)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.device = None;
        self.engine.released.insert(self.staging_buffer.local().start().addr());
        IS_STARTED.store(false, Relaxed);
    }
}

/// The alignment of the device heap's blocks, which is the same as `cudaMalloc`'s.
pub const ALIGN: usize = 256;
