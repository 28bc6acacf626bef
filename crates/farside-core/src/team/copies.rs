//! The steps of a schedule that touch buffers: the members' arrays, and this member's registers and workspace.

use super::call::Operands;
use crate::context::route::{Nonblocking, Route};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Read, Scratch, Write};
use crate::kernel::combine::combine;
use crate::kernel::reduce::ReduceKind;
use crate::kernel::strided;
use crate::memory::symmetric::Span;
use crate::pe::{Pe, PeSet};
use crate::protocol::stream::Stream;
use crate::schedule::{
    Blocks, BufferOffset, CollectiveOp, PAYLOAD, PEERS_AT_A_TIME, REGISTERS, Registers,
};
use crate::transport::shm::{Get, Put};
use std::ops::Range;

/// A longer workspace is freed after its call.
const KEPT_WORKSPACE: usize = 64 << 10;

/// Moves one member's data.
pub struct Copies {
    pe_set: PeSet,
    stream: Option<Stream>,
    /// Whether copies to or from other nodes may still be going on.
    pub is_copying: bool,
    pub registers: [Registers; REGISTERS],
    workspace: Option<Scratch>,
}

impl Copies {
    pub fn new(pe_set: PeSet, stream: Option<Stream>) -> Self {
        Self { pe_set, stream, is_copying: false, registers: Default::default(), workspace: None }
    }

    /// Whether a copy from this place waits for another node.
    #[inline(always)]
    pub fn is_off_node(&self, operands: &Operands, place: BufferOffset) -> bool {
        let (BufferOffset::Source(rank, _) | BufferOffset::Dest(rank, _)) = place else {
            return false;
        };
        self.stream.is_some()
            && operands.dest.is_some_and(|dest| dest.on_node(self.pe_set.pe(rank)).is_none())
    }

    /// Whether the team has members on other nodes.
    #[inline(always)]
    pub fn spans_nodes(&self) -> bool {
        self.stream.is_some()
    }

    /// Waits until the outstanding copies are complete. A call's buffers must stay valid until
    /// then.
    #[inline(always)]
    pub fn complete(&mut self) {
        if std::mem::take(&mut self.is_copying) {
            Route(self.stream.as_ref()).quiet();
        }
    }

    /// Makes the workspace at least `len` bytes long, for a call that is beginning.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) {
        if len > self.workspace().len() {
            // SAFETY: a schedule writes each byte of its workspace before it reads it.
            self.workspace = Some(unsafe { Scratch::new(len) });
        }
    }

    /// Frees a long workspace, after a call.
    #[inline(always)]
    pub fn release(&mut self) {
        self.workspace.take_if(|workspace| workspace.bytes().len() > KEPT_WORKSPACE);
    }

    #[inline(always)]
    pub fn workspace(&mut self) -> Bytes<'_, Write> {
        self.workspace.as_mut().map_or(Bytes::of_mut::<u8>(&mut []), Scratch::bytes)
    }

    /// The buffers of one step.
    #[inline(always)]
    pub fn buffers<'a>(&'a mut self, operands: &'a Operands) -> Buffers<'a> {
        let Self { pe_set, stream, is_copying, registers, workspace } = self;
        let registers = Bytes::of_mut(registers.as_flattened_mut());
        let workspace = workspace.as_mut().map_or(registers.part(0, 0), Scratch::bytes);
        Buffers {
            operands,
            pe_set,
            route: Route(stream.as_ref()),
            is_copying,
            registers,
            workspace,
        }
    }

    /// See [`crate::schedule::ScheduleStep::Fold`].
    #[inline(always)]
    pub fn fold(&mut self, operands: &Operands, [out, left, right]: [BufferOffset; 3], len: usize) {
        if let Some(operator) = operands.operator {
            let buffers = self.buffers(operands);
            return operator.fold(
                buffers.output(out, len),
                buffers.input(left, len),
                buffers.input(right, len),
            );
        }
        let [out, left, right] = [out, left, right].map(|place| match place {
            BufferOffset::Scratch(register, _) => register as usize,
            _ => unreachable!("a call without an operator folds registers"),
        });
        let (left, right) = (self.registers[left], self.registers[right]);
        self.registers[out] = std::array::from_fn(|i| left[i].wrapping_add(right[i]));
        if let CollectiveOp::Collect { .. } = operands.call {
            self.registers[out][1] = left[1].min(right[1]);
        }
    }
}

/// Everything that a [`BufferOffset`] can name.
pub struct Buffers<'a> {
    operands: &'a Operands<'a>,
    pe_set: &'a PeSet,
    route: Route<'a>,
    is_copying: &'a mut bool,
    registers: Bytes<'a, Write>,
    workspace: Bytes<'a, Write>,
}

