//! Lanes: how a CUDA stream has the agent do something, and waits for that.
//!
//! Invariant: a lane serves one stream at a time. That writes a ticket to `reached`, the agent does the
//! ticket's deeds and writes it to `done`, and the stream waits for that. All words only grow.

use crate::driver::{AT_LEAST, RawStream, cu};
use crate::location::Location;
use crate::proxy::Proxy;
use crate::ring::Ring;
use farside_core::api::{
    Agent, Atomic, Bytes, Comparison, Effort, Error, Executor, Queue, Read, Request, Result,
    Starter, Stop, Write, lock, process,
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

/// One thing that the agent does for a stream.
pub enum Deed {
    Copy {
        to: Location,
        from: Location,
        len: usize,
    },
    /// A change of a signal. If it `is_ordered`, it comes after the earlier writes to its PE.
    Signal {
        word: Location,
        change: Atomic,
        is_ordered: bool,
    },
    Wait {
        word: Bytes<'static, Read>,
        comparison: Comparison,
        value: u64,
    },
    /// Waits for what kernels have asked so far.
    Drain(Ring),
    ReduceKind(&'static AtomicU64, u64),
    Quiet,
    /// Opens the gate of a collective call.
    Open,
    Start(Starter, usize),
    /// Waits for the starts that a plan has had so far.
    AwaitPlan(Starter),
    Await(Option<Request>),
}

#[derive(Clone, Copy)]
struct Words {
    reached: &'static AtomicU64,
    opened: &'static AtomicU64,
    done: &'static AtomicU64,
}

struct Runner {
    words: Words,
    proxy: Arc<Proxy>,
    steps_taken: u64,
}

impl Runner {
    /// Does a deed, or changes it into what is left of it.
    fn attempt(&self, deed: &mut Deed, ticket: u64) -> Result<Stop> {
        match deed {
            // SAFETY: each place was checked, or is a buffer that the program vouches for.
            Deed::Copy { to, from, len } => unsafe { self.proxy.copy(*to, *from, *len) },
            Deed::Signal { word, change, is_ordered } => {
                if *is_ordered {
                    self.proxy.order_before(*word);
                }
                // SAFETY: the place was checked.
                unsafe { self.proxy.atomic((*word, 8), Some(*change), None) }?;
            }
            Deed::Wait { word, comparison, value }
                if !comparison.holds(word.load::<u64>(), *value) =>
            {
                return Ok(Stop::Paused);
            }
            Deed::Drain(ring) => {
                *deed = Deed::ReduceKind(ring.done, ring.asked());
                return self.attempt(deed, ticket);
            }
            Deed::ReduceKind(word, value) if word.load(Acquire) < *value => {
                return Ok(Stop::Until(word, *value));
            }
            Deed::Wait { .. } | Deed::ReduceKind(..) | Deed::Await(None) => {}
            Deed::Quiet => self.proxy.quiet(),
            Deed::Open => self.words.opened.store(ticket, Release), // Pairs with the load of the gate.
            Deed::Start(plan, runs) => plan.release(*runs),
            Deed::AwaitPlan(plan) => {
                *deed = Deed::Await(plan.latest());
                return self.attempt(deed, ticket);
            }
            Deed::Await(Some(request)) => match request.outcome() {
                None => return Ok(Stop::Paused),
                Some(Err(error)) if !matches!(*error, Error::Cancelled) => {
                    return Err(Error::Gpu(error.to_string()));
                }
                Some(_) => {}
            },
        }
        Ok(Stop::Done)
    }
}

impl Executor for Runner {
    type Work = (u64, VecDeque<Deed>);
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, (ticket, deeds): &mut Self::Work, effort: Effort) -> Result<Stop> {
        // The load and the last store pair with the stream's.
        if self.words.reached.load(Acquire) < *ticket {
            return Ok(Stop::Until(self.words.reached, *ticket));
        } else if effort == Effort::Light {
            return Ok(Stop::Paused);
        }
        while let Some(deed) = deeds.front_mut() {
            // The call has returned long ago, and the stream has no way to take an error.
            match self
                .attempt(deed, *ticket)
                .unwrap_or_else(|error| process::fail("a stream", &error))
            {
                Stop::Done => (_, self.steps_taken) = (deeds.pop_front(), self.steps_taken + 1),
                stop => return Ok(stop),
            }
        }
        self.proxy.flush();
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
        make: impl FnOnce((&'static AtomicU64, u64)) -> VecDeque<Deed>,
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
    pub fn new(memory: Bytes<'static, Write>, agent: &Arc<Agent>, proxy: &Arc<Proxy>) -> Self {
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
