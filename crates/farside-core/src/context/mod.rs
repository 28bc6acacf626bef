//! Contexts: operations by symmetric address and team rank, with every argument checked.
//!
//! A front end's fast path may bypass this module with an
//! [`AddressMap`](crate::memory::map::AddressMap). It falls back on a context whenever the map has
//! no entry for an address.

pub mod batch;
mod batch_ring;
pub mod indirect;
pub mod route;
pub mod shared;
pub mod watch;

use crate::error::{Error, Result};
use crate::kernel::bytes::{Bytes, Read};
use crate::memory::symmetric::Span;
use crate::memory::{Memory, Offset};
use crate::pe::{Pe, PeSet};
use crate::protocol::stream::{Action, Returns};
use crate::transport::shm::{Operation, Put, Signal};
use indirect::IndirectMemory;
use route::{Route, Routed};
use std::sync::Arc;

/// Issues operations to the PEs of one team.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    memory: &'a Memory,
    indirect: &'a Arc<IndirectMemory>,
    pe_set: &'a PeSet,
    /// How the context's operations reach their targets.
    pub route: Route<'a>,
}

impl<'a> Context<'a> {
    /// A context that numbers PEs by their rank in `pe_set`.
    pub fn new(
        memory: &'a Memory,
        indirect: &'a Arc<IndirectMemory>,
        pe_set: &'a PeSet,
        route: Route<'a>,
    ) -> Self {
        Self { memory, indirect, pe_set, route }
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
        match self.target(&operation, address) {
            Ok(target) => Ok(self.route.perform(operation, target, pe)),
            Err(_) => self.perform_indirectly(operation, address, pe),
        }
    }

    #[cold]
    #[inline(never)]
    fn perform_indirectly<O: Routed>(
        &self,
        operation: O,
        address: usize,
        pe: Pe,
    ) -> Result<O::Output> {
        let offset = self.any_offset(&operation, address)?;
        Ok(operation.send(Route(Some(&self.indirect.layer(self.route))).off_node(offset, pe)))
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
        let (Ok(dest), Ok(word)) = (self.target(&Put(source), dest), self.target(&signal, word))
        else {
            let (dest, word) =
                (self.any_offset(&Put(source), dest)?, self.any_offset(&signal, word)?);
            self.indirect.layer(self.route).perform(
                pe,
                dest,
                Action::Put(source, Some((word, signal))),
            );
            return Ok(());
        };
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

    /// The offset of a target that may be in indirect memory.
    fn any_offset<O: Operation>(&self, operation: &O, address: usize) -> Result<Offset> {
        // SAFETY: only the offset is used.
        let span =
            unsafe { self.indirect.span::<O::Access>(O::ARGUMENT, address, operation.extent()) }?;
        aligned(O::ARGUMENT, address, O::ALIGN).map(|()| span.offset())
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
