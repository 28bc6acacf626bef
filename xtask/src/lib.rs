//! The project's own tasks. The tests use them too, to get an installation.

pub mod arm;
pub mod bench;
pub mod command;
pub mod conda;
pub mod debian;
pub mod gpu;
pub mod install;
mod instrumentation;
pub mod pip;
pub mod reference;
pub mod run;
pub mod test;

use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

/// Where cargo builds.
pub fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}
