//! Fetching Python wheels for the tests.

use crate::command::succeed;
use crate::target;
use anyhow::Result;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

/// The directory `name` in the build directory, which holds the subdirectory `part` of these wheels. They are fetched the first time.
pub(crate) fn install(name: &str, wheels: &[&str], part: &str) -> Result<PathBuf> {
    let directory = target().join(name);
    fs::create_dir_all(target())?;
    let lock_file = File::create(target().join("pip.lock"))?;
    lock_file.lock()?;
    if !directory.exists() {
        let scratch = tempfile::tempdir_in(target())?;
        let (mut pip, packages) = (Command::new("python3"), scratch.path().join("packages"));
        succeed(
            pip.args(["-m", "pip", "install", "--quiet", "--target"]).arg(&packages).args(wheels),
        )?;
        fs::rename(packages.join(part), &directory)?;
    }
    Ok(directory)
}

/// A directory for `PYTHONPATH` that has NumPy 2.
pub fn numpy() -> Result<PathBuf> {
    install("numpy-2", &["numpy==2.2.6"], "")
}
