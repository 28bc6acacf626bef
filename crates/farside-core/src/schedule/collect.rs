//! A collect, whose members do not know each other's lengths. Its schedule first exchanges the lengths, and ends with
//! [`ScheduleStep::Resume`]. The steps that move the data are written then.
//!
//! A member copies its `source` away before anything is written to its `dest`, so the two may overlap.

use super::builder::Builder;
use super::layout::{RankLayout, Subgroup::Leaders};
use super::spread::Spread;
use super::step::BufferOffset::{Dest, Source, Work};
use super::step::Register::{Prefix, Total};
use super::step::{REGISTERS, Registers, Schedule, ScheduleStep};

/// The bytes of what [`ScheduleStep::SetLength`] sets. A leader's workspace starts with these for each node.
const LENGTH: usize = 16;

impl Builder<'_> {
    pub fn collect(&mut self, len: usize) {
        let (leader, lengths) = (self.leader(Leaders), ScheduleStep::SetLength(len));
        self.push(lengths);
        self.scan_on_node(LENGTH);
        self.push(lengths);
        self.reduce_on_node(leader, LENGTH);
        if self.rank == leader {
            let buffer = Work(self.allocate(LENGTH * self.layout.nodes()));
            self.copy(buffer.plus(LENGTH * self.layout.node_of(leader)), Total.start(), LENGTH);
            self.allgather(Spread { subgroup: Leaders, buffer, root: None }, |node| LENGTH * node);
        }
        // A leader knows the lengths now. The other members learn them from its broadcast.
        let round = self.schedule.rounds;
        if self.rank != leader {
            self.broadcast_on_node(leader, Total, 24);
        }
        self.push(ScheduleStep::Resume { round: self.schedule.rounds });
        // Three trees follow that broadcast.
        self.schedule.rounds = round + 4 * self.levels().len();
        self.schedule.is_barrier = true;
    }
}

impl Schedule {
    /// Replaces the steps after the [`ScheduleStep::Resume`] at `index`, given the member's registers and the first words of
    /// its workspace, which `word` reads. Returns the total length, and the least room that any member's `dest` has. If that is
    /// too little, the steps move no data.
    pub fn resume(
        &mut self,
        index: usize,
        (layout, rank): (&RankLayout, usize),
        registers: &mut [Registers; REGISTERS],
        word: impl Fn(usize) -> u64,
    ) -> [usize; 2] {
        let (ScheduleStep::SetLength(len), ScheduleStep::Resume { round }) =
            (self.steps[0], self.steps[index])
        else {
            unreachable!("it is the schedule of a collect")
        };
        self.steps.truncate(index + 1);
        let rounds = std::mem::replace(&mut self.rounds, round);
        let mut builder = Builder::new(self, layout, rank);
        let (leader, mut node_offsets) = (builder.leader(Leaders), vec![0]);
        let mut offset = registers[Prefix as usize][0] as usize;
        if rank == leader {
            (0..layout.nodes())
                .for_each(|node| node_offsets.push(node_offsets[node] + word(2 * node)));
            let room = (0..layout.nodes()).map(|node| word(2 * node + 1)).min().unwrap_or(0);
            let figures = [node_offsets[layout.node_of(rank)], node_offsets[layout.nodes()], room];
            registers[Total as usize][..3].copy_from_slice(&figures);
            offset = 0;
        }
        let [node_offset, total, room] =
            [0, 1, 2].map(|word| registers[Total as usize][word] as usize);
        offset += node_offset;
        if rank == leader {
            builder.copy(Dest(rank, offset), Source(rank, 0), if total <= room { len } else { 0 });
            builder.broadcast_on_node(leader, Total, 24);
        }
        if total <= room {
            builder.gather_parts(offset, if rank == leader { 0 } else { len }, |node| {
                node_offsets[node] as usize
            });
            builder.copy_from_leader(leader, Dest(leader, 0), total);
        }
        self.rounds = rounds;
        [total, room]
    }
}
