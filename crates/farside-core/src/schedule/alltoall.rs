//! Alltoalls. Between nodes, short blocks travel by the index algorithm of Bruck et al. (1997), among all members.
//! Only long blocks are put straight to every member.

use super::builder::Builder;
use super::cost::alltoall_radix;
use super::node::RADIX;
use super::step::BufferOffset::{Dest, Scratch, Source, Work};
use super::step::Register::{Incoming, Total};
use super::step::{Blocks, PAYLOAD, ScheduleStep};

impl Builder<'_> {
    pub fn alltoall(&mut self, len: usize) {
        let size = self.layout.size();
        if !self.spans_nodes() && len * size <= PAYLOAD && size <= RADIX {
            self.alltoall_in_slots(len);
        } else if let Some(radix) = alltoall_radix(len, size).filter(|_| self.spans_nodes()) {
            self.bruck(len, radix);
        } else {
            self.barrier();
            self.push(ScheduleStep::PutToAll { len });
            self.barrier();
        }
        self.schedule.is_barrier = true;
    }

    /// Each member publishes its whole `source`, and each peer picks out its own block.
    fn alltoall_in_slots(&mut self, len: usize) {
        let (me, size) = (self.rank, self.layout.size());
        self.copy(Scratch(Total, 0), Source(me, 0), len * size);
        self.publish(Total, len * size);
        self.copy(Dest(me, me * len), Scratch(Total, me * len), len);
        for peer in (me + 1..size).chain(0..me) {
            self.read(peer, Incoming, len * size);
            self.copy(Dest(me, peer * len), Scratch(Incoming, me * len), len);
        }
        self.schedule.rounds += 1;
    }

    /// Block `j` of the workspace starts as the block for the member `j` ranks ahead. For each digit of `j` it moves
    /// ahead by that digit's value, and so it ends as the block from the member `j` ranks behind.
    fn bruck(&mut self, len: usize, radix: usize) {
        let (me, size) = (self.rank, self.layout.size());
        let [blocks, packed] = [(); 2].map(|()| self.allocate(size * len));
        self.copy(Work(blocks), Source(me, me * len), (size - me) * len);
        self.copy(Work(blocks + (size - me) * len), Source(me, 0), me * len);
        let weights = std::iter::successors(Some(1), |weight| Some(weight * radix));
        for weight in weights.take_while(|&weight| weight < size) {
            let (block, stride) = (weight * len, weight * radix * len);
            // For each value of the digit: the distance, where its blocks start, and their length in all.
            let moves = (1..radix)
                .map(|value| value * weight)
                .take_while(|&distance| distance < size)
                .map(|distance| {
                    let (whole, last) = (
                        (size - distance) / (weight * radix),
                        (size - distance) % (weight * radix),
                    );
                    (distance, blocks + distance * len, (whole * weight + last.min(weight)) * len)
                });
            // Blocks that are contiguous need no packing. A send from the workspace has read its data when it returns.
            for (distance, start, len) in moves.clone() {
                if len > block {
                    self.push(ScheduleStep::CopyBlocks(Blocks {
                        to: (packed, block as isize),
                        from: (start, stride as isize),
                        block,
                        len,
                    }));
                }
                self.send(
                    (me + distance) % size,
                    Work(if len > block { packed } else { start }),
                    len,
                );
            }
            for (distance, start, len) in moves {
                let place = Work(if len > block { packed } else { start });
                self.receive((me + size - distance) % size, place, place, len);
                if len > block {
                    self.push(ScheduleStep::CopyBlocks(Blocks {
                        to: (start, stride as isize),
                        from: (packed, block as isize),
                        block,
                        len,
                    }));
                }
            }
        }
        let last = packed + (size - 1) * len;
        let reversal = Blocks {
            to: (last, -(len as isize)),
            from: (blocks, len as isize),
            block: len,
            len: size * len,
        };
        self.push(ScheduleStep::CopyBlocks(reversal));
        self.copy(Dest(me, 0), Work(last - me * len), (me + 1) * len);
        self.copy(Dest(me, (me + 1) * len), Work(packed), (size - me - 1) * len);
    }
}
