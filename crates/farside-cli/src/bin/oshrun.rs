//! Starts a job on this machine.

fn main() -> std::process::ExitCode {
    farside_cli::finish("oshrun", farside_cli::run::main())
}
