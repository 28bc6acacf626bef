//! What the machine offers this process: CPUs, memory, NUMA domains and RDMA cards.

pub mod capacity;
pub mod cpus;
pub mod nics;
pub mod numa;
