//! Indirect memory: symmetric memory that no peer's CPU maps. That is the device heap, and the buffers that the program has registered.
//!
//! No fast path finds such an address. The slow path looks here when the address is not in the heap or the static data, and then sends
//! the operation through one more layer of its stream. That layer hands the operation to its region.

use super::route::Route;
use crate::error::{Error, Fatal, Result};
use crate::kernel::bytes::{Access, Bytes, Read};
use crate::memory::symmetric::Span;
use crate::memory::{Memory, Offset};
use crate::pe::{Locality, Pe};
use crate::protocol::stream::{Action, Returns, Stream, StreamLayer};
use crate::transport::shm::Put;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

/// One region of indirect memory. It has the same length on every PE.
pub trait IndirectRegion: Send + Sync {
    /// Where this PE's copy is.
    fn addresses(&self) -> Range<usize>;

    /// Whether it is device memory, which not even this PE's CPU can address.
    fn is_on_device(&self) -> bool;

    /// Does `action`, which has no signal, at `offset` of the copy on `pe`. The action comes after the writes to `pe` that a fence on
    /// `route` has ordered, and is complete by the next quiet of `route`. Its local buffer is free when this returns.
    fn perform(&self, route: Route, pe: Pe, offset: usize, action: Action) -> Result<()>;
}

/// One PE's indirect memory.
pub struct IndirectMemory {
    memory: Arc<Memory>,
    /// By the address of their end.
    regions: RwLock<BTreeMap<usize, Arc<dyn IndirectRegion>>>,
    fatal: Fatal,
}

impl IndirectMemory {
    pub(crate) fn new(memory: Arc<Memory>, fatal: Fatal) -> Self {
        Self { memory, regions: RwLock::default(), fatal }
    }

    /// Adds a region that overlaps no other. A device heap replaces the one before it.
    pub fn add(&self, region: Arc<dyn IndirectRegion>) {
        let mut regions = self.regions.write().unwrap_or_else(PoisonError::into_inner);
        regions.retain(|_, other| !(region.is_on_device() && other.is_on_device()));
        regions.insert(region.addresses().end, region);
    }

    /// Removes the region that has these addresses.
    pub fn remove(&self, addresses: Range<usize>) {
        self.regions.write().unwrap_or_else(PoisonError::into_inner).remove(&addresses.end);
    }

    /// The first region that holds any of the `len` bytes at `address`.
    pub fn find(&self, address: usize, len: usize) -> Option<Arc<dyn IndirectRegion>> {
        let regions = self.regions.read().unwrap_or_else(PoisonError::into_inner);
        let (_, region) = regions.range(address.checked_add(1)?..).next()?;
        (len > 0 && region.addresses().start < address.saturating_add(len)).then(|| region.clone())
    }

    /// The region that holds all these bytes. If they start in none, it returns the error that they have caused `elsewhere`.
    fn holding(
        &self,
        (argument, address, len): (&'static str, usize, usize),
        elsewhere: Error,
    ) -> Result<Arc<dyn IndirectRegion>> {
        let region = self.find(address, 1).ok_or(elsewhere)?;
        if len <= region.addresses().end - address {
            return Ok(region);
        }
        let region = if region.is_on_device() { "the device heap" } else { "a registered buffer" };
        Err(Error::PastTheEnd { argument, address, bytes: len, region })
    }

    /// The symmetric object of `len` bytes at `address`, in indirect memory or not. In indirect memory, its operations need a stream with this module's layer.
    ///
    /// # Safety
    /// [`Span::local`] is not called on the result.
    #[cold]
    #[inline(never)]
    pub unsafe fn span<A: Access>(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
    ) -> Result<Span<'_, A>> {
        self.memory.span(argument, address, len).or_else(|error| {
            self.holding((argument, address, len), error)?;
            // SAFETY: in that locality every PE is on another node.
            Ok(unsafe {
                Span::off_node(Offset(Offset::INDIRECT.0 + address as u64), len, Locality::NOWHERE)
            })
        })
    }

    /// Memory to wait on: a symmetric object, a peer's copy at an address from `shmem_ptr`, or bytes of a registered buffer.
    pub fn watched(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
    ) -> Result<Bytes<'_, Read>> {
        self.memory.watched(argument, address, len).or_else(|error| {
            if self.holding((argument, address, len), error)?.is_on_device() {
                return Err(Error::OnDevice { argument, address });
            }
            // SAFETY: the program keeps a buffer for as long as it is registered, and unregisters none that a wait is using.
            Ok(unsafe { Bytes::new(std::ptr::with_exposed_provenance(address), len) })
        })
    }

    /// A stream that reaches indirect memory, and leaves all else to the route `below`.
    #[cold]
    pub(crate) fn layer(self: &Arc<Self>, below: Route) -> Stream {
        Stream(Arc::new(IndirectLayer { indirect: self.clone(), below: below.0.cloned() }))
    }
}

struct IndirectLayer {
    indirect: Arc<IndirectMemory>,
    below: Option<Stream>,
}

impl IndirectLayer {
    fn below(&self) -> Route<'_> {
        Route(self.below.as_ref())
    }

    fn perform(&self, pe: Pe, address: usize, action: Action) {
        let gone = Error::NotSymmetric {
            argument: "the address",
            address,
            place: "is no longer registered",
        };
        let outcome = self
            .indirect
            .holding(("the address", address, action.extent()), gone)
            .and_then(|region| {
                region.perform(self.below(), pe, address - region.addresses().start, action)
            });
        outcome.unwrap_or_else(|error| (self.indirect.fatal)(Some(&error)));
    }
}

impl StreamLayer for IndirectLayer {
    unsafe fn issue(&self, pe: Pe, offset: Offset, action: Action, returns: Returns) {
        let (below, memory) = (self.below(), &self.indirect.memory);
        match (action, offset.indirect_address()) {
            (Action::Put(source, Some((word, signal))), dest)
                if dest.or(word.indirect_address()).is_some() =>
            {
                match dest {
                    Some(address) => self.perform(pe, address, Action::Put(source, None)),
                    None => below.perform(Put(source), memory.span_at(offset, source.len()), pe),
                }
                below.fence();
                match word.indirect_address() {
                    Some(address) => {
                        self.perform(pe, address, Action::Atomic(8, signal.into(), None))
                    }
                    None => below.perform(signal, memory.span_at(word, 8), pe),
                }
            }
            (_, Some(address)) => self.perform(pe, address, action),
            // SAFETY: the caller's promise.
            (_, None) => unsafe {
                below.off_node(offset, pe).stream.issue(pe, offset, action, returns)
            },
        }
    }

    fn fence(&self) {
        self.below().fence();
    }

    fn flush(&self) {
        if let Some(below) = &self.below {
            below.flush();
        }
    }

    fn free_sources(&self) {
        if let Some(below) = &self.below {
            below.free_sources();
        }
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        if let Some(below) = &self.below {
            below.quiet_on(chosen);
        }
    }
}
