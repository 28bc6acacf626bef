//! The C headers: hand-written templates with the generated parts filled in.

use crate::constants::{CONSTANTS, EXTENSIONS, VENDOR};
use crate::routine::Routine;
use crate::table::routines;
use crate::{generic, inline};

/// Each header's path under `include`, and its text.
pub fn headers() -> Vec<(String, String)> {
    let all = routines();
    let (extensions, standard): (Vec<_>, Vec<_>) =
        all.iter().partition(|r| r.name.starts_with("shmemx_"));
    let with_routines = |template: &str, routines: &[&Routine]| {
        template
            .replace("@PROTOTYPES@\n", &prototypes(routines, ""))
            .replace("@MACROS@\n", &generic::macros(routines))
            .replace("@OVERLOADS@\n", &generic::overloads(routines))
    };
    let shmem = with_routines(include_str!("../templates/shmem.h"), &standard)
        .replace("@VENDOR@", &format!("{VENDOR:?}"))
        .replace("@CONSTANTS@\n", &constants("SHMEM", CONSTANTS));
    let shmemx = with_routines(include_str!("../templates/shmemx.h"), &extensions)
        .replace("@PER_THREAD@\n", &for_per_thread_streams(&extensions))
        .replace("@CONSTANTS@\n", &constants("SHMEMX", EXTENSIONS));
    let profiling = prototypes(&all.iter().collect::<Vec<_>>(), "p");
    let mut headers = Vec::new();
    for (name, text) in [
        ("shmem.h", shmem),
        ("shmemx.h", shmemx),
        ("pshmem.h", include_str!("../templates/pshmem.h").replace("@PROTOTYPES@\n", &profiling)),
    ] {
        headers.push((name.into(), text));
        headers.push((format!("mpp/{name}"), format!("#include \"../{name}\"\n")));
    }
    let inline =
        include_str!("../templates/inline.h").replace("@ROUTINES@\n", &inline::forms(&standard));
    headers.push(("farside/inline.h".into(), inline));
    headers
}

fn prototypes(routines: &[&Routine], prefix: &str) -> String {
    let line = |routine: &&Routine| {
        let ends = if routine.name == "shmem_global_exit" { " FARSIDE_NORETURN" } else { "" };
        format!("FARSIDE_API {}{ends};\n", routine.declare(&format!("{prefix}{}", routine.name)))
    };
    routines.iter().map(line).collect()
}

/// For each routine that takes a CUDA stream, a form in which stream 0 is the calling thread's own, and a macro that selects it.
fn for_per_thread_streams(routines: &[&Routine]) -> String {
    let form = |routine: &&Routine| {
        let (name, arguments) = (&routine.name, routine.arguments());
        let head = routine.declare(&format!("{name}_ptsz"));
        format!("FARSIDE_PTSZ({head}, {name}({arguments}))\n#define {name} {name}_ptsz\n")
    };
    routines.iter().filter(|routine| routine.name.ends_with("_on_stream")).map(form).collect()
}

fn constants(prefix: &str, table: &[(&str, &str, i64, bool)]) -> String {
    let mut text = String::new();
    for &(name, ty, value, has_old_name) in table {
        let value = match ty {
            "int" if value < 0 => format!("({value})"),
            "int" => format!("{value}"),
            "long" => format!("{value}L"),
            handle => format!("FARSIDE_HANDLE({handle}, {value})"),
        };
        text += &format!("#define {prefix}_{name} {value}\n");
        if has_old_name {
            text += &format!("#define _{prefix}_{name} {prefix}_{name}\n");
        }
    }
    text
}
