//! Owning a block of the symmetric heap.
//!
//! Invariant: a block is freed only when every PE has dropped it, so a twin is there for as long as
//! any PE can name it.

use crate::error::{InRoutine, Result};
use farside_core::api::{Engine, Purpose, Span, Write};

/// Objects start on a cache line of their own.
pub const LINE: usize = 64;

/// Zeroed symmetric bytes.
pub struct Block<'j> {
    pub engine: &'j Engine,
    pub span: Span<'j, Write>,
}

impl<'j> Block<'j> {
    /// Collective. It first frees what every PE has dropped.
    pub fn new(
        routine: &str,
        engine: &'j Engine,
        purpose: Purpose,
        bytes: usize,
        align: usize,
    ) -> Result<Self> {
        let mut heap = engine.heap();
        heap.free_released().in_routine(routine)?;
        let address = heap.allocate(bytes, align.max(LINE), purpose).in_routine(routine)?;
        // A span of no bytes would forget its address.
        let span = engine.memory.span("block", address, bytes.max(1)).in_routine(routine)?;
        Ok(Self { engine, span: span.part(0, bytes) })
    }

    pub fn address(&self) -> usize {
        self.span.local().start().addr()
    }

    /// Collective. On error the block is dropped instead.
    pub fn free(self, routine: &str) -> Result<()> {
        let mut heap = self.engine.heap();
        // As in `new`, so that a free that meets an allocation leaves the job able to go on.
        heap.free_released().and_then(|()| heap.free(self.address())).in_routine(routine)?;
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        self.engine.released.insert(self.address());
    }
}

/// The bytes in a `T`. It does not compile for a type that symmetric memory cannot hold.
pub const fn element_size<T>() -> usize {
    const {
        assert!(size_of::<T>() > 0, "symmetric memory cannot hold a type of no size");
        assert!(align_of::<T>() <= 4096, "symmetric memory aligns to 4096 bytes at most");
        size_of::<T>()
    }
}
