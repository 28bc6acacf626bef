//! Stream queues: how a CUDA stream has the agent take some steps, and waits for them.
//!
//! The CUDA stream writes a ticket to `reached`. The agent then takes that ticket's steps and
//! writes the ticket to `done`, which the CUDA stream is waiting for.
//!
//! Invariant: a stream queue serves one CUDA stream at a time, and its counters only grow.

use crate::wait_kernel::{Condition, address_of};
use farside_core::api::{
    Agent, Bytes, Effort, Error, Executor, Queue, Result, Route, Step, Stream, WorkStatus, Write,
    lock, process,
};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard};

/// How many CUDA streams may have work for the agent at once.
const STREAM_QUEUES: usize = 32;
/// The bytes that hold one stream queue's [`Counters`].
const COUNTERS_LEN: usize = 512;

/// A stream queue's words of pinned memory. Each holds a ticket.
#[derive(Clone, Copy)]
struct Counters {
    /// The last ticket that the CUDA stream has reached.
    reached: &'static AtomicU64,
    /// The gate of collective calls: the last ticket whose call may begin.
    opened: &'static AtomicU64,
    /// The last ticket whose steps the agent has finished.
    done: &'static AtomicU64,
}

/// Takes the steps of each ticket once the CUDA stream has reached that ticket.
struct StreamExecutor {
    counters: Counters,
    /// The engine's stream on which the agent takes the steps, if the job needs streams.
    proxy_stream: Option<Stream>,
    steps_taken: u64,
}

impl Executor for StreamExecutor {
    type Work = (u64, VecDeque<Step>);
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, (ticket, steps): &mut Self::Work, effort: Effort) -> Result<WorkStatus> {
        // The load and the last store pair with the CUDA stream's write and wait.
        if self.counters.reached.load(Acquire) < *ticket {
            return Ok(WorkStatus::AwaitingSignal(self.counters.reached, *ticket));
        } else if effort == Effort::Light {
            return Ok(WorkStatus::Paused);
        }
        while let Some(step) = steps.front_mut() {
            // The call that enqueued the step has returned, and a CUDA stream cannot receive an
            // error.
            match step
                .take(Route(self.proxy_stream.as_ref()), 0)
                .unwrap_or_else(|error| process::fail("a stream", &error))
            {
                WorkStatus::Done => {
                    steps.pop_front();
                    self.steps_taken += 1;
                }
                status => return Ok(status),
            }
        }
        if let Some(proxy_stream) = &self.proxy_stream {
            proxy_stream.flush();
        }
        self.counters.done.store(*ticket, Release);
        Ok(WorkStatus::Done)
    }

    fn steps_taken(&self) -> u64 {
        self.steps_taken
    }

    /// Marks every ticket as done, so that the CUDA stream does not wait for ever.
    fn abandon(&mut self) {
        self.counters.done.store(1 << 62, Release);
    }
}

/// The work that one CUDA stream has for the agent.
pub struct StreamQueue {
    /// The id of the CUDA stream that this queue serves.
    stream: Option<u64>,
    counters: Counters,
    queue: Arc<Queue<StreamExecutor>>,
    /// The last ticket that the CUDA stream was given.
    last_issued: u64,
}

impl StreamQueue {
    fn is_idle(&self) -> bool {
        self.counters.done.load(Acquire) >= self.last_issued
    }

    /// Has the agent take the steps that `make` returns, once the CUDA stream gets to this point. `make` is given a gate, a word and a
    /// value, which one of the steps may open. The caller then makes the CUDA stream wait for the result, which also writes the ticket. That
    /// comes last, since under a tool such as a debugger, enqueuing a wait may block the thread.
    pub fn enqueue(
        &mut self,
        make: impl FnOnce((&'static AtomicU64, u64)) -> VecDeque<Step>,
    ) -> Condition {
        let Counters { reached, opened, done } = self.counters;
        self.last_issued += 1;
        self.queue.start((self.last_issued, make((opened, self.last_issued))));
        Condition {
            reached: address_of(reached),
            ..Condition::at_least(address_of(done), self.last_issued)
        }
    }
}

/// A PE's stream queues, which are assigned to CUDA streams on demand.
pub struct StreamQueues {
    all: Box<[Mutex<StreamQueue>]>,
    /// A copy of each queue's `stream`. Reading it never waits for a thread that holds a queue's
    /// lock while it is inside the driver.
    streams: Mutex<[Option<u64>; STREAM_QUEUES]>,
}

impl StreamQueues {
    pub const LEN: usize = STREAM_QUEUES * COUNTERS_LEN;

    /// `memory` is pinned, and all zeros.
    pub fn new(
        memory: Bytes<'static, Write>,
        agent: &Arc<Agent>,
        proxy_stream: &Option<Stream>,
    ) -> Self {
        let stream_queue = |index: usize| {
            let memory = memory.part(index * COUNTERS_LEN, COUNTERS_LEN);
            let [reached, opened, done] =
                [0, 128, 256].map(|offset| memory.part(offset, 8).atomic::<u64>());
            let counters = Counters { reached, opened, done };
            let queue = Queue::new(
                agent,
                StreamExecutor { counters, proxy_stream: proxy_stream.clone(), steps_taken: 0 },
            );
            Mutex::new(StreamQueue { stream: None, counters, queue, last_issued: 0 })
        };
        Self { all: (0..STREAM_QUEUES).map(stream_queue).collect(), streams: Mutex::new([None; _]) }
    }

    /// Locks the queue of the CUDA stream with this id, and assigns an idle queue if the stream has
    /// none. Unlike a handle, an id is never reused.
    pub fn of(&self, stream: u64) -> Result<MutexGuard<'_, StreamQueue>> {
        loop {
            let mut streams = lock(&self.streams);
            let Some(index) = streams.iter().position(|&known| known == Some(stream)) else {
                let idle = |index: usize| {
                    Some((
                        index,
                        self.all[index]
                            .try_lock()
                            .ok()
                            .filter(|stream_queue| stream_queue.is_idle())?,
                    ))
                };
                let unused = (0..STREAM_QUEUES).filter(|&index| streams[index].is_none());
                let (index, mut stream_queue) = unused.chain(0..STREAM_QUEUES).find_map(idle).ok_or_else(|| {
                    Error::Gpu(format!(
                        "{STREAM_QUEUES} other streams have communication pending; synchronise one first"
                    ))
                })?;
                streams[index] = Some(stream);
                stream_queue.stream = Some(stream);
                return Ok(stream_queue);
            };
            drop(streams);
            let stream_queue = lock(&self.all[index]);
            if stream_queue.stream == Some(stream) {
                return Ok(stream_queue);
            }
        }
    }

    pub fn cancel(&self) {
        for stream_queue in &self.all {
            lock(stream_queue).queue.cancel();
        }
    }
}
