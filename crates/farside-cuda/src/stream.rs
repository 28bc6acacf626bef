//! Operations that happen when a CUDA stream reaches them. Enqueuing one waits for nothing.

use crate::device::ReadyDevice;
use crate::driver::{AT_LEAST, Current, EQUAL, RawStream, cu};
use crate::gpu::Gpu;
use crate::location::Location;
use crate::steps;
use crate::stream_queue::{BOUNCE, StreamQueue};
use farside_core::api::{
    Comparison, Error, Pe, Read, Request, Result, Signal, Starter, Step, Write, aligned,
};
use std::sync::MutexGuard;

/// A stream, for as long as one thread enqueues on it. PEs are those of the world.
///
/// Its functions that take addresses are unsafe: a buffer must stay valid until the stream has passed the
/// operation, and symmetric memory until that is complete.
pub struct CudaStream<'a> {
    pub(crate) gpu: &'a Gpu,
    pub(crate) device: &'a ReadyDevice,
    pub(crate) raw: RawStream,
    current: Current,
}

impl Gpu {
    /// # Safety
    /// `raw` is a stream of this PE's GPU, and outlives the result.
    pub unsafe fn stream(&self, raw: RawStream) -> Result<CudaStream<'_>> {
        let (device, mut is_capturing) = (self.device()?, 0);
        let current = device.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { cu!(cuStreamIsCapturing(raw, &mut is_capturing)) }?;
        if is_capturing != 0 {
            let cure =
                "end the capture first, or capture a kernel that communicates or fires a plan";
            return Err(Error::Gpu(format!(
                "the stream is capturing a graph, whose replays would not wait; {cure}"
            )));
        }
        Ok(CudaStream { gpu: self, device, raw, current })
    }
}

