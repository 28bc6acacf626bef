//! Loading and launching the kernel of `wait_kernel.cu`.

use crate::driver::{ContextGuard, RawStream, cu};
use farside_core::api::Result;
use std::sync::atomic::AtomicU64;

/// Enough threads to keep the bus busy in a copy.
const THREADS: u32 = 512;

pub fn address_of(word: &AtomicU64) -> usize {
    word.as_ptr().expose_provenance()
}

/// What a CUDA stream waits for.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Condition {
    /// A word of pinned memory.
    pub word: usize,
    pub value: u64,
    /// 1 if the word must equal the value, and 0 if it must reach it.
    pub is_equality: u64,
    /// How much the value grows with each epoch.
    pub stride: u64,
    /// In a graph, a word of device memory that counts the kernel's launches. Otherwise 0.
    pub epoch: usize,
    /// 0, or a word of pinned memory that is set before the wait: to the new epoch if there is one, and otherwise to `value`.
    pub reached: usize,
}

impl Condition {
    pub fn at_least(word: usize, value: u64) -> Self {
        Self { word, value, ..Self::default() }
    }
}

#[repr(C)]
struct Arguments {
    /// The PE's copy slot.
    slot: usize,
    /// A word of device memory: the number of the slot's last request that some kernel has claimed.
    claimed: usize,
    condition: Condition,
}

/// The kernel, loaded for one GPU. It is never unloaded.
#[derive(Clone, Copy)]
pub struct WaitKernel {
    function: usize,
    slot: usize,
    claimed: usize,
}

impl WaitKernel {
    pub fn load(_current: &ContextGuard, slot: usize, claimed: usize) -> Result<Self> {
        let (mut module, mut function) = (0, 0);
        // SAFETY: both strings are null-terminated, and each call writes one handle.
        unsafe {
            cu!(cuModuleLoadData(
                &mut module,
                concat!(include_str!("wait_kernel.ptx"), "\0").as_ptr()
            ))?;
            cu!(cuModuleGetFunction(&mut function, module, c"farside_wait".as_ptr()))?;
        }
        Ok(Self { function, slot, claimed })
    }

    /// # Safety
    /// The CUDA stream is live, and the condition's words stay valid until the kernel has ended.
    pub unsafe fn launch(
        self,
        _current: &ContextGuard,
        stream: RawStream,
        condition: Condition,
    ) -> Result<()> {
        let arguments = Arguments { slot: self.slot, claimed: self.claimed, condition };
        let list = [(&raw const arguments).cast()];
        // SAFETY: the caller's promise. The call copies the kernel's one argument.
        unsafe {
            cu!(cuLaunchKernel(
                self.function,
                1,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                list.as_ptr(),
                std::ptr::null()
            ))
        }
    }
}
