//! The ring of requests that kernels send to the agent: the layout of a slot, and what each request
//! does. [`RequestRing`] has the protocol, and `shmemx_cuda.cuh` has the kernels' side.

use crate::location::{Location, Locations};

use farside_core::api::{
    Atomic, Bytes, Effort, Error, Executor, Read, RequestRing, Result, Route, Step, Stop, Stream,
    Update, Write, aligned, process,
};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};

/// The bytes of a slot, and those before its data.
const SLOT: usize = 512;
const HEAD: usize = 64;

/// The low byte of a slot's kind.
const MISTAKE: u64 = 0;
const PUT: u64 = 1;
const GET: u64 = 2;
const NOTHING: u64 = 3;
const FENCE: u64 = 4;
const QUIET: u64 = 5;
const LOAD: u64 = 6;
const STORE: u64 = 7;
const SWAP: u64 = 8;
const ADD: u64 = 9;
const AND: u64 = 10;
const OR: u64 = 11;
const XOR: u64 = 12;
const COMPARE_SWAP: u64 = 13;
/// Its flags: the kernel waits for an answer; it comes after the earlier writes to its PE.
const ANSWERED: u64 = 0x100;
const ORDERED: u64 = 0x200;

#[derive(Clone, Copy)]
pub struct Ring {
    memory: Bytes<'static, Write>,
    /// The tickets that the agent has done.
    pub done: &'static AtomicU64,
}

impl Ring {
    pub const LEN: usize = Self::SLOTS as usize * SLOT;

    pub fn new(memory: Bytes<'static, Write>) -> Self {
        let ring = Self { memory, done: Box::leak(Box::default()) };
        ring.initialize();
        ring
    }

    pub fn address(self) -> usize {
        self.memory.start().expose_provenance()
    }

    fn slot(self, ticket: u64) -> Bytes<'static, Write> {
        self.memory.part((ticket % Self::SLOTS) as usize * SLOT, SLOT)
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
        self.done
    }
}

/// What takes the tickets. Its one order never ends.
pub struct Drain {
    pub ring: Ring,
    pub locations: Arc<Locations>,
    pub proxy: Option<Stream>,
}

impl Drain {
    /// Returns whether the kernel waits for an answer.
    fn serve(&self, slot: Bytes<'static, Write>) -> Result<bool> {
        let mut head = [0u64; 7];
        Bytes::of_mut(&mut head).copy_from(slot.part(0, 56));
        let [_, kind, pe, address, len, value, expected] = head;
        let (address, len, is_answered) = (address as usize, len as usize, kind & ANSWERED != 0);
        let garbled = || Error::Gpu("a kernel has overwritten the ring of requests".into());
        let data = (len <= SLOT - HEAD).then(|| slot.part(HEAD, len)).ok_or_else(garbled)?;
        let here = Location::Host { address: data.start().expose_provenance(), is_pinned: true };
        let (locations, route) = (&self.locations, Route(self.proxy.as_ref()));
        let there = || {
            let pe = self.locations.pe(pe as isize)?;
            match kind & 0xff {
                GET | LOAD => self.locations.symmetric::<Read>("source", address, len, pe),
                _ => self.locations.symmetric::<Write>("dest", address, len, pe),
            }
        };
        let reachable = || {
            there().and_then(|place| {
                if let Location::Device(_) = place {
                    Err(Error::Gpu("a transfer runs past the end of the device heap".into()))
                } else {
                    Ok(place)
                }
            })
        };
        let atomic = |atomic| {
            aligned(
                "the word",
                address,
                Some(len).filter(|len| [4, 8].contains(len)).ok_or_else(garbled)?,
            )?;
            let word = there()?;
            if word.is_device_memory() {
                return Err(Error::Gpu("atomics and signals cannot reach that PE's device memory; put the word in the symmetric heap".into()));
            } else if kind & ORDERED != 0 {
                route.fence();
            }
            // SAFETY: the word has that length, and the step is taken at once.
            Ok(unsafe {
                match atomic {
                    Some(atomic) => Step::Atomic {
                        word: locations.target(word, len),
                        atomic,
                        old: is_answered.then_some(data),
                    },
                    None => Step::Fetch { word: locations.target(word, len), old: data },
                }
            })
        };
        let update = |update| atomic(Some(Atomic::Update(update)));
        let mut step = match kind & 0xff {
            // SAFETY: both have that length, and the step is taken at once.
            PUT => unsafe { locations.copy(reachable()?, here, len) },
            // SAFETY: as above.
            GET => unsafe { locations.copy(here, reachable()?, len) },
            MISTAKE => {
                return Err(Error::Gpu("sig_op or cmp is not one of its SHMEM_ constants".into()));
            }
            NOTHING => return Ok(is_answered),
            FENCE => Step::Fence,
            QUIET => Step::Quiet,
            LOAD => atomic(None)?,
            STORE => atomic(Some(Atomic::Store(value)))?,
            SWAP => atomic(Some(Atomic::Swap(value)))?,
            ADD => update(Update::Add(value))?,
            AND => update(Update::And(value))?,
            OR => update(Update::Or(value))?,
            XOR => update(Update::Xor(value))?,
            COMPARE_SWAP => update(Update::CompareSwap(expected, value))?,
            _ => return Err(garbled()),
        };
        step.take(route, 0).map(|_| is_answered)
    }
}

impl Executor for Drain {
    type Work = ();
    const IS_COLLECTIVE: bool = false;

    fn advance(&mut self, (): &mut (), effort: Effort) -> Result<Stop> {
        /// The tickets of one turn. Other queues then get theirs.
        const TURN: u64 = 256;
        let (ring, first, mut stop) = (self.ring, self.steps_taken(), Stop::Paused);
        for ticket in (first..first + TURN).take_while(|_| effort != Effort::Light) {
            // A kernel has no way to receive an error.
            let serve = || {
                self.serve(ring.slot(ticket))
                    .unwrap_or_else(|error| process::fail("a kernel", &error))
            };
            if !ring.try_serve(ticket, serve) {
                stop = Stop::Until(ring.state_word(ticket), Ring::submitted_state(ticket));
                break;
            }
        }
        if let Some(proxy) = self.proxy.as_ref().filter(|_| self.steps_taken() != first) {
            proxy.flush();
        }
        Ok(stop)
    }

    fn steps_taken(&self) -> u64 {
        self.ring.done.load(Relaxed)
    }

    fn abandon(&mut self) {}
}
