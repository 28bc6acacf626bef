//! Compiles and links C programs against Farside.

use farside_cli::compile;

fn main() -> std::process::ExitCode {
    farside_cli::finish(compile::C.command, compile::main(compile::C))
}
