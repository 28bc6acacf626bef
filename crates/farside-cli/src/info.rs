//! `farside info`.

use crate::{compile, prefix, topology};
use anyhow::Result;
use farside_core::api::config::{self, Config};
use farside_core::api::limits::{MAX_CONTEXTS, MAX_PES, MAX_TEAMS};
use farside_core::api::{
    self, SharedFile, Vectors, address_space_left, available_memory, total_memory,
};
use std::io::Write;

/// A value of several lines, or why there is none.
fn list(lines: Result<Vec<String>, impl std::fmt::Display>) -> String {
    lines.map_or_else(|e| format!("none: {e}"), |lines| lines.join(&format!("\n{:16}", "")))
}

/// Prints the report. The status is 1 if a job could not start.
pub fn main() -> Result<u8> {
    let mib = |bytes: usize| format!("{} MiB", bytes >> 20);
    let cores = topology::objects(topology::Level::Core);
    let cpus = cores.iter().flatten().count();
    let shared = SharedFile::create();
    let config = Config::from_env();
    let status = (shared.is_err() || config.is_err()).into();
    let rows = [
        ("Version", format!("Farside {}, OpenSHMEM 1.6", farside_core::api::VERSION)),
        (
            "Installed in",
            prefix::find().map_or_else(|e| e.to_string(), |p| p.display().to_string()),
        ),
        ("C compiler", compile::C.compiler()?.join(" ")),
        ("C++ compiler", compile::CXX.compiler()?.join(" ")),
        (
            "Transport",
            shared.map_or_else(|e| format!("none: {e}"), |_| "shared memory, within a node".into()),
        ),
        (
            "Between nodes",
            list(api::explain_network(config.as_ref().ok().and_then(|config| config.transport))),
        ),
        ("GPUs", list(farside_cuda::describe())),
        ("CPUs", format!("{cpus}, on {} cores; oshrun binds up to {cpus} PEs", cores.len())),
        ("Reductions", format!("{} instructions", Vectors::detect().name())),
        ("Memory", format!("{} available of {}", mib(available_memory()), mib(total_memory()))),
        (
            "Address space",
            address_space_left().map_or("unlimited".into(), |left| mib(left) + " (ulimit -v)"),
        ),
        (
            "Symmetric heap",
            match config.map(|config| config.heap_size) {
                Ok(Some(size)) => format!("{size} bytes on each PE"),
                Ok(None) => "grows on demand".into(),
                Err(error) => error.to_string(),
            },
        ),
        (
            "Limits",
            format!(
                "{MAX_PES} PEs on a node; {MAX_TEAMS} teams and {MAX_CONTEXTS} contexts on each"
            ),
        ),
    ];
    let mut out = std::io::stdout().lock();
    for (name, value) in rows {
        writeln!(out, "{:16}{value}", format!("{name}:"))?;
    }
    write!(out, "Variables:\n{}", config::describe())?;
    Ok(status)
}
