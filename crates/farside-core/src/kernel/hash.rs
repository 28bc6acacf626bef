//! The hash with which PEs identify teams, collective calls and the like to each other.

use std::hash::{Hash, Hasher};
use xxhash_rust::xxh3::Xxh3Default;

/// XXH3-64 of the bytes that `value` gives to a hasher. The algorithm is specified, so PEs that
/// were built by different compilers agree on the hash of a tuple of integers.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.finish()
}
