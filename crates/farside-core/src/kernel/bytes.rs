//! Ranges of memory that other PEs may be reading or writing.
//!
//! Every copy that may race goes through this module. Such memory never gets a Rust reference,
//! except to an atomic. Bulk copies move it as `MaybeUninit` bytes through raw pointers, and no
//! address or branch of the engine depends on those bytes, apart from the checker's comparisons. So
//! a program that races gets a mixture of old and new bytes, as it would from a network card, and
//! nothing worse.
//!
//! Invariant: every byte of a [`Bytes`] is initialised by the time that it is read. Each safe
//! constructor ensures this by itself, and each unsafe one leaves it to its caller.

use crate::sync::atomic::Scalar;
use bytemuck::Pod;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Whether a range may be written.
pub trait Access: Copy + 'static {
    /// True for [`Write`].
    const WRITES: bool;
}

/// Marks a range that is only read.
#[derive(Clone, Copy)]
pub struct Read;

/// Marks a range that is read and written.
#[derive(Clone, Copy)]
pub struct Write;

impl Access for Read {
    const WRITES: bool = false;
}

impl Access for Write {
    const WRITES: bool = true;
}

/// A range of bytes that stays mapped for `'a`.
#[derive(Clone, Copy)]
pub struct Bytes<'a, A> {
    start: *mut u8,
    len: usize,
    access: PhantomData<(&'a (), A)>,
}

// SAFETY: a range is only an address and a length, and every access through it allows for races.
unsafe impl<A> Send for Bytes<'_, A> {}
// SAFETY: as above.
unsafe impl<A> Sync for Bytes<'_, A> {}

impl<'a, A: Access> Bytes<'a, A> {
    /// The `len` bytes at `start`.
    ///
    /// # Safety
    /// Unless `len` is 0, the bytes allow access `A` for `'a`, and no Rust reference forbids that
    /// access. Each byte is initialised before it is read. Memory that comes from a C program, the
    /// kernel or a device counts as initialised.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { start: start.cast_mut(), len, access: PhantomData }
    }

    /// The address of the first byte.
    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    /// The number of bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the range has no bytes.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes from `offset` on. Panics if they are not all inside.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        Self { start: self.start.wrapping_add(offset), len, ..self }
    }

    /// Whether some byte is in both ranges.
    #[inline(always)]
    pub fn overlaps<B: Access>(self, other: Bytes<B>) -> bool {
        let (start, other_start) = (self.start.addr(), other.start.addr());
        start.max(other_start) < (start + self.len).min(other_start + other.len)
    }

    /// Whether the ranges overlap but start at different addresses, so that an operation is not
    /// simply in place.
    #[inline(always)]
    pub fn overlaps_shifted<B: Access>(self, other: Bytes<B>) -> bool {
        self.start != other.start && self.overlaps(other)
    }

    /// The same range, with its lifetime erased.
    ///
    /// # Safety
    /// The result is not used after `'a`.
    #[inline(always)]
    pub unsafe fn unbound(self) -> Bytes<'static, A> {
        Bytes { start: self.start, len: self.len, access: PhantomData }
    }

    /// The same range, for reading.
    #[inline(always)]
    pub fn readable(self) -> Bytes<'a, Read> {
        Bytes { start: self.start, len: self.len, access: PhantomData }
    }

    /// Copies the range to a private buffer one piece at a time, and calls `each` with the piece's
    /// offset and that copy.
    fn for_each_piece(self, mut each: impl FnMut(usize, &[u8])) {
        let mut piece = [0u8; 1024];
        for offset in (0..self.len).step_by(piece.len()) {
            let len = piece.len().min(self.len - offset);
            Bytes::of_mut(&mut piece[..len]).copy_from(self.part(offset, len));
            each(offset, &piece[..len]);
        }
    }

    /// A hash of the contents.
    pub fn digest(self) -> u64 {
        let mut digest = 0;
        self.for_each_piece(|_, piece| {
            digest = xxhash_rust::xxh3::xxh3_64_with_seed(piece, digest)
        });
        digest
    }

    /// Whether the contents equal those of `other`, which has the same length.
    pub fn equals(self, other: Bytes<Read>) -> bool {
        let mut is_equal = true;
        self.for_each_piece(|offset, mine| {
            other.part(offset, mine.len()).for_each_piece(|_, theirs| is_equal &= mine == theirs)
        });
        is_equal
    }

    #[inline(always)]
    fn atomic_ref<T: Scalar>(self) -> &'a T::Atomic {
        assert!(self.len == size_of::<T>() && self.start.addr().is_multiple_of(size_of::<T>()));
        // SAFETY: the range is mapped for `'a`, and has the size and alignment that `Scalar`
        // promises are all an atomic needs.
        unsafe { &*self.start.cast() }
    }

    /// Reads the range with an acquiring load. Panics unless the range is one aligned `T`.
    #[inline(always)]
    pub fn load<T: Scalar>(self) -> T {
        T::load(self.atomic_ref::<T>(), crate::sync::atomic::Ordering::Acquire)
    }
}

