//! The environment variables, one row each.

use crate::error::{Error, Result};
use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

/// An environment variable that the library reads.
pub struct Variable {
    /// The variable's name.
    pub name: &'static str,
    /// The deprecated name, read when `name` is unset.
    pub alias: &'static str,
    /// What the variable does, as `SHMEM_INFO` prints it.
    pub meaning: &'static str,
}

const SYMMETRIC_SIZE: Variable = Variable {
    name: "SHMEM_SYMMETRIC_SIZE",
    alias: "SMA_SYMMETRIC_SIZE",
    meaning: "size of each PE's heap, such as 512M or 1.5G; unset, the heap grows on demand",
};
const VERSION: Variable = Variable {
    name: "SHMEM_VERSION",
    alias: "SMA_VERSION",
    meaning: "if set, print the library's version at start-up",
};
const INFO: Variable = Variable {
    name: "SHMEM_INFO",
    alias: "SMA_INFO",
    meaning: "if set, print these variables at start-up",
};
const DEBUG: Variable = Variable {
    name: "SHMEM_DEBUG",
    alias: "SMA_DEBUG",
    meaning: "if set, print each PE's memory layout, and why a routine returned a failure",
};
const COMMIT_HEAP: Variable = Variable {
    name: "FARSIDE_COMMIT_HEAP",
    alias: "FARSIDE_COMMIT_HEAP",
    meaning: "if on, a block gets all its memory when it is allocated, and not as it is touched",
};

const TRANSPORT: Variable = Variable {
    name: "FARSIDE_TRANSPORT",
    alias: "FARSIDE_TRANSPORT",
    meaning: "the library between nodes: ucx, or ofi for libfabric; unset, the one that suits the fastest network",
};

/// What `oshrun --virtual-nodes` sets.
pub const VIRTUAL_NODES: Variable = Variable {
    name: "FARSIDE_VIRTUAL_NODES",
    alias: "FARSIDE_VIRTUAL_NODES",
    meaning: "split one machine's PEs into this many nodes, which talk only through the network; K:cyclic deals them out in turn",
};
/// What `oshrun --network-timeout` sets.
pub const NETWORK_TIMEOUT: Variable = Variable {
    name: "FARSIDE_NETWORK_TIMEOUT",
    alias: "FARSIDE_NETWORK_TIMEOUT",
    meaning: "seconds that a PE on another node may be silent before the job ends; 30, or 0 for ever",
};
const GPUDIRECT: Variable = Variable {
    name: "FARSIDE_GPUDIRECT",
    alias: "FARSIDE_GPUDIRECT",
    meaning: "if off, stage other nodes' transfers to device memory even where the network card could reach it",
};

/// What `oshrun --check` sets.
pub const CHECK: Variable = Variable {
    name: "FARSIDE_CHECK",
    alias: "FARSIDE_CHECK",
    meaning: "if on, end the job at the program's first mistake, and explain it; if all, report every race and fail at the end",
};
/// What `oshrun --suppress` sets.
pub const SUPPRESS: Variable = Variable {
    name: "FARSIDE_SUPPRESS",
    alias: "FARSIDE_SUPPRESS",
    meaning: "a file that lists the races which the checker is not to report",
};
/// What `oshrun --reorder` sets.
pub const REORDER: Variable = Variable {
    name: "FARSIDE_REORDER",
    alias: "FARSIDE_REORDER",
    meaning: "a seed, or random: act as the weakest network that the standard allows",
};
/// What `oshrun --trace` sets.
pub const TRACE: Variable = Variable {
    name: "FARSIDE_TRACE",
    alias: "FARSIDE_TRACE",
    meaning: "a directory for each PE's log, which `farside trace` turns into a timeline and a report",
};

/// Every variable that a user sets.
pub const VARIABLES: [Variable; 13] = [
    SYMMETRIC_SIZE,
    VERSION,
    INFO,
    DEBUG,
    COMMIT_HEAP,
    TRANSPORT,
    VIRTUAL_NODES,
    NETWORK_TIMEOUT,
    GPUDIRECT,
    CHECK,
    SUPPRESS,
    REORDER,
    TRACE,
];

/// The value of a variable. An empty or blank value counts as unset, since that is what a job
/// script's `NAME=$UNSET` gives.
pub fn value_of(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
}

impl Variable {
    /// The variable's value if it is set, and which of its two names was used.
    fn read(&self) -> Option<(&'static str, String)> {
        [self.name, self.alias]
            .into_iter()
            .find_map(|name| Some((name, value_of(name)?.to_string_lossy().into_owned())))
    }

