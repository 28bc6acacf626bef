//! Tests the schedules by running all members' steps in a random interleaving. A test fails if a
//! buffer is accessed while its owner is not in the call.

use super::cost::EAGER_LIMIT;
use super::*;
use crate::kernel::reduce::ReduceKind;
use std::collections::{HashMap, VecDeque};

/// Composes maps `x -> ax + b` of bytes, which is associative and not commutative.
fn compose(left: &[u8], right: &[u8]) -> Vec<u8> {
    let pairs = left.as_chunks().0.iter().zip(right.as_chunks().0);
    let one = |(&[a, b], &[c, d]): (&[u8; 2], &[u8; 2])| {
        [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
    };
    pairs.flat_map(one).collect()
}

fn folded(operands: &[Vec<u8>], kind: ReduceKind) -> Vec<Vec<u8>> {
    let mut totals = vec![operands[0].clone()];
    operands[1..].iter().for_each(|next| totals.push(compose(&totals[totals.len() - 1], next)));
    match kind {
        ReduceKind::All => vec![totals[totals.len() - 1].clone(); totals.len()],
        ReduceKind::Inclusive => totals,
        ReduceKind::Exclusive => {
            [vec![vec![0; operands[0].len()]], totals[..totals.len() - 1].into()].concat()
        }
    }
}

struct SimulatedMember {
    schedule: Schedule,
    /// The index of the next step, or `None` before the member begins.
    next: Option<usize>,
    source: Vec<u8>,
    dest: Vec<u8>,
    registers: [Registers; REGISTERS],
    workspace: Vec<u8>,
    /// Which bytes of the workspace have been written.
    is_written: Vec<bool>,
}

/// The cost of a call. Each figure is the maximum over the members or the nodes.
#[derive(Debug, Default)]
struct Cost {
    rounds: usize,
    /// The bytes of peers' buffers that one member read or wrote.
    moved: usize,
    /// The bytes that entered or left one node.
    crossed: usize,
}

struct SimulatedTeam<'a> {
    layout: &'a RankLayout,
    members: Vec<SimulatedMember>,
    is_in_place: bool,
    call: CollectiveOp,
    /// What has been published, by member and round.
    entries: HashMap<(usize, usize), Vec<u8>>,
    /// The messages on their way, by sender, receiver and channel.
    messages: HashMap<(usize, usize, Channel), VecDeque<Vec<u8>>>,
    moved: Vec<usize>,
    crossed: Vec<usize>,
}

