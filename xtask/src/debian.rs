//! Installing Debian's packages.

use crate::command::succeed;
use anyhow::{Context, Result};
use std::process::Command;

/// Installs the tools that are missing. Each row of `needs` is a command that succeeds if the tool
/// is installed, and the package that provides it.
pub fn install(needs: &[(&str, &str)]) -> Result<()> {
    let is_missing =
        |probe| !Command::new("sh").args(["-c", probe]).output().is_ok_and(|o| o.status.success());
    let packages: Vec<_> =
        needs.iter().filter(|need| is_missing(need.0)).map(|need| need.1).collect();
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
