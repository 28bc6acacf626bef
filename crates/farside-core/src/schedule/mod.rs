//! The collective algorithms. Each is a pure function from a call, the team's placement on nodes
//! and a rank to that member's steps.
//!
//! Every schedule keeps these rules, which `simulator` checks:
//! - A member's buffers are accessed only between that member's first step and its last.
//! - Messages are short, and belong to numbered rounds. All members count the same rounds. Within a
//!   round, a member sends the same data to all its recipients, and sends before it receives.
//! - Operands combine in rank order, in a way that depends on the call and the placement alone.

mod bulk;
mod patterns;
mod placement;
#[cfg(test)]
mod simulator;
mod small;
mod step;

pub use bulk::slice_range;
pub use placement::Placement;
pub use step::{BufferOffset, Call, PAYLOAD, REGISTERS, Register, Schedule, ScheduleStep};

impl Schedule {
    /// Replaces this schedule with the steps that member `rank` takes for `call`.
    pub fn make(&mut self, call: Call, placement: &Placement, rank: usize) {
        self.steps.clear();
        (self.rounds, self.is_barrier) = (0, false);
        let size = placement.size();
        let mut builder = patterns::Builder::new(self, placement, rank);
        match call {
            Call::Sync => builder.barrier(),
            Call::Broadcast { len: len @ ..=PAYLOAD, root } => builder.small_broadcast(len, root),
            Call::Broadcast { len, root } => builder.bulk_broadcast(len, root),
            Call::Reduce { len: len @ ..=PAYLOAD, reach, .. } => builder.small_reduce(len, reach),
            Call::Reduce { len, element, reach } => builder.bulk_reduce(len, element, reach),
            Call::Fcollect { len } if len * size <= PAYLOAD => builder.small_fcollect(len),
            Call::Fcollect { len } => builder.bulk_fcollect(len),
            Call::Collect { len } => builder.collect(len),
            Call::Alltoall { len } if len * size <= PAYLOAD && size <= patterns::RADIX => {
                builder.small_alltoall(len);
            }
            Call::Alltoall { len } => builder.bulk_alltoall(len),
        }
    }
}
