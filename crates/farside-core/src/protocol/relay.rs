//! Batching by destination node.
//!
//! A flood of small updates to thousands of PEs would put one record in each message, and open a connection to each PE. So
//! once it has used many PEs, a stream sends its updates for a whole node to one PE there, the *relay*. That PE maps
//! its neighbours' symmetric memory, and performs the updates in it. Each origin picks its relay by its own number, so a node's
//! PEs share the work.
//!
//! Invariant: a stream's operations on one PE are outstanding either on that PE's connection or on its relay's, never on both.
//! So they stay in order, and a fence needs to know nothing of relays.

use super::outbound::{Locked, NetworkStream, RemoteRegion};
use super::wire::Record;
use super::worker::{Relaying, WorkerState};
use crate::memory::regions::RegionId;
use crate::pe::Pe;
use crate::progress::polling_mutex::Guard;

/// A stream relays only when it has used more connections than this since its last quiet. That covers the 26 neighbours of a
/// halo exchange, whose PEs should each get their data directly.
const DIRECT: usize = 26;

impl NetworkStream {
    /// Locks the connection to `pe`, for any operation.
    #[inline(always)]
    pub(super) fn lock(&self, pe: Pe) -> Locked<'_> {
        self.admit_direct(self.worker.state.lock(), pe)
    }

    /// Like [`Self::lock`], for one short record that writes to `region` and needs no reply. The caller adds that record next.
    /// Also returns whether the connection is a relay's.
    #[inline(always)]
    pub(super) fn lock_for_update(&self, region: RemoteRegion) -> (Locked<'_>, bool) {
        let state = self.worker.state.lock();
        if state.streams[self.index].dirty.len() > DIRECT && region.id == RegionId::SYMMETRIC {
            self.lock_relay(state, region.pe, region.owner)
        } else {
            (self.admit_direct(state, region.pe), false)
        }
    }

    /// It takes the region's fields, since a whole region would be copied through memory on the direct path too.
    #[inline(never)]
    fn lock_relay<'a>(
        &'a self,
        state: Guard<'a, WorkerState>,
        pe: Pe,
        owner: u64,
    ) -> (Locked<'a>, bool) {
        let relay = state.relay_for(pe);
        let is_relayed = |state: &WorkerState| {
            state.streams[self.index].relaying != Relaying::Stopped
                && !state.is_dirty(self.index, pe)
        };
        if relay == pe || !is_relayed(&state) {
            return (self.admit_direct(state, pe), false);
        }
        let mut locked = self.admit(state, relay);
        // Another thread may have used the stream while this one waited for credit.
        if !is_relayed(&locked.state) {
            return (self.admit_direct(locked.state, pe), false);
        }
        locked.state.streams[self.index].relaying = Relaying::Used;
        let connection = locked.on(RemoteRegion { pe, id: RegionId::SYMMETRIC, owner });
        connection.append(Record::For(pe));
        connection.counts.relayed_writes = connection.counts.writes + 1;
        (locked, true)
    }

    /// Locks the connection to `pe` itself, once no update of that PE can be on its way to a relay.
    #[inline(always)]
    fn admit_direct<'a>(&'a self, mut state: Guard<'a, WorkerState>, pe: Pe) -> Locked<'a> {
        if state.streams[self.index].relaying != Relaying::Unused {
            state = self.await_relay(state, pe);
        }
        self.admit(state, pe)
    }

    /// A program that mixes its updates with other operations would wait here again and again. So the first wait stops the
    /// relaying, until the next quiet.
    #[inline(never)]
    fn await_relay<'a>(
        &'a self,
        mut state: Guard<'a, WorkerState>,
        pe: Pe,
    ) -> Guard<'a, WorkerState> {
        let is_direct =
            state.streams[self.index].relaying == Relaying::Used && state.is_dirty(self.index, pe);
        let Some(index) = state.busy_relay(self.index, pe).filter(|_| !is_direct) else {
            return state;
        };
        state.streams[self.index].relaying = Relaying::Stopped;
        let connection = &mut state.connections[index];
        connection.confirm(connection.counts.relayed_writes);
        state.activate(index);
        self.wait(state, |state| !state.connections[index].is_relaying())
    }
}
