//! A stream carries one context's operations wherever they are not plain loads and stores.
//!
//! Streams are layers. The network's is at the bottom, and the checker, the tracer and reordering each
//! wrap the stream below them.

use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::Offset;
use crate::pe::Pe;
use crate::transport::shm::{Atomic, Signal};
use std::sync::Arc;

/// When a call returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Returns {
    /// When its local buffer may be used again.
    Done,
    /// At once. Its local buffer is in use until the next quiet.
    Started,
}

/// What an operation does at its target.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    /// Writes these bytes, and then changes a signal, if one is given.
    Put(Bytes<'a, Read>, Option<(Offset, Signal)>),
    /// Fills these bytes.
    Get(Bytes<'a, Write>),
    /// Fills them with one atomic read of a word.
    Load(Bytes<'a, Write>),
    /// Changes a word of this many bytes. The old value goes to the buffer, if there is one.
    Atomic(usize, Atomic, Option<Bytes<'a, Write>>),
}

impl Action<'_> {
    /// The bytes that it touches at the target, apart from a signal.
    pub fn extent(&self) -> usize {
        match *self {
            Self::Put(source, _) => source.len(),
            Self::Get(dest) | Self::Load(dest) => dest.len(),
            Self::Atomic(len, ..) => len,
        }
    }
}

/// The parts of a strided get.
pub type GetBlocks<'i, 'a> = dyn Iterator<Item = (Offset, Bytes<'a, Write>)> + 'i;

/// Operations that may still be using their local buffers.
pub trait Outstanding: Send + Sync {
    /// Whether they have finished with the buffers. If some have not, it polls the network once.
    fn test(&self) -> bool;
    /// Waits until they have finished with the buffers.
    fn wait(&self);
}

/// One layer of a stream.
pub trait StreamLayer: Send + Sync {
    /// Does `action` at `offset` on `pe`.
    ///
    /// # Safety
    /// With [`Returns::Started`], the action's buffer lasts until the next quiet, or for a put, until the next
    /// local completion.
    unsafe fn issue(&self, pe: Pe, offset: Offset, action: Action, returns: Returns);
    /// Fills each buffer from its offset on `pe`. All the buffers are equally long.
    fn get_blocks(&self, pe: Pe, blocks: &mut GetBlocks) {
        get_one_by_one(self, pe, blocks);
    }
    /// Orders the earlier puts and atomics on each PE before the later ones.
    fn fence(&self);
    /// Sends what is being held for a fuller batch, because no more operations will follow soon.
    fn flush(&self);
    /// Waits until the sources of the earlier puts are free.
    fn free_sources(&self);
    /// Waits until the earlier operations on the chosen PEs are complete.
    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool);
    /// The earlier operations on `pe`, if some still use their buffers. A layer that cannot tell completes them instead.
    fn outstanding(&self, pe: Pe) -> Option<Box<dyn Outstanding>> {
        self.quiet_on(&|other| other == pe);
        None
    }
}

/// A strided get, as one get for each block.
pub fn get_one_by_one(stream: &(impl StreamLayer + ?Sized), pe: Pe, blocks: &mut GetBlocks) {
    // SAFETY: each returns when done.
    blocks.for_each(|(offset, dest)| unsafe {
        stream.issue(pe, offset, Action::Get(dest), Returns::Done)
    });
}

/// A handle of a stream.
#[derive(Clone)]
pub struct Stream(pub Arc<dyn StreamLayer>);

impl Stream {
    /// Whether it is the same stream as `other`.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Does `action`, and returns when its buffer may be used again.
    #[inline]
    pub fn perform(&self, pe: Pe, offset: Offset, action: Action) {
        // SAFETY: it returns when done.
        unsafe { self.issue(pe, offset, action, Returns::Done) }
    }

    /// Waits until all the earlier operations are complete.
    pub fn quiet(&self) {
        self.quiet_on(&|_| true);
    }
}

impl std::ops::Deref for Stream {
    type Target = dyn StreamLayer;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}
