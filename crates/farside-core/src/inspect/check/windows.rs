//! The memory of windows that this process can load and store: its own, and that of the ranks on its node.

use crate::pe::Pe;
use crate::site::Site;
use crate::sync::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// One rank's memory in a window.
#[derive(Clone, Copy)]
pub struct WindowMemory {
    /// The window's id, which is the same on all its ranks.
    pub window: u64,
    pub pe: Pe,
    /// The memory's address in the process of `pe`, and its length.
    pub address: usize,
    pub len: usize,
    /// Its address in this process, if it is mapped here.
    pub mapped_at: Option<usize>,
}

#[derive(Default)]
pub struct Windows {
    is_any: AtomicBool,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    /// By window, PE and address, each with the call that added it.
    all: BTreeMap<(u64, Pe, usize), (WindowMemory, &'static Site)>,
    /// By address in this process, and window.
    mapped: BTreeMap<(usize, u64), WindowMemory>,
}

impl Windows {
    pub fn add(&self, memory: WindowMemory) {
        let tables = &mut *lock(&self.tables);
        let WindowMemory { window, pe, address, len, mapped_at } = memory;
        tables.all.insert((window, pe, address), (memory, Site::current_or_unknown()));
        tables.mapped.extend(mapped_at.filter(|_| len > 0).map(|at| ((at, window), memory)));
        self.is_any.store(true, Relaxed);
    }

    /// Forgets one PE's memory at one address, or with `None`, all the memory of the window.
    pub fn remove(&self, window: u64, which: Option<(Pe, usize)>) {
        let Tables { all, mapped } = &mut *lock(&self.tables);
        let [first, last] = which.map_or([(Pe(0), 0), (Pe(usize::MAX), 0)], |one| [one; 2]);
        let keys = (window, first.0, first.1)..=(window, last.0, last.1);
        for (_, (memory, _)) in all.extract_if(keys, |_, _| true) {
            mapped.remove(&(memory.mapped_at.unwrap_or(0), window));
        }
    }

    /// The address of the memory with which this PE made a window.
    pub fn start_of(&self, window: u64, me: Pe) -> Option<usize> {
        let tables = lock(&self.tables);
        tables.all.range((window, me, 0)..(window, me, usize::MAX)).next().map(|(key, _)| key.2)
    }

    /// If some of these bytes of this process are in a window: their PE, and the address of the first in that PE's process.
    #[inline]
    pub fn locate(&self, address: usize, len: usize) -> Option<(Pe, usize)> {
        /// Windows may overlap, so the one that starts last need not be the one.
        const CANDIDATES: usize = 8;
        let tables = self.is_any.load(Relaxed).then(|| lock(&self.tables))?;
        let mut before = tables.mapped.range(..(address + len, 0)).rev().take(CANDIDATES);
        let (&(start, _), memory) =
            before.find(|((start, _), memory)| address < start + memory.len)?;
        Some((memory.pe, (memory.address + address).wrapping_sub(start)))
    }

    /// Describes bytes at an address of the process of `pe`, if they are in a window.
    pub fn name(&self, pe: Pe, address: usize, len: usize) -> Option<String> {
        let tables = lock(&self.tables);
        let holds = |memory: &WindowMemory| address.wrapping_sub(memory.address) < memory.len;
        let (memory, site) =
            tables.all.values().find(|(memory, _)| memory.pe == pe && holds(memory))?;
        let first = address - memory.address;
        Some(format!("bytes {first} to {} of the window from {site}", first + len - 1))
    }
}
