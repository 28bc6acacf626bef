//! Building what `oshcc --check` links into a program, from the C sources in `instrumentation`.

use crate::command::succeed;
use crate::root;
use anyhow::Result;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The recorder's name at run time.
const RECORDER: &str = "libfarside_check.so.1";

/// The flags that instrument C and C++, for GCC and Clang alike. With `-Wp,` the sanitizer's flag reaches the compiler and not the link,
/// which would add the sanitizer's own runtime. Link-time optimisation would drop the instrumentation.
const C_FLAGS: &str = "-Wp,-fsanitize=thread -Wno-unknown-warning-option -Wno-tsan";
const COMMON_FLAGS: &str = "-g -fno-lto -fno-optimize-sibling-calls";
/// Does for gfortran, which has no `-Wp,`, what [`C_FLAGS`] does. Volatile accesses are not told apart, because gfortran counts
/// every access to an `ASYNCHRONOUS` array as one. With points-to analysis it would skip local arrays, since it takes no call to keep their address.
const SPECS: &str = "*cc1_options:\n+ -fsanitize=thread -fno-tree-pta\n";

fn sources(directory: &str) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(root().join("instrumentation").join(directory))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn cc(files: &[PathBuf], directory: &Path) -> Command {
    let mut command = Command::new("cc");
    command.args(["-O2", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"]);
    command.args(std::env::var_os("CI").map(|_| "-Werror")).current_dir(directory);
    command.args(files.iter().filter(|path| path.extension().is_some_and(|end| end == "c")));
    command
}

/// Builds in `directory`, and returns the files of the installation's `lib`, by name.
pub fn build(directory: &Path) -> Result<Vec<(&'static str, Vec<u8>)>> {
    const STUB: &str = "libfarside_check.so";
    const HOOKS: &str = "libfarside_hooks.a";
    let (linked, shared) = (sources("linked")?, sources("shared")?);
    let built = fs::metadata(directory.join(HOOKS)).and_then(|file| file.modified()).ok();
    let is_newer =
        |path: &PathBuf| fs::metadata(path).and_then(|file| file.modified()).ok() >= built;
    if linked.iter().chain(&shared).chain([&root().join("instrumentation/runs.h")]).any(is_newer) {
        let _ = fs::remove_dir_all(directory);
        fs::create_dir_all(directory)?;
        let link = ["-shared", &format!("-Wl,-soname,{RECORDER},-z,nodelete"), "-ldl", "-o"]
            .map(str::to_owned);
        succeed(cc(&shared, directory).args(&link).arg(RECORDER))?;
        // Programs link against a stub that lacks the wrapped functions. Otherwise `--as-needed` would drop the libraries that really have them.
        let recorder = root().join("instrumentation/shared/recorder.c");
        succeed(cc(&[recorder], directory).args(&link).arg(STUB))?;
        succeed(cc(&linked, directory).args(["-c", "-fno-builtin"]))?;
        let objects = fs::read_dir(directory)?.flatten().map(|entry| entry.path());
        let mut objects: Vec<_> =
            objects.filter(|path| path.extension().is_some_and(|end| end == "o")).collect();
        objects.sort();
        succeed(Command::new("ar").arg("crsD").arg(directory.join(HOOKS)).args(objects))?;
    }
    let strings = fs::read_to_string(root().join("instrumentation/linked/strings.c"))?;
    let wrapped =
        || strings.lines().filter_map(|line| Some(line.strip_prefix("WRAP(")?.split_once(',')?.0));
    // GCC would otherwise expand short calls in place, where it does not instrument them.
    let builtins = wrapped()
        .filter(|name| !name.starts_with("__"))
        .map(|name| format!("-fno-builtin-{name}\n"));
    let wraps: String = wrapped().map(|name| format!("-Wl,--wrap={name}\n")).collect();
    let mut files = vec![
        (
            "farside-check.cflags",
            format!("{C_FLAGS} {COMMON_FLAGS}\n{}", builtins.collect::<String>()).into(),
        ),
        ("farside-check.fflags", format!("{COMMON_FLAGS}\n").into()),
        ("farside-check.specs", SPECS.into()),
        ("farside-check.ldflags", wraps.into()),
    ];
    for name in [RECORDER, STUB, HOOKS] {
        files.push((name, fs::read(directory.join(name))?));
    }
    Ok(files)
}
