//! What the machine offers this process: CPUs, memory and NUMA domains.

pub mod capacity;
pub mod cpus;
pub mod numa;
