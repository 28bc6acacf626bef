//! The options that inspect a job.

use clap::{ArgMatches, Args, Command, FromArgMatches};
use farside_core::api::config::{self, Variable};
use std::ffi::OsString;
use std::path::PathBuf;

#[derive(Args)]
pub struct Inspection {
    #[command(flatten)]
    _seed_check: SeedCheck,

    /// End the job at the program's first mistake, such as a race or a deadlock, and explain it
    #[arg(long)]
    check: bool,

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

/// Rejects `--reorder 5 ./app`, which would run a program called `5`. It must be flattened ahead of
/// the fields that it reads, `reorder` and the enclosing command's `command`, because clap removes
/// a value from the matches as it fills in that field.
struct SeedCheck;

impl FromArgMatches for SeedCheck {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_bare = matches.get_one::<String>("reorder").is_some_and(|seed| seed == "random");
        let words: Vec<_> = matches.get_many::<OsString>("command").into_iter().flatten().collect();
        match words.first().and_then(|word| word.to_str()) {
            Some(word)
                if is_bare
                    && (word == "random" || word.parse::<u64>().is_ok())
                    && words.len() > 1 =>
            {
                let problem = format!(
                    "{word:?} would be the program; for a seed, write --reorder={word}, \
                     or for a program of that name, ./{word}"
                );
                Err(clap::Error::raw(clap::error::ErrorKind::NoEquals, problem))
            }
            _ => Ok(Self),
        }
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(drop)
    }
}

impl Args for SeedCheck {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl Inspection {
    /// The environment variables that `--check` and `--reorder` set. The caller handles `--trace`.
    pub fn switches(&self) -> [(Variable, Option<String>); 2] {
        [(config::CHECK, self.check.then(|| "on".into())), (config::REORDER, self.reorder.clone())]
    }
}
