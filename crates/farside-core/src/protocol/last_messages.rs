//! A process's last messages. They must not be lost at its exit, because a peer is waiting for them, and an RDMA
//! network would not tell that peer that the process is gone.

use crate::transport::{Endpoint, Ticket, Worker};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// A peer may exit as soon as it has its message, and then acknowledges nothing. So the wait is short.
const LIMIT: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct LastMessages {
    /// The endpoints that have carried one, and have not been flushed since.
    endpoints: BTreeSet<Endpoint>,
    flushes: Vec<Ticket>,
    since: Option<Instant>,
}

impl LastMessages {
    /// Notes that an endpoint carries such a message.
    pub fn add(&mut self, endpoint: Endpoint) {
        self.endpoints.insert(endpoint);
    }

    /// Whether the process may exit. The caller has sent the messages, and polls between its calls.
    pub fn are_safe(&mut self, worker: &mut dyn Worker, now: Instant) -> bool {
        for endpoint in std::mem::take(&mut self.endpoints) {
            self.flushes.extend(worker.flush(endpoint));
            self.since = Some(now);
        }
        self.flushes.retain(|&flush| matches!(worker.test(flush), Ok(false)));
        self.flushes.is_empty() || self.since.is_some_and(|since| now - since > LIMIT)
    }
}