    /// The parsed value, if the variable is set. If `parse` refuses the value, the error says what
    /// was `expected`.
    fn parse<T>(
        &self,
        parse: impl Fn(&str) -> Option<T>,
        expected: &'static str,
    ) -> Result<Option<T>> {
        let parse = |(name, value): (_, String)| {
            parse(&value).ok_or(Error::BadVariable { name, value, expected })
        };
        self.read().map(parse).transpose()
    }
}

/// A library that moves bytes between nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkLibrary {
    /// UCX.
    Ucx,
    /// libfabric, which is also called OFI.
    Ofi,
}

/// How to split one machine's PEs into nodes: `K`, `K:cyclic` or `K:cyclic=BLOCK`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtualNodes {
    /// The number of nodes.
    pub count: usize,
    /// How many PEs a node is dealt in each turn. With `None`, each node gets one share of consecutive PEs.
    pub block: Option<usize>,
}

impl VirtualNodes {
    /// The forms that [`Self::parse`] accepts.
    pub const EXPECTED: &str = "a number of nodes, as in 4, 4:cyclic or 4:cyclic=2";

    /// Parses a value of `FARSIDE_VIRTUAL_NODES`.
    pub fn parse(text: &str) -> Option<Self> {
        let (count, block) = match text.trim().split_once(":cyclic") {
            None => (text.trim(), None),
            Some((count, "")) => (count, Some(1)),
            Some((count, block)) => (count, Some(block.strip_prefix('=')?.parse().ok()?)),
        };
        (block != Some(0)).then_some(Self { count: count.parse().ok()?, block })
    }
}

impl std::fmt::Display for VirtualNodes {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}", self.count)?;
        self.block.map_or(Ok(()), |block| write!(out, ":cyclic={block}"))
    }
}

/// How far the checker goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// It ends the job at the first mistake.
    First,
    /// It reports each race once, and fails at the end.
    All,
}

/// Parses a value of `FARSIDE_CHECK` as [`Config::check`], or gives `None` if it is invalid.
pub fn parse_check(text: &str) -> Option<Option<Check>> {
    let is_all = text.trim().eq_ignore_ascii_case("all");
    is_all.then_some(Some(Check::All)).or_else(|| Some(parse_switch(text)?.then_some(Check::First)))
}

/// The settings of one engine.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The heap's size, if the user fixed one.
    pub heap_size: Option<usize>,
    /// Give a block its memory when it is allocated.
    pub commits_heap: bool,
    /// Print the version at start-up.
    pub version: bool,
    /// Print the variables at start-up.
    pub info: bool,
    /// Print debugging messages.
    pub debug: bool,
    /// The library between nodes, if the user has chosen one.
    pub transport: Option<NetworkLibrary>,
    /// The virtual nodes to split one machine into.
    pub virtual_nodes: Option<VirtualNodes>,
    /// How long a PE on another node may be silent. `None` means for ever.
    pub timeout: Option<Duration>,
    /// Let a network card reach the device heap, if it can.
    pub allows_gpudirect: bool,
    /// Look for the program's mistakes.
    pub check: Option<Check>,
    /// The file of the races that are not to be reported.
    pub suppressions: Option<PathBuf>,
    /// Whether the engine serves the windows of an MPI library.
    pub is_hosted: bool,
    /// `Some` if operations are to be reordered. The inner value is the seed, or `None` for a
    /// random seed.
    pub reorder: Option<Option<u64>>,
    /// The directory for the trace's logs.
    pub trace: Option<PathBuf>,
}

impl Config {
    /// Reads the environment.
    pub fn from_env() -> Result<Self> {
        let expected = "a size; give a number of bytes, or one like 512M or 1.5G";
        let heap_size = SYMMETRIC_SIZE.parse(parse_size, expected)?;
        let timeout = NETWORK_TIMEOUT.parse(parse_seconds, "a number of seconds")?;
        Ok(Self {
            virtual_nodes: VIRTUAL_NODES.parse(VirtualNodes::parse, VirtualNodes::EXPECTED)?,
            timeout: Some(timeout.unwrap_or(Duration::from_secs(30)))
                .filter(|time| !time.is_zero()),
            heap_size,
            transport: TRANSPORT.parse(parse_transport, "ucx, ofi or auto")?.flatten(),
            commits_heap: COMMIT_HEAP.parse(parse_switch, "on or off")?.unwrap_or(false),
            allows_gpudirect: GPUDIRECT.parse(parse_switch, "on or off")?.unwrap_or(true),
            check: CHECK.parse(parse_check, "on or off, or all")?.flatten(),
            suppressions: value_of(SUPPRESS.name)
                .map(|path| OsStr::from_bytes(path.as_bytes().trim_ascii()).into()),
            is_hosted: false,
            reorder: REORDER.parse(parse_reorder, "a whole number, random or off")?.flatten(),
            trace: value_of(TRACE.name).and_then(parse_trace),
            version: VERSION.read().is_some(),
            info: INFO.read().is_some(),
            debug: DEBUG.read().is_some(),
        })
    }

