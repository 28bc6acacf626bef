//! Contexts: operations by symmetric address and team rank, with every argument checked.
//!
//! A face may skip this with an [`AddressMap`](crate::memory::map::AddressMap), and comes here
//! whenever the map finds nothing.

pub mod watch;

use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::pe::{Pe, Shape};
use crate::sys::bytes::{Bytes, Read};
use crate::transport::shm::{self, Operation, Put, Signal};

/// A stream of operations on the PEs of one team.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    memory: &'a Memory,
    shape: Shape,
}

impl<'a> Context<'a> {
    /// A context whose ranks are those of `shape`.
    pub fn new(memory: &'a Memory, shape: Shape) -> Self {
        Self { memory, shape }
    }

    /// The PE of a rank that the program gave.
    pub fn pe(&self, rank: isize) -> Result<Pe> {
        let size = self.shape.size();
        self.shape.get(rank as usize).ok_or(Error::NoSuchPe { argument: "pe", rank, size })
    }

    /// Applies `operation` to the twin of `address` on the PE of `rank`.
    pub fn perform<O: Operation>(
        &self,
        operation: O,
        address: usize,
        rank: isize,
    ) -> Result<O::Output> {
        let target = self.target(&operation, address, rank)?;
        Ok(operation.apply(target))
    }

    /// Puts `source` at `dest`, then changes the signal at `word`. On error it does neither.
    pub fn put_signal(
        &self,
        dest: usize,
        source: Bytes<'_, Read>,
        word: usize,
        signal: Signal,
        rank: isize,
    ) -> Result<()> {
        let dest = self.target(&Put(source), dest, rank)?;
        shm::put_signal(dest, source, self.target(&signal, word, rank)?, signal);
        Ok(())
    }

    fn target<O: Operation>(
        &self,
        operation: &O,
        address: usize,
        rank: isize,
    ) -> Result<Bytes<'a, O::Access>> {
        let pe = self.pe(rank)?;
        let span = self.memory.span(O::ARGUMENT, address, operation.extent())?;
        aligned(O::ARGUMENT, address, O::ALIGN)?;
        Ok(span.on(pe))
    }
}

/// Checks that `address` suits an atomic access of `align` bytes.
#[inline]
pub fn aligned(argument: &'static str, address: usize, align: usize) -> Result<()> {
    if address.is_multiple_of(align) {
        Ok(())
    } else {
        Err(Error::Misaligned { argument, address, align })
    }
}
