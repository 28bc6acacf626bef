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
    /// Split them into this many virtual nodes, and leave the floor out
    #[arg(long, value_name = "K")]
    virtual_nodes: Option<usize>,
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

    fn measure(&mut self, pes: usize, row: &str) -> Result<()> {
        if self.lacks.contains(&row) {
            return Ok(());
        }
        let start = Instant::now();
        let time = if row == "launch" {
            self.run(pes, &[]).map(|_| start.elapsed().as_nanos() as f64)?
        } else {
            let output = self.run(pes, &[row])?;
            let time = output.lines().find_map(|line| line.strip_prefix(row)?.trim().parse().ok());
            time.with_context(|| format!("{} gave no time for {row}", self.name))?
        };
        self.times.push((row.into(), time));
        Ok(())
    }

    /// A row's time in each round.
    fn times(&self, row: &str) -> impl Iterator<Item = f64> {
        self.times.iter().filter(move |(name, _)| name == row).map(|&(_, time)| time)
    }
}

fn median(figures: impl Iterator<Item = f64>) -> Option<f64> {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    figures.get(figures.len() / 2).copied()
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
        // Row by row, so that the times of one ratio are taken close together.
        for row in &rows {
            columns.iter_mut().try_for_each(|column| column.measure(options.pes, row))?;
        }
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
    let nodes = words(&format!("--virtual-nodes {}", options.virtual_nodes.unwrap_or(1)))?;
    let oshrun = [vec![bin.join("oshrun").into()], pes.clone(), nodes].concat();

    let mut columns = vec![compile("C", &[oshcc.clone(), words("-O2")?].concat(), &oshrun)?];
    if options.suite == Suite::Yardstick {
        columns.push(compile("C inline", &[oshcc, words("-O2 --inline")?].concat(), &oshrun)?);
        let rust = Column::new("Rust", &oshrun, &run::build(&source.with_extension("rs"))?);
        columns.push(Column { lacks: &["p_static"], ..rust });
    }
    if options.suite == Suite::Yardstick && options.virtual_nodes.is_none() {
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

/// Prints the C library's time in nanoseconds, and then ratios, each the median of the rounds' ratios.
fn print(columns: &[Column], rows: &[String]) {
    let (c, floor) = (&columns[0], columns.iter().find(|column| column.name == "floor"));
    let ratios = columns[1..].iter().map(|column| match column.name.as_str() {
        "C inline" => (column, floor.unwrap_or(c)),
        "Rust" => (column, c),
        _ => (c, column),
    });
    let names = ratios.clone().map(|(top, bottom)| format!(" {} / {} |", top.name, bottom.name));
    println!("| Row | C, ns |{}\n|---|{}", names.collect::<String>(), "--:|".repeat(columns.len()));
    for row in rows {
        let text = |figure: Option<f64>| {
            figure.map_or(String::new(), |figure| {
                let digits = [0.1, 10.0, 100.0].iter().filter(|&&limit| figure < limit).count();
                format!("{figure:.digits$}")
            })
        };
        let ratio = |(top, bottom): (&Column, &Column)| {
            median(top.times(row).zip(bottom.times(row)).map(|(a, b)| a / b))
        };
        let cells: Vec<_> =
            [median(c.times(row))].into_iter().chain(ratios.clone().map(ratio)).map(text).collect();
        println!("| `{row}` | {} |", cells.join(" | "));
    }
}
