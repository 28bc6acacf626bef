//! Building C programs against an installation, and running them as users do.

use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::Pid;
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

/// A job that takes this long has hung.
const LIMIT: Duration = Duration::from_secs(180);

/// The installation under test.
pub fn prefix() -> &'static Path {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| xtask::install::stage().unwrap());
    &PREFIX
}

/// The variables that choose a network library for a job: first Debian's, and then the current one.
pub fn releases_of(transport: &str) -> [Vec<(&'static str, OsString)>; 2] {
    let choice = ("FARSIDE_TRANSPORT", transport.into());
    [
        vec![choice.clone()],
        vec![choice, ("LD_LIBRARY_PATH", xtask::conda::networks().unwrap().into())],
    ]
}

/// One of the installed commands, with none of the library's variables set but `FARSIDE_TRANSPORT`.
pub fn tool(name: &str) -> Command {
    let mut command = Command::new(prefix().join("bin").join(name));
    let is_ours =
        |name: &String| ["SHMEM_", "SMA_", "FARSIDE_", "PMI_"].iter().any(|p| name.starts_with(p));
    std::env::vars()
        .map(|(name, _)| name)
        .filter(|name| is_ours(name) && name != "FARSIDE_TRANSPORT")
        .for_each(|name| _ = command.env_remove(name));
    command.stdin(Stdio::null());
    command
}

/// `oshrun -n PES`.
pub fn oshrun(pes: usize) -> Command {
    let mut command = tool("oshrun");
    command.args(["-n", &pes.to_string()]);
    command
}

/// `sh -c SCRIPT`, with the installed commands first on the path.
pub fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    let path = format!("{}:{}", prefix().join("bin").display(), std::env::var("PATH").unwrap());
    command.env("PATH", path).stdin(Stdio::null()).args(["-c", script]);
    command
}

/// Runs a script, whose `$0` is `program`, beside three hosts in namespaces of their own.
pub fn on_cluster(script: &str, program: &Program) -> Command {
    let mut command =
        shell(r#"exec unshare -rnmpf --mount-proc --kill-child "$0" sh -c "$1" "$2""#);
    command.arg(source("programs/cluster.sh")).arg(script).arg(&program.path);
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command.current_dir(program.directory.path());
    command
}

/// Whether the tests are being repeated on libfabric.
pub fn is_on_libfabric() -> bool {
    std::env::var_os("FARSIDE_TRANSPORT").is_some_and(|name| name == "ofi")
}

/// A file of the checkout, from `tests`.
pub fn source(path: &str) -> PathBuf {
    xtask::root().join("tests").join(path)
}

/// The `words`, with each `[tag]` replaced by the name and the line of the C file that has it in a comment.
pub fn lines_of(file: &str, words: &[&str]) -> Vec<String> {
    let (text, name) =
        (std::fs::read_to_string(source(file)).unwrap(), file.rsplit('/').next().unwrap());
    let line =
        |tag| 1 + text.lines().position(|line| line.contains(&format!("/* {tag} */"))).unwrap();
    words
        .iter()
        .map(
            |&word| {
                if word.starts_with('[') { format!("{name}:{}", line(word)) } else { word.into() }
            },
        )
        .collect()
}

/// A compiled program, in a directory of its own.
pub struct Program {
    /// The executable.
    pub path: PathBuf,
    /// The directory, which is removed when this value is dropped.
    pub directory: tempfile::TempDir,
}

impl Program {
    /// Compiles `file` with `oshcc` or `oshc++`, with warnings as errors.
    pub fn build(file: &str, flags: &[&str]) -> Self {
        Self::build_with("", file, flags)
    }

    /// Like [`Self::build`], with `compiler` behind the wrapper.
    pub fn build_with(compiler: &str, file: &str, flags: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("program");
        let mut command = tool(if file.ends_with(".cpp") { "oshc++" } else { "oshcc" });
        command.env("FARSIDE_CC", compiler).env("FARSIDE_CXX", compiler);
        command.args(["-O1", "-Wall", "-Wextra", "-Werror", "-I"]).arg(source("conformance"));
        run(command.arg(source(file)).args(flags).arg("-o").arg(&path)).succeeds();
        Self { path, directory }
    }

    /// Compiles `file` with an MPI library's `compiler` alone, with warnings as errors.
    pub fn build_for_mpi(compiler: &str, file: &str, flags: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut command = shell(&format!(
            r#"{compiler} -g -O1 -Wall -Wextra -Werror -pthread "$0" {flags} -o program"#
        ));
        command.env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"));
        run(command.arg(source(file)).current_dir(&directory)).succeeds();
        Self { path: directory.path().join("program"), directory }
    }

    /// The command that runs the program on `pes` PEs.
    pub fn on(&self, pes: usize, arguments: &[&str]) -> Command {
        self.command_with("", pes, arguments)
    }

    /// Runs the program on `pes` PEs.
    pub fn run(&self, pes: usize, arguments: &[&str]) -> Outcome {
        run(&mut self.on(pes, arguments))
    }

    /// Like [`Self::run`], with `options` for `oshrun`.
    pub fn run_with(&self, options: &str, pes: usize, arguments: &[&str]) -> Outcome {
        run(&mut self.command_with(options, pes, arguments))
    }

    /// Like [`Self::on`], with `options` for `oshrun`.
    pub fn command_with(&self, options: &str, pes: usize, arguments: &[&str]) -> Command {
        let mut command = oshrun(pes);
        command.args(options.split_whitespace()).arg(&self.path).args(arguments);
        command.current_dir(self.directory.path());
        command
    }
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    /// What was run.
    pub command: String,
    /// `None` if a signal killed it.
    pub status: Option<i32>,
    /// Its standard output.
    pub out: String,
    /// Its standard error.
    pub err: String,
}

impl Outcome {
    /// Asserts that the status is 0.
    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.ends_with(0, &[])
    }

    /// Asserts the status, and that one line of standard error holds all the `words`, in order.
    #[track_caller]
    pub fn ends_with(self, status: i32, words: &[&str]) -> Self {
        let holds_all = |line: &str| {
            words.iter().try_fold(line, |rest, word| Some(rest.split_once(word)?.1)).is_some()
        };
        let is_as_expected =
            self.status == Some(status) && (words.is_empty() || self.err.lines().any(holds_all));
        let Self { command, out, err, .. } = &self;
        assert!(
            is_as_expected,
            "{command}\nwanted {status} and {words:?}, got {:?}\n{out}\n{err}",
            self.status
        );
        self
    }

    /// Asserts that the status is 1, and that standard error holds the `words`, in order, on any lines.
    #[track_caller]
    pub fn explains(self, words: &[impl AsRef<str>]) -> Self {
        let words: Vec<_> = words.iter().map(AsRef::as_ref).collect();
        Self { err: self.err.replace('\n', " "), ..self }.ends_with(1, &words)
    }

    /// The lines of standard output, sorted.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.out.lines().collect();
        lines.sort();
        lines
    }
}

