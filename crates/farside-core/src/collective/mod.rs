//! The blocking collectives, for teams and for active sets.
//!
//! A group that spans nodes runs a schedule. A group within one node takes the shorter paths in
//! this module.
//!
//! Small amounts of data travel in the team's sync slots. Larger amounts are copied once, directly
//! between the PEs' buffers. The standard lets a PE write a peer's `dest` at once, but read a
//! peer's `source` only after that peer has entered the call. No PE returns while a peer may still
//! be reading its `source` or writing its `dest`.

mod group;
mod movement;
mod overlap;
mod reduction;

pub use group::{ActiveSet, Group, SYNC_WORDS};
pub use movement::{
    alltoall, alltoall_strided, broadcast, broadcast_as, broadcast_private, collect, fcollect,
};
pub use reduction::{reduce, reduce_private};
