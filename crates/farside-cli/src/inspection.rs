//! The options that inspect a job.

use clap::{ArgMatches, Args, Command, FromArgMatches};
use farside_core::api::config::{self, Variable};
use std::ffi::OsString;
use std::path::PathBuf;

#[derive(Args)]
pub struct Inspection {
    #[command(flatten)]
    _missing_equals: MissingEquals,

    /// End the job at the program's first mistake, such as a race or a deadlock, and explain it; with =all, report every race and fail at the end
    #[arg(long, value_name = "all", num_args = 0..=1, require_equals = true, default_missing_value = "on", value_parser = extent)]
    check: Option<String>,

    /// Do not report the races that this file lists
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    suppress: Option<PathBuf>,

    /// Act as the weakest network that the standard allows; a seed repeats the choices
    #[arg(long, value_name = "SEED", num_args = 0..=1, require_equals = true, default_missing_value = "random", value_parser = seed)]
    reorder: Option<String>,

    /// Write a timeline for Perfetto and an HTML report in this directory
    #[arg(long, value_name = "DIR")]
    pub trace: Option<PathBuf>,
}

fn seed(text: &str) -> Result<String, &'static str> {
    config::parse_reorder(text).map(|_| text.into()).ok_or("a seed is a whole number below 2^64")
}

fn extent(text: &str) -> Result<String, &'static str> {
    config::parse_check(text).map(|_| text.into()).ok_or("write --check, or --check=all")
}

/// The PEs may start in another directory.
fn absolute(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text)
}

/// Rejects `--reorder 5 ./app` and `--check all ./app`, which would run a program called `5` or `all`. It must be flattened ahead of
/// the fields that it reads, those options and the enclosing command's `command`, because clap removes
/// a value from the matches as it fills in that field.
struct MissingEquals;

impl FromArgMatches for MissingEquals {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_bare = |option, default| {
            matches.get_one::<String>(option).is_some_and(|value| value == default)
        };
        let words: Vec<_> = matches.get_many::<OsString>("command").into_iter().flatten().collect();
        let word =
            words.first().and_then(|word| word.to_str()).filter(|_| words.len() > 1).unwrap_or("");
        let advice =
            if is_bare("reorder", "random") && (word == "random" || word.parse::<u64>().is_ok()) {
                "for a seed, write --reorder"
            } else if is_bare("check", "on") && word == "all" {
                "for every race, write --check"
            } else {
                return Ok(Self);
            };
        let problem = format!(
            "{word:?} would be the program; {advice}={word}, or for a program of that name, ./{word}"
        );
        Err(clap::Error::raw(clap::error::ErrorKind::NoEquals, problem))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(drop)
    }
}

impl Args for MissingEquals {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl Inspection {
    /// The environment variables that these options set. The caller handles `--trace`.
    pub fn switches(&self) -> [(Variable, Option<OsString>); 3] {
        [
            (config::CHECK, self.check.clone().map(Into::into)),
            (config::SUPPRESS, self.suppress.clone().map(Into::into)),
            (config::REORDER, self.reorder.clone().map(Into::into)),
        ]
    }

    /// Whether the checker is to run, by its option or by its variable.
    pub fn checks(&self) -> bool {
        let value = self.check.clone().or_else(|| std::env::var(config::CHECK.name).ok());
        value.and_then(|value| config::parse_check(&value)).flatten().is_some()
    }
}
