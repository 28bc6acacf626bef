//! The code behind Farside's commands. It is internal: the commands are the interface.

pub mod check_cluster;
pub mod compile;
pub mod info;
mod inspection;
pub mod manual;
pub mod mpi;
mod prefix;
pub mod run;
pub mod status;
mod topology;
pub mod trace;

use farside_core::api::say;
use std::process::ExitCode;

/// Turns a command's outcome into its exit status, and reports an error under the command's name.
pub fn finish(command: &str, outcome: anyhow::Result<u8>) -> ExitCode {
    ExitCode::from(outcome.unwrap_or_else(|error| {
        say(format_args!("{command}: {error:#}"));
        1
    }))
}
