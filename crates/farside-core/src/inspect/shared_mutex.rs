//! Process-shared mutexes: plain data in a shared mapping, protected by spinlocks that work between
//! processes.

use crate::error::{Result, cannot};
use crate::kernel::bytes::{Bytes, Write};
use crate::os::file::SharedFile;
use crate::os::mapping::{Alignment, Mapping};
use bytemuck::{Pod, Zeroable};
use std::sync::atomic::{AtomicU32, Ordering::*};

/// The lock has a pair of cache lines to itself.
pub const LOCK_BYTES: usize = 128;

/// A mapping divided into equal parts, each with its own lock. Zeroed memory is unlocked.
pub struct SharedMutexes {
    mapping: Mapping,
    stride: usize,
}

impl SharedMutexes {
    /// The bytes that one part of `len` bytes takes in a mapping.
    pub fn stride(len: usize) -> usize {
        (LOCK_BYTES + len).next_multiple_of(LOCK_BYTES)
    }

    /// Takes over a mapping that nothing else in this process uses, for parts of `len` bytes.
    pub fn new(mapping: Mapping, len: usize) -> Self {
        Self { mapping, stride: Self::stride(len) }
    }

    /// Maps the file's next section as `count` parts of `len` bytes.
    pub fn map(file: &SharedFile, count: usize, len: usize) -> Result<Self> {
        let section = file.map_section(count * Self::stride(len), Alignment::ANY);
        Ok(Self::new(section.map_err(cannot("map the checker's memory"))?.0, len))
    }

    /// Runs `work` with exclusive access to part `index`. `work` must be brief, since other threads
    /// and processes spin meanwhile.
    #[inline]
    pub fn with<T>(&self, index: usize, work: impl FnOnce(Contents) -> T) -> T {
        struct Guard<'a>(&'a AtomicU32);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                self.0.store(0, Release); // Pairs with the swap below.
            }
        }
        let part: Bytes<Write> = self.mapping.bytes().part(index * self.stride, self.stride);
        // SAFETY: the part starts with an aligned word that is only ever used as this atomic.
        let lock = unsafe { AtomicU32::from_ptr(part.start().cast()) };
        let mut tries = 0u32;
        while lock.load(Relaxed) != 0 || lock.swap(1, Acquire) != 0 {
            tries = tries.saturating_add(1);
            if tries < 64 { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
        let _guard = Guard(lock);
        let contents = part.part(LOCK_BYTES, self.stride - LOCK_BYTES);
        // SAFETY: the bytes are mapped, and the lock keeps everyone else out of them.
        work(Contents(unsafe { std::slice::from_raw_parts_mut(contents.start(), contents.len()) }))
    }
}

/// A cursor over the bytes of a locked part, from which typed fields are taken in order.
pub struct Contents<'a>(pub &'a mut [u8]);

impl<'a> Contents<'a> {
    /// Takes the next `count` values. Panics if too few bytes remain, or if they are misaligned.
    #[inline]
    pub fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let bytes = self.0.split_off_mut(..count * size_of::<T>());
        bytemuck::cast_slice_mut(bytes.expect("the part holds its fields"))
    }

    /// The next value.
    #[inline]
    pub fn one<T: Pod>(&mut self) -> &'a mut T {
        &mut self.take(1)[0]
    }
}

/// Up to `N` bytes of text, as plain data.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// Text that is too long is shortened in the middle, since the end of a path is its most useful
    /// part.
    pub fn new(text: &str) -> Self {
        let head = &text[..text.floor_char_boundary(N / 3)];
        let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(N - N / 3 - 3))..];
        let text = if text.len() > N { &format!("{head}...{tail}") } else { text };
        let mut bytes = [0; N];
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        Self(bytes)
    }

    /// Whether the text is empty, as it is in zeroed memory.
    pub fn is_empty(&self) -> bool {
        self.0[0] == 0
    }
}

impl<const N: usize> std::fmt::Display for Text<N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(String::from_utf8_lossy(&self.0).trim_end_matches('\0'))
    }
}

#[cfg(test)]
mod tests {
    use super::Text;

    #[test]
    fn long_text_keeps_both_ends_and_whole_characters() {
        assert_eq!(Text::<16>::new("sixteen bytes ok").to_string(), "sixteen bytes ok");
        assert_eq!(Text::<16>::new("put at /a/long/path.c:12").to_string(), "put a...ath.c:12");
        assert_eq!(Text::<16>::new(&"語".repeat(9)).to_string(), "語...語語");
    }
}
