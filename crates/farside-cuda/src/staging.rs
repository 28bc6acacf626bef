//! How a CPU reaches device memory without calling CUDA: it writes a request into that GPU's *copy slot*, and a kernel carries it out.
//!
//! Any of three kernels may claim the request: one that a thread launches just for it, the wait of a CUDA stream, or a program's kernel that is
//! in one of Farside's waits. The launch can be held up, for example by a `cudaFree` that waits for the streams. But if they in turn wait for
//! the request, one of the other two kernels is running.
//!
//! Invariant: `done <= claimed <= requested <= done + 1`, and only the holder of `is_locked` writes a request.

use crate::wait_kernel::{Condition, address_of};
use farside_core::api::window::Function;
use farside_core::api::{Bytes, EventCount, Opcode, Read, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

/// The most bytes that one request moves.
pub const BOUNCE_LEN: usize = 512 << 10;
/// The bytes before the bounce buffer. The size of a page is a multiple of this.
const HEADER_LEN: usize = 4096;

// The atomics, as `kind` of `shmemx_cuda.cuh` numbers them.

pub const SWAP: u64 = 8;
pub const ADD: u64 = 9;
pub const AND: u64 = 10;
pub const OR: u64 = 11;
pub const XOR: u64 = 12;
pub const COMPARE_SWAP: u64 = 13;

/// The first nine words are `copy_slot` of `shmemx_cuda.cuh`, which describes them.
#[repr(C)]
struct Header {
    requested: AtomicU64,
    overdue: AtomicU64,
    done: AtomicU64,
    to: AtomicUsize,
    from: AtomicUsize,
    len: AtomicUsize,
    kind: AtomicU64,
    value: AtomicU64,
    expected: AtomicU64,
    unused: [AtomicU64; 7],
    /// The GPU's atomics may not be atomic with the CPU's, so the GPU writes nothing in the cache line of these two.
    is_locked: AtomicBool,
    has_request: EventCount,
}

/// The copy slot of one GPU of this node. It lies in the node's shared memory, so every PE there can use it.
#[derive(Clone, Copy)]
pub struct CopySlot {
    header: &'static Header,
    bounce: Bytes<'static, Write>,
    /// Where the slot is in the process that owns it. A request holds addresses of that process.
    pub address: usize,
}

impl CopySlot {
    pub const LEN: usize = HEADER_LEN + BOUNCE_LEN;

    /// # Safety
    /// `memory` is aligned to a page, was all zeros at first, and is used only as a slot.
    pub unsafe fn new(memory: Bytes<'static, Write>, address: usize) -> Self {
        // SAFETY: the caller's promise. Every field is atomic, and may be zero.
        let header = unsafe { &*memory.start().cast() };
        Self { header, bounce: memory.part(HEADER_LEN, BOUNCE_LEN), address }
    }

    /// Whether a request has been made, and is not done.
    pub fn is_pending(self) -> bool {
        self.header.requested.load(Relaxed) > self.header.done.load(Relaxed)
    }

    /// Returns true if a request is pending. Otherwise it sleeps until the next one, or for `limit`, and returns false.
    pub fn sleep_unless_pending(self, limit: Duration) -> bool {
        self.header.has_request.sleep_unless(|| self.is_pending(), limit)
    }

    /// The condition that the requests so far are done, in the process that owns the slot.
    pub fn all_done(self) -> Condition {
        Condition::at_least(address_of(&self.header.done), self.header.requested.load(Relaxed))
    }

    fn locked<T>(self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        // Pairs with the store below.
        while self.header.is_locked.swap(true, Acquire) {
            pause(start);
        }
        let output = work();
        self.header.is_locked.store(false, Release);
        output
    }

    /// Makes a request, and waits until it is done. The caller holds the lock.
    fn request(self, to: usize, from: usize, len: usize) {
        // After this long, even a single thread of a program's kernel may claim the request. It is about the time that the thread would take.
        let patience = Duration::from_millis(1) + Duration::from_nanos(100 * len as u64);
        let (header, start) = (self.header, Instant::now());
        let number = header.done.load(Relaxed) + 1;
        for (word, value) in [(&header.to, to), (&header.from, from), (&header.len, len)] {
            word.store(value, Relaxed);
        }
        // These two stores and the load pair with `claim` and `serve` of `shmemx_cuda.cuh`.
        header.requested.store(number, Release);
        header.has_request.notify();
        while header.done.load(Acquire) != number {
            if pause(start) > patience {
                header.overdue.store(number, Release);
            }
        }
    }

    // In the unsafe methods below, each address is of memory that the slot's GPU can address, and has as many bytes as the call needs.

    pub unsafe fn copy(self, to: usize, from: usize, len: usize) {
        for (done, part) in parts(len) {
            self.locked(|| self.request(to + done, from + done, part));
        }
    }

    pub unsafe fn write(self, to: usize, source: Bytes<Read>) {
        for (done, part) in parts(source.len()) {
            self.locked(|| {
                self.bounce.part(0, part).copy_from(source.part(done, part));
                self.request(to + done, self.address + HEADER_LEN, part);
            });
        }
    }

    pub unsafe fn read(self, dest: Bytes<Write>, from: usize) {
        for (done, part) in parts(dest.len()) {
            self.locked(|| {
                self.request(self.address + HEADER_LEN, from + done, part);
                dest.part(done, part).copy_from(self.bounce.part(0, part));
            });
        }
    }

    /// Does an accumulate that stands for an atomic, on an aligned word of 4 or 8 bytes. Returns `None` for any other.
    pub unsafe fn accumulate(
        self,
        word: usize,
        len: usize,
        opcode: Opcode,
        operand: Bytes<Read>,
        old: Option<Bytes<Write>>,
    ) -> Option<()> {
        let Opcode::Accumulate(operator) = opcode else { return None };
        let kind = match operator.function {
            Function::Replace => SWAP,
            Function::Sum => ADD,
            Function::And => AND,
            Function::Or => OR,
            Function::Xor => XOR,
            Function::CompareSwap => COMPARE_SWAP,
            _ => return None,
        };
        ([4, 8].contains(&len) && word.is_multiple_of(len)).then_some(())?;
        let Header { value, expected, .. } = self.header;
        // A word of 4 bytes is the low half of its field, which on the CPUs that have CUDA is the first half.
        let field = |field| Bytes::of_atomics(std::slice::from_ref(field)).part(0, len);
        self.locked(|| {
            self.header.kind.store(kind, Relaxed);
            for (field, start) in [value, expected].into_iter().zip((0..operand.len()).step_by(len))
            {
                let mut bits = [0u64];
                Bytes::of_mut(&mut bits).part(0, len).copy_from(operand.part(start, len));
                field.store(bits[0], Relaxed);
            }
            self.request(word, 0, len);
            old.map(|old| old.copy_from(field(value)))
        });
        Some(())
    }
}

/// The offset and the length of each request of a transfer.
pub fn parts(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(BOUNCE_LEN).map(move |done| (done, BOUNCE_LEN.min(len - done)))
}

/// Pauses in a wait that began at `start`, and returns how long that has lasted. It polls nothing, since the caller may be serving the network.
fn pause(start: Instant) -> Duration {
    const YIELDING: Duration = Duration::from_micros(100);
    let waited = start.elapsed();
    if waited < YIELDING {
        std::thread::yield_now()
    } else {
        std::thread::sleep(YIELDING / 2)
    }
    waited
}
