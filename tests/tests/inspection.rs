//! `--check` and `--reorder` on programs with bugs. `conformance.rs` runs them on correct ones.

use farside_tests::{Outcome, Program, lines_of, oshrun, prefix, run, shell, source};

/// The cases of `bugs.c`, and parts of what the checker says, in order. `[tag]` stands for a line.
#[rustfmt::skip]
const BUGS: &[(&str, &[&str])] = &[
    ("no_fence", &["race on `data` on PE 1", "PE 0 writes it in shmem_long_put at", "[put]", "PE 1 reads it in shmem_long_get at", "[get]", "PE 0 calls shmem_fence"]),
    ("no_fence_between_words", &["race on bytes 0 to 7 of `data`", "PE 0 calls shmem_fence"]),
    ("signal_overtakes", &["race on `data`", "[put]", "PE 0 calls shmem_fence"]),
    ("wrong_signal", &["race on `data`", "PE 0 writes it in shmem_long_put_signal"]),
    ("third_pe", &["race on `data` on PE 2", "PE 0 calls shmem_quiet before it tells PE 1"]),
    ("wrong_pe_quiet", &["race on `data` on PE 2", "PE 0 calls shmem_quiet"]),
    ("unrelated_pe_quiet", &["race on `data` on PE 1", "PE 0 calls shmem_fence"]),
    ("wrong_context", &["race", "PE 0 calls shmem_ctx_quiet on that context"]),
    ("sync_is_no_barrier", &["race", "PE 0 calls shmem_quiet before it tells PE 1"]),
    ("get_after_fence", &["race", "a fence orders only puts and atomics. Cure: call shmem_quiet"]),
    ("two_puts", &["race", "call shmem_fence between them"]),
    ("source_reused", &["race: the source buffer of shmem_long_put_nbi", "was changed", "shmem_local_complete"]),
    ("early_read", &["race: the destination buffer of shmem_long_get_nbi", "was changed"]),
    ("plan_without_fence", &["race", "shmemx_plan_putmem at", "[step]", "a fence step"]),
    ("barrier_for_a_context", &["race on `data` on PE 1", "Farside's barrier completes shared contexts, but the standard", "PE 0 calls shmem_ctx_quiet on that context before the barrier"]),
    ("barrier_for_a_buffer", &["the source buffer of shmem_ctx_long_put_nbi", "Farside's barrier completes shared contexts", "a quiet"]),
    ("barrier_for_a_private_context", &["race on `data` on PE 1", "PE 1 has heard from PE 0", "shmem_ctx_quiet on that context"]),
    ("source_freed", &["the source buffer of shmem_long_put_nbi", "was freed"]),
    ("get_then_put", &["race on `sums` on PE 0", "[fill]", "call shmem_quiet between them"]),
    ("unlocked_update", &["race on bytes 16 to 23 of `data` on PE 0", "a lock"]),
    ("put_against_atomic", &["race on `flag` on PE 2", "atomically in shmem_long_atomic_inc"]),
    ("put_against_reduction", &["race on `data` on PE 1", "PE 1 reads it in shmem_long_sum_reduce"]),
    ("past_the_block", &["PE 1: shmem_long_p at", "[overrun]", "past the end of the block from shmem_malloc at", "[block]", "8 bytes at offset 64"]),
    ("past_the_variable", &["[row]", "source runs past the end of `data`"]),
    ("past_the_source", &["source runs past the end of the block", "but it has 56"]),
    ("past_the_dest_of_a_fetch", &["shmem_long_atomic_fetch_nbi", "past the end of the block"]),
    ("past_the_dest_of_a_collective", &["shmem_long_fcollect", "dest runs past the end", "24 bytes"]),
    ("after_free", &["PE 2: shmem_long_g", "use after free", "[stale]", "freed by shmem_free at", "[free]"]),
    ("after_realloc", &["use after free", "freed by shmem_realloc"]),
    ("freed_twice", &["shmem_free at", "use after free"]),
    ("plan_after_free", &["shmemx_plan_putmem at", "use after free"]),
    ("signal_in_payload", &["the signal overlaps its payload, `data`"]),
    ("other_kind", &["different collective calls", "is in shmem_barrier_all at", "[even]"]),
    ("other_root", &["different collective calls", "PE 2 is in", "from root 2"]),
    ("other_count", &["different collective calls", "PE 2 is in", "a reduction of 16 bytes"]),
    ("other_size", &["shmem_malloc at", "asked for 8 bytes"]),
    ("other_type", &["different collective calls", "PE 2 is in shmem_double_sum_reduce"]),
    ("other_operator", &["different collective calls", "PE 2 is in shmem_long_max_to_all"]),
    ("other_nonblocking_type", &["different collective calls", "PE 2 is in shmemx_double_sum_reduce_nb"]),
    ("foreign_unlock", &["PE 1: shmem_clear_lock", "does not hold the lock in `lock`"]),
    ("leaked_request", &["PE 1: ", "the request of shmem_team_sync_nb at", "[start]", "is leaked"]),
    ("stale_context", &["[handle]", "was destroyed"]),
    ("funneled", &["[wait]", "the thread level is SHMEM_THREAD_FUNNELED"]),
    ("serialized", &["the thread level is SHMEM_THREAD_SERIALIZED, but another thread is in"]),
    ("missing_signal", &["deadlock", "each of PE 0, PE 2 waits in shmem_finalize", "PE 1 waits in", "[wait]", "for `flag` to be == 7, and sees 6"]),
    ("missing_signal_in_a_thread", &["deadlock", "each of PE 0 to PE 2 waits in shmem_long_wait_until"]),
    ("crossed_locks", &["deadlock", "PE 0 waits", "for the lock in `lock`, holding `other_lock`", "PE 1 waits", "holding `lock`"]),
    ("blocking_against_nonblocking", &["deadlock", "for shmem_team_sync_nb", "PE 2 waits in shmem_sync_all"]),
];

