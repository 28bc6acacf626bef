//! A call sequence: a team's ordered collective calls, each of which runs as a schedule.
//!
//! Calls run one at a time, and each call's round numbers continue from those of the previous call.
//! So the sync slots are the only shared state, however many calls are pending.
//!
//! Invariants:
//! - Every member has finished reading the rounds up to `settled`.
//! - No round past `settled + RING_LEN` is published, and the ring always has room left for a
//!   barrier. A call that would use up that room runs a barrier first.

use super::call::{CollectiveCall, Operands};
use super::copies::Copies;
use super::messages::Messages;
use super::overlap::Overlap;
use super::sync_slots::RING_LEN;
use crate::error::{Error, Result};
use crate::inspect::{CollectiveId, Inspector};
use crate::kernel::bytes::Bytes;
use crate::progress::agent::{Effort, Executor, WorkStatus};
use crate::progress::subject::Namer;
use crate::progress::waiter::{Awaited, Wait, Waiter};
use crate::protocol::stream::Stream;
use crate::schedule::{CollectiveOp, RankLayout, Register, Schedule, ScheduleStep};
use std::sync::Arc;

/// The number of cached schedules.
const CACHED_SCHEDULES: usize = 6;
/// The index of the barrier's schedule in the cache. It is never evicted.
const BARRIER: usize = 0;
/// Between nodes a longer reduction runs in segments of this many bytes, one after the other. That bounds its workspace.
const SEGMENT: usize = 16 << 20;

/// One member's state for a call sequence.
pub struct CallSequence {
    messages: Messages,
    copies: Copies,
    layout: RankLayout,
    settled: u64,
    /// A cache of the barrier's schedule and those of recent calls, since a program's loop usually
    /// repeats a few calls.
    schedules: [(CollectiveOp, Schedule); CACHED_SCHEDULES],
    /// The indices in `schedules` of the running schedule and of the most recently built one.
    current: usize,
    newest: usize,
    /// Whether the running schedule is a barrier that was inserted to make room in the ring for the
    /// call.
    is_making_room: bool,
    /// The next step, or `None` between calls.
    next: Option<usize>,
    steps_taken: u64,
    /// Set if a collect's `dest` is too short. The call then moves no data but still runs to its
    /// end, which keeps the members of a blocking call in step. In a nonblocking call, the error
    /// also fails the queue.
    dest_too_short: Option<Error>,
    /// How the running call handles a `dest` that overlaps its `source`.
    overlap: Option<Overlap>,
    /// The bytes of the running reduction's finished segments.
    reduced: usize,
    /// If the job is inspected: the inspector, and the id of the call that is running or comes
    /// next.
    inspection: Option<(Arc<Inspector>, CollectiveId)>,
}

impl CallSequence {
    pub(super) fn new(messages: Messages, layout: RankLayout, stream: Option<Stream>) -> Self {
        let mut schedules = std::array::from_fn(|_| (CollectiveOp::Sync, Schedule::default()));
        schedules[BARRIER].1.make(CollectiveOp::Sync, &layout, messages.rank);
        Self {
            copies: Copies::new(messages.pe_set.clone(), stream),
            messages,
            layout,
            settled: 0,
            schedules,
            current: BARRIER,
            newest: BARRIER,
            is_making_room: false,
            next: None,
            steps_taken: 0,
            dest_too_short: None,
            overlap: None,
            reduced: 0,
            inspection: None,
        }
    }

    /// Makes the sequence report its calls to an inspector. All members must pass the same sequence
    /// name with it.
    pub(super) fn inspected_by(self, inspector: Option<(Arc<Inspector>, u64)>) -> Self {
        let (pe_set, rank) = (self.messages.pe_set.clone(), self.messages.rank);
        let inspection = inspector
            .map(|(inspector, name)| (inspector, CollectiveId { pe_set, rank, name, number: 0 }));
        Self { inspection, ..self }
    }

    /// Whether a call has begun and not yet finished.
    pub fn is_in_call(&self) -> bool {
        self.next.is_some()
    }

