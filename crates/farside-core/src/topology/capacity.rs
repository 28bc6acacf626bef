//! How much memory, address space and CPU time this process can have.

use crate::os::mapping::page_size;
use nix::sys::resource::{Resource, getrlimit};
use std::fs::read_to_string;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The machine's memory and swap.
pub fn total_memory() -> usize {
    // SAFETY: zeros are a valid `sysinfo`, and the call only fills it in.
    let info = unsafe {
        let mut info: libc::sysinfo = std::mem::zeroed();
        libc::sysinfo(&mut info);
        info
    };
    (info.totalram + info.totalswap) as usize * info.mem_unit as usize
}

/// The most memory that this process could ever have: the machine's, or the limit of its control
/// group.
pub fn memory_limit() -> usize {
    let limit = |group: Cgroup| group.memory_limit();
    groups(Path::new("/"), "memory").into_iter().filter_map(limit).fold(total_memory(), usize::min)
}

/// Whether the kernel enforces its commit limit (`vm.overcommit_memory=2`). Touching a shared page
/// beyond that limit raises SIGBUS.
pub fn is_overcommit_off() -> bool {
    first_number(Path::new("/proc/sys/vm/overcommit_memory")) == Some(2)
}

/// A control group's limit on CPU time.
#[derive(Debug, PartialEq)]
pub struct CpuQuota {
    /// Identifies the control group. Processes that share the limit have the same value.
    pub group: u64,
    /// How many CPUs the group's processes can keep busy together.
    pub cpus: f64,
}

/// The tightest limit on this process's CPU time, if it has one.
pub fn cpu_quota() -> Option<CpuQuota> {
    cpu_quota_under(Path::new("/"))
}

/// How many bytes could be committed now without triggering the out-of-memory killer.
pub fn available_memory() -> usize {
    available_under(Path::new("/")).unwrap_or_else(total_memory)
}

/// How many more bytes of address space `ulimit -v` allows, if it is set.
pub fn address_space_left() -> Option<usize> {
    let (limit, _) = getrlimit(Resource::RLIMIT_AS).ok()?;
    (limit != libc::RLIM_INFINITY).then(|| {
        let pages = first_number(Path::new("/proc/self/statm")).unwrap_or(0);
        (limit as usize).saturating_sub(pages * page_size())
    })
}

fn available_under(root: &Path) -> Option<usize> {
    let meminfo = read_to_string(root.join("proc/meminfo")).ok()?;
    let machine = (field(&meminfo, "MemAvailable:")? + field(&meminfo, "SwapFree:")?) << 10;
    Some(groups(root, "memory").iter().filter_map(Cgroup::memory_left).fold(machine, usize::min))
}

fn cpu_quota_under(root: &Path) -> Option<CpuQuota> {
    groups(root, "cpu")
        .iter()
        .filter_map(Cgroup::cpu_quota)
        .min_by(|a, b| a.cpus.total_cmp(&b.cpus))
}

/// A control group.
struct Cgroup {
    directory: PathBuf,
    is_version_2: bool,
}

/// This process's control groups for one controller, with their ancestors.
fn groups(root: &Path, controller: &str) -> Vec<Cgroup> {
    let mut groups = Vec::new();
    for line in read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let Some((controllers, path)) =
            line.split_once(':').and_then(|(_, rest)| rest.split_once(":/"))
        else {
            continue;
        };
        let is_version_2 = controllers.is_empty();
        if is_version_2 || controllers.split(',').any(|name| name == controller) {
            let mount = root.join("sys/fs/cgroup").join(controllers);
            let group = |path| Cgroup { directory: mount.join(path), is_version_2 };
            groups.extend(Path::new(path).ancestors().map(group));
        }
    }
    groups
}

impl Cgroup {
    /// The path of a control file, which is called `new` in cgroup version 2 and `old` in version
    /// 1.
    fn file(&self, new: &str, old: &str) -> PathBuf {
        self.directory.join(if self.is_version_2 { new } else { old })
    }

    fn memory_limit(&self) -> Option<usize> {
        first_number(&self.file("memory.max", "memory.limit_in_bytes"))
            .filter(|&limit| limit < 1 << 60)
    }

    /// The bytes left under the group's limit. File cache can be reclaimed, so it counts as free.
    fn memory_left(&self) -> Option<usize> {
        let (limit, prefix) = (self.memory_limit()?, if self.is_version_2 { "" } else { "total_" });
        let stat = read_to_string(self.directory.join("memory.stat")).ok()?;
        let cache = |list| field(&stat, &format!("{prefix}{list}_file")).unwrap_or(0);
        let used = first_number(&self.file("memory.current", "memory.usage_in_bytes"))?;
        Some((limit + cache("active") + cache("inactive")).saturating_sub(used))
    }

    /// `cpu.max` holds the quota and then the period. With no limit, the quota is `max`, or -1
    /// under version 1.
    fn cpu_quota(&self) -> Option<CpuQuota> {
        let quota = first_number(&self.file("cpu.max", "cpu.cfs_quota_us"))?;
        let period = read_to_string(self.file("cpu.max", "cpu.cfs_period_us")).ok()?;
        let period: f64 = period.split_whitespace().last()?.parse().ok()?;
        Some(CpuQuota { group: self.directory.metadata().ok()?.ino(), cpus: quota as f64 / period })
    }
}

fn first_number(file: &Path) -> Option<usize> {
    read_to_string(file).ok()?.split_whitespace().next()?.parse().ok()
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    fn machine_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemAvailable: 1000 kB\nSwapFree: 24 kB\n");
        for (name, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        root
    }

    fn available_with(files: &[(&str, &str)]) -> Option<usize> {
        super::available_under(machine_with(files).path())
    }

    #[test]
    fn the_tightest_cpu_quota_counts() {
        let cpus = |files: &[_]| super::cpu_quota_under(machine_with(files).path()).map(|q| q.cpus);
        let mut files = vec![
            ("proc/self/cgroup", "0::/job/step\n3:cpu,cpuacct:/old\n"),
            ("sys/fs/cgroup/job/step/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_quota_us", "-1\n"),
        ];
        assert_eq!(cpus(&files), None);
        files.push(("sys/fs/cgroup/job/cpu.max", "250000 100000\n"));
        assert_eq!(cpus(&files), Some(2.5));
        files.push(("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "25000\n"));
        files.push(("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n"));
        assert_eq!(cpus(&files), Some(0.5));
    }

    #[test]
    fn the_tightest_control_group_bounds_the_machine() {
        assert_eq!(available_with(&[]), Some(1 << 20));
        let version_2 = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            ("sys/fs/cgroup/job/memory.current", "3000\n"),
            ("sys/fs/cgroup/job/memory.stat", "inactive_file 100\nactive_file 20\n"),
        ];
        assert_eq!(available_with(&version_2), Some(2120));
        let version_1_in_a_container = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "300\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 7\n"),
        ];
        assert_eq!(available_with(&version_1_in_a_container), Some(607));
    }
}
