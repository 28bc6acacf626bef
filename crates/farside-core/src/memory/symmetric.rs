//! The heap or the static data of a node's PEs: equal parts of the node's file, one for each PE. Each PE maps
//! all the parts at a fixed stride, and that mapping is its *view*.

use crate::kernel::bytes::{Access, Bytes, Read};
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, Mapping, Sharing, map_over};
use crate::pe::{Locality, Pe, PeSet};
use crate::topology::numa::place_near_caller;
use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

/// Where a symmetric byte is, in a form that is the same on every PE. The high bits say whether it is in
/// the heap, the static data or the device heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Offset(pub u64);

impl Offset {
    /// The start of the static data. The heap starts at 0.
    pub const STATICS: Self = Self(1 << 55);
    /// The start of the device heap, which only a GPU can address.
    pub const DEVICE: Self = Self(1 << 54);

    /// Marks an address of this process in [indirect memory](crate::context::indirect). Such an offset is never sent to a peer.
    pub(crate) const INDIRECT: Self = Self(1 << 63);

    /// The address that it stands for, if it is in indirect memory.
    pub(crate) fn indirect_address(self) -> Option<usize> {
        self.0.checked_sub(Self::INDIRECT.0).map(|address| address as usize)
    }

    /// Whether it is in the device heap.
    #[inline(always)]
    pub fn is_on_device(self) -> bool {
        self.0 & Self::DEVICE.0 != 0
    }
}

/// Memory that every PE has, and that every PE can reach.
pub struct SymmetricRegion {
    file: Arc<SharedFile>,
    /// Where the first PE's part lies in the file.
    offset: usize,
    view: Mapping,
    stride: usize,
    /// The address at which the program knows this PE's part.
    start: usize,
    first_offset: Offset,
    locality: Locality,
}

impl SymmetricRegion {
    /// Maps the file's next section as one part of `stride` bytes for each PE of the node.
    /// This PE's part starts at a multiple of `align`.
    pub fn map(
        file: &Arc<SharedFile>,
        locality: Locality,
        stride: usize,
        align: usize,
    ) -> io::Result<Self> {
        let len = stride.checked_mul(locality.node().size()).filter(|&len| len < 1 << 62);
        let (view, offset) = file.map_section(
            len.ok_or(io::ErrorKind::OutOfMemory)?,
            Alignment { offset: locality.index() * stride, align },
        )?;
        let start = view.start() + locality.index() * stride;
        // A peer's put is often the first touch of a page.
        place_near_caller(start..start + stride);
        Ok(Self {
            file: file.clone(),
            offset,
            view,
            stride,
            start,
            first_offset: Offset(0),
            locality,
        })
    }

    /// The same region as static data, whose own part the program knows at `start`.
    pub(super) fn known_at(self, start: usize, first_offset: Offset) -> Self {
        Self { start, first_offset, ..self }
    }

    /// The address of this PE's part.
    #[inline]
    pub fn start(&self) -> usize {
        self.start
    }

    /// The addresses of this PE's part.
    pub fn own(&self) -> Range<usize> {
        self.start..self.start + self.stride
    }

    pub(super) fn locality(&self) -> Locality {
        self.locality
    }

    pub(super) fn stride(&self) -> usize {
        self.stride
    }

    pub(super) fn file(&self) -> &SharedFile {
        &self.file
    }

    /// Where the byte at `address` of this PE's part lies in the file.
    pub(super) fn file_offset(&self, address: usize) -> usize {
        self.offset + self.locality.index() * self.stride + (address - self.start)
    }

    /// Where the view has the node's first PE's copy of the byte at `address`.
    #[inline]
    pub(super) fn first(&self, address: usize) -> usize {
        self.view.start() + (address - self.start)
    }

