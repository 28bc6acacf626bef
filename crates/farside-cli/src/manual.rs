//! The commands' man pages and shell completions, which an installation has under `share`.

use crate::{compile, run};
use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use std::path::Path;

/// Writes the man pages and completions of the `farside` command, `oshrun` and the compiler
/// wrappers.
pub fn write(farside: Command, share: &Path) -> Result<()> {
    let directory =
        |path: &str| std::fs::create_dir_all(share.join(path)).map(|()| share.join(path));
    for mut command in [farside, run::command(), compile::C.describe(), compile::CXX.describe()] {
        let name = command.get_name().to_owned();
        clap_mangen::generate_to(command.clone(), directory("man/man1")?)?;
        for (shell, path) in [
            (Shell::Bash, "bash-completion/completions"),
            (Shell::Zsh, "zsh/site-functions"),
            (Shell::Fish, "fish/vendor_completions.d"),
        ] {
            clap_complete::generate_to(shell, &mut command, &name, directory(path)?)?;
        }
    }
    Ok(())
}
