//! A current MPICH for the tests, from conda-forge. Its launcher and its library differ from
//! Debian's older ones.

use crate::command::succeed;
use crate::target;
use anyhow::{Context, Result};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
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

/// The current MPICH, which the first call installs in the build directory.
pub fn current() -> Result<Mpich> {
    let prefix = target().join("mpich-5");
    let [compiler, launcher] =
        ["bin/mpicc.system", "bin/mpiexec.hydra"].map(|path| prefix.join(path));
    fs::create_dir_all(target())?;
    let lock_file = File::create(target().join("mpich.lock"))?;
    lock_file.lock()?;
    // A conda environment cannot be built elsewhere and renamed into place. So the compiler script
    // is written last, and its presence shows that the installation is complete.
    if !compiler.exists() {
        let _ = fs::remove_dir_all(&prefix);
        let mut create = Command::new("micromamba");
        create.args([
            "create",
            "--yes",
            "--quiet",
            "--override-channels",
            "--channel",
            "conda-forge",
        ]);
        succeed(create.arg("--prefix").arg(&prefix).arg("mpich=5")).context(
            "the tests need conda-forge's MPICH 5, and micromamba on the path to install it",
        )?;
        fs::write(&compiler, COMPILER)?;
        fs::set_permissions(&compiler, Permissions::from_mode(0o755))?;
    }
    Ok(Mpich { compiler, launcher })
}
