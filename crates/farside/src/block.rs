//! Owning a block of the symmetric heap.
//!
//! Invariant: a block is freed only after every PE has dropped it, so each PE's copy exists for as
//! long as any peer can address it.

use crate::error::{InRoutine, Result};
use farside_core::api::{Engine, Purpose, Span, Write};

/// The bytes in a cache line. Each object starts on a line of its own.
pub const CACHE_LINE: usize = 64;

/// An allocation in the symmetric heap, initially zero.
pub struct Block<'j> {
    pub engine: &'j Engine,
    pub span: Span<'j, Write>,
}

impl<'j> Block<'j> {
    /// Frees the blocks that every PE has dropped, then allocates a new one. Collective.
    pub fn new(
        routine: &str,
        engine: &'j Engine,
        purpose: Purpose,
        bytes: usize,
        align: usize,
    ) -> Result<Self> {
        let mut heap = engine.heap();
        heap.free_released().in_routine(routine)?;
        let address = heap.allocate(bytes, align.max(CACHE_LINE), purpose).in_routine(routine)?;
        // An empty span does not keep its address, so look up at least one byte and then trim it.
        let span = engine.memory.span("block", address, bytes.max(1)).in_routine(routine)?;
        Ok(Self { engine, span: span.part(0, bytes) })
    }

    pub fn address(&self) -> usize {
        self.span.local().start().addr()
    }

    /// Frees the block now. Collective. On error the block is dropped instead.
    pub fn free(self, routine: &str) -> Result<()> {
        let mut heap = self.engine.heap();
        // Start with the same collective step as `new`. If one PE frees while another allocates,
        // both then get an error and the job can go on.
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

/// The bytes in a `T`. A call fails to compile if symmetric memory cannot hold the type.
pub const fn element_size<T>() -> usize {
    const {
        assert!(size_of::<T>() > 0, "symmetric memory cannot hold a type of no size");
        assert!(align_of::<T>() <= 4096, "symmetric memory aligns to 4096 bytes at most");
        size_of::<T>()
    }
}
