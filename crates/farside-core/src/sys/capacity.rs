//! How much memory and address space this process can have.

use super::mapping::page_size;
use nix::sys::resource::{Resource, getrlimit};
use std::fs::read_to_string;
use std::path::Path;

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

/// What could be committed now without waking the out-of-memory killer.
pub fn available_memory() -> usize {
    available_under(Path::new("/")).unwrap_or_else(total_memory)
}

/// What `ulimit -v` still allows, if it is set.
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
    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    Some(groups.lines().filter_map(|line| left_in_group(root, line)).fold(machine, usize::min))
}

/// The least room under the limits of a control group and its ancestors. File cache can be
/// reclaimed, so it counts as room.
fn left_in_group(root: &Path, line: &str) -> Option<usize> {
    let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
    let (mount, limit, usage, prefix) = match controllers {
        "" => ("", "memory.max", "memory.current", ""),
        "memory" => ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        _ => return None,
    };
    let left = |group: &Path| {
        let group = root.join("sys/fs/cgroup").join(mount).join(group);
        let limit = first_number(&group.join(limit)).filter(|&limit| limit < 1 << 60)?;
        let stat = read_to_string(group.join("memory.stat")).ok()?;
        let cache = |list| field(&stat, &format!("{prefix}{list}_file")).unwrap_or(0);
        let used = first_number(&group.join(usage))?;
        Some((limit + cache("active") + cache("inactive")).saturating_sub(used))
    };
    Path::new(group).ancestors().filter_map(left).min()
}

fn first_number(file: &Path) -> Option<usize> {
    read_to_string(file).ok()?.split_whitespace().next()?.parse().ok()
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    fn available_with(files: &[(&str, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemAvailable: 1000 kB\nSwapFree: 24 kB\n");
        for (name, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        super::available_under(root.path())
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
