//! The clock that a node's PEs share.

use std::time::Duration;

/// The monotonic time, counted from a moment that is the same for all of a node's PEs.
pub fn now() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from)
}
