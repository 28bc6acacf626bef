//! Operations that happen when a CUDA stream reaches them. Enqueuing an operation never waits.

use crate::device::ReadyDevice;
use crate::driver::{AT_LEAST, ContextGuard, EQUAL, RawStream, cu};
use crate::gpu::Gpu;
use crate::location::Location;
use crate::steps;
use crate::stream_queue::{BOUNCE_LEN, StreamQueue};
use farside_core::api::{
    Comparison, Error, Pe, Read, Request, Result, Signal, Starter, Step, Write, aligned,
};
use std::sync::MutexGuard;

/// A CUDA stream, while one thread enqueues operations on it. PE numbers are those of the world.
///
/// The methods that take addresses are unsafe. A local buffer must stay valid until the CUDA stream
/// has passed the operation, and symmetric memory must stay valid until the operation is complete.
pub struct CudaStream<'a> {
    pub(crate) gpu: &'a Gpu,
    pub(crate) device: &'a ReadyDevice,
    pub(crate) raw: RawStream,
    current: ContextGuard,
}

impl Gpu {
    /// Prepares to enqueue operations on `raw`.
    ///
    /// # Safety
    /// `raw` is a CUDA stream of this PE's GPU, and outlives the result.
    pub unsafe fn stream(&self, raw: RawStream) -> Result<CudaStream<'_>> {
        let device = self.device()?;
        let current = device.context.enter()?;
        let mut is_capturing = 0;
        // SAFETY: the caller's promise.
        unsafe { cu!(cuStreamIsCapturing(raw, &mut is_capturing)) }?;
        if is_capturing != 0 {
            let advice =
                "end the capture first, or capture a kernel that communicates or fires a plan";
            return Err(Error::Gpu(format!(
                "the stream is capturing a graph, whose replays would not wait; {advice}"
            )));
        }
        Ok(CudaStream { gpu: self, device, raw, current })
    }
}

