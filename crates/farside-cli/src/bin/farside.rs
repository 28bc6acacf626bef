//! Farside's own command.

use clap::Parser;

/// Farside, a one-sided communication runtime
#[derive(Parser)]
#[command(name = "farside", version)]
enum Command {
    /// Show what was found on this machine, and what a job would use
    Info,
}

fn main() -> std::process::ExitCode {
    let Command::Info = Command::parse();
    farside_cli::finish("farside", farside_cli::info::main())
}
