//! A lane: one sequence of collective calls that run as schedules, on the team's second boards.
//!
//! A message is a post on the sender's board. Calls run one at a time and count their rounds on from
//! the last call's, so the boards are all the shared state, however many calls are pending.
//!
//! Invariants:
//! - Every member has finished reading the rounds up to `settled`.
//! - No round past `settled + RING` is posted, and there is always room left for a barrier. A call
//!   that would take that room runs one first.
//! - Every member posts in a call's first round, so a peer can see whether it is in the same call.

use super::board::{Board, RING};
use super::node::Boards;
use super::order::Order;
use super::tag::Tag;
use crate::agent::{Effort, Machine, Stop};
use crate::error::{Error, Result};
use crate::pe::Shape;
use crate::schedule::{Call, PAYLOAD, Place, Placement, REGISTERS, Register, Schedule, Step};
use crate::sys::bytes::{Bytes, Read, Write};
use crate::sys::combine::combine;
use crate::sys::strided::{self, Blocks};
use crate::sys::waiter::Wait;

const KEPT: usize = 6;
const BARRIER: usize = 0;

/// One member's side of a lane.
pub struct Lane {
    shape: Shape,
    rank: usize,
    boards: Boards,
    placement: Placement,

    /// The rounds of the calls that have finished.
    base: u64,
    settled: u64,
    /// The last round that this member has posted.
    posted: u64,
    /// The barrier's schedule, and those of recent calls, since a program's loop repeats a few.
    schedules: [(Call, Schedule); KEPT],
    /// Which of them is running, and which was made last.
    current: usize,
    newest: usize,
    /// Whether the barrier that is running only makes room for the call.
    is_making_room: bool,
    /// The next step, or `None` between calls.
    next: Option<usize>,
    steps_taken: u64,
    /// How far up this member's copies to `dest` go.
    shift: usize,
    registers: [[u64; PAYLOAD / 8]; REGISTERS],
}

impl Lane {
    pub(super) fn new(shape: Shape, rank: usize, boards: Boards) -> Self {
        let placement = Placement::new([shape.size()]);
        let mut schedules = std::array::from_fn(|_| (Call::Sync, Schedule::default()));
        schedules[BARRIER].1.make(Call::Sync, &placement, rank);
        Self {
            shape,
            rank,
            boards,
            placement,
            base: 0,
            settled: 0,
            posted: 0,
            schedules,
            current: BARRIER,
            newest: BARRIER,
            is_making_room: false,
            next: None,
            steps_taken: 0,
            shift: 0,
            registers: Default::default(),
        }
    }

    #[inline(always)]
    fn board(&self, rank: usize) -> &Board {
        self.boards.of_lane(rank)
    }

    /// Whether it is in a call.
    pub fn is_in_call(&self) -> bool {
        self.next.is_some()
    }

    /// Starts afresh. No member may be in a call.
    pub(super) fn reset(&mut self) {
        self.board(self.rank).wipe();
        (self.base, self.settled, self.posted) = (0, 0, 0);
    }

    #[inline]
    fn begin(&mut self, order: &Order) -> Result<()> {
        if self.board(self.rank).is_closed() {
            return Err(Error::TeamBroken(self.shape.pe(self.rank)));
        }
        let kept = self.schedules.iter().position(|(call, _)| *call == order.call);
        let index = kept.unwrap_or_else(|| self.make_schedule(order.call));
        let rounds = |index: usize| self.schedules[index].1.rounds as u64;
        self.is_making_room = self.base + rounds(index) + rounds(BARRIER) > self.settled + RING;
        (self.current, self.shift) = (if self.is_making_room { BARRIER } else { index }, 0);
        Ok(())
    }