    /// Returns to the initial state, under a new name. No member may be in a call.
    pub(super) fn reset(&mut self, name: u64) {
        self.messages.reset(name);
        self.settled = 0;
        if let Some((_, id)) = &mut self.inspection {
            id.name = name;
            id.number = 0;
        }
    }

    #[inline]
    fn begin(&mut self, call: CollectiveOp) -> Result<()> {
        if self.messages.is_closed() {
            return Err(Error::TeamBroken(self.messages.pe_set.pe(self.messages.rank)));
        }
        let cached = self.schedules.iter().position(|(cached, _)| *cached == call);
        let index = cached.unwrap_or_else(|| self.make_schedule(call));
        let rounds = |index: usize| self.schedules[index].1.rounds as u64;
        self.is_making_room =
            self.messages.base + rounds(index) + rounds(BARRIER) > self.settled + RING_LEN;
        self.current = if self.is_making_room { BARRIER } else { index };
        self.copies.reserve(self.schedules[self.current].1.workspace);
        Ok(())
    }

    #[inline(never)]
    fn make_schedule(&mut self, call: CollectiveOp) -> usize {
        self.newest = self.newest % (CACHED_SCHEDULES - 1) + 1;
        let barrier_rounds = self.schedules[BARRIER].1.rounds;
        let (cached, schedule) = &mut self.schedules[self.newest];
        *cached = call;
        schedule.make(call, &self.layout, self.messages.rank);
        assert!(schedule.rounds + 2 * barrier_rounds <= RING_LEN as usize);
        self.newest
    }

    /// Runs a call to its end. The team spans nodes.
    pub fn complete(&mut self, operands: &Operands, waiter: &Waiter) -> Result<()> {
        let mut outcome = self.run(operands, Effort::Patient);
        while let Ok(WorkStatus::AwaitingPeer(peer)) = outcome {
            let before = self.steps_taken;
            let awaited = match self.next.map(|next| self.schedules[self.current].1.steps[next]) {
                Some(ScheduleStep::Read { .. }) => Awaited::Peer(peer),
                _ => Awaited::Message,
            };
            let waited = waiter.eventually(awaited, &mut || {
                outcome = self.run(operands, Effort::Full);
                self.steps_taken != before || !matches!(outcome, Ok(WorkStatus::AwaitingPeer(_)))
            });
            outcome = waited.and(outcome);
        }
        if self.is_in_call() {
            self.abandon();
        }
        outcome.map(drop)
    }

    /// Begins or continues a nonblocking or planned call, ignoring its gate.
    #[inline]
    pub fn run_call(&mut self, call: &CollectiveCall, effort: Effort) -> Result<WorkStatus> {
        if self.inspection.is_some() {
            self.run_call_inspected(call, effort)
        } else {
            self.run(&call.operands(), effort)
        }
    }

    #[cold]
    #[inline(never)]
    fn run_call_inspected(&mut self, call: &CollectiveCall, effort: Effort) -> Result<WorkStatus> {
        let (inspector, id) = self.inspection.clone().expect("it is inspected");
        let operands = call.operands();
        let contribution = call.contribution(id.rank);
        if !self.is_in_call() {
            inspector.run_as_call(call.site(), false, || {
                inspector.begin_nonblocking(&id, operands.tag, contribution)
            });
        }
        let outcome = self.run(&operands, effort);
        if let Err(error @ Error::OutOfStep { .. }) = &outcome {
            inspector.run_as_call(call.site(), false, || inspector.report_mistake(error));
        }
        if !self.is_in_call() {
            inspector.run_as_call(call.site(), false, || {
                inspector.finish_nonblocking(&id, contribution)
            });
            if let Some((_, id)) = &mut self.inspection {
                id.number += 1;
            }
        }
        outcome
    }

    /// Begins or continues a call. Its buffers must stay valid until it is done or abandoned.
    #[inline]
    fn run(&mut self, operands: &Operands, effort: Effort) -> Result<WorkStatus> {
        if !self.is_in_call() {
            self.overlap = Overlap::prepare(operands, self.messages.rank, self.layout.size())?;
        }
        if self.overlap.is_none() {
            self.run_whole(operands, effort)
        } else {
            self.run_overlapping(operands, effort)
        }
    }

