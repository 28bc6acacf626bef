//! Memory that other PEs can reach. This file has symmetric memory: it checks an address that the program
//! gives, and finds each peer's copy of it.

pub mod allocator;
pub mod backing;
pub mod huge_pages;
pub mod map;
pub mod objects;
pub mod pool;
pub mod regions;
pub mod statics;
pub mod symmetric;

pub use symmetric::Offset;

use crate::error::{Error, Result, cannot};
use crate::kernel::bytes::{Access, Bytes, Read, Write};
use crate::os::executable::is_in_executable;
use crate::os::stack;
use crate::pe::{Locality, Pe};
use crate::sync::lock;
use backing::CHUNK;
use map::{AddressMap, MapRegion};
use objects::Objects;
use statics::Statics;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use symmetric::{Span, SymmetricRegion};

/// The symmetric regions, as one PE sees them.
pub struct Memory {
    heap: Arc<SymmetricRegion>,
    /// The end of the last chunk that a block has ever reached. Accesses are checked against this and
    /// not against blocks, which is cheap, and lets through the small overruns of existing programs.
    heap_extent: AtomicUsize,
    /// For each block of the heap that holds several whole chunks, where those start and end.
    large_blocks: Mutex<BTreeMap<usize, usize>>,
    /// `None` if the PEs run different programs.
    statics: Option<Statics>,
    /// `None` unless accesses are checked against the program's own objects.
    objects: Option<Objects>,
}

/// A handle of a PE's memory, for the parts of the engine that are made before the memory is.
#[derive(Clone, Default)]
pub struct LateMemory(Arc<OnceLock<Arc<Memory>>>);

impl LateMemory {
    /// Supplies the memory.
    pub fn set(&self, memory: &Arc<Memory>) {
        self.0.get_or_init(|| memory.clone());
    }

    /// Whether it has been supplied.
    pub fn is_set(&self) -> bool {
        self.0.get().is_some()
    }

    /// The memory, which is there by the time that anything has an offset in it.
    #[inline]
    pub fn get(&self) -> &Memory {
        self.0.get().expect("the engine has started")
    }
}

impl Memory {
    /// Takes over the regions.
    pub fn new(
        mut heap: SymmetricRegion,
        statics: Option<Statics>,
        objects: Option<Objects>,
    ) -> Self {
        // Reading a page allocates it, and tools such as Valgrind read all that they can.
        let _ = heap.close();
        Self {
            heap: heap.into(),
            heap_extent: AtomicUsize::new(0),
            large_blocks: Mutex::default(),
            statics,
            objects,
        }
    }

    /// The symmetric heap.
    pub fn heap(&self) -> &Arc<SymmetricRegion> {
        &self.heap
    }

    /// The program's static data.
    pub fn statics(&self) -> Option<&Statics> {
        self.statics.as_ref()
    }

    /// This PE and its node.
    pub fn locality(&self) -> Locality {
        self.heap.locality()
    }

    /// The program's objects, if the job is checked.
    #[inline]
    pub fn objects(&self) -> Option<&Objects> {
        self.objects.as_ref()
    }

    /// Makes the first `extent` bytes of the heap accessible. One thread at a time calls it.
    pub(crate) fn extend_heap(&self, extent: usize) -> Result<()> {
        // Opening takes a system call for each PE, so it goes in doubling steps.
        let opened =
            |extent: usize| if extent == 0 { 0 } else { extent.next_power_of_two().max(16 << 20) };
        if opened(extent) > opened(self.heap_extent.load(Relaxed)) {
            self.heap.open(opened(extent)).map_err(cannot("open the symmetric heap"))?;
        }
        self.heap_extent.fetch_max(extent, Relaxed);
        Ok(())
    }

    /// Notes that these offsets of the heap are now one block, or that they hold no block any more.
    pub(crate) fn note_block(&self, offsets: Range<usize>, is_allocated: bool) {
        if offsets.len() > CHUNK {
            let mut blocks = lock(&self.large_blocks);
            blocks.extract_if(offsets.clone(), |_, _| true).for_each(drop);
            if is_allocated {
                blocks.insert(offsets.start.next_multiple_of(CHUNK), offsets.end / CHUNK * CHUNK);
            }
        }
    }

    fn large_block_at(&self, offset: usize) -> Option<Range<usize>> {
        let (&start, &end) = lock(&self.large_blocks).range(..=offset).next_back()?;
        (offset < end).then_some(start..end)
    }

