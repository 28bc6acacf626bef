//! Messages and system calls for each operation. Unlike times, these carry over to other machines.
//!
//! A row runs twice, for a few rounds and for many, and the difference leaves out the job's start and end. A message
//! is a TCP segment with data, as the kernel counts them for the whole network namespace. System calls are those of
//! both PEs, as `strace` counts them, apart from the calls that only wait or poll. Periodic calls are left out too,
//! since `strace` slows a job, and so multiplies them.

use super::column::Column;
use super::table::{Series, Table};
use anyhow::{Context, Result};

/// The rows, and the rounds of each one's longer run.
pub const ROWS: [(&str, u32); 9] = [
    ("flag_hop", 1000),
    ("signal_hop_8", 1000),
    ("p", 40),
    ("g", 2000),
    ("put_64", 2000),
    ("put_1m", 100),
    ("fetch_add", 2000),
    ("histogram", 40),
    ("barrier", 1000),
];
const COUNTED: &str = "trace=!epoll_wait,epoll_pwait,poll,ppoll,select,pselect6,sched_yield,futex,clock_nanosleep,wait4,\
    timerfd_settime,%fstat";

fn segments_sent() -> Result<f64> {
    let text = std::fs::read_to_string("/proc/net/netstat")?;
    let lines: Vec<_> = text.lines().filter(|line| line.starts_with("TcpExt:")).collect();
    let mut counters = lines
        .iter()
        .take(1)
        .zip(lines.iter().skip(1))
        .flat_map(|(names, values)| names.split(' ').zip(values.split(' ')));
    Ok(counters
        .find(|(name, _)| *name == "TCPOrigDataSent")
        .context("the kernel does not count segments")?
        .1
        .parse()?)
}

/// The operations, the messages and the system calls of one whole job.
fn totals(column: &Column, pes: usize, row: &str, rounds: u32) -> Result<[f64; 3]> {
    let (argument, summary, before) =
        (format!("{row}={rounds}"), tempfile::NamedTempFile::new()?, segments_sent()?);
    let output = column.run(&[], pes, &[&argument])?;
    let messages = segments_sent()? - before;
    let operations = output.lines().find_map(|line| line.strip_prefix(row)?.trim().parse().ok());
    let path = summary.path().to_string_lossy();
    column.run(
        &["strace", "-fc", "--seccomp-bpf", "-U", "calls,name", "-e", COUNTED, "-o", &path],
        pes,
        &[&argument],
    )?;
    let summary = std::fs::read_to_string(summary.path())?;
    let calls = summary.lines().find_map(|line| line.strip_suffix("total")?.trim().parse().ok());
    Ok([operations.context("it gave no count")?, messages, calls.context("strace gave no total")?])
}

pub fn measure(columns: &[Column], pes: usize, rows: Vec<String>) -> Result<Table> {
    let mut all = Vec::new();
    for column in columns {
        let mut pair = ["messages", "system calls"]
            .map(|what| Series { name: format!("{}, {what}", column.name), figures: Vec::new() });
        for &(row, rounds) in rows.iter().filter_map(|name| ROWS.iter().find(|row| row.0 == name)) {
            let (few, many) = (totals(column, pes, row, 2)?, totals(column, pes, row, 2 + rounds)?);
            for (series, index) in pair.iter_mut().zip(1..) {
                series.figures.push(Some((many[index] - few[index]) / (many[0] - few[0])));
            }
        }
        all.extend(pair);
    }
    Ok(Table { rows, times: all.remove(0), forms: all, rivals: Vec::new() })
}
