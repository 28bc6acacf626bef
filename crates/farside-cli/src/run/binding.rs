//! `--bind-to` and `--map-by`: which CPUs each PE of this machine gets.

use crate::topology::{self, Level};
use clap::ValueEnum;
use std::collections::VecDeque;
use std::str::FromStr;

/// The value of `--bind-to`.
#[derive(Clone, Copy)]
pub struct Binding {
    /// `None` leaves the PEs unbound.
    pub level: Option<Level>,
    /// The count in Hydra's `core:4`.
    pub width: Option<u32>,
}

/// The value of `--map-by`.
#[derive(Clone, Copy, Default)]
pub struct MapBy {
    /// The level of object, such as sockets, over which a machine's PEs are distributed
    /// round-robin.
    pub level: Option<Level>,
    /// Whether the machines get equal shares, instead of being filled in turn.
    pub by_node: bool,
    /// The count in `ppr:4:socket`.
    pub per_object: Option<u32>,
    /// The cores for each PE, from `PE=2`.
    pub width: Option<u32>,
}

/// Open MPI's qualifiers that are accepted and ignored. They allow or forbid things that `oshrun`
/// always allows, such as oversubscription.
const QUALIFIERS: [&str; 8] = [
    "overload-allowed",
    "overload",
    "if-supported",
    "oversubscribe",
    "nooversubscribe",
    "span",
    "hwtcpus",
    "corecpus",
];

fn fields(text: &str) -> VecDeque<String> {
    let fields = text.split([':', ',']).map(|field| field.trim().to_ascii_lowercase());
    fields.filter(|field| !field.is_empty() && !QUALIFIERS.contains(&&**field)).collect()
}

fn level(name: &str, others: &str) -> Result<Level, String> {
    Level::from_str(name, true).map_err(|_| {
        let levels: Vec<_> = Level::value_variants().iter().map(Level::to_string).collect();
        format!("{name:?} is not one of {others}, {}", levels.join(", "))
    })
}

fn count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count| (1..=1 << 16).contains(count));
    count.ok_or_else(|| format!("{text:?} is not a count from 1 to 65536"))
}

impl Binding {
    pub fn to(level: Level) -> Self {
        Self { level: Some(level), width: None }
    }
}

impl FromStr for Binding {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut fields = fields(text);
        let level = match &*fields.pop_front().unwrap_or_default() {
            "none" | "board" | "machine" => None,
            name => Some(level(name, "none")?),
        };
        let width = fields.pop_front().map(|text| count(&text)).transpose()?;
        if !fields.is_empty() || width.is_some() && level.is_none_or(|level| level > Level::Core) {
            return Err("only core and hwthread take a count, as in core:2".into());
        }
        Ok(Self { level, width })
    }
}

impl FromStr for MapBy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut fields, mut mapping) = (fields(text), Self::default());
        if fields.pop_front_if(|field| field == "ppr").is_some() {
            mapping.per_object = Some(count(&fields.pop_front().unwrap_or_default())?);
        }
        match fields.pop_front_if(|field| !field.starts_with("pe=")).as_deref() {
            Some("node" | "board") => mapping.by_node = true,
            None | Some("slot") if mapping.per_object.is_none() => {}
            name => mapping.level = Some(level(name.unwrap_or_default(), "node, slot")?),
        }
        for field in fields {
            // Hydra writes `core:2` for Open MPI's `core:PE=2`.
            let bare = mapping.level.is_some_and(|level| level <= Level::Core).then_some(&*field);
            let cores = field.strip_prefix("pe=").or(bare);
            mapping.width = Some(count(cores.ok_or(format!("{field:?} is not PE=CORES"))?)?);
        }
        Ok(mapping)
    }
}

impl MapBy {
    /// The number of PEs that `ppr` puts on each machine, assuming that all have this machine's
    /// topology.
    pub fn per_node(&self) -> Option<u32> {
        let objects = || self.level.map_or(1, |level| topology::objects(level).len() as u32);
        self.per_object.map(|count| count.saturating_mul(objects()))
    }
}

/// Lists of CPUs: one for each core, socket or PE.
type Sets = Vec<Vec<usize>>;