impl<'a> Buffers<'a> {
    /// The buffer of a place, its PE and the offset there. `None` for the `dest` of a broadcast's root that has none.
    #[inline(always)]
    fn writable(&self, place: BufferOffset) -> Option<(Span<'a, Write>, Pe, usize)> {
        Some(match place {
            BufferOffset::Dest(rank, offset) => {
                (*self.operands.dest?, self.pe_set.pe(rank), offset)
            }
            BufferOffset::Scratch(register, offset) => {
                (Span::private(self.registers), Pe(0), register as usize * PAYLOAD + offset)
            }
            BufferOffset::Work(offset) => (Span::private(self.workspace), Pe(0), offset),
            BufferOffset::Source(..) => unreachable!("no schedule writes a source"),
        })
    }

    #[inline(always)]
    fn readable(&self, place: BufferOffset) -> (Span<'a, Read>, Pe, usize) {
        if let BufferOffset::Source(rank, offset) = place {
            return (*self.operands.source, self.pe_set.pe(rank), offset);
        }
        let (span, pe, offset) = self.writable(place).expect("it has a dest");
        (span.readable(), pe, offset)
    }

    /// Contiguous bytes on this node, for writing.
    #[inline(always)]
    pub fn output(&self, place: BufferOffset, len: usize) -> Bytes<'a, Write> {
        let (span, pe, offset) = self.writable(place).expect("it has a dest");
        span.on(pe).part(offset, len)
    }

    /// The same, for reading.
    #[inline(always)]
    pub fn input(&self, place: BufferOffset, len: usize) -> Bytes<'a, Read> {
        let (span, pe, offset) = self.readable(place);
        span.on(pe).part(offset, len)
    }

    #[inline(always)]
    pub fn copy(&mut self, [to, from]: [BufferOffset; 2], len: usize) -> Result<()> {
        let Some((dest, dest_pe, dest_offset)) = self.writable(to) else { return Ok(()) };
        let ((source, source_pe, offset), route) = (self.readable(from), self.route);
        if let Some(spacing) = self.operands.spacing {
            let stride = |buffer| match buffer {
                BufferOffset::Dest(..) => spacing.dest,
                BufferOffset::Source(..) => spacing.source,
                _ => 1,
            };
            let blocks = |buffer| {
                strided::Blocks::new(
                    len / spacing.element,
                    1,
                    stride(buffer) as isize,
                    spacing.element,
                )
            };
            let (to_blocks, blocks) = (blocks(to)?, blocks(from)?);
            let dest = dest.part(dest_offset * stride(to), to_blocks.extent());
            let source = source.part(offset * stride(from), blocks.extent());
            *self.is_copying |= dest.on_node(dest_pe).is_none();
            match (dest.on_node(dest_pe), source.on_node(source_pe)) {
                (Some(dest), Some(source)) => strided::copy(dest, to_blocks, source, blocks),
                _ => route.copy_blocks((dest, dest_pe, to_blocks), (source, source_pe, blocks)),
            }
            return Ok(());
        }
        let (dest, source) = (dest.part(dest_offset, len), source.part(offset, len));
        match (dest.on_node(dest_pe), source.on_node(source_pe)) {
            (Some(dest), Some(source)) if dest.start() == source.start() => {}
            (Some(dest), Some(source)) => dest.copy_from(source),
            (on_node, _) => {
                *self.is_copying = true;
                // SAFETY: the local side is a buffer of the call, which stays valid until
                // `complete`.
                unsafe {
                    match on_node {
                        Some(dest) => route.perform(Nonblocking::new(Get(dest)), source, source_pe),
                        None => route.perform(
                            Nonblocking::new(Put(source.on(source_pe))),
                            dest,
                            dest_pe,
                        ),
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    pub fn copy_blocks(&self, blocks: Blocks) {
        for [to, from, len] in blocks.iter() {
            self.workspace.part(to, len).copy_from(self.workspace.part(from, len));
        }
    }

    /// See [`crate::schedule::ScheduleStep::PutToAll`]. Each member starts with its successor, so that they do not all
    /// access the same peer at once, and copies its own block while its last puts are on their way.
    #[inline(never)]
    pub fn put_to_all(&mut self, me: usize, len: usize) -> Result<()> {
        let peers = (me + 1..self.pe_set.size()).chain(0..=me).filter(|_| len > 0);
        for (done, peer) in peers.enumerate() {
            if done % PEERS_AT_A_TIME == 0 && std::mem::take(self.is_copying) {
                self.route.quiet();
            }
            self.copy(
                [BufferOffset::Dest(peer, me * len), BufferOffset::Source(me, peer * len)],
                len,
            )?;
        }
        Ok(())
    }

    /// See [`crate::schedule::ScheduleStep::Combine`]. This member has rank `me`.
    #[inline(never)]
    pub fn combine(
        &self,
        (ranks, me): (Range<usize>, usize),
        for_first: bool,
        bytes: Range<usize>,
        kind: ReduceKind,
    ) {
        let to = |i| {
            self.output(
                BufferOffset::Dest(ranks.start + if for_first { 0 } else { i }, bytes.start),
                bytes.len(),
            )
        };
        let from = |i| self.input(BufferOffset::Source(ranks.start + i, bytes.start), bytes.len());
        let operator = self.operands.operator.expect("a reduction has an operator");
        combine(ranks.len(), me - ranks.start, to, from, operator, kind);
    }
}
