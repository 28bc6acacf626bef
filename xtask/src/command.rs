//! Running other programs.

use anyhow::{Context, Result, ensure};
use std::process::Command;

/// Cargo, in the checkout.
pub fn cargo(words: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(crate::root()).args(words.split(' '));
    // Cargo describes the running package in these. Some build scripts watch them, and would make
    // everything build again whenever the caller changes.
    let is_about_us =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_about_us))
    {
        command.env_remove(name);
    }
    command
}

/// Runs it, and fails if it does.
pub fn succeed(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let words: Vec<_> = [command.get_program()].into_iter().chain(command.get_args()).collect();
    ensure!(status.success(), "{words:?} failed: {status}");
    Ok(())
}
