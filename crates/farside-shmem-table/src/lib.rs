//! One table of the C API, and the code that is generated from it: the Rust exports and their
//! `pshmem` profiling names, the prototypes, the C11 generic macros, the C++ overloads and the
//! inline forms.

mod constants;
mod exports;
mod generic;
mod headers;
mod inline;
mod routine;
mod table;
mod types;

pub use exports::exports;
pub use headers::headers;

/// The name of every routine, without the `pshmem` profiling names.
pub fn routine_names() -> Vec<String> {
    table::routines().into_iter().map(|routine| routine.name).collect()
}

/// A routine, as its manual page shows it.
pub struct Prototype {
    /// The routine's name.
    pub name: String,
    /// The name that a user would look up: its generic one, or its own if it has no element type.
    pub short_name: Option<String>,
    /// The declaration, with `TYPENAME` and `TYPE` in place of `type_name` and its C type.
    pub pattern: String,
    /// The name of its element type, unless it moves untyped elements.
    pub type_name: Option<&'static str>,
}

/// The routines that Farside adds to the standard, apart from those that only very old programs call.
pub fn extensions() -> Vec<Prototype> {
    let is_extension = |name: &str| {
        ["shmemx_", "shmem_req_"].iter().any(|start| name.starts_with(start))
            || ["_nb", "_local_complete"].iter().any(|end| name.ends_with(end))
    };
    let describe = |routine: routine::Routine| {
        let type_name =
            routine.element.filter(|element| element.c != "void").map(|element| element.name);
        let pattern = match type_name {
            Some(_) => routine.declare_for_any_type(&routine.pattern),
            None => routine.declare(&routine.name),
        };
        let short_name =
            if type_name.is_some() { routine.generic } else { Some(routine.name.clone()) };
        Prototype { name: routine.name, short_name, pattern, type_name }
    };
    table::routines()
        .into_iter()
        .filter(|routine| is_extension(&routine.name))
        .map(describe)
        .collect()
}
