//! Bounce buffers: registered memory through which RDMA reaches a local buffer that is not registered.
//!
//! The program's own buffers are not registered on the fly. They may be read-only, which a NIC refuses. And a cache of
//! registrations would keep their pages pinned without bound, and has to guess when those pages are replaced.

use super::rma_queue::Local;
use crate::error::{Result, cannot};
use crate::kernel::bytes::{Bytes, Write};
use crate::os::mapping::Mapping;
use crate::transport::pinning::blame_pinning;
use crate::transport::{LocalKey, Reach, Worker};

/// The length of the buffers in each size class, and their number. A class is registered when it is first used.
const CLASSES: [(usize, usize); 3] = [(256, 256), (8 << 10, 32), (LONGEST, 8)];
/// The longest buffer.
pub const LONGEST: usize = 128 << 10;

pub struct BounceBuffer {
    pub bytes: Bytes<'static, Write>,
    pub key: LocalKey,
}

impl BounceBuffer {
    /// The part of this buffer that takes the place of `local`. A source is copied into it.
    pub fn stand_in_for(&self, local: Local) -> Local<'static> {
        let part = self.bytes.part(0, local.bytes().len());
        let Local::Source(source) = local else { return Local::Dest(part) };
        part.copy_from(source);
        Local::Source(part.readable())
    }
}

/// One worker's buffers. They last as long as the process.
#[derive(Default)]
pub struct BounceBuffers {
    /// The free buffers of each class that has been registered.
    free: [Option<Vec<BounceBuffer>>; CLASSES.len()],
    scratch: Option<(Bytes<'static, Write>, LocalKey)>,
}

fn class_of(len: usize) -> usize {
    CLASSES.iter().position(|&(most, _)| len <= most).expect("the caller cuts it up")
}

fn registered(worker: &mut dyn Worker, len: usize) -> Result<(Bytes<'static, Write>, LocalKey)> {
    let bytes = Mapping::leaked_for_device(len).map_err(cannot("map a buffer for the network"))?;
    // SAFETY: the pages are never unmapped.
    let registration = unsafe { worker.register(bytes, Reach::Local) }.map_err(blame_pinning)?;
    Ok((bytes, registration.local_key))
}

impl BounceBuffers {
    /// A buffer of at least `len` bytes, unless all are in use.
    pub fn take(&mut self, worker: &mut dyn Worker, len: usize) -> Result<Option<BounceBuffer>> {
        let (free, (len, count)) = (&mut self.free[class_of(len)], CLASSES[class_of(len)]);
        if free.is_none() {
            let (all, key) = registered(worker, len * count)?;
            *free = Some(
                (0..count)
                    .map(|index| BounceBuffer { bytes: all.part(index * len, len), key })
                    .collect(),
            );
        }
        Ok(free.as_mut().and_then(Vec::pop))
    }

    pub fn give_back(&mut self, buffer: BounceBuffer) {
        self.free[class_of(buffer.bytes.len())].get_or_insert_default().push(buffer);
    }

    /// A byte that any number of gets may fill, and that nothing reads.
    pub fn scratch(
        &mut self,
        worker: &mut dyn Worker,
    ) -> Result<(Bytes<'static, Write>, LocalKey)> {
        match self.scratch {
            Some(scratch) => Ok(scratch),
            None => Ok(*self.scratch.insert(registered(worker, 1)?)),
        }
    }
}
