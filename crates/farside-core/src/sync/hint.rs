//! A hint for the compiler.

/// Marks the calling branch as rare. `std::hint::cold_path` does the same, but needs Rust 1.95.
#[cold]
#[inline]
pub fn cold_path() {}
