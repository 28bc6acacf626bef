//! Detects PEs that a signal has stopped, since the other PEs would wait for them silently.

use std::collections::BTreeMap;
use std::time::Duration;

/// How often [`StopMonitor::poll`] is called while there are processes to watch.
pub const PERIOD: Duration = Duration::from_secs(1);
/// A PE is reported when this many polls in a row find it stopped. Counting polls instead of time
/// avoids a report after Ctrl-Z, which stops `oshrun` too.
const POLLS_TO_REPORT: u32 = 3;

struct Watched {
    pe: usize,
    stopped_polls: u32,
    /// Whether the process is `oshrun`'s own child. SIGCHLD announces a child's next stop, so a
    /// child need not be polled while it runs.
    is_child: bool,
}

#[derive(Default)]
pub struct StopMonitor {
    processes: BTreeMap<i32, Watched>,
    reported: Vec<usize>,
}

impl StopMonitor {
    /// Watches a child that has stopped, or a PE behind a wrapper, which can only be polled.
    pub fn add(&mut self, process: i32, pe: usize, is_child: bool) {
        self.processes.insert(process, Watched { pe, stopped_polls: 0, is_child });
    }

    pub fn is_idle(&self) -> bool {
        self.processes.is_empty()
    }

    /// The PEs to report now, each with its process id. No PE is reported twice.
    pub fn poll(&mut self) -> Vec<(usize, i32)> {
        let mut found = Vec::new();
        self.processes.retain(|&process, watched| {
            let state = state(process);
            // A process that a debugger has stopped is in state `t`, and does not count.
            watched.stopped_polls = if state == Some('T') { watched.stopped_polls + 1 } else { 0 };
            if watched.stopped_polls == POLLS_TO_REPORT && !self.reported.contains(&watched.pe) {
                self.reported.push(watched.pe);
                found.push((watched.pe, process));
            }
            match watched.stopped_polls {
                0 => state.is_some() && !watched.is_child,
                stopped_polls => stopped_polls < POLLS_TO_REPORT,
            }
        });
        found
    }
}

fn state(process: i32) -> Option<char> {
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    // The state follows the program's name, which is in parentheses and may contain any bytes.
    stat.get(stat.iter().rposition(|&byte| byte == b')')? + 2).map(|&byte| byte.into())
}
