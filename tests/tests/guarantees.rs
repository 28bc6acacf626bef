//! What Farside promises beyond the standard: barriers that complete shared contexts, collectives on
//! overlapping arrays, and threads with the smallest stack.

use farside_tests::{Program, source};

fn passes(program: &Program, jobs: &[(&str, usize)]) {
    for &(options, pes) in jobs {
        assert_eq!(program.run_with(options, pes, &[]).succeeds().out, "passed\n");
    }
}

#[test]
fn every_barrier_completes_the_shared_contexts() {
    let program = Program::build("programs/shared_contexts.c", &[]);
    passes(&program, &[("", 2), ("--virtual-nodes 2", 3)]);
    program.run_with("--trace trace --virtual-nodes 2", 2, &["all"]).succeeds();
    for options in ["--check", "--check --virtual-nodes 2"] {
        program.run_with(options, 2, &["all"]).explains(&["Farside's barrier completes shared"]);
    }
}

#[test]
fn collectives_on_overlapping_arrays_are_right_or_refused() {
    let program = Program::build("programs/overlaps.c", &[]);
    passes(&program, &[("", 1), ("", 3), ("--check", 3), ("--virtual-nodes 2", 4)]);
    program
        .run(3, &["one_pe"])
        .ends_with(1, &["shmem_long_alltoall: dest overlaps source on some PEs"]);
    program.run(3, &["active_set"]).ends_with(1, &["shmem_fcollect64: dest overlaps source"]);
}

fn on_small_stack(file: &str, flags: &[&str]) -> Program {
    let shim = source("programs/small_stack.c");
    Program::build(file, &[&["-g", shim.to_str().unwrap(), "-Wl,--wrap=main"], flags].concat())
}

#[test]
fn a_thread_with_the_smallest_stack_can_make_every_kind_of_call() {
    passes(
        &on_small_stack("programs/each_kind.c", &[]),
        &[
            ("", 3),
            ("--virtual-nodes 2", 3),
            ("--check", 2),
            ("--reorder=1 --trace trace --virtual-nodes 2", 2),
        ],
    );
    on_small_stack("programs/mistakes.c", &[])
        .run_with("--virtual-nodes 3", 3, &["stack"])
        .ends_with(1, &["PE 2: shmem_long_p: dest 0x", "is on the stack"]);
}

#[test]
fn the_checker_finds_lines_from_the_smallest_stack() {
    for flags in [&[][..], &["-static"]] {
        let program = on_small_stack("programs/bugs.c", flags);
        let check = |name| program.run_with("--check", 3, &[name]);
        check("no_fence").explains(&["PE 0 writes it in shmem_long_put at", "bugs.c:"]);
        check("missing_signal").explains(&["deadlock", "shmem_long_wait_until at", "bugs.c:"]);
    }
}
