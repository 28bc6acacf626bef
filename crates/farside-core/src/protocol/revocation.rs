//! The revocations of keys that are under way: this PE's, which wait for answers, and its peers', which wait for
//! transfers. `deregistration` says when a key is revoked.

use super::connection::Connection;
use crate::pe::Pe;
use crate::transport::RemoteKey;

/// Keys that their owner has revoked, and that earlier transfers may still be using.
pub struct Revoked {
    pub owner: Pe,
    pub keys: Vec<RemoteKey>,
    /// For each connection to the owner, the count of its RMA queue at which those transfers are done.
    pub goals: Vec<(usize, u64)>,
}

/// The shared worker's open revocations. Private workers address only symmetric memory.
#[derive(Default)]
pub struct Revocations {
    /// A PE for each answer that is still to come.
    pub awaited: Vec<Pe>,
    pub unanswered: Vec<Revoked>,
}

impl Revocations {
    /// Takes an answer from `pe`.
    pub fn hear(&mut self, pe: Pe) {
        if let Some(index) = self.awaited.iter().position(|&awaited| awaited == pe) {
            self.awaited.swap_remove(index);
        }
    }

    /// Removes a revocation whose keys are no longer in use. Those of one owner finish in order.
    #[inline]
    pub fn take_due(&mut self, connections: &[Connection]) -> Option<Revoked> {
        let is_due = |revoked: &Revoked| {
            revoked.goals.iter().all(|&(index, goal)| connections[index].rma.done() >= goal)
        };
        self.unanswered.iter().position(is_due).map(|index| self.unanswered.remove(index))
    }
}
