//! `farside status`: asks running jobs where their PEs are.

use anyhow::{Result, ensure};
use farside_core::api::{RunningJob, ancestors};
use std::io::Write;

/// Reports on this user's jobs on this machine, or on those that have `process` as a PE or as a launcher.
pub fn main(process: Option<u32>) -> Result<u8> {
    let entries = std::fs::read_dir("/proc")?.flatten();
    let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_chosen =
        |&id: &u32| process.is_none_or(|root| id == root || ancestors(id).any(|id| id == root));
    let jobs = RunningJob::among(all.filter(is_chosen));
    let which =
        process.map_or("on this machine".into(), |id| format!("in process {id} or below it"));
    ensure!(!jobs.is_empty(), "you have no PE {which}");
    for job in jobs {
        let (size, process) = (job.size(), job.process);
        let name = std::fs::read_to_string(format!("/proc/{process}/comm")).unwrap_or_default();
        let pes = if size == 1 { "PE" } else { "PEs" };
        let heading = format!("{:?}, {size} {pes}, with process {process}", name.trim_end());
        writeln!(std::io::stdout(), "{heading}:{}", job.survey())?;
    }
    Ok(0)
}
