//! The cores of this machine, and how they are shared out among PEs.

use clap::ValueEnum;
use farside_core::api::cpus;
use std::fmt;

/// A kind of object that holds CPUs, from the smallest to the largest. The names are hwloc's.
#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
pub enum Level {
    #[value(alias = "thread")]
    Hwthread,
    Core,
    L1cache,
    L2cache,
    L3cache,
    Numa,
    #[value(alias = "package")]
    Socket,
}

impl fmt::Display for Level {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// An id of the object at `level` that holds `cpu`. It is `None` if sysfs does not say, and all
/// such CPUs count as one object.
fn object_of(cpu: usize, level: Level) -> Option<usize> {
    let directory = format!("/sys/devices/system/cpu/cpu{cpu}");
    let first_number = |file: &str| -> Option<usize> {
        let text = std::fs::read_to_string(format!("{directory}/{file}")).ok()?;
        text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    };
    let cache = |wanted| {
        let levels = (0..).map_while(|index| first_number(&format!("cache/index{index}/level")));
        let index = levels.enumerate().find(|&(_, level)| level == wanted)?.0;
        first_number(&format!("cache/index{index}/shared_cpu_list"))
    };
    match level {
        Level::Hwthread => Some(cpu),
        Level::Core => first_number("topology/thread_siblings_list").or(Some(cpu)),
        Level::L1cache => cache(1),
        Level::L2cache => cache(2),
        Level::L3cache => cache(3),
        Level::Numa => std::fs::read_dir(&directory)
            .ok()?
            .find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok()),
        Level::Socket => first_number("topology/physical_package_id"),
    }
}

/// The CPUs that this process may use, grouped by their object at `level`. They are sorted by
/// socket and then by core.
pub fn objects(level: Level) -> Vec<Vec<usize>> {
    let mut cpus = cpus::allowed();
    cpus.sort_by_cached_key(|&cpu| [Level::Socket, Level::Core].map(|level| object_of(cpu, level)));
    let mut objects: Vec<(_, Vec<_>)> = Vec::new();
    for cpu in cpus {
        let id = object_of(cpu, level);
        match objects.iter_mut().rfind(|(other, _)| *other == id) {
            Some((_, members)) => members.push(cpu),
            None => objects.push((id, vec![cpu])),
        }
    }
    objects.into_iter().map(|(_, members)| members).collect()
}

/// CPUs as the kernel lists them: `0-3,8`.
pub fn list(cpus: &[usize]) -> String {
    let mut cpus = cpus.to_vec();
    cpus.sort();
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

/// The CPUs of each PE, if there are enough. Spare cores are shared out too, for a PE's threads.
pub fn share_out(cores: &[Vec<usize>], pes: usize) -> Option<Vec<Vec<usize>>> {
    let threads: Vec<Vec<usize>> = cores.iter().flatten().map(|&cpu| vec![cpu]).collect();
    let units = [cores, &threads].into_iter().find(|units| units.len() >= pes)?;
    let boundary = |pe| pe * units.len() / pes;
    Some((0..pes).map(|pe| units[boundary(pe)..boundary(pe + 1)].concat()).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn pes_get_whole_cores_then_hardware_threads_then_nothing() {
        let share = |pes| super::share_out(&[vec![0, 3], vec![1, 4], vec![2, 5]], pes);
        assert_eq!(share(1), Some(vec![vec![0, 3, 1, 4, 2, 5]]));
        assert_eq!(share(2), Some(vec![vec![0, 3], vec![1, 4, 2, 5]]));
        assert_eq!(share(5), Some(vec![vec![0], vec![3], vec![1], vec![4], vec![2, 5]]));
        assert_eq!(share(7), None);
    }
}
