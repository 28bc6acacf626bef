//! Building one source file and running it as a job.

use crate::command::{cargo, succeed};
use crate::{install, root, target};
use anyhow::{Context, Result, bail, ensure};
use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Builds the program in `file`, and replaces this process with `oshrun` to run it on `pes` PEs.
/// Farside's C library is optimised only if `release` is set.
pub fn run(pes: &str, release: bool, file: &Path, arguments: &[OsString]) -> Result<()> {
    let compiler = compiler(file)?;
    let prefix =
        if release { install::stage()? } else { install::quick_stage(compiler.is_some())? };
    let program = match compiler {
        Some(compiler) => {
            let (program, mut command) =
                (program(file)?, Command::new(prefix.join("bin").join(compiler)));
            succeed(command.args(["-O2", "-g"]).arg(file.canonicalize()?).arg("-o").arg(&program))?;
            program
        }
        None => build_rust(file)?,
    };
    let mut oshrun = Command::new(prefix.join("bin/oshrun"));
    Err(oshrun.args(["-n", pes]).arg(program).args(arguments).exec().into())
}

/// The compiler wrapper for `file`, or `None` for a Rust file.
fn compiler(file: &Path) -> Result<Option<&'static str>> {
    ensure!(file.is_file(), "there is no file {}", file.display());
    Ok(match file.extension().and_then(|extension| extension.to_str()) {
        Some("c") => Some("oshcc"),
        Some("cc" | "cpp" | "cxx" | "C") => Some("oshc++"),
        Some("rs") => None,
        _ => bail!("{} does not end in .c, .cc, .cpp, .cxx or .rs", file.display()),
    })
}

/// Where the executable of `file` goes.
fn program(file: &Path) -> Result<PathBuf> {
    let (directory, name) =
        (target().join("run"), file.file_name().context("the file has no name")?);
    fs::create_dir_all(&directory)?;
    Ok(directory.join(name).with_added_extension("out"))
}

/// Builds `file` as the one program of a package that depends on `farside`, optimised.
pub fn build_rust(file: &Path) -> Result<PathBuf> {
    let (package, program) = (&target().join("run/package"), program(file)?);
    let text = |path: &Path| path.to_str().map(String::from).context("cargo needs UTF-8 paths");
    let (file, farside) = (text(&file.canonicalize()?)?, text(&root().join("crates/farside"))?);
    let manifest = toml::toml! {
        [package]
        name = "program"
        edition = "2024"
        [[bin]]
        name = "program"
        path = file
        [dependencies]
        farside = { path = farside }
        bytemuck = "1"
        [workspace]
    };
    fs::create_dir_all(package)?;
    let lock_file = fs::File::create(package.join("build.lock"))?;
    lock_file.lock()?;
    fs::write(package.join("Cargo.toml"), manifest.to_string())?;
    fs::copy(root().join("Cargo.lock"), package.join("Cargo.lock"))?;
    succeed(cargo("build --release --quiet --target-dir target").current_dir(package))?;
    install::replace(&program, &fs::read(package.join("target/release/program"))?, 0o755)?;
    Ok(program)
}