impl<'a> Bytes<'a, Read> {
    /// The range as an atomic. Panics unless the range is one aligned 64-bit word.
    ///
    /// # Safety
    /// The result is only loaded from, since the memory may be read-only.
    pub unsafe fn as_atomic(self) -> &'a std::sync::atomic::AtomicU64 {
        assert!(self.len == 8 && self.start.addr().is_multiple_of(8));
        // SAFETY: the range is mapped for `'a`, and has an atomic's size and alignment.
        unsafe { &*self.start.cast() }
    }

    /// The memory of a private slice.
    #[inline(always)]
    pub fn of<T: Pod>(slice: &'a [T]) -> Self {
        // SAFETY: the borrow keeps the slice readable, and a `Pod` type has no padding.
        unsafe { Self::new(slice.as_ptr().cast(), size_of_val(slice)) }
    }

    /// The memory of atomic words, which other threads or a device may go on writing.
    #[inline(always)]
    pub fn of_atomics(words: &'a [std::sync::atomic::AtomicU64]) -> Self {
        // SAFETY: the borrow keeps the words readable, and all their bytes are initialised.
        unsafe { Self::new(words.as_ptr().cast(), size_of_val(words)) }
    }

    /// The memory of a private buffer that started uninitialised and has been filled since.
    ///
    /// # Safety
    /// Every byte of `slice` is initialised.
    #[inline(always)]
    pub unsafe fn of_filled(slice: &'a [MaybeUninit<u8>]) -> Self {
        // SAFETY: the borrow keeps the slice readable, and the caller has initialised it.
        unsafe { Self::new(slice.as_ptr().cast(), slice.len()) }
    }
}

impl<'a> Bytes<'a, Write> {
    /// The memory of a private slice.
    #[inline(always)]
    pub fn of_mut<T: Pod>(slice: &'a mut [T]) -> Self {
        // SAFETY: the borrow is exclusive, and any bits make plain data.
        unsafe { Self::new(slice.as_mut_ptr().cast(), size_of_val(slice)) }
    }

    /// The memory of a private buffer that may be uninitialised.
    ///
    /// # Safety
    /// No byte is read through the result before that byte has been written. Loading, hashing,
    /// comparing, folding and copying from the range all count as reads.
    #[inline(always)]
    pub unsafe fn of_uninit(slice: &'a mut [MaybeUninit<u8>]) -> Self {
        // SAFETY: the borrow is exclusive, and the caller writes each byte before reading it.
        unsafe { Self::new(slice.as_mut_ptr().cast(), slice.len()) }
    }

    /// The range as an atomic. Panics unless the range is one aligned `T`.
    #[inline(always)]
    pub fn atomic<T: Scalar>(self) -> &'a T::Atomic {
        self.atomic_ref::<T>()
    }

    /// The range as atomic words. Panics unless the range is aligned to 8 bytes.
    #[inline]
    pub fn words(self) -> &'a [std::sync::atomic::AtomicU64] {
        assert!(self.start.addr().is_multiple_of(8) && !self.start.is_null());
        // SAFETY: the range is mapped for `'a`, and atomics allow any bits and any writer.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len / 8) }
    }

    /// Copies a range of the same length, which may overlap this one. A later release store orders
    /// the whole copy, at every size. A copy of 1, 2, 4 or 8 bytes is a single store.
    #[inline(always)]
    pub fn copy_from<A: Access>(self, source: Bytes<'_, A>) {
        assert!(self.len == source.len);
        // SAFETY: both ranges hold `len` bytes and allow the access.
        unsafe { super::copy::copy(self.start, source.start, self.len) }
    }

    /// Copies the offsets `piece` from `source`, which has this range's length and does not overlap
    /// it. The length of the whole range decides whether the copy bypasses the caches.
    pub fn copy_piece_from(self, source: Bytes<'_, Read>, piece: Range<usize>) {
        assert!(self.len == source.len);
        assert!(self.start.addr().abs_diff(source.start.addr()) >= self.len);
        let (to, from) =
            (self.part(piece.start, piece.len()), source.part(piece.start, piece.len()));
        if self.len < super::copy::UNCACHED_MIN {
            return to.copy_from(from);
        }
        // SAFETY: both pieces hold `len` bytes, allow the access, and do not overlap.
        unsafe { super::copy::copy_uncached(to.start, from.start, to.len) }
    }

    /// Sets every byte to 0.
    pub fn zero(self) {
        // SAFETY: the range is writable, and an empty write needs no valid pointer.
        unsafe { self.start.write_bytes(0, self.len) }
    }
}

/// A private buffer on the process's heap, which starts on a cache line.
pub struct Scratch(Vec<MaybeUninit<u8>>);

impl Scratch {
    const ALIGN: usize = 64;

    /// Room for `len` uninitialised bytes.
    ///
    /// # Safety
    /// No byte of [`Self::bytes`] is read before it has been written, as for [`Bytes::of_uninit`].
    pub unsafe fn new(len: usize) -> Self {
        Self(Box::new_uninit_slice(len.saturating_add(Self::ALIGN)).into_vec())
    }

    /// A copy of `source`.
    pub fn copy_of(source: Bytes<Read>) -> Self {
        // SAFETY: the next line writes every byte.
        let mut copy = unsafe { Self::new(source.len()) };
        copy.bytes().copy_from(source);
        copy
    }

    /// The buffer's bytes. Their address does not change when the `Scratch` moves.
    pub fn bytes(&mut self) -> Bytes<'_, Write> {
        // SAFETY: only the aligned part is handed out, and the contract of `new` covers that part.
        let all = unsafe { Bytes::of_uninit(&mut self.0) };
        all.part(all.start.addr().wrapping_neg() % Self::ALIGN, all.len - Self::ALIGN)
    }
}

/// Starts to fetch the cache line at `address` for writing.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch changes nothing and never faults. A CPU that lacks the instruction ignores
    // it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address.addr(), options(nostack, nomem, preserves_flags));
    }
}
