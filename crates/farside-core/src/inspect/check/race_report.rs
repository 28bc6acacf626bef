//! Explains a race to the user, and suggests a fix.

use super::Checker;
use super::access::{
    ATOMIC, BACKGROUND, BUFFER, ByteId, PLAIN, RecordedAccess, SYNCHRONOUS, UNRESOLVED, WINDOW,
    WRITES,
};
use super::histories::{Histories, Race};
use super::history::Conflict;
use super::plain::site_of;
use super::races::RaceDetector;
use crate::memory::Offset;
use crate::pe::Pe;
use crate::site::{Caller, Site};
use crate::sync::lock;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// Why a program that relies on a barrier for a shared context works, and is still reported.
pub const BARRIER_NOTE: &str = "Farside's barrier completes shared contexts, but the standard \
                                promises that only for the default context.";

impl Checker {
    /// Queues the races that the calling thread's queries have found, apart from those on memory that has been freed and allocated again.
    #[cold]
    pub(super) fn keep_real_races(&self, races: &mut RaceDetector) {
        let mut found = std::mem::take(&mut races.races);
        found.retain(|Race { conflict: Conflict { earlier, later, .. }, .. }| {
            let (is_own, address) =
                (earlier.origin == later.origin, ByteId(earlier.start.max(later.start)).address());
            let was_freed =
                races.threads.recorder.zip(address).is_some_and(|(recorder, address)| {
                    (recorder.was_freed)(address, earlier.generation.min(later.generation)) != 0
                });
            let may_be_two_threads =
                earlier.thread != later.thread || races.threads.is_shared(later.thread);
            !(is_own && may_be_two_threads && was_freed)
        });
        self.found.add(found);
    }

    /// Reports the races that have been queued.
    #[inline]
    pub(super) fn report_found(&self) {
        if let Some(histories) = &self.histories
            && self.found.is_any()
            && self.is_active.load(Relaxed)
        {
            self.found.take().into_iter().for_each(|race| self.judge(histories, race));
        }
    }

    #[cold]
    fn judge(&self, histories: &Histories, mut race: Race) {
        if let Some(clock) = &mut race.excuse {
            // This thread may be in a wait that holds the lock.
            let Ok(state) = self.state.try_lock() else { return self.found.add([race]) };
            if state
                .races
                .as_ref()
                .is_some_and(|races| races.has_arrived(&race.conflict.earlier, clock))
            {
                return;
            }
        }
        self.report_race(histories, race);
    }

    #[cold]
    fn report_race(&self, histories: &Histories, Race { pe, mut conflict, .. }: Race) {
        let Conflict { earlier, later, .. } = &mut conflict;
        if earlier.site != UNRESOLVED && later.site != UNRESOLVED {
            lock(&histories.settled).insert([earlier.site, later.site]);
        }
        if self.is_blind && earlier.origin != later.origin {
            return;
        }
        // Records on two streams may reach another node out of order.
        if earlier.thread == later.thread && { earlier.time } > { later.time } {
            std::mem::swap(earlier, later);
        }
        let site = |access: &RecordedAccess| match access.site {
            UNRESOLVED if usize::from(access.origin) == self.locality.me().0 => {
                site_of(access.number as usize, access.is(WRITES)).to_string()
            }
            UNRESOLVED => "a load or a store".into(),
            index => histories.sites.text(index),
        };
        let sites = [site(earlier), site(later)];
        let Range { start, end } = earlier.common_bytes(later).unwrap_or(later.start..later.end);
        let len = (end - start) as usize;
        let object = match ByteId(start).address() {
            None => self.name(Offset(start), len),
            Some(address) => self
                .windows
                .name(pe, address, len)
                .unwrap_or_else(|| format!("{len} bytes of a local buffer at {address:#x}")),
        };
        let sites = sites.each_ref().map(String::as_str);
        let text =
            Explanation { pe, conflict, sites }.text(&object, self.is_instrumented.load(Relaxed));
        // The race need not have anything to do with the call that this thread is in.
        let current = Site::current().filter(|site| site.to_string() == sites[1]);
        current
            .unwrap_or_else(|| Site::of("--check", "", Caller::Named("")))
            .as_current(|| self.reports.report_race(sites, text));
    }
}

struct Explanation<'a> {
    pe: Pe,
    conflict: Conflict,
    sites: [&'a str; 2],
}

