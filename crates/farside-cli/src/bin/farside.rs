//! Farside's own command.

use clap::{CommandFactory, Parser};

/// Farside, a one-sided communication runtime
#[derive(Parser)]
#[command(name = "farside", version)]
enum Command {
    /// Show what was found on this machine, and what a job would use
    Info,
    /// Test and time the network between two nodes, and print a report: farside check-cluster --host a,b
    CheckCluster(farside_cli::check_cluster::Options),
    /// Run an MPI program with its window routines on Farside: mpiexec -n 4 farside mpi ./app
    Mpi(farside_cli::mpi::Options),
    /// Ask running jobs where each of their PEs is
    Status {
        /// A PE's process, or its launcher's [default: all your jobs on this machine]
        #[arg(value_name = "PID")]
        process: Option<u32>,
    },
    /// Replace the logs that FARSIDE_TRACE has left by a timeline and a report; oshrun does this itself
    Trace {
        /// The directory of the logs
        #[arg(value_name = "DIR")]
        directory: std::path::PathBuf,
    },
    /// Write the man pages and the shell completions, as installing does
    #[command(hide = true)]
    Manual { share: std::path::PathBuf },
}

fn main() -> std::process::ExitCode {
    let outcome = match Command::parse() {
        Command::Info => farside_cli::info::main(),
        Command::CheckCluster(options) => farside_cli::check_cluster::main(options),
        Command::Manual { share } => {
            farside_cli::manual::write(Command::command(), &share).map(|()| 0)
        }
        Command::Mpi(options) => farside_cli::mpi::main(options),
        Command::Status { process } => farside_cli::status::main(process),
        Command::Trace { directory } => farside_cli::trace::finish(&directory).map(|()| 0),
    };
    farside_cli::finish("farside", outcome)
}
