//! Bounce buffers: registered memory through which RDMA reaches a local buffer that is not registered.
//!
//! The program's own buffers are not registered on the fly. They may be read-only, which a NIC refuses. And a cache of
//! registrations would keep their pages pinned without bound, and has to guess when those pages are replaced.

use crate::error::{Result, cannot};
use crate::kernel::bytes::{Bytes, Write};
use crate::os::mapping::Mapping;
use crate::transport::pinning::blame_pinning;
use crate::transport::{LocalKey, Reach, Worker};

/// The length of the buffers in each size class, and their number.
const CLASSES: [(usize, usize); 3] = [(256, 512), (8 << 10, 32), (LONGEST, 16)];
/// The longest buffer.
pub const LONGEST: usize = 128 << 10;

pub struct BounceBuffer {
    pub bytes: Bytes<'static, Write>,
    pub key: LocalKey,
}

/// One worker's buffers. They are registered before any segment, which could use up the limit on pinned memory. They last
/// as long as the process.
pub struct BounceBuffers {
    free: [Vec<BounceBuffer>; CLASSES.len()],
    /// A byte that any number of gets may fill, and that nothing reads.
    pub scratch: BounceBuffer,
}

/// How many buffers of each class one connection holds. It gets half at most, so that it holds up no other.
#[derive(Default)]
pub struct Share([usize; CLASSES.len()]);

fn class_of(len: usize) -> usize {
    CLASSES.iter().position(|&(most, _)| len <= most).expect("the caller cuts it up")
}

impl BounceBuffers {
    pub fn new(worker: &mut dyn Worker) -> Result<Self> {
        let len = CLASSES.iter().map(|(len, count)| len * count).sum::<usize>() + 1;
        let all =
            Mapping::leaked_for_device(len).map_err(cannot("map a buffer for the network"))?;
        // SAFETY: the pages are never unmapped.
        let key = unsafe { worker.register(all, Reach::Local) }.map_err(blame_pinning)?.local_key;
        let mut used = 0;
        let mut cut = |len| {
            used += len;
            BounceBuffer { bytes: all.part(used - len, len), key }
        };
        Ok(Self {
            free: CLASSES.map(|(len, count)| (0..count).map(|_| cut(len)).collect()),
            scratch: cut(1),
        })
    }

    /// A buffer of at least `len` bytes, if one is free and within the caller's share.
    pub fn take(&mut self, Share(held): &mut Share, len: usize) -> Option<BounceBuffer> {
        let class = class_of(len);
        self.free[class]
            .pop_if(|_| held[class] < CLASSES[class].1 / 2)
            .inspect(|_| held[class] += 1)
    }

    pub fn give_back(&mut self, Share(held): &mut Share, buffer: BounceBuffer) {
        let class = class_of(buffer.bytes.len());
        held[class] -= 1;
        self.free[class].push(buffer);
    }
}
