//! Jobs on several nodes: launchers, faults and limits. `conformance.rs` checks their results.

use farside_tests::{Program, Running, is_on_libfabric, on_cluster, run, shell, tool};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::process::Command;

fn on_nodes(program: &Program, pes: usize, nodes: &str, arguments: &[&str]) -> Command {
    let mut command = program.on(pes, arguments);
    command.env("FARSIDE_VIRTUAL_NODES", nodes);
    command
}

#[test]
fn the_rules_of_the_network_hold() {
    let program = Program::build("conformance/network.c", &[]);
    for (pes, nodes) in [(3, "3"), (4, "2")] {
        assert_eq!(run(&mut on_nodes(&program, pes, nodes, &[])).succeeds().out, "passed\n");
    }
    assert_eq!(
        program.run_with("--reorder=1 --virtual-nodes 3", 3, &[]).succeeds().out,
        "passed\n"
    );
}

#[test]
fn private_contexts_make_progress_outside_the_library() {
    let program = Program::build("programs/private_contexts.c", &["-pthread"]);
    for (pes, nodes) in [(2, "2"), (5, "4")] {
        assert_eq!(run(&mut on_nodes(&program, pes, nodes, &[])).succeeds().out, "passed\n");
    }
}

#[test]
fn tcp_segments_are_large_unless_the_user_sets_them() {
    let program = Program::build("conformance/locks.c", &[]);
    let mut command = on_nodes(&program, 2, "2", &[]);
    command.env("FARSIDE_TRANSPORT", "ucx").env_remove("LD_LIBRARY_PATH");
    let is_changed = |command: &mut Command| {
        let out = run(command.env("UCX_LOG_LEVEL", "debug")).succeeds().out;
        out.lines().any(|line| line.contains("apply") && line.contains("TX_SEG_SIZE=64k"))
    };
    assert!(is_changed(&mut command));
    assert!(!is_changed(command.env("UCX_TCP_RX_SEG_SIZE", "16k")));
}

