//! Counting the traffic of one part of a test's program.

use super::Process;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What one PE has sent and opened, and what all have sent.
#[derive(Debug)]
pub struct Cost {
    pub messages: usize,
    pub endpoints: usize,
    pub all_messages: usize,
}

/// The state that a job's PEs share. They synchronise through it, which takes no message.
#[derive(Default)]
pub struct Census {
    arrivals: AtomicUsize,
    messages: AtomicUsize,
}

impl Census {
    /// Waits for all PEs, and serves their requests meanwhile.
    pub fn barrier(&self, process: &Process) {
        let all = (self.arrivals.fetch_add(1, Relaxed) + 1).next_multiple_of(process.size);
        process.wait_until(|| self.arrivals.load(Relaxed) >= all);
    }

    /// The cost of `work`, which includes this PE's replies to the others. All PEs call it together.
    pub fn measure(&self, process: &Process, work: impl FnOnce()) -> Cost {
        self.barrier(process);
        let (before, all_before) = (process.transport.traffic(), self.messages.load(Relaxed));
        self.barrier(process);
        work();
        self.barrier(process);
        let after = process.transport.traffic();
        let messages = after.messages - before.messages;
        self.messages.fetch_add(messages, Relaxed);
        self.barrier(process);
        Cost {
            messages,
            endpoints: after.endpoints - before.endpoints,
            all_messages: self.messages.load(Relaxed) - all_before,
        }
    }
}
