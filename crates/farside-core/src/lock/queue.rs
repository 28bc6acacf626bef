//! The queue of Mellor-Crummey and Scott, on which the locks between nodes and the windows' locks
//! are built.
//!
//! Invariant: the *tail* holds the id of the last member, or 0 if the queue is empty. Each member
//! has an *entry* in its own memory, which its successor writes once to link itself and its
//! predecessor writes once to make it the head. A member waits only on its entry, so passing
//! through the queue takes at most four remote atomics however long the queue is.

use crate::error::Result;
use crate::progress::waiter::{Awaited, Wait};

/// One member's access to a queue. Ids are not 0. Each method that writes also releases, and each
/// that reads also acquires.
pub trait Member {
    /// Makes this member the tail, and returns the previous tail.
    fn swap_tail(&self) -> u32;
    /// Empties the queue if this member is the tail, and returns whether it was.
    fn clear_tail(&self) -> bool;
    /// Writes this member's id into the entry of `predecessor`.
    fn link(&self, predecessor: u32);
    /// Makes `successor` the head.
    fn promote(&self, successor: u32);
    /// The id that is linked in this member's entry, or 0.
    fn successor(&self) -> u32;
    /// Whether a predecessor has made this member the head.
    fn is_promoted(&self) -> bool;

    /// Joins the queue, and waits until this member is its head. Returns whether there was a
    /// predecessor.
    fn join(&self, waiter: &impl Wait) -> Result<bool> {
        let predecessor = self.swap_tail();
        if predecessor != 0 {
            self.link(predecessor);
            waiter.until(Awaited::Anyone, || self.is_promoted())?;
        }
        Ok(predecessor != 0)
    }

    /// Leaves the head of the queue. The caller must then promote the successor, if there is one.
    fn leave(&self, waiter: &impl Wait) -> Result<Option<u32>> {
        if self.successor() == 0 && self.clear_tail() {
            return Ok(None);
        }
        // A member that has swapped the tail is about to link itself.
        waiter.until(Awaited::Anyone, || self.successor() != 0).map(|()| Some(self.successor()))
    }
}
