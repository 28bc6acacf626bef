//! Facts about the program that calls one of Farside's C libraries: the source line of the current
//! call, what its instructions do with a load, and whether an uncaught Python exception is ending the program. This crate is internal.

#[cfg(target_arch = "x86_64")]
mod machine_code;
/// On other processors no tail call is found, and any load may be a poll.
#[cfg(not(target_arch = "x86_64"))]
mod machine_code {
    use farside_core::api::LoadUse;

    pub fn load_use(_: usize) -> LoadUse {
        LoadUse::Branch
    }

    pub fn tail_calls(_: usize, _: usize) -> Vec<usize> {
        Vec::new()
    }
}
mod native;
mod python;

pub use python::{has_uncaught_exception, on_uncaught_exception};

use farside_core::api::CodeReader;
use std::path::Path;

/// Lets the engine read the program's code. Call it before the engine starts.
pub fn install_reader() {
    let (place, current_call) = (native::place_of, native::current_call);
    CodeReader { place, load_use: machine_code::load_use, current_call }.install();
}

/// The file and line of the program's call of `routine`, or as much of that as is known. The string
/// is interned, so one call site always gives the same address.
pub fn place(routine: &'static str) -> &'static str {
    python::place().unwrap_or_else(|| native::place(routine))
}

fn line(file: &Path, number: u32) -> String {
    let file =
        std::env::current_dir().ok().and_then(|here| file.strip_prefix(here).ok()).unwrap_or(file);
    format!("{}:{number}", file.display())
}
