//! `oshrun`'s options, input, output and signals.

use farside_tests::{Outcome, Program, Running, oshrun, run, shell, tool};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io::{Read, Write};
use std::process::Stdio;

fn script(pes: usize, text: &str) -> Outcome {
    run(oshrun(pes).args(["sh", "-c", text]))
}

#[test]
fn options_as_scripts_pass_them() {
    for words in [
        "-np 2",
        "-n2",
        "--np=2",
        "--allow-run-as-root --oversubscribe --bind-to NONE -np 2",
        "-n 2 --",
    ] {
        let outcome =
            run(tool("oshrun").args(words.split(' ')).args(["echo", "-np", "3", "--help", "a  b"]));
        assert_eq!(outcome.succeeds().out, "-np 3 --help a  b\n".repeat(2), "{words}");
    }
    let words = ["-x", "A=b=c", "-x", "HOME", "-np", "1", "-x", "D=e", "sh", "-c", "echo $A $D"];
    assert_eq!(run(tool("oshrun").args(words)).succeeds().out, "b=c e\n");
    assert!(run(tool("oshrun").arg("--help")).succeeds().out.contains("-np"));
}

#[test]
fn what_cannot_run_is_refused_with_the_reason() {
    for count in ["0", "4097", "two"] {
        run(tool("oshrun").args(["-n", count, "true"])).ends_with(2, &[count, "1 to 4096 PEs"]);
    }
    run(oshrun(2).arg("./missing")).ends_with(127, &["./missing", "No such file"]);
    run(oshrun(2).arg("/dev/null")).ends_with(126, &["/dev/null", "Permission denied"]);
    run(&mut shell("ulimit -n 100; oshrun -n 50 true")).ends_with(1, &["50 PEs need", "ulimit"]);
}

#[test]
fn a_low_soft_limit_on_files_is_raised_for_the_launcher_alone() {
    let outcome = run(&mut shell("ulimit -Sn 64; oshrun -n 40 sh -c 'ulimit -Sn'"));
    assert_eq!(outcome.succeeds().out, "64\n".repeat(40));
}

#[test]
fn pes_get_cpus_of_their_own_only_when_there_are_enough() {
    let cpus_of = |command: &mut std::process::Command| {
        let outcome =
            run(command.args(["grep", "Cpus_allowed_list", "/proc/self/status"])).succeeds();
        outcome.out.lines().map(String::from).collect::<std::collections::BTreeSet<_>>()
    };
    let all = cpus_of(&mut std::process::Command::new("env"));
    let count = run(&mut shell("nproc")).out.trim().parse().unwrap();
    assert_eq!(cpus_of(&mut oshrun(count)).len(), count);
    assert_eq!(cpus_of(&mut oshrun(count + 1)), all);
    assert_eq!(cpus_of(oshrun(count).args(["--bind-to", "none"])), all);
}

