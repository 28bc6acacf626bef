//! Runs a call's schedules for a team of any size, with no data, and counts what they do. It also predicts the call's time
//! by the [cost model](super::cost): a message occupies its sender's and its receiver's link for `α + nβ`. A get takes one
//! more `α`, for its request. An acknowledgement takes `α`, but occupies no link. Steps within a node take no time.
//!
//! Only so many steps are kept. Other members' schedules are built again at each turn, so a million members fit in memory.

use super::cost::{LATENCY, rounds};
use super::step::BufferOffset::{Dest, Source};
use super::{Channel, CollectiveOp, RankLayout, Register, Schedule, ScheduleStep};
use crate::kernel::reduce::ReduceKind;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

const KEPT_STEPS: usize = 4 << 20;

/// Converts a time in units of β.
pub const BYTES_IN_A_MICROSECOND: f64 = 25e3;

/// What a call costs. Each count is the most of any member.
#[derive(Debug, Default)]
pub struct Cost {
    /// The messages, puts and gets that a member starts, and the members that it sends them to or gets them from.
    pub messages: usize,
    pub peers: usize,
    /// The bytes of a member's steps and workspace.
    pub memory: usize,
    /// In units of β.
    pub time: usize,
}

/// The textbook's lower bound on the time of `call` among `count` nodes (Chan et al., 2007), in units of β.
pub fn lower_bound(call: CollectiveOp, count: usize) -> usize {
    let bytes = match call {
        CollectiveOp::Sync => 0,
        CollectiveOp::Reduce { len, kind: ReduceKind::All, .. } => 2 * (len - len / count),
        CollectiveOp::Broadcast { len, .. } | CollectiveOp::Reduce { len, .. } => len,
        CollectiveOp::Fcollect { len }
        | CollectiveOp::Collect { len }
        | CollectiveOp::Alltoall { len } => (count - 1) * len,
    };
    rounds(count) * LATENCY + bytes
}

/// The calls, by name, with `len` bytes in each member's larger buffer, or else with one byte for each member.
pub fn calls(len: usize, size: usize) -> [(&'static str, CollectiveOp); 7] {
    let (reduce, part) =
        (|kind| CollectiveOp::Reduce { len, element: 8, kind }, len.div_ceil(size));
    [
        ("barrier", CollectiveOp::Sync),
        ("broadcast", CollectiveOp::Broadcast { len, root: size / 3 }),
        ("reduce", reduce(ReduceKind::All)),
        ("scan", reduce(ReduceKind::Inclusive)),
        ("fcollect", CollectiveOp::Fcollect { len: part }),
        ("collect", CollectiveOp::Collect { len: part }),
        ("alltoall", CollectiveOp::Alltoall { len: part }),
    ]
}

/// A message on its way. It arrives no earlier than `sent`.
struct Message {
    from: u32,
    channel: Channel,
    len: u32,
    sent: usize,
    /// The time for which it occupies a link.
    time: u32,
}

#[derive(Default)]
struct Member {
    next: usize,
    clock: usize,
    /// When its link is free for sending, and for receiving.
    links: [usize; 2],
    schedule: Option<Box<Schedule>>,
    inbox: Vec<Message>,
    /// The member whose step it waits for, and those that wait for one of its steps.
    awaits: Option<usize>,
    waiters: Vec<u32>,
}

struct Team<'a> {
    call: CollectiveOp,
    layout: &'a RankLayout,
    members: Vec<Member>,
    /// When each member has published each round.
    published: FxHashMap<(u32, u8), usize>,
    ready: BinaryHeap<Reverse<(usize, usize)>>,
}

