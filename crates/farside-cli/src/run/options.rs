//! The command line.

use super::argv;
use super::binding::{Binding, MapBy};
use crate::inspection::Inspection;
use crate::topology::Level;
use clap::{Args, CommandFactory, Parser};
use farside_core::api::config::VirtualNodes;
use farside_core::api::limits::{MAX_JOB, MAX_PES};
use farside_core::api::{config, say};
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

/// Run an OpenSHMEM program
#[derive(Parser)]
#[command(name = "oshrun", version, args_override_self = true)]
#[command(after_help = "\
    To run several programs as one job, put a colon between them: oshrun -n 1 ./a : -n 2 ./b\n\
    PE 0 gets standard input. The status is that of the first PE to fail, or 0.")]
pub struct Options {
    #[command(flatten, next_display_order = 100)]
    inspection: Inspection,

    #[command(flatten, next_display_order = 0)]
    pub first: App,

    /// The programs after a colon.
    #[arg(skip)]
    pub later: Vec<App>,

    /// The number of PEs on each machine (also -ppn)
    #[arg(short = 'N', long = "npernode", aliases = ["ppn", "perhost"], value_name = "N", value_parser = pe_count)]
    pub per_node: Option<u32>,

    /// Where a PE may run: none, hwthread, core, l1cache, l2cache, l3cache, numa or socket [default: core]
    #[arg(long, alias = "binding", value_name = "WHAT")]
    pub bind_to: Option<Binding>,

    /// Deal the PEs out over these: node, slot, or what --bind-to takes
    #[arg(long, value_name = "[ppr:N:]WHAT[:PE=CORES]")]
    pub map_by: Option<MapBy>,

    /// Print each PE's CPUs
    #[arg(long, alias = "display-map")]
    pub report_bindings: bool,

    /// Start each line of output with [1,PE]<stdout>: or [1,PE]<stderr>:
    #[arg(long)]
    pub tag_output: bool,

    /// Start each line of output with [PE]
    #[arg(short = 'l', long, alias = "label")]
    pub prepend_rank: bool,

    /// Split the PEs into K nodes that talk only through the network, by default on loopback. K:cyclic deals them out in turn, and K:cyclic=N does so N at a time
    #[arg(long, value_name = "K", value_parser = virtual_nodes, conflicts_with_all = ["host", "hostfile"])]
    pub virtual_nodes: Option<VirtualNodes>,

    /// How long a PE on another node may be silent before the job ends; 0 is for ever [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    network_timeout: Option<f64>,

    /// After this long, say where each PE is and end the job, with status 124; 0 is never
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<f64>,

    #[command(flatten)]
    synonyms: Synonyms,
}

/// One of the job's programs, with the options that each may have.
#[derive(Parser)]
#[command(name = "oshrun", args_override_self = true, about = None, long_about = None)]
pub struct App {
    /// The number of PEs (also -np) [default: 1]
    #[arg(short = 'n', short_alias = 'c', long = "np", alias = "n", value_name = "N", value_parser = pe_count)]
    pub pes: Option<u32>,

    /// Run on these machines, through Hydra, Open MPI's launcher or srun
    #[arg(long, short = 'H', aliases = ["hosts", "hostlist"], value_name = "HOST[:PES],...", conflicts_with = "hostfile")]
    pub host: Vec<String>,

    /// The same, from a file with a host on each line
    #[arg(long, short_alias = 'f', aliases = ["machinefile", "default-hostfile"], value_name = "FILE")]
    pub hostfile: Vec<PathBuf>,

    /// Start the PEs in this directory
    #[arg(long, alias = "wd", value_name = "DIR")]
    pub wdir: Option<PathBuf>,

    /// Set a variable for the PEs, or pass it on to other machines
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    pub variables: Vec<OsString>,

    /// Hydra's way to set a variable for this program alone.
    #[arg(long, num_args = 2, allow_hyphen_values = true, hide = true, value_names = ["NAME", "VALUE"])]
    pub env: Vec<OsString>,

