//! Current releases from conda-forge, for the tests. They differ from Debian's older ones.

use crate::command::succeed;
use crate::install::replace;
use crate::target;
use anyhow::{Context, Result};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

/// conda-forge's `mpicc` expects conda's own compiler, and sets no run path.
const COMPILER: &str = r#"#!/bin/sh
prefix=$(dirname "$(dirname "$0")")
MPICH_CC=cc exec "$prefix/bin/mpicc" "$@" -Xlinker -rpath -Xlinker "$prefix/lib"
"#;

/// The commands of an installed MPICH.
pub struct Mpich {
    /// An `mpicc` that uses the system's C compiler.
    pub compiler: PathBuf,
    /// Its `mpiexec.hydra`.
    pub launcher: PathBuf,
}

/// An environment in the build directory. The first call installs `packages` there.
fn environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let prefix = target().join(name);
    fs::create_dir_all(target())?;
    let lock_file = File::create(prefix.with_extension("lock"))?;
    lock_file.lock()?;
    // A conda environment cannot be built elsewhere and renamed into place. So a file that is
    // written last shows that the installation is complete.
    let mark = prefix.join("complete");
    if !mark.exists() {
        let _ = fs::remove_dir_all(&prefix);
        let mut create = Command::new("micromamba");
        create.args(
            "create --yes --quiet --override-channels --channel conda-forge --prefix".split(' '),
        );
        succeed(create.arg(&prefix).args(packages)).with_context(|| {
            format!(
                "the tests need conda-forge's {}, and micromamba on the path to install that",
                packages.join(" and ")
            )
        })?;
        File::create(mark)?;
    }
    Ok(prefix)
}

/// The current MPICH.
pub fn mpich() -> Result<Mpich> {
    let prefix = environment("mpich-5", &["mpich=5"])?;
    let [compiler, launcher] =
        ["bin/mpicc.system", "bin/mpiexec.hydra"].map(|path| prefix.join(path));
    replace(&compiler, COMPILER.as_bytes(), 0o755)?;
    Ok(Mpich { compiler, launcher })
}

/// A directory with the commands of the oldest Rust that Farside supports, which can also build for `triple`.
pub fn oldest_rust(triple: &str) -> Result<PathBuf> {
    let version = env!("CARGO_PKG_RUST_VERSION");
    let packages = [&*format!("rust={version}"), &format!("rust-std-{triple}={version}")];
    Ok(environment(&format!("rust-{version}"), &packages)?.join("bin"))
}

/// A directory for `LD_LIBRARY_PATH`, with the current UCX and libfabric.
pub fn networks() -> Result<PathBuf> {
    Ok(environment("networks", &["ucx>=1.22", "libfabric>=2.6"])?.join("lib"))
}
