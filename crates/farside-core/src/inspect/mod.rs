//! Inspecting a job: `--check`, `--reorder` and `--trace`.
//!
//! While any is on, no PE counts as directly reachable. The faces' fast paths then fail the test that
//! they make anyway, and every operation of the program takes a stream.

mod call;
mod check;
mod collective;
mod direct;
mod reorder;
mod shared_mutex;
mod stream;
pub mod trace;

pub use call::{CallGuard, await_request};
pub use collective::{CollectiveId, Contribution};

use crate::config::Config;
use crate::error::{Fatal, Result};
use crate::kernel::hash::digest;
use crate::memory::{LateMemory, Memory, Offset};
use crate::os::file::SharedFile;
use crate::os::stdio::say;
use crate::pe::{Locality, Pe};
use crate::site::Site;
use crate::sync::lock;
use crate::transport::shm::Signal;
use check::Checker;
use reorder::Reorder;
use shared_mutex::SharedMutexes;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::{Arc, Mutex};
use trace::Tracer;

/// One PE's inspection.
pub struct Inspector {
    locality: Locality,
    memory: LateMemory,
    checker: Option<Checker>,
    tracer: Option<Tracer>,
    reorder: Option<Arc<Reorder>>,
    /// Whether some PE of the node has said that reordering holds a context across a barrier.
    has_explained_barrier: SharedMutexes,
    /// The peers whose memory the program has a pointer to.
    exposed: Mutex<BTreeSet<Pe>>,
    /// How many calls each active set has made, by its name.
    active_sets: Mutex<BTreeMap<u64, u64>>,
}

impl Inspector {
    /// The inspection that `config` asks for, if any. A mistake of the program is `fatal`.
    pub fn new(
        config: &Config,
        file: &SharedFile,
        locality: Locality,
        fatal: Fatal,
    ) -> Result<Option<Arc<Self>>> {
        if config.modes() == 0 {
            return Ok(None);
        }
        let (memory, exposed, active_sets): (LateMemory, _, _) = Default::default();
        let checker = config
            .check
            .then(|| Checker::new(file, locality, memory.clone(), fatal))
            .transpose()?;
        let tracer =
            config.trace.as_ref().map(|directory| Tracer::new(directory, locality)).transpose()?;
        let reorder = config.reorder.map(|_| Reorder::start()).transpose()?;
        let has_explained_barrier = SharedMutexes::map(file, 1, 1)?;
        Ok(Some(Arc::new(Self {
            locality,
            memory,
            checker,
            tracer,
            reorder,
            has_explained_barrier,
            exposed,
            active_sets,
        })))
    }

    /// Begins. All PEs give the same `seed`, and the same number for the `job`.
    pub fn offer(&self, memory: &Arc<Memory>, seed: u64, job: u64) {
        self.reorder.iter().for_each(|reorder| reorder.seed(digest((seed, self.locality.me()))));
        self.tracer.iter().for_each(|tracer| tracer.name_job(job));
        self.memory.set(memory);
    }

    /// Whether mistakes are looked for.
    #[inline]
    pub fn checks(&self) -> bool {
        self.checker.is_some()
    }

    /// Whether calls are logged.
    #[inline]
    pub fn traces(&self) -> bool {
        self.tracer.is_some()
    }

    /// Whether operations are held back.
    #[inline]
    pub fn reorders(&self) -> bool {
        self.reorder.is_some()
    }

    /// A seed for one more source of random choices.
    pub fn new_seed(&self) -> u64 {
        self.reorder.as_ref().map_or(0, |reorder| reorder.new_seed())
    }

    /// Logs that the current call moves bytes to `pe`, or from it, by no stream.
    pub fn trace_transfer(&self, pe: Pe, bytes: usize, is_fetch: bool) {
        self.tracer.iter().for_each(|tracer| tracer.moved(pe, bytes, is_fetch));
    }

    /// Logs that it changes a word of `pe` that is outside symmetric memory, and has some unique `name`.
    pub fn trace_signal(&self, pe: Pe, name: Offset, signal: Signal) {
        self.tracer.iter().for_each(|tracer| tracer.wrote(pe, name, 8, Some(signal.into())));
    }

    /// Logs that it has waited for such a word of this PE, which is this far past its threshold.
    pub fn trace_wait(&self, name: Offset, surplus: u64) {
        if let Some(tracer) = &self.tracer {
            tracer.saw(0, self.locality.me(), name, 8);
            tracer.passed_threshold(surplus);
        }
    }

    /// Logs that it is a collective call of no team, which all members know by `key`.
    pub fn trace_collective(&self, key: u64) {
        self.tracer.iter().for_each(|tracer| tracer.met(key));
    }

    /// Ends the job, if mistakes are looked for.
    pub fn report_mistake(&self, problem: impl Display) {
        if let Some(checker) = &self.checker {
            checker.refuse(problem);
        }
    }

    /// Delivers what is being held back.
    pub fn deliver(&self) {
        self.reorder.iter().for_each(|reorder| reorder.quiet());
    }

    /// The same, as a quiet of every context.
    pub fn quiet_all(&self) {
        self.checker.iter().for_each(Checker::quiet_all);
        self.deliver();
    }

    /// Notes that this PE enters a barrier. The checker and the reordering take it to complete the default
    /// context alone, and explain that where a shared context has outstanding operations.
    #[cold]
    pub fn note_barrier(&self) {
        if let Some(checker) = &self.checker {
            checker.note_barrier();
        }
        let is_first = || {
            self.has_explained_barrier.with(0, |mut flag| std::mem::replace(flag.one::<u8>(), 1))
                == 0
        };
        if self.reorder.as_ref().is_some_and(|reorder| reorder.holds_shared()) && is_first() {
            let site = Site::current_or_unknown();
            let quiet = if site.routine.starts_with("shmem") {
                "shmem_ctx_quiet"
            } else {
                "Context::quiet"
            };
            say(format_args!(
                "farside: {} enters {site} with outstanding operations on a context that it created. \
                 Without --reorder Farside's barrier completes them, but the standard does not promise \
                 that. If the program relies on it, call {quiet} on that context before the barrier.",
                self.locality.me()
            ));
        }
    }

    /// Notes that the program can store into the memory of `pe` from now on. Earlier fences order
    /// those stores too.
    pub fn expose(&self, pe: Pe) {
        if pe != self.locality.me() && lock(&self.exposed).insert(pe) {
            self.checker.iter().for_each(|checker| checker.expose(pe));
            self.deliver();
        }
    }

    /// Notes that this PE has taken the lock in `word`.
    pub fn locked(&self, word: Offset) {
        self.checker.iter().for_each(|checker| checker.locked(word));
        self.tracer.iter().for_each(|tracer| tracer.saw(0, Pe(0), word, 8));
    }

    /// Notes that it is about to pass that lock on.
    pub fn unlocking(&self, word: Offset) {
        self.checker.iter().for_each(|checker| checker.unlocking(word));
        self.tracer.iter().for_each(|tracer| tracer.wrote(Pe(0), word, 8, None));
    }
}
