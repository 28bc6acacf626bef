//! Operations that happen when a CUDA stream reaches them. Enqueuing an operation never waits,
//! except that the members of a team capture a collective call together.

use crate::device::ReadyDevice;
use crate::driver::{AT_LEAST, ContextGuard, EQUAL, RawStream, cu};
use crate::gpu::Gpu;
use crate::location::Location;
use crate::steps;
use crate::wait_kernel::Condition;
use farside_core::api::{
    Comparison, Error, Pe, Read, Request, Result, Signal, Starter, Step, Team, Write, aligned,
};
use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;

/// A CUDA stream, while one thread enqueues operations on it. PE numbers are those of the world.
///
/// The methods that take addresses are unsafe. A local buffer must stay valid until the CUDA stream
/// has passed the operation, and symmetric memory must stay valid until the operation is complete. If the operation is
/// captured, both must stay valid for every replay.
pub struct CudaStream<'a> {
    pub(crate) gpu: &'a Gpu,
    pub(crate) device: &'a ReadyDevice,
    pub(crate) raw: RawStream,
    /// The graph that it is capturing.
    pub(crate) graph: Option<usize>,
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
        // SAFETY: the caller's promise.
        let graph = unsafe { current.captured_graph(raw) }?;
        Ok(CudaStream { gpu: self, device, raw, graph, current })
    }
}

