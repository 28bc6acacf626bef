//! Mailboxes in C, beyond their conformance program.

use farside_tests::{Program, lines_of};

#[test]
fn items_are_forwarded_in_a_large_job() {
    let outcome = Program::build("conformance/mailboxes.c", &[]).run(67, &[]);
    assert_eq!(outcome.succeeds().out, "passed\n");
}

#[test]
fn each_mistake_is_explained() {
    const FILE: &str = "programs/mailbox_mistakes.c";
    let program = Program::build(FILE, &["--check"]);
    for (options, mistake, words) in [
        ("", "pe", &["shmemx_mailbox_send", "pe 2 is out of range"][..]),
        ("", "null", &["item is null"]),
        ("", "nested", &["shmemx_mailbox_drain", "handler may send, but must not"]),
        ("", "thread", &["belongs to another thread"]),
        ("", "destroyed", &["was destroyed, or never created"]),
        ("--check", "unfenced", &["race on `parcel` on PE 1", "[put]", "[read]", "shmem_quiet"]),
        (
            "--check",
            "barrier",
            &[
                "deadlock",
                "PE 0 waits in shmemx_mailbox_send",
                "for rank 1",
                "PE 1 waits in shmem_barrier_all",
            ],
        ),
    ] {
        program.run_with(options, 2, &[mistake]).explains(&lines_of(FILE, words));
    }
    for options in ["", "--virtual-nodes 2"] {
        let outcome = program.run_with(options, 2, &["undrained"]);
        outcome.ends_with(0, &["PE 0: shmem_finalize: a mailbox still has items"]);
    }
    assert_eq!(program.run_with("--check --reorder=1", 2, &["none"]).succeeds().out, "passed\n");
}

#[test]
fn the_example_is_right_and_shows_in_a_trace() {
    let program = Program::build("../examples/histogram.c", &["-g"]);
    let directory = program.directory.path().join("trace");
    for (options, pes) in
        [("", 1), ("--check", 3), (&format!("--trace {}", directory.display()), 2)]
    {
        assert!(
            program.run_with(options, pes, &["100000"]).succeeds().out.ends_with(", correct\n")
        );
    }
    let report = std::fs::read_to_string(directory.join("report.html")).unwrap();
    assert!(report.contains("shmemx_mailbox_send") && report.contains("shmemx_mailbox_drain"));
}