    #[inline(never)]
    fn make_schedule(&mut self, call: Call) -> usize {
        self.newest = self.newest % (KEPT - 1) + 1;
        let barrier_rounds = self.schedules[BARRIER].1.rounds;
        let (kept, schedule) = &mut self.schedules[self.newest];
        *kept = call;
        schedule.make(call, &self.placement, self.rank);
        assert!(schedule.rounds + 2 * barrier_rounds <= RING as usize);
        self.newest
    }

    /// Goes on with `order`, or begins it.
    #[inline]
    pub fn run(&mut self, order: &Order, effort: Effort) -> Result<Stop> {
        let tag = order.tag();
        loop {
            let next = match self.next {
                Some(next) => next,
                None => self.begin(order).map(|()| *self.next.insert(0))?,
            };
            let schedule = &self.schedules[self.current].1;
            if let Some(&step) = schedule.steps.get(next) {
                match self.take(step, order, tag, effort)? {
                    Stop::Done => {
                        (self.next, self.steps_taken) = (Some(next + 1), self.steps_taken + 1)
                    }
                    stop => return Ok(stop),
                }
                continue;
            }
            if schedule.is_barrier {
                self.settled = self.base;
            }
            (self.base, self.next) = (self.base + schedule.rounds as u64, None);
            self.board(self.rank).cell(self.base + 1).prepare();
            if !self.is_making_room {
                return Ok(Stop::Done);
            }
        }
    }

    /// Makes the post of the call's first round, if no step has.
    #[inline(always)]
    fn announce(&mut self, tag: Tag) {
        if self.posted <= self.base {
            self.posted = self.base + 1;
            self.board(self.rank).post(self.posted, tag, &[]);
        }
    }

    #[inline(always)]
    fn take(&mut self, step: Step, order: &Order, tag: Tag, effort: Effort) -> Result<Stop> {
        match step {
            Step::Send { round, data, len, .. } => {
                if round > 0 {
                    self.announce(tag);
                }
                let round = self.base + 1 + round as u64;
                if std::mem::replace(&mut self.posted, round) != round {
                    self.board(self.rank).post(
                        round,
                        tag,
                        &self.registers[data as usize][..len.div_ceil(8)],
                    );
                }
            }
            Step::Receive { round, from, data, len } => {
                self.announce(tag);
                let round = self.base + 1 + round as u64;
                let cell = self.boards.of_lane(from).cell(round);
                let has_come = match effort {
                    Effort::Patient => self.boards.waiter().soon(|| cell.holds(round)),
                    _ => cell.holds(round),
                };
                if !has_come && effort == Effort::Light {
                    return Ok(Stop::For(self.shape.pe(from)));
                } else if !has_come || cell.tag() != tag {
                    return self.missed(from, round, tag);
                }
                cell.read(&mut self.registers[data as usize][..len.div_ceil(8)]);
            }
            Step::Copy { len, .. } | Step::Combine { len, .. } if !effort.covers(len) => {
                return Ok(Stop::Paused);
            }
            Step::Copy { to, from, len } => self.copy(order, to, from, len)?,
            Step::Set { register, word } => {
                self.registers[register as usize] =
                    std::array::from_fn(|i| if i == 0 { word } else { 0 });
            }
            Step::Fold { out, left, right, len } => self.fold(order, [out, left, right], len),
            Step::Combine { among, of_dest, offset, len, reach } => {
                let pe = |index| self.shape.pe(self.placement.rank(among, index));
                let source = if of_dest { order.dest.readable() } else { order.source };
                let (dest, source) = (order.dest.part(offset, len), source.part(offset, len));
                let own = self.placement.index(among, self.rank).unwrap_or(0);
                let operator = order.operator.as_deref().expect("a reduction has an operator");
                let count = self.placement.count(among);
                combine(count, own, |i| dest.on(pe(i)), |i| source.on(pe(i)), operator, reach);
            }
            Step::Locate => {
                let [total, shift] =
                    [Register::Total, Register::Saved].map(|r| self.registers[r as usize][0]);
                let (room, bytes) = (order.dest.len(), total as usize);
                if bytes > room {
                    return Err(Error::DestTooShort { room, bytes });
                }
                order.value.iter().for_each(|value| value.bytes(8).copy_from(Bytes::of(&[total])));
                self.shift = shift as usize;
            }
        }
        Ok(Stop::Done)
    }

