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
            65.. => long(to, from, len),
            33.. => pieces::<Vector, 4>(to, from, [0, 16, len - 32, len - 16]),
            17.. => pieces::<Vector, 2>(to, from, [0, len - 16]),
            9.. => pieces::<u64, 2>(to, from, [0, len - 8]),
            // Old programs put a flag as one element. The C library's `memcpy` would store it
            // twice, and the second store could undo the receiver's reset.
            8 => pieces::<u64, 1>(to, from, [0]),
            5.. => pieces::<u32, 2>(to, from, [0, len - 4]),
            4 => pieces::<u32, 1>(to, from, [0]),
            3 => pieces::<u16, 2>(to, from, [0, len - 2]),
            2 => pieces::<u16, 1>(to, from, [0]),
            1 => pieces::<u8, 1>(to, from, [0]),
            0 => {}
        }
    }
}

/// Sixteen bytes in a vector register.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(not(target_arch = "x86_64"))]
type Vector = u128;

/// Reads a `T` at each offset, and then writes them all.
///
/// # Safety
/// As for [`copy`] of each.
#[inline(always)]
unsafe fn pieces<T, const N: usize>(to: *mut u8, from: *const u8, offsets: [usize; N]) {
    // SAFETY: the caller's promise.
    unsafe {
        let values =
            offsets.map(|offset| from.add(offset).cast::<MaybeUninit<T>>().read_unaligned());
        for (offset, value) in offsets.into_iter().zip(values) {
            to.add(offset).cast::<MaybeUninit<T>>().write_unaligned(value);
        }
    }
}

/// No `memmove` bypasses the cache for less than this.
const MAY_STREAM: usize = 16 << 10;

/// Copies that fit the last cache go in pieces that fit the second. On AMD's CPUs the C library uses
/// its fastest loop only for those.
const CACHED: std::ops::Range<usize> = 2 * PIECE..UNCACHED;
const PIECE: usize = 128 << 10;

/// A copy this long evicts itself from the last cache, so it is better [streamed](stream). The C library
/// would decide by the cache of the whole socket, which a virtual machine or one of many PEs does not have.
pub const UNCACHED: usize = 24 << 20;

/// # Safety
/// As for [`copy`].
#[inline(always)]
unsafe fn long(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { if len < MAY_STREAM { from.copy_to(to, len) } else { fenced(to, from, len) } }
}

/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn fenced(to: *mut u8, from: *const u8, len: usize) {
    let is_apart = to.addr().abs_diff(from.addr()) >= len;
    // SAFETY: the caller's promise, and only ranges that are apart are streamed or cut up.
    unsafe {
        if is_apart && len >= UNCACHED {
            return stream(to, from, len);
        }
        let step = if is_apart && CACHED.contains(&len) { PIECE } else { len };
        (0..len)
            .step_by(step)
            .for_each(|done| from.add(done).copy_to(to.add(done), step.min(len - done)));
    }
    drain();
}

/// Copies past the caches, where the CPU must be told to.
///
/// # Safety
/// As for [`copy`], and the ranges do not overlap.
pub unsafe fn stream(to: *mut u8, from: *const u8, len: usize) {
    const LINE: usize = 64;
    let head = (to.addr().wrapping_neg() % LINE).min(len);
    let tail = if cfg!(target_arch = "x86_64") { len - (len - head) % LINE } else { head };
    // SAFETY: the three parts cover the ranges, and the middle one is whole aligned lines of `to`.
    unsafe {
        from.copy_to(to, head);
        #[cfg(target_arch = "x86_64")]
        for line in (head..tail).step_by(LINE) {
            // In assembly, since the bytes may be uninitialised.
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
        }
        from.add(tail).copy_to(to.add(tail), len - tail);
    }
    drain();
}

/// On x86, a release store does not order earlier streaming stores, so this drains them.
#[inline(always)]
fn drain() {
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
    fn streaming_copies_exactly_its_range_at_every_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (to, len) in (0..64).flat_map(|to| (0..250).map(move |len| (to, len))) {
            let (mut got, mut expected) = (vec![0; 320], vec![0; 320]);
            expected[to..to + len].copy_from_slice(&source[3..3 + len]);
            // SAFETY: each range lies within its own vector.
            unsafe { super::stream(got.as_mut_ptr().add(to), source.as_ptr().add(3), len) };
            assert_eq!(got, expected, "{len} bytes to {to}");
        }
    }
}
