//! Where memory lies, in an emulated machine that has two NUMA domains of one CPU each.

use farside_tests::{Program, Running, shell, source};
use std::time::Duration;

#[test]
fn a_page_goes_to_its_owners_domain_whoever_touches_it_first() {
    const LINKED: &str = "$(pkg-config --cflags --libs farside-mpi)";
    let symmetric = Program::build("programs/numa.c", &[]);
    let windows = Program::build_for_mpi("mpicc.mpich", "mpi/numa.c", LINKED);
    // The guest's kernel would otherwise move pages to whoever uses them.
    let mut command = shell(
        r#"exec "$0" --numa 2 --memory 1024 --timeout 500 sh -c 'echo 0 >/proc/sys/kernel/numa_balancing &&
            oshrun -n 2 --bind-to core "$0" && mpiexec.hydra -n 2 -bind-to core "$1"' "$@""#,
    );
    command.arg(source("guest")).args([&symmetric.path, &windows.path]);
    assert_eq!(
        Running::start_for(&mut command, Duration::from_secs(800)).finish().succeeds().out,
        "passed\npassed\n"
    );
}