    /// Bytes of this PE's part, as its peers see them.
    pub(super) fn own_in_view(&self, address: usize, len: usize) -> Bytes<'_, Read> {
        self.view.bytes().part(self.file_offset(address) - self.offset, len).readable()
    }

    /// Makes every PE's part inaccessible. No span exists meanwhile, and [`Memory`](super::Memory) later hands
    /// out spans only of what it has opened.
    pub(super) fn close(&mut self) -> io::Result<()> {
        let all = 0..self.locality.node().size() * self.stride;
        // SAFETY: see above.
        unsafe { self.view.forbid_access(all) }
    }

    /// Makes the first `len` bytes of every PE's part accessible.
    pub(super) fn open(&self, len: usize) -> io::Result<()> {
        let len = len.min(self.stride);
        (0..self.locality.node().size())
            .try_for_each(|pe| self.view.allow_access(pe * self.stride..pe * self.stride + len))
    }

    /// Where these offsets of this PE's part lie in the view. They are cut off at the part's end.
    fn in_view(&self, offsets: Range<usize>) -> Range<usize> {
        let start = self.locality.index() * self.stride;
        start + offsets.start.min(self.stride)..start + offsets.end.min(self.stride)
    }

    fn in_file(&self, offsets: Range<usize>) -> Range<usize> {
        let Range { start, end } = self.in_view(offsets);
        self.offset + start..self.offset + end
    }

    /// Says whether core dumps include these offsets of this PE's part.
    pub(super) fn set_dumped(&self, offsets: Range<usize>, is_dumped: bool) {
        match is_dumped {
            true => self.view.dump(self.in_view(offsets)),
            false => self.view.undump(self.in_view(offsets)),
        }
    }

    /// Gives memory to these offsets of this PE's part.
    pub(super) fn commit(&self, offsets: Range<usize>) -> io::Result<()> {
        self.file.commit(self.in_file(offsets))
    }

    /// Gives the memory of these offsets back to the system, and returns whether it could.
    pub(super) fn release(&self, offsets: Range<usize>) -> bool {
        self.view.remove(self.in_view(offsets))
    }

    /// Pieces of these offsets of this PE's part that cover the touched pages, as in [`SharedFile::touched`].
    pub(super) fn touched(
        &self,
        offsets: Range<usize>,
        step: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        let start = self.in_file(0..0).start;
        self.file
            .touched(self.in_file(offsets), step)
            .map(move |piece| piece.start - start..piece.end - start)
    }

    /// How many small pages have memory, in the huge page at this offset of this PE's part.
    pub(super) fn resident(&self, offset: usize) -> usize {
        self.view.resident(self.in_view(offset..offset).start)
    }

    /// Tries to turn the small pages at this offset into one huge page.
    pub(super) fn make_huge(&self, offset: usize) -> bool {
        self.view.make_huge(self.in_view(offset..offset).start)
    }

    /// Maps this PE's part of the file over the program's `addresses`.
    ///
    /// # Safety
    /// The program can go on with what the file holds there.
    pub(crate) unsafe fn map_own(
        &self,
        addresses: Range<usize>,
        sharing: Sharing,
    ) -> io::Result<()> {
        let offset = self.file_offset(addresses.start);
        // SAFETY: the caller's promise.
        unsafe { map_over(addresses, self.file.fd()?, offset, sharing) }
    }

    /// The object at these addresses of this PE's part.
    #[inline(always)]
    pub(crate) fn span<A>(&self, address: usize, len: usize) -> Span<'_, A> {
        let Self { stride, locality, .. } = *self;
        assert!(address - self.start + len <= stride);
        Span {
            local: address,
            first: self.first(address),
            offset: Offset(self.first_offset.0 + (address - self.start) as u64),
            stride,
            len,
            locality,
            region: PhantomData,
        }
    }

    /// These addresses, if they lie in the view of all PEs' parts.
    pub(super) fn viewed(&self, address: usize, len: usize) -> Option<Bytes<'_, Read>> {
        let (view, offset) = (self.view.bytes(), address.wrapping_sub(self.view.start()));
        (offset < view.len() && len <= view.len() - offset)
            .then(|| view.part(offset, len).readable())
    }

    /// The PE whose part holds `len` bytes at an address of this process, and where in that part.
    #[inline]
    pub(super) fn locate(&self, address: usize, len: usize) -> Option<(Pe, Offset)> {
        let (index, skip) = match address.wrapping_sub(self.view.start()) {
            _ if self.own().contains(&address) => (self.locality.index(), address - self.start),
            skip if skip < self.locality.node().size() * self.stride => {
                (skip / self.stride, skip % self.stride)
            }
            _ => return None,
        };
        (len <= self.stride - skip)
            .then(|| (self.locality.node().pe(index), Offset(self.first_offset.0 + skip as u64)))
    }

    /// An object that is the same on every PE, so that this PE's copy serves for all.
    pub(super) fn span_of_constant<A: Access>(&self, address: usize, len: usize) -> Span<'_, A> {
        assert!(!A::WRITES);
        let locality = self.locality.widened();
        Span {
            local: address,
            first: address,
            offset: Offset(0),
            stride: 0,
            len,
            locality,
            region: PhantomData,
        }
    }
}

