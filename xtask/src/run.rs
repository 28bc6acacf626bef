//! Building one source file and running it as a job.

use crate::command::{cargo, succeed};
use crate::{install, root, target};
use anyhow::{Context, Result, bail, ensure};
use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Runs the program in `file` on `pes` PEs, in place of this process.
pub fn run(pes: &str, file: &Path, arguments: &[OsString]) -> Result<()> {
    let program = build(file)?;
    let mut oshrun = Command::new(target().join("stage/bin/oshrun"));
    Err(oshrun.args(["-n", pes]).arg(program).args(arguments).exec().into())
}

/// Builds the product, and then the program in `file`, optimised.
pub fn build(file: &Path) -> Result<PathBuf> {
    ensure!(file.is_file(), "there is no file {}", file.display());
    let compiler = match file.extension().and_then(|extension| extension.to_str()) {
        Some("c") => Some("oshcc"),
        Some("cc" | "cpp" | "cxx" | "C") => Some("oshc++"),
        Some("rs") => None,
        _ => bail!("{} does not end in .c, .cc, .cpp, .cxx or .rs", file.display()),
    };
    let (bin, directory) = (install::stage()?.join("bin"), target().join("run"));
    fs::create_dir_all(&directory)?;
    let (file, name) = (file.canonicalize()?, file.file_name().context("the file has no name")?);
    let program = directory.join(name).with_added_extension("out");
    match compiler {
        Some(compiler) => {
            let mut command = Command::new(bin.join(compiler));
            succeed(command.args(["-O2", "-g"]).arg(file).arg("-o").arg(&program))?;
        }
        None => build_rust(&file, &directory.join("package"), &program)?,
    }
    Ok(program)
}

/// Builds `file` as the one program of a package that depends on `farside`.
fn build_rust(file: &Path, package: &Path, program: &Path) -> Result<()> {
    let text = |path: &Path| path.to_str().map(String::from).context("cargo needs UTF-8 paths");
    let (file, farside) = (text(file)?, text(&root().join("crates/farside"))?);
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
    let turn = fs::File::create(package.join("build.lock"))?;
    turn.lock()?;
    fs::write(package.join("Cargo.toml"), manifest.to_string())?;
    fs::copy(root().join("Cargo.lock"), package.join("Cargo.lock"))?;
    succeed(cargo("build --release --quiet --target-dir target").current_dir(package))?;
    install::replace(program, &fs::read(package.join("target/release/program"))?, 0o755)
}
