//! The keys that one worker has for its peers' registered memory.

use super::wire::Reader;
use crate::error::Result;
use crate::memory::regions::{RegionId, VectorOp};
use crate::transport::{Endpoint, RemoteAddress, RemoteKey, Worker};
use std::collections::BTreeMap;
use std::ops::{Range, RangeBounds};

/// The rest of a peer's segment, from some offset on.
#[derive(Clone, Copy)]
pub struct RemoteSegment {
    pub len: usize,
    /// `None` if only records reach it.
    pub rma: Option<RemoteAddress>,
}

/// Where a peer's segment starts: its region, the endpoint, and its offset.
pub type SegmentId = (RegionId, Endpoint, u64);

/// What one worker knows of its peers' segments.
#[derive(Default)]
pub struct RemoteKeys(BTreeMap<SegmentId, RemoteSegment>);

impl RemoteKeys {
    /// The segment from `at` on, if it is known.
    pub fn find(&self, region: RegionId, endpoint: Endpoint, at: u64) -> Option<RemoteSegment> {
        let mut earlier = self.0.range((region, endpoint, 0)..=(region, endpoint, at));
        let (&(.., start), segment) = earlier.next_back()?;
        let (skip, RemoteSegment { len, rma }) = (at - start, *segment);
        (skip < len as u64)
            .then(|| RemoteSegment { len: len - skip as usize, rma: rma.map(|rma| rma.plus(skip)) })
    }

    /// Whether RMA reaches all of these offsets. The error is an offset whose segment is not known yet.
    pub fn cover(
        &self,
        region: RegionId,
        endpoint: Endpoint,
        mut offsets: Range<u64>,
    ) -> Result<bool, u64> {
        while !offsets.is_empty() {
            match self.find(region, endpoint, offsets.start).ok_or(offsets.start)? {
                RemoteSegment { rma: None, .. } => return Ok(false),
                RemoteSegment { len, .. } => offsets.start += len as u64,
            }
        }
        Ok(true)
    }

    /// Takes the reply to a request for the key at `at`. Afterwards [`Self::find`] finds that offset,
    /// unless this returns false because the reply is malformed.
    pub fn learn(
        &mut self,
        worker: &mut dyn Worker,
        (region, endpoint, at): SegmentId,
        reply: &[u8],
    ) -> Result<bool> {
        // Two threads may have asked at once. The first key may be in use, so it stays.
        if self.find(region, endpoint, at).is_some() {
            return Ok(true);
        }
        let mut reader = Reader(reply);
        // The reply is empty if the region is gone.
        let (start, len) =
            reader.word().zip(reader.word()).unwrap_or((at, VectorOp::MAX_BYTES as u64));
        let mut rma = None;
        if let Some(address) = reader.word() {
            // SAFETY: the peer is of this job, and packed the key for this request.
            let key = unsafe { worker.unpack_key(endpoint, reader.0) }?;
            rma = Some(RemoteAddress { address, key });
        }
        // An entry with no key may be out of date, and would hide this one.
        let within = (region, endpoint, start)..(region, endpoint, start.saturating_add(len));
        self.0.extract_if(within, |_, old| old.rma.is_none()).for_each(drop);
        self.0.insert((region, endpoint, start), RemoteSegment { len: len as usize, rma });
        Ok(self.find(region, endpoint, at).is_some())
    }

    /// Forgets the chosen ones of these segments, and returns their keys. The caller releases those.
    pub fn extract(
        &mut self,
        among: impl RangeBounds<SegmentId>,
        chosen: &dyn Fn(Range<u64>) -> bool,
    ) -> Vec<RemoteKey> {
        let is_chosen = |id: &SegmentId, segment: &mut RemoteSegment| {
            chosen(id.2..id.2.saturating_add(segment.len as u64))
        };
        self.0
            .extract_if(among, is_chosen)
            .filter_map(|(_, segment)| Some(segment.rma?.key))
            .collect()
    }
}
