//! Rust programs under the real tools. The API's own tests are in `crates/farside/tests`.

use farside_tests::{Program, oshrun, prefix, run, source};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use xtask::command::cargo;

fn build(file: &str) -> PathBuf {
    xtask::run::build_rust(&source(file)).unwrap()
}

#[test]
fn the_examples_check_their_answers_alone_and_as_jobs() {
    for (name, arguments) in [
        ("ring", &[][..]),
        ("stencil", &["50", "300"]),
        ("bucket_sort", &["20000"]),
        ("bfs", &["30001"]),
        ("kmers", &["300"]),
        ("plan", &[]),
    ] {
        let program = build(&format!("../examples/{name}.rs"));
        let alone = run(Command::new(&program).args(arguments)).succeeds().out;
        assert!(alone.contains(" 1 PEs") && alone.ends_with(" correct\n"), "{alone}");
        for (pes, options) in [(2, &[][..]), (3, &[]), (11, &[]), (3, &["--check", "--reorder=1"])]
        {
            let out = run(oshrun(pes).args(options).arg(&program).args(arguments)).succeeds().out;
            assert!(out.contains(&format!(" {pes} PEs")) && out.ends_with(" correct\n"), "{out}");
        }
    }
}

#[test]
fn oshrun_works_as_a_cargo_runner() {
    let runner = format!("target.'cfg(unix)'.runner=[{:?},'-n','3']", prefix().join("bin/oshrun"));
    let outcome =
        run(cargo("run --locked --quiet --profile test --example ring --config").arg(runner));
    assert_eq!(outcome.succeeds().out, "1000 laps of 3 PEs: the token is 6000, correct\n");
}

#[test]
fn a_failure_on_one_pe_ends_the_job_with_its_message() {
    let program = build("programs/failures.rs");
    for (way, status, words) in [
        ("panic", 101, &["PE 1: panic at ", "failures.rs", "boom"][..]),
        ("thread", 101, &["PE 1: panic at ", "boom"]),
        ("caught", 101, &["PE 1: panic at ", "boom"]),
        ("unhooked", 101, &["PE 1: panic: the other PEs cannot go on"]),
        ("index", 101, &["PE 1: panic at ", "failures.rs", "index 4 is out of range for 4"]),
        ("error", 1, &["PE 1: Team::split_2d: ", "(InvalidInput)"]),
        ("leave", 1, &["PE 1 exited without finalizing"]),
        ("exit", 7, &["PE 1 ended the job with status 7"]),
    ] {
        run(oshrun(3).arg(&program).arg(way)).ends_with(status, words);
    }
    run(Command::new(&program).arg("none").env("SHMEM_SYMMETRIC_SIZE", "abc"))
        .ends_with(1, &["PE 0: farside::run: SHMEM_SYMMETRIC_SIZE", "(Setup)"]);
}

#[test]
fn the_checker_names_rust_lines_and_a_rust_cure() {
    let lines = std::fs::read_to_string(source("programs/failures.rs")).unwrap();
    let at =
        |text| format!("failures.rs:{}", 1 + lines.lines().position(|l| l.contains(text)).unwrap());
    let words = [
        "race on",
        &at("job.array"),
        "PE 1 writes it in",
        &at("put(2)"),
        &at("put(3)"),
        "Job::fence",
    ];
    run(oshrun(3).arg("--check").arg(build("programs/failures.rs")).arg("race")).explains(&words);
}

#[test]
fn rust_and_c_share_a_job_and_a_heap() {
    // With these options cargo picks the same features as for the tests, and so reuses their libraries.
    run(&mut cargo("build --locked --profile test --workspace --examples --bin farside-mixed"))
        .succeeds();
    let outcome = run(oshrun(3).arg(xtask::target().join("debug/farside-mixed")));
    assert_eq!(outcome.succeeds().out, "passed\n".repeat(3));
}

#[test]
fn rust_and_a_library_linked_to_libshmem_share_a_job() {
    let library = Program::build("programs/preloaded.c", &["-shared", "-fPIC"]);
    let mut command = oshrun(3);
    command.arg("-x").arg(format!("LD_PRELOAD={}", library.path.display()));
    let outcome = run(command.arg(build("programs/failures.rs")).arg("none")).succeeds();
    assert_eq!(outcome.out, "C counted 3 PEs\n");
}

#[test]
fn each_misuse_is_rejected_by_the_compiler() {
    let check = "check --locked -p farside-misuse --keep-going --message-format short";
    run(&mut cargo(check)).succeeds();
    let errors = run(cargo(check).args(["--features", "mistakes"])).ends_with(101, &[]).err;
    for file in ["borrows.rs", "types.rs"] {
        let text = std::fs::read_to_string(source("misuse/src/bin").join(file)).unwrap();
        let marked =
            (1..).zip(text.lines()).filter_map(|(n, l)| Some((n, l.split_once("; // ")?.1)));
        let mut unexplained: BTreeSet<_> =
            errors.lines().filter(|line| line.contains(file) && line.contains(": error")).collect();
        assert!(!unexplained.is_empty(), "{errors}");
        for (number, error) in marked {
            let is_it =
                |line: &&str| line.contains(&format!("{file}:{number}:")) && line.contains(error);
            assert!(unexplained.extract_if(.., is_it).count() > 0, "{file}:{number}\n{errors}");
        }
        assert_eq!(unexplained, BTreeSet::new());
    }
}

#[test]
fn every_row_of_the_benchmark_runs_and_moves_the_right_data() {
    let outcome = run(&mut cargo("xtask bench --rounds 1")).succeeds();
    assert!(
        outcome.out.starts_with("| Row | C, ns | C inline / floor | Rust / C | C / floor |"),
        "{}",
        outcome.out
    );
    assert_eq!(outcome.out.lines().filter(|line| line.contains("|  |")).count(), 3);
    let outcome = run(&mut cargo("xtask bench --rounds 1 --suite nonblocking")).succeeds();
    assert!(outcome.out.contains("| `reduce_1m_nb` | ") && !outcome.out.contains("|  |"));
    let outcome =
        run(&mut cargo("xtask bench --rounds 1 --suite threads --virtual-nodes 2 rate_2_private"))
            .succeeds();
    assert!(outcome.out.contains("| `rate_2_private` | "));
    let outcome = run(&mut cargo("xtask bench --suite counts --virtual-nodes 2 g")).succeeds();
    assert!(
        outcome.out.starts_with("| Row | C, messages | C, system calls |")
            && outcome.out.contains("| `g` | ")
    );
    let mut requests =
        cargo("xtask bench --rounds 1 --suite requests --virtual-nodes 2 --peer MPICH");
    let outcome =
        run(requests.args(["mpicc.mpich -Wall -Wextra -Werror", "mpiexec.hydra"])).succeeds();
    assert!(
        outcome.out.contains("In flight / one at a time")
            && outcome.out.contains("| `compare_and_swap` | ")
    );
    // Warnings are errors in these builds.
    let paired = Program::build("../benches/yardstick.c", &[]).run(1, &["--paired", "barrier"]);
    assert!(paired.succeeds().out.starts_with("barrier "));
    let rows = [
        "barrier",
        "bcast_256k",
        "reduce_256k",
        "fcollect_4k",
        "collect_256k",
        "alltoall_4k",
        "alltoall_256k",
    ];
    let collectives =
        Program::build("../benches/collectives.c", &[]).run_with("--virtual-nodes 3", 5, &rows);
    assert_eq!(collectives.succeeds().out.lines().count(), rows.len());
    Program::build("../benches/threads.c", &[]);
    Program::build("../benches/nonblocking.c", &[]);
}
