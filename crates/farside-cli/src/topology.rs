//! The cores of this machine, and how they are shared out among PEs.

use clap::ValueEnum;
use farside_core::api::cpus;
use std::fmt;
use std::path::Path;
use std::sync::LazyLock;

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
fn object_of(sysfs: &Path, cpu: usize, level: Level) -> Option<usize> {
    let directory = sysfs.join(format!("devices/system/cpu/cpu{cpu}"));
    let first_number = |file: &str| -> Option<usize> {
        let text = std::fs::read_to_string(directory.join(file)).ok()?;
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

/// The levels by which CPUs are sorted, so that neighbours in a list are near each other however the CPUs are numbered.
const ORDER: [Level; 4] = [Level::Socket, Level::Numa, Level::L3cache, Level::Core];

/// The ids of a CPU's objects at the levels of [`ORDER`], and its number.
type Cpu = ([Option<usize>; 4], usize);

fn sorted(sysfs: &Path, cpus: Vec<usize>) -> Vec<Cpu> {
    let read = |cpu| (ORDER.map(|level| object_of(sysfs, cpu, level)), cpu);
    let mut cpus: Vec<_> = cpus.into_iter().map(read).collect();
    cpus.sort();
    cpus
}

/// The CPUs that this process may use, in [`ORDER`], and grouped by their object at `level`.
pub fn objects(level: Level) -> Vec<Vec<usize>> {
    // Sorting reads about ten files for each CPU, so it is done once.
    static CPUS: LazyLock<Vec<Cpu>> = LazyLock::new(|| sorted("/sys".as_ref(), cpus::allowed()));
    objects_among("/sys".as_ref(), &CPUS, level)
}

fn objects_among(sysfs: &Path, cpus: &[Cpu], level: Level) -> Vec<Vec<usize>> {
    let known = ORDER.iter().position(|&other| other == level);
    let mut objects: Vec<(_, Vec<_>)> = Vec::new();
    for &(ids, cpu) in cpus {
        let id = known.map_or_else(|| object_of(sysfs, cpu, level), |index| ids[index]);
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

/// The CPUs of each PE, if there are enough. `objects` gives the CPUs of each of the machine's objects at a level.
///
/// Sockets, and the NUMA domains within them, get consecutive PEs in proportion to their cores. So no PE has a part of
/// two. Spare cores are shared out too, for a PE's threads.
pub fn share_out(
    objects: impl Fn(Level) -> Vec<Vec<usize>>,
    pes: usize,
) -> Option<Vec<Vec<usize>>> {
    let units =
        [Level::Core, Level::Hwthread].into_iter().map(&objects).find(|all| all.len() >= pes)?;
    Some(divide(&units, &[objects(Level::Socket), objects(Level::Numa)], pes))
}

/// Divides cores or hardware threads among `pes`, which are no more than they. `levels` holds the objects of each level
/// whose boundaries matter, from the largest.
fn divide(units: &[Vec<usize>], levels: &[Vec<Vec<usize>>], pes: usize) -> Vec<Vec<usize>> {
    let Some((objects, lower)) = levels.split_first() else {
        let boundary = |pe| pe * units.len() / pes;
        return (0..pes).map(|pe| units[boundary(pe)..boundary(pe + 1)].concat()).collect();
    };
    let object_of = |unit: &Vec<usize>| objects.iter().position(|cpus| cpus.contains(&unit[0]));
    let groups: Vec<_> = units.chunk_by(|a, b| object_of(a) == object_of(b)).collect();
    if pes < groups.len() {
        return divide(&Vec::from_iter(groups.iter().map(|group| group.concat())), &[], pes);
    }
    let (mut shares, mut passed) = (Vec::new(), 0);
    for group in groups {
        passed += group.len();
        let count = (pes * passed + units.len() / 2) / units.len() - shares.len();
        shares.extend(divide(group, lower, count));
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pes_get_whole_cores_then_hardware_threads_then_nothing() {
        let objects = |level| {
            let len = [(Level::Hwthread, 1), (Level::Core, 2)].iter().find(|row| row.0 == level);
            [0, 3, 1, 4, 2, 5].chunks(len.map_or(6, |row| row.1)).map(Vec::from).collect()
        };
        let share = |pes| share_out(objects, pes);
        assert_eq!(share(1), Some(vec![vec![0, 3, 1, 4, 2, 5]]));
        assert_eq!(share(2), Some(vec![vec![0, 3], vec![1, 4, 2, 5]]));
        assert_eq!(share(5), Some(vec![vec![0], vec![3], vec![1], vec![4], vec![2, 5]]));
        assert_eq!(share(7), None);
    }

    /// Two sockets of three NUMA domains of 24 cores with two threads each. As on many servers, neighbouring CPU
    /// numbers lie in different sockets and domains.
    const CORES: usize = 144;

    fn domain_of(cpu: usize) -> usize {
        cpu % 2 * 3 + cpu / 2 % 3
    }

    #[test]
    fn a_big_machine_is_shared_out_by_socket_and_numa_domain() {
        let sysfs = tempfile::tempdir().unwrap();
        for cpu in 0..2 * CORES {
            let directory = sysfs.path().join(format!("devices/system/cpu/cpu{cpu}"));
            for name in ["topology".into(), format!("node{}", domain_of(cpu))] {
                std::fs::create_dir_all(directory.join(name)).unwrap();
            }
            for (name, id) in
                [("physical_package_id", cpu % 2), ("thread_siblings_list", cpu % CORES)]
            {
                std::fs::write(directory.join("topology").join(name), format!("{id}\n")).unwrap();
            }
        }
        let machine = |allowed: fn(&usize) -> bool| {
            let cpus = sorted(sysfs.path(), (0..2 * CORES).filter(allowed).collect());
            let of_level = |&level| objects_among(sysfs.path(), &cpus, level);
            let levels: Vec<_> = Level::value_variants().iter().map(of_level).collect();
            move |pes| share_out(|level| levels[level as usize].clone(), pes).unwrap()
        };
        // For each PE, the domains that it may run in.
        let domains = |shares: &[Vec<usize>]| -> Vec<String> {
            let of_share = |cpus: &Vec<usize>| {
                let mut domains: Vec<_> =
                    cpus.iter().map(|&cpu| domain_of(cpu).to_string()).collect();
                domains.dedup();
                domains.concat()
            };
            shares.iter().map(of_share).collect()
        };
        let whole = machine(|_| true);
        assert_eq!(domains(&whole(2)), ["012", "345"]);
        assert_eq!(domains(&whole(5)), ["0", "1", "2", "3", "45"]);
        for pes in (6..=2 * CORES).step_by(7).chain([CORES, 2 * CORES]) {
            let (shares, mut cpus) = (domains(&whole(pes)), whole(pes).concat());
            cpus.sort();
            assert!(cpus.into_iter().eq(0..2 * CORES), "{pes} PEs have each CPU once");
            assert!(shares.is_sorted() && shares.iter().all(|domains| domains.len() == 1), "{pes}");
            let counts: Vec<_> = shares.chunk_by(|a, b| a == b).map(<[_]>::len).collect();
            assert!(counts.len() == 6 && counts.iter().all(|count| count.abs_diff(pes / 6) <= 1));
        }
        // A batch system has left this job 24 cores of one domain and 8 of another.
        let part = machine(|&cpu| domain_of(cpu) == 0 || domain_of(cpu) == 4 && cpu % CORES < 48);
        assert_eq!(domains(&part(4)), ["0", "0", "0", "4"]);
        assert!(
            (1..=64).all(|pes| part(pes).iter().filter(|cpus| !cpus.is_empty()).count() == pes)
        );
    }
}
