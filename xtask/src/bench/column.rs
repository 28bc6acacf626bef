//! Timing one build of a benchmark.

use anyhow::Result;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

/// A job that takes longer has hung.
const LIMIT: &str = "300";

/// One build of the benchmark, and the times that it has given for each row.
pub struct Column {
    pub name: String,
    command: Vec<OsString>,
    lacks: &'static [&'static str],
    times: Vec<(String, f64)>,
}

impl Column {
    pub fn new(name: &str, launcher: &[OsString], program: &Path) -> Self {
        let command = launcher.iter().cloned().chain([program.into()]).collect();
        Self { name: name.into(), command, lacks: &[], times: Vec::new() }
    }

    pub fn with(mut self, argument: &str) -> Self {
        self.command.push(argument.into());
        self
    }

    pub fn lacking(self, lacks: &'static [&'static str]) -> Self {
        Self { lacks, ..self }
    }

    /// Runs it under the command `wrapper`, and returns its output.
    pub fn run(&self, wrapper: &[&str], pes: usize, rows: &[&str]) -> Result<String> {
        let mut command = Command::new("timeout");
        command.arg(LIMIT).args(wrapper).args(&self.command).args(rows).stdin(Stdio::null());
        // Other libraries cannot grow their heaps.
        command.env("SHMEM_SYMMETRIC_SIZE", "256M").env("FLOOR_NPES", pes.to_string());
        let output = command.output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        anyhow::ensure!(
            output.status.success(),
            "{} failed: {}\n{errors}",
            self.name,
            output.status
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    pub fn measure(&mut self, pes: usize, row: &str) -> Result<()> {
        if self.lacks.contains(&row) {
            return Ok(());
        }
        let (start, known) = (Instant::now(), self.times(row).count());
        if row == "launch" {
            self.run(&[], pes, &[])?;
            self.times.push((row.into(), start.elapsed().as_nanos() as f64));
        } else {
            self.record(pes, &[row])?;
        }
        anyhow::ensure!(self.times(row).count() > known, "{} gave no time for {row}", self.name);
        Ok(())
    }

    /// Runs it, and keeps each line that is a row and its time.
    pub fn record(&mut self, pes: usize, rows: &[&str]) -> Result<()> {
        let output = self.run(&[], pes, rows)?;
        let lines = output.lines().filter_map(|line| line.split_once(' '));
        self.times
            .extend(lines.filter_map(|(row, time)| Some((row.into(), time.trim().parse().ok()?))));
        Ok(())
    }

    /// The rows that it has timed, in order.
    pub fn rows(&self) -> Vec<String> {
        let mut seen = std::collections::BTreeSet::new();
        self.times
            .iter()
            .map(|(row, _)| row.clone())
            .filter(|row| seen.insert(row.clone()))
            .collect()
    }

    /// A row's time in each round.
    pub fn times(&self, row: &str) -> impl Iterator<Item = f64> {
        self.times.iter().filter(move |(name, _)| name == row).map(|&(_, time)| time)
    }
}
