//! The checker on instrumented programs: every pair of kinds of access with every way to synchronise, and single cases.

use farside_tests::{Outcome, Program, lines_of, on_cluster, run, shell};
use std::collections::BTreeSet;
use std::process::Command;

/// With three PEs, this puts the owner of the bytes on a node of its own.
const TWO_NODES: (&str, &str) = ("FARSIDE_VIRTUAL_NODES", "2:cyclic");

/// The pairs of lines that race by the standard's rules, and those that the checker has reported.
fn expected_and_reported(outcome: &Outcome) -> [BTreeSet<Vec<&str>>; 2] {
    let lines: Vec<_> = outcome.err.lines().collect();
    let reports = lines.windows(3).filter(|report| report[0].contains(": race on "));
    let mut reported: Vec<Vec<_>> = reports
        .map(|report| {
            report[1..].iter().filter_map(|side| side.rsplit(['/', ' ']).next()).collect()
        })
        .collect();
    reported.iter_mut().for_each(|pair| pair.sort());
    let distinct: BTreeSet<_> = reported.iter().cloned().collect();
    assert_eq!(distinct.len(), reported.len(), "{}: a race is reported twice", outcome.command);
    [outcome.out.lines().map(|pair| pair.split(' ').collect()).collect(), distinct]
}

/// Runs the ways of a matrix that are `chosen`, by their names and numbers. `job` gives the command for an option and the program's arguments.
fn is_judged_rightly(job: impl Fn(&str, &[&str]) -> Command, chosen: impl Fn(usize, &str) -> bool) {
    let ways = run(&mut job("--check", &[])).succeeds().out;
    let ways: Vec<_> =
        ways.lines().enumerate().filter(|(number, way)| chosen(*number, way)).collect();
    assert!(!ways.is_empty());
    for (_, way) in ways {
        let (name, variant) =
            way.split_once(' ').map_or((way, None), |(name, more)| (name, Some(more)));
        run(&mut job("--check", &[name, "cured"])).succeeds();
        for variant in ["early"].into_iter().chain(variant) {
            let outcome = run(&mut job("--check=all", &[name, variant]));
            let [expected, reported] = expected_and_reported(&outcome);
            let wrong: Vec<_> = expected.symmetric_difference(&reported).collect();
            assert!(!expected.is_empty() && wrong.is_empty(), "{}: {wrong:?}", outcome.command);
            outcome.ends_with(1, &["--check has reported"]);
        }
    }
}

fn matrix(compiler: &str, flags: &[&str]) -> Program {
    Program::build_with(compiler, "races/shmem.c", &[&["--check", "-O2"], flags].concat())
}

fn job(program: &Program, variable: (&str, &str)) -> impl Fn(&str, &[&str]) -> Command {
    move |option, arguments| {
        let mut command = program.command_with(option, 3, arguments);
        command.envs([variable].into_iter().filter(|(name, _)| !name.is_empty()));
        command.env("OMP_WAIT_POLICY", "passive");
        command
    }
}

/// The number of the first way whose accesses are both one PE's.
const WITHIN_A_PE: usize = 14;

#[test]
fn every_pair_is_judged_rightly_on_one_node_and_on_two() {
    let program = matrix("", &["-fopenmp"]);
    is_judged_rightly(job(&program, ("", "")), |_, _| true);
    is_judged_rightly(job(&program, TWO_NODES), |_, _| true);
    for memory in ["stack", "malloc"] {
        is_judged_rightly(job(&program, ("MEMORY", memory)), |number, _| number >= WITHIN_A_PE);
    }
}

#[test]
fn clang_and_its_openmp_give_the_same_verdicts() {
    is_judged_rightly(job(&matrix("clang", &["-fopenmp"]), ("", "")), |_, _| true);
}

#[test]
fn mpi_synchronises_a_hybrid_program() {
    let program = matrix("mpicc.mpich", &["-DWITH_MPI"]);
    is_judged_rightly(job(&program, ("", "")), |_, _| true);
    is_judged_rightly(job(&program, TWO_NODES), |number, _| number % 2 == 0);
}

