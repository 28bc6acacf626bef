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
use super::overlap::{self, Overlap};
use super::sync_slots::RING_LEN;
use crate::error::{Error, Result};
use crate::inspect::{CollectiveId, Inspector};
use crate::kernel::bytes::{Bytes, Scratch};
use crate::kernel::reduce::ReduceKind;
use crate::progress::agent::{Effort, Executor, WorkStatus};
use crate::progress::waiter::{Awaited, Wait, Waiter};
use crate::protocol::stream::Stream;
use crate::schedule::{
    BufferOffset, CollectiveOp, PAYLOAD, REGISTERS, RankLayout, Register, Schedule, ScheduleStep,
};
use std::sync::Arc;

/// The number of cached schedules.
const CACHED_SCHEDULES: usize = 6;
/// The index of the barrier's schedule in the cache. It is never evicted.
const BARRIER: usize = 0;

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
    /// Whether the running collect has found such an overlap on some member. It then moves no data,
    /// and every member runs it again from a copy of its `source`.
    must_repeat: bool,
    registers: [[u64; PAYLOAD / 8]; REGISTERS],
    /// If the job is inspected: the inspector, and the id of the call that is running or comes
    /// next.
    inspection: Option<(Arc<Inspector>, CollectiveId)>,
}

impl CallSequence {
    pub(super) fn new(messages: Messages, mut layout: RankLayout, stream: Option<Stream>) -> Self {
        let mut schedules = std::array::from_fn(|_| (CollectiveOp::Sync, Schedule::default()));
        let mut rounds = |call, layout: &RankLayout| {
            schedules[BARRIER].1.make(call, layout, messages.rank);
            schedules[BARRIER].1.rounds
        };
        // Ignore node boundaries if the longest two-level schedules would not fit in the ring. That
        // happens only to a huge team on very uneven nodes.
        let longest = [
            CollectiveOp::Collect { len: 0 },
            CollectiveOp::Reduce { len: 2 * PAYLOAD, element: 1, kind: ReduceKind::All },
        ];
        if layout.nodes() > 1
            && longest.iter().any(|&call| {
                rounds(call, &layout) + 2 * rounds(CollectiveOp::Sync, &layout) > RING_LEN as usize
            })
        {
            layout = RankLayout::new([layout.size()]);
        }
        rounds(CollectiveOp::Sync, &layout);
        Self {
            copies: Copies::new(messages.pe_set, stream),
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
            must_repeat: false,
            registers: Default::default(),
            inspection: None,
        }
    }

