//! The sync slots of every PE on the node, and which of this PE's belong to which team.

use super::sync_slots::SyncSlots;
use crate::error::{Error, Result};
use crate::limits::MAX_TEAMS;
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, Atomics, SharedArray};
use crate::pe::{Locality, Pe};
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
        let (bytes, pes) = (MAX_TEAMS * size_of::<Pair>(), locality.node().size());
        let no_room = |_| Error::NoAddressSpace { what: "the teams", bytes, pes };
        let pairs = file.map_section(bytes * pes, Alignment::ANY).map_err(no_room)?.0.into();
        let free = Mutex::new((SHARED + 1..MAX_TEAMS as Slot).rev().collect());
        Ok(Arc::new(Self { locality, pairs, free, retired: Mutex::default() }))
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
        lock(&self.free).pop()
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
    /// They live as long as `table`, and are never lent for longer.
    pairs: Box<[&'static Pair]>,
}

impl TeamSlots {
    pub fn new(
        table: &Arc<SlotTable>,
        waiter: &Arc<Waiter>,
        members: impl Iterator<Item = (Pe, Slot)>,
    ) -> Self {
        // SAFETY: the table's mapping never moves, and `self.table` keeps it for as long as they are lent.
        let pairs = members.map(|(pe, slot)| unsafe { &*std::ptr::from_ref(table.pair(pe, slot)) });
        Self { table: table.clone(), waiter: waiter.clone(), pairs: pairs.collect() }
    }

    pub fn table(&self) -> &Arc<SlotTable> {
        &self.table
    }

    /// A member's sync slots for blocking calls.
    #[inline(always)]
    pub fn get(&self, rank: usize) -> &SyncSlots {
        &self.pairs[rank][0]
    }

    #[inline(always)]
    pub fn pair(&self, rank: usize) -> &Pair {
        self.pairs[rank]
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