/// A command that is running. It is killed if it hangs, or if the test fails first.
pub struct Running {
    command: String,
    child: Child,
    out: Vec<u8>,
    watchdog: Option<(mpsc::Sender<()>, std::thread::JoinHandle<()>)>,
}

impl Running {
    /// Starts `command`, capturing its output.
    pub fn start(command: &mut Command) -> Self {
        Self::start_for(command, LIMIT)
    }

    /// The same, for a command that has hung only after `limit`.
    pub fn start_for(command: &mut Command, limit: Duration) -> Self {
        // Tests that run under `nohup`, or in the background of a shell, would pass these on as ignored.
        let restore = || {
            for ending in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT] {
                // SAFETY: the default action runs no code.
                unsafe { signal(ending, SigHandler::SigDfl) }?;
            }
            Ok(())
        };
        // SAFETY: `signal` may be called between a fork and an exec.
        unsafe { command.pre_exec(restore) };
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (id, (done, finished)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
        let watchdog = std::thread::spawn(move || {
            if finished.recv_timeout(limit).is_err() {
                let _ = kill(id, Signal::SIGKILL);
            }
        });
        let command =
            format!("{:?} {:?}", command.get_program(), command.get_args().collect::<Vec<_>>());
        Self { command, child, out: Vec::new(), watchdog: Some((done, watchdog)) }
    }

    /// Reads standard output until it holds `text` this many times, and returns it all.
    pub fn until(&mut self, text: &str, times: usize) -> String {
        while String::from_utf8_lossy(&self.out).matches(text).count() < times {
            let mut buffer = [0; 4096];
            let len = self.child.stdout.as_mut().unwrap().read(&mut buffer).unwrap();
            assert!(len > 0, "{} ended without printing {text:?}", self.command);
            self.out.extend(&buffer[..len]);
        }
        String::from_utf8_lossy(&self.out).into()
    }

    /// Its process id.
    pub fn id(&self) -> i32 {
        self.child.id() as i32
    }

    /// Its standard input, which was piped.
    pub fn input(&mut self) -> std::process::ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Sends the command a signal.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id()), signal).unwrap();
    }

    /// Waits for the command to exit.
    pub fn finish(mut self) -> Outcome {
        let (mut stderr, mut err) = (self.child.stderr.take().unwrap(), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| stderr.read_to_end(&mut err).unwrap());
            self.child.stdout.take().unwrap().read_to_end(&mut self.out).unwrap();
        });
        let status = self.child.wait().unwrap().code();
        let _ = self.watchdog.take().unwrap().0.send(());
        let [out, err] = [&self.out, &err].map(|bytes| String::from_utf8_lossy(bytes).into());
        Outcome { command: std::mem::take(&mut self.command), status, out, err }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((done, watchdog)) = self.watchdog.take() {
            drop(done);
            let _ = (watchdog.join(), self.child.wait());
        }
    }
}

/// Runs a command to its end.
pub fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}
