//! Generates the exports and the headers, and compiles the little that Rust cannot express.

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    for (name, text) in farside_shmem_table::exports() {
        std::fs::write(out.join(name), text)?;
    }
    // A crate that depends on this one finds the headers in `DEP_SHMEM_INCLUDE`.
    let include = out.join("include");
    for (name, text) in farside_shmem_table::headers() {
        let path = include.join(name);
        std::fs::create_dir_all(path.parent().expect("it is under include"))?;
        std::fs::write(path, text)?;
    }
    println!("cargo::metadata=include={}", include.display());
    println!("cargo::rerun-if-changed=src/long_double.c");
    cc::Build::new()
        .file("src/long_double.c")
        .flag("-fvisibility=hidden")
        .warnings_into_errors(std::env::var_os("CI").is_some())
        .compile("farside_long_double");
    Ok(())
}