#[test]
fn the_halo_example_runs_on_three_hosts_and_a_cut_link_ends_it() {
    let program = Program::build("../examples/halo.c", &[]);
    std::fs::write(program.directory.path().join("hosts"), "a slots=2\r\n\r\nb\r\nc # last\r\n")
        .unwrap();
    let outcome = run(&mut on_cluster(r#"oshrun --hostfile hosts -n 5 "$0" 100 300"#, &program));
    assert!(outcome.succeeds().out.ends_with(", correct\n"));

    // Start-up uses the data interface too, but for far fewer than 1000 packets.
    let script = r#"oshrun --host a,b,c -n 3 --network-timeout 2 "$0" 100 2000000000 & job=$!
        until [ $(ip netns exec b cat /sys/class/net/data/statistics/rx_packets) -gt 1000 ]; do sleep 0.1; done
        ip link set b-data down; wait $job; status=$?
        while pgrep -x program > /dev/null; do sleep 0.1; done; exit $status"#;
    let outcome = run(&mut on_cluster(script, &program));
    assert!(outcome.status.is_some_and(|status| status != 0), "{outcome:?}");
    assert!(outcome.err.contains(": network: ") && outcome.err.contains("PE 1"), "{outcome:?}");
}

#[test]
fn mpi_shares_a_program_in_any_order_under_each_launcher() {
    for (compiler, launchers) in [
        ("mpicc.mpich", ["oshrun", "oshrun --host a,b"]),
        (
            "mpicc.openmpi",
            ["orterun --oversubscribe", "env FARSIDE_VIRTUAL_NODES=2 orterun --oversubscribe"],
        ),
    ] {
        let program = Program::build_with(compiler, "programs/hybrid.c", &[]);
        for (launcher, order) in launchers.iter().flat_map(|l| ["MSms", "SMsm"].map(|o| (l, o))) {
            let settings =
                if launcher.contains("--host") { "" } else { "unset UCX_TLS UCX_NET_DEVICES;" };
            let script = format!(r#"{settings} {launcher} -n 3 "$0" {order}"#);
            assert_eq!(run(&mut on_cluster(&script, &program)).succeeds().out, "passed\n");
        }
    }
}

#[test]
fn a_pe_that_is_gone_or_silent_ends_the_job_and_is_named() {
    let program = Program::build("programs/endings.c", &[]);
    for (pes, nodes, others) in
        [(3, "3", "barrier"), (3, "3", "wait"), (3, "3", "compute"), (4, "2", "compute")]
    {
        let (mut command, last) = (on_nodes(&program, pes, nodes, &["vanish", others]), pes - 1);
        if is_on_libfabric() {
            // It may not report the loss, and then the timeout finds it.
            let err = run(command.env("FARSIDE_NETWORK_TIMEOUT", "2")).ends_with(1, &[]).err;
            let causes = [
                format!("network: lost PE {last}"),
                format!("network: PE {last} has not answered"),
            ];
            assert!(causes.iter().any(|cause| err.contains(cause)), "{err}");
        } else {
            run(&mut command).ends_with(1, &[&format!(": network: lost PE {last}")]);
        }
    }

    let mut job = Running::start(
        on_nodes(&program, 2, "2", &["compute", "compute"])
            .env("FARSIDE_NETWORK_TIMEOUT", " 1.5 s"),
    );
    let pid = job.until("\n", 2).lines().next().unwrap()["pid ".len()..].parse().unwrap();
    kill(Pid::from_raw(pid), Signal::SIGSTOP).unwrap();
    job.finish().ends_with(1, &[": network: PE ", " has not answered for 1.5s"]);
}

#[test]
fn a_stopped_pe_that_only_its_own_node_talks_to_is_named() {
    let program = Program::build("programs/exits.c", &[]);
    let mut command = on_nodes(&program, 6, "2", &["one_stops"]);
    run(command.env("FARSIDE_NETWORK_TIMEOUT", "1.5"))
        .ends_with(1, &[": network: PE 1 has not answered", "stopped"]);
}

#[test]
fn a_job_may_end_without_finalize_or_by_a_global_exit() {
    let program = Program::build("programs/endings.c", &[]);
    run(&mut on_nodes(&program, 4, "4", &["barrier", "barrier"])).succeeds();
    run(&mut on_nodes(&program, 4, "2", &["global_exit_7", "compute"])).ends_with(7, &[]);
    for pe in 0..4 {
        let log = program.directory.path().join(format!("log.{pe}"));
        assert_eq!(std::fs::read_to_string(log).unwrap(), "unflushed");
    }
    let outcome = run(&mut on_nodes(&program, 2, "2", &["linger_after_global_exit"; 2]));
    assert!(outcome.succeeds().out.contains("the last handler ran"));
}

#[test]
fn other_launchers_lose_no_message_and_no_buffered_output() {
    let program = Program::build("programs/mistakes.c", &[]);
    let script = r#"for _ in $(seq 30); do mpiexec.hydra -n 2 "$0" stack 2>&1 | grep -q 'is on the stack' || exit; done"#;
    run(&mut on_cluster(script, &program)).succeeds();

    let program = Program::build("programs/endings.c", &[]);
    for launcher in ["mpiexec.hydra", "orterun --oversubscribe", "oshrun --host a,b"] {
        let script =
            format!(r#"{launcher} -n 4 "$0" global_exit_7 compute; echo "$? $(cat log.*)""#);
        let out = run(&mut on_cluster(&script, &program)).succeeds().out;
        assert!(out.ends_with(&format!("7 {}\n", "unflushed".repeat(4))), "{launcher}: {out}");
    }
}

#[test]
fn collectives_that_differ_across_nodes_are_named() {
    let program = Program::build("programs/mistakes.c", &[]);
    for mistake in
        ["unequal_reduce", "unequal_root", "lone_malloc", "unequal_nb", "unequal_root_nb"]
    {
        for nodes in ["2", "3"] {
            run(&mut on_nodes(&program, 3, nodes, &[mistake]))
                .ends_with(1, &["this PE is in", "but PE"]);
        }
    }
}

#[test]
fn virtual_nodes_listen_on_loopback_alone() {
    let program = Program::build("programs/endings.c", &[]);
    let script = r#"unset UCX_TLS UCX_NET_DEVICES FI_TCP_IFACE; oshrun -n 2 --virtual-nodes 2 "$0" compute compute > pids &
        until [ "$(wc -l < pids)" = 2 ]; do sleep 0.1; done; ss -Hltn"#;
    let listeners = run(&mut on_cluster(script, &program)).succeeds().out;
    assert!(
        listeners.lines().count() >= 2
            && listeners.lines().all(|line| line.contains(" 127.0.0.1:")),
        "{listeners}"
    );
}

#[test]
fn what_is_missing_is_named_with_what_to_install() {
    let program = Program::build("programs/allocate.c", &[]);
    let without = |library: &str, nodes, transport| {
        std::fs::write(program.directory.path().join(library), "").unwrap();
        let mut command = on_nodes(&program, 2, nodes, &[]);
        run(command
            .env("LD_LIBRARY_PATH", program.directory.path())
            .env("FARSIDE_TRANSPORT", transport))
    };
    without("libucp.so.0", "2", "ucx").ends_with(1, &["needs UCX", "libucx0"]);
    without("libucp.so.0", "2", "").succeeds();
    without("libfabric.so.1", "2", " OFI\r").ends_with(1, &["needs libfabric", "libfabric1"]);
    without("libfabric.so.1", "2", "auto").ends_with(1, &["needs UCX", "libucx0"]);
    without("libfabric.so.1", "1", "").succeeds();
    without("libfabric.so.1", "1", "verbs")
        .ends_with(1, &["FARSIDE_TRANSPORT=\"verbs\" is not ucx, ofi or auto"]);
    let linked = Program::build("programs/allocate.c", &["-static", "-Wl,--fatal-warnings"]);
    run(&mut on_nodes(&linked, 2, "2", &[])).ends_with(1, &["linked statically"]);
    run(tool("oshrun").args(["--host", "a", "true"]).env("PATH", ""))
        .ends_with(1, &["needs mpiexec.hydra", "install"]);
    run(tool("oshrun").args(["--hostfile", "/none", "true"])).ends_with(1, &["--hostfile /none"]);
    run(&mut on_nodes(&program, 2, "two", &[])).ends_with(1, &["FARSIDE_VIRTUAL_NODES=\"two\""]);
}

#[test]
fn pes_that_choose_different_libraries_are_told_so() {
    let program = Program::build("programs/allocate.c", &[]);
    let script = r#"oshrun --virtual-nodes 2 -n 1 env FARSIDE_TRANSPORT=ucx "$0" : -n 1 env FARSIDE_TRANSPORT=ofi "$0""#;
    run(shell(script).arg(&program.path))
        .ends_with(1, &["would use libfabric's tcp", "PE 0 uses UCX"]);
}
