//! Everything that CI runs.

use crate::command::{cargo, succeed};
use crate::{install, target};
use anyhow::{Context, Result};
use std::process::{Command, Stdio};

/// The programs that the tests run, and the Debian package of each.
const TOOLS: [(&str, &str); 7] = [
    ("cc", "gcc"),
    ("c++", "g++"),
    ("clang", "clang"),
    ("objcopy", "binutils"),
    ("make", "make"),
    ("cmake", "cmake"),
    ("pkg-config", "pkg-config"),
];

/// Installs what is missing, then lints and tests.
pub fn test() -> Result<()> {
    install_tools()?;
    succeed(&mut cargo("fmt --all --check"))?;
    succeed(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    succeed(cargo("doc --locked --workspace --lib --no-deps").env("RUSTDOCFLAGS", "-D warnings"))?;
    install::stage()?;
    succeed(&mut cargo("test --locked --workspace"))?;
    for words in [
        "clippy --locked -p farside-core --all-targets -- -D warnings",
        "test --locked --release -p farside-core --lib models",
    ] {
        succeed(
            cargo(words)
                .env("RUSTFLAGS", "--cfg loom")
                .env("CARGO_TARGET_DIR", target().join("loom")),
        )?;
    }
    Ok(())
}

fn install_tools() -> Result<()> {
    let is_missing =
        |tool| Command::new(tool).arg("--version").stdout(Stdio::null()).status().is_err();
    let packages: Vec<_> =
        TOOLS.iter().filter(|tool| is_missing(tool.0)).map(|tool| tool.1).collect();
    if packages.is_empty() {
        return Ok(());
    }
    let is_root = Command::new("id").arg("-u").output()?.stdout == b"0\n";
    let apt = || {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qy"]);
        command
    };
    succeed(apt().arg("update"))
        .and_then(|()| succeed(apt().args(["install", "--no-install-recommends"]).args(&packages)))
        .with_context(|| {
            format!("the tests need {}; install them and try again", packages.join(", "))
        })
}
