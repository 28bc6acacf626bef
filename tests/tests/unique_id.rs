//! Jobs that start from a unique id. The id's server listens on every address, so all run in a private network.

use farside_tests::{Outcome, Program, on_cluster, run};

/// Runs a script in which `pe ARGUMENTS` starts a PE in the background, and prints its status. `$maker` is a process that has made the id.
fn with_maker(program: &Program, script: &str) -> Outcome {
    let script = format!(
        r#"rm -f id; "$0" make & maker=$!
        until [ -e id ]; do sleep 0.01; done
        pe() {{ {{ "$0" "$@"; echo "status $?"; }} & pids="$pids $!"; }}
        {script}
        wait $pids"#
    );
    run(&mut on_cluster(&script, program)).succeeds()
}

fn program() -> Program {
    Program::build("programs/unique_id.c", &[])
}

#[test]
fn processes_on_three_hosts_form_a_job() {
    let script = r#"export MAKER=1; pe=0
        for host in b b a c c; do ip netns exec $host "$0" $pe 5 & pe=$((pe + 1)); done; wait"#;
    let program = program();
    let outcome = run(&mut on_cluster(script, &program)).succeeds();
    let expected = [2, 2, 1, 2, 2].into_iter().enumerate();
    let expected = expected.map(|(pe, node)| format!("PE {pe} has 10, with {node} on its node"));
    assert_eq!(outcome.sorted_lines(), expected.collect::<Vec<_>>());
    outcome.ends_with(0, &["PE 2: shmemx_init_uniqueid: this process has joined a job before"]);
}

#[test]
fn a_process_without_the_secret_gets_nowhere_and_holds_nobody_up() {
    // The port is at byte 6 of the id, and the secret at byte 32.
    let script = r#"python3 - <<'END'
import socket
id = open("id", "rb").read()
for request in [b"join " + b"0" * 32 + b" 0 2 1 0\n", b"get 0 node\n", b"fence\n", b"\xff" * 5000]:
    with socket.create_connection(("127.0.0.1", int.from_bytes(id[6:8], "little"))) as server:
        greeting = server.makefile("rb").readline()
        assert id[32:48].hex().encode() not in greeting
        server.sendall(request)
        try:
            assert server.recv(100) == b""
        except ConnectionResetError:
            pass
print("refused")
END
        bash -c 'exec 3<>/dev/tcp/127.0.0.1/$(od -An -j6 -N2 -tu2 id | tr -d " "); touch idle; sleep 60' >/dev/null 2>&1 &
        until [ -e idle ]; do sleep 0.01; done
        pe 0 2; pe 1 2"#;
    let outcome = with_maker(&program(), script);
    let pes = [0, 1].map(|pe| format!("PE {pe} has 1, with 2 on its node"));
    assert_eq!(outcome.sorted_lines(), [&pes[0], &pes[1], "refused", "status 0", "status 0"]);
}

#[test]
fn a_start_that_cannot_succeed_says_why() {
    let program = program();
    for (script, words) in [
        (
            "export FARSIDE_NETWORK_TIMEOUT=1.5; pe 1 4",
            &["PE 1: ", "each of PE 0, PE 2, PE 3 has not joined within 1.5s"][..],
        ),
        ("pe 0 2; pe 0 2", &["two processes have joined as PE 0"]),
        ("pe 0 2; pe 1 3", &["PEs, but another PE counts"]),
        ("pe -1 2", &["there is no PE -1 of 2"]),
        (
            "kill $maker; wait $maker; pe 0 1",
            &["cannot reach the process that has made the unique id"],
        ),
        ("printf x | dd of=id conv=notrunc 2>/dev/null; pe 0 1", &["not a unique id"]),
    ] {
        let outcome = with_maker(&program, script).ends_with(0, words);
        assert!(outcome.out.lines().all(|line| line == "status 3"), "{outcome:?}");
    }
}

#[test]
fn a_pe_that_fails_makes_the_others_fail() {
    let program = program();
    for (ending, status, words) in
        [("lose", "status 137", &["PE 1 exited"][..]), ("7", "status 7", &[])]
    {
        let outcome = with_maker(&program, &format!("pe 0 3; pe 1 3 {ending}; pe 2 3"));
        assert_eq!(outcome.ends_with(0, words).sorted_lines(), ["status 1", "status 1", status]);
    }
}
