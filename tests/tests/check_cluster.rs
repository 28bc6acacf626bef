//! `farside check-cluster`.

use farside_tests::{Program, on_cluster, run};

#[test]
fn it_reports_on_two_hosts_and_refuses_one() {
    let program = Program::build("programs/two_nodes.c", &[]);
    let report = run(&mut on_cluster("farside check-cluster --host a,b", &program)).succeeds().out;
    assert_eq!(report.matches("with tcp on data").count(), 2, "{report}");
    assert_eq!(
        (report.matches(": passed\n").count(), report.matches("\n| `").count()),
        (10, 10),
        "{report}"
    );

    let outcome = run(&mut on_cluster("farside check-cluster", &program)).ends_with(1, &[]);
    assert!(outcome.out.contains("must be on different nodes"), "{outcome:?}");
    assert_eq!(std::fs::read_dir(&program.directory).unwrap().count(), 1);
}
