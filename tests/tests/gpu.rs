//! What can be tested of GPU communication without a GPU: the compiler's output, and the protocols on
//! the test doubles of `gpu/double`.

use farside_tests::{Outcome, Program, prefix, run, shell, source};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

static CUDA: LazyLock<PathBuf> = LazyLock::new(|| xtask::gpu::toolkit().unwrap());

/// Runs a script in `directory`, with the places that it needs in variables.
fn script(text: &str, directory: &Path) -> Command {
    let mut command = shell(text);
    command
        .env("CUDA", &*CUDA)
        .env("PREFIX", prefix())
        .env("GPU", source("gpu"))
        .current_dir(directory);
    command
}

/// A directory with the driver's double, and `nvcc`, a script that builds a `.cu` file for the doubles.
fn doubles() -> &'static Path {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("doubles");
        std::fs::create_dir_all(&directory).unwrap();
        let build = r#"cat > nvcc.new <<'END' && chmod +x nvcc.new && mv nvcc.new nvcc &&
#!/bin/sh
exec c++ -std=c++20 -O1 -g -Wall -Wextra -Werror -pthread -isystem "$CUDA/include" -isystem "$CUDA/include/cccl" \
    -include "$GPU/double/kernels.h" -xc++ "$@" -L"${0%/*}" -l:libcuda.so.1
END
            c++ -std=c++20 -O1 -g -Wall -Wextra -Werror -shared -fPIC -isystem "$CUDA/include" -isystem "$CUDA/include/cccl" -I"$PREFIX/include" "$GPU/double/driver.cpp" \
                -Wl,-soname,libcuda.so.1 -o $$.so && mv $$.so libcuda.so.1"#;
        run(&mut script(build, &directory)).succeeds();
        directory
    });
    &DIRECTORY
}

fn on_doubles(text: &str, directory: &Path) -> Outcome {
    let libraries = std::env::join_paths([doubles(), &prefix().join("lib")]).unwrap();
    run(script(text, directory)
        .env("LD_LIBRARY_PATH", libraries)
        .env("NVCC", doubles().join("nvcc")))
}

#[test]
fn the_ptx_of_the_librarys_kernel_is_current_and_assembles() {
    let (scratch, path) = (tempfile::tempdir().unwrap(), xtask::root().join(xtask::gpu::KERNEL));
    let is_current = std::fs::read_to_string(&path).unwrap() == xtask::gpu::kernel().unwrap();
    assert!(is_current, "run cargo xtask gpu-kernel");
    let text = r#"for gpu in sm_75 sm_90; do "$CUDA/bin/ptxas" --warning-as-error -arch $gpu "$0" || exit; done"#;
    run(script(text, scratch.path()).arg(path)).succeeds();
}

/// The bundle runs every test and example on 1 to 3 PEs, and across nodes.
#[test]
fn the_bundle_passes_on_the_doubles() {
    let scratch = tempfile::tempdir().unwrap();
    xtask::gpu::bundle(&scratch.path().join("bundle.tar.gz")).unwrap();
    let out = on_doubles(
        "tar xf bundle.tar.gz && STEPS=20 LIMIT=100 farside-gpu/tests/gpu/run.sh",
        scratch.path(),
    )
    .succeeds()
    .out;
    let count = |text| out.matches(text).count();
    assert_eq!(
        [
            count("\npassed\n"),
            count("\ncorrect\n"),
            count("x the baseline"),
            count("0: test double; has ")
        ],
        [27, 7, 18, 1],
        "{out}"
    );
    assert_eq!(
        std::fs::read_to_string(scratch.path().join("farside-gpu/report.txt")).unwrap(),
        out
    );

    assert!(out.contains("dest overlaps source in device memory"), "{out}");

    let again = |job: &str| on_doubles(job, &scratch.path().join("farside-gpu/built"));
    // No part of the library may touch device memory by the CPU.
    again("DOUBLE_OPAQUE=1 oshrun -n 2 --reorder=1 --virtual-nodes 2 streams").succeeds();
    let refusals = again("DOUBLE_OPAQUE=1 oshrun -n 2 streams").succeeds().err;
    for words in [
        "is on the stack",
        "past the end of the device heap",
        "is in device memory, which this call cannot use there",
        "was set up with 16777216 bytes",
    ] {
        assert!(refusals.contains(words), "{refusals}");
    }
    again("oshrun -n 3 --virtual-nodes 3 jacobi 10").succeeds();
    again("oshrun -n 2 --reorder=1 --virtual-nodes 2 kernels").succeeds();
    again("CUDA_MODULE_LOADING=LAZY oshrun -n 2 --virtual-nodes 2 gpu_and_cpu")
        .ends_with(0, &["set CUDA_MODULE_LOADING=EAGER"]);
    again("oshrun kernels address").ends_with(1, &["PE 0: a kernel: dest 0x8 is in neither"]);
    again("oshrun kernels pe").ends_with(1, &["PE 0: a kernel: pe 1 is out of range"]);
    // These two GPUs have no peer access.
    again("export DOUBLE_GPUS=2; DOUBLE_OPAQUE=1 oshrun -n 2 streams && oshrun -n 2 kernels device && oshrun -n 2 kernels free").succeeds();

    // With no compiler the bundle still runs what it can, and its report says what has failed.
    let report =
        again("NVCC=false ../tests/gpu/run.sh > /dev/null || cat ../report.txt").succeeds().out;
    let (_, summary) = report.split_once("== Summary").unwrap();
    let outcome_of = |words| summary.lines().find(|line| line.ends_with(words)).unwrap();
    assert!(
        outcome_of("streams signal").starts_with("FAILED")
            && outcome_of("bin/streams").starts_with("ok"),
        "{report}"
    );
}

