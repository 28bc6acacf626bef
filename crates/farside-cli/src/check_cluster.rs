//! `farside check-cluster`: a short conformance pass and some benchmarks between two nodes, as a report in Markdown.

use crate::prefix;
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

/// The installed programs that check results.
const CHECKS: [&str; 8] =
    ["rma", "atomics", "litmus", "large", "locks", "collectives", "plans", "threads"];
/// The rows of the benchmark, and what each measures.
const ROWS: [(&str, &str); 10] = [
    ("flag_hop", "a put that its target waits for"),
    ("signal_hop_8", "the same with a put-with-signal"),
    ("g", "a get of 8 bytes"),
    ("put_64", "a put of 64 bytes and a quiet"),
    ("fetch_add", "a fetching atomic"),
    ("barrier", "a barrier"),
    ("p", "each put of a flood"),
    ("histogram", "each atomic of a flood"),
    ("put_1m", "a put of 1 MiB and a quiet"),
    ("put_32m", "a put of 32 MiB and a quiet"),
];
/// A job that takes this many seconds has hung.
const LIMIT: &str = "300";

/// The command's arguments.
#[derive(clap::Args)]
pub struct Options {
    /// Options for oshrun that put two PEs on two nodes, such as --host a,b. Inside a Slurm or PBS job none is needed
    #[arg(value_name = "OSHRUN OPTION", trailing_var_arg = true, allow_hyphen_values = true)]
    options: Vec<OsString>,
}

struct Cluster<'a> {
    prefix: PathBuf,
    options: &'a [OsString],
    /// Where the programs are built. Both nodes must see it.
    directory: &'a Path,
}

impl Cluster<'_> {
    fn run(&self, program: &Path, arguments: &[&str]) -> Result<Output> {
        let mut command = Command::new("timeout");
        command.args(["--foreground", LIMIT]).arg(self.prefix.join("bin/oshrun")).args(["-n", "2"]);
        command
            .args(if self.options.is_empty() { &["-N", "1"][..] } else { &[] })
            .args(self.options);
        command
            .arg(program)
            .args(arguments)
            .stdin(Stdio::null())
            .output()
            .context("cannot run timeout")
    }

    /// Builds an installed program and runs it. If it does not compile, this is the compiler's output.
    fn build_and_run(&self, name: &str, level: &str, arguments: &[&str]) -> Result<Output> {
        let (source, program) =
            (self.prefix.join(format!("share/farside/{name}.c")), self.directory.join(name));
        let mut compiler = Command::new(self.prefix.join("bin/oshcc"));
        let built = compiler
            .args([level, "-pthread"])
            .arg(source)
            .arg("-o")
            .arg(&program)
            .output()
            .context("cannot run oshcc")?;
        if built.status.success() { self.run(&program, arguments) } else { Ok(built) }
    }
}

/// A command's last lines, indented as a block of Markdown.
fn block(output: &Output, most: usize) -> String {
    let text =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes)).concat();
    let lines: Vec<_> = text.lines().map(|line| format!("    {line}\n")).collect();
    lines[lines.len().saturating_sub(most)..].concat()
}

/// Prints the report as it goes. The status is 1 if anything has failed.
pub fn main(Options { options }: Options) -> Result<u8> {
    let directory =
        tempfile::Builder::new().prefix("farside-check-").tempdir_in(std::env::current_dir()?);
    let directory = directory.context(
        "cannot build here; change to a directory that both nodes see and that you can write to",
    )?;
    let cluster =
        Cluster { prefix: prefix::find()?, options: &options, directory: directory.path() };
    let mut out = std::io::stdout().lock();
    let words: Vec<_> = options.iter().map(|option| option.to_string_lossy()).collect();
    writeln!(
        out,
        "# Farside {} on two nodes\n\n    farside check-cluster {}\n",
        farside_core::api::VERSION,
        words.join(" ")
    )?;

    let describe = r#"echo "$(uname -nrm), ulimit -l $(ulimit -l); $("$0" info | sed -n '/^Between/,/^GPUs/p' | sed '$d' | tr -s ' \n' ' ')""#;
    let farside = cluster.prefix.join("bin/farside");
    let nodes = cluster.run("sh".as_ref(), &["-c", describe, &farside.to_string_lossy()])?;
    writeln!(out, "## Nodes\n\n{}", block(&nodes, 40))?;

    let mut failures = 0;
    let mut report = |out: &mut dyn Write, name: &str, output: &Output| {
        failures += usize::from(!output.status.success());
        match output.status.success() {
            true => writeln!(out, "- {name}: passed"),
            false => writeln!(out, "- {name}: FAILED, {}\n\n{}", output.status, block(output, 20)),
        }
    };
    writeln!(out, "## Checks\n")?;
    let start = cluster.build_and_run("two_nodes", "-O0", &[])?;
    report(&mut out, "start and end", &start)?;
    if !start.status.success() {
        return Ok(1);
    } else if !start.stderr.is_empty() {
        writeln!(out, "\n{}", block(&start, 20))?;
    }
    for name in CHECKS {
        // The programs that try every type take minutes to compile when optimised.
        let level = if ["litmus", "large"].contains(&name) { "-O2" } else { "-O0" };
        report(&mut out, name, &cluster.build_and_run(name, level, &[])?)?;
    }
    let times = cluster.build_and_run("yardstick", "-O2", &ROWS.map(|row| row.0))?;
    report(&mut out, "benchmark", &times)?;
    writeln!(out, "\n## Times\n\n| Row | Operation | ns |\n|---|---|--:|")?;
    for (name, time) in
        String::from_utf8_lossy(&times.stdout).lines().filter_map(|line| line.split_once(' '))
    {
        if let Some((_, meaning)) = ROWS.iter().find(|row| row.0 == name) {
            writeln!(out, "| `{name}` | {meaning} | {time} |")?;
        }
    }
    writeln!(
        out,
        "\n{failures} of the checks failed. Please send this report to Farside's maintainers."
    )?;
    Ok((failures > 0).into())
}
