//! The registry: what all of a PE's windows share, and where peers' requests find their window.

use super::exposure::{Exposure, Head};
use super::operator::Kernels;
use super::refusals::Refusals;
use super::request_slot::RequestSlot;
use crate::engine::Engine;
use crate::error::Result;
use crate::memory::pool::{Pool, PoolOffset};
use crate::os::cross_memory;
use crate::progress::agent::Duty;
use crate::progress::waiter::{Awaited, Wait};
use crate::protocol::{Line, Service, Topic};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

/// One PE's registry. It lasts as long as the process.
pub struct WindowRegistry {
    /// The PE's engine.
    pub engine: &'static Engine,
    /// Its shared memory.
    pub pool: Pool,
    pub(super) kernels: Kernels,
    /// Lets another library in the process make progress.
    courtesy: Box<dyn Fn() + Send + Sync>,
    /// The way to other nodes of the windows that have no line of their own.
    pub(super) line: Option<Arc<Line>>,
    pub(super) request_slot: (PoolOffset, RequestSlot),
    /// A random word, which peers read to make sure that they have reached this process.
    pub(super) cookie: AtomicU64,
    pub(super) refusals: Refusals,
    /// The contexts that have been made.
    pub(super) contexts: AtomicU64,
    has_private_memory: AtomicBool,
    exposures: RwLock<BTreeMap<u64, Arc<Exposure>>>,
}

impl WindowRegistry {
    /// Starts the engine's only registry. It waits for no peer. Long waits call `courtesy` now and then.
    pub fn start(
        engine: &'static Engine,
        kernels: Kernels,
        courtesy: impl Fn() + Send + Sync + 'static,
    ) -> Result<&'static Self> {
        let pool = Pool::new(engine.file.clone(), engine.memory.locality())?;
        let (place, request_slot) = pool.allocate(RequestSlot::LEN, 128)?;
        let (courtesy, line) =
            (Box::new(courtesy), engine.world.new_line(Topic::Windows).map(Arc::new));
        let (cookie, exposures) = (fastrand::u64(..).into(), RwLock::default());
        let registry = &*Box::leak(Box::new(Self {
            engine,
            pool,
            kernels,
            courtesy,
            line,
            request_slot: (place, RequestSlot(request_slot)),
            cookie,
            refusals: Refusals::default(),
            contexts: 0.into(),
            has_private_memory: false.into(),
            exposures,
        }));
        cross_memory::admit(
            engine.waiter().node_table().other_processes().map(|id| id.as_raw() as u32),
        );
        engine.network.iter().for_each(|network| network.offer_service(Topic::Windows, registry));
        Ok(registry)
    }

    pub(super) fn enter(&self, exposure: &Arc<Exposure>) {
        self.exposures
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(exposure.number, exposure.clone());
    }

    /// No request reaches the window afterwards, and its blocks are free.
    pub(super) fn remove(&self, exposure: &Exposure) {
        self.exposures.write().unwrap_or_else(PoisonError::into_inner).remove(&exposure.number);
        let segments = std::mem::take(&mut crate::sync::lock(&exposure.book).segments);
        exposure.blocks.iter().chain(&segments).for_each(|&block| _ = self.pool.free(block));
    }

    fn with<T>(&self, number: u64, work: impl FnOnce(&Exposure) -> Option<T>) -> Option<T> {
        work(self.exposures.read().unwrap_or_else(PoisonError::into_inner).get(&number)?)
    }

    /// Returns once `ready` has returned true. The peer that it needs may itself be waiting for this
    /// process in another library.
    #[inline(always)]
    pub(super) fn wait(&self, mut ready: impl FnMut() -> bool) -> Result<()> {
        match () {
            () if ready() => Ok(()),
            () if self.has_private_memory.load(Relaxed) => self.attend(&mut ready),
            () if self.engine.waiter().soon(&mut ready) => Ok(()),
            () => self.wait_long(&mut ready),
        }
    }

    /// Waits at the request slot. A thread that is there anyway does a short transfer sooner than a system call.
    #[inline(never)]
    fn attend(&self, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        let mut ready = || {
            self.attempt();
            ready()
        };
        self.request_slot.1.attendants().fetch_add(1, Relaxed);
        let is_ready = self.engine.waiter().soon(&mut ready);
        self.request_slot.1.attendants().fetch_sub(1, Relaxed);
        if is_ready { Ok(()) } else { self.wait_long(&mut ready) }
    }

    /// Gets ready for the requests of peers that cannot map some memory of this PE.
    pub(super) fn open_request_slot(&'static self) -> Result<()> {
        self.has_private_memory.store(true, Relaxed);
        self.engine.agent.take_on(self)
    }

    #[inline(never)]
    fn wait_long(&self, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        self.engine.waiter().eventually(Awaited::Anyone, &mut || {
            ready() || {
                (self.courtesy)();
                false
            }
        })
    }

    /// Gives others their turn, because the program seems to be polling.
    #[cold]
    pub(super) fn give_way(&self) {
        (self.courtesy)();
        self.engine.waiter().give_way();
    }
}

impl Service for WindowRegistry {
    fn serve(&self, mut request: &[u8], answer: &mut Vec<u8>) -> Result<(), u64> {
        let head = Head::split_off(&mut request).ok_or(0u64)?;
        self.with(head.window, |exposure| {
            exposure.serve((&self.pool, self.kernels), head, request, answer)
        })
        .ok_or(head.ticket)
    }

    fn refused(&self, ticket: u64) {
        self.refusals.note(ticket);
    }
}

impl Duty for WindowRegistry {
    fn is_due(&self) -> bool {
        self.request_slot.1.is_asked()
    }

    fn attempt(&self) -> bool {
        self.request_slot.1.answer(|request, answer| self.serve(request, answer).is_ok())
    }
}