impl SimulatedTeam<'_> {
    fn node_of(&self, rank: usize) -> usize {
        let nodes = self.layout.dealt.as_ref().map_or(usize::MAX, |dealt| dealt.layout.nodes());
        self.layout.node_of(rank) % nodes
    }

    fn cross(&mut self, ranks: [usize; 2], len: usize) {
        let nodes = ranks.map(|rank| self.node_of(rank));
        nodes.iter().filter(|_| nodes[0] != nodes[1]).for_each(|&node| self.crossed[node] += len);
    }

    fn bytes(&mut self, me: usize, place: BufferOffset, len: usize) -> &mut [u8] {
        let (rank, offset) = match place {
            BufferOffset::Scratch(register, at) => {
                return &mut bytemuck::cast_slice_mut(
                    &mut self.members[me].registers[register as usize],
                )[at..at + len];
            }
            BufferOffset::Work(at) => return &mut self.members[me].workspace[at..at + len],
            BufferOffset::Source(rank, offset) | BufferOffset::Dest(rank, offset) => (rank, offset),
        };
        self.moved[me] += if rank == me { 0 } else { len };
        self.cross([me, rank], len);
        let owner = &mut self.members[rank];
        let is_inside = owner.next.is_some_and(|next| next < owner.schedule.steps.len());
        assert!(is_inside, "rank {me} touches {place:?} while its owner is not in the call");
        let is_dest = self.is_in_place || matches!(place, BufferOffset::Dest(..));
        &mut (if is_dest { &mut owner.dest } else { &mut owner.source })[offset..offset + len]
    }

    fn read(&mut self, me: usize, place: BufferOffset, len: usize) -> Vec<u8> {
        if let BufferOffset::Work(at) = place {
            assert!(!self.members[me].is_written[at..at + len].contains(&false));
        }
        self.bytes(me, place, len).to_vec()
    }

    fn write(&mut self, me: usize, place: BufferOffset, data: &[u8]) {
        if let BufferOffset::Work(at) = place {
            self.members[me].is_written[at..at + data.len()].fill(true);
        }
        self.bytes(me, place, data.len()).copy_from_slice(data);
    }

    fn copy(&mut self, me: usize, to: BufferOffset, from: BufferOffset, len: usize) {
        let data = self.read(me, from, len);
        self.write(me, to, &data);
    }

    fn fold(&self, left: &[u8], right: &[u8]) -> Vec<u8> {
        if let CollectiveOp::Reduce { .. } = self.call {
            return compose(left, right);
        }
        let [left, right] = [left, right].map(bytemuck::pod_collect_to_vec::<u8, u64>);
        let is_collect = matches!(self.call, CollectiveOp::Collect { .. });
        let word = |i: usize| {
            if is_collect && i == 1 { left[i].min(right[i]) } else { left[i] + right[i] }
        };
        (0..left.len()).flat_map(|i| word(i).to_ne_bytes()).collect()
    }

    /// Executes one step of member `me`. If the step must wait, the error is the rank that it waits
    /// for.
    fn execute(&mut self, (me, index): (usize, usize), step: ScheduleStep) -> Result<(), usize> {
        use BufferOffset::{Dest, Source, Work};
        match step {
            ScheduleStep::Publish { round, data, len } => {
                let data = self.read(me, data.start(), len);
                assert!(self.entries.insert((me, round), data).is_none());
            }
            ScheduleStep::Read { round, from, data, len } => {
                assert_eq!(self.node_of(from), self.node_of(me));
                let entry = self.entries.get(&(from, round)).ok_or(from)?.clone();
                self.write(me, data.start(), &entry[..len]);
            }
            ScheduleStep::Send { to, channel, data, len } => {
                let data = self.read(me, data, len);
                self.cross([me, to], len);
                self.messages.entry((me, to, channel)).or_default().push_back(data);
            }
            ScheduleStep::Receive { from, channel, data, len } => {
                let message = self
                    .messages
                    .get_mut(&(from, me, channel))
                    .and_then(VecDeque::pop_front)
                    .ok_or(from)?;
                assert_eq!(message.len(), len);
                self.write(me, data, &message);
            }
            ScheduleStep::Copy { to, from, len } => self.copy(me, to, from, len),
            ScheduleStep::CopyBlocks(blocks) => {
                blocks.iter().for_each(|[to, from, len]| self.copy(me, Work(to), Work(from), len))
            }
            ScheduleStep::PutToAll { len } => {
                (0..self.members.len()).for_each(|peer| {
                    self.copy(me, Dest(peer, me * len), Source(me, peer * len), len)
                });
            }
            ScheduleStep::Zero { buffer, len } => self.write(me, buffer, &vec![0; len]),
            ScheduleStep::Fold { out, left, right, len } => {
                let [left, right] = [left, right].map(|place| self.read(me, place, len));
                self.write(me, out, &self.fold(&left, &right));
            }
            ScheduleStep::Combine { first, count, for_first, offset, len, kind } => {
                let operands: Vec<_> = (first..first + count)
                    .map(|rank| self.read(me, Source(rank, offset), len))
                    .collect();
                for (rank, result) in
                    (first..).zip(folded(&operands, kind)).take(if for_first { 1 } else { count })
                {
                    self.write(me, Dest(rank, offset), &result);
                }
            }
            ScheduleStep::SetLength(len) => {
                let words = [len, self.members[me].dest.len()];
                self.write(me, Register::Total.start(), bytemuck::cast_slice(&words));
            }
            ScheduleStep::Resume { .. } => {
                let SimulatedMember { schedule, registers, workspace, dest, .. } =
                    &mut self.members[me];
                let word = |index: usize| u64::from_ne_bytes(workspace.as_chunks().0[index]);
                assert_eq!(
                    schedule.resume(index, (self.layout, me), registers, word),
                    [dest.len(); 2]
                );
            }
        }
        Ok(())
    }

    /// Members run in bursts, so that some finish before others begin wherever that is possible.
    fn run(&mut self, random: &mut fastrand::Rng) {
        let size = self.members.len();
        let mut ready = (0..size).collect::<Vec<_>>();
        let mut waiting = vec![Vec::new(); size];
        let mut begun = 0;
        while !ready.is_empty() {
            let pick =
                if random.u8(..4) == 0 { random.usize(..ready.len()) } else { ready.len() - 1 };
            let me = ready.swap_remove(pick);
            begun += usize::from(self.members[me].next.is_none());
            let next = *self.members[me].next.get_or_insert(0);
            let Some(&step) = self.members[me].schedule.steps.get(next) else {
                assert!(begun == size || !self.members[me].schedule.is_barrier);
                continue;
            };
            match self.execute((me, next), step) {
                Ok(()) => {
                    self.members[me].next = Some(next + 1);
                    ready.append(&mut waiting[me]);
                    ready.push(me);
                }
                Err(peer) => waiting[peer].push(me),
            }
        }
        assert!(waiting.iter().all(Vec::is_empty), "deadlock");
        assert!(self.messages.values().all(VecDeque::is_empty), "a message is unread");
    }
}