#[expect(clippy::missing_safety_doc, reason = "the type's comment has it")]
impl CudaStream<'_> {
    /// Whether the CUDA stream is capturing a graph.
    pub fn is_capturing(&self) -> bool {
        self.graph.is_some()
    }

    /// Makes the CUDA stream wait. It uses the library's kernel if the wait has an epoch, or must serve the copy slot: because it
    /// `needs_copies` itself, or because there is a device heap, which CPUs may use at any time. Otherwise the wait takes no part of the GPU.
    pub(crate) unsafe fn wait_for(&self, condition: Condition, needs_copies: bool) -> Result<()> {
        let Condition { word, value, is_equality, epoch, reached, .. } = condition;
        // SAFETY: the caller's promise that the word is pinned.
        unsafe {
            if needs_copies || epoch != 0 || !self.device.locations.device_heap.is_empty() {
                return self.device.wait_kernel.launch(&self.current, self.raw, condition);
            } else if reached != 0 {
                cu!(cuStreamWriteValue64_v2(self.raw, reached, value, 0))?;
            }
            cu!(cuStreamWaitValue64_v2(
                self.raw,
                word,
                value,
                if is_equality == 1 { EQUAL } else { AT_LEAST }
            ))
        }
    }

    /// Makes a CUDA stream that is not capturing wait at this point until the agent has taken the steps that `make` returns. `make` is given a gate.
    pub(crate) fn enqueue_ticket(
        &self,
        needs_copies: bool,
        make: impl FnOnce((&'static AtomicU64, u64)) -> VecDeque<Step>,
    ) -> Result<()> {
        let mut id = 0;
        // SAFETY: the CUDA stream is live, and the stream queue is the one that serves it.
        unsafe {
            cu!(cuStreamGetId(self.raw, &mut id))?;
            let mut stream_queue = self.device.stream_queues.of(id)?;
            self.wait_for(stream_queue.enqueue(make), needs_copies)
        }
    }

    /// Makes the CUDA stream wait at this point until the agent has taken `steps`. Only a CUDA stream that is capturing takes collective
    /// steps, which are calls on `team`.
    pub(crate) fn enqueue_on(
        &self,
        team: &Team,
        needs_copies: bool,
        steps: impl IntoIterator<Item = Step>,
    ) -> Result<()> {
        match self.graph {
            // SAFETY: the graph is being captured, and the condition's words are pinned.
            Some(graph) => unsafe {
                self.wait_for(self.device.captured.add(graph, team, steps)?, needs_copies)
            },
            None => self.enqueue_ticket(needs_copies, |_| steps.into_iter().collect()),
        }
    }

    fn enqueue(&self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        self.enqueue_on(&self.device.locations.engine.world, false, steps)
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
            Ok(if self.current.is_on_other_gpu(address)? {
                Location::OtherGpu(address)
            } else {
                Location::Device(address)
            })
        } else {
            Ok(Location::Host { address, is_pinned: false })
        }
    }

    /// The step by which the agent copies.
    pub(crate) unsafe fn copy_step(&self, to: Location, from: Location, len: usize) -> Step {
        // SAFETY: the caller's promise.
        unsafe {
            steps::copy(
                self.device.locations.clone(),
                self.device.proxy_stream.clone(),
                [to, from],
                len,
            )
        }
    }

    /// Copies between two locations, one of which is this PE's own, and then changes a signal, if one is given.
    ///
    /// The CUDA stream itself copies only to or from device memory, and only if the other side is
    /// device memory or pinned. With any other memory, CUDA would make the calling thread wait.
    pub(crate) unsafe fn copy(
        &self,
        to: Location,
        from: Location,
        len: usize,
        signal: Option<(Location, Signal)>,
    ) -> Result<()> {
        let has_other_gpu =
            [to, from].iter().any(|location| matches!(location, Location::OtherGpu(_)));
        let has_device_side = has_other_gpu
            || [to, from].iter().any(|location| matches!(location, Location::Device(_)));
        let after_data = |(word, signal)| [Step::Fence, self.signal_step(word, signal)];
        if let Some((to, from)) = to.on_gpu().zip(from.on_gpu()).filter(|_| has_device_side) {
            // SAFETY: the caller's promise.
            unsafe { cu!(cuMemcpyAsync(to, from, len, self.raw)) }?;
            let then = |signal: (_, _)| {
                self.signal_directly(signal.0, signal.1)
                    .unwrap_or_else(|| self.enqueue(after_data(signal)))
            };
            return signal.map_or(Ok(()), then);
        } else if has_other_gpu {
            let mut buffer = 0;
            // SAFETY: the caller's promise. The buffer is on this GPU, and lasts until the CUDA stream has passed both copies.
            unsafe {
                cu!(cuMemAllocAsync(&mut buffer, len, self.raw))?;
                let between = Location::Device(buffer);
                let outcome = self
                    .copy(between, from, len, None)
                    .and_then(|()| self.copy(to, between, len, signal));
                return outcome.and(cu!(cuMemFreeAsync(buffer, self.raw)));
            }
        }
        // SAFETY: the caller's promise.
        let steps = [unsafe { self.copy_step(to, from, len) }]
            .into_iter()
            .chain(signal.into_iter().flat_map(after_data));
        self.enqueue_on(&self.device.locations.engine.world, has_device_side, steps)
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
        // SAFETY: the caller's promise.
        unsafe { self.copy(to, from, len, signal) }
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
        unsafe { self.copy(self.local("dest", dest, len)?, from, len, None) }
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
            Comparison::Equal => Some((value, 1)),
            Comparison::AtLeast if value < SMALL => Some((value, 0)),
            Comparison::Greater if value < SMALL => Some((value + 1, 0)),
            _ => None,
        };
        match self.signal_word(address, engine.me())?.on_gpu().zip(condition) {
            // SAFETY: the word is pinned.
            Some((word, (value, is_equality))) => unsafe {
                self.wait_for(Condition { is_equality, ..Condition::at_least(word, value) }, false)
            },
            None => self.enqueue([steps::wait(
                engine.memory.span("sig_addr", address, 8)?.local(),
                comparison,
                value,
            )]),
        }
    }

    /// Makes replay `k` of a graph wait until a signal of this PE is at least `threshold + k * stride`. Outside a graph, `k` is 0.
    pub unsafe fn wait_by_epoch(&self, address: usize, threshold: u64, stride: u64) -> Result<()> {
        let engine = self.device.locations.engine;
        // SAFETY: the caller's promise. The graph is being captured, and the word is pinned.
        unsafe {
            match (self.graph, self.signal_word(address, engine.me())?.on_gpu()) {
                (None, _) => self.wait(address, Comparison::AtLeast, threshold),
                (Some(graph), Some(word)) => self.wait_for(
                    self.device.captured.add_wait(graph, word, threshold, stride)?,
                    false,
                ),
                (Some(_), None) => self.enqueue([Step::Wait {
                    signal: engine.memory.span("sig_addr", address, 8)?.local(),
                    threshold,
                    stride,
                }]),
            }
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
