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
            33.. => both_ends::<32>(to, from, len),
            17.. => both_ends::<16>(to, from, len),
            9.. => both_ends::<8>(to, from, len),
            // Old programs put a flag as one element. The C library's `memcpy` would store it
            // twice, and the second store could undo the receiver's reset.
            8 => once::<8>(to, from),
            5.. => both_ends::<4>(to, from, len),
            4 => once::<4>(to, from),
            3 => both_ends::<2>(to, from, len),
            2 => once::<2>(to, from),
            1 => once::<1>(to, from),
            0 => {}
        }
    }
}

type Block<const N: usize> = MaybeUninit<[u8; N]>;

/// # Safety
/// As for [`copy`] of `N` bytes.
#[inline(always)]
unsafe fn once<const N: usize>(to: *mut u8, from: *const u8) {
    // SAFETY: the caller's promise; a block needs no alignment.
    unsafe { to.cast::<Block<N>>().write(from.cast::<Block<N>>().read()) }
}

/// # Safety
/// As for [`copy`], with `len` between `N` and twice that.
#[inline(always)]
unsafe fn both_ends<const N: usize>(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the first and the last `N` bytes lie within `len`; a block needs no alignment.
    unsafe {
        let head = from.cast::<Block<N>>().read();
        let tail = from.add(len - N).cast::<Block<N>>().read();
        to.cast::<Block<N>>().write(head);
        to.add(len - N).cast::<Block<N>>().write(tail);
    }
}

/// No `memmove` bypasses the cache for less than this.
const MAY_STREAM: usize = 16 << 10;

/// # Safety
/// As for [`copy`].
#[inline(always)]
unsafe fn long(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { if len < MAY_STREAM { from.copy_to(to, len) } else { fenced(to, from, len) } }
}

/// On x86, a release store does not order earlier streaming stores, so this drains them.
///
/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn fenced(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller's promise; every x86-64 CPU has `sfence`.
    unsafe {
        from.copy_to(to, len);
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_sfence();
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
}
