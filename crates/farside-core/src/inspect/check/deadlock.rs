//! Deadlock detection: finding that every PE waits, and that nothing is left to end any wait.
//!
//! Invariant: a PE's `changes` grows whenever the PE may have written anything. Its `polls` grows
//! only after each of its waiting threads has found its condition false again, with nothing of its own on the network. So if every PE's
//! `polls` grows while no PE's `changes` does, no wait will ever end.

use crate::error::Result;
use crate::inspect::shared_mutex::SharedMutexes;
use crate::memory::regions::RegionId;
use crate::os::file::SharedFile;
use crate::os::instrumentation::recorder;
use crate::os::threads;
use crate::os::threads::ThreadActivity;
use crate::pe::{Locality, Pe};
use crate::progress::poll_list::without_queues;
use crate::protocol::{Network, NetworkStream};
use crate::sync::lock;
use bytemuck::{Pod, Zeroable};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

/// How many times each PE must poll without any change before a deadlock is reported. Once would be
/// enough; the rest allow for a signal handler or another process that was about to write.
const POLLS_BEFORE_REPORT: u64 = 5;
/// The same if a message may be on its way, through the network or through MPI.
const POLLS_WITH_MESSAGES: u64 = 15;

/// What one PE publishes about its waits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WaitStatus {
    changes: u64,
    polls: u64,
    waiting_threads: u64,
}

#[derive(Default)]
struct Waits {
    /// By thread id: whether the thread has polled since `polls` last grew.
    has_polled: BTreeMap<i32, bool>,
    moves: u64,
}

pub struct DeadlockDetector {
    locality: Locality,
    statuses: SharedMutexes,
    network: OnceLock<(Arc<Network>, NetworkStream)>,
    waits: Mutex<Waits>,
    /// On PE 0: every PE's status, as of the last time that some PE's `changes` was seen to grow.
    baseline: Mutex<Vec<WaitStatus>>,
}

impl DeadlockDetector {
    pub fn new(file: &SharedFile, locality: Locality) -> Result<Self> {
        let statuses = SharedMutexes::map(file, locality.node().size(), size_of::<WaitStatus>())?;
        let (network, waits, baseline) = Default::default();
        Ok(Self { locality, statuses, network, waits, baseline })
    }

    pub fn connect(&self, network: &Arc<Network>) {
        self.network.get_or_init(|| (network.clone(), network.shared_stream()));
    }

    fn with_own_status<T>(&self, work: impl FnOnce(&mut WaitStatus) -> T) -> T {
        self.statuses.with(self.locality.index(), |mut contents| work(contents.one()))
    }

    /// Answers PE 0's question for this PE's status.
    pub fn serve(&self, message: &mut [u8]) -> Option<()> {
        let status = self.with_own_status(|status| *status);
        (message.len() == size_of_val(&status))
            .then(|| message.copy_from_slice(bytemuck::bytes_of(&status)))
    }

    fn status_of(&self, pe: Pe) -> Option<WaitStatus> {
        if let Some(index) = self.locality.index_of(pe) {
            return Some(self.statuses.with(index, |mut contents| *contents.one()));
        }
        let ((_, stream), mut status) = (self.network.get()?, WaitStatus::zeroed());
        let message = bytemuck::bytes_of_mut(&mut status);
        without_queues(|| stream.exchange_message(pe, RegionId::WAITS, message));
        Some(status)
    }

    /// Notes that this thread's wait is over.
    pub fn woke(&self) {
        let has_polled = &mut lock(&self.waits).has_polled;
        if !has_polled.is_empty() && has_polled.remove(&threads::id()).is_some() {
            self.with_own_status(|status| {
                (status.changes, status.waiting_threads) =
                    (status.changes + 1, has_polled.len() as u64)
            });
        }
    }

    /// Notes that this thread's wait is still unsatisfied. `moves` counts the PE's background
    /// work. On PE 0, returns whether there is a deadlock.
    pub fn poll(&self, moves: u64) -> bool {
        let is_idle = self.network.get().is_none_or(|(network, _)| network.is_idle());
        let mut waits = lock(&self.waits);
        let is_new = waits.has_polled.insert(threads::id(), true).is_none();
        let mut has_changed = is_new | (std::mem::replace(&mut waits.moves, moves) != moves);
        let mut have_all_polled =
            is_idle && waits.has_polled.values().all(|&has_polled| has_polled);
        for thread in threads::all().filter(|thread| !waits.has_polled.contains_key(&thread.id)) {
            match thread.activity() {
                ThreadActivity::Running if thread.is_ours => have_all_polled = false,
                ThreadActivity::Running | ThreadActivity::Sleeping => {
                    has_changed |= !thread.is_ours
                }
                ThreadActivity::Blocked => {}
            }
        }
        self.with_own_status(|status| {
            status.changes += u64::from(has_changed);
            status.polls += u64::from(have_all_polled);
            status.waiting_threads = waits.has_polled.len() as u64;
        });
        if have_all_polled {
            waits.has_polled.values_mut().for_each(|has_polled| *has_polled = false);
        }
        drop(waits);
        self.locality.me() == Pe(0) && self.find_deadlock()
    }

    fn find_deadlock(&self) -> bool {
        let Ok(mut baseline) = self.baseline.try_lock() else { return false };
        // The first PE that is not waiting ends the round, so a job that is working pays for few messages.
        let waiting = |pe| self.status_of(Pe(pe)).filter(|status| status.waiting_threads > 0);
        let now: Option<Vec<_>> = (0..self.locality.world().size()).map(waiting).collect();
        let Some(now) = now else { return false };
        if !now.iter().map(|status| status.changes).eq(baseline.iter().map(|status| status.changes))
        {
            *baseline = now;
            return false;
        }
        let has_messages = self.network.get().is_some() || recorder().is_some();
        let polls = if has_messages { POLLS_WITH_MESSAGES } else { POLLS_BEFORE_REPORT };
        now.iter().zip(&*baseline).all(|(now, then)| now.polls >= then.polls + polls)
    }
}