/// Runs a call, and checks its result. In a collect, each member contributes 0, 1 or 2 times `len`
/// bytes.
fn simulate(call: CollectiveOp, layout: &RankLayout, random: &mut fastrand::Rng) -> Cost {
    let size = layout.size();
    let call_of = |rank| match call {
        CollectiveOp::Collect { len } => CollectiveOp::Collect { len: len * (rank % 3) },
        call => call,
    };
    let source_len = |rank| match call_of(rank) {
        CollectiveOp::Sync => 0,
        CollectiveOp::Alltoall { len } => len * size,
        CollectiveOp::Broadcast { len, .. } | CollectiveOp::Reduce { len, .. } => len,
        CollectiveOp::Fcollect { len } | CollectiveOp::Collect { len } => len,
    };
    // Each factor `a` is odd, because a product of even factors soon becomes 0 and hides the
    // earlier operands.
    let operand = |rank| (0..source_len(rank)).map(|i| random.u8(..) | (!i & 1) as u8).collect();
    let sources: Vec<Vec<u8>> = (0..size).map(operand).collect();
    let expected = match call {
        CollectiveOp::Sync => sources.clone(),
        CollectiveOp::Broadcast { root, .. } => vec![sources[root].clone(); size],
        CollectiveOp::Reduce { kind, .. } => folded(&sources, kind),
        CollectiveOp::Fcollect { .. } | CollectiveOp::Collect { .. } => {
            vec![sources.concat(); size]
        }
        CollectiveOp::Alltoall { len } => (0..size)
            .map(|r| sources.iter().flat_map(|s| &s[r * len..][..len]).copied().collect())
            .collect(),
    };
    let is_in_place = matches!(call, CollectiveOp::Reduce { .. } | CollectiveOp::Broadcast { .. })
        && random.bool();
    let member = |(rank, source): (usize, Vec<u8>)| {
        let mut schedule = Schedule::default();
        schedule.make(call_of(rank), layout, rank);
        let dest = if is_in_place { source.clone() } else { vec![0xee; expected[rank].len()] };
        let (workspace, is_written) =
            (vec![0xcc; schedule.workspace], vec![false; schedule.workspace]);
        SimulatedMember {
            schedule,
            next: None,
            source,
            dest,
            registers: [[0xdd; _]; _],
            workspace,
            is_written,
        }
    };
    let mut team = SimulatedTeam {
        layout,
        members: sources.into_iter().enumerate().map(member).collect(),
        is_in_place,
        call,
        entries: HashMap::new(),
        messages: HashMap::new(),
        moved: vec![0; size],
        crossed: vec![0; layout.nodes()],
    };
    team.run(random);

    let Schedule { rounds, is_barrier, .. } = team.members[0].schedule;
    for (member, expected) in team.members.iter().zip(expected) {
        assert!(member.dest == expected, "{call:?} on {layout:?}");
        assert_eq!((member.schedule.rounds, member.schedule.is_barrier), (rounds, is_barrier));
        let uses_of_slots = member.schedule.steps.iter().filter_map(|step| match *step {
            ScheduleStep::Publish { round, .. } => Some((round, false)),
            ScheduleStep::Read { round, .. } => Some((round, true)),
            _ => None,
        });
        assert!(uses_of_slots.chain([(rounds, false)]).is_sorted());
    }
    let [moved, crossed] = [team.moved, team.crossed].map(|bytes| bytes.into_iter().max().unwrap());
    Cost { rounds, moved, crossed }
}

fn reductions(len: usize) -> [CollectiveOp; 3] {
    [ReduceKind::All, ReduceKind::Inclusive, ReduceKind::Exclusive]
        .map(|kind| CollectiveOp::Reduce { len, element: 2, kind })
}

