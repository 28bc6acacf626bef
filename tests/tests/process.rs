//! The process belongs to the program: its descriptors, its threads and its sanitizer.

use farside_tests::{Outcome, Program, run, shell};

const LAYOUTS: [&str; 2] = ["", "--virtual-nodes 3"];

fn process() -> Program {
    Program::build("programs/process.c", &[])
}

#[test]
fn closed_standard_streams_stay_closed() {
    let program = process();
    for layout in LAYOUTS {
        assert_eq!(program.run_with(layout, 3, &["closed_streams"]).succeeds().out, "passed\n");
    }
}

#[test]
fn a_file_that_takes_over_the_librarys_descriptors_is_left_alone() {
    let program = process();
    let own_file = || std::fs::metadata(program.directory.path().join("own")).unwrap().len();
    assert_eq!(program.run(3, &["closes_all"]).succeeds().out, "passed\n");
    assert_eq!(own_file(), 0);
    let outcome = program.run_with("--virtual-nodes 3", 3, &["closes_all"]);
    outcome.ends_with(1, &["the program has closed the library's file descriptors"]);
    assert_eq!(own_file(), 0);
    for layout in LAYOUTS {
        let outcome = program.run_with(layout, 3, &["closes_all_after_finalize"]).succeeds();
        assert_eq!((&*outcome.out, &*outcome.err), ("passed\n", ""));
    }
}

#[test]
fn children_inherit_no_descriptor() {
    let program = process();
    for layout in LAYOUTS {
        assert_eq!(program.run_with(layout, 3, &["children"]).succeeds().out, "passed\n");
    }
}

#[test]
fn the_soft_limit_on_descriptors_is_raised_and_the_hard_one_is_named() {
    let program = process();
    let with = |limit| -> Outcome {
        let script = format!(
            r#"oshrun -n 3 --virtual-nodes 3 sh -c 'ulimit {limit} 40; exec "$0" many_sockets' "$0""#
        );
        run(shell(&script).arg(&program.path))
    };
    assert_eq!(with("-Sn").succeeds().out, "passed\n");
    with("-n").ends_with(1, &["more than the 40 open files", "ulimit -Hn"]);
}

#[test]
fn threads_lose_no_write_and_no_sleep_during_init() {
    let program = process();
    for layout in LAYOUTS {
        assert_eq!(
            program.run_with(layout, 3, &["threads_during_init"]).succeeds().out,
            "passed\n"
        );
    }
    let linked = Program::build("programs/process.c", &["-static"]);
    assert_eq!(linked.run(2, &["threads_during_init"]).succeeds().out, "passed\n");
}

#[test]
fn sanitizers_find_nothing_to_object_to() {
    for (compiler, sanitizer) in
        ["gcc", "clang"].into_iter().flat_map(|c| ["address", "thread"].map(|s| (c, s)))
    {
        for file in ["conformance/locks.c", "programs/threaded.c"] {
            let program =
                Program::build_with(compiler, file, &[&format!("-fsanitize={sanitizer}")]);
            for layout in LAYOUTS {
                let outcome = program.run_with(layout, 3, &[]).succeeds();
                assert_eq!((&*outcome.out, &*outcome.err), ("passed\n", ""));
            }
        }
    }
}

#[test]
fn thread_sanitizer_still_finds_the_programs_own_race() {
    let program = Program::build("programs/threaded.c", &["-fsanitize=thread"]);
    program.run_with("--virtual-nodes 2", 2, &["race"]).ends_with(66, &["data race", "in work"]);
}

#[test]
fn static_data_of_different_executables_is_refused_and_the_heap_works() {
    let [one, other] = ["-DPADDING=1", "-DPADDING=2"]
        .map(|flag| Program::build("programs/two_programs.c", &[flag]));
    for layout in ["", "--virtual-nodes 2"] {
        let script = format!(r#"oshrun {layout} -n 1 "$0" : -n 1 "$1""#);
        let outcome = run(shell(&script).arg(&one.path).arg(&other.path));
        let outcome =
            outcome.ends_with(1, &["shmem_long_p: dest", "the PEs run different executables"]);
        assert_eq!(outcome.out, "the heap works\n".repeat(2));
    }
}
