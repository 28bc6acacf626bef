//! The collective algorithms. Each is a pure function from a call, the team's placement on nodes
//! and a rank to that member's steps.
//!
//! Every schedule keeps these rules, which `simulator` checks:
//! - A member's buffers are accessed only between that member's first step and its last.
//! - Entries in the sync slots are short, and belong to numbered rounds. All members count the same rounds. Within a
//!   round, a member publishes at most once, and before it reads.
//! - On each channel, a member receives a peer's messages in the order in which that peer sends them.
//! - Operands combine in rank order, in a way that depends on the call and the placement alone.
//!
//! | Files | Job |
//! |---|---|
//! | `step`, `layout`, `builder` | What schedules are made of |
//! | `node` | Patterns within a node |
//! | `cost`, `messages`, `hypercube`, `spread` | Patterns between nodes, and choosing among them |
//! | `small`, `bulk`, `collect`, `alltoall` | The calls |

mod alltoall;
mod builder;
mod bulk;
mod collect;
mod cost;
mod hypercube;
mod layout;
mod messages;
#[cfg(all(test, not(loom)))]
pub mod model;
mod node;
#[cfg(all(test, not(loom)))]
mod simulator;
mod small;
mod spread;
mod step;

pub use builder::slice_range;
pub use cost::PEERS_AT_A_TIME;
pub use layout::RankLayout;
pub use step::{
    Blocks, BufferOffset, Channel, CollectiveOp, PAYLOAD, REGISTERS, Register, Registers, Schedule,
    ScheduleStep,
};

impl Schedule {
    /// Replaces this schedule with the steps that member `rank` takes for `call`.
    pub fn make(&mut self, call: CollectiveOp, layout: &RankLayout, rank: usize) {
        let (dealt, call) = match (&layout.dealt, call) {
            (Some(dealt), CollectiveOp::Sync) => (dealt, call),
            (Some(dealt), CollectiveOp::Broadcast { len, root }) => {
                (dealt, CollectiveOp::Broadcast { len, root: dealt.position(root) })
            }
            _ => return self.make_for_runs(call, layout, rank),
        };
        self.make_for_runs(call, &dealt.layout, dealt.position(rank));
        for position in self.steps.iter_mut().flat_map(ScheduleStep::ranks_mut) {
            *position = dealt.rank(*position);
        }
    }

    /// The same, with each run of consecutive ranks as a node.
    fn make_for_runs(&mut self, call: CollectiveOp, layout: &RankLayout, rank: usize) {
        self.steps.clear();
        // Between nodes, round 0 only publishes the call's tag.
        (self.rounds, self.workspace, self.is_barrier) =
            (usize::from(layout.nodes() > 1), 0, false);
        let mut builder = builder::Builder::new(self, layout, rank);
        match call {
            CollectiveOp::Sync => builder.barrier(),
            CollectiveOp::Broadcast { len: len @ ..=PAYLOAD, root } => {
                builder.small_broadcast(len, root)
            }
            CollectiveOp::Broadcast { len, root } => builder.bulk_broadcast(len, root),
            CollectiveOp::Reduce { len: len @ ..=PAYLOAD, element, kind } => {
                builder.small_reduce(len, element, kind)
            }
            CollectiveOp::Reduce { len, element, kind } => builder.bulk_reduce(len, element, kind),
            CollectiveOp::Fcollect { len } if len * layout.size() <= PAYLOAD => {
                builder.small_fcollect(len)
            }
            CollectiveOp::Fcollect { len } => builder.bulk_fcollect(len),
            CollectiveOp::Collect { len } => builder.collect(len),
            CollectiveOp::Alltoall { len } => builder.alltoall(len),
        }
    }
}
