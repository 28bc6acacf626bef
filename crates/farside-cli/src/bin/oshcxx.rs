//! Compiles and links C++ programs against Farside. It is installed as `oshc++` too, a name that
//! cargo does not allow.

use farside_cli::compile;

fn main() -> std::process::ExitCode {
    farside_cli::finish(compile::CXX.command, compile::main(compile::CXX))
}
