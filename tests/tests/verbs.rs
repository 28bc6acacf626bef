//! Jobs on real verbs: Soft-RoCE, in the emulated machine that `tests/guest` boots. It shows behaviour, and not speed.

use farside_tests::{Program, Running, releases_of, shell, source};
use std::ffi::OsString;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

/// A directory with the programs that `verbs.sh` runs.
fn programs() -> &'static std::path::Path {
    static PROGRAMS: LazyLock<std::path::PathBuf> = LazyLock::new(|| {
        let directory = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("verbs");
        std::fs::create_dir_all(&directory).unwrap();
        let keep = |name: &str, program: Program| {
            std::fs::copy(&program.path, directory.join(name)).unwrap()
        };
        for file in [
            "programs/rdma",
            "programs/exits",
            "programs/endings",
            "programs/two_nodes",
            "conformance/soak",
        ] {
            keep(
                file.split_once('/').unwrap().1,
                Program::build(&format!("{file}.c"), &["-O2", "-pthread"]),
            );
        }
        keep(
            "requests",
            Program::build_for_mpi(
                "mpicc.mpich",
                "mpi/requests.c",
                "$(pkg-config --cflags --libs farside-mpi)",
            ),
        );
        directory
    });
    &PROGRAMS
}

/// Runs these cases of `verbs.sh` in one guest.
fn pass(variables: Vec<(&str, OsString)>, cases: &str) {
    // A guest has two CPUs, which spin while they wait for each other.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let mut command = shell(&format!(r#"exec "$0" --timeout 500 bash "$1" {cases}"#));
    command
        .args([source("guest"), source("programs/verbs.sh")])
        .envs(variables)
        .current_dir(programs());
    println!(
        "{}",
        Running::start_for(&mut command, Duration::from_secs(800)).finish().succeeds().out
    );
}

#[test]
fn debians_ucx() {
    let [debian, _] = releases_of("ucx");
    pass(debian, "choice rdma windows endings low_limit");
}

#[test]
fn the_current_ucx() {
    let [_, current] = releases_of("ucx");
    pass(current, "rdma windows two_nics");
}

#[test]
fn debians_libfabric() {
    let [debian, _] = releases_of("ofi");
    pass(debian, "rdma windows conformance");
}

#[test]
fn the_current_libfabric() {
    let [_, current] = releases_of("ofi");
    pass(current, "rdma windows endings low_limit");
}