    #[inline]
    fn run_whole(&mut self, operands: &Operands, effort: Effort) -> Result<WorkStatus> {
        match operands.call {
            CollectiveOp::Reduce { len, .. } if len > SEGMENT && self.layout.nodes() > 1 => {
                self.run_segments(operands, effort)
            }
            _ => self.run_steps(operands, effort),
        }
    }

    #[inline(never)]
    fn run_segments(&mut self, operands: &Operands, effort: Effort) -> Result<WorkStatus> {
        let (CollectiveOp::Reduce { len: whole, element, kind }, Some(dest)) =
            (operands.call, operands.dest)
        else {
            unreachable!("it is a reduction")
        };
        while self.reduced < whole {
            let len = SEGMENT.next_multiple_of(element).min(whole - self.reduced);
            let (dest, source) =
                (dest.part(self.reduced, len), operands.source.part(self.reduced, len));
            let call = CollectiveOp::Reduce { len, element, kind };
            match self.run_steps(
                &Operands { call, dest: Some(&dest), source: &source, ..*operands },
                effort,
            )? {
                WorkStatus::Done => self.reduced += len,
                stop => return Ok(stop),
            }
        }
        self.reduced = 0;
        Ok(WorkStatus::Done)
    }

    #[cold]
    #[inline(never)]
    fn run_overlapping(&mut self, operands: &Operands, effort: Effort) -> Result<WorkStatus> {
        let mut overlap = self.overlap.take().expect("the call has an overlap");
        let outcome = overlap.apply(operands, |operands| self.run_whole(operands, effort));
        if self.is_in_call() {
            self.overlap = Some(overlap);
        } else if outcome.is_ok() {
            overlap.finish(operands);
        }
        outcome
    }

    #[inline]
    fn run_steps(&mut self, operands: &Operands, effort: Effort) -> Result<WorkStatus> {
        loop {
            let next = match self.next {
                Some(next) => next,
                None => self.begin(operands.call).map(|()| *self.next.insert(0))?,
            };
            let schedule = &self.schedules[self.current].1;
            let step = schedule.steps.get(next).copied();
            // Telling a peer anything, or finishing the call, implies that this member's copies are complete.
            if self.copies.is_copying
                && matches!(
                    step,
                    None | Some(ScheduleStep::Publish { .. } | ScheduleStep::Send { .. })
                )
            {
                if effort == Effort::Light {
                    return Ok(WorkStatus::Paused);
                }
                self.copies.complete();
            }
            if let Some(step) = step {
                match self.execute((next, step), operands, effort)? {
                    WorkStatus::Done => {
                        self.next = Some(next + 1);
                        self.steps_taken += 1;
                    }
                    stop => return Ok(stop),
                }
                continue;
            }
            if schedule.is_barrier {
                self.settled = self.messages.base;
            }
            self.messages.finish(schedule.rounds);
            self.copies.release();
            self.next = None;
            if !self.is_making_room {
                return self.dest_too_short.take().map_or(Ok(WorkStatus::Done), Err);
            }
        }
    }

