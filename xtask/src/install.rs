//! Building the product and laying it out under a prefix.

use crate::command::{cargo, succeed};
use crate::{instrumentation, root, target};
use anyhow::{Context, Result};
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

/// An up-to-date installation in the build directory.
pub fn stage() -> Result<PathBuf> {
    let prefix = target().join("stage");
    install(&prefix).map(|()| prefix)
}

/// Builds, and packs an installation into the archive `file`.
pub fn archive(file: &Path) -> Result<()> {
    let (scratch, name) = (tempfile::tempdir()?, concat!("farside-", env!("CARGO_PKG_VERSION")));
    let top = scratch.path().join(name);
    install(&top)?;
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        fs::copy(root().join(licence), top.join(licence))?;
    }
    pack(scratch.path(), name, file)
}

/// Packs the directory `parent/name` into the gzipped tar archive `file`.
pub(crate) fn pack(parent: &Path, name: &str, file: &Path) -> Result<()> {
    succeed(
        Command::new("tar")
            .arg("-czf")
            .arg(std::path::absolute(file)?)
            .arg("-C")
            .arg(parent)
            .arg(name),
    )
}

/// Just enough of an installation to compile and run a program, in the build directory. It is
/// unoptimised, and builds in a fraction of the time of [`stage`]. Pass `false` for `c_library` if
/// the program is in Rust.
pub fn quick_stage(c_library: bool) -> Result<PathBuf> {
    let prefix = target().join("quick/stage");
    let build = Build::start("quick", &prefix)?;
    if c_library {
        build.c_library("cdylib")?;
    }
    build.commands(&["oshrun", "oshcc", "oshcxx"]).map(|()| prefix.clone())
}

/// The C library as it is installed, and an unoptimised `oshrun`, built for another processor by
/// `cargo`, which leaves them under `directory`.
pub(crate) fn cross(cargo: Cargo, directory: &Path, prefix: &Path) -> Result<()> {
    let build = Build::start_with(cargo, directory, "dist", prefix)?;
    build.c_library("cdylib,staticlib")?;
    build.write("lib/libshmem.a", &fs::read(build.built.join("libshmem.a"))?, 0o644)?;
    let build = Build::start_with(cargo, directory, "quick", prefix)?;
    build.commands(&["oshrun"])
}

/// Makes a cargo command from its words.
type Cargo<'a> = &'a dyn Fn(&str) -> Command;

fn native_cargo(words: &str) -> Command {
    let mut command = cargo(words);
    command.arg("--target-dir").arg(target());
    command
}

/// A build with one cargo profile, and the prefix that it is installed under.
struct Build<'a> {
    profile: &'a str,
    cargo: Cargo<'a>,
    /// Where cargo leaves what it has built.
    built: PathBuf,
    prefix: &'a Path,
    /// A locked file, so that tests that run concurrently build one at a time.
    _lock_file: File,
}

impl<'a> Build<'a> {
    fn start(profile: &'a str, prefix: &'a Path) -> Result<Self> {
        Self::start_with(&native_cargo, &target(), profile, prefix)
    }

    fn start_with(
        cargo: Cargo<'a>,
        directory: &Path,
        profile: &'a str,
        prefix: &'a Path,
    ) -> Result<Self> {
        let built = directory.join(profile);
        fs::create_dir_all(&built)?;
        let lock_file = File::create(built.join("install.lock"))?;
        lock_file.lock()?;
        Ok(Self { profile, cargo, built, prefix, _lock_file: lock_file })
    }

    fn cargo(&self, words: &str) -> Command {
        let mut command = (self.cargo)(words);
        command.args(["--locked", "--profile", self.profile]);
        command
    }

    fn write(&self, path: &str, bytes: &[u8], mode: u32) -> Result<()> {
        let path = self.prefix.join(path);
        replace(&path, bytes, mode).with_context(|| format!("cannot write {}", path.display()))
    }

    fn link(&self, path: &str, to: &str) -> Result<()> {
        let link = self.prefix.join(path);
        if !link.read_link().is_ok_and(|old| old == Path::new(to)) {
            let _ = fs::remove_file(&link);
            symlink(to, &link).with_context(|| format!("cannot write {}", link.display()))?;
        }
        Ok(())
    }

    /// Builds `package` with the crate types in `kinds`, and installs its shared library `file`.
    fn library(&self, package: &str, kinds: &str, file: &str) -> Result<()> {
        let soname = format!("{file}.1");
        // The libraries have threads and exit handlers, so they must never be unloaded.
        let link = format!("link-arg=-Wl,-soname,{soname},-z,nodelete");
        let mut command = self.cargo(&format!("rustc -p {package} --crate-type {kinds}"));
        // Functions are aligned to 64 bytes, so that a routine's fast path fits in one cache line.
        succeed(command.args(["--", "-C", &link, "-C", "llvm-args=-align-all-functions=6"]))?;
        self.write(&format!("lib/{soname}"), &fs::read(self.built.join(file))?, 0o755)?;
        self.link(&format!("lib/{file}"), &soname)
    }