#[test]
fn lines_stay_whole_however_they_are_written() {
    let text = r#"for i in 1 2 3; do printf a; sleep 0.12; head -c 200000 /dev/zero | tr '\0' $PMI_RANK; echo z; echo e >&2; done; printf end"#;
    let mut expected: Vec<_> =
        (0..12).map(|i| format!("a{}z", (i / 3).to_string().repeat(200_000))).collect();
    expected.extend(["end"; 4].map(String::from));
    let apart = script(4, text).succeeds();
    assert!(apart.sorted_lines() == expected && apart.err == "e\n".repeat(12));
    expected.splice(12..12, ["e"; 12].map(String::from));
    assert!(
        run(shell(r#"oshrun -n 4 sh -c "$0" 2>&1"#).arg(text)).succeeds().sorted_lines()
            == expected
    );
}

#[test]
fn the_output_of_one_pe_is_passed_on_byte_for_byte() {
    let outcome = run(&mut shell("oshrun -n 1 cat /bin/sh | cmp - /bin/sh && echo same"));
    assert_eq!(outcome.succeeds().out, "same\n");
}

#[test]
fn pe_0_gets_standard_input_and_its_prompt_shows() {
    let text = r#"[ $PMI_RANK = 0 ] && printf 'name? '; read name; echo "$PMI_RANK:$name""#;
    let mut job = Running::start(oshrun(2).args(["sh", "-c", text]).stdin(Stdio::piped()));
    job.until("name? ", 1);
    job.input().write_all(b"farside\n").unwrap();
    assert_eq!(job.finish().succeeds().sorted_lines(), ["1:", "name? 0:farside"]);
}

#[test]
fn pe_0_can_read_a_terminal() {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut command =
        shell(r#"exec setsid --wait --ctty oshrun -n 2 sh -c 'read name; echo "$PMI_RANK:$name"'"#);
    let job = Running::start(command.stdin(terminal.slave));
    nix::unistd::write(&terminal.master, b"typed\n").unwrap();
    assert_eq!(job.finish().succeeds().sorted_lines(), ["0:typed", "1:"]);
}

#[test]
fn signals_are_forwarded() {
    let text = "trap 'echo usr1' USR1; trap 'echo term; exit 0' TERM; echo ready; while :; do sleep 0.05; done";
    let mut job = Running::start(oshrun(3).args(["sh", "-c", text]));
    job.until("ready", 3);
    job.signal(Signal::SIGUSR1);
    job.until("usr1", 3);
    job.signal(Signal::SIGTERM);
    assert_eq!(job.finish().succeeds().out.matches("term").count(), 3);

    let mut job = Running::start(oshrun(2).args(["sh", "-c", "echo ready; exec sleep 500"]));
    job.until("ready", 2);
    job.signal(Signal::SIGTERM);
    job.finish().ends_with(143, &["ended by SIGTERM"]);
}

#[test]
fn a_signal_that_was_ignored_stays_so() {
    let mut job =
        Running::start(&mut shell("trap '' HUP; exec oshrun -n 2 sh -c 'echo ready; sleep 2.5'"));
    job.until("ready", 2);
    job.signal(Signal::SIGHUP);
    job.finish().succeeds();
}

#[test]
fn jobs_run_side_by_side_and_one_after_another() {
    let program = Program::build("programs/many.c", &[]);
    for _ in 0..25 {
        let jobs = [2, 2, 3, 4].map(|pes| Running::start(&mut program.on(pes, &[])));
        jobs.into_iter().for_each(|job| assert_eq!(job.finish().succeeds().out, "passed\n"));
    }
}

#[test]
fn a_launcher_that_cannot_be_used_is_not_mistaken_for_none() {
    let program = Program::build("programs/many.c", &[]);
    let under = |name, value| run(std::process::Command::new(&program.path).env(name, value));
    under("OMPI_COMM_WORLD_SIZE", "4").ends_with(1, &["one of 4 processes", "oshrun"]);
    under("PMI_FD", "900").ends_with(1, &["PMI_FD=900 is not open"]);
}

#[test]
fn a_seed_after_a_space_is_not_taken_for_the_program() {
    for command in [
        "oshrun --reorder 5 -n 2 true",
        "oshrun -n 2 -reorder 5 true",
        "farside mpi --reorder 5 true",
    ] {
        run(&mut shell(command)).ends_with(2, &["--reorder=5"]);
    }
    assert_eq!(run(&mut shell("oshrun --reorder echo 5 6")).succeeds().out, "5 6\n");
}

#[test]
fn a_pe_that_is_stopped_is_named_once_and_the_job_goes_on() {
    let program = Program::build("programs/endings.c", &[]);
    // PE 1 has a wrapper, so `oshrun` is not its parent.
    let text = r#"[ $PMI_RANK = 0 ] && exec "$0" compute compute; "$0" compute compute; exit"#;
    let mut command = shell(r#"exec oshrun -l -n 2 sh -c "$0" "$1" 2>&1"#);
    let mut job =
        Running::start(command.arg(text).arg(&program.path).current_dir(&program.directory));
    let out = job.until("\n", 2);
    let pid = |pe| {
        let line = out.lines().find_map(|line| line.strip_prefix(&format!("[{pe}] pid ")));
        Pid::from_raw(line.unwrap().parse().unwrap())
    };
    let signal = |pe, signal| kill(pid(pe), signal).unwrap();
    signal(0, Signal::SIGSTOP);
    job.until(&format!("PE 0 is stopped, and the job waits for it; `kill -CONT {}`", pid(0)), 1);
    signal(0, Signal::SIGCONT);
    signal(0, Signal::SIGSTOP);
    signal(1, Signal::SIGSTOP);
    job.until(&format!("PE 1 is stopped, and the job waits for it; `kill -CONT {}`", pid(1)), 1);
    [0, 1].into_iter().for_each(|pe| signal(pe, Signal::SIGCONT));
    job.signal(Signal::SIGTERM);
    let out = job.finish().ends_with(143, &[]).out;
    assert_eq!(out.matches("is stopped").count(), 2, "{out}");
}

#[test]
fn ctrl_z_and_a_debugger_are_not_reported_as_stopped_pes() {
    let mut job = Running::start(oshrun(2).args(["sh", "-c", "echo ready; exec sleep 6"]));
    job.until("ready", 2);
    job.signal(Signal::SIGTSTP);
    // Its child attaches to it (request 16), and holds it for longer than `oshrun` waits.
    let traced = "import ctypes, os, time\n\
        libc = ctypes.CDLL(None); libc.prctl(0x59616d61, ctypes.c_long(-1), 0, 0, 0)\n\
        if os.fork(): exit(os.wait()[1] > 0)\n\
        assert libc.ptrace(16, os.getppid(), 0, 0) == 0\n\
        os.wait(); time.sleep(4); libc.ptrace(17, os.getppid(), 0, 0)";
    assert_eq!(run(oshrun(1).args(["python3", "-c", traced])).succeeds().err, "");
    job.signal(Signal::SIGCONT);
    assert_eq!(job.finish().succeeds().err, "");
}

#[test]
fn oshrun_needs_no_standard_streams() {
    let program = Program::build("programs/many.c", &[]);
    for closed in ["<&- >&- 2>&-", "<&-", ">&-", "2>&-"] {
        let text =
            format!(r#"oshrun -n 3 sh -c 'cat; echo x; echo y >&2; "$0" && exit 5' "$0" {closed}"#);
        run(shell(&text).arg(&program.path)).ends_with(5, &[]);
    }
}

#[test]
fn programs_that_a_pe_starts_inherit_no_descriptor() {
    let program = Program::build("programs/descriptors.c", &[]);
    let alone = run(&mut shell("exec ls /proc/self/fd")).succeeds().out;
    assert_eq!(program.run(1, &["list"]).succeeds().out, alone + "passed\n");
}

#[test]
fn a_pe_that_closes_its_descriptors_is_still_heard_and_still_dies_with_the_job() {
    let program = Program::build("programs/descriptors.c", &[]);
    let outcome = program.run(2, &["close", "0"]).succeeds();
    assert_eq!((&*outcome.out, &*outcome.err), ("lingered\n", ""));
    let outcome = program.run(2, &["close", "3"]);
    assert_eq!(outcome.err, "oshrun: PE 1 exited with status 3\n");
    assert_eq!(outcome.ends_with(3, &[]).out, "lingered\n");
    program.run(2, &["global_exit", "7"]).ends_with(7, &["PE 1 ended the job with status 7"]);

    // The child holds a pipe of the test's, which closes when the child dies.
    let (mut reader, writer) = std::io::pipe().unwrap();
    let text = "import os, time\nos.closerange(3, 9999)\nif not os.fork(): print('ready', flush=True)\ntime.sleep(60)\nos.write(0, b'survived')";
    let mut job = Running::start(oshrun(1).args(["python3", "-c", text]).stdin(writer));
    job.until("ready", 1);
    job.signal(Signal::SIGKILL);
    assert_eq!(reader.read(&mut [0]).unwrap(), 0);
}
