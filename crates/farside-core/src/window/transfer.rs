//! Validating a transfer, and carrying it out between the origin's buffers and the target's memory.

use super::access::{DirectAccess, kernel_of};
use super::attachments::{Attachments, Extent, HandleKey};
use super::target::{Requester, TargetRank};
use crate::error::{Error, Fault, Result};
use crate::kernel::accumulate::Opcode;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::kernel::layout::{self, Buffer, Layout, Mapped, Run};
use crate::memory::regions::{RegionId, VectorOp};
use crate::protocol::stream::Returns;
use std::ops::Range;

/// The most bytes and runs in one chunk that this process carries out itself. An accumulate's
/// chunks are smaller, so that they fit in the cache and hold few of the spinlocks. They are longer where
/// each takes two system calls.
const COPY_CHUNK: (usize, usize) = (1 << 30, 1024);
const ACCUMULATE_CHUNK: (usize, usize) = (64 << 10, 1024);
const CROSS_MEMORY_ACCUMULATE_CHUNK: (usize, usize) = (256 << 10, 1024);
/// The most bytes and runs in one chunk that the target carries out.
const REQUEST_CHUNK: (usize, usize) = (VectorOp::MAX_BYTES, VectorOp::MAX_RUNS);

/// A put, a get or an accumulate.
#[derive(Clone)]
pub struct Transfer<'a> {
    /// What the transfer does at its target.
    pub opcode: Opcode,
    /// The data to send, if the opcode has an operand.
    pub source: Option<Buffer<'a, Read>>,
    /// The buffer that receives the target's previous contents.
    pub result: Option<Buffer<'a, Write>>,
    /// The target's rank.
    pub rank: usize,
    /// Where the target buffer starts, in that rank's displacement units. In a dynamic window it is
    /// an address.
    pub displacement: isize,
    /// The layout of the target buffer.
    pub target: Layout,
}

/// Which memory of the target a transfer's displacement refers to.
#[derive(Clone, Copy)]
pub enum Addressing {
    /// The memory that the target made the window with.
    Fixed,
    /// The target's attachments. A displacement is an address.
    Attached,
    /// The memory that one of the target's memory handles names, and the displacement unit of the window that
    /// `MPIX_Win_from_memhandle` has made on it.
    Handle(HandleKey, Extent, usize),
}

/// All that is needed to carry out one transfer, apart from the transfer itself.
#[derive(Clone, Copy)]
pub struct TransferPath<'a> {
    pub requester: Requester<'a>,
    pub target: &'a TargetRank,
    pub addressing: Addressing,
    /// Whether the transfer is only validated, and moves no data.
    pub validates_only: bool,
}

#[cold]
fn out_of_range(rank: usize, hull: Range<isize>, extent: Extent) -> Error {
    let (start, len) = (hull.start.wrapping_sub(extent.address as isize), extent.len);
    Fault::Range.of(format_args!(
        "the target buffer spans {} bytes from offset {start}, but rank {rank} has {len} here",
        hull.len()
    ))
}

/// Whether a transfer with this layout may take several requests. The target could then accept one
/// of them and refuse the next. A layout with gaps is taken to have a run for each byte.
fn may_be_split(layout: &Layout) -> bool {
    layout.size() > if layout.is_contiguous() { REQUEST_CHUNK.0 } else { REQUEST_CHUNK.1 }
}

impl<'a> Transfer<'a> {
    /// A transfer on the `len` bytes at a rank's displacement, with buffers that have no gaps.
    #[inline]
    pub fn contiguous(
        opcode: Opcode,
        (rank, displacement): (usize, usize),
        len: usize,
        source: Option<Bytes<'a, Read>>,
        result: Option<Bytes<'a, Write>>,
    ) -> Self {
        let (source, result) = (source.map(Buffer::whole), result.map(Buffer::whole));
        Self {
            opcode,
            source,
            result,
            rank,
            displacement: displacement as isize,
            target: Layout::bytes(len),
        }
    }

    /// A put of `source`, to bytes with no gaps.
    #[inline]
    pub fn put(target: (usize, usize), source: Bytes<'a, Read>) -> Self {
        Self::contiguous(Opcode::Put, target, source.len(), Some(source), None)
    }

