//! The variables, and machines that limit what a job may do.

use farside_tests::{Program, Running, run, shell, tool};
use std::os::unix::fs::MetadataExt;

fn allocate() -> Program {
    Program::build("programs/allocate.c", &[])
}

#[test]
fn the_symmetric_size_is_the_heaps_size() {
    let program = allocate();
    for (name, value, fits, too_much) in [
        ("SHMEM_SYMMETRIC_SIZE", "3.1M", "3250586", "3300000"),
        ("SHMEM_SYMMETRIC_SIZE", " .5m\r", "524288", "524289"),
        ("SMA_SYMMETRIC_SIZE", "20kk", "20480", "20481"),
    ] {
        let outcome = run(program.on(2, &[fits, too_much, fits]).env(name, value));
        let outcome = outcome.ends_with(0, &["PE 0: shmem_malloc: no room for", too_much]);
        assert_eq!(outcome.out.matches(&format!("{fits} yes")).count(), 4);
        assert_eq!(outcome.out.matches(&format!("{too_much} no")).count(), 2);
    }
    let both = [("SHMEM_SYMMETRIC_SIZE", "0"), ("SMA_SYMMETRIC_SIZE", "abc")];
    assert_eq!(run(program.on(1, &["8"]).envs(both)).succeeds().out, "8 no\n");
}

#[test]
fn a_size_that_is_none_or_cannot_be_had_is_an_error() {
    let program = allocate();
    let with = |value| run(program.on(2, &[]).env("SHMEM_SYMMETRIC_SIZE", value));
    with("abc").ends_with(1, &["shmem_init_thread: SHMEM_SYMMETRIC_SIZE=\"abc\" is not a size"]);
    with("4000000t").ends_with(1, &["cannot reserve", "symmetric heap"]);
}

#[test]
fn more_than_memory_can_back_is_null_on_every_pe() {
    let program = allocate();
    for (commits, reason) in [("off", "bytes of memory at most"), ("on", "2 PEs share a machine")] {
        let settings = [("SHMEM_SYMMETRIC_SIZE", "5t"), ("FARSIDE_COMMIT_HEAP", commits)];
        let outcome = run(program.on(2, &["0x40000000000", "100"]).envs(settings));
        assert_eq!(
            outcome.ends_with(0, &["no room for", reason]).sorted_lines(),
            ["0x40000000000 no", "0x40000000000 no", "100 yes", "100 yes"]
        );
    }
}

#[test]
fn an_empty_variable_is_unset_and_a_trace_of_0_is_off() {
    let program = allocate();
    let info = run(program.on(1, &[]).env("SHMEM_INFO", "1")).succeeds().out;
    let names: Vec<_> = info
        .lines()
        .filter(|line| line.ends_with(')'))
        .filter_map(|line| line.split_whitespace().next())
        .collect();
    assert!(names.contains(&"FARSIDE_TRACE") && names.len() >= 10, "{info}");
    for (empty, off) in [("", "0"), (" \r", "Off"), ("", "")] {
        let mut command = program.on(2, &["100"]);
        command.envs(names.iter().map(|name| (name, empty))).env("FARSIDE_TRACE", off);
        let outcome = run(&mut command).succeeds();
        assert_eq!((&*outcome.out, &*outcome.err), ("100 yes\n100 yes\n", ""));
        assert_eq!(program.directory.path().read_dir().unwrap().count(), 1);
    }
    let settings = [("SHMEM_SYMMETRIC_SIZE", ""), ("SMA_SYMMETRIC_SIZE", "1k")];
    assert_eq!(run(program.on(1, &["2000"]).envs(settings)).succeeds().out, "2000 no\n");
}

#[test]
fn a_control_groups_limits_on_cpu_time_and_memory_count() {
    let program = allocate();
    let with = |quota| {
        let script = format!(
            r#"unshare -rm sh -c 'mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup &&
                echo {quota} 100000 > cpu.max && echo 100000000 > memory.max &&
                exec oshrun -n 1 "$0" 90000000 200000000' "$0""#
        );
        run(shell(&script).arg(&program.path).env("SHMEM_DEBUG", "1"))
    };
    assert_eq!(with("max").ends_with(0, &["enough CPUs"]).out, "90000000 yes\n200000000 no\n");
    with("50000").ends_with(0, &["more PEs than CPUs"]);
}

