//! `oshrun`: starts the PEs, relays their input and output, and ends them all if one fails.

mod argv;
mod binding;
mod delegate;
mod hosts;
mod input;
mod job;
mod kill_pipe;
mod options;
mod output;
mod placement;
mod pmi;
mod program;
mod signals;
mod sink;
mod spawn;
mod stopped;
mod tags;

use crate::topology::{self, Level};
use crate::trace;
use anyhow::{Context, Result, ensure};
use farside_core::api::say;
use options::Options;
use placement::Placement;
use program::Program;
use std::io::ErrorKind;

/// Runs the job that the command line describes, and returns its status.
pub fn main() -> Result<u8> {
    let mut options = Options::from_command_line();
    let Placement { counts, blocks } = placement::place(&options)?;
    let directory = options.trace_directory();
    if let Some(directory) = &directory {
        options.set(farside_core::api::config::TRACE.name, trace::prepare(directory)?);
    }
    let programs: Vec<_> =
        options.apps().zip(counts).map(|(app, pes)| Program::new(&options, app, pes)).collect();
    if !blocks.is_empty() {
        if let Some(directory) = &directory {
            let directory = directory.display();
            say(format_args!(
                "oshrun: after the job, gather the hosts' {directory} and run `farside trace` on it"
            ));
        }
        return delegate::exec_launcher(&options, &programs, &blocks);
    }
    let status = run_locally(&options, &programs)?;
    match directory.map_or(Ok(()), |directory| trace::finish(&directory)) {
        // The job's own failure matters more.
        Err(error) if status != 0 => say(format_args!("oshrun: {error:#}")),
        outcome => outcome?,
    }
    Ok(status)
}

/// The CPUs of each PE, unless they run unbound.
fn bind(options: &Options, size: usize) -> Option<Vec<Vec<usize>>> {
    let level = options.bind_to.map_or(Some(Level::Core), |binding| binding.level);
    let mapping = options.map_by.unwrap_or_default();
    let cpus = level.and_then(|level| binding::assign(topology::objects, size, mapping, level));
    if options.report_bindings {
        for pe in 0..size {
            match &cpus {
                Some(cpus) => say(format_args!(
                    "oshrun: PE {pe} is bound to CPUs {}",
                    topology::list(&cpus[pe])
                )),
                None => say(format_args!("oshrun: PE {pe} is not bound")),
            }
        }
    } else if level.is_some() && cpus.is_none() && mapping.width.is_some() {
        say(format_args!("oshrun: there are too few cores for that mapping, so no PE is bound"));
    }
    cpus
}

fn run_locally(options: &Options, programs: &[Program]) -> Result<u8> {
    for directory in programs.iter().filter_map(|program| program.directory.as_ref()) {
        ensure!(directory.is_dir(), "--wdir {}: there is no such directory", directory.display());
    }
    let each =
        |(index, program): (usize, &Program)| std::iter::repeat_n(index, program.pes as usize);
    let appnums: Vec<_> = programs.iter().enumerate().flat_map(each).collect();
    let size = appnums.len();
    let cpus = bind(options, size);
    let signals = signals::Signals::catch().context("cannot catch signals")?;
    let spawner = spawn::Spawner::new(size, signals.original_mask())?;
    let (mut processes, mut sockets, mut streams) = (Vec::new(), Vec::new(), Vec::new());
    let mut terminal = None;
    for (pe, program) in appnums.iter().map(|&appnum| &programs[appnum]).enumerate() {
        let started = match spawner.start(pe, program, cpus.as_ref().map(|cpus| &cpus[pe][..])) {
            Ok(started) => started,
            // The PEs that have already started are killed when this process exits.
            Err(error) => {
                say(format_args!(
                    "oshrun: cannot start {:?} as PE {pe}: {error}",
                    program.command[0]
                ));
                return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
            }
        };
        terminal = terminal.or(started.input);
        processes.push(started.process);
        sockets.push(started.socket);
        streams.push(started.output);
    }
    if let Some(input) = terminal {
        input::relay(input);
    }
    let style = options.tag_output.then_some(tags::Style::OpenMpi);
    let style = style.or(options.prepend_rank.then_some(tags::Style::Hydra));
    let server = pmi::Server::new(sockets, appnums).context("cannot serve PMI")?;
    let output = output::Relay::start(streams, style).context("cannot relay the PEs' output")?;
    let mut job = job::Job::new(processes, server);
    job.run(&signals, options.time_limit())?;

    // From here on `oshrun` can block only on a slow reader of its output, so let signals kill it.
    signals.release();
    let outcome = job.outcome();
    let is_complete = output.finish(outcome.is_none(), || drop(job));
    let Some(job::JobOutcome { status, cause }) = outcome else { return Ok((!is_complete).into()) };
    if let Some(cause) = cause {
        say(format_args!("oshrun: {cause}"));
    }
    Ok(status)
}

/// The command line of `oshrun`.
pub(crate) fn command() -> clap::Command {
    <options::Options as clap::CommandFactory>::command()
}