    /// The numbers of the target's bytes that the transfer writes and fetches. Fails if a buffer is
    /// too short.
    #[inline]
    pub(super) fn lens(&self) -> Result<(usize, usize)> {
        let capacity = self.target.size();
        let fetched = if self.result.is_some() { capacity } else { 0 };
        // A compare-and-swap brings two bytes for each byte of the target.
        let written = self.source.as_ref().map_or(0, Buffer::size) / self.opcode.operand(1).max(1);
        let too_long = |what, len, into, capacity| {
            Err(Fault::Truncate
                .of(format_args!("{what} has {len} bytes, but {into} holds {capacity}")))
        };
        match &self.result {
            _ if written > capacity => {
                too_long("the origin buffer", written, "the target buffer", capacity)
            }
            Some(result) if capacity > result.size() => {
                too_long("the target buffer", capacity, "the buffer that gets it", result.size())
            }
            _ => Ok((written, fetched)),
        }
    }
}

impl TransferPath<'_> {
    /// Validates and starts a transfer. It returns the lowest address of the target buffer, for the checker. An
    /// invalid transfer writes nothing. A target on another node may still refuse a valid one, if it has detached
    /// the memory since this rank looked it up; the flush then fails.
    ///
    /// # Safety
    /// The transfer's buffers must stay valid until its local completion.
    #[inline]
    pub unsafe fn start(self, transfer: &Transfer) -> Result<isize> {
        let (written, fetched) = transfer.lens()?;
        if let Opcode::Accumulate(operator) = transfer.opcode {
            kernel_of(self.requester.registry.kernels, operator)?;
        }
        if transfer.target.size() == 0 {
            return Ok(0);
        }
        let rank = transfer.rank;
        let mut _pin = None;
        let (id, extent, unit) = match (self.addressing, &self.target.on_node) {
            (Addressing::Fixed, _) => {
                let (memory, unit) = self.target.memory(self.requester);
                (self.target.id, Some(memory), unit)
            }
            (Addressing::Attached, _) => (self.target.id, None, 1),
            (Addressing::Handle(key, extent, unit), None) => (RegionId(key.1), Some(extent), unit),
            (Addressing::Handle(key, named, unit), Some(on_node)) => {
                let stale =
                    || Fault::Range.of(format_args!("rank {rank} has released this memory handle"));
                let (extent, pin) = Attachments(on_node.control, &self.requester.registry.pool)
                    .pin(key)
                    .ok_or_else(stale)?;
                _pin = Some(pin);
                (RegionId(key.1), Some(Extent { len: extent.len.min(named.len), ..extent }), unit)
            }
        };
        let start = transfer.displacement.checked_mul(unit as isize);
        let start = start.and_then(|start| {
            start.checked_add(extent.map_or(0, |extent| extent.address as isize))
        });
        let layout =
            &start.and_then(|start| transfer.target.clone().shifted(start)).ok_or_else(|| {
                Fault::Range.of(format_args!(
                    "displacement {} is past the address space",
                    transfer.displacement
                ))
            })?;
        let extent = match extent {
            Some(extent) if !extent.holds(&layout.hull()) => {
                return Err(out_of_range(rank, layout.hull(), extent));
            }
            Some(extent) => Some(extent),
            None => {
                let is_plain = matches!(transfer.opcode, Opcode::Put | Opcode::Get);
                let fresh = may_be_split(layout) && !(is_plain && self.has_keys(layout.hull()));
                self.attachment(layout.hull(), fresh)
            }
        };
        let pieces = if extent.is_none() { self.pieces(layout, transfer)? } else { Vec::new() };
        let issue = |opcode, len, source, result| match extent {
            _ if self.validates_only || len == 0 => Ok(()),
            // SAFETY: the caller's promise.
            Some(extent) => unsafe {
                self.issue((id, extent), opcode, (layout, len), source, result)
            },
            None => self.issue_pieces(&pieces, opcode, len, source, result),
        };
        if written < fetched {
            issue(transfer.opcode.reading(), fetched, None, transfer.result.as_ref())?;
        }
        // If the result is longer than the source, all of it has been fetched above. The elements
        // that change are fetched again here, atomically with their update.
        issue(transfer.opcode, written, transfer.source.as_ref(), transfer.result.as_ref())?;
        Ok(layout.hull().start)
    }

    /// Whether the target is on another node, and has not revoked the keys for these addresses of its attachments.
    fn has_keys(self, addresses: Range<isize>) -> bool {
        let region = self.target.region(self.requester, self.target.id);
        self.target.on_node.is_none()
            && self
                .requester
                .stream()
                .has_keys(region, addresses.start as u64..addresses.end as u64)
    }

    /// The attachment that holds all these addresses. Unless `fresh` is set it may come from the
    /// cache, so the target may still refuse the transfer.
    #[inline]
    fn attachment(self, addresses: Range<isize>, fresh: bool) -> Option<Extent> {
        let find = |fresh| self.target.find(self.requester, addresses.start as usize, fresh);
        let found = find(fresh)?;
        if found.holds(&addresses) {
            return Some(found);
        }
        (!fresh).then(|| find(true))?.filter(|attachment| attachment.holds(&addresses))
    }

    /// Cuts a target buffer that spans several attachments into pieces that each lie in one.
    #[cold]
    fn pieces(self, layout: &Layout, transfer: &Transfer) -> Result<Vec<(Extent, Range<isize>)>> {
        let mut pieces = Vec::new();
        layout.chunks(layout.size(), 1, COPY_CHUNK, |runs, _| {
            for (mut start, len) in runs.iter().flat_map(|run| run.blocks()) {
                let end = start + len as isize;
                while start < end {
                    let last = pieces
                        .last()
                        .map(|piece: &(Extent, _)| piece.0)
                        .filter(|attachment| attachment.holds(&(start..end)));
                    let attachment =
                        last.or_else(|| self.target.find(self.requester, start as usize, true));
                    let piece = |attachment: Extent| {
                        (attachment, start..end.min(attachment.end() as isize))
                    };
                    let piece = attachment
                        .map(piece)
                        .filter(|(_, piece)| piece.len().is_multiple_of(transfer.opcode.element()));
                    let (attachment, piece) = piece.ok_or_else(|| {
                        Fault::Range.of(format_args!(
                            "rank {} has not attached the {} bytes at {start:#x}",
                            transfer.rank,
                            end - start
                        ))
                    })?;
                    start = piece.end;
                    pieces.push((attachment, piece));
                }
            }
            Ok(())
        })?;
        Ok(pieces)
    }

    #[cold]
    fn issue_pieces(
        self,
        pieces: &[(Extent, Range<isize>)],
        opcode: Opcode,
        len: usize,
        source: Option<&Buffer<Read>>,
        result: Option<&Buffer<Write>>,
    ) -> Result<()> {
        self.with_packed(opcode, len, (source, result), true, |data, reply| {
            let mut done = 0;
            for (attachment, piece) in pieces {
                let layout = Layout::bytes(piece.len())
                    .shifted(piece.start)
                    .expect("it is in an attachment");
                let part = piece.len().min(len - done);
                // SAFETY: `with_packed` waits for the replies.
                unsafe {
                    self.issue_packed(
                        (self.target.id, *attachment),
                        opcode,
                        (&layout, part),
                        data.part(opcode.operand(done), opcode.operand(part)),
                        reply.map(|reply| reply.part(done, part)),
                    )?;
                }
                done += part;
            }
            Ok(())
        })
    }

    /// Applies `opcode` to the first `len` bytes of `layout`, which lies inside `extent`.
    ///
    /// # Safety
    /// As for [`Self::start`].
    #[inline]
    unsafe fn issue(
        self,
        (id, extent): (RegionId, Extent),
        opcode: Opcode,
        (layout, len): (&Layout, usize),
        source: Option<&Buffer<Read>>,
        result: Option<&Buffer<Write>>,
    ) -> Result<()> {
        // A contiguous put or get of another node's memory is like one of symmetric memory: the stream chooses
        // between records and RMA.
        let is_off_node = self.target.on_node.is_none() && layout.is_contiguous();
        let remote = self.target.region(self.requester, id);
        let start = layout.hull().start as u64;
        match (opcode, source, result, self.target.direct_access(self.requester.registry, extent)?)
        {
            (Opcode::Put, Some(source), _, Some(DirectAccess::Mapped(memory))) => {
                layout::copy((memory, layout), (source.memory, &source.layout), len)
            }
            (Opcode::Get, _, Some(result), Some(DirectAccess::Mapped(memory))) => {
                layout::copy((result.memory, &result.layout), (memory, layout), len)
            }
            (Opcode::Put, Some(source), _, None)
                if is_off_node && source.layout.is_contiguous() =>
            {
                // In an inspected job, `--reorder` may have held the transfer back. Its source may then be a copy
                // that is freed after this call, so the put must be locally complete by then.
                let is_inspected = self.requester.registry.engine.world.inspector().is_some();
                let returns = if is_inspected { Returns::Done } else { Returns::Started };
                // SAFETY: the caller's promise.
                unsafe {
                    self.requester.stream().put(
                        remote,
                        start,
                        source.memory.0.part(0, len),
                        returns,
                    )
                }
            }
            (Opcode::Get, _, Some(result), None)
                if is_off_node && result.layout.is_contiguous() =>
            {
                // SAFETY: the caller's promise.
                unsafe {
                    self.requester.stream().get(
                        remote,
                        start,
                        result.memory.0.part(0, len),
                        Returns::Started,
                    )
                }
            }
            // SAFETY: the caller's promise, or `with_packed` waits.
            _ => self.with_packed(opcode, len, (source, result), false, |data, reply| unsafe {
                self.issue_packed((id, extent), opcode, (layout, len), data, reply)
            })?,
        }
        Ok(())
    }

    /// Calls `work` with the operand and a buffer for the reply, both without gaps. If the reply
    /// has to be unpacked, or if `waits` is set, this returns only after the reply has arrived.
    #[inline]
    fn with_packed(
        self,
        opcode: Opcode,
        len: usize,
        (source, result): (Option<&Buffer<Read>>, Option<&Buffer<Write>>),
        waits: bool,
        work: impl FnOnce(Bytes<Read>, Option<Bytes<Write>>) -> Result<()>,
    ) -> Result<()> {
        let (packed, mut unpacked);
        let data = match source.filter(|_| opcode.operand(len) > 0) {
            Some(source) if source.layout.is_contiguous() => {
                source.memory.0.part(0, opcode.operand(len))
            }
            Some(source) => {
                packed = source.pack(opcode.operand(len));
                // SAFETY: `pack` has written every byte.
                unsafe { Bytes::of_filled(&packed) }
            }
            None => Bytes::of::<u8>(&[]),
        };
        match result {
            Some(result) if waits || !result.layout.is_contiguous() => {
                // Start from the current contents, which stay unchanged if the target refuses.
                unpacked = result.pack(len);
                // SAFETY: `pack` has written every byte.
                let reply = unsafe { Bytes::of_uninit(&mut unpacked) };
                let outcome = work(data, Some(reply));
                if let Some(stream) = self.requester.stream {
                    stream.await_replies(&|pe| pe == self.target.pe);
                }
                outcome.map(|()| {
                    layout::copy(
                        (result.memory, &result.layout),
                        (Mapped(reply, 0), &Layout::bytes(len)),
                        len,
                    )
                })
            }
            _ => work(data, result.map(|result| result.memory.0.part(0, len))),
        }
    }

    /// Like [`Self::issue`], in chunks, for an operand and a reply that have no gaps.
    ///
    /// # Safety
    /// As for [`Self::start`], with `reply` as the result.
    #[inline]
    unsafe fn issue_packed(
        self,
        (id, extent): (RegionId, Extent),
        opcode: Opcode,
        (layout, len): (&Layout, usize),
        data: Bytes<Read>,
        reply: Option<Bytes<Write>>,
    ) -> Result<()> {
        let access = self
            .target
            .direct_access(self.requester.registry, extent)?
            .zip(self.target.on_node.as_ref());
        let limits = match (access, opcode) {
            _ if len == 0 => return Ok(()),
            (None, _) => REQUEST_CHUNK,
            (Some((DirectAccess::CrossMemory(_), _)), _) if !layout.is_contiguous() => {
                REQUEST_CHUNK
            }
            (Some((DirectAccess::CrossMemory(_), _)), Opcode::Accumulate(_)) => {
                CROSS_MEMORY_ACCUMULATE_CHUNK
            }
            (_, Opcode::Accumulate(_)) => ACCUMULATE_CHUNK,
            _ => COPY_CHUNK,
        };
        layout.chunks(len, opcode.element(), limits, |runs: &[Run], part| {
            let (data, reply) = (
                data.part(opcode.operand(part.start), opcode.operand(part.len())),
                reply.map(|reply| reply.part(part.start, part.len())),
            );
            let op = VectorOp { opcode, runs, data };
            match access {
                Some((DirectAccess::CrossMemory(_), _))
                    if self.target.try_request_slot(
                        self.requester,
                        id,
                        (op, part.len()),
                        reply,
                    ) =>
                {
                    Ok(())
                }
                Some((access, on_node)) => access.apply(
                    (on_node.control, self.requester.registry.kernels),
                    opcode,
                    (runs, part.len()),
                    data,
                    reply,
                ),
                // SAFETY: the caller's promise.
                None => unsafe { self.target.send(self.requester, id, op, reply) },
            }
        })
    }
}
