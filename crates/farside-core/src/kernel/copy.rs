//! The contiguous copy kernel.

use std::mem::MaybeUninit;

/// Copies `len` bytes between ranges that may overlap.
///
/// # Safety
/// `from` is readable and `to` is writable for `len` bytes.
#[inline(always)]
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: each arm stays within `len` bytes, which the caller vouches for.
    unsafe {
        match len {
            65.. => copy_long(to, from, len),
            33.. => copy_words::<Vector, 4>(to, from, [0, 16, len - 32, len - 16]),
            17.. => copy_words::<Vector, 2>(to, from, [0, len - 16]),
            9.. => copy_words::<u64, 2>(to, from, [0, len - 8]),
            // Old programs put a flag as one element. The C library's `memcpy` would store it
            // twice, and the second store could undo the receiver's reset.
            8 => copy_words::<u64, 1>(to, from, [0]),
            5.. => copy_words::<u32, 2>(to, from, [0, len - 4]),
            4 => copy_words::<u32, 1>(to, from, [0]),
            3 => copy_words::<u16, 2>(to, from, [0, len - 2]),
            2 => copy_words::<u16, 1>(to, from, [0]),
            1 => copy_words::<u8, 1>(to, from, [0]),
            0 => {}
        }
    }
}

/// Sixteen bytes in a vector register.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint8x16_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Vector = u128;

/// Reads a `T` at each offset, and only then writes them all, so the ranges may overlap.
///
/// # Safety
/// As for [`copy`], for the `T` at each offset.
#[inline(always)]
unsafe fn copy_words<T, const N: usize>(to: *mut u8, from: *const u8, offsets: [usize; N]) {
    // SAFETY: the caller's promise.
    unsafe {
        let values =
            offsets.map(|offset| from.add(offset).cast::<MaybeUninit<T>>().read_unaligned());
        for (offset, value) in offsets.into_iter().zip(values) {
            to.add(offset).cast::<MaybeUninit<T>>().write_unaligned(value);
        }
    }
}

/// No `memmove` uses non-temporal stores for a copy shorter than this, so such a copy needs no
/// fence.
const FENCED_MIN: usize = 16 << 10;

/// A copy of these lengths fits the last-level cache, and is cut into pieces that fit the
/// second-level cache. On AMD's CPUs the C library uses its fastest loop only for pieces that
/// short.
const PIECEWISE: std::ops::Range<usize> = 2 * PIECE..UNCACHED_MIN;
const PIECE: usize = 128 << 10;

/// A copy this long evicts its own data from the last-level cache, so it should [bypass the
/// caches](copy_uncached). The C library's threshold comes from the cache of the whole socket, but
/// a virtual machine or one PE among many gets only a part of that cache.
pub const UNCACHED_MIN: usize = 24 << 20;

/// # Safety
/// As for [`copy`].
#[inline(always)]
unsafe fn copy_long(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { if len < FENCED_MIN { from.copy_to(to, len) } else { copy_fenced(to, from, len) } }
}

/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn copy_fenced(to: *mut u8, from: *const u8, len: usize) {
    let is_disjoint = to.addr().abs_diff(from.addr()) >= len;
    // SAFETY: the caller's promise. Only ranges that do not overlap bypass the caches or are cut
    // into pieces.
    unsafe {
        if is_disjoint && len >= UNCACHED_MIN {
            return copy_uncached(to, from, len);
        }
        let step = if is_disjoint && PIECEWISE.contains(&len) { PIECE } else { len };
        (0..len)
            .step_by(step)
            .for_each(|done| from.add(done).copy_to(to.add(done), step.min(len - done)));
    }
    store_fence();
}

/// Copies with non-temporal stores on x86-64 and AArch64, and with a plain copy on other CPUs.
///
/// # Safety
/// As for [`copy`], and the ranges do not overlap.
pub unsafe fn copy_uncached(to: *mut u8, from: *const u8, len: usize) {
    const LINE: usize = 64;
    let head = (to.addr().wrapping_neg() % LINE).min(len);
    let has_kernel = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
    let tail = if has_kernel { len - (len - head) % LINE } else { head };
    // SAFETY: the three parts cover the ranges, and the middle one is whole aligned lines of `to`.
    unsafe {
        from.copy_to(to, head);
        // Intrinsics would require initialised bytes, which assembly does not.
        for line in (head..tail).step_by(LINE) {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!(
                ".irp at, 0, 16, 32, 48",
                "movups {bytes}, [{from} + \\at]",
                "movntps [{to} + \\at], {bytes}",
                ".endr",
                from = in(reg) from.add(line),
                to = in(reg) to.add(line),
                bytes = out(xmm_reg) _,
                options(nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!(
                ".irp at, 0, 32",
                "ldp {low:q}, {high:q}, [{from}, \\at]",
                "stnp {low:q}, {high:q}, [{to}, \\at]",
                ".endr",
                from = in(reg) from.add(line),
                to = in(reg) to.add(line),
                low = out(vreg) _,
                high = out(vreg) _,
                options(nostack, preserves_flags),
            );
        }
        from.add(tail).copy_to(to.add(tail), len - tail);
    }
    store_fence();
}

/// On x86, a release store does not order earlier non-temporal stores, so this fence must follow
/// them. On Arm it does order them.
#[inline(always)]
fn store_fence() {
    // SAFETY: every x86-64 CPU has `sfence`.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_short_length_and_overlap_matches_memmove() {
        let original: Vec<u8> = (0..=255).collect();
        for len in 0..=100 {
            for to in 0..150 {
                let (mut got, mut expected) = (original.clone(), original.clone());
                expected.copy_within(70..70 + len, to);
                let base = got.as_mut_ptr();
                // SAFETY: both ranges end within the 256 bytes.
                unsafe { super::copy(base.add(to), base.add(70), len) };
                assert_eq!(got, expected, "{len} bytes to {to}");
            }
        }
    }

    #[test]
    fn an_uncached_copy_writes_exactly_its_range_at_every_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (to, len) in (0..64).flat_map(|to| (0..250).map(move |len| (to, len))) {
            let (mut got, mut expected) = (vec![0; 320], vec![0; 320]);
            expected[to..to + len].copy_from_slice(&source[3..3 + len]);
            // SAFETY: each range lies within its own vector.
            unsafe { super::copy_uncached(got.as_mut_ptr().add(to), source.as_ptr().add(3), len) };
            assert_eq!(got, expected, "{len} bytes to {to}");
        }
    }
}
