//! Who gets which stream.
//!
//! Each context, plan or window gets a stream to itself, so that its quiet waits for nobody else's
//! operations. Streams cost memory, and private ones endpoints, so their number is limited, and past the limit they are shared.
//! A stream that nobody uses any more goes to the next user, with its connections.

use crate::limits::{MAX_PRIVATE_WORKERS, MAX_STREAMS};
use std::sync::Arc;

/// For each stream, a reference count of its users.
#[derive(Default)]
pub struct StreamPool {
    /// The shared worker's streams after its control stream.
    shared: Vec<Arc<()>>,
    /// The private workers' streams.
    private: Vec<Arc<()>>,
}

/// The stream with the fewest users. If all have users and there are fewer than `limit`, `add` makes one.
fn least_used(users: &mut Vec<Arc<()>>, limit: usize, add: impl FnOnce(usize)) -> (usize, Arc<()>) {
    if users.len() < limit && users.iter().all(|users| Arc::strong_count(users) > 1) {
        add(users.len());
        users.push(Arc::default());
    }
    let least = users.iter().enumerate().rev().min_by_key(|(_, users)| Arc::strong_count(users));
    least.map(|(index, users)| (index, users.clone())).expect("there is a stream")
}

impl StreamPool {
    /// The index of a stream of the shared worker, and a reference that counts as its user. `add` makes a new stream.
    pub fn take_shared(&mut self, add: impl FnOnce(usize)) -> (usize, Arc<()>) {
        least_used(&mut self.shared, MAX_STREAMS, add)
    }

    /// The same for a private worker.
    pub fn take_private(&mut self, add: impl FnOnce(usize)) -> (usize, Arc<()>) {
        least_used(&mut self.private, MAX_PRIVATE_WORKERS, add)
    }
}
