//! Running other programs.

use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::process::Command;

/// A `cargo` command that runs in the root of the checkout. `words` is split at spaces.
pub fn cargo(words: &str) -> Command {
    cargo_of(std::env::var_os("CARGO").unwrap_or("cargo".into()).as_ref(), words)
}

/// The same, with the cargo at `program`.
pub fn cargo_of(program: &Path, words: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(crate::root()).args(words.split(' '));
    // Cargo sets these variables to describe the running package. Some build scripts watch them, so
    // inheriting them would rebuild everything whenever a different package calls this function.
    let is_about_us =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_about_us))
    {
        command.env_remove(name);
    }
    command
}

/// Runs `command`, and returns an error unless it exits successfully.
pub fn succeed(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
    ensure!(status.success(), "{words:?} failed: {status}");
    Ok(())
}
