//! `cargo xtask`.

use clap::Parser;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

/// Build, run, test and install Farside
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Build what is needed, then run a program
    Run {
        /// The number of PEs
        #[arg(short = 'n', value_name = "N", default_value = "4")]
        pes: String,
        /// Use the C library as it is installed; it takes minutes to build, and is much faster
        #[arg(long)]
        release: bool,
        /// A C, C++ or Rust source file
        file: PathBuf,
        /// The program's arguments
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Measure Farside beside the bare hardware, and beside other libraries
    Bench(xtask::bench::Options),
    /// Measure against every OpenSHMEM and MPI library on the path, print the tables, and draw them
    Compare {
        /// The directory for the charts
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        /// How often to run each library; a figure is the median
        #[arg(long, value_name = "N", default_value_t = 7)]
        rounds: usize,
    },
    /// Count what collectives cost on up to 2^20 simulated PEs, print the figures, and draw them
    Scale {
        /// The directory for the charts
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
    /// Set up what the tests need, then lint and test
    Test,
    /// Build for aarch64, and run the conformance programs under emulation, with 4 and 64 KiB pages
    Arm,
    /// Pack an installation, which works wherever it is unpacked
    Archive {
        /// The .tar.gz file to write
        file: PathBuf,
    },
    /// Pack the GPU tests and examples for a machine that has nvcc, but no Rust
    GpuBundle {
        /// The archive to write
        #[arg(default_value = "farside-gpu.tar.gz")]
        file: PathBuf,
    },
    /// Compile the library's CUDA kernel to the PTX that the library loads
    GpuKernel,
    /// Install the commands, headers and libraries; the tree can be moved afterwards
    Install {
        /// The directory to put bin, include and lib in
        #[arg(long, value_name = "DIR")]
        prefix: PathBuf,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Run { pes, release, file, arguments } => {
            xtask::run::run(&pes, release, &file, &arguments)
        }
        Task::Bench(options) => xtask::bench::bench(&options),
        Task::Compare { directory, rounds } => xtask::bench::compare(&directory, rounds),
        Task::Scale { directory } => xtask::bench::scale(&directory),
        Task::GpuBundle { file } => xtask::gpu::bundle(&file),
        Task::GpuKernel => xtask::gpu::kernel()
            .and_then(|ptx| Ok(std::fs::write(xtask::root().join(xtask::gpu::KERNEL), ptx)?)),
        Task::Archive { file } => xtask::install::archive(&file),
        Task::Test => xtask::test::test(),
        Task::Arm => xtask::arm::test(),
        Task::Install { prefix } => xtask::install::install(&prefix),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("cargo xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
