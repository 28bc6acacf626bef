//! The names and sizes of the executable's variables.

use object::{Object, ObjectSymbol, SymbolKind};
use std::ops::Range;

/// The addresses and the name of each variable, sorted by address. A stripped program has none.
pub struct Symbols(Vec<(Range<usize>, String)>);

impl Symbols {
    /// Reads the symbol table of an executable that was loaded at `base`.
    pub fn read(base: usize) -> Self {
        let listed = || {
            let file = object::ReadCache::new(std::fs::File::open("/proc/self/exe").ok()?);
            let executable = object::File::parse(&file).ok()?;
            let variables = executable.symbols().filter(|symbol| symbol.kind() == SymbolKind::Data);
            let entry = |symbol: object::Symbol<_>| {
                let start = base.wrapping_add(symbol.address() as usize);
                // GCC adds a number to the name of a function's static variable, as in `count.0`.
                let name = symbol.name().ok()?.split('.').find(|part| !part.is_empty())?;
                Some((start..start + symbol.size() as usize, name.to_owned()))
            };
            Some(variables.filter(|symbol| symbol.size() > 0).filter_map(entry).collect())
        };
        let mut all: Vec<_> = listed().unwrap_or_default();
        // Of variables that overlap, only the outermost counts.
        all.sort_by_key(|(addresses, _)| (addresses.start, std::cmp::Reverse(addresses.end)));
        all.dedup_by(|inner, outer| inner.0.end <= outer.0.end);
        Self(all)
    }

    /// The variable that holds `address`.
    pub fn around(&self, address: usize) -> Option<&(Range<usize>, String)> {
        let before = &self.0[..self.0.partition_point(|(addresses, _)| addresses.start <= address)];
        before.last().filter(|(addresses, _)| addresses.contains(&address))
    }
}
