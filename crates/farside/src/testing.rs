//! Tests on several PEs. The test's executable starts itself again, once for each PE, and each copy
//! runs the test up to the same call.

use crate::error::Result;
use crate::job::Job;
use farside_core::api::limits::MAX_PES;
use farside_core::api::{self, Pe, SharedFile, process};
use std::cell::Cell;
use std::io::{self, Read};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// The variable that tells a PE which of the test's calls of [`test()`] it was started for.
const CALL: &str = "FARSIDE_TEST_CALL";

/// The exit status of a PE that has passed. It is not 0, because a test harness that never reached
/// the call would exit with 0.
const PASSED: i32 = 97;

/// Runs `program` as a job of `pes` processes, from an ordinary `#[test]`. It needs no launcher.
///
/// Each PE is a new process that runs the test from its start, so the code before the call must be
/// safe to repeat. A test may make several calls. The PEs' output becomes the test's.
///
/// ```
/// # /*
/// #[test]
/// # */
/// fn ranks_add_up() {
///     farside::test(4, |job| {
///         assert_eq!(job.world().reduce_value(job.pe(), farside::op::sum)?, 6);
///         Ok(())
///     });
/// }
/// # ranks_add_up();
/// ```
///
/// # Panics
/// If a PE panics, dies or returns an error. The message holds the job's output. This function also
/// panics if it is called from a thread that the test has spawned.
#[track_caller]
pub fn test(pes: usize, program: impl FnOnce(&Job) -> Result<()>) {
    thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });
    let call = CALLS.replace(CALLS.get() + 1).to_string();
    match std::env::var(CALL) {
        Ok(wanted) if wanted == call => run_as_pe(program),
        Ok(_) => {}
        Err(_) => {
            assert!((1..=MAX_PES).contains(&pes), "a job has 1 to {MAX_PES} PEs, not {pes}");
            match supervise(pes, &call) {
                Ok((None, output)) => print!("{output}"),
                Ok((Some(failure), output)) => panic!("{failure}, in a job of {pes}:\n{output}"),
                Err(error) => panic!("cannot run a job of {pes} PEs: {error}"),
            }
        }
    }
}

fn run_as_pe(program: impl FnOnce(&Job) -> Result<()>) -> ! {
    // Standard output has gone to /dev/null so far, to hide the test harness's own lines. From here
    // on it joins standard error, which the parent collects.
    let _ = io::Write::flush(&mut io::stdout());
    let _ = nix::unistd::dup2_stdout(io::stderr());
    if let Err(error) = crate::run::run(program) {
        process::fail("farside::test", &format_args!("the test returned {error:?}"));
    }
    std::process::exit(PASSED)
}

/// The running PEs. Dropping them kills them.
struct Pes(Vec<(Pe, Child)>);

impl Drop for Pes {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(_, child)| _ = child.kill());
        self.0.iter_mut().for_each(|(_, child)| _ = child.wait());
    }
}

impl Pes {
    /// Waits until every PE has passed or one has failed, and returns that failure.
    fn watch(mut self) -> io::Result<Option<String>> {
        /// The time that other PEs get after a failure, since they may be about to print its cause.
        const GRACE_PERIOD: Duration = Duration::from_millis(100);
        while !self.0.is_empty() {
            std::thread::sleep(Duration::from_millis(2));
            for index in (0..self.0.len()).rev() {
                let Some(status) = self.0[index].1.try_wait()? else { continue };
                let pe = self.0.swap_remove(index).0;
                if status.code() != Some(PASSED) {
                    std::thread::sleep(GRACE_PERIOD);
                    return Ok(Some(format!("{pe} ended before its test had passed ({status})")));
                }
            }
        }
        Ok(None)
    }
}

/// Runs the job, and returns its first failure and its output.
fn supervise(size: usize, call: &str) -> io::Result<(Option<String>, String)> {
    // The standard harness names each test's thread after the test. A program that does not use
    // that harness runs on `main`.
    let arguments: Vec<_> = match std::thread::current().name() {
        Some("main") => std::env::args_os().skip(1).collect(),
        Some(test) => [test, "--exact", "--include-ignored", "--nocapture"].map(Into::into).into(),
        None => return Err(io::Error::other("call farside::test on the test's own thread")),
    };
    let file = SharedFile::create()?;
    let (mut output, sink) = io::pipe()?;
    let mut pes = Pes(Vec::new());
    for pe in (0..size).map(Pe) {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(&arguments).env(CALL, call);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(sink.try_clone()?);
        api::pass_job_to(&mut command, &file, pe, size)?;
        pes.0.push((pe, command.spawn()?));
    }
    drop(sink);
    let reader = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        output.read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
    });
    let failure = pes.watch()?;
    Ok((failure, reader.join().expect("reading does not panic")?))
}
