//! The items that are waiting to leave on one link.

use bytemuck::{Pod, Zeroable};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

/// A batch's items start at a multiple of this. The bytes before them hold their total length.
pub const BATCH_ALIGN: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([usize; 8]);

/// Items for one link, in the form in which they travel.
pub struct Batch(Vec<CacheLine>);

impl Batch {
    /// An empty batch of `len` bytes in all.
    pub fn new(len: usize) -> Self {
        Self(vec![CacheLine::zeroed(); len / BATCH_ALIGN])
    }

    /// The length and the items.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.0)[..BATCH_ALIGN + self.0[0].0[0]]
    }
}

/// The free bytes of the batch that is being filled.
#[derive(Default)]
pub struct Cursor {
    next: Cell<*mut u8>,
    end: Cell<*mut u8>,
}

impl Cursor {
    /// Takes `len` bytes, if there is room. The caller must fill them before it next calls the mailbox.
    #[inline(always)]
    pub fn take(&self, len: usize) -> Option<*mut u8> {
        let (start, next) = (self.next.get(), self.next.get().wrapping_add(len));
        (next <= self.end.get()).then(|| {
            self.next.set(next);
            start
        })
    }
}

#[derive(Default)]
pub struct Outbox {
    /// The batch that the link's cursor is in.
    open: Cell<Option<Batch>>,
    /// The batches that wait for credit.
    pub closed: RefCell<VecDeque<Batch>>,
}

impl Outbox {
    /// Starts to fill `batch`. None is open.
    pub fn open(&self, cursor: &Cursor, mut batch: Batch) {
        let lines = batch.0.as_mut_ptr_range();
        cursor.next.set(lines.start.wrapping_add(1).cast());
        cursor.end.set(lines.end.cast());
        self.open.set(Some(batch));
    }

    pub fn is_open(cursor: &Cursor) -> bool {
        !cursor.next.get().is_null()
    }

    /// Queues the open batch, and returns whether there was one.
    pub fn close(&self, cursor: &Cursor) -> bool {
        let Some(mut batch) = self.open.take() else { return false };
        cursor.end.take();
        batch.0[0].0[0] = cursor.next.take().addr() - batch.0.as_ptr().addr() - BATCH_ALIGN;
        self.closed.borrow_mut().push_back(batch);
        true
    }

    pub fn has_backlog(&self) -> bool {
        !self.closed.borrow().is_empty()
    }
}