    /// A bit for each of `--check`, `--reorder` and `--trace` that is on.
    pub fn modes(&self) -> usize {
        usize::from(self.check.is_some())
            | usize::from(self.reorder.is_some()) << 1
            | usize::from(self.trace.is_some()) << 2
    }
}

/// The directory that a value of `FARSIDE_TRACE` names. `0`, `off`, `no` and `false` turn tracing
/// off. A directory with such a name is written like `./0`.
pub fn parse_trace(value: OsString) -> Option<PathBuf> {
    (value.to_str().and_then(parse_switch) != Some(false)).then(|| value.into())
}

fn parse_transport(text: &str) -> Option<Option<NetworkLibrary>> {
    match &*text.trim().to_ascii_lowercase() {
        "ucx" => Some(Some(NetworkLibrary::Ucx)),
        "ofi" | "libfabric" => Some(Some(NetworkLibrary::Ofi)),
        "auto" => Some(None),
        _ => None,
    }
}

fn parse_switch(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" | "" => Some(false),
        _ => None,
    }
}

/// Parses a value of `FARSIDE_REORDER` as [`Config::reorder`], or gives `None` if it is invalid.
/// Every number is a seed, even 0.
pub fn parse_reorder(text: &str) -> Option<Option<Option<u64>>> {
    match text.trim().parse() {
        Ok(seed) => Some(Some(Some(seed))),
        Err(_) if text.trim().eq_ignore_ascii_case("random") => Some(Some(None)),
        Err(_) => parse_switch(text).map(|is_on| is_on.then_some(None)),
    }
}

/// Each variable with its value and meaning, for people to read.
pub fn describe() -> String {
    VARIABLES.iter().fold(String::new(), |mut text, variable| {
        let value = variable.read().map_or("unset".into(), |(_, value)| format!("{value:?}"));
        let _ = writeln!(text, "  {} ({value})\n      {}", variable.name, variable.meaning);
        text
    })
}

/// The value of a variable that holds a count, if it is set.
pub(crate) fn number(name: &'static str) -> Result<Option<usize>> {
    let Some(value) = value_of(name) else { return Ok(None) };
    let value = value.to_string_lossy().into_owned();
    let number = value.trim().parse();
    number.map(Some).map_err(|_| Error::BadVariable { name, value, expected: "a number" })
}

/// A number of seconds, which may end in `s`.
pub fn parse_seconds(text: &str) -> Option<Duration> {
    let seconds: f64 = text.trim().trim_end_matches(['s', 'S']).trim().parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds < 1e9)
}

/// Parses a number with an optional suffix k, m, g or t. As the standard says, whatever follows
/// that letter is ignored.
fn parse_size(text: &str) -> Option<usize> {
    const UNITS: &str = "kmgt";
    let text = text.to_ascii_lowercase();
    let (number, shift) = match text.char_indices().find_map(|(at, c)| Some((at, UNITS.find(c)?))) {
        Some((at, unit)) => (&text[..at], 10 * (unit + 1)),
        None => (&text[..], 0),
    };
    let bytes = (number.trim().parse::<f64>().ok()? * (1u64 << shift) as f64).ceil();
    (!number.trim().starts_with('-') && bytes < isize::MAX as f64).then_some(bytes as usize)
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_as_people_type_them() {
        for (text, bytes) in [
            ("0", 0),
            ("1000", 1000),
            ("3.1M", 3_250_586),
            (".5m", 1 << 19),
            ("20kk", 20 << 10),
            ("2GiB", 2 << 30),
            (" 1 t\r\n", 1 << 40),
            ("1e6", 1_000_000),
        ] {
            assert_eq!(parse_size(text), Some(bytes), "{text:?}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "abc", "M", "-1", "-0.1", "12x", "1,5G", "inf", "nan", "1e30", "1 2k"] {
            assert_eq!(parse_size(text), None, "{text:?}");
        }
    }
}
