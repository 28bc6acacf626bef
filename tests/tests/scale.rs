//! Real jobs of many PEs, by counts. The engine's simulation goes on to thousands of nodes.

use farside_tests::Program;

fn passes(case: &str, pes: usize, nodes: usize) {
    let program = Program::build("programs/scale.c", &[]);
    let outcome = program.run_with(&format!("--virtual-nodes {nodes}"), pes, &[case]);
    assert_eq!(outcome.succeeds().out, "passed\n");
}

#[test]
fn collectives_and_contexts_open_few_sockets_on_32_nodes() {
    passes("collectives", 32, 32);
}

#[test]
fn a_flood_to_every_pe_is_batched_by_node() {
    passes("flood", 80, 2);
}

#[test]
fn a_pe_that_waits_for_another_node_sleeps_until_it_is_woken() {
    passes("sleeps", 4, 2);
}