/// The first cases check their data, and so fail on the weakest network.
const ORDERING_BUGS: usize = 15;

fn bugs(flags: &[&str]) -> Program {
    Program::build("programs/bugs.c", &[&["-g"], flags].concat())
}

fn is_explained(program: &Program, (name, words): (&str, &[&str])) {
    program.run_with("--check", 3, &[name]).explains(&lines_of("programs/bugs.c", words));
}

#[test]
fn each_bug_is_explained_and_its_cure_passes() {
    let program = bugs(&[]);
    for &bug in BUGS {
        is_explained(&program, bug);
        program.run_with("--check", 3, &[bug.0, "cured"]).succeeds();
    }
}

#[test]
fn the_races_are_found_between_nodes_too() {
    let program = bugs(&[]);
    for (name, words) in BUGS.iter().filter(|(_, words)| words[0].starts_with("race")) {
        let run = |arguments: &[&str]| program.run_with("--check --virtual-nodes 3", 3, arguments);
        // A record may reach its node after the access that it races with, and the advice is then more general.
        run(&[name]).explains(&words[..1]);
        run(&[name, "cured"]).succeeds();
    }
}

#[test]
fn a_report_admits_that_it_cannot_see_a_poll() {
    let doubt = "this report may be false";
    bugs(&[]).run_with("--check", 3, &["unlocked_update"]).explains(&[doubt, "oshcc --check"]);
    let report =
        bugs(&["--check"]).run_with("--check", 3, &["unlocked_update"]).explains(&["race"]);
    assert!(!report.err.contains(doubt));
}

#[test]
fn lines_are_found_however_the_program_is_linked() {
    // With the last two, the functions that call the library end in tail calls.
    let tail_calls = ["-O2", "-fno-inline", "-fno-plt"];
    for flags in [&["--inline"], &["-static"], &tail_calls[..2], &tail_calls] {
        is_explained(&bugs(flags), BUGS[0]);
    }
    let plain = Program::build("programs/bugs.c", &["-O0"]);
    plain
        .run_with("--check", 3, &["no_fence"])
        .explains(&["shmem_long_put at put() (build with -g"]);
}

