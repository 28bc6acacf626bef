//! The steps of a schedule that touch members' buffers.

use super::call::Operands;
use crate::context::route::{Nonblocking, Route};
use crate::error::Result;
use crate::kernel::bytes::{Bytes, Write};
use crate::kernel::combine::combine;
use crate::kernel::reduce::ReduceKind;
use crate::kernel::strided;
use crate::kernel::strided::Blocks;
use crate::memory::symmetric::Span;
use crate::pe::{Pe, PeSet};
use crate::protocol::stream::Stream;
use crate::schedule::{BufferOffset, PAYLOAD};
use crate::transport::shm::{Get, Put};
use std::ops::Range;

/// Moves one member's data.
pub struct Copies {
    pe_set: PeSet,
    stream: Option<Stream>,
    /// Whether copies to or from other nodes may still be going on.
    pub is_copying: bool,
    /// The offset added to this member's copies to `dest`. In a collect, it is the total length of
    /// the lower ranks' parts.
    pub dest_shift: usize,
}

impl Copies {
    pub fn new(pe_set: PeSet, stream: Option<Stream>) -> Self {
        Self { pe_set, stream, is_copying: false, dest_shift: 0 }
    }

    /// Whether a step may have to wait for another node.
    #[inline(always)]
    pub fn is_off_node(&self) -> bool {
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

    #[inline(always)]
    pub fn copy(
        &mut self,
        operands: &Operands,
        registers: Bytes<Write>,
        [to, from]: [BufferOffset; 2],
        len: usize,
    ) -> Result<()> {
        let pe_set = self.pe_set;
        let scratch = Span::private(registers);
        let writable = |buffer| match buffer {
            BufferOffset::Dest(rank, offset) => {
                Some((*operands.dest?, pe_set.pe(rank), offset + self.dest_shift))
            }
            BufferOffset::Scratch(register, offset) => {
                Some((scratch, Pe(0), register as usize * PAYLOAD + offset))
            }
            BufferOffset::Source(..) => unreachable!("no schedule writes a source"),
        };
        let Some((dest, dest_pe, dest_offset)) = writable(to) else { return Ok(()) };
        let (source, source_pe, offset) = match from {
            BufferOffset::Source(rank, offset) => (*operands.source, pe_set.pe(rank), offset),
            buffer => writable(buffer)
                .map(|(span, pe, offset)| (span.readable(), pe, offset))
                .expect("it has a dest"),
        };
        let route = Route(self.stream.as_ref());
        if let Some(spacing) = operands.spacing {
            let stride = |buffer| match buffer {
                BufferOffset::Dest(..) => spacing.dest,
                BufferOffset::Source(..) => spacing.source,
                BufferOffset::Scratch(..) => 1,
            };
            let blocks = |buffer| {
                Blocks::new(len / spacing.element, 1, stride(buffer) as isize, spacing.element)
            };
            let (to_blocks, blocks) = (blocks(to)?, blocks(from)?);
            let dest = dest.part(dest_offset * stride(to), to_blocks.extent());
            let source = source.part(offset * stride(from), blocks.extent());
            self.is_copying |= dest.on_node(dest_pe).is_none();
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
                self.is_copying = true;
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

    /// Reduces the range `bytes` of the `source` arrays of `ranks` (of their `dest` arrays, if
    /// `of_dest`) into their `dest` arrays. `own` is this member's index in `ranks`. Off-node
    /// operands and results are staged in this PE's memory.
    #[inline(never)]
    pub fn combine(
        &mut self,
        operands: &Operands,
        (ranks, own): (&[usize], usize),
        of_dest: bool,
        bytes: Range<usize>,
        kind: ReduceKind,
    ) {
        /// The maximum size of the staging buffer.
        const STAGING: usize = 16 << 20;
        let (dest, operator) = operands.dest.zip(operands.operator).expect("a reduction has both");
        let source = if of_dest { dest.readable() } else { *operands.source };
        let route = Route(self.stream.as_ref());
        let pe = |i: usize| self.pe_set.pe(ranks[i]);
        let element = operator.element_size();
        let off_node: Vec<_> = (0..ranks.len())
            .filter(|&i| self.is_off_node() && dest.on_node(pe(i)).is_none())
            .collect();
        let chunk = STAGING
            .checked_div(off_node.len())
            .map_or(usize::MAX, |room| (room / element).max(1) * element)
            .min(bytes.len());
        let mut staging = Box::new_uninit_slice(off_node.len() * chunk);
        // SAFETY: a get fills each staged piece before that piece is read.
        let staging = unsafe { Bytes::of_uninit(&mut staging) };
        for offset in bytes.clone().step_by(chunk) {
            let len = chunk.min(bytes.end - offset);
            let (dest, source) = (dest.part(offset, len), source.part(offset, len));
            let staged =
                |i| staging.part(off_node.partition_point(|&other| other < i) * chunk, len);
            for &i in &off_node {
                // SAFETY: each group of transfers is followed by a quiet.
                route.perform(unsafe { Nonblocking::new(Get(staged(i))) }, source, pe(i));
            }
            if !off_node.is_empty() {
                route.quiet();
            }
            let to = |i| dest.on_node(pe(i)).unwrap_or_else(|| staged(i));
            let from = |i| {
                if dest.on_node(pe(i)).is_some() { source.on(pe(i)) } else { staged(i).readable() }
            };
            combine(ranks.len(), own, to, from, operator, kind);
            for &i in &off_node {
                // SAFETY: as above.
                route.perform(unsafe { Nonblocking::new(Put(staged(i).readable())) }, dest, pe(i));
            }
            if !off_node.is_empty() {
                route.quiet();
            }
        }
    }
}
