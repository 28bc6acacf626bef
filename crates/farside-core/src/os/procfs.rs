//! What the kernel says about a process or a thread.

use std::path::Path;

/// Some fields of a `stat` file in `/proc`.
pub struct Stat {
    /// The name of the command or the thread.
    pub name: String,
    /// Whether the thread has ended. For a process, whether its main thread has.
    pub has_ended: bool,
    /// Whether a signal or a debugger has stopped it.
    pub is_stopped: bool,
    /// The parent process.
    pub parent: u32,
    /// The number of the process's threads. A main thread that has ended still counts.
    pub threads: usize,
    /// The start time, in clock ticks. Ids are reused, but an id and a start time together are
    /// unique.
    pub started: u64,
    /// The blocked signals from 1 to 31, as bits.
    pub blocked: u64,
}

impl Stat {
    /// Reads the file in a process's or a thread's `directory`.
    pub fn read(directory: &Path) -> Option<Self> {
        let text = std::fs::read(directory.join("stat")).ok()?;
        let text = String::from_utf8_lossy(&text);
        // The name may hold anything, parentheses too.
        let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        // The manual numbers the fields from 1, and the name is the second.
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            name: name.into(),
            has_ended: matches!(*fields.first()?, "Z" | "X"),
            is_stopped: matches!(*fields.first()?, "T" | "t"),
            parent: field(4)? as u32,
            threads: field(20)? as usize,
            started: field(22)?,
            blocked: field(32)?,
        })
    }

    /// Reads the `stat` file of a process.
    pub fn of(process: u32) -> Option<Self> {
        Self::read(Path::new(&format!("/proc/{process}")))
    }
}

/// Whether the process with this id and this start time is still running.
pub fn is_running(process: u32, started: u64) -> bool {
    Stat::of(process)
        .is_some_and(|stat| stat.started == started && (!stat.has_ended || stat.threads > 1))
}

/// The ancestors of a process, from its parent up, without the system's first process.
pub fn ancestors(process: u32) -> impl Iterator<Item = u32> {
    let parent = |&child: &u32| Stat::of(child).map(|stat| stat.parent).filter(|&id| id > 1);
    std::iter::successors(parent(&process), parent)
}

/// The nearest process that this one and all the `others` descend from.
pub fn common_ancestor(others: impl Iterator<Item = u32>) -> Option<u32> {
    let mine: Vec<_> = ancestors(std::process::id()).collect();
    let mut heights =
        others.map(|other| ancestors(other).find_map(|id| mine.iter().position(|&m| m == id)));
    mine.get(heights.try_fold(0, |highest, height| Some(height?.max(highest)))?).copied()
}
