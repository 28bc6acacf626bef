//! Ending registrations. Invariant: a segment is deregistered only once no peer will use its key, since a NIC
//! answers a stale key by breaking the connection, or by reaching pages that the program no longer sees.
//!
//! The heap and windows are freed collectively, so each PE drops its own registrations and keys, and sends nothing. A
//! PE detaches memory or releases a handle alone. It then *revokes* the keys from the PEs that have fetched them, and
//! waits for their answers. So using a key needs no check, even in a dynamic window.

use super::network::Network;
use super::peers::JobPhase;
use super::registrations::Segment;
use super::wire::Record;
use super::worker::WorkerState;
use crate::memory::Offset;
use crate::memory::regions::RegionId;
use crate::transport::{Endpoint, RemoteKey};
use std::collections::BTreeSet;
use std::ops::Range;

impl WorkerState {
    /// # Safety
    /// They are this worker's, and no operation of any PE is using them or will use them.
    unsafe fn dispose(&mut self, segments: Vec<Segment>, keys: Vec<RemoteKey>) {
        let worker = &mut self.back_end.worker;
        // SAFETY: the caller's promise.
        unsafe {
            keys.into_iter().for_each(|key| worker.release_key(key));
            segments.into_iter().for_each(|segment| worker.deregister(segment.registration));
        }
    }

    /// Drops the chosen ones of the segments of `own`, and of the keys for the regions in `remote`.
    ///
    /// # Safety
    /// As for [`Self::dispose`].
    unsafe fn forget(
        &mut self,
        own: RegionId,
        remote: impl Iterator<Item = RegionId>,
        chosen: &dyn Fn(Range<u64>) -> bool,
    ) {
        let all_of = |region| (region, Endpoint(0), 0)..=(region, Endpoint(usize::MAX), u64::MAX);
        let keys = remote.flat_map(|region| self.keys.extract(all_of(region), chosen)).collect();
        let segments = self.registrations.extract(own, 0..u64::MAX, chosen);
        // SAFETY: the caller's promise.
        unsafe { self.dispose(segments, keys) };
    }
}

impl Network {
    /// Ends the registrations of one of this PE's regions, and frees the keys of these regions of its peers.
    ///
    /// # Safety
    /// No PE has an outstanding operation on `own`, nor this PE on `remote`, and none will start one.
    pub unsafe fn forget_regions(&self, own: RegionId, remote: impl Iterator<Item = RegionId>) {
        // SAFETY: the caller's promise.
        unsafe { self.shared.state.lock().forget(own, remote, &|_| true) }
    }

    /// The same for the segments of the symmetric heap whose offsets are `chosen`.
    ///
    /// # Safety
    /// No PE is using those offsets, and none will until every PE has made this call.
    pub unsafe fn forget_heap_segments(&self, chosen: &dyn Fn(Range<usize>) -> bool) {
        let chosen = |offsets: Range<u64>| {
            offsets.start < Offset::STATICS.0
                && chosen(offsets.start as usize..offsets.end as usize)
        };
        for worker in self.workers() {
            // SAFETY: the caller's promise.
            unsafe {
                worker.state.lock().forget(
                    RegionId::SYMMETRIC,
                    [RegionId::SYMMETRIC].into_iter(),
                    &chosen,
                )
            }
        }
    }

    /// Whether any of these offsets of the symmetric heap is registered.
    pub fn has_registered(&self, offsets: Range<usize>) -> bool {
        self.shared
            .state
            .lock()
            .registrations
            .overlaps(RegionId::SYMMETRIC, offsets.start as u64..offsets.end as u64)
    }

    /// Ends the registrations of offsets that a region no longer has. No peer's RMA touches them afterwards.
    pub fn revoke(&self, region: RegionId, offsets: Range<u64>) {
        let mut state = self.shared.state.lock();
        let segments = state.registrations.extract(region, offsets.clone(), &|_| true);
        let holders: BTreeSet<_> = segments.iter().flat_map(|segment| &segment.holders).collect();
        // After finalize no peer has an operation outstanding, and some may have exited.
        if state.peers.phase != JobPhase::Finalized {
            for &pe in holders {
                // A key that is on its way is ahead of this record in the same stream.
                self.or_fail(state.send_control(
                    pe,
                    Record::Revoke { region, start: offsets.start, end: offsets.end },
                ));
                state.revocations.awaited.push(pe);
            }
            state = self.wait(&self.shared, state, |state| state.revocations.awaited.is_empty());
        }
        // SAFETY: each PE that had a key has answered.
        unsafe { state.dispose(segments, Vec::new()) };
        self.release(state);
    }
}
