//! Finding that every PE waits, and that nothing is left to end a wait.
//!
//! Invariant: a PE's `changes` grows whenever it may have written anything, and its `looks` only after
//! each of its waits has failed again. So if no PE's `changes` grows while every PE's `looks` does, no
//! wait will ever end.

use crate::error::Result;
use crate::inspect::shared_mutex::{SharedMutexes, Text};
use crate::os::file::SharedFile;
use crate::os::threads;
use crate::os::threads::Activity;
use crate::pe::{Locality, Pe};
use bytemuck::{Pod, Zeroable};
use std::collections::BTreeMap;
use std::fmt::Write;

/// The looks that each PE takes before the verdict. One would do; the rest cover a signal handler or
/// another process that was about to write.
const LOOKS: u64 = 5;
/// The PEs that the message lists one by one.
const LISTED: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Stall {
    changes: u64,
    looks: u64,
    waits: Text<1024>,
}

pub struct Deadlock {
    locality: Locality,
    stalls: SharedMutexes,
    /// By thread: what it waits for, and whether it has looked since `looks` last grew.
    waits: BTreeMap<i32, (String, bool)>,
    moves: u64,
    /// On PE 0: every PE's `changes`, and its `looks` when they were last seen to differ.
    baseline: Vec<(u64, u64)>,
}

impl Deadlock {
    pub fn new(file: &SharedFile, locality: Locality) -> Result<Self> {
        let stalls = SharedMutexes::map(file, locality.world().size(), size_of::<Stall>())?;
        Ok(Self { locality, stalls, waits: BTreeMap::new(), moves: 0, baseline: Vec::new() })
    }

    fn stall<T>(&self, pe: Pe, work: impl FnOnce(&mut Stall) -> T) -> T {
        self.stalls.with(pe.0, |mut contents| work(contents.one()))
    }

    /// Notes that this thread's wait is over.
    pub fn woke(&mut self) {
        if !self.waits.is_empty() && self.waits.remove(&threads::id()).is_some() {
            self.stall(self.locality.me(), |stall| stall.changes += 1);
        }
    }

    /// Notes that this thread's `wait` has failed again. `moves` counts the PE's background work.
    /// Returns the report, on PE 0, if there is a deadlock.
    pub fn look(&mut self, wait: String, moves: u64) -> Option<String> {
        let is_new = self.waits.insert(threads::id(), (wait, true)).is_none();
        let mut has_changed = is_new | (std::mem::replace(&mut self.moves, moves) != moves);
        let mut is_complete = self.waits.values().all(|(_, has_looked)| *has_looked);
        for thread in threads::all().filter(|thread| !self.waits.contains_key(&thread.id)) {
            match thread.activity() {
                Activity::Running if thread.is_ours => is_complete = false,
                Activity::Running | Activity::Sleeping => has_changed |= !thread.is_ours,
                Activity::Blocked => {}
            }
        }
        let waits: Vec<_> = self.waits.values().map(|(wait, _)| wait.as_str()).collect();
        self.stall(self.locality.me(), |stall| {
            stall.changes += u64::from(has_changed);
            stall.looks += u64::from(is_complete);
            stall.waits = Text::new(&waits.join("; and in another thread, "));
        });
        self.waits.values_mut().filter(|_| is_complete).for_each(|wait| wait.1 = false);
        (self.locality.me() == Pe(0)).then(|| self.judge())?
    }

    fn judge(&mut self) -> Option<String> {
        let pes = (0..self.locality.world().size()).map(Pe);
        let now: Vec<_> =
            pes.clone().map(|pe| self.stall(pe, |stall| (stall.changes, stall.looks))).collect();
        if !now.iter().map(|pair| pair.0).eq(self.baseline.iter().map(|pair| pair.0)) {
            self.baseline = now;
            return None;
        }
        now.iter().zip(&self.baseline).all(|(now, then)| now.1 >= then.1 + LOOKS).then(|| {
            // Neighbours that wait alike share a line.
            let waits: Vec<_> =
                pes.map(|pe| (pe.0, self.stall(pe, |stall| stall.waits.to_string()))).collect();
            let (mut text, mut runs) =
                ("deadlock: every PE is waiting".to_owned(), waits.chunk_by(|a, b| a.1 == b.1));
            for run in runs.by_ref().take(LISTED) {
                let _ = match run {
                    [(first, wait), _, .., (last, _)] => {
                        write!(text, "\n  each of PE {first} to PE {last} {wait}")
                    }
                    _ => run.iter().try_for_each(|(pe, wait)| write!(text, "\n  PE {pe} {wait}")),
                };
            }
            runs.next()
                .map_or(text.clone(), |run| format!("{text}\n  and so on, from PE {}", run[0].0))
        })
    }
}