    /// Open MPI's settings.
    #[arg(long, aliases = ["gmca", "omca", "prtemca", "pmixmca"], num_args = 2, allow_hyphen_values = true, hide = true, value_names = ["NAME", "VALUE"])]
    mca: Vec<String>,

    /// Options that scripts written for other launchers pass. They ask for what `oshrun` always
    /// does, and are ignored.
    #[arg(long, short_alias = 'q', aliases = ["allow-run-as-root", "genvall", "envall", "quiet"], hide = true)]
    oversubscribe: bool,

    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

/// Other launchers' spellings of the options above.
#[derive(Args)]
#[command(about = None, long_about = None)]
struct Synonyms {
    #[arg(long, num_args = 2, allow_hyphen_values = true, hide = true, value_names = ["NAME", "VALUE"])]
    genv: Vec<OsString>,
    #[arg(long, alias = "envlist", value_delimiter = ',', hide = true, value_name = "NAMES")]
    genvlist: Vec<OsString>,
    #[arg(long, hide = true)]
    pernode: bool,
    #[arg(long, hide = true, value_name = "N", value_parser = pe_count)]
    npersocket: Option<u32>,
    #[arg(long, alias = "cpus-per-rank", hide = true, value_name = "N", value_parser = pe_count)]
    cpus_per_proc: Option<u32>,
    #[arg(long, hide = true)]
    bynode: bool,
    #[arg(long, hide = true)]
    byslot: bool,
    #[arg(long, hide = true)]
    bycore: bool,
    #[arg(long, hide = true)]
    bind_to_core: bool,
    #[arg(long, hide = true)]
    bind_to_socket: bool,
    #[arg(long, hide = true)]
    use_hwthread_cpus: bool,
    #[arg(long, hide = true, value_name = "WHAT")]
    rank_by: Option<String>,
    #[arg(long, alias = "bootstrap", hide = true, value_name = "NAME")]
    launcher: Option<OsString>,
    #[arg(long, hide = true, value_name = "NAME")]
    iface: Option<OsString>,
}

fn pe_count(text: &str) -> Result<u32, String> {
    let count = text.trim().parse().ok().filter(|&count| (1..=MAX_JOB).contains(&(count as usize)));
    count.ok_or_else(|| {
        format!("a job has 1 to {MAX_PES} PEs on one machine, and {MAX_JOB} on several")
    })
}

fn virtual_nodes(text: &str) -> Result<VirtualNodes, String> {
    let nodes = VirtualNodes::parse(text).filter(|nodes| (1..=MAX_PES).contains(&nodes.count));
    nodes.ok_or_else(|| format!("it is not {}, from 1 to {MAX_PES}", VirtualNodes::EXPECTED))
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    config::parse_seconds(text)
        .map(|time| time.as_secs_f64())
        .ok_or("it is not a number of seconds")
}

/// The name and the value in `NAME=VALUE`.
pub fn assignment(word: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let bytes = word.as_bytes();
    let at = bytes.iter().position(|&byte| byte == b'=')?;
    Some((OsStr::from_bytes(&bytes[..at]), OsStr::from_bytes(&bytes[at + 1..])))
}

/// Prints `problem` as a usage error in clap's style, and exits.
pub fn usage_error(problem: impl Display) -> ! {
    Options::command().error(clap::error::ErrorKind::ValueValidation, problem).exit()
}

impl Options {
    pub fn from_command_line() -> Self {
        let mut segments = argv::segments(Self::command(), std::env::args_os().skip(1)).into_iter();
        let mut options = Self::parse_from(segments.next().unwrap_or_default());
        let parse = |words: Vec<OsString>| {
            App::try_parse_from(&words).unwrap_or_else(|error| match Self::try_parse_from(&words) {
                Ok(_) => usage_error(format_args!(
                    "{} is for the whole job, so put it before the first program",
                    error.get(clap::error::ContextKind::InvalidArg).map_or("an option".into(), |a| a.to_string())
                )),
                Err(_) if words.len() == 1 => usage_error("no program follows `:`; to pass a colon as an argument, put `--` before the program"),
                Err(error) => error.exit(),
            })
        };
        options.later = segments.map(parse).collect();
        options.translate_synonyms();
        options.warn_of_ignored();
        for (variable, value) in [
            (config::VIRTUAL_NODES, options.virtual_nodes.map(|nodes| nodes.to_string().into())),
            (
                config::NETWORK_TIMEOUT,
                options.network_timeout.map(|seconds| seconds.to_string().into()),
            ),
        ]
        .into_iter()
        .chain(options.inspection.switches())
        {
            if let Some(value) = value {
                options.set(variable.name, value);
            }
        }
        options
    }

