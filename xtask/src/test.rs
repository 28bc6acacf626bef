//! Everything that CI runs.

use crate::command::{cargo, succeed};
use crate::conda::{self, Mpich};
use crate::{debian, install, target};
use anyhow::Result;
use std::path::PathBuf;

/// What the tests need. Each row is a command that succeeds if the tool is installed, and the
/// Debian package that provides it.
const NEEDS: [(&str, &str); 28] = [
    ("cc --version", "gcc"),
    ("c++ --version", "g++"),
    ("clang --version", "clang"),
    ("echo 'int main;' | clang -fsanitize=thread -w -xc - -o /dev/null", "libclang-rt-dev"),
    ("echo 'int main;' | clang -fopenmp -w -xc - -o /dev/null", "libomp-dev"),
    ("valgrind --version", "valgrind"),
    ("gfortran --version", "gfortran"),
    ("objcopy --version", "binutils"),
    ("make --version", "make"),
    ("cmake --version", "cmake"),
    ("pkg-config --version", "pkg-config"),
    ("pkg-config ucx", "libucx-dev"),
    ("pkg-config libfabric", "libfabric-dev"),
    ("test -e /etc/libibverbs.d/rxe.driver", "ibverbs-providers"),
    ("groff --version", "groff-base"),
    ("strace -V", "strace"),
    ("pkg-config pmix", "libpmix-dev"),
    ("pkg-config mpich", "libmpich-dev"),
    ("pkg-config ompi", "libopenmpi-dev"),
    ("mpiexec.hydra --version", "mpich"),
    ("orterun --version", "openmpi-bin"),
    ("ip -V", "iproute2"),
    ("pgrep -V", "procps"),
    ("chromium --version", "chromium"),
    ("python3 -c 'import ctypes'", "python3"),
    ("python3 -m pip --version", "python3-pip"),
    ("python3 -c 'import ensurepip'", "python3-venv"),
    ("python3-config --includes", "python3-dev"),
];

/// Installs what is missing, then lints and tests.
pub fn test() -> Result<()> {
    succeed(&mut cargo("fmt --all --check"))?;
    // Link-time optimisation keeps only one CPU busy, and downloads keep none, so all three run alongside each other.
    let (hosts, networks) = std::thread::scope(|scope| {
        let product = scope.spawn(install::stage);
        let tools = scope.spawn(|| {
            debian::install(&NEEDS)?;
            crate::gpu::toolkit().and(crate::pip::numpy())?;
            anyhow::Ok((hosts()?, conda::networks()?))
        });
        lint()
            .and_then(|()| succeed(&mut cargo("test --locked --workspace --no-run")))
            .and(product.join().expect("it does not panic"))
            .and(tools.join().expect("it does not panic"))
    })?;
    succeed(cargo("test --locked --workspace --no-fail-fast").env("FARSIDE_TEST_HOSTS", hosts))?;
    // The tests on libfabric mostly wait for timeouts, which leaves the CPUs to the models.
    std::thread::scope(|scope| {
        let models = scope.spawn(check_models);
        test_faults_on_libfabric(networks).and(models.join().expect("it does not panic"))
    })?;
    // The Rust API's tests again, with the network between their PEs.
    succeed(cargo("test --locked --workspace --test background --test channels --test collectives --test failures --test irregular --test memory --test slices --test windows").env("FARSIDE_VIRTUAL_NODES", "2"))?;
    // And again under `--reorder`, which acts as the weakest network that the standard allows.
    succeed(cargo("test --locked --workspace --test background --test channels --test collectives --test irregular --test memory --test slices --test windows").env("FARSIDE_REORDER", "1"))
}

/// Runs the tests of faults and endings on Debian's libfabric, and on the current one, which is among the `networks`.
fn test_faults_on_libfabric(networks: PathBuf) -> Result<()> {
    [None, Some(networks)].into_iter().try_for_each(|libraries| {
        let mut command =
            cargo("test --locked --workspace --test network --test exits -- --test-threads=4");
        succeed(
            command
                .env("FARSIDE_TRANSPORT", "ofi")
                .envs(libraries.map(|path| ("LD_LIBRARY_PATH", path))),
        )
    })
}

/// `FARSIDE_TEST_HOSTS`, with a current MPICH ahead of the MPI libraries that the caller lists
/// there.
fn hosts() -> Result<String> {
    let Mpich { compiler, launcher } = conda::mpich()?;
    let [compiler, launcher] = [&compiler, &launcher].map(|path| path.to_string_lossy());
    let (compiler, launcher) = (shlex::try_quote(&compiler)?, shlex::try_quote(&launcher)?);
    Ok(format!("{compiler},{launcher};{}", std::env::var("FARSIDE_TEST_HOSTS").unwrap_or_default()))
}

fn lint() -> Result<()> {
    succeed(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    succeed(cargo("doc --locked --workspace --lib --no-deps").env("RUSTDOCFLAGS", "-D warnings"))
}

fn check_models() -> Result<()> {
    for words in [
        "clippy --locked -p farside-core --all-targets -- -D warnings",
        "test --locked --release -p farside-core --lib models",
    ] {
        succeed(
            cargo(words)
                .env("RUSTFLAGS", "--cfg loom")
                .env("CARGO_TARGET_DIR", target().join("loom")),
        )?;
    }
    Ok(())
}