    /// Makes the sequence report its calls to an inspector. All members must pass the same sequence
    /// name with it.
    pub(super) fn inspected_by(self, inspector: Option<(Arc<Inspector>, u64)>) -> Self {
        let (pe_set, rank) = (self.messages.pe_set, self.messages.rank);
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
        self.copies.dest_shift = 0;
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

    /// Runs a call to its end.
    pub fn complete(&mut self, operands: &Operands, waiter: &Waiter) -> Result<()> {
        let mut outcome = self.run(operands, Effort::Patient);
        while let Ok(WorkStatus::AwaitingPeer(_)) = outcome {
            let before = self.steps_taken;
            let waited = waiter.eventually(Awaited::Anyone, &mut || {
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
        if !self.is_in_call() {
            let sent = operands.call.sent_by(id.rank);
            inspector.run_as_call(call.site(), false, || {
                inspector.begin_nonblocking(id, operands.tag, sent)
            });
        }
        let outcome = self.run(&operands, effort);
        if let Err(error @ Error::OutOfStep { .. }) = &outcome {
            inspector.run_as_call(call.site(), false, || inspector.report_mistake(error));
        }
        if !self.is_in_call() {
            inspector.finish_nonblocking(id);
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
            let stop = self.run_steps(operands, effort)?;
            if self.is_in_call() || !std::mem::take(&mut self.must_repeat) {
                return Ok(stop);
            }
            self.overlap = Some(Overlap::Copied(Scratch::copy_of(operands.source.local())));
        }
        self.run_overlapping(operands, effort)
    }

    #[cold]
    #[inline(never)]
    fn run_overlapping(&mut self, operands: &Operands, effort: Effort) -> Result<WorkStatus> {
        let mut overlap = self.overlap.take().expect("the call has an overlap");
        let outcome = overlap.apply(operands, |operands| self.run_steps(operands, effort));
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
            // Sending a message or finishing the call implies that this member's copies are
            // complete.
            if self.copies.is_copying && matches!(step, None | Some(ScheduleStep::Send { .. })) {
                if effort == Effort::Light {
                    return Ok(WorkStatus::Paused);
                }
                self.copies.complete();
            }
            if let Some(step) = step {
                match self.execute(step, operands, effort)? {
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
            self.next = None;
            if !self.is_making_room {
                return self.dest_too_short.take().map_or(Ok(WorkStatus::Done), Err);
            }
        }
    }

    #[inline(always)]
    fn execute(
        &mut self,
        step: ScheduleStep,
        operands: &Operands,
        effort: Effort,
    ) -> Result<WorkStatus> {
        // Across nodes, even a short copy may wait for the network, so it counts as a long step.
        let is_deferred =
            |len| !effort.covers(if self.copies.is_off_node() { usize::MAX } else { len });
        match step {
            ScheduleStep::Send { round, to, data, len } => {
                self.messages.send(
                    round,
                    to,
                    operands.tag,
                    &self.registers[data as usize][..len.div_ceil(8)],
                );
            }
            ScheduleStep::Receive { round, from, data, len } => {
                let words = &mut self.registers[data as usize][..len.div_ceil(8)];
                return self.messages.receive((round, from), operands.tag, words, effort);
            }
            ScheduleStep::Copy { .. } if self.dest_too_short.is_some() || self.must_repeat => {}
            ScheduleStep::Copy { to, from, len } => {
                if !matches!(
                    (to, from),
                    (BufferOffset::Scratch(..), _) | (_, BufferOffset::Scratch(..))
                ) && is_deferred(len)
                {
                    return Ok(WorkStatus::Paused);
                }
                self.copies.copy(
                    operands,
                    Bytes::of_mut(self.registers.as_flattened_mut()),
                    [to, from],
                    len,
                )?;
            }
            ScheduleStep::Set { register, word } => {
                self.registers[register as usize] =
                    std::array::from_fn(|i| if i == 0 { word } else { 0 });
                if let (CollectiveOp::Collect { .. }, Some(dest)) = (operands.call, operands.dest) {
                    self.registers[register as usize][1] =
                        overlap::bytes_before(dest.local(), operands.source.local());
                }
            }
            ScheduleStep::Fold { out, left, right, len } => {
                self.fold(operands, [out, left, right], len)
            }
            ScheduleStep::Combine { len, .. } if is_deferred(len) => return Ok(WorkStatus::Paused),
            ScheduleStep::Combine { subgroup, of_dest, offset, len, kind } => {
                let ranks: Vec<_> = (0..self.layout.count(subgroup))
                    .map(|i| self.layout.rank(subgroup, i))
                    .collect();
                let own = self.layout.index(subgroup, self.messages.rank).unwrap_or(0);
                self.copies.combine(operands, (&ranks, own), of_dest, offset..offset + len, kind);
            }
            ScheduleStep::SetDestOffset => {
                let [total, shift] =
                    [Register::Total, Register::Saved].map(|r| self.registers[r as usize][0]);
                let room = operands.dest.map_or(0, |dest| dest.len());
                let bytes = total as usize;
                self.dest_too_short = (bytes > room).then_some(Error::DestTooShort { room, bytes });
                self.must_repeat =
                    bytes <= room && total > self.registers[Register::Total as usize][1];
                if let Some(out) = operands.total {
                    out.copy_from(Bytes::of(&[total]));
                }
                self.copies.dest_shift = shift as usize;
            }
        }
        Ok(WorkStatus::Done)
    }

    #[inline(always)]
    fn fold(&mut self, operands: &Operands, registers: [Register; 3], len: usize) {
        let [out, left, right] = registers.map(|register| register as usize);
        let Some(operator) = operands.operator else {
            let least = self.registers[left][1].min(self.registers[right][1]);
            let sum = |i: usize| self.registers[left][i].wrapping_add(self.registers[right][i]);
            self.registers[out] = std::array::from_fn(sum);
            if let CollectiveOp::Collect { .. } = operands.call {
                self.registers[out][1] = least;
            }
            return;
        };
        let all = Bytes::of_mut(self.registers.as_flattened_mut());
        let [out, left, right] = [out, left, right].map(|index| all.part(index * PAYLOAD, len));
        operator.fold(out, left.readable(), right.readable());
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

    fn abandon(&mut self) {
        self.copies.complete();
        self.messages.close_broken();
        self.next = None;
        self.dest_too_short = None;
        self.overlap = None;
        self.must_repeat = false;
    }
}
