//! The clock that a node's PEs share.

use std::time::Duration;

/// The time since a fixed moment.
pub fn now() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from)
}
