//! Explains a race to the user, and suggests a fix.

use super::races::Race;
use super::shadow::{ATOMIC, RecordedAccess, SYNCHRONOUS, WRITES};
use crate::pe::Pe;

/// Why a program that relies on a barrier for a shared context works, and is still reported.
pub const BARRIER_NOTE: &str = "Farside's barrier completes shared contexts, but the standard \
                                promises that only for the default context.";

impl Race {
    /// The report of this race. `object` describes the bytes, and `site_of` gives an access's
    /// routine and source line.
    pub fn explain(&self, object: &str, site_of: impl Fn(&RecordedAccess) -> String) -> String {
        let line = |access: &RecordedAccess| {
            let verb = if access.is(WRITES) { "writes" } else { "reads" };
            let how = if access.is(ATOMIC) { " atomically" } else { "" };
            format!("{} {verb} it{how} in {}", Pe(access.origin.into()), site_of(access))
        };
        let cure = self.suggest_fix(&site_of(&self.earlier));
        format!(
            "race on {object} on {}\n  {}\n  {}\n  {cure}",
            self.pe,
            line(&self.earlier),
            line(&self.later)
        )
    }

    /// Suggests a fix. It names C routines, Rust methods or plan steps, to match the `site` of the
    /// earlier access.
    fn suggest_fix(&self, site: &str) -> String {
        let Self { pe, earlier, later, knew_of_earlier, lacks_only_fence, spans_barrier } = self;
        let [first, second] = [earlier, later].map(|access| Pe(access.origin.into()));
        let [fence, quiet] =
            ["fence", "quiet"].map(|name| match (site.starts_with("shmem"), earlier.context) {
                _ if site.starts_with("shmemx_plan") || site.starts_with("Plan") => {
                    format!("for a {name} step")
                }
                (true, 0) => format!("shmem_{name}"),
                (true, _) => format!("shmem_ctx_{name} on that context"),
                (false, 0) => format!("Job::{name}"),
                (false, _) => format!("Context::{name} on that context"),
            });
        if *spans_barrier {
            format!("{BARRIER_NOTE} Cure: {first} calls {quiet} before the barrier.")
        } else if first == second && earlier.context != later.context {
            format!("Contexts are independent. Cure: call {quiet} after the first.")
        } else if first == second && earlier.obeys_fences() && later.obeys_fences() {
            format!("They may arrive in either order. Cure: call {fence} between them.")
        } else if first == second {
            format!(
                "The first may not be complete, and a fence orders only puts and atomics. Cure: call {quiet} between them."
            )
        } else if !knew_of_earlier && earlier.is(SYNCHRONOUS) {
            format!(
                "Nothing orders them. Cure: a barrier, a lock, or a signal from {first} that {second} waits for."
            )
        } else if !knew_of_earlier {
            format!(
                "Nothing orders them. Cure: a barrier, a lock, or a signal from {first} that \
                 {second} waits for, before which {first} calls {quiet}."
            )
        } else if second == *pe && *lacks_only_fence {
            format!(
                "{second} has heard from {first} since, but that may overtake the write. Cure: {first} calls \
                 {fence} before it signals {second}, or {quiet} before a sync."
            )
        } else {
            format!(
                "{second} has heard from {first} since, but the first access may not be complete. Cure: {first} \
                 calls {quiet} before it tells {second}; a fence orders only the writes of one context to one PE."
            )
        }
    }
}
