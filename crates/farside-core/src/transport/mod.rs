//! How an operation reaches its target. On a node it is a load, a store or a copy.

pub mod shm;
