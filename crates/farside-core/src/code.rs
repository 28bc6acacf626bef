//! What a front end can tell of the program's machine code. The C libraries supply a reader, which
//! needs debug information and a disassembler.

use std::sync::OnceLock;

/// What the program does with the value of a load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadUse {
    /// It only computes with the value.
    Data,
    /// The value decides a branch, so the load may be a test of a flag.
    Branch,
    /// The value decides whether a short loop repeats the load.
    Loop,
}

/// Reads the program's code. An address is one that a call returns to.
pub struct CodeReader {
    /// The file and line of the call, or as much of that as is known.
    pub place: fn(usize) -> &'static str,
    /// How the program uses the first load after the call.
    pub load_use: fn(usize) -> LoadUse,
    /// The routine of the library that the calling thread is in, if that is known, and the place of its call.
    pub current_call: fn() -> (Option<String>, String),
}

static READER: OnceLock<CodeReader> = OnceLock::new();

impl CodeReader {
    /// Makes this the process's reader.
    pub fn install(self) {
        READER.get_or_init(|| self);
    }

    pub(crate) fn get() -> &'static Self {
        const FOR_RUST: CodeReader = CodeReader {
            place: |_| "",
            load_use: |_| LoadUse::Data,
            current_call: current_rust_call,
        };
        READER.get().unwrap_or(&FOR_RUST)
    }
}

/// The outermost function of the `farside` crate that the thread is in, and its caller. A release
/// build has inlined most of them, and names no lines.
fn current_rust_call() -> (Option<String>, String) {
    let trace = std::backtrace::Backtrace::force_capture().to_string();
    let (mut routine, mut lines) = (None, trace.lines().map(str::trim).peekable());
    while let Some((_, function)) = lines.next().and_then(|line| line.split_once(": ")) {
        let place = lines.next_if(|line| line.starts_with("at "));
        let owner = function.trim_start_matches(['<', '&']).split("::").next().unwrap_or_default();
        if owner.starts_with("farside") {
            routine = Some(function.to_owned());
        } else if routine.is_some() && !["std", "core", "alloc"].contains(&owner) {
            let line = place.and_then(|place| Some(place[3..].rsplit_once(':')?.0.to_owned()));
            return (routine, line.unwrap_or_else(|| format!("{function}()")));
        }
    }
    (routine, String::new())
}
