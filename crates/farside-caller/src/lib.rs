//! Facts about the program that calls one of Farside's C libraries: the source line of the current
//! call, and whether an uncaught Python exception is ending the program. This crate is internal.

mod native;
mod python;

pub use python::{has_uncaught_exception, on_uncaught_exception};

use std::path::Path;

/// The file and line of the program's call into Farside, or as much of that as is known. The string
/// is interned, so one call site always gives the same address.
pub fn place() -> &'static str {
    python::place().unwrap_or_else(native::place)
}

fn line(file: &Path, number: u32) -> String {
    let file =
        std::env::current_dir().ok().and_then(|here| file.strip_prefix(here).ok()).unwrap_or(file);
    format!("{}:{number}", file.display())
}
