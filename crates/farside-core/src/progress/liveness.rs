//! The liveness check: during a long wait, finding out whether the wait can never end.

use super::node_table::NodeTable;
use crate::error::{Error, Result};
use crate::os::cancellation::Uncancellable;
use crate::os::stdio::say;
use crate::os::threads::program_has_others;
use crate::pe::Pe;
use std::time::{Duration, Instant};

/// The state of one wait's periodic checks.
#[derive(Clone, Copy)]
pub struct LivenessCheck {
    /// When the previous check ran.
    last: Instant,
    /// The count of background work at the previous check.
    moves: u64,
    /// How many checks in a row have found that the wait depends on a PE that is gone.
    checks_with_peer_gone: u32,
    /// How many checks in a row have found every PE stalled, and one of them in finalize.
    checks_with_all_stalled: u32,
}

impl LivenessCheck {
    /// The time between two checks.
    pub const PERIOD: Duration = Duration::from_millis(100);
    /// The wait fails after this many checks in a row have found a PE gone. The wait's condition is
    /// tested between checks, so a write made just before the PE ended is seen. The delay also lets
    /// the launcher, which knows why the PE ended, report first.
    const CHECKS_BEFORE_ERROR: u32 = 4;
    /// A warning is printed after this many checks in a row have found every PE stalled and one in
    /// finalize. It is not an error, since a signal handler could still end the wait.
    const CHECKS_BEFORE_WARNING: u32 = 20;

    pub fn new() -> Self {
        Self {
            last: Instant::now(),
            moves: 0,
            checks_with_peer_gone: 0,
            checks_with_all_stalled: 0,
        }
    }

    pub fn is_due(&self) -> bool {
        self.last.elapsed() >= Self::PERIOD
    }

    /// Runs one check, and fails if the wait can never end. `peer` is the only PE that can end the
    /// wait, if that is known. `moves` is a count that changes when background work advances.
    pub fn run(&mut self, node_table: &NodeTable, peer: Option<Pe>, moves: u64) -> Result<()> {
        let _uncancellable = Uncancellable::begin();
        self.last = Instant::now();
        let is_stalled =
            std::mem::replace(&mut self.moves, moves) == moves && !program_has_others();
        node_table.set_stalled(if is_stalled { Self::PERIOD * 5 / 2 } else { Duration::ZERO });
        // A PE of another node may yet end the wait. The network finds out if none can.
        let is_single_node = node_table.locality().is_single_node();
        let gone = match peer {
            Some(pe) => node_table.is_gone(pe).then_some(pe),
            None => node_table.gone_while_all_stall().filter(|_| is_stalled && is_single_node),
        };
        self.checks_with_peer_gone = gone.map_or(0, |_| self.checks_with_peer_gone + 1);
        let finalizing =
            node_table.finalizing_while_all_stall().filter(|_| peer.is_none() && is_single_node);
        self.checks_with_all_stalled =
            finalizing.map_or(0, |_| self.checks_with_all_stalled.saturating_add(1));
        if let Some(pe) = finalizing.filter(|&pe| {
            self.checks_with_all_stalled == Self::CHECKS_BEFORE_WARNING && pe != node_table.me()
        }) {
            say(format_args!(
                "{}: still waiting, but {pe} is finalizing and every PE is waiting",
                node_table.me()
            ));
        }
        match gone {
            Some(pe) if self.checks_with_peer_gone >= Self::CHECKS_BEFORE_ERROR => {
                Err(Error::PeerGone(pe))
            }
            _ => Ok(()),
        }
    }
}
