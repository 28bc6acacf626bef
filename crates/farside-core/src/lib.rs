//! The engine of Farside. It is internal: programs use the C library or the `farside` crate.
//!
//! Modules are listed from the bottom up, and each imports only those before it.
//! `docs/architecture.md` tells how they fit together.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Farside runs on 64-bit Linux");

pub mod limits;

pub mod pe;

pub mod error;

pub mod config;

pub mod site;

pub mod sync;

pub mod kernel;

pub mod os;

pub mod topology;

pub mod bootstrap;

pub mod memory;

pub mod progress;

pub mod transport;

pub mod protocol;

pub mod context;

pub mod inspect;

pub mod lock;

pub mod schedule;

pub mod team;

pub mod collective;

pub mod plan;

pub mod heap;

pub mod engine;

pub mod window;

pub mod process;

#[cfg(all(test, loom))]
mod models;

/// The version of Farside.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
