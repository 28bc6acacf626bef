//! System calls, and what the C library and the loader know about this process.

pub mod cancellation;
pub mod clock;
pub mod cross_memory;
pub mod descriptor;
pub mod executable;
pub mod file;
pub mod imports;
pub mod instrumentation;
pub mod library;
pub mod mapping;
pub mod pause;
pub mod procfs;
pub mod red_zones;
pub mod sanitizer;
pub mod stack;
pub mod stdio;
pub mod symbols;
pub mod threads;
pub mod timer;
pub mod unwind;
mod weak;
