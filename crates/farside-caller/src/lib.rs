//! The program that calls one of Farside's C libraries: the line of its call, and whether it has ended by a Python
//! exception. It is internal.

mod native;
mod python;

pub use python::{has_uncaught_exception, on_uncaught_exception};

use std::path::Path;

/// The file and the line of the call, or as much as is known. One place is always the same string.
pub fn place() -> &'static str {
    python::place().unwrap_or_else(native::place)
}

fn line(file: &Path, number: u32) -> String {
    let file =
        std::env::current_dir().ok().and_then(|here| file.strip_prefix(here).ok()).unwrap_or(file);
    format!("{}:{number}", file.display())
}
