//! The blocking collectives, for teams and for active sets.
//!
//! A group that spans nodes runs a schedule. What follows is the shorter path within a node.
//!
//! Little data travels in a team's posts. More is copied once, straight between the PEs' buffers.
//! The standard lets a PE write a peer's `dest` at once, but read its `source` only after it has
//! arrived; and no PE returns while a peer may still be reading its `source` or writing its `dest`.

mod group;
mod movement;
mod overlap;
mod reduction;

pub use group::{ActiveSet, Group, SYNC_WORDS};
pub use movement::{
    alltoall, alltoall_strided, broadcast, broadcast_as, broadcast_private, collect, fcollect,
};
pub use reduction::{reduce, reduce_private};
