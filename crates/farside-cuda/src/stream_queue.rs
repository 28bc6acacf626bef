//! Lanes: how a CUDA stream has the agent do something, and waits for that.
//!
//! Invariant: a lane serves one stream at a time. That writes a ticket to `reached`, the agent does the
//! ticket's deeds and writes it to `done`, and the stream waits for that. All words only grow.

use crate::driver::{AT_LEAST, RawStream, cu};
use crate::location::Location;
use farside_core::api::{
    Agent, Bytes, Effort, Error, Executor, Queue, Result, Route, Step, Stop, Stream, Write, lock,
    process,
};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard};

/// The streams that may have work for the agent at once.
const STREAM_QUEUES: usize = 32;
/// The bytes through which each stages device memory.
pub const BOUNCE: usize = 512 << 10;
/// The bytes before them, which hold its words.
const WORDS: usize = 4096;

#[derive(Clone, Copy)]
struct Words {
    reached: &'static AtomicU64,
    opened: &'static AtomicU64,
    done: &'static AtomicU64,
}

struct Runner {
    words: Words,
    proxy: Option<Stream>,
    steps_taken: u64,
}

impl Executor for Runner {
    type Work = (u64, VecDeque<Step>);
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, (ticket, steps): &mut Self::Work, effort: Effort) -> Result<Stop> {
        // The load and the last store pair with the stream's.
        if self.words.reached.load(Acquire) < *ticket {
            return Ok(Stop::Until(self.words.reached, *ticket));
        } else if effort == Effort::Light {
            return Ok(Stop::Paused);
        }
        while let Some(step) = steps.front_mut() {
            // The call has returned long ago, and the stream has no way to take an error.
            match step
                .take(Route(self.proxy.as_ref()), 0)
                .unwrap_or_else(|error| process::fail("a stream", &error))
            {
                Stop::Done => (_, self.steps_taken) = (steps.pop_front(), self.steps_taken + 1),
                stop => return Ok(stop),
            }
        }
        if let Some(proxy) = &self.proxy {
            proxy.flush();
        }
        self.words.done.store(*ticket, Release);
        Ok(Stop::Done)
    }

    fn steps_taken(&self) -> u64 {
        self.steps_taken
    }

    /// The stream must not wait for good.
    fn abandon(&mut self) {
        self.words.done.store(1 << 62, Release);
    }
}

pub struct StreamQueue {
    /// The id of the stream that it serves.
    stream: Option<u64>,
    words: Words,
    queue: Arc<Queue<Runner>>,
    /// The last ticket that the stream was given, and the last that had deeds.
    issued: u64,
    ordered: u64,
    pub bounce: Location,
}

pub fn address_of(word: &AtomicU64) -> usize {
    word.as_ptr().expose_provenance()
}

// Each function below is unsafe because `stream` must be the live one that the lane serves.

impl StreamQueue {
    fn is_idle(&self) -> bool {
        self.words.reached.load(Acquire) >= self.issued
            && self.words.done.load(Acquire) >= self.ordered
    }

    /// Keeps the lane with its stream until that gets here.
    pub unsafe fn mark(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: see above. The word is pinned, and the write comes after the stream's earlier ones.
        unsafe {
            cu!(cuStreamWriteValue64_v2(stream, address_of(self.words.reached), self.issued + 1, 0))
        }
        .map(|()| self.issued += 1)
    }

    /// Has the stream wait here until the agent has done some deeds. `make` gets the gate that they may open.
    pub unsafe fn order(
        &mut self,
        stream: RawStream,
        make: impl FnOnce((&'static AtomicU64, u64)) -> VecDeque<Step>,
    ) -> Result<()> {
        // SAFETY: see above.
        unsafe { self.mark(stream) }?;
        self.ordered = self.issued;
        // First, since a tool such as a debugger may make the wait block this thread.
        self.queue.start((self.issued, make((self.words.opened, self.issued))));
        // SAFETY: see above.
        unsafe {
            cu!(cuStreamWaitValue64_v2(stream, address_of(self.words.done), self.issued, AT_LEAST))
        }
    }
}

pub struct StreamQueues {
    all: Box<[Mutex<StreamQueue>]>,
    /// The stream of each, to be read without waiting for a thread that is in the driver.
    streams: Mutex<[Option<u64>; STREAM_QUEUES]>,
}

impl StreamQueues {
    pub const LEN: usize = STREAM_QUEUES * (WORDS + BOUNCE);

    /// `memory` is pinned, and all zeros.
    pub fn new(memory: Bytes<'static, Write>, agent: &Arc<Agent>, proxy: &Option<Stream>) -> Self {
        let stream_queue = |index: usize| {
            let memory = memory.part(index * (WORDS + BOUNCE), WORDS + BOUNCE);
            let [reached, opened, done] =
                [0, 128, 256].map(|offset| memory.part(offset, 8).atomic::<u64>());
            let words = Words { reached, opened, done };
            let queue = Queue::new(agent, Runner { words, proxy: proxy.clone(), steps_taken: 0 });
            let bounce = Location::Host {
                address: memory.start().expose_provenance() + WORDS,
                is_pinned: true,
            };
            Mutex::new(StreamQueue { stream: None, words, queue, issued: 0, ordered: 0, bounce })
        };
        Self { all: (0..STREAM_QUEUES).map(stream_queue).collect(), streams: Mutex::new([None; _]) }
    }

    /// The lane of the stream with this id. Unlike a handle, an id is never used again.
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
                (streams[index], stream_queue.stream) = (Some(stream), Some(stream));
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
        self.all.iter().for_each(|stream_queue| lock(stream_queue).queue.cancel());
    }
}
