//! How many PEs run each program, and on which machines.

use super::hosts::{Host, HostList};
use super::options::{App, Options, usage_error};
use anyhow::{Context, Result, ensure};
use farside_core::api::limits::{MAX_JOB, MAX_PES};
use farside_core::api::say;
use std::collections::HashMap;

/// Consecutive PEs on one host.
pub struct RankBlock {
    pub host: String,
    pub pes: u32,
}

pub struct Placement {
    /// The number of PEs of each program.
    pub counts: Vec<u32>,
    /// The blocks, in the order of their PEs. Empty if no hosts were named, so that the job runs on
    /// this machine.
    pub blocks: Vec<RankBlock>,
}

/// Places the job that the options describe.
pub fn place(options: &Options) -> Result<Placement> {
    let mapping = options.map_by.unwrap_or_default();
    let per_node = options.per_node.or_else(|| mapping.per_node());
    let virtual_nodes = options.virtual_nodes.map(|nodes| nodes.count);
    let mut lists = options.apps().map(named_hosts).collect::<Result<Vec<_>>>()?;
    if per_node.is_some() && virtual_nodes.is_none() && lists.iter().all(Vec::is_empty) {
        lists[0] = allocated_hosts()?;
    }
    let list = |index: usize| &lists[if lists[index].is_empty() { 0 } else { index }];
    let count = |(index, app): (usize, &App)| {
        let nodes = virtual_nodes.unwrap_or(distinct(list(index)).len().max(1)) as u32;
        app.pes.unwrap_or(per_node.map_or(1, |count| count.saturating_mul(nodes)))
    };
    let counts: Vec<_> = options.apps().enumerate().map(count).collect();
    let total: usize = counts.iter().map(|&n| n as usize).sum();
    let is_local = lists.iter().all(Vec::is_empty);
    if total > if is_local { MAX_PES } else { MAX_JOB } {
        usage_error(format_args!(
            "{total} PEs: a job has 1 to {MAX_PES} PEs on one machine, and {MAX_JOB} on several"
        ));
    }
    let fill = |hosts: &[Host], pes| match per_node {
        Some(slots) => fill(
            &with_slots(distinct(hosts), slots),
            pes,
            mapping.by_node && mapping.per_object.is_none(),
        ),
        None => fill(hosts, pes, mapping.by_node),
    };
    let mut blocks = Vec::new();
    if is_local {
        let nodes = virtual_nodes.unwrap_or(1);
        if let Some(count) = per_node.filter(|&count| total > count as usize * nodes) {
            say(format_args!(
                "oshrun: no hosts are named, so all {total} PEs run on this machine, not {count}"
            ));
        }
    } else if lists[1..].iter().all(Vec::is_empty) {
        blocks = fill(&lists[0], total as u32)?;
    } else {
        ensure!(!lists[0].is_empty(), "a later program has hosts, so the first needs hosts too");
        for (index, &pes) in counts.iter().enumerate() {
            blocks.extend(fill(list(index), pes)?);
        }
    }
    Ok(Placement { counts, blocks })
}

/// The hosts that a program's own options name.
fn named_hosts(app: &App) -> Result<Vec<Host>> {
    let mut list = HostList::default();
    for text in &app.host {
        list.add(text).context("--host")?;
    }
    for file in &app.hostfile {
        list.read(file).with_context(|| format!("--hostfile {}", file.display()))?;
    }
    if !list.ignored.is_empty() {
        let keys = Vec::from_iter(list.ignored).join(", ");
        say(format_args!("oshrun: ignoring these settings of the hosts: {keys}"));
    }
    Ok(list.hosts)
}

/// The hosts of the enclosing Slurm or PBS allocation, or none unless it has more than one.
fn allocated_hosts() -> Result<Vec<Host>> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let mut list = HostList::default();
    if let Some(text) = variable("SLURM_JOB_NODELIST") {
        list.add(&text).context("SLURM_JOB_NODELIST")?;
    } else if let Some(file) = variable("PBS_NODEFILE") {
        list.read(file.as_ref()).with_context(|| format!("PBS_NODEFILE={file}"))?;
    }
    Ok(if distinct(&list.hosts).len() > 1 { list.hosts } else { Vec::new() })
}

/// For each host, in the order of first mention, the entries that name it.
fn distinct(hosts: &[Host]) -> Vec<Vec<&Host>> {
    let (mut groups, mut index) = (Vec::<Vec<_>>::new(), HashMap::new());
    for host in hosts {
        let at = *index.entry(host.name.to_ascii_lowercase()).or_insert(groups.len());
        groups.resize(groups.len().max(at + 1), Vec::new());
        groups[at].push(host);
    }
    groups
}

fn with_slots(groups: Vec<Vec<&Host>>, slots: u32) -> Vec<Host> {
    groups.iter().map(|group| Host { name: group[0].name.clone(), slots: Some(slots) }).collect()
}

/// Divides `pes` among the hosts. Each host gets a single block, because collectives are fastest
/// if a node's PEs are consecutive.
fn fill(hosts: &[Host], pes: u32, evenly: bool) -> Result<Vec<RankBlock>> {
    let slots: u64 = hosts.iter().filter_map(|host| host.slots).map(u64::from).sum();
    let open = hosts.iter().filter(|host| host.slots.is_none()).count() as u32;
    ensure!(open > 0 || slots >= pes.into(), "the hosts have room for {slots} PEs, not {pes}");
    let groups = distinct(hosts);
    let counts = if evenly {
        let room = |group: &Vec<&Host>| {
            group.iter().fold(0u32, |sum, host| sum.saturating_add(host.slots.unwrap_or(u32::MAX)))
        };
        share_evenly(&groups.iter().map(room).collect::<Vec<_>>(), pes)
    } else {
        let shared = u64::from(pes).saturating_sub(slots) as u32;
        let by_name = fill_in_turn(hosts, pes - shared, shared, open);
        groups.iter().map(|group| by_name[&group[0].name.to_ascii_lowercase()]).collect()
    };
    let blocks = groups
        .iter()
        .zip(counts)
        .map(|(group, pes)| RankBlock { host: group[0].name.clone(), pes });
    Ok(blocks.filter(|block| block.pes > 0).collect())
}

/// Counts the PEs of each host name. Entries with a slot count are filled in order until they hold
/// `fixed` PEs. The `open` entries without a count divide `shared` PEs evenly.
fn fill_in_turn(
    hosts: &[Host],
    mut fixed: u32,
    mut shared: u32,
    mut open: u32,
) -> HashMap<String, u32> {
    let mut counts = HashMap::new();
    for host in hosts {
        let (count, left) = match host.slots {
            Some(slots) => (slots.min(fixed), &mut fixed),
            None => (shared.div_ceil(open), &mut shared),
        };
        *left -= count;
        open -= u32::from(host.slots.is_none());
        *counts.entry(host.name.to_ascii_lowercase()).or_default() += count;
    }
    counts
}

/// Assigns the PEs round-robin to the hosts that still have room. The sum of `room` must be at
/// least `pes`.
fn share_evenly(room: &[u32], mut pes: u32) -> Vec<u32> {
    let (mut counts, mut open) = (vec![0; room.len()], Vec::from_iter(0..room.len()));
    while pes > 0 {
        for &host in open.iter().take(pes as usize) {
            counts[host] += 1;
            pes -= 1;
        }
        open.retain(|&host| counts[host] < room[host]);
    }
    counts
}