#[expect(clippy::missing_safety_doc, reason = "the type's comment has it")]
impl CudaStream<'_> {
    pub(crate) fn stream_queue(&self) -> Result<MutexGuard<'_, StreamQueue>> {
        let mut id = 0;
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamGetId(self.raw, &mut id)) }
            .and_then(|()| self.device.stream_queues.of(id))
    }

    fn order(&self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        // SAFETY: it is this stream's lane.
        unsafe { self.stream_queue()?.order(self.raw, |_| steps.into_iter().collect()) }
    }

    /// A buffer of this process, in any memory.
    fn local(&self, argument: &'static str, address: usize, len: usize) -> Result<Location> {
        let (locations, heap) =
            (&self.device.locations, self.device.locations.engine.memory.heap().own());
        match () {
            () if heap.contains(&address) || locations.arena.contains(&address) || len == 0 => {
                locations.symmetric::<Read>(argument, address, len, locations.engine.me())
            }
            () if address == 0 => Err(Error::NullBuffer { argument, bytes: len }),
            () if len > isize::MAX as usize => {
                Err(Error::NoBuffer { argument, address, bytes: len })
            }
            () if self.current.is_device_memory(address)? => Ok(Location::Device(address)),
            () => Ok(Location::Host { address, is_pinned: false }),
        }
    }

    /// Copies between two places, of which one is on this node, and then has the agent do what is `last`.
    ///
    /// The stream copies only between device memory and pinned memory. CUDA would make the host wait for any other.
    pub(crate) unsafe fn copy(
        &self,
        to: Location,
        from: Location,
        len: usize,
        mut last: Vec<Step>,
    ) -> Result<()> {
        let locations = &self.device.locations;
        let is_device = |place| matches!(place, Location::Device(_));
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
                return self.order([locations.copy(to, from, len)].into_iter().chain(last));
            } else if to.on_gpu().and(from.on_gpu()).is_some() {
                on_stream(to, from, len)?;
            } else {
                let mut stream_queue = self.stream_queue()?;
                for done in (0..len).step_by(BOUNCE) {
                    let (to, from, part, bounce) = (
                        to.plus(done),
                        from.plus(done),
                        BOUNCE.min(len - done),
                        stream_queue.bounce,
                    );
                    if is_device(from) {
                        on_stream(bounce, from, part)?;
                        let rest =
                            if done + part == len { std::mem::take(&mut last) } else { Vec::new() };
                        stream_queue.order(self.raw, |_| {
                            [locations.copy(to, bounce, part)].into_iter().chain(rest).collect()
                        })?;
                    } else {
                        stream_queue
                            .order(self.raw, |_| [locations.copy(bounce, from, part)].into())?;
                        on_stream(to, bounce, part)?;
                        stream_queue.mark(self.raw)?;
                    }
                }
            }
        }
        if last.is_empty() { Ok(()) } else { self.order(last) }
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
        // SAFETY: `signal_word` has checked it, and symmetric memory lasts until the operation is complete.
        let word = unsafe { self.device.locations.target(word, 8) };
        Step::Atomic { word, atomic: signal.into(), old: None }
    }

    /// Changes a signal by the stream alone, if that can be done. It comes after the stream's own copies.
    fn signal_directly(&self, word: Location, signal: Signal) -> Option<Result<()>> {
        let (Some(address), Signal::Set(value)) = (word.on_gpu(), signal) else { return None };
        // SAFETY: the word is pinned.
        Some(unsafe { cu!(cuStreamWriteValue64_v2(self.raw, address, value, 0)) })
    }

    /// Copies `source` to `dest` on `pe`, and then perhaps changes a signal there.
    pub unsafe fn put(
        &self,
        dest: usize,
        source: usize,
        len: usize,
        signal: Option<(usize, Signal)>,
        pe: isize,
    ) -> Result<()> {
        let pe = self.device.locations.pe(pe)?;
        let (to, from) = (
            self.device.locations.symmetric::<Write>("dest", dest, len, pe)?,
            self.local("source", source, len)?,
        );
        let signal = signal
            .map(|(word, signal)| self.signal_word(word, pe).map(|word| (word, signal)))
            .transpose()?;
        let after_data = |(word, signal)| vec![Step::Fence, self.signal_step(word, signal)];
        let is_streams = [to, from].iter().any(|place| matches!(place, Location::Device(_)))
            && to.on_gpu().and(from.on_gpu()).is_some();
        // SAFETY: the caller's promise.
        unsafe {
            match signal.filter(|_| is_streams) {
                Some(signal) => self.copy(to, from, len, Vec::new()).and_then(|()| {
                    self.signal_directly(signal.0, signal.1)
                        .unwrap_or_else(|| self.order(after_data(signal)))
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
            .unwrap_or_else(|| self.order([self.signal_step(word, signal)]))
    }

    /// Holds the stream until a signal of this PE compares so with `value`.
    pub unsafe fn wait(&self, address: usize, comparison: Comparison, value: u64) -> Result<()> {
        /// The stream's comparison is right only while the signal is within 2^63 of the value.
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
            None => self.order([steps::wait(
                engine.memory.span("sig_addr", address, 8)?.local(),
                comparison,
                value,
            )]),
        }
    }

    /// What completes the earlier operations of this stream, and of its kernels.
    pub(crate) fn quieting(&self) -> impl Iterator<Item = Step> + use<> {
        self.device.ring().map(steps::drain).into_iter().chain([Step::Quiet])
    }

    /// Holds the stream until they are complete.
    pub fn quiet(&self) -> Result<()> {
        // On one node, all that a stream has passed is complete.
        if self.device.ring().is_none() && self.device.locations.engine.network().is_none() {
            Ok(())
        } else {
            self.order(self.quieting())
        }
    }

    /// Starts `runs` runs of a plan. The stream does not wait for them.
    pub fn start(&self, plan: Starter, runs: usize) -> Result<()> {
        self.order([steps::start(plan, runs)])
    }

    /// Holds the stream until the starts that the plan has had by then are over.
    pub fn await_plan(&self, plan: Starter) -> Result<()> {
        self.order([steps::await_request(move || plan.latest())])
    }

    /// Holds it until a request has ended.
    pub fn await_request(&self, request: Request) -> Result<()> {
        self.order([steps::await_request(move || Some(request.clone()))])
    }

    /// Holds this thread until the stream is empty.
    pub fn synchronise(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamSynchronize(self.raw)) }
    }
}