impl Explanation<'_> {
    fn text(&self, object: &str, is_instrumented: bool) -> String {
        let Conflict { earlier, later, knew_of_earlier, .. } = &self.conflict;
        let are_threads = earlier.origin == later.origin
            && earlier.thread != later.thread
            && !earlier.is(BACKGROUND)
            && !later.is(BACKGROUND);
        let line = |access: &RecordedAccess, site: &str, thread: &str| {
            let verb = if access.is(WRITES) { "writes" } else { "reads" };
            let how = if access.is(ATOMIC) { " atomically" } else { "" };
            let thread = if are_threads { thread } else { "" };
            format!("{thread}{} {verb} it{how} in {site}", Pe(access.origin.into()))
        };
        let is_in_c =
            self.sites.iter().any(|site| site.starts_with("shmem") || site.starts_with("MPI"));
        let doubt = match is_in_c && !is_instrumented && !knew_of_earlier {
            true => {
                "\n  If the program orders them by polling with loads, or by other means outside the library, this \
                 report may be false. The checker sees those in a program that is built with oshcc --check."
            }
            false => "",
        };
        format!(
            "race on {object} on {}\n  {}\n  {}\n  {}{doubt}",
            self.pe,
            line(earlier, self.sites[0], "a thread of "),
            line(later, self.sites[1], "another thread of "),
            self.cure(are_threads),
        )
    }

    /// The names of the fence and the quiet that apply to an access: C routines, Rust methods, plan steps or a window's flush.
    fn routines(access: &RecordedAccess, site: &str) -> [String; 2] {
        ["fence", "quiet"].map(|name| match (site.starts_with("shmem"), access.context) {
            _ if site.starts_with("MPI") => "MPI_Win_flush".into(),
            _ if access.is(WINDOW) => "a flush".into(),
            _ if site.starts_with("shmemx_plan") || site.starts_with("Plan") => {
                format!("for a {name} step")
            }
            (true, 0) => format!("shmem_{name}"),
            (true, _) => format!("shmem_ctx_{name} on that context"),
            (false, 0) => format!("Job::{name}"),
            (false, _) => format!("Context::{name} on that context"),
        })
    }

    fn cure(&self, are_threads: bool) -> String {
        let Conflict { earlier, later, knew_of_earlier, lacks_only_fence, spans_barrier } =
            &self.conflict;
        let [first, second] = [earlier, later].map(|access| Pe(access.origin.into()));
        let [fence, quiet] = Self::routines(earlier, self.sites[0]);
        let is_background = earlier.is(BACKGROUND) != later.is(BACKGROUND);
        if earlier.is(ATOMIC) && later.is(ATOMIC) {
            "Atomics are atomic only with those of the same type and width. Cure: use one type for both.".into()
        } else if *spans_barrier {
            format!("{BARRIER_NOTE} Cure: {first} calls {quiet} before the barrier.")
        } else if first == second && is_background && (earlier.is(BACKGROUND) || !knew_of_earlier) {
            "A plan or a nonblocking collective owns its buffers until its request is complete. Cure: wait for \
             the request first."
                .into()
        } else if !knew_of_earlier {
            self.cure_of_unordered(are_threads)
        } else if first == second && earlier.is(BUFFER) {
            format!(
                "The first call owns its buffer until it is complete. Cure: call {quiet} between them."
            )
        } else if first == second && earlier.is(WINDOW) {
            format!("The first may not be complete. Cure: call {quiet} between them.")
        } else if first == second && earlier.context != later.context && !later.is(PLAIN) {
            format!("Contexts are independent. Cure: call {quiet} after the first.")
        } else if first == second && earlier.obeys_fences() && later.obeys_fences() {
            format!("They may arrive in either order. Cure: call {fence} between them.")
        } else if first == second {
            format!(
                "The first may not be complete, and a fence orders only puts and atomics. Cure: call {quiet} between them."
            )
        } else if second == self.pe && *lacks_only_fence {
            format!(
                "{second} has heard from {first} since, but that may overtake the write. Cure: {first} calls \
                 {fence} before it signals {second}, or {quiet} before a sync."
            )
        } else {
            let fences = if earlier.is(WINDOW) {
                ""
            } else {
                "; a fence orders only the writes of one context to one PE"
            };
            format!(
                "{second} has heard from {first} since, but the first access may not be complete. Cure: {first} \
                 calls {quiet} before it tells {second}{fences}."
            )
        }
    }

    /// Either access may be meant to come first, so this cure holds for both orders.
    fn cure_of_unordered(&self, are_threads: bool) -> String {
        let accesses = [&self.conflict.earlier, &self.conflict.later];
        let is_window = accesses.iter().any(|access| access.is(WINDOW));
        let (who, means) = match (are_threads, is_window) {
            (true, _) => ("thread", "a mutex, a barrier of the threads or a join"),
            (_, true) => ("rank", "a fence, an exclusive lock or a message"),
            (_, false) => ("PE", "a barrier, a lock or a signal"),
        };
        let mut pending =
            accesses.into_iter().zip(self.sites).filter(|(access, _)| !access.is(SYNCHRONOUS));
        let completion = pending.next().map_or(String::new(), |(access, site)| {
            let [_, quiet] = Self::routines(access, site);
            format!(" A {who} whose transfer comes first calls {quiet} before that.")
        });
        format!("Nothing orders them. Cure: {means} between the two.{completion}")
    }
}
