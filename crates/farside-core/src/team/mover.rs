//! The steps of a schedule that touch members' buffers.

use super::order::Operands;
use crate::error::Result;
use crate::memory::region::Span;
use crate::pe::{Pe, Shape};
use crate::schedule::{PAYLOAD, Place};
use crate::sys::bytes::{Bytes, Write};
use crate::sys::combine::combine;
use crate::sys::reduce::Reach;
use crate::sys::strided::{self, Blocks};
use crate::transport::route::{Later, Route};
use crate::transport::shm::{Get, Put};
use crate::transport::stream::Stream;
use std::ops::Range;

/// Moves one member's data.
pub struct Mover {
    shape: Shape,
    stream: Option<Stream>,
    /// Whether copies to or from other nodes may still be going on.
    pub is_copying: bool,
    /// How far up this member's copies to `dest` go.
    pub shift: usize,
}

impl Mover {
    pub fn new(shape: Shape, stream: Option<Stream>) -> Self {
        Self { shape, stream, is_copying: false, shift: 0 }
    }

    /// Whether a step may have to wait for another node.
    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.stream.is_some()
    }

    /// Waits for the copies so far. The buffers of a call must last until this has been called.
    #[inline(always)]
    pub fn settle(&mut self) {
        if std::mem::take(&mut self.is_copying) {
            Route(self.stream.as_ref()).quiet();
        }
    }

    #[inline(always)]
    pub fn copy(
        &mut self,
        operands: &Operands,
        registers: Bytes<Write>,
        [to, from]: [Place; 2],
        len: usize,
    ) -> Result<()> {
        let (shape, scratch) = (self.shape, Span::private(registers));
        let writable = |place| match place {
            Place::Dest(rank, offset) => {
                Some((*operands.dest?, shape.pe(rank), offset + self.shift))
            }
            Place::Scratch(register, offset) => {
                Some((scratch, Pe(0), register as usize * PAYLOAD + offset))
            }
            Place::Source(..) => unreachable!("no schedule writes a source"),
        };
        let Some((dest, dest_pe, dest_offset)) = writable(to) else { return Ok(()) };
        let (source, source_pe, offset) = match from {
            Place::Source(rank, offset) => (*operands.source, shape.pe(rank), offset),
            place => writable(place)
                .map(|(span, pe, offset)| (span.readable(), pe, offset))
                .expect("it has a dest"),
        };
        let route = Route(self.stream.as_ref());
        if let Some(spacing) = operands.spacing {
            let stride = |place| match place {
                Place::Dest(..) => spacing.dest,
                Place::Source(..) => spacing.source,
                Place::Scratch(..) => 1,
            };
            let blocks = |place| {
                Blocks::new(len / spacing.element, 1, stride(place) as isize, spacing.element)
            };
            let (to_blocks, blocks) = (blocks(to)?, blocks(from)?);
            let dest = dest.part(dest_offset * stride(to), to_blocks.extent());
            let source = source.part(offset * stride(from), blocks.extent());
            self.is_copying |= dest.near(dest_pe).is_none();
            match (dest.near(dest_pe), source.near(source_pe)) {
                (Some(dest), Some(source)) => strided::copy(dest, to_blocks, source, blocks),
                _ => route.copy_blocks((dest, dest_pe, to_blocks), (source, source_pe, blocks)),
            }
            return Ok(());
        }
        let (dest, source) = (dest.part(dest_offset, len), source.part(offset, len));
        match (dest.near(dest_pe), source.near(source_pe)) {
            (Some(dest), Some(source)) if dest.start() == source.start() => {}
            (Some(dest), Some(source)) => dest.copy_from(source),
            (near, _) => {
                self.is_copying = true;
                // SAFETY: the local side is a buffer of the call, which lasts until `settle`.
                unsafe {
                    match near {
                        Some(dest) => route.perform(Later::new(Get(dest)), source, source_pe),
                        None => route.perform(Later::new(Put(source.on(source_pe))), dest, dest_pe),
                    }
                }
            }
        }
        Ok(())
    }

    /// Folds these bytes of the `source`s, or of the `dest`s, of `ranks` into their `dest`s. The operands
    /// of other nodes pass through this PE's memory.
    #[inline(never)]
    pub fn combine(
        &mut self,
        operands: &Operands,
        (ranks, own): (&[usize], usize),
        of_dest: bool,
        bytes: Range<usize>,
        reach: Reach,
    ) {
        /// The most memory that they take.
        const STAGING: usize = 16 << 20;
        let (dest, operator) = operands.dest.zip(operands.operator).expect("a reduction has both");
        let source = if of_dest { dest.readable() } else { *operands.source };
        let (route, pe, element) = (
            Route(self.stream.as_ref()),
            |i: usize| self.shape.pe(ranks[i]),
            operator.element_size(),
        );
        let far: Vec<_> =
            (0..ranks.len()).filter(|&i| self.is_far() && dest.near(pe(i)).is_none()).collect();
        let batch = STAGING
            .checked_div(far.len())
            .map_or(usize::MAX, |room| (room / element).max(1) * element)
            .min(bytes.len());
        let mut staging = Box::new_uninit_slice(far.len() * batch);
        let staging = Bytes::of_uninit(&mut staging);
        for offset in bytes.clone().step_by(batch) {
            let len = batch.min(bytes.end - offset);
            let (dest, source) = (dest.part(offset, len), source.part(offset, len));
            let staged = |i| staging.part(far.partition_point(|&other| other < i) * batch, len);
            // SAFETY: each group of transfers is followed by a quiet.
            far.iter()
                .for_each(|&i| route.perform(unsafe { Later::new(Get(staged(i))) }, source, pe(i)));
            far.first().into_iter().for_each(|_| route.quiet());
            let to = |i| dest.near(pe(i)).unwrap_or_else(|| staged(i));
            let from = |i| {
                if dest.near(pe(i)).is_some() { source.on(pe(i)) } else { staged(i).readable() }
            };
            combine(ranks.len(), own, to, from, operator, reach);
            for &i in &far {
                // SAFETY: as above.
                route.perform(unsafe { Later::new(Put(staged(i).readable())) }, dest, pe(i));
            }
            far.first().into_iter().for_each(|_| route.quiet());
        }
    }
}
