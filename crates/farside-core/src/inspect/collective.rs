//! Inspecting collective calls.

use super::Inspector;
use super::check::Extremes;
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::kernel::hash::digest;
use crate::pe::PeSet;
use crate::sync::lock;
use std::fmt::Display;

/// What one member brings to a collective call.
#[derive(Clone, Copy, Default)]
pub struct Contribution<'a> {
    /// What it reads, if that has no gaps.
    pub source: Option<Bytes<'a, Read>>,
    /// What it fills, likewise.
    pub dest: Option<Bytes<'a, Write>>,
    /// The bytes that each other member gets from it.
    pub sent: usize,
}

/// One member's side of one collective call.
#[derive(Clone, Copy)]
pub struct CollectiveId {
    /// Who takes part.
    pub shape: PeSet,
    /// Which of them this is.
    pub rank: usize,
    /// What all members call the sequence of calls.
    pub name: u64,
    /// The call's place in it.
    pub number: u64,
}

impl CollectiveId {
    fn key(&self) -> u64 {
        digest((self.shape, self.name, self.number))
    }
}

impl Inspector {
    /// The number of the next call of the active set that has this name.
    pub fn count_call(&self, name: u64) -> u64 {
        *lock(&self.active_sets).entry(name).and_modify(|count| *count += 1).or_default()
    }

    /// Comes before a blocking `call`. A checked call first waits for every member.
    pub fn inspect_collective(
        &self,
        id: CollectiveId,
        call: impl Display,
        share: Contribution,
        extremes: Extremes,
    ) -> Result<()> {
        if !self.memory.is_set() {
            return Ok(());
        }
        self.tracer.iter().for_each(|tracer| tracer.met(id.key()));
        self.count_traffic(id, share.sent);
        let Some(checker) = &self.checker else { return Ok(()) };
        share.source.into_iter().for_each(|source| checker.uses("source", source, false));
        checker.inspect_collective(id.key(), (id.shape, id.rank), call, extremes)?;
        share.dest.into_iter().for_each(|dest| checker.uses("dest", dest.readable(), true));
        Ok(())
    }

    /// Comes before the first step of a nonblocking `call`, in which each other member gets `sent` bytes.
    pub fn begin(&self, id: CollectiveId, call: impl Display, sent: usize) {
        self.count_traffic(id, sent);
        if let Some(checker) = &self.checker {
            checker.begin(id.key(), call);
        }
    }

    /// Comes after its last.
    pub fn finish(&self, id: CollectiveId) {
        self.checker.iter().for_each(|checker| checker.finish(id.key()));
    }

    fn count_traffic(&self, CollectiveId { shape, rank, .. }: CollectiveId, sent: usize) {
        for tracer in self.tracer.iter().filter(|_| sent > 0) {
            (0..shape.size())
                .filter(|&other| other != rank)
                .for_each(|other| tracer.moved(shape.pe(other), sent, false));
        }
    }
}