#[test]
fn each_ordering_bug_fails_when_reordered_and_its_cure_passes() {
    let program = bugs(&[]);
    for (seed, (name, _)) in BUGS[..ORDERING_BUGS].iter().enumerate() {
        let options = format!("--reorder={seed}");
        program.run_with(&options, 3, &[name]).ends_with(9, &["got[0] == round"]);
        program.run_with(&options, 3, &[name, "cured"]).succeeds();
    }
    program.run_with("--reorder=1 --virtual-nodes 3", 3, &["no_fence"]).ends_with(9, &[]);
}

#[test]
fn reordering_says_once_that_it_holds_a_context_across_a_barrier() {
    let program = bugs(&[]);
    let notes = |outcome: Outcome| outcome.err.matches("the standard does not promise").count();
    for options in ["--reorder=1", "--reorder=1 --virtual-nodes 3"] {
        let words = ["PE 0 enters shmem_barrier", "call shmem_ctx_quiet on that context"];
        let run = |arguments| program.run_with(options, 3, arguments);
        assert_eq!(notes(run(&["barrier_for_a_context"]).ends_with(9, &words)), 1);
        assert_eq!(notes(run(&["barrier_for_a_context", "cured"]).succeeds()), 0);
        assert_eq!(notes(run(&["barrier_for_a_private_context"]).succeeds()), 0);
    }
}

/// The cases of `cures.c`, and whether a fence is enough.
const CURES: &[(&str, bool)] = &[
    ("signal_to_the_target", true),
    ("put_then_atomic", true),
    ("told_by_a_third_pe", false),
    ("told_on_another_context", false),
    ("flag_at_the_origin", false),
    ("told_by_a_sync", false),
    ("told_by_a_sync_after_shmem_ptr", false),
    ("third_pe_after_shmem_ptr", false),
    ("own_memory_read_by_a_peer", false),
    ("own_memory_filled_by_a_get", false),
    ("own_memory_filled_by_a_collective", false),
    ("two_gets_into_one_buffer", false),
    ("get_then_signal", false),
];

#[test]
fn a_fence_is_advised_and_accepted_only_where_it_cures_the_race() {
    let program = Program::build("programs/cures.c", &["-g"]);
    for &(name, is_fence_enough) in CURES {
        let with = |cure| program.run_with("--check", 3, &[name, cure]);
        let advice = if is_fence_enough { "fence" } else { "quiet" };
        for cure in ["nothing", "fence"].into_iter().filter(|&cure| cure != advice) {
            let report = with(cure).ends_with(1, &["race on"]).err;
            let routine = report.split_once("Cure: ").unwrap().1.split_once("shmem_").unwrap().1;
            assert!(routine.trim_start_matches("ctx_").starts_with(advice), "{name}: {report}");
        }
        with(advice).succeeds();
    }
    // Here the advice is a quiet, which is more than is needed.
    program.run_with("--check", 3, &["signal_to_itself", "fence"]).succeeds();
}

#[test]
fn unusual_but_correct_programs_pass() {
    let mut program = bugs(&[]);
    for name in [
        "flag_through_a_pointer",
        "wait_for_the_data",
        "late_pointer",
        "wait_for_the_payload",
        "polling_without_blocking",
    ] {
        program.run_with("--check --reorder=1", 3, &[name]).succeeds();
    }
    program.run_with("--check -x SHMEM_SYMMETRIC_SIZE=4M", 3, &["full_heap"]).succeeds();
    // Its threads then have names like the library's.
    let renamed = program.path.with_file_name("farside-demo");
    std::fs::rename(std::mem::replace(&mut program.path, renamed), &program.path).unwrap();
    program.run_with("--check", 3, &["slow_thread"]).succeeds();

    Program::build("programs/slow_peer.c", &[])
        .run_with("--check --reorder=1 --virtual-nodes 2", 2, &[])
        .succeeds();
}