#[expect(clippy::missing_safety_doc, reason = "the type's comment has it")]
impl CudaStream<'_> {
    pub(crate) fn stream_queue(&self) -> Result<MutexGuard<'_, StreamQueue>> {
        let mut id = 0;
        // SAFETY: the CUDA stream is live.
        unsafe { cu!(cuStreamGetId(self.raw, &mut id)) }
            .and_then(|()| self.device.stream_queues.of(id))
    }

    /// Makes the CUDA stream wait at this point until the agent has taken `steps`.
    fn enqueue(&self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        // SAFETY: the stream queue is the one that serves this CUDA stream.
        unsafe { self.stream_queue()?.enqueue(self.raw, |_| steps.into_iter().collect()) }
    }

    /// Locates a buffer of this process, which may be in any kind of memory.
    fn local(&self, argument: &'static str, address: usize, len: usize) -> Result<Location> {
        let locations = &self.device.locations;
        let heap = locations.engine.memory.heap().own();
        if heap.contains(&address) || locations.device_heap.contains(&address) || len == 0 {
            locations.symmetric::<Read>(argument, address, len, locations.engine.me())
        } else if address == 0 {
            Err(Error::NullBuffer { argument, bytes: len })
        } else if len > isize::MAX as usize {
            Err(Error::NoBuffer { argument, address, bytes: len })
        } else if self.current.is_device_memory(address)? {
            Ok(Location::Device(address))
        } else {
            Ok(Location::Host { address, is_pinned: false })
        }
    }

    /// Copies between two locations, at least one of which is on this node, and then has the agent
    /// take the steps in `then`.
    ///
    /// The CUDA stream itself copies only to or from device memory, and only if the other side is
    /// device memory or pinned. With any other memory, CUDA would make the calling thread wait.
    pub(crate) unsafe fn copy(
        &self,
        to: Location,
        from: Location,
        len: usize,
        mut then: Vec<Step>,
    ) -> Result<()> {
        let locations = &self.device.locations;
        let is_device = |location| matches!(location, Location::Device(_));
        // SAFETY: the caller's promise, and a bounce buffer has room for a part.
        unsafe {
            let on_stream = |to: Location, from: Location, len| {
                cu!(cuMemcpyAsync(
                    to.on_gpu().unwrap_or(0),
                    from.on_gpu().unwrap_or(0),
                    len,
                    self.raw
                ))
            };
            if !is_device(to) && !is_device(from) {
                return self.enqueue([locations.copy(to, from, len)].into_iter().chain(then));
            } else if to.on_gpu().and(from.on_gpu()).is_some() {
                on_stream(to, from, len)?;
            } else {
                let mut stream_queue = self.stream_queue()?;
                for done in (0..len).step_by(BOUNCE_LEN) {
                    let (to, from) = (to.plus(done), from.plus(done));
                    let part = BOUNCE_LEN.min(len - done);
                    let bounce = stream_queue.bounce;
                    if is_device(from) {
                        on_stream(bounce, from, part)?;
                        let rest =
                            if done + part == len { std::mem::take(&mut then) } else { Vec::new() };
                        stream_queue.enqueue(self.raw, |_| {
                            [locations.copy(to, bounce, part)].into_iter().chain(rest).collect()
                        })?;
                    } else {
                        stream_queue
                            .enqueue(self.raw, |_| [locations.copy(bounce, from, part)].into())?;
                        on_stream(to, bounce, part)?;
                        stream_queue.issue_ticket(self.raw)?;
                    }
                }
            }
        }
        if then.is_empty() { Ok(()) } else { self.enqueue(then) }
    }

    fn signal_word(&self, address: usize, pe: Pe) -> Result<Location> {
        aligned("sig_addr", address, 8)?;
        match self.device.locations.symmetric::<Write>("sig_addr", address, 8, pe)? {
            word if word.is_device_memory() => Err(Error::Gpu(format!(
                "sig_addr {address:#x} is in device memory; a stream's signals are in the symmetric heap"
            ))),
            word => Ok(word),
        }
    }

    fn signal_step(&self, word: Location, signal: Signal) -> Step {
        // SAFETY: `signal_word` has checked the word, and symmetric memory stays valid until the
        // operation is complete.
        let word = unsafe { self.device.locations.target(word, 8) };
        Step::Atomic { word, atomic: signal.into(), old: None }
    }

    /// Changes a signal without the agent, or returns `None` if the CUDA stream cannot do that. The
    /// change comes after the CUDA stream's own copies.
    fn signal_directly(&self, word: Location, signal: Signal) -> Option<Result<()>> {
        let (Some(address), Signal::Set(value)) = (word.on_gpu(), signal) else { return None };
        // SAFETY: the word is pinned.
        Some(unsafe { cu!(cuStreamWriteValue64_v2(self.raw, address, value, 0)) })
    }

    /// Copies `source` to `dest` on `pe`, and then changes `signal` there, if one is given.
    pub unsafe fn put(
        &self,
        dest: usize,
        source: usize,
        len: usize,
        signal: Option<(usize, Signal)>,
        pe: isize,
    ) -> Result<()> {
        let pe = self.device.locations.pe(pe)?;
        let to = self.device.locations.symmetric::<Write>("dest", dest, len, pe)?;
        let from = self.local("source", source, len)?;
        let signal = signal
            .map(|(word, signal)| self.signal_word(word, pe).map(|word| (word, signal)))
            .transpose()?;
        let after_data = |(word, signal)| vec![Step::Fence, self.signal_step(word, signal)];
        let is_copied_by_gpu =
            [to, from].iter().any(|location| matches!(location, Location::Device(_)))
                && to.on_gpu().and(from.on_gpu()).is_some();
        // SAFETY: the caller's promise.
        unsafe {
            match signal.filter(|_| is_copied_by_gpu) {
                Some(signal) => self.copy(to, from, len, Vec::new()).and_then(|()| {
                    self.signal_directly(signal.0, signal.1)
                        .unwrap_or_else(|| self.enqueue(after_data(signal)))
                }),
                None => self.copy(to, from, len, signal.map(after_data).unwrap_or_default()),
            }
        }
    }

    /// Fills `dest` from `source` on `pe`.
    pub unsafe fn get(&self, dest: usize, source: usize, len: usize, pe: isize) -> Result<()> {
        let from = self.device.locations.symmetric::<Read>(
            "source",
            source,
            len,
            self.device.locations.pe(pe)?,
        )?;
        // SAFETY: the caller's promise.
        unsafe { self.copy(self.local("dest", dest, len)?, from, len, Vec::new()) }
    }

    /// Changes a signal on `pe`.
    pub unsafe fn signal(&self, address: usize, signal: Signal, pe: isize) -> Result<()> {
        let word = self.signal_word(address, self.device.locations.pe(pe)?)?;
        self.signal_directly(word, signal)
            .unwrap_or_else(|| self.enqueue([self.signal_step(word, signal)]))
    }

    /// Makes the CUDA stream wait until `comparison` holds between a signal of this PE and `value`.
    pub unsafe fn wait(&self, address: usize, comparison: Comparison, value: u64) -> Result<()> {
        /// CUDA's `AT_LEAST` is right only while the signal is within 2^63 of the value.
        const SMALL: u64 = 1 << 62;
        let engine = self.device.locations.engine;
        let condition = match comparison {
            Comparison::Equal => Some((value, EQUAL)),
            Comparison::AtLeast if value < SMALL => Some((value, AT_LEAST)),
            Comparison::Greater if value < SMALL => Some((value + 1, AT_LEAST)),
            _ => None,
        };
        match self.signal_word(address, engine.me())?.on_gpu().zip(condition) {
            // SAFETY: the word is pinned.
            Some((word, (value, flags))) => unsafe {
                cu!(cuStreamWaitValue64_v2(self.raw, word, value, flags))
            },
            None => self.enqueue([steps::wait(
                engine.memory.span("sig_addr", address, 8)?.local(),
                comparison,
                value,
            )]),
        }
    }

    /// The steps that complete the earlier operations of this CUDA stream and of its kernels.
    pub(crate) fn quiet_steps(&self) -> impl Iterator<Item = Step> + use<> {
        self.device.ring().map(steps::drain).into_iter().chain([Step::Quiet])
    }

    /// Makes the CUDA stream wait until its earlier operations, and its kernels', are complete.
    pub fn quiet(&self) -> Result<()> {
        // On one node, and with no kernel using the ring, an operation is complete once the CUDA
        // stream has passed it.
        if self.device.ring().is_none() && self.device.locations.engine.network().is_none() {
            Ok(())
        } else {
            self.enqueue(self.quiet_steps())
        }
    }

    /// Starts `runs` runs of a plan. The CUDA stream does not wait for them.
    pub fn start(&self, plan: Starter, runs: usize) -> Result<()> {
        self.enqueue([steps::start(plan, runs)])
    }

    /// Makes the CUDA stream wait for the runs of the plan that have been started by the time it
    /// gets here.
    pub fn await_plan(&self, plan: Starter) -> Result<()> {
        self.enqueue([steps::await_request(move || plan.latest())])
    }

    /// Makes the CUDA stream wait until a request has ended.
    pub fn await_request(&self, request: Request) -> Result<()> {
        self.enqueue([steps::await_request(move || Some(request.clone()))])
    }

    /// Blocks this thread until the CUDA stream is empty.
    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the CUDA stream is live.
        unsafe { cu!(cuStreamSynchronize(self.raw)) }
    }
}
