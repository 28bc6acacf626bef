//! `farside mpi`: execs an MPI program with Farside's window routines preloaded ahead of its MPI
//! library.

use crate::inspection::Inspection;
use crate::prefix;
use anyhow::{Result, ensure};
use farside_core::api::{config, say};
use object::{Object, ObjectSymbol};
use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const LIBRARY: &str = "libfarside_mpi.so.1";
/// Shows the checker how the ranks synchronise through MPI.
const RECORDER: &str = "libfarside_check.so.1";

/// The command line.
#[derive(clap::Args)]
#[command(after_help = "After a job with --trace, run `farside trace DIR`.")]
pub struct Options {
    #[command(flatten)]
    inspection: Inspection,

    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// The value of the colon-separated variable `list`, with `entry` appended. The entry goes last
/// because a preloaded sanitizer or profiler must stay first.
fn appended(list: &str, entry: OsString) -> OsString {
    let old = std::env::var_os(list).filter(|old| !old.is_empty());
    old.into_iter().chain([entry]).collect::<Vec<_>>().join(":".as_ref())
}

/// Whether the file is an executable that defines or imports the dynamic symbol `name`.
fn has_symbol(path: &Path, name: &str) -> bool {
    // Opening an argument that names a pipe would wait for a writer.
    let Some(file) = path.is_file().then(|| File::open(path).ok()).flatten() else { return false };
    object::File::parse(&object::ReadCache::new(file))
        .is_ok_and(|file| file.dynamic_symbols().any(|symbol| symbol.name() == Ok(name)))
}

/// Whether the command line names a program that is built with ThreadSanitizer. It may follow a
/// wrapper such as `numactl`.
fn has_thread_sanitizer(words: &[OsString]) -> bool {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&search_path).map(|directory| directory.join(&words[0]));
    let mut programs =
        words.iter().map(PathBuf::from).chain(on_path.filter(|path| path.is_file()).take(1));
    programs.any(|path| has_symbol(&path, "__tsan_init"))
}

/// Sets what a sanitized program needs to run with the library. The user's own settings win.
fn allow_for_sanitizers(command: &mut Command, words: &[OsString]) {
    for (variable, option) in [
        // Farside is loaded ahead of gcc's ASan runtime, but replaces nothing that the runtime
        // intercepts.
        ("ASAN_OPTIONS", "verify_asan_link_order=0"),
        // Farside and UCX are not instrumented, so TSan would see their calls to `memcpy` and
        // `free` but not their locks, and report false races.
        ("TSAN_OPTIONS", "ignore_noninstrumented_modules=1"),
    ] {
        let options = [option.into()].into_iter().chain(std::env::var_os(variable));
        command.env(variable, options.collect::<Vec<OsString>>().join(":".as_ref()));
    }
    // UCX's hook on `madvise` takes a lock while a thread exits, after ThreadSanitizer has dropped
    // that thread's state. UCX installs the hook as it is loaded, so Farside's library would be too
    // late to turn it off.
    const HOOKS: &str = "UCX_MEM_EVENTS";
    if std::env::var_os(HOOKS).is_none() && has_thread_sanitizer(words) {
        command.env(HOOKS, "no");
    }
}

/// Returns only if the program cannot be started.
pub fn main(Options { inspection, command: words }: Options) -> Result<u8> {
    let directory = prefix::find()?.join("lib");
    let mut command = Command::new(&words[0]);
    let has = |byte| directory.as_os_str().as_encoded_bytes().contains(&byte);
    ensure!(
        !has(b':'),
        "the loader cannot take a library from {}, whose name has a colon",
        directory.display()
    );
    // The loader splits `LD_PRELOAD` at spaces as well as colons, but not `LD_LIBRARY_PATH`.
    if has(b' ') {
        command.env("LD_LIBRARY_PATH", appended("LD_LIBRARY_PATH", directory.clone().into()));
    }
    // The recorder comes first, because both libraries have some routines, such as `MPI_Test`.
    let libraries = inspection.checks().then_some(RECORDER).into_iter().chain([LIBRARY]);
    let path = |name: &str| if has(b' ') { name.into() } else { directory.join(name).into() };
    let paths: Vec<OsString> = libraries.map(path).collect();
    command.env("LD_PRELOAD", appended("LD_PRELOAD", paths.join(":".as_ref())));
    allow_for_sanitizers(&mut command, &words);
    command.envs(
        inspection
            .switches()
            .into_iter()
            .filter_map(|(variable, value)| Some((variable.name, value?))),
    );
    if let Some(trace) = inspection.trace {
        command.env(config::TRACE.name, std::path::absolute(trace)?);
    }
    let error = command.args(&words[1..]).exec();
    say(format_args!("farside: cannot start {:?}: {error}", words[0]));
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}
