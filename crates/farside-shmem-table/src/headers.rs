//! The C headers: hand-written templates with the generated parts filled in.

use crate::constants::{CONSTANTS, VENDOR};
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
        .replace("@CONSTANTS@\n", &constants());
    let twins = prototypes(&all.iter().collect::<Vec<_>>(), "p");
    let mut headers = Vec::new();
    for (name, text) in [
        ("shmem.h", shmem),
        ("shmemx.h", with_routines(include_str!("../templates/shmemx.h"), &extensions)),
        ("pshmem.h", include_str!("../templates/pshmem.h").replace("@PROTOTYPES@\n", &twins)),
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

fn constants() -> String {
    let mut text = format!("#define SHMEM_VENDOR_STRING {VENDOR:?}\n");
    text += "#define _SHMEM_VENDOR_STRING SHMEM_VENDOR_STRING\n";
    for &(name, ty, value, has_old_name) in CONSTANTS {
        text += &match ty {
            "int" => format!("#define SHMEM_{name} {value}\n"),
            "long" => format!("#define SHMEM_{name} {value}L\n"),
            handle => format!("#define SHMEM_{name} FARSIDE_HANDLE({handle}, {value})\n"),
        };
        if has_old_name {
            text += &format!("#define _SHMEM_{name} SHMEM_{name}\n");
        }
    }
    text
}
