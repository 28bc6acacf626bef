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
