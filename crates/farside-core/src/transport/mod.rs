//! How an operation reaches its target. On a node it is a load, a store or a copy; between nodes it
//! goes over the network.

pub mod large;
pub mod shm;
pub mod ucx;
