//! Building one source file and running it as a job.

use crate::command::succeed;
use crate::{install, target};
use anyhow::{Context, Result, bail, ensure};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

/// Runs the program in `file` on `pes` PEs, in place of this process.
pub fn run(pes: &str, file: &Path, arguments: &[OsString]) -> Result<()> {
    ensure!(file.is_file(), "there is no file {}", file.display());
    let compiler = match file.extension().and_then(|extension| extension.to_str()) {
        Some("c") => "oshcc",
        Some("cc" | "cpp" | "cxx" | "C") => "oshc++",
        _ => bail!("{} does not end in .c, .cc, .cpp or .cxx", file.display()),
    };
    let bin = install::stage()?.join("bin");
    let directory = target().join("run");
    std::fs::create_dir_all(&directory)?;
    let program = directory.join(file.file_stem().context("the file has no name")?);
    succeed(
        Command::new(bin.join(compiler)).args(["-O2", "-g"]).arg(file).arg("-o").arg(&program),
    )?;
    Err(Command::new(bin.join("oshrun"))
        .args(["-n", pes])
        .arg(program)
        .args(arguments)
        .exec()
        .into())
}
