//! What each PE runs.

use super::options::{App, Options, assignment};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// One of the job's programs, with the job's options and its own applied.
pub struct Program {
    /// How many PEs run it.
    pub pes: u32,
    /// The executable and its arguments.
    pub command: Vec<OsString>,
    /// Where it starts, unless that is the current directory.
    pub directory: Option<PathBuf>,
    /// The variables to set. A later value replaces an earlier one.
    pub assignments: Vec<(OsString, OsString)>,
    /// The variables to pass on to other machines as they are.
    pub passed_on: Vec<OsString>,
}

impl Program {
    /// The first program's `-x` and `--wdir` are defaults for the others.
    pub fn new(options: &Options, app: &App, pes: u32) -> Self {
        let inherited =
            if std::ptr::eq(app, &options.first) { &[][..] } else { &options.first.variables };
        let (mut assignments, mut passed_on) = (Vec::new(), Vec::new());
        for word in inherited.iter().chain(&app.variables) {
            match assignment(word) {
                Some((name, value)) => assignments.push((name.into(), value.into())),
                None => passed_on.push(word.clone()),
            }
        }
        assignments.extend(app.env.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())));
        let directory = app.wdir.as_ref().or(options.first.wdir.as_ref());
        let directory = directory.map(|path| std::path::absolute(path).unwrap_or(path.clone()));
        let mut command = app.command.clone();
        if let Some(path) = locate(&command[0], directory.as_deref()) {
            command[0] = path.into();
        }
        Self { pes, command, directory, assignments, passed_on }
    }
}

/// Searches as other launchers do: in `PATH`, then in the program's `--wdir`, then in the current
/// directory. Returns `None` if the name is to be used as it is.
fn locate(program: &OsStr, directory: Option<&Path>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_name = !program.as_encoded_bytes().contains(&b'/');
    if is_name && std::env::split_paths(&path).any(|entry| entry.join(program).is_file()) {
        return None;
    }
    let candidates = match directory {
        Some(directory) => vec![directory.join(program), std::path::absolute(program).ok()?],
        None if is_name => vec![Path::new(".").join(program)],
        None => return None,
    };
    candidates.into_iter().find(|candidate| candidate.is_file())
}
