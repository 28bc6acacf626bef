//! Building for aarch64 with the oldest supported Rust, and testing the result in an emulated machine.

use crate::command::{cargo_of, succeed};
use crate::{conda, debian, install, root, target};
use anyhow::Result;
use std::path::Path;
use std::process::Command;

/// The target that Rust builds for.
const TRIPLE: &str = "aarch64-unknown-linux-gnu";

/// The cross compiler, and what Linux needs to build.
const NEEDS: [(&str, &str); 8] = [
    ("aarch64-linux-gnu-gcc --version", "gcc-aarch64-linux-gnu"),
    ("test -e /usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
    ("bc --version", "bc"),
    ("bison --version", "bison"),
    ("cpio --version", "cpio"),
    ("flex --version", "flex"),
    ("make --version", "make"),
    ("xz --version", "xz-utils"),
];

/// The engine's modules whose code depends on the processor or on the size of a page.
const MODULES: &str = "heap:: kernel:: memory:: os:: sync::";

/// Installs what is missing, lints, builds, and tests with both sizes of page.
pub fn test() -> Result<()> {
    debian::install(&NEEDS)?;
    let (scripts, directory) = (root().join("tests/arm"), target().join("arm"));
    succeed(Command::new(scripts.join("prepare")).arg(&directory))?;
    let rust = conda::oldest_rust(TRIPLE)?;
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path =
        std::env::join_paths([rust.clone()].into_iter().chain(std::env::split_paths(&path)))?;
    let cargo = |words: &str| {
        let mut command = cargo_of(&rust.join("cargo"), words);
        command.env("PATH", &path).env("CARGO_TARGET_DIR", &directory);
        command.env("CARGO_BUILD_TARGET", TRIPLE);
        command.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
        command
    };
    succeed(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    let prefix = directory.join("stage");
    install::cross(&cargo, &directory.join(TRIPLE), &prefix)?;
    let cpus = std::thread::available_parallelism()?;
    let mut make = Command::new("make");
    succeed(make.args(["-s", &format!("-j{cpus}"), "-C"]).arg(&scripts).env("PREFIX", &prefix))?;

    let guest = scripts.join("guest");
    for page_kib in ["4", "64"] {
        let words = [&guest, &directory, Path::new(page_kib)].map(Path::to_string_lossy);
        let runner = format!(
            "target.{TRIPLE}.runner={}",
            toml::Value::from(words.each_ref().map(|word| &**word).to_vec())
        );
        let mut unit_tests = cargo("test --locked -p farside-core --lib");
        succeed(unit_tests.args(["--config", &runner, "--"]).args(MODULES.split(' ')))?;
        let mut suite = Command::new(&guest);
        suite.arg(&directory).arg(page_kib).arg(scripts.join("suite.sh"));
        succeed(suite.args(["node", "parallel", "network", "builds", "pages", "process"]))?;
    }
    Ok(())
}