fn window_job(program: &Program, variables: &[(&str, &str)]) -> impl Fn(&str, &[&str]) -> Command {
    move |option, arguments| {
        let (launcher, arguments) = ("orterun --oversubscribe -n 3", arguments.join(" "));
        // The launcher would mix the ranks' output in the middle of a report.
        let script = format!(
            r#"unset UCX_NET_DEVICES; : >"$0.err" >"$0.out"
            {launcher} sh -c 'exec farside mpi {option} "$0" {arguments} >>"$0.out" 2>>"$0.err"' "$0"
            status=$?; cat "$0.out"; cat "$0.err" >&2; exit $status"#
        );
        let mut command = on_cluster(&script, program);
        // Open MPI's launcher would otherwise take seconds to end a job that has failed.
        command.envs(variables.iter().copied()).env("OMPI_MCA_odls_base_sigkill_timeout", "0");
        command
    }
}

const INSTRUMENTED: &str = "$(pkg-config --cflags --libs farside-check)";

#[test]
fn every_pair_on_a_window_is_judged_rightly_on_one_node_and_on_two() {
    let program = Program::build_for_mpi("mpicc.openmpi", "races/windows.c", INSTRUMENTED);
    is_judged_rightly(window_job(&program, &[]), |_, _| true);
    is_judged_rightly(window_job(&program, &[TWO_NODES, ("MEMORY", "malloc")]), |_, _| true);
    for way in ["by_message", "by_barrier", "by_fence", "by_flush"] {
        run(&mut window_job(&program, &[("VERIFY", "1")])("--reorder=1", &[way, "cured"]))
            .succeeds();
    }
    run(&mut window_job(&program, &[("VERIFY", "1")])(
        "--reorder=1",
        &["by_message", "incomplete"],
    ))
    .ends_with(9, &[]);
}

/// These are the ways that the reports advise.
#[test]
fn each_advised_cure_makes_the_data_arrive_when_reordered() {
    let program = matrix("", &["-fopenmp"]);
    let verified =
        |way, variant| run(&mut job(&program, ("VERIFY", "1"))("--reorder=1", &[way, variant]));
    for way in
        "barrier sync lock signal fence quiet local_complete mutex thread_barrier join".split(' ')
    {
        run(&mut job(&program, ("VERIFY", "1"))("--reorder=1", &[&format!("by_{way}"), "cured"]))
            .succeeds();
    }
    for way in ["by_signal", "by_fence", "by_join"] {
        verified(way, "incomplete").ends_with(9, &[]);
    }
}

/// The cases of `cases.c`, and parts of what the checker says, in order.
#[rustfmt::skip]
const MISTAKES: &[(&str, &[&str])] = &[
    ("halo_read_early", &["race on `data` on PE 1", "PE 0 writes it in shmem_long_put at", "[put]", "PE 1 reads it in a load at", "[sum]", "PE 0 calls shmem_fence"]),
    ("polled_without_a_fence", &["race on `data` on PE 1", "[put]", "[sum]", "PE 0 calls shmem_fence"]),
    ("get_read_early", &["a local buffer", "shmem_long_get_nbi at", "[get]", "[sum]", "call shmem_quiet"]),
    ("reduction_read_early", &["race on `sums`", "wait for the request"]),
    ("plan_source_reused", &["a local buffer", "wait for the request"]),
    ("atomics_of_two_types", &["race on `total` on PE 0", "use one type"]),
    ("column", &["race on bytes 1176 to 1183 of `grid` on PE 1", "[column]"]),
    ("store_past_the_block", &["PE 1: a store at", "[fill]", "past the end of the block from shmem_malloc at", "[block]", "8 bytes at offset 120"]),
    ("store_after_free", &["[fill]", "use after free", "[free]"]),
];

const CORRECT: [&str; 9] = [
    "poll_by_memcmp",
    "poll_that_passes_at_once",
    "poll_through_a_function",
    "poll_of_many_flags",
    "poll_and_reset",
    "poll_of_the_last_word",
    "flag_through_a_pointer",
    "ping_pong_in_one_buffer",
    "threads_that_share_an_allocator",
];

#[test]
fn each_mistake_is_explained_and_its_cure_is_right_when_reordered() {
    let program = Program::build("races/cases.c", &["--check", "-O2"]);
    for &(name, words) in MISTAKES {
        program.run_with("--check", 2, &[name]).explains(&lines_of("races/cases.c", words));
        program.run_with("--check --reorder=1", 2, &[name, "cured"]).succeeds();
        program.run(2, &[name, "cured"]).succeeds();
    }
}

