//! Deadlock detection: finding that every PE waits, and that nothing is left to end any wait.
//!
//! Invariant: a PE's `changes` grows whenever the PE may have written anything. Its `polls` grows
//! only after each of its waiting threads has found its condition false again. So if every PE's
//! `polls` grows while no PE's `changes` does, no wait will ever end.

use crate::error::Result;
use crate::inspect::shared_mutex::{SharedMutexes, Text};
use crate::os::file::SharedFile;
use crate::os::threads;
use crate::os::threads::ThreadActivity;
use crate::pe::{Locality, Pe};
use bytemuck::{Pod, Zeroable};
use std::collections::BTreeMap;
use std::fmt::Write;

/// How many times each PE must poll without any change before a deadlock is reported. Once would be
/// enough; the rest allow for a signal handler or another process that was about to write.
const POLLS_BEFORE_REPORT: u64 = 5;
/// The maximum number of groups of PEs that the report lists.
const LISTED: usize = 64;

/// What one PE publishes about its waits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WaitStatus {
    changes: u64,
    polls: u64,
    waits: Text<1024>,
}

pub struct DeadlockDetector {
    locality: Locality,
    statuses: SharedMutexes,
    /// By thread id: what the thread waits for, and whether it has polled since `polls` last grew.
    waits: BTreeMap<i32, (String, bool)>,
    moves: u64,
    /// On PE 0: every PE's `changes` and `polls`, as of the last time that some PE's `changes` was
    /// seen to grow.
    baseline: Vec<(u64, u64)>,
}

impl DeadlockDetector {
    pub fn new(file: &SharedFile, locality: Locality) -> Result<Self> {
        let statuses = SharedMutexes::map(file, locality.world().size(), size_of::<WaitStatus>())?;
        Ok(Self { locality, statuses, waits: BTreeMap::new(), moves: 0, baseline: Vec::new() })
    }

    fn with_status<T>(&self, pe: Pe, work: impl FnOnce(&mut WaitStatus) -> T) -> T {
        self.statuses.with(pe.0, |mut contents| work(contents.one()))
    }

    /// Notes that this thread's wait is over.
    pub fn woke(&mut self) {
        if !self.waits.is_empty() && self.waits.remove(&threads::id()).is_some() {
            self.with_status(self.locality.me(), |status| status.changes += 1);
        }
    }

    /// Notes that this thread's `wait` is still unsatisfied. `moves` counts the PE's background
    /// work. On PE 0, returns the report if there is a deadlock.
    pub fn poll(&mut self, wait: String, moves: u64) -> Option<String> {
        let is_new = self.waits.insert(threads::id(), (wait, true)).is_none();
        let mut has_changed = is_new | (std::mem::replace(&mut self.moves, moves) != moves);
        let mut have_all_polled = self.waits.values().all(|(_, has_polled)| *has_polled);
        for thread in threads::all().filter(|thread| !self.waits.contains_key(&thread.id)) {
            match thread.activity() {
                ThreadActivity::Running if thread.is_ours => have_all_polled = false,
                ThreadActivity::Running | ThreadActivity::Sleeping => {
                    has_changed |= !thread.is_ours
                }
                ThreadActivity::Blocked => {}
            }
        }
        let waits: Vec<_> = self.waits.values().map(|(wait, _)| wait.as_str()).collect();
        self.with_status(self.locality.me(), |status| {
            status.changes += u64::from(has_changed);
            status.polls += u64::from(have_all_polled);
            status.waits = Text::new(&waits.join("; and in another thread, "));
        });
        if have_all_polled {
            for (_, has_polled) in self.waits.values_mut() {
                *has_polled = false;
            }
        }
        (self.locality.me() == Pe(0)).then(|| self.find_deadlock())?
    }

    fn find_deadlock(&mut self) -> Option<String> {
        let pes = (0..self.locality.world().size()).map(Pe);
        let now: Vec<_> = pes
            .clone()
            .map(|pe| self.with_status(pe, |status| (status.changes, status.polls)))
            .collect();
        if !now.iter().map(|pair| pair.0).eq(self.baseline.iter().map(|pair| pair.0)) {
            self.baseline = now;
            return None;
        }
        now.iter()
            .zip(&self.baseline)
            .all(|(now, then)| now.1 >= then.1 + POLLS_BEFORE_REPORT)
            .then(|| {
                // Consecutive PEs with the same wait share a line.
                let waits: Vec<_> = pes
                    .map(|pe| (pe.0, self.with_status(pe, |status| status.waits.to_string())))
                    .collect();
                let mut text = "deadlock: every PE is waiting".to_owned();
                let mut runs = waits.chunk_by(|a, b| a.1 == b.1);
                for run in runs.by_ref().take(LISTED) {
                    let _ = match run {
                        [(first, wait), _, .., (last, _)] => {
                            write!(text, "\n  each of PE {first} to PE {last} {wait}")
                        }
                        _ => {
                            run.iter().try_for_each(|(pe, wait)| write!(text, "\n  PE {pe} {wait}"))
                        }
                    };
                }
                runs.next().map_or(text.clone(), |run| {
                    format!("{text}\n  and so on, from PE {}", run[0].0)
                })
            })
    }
}
