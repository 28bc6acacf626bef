//! Running a benchmark on several libraries in turn, and printing medians and ratios.

use crate::command::succeed;
use crate::{install, root, run};
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Suite {
    /// One-sided operations and blocking collectives; peers are OpenSHMEM libraries
    Yardstick,
    /// Nonblocking collectives; peers are MPI libraries, compiled with -DMPI
    Nonblocking,
}

/// What to measure.
#[derive(clap::Args)]
pub struct Options {
    /// The benchmark
    #[arg(long, default_value = "yardstick", ignore_case = true)]
    suite: Suite,
    /// The number of PEs
    #[arg(short = 'n', value_name = "N", default_value_t = 2)]
    pes: usize,
    /// How often to run each library; a figure is the median
    #[arg(long, value_name = "N", default_value_t = 7)]
    rounds: usize,
    /// Also measure another library, given its compiler and its launcher
    #[arg(long, num_args = 3, value_names = ["NAME", "CC", "RUN"], allow_hyphen_values = true)]
    peer: Vec<String>,
    /// The rows to measure; the default is all
    rows: Vec<String>,
}

/// A job that takes longer has hung.
const LIMIT: &str = "300";

/// One build of the benchmark, and the times that it has given for each row.
struct Column {
    name: String,
    command: Vec<OsString>,
    lacks: &'static [&'static str],
    times: Vec<(String, f64)>,
}

impl Column {
    fn new(name: &str, launcher: &[OsString], program: &Path) -> Self {
        let command = launcher.iter().cloned().chain([program.into()]).collect();
        Self { name: name.into(), command, lacks: &[], times: Vec::new() }
    }

    fn run(&self, pes: usize, rows: &[&str]) -> Result<String> {
        let mut command = Command::new("timeout");
        command.arg(LIMIT).args(&self.command).args(rows).stdin(Stdio::null());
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

    fn measure(&mut self, pes: usize, rows: &[String]) -> Result<()> {
        let rows = rows.iter().map(String::as_str).filter(|row| !self.lacks.contains(row));
        let (launch, timed): (Vec<_>, Vec<_>) = rows.partition(|&row| row == "launch");
        if !timed.is_empty() {
            let parse = |line: &str| {
                let (row, time) = line.split_once(' ')?;
                Some((row.into(), time.parse().ok()?))
            };
            self.times.extend(self.run(pes, &timed)?.lines().filter_map(parse));
        }
        if !launch.is_empty() {
            let start = Instant::now();
            self.run(pes, &[])?;
            self.times.push(("launch".into(), start.elapsed().as_nanos() as f64));
        }
        Ok(())
    }

    fn median(&self, row: &str) -> Option<f64> {
        let mut times: Vec<f64> = self.times.iter().filter(|t| t.0 == row).map(|t| t.1).collect();
        times.sort_by(f64::total_cmp);
        times.get(times.len() / 2).copied()
    }
}

/// Measures, and prints a table in Markdown.
pub fn bench(options: &Options) -> Result<()> {
    let (file, more_rows) = match options.suite {
        Suite::Yardstick => ("yardstick.c", Some("launch")),
        Suite::Nonblocking => ("nonblocking.c", None),
    };
    let source = root().join("benches").join(file);
    let rows = chosen_rows(&source, more_rows, &options.rows)?;
    let scratch = tempfile::tempdir()?;
    let mut columns = build(options, &source, scratch.path())?;
    for _ in 0..options.rounds {
        columns.iter_mut().try_for_each(|column| column.measure(options.pes, &rows))?;
    }
    print(&columns, &rows);
    Ok(())
}

/// The rows that the user named, or else all that the source has.
fn chosen_rows(source: &Path, more: Option<&str>, named: &[String]) -> Result<Vec<String>> {
    let text = std::fs::read_to_string(source)?;
    let listed =
        text.lines().filter_map(|line| Some(line.strip_prefix("    {\"")?.split_once('"')?.0));
    let all: Vec<String> = listed.chain(more).map(String::from).collect();
    if let Some(unknown) = named.iter().find(|row| !all.contains(row)) {
        anyhow::bail!("there is no row {unknown:?}; the rows are {}", all.join(" "));
    }
    Ok(if named.is_empty() { all } else { named.into() })
}

fn build(options: &Options, source: &Path, scratch: &Path) -> Result<Vec<Column>> {
    let bin = install::stage()?.join("bin");
    let words = |text: &str| -> Result<Vec<OsString>> {
        let words = shlex::split(text).filter(|words| !words.is_empty());
        Ok(words
            .with_context(|| format!("{text:?} is no command"))?
            .iter()
            .map(Into::into)
            .collect())
    };
    let mut count = 0;
    let mut compile = |name: &str, compiler: &[OsString], launcher: &[OsString]| -> Result<_> {
        count += 1;
        let program = scratch.join(count.to_string());
        let mut command = Command::new(&compiler[0]);
        succeed(command.args(&compiler[1..]).arg(source).arg("-o").arg(&program))?;
        Ok(Column::new(name, launcher, &program))
    };
    let (oshcc, pes) = (vec![bin.join("oshcc").into()], words(&format!("-n {}", options.pes))?);
    let oshrun = [vec![bin.join("oshrun").into()], pes.clone()].concat();

    let mut columns = vec![compile("C", &[oshcc.clone(), words("-O2")?].concat(), &oshrun)?];
    if options.suite == Suite::Yardstick {
        columns.push(compile("C inline", &[oshcc, words("-O2 --inline")?].concat(), &oshrun)?);
        let rust = Column::new("Rust", &oshrun, &run::build(&source.with_extension("rs"))?);
        columns.push(Column { lacks: &["p_static"], ..rust });
        let floor = [words("cc -O3 -march=native -I")?, vec![root().join("benches/floor").into()]];
        let lacks = &["p_static", "launch", "bcast_8"][..if options.pes > 2 { 3 } else { 2 }];
        columns.push(Column { lacks, ..compile("floor", &floor.concat(), &[])? });
    }
    for [name, compiler, launcher] in options.peer.as_chunks().0 {
        let launcher = [words(launcher)?, pes.clone()].concat();
        columns.push(compile(name, &[words(compiler)?, words("-O2")?].concat(), &launcher)?);
    }
    Ok(columns)
}

/// Each time is in nanoseconds, followed by its ratio to the floor.
fn print(columns: &[Column], rows: &[String]) {
    let names: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
    println!("| Row | {} |\n|---|{}", names.join(" | "), "--:|".repeat(columns.len()));
    for row in rows {
        let base = columns.iter().find(|column| column.name == "floor").and_then(|c| c.median(row));
        let cell = |column: &Column| {
            let Some(time) = column.median(row) else { return String::new() };
            let digits = if time < 10.0 { 2 } else { usize::from(time < 100.0) };
            let ratio = base.filter(|_| column.name != "floor").map(|base| time / base);
            format!("{time:.digits$}{}", ratio.map_or(String::new(), |r| format!(" ({r:.2})")))
        };
        println!("| `{row}` | {} |", columns.iter().map(cell).collect::<Vec<_>>().join(" | "));
    }
}