/// A symmetric object: the same bytes of one region, on every PE.
#[derive(Clone, Copy)]
pub struct Span<'a, A> {
    local: usize,
    first: usize,
    offset: Offset,
    stride: usize,
    len: usize,
    locality: Locality,
    region: PhantomData<(&'a SymmetricRegion, A)>,
}

impl<'a, A: Access> Span<'a, A> {
    /// Bytes of this process that need not be symmetric. Whichever PE an operation names, it gets these bytes.
    #[inline]
    pub fn private(bytes: Bytes<'a, A>) -> Self {
        let (local, len) = (bytes.start().expose_provenance(), bytes.len());
        Self {
            local,
            first: local,
            offset: Offset(0),
            stride: 0,
            len,
            locality: Locality::EVERYWHERE,
            region: PhantomData,
        }
    }

    /// The `len` bytes at `offset` on the PEs of other nodes. This process need not map them.
    ///
    /// # Safety
    /// The result is used only for operations on PEs that are not on the node of `locality`.
    pub unsafe fn off_node(offset: Offset, len: usize, locality: Locality) -> Self {
        Self { local: 0, first: 0, offset, stride: len.max(1), len, locality, region: PhantomData }
    }

    /// The same object, for any time.
    ///
    /// # Safety
    /// The result is not used after `'a`.
    #[inline]
    pub unsafe fn unbound(self) -> Span<'static, A> {
        let Self { local, first, offset, stride, len, locality, .. } = self;
        Span { local, first, offset, stride, len, locality, region: PhantomData }
    }

    /// The bytes on each PE.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it starts.
    #[inline]
    pub fn offset(&self) -> Offset {
        self.offset
    }

    /// The PEs that have it.
    #[inline]
    pub fn world(&self) -> PeSet {
        self.locality.world()
    }

    /// This PE.
    #[inline]
    pub fn owner(&self) -> Pe {
        self.locality.me()
    }

    /// The `len` bytes from `offset` on. Panics if they are not all inside.
    #[inline]
    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        let (local, first) = (self.local + offset, self.first + offset);
        Self { local, first, offset: Offset(self.offset.0 + offset as u64), len, ..*self }
    }

    /// The same object, for reading.
    #[inline]
    pub fn readable(&self) -> Span<'a, Read> {
        let Self { local, first, offset, stride, len, locality, .. } = *self;
        Span { local, first, offset, stride, len, locality, region: PhantomData }
    }

    /// The object on this PE, at the address that the program knows.
    #[inline]
    pub fn local(&self) -> Bytes<'a, A> {
        self.at(self.local)
    }

    /// The object on `pe`, if that is on this node.
    #[inline(always)]
    pub fn on_node(&self, pe: Pe) -> Option<Bytes<'a, A>> {
        self.locality.index_of(pe).map(|index| self.copy_on(pe, index))
    }

    /// The object on `pe`, if the program's operations on that PE are plain loads and stores.
    #[inline(always)]
    pub fn direct(&self, pe: Pe) -> Option<Bytes<'a, A>> {
        self.locality.direct_index(pe).map(|index| self.copy_on(pe, index))
    }

    /// Whether it came from [`Self::private`], or is a constant that every PE has.
    #[inline]
    pub fn is_private(&self) -> bool {
        self.stride == 0
    }

    #[inline(always)]
    fn copy_on(&self, pe: Pe, index: usize) -> Bytes<'a, A> {
        self.at(if pe == self.locality.me() {
            self.local
        } else {
            self.first + index * self.stride
        })
    }

    /// The object on a PE that is known to be on this node.
    #[inline(always)]
    pub fn on(&self, pe: Pe) -> Bytes<'a, A> {
        self.on_node(pe).expect("the PE is on this node")
    }

    #[inline]
    fn at(&self, address: usize) -> Bytes<'a, A> {
        // SAFETY: each constructor has checked these `len` bytes, or taken them from a range that lasts for `'a`.
        unsafe { Bytes::new(std::ptr::with_exposed_provenance(address), self.len) }
    }
}
