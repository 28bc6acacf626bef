//! The programs in `conformance/`, which check the library's results.

use farside_tests::{Program, oshrun, releases_of, run, source};

fn passes(file: &str, flags: &[&str], sizes: &[usize]) -> Program {
    let program = Program::build(file, flags);
    for &pes in sizes {
        assert_eq!(program.run(pes, &[]).succeeds().out, "passed\n");
    }
    program
}

/// Runs the program with each PE on its own virtual node, then on two nodes of two PEs.
fn passes_across_nodes(program: &Program) {
    for (pes, nodes) in [(3, "3"), (4, "2")] {
        let mut command = oshrun(pes);
        command.args(["--virtual-nodes", nodes]).arg(&program.path);
        assert_eq!(run(&mut command).succeeds().out, "passed\n");
    }
}

/// The same on libfabric's `tcp` provider, with one layout on each release.
fn passes_on_libfabric(program: &Program) {
    for (variables, (pes, nodes)) in releases_of("ofi").into_iter().zip([(3, "3"), (4, "2")]) {
        let mut command = program.on(pes, &[]);
        assert_eq!(
            run(command.envs(variables).env("FARSIDE_VIRTUAL_NODES", nodes)).succeeds().out,
            "passed\n"
        );
    }
}

/// Runs the program on two nodes that were dealt two PEs at a time. One has PEs 0, 1 and 4, which no stride describes.
fn passes_dealt_out(program: &Program) {
    assert_eq!(program.run_with("--virtual-nodes 2:cyclic=2", 5, &[]).succeeds().out, "passed\n");
}

/// The program must raise no false alarm under `--check`, and must pass under `--reorder`.
fn passes_inspected(program: &Program) {
    for (options, pes) in
        [("--check", 3), ("--reorder=1", 3), ("--reorder=2 --virtual-nodes 2:cyclic", 4)]
    {
        assert_eq!(program.run_with(options, pes, &[]).succeeds().out, "passed\n");
    }
}

/// Nor may it raise one when it is instrumented.
fn passes_instrumented(file: &str) {
    let program = Program::build(file, &["--check", "-O0"]);
    for (options, pes) in [("--check", 3), ("--check --virtual-nodes 2", 2)] {
        assert_eq!(program.run_with(options, pes, &[]).succeeds().out, "passed\n");
    }
}

/// Two PEs can have a core each, and eleven need a second level in every barrier.
macro_rules! programs {
    ($($name:ident $flags:expr),*) => {$(
        #[test]
        fn $name() {
            let file = concat!("conformance/", stringify!($name), ".c");
            let program = passes(file, &$flags, &[1, 2, 3, 4, 11]);
            passes_across_nodes(&program);
            passes_on_libfabric(&program);
            passes_dealt_out(&program);
            assert_eq!(program.run_with("--virtual-nodes 16", 16, &[]).succeeds().out, "passed\n");
            passes_inspected(&program);
            passes_instrumented(file);
        }
    )*};
}

// The larger programs compile for minutes when optimised.
programs!(
    atomics["-O0"], collectives["-O0"], extensions[], heap[], large["-O2"], litmus["-O2"], locks[], mailboxes[], nonblocking[], plans[],
    reductions["-O0"], rma["-O0"], sessions[], setup[], soak[], statics[], teams[], threads[], waits["-O0"]
);

#[test]
fn the_inline_forms_give_the_same_results() {
    for (name, level) in [("rma", "-Og"), ("atomics", "-Og"), ("litmus", "-O3"), ("setup", "-O2")] {
        passes_across_nodes(&passes(
            &format!("conformance/{name}.c"),
            &["--inline", level],
            &[2, 3],
        ));
    }
}

#[test]
fn inline_code_reads_high_rows_and_the_first_address_map_is_still_filled() {
    passes("programs/address_maps.c", &["--inline"], &[2]);
}

#[test]
fn static_data_is_symmetric_however_the_program_is_linked() {
    let mut ways = vec![
        vec!["-no-pie"],
        vec!["-static"],
        vec!["-static-pie"],
        vec!["-Wl,-z,now"],
        vec!["-Wl,-z,norelro"],
        vec!["-fuse-ld=gold"],
        vec!["--inline", "-no-pie"],
    ];
    ways.extend(cfg!(target_arch = "x86_64").then(|| vec!["-mcmodel=medium"]));
    ways.iter().for_each(|flags| _ = passes("conformance/statics.c", flags, &[3]));
}

#[test]
fn a_program_started_alone_is_one_pe() {
    let program = Program::build("conformance/setup.c", &[]);
    assert_eq!(run(&mut std::process::Command::new(&program.path)).succeeds().out, "passed\n");
}

#[test]
fn hundreds_of_pes_run() {
    passes("programs/many.c", &[], &[65, 256]);
}

#[test]
fn counts_may_pass_two_to_the_31() {
    passes("programs/large_counts.c", &[], &[2]);
}

#[test]
fn the_halo_example_gets_the_right_answer() {
    let program = Program::build("../examples/halo.c", &[]);
    for pes in [1, 2, 7] {
        assert!(program.run(pes, &["50", "300"]).succeeds().out.ends_with(", correct\n"));
    }
    assert!(
        program
            .run_with("--check --reorder=1", 3, &["50", "100"])
            .succeeds()
            .out
            .ends_with(", correct\n")
    );
    Program::build("../examples/halo.c", &["--check"])
        .run_with("--check", 3, &["50", "100"])
        .succeeds();
    program.run(3, &["2"]).ends_with(2, &["usage"]);
}

#[test]
fn the_nonblocking_examples_get_the_right_answers() {
    for (name, arguments) in [("transpose", ["20", "30"]), ("cg", ["300", "2"])] {
        let program = Program::build(&format!("../examples/{name}.c"), &[]);
        for pes in [1, 2, 9] {
            assert!(program.run(pes, &arguments).succeeds().out.ends_with(", correct\n"));
        }
        assert!(
            program
                .run_with("--check --reorder=1", 3, &arguments)
                .succeeds()
                .out
                .ends_with(", correct\n")
        );
        Program::build(&format!("../examples/{name}.c"), &["--check"])
            .run_with("--check", 3, &arguments)
            .succeeds();
        program.run(2, &["0"]).ends_with(2, &["usage"]);
    }
}

#[test]
fn each_row_of_the_memory_model_has_its_litmus_test() {
    let read = |path| std::fs::read_to_string(source(path)).unwrap();
    let (page, program) = (read("../docs/memory-model.md"), read("conformance/litmus.c"));
    let [mut rows, on_a_gpu] =
        <[_; 2]>::from(page.split_once("## On a GPU").unwrap()).map(|part| {
            part.lines()
                .filter_map(|line| Some(line.strip_suffix("` |")?.rsplit_once('`')?.1))
                .collect::<Vec<_>>()
        });
    let kernels = read("gpu/kernels.cu");
    assert!(
        on_a_gpu.len() > 4
            && on_a_gpu.iter().all(|name| kernels.contains(&format!("__global__ void {name}(")))
    );
    let list = program.split_once("rows[])(void) = {").unwrap().1.split_once('}').unwrap().0;
    let mut tests: Vec<_> = list.split([',', ' ', '\n']).filter(|name| !name.is_empty()).collect();
    rows.sort();
    tests.sort();
    assert_eq!(rows, tests);
}