/// The CPUs of each PE, or `None` if there are too few. `objects` gives the CPUs of each of the
/// machine's objects at a level.
pub fn assign(
    objects: impl Fn(Level) -> Sets,
    pes: usize,
    map: MapBy,
    bind: Level,
) -> Option<Sets> {
    let is_mapped = map.level.is_some() || map.width.is_some();
    let wants_threads = bind == Level::Hwthread || map.level == Some(Level::Hwthread);
    let shares = if is_mapped {
        let units = &[Level::Core, Level::Hwthread][usize::from(wants_threads)..];
        units.iter().find_map(|&unit| round_robin(&objects, unit, pes, map))
    } else {
        topology::share_out(&objects, pes)
    };
    if bind == Level::Core {
        return shares;
    }
    // Each PE gets the objects that its cores belong to.
    let objects = objects(bind);
    let around = |share: Vec<usize>| {
        let cpus = if is_mapped { &share[..] } else { &share[..1] };
        let overlaps = |object: &&Vec<usize>| cpus.iter().any(|cpu| object.contains(cpu));
        objects.iter().filter(overlaps).flatten().copied().collect()
    };
    match shares {
        Some(shares) => Some(shares.into_iter().map(around).collect()),
        // PEs can share a socket or a cache, however many they are.
        None if bind > Level::Core && !objects.is_empty() => {
            let each = map.per_object.unwrap_or(1) as usize;
            let index =
                |pe| if is_mapped { pe / each % objects.len() } else { pe * objects.len() / pes };
            Some((0..pes).map(|pe| objects[index(pe)].clone()).collect())
        }
        None => None,
    }
}

/// Distributes the PEs round-robin over the objects of the mapping's level. Each PE takes the next
/// free `unit`s (cores or hardware threads) of its object.
fn round_robin(
    objects: &impl Fn(Level) -> Sets,
    unit: Level,
    pes: usize,
    map: MapBy,
) -> Option<Sets> {
    let units = objects(unit);
    let domains = match map.level {
        Some(level) if level > Level::Core || map.per_object.is_some() => objects(level),
        _ => vec![units.concat()],
    };
    let within =
        |domain: &Vec<usize>| units.iter().filter(|unit| domain.contains(&unit[0])).collect();
    let mut free: Vec<VecDeque<_>> = domains.iter().map(within).collect();
    let [each, width] = [map.per_object, map.width].map(|count| count.unwrap_or(1) as usize);
    let take = |pe: usize| {
        // `ppr` fixes which object each PE goes to. Without `ppr`, a full object is skipped.
        let tries = if map.per_object.is_some() { 1 } else { free.len() };
        let mut turns =
            (pe / each..pe / each + tries).filter_map(|turn| turn.checked_rem(free.len()));
        let domain = turns.find(|&domain| free[domain].len() >= width)?;
        Some(free[domain].drain(..width).flatten().copied().collect())
    };
    (0..pes).map(take).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The assignment on a machine with two sockets of two cores, where core `n` has CPUs `n` and
    /// `n + 4`.
    fn assigned(pes: usize, map: &str, bind: &str) -> Option<String> {
        let objects = |level| {
            let size = [(Level::Hwthread, 1), (Level::Core, 2)].iter().find(|row| row.0 == level);
            [0, 4, 1, 5, 2, 6, 3, 7].chunks(size.map_or(4, |row| row.1)).map(Vec::from).collect()
        };
        let bind = bind.parse::<Binding>().unwrap().level.unwrap();
        let digits = |set: &Vec<usize>| set.iter().map(usize::to_string).collect::<String>();
        let sets = assign(objects, pes, map.parse().unwrap(), bind)?;
        Some(sets.iter().map(digits).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn pes_are_mapped_and_then_bound() {
        for (pes, map, bind, expected) in [
            (2, "slot", "core", "0415 2637"),
            (2, "core", "core:overload-allowed", "04 15"),
            (2, "node", "hwthread", "0 2"),
            (3, "hwthread", "hwthread", "0 4 1"),
            (3, "Socket", "core", "04 26 15"),
            (5, "socket", "core", "0 2 4 6 1"),
            (3, "ppr:2:socket", "core", "04 15 26"),
            (2, "slot:PE=2", "core", "0415 2637"),
            (3, "core", "package", "0415 0415 2637"),
            (4, ":OVERSUBSCRIBE", "socket", "0415 0415 2637 2637"),
        ] {
            assert_eq!(assigned(pes, map, bind).unwrap(), expected, "{map} {bind}");
        }
        assert_eq!(assigned(9, "core", "core"), None);
        assert!(assigned(9, "socket", "socket").unwrap().starts_with("0415 2637 0415"));
    }

    #[test]
    fn what_is_no_mapping_or_binding_is_refused() {
        for text in ["rack", "ppr:0:node", "ppr:2", "ppr:2:slot", "socket:PE=x", "socket:2"] {
            assert!(text.parse::<MapBy>().is_err(), "{text}");
        }
        for text in ["", "rack", "socket:2", "core:0", "core:1:2"] {
            assert!(text.parse::<Binding>().is_err(), "{text}");
        }
    }
}
