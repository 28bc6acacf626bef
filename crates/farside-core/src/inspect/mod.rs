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
mod window;

pub use call::{CallGuard, in_background};
pub use check::{ByteId, CheckedTransfer, Checker, Completion, StreamId, SyncObject, WindowMemory};
pub use collective::{CollectiveId, Contribution};

use crate::config::Config;
use crate::error::{Fatal, Result};
use crate::kernel::hash::digest;
use crate::memory::{LateMemory, Memory, Offset};
use crate::os::file::SharedFile;
use crate::os::stdio::say;
use crate::pe::{Locality, Pe};
use crate::progress::waiter::Waiter;
use crate::site::Site;
use crate::sync::lock;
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
    checker: Option<Arc<Checker>>,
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
            .map(|_| Checker::new((config, file), locality, memory.clone(), fatal))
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
    pub fn offer(&self, memory: &Arc<Memory>, waiter: &Arc<Waiter>, seed: u64, job: u64) {
        if let Some(reorder) = &self.reorder {
            reorder.seed(digest((seed, self.locality.me())));
        }
        if let Some(tracer) = &self.tracer {
            tracer.set_job_id(job);
        }
        self.memory.set(memory);
        if let Some(checker) = &self.checker {
            checker.listen(waiter.clone());
            checker.set_active(true);
        }
    }

    /// The checker, if `--check` is on.
    #[inline]
    pub fn checker(&self) -> Option<&Arc<Checker>> {
        self.checker.as_ref()
    }

    /// Says whether this PE is in the job. The checker works only while it is.
    pub fn set_active(&self, is_active: bool) {
        if let Some(checker) = &self.checker {
            checker.set_active(is_active);
        }
    }

    /// Called as the process exits. Returns whether it must fail, because `--check=all` has reported mistakes.
    pub fn conclude(&self) -> bool {
        self.checker.as_ref().is_some_and(|checker| checker.reports.conclude())
    }

    /// Describes the locks that this PE holds, if the checker knows them.
    pub fn held_locks(&self) -> String {
        self.checker.as_ref().map_or(String::new(), |checker| checker.held_locks())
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

    /// Under `--check`, reports `problem` and ends the job. Otherwise does nothing.
    pub fn report_mistake(&self, problem: impl Display) {
        if let Some(checker) = &self.checker {
            checker.reports.fail(problem);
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
