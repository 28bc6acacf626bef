//! Noticing PEs that a signal has stopped, since the others would wait for them without a word.

use std::collections::BTreeMap;
use std::time::Duration;

/// How often [`Watch::look`] is called while there are processes to watch.
pub const PERIOD: Duration = Duration::from_secs(1);
/// A process is named when this many looks in a row find it stopped. Counting looks instead of time
/// leaves out Ctrl-Z, which stops `oshrun` too.
const LOOKS: u32 = 3;

struct Watched {
    pe: usize,
    looks: u32,
    /// Whether it is `oshrun`'s child, whose next stop would be signalled.
    is_child: bool,
}

#[derive(Default)]
pub struct Watch {
    processes: BTreeMap<i32, Watched>,
    named: Vec<usize>,
}

impl Watch {
    /// Watches a child that has stopped, or a PE behind a wrapper, which can only be polled.
    pub fn add(&mut self, process: i32, pe: usize, is_child: bool) {
        self.processes.insert(process, Watched { pe, looks: 0, is_child });
    }

    pub fn is_idle(&self) -> bool {
        self.processes.is_empty()
    }

    /// The PEs to name now, each with its process. No PE is named twice.
    pub fn look(&mut self) -> Vec<(usize, i32)> {
        let mut found = Vec::new();
        self.processes.retain(|&process, watched| {
            let state = state(process);
            // A debugger's stop is `t`.
            watched.looks = if state == Some('T') { watched.looks + 1 } else { 0 };
            if watched.looks == LOOKS && !self.named.contains(&watched.pe) {
                self.named.push(watched.pe);
                found.push((watched.pe, process));
            }
            match watched.looks {
                0 => state.is_some() && !watched.is_child,
                looks => looks < LOOKS,
            }
        });
        found
    }
}

fn state(process: i32) -> Option<char> {
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    // The program's name comes before it, in parentheses, and may hold any bytes.
    stat.get(stat.iter().rposition(|&byte| byte == b')')? + 2).map(|&byte| byte.into())
}