#[test]
fn the_thread_sanitizer_finds_no_race_until_a_release_is_weakened() {
    let scratch = tempfile::tempdir().unwrap();
    let with = |change: &str| {
        // TSan cannot see into the engine, and needs the address-space layout that it expects.
        let text = format!(
            r#"sed '{change}' "$PREFIX/include/shmemx_cuda.cuh" > shmemx_cuda.cuh &&
            "$NVCC" -fsanitize=thread -Wno-tsan "$GPU/kernels.cu" -I. -I"$PREFIX/include" -L"$PREFIX/lib" -lshmem &&
            echo called_from_lib:libshmem.so > ignored &&
            TSAN_OPTIONS='suppressions=ignored halt_on_error=1' SHMEM_SYMMETRIC_SIZE=64m setarch -R oshrun ./a.out"#
        );
        on_doubles(&text, scratch.path())
    };
    assert_eq!(with("").succeeds().out, "passed\n");
    with("/if (is_direct) change/s/release/relaxed/")
        .ends_with(66, &["ThreadSanitizer: data race"]);
}

#[test]
fn nvcc_builds_every_file_and_gives_each_scope_its_instructions() {
    let scratch = tempfile::tempdir().unwrap();
    let build = r#"set -e
        nvcc() { "$CUDA/bin/nvcc" -arch=sm_90 -Werror all-warnings -Xcompiler -Wall,-Wextra,-Werror -I"$PREFIX/include" "$@"; }
        for file in "$GPU"/../../examples/*.cu "$GPU"/streams.cu "$GPU"/kernels.cu; do
            nvcc "$file" -L"$CUDA/lib" -L"$PREFIX/lib" -lshmem
        done
        nvcc --default-stream per-thread -c "$GPU/per_thread.cu"
        nvcc -ptx "$GPU/scopes.cu" && cat scopes.ptx"#;
    let ptx = run(&mut script(build, scratch.path())).succeeds().out;
    // The last function is the one by which a wait serves the copy slot.
    let (ptx, _) = ptx.rsplit_once(".func ").unwrap();
    let check = |kernel: &str, wanted: &[&str], unwanted: &[&str]| {
        let body =
            ptx.split(".entry ").find(|body| body.starts_with(&format!("{kernel}("))).unwrap();
        let has = |text: &&str| body.contains(text);
        assert!(
            wanted.iter().all(has) && !unwanted.iter().any(has),
            "{wanted:?} {unwanted:?}\n{body}"
        );
    };
    check("fence_block", &["fence.acq_rel.cta"], &[".gpu", ".sys"]);
    check("fence_device", &["fence.acq_rel.gpu"], &[".cta", ".sys"]);
    // Memory that the GPU cannot address takes the ring, so the others may have its instructions too.
    for (scope, own, other) in [("block", "cta", "gpu"), ("device", "gpu", "cta")] {
        check(
            &format!("signal_{scope}"),
            &[&format!("st.release.{own}")],
            &["fence.", &format!("release.{other}")],
        );
        check(
            &format!("wait_{scope}"),
            &[&format!("ld.acquire.{own}")],
            &["fence.", &format!("acquire.{other}")],
        );
    }
    for scope in ["node", "job"] {
        check(&format!("fence_{scope}"), &["fence.acq_rel.sys"], &[".cta"]);
        check(
            &format!("signal_{scope}"),
            &["st.release.sys"],
            &[".cta", "st.relaxed", "st.release.gpu"],
        );
        check(
            &format!("wait_{scope}"),
            &["ld.acquire.sys"],
            &[".cta", "ld.relaxed", "acquire.gpu"],
        );
    }
    check("fetch", &["ld.acquire.sys"], &["ld.relaxed"]);
    check("quiet", &["fence.sc.sys"], &[]);
    check("bare_signal", &["st.relaxed.sys"], &["fence."]);
    check("arrive", &["acq_rel.gpu", "st.release.sys"], &["fence."]);
    assert!(
        !ptx.lines().any(|line| line.contains("atom.") && line.contains(".sys")),
        "these need no atomic on the CPU's memory"
    );
}

#[test]
fn without_a_gpu_the_calls_say_why_and_the_rest_works() {
    let program = Program::build("gpu/absent.c", &[]);
    let here = program.directory.path();
    run(&mut script("touch libcuda.so.1 && LD_LIBRARY_PATH=. oshrun -n 2 ./program", here))
        .ends_with(0, &["shmemx_cuda_init: ", "needs NVIDIA's driver"])
        .ends_with(
            0,
            &["shmemx_long_put_on_stream: shmemx_cuda_init has failed: ", "needs NVIDIA's driver"],
        );
    on_doubles("DOUBLE_GPUS=0 oshrun -n 2 ./program", here)
        .ends_with(0, &["cuInit failed with code 100: no device"]);
    on_doubles("oshrun -n 2 ./program", here)
        .ends_with(0, &["PE 1: ", "there is no GPU 1; this process sees 1"])
        .ends_with(0, &["PE 0: ", "PE 1 could not set its GPU up"]);
    on_doubles("oshrun -n 2 --check ./program", here)
        .ends_with(0, &["--check cannot see what a GPU does"]);
}
