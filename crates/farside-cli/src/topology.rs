//! The cores of this machine, and how they are shared out among PEs.

use farside_core::sys::cpus;

/// The CPUs that this process may use, core by core, with the cores of a socket together.
pub fn cores() -> Vec<Vec<usize>> {
    let first_number = |cpu: usize, file: &str| -> Option<usize> {
        let text =
            std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}"))
                .ok()?;
        text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    };
    let place = |cpu| {
        let core = first_number(cpu, "thread_siblings_list").unwrap_or(cpu);
        (first_number(cpu, "physical_package_id"), core)
    };
    let mut cpus: Vec<_> = cpus::allowed().into_iter().map(|cpu| (place(cpu), cpu)).collect();
    cpus.sort();
    cpus.chunk_by(|a, b| a.0 == b.0).map(|core| core.iter().map(|cpu| cpu.1).collect()).collect()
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
