//! CUDA's compiler for the tests, and the bundle for a machine that has a GPU.

use crate::command::{cargo, succeed};
use crate::{install, root, target};
use anyhow::{Context, Result};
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

/// Where the library's own kernel is kept as PTX.
pub const KERNEL: &str = "crates/farside-cuda/src/wait_kernel.ptx";

/// Compiles the library's own kernel to PTX that every driver for CUDA 12 takes, on every GPU from compute capability 7.0 on.
pub fn kernel() -> Result<String> {
    let (scratch, nvcc) = (tempfile::tempdir()?, toolkit()?.join("bin/nvcc"));
    let output = scratch.path().join("kernel.ptx");
    for (name, text) in
        farside_shmem_table::headers().into_iter().filter(|(name, _)| !name.contains('/'))
    {
        fs::write(scratch.path().join(name), text)?;
    }
    let mut command = Command::new(nvcc);
    command
        .args(["-ptx", "-arch=compute_75", "-Icrates/farside-cuda/include", "-I"])
        .arg(scratch.path());
    succeed(
        command
            .arg(Path::new(KERNEL).with_extension("cu"))
            .arg("-o")
            .arg(&output)
            .current_dir(root()),
    )?;
    // This compiler names only its own version of PTX, and no older GPU. A test has the assembler check the result.
    let text = fs::read_to_string(output)?;
    let (_, code) = text.split_once(".address_size").context("the PTX has no header")?;
    let lines = code
        .lines()
        .map(str::trim_end)
        .filter(|line| !line.is_empty() && !line.trim_start().starts_with("//"));
    let head = "// Made from wait_kernel.cu by `cargo xtask gpu-kernel`.\n.version 7.0\n.target sm_70\n.address_size";
    Ok(lines.fold(head.into(), |text: String, line| text + line + "\n"))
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