    #[inline(always)]
    fn execute(
        &mut self,
        (index, step): (usize, ScheduleStep),
        operands: &Operands,
        effort: Effort,
    ) -> Result<WorkStatus> {
        let (me, tag) = (self.messages.rank, operands.tag);
        if effort == Effort::Light && !effort.covers(self.bytes_moved(step, operands)) {
            return Ok(WorkStatus::Paused);
        }
        match step {
            ScheduleStep::Publish { round, data, len } => {
                self.messages.publish(
                    round,
                    tag,
                    &self.copies.registers[data as usize][..len.div_ceil(8)],
                );
            }
            ScheduleStep::Read { round, from, data, len } => {
                let words = &mut self.copies.registers[data as usize][..len.div_ceil(8)];
                return self.messages.read((round, from), tag, words, effort);
            }
            ScheduleStep::Send { to, channel, data, len } => {
                let next = self.schedules[self.current].1.steps.get(index + 1);
                let has_more =
                    matches!(next, Some(&ScheduleStep::Send { to: next, .. }) if next == to);
                self.messages.send(
                    (to, channel),
                    tag,
                    self.copies.buffers(operands).input(data, len),
                    has_more,
                );
            }
            ScheduleStep::Receive { from, channel, data, len } => {
                return self.messages.receive(
                    (from, channel),
                    tag,
                    self.copies.buffers(operands).output(data, len),
                );
            }
            ScheduleStep::Copy { to, from, len } => {
                self.copies.buffers(operands).copy([to, from], len)?
            }
            ScheduleStep::CopyBlocks(blocks) => self.copies.buffers(operands).copy_blocks(blocks),
            ScheduleStep::PutToAll { len } => self.copies.buffers(operands).put_to_all(me, len)?,
            ScheduleStep::Zero { buffer, len } => {
                self.copies.buffers(operands).output(buffer, len).zero()
            }
            ScheduleStep::Fold { out, left, right, len } => {
                self.copies.fold(operands, [out, left, right], len)
            }
            ScheduleStep::Combine { first, count, for_first, offset, len, kind } => {
                self.copies.buffers(operands).combine(
                    (first..first + count, me),
                    for_first,
                    offset..offset + len,
                    kind,
                );
            }
            ScheduleStep::SetLength(len) => {
                let room = operands.dest.map_or(0, |dest| dest.len());
                self.copies.registers[Register::Total as usize][..2]
                    .copy_from_slice(&[len as u64, room as u64]);
            }
            ScheduleStep::Resume { .. } => self.resume_collect(index, operands),
        }
        Ok(WorkStatus::Done)
    }

    /// How long a step takes, in bytes. One that may wait for another node counts as endless.
    #[inline(always)]
    fn bytes_moved(&self, step: ScheduleStep, operands: &Operands) -> usize {
        match step {
            ScheduleStep::Copy { from, .. } if self.copies.is_off_node(operands, from) => {
                usize::MAX
            }
            ScheduleStep::PutToAll { .. } if self.copies.spans_nodes() => usize::MAX,
            ScheduleStep::PutToAll { len } => len * self.layout.size(),
            ScheduleStep::CopyBlocks(blocks) => blocks.len,
            ScheduleStep::Send { len, .. }
            | ScheduleStep::Receive { len, .. }
            | ScheduleStep::Copy { len, .. }
            | ScheduleStep::Zero { len, .. }
            | ScheduleStep::Fold { len, .. }
            | ScheduleStep::Combine { len, .. } => len,
            _ => 0,
        }
    }

    #[inline(never)]
    fn resume_collect(&mut self, index: usize, operands: &Operands) {
        let (mut registers, schedule) =
            (self.copies.registers, &mut self.schedules[self.current].1);
        let workspace = self.copies.workspace();
        let word = |index| workspace.part(8 * index, 8).load();
        let [bytes, room] =
            schedule.resume(index, (&self.layout, self.messages.rank), &mut registers, word);
        self.copies.registers = registers;
        self.dest_too_short = (bytes > room).then_some(Error::DestTooShort { room, bytes });
        if let Some(out) = operands.total {
            out.copy_from(Bytes::of(&[bytes]));
        }
    }
}

impl Executor for CallSequence {
    type Work = CollectiveCall;
    const IS_COLLECTIVE: bool = true;

    #[inline]
    fn advance(&mut self, call: &mut CollectiveCall, effort: Effort) -> Result<WorkStatus> {
        match call.closed_gate() {
            Some((word, value)) => Ok(WorkStatus::AwaitingSignal(word, value)),
            None => self.run_call(call, effort),
        }
    }

    #[inline]
    fn steps_taken(&self) -> u64 {
        self.steps_taken
    }

    fn describe(&self, call: &CollectiveCall, _: Namer) -> Option<String> {
        Some(format!("a nonblocking call is pending, which is {}", call.tag()))
    }

    fn abandon(&mut self) {
        self.copies.complete();
        self.messages.close_broken();
        self.next = None;
        self.dest_too_short = None;
        self.overlap = None;
        self.reduced = 0;
    }
}
