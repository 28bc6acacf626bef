//! How much memory a job takes.

use farside_tests::{Program, run};

fn memory() -> Program {
    Program::build("programs/memory.c", &[])
}

#[test]
fn pages_come_as_they_are_touched() {
    let program = memory();
    // On one node the blocks together are larger than most machines.
    for (layout, pes) in [("", 48), ("--virtual-nodes 2", 2)] {
        for case in ["untouched", "moved_over_old_data"] {
            assert_eq!(program.run_with(layout, pes, &[case]).succeeds().out, "passed\n");
        }
    }
}

#[test]
fn a_setting_commits_each_block() {
    let outcome = run(memory().on(2, &["committed"]).env("FARSIDE_COMMIT_HEAP", " On\r"));
    assert_eq!(outcome.succeeds().out, "passed\n");
}

#[test]
fn used_pages_become_huge_where_committed_ones_would() {
    let program = memory();
    let committed =
        run(program.on(1, &["huge_pages"]).env("FARSIDE_COMMIT_HEAP", "on")).succeeds().out;
    assert_eq!(
        run(program.on(1, &["huge_pages"]).env("HUGE_KIB", &committed)).succeeds().out,
        committed
    );
}

#[test]
fn memory_in_flight_is_bounded_at_every_size() {
    assert_eq!(memory().run_with("--virtual-nodes 2", 2, &["flood"]).succeeds().out, "passed\n");
}