    /// Finds out why the message of `round` was not there.
    #[inline(never)]
    fn missed(&self, from: usize, round: u64, tag: Tag) -> Result<Stop> {
        let (board, peer) = (self.board(from), self.shape.pe(from));
        let is_closed = board.is_closed();
        let differs =
            |&round: &u64| board.cell(round).holds(round) && board.cell(round).tag() != tag;
        match [self.base + 1, round].into_iter().find(differs) {
            None if !is_closed || board.cell(round).holds(round) => Ok(Stop::For(peer)),
            found => Err(board.disagreement(peer, found.unwrap_or(round), tag)),
        }
    }

    #[inline(always)]
    fn fold(&mut self, order: &Order, registers: [Register; 3], len: usize) {
        let [out, left, right] = registers.map(|register| register as usize);
        let Some(operator) = &order.operator else {
            let sum = |i: usize| self.registers[left][i].wrapping_add(self.registers[right][i]);
            return self.registers[out] = std::array::from_fn(sum);
        };
        let all = Bytes::of_mut(self.registers.as_flattened_mut());
        let [out, left, right] = [out, left, right].map(|index| all.part(index * PAYLOAD, len));
        operator.fold(out, left.readable(), right.readable());
    }

    #[inline(always)]
    fn copy(&mut self, order: &Order, to: Place, from: Place, len: usize) -> Result<()> {
        let (shape, shift) = (self.shape, self.shift);
        let scratch = Bytes::of_mut(self.registers.as_flattened_mut());
        let writable = |place| match place {
            Place::Dest(rank, offset) => (order.dest.on(shape.pe(rank)), offset + shift),
            Place::Scratch(register, offset) => (scratch, register as usize * PAYLOAD + offset),
            Place::Source(..) => unreachable!("no schedule writes a source"),
        };
        let dest = writable(to);
        let source = match from {
            Place::Source(rank, offset) => (order.source.on(shape.pe(rank)), offset),
            place => (writable(place).0.readable(), writable(place).1),
        };
        let Some(spacing) = order.spacing else {
            let (dest, source) = (dest.0.part(dest.1, len), source.0.part(source.1, len));
            if dest.start() != source.start() {
                dest.copy_from(source);
            }
            return Ok(());
        };
        let stride = |place| match place {
            Place::Dest(..) => spacing.dest,
            Place::Source(..) => spacing.source,
            Place::Scratch(..) => 1,
        };
        copy_spaced((dest, stride(to)), (source, stride(from)), len, spacing.element)
    }
}

/// Each side is a buffer, an offset as if it had no stride, and its stride.
#[inline(never)]
fn copy_spaced(
    ((dest, dest_offset), dest_stride): ((Bytes<Write>, usize), usize),
    ((source, source_offset), source_stride): ((Bytes<Read>, usize), usize),
    len: usize,
    element: usize,
) -> Result<()> {
    let blocks = |stride| Blocks::new(len / element, 1, stride as isize, element);
    let (to, from) = (blocks(dest_stride)?, blocks(source_stride)?);
    let dest = dest.part(dest_offset * dest_stride, to.extent());
    strided::copy(dest, to, source.part(source_offset * source_stride, from.extent()), from);
    Ok(())
}

impl Machine for Lane {
    type Order = Order;
    const IS_COLLECTIVE: bool = true;

    #[inline]
    fn advance(&mut self, order: &mut Order, effort: Effort) -> Result<Stop> {
        self.run(order, effort)
    }

    #[inline]
    fn steps_taken(&self) -> u64 {
        self.steps_taken
    }

    fn abandon(&mut self) {
        self.board(self.rank).break_off();
        self.next = None;
    }
}
