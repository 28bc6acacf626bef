//! The sync slots of every PE on the node, and which of this PE's belong to which team.

use super::sync_slots::SyncSlots;
use crate::error::{Error, Result};
use crate::limits::MAX_TEAMS;
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, Atomics, SharedArray};
use crate::pe::{Locality, Pe, PeSet};
use crate::progress::waiter::Waiter;
use crate::sync::lock;
use std::sync::{Arc, Mutex};

/// A member's sync slots for one team: those of its blocking calls, and those of its nonblocking calls.
pub(super) type Pair = [SyncSlots; 2];

// SAFETY: sync slots are made of `AtomicU64`s.
unsafe impl Atomics for Pair {}

/// Which of a PE's pairs a team uses. Each PE picks its own, so only its own teams count towards the limit.
pub type Slot = u16;

/// The slot of the world team, which is the same on every PE.
pub const WORLD: Slot = 0;
/// The same for the team of the node.
pub const SHARED: Slot = 1;
/// The slot of a node's first barrier. No PE reads a peer's other slots before that barrier.
pub const FIRST_BARRIER: Slot = MAX_TEAMS as Slot;

/// One PE's view of the node's sync slots.
pub struct SlotTable {
    locality: Locality,
    /// Ordered by slot and then by PE, so that the members of one team tend to share page tables.
    pairs: SharedArray<Pair>,
    free: Mutex<Vec<Slot>>,
    /// The slots of destroyed teams that peers may still be reading, each with its team's size.
    retired: Mutex<Vec<(Slot, usize)>>,
}

impl SlotTable {
    /// Maps the table as the file's next section.
    pub fn map(file: &SharedFile, locality: Locality) -> Result<Arc<Self>> {
        let (bytes, pes) = ((MAX_TEAMS + 1) * size_of::<Pair>(), locality.node().size());
        let no_room = |_| Error::NoAddressSpace { what: "the teams", bytes, pes };
        let pairs = file.map_section(bytes * pes, Alignment::ANY).map_err(no_room)?.0.into();
        let free = Mutex::new((SHARED + 1..MAX_TEAMS as Slot).rev().collect());
        let table = Self { locality, pairs, free, retired: Mutex::default() };
        [WORLD, SHARED].into_iter().for_each(|slot| table.place(slot));
        Ok(Arc::new(table))
    }

    /// Touches a slot before any peer does, which puts its pages in this PE's NUMA domain.
    fn place(&self, slot: Slot) {
        if self.locality.node().size() > 1 {
            self.own_pair(slot).iter().for_each(SyncSlots::touch);
        }
    }

    fn pair(&self, pe: Pe, slot: Slot) -> &Pair {
        let index = self.locality.index_of(pe).expect("it is on this node");
        &self.pairs[usize::from(slot) * self.locality.node().size() + index]
    }

    fn own_pair(&self, slot: Slot) -> &Pair {
        self.pair(self.locality.me(), slot)
    }

    pub(super) fn take_slot(&self) -> Option<Slot> {
        let mut retired = lock(&self.retired);
        let deserted =
            retired.extract_if(.., |(slot, size)| self.own_pair(*slot)[0].have_all_left(*size));
        deserted.for_each(|(slot, _)| self.free_slot(slot));
        lock(&self.free).pop().inspect(|&slot| self.place(slot))
    }

    /// Frees a slot once all `size` members of its team have destroyed the team.
    pub(super) fn retire_slot(&self, slot: Slot, size: usize) {
        lock(&self.retired).push((slot, size));
    }

    /// Frees a slot that no peer is reading.
    pub(super) fn free_slot(&self, slot: Slot) {
        self.own_pair(slot).iter().for_each(SyncSlots::wipe);
        lock(&self.free).push(slot);
    }
}

/// The sync slots of one team's members, looked up once. This member's own stand in for those of members
/// on other nodes.
#[derive(Clone)]
pub(super) struct TeamSlots {
    table: Arc<SlotTable>,
    waiter: Arc<Waiter>,
    pe_set: PeSet,
    /// Each member's pair, if the team is on this node. Pairs live as long as `table`, and are never lent for longer.
    by_rank: Box<[&'static Pair]>,
    /// Otherwise a pair for each PE of the node, so that members on other nodes take no memory.
    by_index: Box<[&'static Pair]>,
}

impl TeamSlots {
    /// `slot_of` gives the slot of each member on this node.
    pub fn new(
        table: &Arc<SlotTable>,
        waiter: &Arc<Waiter>,
        pe_set: PeSet,
        slot_of: impl Fn(usize) -> Slot,
    ) -> Self {
        let (locality, node) = (table.locality, table.locality.node());
        let own = pe_set.rank_of(locality.me()).expect("this PE is a member");
        // SAFETY: the table's mapping never moves, and `self.table` keeps it for as long as they are lent.
        let pair =
            |rank| unsafe { &*std::ptr::from_ref(table.pair(pe_set.pe(rank), slot_of(rank))) };
        let (by_rank, by_index) = if locality.has_all(&pe_set) {
            ((0..pe_set.size()).map(pair).collect(), Box::default())
        } else {
            let rank = |index| pe_set.rank_of(node.pe(index)).unwrap_or(own);
            (Box::default(), (0..node.size()).map(rank).map(pair).collect())
        };
        Self { table: table.clone(), waiter: waiter.clone(), pe_set, by_rank, by_index }
    }

    pub fn table(&self) -> &Arc<SlotTable> {
        &self.table
    }

    /// A member's sync slots for blocking calls.
    #[inline(always)]
    pub fn get(&self, rank: usize) -> &SyncSlots {
        &self.pair(rank)[0]
    }

    #[inline(always)]
    pub fn pair(&self, rank: usize) -> &Pair {
        self.by_rank.get(rank).copied().unwrap_or_else(|| self.pair_across_nodes(rank))
    }

    #[cold]
    #[inline(never)]
    fn pair_across_nodes(&self, rank: usize) -> &'static Pair {
        let locality = self.table.locality;
        self.by_index[locality.index_of(self.pe_set.pe(rank)).unwrap_or(locality.index())]
    }

    #[inline(always)]
    pub fn is_on_node(&self, pe: Pe) -> bool {
        self.waiter.node_table().locality().has(pe)
    }

    #[inline(always)]
    pub fn waiter(&self) -> &Waiter {
        &self.waiter
    }
}
