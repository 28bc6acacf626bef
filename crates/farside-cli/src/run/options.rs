//! The command line.

use clap::{CommandFactory, Parser, ValueEnum};
use farside_core::limits::MAX_PES;
use std::ffi::OsString;
use std::path::Path;

#[derive(Clone, Copy, ValueEnum)]
pub enum Binding {
    /// Give each PE its own share of the cores, if there are enough
    Core,
    /// Let the system place the PEs
    None,
}

/// Run an OpenSHMEM program on this machine
#[derive(Parser)]
#[command(name = "oshrun", version, args_override_self = true)]
#[command(
    after_help = "PE 0 gets standard input. The status is that of the first PE to fail, or 0."
)]
pub struct Options {
    /// The number of PEs (also -np)
    #[arg(short = 'n', long = "np", value_name = "N", default_value_t = 1, value_parser = pe_count)]
    pub pes: u16,

    /// Where PEs may run
    #[arg(long, value_name = "WHAT", default_value = "core", ignore_case = true)]
    pub bind_to: Binding,

    /// Set a variable for the PEs, which also inherit all others
    #[arg(short = 'x', value_name = "NAME=VALUE")]
    pub variables: Vec<OsString>,

    /// Scripts written for Open MPI pass these, to allow what is always allowed here.
    #[arg(long, alias = "allow-run-as-root", hide = true)]
    oversubscribe: bool,

    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

fn pe_count(text: &str) -> Result<u16, String> {
    let count =
        text.trim().parse().ok().filter(|&count| (1..=MAX_PES).contains(&usize::from(count)));
    count.ok_or_else(|| format!("a job has 1 to {MAX_PES} PEs"))
}

impl Options {
    pub fn from_command_line() -> Self {
        let mut options = Self::parse_from(respell(std::env::args_os().collect()));
        // Other launchers find a program in the current directory too, after those on the path.
        let (program, path) = (&options.command[0], std::env::var_os("PATH").unwrap_or_default());
        let here = Path::new(".").join(program);
        if !program.as_encoded_bytes().contains(&b'/')
            && here.is_file()
            && !std::env::split_paths(&path).any(|directory| directory.join(program).is_file())
        {
            options.command[0] = here.into();
        }
        options
    }
}

/// Rewrites `-np`, which has no place in clap's grammar, as `--np`, up to the program's name.
fn respell(mut words: Vec<OsString>) -> Vec<OsString> {
    let command = Options::command();
    let with_values = command.get_arguments().filter(|option| option.get_action().takes_values());
    let spellings: Vec<String> = with_values
        .flat_map(|o| {
            [o.get_short().map(|s| format!("-{s}")), o.get_long().map(|l| format!("--{l}"))]
        })
        .flatten()
        .collect();
    let mut rest = words.iter_mut().skip(1);
    while let Some(word) =
        rest.next().filter(|w| *w != "--" && w.as_encoded_bytes().starts_with(b"-"))
    {
        if word == "-np" {
            *word = "--np".into();
        }
        if spellings.iter().any(|spelling| word == spelling.as_str()) {
            rest.next();
        }
    }
    words
}
