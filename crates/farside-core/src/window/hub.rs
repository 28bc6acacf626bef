//! The hub: what all of a PE's windows share, and where peers' requests find their window.

use super::desk::Desk;
use super::exposure::{Exposure, Head};
use super::operator::Kernels;
use super::refusals::Refusals;
use crate::agent::Duty;
use crate::engine::Engine;
use crate::error::Result;
use crate::memory::pool::{Place, Pool};
use crate::sys::foreign;
use crate::sys::waiter::{Awaited, Wait};
use crate::transport::net::{Line, Service, Topic};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

/// One PE's hub. It lasts as long as the process.
pub struct Hub {
    /// The PE's engine.
    pub engine: &'static Engine,
    /// Its shared memory.
    pub pool: Pool,
    pub(super) kernels: Kernels,
    /// Lets another library in the process make progress.
    courtesy: Box<dyn Fn() + Send + Sync>,
    /// The way to other nodes of the windows that have no line of their own.
    pub(super) line: Option<Arc<Line>>,
    pub(super) desk: (Place, Desk),
    /// A random word, which peers read to make sure that they have reached this process.
    pub(super) cookie: AtomicU64,
    pub(super) refusals: Refusals,
    /// The contexts that have been made.
    pub(super) contexts: AtomicU64,
    has_private_memory: AtomicBool,
    exposures: RwLock<BTreeMap<u64, Arc<Exposure>>>,
}

impl Hub {
    /// Starts the engine's only hub. It waits for no peer. Long waits call `courtesy` now and then.
    pub fn start(
        engine: &'static Engine,
        kernels: Kernels,
        courtesy: impl Fn() + Send + Sync + 'static,
    ) -> Result<&'static Self> {
        let pool = Pool::new(engine.file.clone(), engine.memory.home())?;
        let (place, desk) = pool.allocate(Desk::LEN, 128)?;
        let (courtesy, line) =
            (Box::new(courtesy), engine.world.new_line(Topic::Windows).map(Arc::new));
        let (cookie, exposures) = (fastrand::u64(..).into(), RwLock::default());
        let hub = &*Box::leak(Box::new(Self {
            engine,
            pool,
            kernels,
            courtesy,
            line,
            desk: (place, Desk(desk)),
            cookie,
            refusals: Refusals::default(),
            contexts: 0.into(),
            has_private_memory: false.into(),
            exposures,
        }));
        foreign::admit(engine.waiter().roster().other_processes().map(|id| id.as_raw() as u32));
        engine.network.iter().for_each(|network| network.offer_service(Topic::Windows, hub));
        Ok(hub)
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
        let segments = std::mem::take(&mut crate::sys::lock(&exposure.book).segments);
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

    /// Waits at the desk. A thread that is there anyway does a short transfer sooner than a system call.
    #[inline(never)]
    fn attend(&self, ready: &mut dyn FnMut() -> bool) -> Result<()> {
        let mut ready = || {
            self.attempt();
            ready()
        };
        self.desk.1.attendants().fetch_add(1, Relaxed);
        let is_ready = self.engine.waiter().soon(&mut ready);
        self.desk.1.attendants().fetch_sub(1, Relaxed);
        if is_ready { Ok(()) } else { self.wait_long(&mut ready) }
    }

    /// Gets ready for the requests of peers that cannot map some memory of this PE.
    pub(super) fn open_desk(&'static self) -> Result<()> {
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

impl Service for Hub {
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

impl Duty for Hub {
    fn is_due(&self) -> bool {
        self.desk.1.is_asked()
    }

    fn attempt(&self) -> bool {
        self.desk.1.answer(|request, answer| self.serve(request, answer).is_ok())
    }
}
