//! The whole programs that the manual shows.

use farside_tests::{Program, on_cluster, prefix, run, shell, source};

#[test]
fn the_program_in_the_page_on_plans_gets_the_right_sums() {
    let page = std::fs::read_to_string(source("../docs/plans.md")).unwrap();
    let text = page.split_once("```c\n").unwrap().1.split_once("```").unwrap().0;
    assert!(std::fs::read_to_string(source("../examples/plan.c")).unwrap().ends_with(text));
    let program = Program::build("../examples/plan.c", &["-g"]);
    for (options, pes) in
        [("", 1), ("", 4), ("--virtual-nodes 2", 4), ("--check", 3), ("--reorder=1", 3)]
    {
        let sum = 100 * pes * (pes + 1) / 2;
        let expected: Vec<_> = (0..pes).map(|pe| format!("PE {pe} has the sum {sum}")).collect();
        assert_eq!(program.run_with(options, pes, &[]).succeeds().sorted_lines(), expected);
    }
}

#[test]
fn the_program_in_the_page_on_hangs_gets_the_report_that_is_shown() {
    let page = std::fs::read_to_string(source("../docs/hangs.md")).unwrap();
    let block = |kind| page.split_once(kind).unwrap().1.split_once("```").unwrap().0;
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("gather.c"), block("```c\n")).unwrap();
    let (commands, shown): (Vec<_>, Vec<_>) =
        block("```console\n").lines().partition(|line| line.starts_with("$ "));
    let script = commands.join("\n").replace("$ ", "");
    let outcome = run(shell(&script).current_dir(directory.path())).ends_with(124, &[]);
    assert_eq!(outcome.err.lines().collect::<Vec<_>>(), shown);
}

#[test]
fn the_program_in_the_page_on_python_runs_on_numpy_2() {
    let page = std::fs::read_to_string(source("../docs/python.md")).unwrap();
    let text = page.split_once("```python\n").unwrap().1.split_once("```").unwrap().0;
    let directory = tempfile::tempdir().unwrap();
    let program = Program { path: directory.path().join("heat.py"), directory };
    std::fs::write(&program.path, text).unwrap();
    let mut command = on_cluster(r#"python3 "$0""#, &program);
    let outcome = run(command.env("PYTHONPATH", xtask::pip::numpy().unwrap())).succeeds();
    assert_eq!((&*outcome.out, &*outcome.err), ("correct\n", ""));
}

#[test]
fn the_reference_pages_are_valid_and_their_examples_run() {
    let format = |page: &str| {
        let script = r#"groff -man -ww -Tascii -P-cbou -rLL=200n "man3/$0.3""#;
        let outcome = run(shell(script).arg(page).current_dir(prefix().join("share/man")));
        assert_eq!(outcome.err, "", "{page}");
        outcome.succeeds().out
    };
    for page in xtask::reference::PAGES {
        let file = format!("../docs/reference/{page}.c");
        let (text, example) = (format(page), std::fs::read_to_string(source(&file)).unwrap());
        assert!(example.lines().all(|line| text.contains(line.trim())), "{text}");
        match page {
            "shmemx_cuda" => drop(Program::build(&file, &["-c"])),
            "shmemx_uniqueid" => {
                drop(run(&mut on_cluster(r#""$0""#, &Program::build(&file, &[]))).succeeds())
            }
            _ => {
                drop(Program::build(&file, &[]).run_with("--check --reorder=1", 3, &[]).succeeds())
            }
        }
    }
    let example = std::fs::read_to_string(source("../docs/reference/shmemx_mailbox.c")).unwrap();
    assert!(std::fs::read_to_string(source("../docs/mailboxes.md")).unwrap().contains(&example));
    let prototype = "void shmemx_TYPENAME_iput_nbi(TYPE *dest, const TYPE *source, ptrdiff_t dst,";
    assert!(format("shmemx_iput_nbi").contains(prototype));
}
