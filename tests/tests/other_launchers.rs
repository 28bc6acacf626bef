//! Jobs that Hydra, Open MPI's launcher or Slurm starts, alone or inside another launcher's job.

use farside_tests::{Outcome, Program, on_cluster, run, shell, source};

/// The compiler and the Hydra of Debian's MPICH and of a current one.
fn mpichs() -> [(String, String); 2] {
    let current = xtask::conda::mpich().unwrap();
    [
        ("mpicc.mpich".into(), "mpiexec.hydra".into()),
        (format!("{:?}", current.compiler), format!("{:?}", current.launcher)),
    ]
}

fn like_slurm() -> String {
    format!("python3 {:?}", source("programs/strict_pmi.py"))
}

/// Runs a script, whose `$0` is `program`, in a private network whose PEs may all be on one machine.
fn launch(script: &str, program: &Program) -> Outcome {
    run(&mut on_cluster(&format!("unset UCX_TLS UCX_NET_DEVICES; {script}"), program))
}

#[test]
fn hydras_mappings_give_the_right_nodes() {
    let program = Program::build("programs/placed.c", &[]);
    for (_, hydra) in mpichs() {
        for (options, expected) in [
            ("-n 1", "0/1:1"),
            ("-hosts a:2,b:1 -n 3", "0/3:2 1/3:2 2/3:1"),
            ("-hosts a,b -n 4", "0/4:2 1/4:2 2/4:2 3/4:2"),
            ("-hosts a:1,b:2 -n 6", "0/6:2 1/6:4 2/6:4 3/6:2 4/6:4 5/6:4"),
            ("-pmi-port -n 2", "0/2:2 1/2:2"),
        ] {
            let outcome = run(&mut on_cluster(&format!(r#"{hydra} {options} "$0""#), &program));
            assert_eq!(outcome.succeeds().sorted_lines().join(" "), expected, "{hydra} {options}");
        }
    }
}

#[test]
fn pes_that_open_mpi_deals_out_by_node_share_their_hosts_memory() {
    let script = r#"orterun --mca plm_rsh_agent "$HYDRA_LAUNCHER_EXEC -x" --mca oob_tcp_if_include admin \
        --host a:3,b:3 --map-by node --bind-to none -n 5 "$0""#;
    let outcome = run(&mut on_cluster(script, &Program::build("programs/placed.c", &[])));
    assert_eq!(outcome.succeeds().sorted_lines().join(" "), "0/5:3 1/5:2 2/5:3 3/5:2 4/5:3");
}

#[test]
fn slurms_list_of_a_machines_tasks_outranks_its_mapping() {
    let program = Program::build("programs/placed.c", &[]);
    let outcome = launch(&format!(r#"ARBITRARY=1 {} 2 "$0""#, like_slurm()), &program);
    assert_eq!(outcome.succeeds().sorted_lines(), ["0/2:2", "1/2:2"]);
}

#[test]
fn a_pe_makes_as_many_requests_to_the_launcher_in_a_job_of_any_size() {
    let program = Program::build("programs/placed.c", &[]);
    for (pes, nodes, requests) in
        [(2, "1", 6), (24, "1", 6), (3, "3", 14), (24, "24", 14), (24, "6:cyclic", 14)]
    {
        let script =
            format!(r#"COUNT=1 FARSIDE_VIRTUAL_NODES={nodes} {} {pes} "$0""#, like_slurm());
        let outcome = launch(&script, &program).succeeds();
        assert_eq!(
            (outcome.out.lines().count(), outcome.err),
            (pes, format!("{requests} requests\n"))
        );
    }
}

#[test]
fn windows_work_on_nodes_whose_ranks_were_dealt_out_in_turn() {
    let program = Program::build_for_mpi("mpicc.mpich", "mpi/epochs.c", "");
    for (ranks, nodes) in [(4, "2:cyclic"), (5, "2:cyclic=2")] {
        let script = format!(
            r#"UCX_TLS=posix,self,tcp mpiexec.hydra -n {ranks} env FARSIDE_VIRTUAL_NODES={nodes} farside mpi "$0""#
        );
        assert_eq!(launch(&script, &program).succeeds().out, "passed\n");
    }
}

#[test]
fn mpich_shares_the_launcher_in_every_order() {
    for (compiler, hydra) in mpichs() {
        let program = Program::build_with(&compiler, "programs/hybrid.c", &[]);
        let launchers = [
            format!("{hydra} -n"),
            format!("{hydra} -pmi-port -n"),
            like_slurm(),
            "oshrun -n".into(),
        ];
        for launcher in launchers {
            for order in ["MSms", "MSsm", "SMms", "SMsm"] {
                let script = format!(r#"UCX_TLS=posix,self {launcher} 2 "$0" {order}"#);
                let outcome = launch(&script, &program).succeeds();
                assert_eq!(
                    (&*outcome.out, &*outcome.err),
                    ("passed\n", ""),
                    "{compiler}: {script}"
                );
            }
        }
    }
}

#[test]
fn a_global_exit_gives_its_status_and_flushes_every_pe() {
    let program = Program::build("programs/endings.c", &[]);
    let [_, (_, hydra)] = mpichs();
    for launcher in [like_slurm(), format!("{hydra} -n"), format!("{hydra} -pmi-port -n")] {
        for status in [0, 7] {
            let script = format!(
                r#"{launcher} 3 "$0" global_exit_{status} compute; echo "$? $(cat log.*)""#
            );
            let out = launch(&script, &program).succeeds().out;
            assert!(
                out.ends_with(&format!("\n{status} {}\n", "unflushed".repeat(3))),
                "{script}: {out}"
            );
        }
    }
}

#[test]
fn slurm_is_asked_to_kill_a_job_whose_pes_cannot_end_each_other() {
    let program = Program::build("programs/endings.c", &[]);
    let before_init =
        r#"sh -c '[ $PMI_RANK = 1 ] && export FARSIDE_CHECK=maybe; exec "$0" barrier barrier'"#;
    // Farside ends a PE with the signal SIGRTMAX-2, which this wrapper blocks.
    let deaf = r#"env --block-signal=RTMAX-2 sh -c 'exec "$0" global_exit_7 compute'"#;
    for wrapper in [before_init, deaf] {
        launch(&format!(r#"{} 2 {wrapper} "$0""#, like_slurm()), &program)
            .ends_with(137, &["killing the job after", "cmd=abort"]);
    }
}

#[test]
fn the_innermost_launcher_is_the_one_that_is_joined() {
    let program = Program::build("programs/placed.c", &[]);
    let (open_mpi, port) = ("orterun --oversubscribe", "mpiexec.hydra -pmi-port");
    for (outer, inner) in [
        ("oshrun", open_mpi),
        ("mpiexec.hydra", open_mpi),
        (port, open_mpi),
        (open_mpi, "mpiexec.hydra"),
        (open_mpi, port),
        (open_mpi, "oshrun"),
        ("oshrun", port),
        (port, "oshrun"),
    ] {
        let outcome = launch(&format!(r#"{outer} -n 1 {inner} -n 2 "$0""#), &program).succeeds();
        assert_eq!(outcome.sorted_lines(), ["0/2:2", "1/2:2"], "{inner} in {outer}");
    }
    // The number of a descriptor that was closed on the way may be open again.
    let script = format!(r#"PMI_FD=1 PMI_RANK=5 PMI_SIZE=9 {open_mpi} -n 2 "$0""#);
    assert_eq!(launch(&script, &program).succeeds().sorted_lines(), ["0/2:2", "1/2:2"]);
}

#[test]
fn a_process_that_cannot_join_its_launchers_job_says_so() {
    let program = Program::build("programs/placed.c", &[]);
    let under = |variables: &str| run(shell(&format!(r#"{variables} "$0""#)).arg(&program.path));
    for variables in ["RANK=1 WORLD_SIZE=4", "MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=4"] {
        let outcome = under(variables).ends_with(0, &["job of one PE", "WORLD_SIZE=4", "oshrun"]);
        assert_eq!((&*outcome.out, outcome.err.lines().count()), ("0/1:1\n", 1));
    }
    for variables in [
        "RANK=0 WORLD_SIZE=1",
        "WORLD_SIZE=4",
        "RANK=1 WORLD_SIZE=4 oshrun",
        "PMI_FD= PMI_RANK= PMI_SIZE= PMI_PORT= PMI_ID= PMIX_RANK=' ' OMPI_COMM_WORLD_SIZE= RANK= WORLD_SIZE=",
    ] {
        let outcome = under(variables).succeeds();
        assert_eq!((&*outcome.out, &*outcome.err), ("0/1:1\n", ""), "{variables}");
    }
    under("PMI_PORT=localhost PMI_ID=0").ends_with(1, &["PMI_PORT=", "a colon and a port"]);
}

#[test]
fn an_mpi_library_that_cannot_join_the_job_is_named() {
    for (compiler, launcher, remedy) in [
        ("mpicc.openmpi", "oshrun", "Open MPI's mpirun"),
        ("mpicc.openmpi", "mpiexec.hydra", "Open MPI's mpirun"),
        ("mpicc.mpich", "orterun --oversubscribe", "MPICH's mpiexec"),
    ] {
        let program = Program::build_with(compiler, "programs/hybrid.c", &[]);
        let under = |pes, order| {
            launch(&format!(r#"{launcher} -n {pes} timeout 99 "$0" {order}"#), &program)
        };
        under(2, "MSms").ends_with(1, &["MPI_COMM_WORLD has one rank", remedy]);
        let unused = under(2, "Ss").ends_with(0, &["if this program calls MPI_Init", remedy]);
        assert_eq!(unused.err.lines().count(), 1);
        assert_eq!(under(1, "MSms").succeeds().err, "");
    }
}

#[test]
fn open_mpi_is_noticed_when_python_loads_it_late_or_with_private_symbols() {
    let library = Program::build("programs/placed.c", &["-shared", "-fPIC"]);
    let under_oshrun = |calls: &str| {
        let python = format!(
            "import ctypes, sys; shmem = ctypes.CDLL(sys.argv[1]); \
             mpi = lambda: ctypes.CDLL('libmpi.so.40'); {calls}; shmem.shmem_finalize(); mpi().MPI_Finalize()"
        );
        launch(&format!(r#"oshrun -n 2 python3 -c "{python}" "$0""#), &library)
    };
    let problem = ["MPI_COMM_WORLD has one rank"];
    under_oshrun("shmem.shmem_init(); mpi().MPI_Init(None, None)").ends_with(0, &problem);
    under_oshrun("mpi().MPI_Init(None, None); shmem.shmem_init()").ends_with(1, &problem);
}
