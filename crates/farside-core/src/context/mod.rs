//! Contexts: operations by symmetric address and team rank, with every argument checked.
//!
//! A front end's fast path may bypass this module with an
//! [`AddressMap`](crate::memory::map::AddressMap). It falls back on a context whenever the map has
//! no entry for an address.

pub mod batch;
mod batch_ring;
pub mod route;
pub mod shared;
pub mod watch;

use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::Memory;
use crate::memory::symmetric::Span;
use crate::pe::{Pe, PeSet};
use crate::protocol::stream::{Action, Returns};
use crate::transport::shm::{Operation, Put, Signal};
use route::{Route, Routed};

/// Issues operations to the PEs of one team.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    memory: &'a Memory,
    pe_set: PeSet,
    /// How the context's operations reach their targets.
    pub route: Route<'a>,
}

impl<'a> Context<'a> {
    /// A context that numbers PEs by their rank in `pe_set`.
    pub fn new(memory: &'a Memory, pe_set: PeSet, route: Route<'a>) -> Self {
        Self { memory, pe_set, route }
    }

    /// Checks a rank that the program passed, and returns its PE.
    pub fn pe(&self, rank: isize) -> Result<Pe> {
        let size = self.pe_set.size();
        match self.pe_set.get(rank as usize) {
            Some(pe) => Ok(pe),
            None => Err(Error::NoSuchPe { argument: "pe", rank, size }),
        }
    }

    /// Applies `operation` to the copy of the symmetric `address` on the PE of `rank`.
    #[inline(always)]
    pub fn perform<O: Routed>(
        &self,
        operation: O,
        address: usize,
        rank: isize,
    ) -> Result<O::Output> {
        let pe = self.pe(rank)?;
        let target = self.target(&operation, address)?;
        Ok(self.route.perform(operation, target, pe))
    }

    /// Puts `source` at `dest`, then changes the signal at `word`. On error it does neither.
    ///
    /// # Safety
    /// If `returns` is [`Returns::Started`], `source` must stay valid until the next quiet or local
    /// completion.
    pub unsafe fn put_signal(
        &self,
        (dest, source): (usize, Bytes<'_, Read>),
        (word, signal): (usize, Signal),
        rank: isize,
        returns: Returns,
    ) -> Result<()> {
        let pe = self.pe(rank)?;
        let dest = self.target(&Put(source), dest)?;
        let word = self.target(&signal, word)?;
        match self.route.0.filter(|_| word.direct(pe).is_none()) {
            // SAFETY: the caller's promise.
            Some(stream) => unsafe {
                stream.issue(
                    pe,
                    dest.offset(),
                    Action::Put(source, Some((word.offset(), signal))),
                    returns,
                )
            },
            None => self.route.put_signal(dest, source, word, signal, pe),
        }
        Ok(())
    }

    #[inline]
    fn target<O: Operation>(&self, operation: &O, address: usize) -> Result<Span<'a, O::Access>> {
        let span = self.memory.span(O::ARGUMENT, address, operation.extent())?;
        aligned(O::ARGUMENT, address, O::ALIGN).map(|()| span)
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
