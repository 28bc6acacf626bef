//! How the costs of collectives grow with the job: the real engine on up to 4,096 nodes, and the schedules on up to 2^20 PEs.
//!
//! `cargo xtask scale` runs the ignored tests, which take minutes, and draws what they print.

use super::Job;
use crate::schedule::model::{self, Cost, calls, lower_bound};
use crate::schedule::{CollectiveOp, RankLayout};
use crate::transport::simulated::Fabric;
use std::sync::Mutex;

/// The most that any PE has used, with one PE on each node.
#[derive(Debug, Default)]
struct Counts {
    /// For each of the [`calls`].
    messages: [usize; 7],
    /// In the whole job.
    endpoints: usize,
    /// The bytes of this process's heap in use at the end, for each PE. That includes the simulated network's.
    memory: usize,
}

fn heap_in_use() -> usize {
    // SAFETY: it only reads the allocator's counts.
    let counts = unsafe { libc::mallinfo2() };
    counts.uordblks + counts.hblkhd
}

fn run_engine(nodes: usize, len: usize) -> Counts {
    crate::os::descriptor::allow(4 * nodes as u64 + 1024);
    let (counts, heap) = (Mutex::new(Counts::default()), heap_in_use());
    let traffic = Job { fabric: Fabric::VERBS, ..Job::new(1, nodes) }.run(|process| {
        let blocks = [(); 2].map(|()| process.allocate(len + nodes));
        for (index, (_, call)) in calls(len, nodes).into_iter().enumerate() {
            let before = process.transport.traffic().messages;
            process.call(call, blocks);
            let most = &mut counts.lock().unwrap().messages[index];
            *most = (process.transport.traffic().messages - before).max(*most);
        }
        process.barrier();
        if process.me == 0 {
            counts.lock().unwrap().memory = heap_in_use().saturating_sub(heap) / nodes;
        }
    });
    let endpoints = traffic.iter().map(|traffic| traffic.endpoints).max().unwrap();
    let counts = Counts { endpoints, ..counts.into_inner().unwrap() };
    let log = nodes.next_power_of_two().ilog2() as usize;
    let [barrier, broadcast, reduce, scan, fcollect, collect, alltoall] = counts.messages;
    assert!(barrier <= reduce && collect <= 2 * log, "{counts:?}");
    assert!(
        [broadcast, reduce, scan, fcollect, alltoall].iter().all(|&messages| messages <= log + 1),
        "{counts:?}"
    );
    assert!(counts.endpoints <= 4 * log, "{counts:?}");
    counts
}

#[test]
fn the_engine_sends_and_connects_by_the_logarithm_of_the_nodes() {
    for nodes in [8, 40, 256] {
        run_engine(nodes, 4 << 10);
    }
}

/// Runs a call's schedules, and checks their counts.
fn run_schedules(call: CollectiveOp, layout: &RankLayout) -> Cost {
    let cost = model::run(call, layout);
    let (members, is_long) = match call {
        CollectiveOp::Alltoall { len } => (layout.size(), len > 1024),
        _ => (layout.nodes(), false),
    };
    let log = members.next_power_of_two().ilog2() as usize;
    assert!(
        is_long || cost.messages <= 7 * log && cost.peers <= 8 * log,
        "{call:?} on {layout:?}: {cost:?}"
    );
    cost
}

#[test]
fn schedules_stay_logarithmic_and_near_the_lower_bound() {
    for nodes in [2, 3, 7, 40, 256] {
        for len in [8, 4 << 10, 256 << 10, 16 << 20] {
            for (name, call) in calls(len, nodes) {
                let ratio = run_schedules(call, &RankLayout::uniform(nodes, 1)).time as f64
                    / lower_bound(call, nodes) as f64;
                assert!(
                    ratio < if len <= 4 << 10 { 2.1 } else { 4.0 },
                    "{name} of {len} on {nodes}: {ratio}"
                );
            }
        }
    }
    for (_, call) in calls(4 << 10, 1 << 14) {
        run_schedules(call, &RankLayout::uniform(1 << 7, 1 << 7));
    }
}

/// Prints one point of a chart.
fn point(chart: &str, series: &str, x: usize, y: f64) {
    println!("\npoint\t{chart}\t{series}\t{x}\t{y}");
}

#[test]
#[ignore = "it takes minutes"]
fn figures_of_the_engine() {
    for nodes in [4, 16, 64, 256, 1024, 4096] {
        let counts = run_engine(nodes, 4 << 10);
        for ((name, _), messages) in calls(0, nodes).into_iter().zip(counts.messages) {
            point("messages", name, nodes, messages as f64);
        }
        point("connections", "all", nodes, counts.endpoints as f64);
        point("memory", "all", nodes, counts.memory as f64 / 1024.0);
    }
}

#[test]
#[ignore = "it takes minutes"]
fn figures_of_the_schedules() {
    const PES_PER_NODE: usize = 128;
    for nodes in [2, 8, 32, 128, 512, 2048, 8192] {
        let layout = RankLayout::uniform(nodes, PES_PER_NODE);
        for (name, call) in calls(4 << 10, layout.size()) {
            point("schedules", name, layout.size(), run_schedules(call, &layout).messages as f64);
        }
    }
    for nodes in [40, 1024] {
        for len in (3..=28).map(|log| 1 << log) {
            for (name, call) in calls(len, nodes) {
                let time = run_schedules(call, &RankLayout::uniform(nodes, 1)).time as f64;
                let bound = lower_bound(call, nodes) as f64;
                point(&format!("ratio on {nodes}"), name, len, time / bound);
                if name == "reduce" {
                    for (series, time) in [(name, time), ("bound", bound)] {
                        point(
                            &format!("time on {nodes}"),
                            series,
                            len,
                            time / model::BYTES_IN_A_MICROSECOND,
                        );
                    }
                }
            }
        }
    }
}
