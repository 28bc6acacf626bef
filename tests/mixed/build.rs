//! Compiles the C half against Farside's headers.

fn main() {
    println!("cargo::rerun-if-changed=src/half.c");
    let headers = std::env::var_os("DEP_SHMEM_INCLUDE").expect("farside-shmem sets it");
    cc::Build::new().include(headers).file("src/half.c").warnings_into_errors(true).compile("half");
}
