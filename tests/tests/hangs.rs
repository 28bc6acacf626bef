//! Jobs that hang say where their PEs are.

use farside_tests::{Outcome, Program, Running, lines_of, on_cluster, run, shell, tool};
use nix::sys::signal::Signal;
use std::process::Command;

const WAIT: &str = "for `flag` to be == 7, and sees 6";

fn hangs() -> Program {
    Program::build("programs/hangs.c", &["-g", "-O2"])
}

/// Starts a job of `pes` PEs, and returns once they hang.
fn start(command: &mut Command, pes: usize) -> Running {
    let mut job = Running::start(command);
    job.until("here", pes);
    job
}

/// Asserts that the report has these lines, each given by its parts.
#[track_caller]
fn has_lines(outcome: Outcome, status: i32, lines: &[&[&str]]) -> Outcome {
    lines.iter().fold(outcome, |outcome, words| {
        let words = lines_of("programs/hangs.c", words);
        outcome.ends_with(status, &words.iter().map(String::as_str).collect::<Vec<_>>())
    })
}

#[test]
fn a_job_that_is_ended_says_what_each_pe_waits_for() {
    let program = hangs();
    let roles = "compute wait any test barrier lock plan".split(' ').collect::<Vec<_>>();
    let plan =
        "a plan is at step 2 of 3 in run 0, which waits for `trigger` to be >= 5, and sees 2";
    for (signal, options) in [(Signal::SIGTERM, ""), (Signal::SIGINT, "--virtual-nodes 2")] {
        let job = start(&mut program.command_with(options, roles.len(), &roles), roles.len());
        job.signal(signal);
        has_lines(
            job.finish(),
            128 + signal as i32,
            &[
                &["the job is being ended by", signal.as_str()],
                &["  PE 0 is in the program's own code"],
                &["  PE 1 waits in shmem_long_wait_until at", "[wait]", WAIT],
                &[
                    "  PE 2 waits in shmem_long_wait_until_any at",
                    "for `flags` to be > 4, and sees 0, 0, 0",
                ],
                &["  PE 3 keeps calling shmem_long_test at", "for `flag` to be > 8, and sees 6"],
                &["  PE 4 waits in shmem_barrier_all at", "[barrier]"],
                &["  PE 5 waits in shmem_set_lock at", "for the lock in `lock`"],
                &["  PE 6 is in the program's own code; ", plan],
            ],
        );
    }
    let job =
        start(&mut program.on(5, &["request", "nonblocking", "threads", "exit", "compute"]), 5);
    job.signal(Signal::SIGTERM);
    has_lines(
        job.finish(),
        143,
        &[
            &["  PE 0 waits in shmem_req_wait at", plan],
            &[
                "  PE 1 is in the program's own code; a nonblocking call is pending, which is a barrier",
            ],
            &["  PE 2 waits in", WAIT, "and in another thread, waits in shmem_sync_all"],
            &["  PE 3 has exited"],
        ],
    );
}

#[test]
fn pes_in_one_state_share_a_line() {
    let roles = [["barrier"; 30].as_slice(), &["compute", "own_value"]].concat();
    let job = start(&mut hangs().on(60, &roles), 60);
    job.signal(Signal::SIGTERM);
    let outcome = has_lines(
        job.finish(),
        143,
        &[
            &["  each of PE 0 to PE 29 waits in shmem_barrier_all"],
            &["  PE 30 is in the program's own code"],
            &[
                "  PE 31 waits in",
                "for 8 bytes at offset 8 of the symmetric heap to be < 0, and sees 31",
            ],
            &["  each of PE 33 to PE 58 waits in shmem_long_wait_until", ", with other values"],
        ],
    );
    assert_eq!(outcome.err.lines().count(), 8, "{}", outcome.err);
}

#[test]
fn a_timeout_ends_only_a_job_that_is_still_running() {
    let program = hangs();
    let words: [&[&str]; 2] =
        [&["each of PE 0, PE 1 waits in", WAIT], &["has run for 1.5 s, so --timeout has ended it"]];
    has_lines(program.run_with("--timeout 1.5", 2, &["wait"]), 124, &words);
    let words: [&[&str]; 2] = [&["PE 0 has not initialized the library"], &["PE 1 waits for that"]];
    has_lines(program.run_with("--timeout=1s sleep 60 :", 1, &["wait"]), 124, &words);
    for limit in ["0", "100"] {
        assert_eq!(
            program.run_with(&format!("--timeout {limit}"), 2, &["exit"]).succeeds().err,
            ""
        );
    }
    program.run_with("--timeout soon", 1, &[]).ends_with(2, &["not a number of seconds"]);
}

#[test]
fn a_running_job_is_asked_and_goes_on() {
    let program = hangs();
    let job = start(&mut program.on(3, &["wait", "barrier"]), 3);
    let status = |id: i32| run(tool("farside").args(["status", &id.to_string()]));
    for _ in 0..2 {
        let report = status(job.id()).succeeds().out;
        assert!(
            report.starts_with("\"program\", 3 PEs, with process ") && report.contains(WAIT),
            "{report}"
        );
        assert!(report.contains("each of PE 1, PE 2 waits in shmem_barrier_all"), "{report}");
    }
    let id = job.id();
    job.signal(Signal::SIGHUP);
    job.finish().ends_with(129, &[]);
    status(id).ends_with(1, &["you have no PE in process"]);
}

/// Only the network joins these nodes for a process that is given one PE.
#[test]
fn one_pe_asks_the_other_nodes() {
    let program = hangs();
    let script = r#"exec mpiexec.hydra -n 4 -env FARSIDE_VIRTUAL_NODES 2 "$0" compute wait reduce"#;
    let job = start(shell(script).arg(&program.path), 4);
    let script = r#"exec farside status "$(pgrep -of "^$0")""#;
    let report = run(shell(script).arg(&program.path)).succeeds().out;
    job.signal(Signal::SIGTERM);
    let last_report = job.finish().err;
    assert!(last_report.contains("farside: the job is being ended by SIGTERM"), "{last_report}");
    for report in [report, last_report] {
        let parts = [
            "PE 0 is in the program's own code",
            WAIT,
            "each of PE 2, PE 3 waits in shmem_long_sum_reduce",
        ];
        assert!(parts.iter().all(|part| report.contains(part)), "{report}");
    }
}

#[test]
fn a_timeout_reaches_other_hosts() {
    let program = hangs();
    let outcome = run(&mut on_cluster(
        r#"oshrun --timeout 5 --host a,b,c -n 3 "$0" barrier wait barrier"#,
        &program,
    ));
    let parts = ["so --timeout ends it", WAIT, "each of PE 0, PE 2 waits in shmem_barrier_all"];
    assert!(
        outcome.status != Some(0) && parts.iter().all(|part| outcome.err.contains(part)),
        "{outcome:?}"
    );
}

#[test]
fn the_checker_finds_a_deadlock_across_nodes() {
    has_lines(
        hangs().run_with("--check --virtual-nodes 3", 3, &["wait", "lock", "finalize"]),
        1,
        &[
            &["deadlock: every PE is waiting"],
            &["  PE 0 waits in", WAIT, "holding `lock` since shmem_set_lock"],
            &["  PE 1 waits in shmem_set_lock"],
            &["  PE 2 waits in shmem_finalize"],
        ],
    );
}
