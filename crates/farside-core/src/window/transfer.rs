//! A transfer, from the origin's buffers to the memory that its target names.

use super::access::{DirectAccess, kernel_of};
use super::attachments::{Attachments, Extent, Key};
use super::target::{Origin, Target};
use crate::error::{Error, Fault, Result};
use crate::kernel::accumulate::Opcode;
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::kernel::layout::{self, Buffer, Layout, Mapped, Run};
use crate::memory::regions::{RegionId, VectorOp};
use crate::protocol::stream::Returns;
use std::ops::Range;

/// The bytes and the runs of one step from this process. An accumulate's fit the cache, and let others in.
const PLAIN: (usize, usize) = (1 << 30, 1024);
const LATCHED: (usize, usize) = (256 << 10, 1024);
/// The same for a step that the target does.
const SENT: (usize, usize) = (VectorOp::MAX_BYTES, VectorOp::MAX_RUNS);

/// A put, a get or an accumulate.
#[derive(Clone)]
pub struct Transfer<'a> {
    /// What it does.
    pub opcode: Opcode,
    /// What it brings, if its verb has an operand.
    pub source: Option<Buffer<'a, Read>>,
    /// Where the target's earlier contents go.
    pub result: Option<Buffer<'a, Write>>,
    /// The target.
    pub rank: usize,
    /// Where the target's buffer is, in that rank's units. In a dynamic window it is an address.
    pub displacement: isize,
    /// The bytes of that buffer.
    pub target: Layout,
}

/// What the displacements of a transfer count in.
#[derive(Clone, Copy)]
pub enum Space {
    /// The memory that the target made the window with.
    Fixed,
    /// The regions that it has attached.
    Attached,
    /// The memory of one of its handles, and a unit.
    Handle(Key, Extent, usize),
}

/// One transfer's way to its target.
#[derive(Clone, Copy)]
pub struct Trip<'a> {
    pub origin: Origin<'a>,
    pub target: &'a Target,
    pub space: Space,
    /// Whether it is only checked.
    pub is_dry: bool,
}

#[cold]
fn out_of_range(rank: usize, hull: Range<isize>, extent: Extent) -> Error {
    let (start, len) = (hull.start.wrapping_sub(extent.address as isize), extent.len);
    Fault::Range.of(format_args!(
        "the target buffer spans {} bytes from offset {start}, but rank {rank} has {len} here",
        hull.len()
    ))
}

/// Whether it may take several requests, of which a target could do one and refuse the next.
fn is_split(layout: &Layout) -> bool {
    layout.size() > if layout.is_contiguous() { SENT.0 } else { SENT.1 }
}

impl Transfer<'_> {
    /// The bytes of the target that it writes, and those that it reads.
    #[inline]
    pub(super) fn lens(&self) -> Result<(usize, usize)> {
        let (room, fetched) =
            (self.target.size(), self.result.as_ref().map_or(0, |_| self.target.size()));
        let brought = self.source.as_ref().map_or(0, Buffer::size) / self.opcode.operand(1).max(1);
        let too_long = |what, len, into, room| {
            Err(Fault::Truncate.of(format_args!("{what} has {len} bytes, but {into} holds {room}")))
        };
        match &self.result {
            _ if brought > room => {
                too_long("the origin buffer", brought, "the target buffer", room)
            }
            Some(result) if room > result.size() => {
                too_long("the target buffer", room, "the buffer that gets it", result.size())
            }
            _ => Ok((brought, fetched)),
        }
    }
}