#[test]
fn the_switches_are_on_when_set_to_anything() {
    let program = allocate();
    let with = |name| run(program.on(2, &[]).env(name, "0")).succeeds();
    let plain = with("UNRELATED");
    assert!(plain.out.is_empty() && plain.err.is_empty());
    assert_eq!(with("SHMEM_VERSION").out.matches("OpenSHMEM 1.6").count(), 1);
    assert_eq!(with("SMA_INFO").out.matches("SHMEM_SYMMETRIC_SIZE (unset)").count(), 1);
    with("SHMEM_DEBUG").ends_with(0, &["PE 1: heap of up to"]);
}

#[test]
fn limits_on_address_space_and_file_size_shrink_the_heap() {
    let program = allocate();
    for limit in ["ulimit -v 1000000", "ulimit -f 1000000"] {
        let script = format!(r#"{limit}; oshrun -n 4 "$0" 60000000 2000000000"#);
        let outcome = run(shell(&script).arg(&program.path)).succeeds();
        assert_eq!(outcome.sorted_lines(), [["2000000000 no"; 4], ["60000000 yes"; 4]].concat());
    }
    let script = r#"ulimit -v 1000000; SHMEM_SYMMETRIC_SIZE=1G oshrun -n 2 "$0""#;
    run(shell(script).arg(&program.path))
        .ends_with(1, &["cannot reserve 1073741824 bytes", "ulimit -v"]);
}

#[test]
fn a_job_needs_no_ptrace_rights_no_files_and_no_network() {
    assert_eq!(Program::build("programs/confined.c", &[]).run(2, &[]).succeeds().out, "passed\n");
}

#[test]
fn an_idle_pe_is_small_has_one_thread_listens_nowhere_and_keeps_its_memory_private() {
    let program = Program::build("programs/endings.c", &[]);
    let mut job = Running::start(&mut program.on(4, &["compute", "barrier"]));
    for pid in job.until("\n", 4).lines().map(|line| line.strip_prefix("pid ").unwrap()) {
        let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let figure = |file, name| -> usize {
            read(file)
                .split_whitespace()
                .skip_while(|&word| word != name)
                .nth(1)
                .unwrap()
                .parse()
                .unwrap()
        };
        assert!(figure("smaps_rollup", "Pss:") + figure("status", "VmPTE:") < 4096);
        assert_eq!(figure("status", "Threads:"), 1);
        // A tool that reads all that it can, as Valgrind does, would allocate it all.
        let size = |row: &str| {
            let [start, end] = [0, 1]
                .map(|i| usize::from_str_radix(row.split(['-', ' ']).nth(i).unwrap(), 16).unwrap());
            end - start
        };
        assert!(
            read("maps").lines().filter(|row| row.contains(" rw-s ")).map(size).sum::<usize>()
                < 256 << 20
        );
        let mut shared_files = 0;
        for fd in
            std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(|entry| entry.unwrap().path())
        {
            let (target, stat) =
                (fd.read_link().unwrap().display().to_string(), fd.metadata().unwrap());
            if target.starts_with("socket:") {
                let inode = stat.ino().to_string();
                let sockets = read("net/unix");
                let row = sockets.lines().find(|row| row.split_whitespace().nth(6) == Some(&inode));
                assert_eq!(
                    row.unwrap().split_whitespace().count(),
                    7,
                    "a Unix socket with no name"
                );
            } else if target.starts_with("/memfd:") {
                assert!(stat.mode() & 0o777 == 0o600 && stat.blocks() * 512 < 4 << 20);
                shared_files += 1;
            }
        }
        assert_eq!(shared_files, 1);
    }
}

#[test]
fn info_reports_the_machine_and_a_bad_setting() {
    let outcome = run(tool("farside").arg("info").env("SHMEM_SYMMETRIC_SIZE", "1k")).succeeds();
    for text in ["OpenSHMEM 1.6", "shared memory", "1024 bytes on each PE", "4096 PEs"] {
        assert!(outcome.out.contains(text), "{text} in {}", outcome.out);
    }
    let outcome =
        run(tool("farside").arg("info").env("SHMEM_SYMMETRIC_SIZE", "lots")).ends_with(1, &[]);
    assert!(outcome.out.contains("\"lots\" is not a size"));
}