#[test]
fn every_call_is_right_on_every_team_up_to_70() {
    let mut random = fastrand::Rng::with_seed(5);
    for size in 1..=70 {
        let mut uneven = Vec::new();
        while let left @ 1.. = size - uneven.iter().sum::<usize>() {
            uneven.push(random.usize(1..=left.min(12)));
        }
        for layout in [vec![size], vec![1; size], uneven].map(RankLayout::new) {
            simulate(CollectiveOp::Sync, &layout, &mut random);
            for len in [0, 2, PAYLOAD, PAYLOAD + 2, 1000] {
                let broadcast = CollectiveOp::Broadcast { len, root: random.usize(..size) };
                for call in reductions(len).into_iter().chain([broadcast]) {
                    simulate(call, &layout, &mut random);
                }
            }
            for len in [0, 1, PAYLOAD / size, PAYLOAD / size + 1] {
                for call in [
                    CollectiveOp::Fcollect { len },
                    CollectiveOp::Collect { len },
                    CollectiveOp::Alltoall { len },
                ] {
                    simulate(call, &layout, &mut random);
                }
            }
        }
    }
}

#[test]
fn calls_whose_data_is_halved_scattered_or_fetched_are_right() {
    let mut random = fastrand::Rng::with_seed(6);
    for nodes in (2..=17).chain([24, 33]) {
        let uneven = RankLayout::new((0..nodes).map(|_| random.usize(1..=2)).collect::<Vec<_>>());
        for layout in [RankLayout::uniform(nodes, 1), uneven] {
            let size = layout.size();
            for len in [EAGER_LIMIT - 2, EAGER_LIMIT + 2, 5 * EAGER_LIMIT] {
                let (root, part) = (random.usize(..size), len / size * 2);
                let others = [
                    CollectiveOp::Broadcast { len, root },
                    CollectiveOp::Fcollect { len: part },
                    CollectiveOp::Collect { len: part },
                    CollectiveOp::Alltoall { len: part },
                ];
                for call in reductions(len).into_iter().chain(others) {
                    simulate(call, &layout, &mut random);
                }
            }
        }
    }
}

#[test]
fn a_barrier_and_a_broadcast_cross_to_each_node_once_if_ranks_are_dealt_in_turn() {
    let mut random = fastrand::Rng::with_seed(8);
    for (block, nodes) in [(1, 2), (1, 5), (2, 3), (4, 4)] {
        for size in block * nodes + 1..=50 {
            let layout = RankLayout::of_ranks(size, |rank| rank / block % nodes);
            let senders = (0..size).filter(|&rank| {
                let mut schedule = Schedule::default();
                schedule.make(CollectiveOp::Sync, &layout, rank);
                schedule.steps.iter().any(|step| matches!(step, ScheduleStep::Send { .. }))
            });
            assert!(senders.eq((0..nodes).map(|node| node * block)));
            simulate(CollectiveOp::Sync, &layout, &mut random);
            simulate(reductions(2)[0], &layout, &mut random);
            for len in [8, 1000, EAGER_LIMIT + 2] {
                let call = CollectiveOp::Broadcast { len, root: random.usize(..size) };
                assert!(simulate(call, &layout, &mut random).crossed <= 3 * len);
            }
        }
    }
    for nodes in [[0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1], [0, 1, 1, 0]] {
        assert!(RankLayout::of_ranks(4, |rank| nodes[rank]).dealt.is_none());
    }
}

#[test]
fn large_calls_move_no_more_as_the_team_grows() {
    const LEN: usize = 64 << 10;
    let mut random = fastrand::Rng::with_seed(7);
    for nodes in [1, 2, 16] {
        let layout = RankLayout::new(vec![4; nodes]);
        let size = 4 * nodes;
        // For each call, as multiples of `LEN`: the most bytes that one member may move, and the
        // most that may enter and leave one node.
        for (call, moved, crossed) in [
            (CollectiveOp::Broadcast { len: LEN, root: 1 }, 1, 3),
            (reductions(LEN)[0], 3, 5),
            (reductions(LEN)[1], 3, 5),
            (CollectiveOp::Fcollect { len: LEN / size }, 2, 2),
            (CollectiveOp::Alltoall { len: LEN / size }, 1, 20),
        ] {
            let cost = simulate(call, &layout, &mut random);
            assert!(
                cost.moved <= moved * LEN && cost.crossed <= crossed * LEN,
                "{call:?} {cost:?}"
            );
            assert!(cost.rounds <= 13, "{call:?} {cost:?}");
        }
    }
}
