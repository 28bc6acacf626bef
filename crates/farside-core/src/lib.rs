//! The engine of Farside. It is internal: programs use the C library or the `farside` crate.
//!
//! Modules are listed from the bottom up, and each imports only those before it.
//! `docs/architecture.md` tells how they fit together.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Farside runs on 64-bit Linux");

mod limits;

mod pe;

mod error;

mod config;

mod site;

mod code;

mod sync;

mod kernel;

mod os;

mod topology;

mod bootstrap;

mod memory;

mod progress;

mod transport;

mod protocol;

mod context;

mod inspect;

mod runtime;

mod hang;

mod lock;

mod schedule;

mod team;

mod collective;

mod plan;

mod heap;

mod engine;

mod window;

mod mailbox;

mod process;

pub mod api;

#[cfg(all(test, not(loom)))]
mod simulation;

#[cfg(all(test, loom))]
mod models;
