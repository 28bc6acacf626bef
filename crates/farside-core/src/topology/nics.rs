//! The machine's RDMA cards, as sysfs lists them.

use std::path::Path;

/// An RDMA card whose link is up.
#[derive(Debug, PartialEq)]
pub struct Nic {
    /// Its name for verbs, such as `mlx5_0`, or for Slingshot, such as `cxi0`.
    pub name: String,
    /// Whether it is one of Slingshot or EFA, which UCX drives poorly or not at all.
    pub needs_libfabric: bool,
    /// Its speed in Gb/s, or 0 if that is not known.
    pub rate: u32,
    /// How far it is from the caller's NUMA domain, in the units of `numactl --hardware`.
    pub distance: u32,
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// The number that a file starts with, as in `4: ACTIVE` or `200 Gb/sec (4X HDR)`.
fn number_in(file: &Path) -> Option<usize> {
    std::fs::read_to_string(file).ok()?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The cards under `sys`, which is `/sys`, as seen from this NUMA domain.
pub fn list(sys: &Path, domain: usize) -> Vec<Nic> {
    const ACTIVE: usize = 4;
    let distances =
        std::fs::read_to_string(sys.join(format!("devices/system/node/node{domain}/distance")));
    let distances: Vec<u32> =
        distances.iter().flat_map(|text| text.split_whitespace()).flat_map(str::parse).collect();
    let nic = |class: &str, name: String| {
        let directory = sys.join("class").join(class).join(&name);
        let ports = names_in(&directory.join("ports"))
            .into_iter()
            .map(|port| directory.join("ports").join(port));
        let active = ports.filter(|port| number_in(&port.join("state")) == Some(ACTIVE));
        let rate = active.map(|port| number_in(&port.join("rate")).unwrap_or(0) as u32).max();
        let driver = directory.join("device/driver").read_link().unwrap_or_default();
        let domain = number_in(&directory.join("device/numa_node"));
        Some(Nic {
            needs_libfabric: class == "cxi" || driver.ends_with("efa"),
            rate: if class == "cxi" { 0 } else { rate? },
            distance: domain.and_then(|domain| distances.get(domain).copied()).unwrap_or(0),
            name,
        })
    };
    let of_class = |class| {
        names_in(&sys.join("class").join(class))
            .into_iter()
            .filter_map(move |name| nic(class, name))
    };
    ["cxi", "infiniband"].into_iter().flat_map(of_class).collect()
}

/// The index of the card that a PE should use. It is one of the fastest, and of those one of the nearest. PEs with
/// consecutive numbers take turns among equally good cards.
pub fn choose(nics: &[&Nic], pe: usize) -> Option<usize> {
    let merit = |nic: &Nic| (nic.rate, std::cmp::Reverse(nic.distance));
    let best = nics.iter().map(|nic| merit(nic)).max()?;
    let equals: Vec<_> = (0..nics.len()).filter(|&index| merit(nics[index]) == best).collect();
    Some(equals[pe % equals.len()])
}

#[test]
fn each_pe_gets_a_fast_card_near_its_cores() {
    let sys = tempfile::tempdir().unwrap();
    let write = |path: String, text: &str| {
        let path = sys.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| std::fs::write(path, text))
            .unwrap();
    };
    write("devices/system/node/node1/distance".into(), "32 10\n");
    for (name, state, rate, domain) in [
        ("mlx5_0", "4: ACTIVE", "200 Gb/sec (4X HDR)", "0"),
        ("mlx5_1", "4: ACTIVE", "200 Gb/sec (4X HDR)", "1"),
        ("mlx5_2", "1: DOWN", "200 Gb/sec (4X HDR)", "1"),
        ("mlx5_3", "4: ACTIVE", "200 Gb/sec (4X HDR)", "1"),
        ("rdmap0s6", "4: ACTIVE", "2.5 Gb/sec (1X SDR)", "-1"),
    ] {
        for (file, text) in
            [("ports/1/state", state), ("ports/1/rate", rate), ("device/numa_node", domain)]
        {
            write(format!("class/infiniband/{name}/{file}"), text);
        }
    }
    std::os::unix::fs::symlink(
        "../../drivers/efa",
        sys.path().join("class/infiniband/rdmap0s6/device/driver"),
    )
    .unwrap();
    write("class/cxi/cxi0/device/numa_node".into(), "0");
    let nics = list(sys.path(), 1);
    let special: Vec<_> =
        nics.iter().filter(|nic| nic.needs_libfabric).map(|nic| &nic.name).collect();
    assert_eq!(special, ["cxi0", "rdmap0s6"]);
    let chosen = [0, 1, 2].map(|pe| &*nics[choose(&Vec::from_iter(&nics), pe).unwrap()].name);
    assert_eq!(chosen, ["mlx5_1", "mlx5_3", "mlx5_1"]);
}
