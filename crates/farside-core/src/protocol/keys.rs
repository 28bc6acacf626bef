//! Memory that RMA can reach: this PE's registrations, and the keys that it has from its peers.
//!
//! A region is registered one segment at a time, when a peer first asks for a key. So memory that gets
//! no large transfer is never pinned.

use super::wire::Reader;
use crate::error::Result;
use crate::memory::regions::{Region, RegionId};
use crate::transport::{Endpoint, Registration, RemoteKey, Transport, Worker};
use std::collections::BTreeMap;

/// A segment never crosses a multiple of this offset.
const SEGMENT: u64 = 64 << 20;

/// The segments that this PE has registered, by region and offset, with their lengths.
#[derive(Default)]
pub struct Registrations(BTreeMap<(RegionId, u64), (usize, Registration)>);

impl Registrations {
    /// Registers the segment that holds `at`, unless it is registered, and returns the reply to a
    /// request for its key.
    pub fn describe(
        &mut self,
        transport: &dyn Transport,
        (id, region): (RegionId, &dyn Region),
        at: u64,
    ) -> Result<Vec<u8>> {
        let Some((part_start, part)) = region.part_at(at).filter(|_| region.allows_rma()) else {
            return Ok(Vec::new());
        };
        let start = part_start.max(at - at % SEGMENT);
        let skip = (start - part_start) as usize;
        let bytes = part.part(skip, (part.len() - skip).min((SEGMENT - start % SEGMENT) as usize));
        // The heap may have grown. Its shorter registration stays in force, since peers have that key.
        if self.0.get(&(id, start)).is_none_or(|(len, _)| *len < bytes.len()) {
            // SAFETY: a job with a network gives no page of symmetric memory back, and the owner of any
            // other region calls `forget` before the region's memory ends.
            match unsafe { transport.register(bytes) } {
                Ok(registration) => _ = self.0.insert((id, start), (bytes.len(), registration)),
                // A window may be of memory that a network card cannot use. Records still reach it.
                Err(_) if id != RegionId::SYMMETRIC => return Ok(Vec::new()),
                Err(error) => return Err(error),
            }
        }
        let words = [start, bytes.len() as u64, bytes.start().addr() as u64].map(u64::to_le_bytes);
        Ok([words.as_flattened(), &self.0[&(id, start)].1.packed_key].concat())
    }

    /// Ends the registrations of a region.
    ///
    /// # Safety
    /// No peer is using the region, or will use it.
    pub unsafe fn forget(&mut self, transport: &dyn Transport, id: RegionId) {
        for (_, (_, registration)) in self.0.extract_if((id, 0)..=(id, u64::MAX), |_, _| true) {
            // SAFETY: the caller's promise.
            unsafe { transport.deregister(registration) };
        }
    }
}

/// The rest of a peer's segment, from some offset on.
#[derive(Clone, Copy)]
pub struct RemoteSegment {
    pub len: usize,
    /// Its address there and its key, or `None` if only records reach it.
    pub rma: Option<(u64, RemoteKey)>,
}

/// What one worker knows of its peers' segments, by region, endpoint and offset.
#[derive(Default)]
pub struct RemoteKeys(BTreeMap<(RegionId, Endpoint, u64), RemoteSegment>);

impl RemoteKeys {
    /// The segment from `at` on, if it is known.
    pub fn find(&self, region: RegionId, endpoint: Endpoint, at: u64) -> Option<RemoteSegment> {
        let mut earlier = self.0.range((region, endpoint, 0)..=(region, endpoint, at));
        let (&(.., start), segment) = earlier.next_back()?;
        let (skip, RemoteSegment { len, rma }) = (at - start, *segment);
        (skip < len as u64).then(|| RemoteSegment {
            len: len - skip as usize,
            rma: rma.map(|(address, key)| (address + skip, key)),
        })
    }

    /// Takes the reply to a request for the key at `at`. Afterwards [`Self::find`] finds that offset,
    /// unless this returns false because the reply is malformed.
    pub fn learn(
        &mut self,
        worker: &mut dyn Worker,
        (region, endpoint, at): (RegionId, Endpoint, u64),
        reply: &[u8],
    ) -> Result<bool> {
        // Two threads may have asked at once. The first key may be in use, so it stays.
        if self.find(region, endpoint, at).is_some() {
            return Ok(true);
        }
        let mut reader = Reader(reply);
        let (start, segment) = match [reader.word(), reader.word(), reader.word()] {
            [Some(start), Some(len), Some(address)] => {
                // SAFETY: the peer is of this job, and packed the key for this request.
                let key = unsafe { worker.unpack_key(endpoint, reader.0) }?;
                (start, RemoteSegment { len: len as usize, rma: Some((address, key)) })
            }
            _ => (at, RemoteSegment { len: (SEGMENT - at % SEGMENT) as usize, rma: None }),
        };
        // Keep the map small when many offsets of one segment have no key.
        self.0
            .extract_if(
                (region, endpoint, start)
                    ..(region, endpoint, start.saturating_add(segment.len as u64)),
                |_, old| old.rma.is_none(),
            )
            .for_each(drop);
        self.0.insert((region, endpoint, start), segment);
        Ok(self.find(region, endpoint, at).is_some())
    }

    /// Frees the keys of a peer's region.
    ///
    /// # Safety
    /// `worker` unpacked them, and no operation on the region is outstanding.
    pub unsafe fn forget(&mut self, worker: &mut dyn Worker, region: RegionId) {
        let all = (region, Endpoint(0), 0)..=(region, Endpoint(usize::MAX), u64::MAX);
        for (_, key) in self.0.extract_if(all, |_, _| true).filter_map(|(_, segment)| segment.rma) {
            // SAFETY: the caller's promise.
            unsafe { worker.release_key(key) };
        }
    }
}
