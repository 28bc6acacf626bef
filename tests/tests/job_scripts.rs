//! Command lines and host lists that were written for Open MPI, Hydra and Slurm.

use farside_tests::{Outcome, Program, on_cluster, run, shell};
use std::os::unix::fs::PermissionsExt;

fn script(text: &str) -> Outcome {
    run(&mut shell(text))
}

/// Runs a script with `launcher` as the only one on the path. That launcher is the shell script `body`.
fn with_launcher(launcher: &str, body: &str, text: &str) -> Outcome {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join(launcher);
    std::fs::write(&file, format!("#!/bin/sh\nPATH=$WHOLE_PATH\n{body}\n")).unwrap();
    std::fs::set_permissions(&file, std::fs::Permissions::from_mode(0o755)).unwrap();
    let text = format!(
        r#"export WHOLE_PATH="$PATH"; real=$(command -v oshrun); oshrun() {{ PATH=$PWD "$real" "$@"; }}; {text}"#
    );
    run(shell(&text).current_dir(&directory))
}

/// The hosts that a script's `oshrun` gives Hydra.
fn hosts_for_hydra(text: &str) -> Outcome {
    with_launcher("mpiexec.hydra", r#"printf %s "$2""#, text)
}

#[test]
fn other_launchers_ways_to_count_pes_work() {
    for options in [
        "-np=2",
        "-c 2",
        "--n 2",
        "-N 2",
        "-ppn 2",
        "-n 2 -ppn=2",
        "-npernode 2",
        "--map-by ppr:2:node:OVERSUBSCRIBE",
        "-pernode --virtual-nodes 2",
        "-n 2 -map-by node -bind-to socket",
        "-n 2 --map-by=core --bind-to core:overload-allowed -q",
        "-n 2 -bynode -bind-to-core -genvall --use-hwthread-cpus",
    ] {
        let outcome = script(&format!("oshrun {options} printenv PMI_SIZE")).succeeds();
        assert_eq!((&*outcome.out, &*outcome.err), ("2\n2\n", ""), "{options}");
    }
    script("oshrun -n 4 -ppn 2 true").ends_with(0, &["no hosts are named", "all 4 PEs"]);
    script("oshrun --map-by rack true").ends_with(2, &["\"rack\" is not one of", "socket"]);
    script("oshrun -N 5000 true").ends_with(2, &["5000 PEs", "1 to 4096"]);
}

#[test]
fn open_mpis_settings_are_ignored_with_one_note() {
    let outcome = script("oshrun --mca btl ^tcp -mca a -1 -n 2 echo x : --prtemca b : echo y");
    let outcome = outcome.ends_with(0, &["ignoring", "--mca btl", "--mca a", "--mca b"]);
    assert_eq!((outcome.sorted_lines(), outcome.err.lines().count()), (vec!["x", "x", "y"], 1));
}

#[test]
fn the_bindings_that_are_reported_are_those_that_the_pes_have() {
    let cpus_of = |options: &str| {
        let show = r#"echo "oshrun: PE $PMI_RANK is bound to CPUs" $(grep Cpus_allowed_list /proc/self/status | cut -f2)"#;
        let outcome =
            run(shell(&format!(r#"oshrun -report-bindings {options} sh -c "$0""#)).arg(show));
        assert_eq!(outcome.sorted_lines(), outcome.err.lines().collect::<Vec<_>>(), "{options}");
        outcome
            .succeeds()
            .err
            .lines()
            .map(|line| line.rsplit(' ').next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert!(cpus_of("-n 1 --bind-to hwthread")[0].parse::<u32>().is_ok());
    cpus_of("-n 1 --map-by core");
    let socket = &cpus_of("-n 1 --bind-to socket")[0];
    assert_eq!(cpus_of("--map-by ppr:3:socket -n 3 --bind-to socket"), [socket.as_str(); 3]);
    script("oshrun --report-bindings --bind-to none true").ends_with(0, &["PE 0 is not bound"]);
}

#[test]
fn lines_can_be_tagged_with_their_pe() {
    let text = r#"sh -c 'printf a; sleep 0.2; printf "b\n\nc"; echo e >&2'"#;
    let outcome = script(&format!("oshrun -n 2 -tag-output {text}")).succeeds();
    let expected = [0, 1].map(|pe| ["", "ab", "c"].map(|line| format!("[1,{pe}]<stdout>:{line}")));
    assert_eq!(outcome.sorted_lines(), expected.concat());
    assert!(outcome.err.contains("[1,1]<stderr>:e\n"));
    assert_eq!(script("oshrun -l -n 2 echo x").succeeds().sorted_lines(), ["[0] x", "[1] x"]);
}

#[test]
fn pes_start_in_the_directory_and_with_the_variables_that_are_given() {
    let directory = tempfile::tempdir().unwrap();
    let text = r#"mkdir 'a b' c; printf '#!/bin/sh\necho $PMI_RANK "$(basename "$(pwd -P)")" $A$B$C\n' > show; chmod +x show; cp show c/other
        oshrun -wdir 'a b' -x A=1 -genv B -2 -env C 3 ./show : -wd c -x A=4 other : show"#;
    let outcome = run(shell(text).current_dir(&directory)).succeeds();
    assert_eq!(outcome.sorted_lines(), ["0 a b 1-23", "1 c 4-2", "2 a b 1-2"]);
    script("oshrun -wdir /none true").ends_with(1, &["--wdir /none", "no such directory"]);
}

#[test]
fn programs_with_colons_between_them_are_one_job() {
    let program = Program::build_with("mpicc.mpich", "programs/placed.c", &["-DWITH_MPI"]);
    let lines =
        |line: &str| run(&mut on_cluster(line, &program)).succeeds().sorted_lines().join(", ");
    assert_eq!(
        lines(r#"UCX_TLS=posix,self; unset UCX_NET_DEVICES; oshrun -n 1 "$0" a : -np 2 "$0" b"#),
        "a0/3:3 app 0, b1/3:3 app 1, b2/3:3 app 1"
    );
    assert_eq!(
        lines(r#"oshrun --host a:2,b -n 1 "$0" a : -n 2 "$0" b"#),
        "a0/3:2 app 0, b1/3:2 app 1, b2/3:1 app 1"
    );
    assert_eq!(
        lines(r#"oshrun -H a "$0" a : -H b -n 2 -x NAME='b c' sh -c 'exec "$0" "$NAME"' "$0""#),
        "a0/3:1 app 0, b c1/3:2 app 1, b c2/3:2 app 1"
    );
    assert_eq!(script("oshrun -- echo a : b").succeeds().out, "a : b\n");
    script("oshrun echo :").ends_with(2, &["no program follows", "`--`"]);
    script("oshrun true : --check true").ends_with(2, &["--check", "before the first program"]);
    script("oshrun true : ./missing").ends_with(127, &["./missing", "PE 1"]);
    script("oshrun -n 4000 true : -n 97 true").ends_with(2, &["4097 PEs"]);
    script("oshrun --host a -- echo :").ends_with(1, &["`:`", "another program"]);
}

#[test]
fn open_mpis_launcher_and_srun_get_the_same_job() {
    let job = r#"-x A=1 --bind-to none -l -n 1 sh -c 'echo "x$A"' : -n 2 -wdir / -x "A=it's \$2" sh -c 'echo "y$A$(pwd)"'"#;
    let open_mpi = r#"exec unshare -rn sh -c 'ip link set lo up; TMPDIR=$PWD exec orterun --allow-run-as-root "$@"' sh "$@""#;
    let outcome =
        with_launcher("orterun", open_mpi, &format!("oshrun --host localhost {job}")).succeeds();
    assert_eq!(
        outcome.sorted_lines(),
        ["[1,0]<stdout>:x1", "[1,1]<stdout>:yit's $2/", "[1,2]<stdout>:yit's $2/"]
    );

    let srun = r#"while [ "$1" != sh ]; do printf '%s ' "$1"; shift; done; echo
        for pe in 0 1 2; do SLURM_PROCID=$pe "$@"; done"#;
    assert_eq!(
        with_launcher("srun", srun, &format!("oshrun --host a,b {job}")).succeeds().out,
        "--mpi=pmi2 --kill-on-bad-exit --distribution=arbitrary -w a,a,b -n 3 --cpu-bind=none --label \n\
         x1\nyit's $2/\nyit's $2/\n"
    );
}

#[test]
fn hosts_get_blocks_of_pes() {
    for (options, hosts) in [
        ("-n 5 --host a,b", "a:3,b:2"),
        ("-n 4 --host ' a , b:1,'", "a:3,b:1"),
        ("-n 2 -hosts a,b,c", "a:1,b:1"),
        ("-n 4 --host a,b,A,b", "a:2,b:2"),
        ("-n 3 --host a:2 -H b", "a:2,b:1"),
        ("-n 2 --host ::1", "localhost:2"),
        ("-n 3 --host 'node[09-11]'", "node09:1,node10:1,node11:1"),
        ("-n 5 -f file -machinefile other", "a:2,b:2,c:1"),
        ("-N 3 --host a,b,a", "a:3,b:3"),
        ("-n 4 -ppn 3 --host a,b", "a:3,b:1"),
        ("-n 5 --map-by node --host a:8,b:1,c:8", "a:2,b:1,c:2"),
    ] {
        let files = r"printf 'a slots=2, max_slots=4\r\n\r\nb:2 # c\r\n' > file; echo c:4 > other";
        let outcome = hosts_for_hydra(&format!("{files}; oshrun {options} app")).succeeds();
        assert_eq!((&*outcome.out, &*outcome.err), (hosts, ""), "{options}");
    }
}

#[test]
fn a_count_for_each_node_uses_the_batch_jobs_hosts() {
    for variables in ["SLURM_JOB_NODELIST='n[1-2]'", "SLURM_JOB_NODELIST= PBS_NODEFILE=file"] {
        let text =
            format!(r"printf 'n1\nn1\nn2\nn2\n' > file; export {variables}; oshrun -ppn 3 app");
        assert_eq!(hosts_for_hydra(&text).succeeds().out, "n1:3,n2:3");
    }
    let text = "export SLURM_JOB_NODELIST='n[1-2]'; oshrun -n 1 /bin/echo here";
    assert_eq!(hosts_for_hydra(text).succeeds().out, "here\n");
}

#[test]
fn host_lists_that_cannot_be_used_are_refused_with_the_reason() {
    for (options, reason) in [
        ("--host 'node[1-9999999999]'", "past the limit of 1048576 hosts"),
        ("--host 'r[1-999]n[1-9999]'", "past the limit of 1048576 hosts"),
        ("--hostfile /dev/zero", "past the limit of 16 MiB"),
        ("--host 2001:db8::1", "give the host's name"),
        ("--host a:two", "\"two\" is no count"),
        ("--host a:1 -n 2", "room for 1 PEs, not 2"),
        ("--host a,b -N 2 -n 5", "room for 4 PEs, not 5"),
    ] {
        hosts_for_hydra(&format!("oshrun {options} app")).ends_with(1, &[reason]);
    }
}
