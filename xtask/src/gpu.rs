//! CUDA's compiler for the tests, and the bundle for a machine that has a GPU.

use crate::command::{cargo, succeed};
use crate::{install, root, target};
use anyhow::Result;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// NVIDIA's own Python wheels of the CUDA toolkit.
const WHEELS: [&str; 5] = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
];

/// A directory with CUDA's `bin`, `include` and `lib`, which is fetched the first time.
pub fn toolkit() -> Result<PathBuf> {
    crate::pip::install("cuda-13.0", &WHEELS, "nvidia/cu13")
}

/// Packs the product, the GPU tests and the examples into the archive `file`.
pub fn bundle(file: &Path) -> Result<()> {
    let (stage, scratch) = (install::stage()?, tempfile::tempdir()?);
    succeed(cargo("test --locked --workspace --test gpu --no-run --target-dir").arg(target()))?;
    let top = scratch.path().join("farside-gpu");
    fs::create_dir_all(top.join("bin"))?;
    succeed(
        Command::new("objcopy")
            .arg("--strip-debug")
            .arg(target().join("debug/streams"))
            .arg(top.join("bin/streams")),
    )?;
    for (from, files) in [
        (&*stage, "bin/oshrun bin/farside lib/libshmem.so* include"),
        (root(), "examples/*.cu* tests/gpu/*.cu* tests/gpu/run.sh"),
    ] {
        succeed(
            Command::new("sh")
                .args(["-c", &format!(r#"cp -a --parents {files} "$0""#)])
                .arg(&top)
                .current_dir(from),
        )?;
    }
    install::pack(scratch.path(), "farside-gpu", file)
}