    fn c_library(&self, kinds: &str) -> Result<()> {
        self.library("farside-shmem", kinds, "libshmem.so")?;
        let mut headers = farside_shmem_table::headers().into_iter();
        headers.try_for_each(|(name, text)| {
            self.write(&format!("include/{name}"), text.as_bytes(), 0o644)
        })
    }

    fn instrumentation(&self) -> Result<()> {
        let files = instrumentation::build(&self.built.join("instrumentation"))?;
        files.iter().try_for_each(|(name, bytes)| self.write(&format!("lib/{name}"), bytes, 0o644))
    }

    fn commands(&self, names: &[&str]) -> Result<()> {
        succeed(
            self.cargo("build -p farside-cli").args(names.iter().flat_map(|name| ["--bin", name])),
        )?;
        for name in names {
            self.write(&format!("bin/{name}"), &fs::read(self.built.join(name))?, 0o755)?;
        }
        ["bin/oshc++", "bin/oshCC"].into_iter().try_for_each(|link| self.link(link, "oshcxx"))
    }
}

/// Builds, and installs under `prefix`.
pub fn install(prefix: &Path) -> Result<()> {
    let build = Build::start("dist", prefix)?;
    build.c_library("cdylib,staticlib")?;
    build.instrumentation()?;
    build.library("farside-mpi", "cdylib", "libfarside_mpi.so")?;
    build.commands(&["oshrun", "oshcc", "oshcxx", "farside"])?;

    let built = &build.built;
    let write = |path: &str, bytes: &[u8]| build.write(path, bytes, 0o644);
    write("lib/libshmem.a", &with_weak_routines(built)?)?;
    for (package, header) in [("mpi", "include/farside_mpi.h"), ("cuda", "include/shmemx_cuda.cuh")]
    {
        write(header, &fs::read(root().join(format!("crates/farside-{package}/{header}")))?)?;
    }
    for (directory, name) in [
        ("pkgconfig", "farside.pc"),
        ("pkgconfig", "farside-mpi.pc"),
        ("pkgconfig", "farside-check.pc"),
        ("cmake/Farside", "FarsideConfig.cmake"),
        ("cmake/Farside", "FarsideConfigVersion.cmake"),
    ] {
        let text = fs::read_to_string(root().join("xtask/templates").join(name))?;
        let text = text.replace("@VERSION@", env!("CARGO_PKG_VERSION"));
        write(&format!("lib/{directory}/{name}"), text.as_bytes())?;
    }
    for (name, text) in crate::reference::pages()? {
        write(&format!("share/man/man3/{name}"), text.as_bytes())?;
    }
    // `farside check-cluster` compiles these.
    for (directory, names) in [
        (
            "tests/conformance",
            "check.h atomics.c collectives.c large.c litmus.c locks.c plans.c rma.c threads.c",
        ),
        ("tests/programs", "two_nodes.c"),
        ("benches", "yardstick.c"),
    ] {
        for name in names.split(' ') {
            write(&format!("share/farside/{name}"), &fs::read(root().join(directory).join(name))?)?;
        }
    }
    succeed(Command::new(built.join("farside")).arg("manual").arg(prefix.join("share")))
}

/// The static library with every routine made a weak symbol, so that a profiling tool can replace
/// it. Stable Rust cannot emit weak symbols itself.
fn with_weak_routines(built: &Path) -> Result<Vec<u8>> {
    let (names, weakened) = (built.join("routines.txt"), built.join("libshmem-weak.a"));
    fs::write(&names, farside_shmem_table::routine_names().join("\n") + "\n")?;
    let mut objcopy = Command::new("objcopy");
    // Linkers of another LLVM version choke on the bitcode that the standard library carries.
    objcopy.args(["--enable-deterministic-archives", "-R", ".llvmbc", "-R", ".llvmcmd"]);
    succeed(
        objcopy.arg("--weaken-symbols").arg(names).arg(built.join("libshmem.a")).arg(&weakened),
    )?;
    Ok(fs::read(weakened)?)
}

/// Writes a new file and renames it over `path`, so that running jobs keep the old file intact.
pub(crate) fn replace(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    let directory = path.parent().context("it has no directory")?;
    fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    Ok(file.into_temp_path().persist(path)?)
}
