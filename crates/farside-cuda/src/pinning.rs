//! Registering the CPU's memory with CUDA, when others may have registered some of its pages already.
//!
//! The program may have called `cudaHostRegister` on a block, and an MPI library's UCX registers what it is asked to send. CUDA refuses
//! a range that includes such a byte, and also refuses to copy a range that lies in several registrations.

use crate::driver::{ContextGuard, CudaContext, PORTABLE_AND_MAPPED, cu, driver};
use farside_core::api::{Result, page_size};
use std::ops::Range;

/// Some pinned memory. Dropping this unpins the bytes that were not pinned before.
pub struct Pinned {
    context: CudaContext,
    /// Where Farside's own registrations start.
    starts: Vec<usize>,
    /// Where each registration ends, whoever has made it.
    pub ends: Vec<usize>,
}

impl Pinned {
    pub fn new(context: CudaContext) -> Self {
        Self { context, starts: Vec::new(), ends: Vec::new() }
    }

    /// Pins those of these bytes that are not pinned yet.
    ///
    /// # Safety
    /// The pages stay mapped for as long as they are pinned.
    pub unsafe fn add(&mut self, current: &ContextGuard, pages: Range<usize>) -> Result<()> {
        const ALREADY_REGISTERED: i32 = 712;
        let (driver, page) = (driver()?, page_size());
        let (mut start, mut len) = (pages.start, pages.len());
        while start < pages.end {
            // SAFETY: the caller's promise.
            start = match unsafe { (driver.cuMemHostRegister_v2)(start, len, PORTABLE_AND_MAPPED) }
            {
                ALREADY_REGISTERED if len > 1 => {
                    len = if len >= 2 * page { len / page / 2 * page } else { len / 2 };
                    continue;
                }
                // A driver that counts in pages may refuse a byte that no registration holds.
                ALREADY_REGISTERED => match current.end_of_registration(start)? {
                    end if end > start => end,
                    _ => (start + 1).next_multiple_of(page),
                },
                code => {
                    driver.check("cuMemHostRegister", code)?;
                    self.starts.push(start);
                    start + len
                }
            };
            self.ends.push(start);
            len = pages.end.saturating_sub(start);
        }
        Ok(())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            for &start in &self.starts {
                // SAFETY: the range at this address was registered.
                let _ = unsafe { cu!(cuMemHostUnregister(start)) };
            }
        }
    }
}
