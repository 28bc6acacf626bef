//! Inspecting collective calls.

use super::Inspector;
use super::check::{Extremes, SyncObject};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::kernel::hash::digest;
use crate::pe::PeSet;
use crate::sync::lock;
use std::fmt::Display;

/// One member's buffers and traffic in a collective call.
#[derive(Clone, Copy, Default)]
pub struct Contribution<'a> {
    /// The buffer that the call reads, if it is contiguous.
    pub source: Option<Bytes<'a, Read>>,
    /// The buffer that the call writes, if it is contiguous.
    pub dest: Option<Bytes<'a, Write>>,
    /// The number of bytes that this member sends to each other member.
    pub sent: usize,
}

/// Identifies one collective call, and this member's rank in it.
#[derive(Clone)]
pub struct CollectiveId {
    /// The PEs that take part.
    pub pe_set: PeSet,
    /// This PE's rank among them.
    pub rank: usize,
    /// The name of the call sequence, which is the same on all members.
    pub name: u64,
    /// The call's position in the sequence.
    pub number: u64,
}

impl CollectiveId {
    /// Successive calls get successive keys, so that they never share a clock in the checker.
    fn key(&self) -> u64 {
        digest((&self.pe_set, self.name)).wrapping_add(self.number)
    }
}

impl Inspector {
    /// The number of the next call of the active set that has this name.
    pub fn count_call(&self, name: u64) -> u64 {
        *lock(&self.active_sets).entry(name).and_modify(|count| *count += 1).or_default()
    }

    /// Traces and checks a blocking `call` before it runs. Under `--check` this waits for every
    /// member, to compare their calls.
    pub fn inspect_collective(
        &self,
        id: &CollectiveId,
        call: impl Display,
        contribution: Contribution,
        extremes: Extremes,
    ) -> Result<()> {
        if !self.memory.is_set() {
            return Ok(());
        }
        if let Some(tracer) = &self.tracer {
            tracer.joined_collective(id.key());
        }
        self.count_traffic(id, contribution.sent);
        let Some(checker) = &self.checker else { return Ok(()) };
        if let Some(source) = contribution.source {
            checker.check_buffer("source", source, false);
        }
        checker.inspect_collective(id.key(), (&id.pe_set, id.rank), call, extremes)?;
        if let Some(dest) = contribution.dest {
            checker.check_buffer("dest", dest.readable(), true);
        }
        Ok(())
    }

    /// Traces and checks a nonblocking `call` before its first step.
    pub fn begin_nonblocking(
        &self,
        id: &CollectiveId,
        call: impl Display,
        contribution: Contribution,
    ) {
        self.count_traffic(id, contribution.sent);
        if let Some(checker) = &self.checker {
            if let Some(source) = contribution.source {
                checker.check_buffer("source", source, false);
            }
            checker.begin_nonblocking(id.key(), &id.pe_set, call);
        }
    }

    /// Notes that a nonblocking call has taken its last step.
    pub fn finish_nonblocking(&self, id: &CollectiveId, contribution: Contribution) {
        if let Some(checker) = &self.checker {
            checker.acquire(SyncObject::nonblocking_collective(id.pe_set.pe(0), id.key()));
            if let Some(dest) = contribution.dest {
                checker.check_buffer("dest", dest.readable(), true);
            }
        }
    }

    fn count_traffic(&self, CollectiveId { pe_set, rank, .. }: &CollectiveId, sent: usize) {
        if let Some(tracer) = &self.tracer
            && sent > 0
        {
            (0..pe_set.size())
                .filter(|other| other != rank)
                .for_each(|other| tracer.moved(pe_set.pe(other), sent, false));
        }
    }
}
