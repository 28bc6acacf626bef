//! The collective algorithms, as pure functions from a call and a member's place to its steps.
//!
//! Every schedule keeps these rules, which `simulator` checks:
//! - A member's buffers are touched only after it has begun, and before it has finished.
//! - Messages are short, and belong to numbered rounds. All members count the same rounds, and what a
//!   member sends in one round is one message, whoever gets it. It sends before it receives.
//! - Operands combine in rank order, in a way that depends on the call and the placement alone.

mod bulk;
mod patterns;
mod placement;
#[cfg(test)]
mod simulator;
mod small;
mod step;

pub use bulk::share;
pub use placement::Placement;
pub use step::{BufferOffset, Call, PAYLOAD, REGISTERS, Register, Schedule, ScheduleStep};

impl Schedule {
    /// Becomes what the member of `rank` does for `call`.
    pub fn make(&mut self, call: Call, placement: &Placement, rank: usize) {
        self.steps.clear();
        (self.rounds, self.is_barrier) = (0, false);
        let size = placement.size();
        let mut member = patterns::Builder::new(self, placement, rank);
        match call {
            Call::Sync => member.barrier(),
            Call::Broadcast { len: len @ ..=PAYLOAD, root } => member.small_broadcast(len, root),
            Call::Broadcast { len, root } => member.bulk_broadcast(len, root),
            Call::Reduce { len: len @ ..=PAYLOAD, reach, .. } => member.small_reduce(len, reach),
            Call::Reduce { len, element, reach } => member.bulk_reduce(len, element, reach),
            Call::Fcollect { len } if len * size <= PAYLOAD => member.small_fcollect(len),
            Call::Fcollect { len } => member.bulk_fcollect(len),
            Call::Collect { len } => member.collect(len),
            Call::Alltoall { len } if len * size <= PAYLOAD && size <= patterns::RADIX => {
                member.small_alltoall(len);
            }
            Call::Alltoall { len } => member.bulk_alltoall(len),
        }
    }
}
