//! The compiler wrappers. They add Farside's flags and pass everything else on untouched.

use crate::prefix;
use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, ArgAction, Command, ValueHint};
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

/// A language, and the compiler for it.
#[derive(Clone, Copy)]
pub struct Language {
    /// The wrapper's name.
    pub command: &'static str,
    /// The variable that names the compiler. `CC` will not do, since builds set it to the wrapper.
    pub variable: &'static str,
    default: &'static str,
}

/// C.
pub const C: Language = Language { command: "oshcc", variable: "FARSIDE_CC", default: "cc" };
/// C++.
pub const CXX: Language = Language { command: "oshc++", variable: "FARSIDE_CXX", default: "c++" };

impl Language {
    /// The compiler, with any arguments that the variable gives it.
    pub fn compiler(self) -> Result<Vec<String>> {
        let text = std::env::var(self.variable).unwrap_or_default().replace('\r', " ");
        let words = shlex::split(&text)
            .with_context(|| format!("{}={text:?} has an unfinished quote", self.variable))?;
        Ok(if words.is_empty() { vec![self.default.into()] } else { words })
    }

    /// Describes the wrapper's command line, for its help only. Parsing with clap would reorder the
    /// compiler's arguments.
    pub(crate) fn describe(self) -> Command {
        let Self { command, variable, default } = self;
        let flag = |name, help| Arg::new(name).long(name).help(help).action(ArgAction::SetTrue);
        Command::new(command)
            .about("Compile and link an OpenSHMEM program")
            .arg(flag(
                "inline",
                "Compile small on-node accesses to inline code; profiling tools then miss them",
            ))
            .arg(flag(
                "check",
                "Instrument the program, so that oshrun --check sees its loads and stores; give it when linking too",
            ))
            .arg(flag(
                "showme",
                "Print the compiler's command line instead of running it (also -show)",
            ))
            .arg(flag("showme:compile", "Print only the flags that compiling needs"))
            .arg(flag("showme:link", "Print only the flags that linking needs"))
            .arg(
                Arg::new("ARGUMENTS")
                    .help("What the compiler gets")
                    .num_args(0..)
                    .value_hint(ValueHint::AnyPath),
            )
            .after_help(format!("The compiler is `{default}`, unless {variable} names another."))
    }
}

/// The `PART` in Open MPI's option `--showme:PART`, which may also be written with one dash.
fn asked_part(word: &OsString) -> Option<&str> {
    let option = word.to_str()?.strip_prefix('-')?;
    option.strip_prefix('-').unwrap_or(option).strip_prefix("showme:")
}

/// Whether an argument asks for a sanitizer that cannot be combined with `--check`.
fn is_rival_sanitizer(word: &str) -> bool {
    let mut names = word.strip_prefix("-fsanitize=").into_iter().flat_map(|list| list.split(','));
    names.any(|name| ["thread", "address", "memory"].contains(&name))
}

/// Prints the words, quoted for a shell.
fn print(words: &[OsString]) -> Result<u8> {
    let quoted = shlex::bytes::try_join(words.iter().map(|word| word.as_bytes()))?;
    std::io::stdout().write_all(&[&quoted[..], b"\n"].concat())?;
    Ok(0)
}

/// The flags with which `compiler` instruments volatile accesses apart from others. GCC has them from version 11.
fn volatile_flags(compiler: &[OsString]) -> Vec<OsString> {
    const CHOICES: [&[&str]; 2] = [
        &["--param=tsan-distinguish-volatile=1"],
        // The link has no use for it.
        &["-mllvm", "-tsan-distinguish-volatile", "-Wno-unused-command-line-argument"],
    ];
    let is_accepted = |flags: &&[&str]| {
        let mut probe = std::process::Command::new(&compiler[0]);
        probe.args(&compiler[1..]).args(*flags).args([
            "-Werror",
            "-fsyntax-only",
            "-xc",
            "/dev/null",
        ]);
        probe.output().is_ok_and(|output| output.status.success())
    };
    CHOICES.into_iter().find(is_accepted).unwrap_or_default().iter().map(Into::into).collect()
}

