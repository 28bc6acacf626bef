//! The library's statics.

use crate::constants::THREAD_SINGLE;
use crate::handle::{Handles, TeamHandle};
use farside_core::api::limits::{MAX_CONTEXTS, MAX_MAILBOXES, MAX_PLANS, MAX_REQUESTS, MAX_TEAMS};
use farside_core::api::mailbox::Mailbox;
use farside_core::api::{AddressMap, Batch, Engine, PeSet, Plan, Request, Stream, Team, lock};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering::*};
use std::sync::{Mutex, MutexGuard, OnceLock};

/// The fast path's address map. It is not exported, so the library reaches it without going through
/// the GOT.
pub static MAP: AddressMap = AddressMap::empty();

/// An exported copy of [`MAP`], for programs built with `oshcc --inline`.
#[unsafe(export_name = "farside_address_map_v2")]
static INLINE_MAP: AddressMap = AddressMap::empty();

/// The same for programs that were built when the map ended at PE 4095.
#[unsafe(export_name = "farside_address_map_v1")]
static INLINE_MAP_V1: AddressMap<0> = AddressMap::empty();

/// Null before init and after finalize.
static ENGINE: AtomicPtr<Engine> = AtomicPtr::new(std::ptr::null_mut());

/// What `shmem_query_thread` reports. Every routine is thread-safe at any level.
pub static THREAD_LEVEL: AtomicI32 = AtomicI32::new(THREAD_SINGLE);

/// Whether some PE may call collectives from several threads at once.
pub static IS_CONCURRENT: AtomicBool = AtomicBool::new(false);

/// Whether any call may need a large stack: the job has several nodes, is inspected, or uses a GPU.
pub static NEEDS_STACK: AtomicBool = AtomicBool::new(false);

pub struct SplitTeam {
    pub team: Team,
    pub num_contexts: i32,
}

pub static TEAMS: Handles<SplitTeam, MAX_TEAMS> = Handles::new();

/// A context that the program has created. In a job of one node it needs no stream: it only maps
/// ranks to PEs, and its operations take effect at once unless a session buffers them.
pub struct CreatedContext {
    pub stream: Option<Stream>,
    pub batch: OnceLock<Batch>,
    pub is_shared: bool,
    pub pe_set: PeSet,
    pub team: TeamHandle,
}

pub static CONTEXTS: Handles<CreatedContext, MAX_CONTEXTS> = Handles::new();

pub struct CreatedPlan {
    pub plan: Mutex<Plan>,
    pub pe_set: PeSet,
    pub team: TeamHandle,
}

impl CreatedPlan {
    pub fn plan(&self) -> MutexGuard<'_, Plan> {
        lock(&self.plan)
    }
}

pub static PLANS: Handles<CreatedPlan, MAX_PLANS> = Handles::new();

pub static REQUESTS: Handles<Request, MAX_REQUESTS> = Handles::new();

pub struct CreatedMailbox {
    pub mailbox: Rc<Mailbox>,
    pub item_bytes: usize,
    pub team: TeamHandle,
}

pub static MAILBOXES: Handles<CreatedMailbox, MAX_MAILBOXES> = Handles::new();

#[inline(always)]
pub fn engine() -> Option<&'static Engine> {
    // SAFETY: it is null or came from a `&'static Engine`. The load pairs with the store in `open`.
    unsafe { ENGINE.load(Acquire).as_ref() }
}

pub fn open(engine: &'static Engine) {
    refresh_maps(engine);
    NEEDS_STACK.store(engine.world.route().0.is_some(), Relaxed);
    ENGINE.store(std::ptr::from_ref(engine).cast_mut(), Release);
}

/// Updates the address maps, so that the fast paths find newly allocated memory.
pub fn refresh_maps(engine: &'static Engine) {
    [&MAP, &INLINE_MAP].into_iter().for_each(|map| engine.memory.describe(map));
    engine.memory.describe(&INLINE_MAP_V1);
}

pub fn close() {
    ENGINE.store(std::ptr::null_mut(), Relaxed);
    [&MAP, &INLINE_MAP].into_iter().for_each(AddressMap::clear);
    INLINE_MAP_V1.clear();
}
