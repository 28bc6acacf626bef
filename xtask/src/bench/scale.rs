//! The figures and the charts of collectives on large simulated jobs. The engine's own tests work them out, since
//! the simulation is no part of the library.

use super::lines::{Panel, draw};
use crate::root;
use anyhow::{Context, Result};
use std::path::Path;
use std::process::{Command, Stdio};

/// For each chart: its file, and each panel's name in the tests' output, title and unit of size.
const CHARTS: [(&str, [[&str; 3]; 4]); 2] = [
    (
        "scale.svg",
        [
            ["messages", "Messages of a PE in a call of 4 KiB: the engine", "nodes"],
            ["schedules", "The same: the schedules, with 128 PEs a node", "PEs"],
            ["connections", "Connections of a PE after all seven calls", "nodes"],
            ["memory", "Private memory of a PE, KiB", "nodes"],
        ],
    ),
    (
        "model.svg",
        [
            ["time on 40", "A model: µs for a reduction on 40 nodes", "bytes"],
            ["time on 1024", "A model: µs for a reduction on 1,024 nodes", "bytes"],
            ["ratio on 40", "A model: time / lower bound on 40 nodes", "bytes"],
            ["ratio on 1024", "A model: time / lower bound on 1,024 nodes", "bytes"],
        ],
    ),
];

/// Runs the simulations, prints their figures, and draws them in `directory`.
pub fn scale(directory: &Path) -> Result<()> {
    std::fs::create_dir_all(directory)
        .with_context(|| format!("cannot make {}", directory.display()))?;
    // One at a time, since the memory that is counted is the whole process's.
    let arguments =
        "test -p farside-core --lib -- scale::figures --ignored --nocapture --test-threads 1";
    let output = Command::new(env!("CARGO"))
        .args(arguments.split(' '))
        .current_dir(root())
        .stderr(Stdio::inherit())
        .output()?;
    anyhow::ensure!(output.status.success(), "the simulations failed");
    let output = String::from_utf8_lossy(&output.stdout);
    for (file, panels) in CHARTS {
        let panels = panels.into_iter().map(|[name, title, x_name]| {
            let mut panel = Panel {
                title,
                x_name,
                is_logarithmic: name.starts_with("time"),
                lines: Vec::new(),
            };
            for point in
                output.lines().filter_map(|line| line.strip_prefix(&format!("point\t{name}\t")))
            {
                let fields: Vec<_> = point.split('\t').collect();
                let (series, point) = (fields[0], [fields[1].parse()?, fields[2].parse()?]);
                match panel.lines.iter_mut().find(|line| line.0 == series) {
                    Some(line) => line.1.push(point),
                    None => panel.lines.push((series.into(), vec![point])),
                }
            }
            println!("{title}, by {x_name}");
            for (series, points) in &panel.lines {
                let points: Vec<_> = points.iter().map(|[x, y]| format!("{x}: {y:.2}")).collect();
                println!("  {series}: {}", points.join(", "));
            }
            Ok(panel)
        });
        std::fs::write(directory.join(file), draw(&panels.collect::<Result<Vec<_>>>()?))?;
    }
    Ok(())
}
