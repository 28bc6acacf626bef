//! The tracer: it writes each call to the PE's log. The commands turn logs into a timeline and a report.

pub mod log;

use crate::error::{Error, Result};
use crate::inspect::shared_mutex::{SharedMutexes, Text};
use crate::memory::Offset;
use crate::os::mapping::{Alignment, Mapping};
use crate::pe::{Locality, Pe};
use crate::site::Site;
use crate::sync::atomic::Update;
use crate::transport::shm::Atomic;
use log::{Event, Header, Log, NO_THRESHOLD, NOBODY, SITES, SIZES, Words};
use std::cell::Cell;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

/// Tests that follow each other this closely, in nanoseconds, are one wait.
const POLLING: u64 = 5000;

const NAME: [&str; 2] = ["farside-pe-", ".log"];

/// Whether a file is named as a log is.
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
pub struct Open {
    number: u64,
    /// When this call began. Its event may be that of a run of tests.
    start: u64,
    blocked: u64,
    event: Event,
    has_failed: bool,
}

thread_local! {
    static THREAD: Cell<Option<u16>> = const { Cell::new(None) };
    static OPEN: Cell<Option<Open>> = const { Cell::new(None) };
    /// The last call, if it was a test that failed.
    static FAILED: Cell<Option<Open>> = const { Cell::new(None) };
}

fn edit(change: impl FnOnce(&mut Open)) {
    if let Some(mut open) = OPEN.get() {
        change(&mut open);
        OPEN.set(Some(open));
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
        let (path, pes) =
            (directory.join(NAME.join(&locality.me().0.to_string())), locality.world().size());
        let map = || {
            std::fs::create_dir_all(directory)?;
            // A job that is still running keeps its own.
            let _ = std::fs::remove_file(&path);
            let file = std::fs::File::create_new(&path)?;
            // A full disk is an error now, and not SIGBUS later.
            nix::fcntl::posix_fallocate(&file, 0, Log::file_bytes(pes) as i64)?;
            Mapping::shared(file.as_fd(), 0, Log::file_bytes(pes), Alignment::ANY)
        };
        let mapping = map().map_err(|source| Error::NoTrace { path: path.clone(), source })?;
        let tracer =
            Self { log: SharedMutexes::new(mapping, Log::bytes(pes)), pes, threads: 0.into() };
        let words: Vec<_> =
            std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        tracer.with(|Log { header, .. }| {
            (header.version, header.command) =
                (Text::new(&Header::current_version()), Text::new(&words.join(" ")));
            (header.pe, header.pes, header.opened) = (locality.me().0 as u32, pes as u32, now());
        });
        Ok(tracer)
    }

    #[inline]
    fn with<T>(&self, work: impl FnOnce(Log) -> T) -> T {
        self.log.with(0, |contents| work(Log::new(contents, self.pes)))
    }

    pub(super) fn name_job(&self, job: u64) {
        self.with(|log| log.header.job = job);
    }

    /// Begins a call, and returns the one that it interrupts.
    pub(super) fn begin(&self, site: &Site) -> Option<Open> {
        let thread = THREAD.get().unwrap_or_else(|| self.threads.fetch_add(1, Relaxed));
        THREAD.set(Some(thread));
        let (index, start) = (site.index.min(SITES - 1), now());
        let goes_on =
            |last: &Open| usize::from(last.event.site) == index && start < last.event.end + POLLING;
        let (wrote, saw) = (Words::NONE, [Words::NONE; 2]);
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
            peer: NOBODY,
            site: index as u16,
            thread,
        };
        OPEN.replace(Some(self.with(|Log { header, tallies, ring, .. }| {
            let tally = &mut tallies[index];
            if tally.routine.is_empty() {
                let (routine, place) = if index == SITES - 1 {
                    ("other calls", "")
                } else {
                    (site.routine, &*site.place)
                };
                (tally.routine, tally.place) = (Text::new(routine), Text::new(place));
            }
            tally.calls += 1;
            if let Some(last) = FAILED.take().filter(goes_on) {
                return Open { start: last.event.end, blocked: 0, has_failed: false, ..last };
            }
            ring[header.events as usize % ring.len()] = event;
            header.events += 1;
            Open { number: header.events - 1, start, blocked: 0, event, has_failed: false }
        })))
    }

    /// Ends it, and goes back to the one that it interrupted.
    pub(super) fn end(&self, outer: Option<Open>) {
        let Some(mut open) = OPEN.replace(outer) else { return };
        open.event.end = now().max(open.start);
        let time = open.event.end - open.start;
        let blocked = if open.has_failed { time } else { open.blocked.min(time) };
        open.event.blocked += blocked;
        FAILED.set(open.has_failed.then_some(open));
        self.with(|Log { header, tallies, ring, .. }| {
            let tally = &mut tallies[usize::from(open.event.site)];
            (tally.time, tally.blocked) = (tally.time + time, tally.blocked + blocked);
            if header.events - open.number <= ring.len() as u64 {
                ring[open.number as usize % ring.len()] = open.event;
            }
        });
    }

    /// Counts a message of the current call to `pe`, or from it.
    pub(super) fn moved(&self, pe: Pe, bytes: usize, is_fetch: bool) {
        edit(|Open { event, .. }| {
            event.peer =
                if event.bytes == 0 || event.peer == pe.0 as u32 { pe.0 as u32 } else { NOBODY };
            event.bytes += bytes as u64;
        });
        self.with(|Log { header, traffic, .. }| {
            let traffic = &mut traffic[pe.0];
            *if is_fetch { &mut traffic.fetched } else { &mut traffic.sent } += bytes as u64;

            header.sizes[(bytes.next_power_of_two().ilog2() as usize).min(SIZES - 1)] += 1;
        });
    }

    pub(super) fn wrote(&self, pe: Pe, Offset(offset): Offset, len: usize, how: Option<Atomic>) {
        edit(|Open { event, .. }| {
            event.wrote = Words { offset, pe: pe.0 as u32, len: len as u32 };
            (event.added, event.stored) = match how {
                Some(Atomic::Update(Update::Add(value))) => (value, 0),
                Some(Atomic::Store(value) | Atomic::Swap(value)) => (0, value),
                _ => (0, 0),
            };
        });
    }

    pub(super) fn passed_threshold(&self, surplus: u64) {
        edit(|open| open.event.surplus = surplus);
    }

    /// The call has seen these words change, unless it is a test that has failed.
    pub(super) fn saw(&self, which: usize, pe: Pe, Offset(offset): Offset, len: usize) {
        let words = Words { offset, pe: pe.0 as u32, len: len.try_into().unwrap_or(u32::MAX) };
        edit(|open| open.event.saw[which] = if open.has_failed { Words::NONE } else { words });
    }

    pub(super) fn met(&self, key: u64) {
        edit(|Open { event, .. }| {
            event.collective = if event.collective == 0 { key | 1 } else { event.collective }
        });
    }

    pub(super) fn blocked(&self, time: Duration) {
        edit(|open| open.blocked += time.as_nanos() as u64);
    }

    pub(super) fn failed_test(&self) {
        edit(|open| open.has_failed = true);
    }
}
