//! The inline versions of routines that `oshcc --inline` compiles into the program. Each does what
//! the library's fast path does, and calls the library if the address map does not have the
//! address.

use crate::routine::Routine;

/// The C statement that does the work of the table's `body` on `peer_copy`, the peer's copy.
fn statement(body: &str) -> Option<String> {
    let fetch = |operation, value| {
        format!("__atomic_fetch_{operation}(peer_copy, {value}, __ATOMIC_ACQUIRE)")
    };
    let non_fetching = |operation, value| format!(" {}; return;", fetch(operation, value));
    let text = match body.split_once("::")? {
        ("rma", "p") | ("atomic", "set") => {
            "__atomic_store(peer_copy, &value, __ATOMIC_RELAXED); return;"
        }
        ("rma", "g") | ("atomic", "fetch") => {
            "TYPE old; __atomic_load(peer_copy, &old, __ATOMIC_ACQUIRE); return old;"
        }
        ("rma", "put") => "__builtin_memmove(peer_copy, source, bytes); return;",
        ("rma", "get") => {
            "__builtin_memmove(dest, peer_copy, bytes); __atomic_thread_fence(__ATOMIC_ACQUIRE); return;"
        }
        ("atomic", "swap") => {
            "TYPE old; __atomic_exchange(peer_copy, &value, &old, __ATOMIC_ACQUIRE); return old;"
        }
        ("atomic", "compare_swap") => {
            "__atomic_compare_exchange_n(peer_copy, &cond, value, 0, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE); return cond;"
        }
        ("atomic", "inc") => &non_fetching("add", "1"),
        ("atomic", "fetch_inc") => &format!("return {};", fetch("add", "1")),
        ("atomic", name) if !name.ends_with("_nbi") => &match name.strip_prefix("fetch_") {
            Some(operation) => format!("return {};", fetch(operation, "value")),
            None => non_fetching(name, "value"),
        },
        _ => return None,
    };
    Some(text.into())
}

pub fn forms(routines: &[&Routine]) -> String {
    routines.iter().filter_map(|routine| form(routine)).collect()
}

fn form(routine: &Routine) -> Option<String> {
    let element = routine.element.filter(|_| !routine.is_written_in_c())?;
    // On a node, a nonblocking put or get is the blocking one.
    let body = if routine.body.starts_with("rma::") {
        routine.body.trim_end_matches("_nbi")
    } else {
        &routine.body
    };
    let statement = statement(body)?;
    let is_read = ["rma::g", "rma::get", "atomic::fetch"].contains(&body);
    let (address, pointer) = if is_read { ("source", "const TYPE *") } else { ("dest", "TYPE *") };
    let size = match element.name.parse::<usize>() {
        Ok(bits) => (bits / 8).to_string(),
        Err(_) if element.c == "void" => "1".into(),
        Err(_) => "sizeof(TYPE)".into(),
    };
    let (bytes, mut condition) = match body {
        "rma::put" | "rma::get" => {
            // A null local buffer goes to the library, which reports it. The compiler removes this
            // test when the buffer is the address of a variable.
            let local = if is_read { "dest" } else { "source" };
            (
                format!("nelems * {size}"),
                format!("FARSIDE_IS_SHORT(nelems, {size}) && FARSIDE_LIKELY({local}) && "),
            )
        }
        _ => ("0".into(), format!("FARSIDE_IS_ALIGNED({address}) && ")),
    };
    if routine.takes_context {
        condition += "ctx == SHMEM_CTX_DEFAULT && ";
    }
    let (name, head) = (&routine.name, routine.declare(&routine.name));
    let returns = if routine.returns == "void " { "" } else { "return " };
    // Mark the fallback as cold only if it is rare. It is not rare if the arguments alone can rule
    // out the inline path, as a created context or a long transfer does.
    let is_rare = !routine.takes_context && bytes == "0";
    let fallback = if is_rare { "FARSIDE_FALLBACK" } else { "FARSIDE_ALIAS" };
    Some(routine.typed(&format!(
        "FARSIDE_API {} {fallback}(p{name});\nFARSIDE_INLINE_FORM {head} {{\n    \
         size_t bytes = {bytes};\n    uintptr_t found;\n    \
         if ({condition}farside_find({address}, bytes, pe, &found)) {{\n        \
         {pointer}peer_copy = ({pointer})found;\n        {statement}\n    }}\n    \
         {returns}farside_{name}({});\n}}\n",
        routine.declare(&format!("farside_{name}")),
        routine.arguments(),
    )))
}
