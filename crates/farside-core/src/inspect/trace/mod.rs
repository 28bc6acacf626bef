//! The tracer, which writes each call to the PE's log. The command-line tools turn the logs into a
//! timeline and a report.

pub mod log;

use crate::error::{Error, Result};
use crate::inspect::shared_mutex::{SharedMutexes, Text};
use crate::memory::Offset;
use crate::os::mapping::{Alignment, Mapping};
use crate::pe::{Locality, Pe};
use crate::site::Site;
use crate::sync::atomic::Update;
use crate::transport::shm::Atomic;
use log::{ByteRange, Event, Log, LogHeader, NO_PE, NO_THRESHOLD, SITES, SIZES};
use std::cell::Cell;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

/// A test that begins within this many nanoseconds of a failed test at the same site continues that
/// test's event. A polling loop thus appears as one wait.
const MAX_POLLING_GAP: u64 = 5000;

/// A log's file name, before and after the PE's number.
const NAME: [&str; 2] = ["farside-pe-", ".log"];

/// Whether `path` has the file name of a trace log.
pub fn is_log(path: &Path) -> bool {
    let number = || {
        path.file_name()?
            .to_str()?
            .strip_prefix(NAME[0])?
            .strip_suffix(NAME[1])?
            .parse::<u32>()
            .ok()
    };
    number().is_some()
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(1, |time| time.as_nanos() as u64)
}

/// The call that a thread is in.
#[derive(Clone, Copy)]
pub struct CurrentCall {
    number: u64,
    /// When this call began. In a polling loop, `event` began earlier, with the first test.
    start: u64,
    blocked: u64,
    event: Event,
    has_failed: bool,
}

thread_local! {
    static THREAD: Cell<Option<u16>> = const { Cell::new(None) };
    static CURRENT_CALL: Cell<Option<CurrentCall>> = const { Cell::new(None) };
    /// The last call, if it was a test that failed.
    static LAST_FAILED_TEST: Cell<Option<CurrentCall>> = const { Cell::new(None) };
}

fn edit(change: impl FnOnce(&mut CurrentCall)) {
    if let Some(mut call) = CURRENT_CALL.get() {
        change(&mut call);
        CURRENT_CALL.set(Some(call));
    }
}

/// One PE's tracer.
pub struct Tracer {
    log: SharedMutexes,
    pes: usize,
    threads: AtomicU16,
}

impl Tracer {
    pub(super) fn new(directory: &Path, locality: Locality) -> Result<Self> {
        let path = directory.join(NAME.join(&locality.me().0.to_string()));
        let pes = locality.world().size();
        let map = || {
            std::fs::create_dir_all(directory)?;
            // Unlink an old log instead of truncating it, since a job that is still running may
            // have it mapped.
            let _ = std::fs::remove_file(&path);
            let file = std::fs::File::create_new(&path)?;
            // Allocate the blocks, so that a full disk is an error now instead of SIGBUS later.
            nix::fcntl::posix_fallocate(&file, 0, Log::file_bytes(pes) as i64)?;
            Mapping::shared(file.as_fd(), 0, Log::file_bytes(pes), Alignment::ANY)
        };
        let mapping = map().map_err(|source| Error::NoTrace { path: path.clone(), source })?;
        let tracer =
            Self { log: SharedMutexes::new(mapping, Log::bytes(pes)), pes, threads: 0.into() };
        let words: Vec<_> =
            std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        tracer.with(|Log { header, .. }| {
            header.version = Text::new(&LogHeader::current_version());
            header.command = Text::new(&words.join(" "));
            header.pe = locality.me().0 as u32;
            header.pes = pes as u32;
            header.opened = now();
        });
        Ok(tracer)
    }

    #[inline]
    fn with<T>(&self, work: impl FnOnce(Log) -> T) -> T {
        self.log.with(0, |contents| work(Log::new(contents, self.pes)))
    }

    pub(super) fn set_job_id(&self, job: u64) {
        self.with(|log| log.header.job = job);
    }

