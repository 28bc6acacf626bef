//! Running a benchmark on several libraries in turn.

mod chart;
mod column;
mod counts;
mod lines;
mod peers;
mod scale;
mod table;

use crate::command::succeed;
use crate::{install, root, run};
use anyhow::{Context, Result};
use column::Column;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use table::{Series, Table};

pub use scale::scale;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Suite {
    /// One-sided operations and blocking collectives; peers are OpenSHMEM libraries
    Yardstick,
    /// The yardstick's short rows that wait for a peer, each beside a bare hop; on 2 PEs of one node
    Paired,
    /// Blocking collectives of three sizes, for many PEs; peers are OpenSHMEM libraries
    Collectives,
    /// Nonblocking collectives; peers are MPI libraries, compiled with -DMPI
    Nonblocking,
    /// Message rates of threads, on private and on shared contexts; peers are OpenSHMEM libraries
    Threads,
    /// MPI's windows, on 2 ranks; each peer is an MPI library, alone and under `farside mpi`
    Windows,
    /// 256 fetches from a window in flight, against one at a time; the peer is the MPI library to run under
    Requests,
    /// Messages and system calls for each operation, with --virtual-nodes; peers are OpenSHMEM libraries
    Counts,
}

const PAIRED_ROWS: [&str; 6] =
    ["flag_hop", "signal_hop_8", "lock", "barrier", "reduce_8", "bcast_8"];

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

/// Measures, and prints a table in Markdown.
pub fn bench(options: &Options) -> Result<()> {
    measure(options).map(|table| print!("{table}"))
}

/// Measures against every library on the path, prints the tables, and draws them in `directory`.
pub fn compare(directory: &Path, rounds: usize) -> Result<()> {
    use Suite::*;
    std::fs::create_dir_all(directory)
        .with_context(|| format!("cannot make {}", directory.display()))?;
    let crowded = "signal_hop_8 barrier reduce_8 lock";
    for (name, title, suite, pes, virtual_nodes, peers, rows) in [
        ("node", "2 PEs on one node", Yardstick, 2, None, peers::openshmem(false)?, ""),
        ("crowded", "8 PEs on one node", Yardstick, 8, None, peers::openshmem(false)?, crowded),
        ("tcp", "2 PEs over TCP", Yardstick, 2, Some(2), peers::openshmem(true)?, ""),
        ("collectives", "32 PEs over TCP", Collectives, 32, Some(32), peers::openshmem(true)?, ""),
        (
            "nonblocking",
            "Nonblocking collectives on 2 PEs",
            Nonblocking,
            2,
            None,
            peers::mpi()?,
            "",
        ),
        ("windows", "MPI windows on 2 ranks", Windows, 2, None, peers::mpi()?, ""),
    ] {
        if suite == Windows && peers.is_empty() {
            println!("## {title}\n\nNo MPI library is on the path.");
            continue;
        }
        let (peer, rows) = (peers.concat(), rows.split_whitespace().map(Into::into).collect());
        let table = measure(&Options { suite, pes, virtual_nodes, rounds, peer, rows })?;
        println!("## {title}\n\n{table}");
        if !table.rivals.is_empty() {
            std::fs::write(directory.join(name).with_extension("svg"), chart::draw(title, &table))?;
        }
    }
    Ok(())
}

fn measure(options: &Options) -> Result<Table> {
    let (file, more_rows) = match options.suite {
        Suite::Yardstick => ("yardstick.c", Some("launch")),
        Suite::Paired => ("yardstick.c", None),
        Suite::Collectives => ("collectives.c", None),
        Suite::Nonblocking => ("nonblocking.c", None),
        Suite::Threads => ("threads.c", None),
        Suite::Windows | Suite::Requests => return windows(options),
        Suite::Counts => {
            let rows = chosen_rows(counts::ROWS.map(|row| row.0.into()).into(), &options.rows)?;
            let scratch = tempfile::tempdir()?;
            return counts::measure(
                &build(options, &root().join("benches/yardstick.c"), scratch.path())?,
                options.pes,
                rows,
            );
        }
    };
    let source = root().join("benches").join(file);
    let text = std::fs::read_to_string(&source)?;
    let listed =
        text.lines().filter_map(|line| Some(line.strip_prefix("    {\"")?.split_once('"')?.0));
    let is_paired = options.suite == Suite::Paired;
    let listed = listed.filter(|row| !is_paired || PAIRED_ROWS.contains(row));
    let rows = chosen_rows(listed.chain(more_rows).map(String::from).collect(), &options.rows)?;
    let scratch = tempfile::tempdir()?;
    let mut columns = build(options, &source, scratch.path())?;
    if is_paired {
        columns = columns.into_iter().map(|column| column.with("--paired")).collect();
    }
    let mut order = fastrand::Rng::with_seed(0);
    for _ in 0..options.rounds {
        // Row by row, so that the times of one ratio are taken close together.
        for row in &rows {
            // What has run just before sways where a host puts its virtual CPUs.
            let mut turns: Vec<_> = columns.iter_mut().collect();
            order.shuffle(&mut turns);
            turns.into_iter().try_for_each(|column| column.measure(options.pes, row))?;
        }
    }
    let (c, floor) = (&columns[0], columns.iter().find(|column| column.name == "floor"));
    let (mut forms, mut rivals) = (Vec::new(), Vec::new());
    for column in &columns[1..] {
        match column.name.as_str() {
            "C inline" => forms.extend(floor.map(|floor| Series::ratios(column, floor, &rows))),
            "Rust" => forms.push(Series::ratios(column, c, &rows)),
            _ => rivals.push(Series::ratios(c, column, &rows)),
        }
    }
    let mut times = Series::times(c, &rows);
    if is_paired {
        times.name = "C, hundredths of a hop".into();
    }
    Ok(Table { times, forms, rivals, rows })
}

