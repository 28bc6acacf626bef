//! Copies and atomics that a CPU does, on any kind of memory. The agent does them for CUDA streams, kernels and plans, and the program's
//! threads in the CPU's routines.

use crate::location::{Location, Locations};
use crate::staging::{BOUNCE_LEN, CopySlot, parts};
use farside_core::api::{
    Action, Atomic, Bytes, IndirectRegion, Pe, Result, Route, Routed, Step, UntypedAtomic, Write,
};
use std::ops::Range;
use std::ptr::with_exposed_provenance;

impl Locations {
    fn own_slot(&self) -> CopySlot {
        self.slots[&self.engine.me()].0
    }

    /// If a location is in this node's device memory: the slot that reaches it, and its address for that slot.
    fn slot_of(&self, location: Location) -> Option<(CopySlot, usize)> {
        match location {
            Location::Device(address) => Some((self.own_slot(), address)),
            Location::Peer(pe, address) => Some((self.slots[&pe].0, address)),
            _ => None,
        }
    }

    /// Copies `len` bytes. The copy is complete on return, unless `to` is on another node.
    ///
    /// # Safety
    /// Both locations have that many bytes, and one of them is this PE's own.
    pub unsafe fn copy(
        &self,
        route: Route,
        to: Location,
        from: Location,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.slot_of(to), self.slot_of(from), to, from) {
                (None, None, ..) => {
                    Step::Copy { to: self.target(to, len), from: self.target(from, len) }
                        .take(route, 0)
                        .map(drop)?
                }
                (
                    ..,
                    Location::Device(to) | Location::Host { address: to, is_pinned: true },
                    Location::Device(from) | Location::Host { address: from, is_pinned: true },
                ) => self.own_slot().copy(to, from, len),
                (Some((slot, to)), _, _, Location::Host { address, .. }) => {
                    slot.write(to, Bytes::new(with_exposed_provenance(address), len))
                }
                (_, Some((slot, from)), Location::Host { address, .. }, _) => {
                    slot.read(Bytes::new(with_exposed_provenance(address), len), from)
                }
                // A slot is not held during the other half of the copy, which might need it or wait for a peer that does.
                _ => {
                    let mut buffer = vec![0u8; len.min(BOUNCE_LEN)];
                    let buffer = Location::Host {
                        address: buffer.as_mut_ptr().expose_provenance(),
                        is_pinned: false,
                    };
                    for (done, part) in parts(len) {
                        self.copy(route, buffer, from.plus(done), part)?;
                        self.copy(route, to.plus(done), buffer, part)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// An atomic on the aligned word of `len` bytes at `offset` of the device heap of `pe`. A GPU does it, so it is atomic with the kernels' own.
    pub fn device_atomic(
        &self,
        route: Route,
        (pe, offset): (Pe, usize),
        len: usize,
        atomic: Atomic,
        old: Option<Bytes<Write>>,
    ) {
        assert!(offset + len <= self.device_heap.len());
        let (slot, word) = match self.in_device_heap(offset, pe) {
            Location::OffNode(pe, offset) => {
                return UntypedAtomic { atomic, len, old }.send(route.off_node(offset, pe));
            }
            Location::Device(word) if self.peers[pe.0].has_atomics == 1 => (self.own_slot(), word),
            _ => (self.slots[&pe].0, self.slots[&pe].1 + offset),
        };
        // SAFETY: the word is in a device heap that the slot's GPU can address.
        atomic.as_accumulate(len, |opcode, operand| unsafe {
            slot.accumulate(word, len, opcode, operand, old)
        });
    }
}

/// The device heap, for plans and the CPU's routines.
impl IndirectRegion for Locations {
    fn addresses(&self) -> Range<usize> {
        self.device_heap.clone()
    }

    fn is_on_device(&self) -> bool {
        true
    }

    fn perform(&self, route: Route, pe: Pe, offset: usize, action: Action) -> Result<()> {
        let (target, len) = (self.in_device_heap(offset, pe), action.extent());
        let local = |start: *mut u8| match start.expose_provenance() {
            address if self.device_heap.contains(&address) => {
                self.symmetric::<Write>("the local buffer", address, len, self.engine.me())
            }
            address => Ok(Location::Host { address, is_pinned: false }),
        };
        // Under `--reorder` the route may be holding back earlier writes to a PE of this node.
        if self.slots.contains_key(&pe) {
            route.quiet_on(pe);
        }
        match action {
            // SAFETY: the engine has checked the target, and the action has the local buffer.
            Action::Put(source, _) => unsafe {
                self.copy(route, target, local(source.start())?, len)
            },
            // SAFETY: as above. A GPU copies an aligned word in one access.
            Action::Get(dest) | Action::Load(dest) => unsafe {
                self.copy(route, local(dest.start())?, target, len)
            },
            Action::Atomic(_, atomic, old) => {
                // The old value may be bound for device memory.
                let mut held = [0u64];
                let held = Bytes::of_mut(&mut held).part(0, len);
                self.device_atomic(route, (pe, offset), len, atomic, old.map(|_| held));
                // SAFETY: both buffers have that length.
                old.map_or(Ok(()), |old| unsafe {
                    self.copy(route, local(old.start())?, local(held.start())?, len)
                })
            }
        }
    }
}
