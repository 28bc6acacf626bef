//! Correct programs that end without finalize, from a signal handler, or with their threads.

use farside_tests::{Program, is_on_libfabric, on_cluster, run};

/// One node, and every PE a node.
const LAYOUTS: [&str; 2] = ["", "--virtual-nodes 3"];

fn exits() -> Program {
    Program::build("programs/exits.c", &[])
}

#[test]
fn a_job_on_many_nodes_ends_cleanly_with_finalize_and_without() {
    let program = exits();
    // A job starts ten times more slowly on libfabric.
    let repeats = if is_on_libfabric() { 2 } else { 10 };
    for case in ["broadcast_then_finalize", "all_return"].repeat(repeats) {
        let outcome = program.run_with("--virtual-nodes 16", 16, &[case]).succeeds();
        assert_eq!((&*outcome.out, &*outcome.err), ("passed\n", ""));
    }
}

#[test]
fn pes_may_return_from_main_while_one_works_on_under_each_launcher() {
    let program = exits();
    let launchers = [
        "oshrun",
        "oshrun --virtual-nodes 2",
        "oshrun --host a,b,c",
        "mpiexec.hydra -launcher fork",
        "orterun --oversubscribe",
        "env FARSIDE_VIRTUAL_NODES=4 orterun --oversubscribe",
    ];
    std::thread::scope(|scope| {
        for launcher in launchers {
            let settings =
                if launcher.contains("--host") { "" } else { "unset UCX_TLS UCX_NET_DEVICES;" };
            let mut command =
                on_cluster(&format!(r#"{settings} {launcher} -n 4 "$0" one_works_on"#), &program);
            scope.spawn(move || {
                let outcome = run(&mut command).succeeds();
                assert_eq!(
                    outcome.sorted_lines(),
                    ["PE 1 left", "PE 2 left", "PE 3 left", "passed"]
                );
            });
        }
    });
}

#[test]
fn pes_that_have_exited_are_not_taken_for_silent() {
    let outcome = exits().run_with("--network-timeout 2 --virtual-nodes 4", 12, &["one_works_on"]);
    assert!(outcome.succeeds().out.contains("passed"));
}

#[test]
fn pes_that_poll_for_each_other_go_on_after_one_has_exited() {
    assert_eq!(
        exits().run_with("--virtual-nodes 2", 5, &["token_ring"]).succeeds().out,
        "passed\n"
    );
}

#[test]
fn a_thread_that_is_reading_a_stream_does_not_hold_the_end_up() {
    let program = exits();
    for layout in LAYOUTS {
        for (case, status) in [("reader_at_return", 0), ("reader_at_global_exit", 4)] {
            assert_eq!(
                program.run_with(layout, 3, &[case]).ends_with(status, &[]).sorted_lines(),
                ["x"; 3]
            );
        }
    }
}

#[test]
fn a_plugin_may_communicate_in_its_destructor() {
    let plugin = Program::build("programs/destructor.c", &["-shared", "-fPIC"]);
    let mut command = farside_tests::oshrun(3);
    command.args([
        "--virtual-nodes",
        "3",
        "python3",
        "-c",
        "import ctypes, sys; ctypes.CDLL(sys.argv[1]).join()",
    ]);
    assert_eq!(run(command.arg(&plugin.path)).succeeds().out, "passed\n");
}

#[test]
fn an_exit_handler_that_is_older_than_init_may_still_communicate() {
    let program = exits();
    for layout in LAYOUTS {
        assert_eq!(program.run_with(layout, 3, &["early_handler"]).succeeds().out, "passed\n");
    }
}

#[test]
fn a_pe_of_another_node_that_has_exited_and_is_needed_ends_the_job() {
    let (program, cause) = (Program::build("programs/endings.c", &[]), "exited without finalizing");
    for (nodes, others) in
        [(4, "barrier"), (2, "barrier"), (4, "wait"), (2, "test"), (4, "lock"), (4, "finalize")]
    {
        let outcome = program.run_with(&format!("--virtual-nodes {nodes}"), 4, &["exit_0", others]);
        outcome.ends_with(1, &["PE 3 ", cause]);
    }
    let program = exits();
    for case in ["needed_in_barrier", "needed_in_active_set"] {
        program.run_with("--virtual-nodes 7", 7, &[case]).ends_with(1, &["PE 6 ", cause]);
    }
}

#[test]
fn a_pe_that_fails_does_not_wait_in_its_exit_handlers() {
    let program = exits();
    for layout in LAYOUTS {
        program
            .run_with(layout, 3, &["one_fails"])
            .ends_with(3, &["PE 2: shmem_free: the program has failed"]);
    }
}

#[test]
fn a_signal_handler_may_exit_in_the_middle_of_a_call() {
    let program = exits();
    std::thread::scope(|scope| {
        for layout in LAYOUTS {
            // libfabric does not report a PE that could not stay, so its peers wait out the timeout.
            let (program, layout) = (&program, format!("--network-timeout 5 {layout}"));
            scope.spawn(move || {
                let layout = layout.as_str();
                for case in ["signal_in_atomics", "signal_then_clean_up"].repeat(3) {
                    assert_eq!(
                        program.run_with(layout, 3, &[case]).succeeds().out,
                        "left\n".repeat(3)
                    );
                }
                assert_eq!(
                    program.run_with(layout, 3, &["signal_in_malloc"]).succeeds().out,
                    "left\n"
                );
                // Whether this barrier can end depends on where the signals have landed. The job ends in any case.
                let outcome = program.run_with(layout, 3, &["signal_then_barrier"]);
                assert!(
                    matches!(outcome.status, Some(0 | 1)) && outcome.out == "left\n".repeat(3),
                    "{outcome:?}"
                );
            });
        }
    });
}

#[test]
fn the_process_ends_with_the_programs_last_thread() {
    let program = exits();
    for case in ["thread_finalizes", "thread_returns"] {
        for layout in LAYOUTS {
            assert_eq!(program.run_with(layout, 3, &[case]).succeeds().out, "passed\n");
        }
        let script = format!(r#"orterun --oversubscribe -n 2 "$0" {case}"#);
        assert_eq!(run(&mut on_cluster(&script, &program)).succeeds().out, "passed\n");
    }
}

#[test]
fn a_thread_may_be_cancelled_inside_the_library() {
    let program = exits();
    for layout in LAYOUTS {
        assert_eq!(program.run_with(layout, 3, &["cancelled"]).succeeds().out, "passed\n");
    }
}

#[test]
fn global_exit_flushes_the_standard_streams_of_cxx() {
    for (flags, layouts) in
        [(&[][..], &LAYOUTS[..]), (&["-static-libstdc++"], &[""]), (&["-static"], &[""])]
    {
        let program = Program::build("programs/streams.cpp", flags);
        for layout in layouts {
            let outcome = program.run_with(layout, 3, &[]).succeeds();
            assert_eq!(outcome.sorted_lines(), [["cout"; 3], ["wcout"; 3]].concat());
            assert_eq!(outcome.err, "clog\n".repeat(3));
        }
    }
}

#[test]
fn an_uncaught_python_exception_ends_the_job_and_a_caught_one_does_not() {
    // Like shmem4py, it finalizes as the interpreter ends, before the process has an exit status.
    const SCRIPT: &str = r#"
import atexit, ctypes, sys, time
shmem = ctypes.CDLL(sys.argv[1])
shmem.shmem_init()
(atexit.register if sys.argv[2] == "uncaught, with atexit" else ctypes.pythonapi.Py_AtExit)(shmem.shmem_finalize)
def as_a_test_runner():
    try:
        raise ValueError("expected")
    except ValueError:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
if shmem.shmem_my_pe() == 0:
    time.sleep(2 if sys.argv[2] == "caught" else 600)
elif sys.argv[2] == "caught":
    as_a_test_runner()
else:
    raise ValueError("the cause")
"#;
    let library = farside_tests::prefix().join("lib/libshmem.so");
    for nodes in ["1", "2"] {
        let with = |case| {
            let mut command = farside_tests::oshrun(2);
            run(command
                .args(["--virtual-nodes", nodes, "python3", "-c", SCRIPT])
                .arg(&library)
                .arg(case))
        };
        for case in ["uncaught", "uncaught, with atexit"] {
            with(case).explains(&["Traceback", "ValueError: the cause", "the program has failed"]);
        }
        with("caught").succeeds();
    }
}
