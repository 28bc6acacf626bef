//! Looking, during a long wait, for a reason why it can have no end.

use super::node_table::NodeTable;
use crate::error::{Error, Result};
use crate::os::cancellation::Uncancellable;
use crate::os::stdio::say;
use crate::os::threads::program_has_others;
use crate::pe::Pe;
use std::time::{Duration, Instant};

/// The state of one wait's patrol.
#[derive(Clone, Copy)]
pub struct LivenessCheck {
    last: Instant,
    moves: u64,
    alarms: u32,
    doubts: u32,
}

impl LivenessCheck {
    /// The time between two looks.
    pub const PERIOD: Duration = Duration::from_millis(100);
    /// Alarms in a row that end the wait. The wait's condition is checked between them, so a write
    /// made just before a PE's end is seen; and the launcher, which knows why it ended, speaks first.
    const ALARMS: u32 = 4;
    /// Looks in a row after which the user hears of a wait that only a signal handler could end.
    const DOUBTS: u32 = 20;

    pub fn new() -> Self {
        Self { last: Instant::now(), moves: 0, alarms: 0, doubts: 0 }
    }

    pub fn is_due(&self) -> bool {
        self.last.elapsed() >= Self::PERIOD
    }

    /// `peer` is the one PE that can end the wait, if there is one. `moves` counts background work.
    pub fn look(&mut self, node_table: &NodeTable, peer: Option<Pe>, moves: u64) -> Result<()> {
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
        self.alarms = gone.map_or(0, |_| self.alarms + 1);
        let finishing =
            node_table.finishing_while_all_stall().filter(|_| peer.is_none() && is_single_node);
        self.doubts = finishing.map_or(0, |_| self.doubts.saturating_add(1));
        if let Some(pe) =
            finishing.filter(|&pe| self.doubts == Self::DOUBTS && pe != node_table.me())
        {
            say(format_args!(
                "{}: still waiting, but {pe} is finalizing and every PE is waiting",
                node_table.me()
            ));
        }
        match gone {
            Some(pe) if self.alarms >= Self::ALARMS => Err(Error::PeerGone(pe)),
            _ => Ok(()),
        }
    }
}