    /// Begins a call, and returns the call that it interrupts, if any.
    pub(super) fn begin(&self, site: &Site) -> Option<CurrentCall> {
        let thread = THREAD.get().unwrap_or_else(|| self.threads.fetch_add(1, Relaxed));
        THREAD.set(Some(thread));
        let index = site.index.min(SITES - 1);
        let start = now();
        let continues = |last: &CurrentCall| {
            usize::from(last.event.site) == index && start < last.event.end + MAX_POLLING_GAP
        };
        let wrote = ByteRange::NONE;
        let saw = [ByteRange::NONE; 2];
        let event = Event {
            start,
            end: 0,
            blocked: 0,
            bytes: 0,
            collective: 0,
            wrote,
            added: 0,
            stored: 0,
            saw,
            surplus: NO_THRESHOLD,
            peer: NO_PE,
            site: index as u16,
            thread,
        };
        CURRENT_CALL.replace(Some(self.with(|Log { header, sites, ring, .. }| {
            let tally = &mut sites[index];
            if tally.routine.is_empty() {
                let (routine, place) = if index == SITES - 1 {
                    ("other calls", "")
                } else {
                    (site.routine, &*site.place)
                };
                (tally.routine, tally.place) = (Text::new(routine), Text::new(place));
            }
            tally.calls += 1;
            if let Some(last) = LAST_FAILED_TEST.take().filter(continues) {
                return CurrentCall {
                    start: last.event.end,
                    blocked: 0,
                    has_failed: false,
                    ..last
                };
            }
            ring[header.events as usize % ring.len()] = event;
            header.events += 1;
            CurrentCall { number: header.events - 1, start, blocked: 0, event, has_failed: false }
        })))
    }

    /// Ends the current call, and resumes `outer`, the call that it interrupted.
    pub(super) fn end(&self, outer: Option<CurrentCall>) {
        let Some(mut call) = CURRENT_CALL.replace(outer) else { return };
        call.event.end = now().max(call.start);
        let time = call.event.end - call.start;
        let blocked = if call.has_failed { time } else { call.blocked.min(time) };
        call.event.blocked += blocked;
        LAST_FAILED_TEST.set(call.has_failed.then_some(call));
        self.with(|Log { header, sites, ring, .. }| {
            let tally = &mut sites[usize::from(call.event.site)];
            tally.time += time;
            tally.blocked += blocked;
            if header.events - call.number <= ring.len() as u64 {
                ring[call.number as usize % ring.len()] = call.event;
            }
        });
    }

    /// Counts a message of the current call to `pe` (from `pe`, if `is_fetch`).
    pub(super) fn moved(&self, pe: Pe, bytes: usize, is_fetch: bool) {
        edit(|CurrentCall { event, .. }| {
            event.peer =
                if event.bytes == 0 || event.peer == pe.0 as u32 { pe.0 as u32 } else { NO_PE };
            event.bytes += bytes as u64;
        });
        self.with(|Log { header, traffic, .. }| {
            let traffic = &mut traffic[pe.0];
            *if is_fetch { &mut traffic.fetched } else { &mut traffic.sent } += bytes as u64;

            header.sizes[(bytes.next_power_of_two().ilog2() as usize).min(SIZES - 1)] += 1;
        });
    }

    /// Records that the current call wrote a word of `pe`, and `how`, if that is known.
    pub(super) fn wrote(&self, pe: Pe, Offset(offset): Offset, len: usize, how: Option<Atomic>) {
        edit(|CurrentCall { event, .. }| {
            event.wrote = ByteRange { offset, pe: pe.0 as u32, len: len as u32 };
            (event.added, event.stored) = match how {
                Some(Atomic::Update(Update::Add(value))) => (value, 0),
                Some(Atomic::Store(value) | Atomic::Swap(value)) => (0, value),
                _ => (0, 0),
            };
        });
    }

    pub(super) fn passed_threshold(&self, surplus: u64) {
        edit(|call| call.event.surplus = surplus);
    }

    /// Records that the current call has seen these words change, unless the call is a failed test.
    pub(super) fn saw(&self, which: usize, pe: Pe, Offset(offset): Offset, len: usize) {
        let words = ByteRange { offset, pe: pe.0 as u32, len: len.try_into().unwrap_or(u32::MAX) };
        edit(|call| call.event.saw[which] = if call.has_failed { ByteRange::NONE } else { words });
    }

    /// Records that the current call is the collective call that `key` identifies.
    pub(super) fn joined_collective(&self, key: u64) {
        edit(|CurrentCall { event, .. }| {
            event.collective = if event.collective == 0 { key | 1 } else { event.collective }
        });
    }

    pub(super) fn blocked(&self, time: Duration) {
        edit(|call| call.blocked += time.as_nanos() as u64);
    }

    pub(super) fn failed_test(&self) {
        edit(|call| call.has_failed = true);
    }
}
