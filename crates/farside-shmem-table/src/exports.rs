//! The Rust side: one exported function for each routine, and one for its `pshmem` profiling name.

use crate::constants::{CONSTANTS, EXTENSIONS, VENDOR};
use crate::routine::Routine;
use crate::table::routines;

/// Rust source for the constants, and for the exports.
pub fn exports() -> [(&'static str, String); 2] {
    let mut constants = format!("pub const VENDOR_STRING: &std::ffi::CStr = c{VENDOR:?};\n");
    for (name, c, value, _) in CONSTANTS.iter().chain(EXTENSIONS) {
        let ty = rust_type(c, "");
        let value =
            if c.starts_with("shmem") { format!("{ty}({value})") } else { value.to_string() };
        constants += &format!("pub const {name}: {ty} = {value};\n");
    }
    [("constants.rs", constants), ("exports.rs", routines().iter().map(export).collect())]
}

/// Rust source that exports a routine under its own name and its profiling name. Both functions
/// inline the same body, so they share only the code that the body calls out of line.
fn export(routine: &Routine) -> String {
    const PREFIXES: [&str; 2] = ["", "p"];
    let Routine { name, body, .. } = routine;
    if routine.is_written_in_c() {
        return PREFIXES
            .map(|prefix| format!("export_from_c!({prefix}{name}, farside_{name});\n"))
            .concat();
    }
    let rust = |c| rust_type(c, routine.element.map_or("", |element| element.rust));
    let list: Vec<_> =
        routine.parameters.iter().map(|p| format!("r#{}: {}", p.name, rust(&p.ty))).collect();
    let (list, returns) = (list.join(", "), rust(&routine.returns));
    // `box` is a keyword.
    let all = routine.arguments().replace("box", "r#box");
    let (context, arguments) = match all.strip_prefix("ctx") {
        Some(rest) if routine.takes_context => ("ctx", rest.trim_start_matches(", ")),
        _ => ("CTX_DEFAULT", &*all),
    };
    let mut work = format!("unsafe {{ {body}(call, {arguments}) }}");
    if let Some(signature) = signature(routine) {
        // Waits and locks name their routine themselves.
        let names_itself =
            ["watch::", "signal::", "lock::"].iter().any(|module| body.starts_with(module));
        let run = match is_short(body) {
            true if names_itself => "run_short",
            true => "run_named",
            false => "run",
        };
        work = format!("call.{run}({signature:?}, #[inline(always)] move || {work})");
    } else if body == "setup::global_exit" {
        work = format!("stack::with_enough_stack(move || {work})");
    }
    let shared = format!(
        "#[inline(always)] unsafe fn run_{name}({list}) -> {returns} {{ let call = Call::new(c\"{name}\", {context}); {work} }}\n"
    );
    let exported = |prefix| {
        format!(
            "#[unsafe(no_mangle)] pub unsafe extern \"C\" fn {prefix}{name}({list}) -> {returns} \
             {{ unsafe {{ run_{name}({all}) }} }}\n"
        )
    };
    shared + &PREFIXES.map(exported).concat()
}

/// Whether a routine's path within a node takes nanoseconds, and fits the smallest stack of a
/// thread.
fn is_short(body: &str) -> bool {
    let modules = [
        "active_set",
        "collective",
        "completion",
        "lock",
        "nonblocking",
        "request",
        "signal",
        "watch",
    ];
    let queries = ["team::my_pe", "team::n_pes", "team::translate_pe"];
    queries.contains(&body)
        || body.split_once("::").is_some_and(|(module, _)| modules.contains(&module))
}

/// What the members of a collective call must agree on, beyond sizes and roots. It is empty if
/// there is nothing more to compare.
///
/// `None` means that the export does not check on entry whether the job is inspected, because the
/// routine has a fast path or may be called at any time.
fn signature(routine: &Routine) -> Option<String> {
    let (module, function) = routine.body.split_once("::")?;
    let operator = function.split_once("operator::").map_or("", |(_, operator)| operator);
    match (module, function) {
        ("completion", "pe_quiet") | ("signal", "fetch" | "wait_until") => Some(String::new()),
        ("rma" | "atomic" | "signal" | "completion" | "query", _)
        | ("setup", "global_exit" | "pcontrol")
        | ("mailbox", "send") => None,
        ("collective" | "active_set" | "nonblocking" | "plan", _)
            if function.contains("barrier") =>
        {
            Some("barrier".into())
        }
        ("collective" | "active_set" | "nonblocking" | "plan", _) => {
            Some(format!("{}{operator}", routine.element.map_or("", |element| element.rust)))
        }
        _ => Some(String::new()),
    }
}

fn rust_type(c: &str, element: &str) -> String {
    let c = c.trim();
    if c == "struct CUstream_st *" {
        return "RawStream".into();
    } else if c == "shmemx_mailbox_handler_t *" {
        return "mailbox::Handler".into();
    }
    if let Some(target) = c.strip_suffix('*') {
        let (kind, target) =
            target.strip_prefix("const ").map_or(("mut", target), |t| ("const", t));
        let target = if target.trim() == "void" { "u8".into() } else { rust_type(target, element) };
        return format!("*{kind} {target}");
    }
    let rust = match c {
        "TYPE" => element,
        "void" => "()",
        "char" => "c_char",
        "int" => "i32",
        "long" => "i64",
        "double" => "f64",
        "uint64_t" => "u64",
        "size_t" => "usize",
        "ptrdiff_t" => "isize",
        "shmem_ctx_t" => "ContextHandle",
        "shmem_team_t" => "TeamHandle",
        "shmem_req_h" => "RequestHandle",
        "shmemx_plan_t" => "PlanHandle",
        "shmemx_mailbox_t" => "MailboxHandle",
        "shmemx_uniqueid_t" => "UniqueId",
        "struct shmemx_device" => "DeviceHandle",
        "struct shmemx_trigger" => "Trigger",
        "shmem_team_config_t" => "team::TeamConfig",
        "shmem_ctx_session_config_t" => "u8",
        other => panic!("the table uses the C type {other}, which has no Rust type here"),
    };
    rust.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routines_with_a_fast_path_do_not_ask_about_inspection() {
        let all = routines();
        for name in "fence ctx_fence quiet long_p putmem int_atomic_add signal_set my_pe".split(' ')
        {
            let routine = all.iter().find(|routine| routine.name == format!("shmem_{name}"));
            assert_eq!(signature(routine.unwrap()), None, "{name}");
        }
    }
}
