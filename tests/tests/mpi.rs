//! MPI programs with their windows on Farside, under the hosts' own launchers.

use farside_tests::{Outcome, Program, on_cluster, releases_of, run, shell, source, tool};

const MPICH: (&str, &str) = ("mpicc.mpich", "mpiexec.hydra");
const OPEN_MPI: (&str, &str) = ("mpicc.openmpi", "orterun --oversubscribe");
const LINKED: &str = "$(pkg-config --cflags --libs farside-mpi)";

/// Each host's compiler and launcher. `FARSIDE_TEST_HOSTS` may list more, as `CC,RUN;CC,RUN`.
fn hosts() -> Vec<(&'static str, &'static str)> {
    let more = std::env::var("FARSIDE_TEST_HOSTS").unwrap_or_default().leak();
    [MPICH, OPEN_MPI]
        .into_iter()
        .chain(more.split(';').filter_map(|host| host.split_once(',')))
        .collect()
}

/// Runs a script, whose `$0` is `program`, on one machine with a network of its own.
fn launch(script: &str, program: &Program) -> Outcome {
    run(&mut on_cluster(&format!("unset UCX_TLS UCX_NET_DEVICES; {script}"), program))
}

/// Runs a script, and asserts that the job has printed only that it has passed.
#[track_caller]
fn passes(script: &str, program: &Program) -> Outcome {
    let outcome = launch(script, program).succeeds();
    assert_eq!(outcome.out, "passed\n", "{outcome:?}");
    outcome
}

/// The report of a job that has run with `--trace trace`.
fn trace_report(program: &Program) -> String {
    run(tool("farside").args(["trace", "trace"]).current_dir(&program.directory)).succeeds();
    std::fs::read_to_string(program.directory.path().join("trace/report.html")).unwrap()
}

