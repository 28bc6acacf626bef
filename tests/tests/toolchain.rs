//! The wrappers, the headers, the libraries and the build-system files.

use farside_tests::{Program, oshrun, prefix, run, shell, source, tool};
use std::collections::BTreeSet;

#[test]
fn the_headers_are_clean_in_every_language_and_compiler() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("headers.c");
    // X11 has a macro of this name.
    let includes = "#define Complex 0\n#include <pshmem.h>\n#include <mpp/shmemx.h>\n#include <mpp/pshmem.h>\n";
    std::fs::write(&file, format!("{includes}float I;\nshmem_ctx_t ctx = SHMEM_CTX_DEFAULT;\n"))
        .unwrap();
    for compiler in ["gcc", "clang"] {
        for (language, standard) in
            [("c", "c99"), ("c", "c11"), ("c", "c2x"), ("c++", "c++11"), ("c++", "c++20")]
        {
            for mode in ["-O0", "--inline"] {
                let mut command = tool("oshcc");
                command.env("FARSIDE_CC", compiler).args([
                    mode,
                    "-x",
                    language,
                    &format!("-std={standard}"),
                ]);
                command.args([
                    "-Wall",
                    "-Wextra",
                    "-Wpedantic",
                    "-Wshadow",
                    "-Wconversion",
                    "-Werror",
                    "-fsyntax-only",
                ]);
                assert_eq!(run(command.arg(&file)).succeeds().err, "");
            }
        }
    }
}

#[test]
fn cxx_programs_get_overloads_and_complex_reductions() {
    for (compiler, mode) in [("g++", "-O0"), ("g++", "--inline"), ("clang++", "--inline")] {
        let program = Program::build_with(compiler, "programs/overloads.cpp", &[mode]);
        assert_eq!(program.run(3, &[]).succeeds().out, "passed\n");
    }
}

#[test]
fn inline_accesses_do_not_call_the_library() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("inline.c");
    let text = "#include <shmem.h>\n#include <stdlib.h>\nstatic long word;\n\
        void pshmem_long_p(long *d, long v, int pe) { (void)d, (void)v, exit(5 + pe); }\n\
        int main(void) { shmem_init(); long *h = shmem_malloc(8); shmem_p(h, 2, 0); shmem_p(&word, 3, 0);\n\
        if (*h + word == 5) shmem_p(h, 0, 1); }\n";
    std::fs::write(&file, text).unwrap();
    for compiler in ["gcc", "clang"] {
        let script = r#"oshcc --inline "$0" -o "$0.out" && "$0.out""#;
        // Only the put to a PE that does not exist reaches the library's routine.
        run(shell(script).arg(&file).env("FARSIDE_CC", compiler)).ends_with(6, &[]);
    }
}

#[test]
fn a_tool_can_replace_routines_in_both_libraries() {
    let archive = prefix().join("lib/libshmem.a");
    for flags in [&[][..], &[archive.to_str().unwrap()], &["-static"]] {
        assert_eq!(
            Program::build("programs/profiled.c", flags).run(2, &[]).succeeds().out,
            "passed\n"
        );
    }
}

