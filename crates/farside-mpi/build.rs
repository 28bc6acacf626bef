//! Compiles the accumulate kernels for the types that Rust lacks, such as `long double`.

fn main() {
    println!("cargo::rerun-if-changed=src/kernels.c");
    cc::Build::new()
        .file("src/kernels.c")
        .flag("-fvisibility=hidden")
        .warnings_into_errors(std::env::var_os("CI").is_some())
        .compile("farside_mpi_kernels");
}