/// Runs the compiler in place of this process.
pub fn main(language: Language) -> Result<u8> {
    const NO_LINK: [&str; 6] = ["-c", "-S", "-E", "-M", "-MM", "-fsyntax-only"];
    const TAKE_VALUES: [&str; 10] =
        ["-o", "-I", "-D", "-U", "-L", "-include", "-isystem", "-iquote", "-MF", "-MT"];
    const SHOW: [&str; 3] = ["--showme", "-showme", "-show"];
    let given: Vec<OsString> = std::env::args_os().skip(1).collect();
    let has = |flags: &[&str]| given.iter().any(|word| flags.iter().any(|flag| word == flag));
    if given.is_empty() || has(&["--help"]) {
        language.describe().print_help()?;
        return Ok(given.is_empty().into());
    }

    let prefix = prefix::find()?;
    let include = prefix.join("include").into_os_string();
    let lib = prefix.join("lib").into_os_string();
    let joined = |flag: &str, path: &OsStr| OsString::from_iter([flag.as_ref(), path]);
    let compiler: Vec<OsString> = language.compiler()?.into_iter().map(Into::into).collect();
    let mut compile_flags = vec![joined("-I", &include), "-pthread".into()];
    compile_flags.extend(has(&["--inline"]).then(|| "-DSHMEMX_INLINE".into()));
    let mut libraries = vec![OsString::from("-lshmem"), "-lm".into()];
    let is_static = has(&["-static", "-static-pie"]);
    let (mut first_libraries, mut last_flags) = (Vec::new(), Vec::new());
    if has(&["--check"]) {
        ensure!(!is_static, "--check needs a dynamically linked program; leave out -static");
        ensure!(
            !given.iter().any(|word| word.to_str().is_some_and(is_rival_sanitizer)),
            "--check instruments the program itself; leave out -fsanitize=thread and -fsanitize=address"
        );
        let response_file = |name| joined("@", Path::new(&lib).join(name).as_os_str());
        last_flags =
            [vec![response_file("farside-check.cflags")], volatile_flags(&compiler)].concat();
        // The recorder defines functions of OpenMP and MPI, so it must be loaded ahead of any library that the user names.
        first_libraries.push("-Wl,--push-state,--no-as-needed,-lfarside_check,--pop-state".into());
        libraries.push(response_file("farside-check.ldflags"));
        libraries.extend(["-lfarside_hooks".into(), "-lfarside_check".into()]);
    }
    if !is_static {
        // `-Wl,` would split a path at its commas.
        libraries.extend(["-Xlinker".into(), "-rpath".into(), "-Xlinker".into(), lib.clone()]);
    }
    if let Some(part) = given.iter().find_map(asked_part) {
        return print(&match part {
            "compile" => [compile_flags, last_flags].concat(),
            "link" => {
                [vec!["-pthread".into(), joined("-L", &lib)], first_libraries, libraries].concat()
            }
            "command" => compiler,
            "incdirs" => vec![include],
            "libdirs" => vec![lib],
            "libs" => vec!["shmem".into(), "m".into()],
            "version" => vec!["Farside".into(), farside_core::api::VERSION.into()],
            _ => bail!(
                "--showme:{part}: ask for compile, link, command, incdirs, libdirs, libs or version"
            ),
        });
    }

    // Our flags come first, so that no other OpenSHMEM on the program's search paths is picked up.
    let mut line = [compiler, compile_flags].concat();
    // With no input, as in `oshcc -v`, a library would make the compiler try to link.
    let is_input = |word: &[u8]| word == b"-" || word.starts_with(b"-l") || !word.starts_with(b"-");
    let is_value = |at: usize| at > 0 && TAKE_VALUES.iter().any(|flag| given[at - 1] == *flag);
    let inputs = || {
        given
            .iter()
            .map(|word| word.as_bytes())
            .enumerate()
            .filter(|&(at, word)| is_input(word) && !is_value(at))
    };
    let has_input = inputs().next().is_some();
    let is_header = |word: &[u8]| {
        [&b".h"[..], b".hpp", b".gch", b"-header"].iter().any(|end| word.ends_with(end))
    };
    let makes_header = has_input && inputs().all(|(_, word)| is_header(word));
    let links = !has(&NO_LINK) && !makes_header && (has_input || has(&SHOW));
    if links {
        line.push(joined("-L", &lib));
        line.extend(first_libraries);
    }
    let is_ours = |word: &OsString| {
        word == "--inline" || word == "--check" || SHOW.iter().any(|flag| word == flag)
    };
    line.extend(given.iter().filter(|word| !is_ours(word)).cloned());
    line.extend(last_flags);
    if links {
        line.extend(libraries);
    }

    if has(&SHOW) {
        return print(&line);
    }
    let error = std::process::Command::new(&line[0]).args(&line[1..]).exec();
    Err(error)
        .context(format!("cannot run {:?}; install it, or set {}", line[0], language.variable))
}