#[test]
fn the_suite_fails_without_the_ordering_inside_put_with_signal() {
    let litmus = Program::build("conformance/litmus.c", &[]);
    let unordered = Program::build("programs/unordered_signal.c", &["-shared", "-fPIC"]);
    let options = format!("--reorder=1 -x LD_PRELOAD={}", unordered.path.display());
    litmus.run_with(&options, 2, &[]).ends_with(9, &["in signal_brings_payload"]);
}

#[test]
fn python_gets_its_own_lines() {
    let script = "import ctypes, sys\n\
                  lib = ctypes.CDLL(sys.argv[1])\n\
                  lib.shmem_init()\n\
                  lib.shmem_malloc.restype = ctypes.c_void_p\n\
                  block = lib.shmem_malloc(ctypes.c_size_t(8))\n\
                  lib.shmem_int_p(ctypes.c_void_p(block + 8), 1, 0)\n";
    run(oshrun(2).args(["--check", "python3", "-c", script]).arg(prefix().join("lib/libshmem.so")))
        .explains(&["shmem_int_p at <string>:6", "past the end", "shmem_malloc at <string>:5"]);
}

#[test]
fn the_variables_work_as_people_type_them() {
    let program = bugs(&[]);
    let with = |name, value| run(program.on(3, &["past_the_block"]).env(name, value));
    with("FARSIDE_CHECK", " Yes\r").explains(&["past the end"]);
    with("FARSIDE_CHECK", "OFF").succeeds();
    with("FARSIDE_CHECK", "maybe").explains(&["FARSIDE_CHECK=\"maybe\" is not on or off"]);
    with("FARSIDE_REORDER", " 12\r").ends_with(0, &["seed 12; --reorder=12 repeats"]);
    with("FARSIDE_REORDER", "Random").ends_with(0, &["reordering with seed"]);
    with("FARSIDE_REORDER", "-1").explains(&["FARSIDE_REORDER=\"-1\" is not"]);
    program.run_with("--reorder=x", 3, &[]).ends_with(2, &["--reorder"]);

    let unequal = r#"[ "$PMI_RANK" = 1 ] && export FARSIDE_CHECK=1; exec "$0" no_fence"#;
    run(oshrun(3).args(["sh", "-c", unequal]).arg(&program.path)).explains(&["FARSIDE_CHECK"]);
}

/// Which PE meets the bug first, in which bytes, and the random seed, differ from run to run.
fn without_chance(line: &str) -> String {
    let is_chance = |before: &str, word: &str| {
        ["PE", "bytes", "to", "seed"].contains(&before) || word.starts_with("--reorder=")
    };
    let words: Vec<_> = ["", ""].into_iter().chain(line.split(' ')).collect();
    words.windows(2).filter(|pair| !is_chance(pair[0], pair[1])).map(|pair| pair[1]).collect()
}

#[test]
fn the_walk_through_in_the_manual_is_true() {
    let read = |path| std::fs::read_to_string(source(path)).unwrap();
    let (page, example) = (read("../docs/debugging.md"), read("../examples/missing_fence.c"));
    let blocks = |kind| page.split(kind).skip(1).map(|rest| rest.split_once("```").unwrap().0);
    assert!(blocks("```c\n").flat_map(str::lines).all(|line| example.contains(line)));

    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("examples")).unwrap();
    std::fs::write(directory.path().join("examples/missing_fence.c"), &example).unwrap();
    let steps: Vec<_> =
        blocks("```console\n").flat_map(|block| block.split("$ ").skip(1)).collect();
    assert_eq!(steps.len(), 6);
    for (command, shown) in steps.iter().map(|step| step.split_once('\n').unwrap()) {
        let outcome = run(shell(&format!("{command} 2>&1")).current_dir(directory.path()));
        let status =
            shown.trim_end().rsplit_once("with status ").map_or(0, |(_, n)| n.parse().unwrap());
        let outcome = outcome.ends_with(status, &[]);
        let lines = |text: &str| {
            text.lines().map(without_chance).collect::<std::collections::BTreeSet<_>>()
        };
        assert_eq!(lines(&outcome.out), lines(shown), "{command}");
    }
}