/// The benchmarks of windows run all their rows at once.
fn windows(options: &Options) -> Result<Table> {
    anyhow::ensure!(!options.peer.is_empty(), "name an MPI library with --peer NAME CC RUN");
    let (farside, scratch) = (install::stage()?.join("bin/farside"), tempfile::tempdir()?);
    let nodes =
        words(&format!("env FARSIDE_VIRTUAL_NODES={}", options.virtual_nodes.unwrap_or(1)))?;
    let (mut pairs, is_requests) = (Vec::new(), options.suite == Suite::Requests);
    for [name, compiler, launcher] in options.peer.as_chunks().0 {
        let (program, alone) = (
            scratch.path().join(pairs.len().to_string()),
            [words(launcher)?, words("-n 2")?].concat(),
        );
        compile(
            &[words(compiler)?, words("-O2")?].concat(),
            &root().join(if is_requests { "benches/requests.c" } else { "benches/windows.c" }),
            &program,
        )?;
        let under =
            [alone.clone(), nodes.clone(), vec![farside.clone().into(), "mpi".into()]].concat();
        pairs.push(if is_requests {
            [
                Column::new("In flight", &under, &program).with("together"),
                Column::new("one at a time", &under, &program),
            ]
        } else {
            [Column::new("Farside", &under, &program), Column::new(name, &alone, &program)]
        });
    }
    for _ in 0..options.rounds {
        pairs.iter_mut().flatten().try_for_each(|column| column.record(2, &[]))?;
    }
    let rows = chosen_rows(pairs[0][0].rows(), &options.rows)?;
    let rivals = pairs.iter().map(|[ours, theirs]| Series::ratios(ours, theirs, &rows)).collect();
    Ok(Table { times: Series::times(&pairs[0][0], &rows), forms: Vec::new(), rivals, rows })
}

/// The rows that the user named, or else all.
fn chosen_rows(all: Vec<String>, named: &[String]) -> Result<Vec<String>> {
    if let Some(unknown) = named.iter().find(|row| !all.contains(row)) {
        anyhow::bail!("there is no row {unknown:?}; the rows are {}", all.join(" "));
    }
    Ok(if named.is_empty() { all } else { named.into() })
}

fn words(text: &str) -> Result<Vec<OsString>> {
    let words = shlex::split(text).filter(|words| !words.is_empty());
    Ok(words.with_context(|| format!("{text:?} is no command"))?.iter().map(Into::into).collect())
}

fn compile(compiler: &[OsString], source: &Path, program: &Path) -> Result<()> {
    succeed(Command::new(&compiler[0]).args(&compiler[1..]).arg(source).arg("-o").arg(program))
}

fn build(options: &Options, source: &Path, scratch: &Path) -> Result<Vec<Column>> {
    let bin = install::stage()?.join("bin");
    let mut count = 0;
    let mut column = |name: &str, compiler: &[OsString], launcher: &[OsString]| -> Result<_> {
        count += 1;
        let program = scratch.join(count.to_string());
        compile(compiler, source, &program)?;
        Ok(Column::new(name, launcher, &program))
    };
    let (oshcc, pes) = (vec![bin.join("oshcc").into()], words(&format!("-n {}", options.pes))?);
    let nodes = words(&format!("--virtual-nodes {}", options.virtual_nodes.unwrap_or(1)))?;
    let mut oshrun = [vec![bin.join("oshrun").into()], pes.clone(), nodes].concat();
    if options.suite == Suite::Threads {
        // A PE that is bound to one core could not run its threads side by side.
        oshrun.extend(words("--bind-to none")?);
    }

    let mut columns = vec![column("C", &[oshcc.clone(), words("-O2")?].concat(), &oshrun)?];
    if options.suite == Suite::Yardstick {
        let rust = Column::new("Rust", &oshrun, &run::build_rust(&source.with_extension("rs"))?);
        columns.push(rust.lacking(&["p_static", "histogram_batch"]));
    }
    if matches!(options.suite, Suite::Yardstick | Suite::Paired) && options.virtual_nodes.is_none()
    {
        columns.insert(1, column("C inline", &[oshcc, words("-O2 --inline")?].concat(), &oshrun)?);
        let floor = [words("cc -O3 -march=native -I")?, vec![root().join("benches/floor").into()]];
        let lacks = &["p_static", "launch", "bcast_8"][..if options.pes > 2 { 3 } else { 2 }];
        columns.push(column("floor", &floor.concat(), &[])?.lacking(lacks));
    }
    for [name, compiler, launcher] in options.peer.as_chunks().0 {
        let launcher = [words(launcher)?, pes.clone()].concat();
        columns.push(column(name, &[words(compiler)?, words("-O2")?].concat(), &launcher)?);
    }
    Ok(columns)
}
