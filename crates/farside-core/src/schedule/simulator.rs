//! Tests the schedules by running all members' steps in a random interleaving. A test fails if a
//! buffer is accessed while its owner is not in the call.

use super::*;
use crate::kernel::reduce::ReduceKind;
use std::collections::HashMap;

/// Composes maps `x -> ax + b` of bytes, which is associative and not commutative.
fn compose(left: &[u8], right: &[u8]) -> Vec<u8> {
    let pairs = left.as_chunks().0.iter().zip(right.as_chunks().0);
    let one = |(&[a, b], &[c, d]): (&[u8; 2], &[u8; 2])| {
        [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
    };
    pairs.flat_map(one).collect()
}

fn add_words(left: &[u8], right: &[u8]) -> Vec<u8> {
    let pairs = left.as_chunks().0.iter().zip(right.as_chunks().0);
    pairs
        .flat_map(|(&a, &b)| (u64::from_ne_bytes(a) + u64::from_ne_bytes(b)).to_ne_bytes())
        .collect()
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
    registers: [[u8; PAYLOAD]; REGISTERS],
    shift: usize,
}

/// The cost of a call. Each figure is the maximum over the members or the nodes.
#[derive(Debug, Default)]
struct Cost {
    rounds: usize,
    steps: usize,
    /// The bytes of peers' buffers that one member read or wrote.
    moved: usize,
    /// The bytes of buffers that entered or left one node.
    crossed: usize,
}

struct SimulatedTeam<'a> {
    layout: &'a RankLayout,
    members: Vec<SimulatedMember>,
    is_in_place: bool,
    fold: fn(&[u8], &[u8]) -> Vec<u8>,
    /// By sender and round: the message, and who has yet to receive it.
    messages: HashMap<(usize, usize), (Vec<u8>, Vec<usize>)>,
    moved: Vec<usize>,
    crossed: Vec<usize>,
}