    /// The job's programs, in the order of their PEs.
    pub fn apps(&self) -> impl Iterator<Item = &App> {
        std::iter::once(&self.first).chain(&self.later)
    }

    /// How long the job may run.
    pub fn time_limit(&self) -> Option<Duration> {
        self.timeout.map(Duration::from_secs_f64).filter(|limit| !limit.is_zero())
    }

    /// Sets an environment variable for all PEs.
    pub fn set(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) {
        self.first.variables.push([name.as_ref(), value.as_ref()].join(OsStr::new("=")));
    }

    /// The directory for the trace, from `--trace`, from `-x FARSIDE_TRACE=DIR` or from the
    /// environment.
    pub fn trace_directory(&self) -> Option<PathBuf> {
        let mut assignments = self.first.variables.iter().filter_map(|word| assignment(word));
        let variable = assignments
            .rfind(|(name, _)| *name == config::TRACE.name)
            .map(|(_, value)| value.into())
            .or_else(|| std::env::var_os(config::TRACE.name));
        self.inspection.trace.clone().or(variable.and_then(config::parse_trace))
    }

    fn translate_synonyms(&mut self) {
        let other = &self.synonyms;
        self.per_node = self.per_node.or(other.pernode.then_some(1));
        let levels = [
            (other.bind_to_core, Level::Core),
            (other.bind_to_socket, Level::Socket),
            (other.use_hwthread_cpus, Level::Hwthread),
        ];
        let level = levels.into_iter().find_map(|(is_given, level)| is_given.then_some(level));
        self.bind_to = self.bind_to.or(level.map(Binding::to));
        let words = [
            other.npersocket.map(|count| format!("ppr:{count}:socket")),
            other.bynode.then(|| "node".into()),
            other.bycore.then(|| "core".into()),
            other.byslot.then(|| "slot".into()),
        ];
        self.map_by =
            self.map_by.or(words.into_iter().flatten().find_map(|word| word.parse().ok()));
        if let Some(cores) = other.cpus_per_proc.or(self.bind_to.and_then(|binding| binding.width))
        {
            self.map_by.get_or_insert_default().width = Some(cores);
        }
        let mut settings: Vec<_> =
            other.genv.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect();
        settings.extend(other.launcher.clone().map(|name| ("HYDRA_LAUNCHER".into(), name)));
        settings.extend(other.iface.clone().map(|name| ("HYDRA_IFACE".into(), name)));
        self.first.variables.append(&mut self.synonyms.genvlist);
        for (name, value) in settings {
            self.set(name, value);
        }
    }

    fn warn_of_ignored(&self) {
        let names = self.apps().flat_map(|app| app.mca.iter().step_by(2));
        let mut ignored: Vec<_> = names.map(|name| format!("--mca {name}")).collect();
        ignored.extend(self.synonyms.rank_by.iter().map(|what| format!("--rank-by {what}")));
        if !ignored.is_empty() {
            say(format_args!("oshrun: ignoring what only Open MPI uses: {}", ignored.join(", ")));
        }
    }
}
