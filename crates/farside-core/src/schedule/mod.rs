//! The collective algorithms. Each is a pure function from a call, the team's placement on nodes
//! and a rank to that member's steps.
//!
//! Every schedule keeps these rules, which `simulator` checks:
//! - A member's buffers are accessed only between that member's first step and its last.
//! - Messages are short, and belong to numbered rounds. All members count the same rounds. Within a
//!   round, a member sends the same data to all its recipients, and sends before it receives.
//! - Operands combine in rank order, in a way that depends on the call and the placement alone.

mod bulk;
mod layout;
mod patterns;
#[cfg(test)]
mod simulator;
mod small;
mod step;

pub use bulk::slice_range;
pub use layout::RankLayout;
pub use step::{BufferOffset, CollectiveOp, PAYLOAD, REGISTERS, Register, Schedule, ScheduleStep};

impl Schedule {
    /// Replaces this schedule with the steps that member `rank` takes for `call`.
    pub fn make(&mut self, call: CollectiveOp, layout: &RankLayout, rank: usize) {
        self.steps.clear();
        (self.rounds, self.is_barrier) = (0, false);
        let size = layout.size();
        let mut builder = patterns::Builder::new(self, layout, rank);
        match call {
            CollectiveOp::Sync => builder.barrier(),
            CollectiveOp::Broadcast { len: len @ ..=PAYLOAD, root } => {
                builder.small_broadcast(len, root)
            }
            CollectiveOp::Broadcast { len, root } => builder.bulk_broadcast(len, root),
            CollectiveOp::Reduce { len: len @ ..=PAYLOAD, kind, .. } => {
                builder.small_reduce(len, kind)
            }
            CollectiveOp::Reduce { len, element, kind } => builder.bulk_reduce(len, element, kind),
            CollectiveOp::Fcollect { len } if len * size <= PAYLOAD => builder.small_fcollect(len),
            CollectiveOp::Fcollect { len } => builder.bulk_fcollect(len),
            CollectiveOp::Collect { len } => builder.collect(len),
            CollectiveOp::Alltoall { len } if len * size <= PAYLOAD && size <= patterns::RADIX => {
                builder.small_alltoall(len);
            }
            CollectiveOp::Alltoall { len } => builder.bulk_alltoall(len),
        }
    }
}