impl Trip<'_> {
    /// Returns the lowest address of the target buffer. An invalid transfer writes nothing.
    ///
    /// # Safety
    /// The transfer's buffers last until its local completion.
    #[inline]
    pub unsafe fn make(self, transfer: &Transfer) -> Result<isize> {
        let (written, fetched) = transfer.lens()?;
        if let Opcode::Accumulate(operator) = transfer.opcode {
            kernel_of(self.origin.registry.kernels, operator)?;
        }
        if transfer.target.size() == 0 {
            return Ok(0);
        }
        let (rank, mut _pin) = (transfer.rank, None);
        let (id, extent, unit) = match (self.space, &self.target.on_node) {
            (Space::Fixed, _) => (self.target.id, Some(self.target.memory), self.target.unit),
            (Space::Attached, _) => (self.target.id, None, 1),
            (Space::Handle(key, extent, unit), None) => (RegionId(key.1), Some(extent), unit),
            (Space::Handle(key, named, unit), Some(on_node)) => {
                let stale =
                    || Fault::Range.of(format_args!("rank {rank} has released this memory handle"));
                let (extent, pin) = Attachments(on_node.control, &self.origin.registry.pool)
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
            None => self.region(layout.hull(), is_split(layout)),
        };
        let pieces = if extent.is_none() { self.pieces(layout, transfer)? } else { Vec::new() };
        let issue = |opcode, len, source, result| match extent {
            _ if self.is_dry || len == 0 => Ok(()),
            // SAFETY: the caller's promise.
            Some(extent) => unsafe {
                self.issue((id, extent), opcode, (layout, len), source, result)
            },
            None => self.carry_pieces(&pieces, opcode, len, source, result),
        };
        if written < fetched {
            issue(transfer.opcode.reading(), fetched, None, transfer.result.as_ref())?;
        }
        // The elements that it changes are fetched again, in the same atomic step.
        issue(transfer.opcode, written, transfer.source.as_ref(), transfer.result.as_ref())?;
        Ok(layout.hull().start)
    }

    /// The attached region that holds all these addresses. Unless it must be `fresh`, the target may yet refuse them.
    #[inline]
    fn region(self, addresses: Range<isize>, fresh: bool) -> Option<Extent> {
        let find = |fresh| self.target.find(self.origin, addresses.start as usize, fresh);
        let found = find(fresh)?;
        if found.holds(&addresses) {
            return Some(found);
        }
        (!fresh).then(|| find(true))?.filter(|region| region.holds(&addresses))
    }

    /// Cuts a target buffer that no one region holds into parts that one does.
    #[cold]
    fn pieces(self, layout: &Layout, transfer: &Transfer) -> Result<Vec<(Extent, Range<isize>)>> {
        let mut pieces = Vec::new();
        layout.chunks(layout.size(), 1, PLAIN, |runs, _| {
            for (mut start, len) in runs.iter().flat_map(|run| run.blocks()) {
                let end = start + len as isize;
                while start < end {
                    let last = pieces
                        .last()
                        .map(|piece: &(Extent, _)| piece.0)
                        .filter(|region| region.holds(&(start..end)));
                    let region =
                        last.or_else(|| self.target.find(self.origin, start as usize, true));
                    let piece = |region: Extent| (region, start..end.min(region.end() as isize));
                    let piece = region
                        .map(piece)
                        .filter(|(_, piece)| piece.len().is_multiple_of(transfer.opcode.element()));
                    let (region, piece) = piece.ok_or_else(|| {
                        Fault::Range.of(format_args!(
                            "rank {} has not attached the {} bytes at {start:#x}",
                            transfer.rank,
                            end - start
                        ))
                    })?;
                    start = piece.end;
                    pieces.push((region, piece));
                }
            }
            Ok(())
        })?;
        Ok(pieces)
    }

    #[cold]
    fn carry_pieces(
        self,
        pieces: &[(Extent, Range<isize>)],
        opcode: Opcode,
        len: usize,
        source: Option<&Buffer<Read>>,
        result: Option<&Buffer<Write>>,
    ) -> Result<()> {
        self.with_packed(opcode, len, (source, result), true, |data, reply| {
            let mut done = 0;
            for (region, piece) in pieces {
                let (layout, part) = (
                    Layout::bytes(piece.len()).shifted(piece.start).expect("it is in a region"),
                    piece.len().min(len - done),
                );
                // SAFETY: `with_packed` waits for the answers.
                unsafe {
                    self.carry_packed(
                        (self.target.id, *region),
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

    /// Does `opcode` on the first `len` bytes of `layout`, which `extent` holds.
    ///
    /// # Safety
    /// As for [`Self::make`].
    #[inline]
    unsafe fn issue(
        self,
        (id, extent): (RegionId, Extent),
        opcode: Opcode,
        (layout, len): (&Layout, usize),
        source: Option<&Buffer<Read>>,
        result: Option<&Buffer<Write>>,
    ) -> Result<()> {
        // Such a put or get is like one of symmetric memory, and the stream chooses between records and RMA.
        let is_plain = self.target.on_node.is_none()
            && layout.is_contiguous()
            && matches!(self.space, Space::Fixed);
        let (region, start) = (self.target.region(self.origin, id), layout.hull().start as u64);
        match (opcode, source, result, self.target.reach(self.origin.registry, extent)?) {
            (Opcode::Put, Some(source), _, Some(DirectAccess::Mapped(memory))) => {
                layout::copy((memory, layout), (source.memory, &source.layout), len)
            }
            (Opcode::Get, _, Some(result), Some(DirectAccess::Mapped(memory))) => {
                layout::copy((result.memory, &result.layout), (memory, layout), len)
            }
            (Opcode::Put, Some(source), _, None) if is_plain && source.layout.is_contiguous() => {
                // A transfer that reordering has held back may have a copy as its source, which ends after this call.
                let is_inspected = self.origin.registry.engine.world.inspector().is_some();
                let returns = if is_inspected { Returns::Done } else { Returns::Started };
                // SAFETY: the caller's promise.
                unsafe {
                    self.origin.stream().put(region, start, source.memory.0.part(0, len), returns)
                }
            }
            (Opcode::Get, _, Some(result), None) if is_plain && result.layout.is_contiguous() => {
                // SAFETY: the caller's promise.
                unsafe {
                    self.origin.stream().get(
                        region,
                        start,
                        result.memory.0.part(0, len),
                        Returns::Started,
                    )
                }
            }
            // SAFETY: the caller's promise, or `with_packed` waits.
            _ => self.with_packed(opcode, len, (source, result), false, |data, reply| unsafe {
                self.carry_packed((id, extent), opcode, (layout, len), data, reply)
            })?,
        }
        Ok(())
    }

    /// Gives `work` the operand and the place of the reply, with no gaps. If it has to unpack the reply,
    /// or if it `waits`, it returns only when that has come.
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
                // A target that refuses leaves these bytes as they are.
                unpacked = result.pack(len);
                // SAFETY: `pack` has written every byte.
                let reply = unsafe { Bytes::of_uninit(&mut unpacked) };
                let outcome = work(data, Some(reply));
                if let Some(stream) = self.origin.stream {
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

    /// # Safety
    /// As for [`Self::make`], with `reply` as the result.
    #[inline]
    unsafe fn carry_packed(
        self,
        (id, extent): (RegionId, Extent),
        opcode: Opcode,
        (layout, len): (&Layout, usize),
        data: Bytes<Read>,
        reply: Option<Bytes<Write>>,
    ) -> Result<()> {
        let reach =
            self.target.reach(self.origin.registry, extent)?.zip(self.target.on_node.as_ref());
        let limits = match (reach, opcode) {
            _ if len == 0 => return Ok(()),
            (None, _) => SENT,
            (Some((DirectAccess::CrossMemory(_), _)), _) if !layout.is_contiguous() => SENT,
            (_, Opcode::Accumulate(_)) => LATCHED,
            _ => PLAIN,
        };
        layout.chunks(len, opcode.element(), limits, |runs: &[Run], part| {
            let (data, reply) = (
                data.part(opcode.operand(part.start), opcode.operand(part.len())),
                reply.map(|reply| reply.part(part.start, part.len())),
            );
            let op = VectorOp { opcode, runs, data };
            match reach {
                Some((DirectAccess::CrossMemory(_), _))
                    if self.target.offer(self.origin, id, (op, part.len()), reply) =>
                {
                    Ok(())
                }
                Some((reach, on_node)) => reach.apply(
                    (on_node.control, self.origin.registry.kernels),
                    opcode,
                    (runs, part.len()),
                    data,
                    reply,
                ),
                // SAFETY: the caller's promise.
                None => unsafe { self.target.send(self.origin, id, op, reply) },
            }
        })
    }
}
