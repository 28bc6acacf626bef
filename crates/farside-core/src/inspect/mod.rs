//! Inspecting a job: `--check`, `--reorder` and `--trace`.
//!
//! While any of them is on, no PE counts as directly reachable. The front ends' fast paths then
//! fail the reachability test that they make anyway, so every operation of the program goes through
//! a stream, where it can be observed.

mod call;
mod check;
mod collective;
mod direct;
mod reorder;
mod shared_mutex;
mod stream;
pub mod trace;

pub use call::CallGuard;
pub use check::transfers::{IncompleteTransfer, MAX_TRANSFERS};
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

/// One PE's checker, tracer and reordering, whichever of them are on.
pub struct Inspector {
    locality: Locality,
    memory: LateMemory,
    checker: Option<Checker>,
    tracer: Option<Tracer>,
    reorder: Option<Arc<Reorder>>,
    /// Whether some PE of the node has printed the note in [`Self::note_barrier`], which is printed
    /// only once.
    has_explained_barrier: SharedMutexes,
    /// The peers whose memory the program has a pointer to.
    exposed: Mutex<BTreeSet<Pe>>,
    /// The number of the latest call of each active set, by the set's name.
    active_sets: Mutex<BTreeMap<u64, u64>>,
}

impl Inspector {
    /// The inspector that `config` asks for, if any. `fatal` ends the job when the checker finds a
    /// mistake in the program.
    pub fn new(
        config: &Config,
        file: &SharedFile,
        locality: Locality,
        fatal: Fatal,
    ) -> Result<Option<Arc<Self>>> {
        if config.modes() == 0 {
            return Ok(None);
        }
        let memory = LateMemory::default();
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
            exposed: Mutex::default(),
            active_sets: Mutex::default(),
        })))
    }

    /// Starts inspecting, once symmetric memory exists. All PEs must pass the same `seed` and the
    /// same `job` id.
    pub fn offer(&self, memory: &Arc<Memory>, seed: u64, job: u64) {
        if let Some(reorder) = &self.reorder {
            reorder.seed(digest((seed, self.locality.me())));
        }
        if let Some(tracer) = &self.tracer {
            tracer.set_job_id(job);
        }
        self.memory.set(memory);
    }

    /// Whether `--check` is on.
    #[inline]
    pub fn checks(&self) -> bool {
        self.checker.is_some()
    }

    /// Whether `--trace` is on.
    #[inline]
    pub fn traces(&self) -> bool {
        self.tracer.is_some()
    }

    /// Whether `--reorder` is on.
    #[inline]
    pub fn reorders(&self) -> bool {
        self.reorder.is_some()
    }

    /// A new seed derived from the reordering seed, for code that makes its own random choices.
    pub fn new_seed(&self) -> u64 {
        self.reorder.as_ref().map_or(0, |reorder| reorder.new_seed())
    }

    /// Traces a transfer to `pe` (from `pe`, if `is_fetch`) that the current call makes without a
    /// stream.
    pub fn trace_transfer(&self, pe: Pe, bytes: usize, is_fetch: bool) {
        if let Some(tracer) = &self.tracer {
            tracer.moved(pe, bytes, is_fetch);
        }
    }

    /// Traces that the current call signals a word of `pe` outside symmetric memory. `name` is a
    /// unique stand-in for the word's offset.
    pub fn trace_signal(&self, pe: Pe, name: Offset, signal: Signal) {
        if let Some(tracer) = &self.tracer {
            tracer.wrote(pe, name, 8, Some(signal.into()));
        }
    }

    /// Traces that the current call has waited for a word of this PE, named as in
    /// [`Self::trace_signal`]. The word exceeded the awaited threshold by `surplus`.
    pub fn trace_wait(&self, name: Offset, surplus: u64) {
        if let Some(tracer) = &self.tracer {
            tracer.saw(0, self.locality.me(), name, 8);
            tracer.passed_threshold(surplus);
        }
    }

    /// Traces that the current call is a collective call outside any team. All members pass the
    /// same `key`.
    pub fn trace_collective(&self, key: u64) {
        if let Some(tracer) = &self.tracer {
            tracer.joined_collective(key);
        }
    }

    /// Under `--check`, reports `problem` and ends the job. Otherwise does nothing.
    pub fn report_mistake(&self, problem: impl Display) {
        if let Some(checker) = &self.checker {
            checker.fail(problem);
        }
    }

    /// Delivers all operations that `--reorder` is delaying.
    pub fn deliver(&self) {
        if let Some(reorder) = &self.reorder {
            reorder.quiet();
        }
    }

    /// Like [`Self::deliver`], and also tells the checker that every context is complete.
    pub fn quiet_all(&self) {
        if let Some(checker) = &self.checker {
            checker.quiet_all();
        }
        self.deliver();
    }

    /// Notes that this PE enters a barrier. Under `--check` and `--reorder`, a barrier completes
    /// only the default context, as the standard says. If a shared context has outstanding
    /// operations, the user is told about this difference from a normal run.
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

    /// Notes that the program has a pointer into the memory of `pe`, and can store there from now
    /// on. Earlier fences must order those stores too, so delayed operations are delivered now.
    pub fn expose(&self, pe: Pe) {
        if pe != self.locality.me() && lock(&self.exposed).insert(pe) {
            if let Some(checker) = &self.checker {
                checker.expose(pe);
            }
            self.deliver();
        }
    }

    /// Notes that this PE has taken the lock in `word`.
    pub fn locked(&self, word: Offset) {
        if let Some(checker) = &self.checker {
            checker.locked(word);
        }
        if let Some(tracer) = &self.tracer {
            tracer.saw(0, Pe(0), word, 8);
        }
    }

    /// Notes that this PE is about to release the lock in `word`.
    pub fn unlocking(&self, word: Offset) {
        if let Some(checker) = &self.checker {
            checker.unlocking(word);
        }
        if let Some(tracer) = &self.tracer {
            tracer.wrote(Pe(0), word, 8, None);
        }
    }
}
