//! The whole programs that the manual shows.

use farside_tests::{Program, run, shell, source};

#[test]
fn the_program_in_the_page_on_plans_gets_the_right_sums() {
    let page = std::fs::read_to_string(source("../docs/plans.md")).unwrap();
    let text = page.split_once("```c\n").unwrap().1.split_once("```").unwrap().0;
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    let program = Program::build(file.path().to_str().unwrap(), &["-g"]);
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
