//! Where this installation is. It is found from the running command, so the tree can be moved.

use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

/// The directory that holds `bin`, and `include` and `lib` with the C library in them.
pub fn find() -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find this command's own path")?;
    let prefix = command.ancestors().nth(2).unwrap_or(&command);
    ensure!(
        prefix.join("include/farside/inline.h").exists(),
        "the C library is not installed under {}; `cargo xtask install --prefix DIR` installs it",
        prefix.display()
    );
    Ok(prefix.into())
}