#[test]
fn polling_and_the_like_raise_no_alarm_however_they_are_compiled() {
    for (compiler, level, options) in [
        ("", "-O0", "--check"),
        ("", "-O2", "--check --virtual-nodes 2"),
        ("", "-O3", "--check --reorder=1"),
        ("clang", "-O0", "--check"),
        ("clang", "-O2", "--check"),
    ] {
        let program = Program::build_with(compiler, "races/cases.c", &["--check", level]);
        for name in CORRECT {
            program.run_with(options, 2, &[name]).succeeds();
        }
    }
}

#[test]
fn without_instrumentation_a_reply_frees_a_source() {
    Program::build("races/cases.c", &[])
        .run_with("--check", 2, &["ping_pong_in_one_buffer"])
        .succeeds();
}

#[test]
fn the_threads_of_the_cpp_library_are_followed() {
    let program = Program::build("races/threads.cpp", &["--check", "-std=c++17"]);
    let outcome = program.run_with("--check", 1, &[]);
    let outcome = outcome.ends_with(1, &["thread of PE 0 writes it in", "threads.cpp:19"]);
    outcome.ends_with(1, &["thread of PE 0 reads it in a load"]);
    program.run_with("--check", 1, &["cured"]).succeeds();
}

#[test]
fn fortran_is_instrumented_through_pkg_config() {
    let flags = "$(pkg-config --variable=fflags farside-check) $(pkg-config --libs farside-check)";
    let program = Program::build_for_mpi("mpifort.openmpi", "races/halo.f90", flags);
    let job = window_job(&program, &[]);
    run(&mut job("--check", &[])).explains(&["of the window from MPI_Win_create", "halo.f90:20"]);
    assert_eq!(run(&mut job("--check", &["cured"])).succeeds().out, "8.0\n");
}

#[test]
fn known_races_are_suppressed() {
    let program = Program::build("races/cases.c", &["--check"]);
    let with = |text: &str| {
        std::fs::write(program.directory.path().join("known races"), text).unwrap();
        let mut command = farside_tests::oshrun(2);
        command
            .args(["--check=all", "--suppress", "known races", "--wdir", "/"])
            .arg(&program.path);
        run(command.arg("halo_read_early").current_dir(&program.directory))
    };
    let [put, sum] = lines_of("races/cases.c", &["[put]", "[sum]"]).try_into().unwrap();
    with(&format!("\u{feff}# the halo\r\n\r\n {} , {put}\r\n", sum.to_uppercase())).succeeds();
    with("shmem_long_put").succeeds();
    let outcome =
        with(&format!("{put}, other.c")).explains(&["race on `data`", "has reported 1 mistake"]);
    assert_eq!(outcome.out, "passed\n");
    with("\na.c:1 b.c:2")
        .explains(&["cannot use the suppression file", "known races: line 2 is not"]);
    program
        .run_with("--check --suppress missing", 2, &["column"])
        .explains(&["missing: No such file"]);
    program.run_with("--check all", 2, &[]).ends_with(2, &["write --check=all"]);
    program.run_with("--check=some", 2, &[]).ends_with(2, &["--check=all"]);
}

#[test]
fn what_cannot_be_instrumented_is_refused() {
    for (flag, words) in
        [("-static", "dynamically linked"), ("-fsanitize=undefined,address", "leave out")]
    {
        run(farside_tests::tool("oshcc").args(["--check", flag, "app.c"])).ends_with(1, &[words]);
    }
}

#[test]
fn address_sanitizer_and_valgrind_find_a_store_past_a_block() {
    let line = &lines_of("programs/overflow.c", &["[store]"])[0];
    let sanitized = Program::build("programs/overflow.c", &["-g", "-fsanitize=address"]);
    for options in ["", "--virtual-nodes 2"] {
        sanitized.run_with(options, 2, &[]).succeeds();
    }
    sanitized.run(2, &["x"]).explains(&["AddressSanitizer", "WRITE of size 1", line]);
    // Only one of the PEs runs under Valgrind.
    let plain = Program::build("programs/overflow.c", &["-g"]);
    let script = r#"exec oshrun "$0" "$@" : valgrind -q --error-exitcode=1 "$0" "$@""#;
    run(shell(script).arg(&plain.path)).succeeds();
    run(shell(script).arg(&plain.path).arg("x")).explains(&["Invalid write of size 1", line]);
}