impl SimulatedTeam<'_> {
    fn bytes(&mut self, me: usize, place: BufferOffset, len: usize) -> &mut [u8] {
        let (rank, offset) = match place {
            BufferOffset::Scratch(register, at) => {
                return &mut self.members[me].registers[register as usize][at..at + len];
            }
            BufferOffset::Source(rank, offset) => (rank, offset),
            BufferOffset::Dest(rank, offset) => (rank, offset + self.members[me].shift),
        };
        self.moved[me] += if rank == me { 0 } else { len };
        let nodes = [me, rank].map(|rank| self.layout.node_of(rank));
        if nodes[0] != nodes[1] {
            for node in nodes {
                self.crossed[node] += len;
            }
        }
        let owner = &mut self.members[rank];
        let is_inside = owner.next.is_some_and(|next| next < owner.schedule.steps.len());
        assert!(is_inside, "rank {me} touches {place:?} while its owner is not in the call");
        let is_dest = self.is_in_place || matches!(place, BufferOffset::Dest(..));
        &mut (if is_dest { &mut owner.dest } else { &mut owner.source })[offset..offset + len]
    }

    /// Executes one step of member `me`. If the step must wait, the error is the rank that it waits
    /// for.
    fn execute(&mut self, me: usize, step: ScheduleStep) -> Result<(), usize> {
        let register = |register| BufferOffset::Scratch(register, 0);
        match step {
            ScheduleStep::Send { round, to, data, len } => {
                let data = self.bytes(me, register(data), len).to_vec();
                let message = self.messages.entry((me, round)).or_insert((data.clone(), vec![]));
                assert_eq!(message.0, data);
                message.1.push(to);
            }
            ScheduleStep::Receive { round, from, data, len } => {
                let (message, readers) = self.messages.get_mut(&(from, round)).ok_or(from)?;
                readers.swap_remove(readers.iter().position(|&to| to == me).ok_or(from)?);
                self.members[me].registers[data as usize][..len].copy_from_slice(message);
            }
            ScheduleStep::Copy { to, from, len } => {
                let data = self.bytes(me, from, len).to_vec();
                self.bytes(me, to, len).copy_from_slice(&data);
            }
            ScheduleStep::Set { register, word } => {
                let register = &mut self.members[me].registers[register as usize];
                register.fill(0);
                register[..8].copy_from_slice(&word.to_ne_bytes());
            }
            ScheduleStep::Fold { out, left, right, len } => {
                let [left, right] =
                    [left, right].map(|r| self.bytes(me, register(r), len).to_vec());
                let result = (self.fold)(&left, &right);
                self.bytes(me, register(out), len).copy_from_slice(&result);
            }
            ScheduleStep::Combine { subgroup, of_dest, offset, len, kind } => {
                let ranks = (0..self.layout.count(subgroup)).map(|i| self.layout.rank(subgroup, i));
                let ranks: Vec<_> = ranks.collect();
                let from = if of_dest { BufferOffset::Dest } else { BufferOffset::Source };
                let operands: Vec<_> =
                    ranks.iter().map(|&r| self.bytes(me, from(r, offset), len).to_vec()).collect();
                for (rank, result) in ranks.into_iter().zip(folded(&operands, kind)) {
                    self.bytes(me, BufferOffset::Dest(rank, offset), len).copy_from_slice(&result);
                }
            }
            ScheduleStep::SetDestOffset => {
                let member = &mut self.members[me];
                let word = |r: Register| {
                    usize::from_ne_bytes(member.registers[r as usize].as_chunks().0[0])
                };
                assert_eq!(word(Register::Total), member.dest.len());
                member.shift = word(Register::Saved);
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
            match self.execute(me, step) {
                Ok(()) => {
                    self.members[me].next = Some(next + 1);
                    ready.append(&mut waiting[me]);
                    ready.push(me);
                }
                Err(peer) => waiting[peer].push(me),
            }
        }
        assert!(waiting.iter().all(Vec::is_empty), "deadlock");
        assert!(self.messages.values().all(|message| message.1.is_empty()), "a message is unread");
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
        let messages = schedule.steps.iter().filter_map(|step| match *step {
            ScheduleStep::Send { round, .. } => Some((round, false)),
            ScheduleStep::Receive { round, .. } => Some((round, true)),
            _ => None,
        });
        assert!(messages.is_sorted());
        let dest = if is_in_place { source.clone() } else { vec![0xee; expected[rank].len()] };
        SimulatedMember { schedule, next: None, source, dest, registers: [[0xdd; _]; _], shift: 0 }
    };
    let mut team = SimulatedTeam {
        layout,
        members: sources.into_iter().enumerate().map(member).collect(),
        is_in_place,
        fold: if let CollectiveOp::Reduce { .. } = call { compose } else { add_words },
        messages: HashMap::new(),
        moved: vec![0; size],
        crossed: vec![0; layout.nodes()],
    };
    team.run(random);

    let Schedule { rounds, is_barrier, .. } = team.members[0].schedule;
    for (member, expected) in team.members.iter().zip(expected) {
        assert!(member.dest == expected, "{call:?} on {layout:?}");
        assert_eq!((member.schedule.rounds, member.schedule.is_barrier), (rounds, is_barrier));
    }
    let steps = team.members.iter().map(|member| member.schedule.steps.len()).max().unwrap();
    let [moved, crossed] = [team.moved, team.crossed].map(|bytes| bytes.into_iter().max().unwrap());
    Cost { rounds, steps, moved, crossed }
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
fn small_calls_take_logarithmic_rounds_and_steps_up_to_65536_pes() {
    let mut random = fastrand::Rng::with_seed(6);
    for size in [64, 4096, 65_536_usize] {
        let levels = size.ilog2().div_ceil(3) as usize;
        for layout in [vec![size], vec![32; size / 32]].map(RankLayout::new) {
            let others = [CollectiveOp::Sync, CollectiveOp::Broadcast { len: 8, root: size / 3 }];
            for call in reductions(8).into_iter().chain(others) {
                let cost = simulate(call, &layout, &mut random);
                assert!(
                    cost.rounds <= 2 * levels + 2 && cost.steps <= 32 * levels + 16,
                    "{call:?} {cost:?}"
                );
            }
        }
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
            (CollectiveOp::Broadcast { len: LEN, root: 1 }, 1, 2),
            (reductions(LEN)[0], 3, 4),
            (reductions(LEN)[1], 2, 16),
            (CollectiveOp::Fcollect { len: LEN / size }, 2, 2),
            (CollectiveOp::Alltoall { len: LEN / size }, 1, 8),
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