#[test]
fn the_library_exports_what_the_headers_declare_and_no_more() {
    let names = |script: &str| -> BTreeSet<String> {
        run(shell(script).current_dir(prefix())).succeeds().out.lines().map(String::from).collect()
    };
    let exported = names("nm -D --defined-only -j lib/libshmem.so");
    let mut declared =
        names(r"sed -n 's/^FARSIDE_API [^(]*[ *]\([a-z_0-9]*\)(.*/\1/p' include/*.h");
    // OpenSHMEM 1.6, `local_complete`, Sandia OpenSHMEM's, and the nonblocking collectives; each
    // with its profiling name.
    let unextended = declared.iter().filter(|name| !name.contains("shmemx_"));
    assert_eq!(unextended.count(), 2 * (1788 + 2 + 115 + 53));
    declared.extend(["farside_address_map_v1".into(), "farside_address_map_v2".into()]);
    assert_eq!(exported.symmetric_difference(&declared).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn headers_precompile_libraries_alone_link_and_the_program_is_found_here() {
    let directory = tempfile::tempdir().unwrap();
    let script = r#"set -e; echo '#include <shmem.h>' > all.h; oshcc -I . -x c-header all.h -o all.h.gch
        oshcc -c "$0" -o main.o; ar rc libmain.a main.o; oshcc -L. -lmain; oshrun -n 2 a.out"#;
    let outcome = run(shell(script).arg(source("conformance/locks.c")).current_dir(&directory));
    assert_eq!(outcome.succeeds().out, "passed\n");
}

#[test]
fn a_shared_object_can_bring_the_library_in_late() {
    let plugin = Program::build("programs/plugin.c", &["-DPLUGIN", "-shared", "-fPIC"]);
    let host = plugin.directory.path().join("host");
    run(shell(r#"cc -Wall -Wextra -Werror "$0" -o "$1" -ldl"#)
        .arg(source("programs/plugin.c"))
        .arg(&host))
    .succeeds();
    assert_eq!(run(oshrun(2).arg(&host).arg(&plugin.path)).succeeds().out, "passed\n");
}

#[test]
fn the_wrappers_answer_what_build_systems_ask() {
    let oshcc = |words: &[&str]| run(tool("oshcc").args(words)).succeeds().out;
    assert!(oshcc(&["--help"]).contains("--inline"));
    assert_eq!(oshcc(&["--version"]), run(&mut shell("cc --version")).out);
    oshcc(&["-v"]);
    assert!(
        oshcc(&["--showme", "a b.c"]).contains("-pthread") && oshcc(&["-show"]).contains("-lshmem")
    );
    assert!(!oshcc(&["--showme", "-c", "a.c"]).contains("-lshmem"));
    run(tool("oshc++").arg("a.cpp").env("FARSIDE_CXX", "missing -m64"))
        .ends_with(1, &["missing", "FARSIDE_CXX"]);
}

#[test]
fn the_flags_that_showme_prints_build_a_program_with_a_plain_compiler() {
    let directory = tempfile::tempdir().unwrap();
    let script = r#"set -e; cc -Werror -c "$0" $(oshcc --showme:compile)
        cc locks.o $(oshc++ -showme:link); oshrun -n 2 ./a.out
        test -f "$(oshcc --showme:incdirs)/shmem.h"; ! oshcc --showme:compile | grep -e ' -[lL]'"#;
    let outcome = run(shell(script).arg(source("conformance/locks.c")).current_dir(&directory));
    assert_eq!(outcome.succeeds().out, "passed\n");
    run(tool("oshcc").arg("--showme:all")).ends_with(1, &["--showme:all", "compile, link"]);
}

#[test]
fn a_moved_installation_works_with_the_wrapper_pkg_config_and_cmake() {
    let directory = tempfile::tempdir().unwrap();
    let project = "cmake_minimum_required(VERSION 3.16)\nproject(halo C)\nfind_package(Farside 0.1 REQUIRED)\n\
        add_executable(shared halo.c)\ntarget_link_libraries(shared Farside::shmem m)\n\
        add_executable(static halo.c)\ntarget_link_libraries(static Farside::shmem_static)\n";
    std::fs::write(directory.path().join("CMakeLists.txt"), project).unwrap();
    let script = r#"set -e
        cp -a "$0" "odd place, this"; cp "$1" .
        "odd place, this/bin/oshcc" halo.c -o wrapped
        ldd wrapped | grep -q "odd place, this/lib"
        "odd place, this/bin/oshrun" -n 2 ./wrapped 20 20
        mv "odd place, this" moved
        cc halo.c -o configured $(PKG_CONFIG_PATH=$PWD/moved/lib/pkgconfig pkg-config --cflags --libs farside) -lm
        { cmake -B build -DCMAKE_PREFIX_PATH=$PWD/moved && cmake --build build; } >&2
        for program in ./configured build/shared build/static; do moved/bin/oshrun -n 2 $program 20 20; done"#;
    let outcome = run(shell(script)
        .arg(prefix())
        .arg(source("../examples/halo.c"))
        .current_dir(directory.path()));
    assert_eq!(outcome.succeeds().out.matches(", correct").count(), 4);
}

#[test]
fn the_archive_has_the_commands_their_man_pages_and_completions() {
    let directory = tempfile::tempdir().unwrap();
    xtask::install::archive(&directory.path().join("release.tar.gz")).unwrap();
    let script = r#"set -e; tar xf release.tar.gz; cd farside-*
        bin/oshcc "$0" -o halo && bin/oshrun -n 2 ./halo 20 20
        cat share/man/man1/oshrun.1 share/man/man1/oshcc.1 share/man/man1/farside-mpi.1
        bash -c '. share/bash-completion/completions/oshrun.bash; COMP_WORDS=(oshrun --vi) COMP_CWORD=1
            _oshrun oshrun --vi oshrun; echo "completed ${COMPREPLY[*]}"'"#;
    let out =
        run(shell(script).arg(source("../examples/halo.c")).current_dir(&directory)).succeeds().out;
    for words in
        [", correct", ".TH oshrun", r"\-\-inline", r"\-\-reorder", "completed --virtual-nodes"]
    {
        assert!(out.contains(words), "{words}: {out}");
    }
}

#[test]
fn a_wheel_brings_the_commands_and_shmem4py_passes_its_own_tests() {
    let directory = tempfile::tempdir().unwrap();
    // Parts of shmem4py 1.0 need NumPy 1. The environment comes first on the path, so its `oshcc` is used.
    let script = r#"set -e; python3 -m venv env; . env/bin/activate
        pip wheel -q "$0" && pip install -q farside-*.whl
        test "$(command -v oshcc)" = "$PWD/env/bin/oshcc"
        oshcc "$0/examples/halo.c" -o halo && oshrun -n 2 ./halo 20 20
        pip download -q --no-deps --no-binary shmem4py shmem4py==1.0.0 && tar xf shmem4py-*.tar.gz
        CFLAGS='-O0 -g0' pip install -q 'numpy<2' ./shmem4py-*/
        oshrun -n 2 python -m unittest discover -s shmem4py-*/test"#;
    let mut command = shell(script);
    // The build is the one that has made the installation under test.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        command.env_remove(name);
    }
    let outcome = run(command.arg(xtask::root()).current_dir(&directory)).succeeds();
    assert!(
        outcome.out.contains(", correct") && outcome.err.matches("Ran 110 tests").count() == 2,
        "{outcome:?}"
    );
}