impl Team<'_> {
    /// Builds a member's schedule. In a collect, all members have the same length.
    fn make(&self, rank: usize) -> Schedule {
        let (mut schedule, layout) = (Schedule::default(), self.layout);
        schedule.make(self.call, layout, rank);
        if let CollectiveOp::Collect { len } = self.call {
            let (first, mut registers) =
                (layout.first_rank(layout.node_of(rank)), Default::default());
            let words: &mut [super::Registers; _] = &mut registers;
            words[Register::Prefix as usize][0] = ((rank - first) * len) as u64;
            words[Register::Total as usize][..3]
                .copy_from_slice(&[first * len, layout.size() * len, usize::MAX].map(|n| n as u64));
            let node_len = |node| (layout.first_rank(node + 1) - layout.first_rank(node)) * len;
            let word = |index: usize| {
                if index.is_multiple_of(2) { node_len(index / 2) as u64 } else { u64::MAX }
            };
            schedule.resume(schedule.steps.len() - 1, (layout, rank), &mut registers, word);
        }
        schedule
    }

    fn wake(&mut self, rank: usize, by: usize) {
        let member = &mut self.members[rank];
        if member.awaits.take_if(|awaited| *awaited == by).is_some() {
            self.ready.push(Reverse((member.clock, rank)));
        }
    }

    /// Takes a member's steps until it must wait, and returns whether it has finished. A get shares its owner's link, so a
    /// member that is ahead in time first lets the others catch up.
    fn take_turn(&mut self, me: usize, steps: &[ScheduleStep]) -> bool {
        let (start, has_gets) = (
            self.members[me].clock,
            steps.iter().any(|step| {
                matches!(
                    step,
                    ScheduleStep::Send { channel: Channel::Ack, .. }
                        | ScheduleStep::Receive { channel: Channel::Ack, .. }
                )
            }),
        );
        for index in self.members[me].next..steps.len() {
            self.members[me].next = index;
            if has_gets && self.members[me].clock > start {
                self.ready.push(Reverse((self.members[me].clock, me)));
                return false;
            }
            let is_joined = matches!(steps[..=index], [.., ScheduleStep::Send { to: a, channel: Channel::Data, .. }, ScheduleStep::Send { to: b, .. }] if a == b);
            if let Err(awaited) = self.execute(me, steps[index], is_joined) {
                self.members[me].awaits = Some(awaited);
                return false;
            }
        }
        true
    }

    /// Takes a step, or returns the member that it must wait for. A message that `is_joined` to the one before has no latency.
    fn execute(&mut self, me: usize, step: ScheduleStep, is_joined: bool) -> Result<(), usize> {
        let member = &mut self.members[me];
        match step {
            ScheduleStep::Publish { round, .. } => {
                self.published.insert((me as u32, round as u8), member.clock);
                std::mem::take(&mut member.waiters)
                    .into_iter()
                    .for_each(|rank| self.wake(rank as usize, me));
            }
            ScheduleStep::Read { round, from, .. } => {
                match self.published.get(&(from as u32, round as u8)) {
                    Some(&time) => member.clock = member.clock.max(time),
                    None => {
                        self.members[from].waiters.push(me as u32);
                        return Err(from);
                    }
                }
            }
            ScheduleStep::Send { to, channel, len, .. } => {
                let (time, sent) = if channel == Channel::Ack {
                    (0, member.clock + LATENCY)
                } else {
                    let time = if is_joined { len } else { LATENCY + len };
                    member.links[0] = member.links[0].max(member.clock) + time;
                    (time, member.links[0])
                };
                let [len, time] = [len, time].map(|figure| u32::try_from(figure).unwrap());
                let message = Message { from: me as u32, channel, len, sent, time };
                self.members[to].inbox.push(message);
                self.wake(to, me);
            }
            ScheduleStep::Receive { from, channel, len, .. } => {
                let index = member
                    .inbox
                    .iter()
                    .position(|it| (it.from as usize, it.channel) == (from, channel));
                let message = member.inbox.remove(index.ok_or(from)?);
                assert_eq!(message.len as usize, len);
                member.links[1] = message.sent.max(member.links[1] + message.time as usize);
                member.clock = member.clock.max(member.links[1]);
            }
            ScheduleStep::Copy { from: Source(from, _) | Dest(from, _), len, .. }
                if self.is_off_node(me, from) =>
            {
                let (member, owner) = (&self.members[me], &self.members[from]);
                let end = (member.clock + LATENCY).max(member.links[1]).max(owner.links[0])
                    + LATENCY
                    + len;
                self.members[from].links[0] = end;
                (self.members[me].clock, self.members[me].links[1]) = (end, end);
            }
            ScheduleStep::PutToAll { len } => {
                // The quiet after each group of puts waits for an acknowledgement.
                let peers = self.layout.size() - 1;
                self.members[me].clock +=
                    peers * (LATENCY + len) + peers.div_ceil(super::PEERS_AT_A_TIME) * LATENCY;
            }
            _ => {}
        }
        Ok(())
    }

    fn is_off_node(&self, me: usize, other: usize) -> bool {
        me != other && self.layout.node_of(me) != self.layout.node_of(other)
    }

    /// Adds the counts of a member that has finished.
    fn count(&self, me: usize, schedule: &Schedule, cost: &mut Cost) {
        let (mut messages, mut peers, mut all) = (0, Vec::new(), 0);
        for step in &schedule.steps {
            match *step {
                ScheduleStep::Send { to: peer, .. } => {
                    (messages, ()) = (messages + 1, peers.push(peer))
                }
                ScheduleStep::Receive { from, .. } => peers.push(from),
                ScheduleStep::Copy { from: Source(from, _) | Dest(from, _), .. } => {
                    messages += usize::from(self.is_off_node(me, from))
                }
                ScheduleStep::PutToAll { .. } => all = self.layout.size() - 1,
                _ => {}
            }
        }
        peers.sort_unstable();
        peers.dedup();
        cost.messages = cost.messages.max(messages + all);
        cost.peers = cost.peers.max(peers.len().max(all));
        cost.memory = cost.memory.max(size_of_val(&schedule.steps[..]) + schedule.workspace);
        cost.time = cost.time.max(self.members[me].clock);
    }
}

/// Runs `call` on every member, and fails if one cannot finish or a message is left over.
pub fn run(call: CollectiveOp, layout: &RankLayout) -> Cost {
    let size = layout.size();
    let members = std::iter::repeat_with(Member::default).take(size).collect();
    let ready = (0..size).map(|rank| Reverse((0, rank))).collect();
    let mut team = Team { call, layout, members, published: FxHashMap::default(), ready };
    let (mut cost, mut finished, mut kept) = (Cost::default(), 0, 0);
    while let Some(Reverse((_, me))) = team.ready.pop() {
        let schedule =
            team.members[me].schedule.take().inspect(|schedule| kept -= schedule.steps.len());
        let schedule = schedule.unwrap_or_else(|| team.make(me).into());
        if team.take_turn(me, &schedule.steps) {
            team.count(me, &schedule, &mut cost);
            finished += 1;
        } else if kept < KEPT_STEPS {
            kept += schedule.steps.len();
            team.members[me].schedule = Some(schedule);
        }
    }
    assert!(
        finished == size && team.members.iter().all(|member| member.inbox.is_empty()),
        "{call:?} on {layout:?}"
    );
    cost
}
