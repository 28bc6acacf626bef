//! The ring of requests that kernels send to the agent: the layout of a slot, and what each request
//! does. [`RequestRing`] has the protocol, and `shmemx_cuda.cuh` has the kernels' side.

use crate::location::{Location, Locations};
use crate::staging::{ADD, AND, COMPARE_SWAP, OR, SWAP, XOR};

use farside_core::api::{
    Atomic, Bytes, Effort, Error, Executor, Read, RequestRing, Result, Route, Step, Stream, Update,
    WorkStatus, Write, aligned, process,
};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};

/// The size of a slot.
const SLOT_LEN: usize = 512;
/// The size of the header that precedes a slot's data.
const HEADER_LEN: usize = 64;

// The operations. One of them is in the low byte of a slot's `kind`.

/// The kernel was given an invalid `sig_op` or `cmp`.
const INVALID: u64 = 0;
const PUT: u64 = 1;
const GET: u64 = 2;
const NO_OP: u64 = 3;
const FENCE: u64 = 4;
const QUIET: u64 = 5;
const LOAD: u64 = 6;
const STORE: u64 = 7;

/// A flag in `kind`: the kernel waits for a reply.
const WANTS_REPLY: u64 = 0x100;
/// A flag in `kind`: the operation must come after the earlier writes to its PE.
const ORDERED: u64 = 0x200;

/// The ring's slots, in pinned memory.
#[derive(Clone, Copy)]
pub struct Ring {
    memory: Bytes<'static, Write>,
    /// How many tickets the agent has served.
    pub served: &'static AtomicU64,
}

impl Ring {
    pub const LEN: usize = Self::SLOTS as usize * SLOT_LEN;

    pub fn new(memory: Bytes<'static, Write>) -> Self {
        let ring = Self { memory, served: Box::leak(Box::default()) };
        ring.initialize();
        ring
    }

    pub fn address(self) -> usize {
        self.memory.start().expose_provenance()
    }

    fn slot(self, ticket: u64) -> Bytes<'static, Write> {
        self.memory.part((ticket % Self::SLOTS) as usize * SLOT_LEN, SLOT_LEN)
    }

    fn state_word(self, ticket: u64) -> &'static AtomicU64 {
        self.slot(ticket).part(0, 8).atomic::<u64>()
    }
}

impl RequestRing for Ring {
    const SLOTS: u64 = 1024;

    fn state(&self, ticket: u64) -> &AtomicU64 {
        self.state_word(ticket)
    }

    fn served(&self) -> &AtomicU64 {
        self.served
    }
}

/// The executor that serves the ring's requests. Its queue has one work item, which never ends.
pub struct RingExecutor {
    pub ring: Ring,
    pub locations: Arc<Locations>,
    /// The engine's stream on which the agent does the requests, if the job needs streams.
    pub proxy_stream: Option<Stream>,
}

impl RingExecutor {
    /// Does the request in `slot`, and returns whether the kernel waits for a reply.
    fn serve(&self, slot: Bytes<'static, Write>) -> Result<bool> {
        let mut header = [0u64; 7];
        Bytes::of_mut(&mut header).copy_from(slot.part(0, 56));
        let [_, kind, pe, address, len, value, expected] = header;
        let (address, len) = (address as usize, len as usize);
        let wants_reply = kind & WANTS_REPLY != 0;
        let corrupted = || Error::Gpu("a kernel has overwritten the ring of requests".into());
        let data = (len <= SLOT_LEN - HEADER_LEN)
            .then(|| slot.part(HEADER_LEN, len))
            .ok_or_else(corrupted)?;
        let in_slot = Location::Host { address: data.start().expose_provenance(), is_pinned: true };
        let locations = &self.locations;
        let route = Route(self.proxy_stream.as_ref());
        let remote = || {
            let pe = self.locations.pe(pe as isize)?;
            match kind & 0xff {
                GET | LOAD => self.locations.symmetric::<Read>("source", address, len, pe),
                _ => self.locations.symmetric::<Write>("dest", address, len, pe),
            }
        };
        let atomic = |atomic| {
            aligned(
                "the word",
                address,
                Some(len).filter(|len| [4, 8].contains(len)).ok_or_else(corrupted)?,
            )?;
            let (word, old) = (remote()?, wants_reply.then_some(data));
            if kind & ORDERED != 0 {
                route.fence();
            }
            if word.is_device_memory() {
                let offset = address - locations.device_heap.start;
                locations.device_atomic(
                    route,
                    (locations.pe(pe as isize)?, offset),
                    len,
                    atomic,
                    old,
                );
                return Ok(());
            }
            // SAFETY: the word has that length, and the step is taken at once.
            Step::Atomic { word: unsafe { locations.target(word, len) }, atomic, old }
                .take(route, 0)
                .map(drop)
        };
        let update = |update| atomic(Atomic::Update(update));
        match kind & 0xff {
            // SAFETY: both locations have that length.
            PUT => unsafe { locations.copy(route, remote()?, in_slot, len) }?,
            GET | LOAD if kind & 0xff == GET || remote()?.is_device_memory() => {
                // SAFETY: as above. A GPU copies an aligned word in one access.
                unsafe { locations.copy(route, in_slot, remote()?, len) }?
            }
            LOAD => {
                aligned("the word", address, len.max(1))?;
                // SAFETY: the word has that length, and the step is taken at once.
                Step::Fetch { word: unsafe { locations.target(remote()?, len) }, old: data }
                    .take(route, 0)?;
            }
            INVALID => {
                return Err(Error::Gpu("sig_op or cmp is not one of its SHMEM_ constants".into()));
            }
            NO_OP => {}
            FENCE => route.fence(),
            QUIET => route.quiet(),
            STORE => atomic(Atomic::Store(value))?,
            SWAP => atomic(Atomic::Swap(value))?,
            ADD => update(Update::Add(value))?,
            AND => update(Update::And(value))?,
            OR => update(Update::Or(value))?,
            XOR => update(Update::Xor(value))?,
            COMPARE_SWAP => update(Update::CompareSwap(expected, value))?,
            _ => return Err(corrupted()),
        }
        Ok(wants_reply)
    }
}

impl Executor for RingExecutor {
    type Work = ();
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, (): &mut (), effort: Effort) -> Result<WorkStatus> {
        /// The most tickets that one call serves, so that other queues get a turn.
        const MAX_TICKETS: u64 = 256;
        let ring = self.ring;
        let first = self.steps_taken();
        let mut status = WorkStatus::Paused;
        for ticket in (first..first + MAX_TICKETS).take_while(|_| effort != Effort::Light) {
            // A kernel has no way to receive an error.
            let serve = || {
                self.serve(ring.slot(ticket))
                    .unwrap_or_else(|error| process::fail("a kernel", &error))
            };
            if !ring.try_serve(ticket, serve) {
                status = WorkStatus::AwaitingSignal(
                    ring.state_word(ticket),
                    Ring::submitted_state(ticket),
                );
                break;
            }
        }
        if let Some(proxy_stream) =
            self.proxy_stream.as_ref().filter(|_| self.steps_taken() != first)
        {
            proxy_stream.flush();
        }
        Ok(status)
    }

    fn steps_taken(&self) -> u64 {
        self.ring.served.load(Relaxed)
    }

    fn abandon(&mut self) {}
}
