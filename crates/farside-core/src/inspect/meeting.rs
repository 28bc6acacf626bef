//! Inspecting collective calls.

use super::Inspector;
use super::check::Extremes;
use crate::error::Result;
use crate::pe::Shape;
use crate::sys::bytes::{Bytes, Read, Write};
use crate::sys::{digest, lock};
use std::fmt::Display;

/// What one member brings to a collective call.
#[derive(Clone, Copy, Default)]
pub struct Share<'a> {
    /// What it reads, if that has no gaps.
    pub source: Option<Bytes<'a, Read>>,
    /// What it fills, likewise.
    pub dest: Option<Bytes<'a, Write>>,
    /// The bytes that each other member gets from it.
    pub sent: usize,
}

/// One member's side of one collective call.
#[derive(Clone, Copy)]
pub struct Meeting {
    /// Who takes part.
    pub shape: Shape,
    /// Which of them this is.
    pub rank: usize,
    /// What all members call the sequence of calls.
    pub name: u64,
    /// The call's place in it.
    pub number: u64,
}

impl Meeting {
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
    pub fn meet(
        &self,
        meeting: Meeting,
        call: impl Display,
        share: Share,
        extremes: Extremes,
    ) -> Result<()> {
        if !self.memory.is_set() {
            return Ok(());
        }
        self.tracer.iter().for_each(|tracer| tracer.met(meeting.key()));
        self.count_traffic(meeting, share.sent);
        let Some(checker) = &self.checker else { return Ok(()) };
        share.source.into_iter().for_each(|source| checker.uses("source", source, false));
        checker.meet(meeting.key(), (meeting.shape, meeting.rank), call, extremes)?;
        share.dest.into_iter().for_each(|dest| checker.uses("dest", dest.readable(), true));
        Ok(())
    }

    /// Comes before the first step of a nonblocking `call`, in which each other member gets `sent` bytes.
    pub fn begin(&self, meeting: Meeting, call: impl Display, sent: usize) {
        self.count_traffic(meeting, sent);
        if let Some(checker) = &self.checker {
            checker.begin(meeting.key(), call);
        }
    }

    /// Comes after its last.
    pub fn finish(&self, meeting: Meeting) {
        self.checker.iter().for_each(|checker| checker.finish(meeting.key()));
    }

    fn count_traffic(&self, Meeting { shape, rank, .. }: Meeting, sent: usize) {
        for tracer in self.tracer.iter().filter(|_| sent > 0) {
            (0..shape.size())
                .filter(|&other| other != rank)
                .for_each(|other| tracer.moved(shape.pe(other), sent, false));
        }
    }
}
