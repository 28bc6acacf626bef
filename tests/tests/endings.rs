//! How jobs end, and what they leave behind.

use farside_tests::{Program, Running, oshrun, run, shell};
use nix::sys::signal::Signal;
use std::time::Duration;

fn endings() -> Program {
    Program::build("programs/endings.c", &[])
}

/// Waits until the processes that printed `pid N` are gone.
fn assert_all_gone(out: &str, count: usize) {
    let pids: Vec<_> = out.lines().filter_map(|line| line.strip_prefix("pid ")).collect();
    assert_eq!(pids.len(), count, "{out}");
    let runs = |pid: &&str| {
        std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .is_ok_and(|stat| !stat.contains(") Z "))
    };
    for _ in 0..1000 {
        if !pids.iter().any(runs) {
            return;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    panic!("some of {pids:?} survived");
}

#[test]
fn a_pe_that_fails_ends_the_job_whatever_the_others_do() {
    let program = endings();
    for (failure, status, cause) in [
        ("segfault", 139, "was killed by signal 11 (SIGSEGV"),
        ("abort", 134, "was killed by signal 6 (SIGABRT"),
        ("killed", 137, "was killed by signal 9 (SIGKILL"),
        ("exit_3", 3, "exited with status 3 without finalizing"),
    ] {
        for others in ["barrier", "stubborn"] {
            let outcome =
                program.run(3, &[failure, others]).ends_with(status, &["oshrun: PE 2 ", cause]);
            assert_all_gone(&outcome.out, 3);
        }
    }
}

#[test]
fn a_pe_that_leaves_quietly_ends_the_job_if_it_is_needed() {
    let program = endings();
    for (exit, pes) in [("exit_0", 2), ("vanish", 3)] {
        for others in
            ["barrier", "active_set", "wait", "test", "lock", "request", "plan", "finalize"]
        {
            let cause = format!("PE {} exited without finalizing", pes - 1);
            program.run(pes, &[exit, others]).ends_with(1, &["PE ", ": shmem_", &cause]);
        }
    }
}

#[test]
fn a_pe_that_leaves_quietly_and_is_not_needed_ends_nothing() {
    let outcome = endings().run(3, &["exit_0", "carry_on"]).succeeds();
    assert_eq!(outcome.out.matches("read 2\n").count(), 2);
}

#[test]
fn a_wait_that_another_thread_will_end_needs_no_peer() {
    endings().run(2, &["exit_0", "wait_for_a_thread"]).succeeds();
}

#[test]
fn the_user_hears_of_a_wait_for_a_pe_that_is_finalizing() {
    let program = endings();
    let script = r#"exec oshrun -n 2 "$0" finalize wait 2>&1"#;
    let mut job =
        Running::start(shell(script).arg(&program.path).current_dir(program.directory.path()));
    job.until("PE 0: still waiting, but PE 1 is finalizing", 1);
}

#[test]
fn output_survives_a_crash_even_if_the_program_printed_before_init() {
    let outcome = endings().run(1, &["crash_after_puts", ""]).ends_with(137, &[]);
    assert_eq!(outcome.out, "before init\nafter init\n");
}

#[test]
fn exit_handlers_may_free_and_synchronise_after_a_global_exit() {
    let outcome = endings().run(2, &["clean_up_after_global_exit", "compute"]).succeeds();
    assert!(outcome.out.contains("cleaned up") && outcome.err.is_empty(), "{outcome:?}");
}

#[test]
fn a_pe_that_the_terminal_stops_ends_the_job() {
    endings().run(2, &["terminal", "barrier"]).ends_with(149, &["PE 1 used the terminal"]);
}

#[test]
fn a_pe_that_never_initializes_ends_the_job() {
    let program = endings();
    let script = r#"[ "$PMI_RANK" = 1 ] || exec "$0" barrier barrier"#;
    run(oshrun(3).args(["sh", "-c", script]).arg(&program.path))
        .ends_with(1, &["PE 1 exited", "initialize"]);
}

#[test]
fn a_failure_after_finalize_lets_the_others_finish() {
    for failure in ["finalize_1", "finalize_and_vanish"] {
        let outcome = endings().run(3, &[failure, "finalize_and_linger"]);
        assert_eq!(
            outcome.ends_with(1, &["PE 2 exited with status 1"]).out.matches("lingered").count(),
            2
        );
    }
}

#[test]
fn global_exit_ends_every_pe_and_flushes_its_streams() {
    let program = endings();
    for (exit, status) in [("global_exit_7", 7), ("global_exit_0", 0)] {
        for others in ["barrier", "compute", exit] {
            assert_all_gone(&program.run(3, &[exit, others]).ends_with(status, &[]).out, 3);
            for pe in 0..3 {
                let log = program.directory.path().join(format!("log.{pe}"));
                assert_eq!(std::fs::read_to_string(log).unwrap(), "unflushed", "{exit} {others}");
            }
        }
    }
}

#[test]
fn start_pes_finalizes_at_exit_unless_the_pe_has_failed() {
    let program = Program::build("programs/legacy.c", &["-std=c89"]);
    assert_eq!(program.run(3, &[]).succeeds().out, "3 7\n".repeat(3));
    program.run(3, &["4"]).ends_with(4, &["PE 1 exited with status 4"]);
}

#[test]
fn nothing_survives_the_launcher() {
    let program = endings();
    // Each PE has a wrapper above it and a child beside it.
    let script = r#"sleep 500 & echo pid $!; exec timeout 500 "$0" stubborn stubborn"#;
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        for wrapped in [false, true] {
            let (mut command, count) = (oshrun(3), if wrapped { 6 } else { 3 });
            match wrapped {
                true => command.args(["sh", "-c", script]).arg(&program.path),
                false => command.arg(&program.path).args(["stubborn", "stubborn"]),
            };
            let mut job = Running::start(command.current_dir(program.directory.path()));
            let out = job.until("\n", count);
            job.signal(signal);
            assert_ne!(job.finish().status, Some(0));
            assert_all_gone(&out, count);
        }
    }
    let mut job = Running::start(oshrun(2).args(["sh", "-c", "sleep 500 & echo pid $!"]));
    assert_all_gone(&job.until("\n", 2), 2);
    job.finish().succeeds();
}

#[test]
fn a_reader_that_goes_away_ends_the_job() {
    let outcome = run(&mut shell("(oshrun -n 2 yes; echo status $? >&2) | head -n 1")).succeeds();
    assert_eq!((&*outcome.out, &*outcome.err), ("y\n", "status 141\n"));
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    run(&mut shell("oshrun -n 1 echo lost >/dev/full")).ends_with(1, &["cannot write", "No space"]);
}

#[test]
fn a_reader_that_stalls_does_not_keep_a_failed_job_alive() {
    let script = r#"echo pid $$ >>"$0"; [ "$PMI_RANK" = 0 ] && exec yes; sleep 0.3; exit 5"#;
    let pids = tempfile::NamedTempFile::new().unwrap();
    let job = Running::start(oshrun(2).args(["sh", "-c", script]).arg(pids.path()));
    let read = || std::fs::read_to_string(pids.path()).unwrap();
    while read().lines().count() < 2 {
        std::thread::sleep(Duration::from_millis(20));
    }
    assert_all_gone(&read(), 2);
    job.finish().ends_with(5, &["PE 1 exited with status 5"]);
}