    /// The offset of one of this PE's own writable symmetric bytes.
    fn own_offset(&self, address: usize) -> Option<Offset> {
        let statics = || {
            self.statics
                .as_ref()
                .filter(|statics| statics.shared().any(|pages| pages.contains(&address)))
        };
        let region =
            if self.heap_addresses().contains(&address) { &self.heap } else { statics()?.region() };
        Some(region.span::<Write>(address, 1).offset())
    }

    pub(crate) fn heap_addresses(&self) -> Range<usize> {
        self.heap.start()..self.heap.start() + self.heap_extent.load(Relaxed)
    }

    /// Brings a fast path's map up to date.
    pub fn describe<const HIGH: usize>(&self, map: &AddressMap<HIGH>) {
        if !self.locality().is_direct(self.locality().me()) {
            return;
        }
        map.set(MapRegion::Heap, &self.heap, self.heap_addresses());
        if let Some(statics) = &self.statics
            && let Some(addresses) = statics.shared().next()
        {
            map.set(MapRegion::Statics, statics.region(), addresses);
        }
        map.activate(self.heap.locality());
    }

    /// The symmetric object of `len` bytes at `address`, which an error calls `argument`.
    /// Any address will do for no bytes.
    #[inline(always)]
    pub fn span<A: Access>(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
    ) -> Result<Span<'_, A>> {
        let heap = self.heap_addresses();
        if heap.contains(&address) && len <= heap.end - address && self.objects.is_none() {
            return Ok(self.heap.span(address, len));
        }
        self.span_elsewhere(argument, address, len)
    }

    /// The symmetric byte at `address`, whether or not an object holds it.
    pub fn byte(&self, address: usize) -> Option<Span<'_, Read>> {
        self.span_in_region("", address, 1).ok()
    }

    #[inline(never)]
    fn span_elsewhere<A: Access>(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
    ) -> Result<Span<'_, A>> {
        if len > 0 {
            self.object_end(argument, address, len);
        }
        self.span_in_region(argument, address, len)
    }

    /// Under `--check`, returns the end of the object that holds these bytes, and ends the job if no one object
    /// holds them all.
    #[inline]
    fn object_end(&self, argument: &str, address: usize, len: usize) -> Option<usize> {
        let objects = self.objects.as_ref()?;
        match self.heap.own().contains(&address) {
            true => Some(objects.in_block(argument, address, len)),
            false => objects.in_variable(argument, address, len),
        }
    }

    /// Under `--check`, ends the job unless one object holds the `len` bytes at `offset`.
    pub fn check_bounds(&self, argument: &str, offset: Offset, len: usize) {
        if len > 0 {
            self.object_end(argument, self.span_at(offset, 1).local().start().addr(), len);
        }
    }

    /// The object at an offset that came from a span of this memory.
    #[inline]
    pub fn span_at(&self, offset: Offset, len: usize) -> Span<'_, Write> {
        if let Some(statics) = &self.statics
            && let Some(address) = statics.address_of(offset)
        {
            return statics.region().span(address, len);
        }
        self.heap.span(self.heap.start() + offset.0 as usize, len)
    }

    /// The PE and the offset of the symmetric bytes that this process maps at `address`.
    #[inline]
    pub fn locate(&self, address: usize, len: usize) -> Option<(Pe, Offset)> {
        self.heap
            .locate(address, len)
            .or_else(|| self.statics.as_ref()?.region().locate(address, len))
    }

    /// Like [`Self::locate`], but it leaves out static data that peers cannot reach.
    #[inline]
    pub fn locate_shared(&self, address: usize, len: usize) -> Option<(Pe, Offset)> {
        let statics = || self.statics.as_ref().filter(|statics| statics.is_shared());
        self.heap.locate(address, len).or_else(|| statics()?.region().locate(address, len))
    }

    /// Describes bytes of this process for a message. Symmetric bytes have the same name on every PE.
    pub fn name(&self, address: usize, len: usize) -> String {
        let Some((pe, offset)) = self.locate(address, len) else {
            return format!("{len} bytes at {address:#x}");
        };
        let own = self.span_at(offset, len).local().start().addr();
        let name = match self.heap.own().contains(&own) {
            true => self.objects.as_ref().and_then(|objects| objects.name_in_block(own, len)),
            false => objects::name_in_variable(own, len),
        };
        let region = if offset.0 < Offset::STATICS.0 { "symmetric heap" } else { "static data" };
        let first = offset.0 % Offset::STATICS.0;
        let name = name.unwrap_or_else(|| format!("{len} bytes at offset {first} of the {region}"));
        if pe == self.locality().me() { name } else { format!("{name} on {pe}") }
    }

    fn span_in_region<A: Access>(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
    ) -> Result<Span<'_, A>> {
        if len == 0 {
            return Ok(self.heap.span(self.heap.start(), 0));
        }
        let heap = self.heap_addresses();
        if heap.contains(&address) && len <= heap.end - address {
            return Ok(self.heap.span(address, len));
        }
        let past = |region| Error::PastTheEnd { argument, address, bytes: len, region };
        let mut place = "is in neither the symmetric heap nor the executable's static data";
        if let Some(statics) = &self.statics {
            if let Some(pages) = statics.shared().find(|pages| pages.contains(&address)) {
                let span = || statics.region().span(address, len);
                return (len <= pages.end - address).then(span).ok_or_else(|| past("static data"));
            }
            match statics.constant::<A>(address, len) {
                Some(Some(span)) => return Ok(span),
                Some(None) if A::WRITES => place = "is read-only",
                Some(None) => return Err(past("the program's constants")),
                None => {}
            }
        }
        if heap.contains(&address) {
            return Err(past("the symmetric heap"));
        } else if address == 0 {
            place = "is null, as after a failed allocation";
        } else if self.heap.own().contains(&address) {
            place = "is past the allocated part of the symmetric heap";
        } else if self.through_pointer(address, 0).is_some() {
            place = "is a peer's address, as from shmem_ptr";
        } else if stack::bounds().is_some_and(|stack| stack.contains(&address)) {
            place = "is on the stack";
        } else if self.statics.is_none() && is_in_executable(address) {
            return Err(Error::DifferentPrograms { argument, address });
        }
        Err(Error::NotSymmetric { argument, address, place })
    }

    /// The run of writable symmetric bytes that holds `offset`, if one does, and where it starts.
    pub fn run_around(&self, offset: Offset) -> Option<(Offset, Bytes<'_, Write>)> {
        let statics = self
            .statics
            .iter()
            .flat_map(|s| s.shared().map(|pages| s.region().span(pages.start, pages.len())));
        let heap = self
            .heap
            .span(self.heap.start(), self.heap_addresses().len().min(self.heap.own().len()));
        let holds = |run: &Span<Write>| offset.0.wrapping_sub(run.offset().0) < run.len() as u64;
        [heap].into_iter().chain(statics).find(holds).map(|run| (run.offset(), run.local()))
    }

    /// This PE's `len` bytes at `offset`, if they are all writable and symmetric.
    #[inline(always)]
    pub fn at(&self, offset: Offset, len: usize) -> Option<Bytes<'_, Write>> {
        let heap = self.heap_addresses().len().min(self.heap.own().len());
        if offset.0 < heap as u64 && len <= heap - offset.0 as usize {
            return Some(self.heap.span(self.heap.start() + offset.0 as usize, len).local());
        }
        self.at_in_run(offset, len)
    }

    #[inline(never)]
    fn at_in_run(&self, offset: Offset, len: usize) -> Option<Bytes<'_, Write>> {
        let (start, run) = self.run_around(offset)?;
        let skip = (offset.0 - start.0) as usize;
        (len <= run.len() - skip).then(|| run.part(skip, len))
    }

    /// The writable symmetric memory from `address` to the end of its region.
    pub fn room(&self, argument: &'static str, address: usize) -> Result<Span<'_, Write>> {
        let mut regions =
            self.statics.iter().flat_map(Statics::shared).chain([self.heap_addresses()]);
        let end = regions.find(|region| region.contains(&address)).map(|region| region.end);
        let end = end.map(|end| self.object_end(argument, address, 0).unwrap_or(end));
        // Any address will do for no bytes, and null is the usual one.
        self.span(argument, address, end.map_or(usize::from(address != 0), |end| end - address))
    }

    /// Memory to wait on: a symmetric object, or a peer's copy at an address from `shmem_ptr`.
    pub fn watched(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
    ) -> Result<Bytes<'_, Read>> {
        match self.through_pointer(address, len) {
            Some(bytes) if self.objects.is_none() || !self.heap.own().contains(&address) => {
                Ok(bytes)
            }
            _ => Ok(self.span(argument, address, len)?.local()),
        }
    }

    fn through_pointer(&self, address: usize, len: usize) -> Option<Bytes<'_, Read>> {
        let in_statics = || self.statics.as_ref()?.region().viewed(address, len);
        self.heap.viewed(address, len).or_else(in_statics)
    }
}