fn passes_everywhere(file: &str, flags: &str) {
    let denied = Program::build_for_mpi("cc", "mpi/denied.c", "");
    // The MPI libraries must be told not to use cross-memory attach either.
    let denied = format!(
        "env UCX_TLS=posix,self OMPI_MCA_btl_vader_single_copy_mechanism=none {:?}",
        denied.path
    );
    for host @ (compiler, launcher) in hosts() {
        let program = Program::build_for_mpi(compiler, file, flags);
        let mut ways = vec![
            r#"-n 3 farside mpi "$0""#,
            r#"-n 3 env FARSIDE_VIRTUAL_NODES=3 farside mpi "$0""#,
        ];
        let denied = format!(r#"-n 3 {denied} farside mpi "$0" denied"#);
        if host == OPEN_MPI {
            ways.extend([r#"-n 1 farside mpi "$0""#, &denied]);
        } else if host == MPICH {
            ways.extend([
                r#"-n 2 farside mpi --check "$0""#,
                r#"-n 2 farside mpi --reorder=1 "$0""#,
            ]);
            let script = r#"mpiexec.hydra -hosts a,b -n 2 env ON_HOSTS=1 farside mpi "$0""#;
            for variables in [Vec::new()].into_iter().chain(releases_of("ofi")) {
                assert_eq!(
                    run(on_cluster(script, &program).envs(variables)).succeeds().out,
                    "passed\n"
                );
            }
        }
        for way in ways {
            passes(&format!("{launcher} {way}"), &program);
        }
    }
}

#[test]
fn epochs() {
    passes_everywhere("mpi/epochs.c", "");
}

#[test]
fn requests_and_starts_wait_for_no_peer() {
    for (compiler, launcher) in hosts() {
        let program = Program::build_for_mpi(compiler, "mpi/requests.c", LINKED);
        for transport in ["ucx", "ofi"] {
            passes(
                &format!(
                    r#"{launcher} -n 2 env FARSIDE_VIRTUAL_NODES=2 FARSIDE_TRANSPORT={transport} "$0""#
                ),
                &program,
            );
        }
    }
}

#[test]
fn datatypes() {
    passes_everywhere("mpi/datatypes.c", "");
}

#[test]
fn objects() {
    passes_everywhere("mpi/objects.c", "");
}

#[test]
fn erroneous_calls() {
    passes_everywhere("mpi/erroneous.c", "");
}

#[test]
fn small_stacks() {
    passes_everywhere("mpi/small_stack.c", "");
    // The program's line is found from the spare stack.
    let program = Program::build_for_mpi(MPICH.0, "mpi/small_stack.c", "");
    passes(r#"mpiexec.hydra -n 2 farside mpi --trace trace "$0""#, &program);
    assert!(trace_report(&program).contains("small_stack.c:17"));
}

#[test]
fn extensions() {
    passes_everywhere("mpi/extensions.c", LINKED);
}

#[test]
fn a_registration_cache_hears_of_freed_pages() {
    for (compiler, launcher) in [MPICH, OPEN_MPI] {
        let flags = format!("{LINKED} -lucm -lucs");
        let program = Program::build_for_mpi(compiler, "mpi/registration.c", &flags);
        passes(&format!(r#"{launcher} -n 2 "$0""#), &program);
    }
}

#[test]
fn the_example_needs_only_to_be_linked_first() {
    for (compiler, launcher) in hosts() {
        let program = Program::build_for_mpi(compiler, "../examples/notify.c", LINKED);
        let out = launch(&format!(r#"{launcher} -n 3 "$0" 100 200"#), &program).succeeds().out;
        assert!(out.contains("notified puts: ") && out.ends_with("correct\n"), "{out}");
    }
}

#[test]
fn each_fortran_binding_gets_our_windows() {
    for (compiler, launcher) in [MPICH, OPEN_MPI] {
        for binding in ["", "-DF08", "-DINCLUDE -w"] {
            let program = Program::build_for_mpi(
                &compiler.replace("mpicc", "mpif90"),
                "mpi/bindings.F90",
                binding,
            );
            let out =
                launch(&format!(r#"{launcher} -n 2 farside mpi "$0""#), &program).succeeds().out;
            assert_eq!(out, "passed\n", "{compiler} {binding}");
        }
        let compiler = compiler.replace("mpicc", "mpif90");
        let tool = Program::build_for_mpi(&compiler, "mpi/profiler.f90", "-shared -fPIC");
        let flags = format!("-DINCLUDE -w {:?}", tool.path);
        let program = Program::build_for_mpi(&compiler, "mpi/bindings.F90", &flags);
        let out = launch(&format!(r#"{launcher} -n 1 farside mpi "$0""#), &program).succeeds().out;
        assert_eq!(out, "profiled\n".repeat(3) + "passed\n", "{compiler}");
    }
}

#[test]
fn python_may_load_the_host_late_and_out_of_sight() {
    // As a module does, the library looks for each routine among the global ones first.
    let script =
        r#"python3 -c 'import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).main())' "$0""#;
    for (compiler, launcher) in hosts() {
        let module = Program::build_for_mpi(compiler, "mpi/epochs.c", "-shared -fPIC");
        assert_eq!(
            launch(&format!("{launcher} -n 2 farside mpi {script}"), &module).succeeds().out,
            "passed\n"
        );
    }
}

#[test]
fn a_profiler_sees_each_call_once_wherever_it_is() {
    const ALL: &str = "init 1, allocate 1, put 3, flush 3\npassed\n";
    const NONE: &str = "init 0, allocate 0, put 0, flush 0\npassed\n";
    const PYTHON: &str = "python3 -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1]).main()'";
    for (compiler, launcher) in hosts() {
        let library = |flags| Program::build_for_mpi(compiler, "mpi/profiler.c", flags);
        let tools = [library("-shared -fPIC"), library("-shared -fPIC -DNEXT")];
        let [tool, by_dlsym] = tools.each_ref().map(|tool| tool.path.display());
        for (flags, prefix, counts) in [
            (format!("{:?}", source("mpi/profiler.c")), "farside mpi".into(), ALL),
            (format!("{tool}"), "farside mpi".into(), ALL),
            (format!("{tool} {LINKED}"), String::new(), ALL),
            (format!("{LINKED} {tool}"), String::new(), ALL),
            (format!("-shared -fPIC {tool}"), format!("farside mpi {PYTHON}"), ALL),
            (String::new(), format!("env LD_PRELOAD={tool} farside mpi"), ALL),
            (format!("{by_dlsym}"), format!("env LD_PRELOAD={by_dlsym} farside mpi"), ALL),
            // Loaded after Farside, a `dlsym` profiler would bypass it, so it is not called.
            (format!("{by_dlsym}"), "farside mpi".into(), NONE),
        ] {
            let program = Program::build_for_mpi(compiler, "mpi/ring.c", &flags);
            let outcome = launch(&format!(r#"{launcher} -n 2 {prefix} "$0""#), &program);
            assert_eq!(outcome.succeeds().out, counts, "{compiler} {flags}: {prefix}");
        }
    }
}

#[test]
fn sanitizers_report_the_programs_mistakes_and_no_others() {
    // The MPI libraries leak memory.
    const OPTIONS: &str = "ASAN_OPTIONS=detect_leaks=0";
    for host @ (compiler, launcher) in [MPICH, OPEN_MPI] {
        for (sanitizer, report) in [("address", "heap-buffer-overflow"), ("thread", "data race")] {
            for cc in ["gcc", "clang"] {
                let compiler = format!("MPICH_CC={cc} OMPI_CC={cc} {compiler}");
                let flags = format!("-fsanitize={sanitizer}");
                let program = Program::build_for_mpi(&compiler, "mpi/sanitized.c", &flags);
                let job =
                    |nodes| format!(r#"{launcher} -n 2 env {OPTIONS} {nodes} farside mpi "$0""#);
                passes(&job(""), &program);
                passes(&job("FARSIDE_VIRTUAL_NODES=2"), &program);
                if host == MPICH {
                    let outcome = launch(&format!("{} {sanitizer}", job("")), &program);
                    assert!(
                        outcome.err.contains(report) && outcome.status != Some(0),
                        "{outcome:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_session_has_windows() {
    let program = Program::build_for_mpi(MPICH.0, "mpi/sessions.c", "");
    passes(r#"mpiexec.hydra -n 3 farside mpi "$0""#, &program);
    // A late rank cannot be told from one without Farside, so the others warn and go on waiting.
    passes(r#"mpiexec.hydra -n 2 env FARSIDE_NETWORK_TIMEOUT=0.2 farside mpi "$0" 2"#, &program)
        .ends_with(0, &["rank 1", "still waiting", "without Farside"]);
}

#[test]
fn a_window_with_a_spawned_process_is_left_to_the_host() {
    let program = Program::build_for_mpi(OPEN_MPI.0, "mpi/spawn.c", "");
    let script = format!(
        r#"{} --mca btl self,tcp --mca btl_tcp_if_include lo --mca osc pt2pt -n 1 farside mpi "$0""#,
        OPEN_MPI.1
    );
    assert_eq!(launch(&script, &program).succeeds().out, "passed\n");
}

#[test]
fn any_choice_of_open_mpis_one_sided_component_will_do() {
    let (compiler, launcher) = OPEN_MPI;
    // It makes duplicates, which need a window of one process, and has threads, which pt2pt refuses.
    let program = Program::build_for_mpi(compiler, "mpi/extensions.c", LINKED);
    for choice in ["rdma", "pt2pt", "ucx", "sm", "^sm,ucx", "rdma --mca btl self,tcp"] {
        passes(&format!(r#"{launcher} --mca osc {choice} -n 2 "$0""#), &program);
    }
    // Only Open MPI reads this file. Its rdma component makes a window only if that has two processes.
    let in_file = "mkdir -p .openmpi; echo osc=rdma > .openmpi/mca-params.conf; HOME=$PWD";
    let outcome = launch(&format!(r#"{in_file} {launcher} -n 2 "$0""#), &program);
    assert_ne!(outcome.status, Some(0), "a duplicate was made, so the file was not read");
    let program = Program::build_for_mpi(compiler, "mpi/objects.c", "");
    passes(&format!(r#"{in_file} {launcher} -n 2 farside mpi "$0""#), &program);
}

#[test]
fn a_rank_without_farside_is_named_and_a_late_one_is_awaited() {
    const OURS: &str = "env FARSIDE_NETWORK_TIMEOUT=2 farside mpi";
    for (compiler, launcher) in hosts() {
        let program = Program::build_for_mpi(compiler, "mpi/ring.c", "");
        for (ranks, absent) in [
            (format!(r#"-n 1 "$0" : -n 2 {OURS} "$0""#), "rank 1: MPI_Init: rank 0 has not"),
            (format!(r#"-n 2 {OURS} "$0" : -n 1 "$0""#), "rank 0: MPI_Init: rank 2 has not"),
        ] {
            let outcome = launch(&format!("{launcher} {ranks}"), &program);
            let is_told = outcome.err.contains(absent) && outcome.err.contains("without Farside");
            assert!(is_told && outcome.status.is_some_and(|status| status != 0), "{outcome:?}");
        }
        let late = format!(r#"sh -c 'sleep 4; exec {OURS} "$0"' "$0""#);
        let outcome = passes(&format!(r#"{launcher} -n 2 {OURS} "$0" : -n 1 {late}"#), &program);
        assert!(!outcome.err.contains("Farside"), "{outcome:?}");
    }
}

#[test]
fn an_unknown_host_and_a_missing_program_are_named() {
    let mock = Program::build_for_mpi("cc", "mpi/unknown.c", "-shared -fPIC");
    let script = r#"cc -DPROGRAM "$0" "$PWD/program" -o user && ./user && farside mpi ./user"#;
    run(shell(script).arg(source("mpi/unknown.c")).current_dir(&mock.directory))
        .ends_with(1, &["/program\" has an interface that is not known", "MPICH, Open MPI"]);
    run(tool("farside").args(["mpi", "/none"])).ends_with(127, &["cannot start \"/none\""]);
}

#[test]
fn mistakes_are_shown_by_each_option() {
    let program = Program::build_for_mpi(MPICH.0, "mpi/bugs.c", "");
    let with = |option: &str, bug: &str| {
        launch(&format!(r#"mpiexec.hydra -n 2 farside mpi {option} "$0" {bug}"#), &program)
    };
    for (option, bug, words) in [
        ("", "range", &["rank 0: MPI_Put", "8 bytes from offset 16, but rank 1 has 16"][..]),
        (
            "--check",
            "overlap",
            &["MPI_Get at ", "bugs.c:12", "race", "MPI_Put at ", "bugs.c:11", "flush"],
        ),
        ("--check", "changed", &["race: the source buffer of MPI_Put at ", "bugs.c:11"]),
        (
            "--check",
            "deadlock",
            &["deadlock", "0 waits in MPI_Barrier", "1 waits in MPI_Win_fence"],
        ),
        ("--check", "freed", &["the source buffer of MPI_Put at ", "was freed"]),
    ] {
        let outcome = with(option, bug);
        let is_told = words.iter().all(|word| outcome.err.contains(word));
        assert!(is_told && outcome.status != Some(0), "{outcome:?}");
    }
    assert_eq!(with("", "unflushed").succeeds().out, "arrived\n");
    assert_eq!(with("--reorder", "unflushed").succeeds().out, "missing\n");
    assert_eq!(with("--reorder --check --trace trace", "none").succeeds().out, "arrived\n");
    let report = trace_report(&program);
    assert!(report.contains("MPI_Put") && report.contains("bugs.c:11"));
}

#[test]
fn under_yama_only_the_launchers_descendants_may_attach() {
    let program = Program::build_for_mpi(MPICH.0, "mpi/ptracer.c", "-rdynamic");
    for scope in [0, 1] {
        // Each rank has a wrapper of its own between it and the launcher.
        let script = format!(
            r#"mkdir -p kernel/yama kernel/random && cat /proc/sys/kernel/random/boot_id > kernel/random/boot_id &&
            mount --bind kernel /proc/sys/kernel &&
            echo {scope} > /proc/sys/kernel/yama/ptrace_scope &&
            {{ oshrun -n 2 sh -c 'farside mpi "$0"; exit' "$0" & echo $! > launcher; wait $!; }}"#
        );
        let out = launch(&script, &program).succeeds().out;
        let launcher = std::fs::read_to_string(program.directory.path().join("launcher")).unwrap();
        assert_eq!(out, if scope == 1 { &launcher } else { "0\n" }.repeat(2));
    }
}
