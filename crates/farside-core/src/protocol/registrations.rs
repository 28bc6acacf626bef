//! The memory that this PE has registered.
//!
//! A region is registered one segment at a time, when a transfer first needs it. So memory that gets no RMA is never
//! pinned. Invariant: no two segments overlap.

use crate::error::Error;
use crate::memory::backing::CHUNK;
use crate::memory::regions::{Region, RegionId, VectorOp};
use crate::os::stdio::say;
use crate::pe::Pe;
use crate::transport::pinning::blame_pinning;
use crate::transport::{LocalKey, Reach, Registration, Worker};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A NIC holds a limited number of registrations. Past this many, further segments are reached by records.
const MAX_SEGMENTS: usize = 8192;

pub struct Segment {
    end: u64,
    pub registration: Registration,
    /// The PEs that have its key, unless it is of symmetric memory.
    pub holders: BTreeSet<Pe>,
}

/// The segments, by region and offset.
pub struct Registrations {
    me: Pe,
    segments: BTreeMap<(RegionId, u64), Segment>,
    /// Whether the system has refused to pin memory. The user is told once.
    has_failed: bool,
}

impl Registrations {
    pub fn new(me: Pe) -> Self {
        Self { me, segments: BTreeMap::new(), has_failed: false }
    }

    /// Finds the segment that holds `at`, or else registers as much of `wanted` as lies around `at` in the same part
    /// and in no other segment. Returns those offsets, and the segment unless it could not be registered.
    fn cover(
        &mut self,
        worker: &mut dyn Worker,
        (id, region): (RegionId, &dyn Region),
        (at, wanted): (u64, Option<Range<u64>>),
    ) -> (Range<u64>, Option<&mut Segment>) {
        let before = self
            .segments
            .range((id, 0)..=(id, at))
            .next_back()
            .map(|(key, segment)| key.1..segment.end);
        if let Some(found) = before.clone().filter(|before| at < before.end) {
            return (found.clone(), self.segments.get_mut(&(id, found.start)));
        }
        let after = self
            .segments
            .range((id, at)..=(id, u64::MAX))
            .next()
            .map_or(u64::MAX, |(key, _)| key.1);
        // The target refuses a transfer to where the region has nothing, so the range only has to let it go on.
        let nothing = at..at.saturating_add(VectorOp::MAX_BYTES as u64).min(after);
        let Some(((part_start, part), wanted)) = region.nic_part_at(at).zip(wanted) else {
            return (nothing, None);
        };
        let start = wanted.start.max(part_start).max(before.map_or(0, |before| before.end));
        let end = wanted.end.min(part_start + part.len() as u64).min(after);
        if self.segments.len() >= MAX_SEGMENTS {
            return (start..end, None);
        }
        // SAFETY: the owner of a region takes its segments away before it frees their memory.
        let outcome = unsafe {
            worker.register(
                part.part((start - part_start) as usize, (end - start) as usize),
                Reach::Remote,
            )
        };
        match outcome.map_err(blame_pinning) {
            Ok(registration) => {
                let segment = Segment { end, registration, holders: BTreeSet::new() };
                return (start..end, Some(self.segments.entry((id, start)).or_insert(segment)));
            }
            // A window or the device heap may be of memory that a NIC cannot use at all.
            Err(error) if id != RegionId::SYMMETRIC && !matches!(error, Error::Pinning { .. }) => {}
            Err(_) if std::mem::replace(&mut self.has_failed, true) => {}
            Err(error) => say(format_args!(
                "farside: {}: warning: {error}. Until then this PE's CPU serves transfers to that memory, which is slower",
                self.me
            )),
        }
        (start..end, None)
    }

    /// The reply to the request of `origin` for the key at `at`.
    pub fn describe(
        &mut self,
        worker: &mut dyn Worker,
        (id, region): (RegionId, &dyn Region),
        (origin, at): (Pe, u64),
    ) -> Vec<u8> {
        let (offsets, segment) = match region.segment_at(at) {
            None if id == RegionId::DEVICE => (0..u64::MAX, None),
            wanted => self.cover(worker, (id, region), (at, wanted)),
        };
        let mut reply = [offsets.start, offsets.end - offsets.start].map(u64::to_le_bytes).concat();
        if let Some(Segment { registration, holders, .. }) = segment {
            holders.extend((id != RegionId::SYMMETRIC).then_some(origin));
            reply.extend(registration.base.to_le_bytes());
            reply.extend(&registration.packed_key);
        }
        reply
    }

    /// If a local buffer at these addresses lies in symmetric memory: the key for its start, and how many bytes that
    /// key covers. Only the chunks that the buffer touches are registered for it.
    pub fn local_key(
        &mut self,
        worker: &mut dyn Worker,
        symmetric: &dyn Region,
        addresses: Range<usize>,
    ) -> Option<(LocalKey, usize)> {
        let (at, chunk) =
            (symmetric.offset_of(addresses.start).filter(|_| !self.has_failed)?, CHUNK as u64);
        // A segment that crossed the bounds of a large block would keep that block's pages from being returned.
        let most = symmetric.segment_at(at)?;
        let wanted =
            at / chunk * chunk..(at + addresses.len() as u64).next_multiple_of(chunk).min(most.end);
        let (offsets, segment) =
            self.cover(worker, (RegionId::SYMMETRIC, symmetric), (at, Some(wanted)));
        Some((segment?.registration.local_key, (offsets.end - at) as usize))
    }

    /// Whether any of these offsets of a region is registered.
    pub fn overlaps(&self, id: RegionId, offsets: Range<u64>) -> bool {
        self.segments
            .range((id, 0)..(id, offsets.end))
            .next_back()
            .is_some_and(|(_, last)| last.end > offsets.start)
    }

    /// Takes away the chosen ones of the segments that start at these offsets. The caller deregisters them.
    pub fn extract(
        &mut self,
        id: RegionId,
        starts: Range<u64>,
        chosen: &dyn Fn(Range<u64>) -> bool,
    ) -> Vec<Segment> {
        let is_chosen = |key: &(RegionId, u64), segment: &mut Segment| chosen(key.1..segment.end);
        self.segments
            .extract_if((id, starts.start)..(id, starts.end), is_chosen)
            .map(|(_, segment)| segment)
            .collect()
    }
}
