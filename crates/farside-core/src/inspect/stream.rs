//! The streams of an inspected job.

use super::Inspector;
use super::call::word_value;
use super::check::{Completion, StreamId};
use crate::inspect::direct::Direct;
use crate::kernel::bytes::prefetch;
use crate::memory::Offset;
use crate::pe::Pe;
use crate::protocol::NetworkStream;
use crate::protocol::stream::{Action, GetBlocks, Returns, Stream, StreamLayer, get_one_by_one};
use crate::sync::lock;
use crate::transport::shm::Atomic;
use std::sync::Arc;

/// The stream layer that traces and checks each operation, and then passes it to `below`.
struct Inspected {
    inspector: Arc<Inspector>,
    id: StreamId,
    below: Stream,
    /// The network's stream at the bottom, which also carries the checker's records.
    network: Option<Arc<NetworkStream>>,
}

impl Inspector {
    fn direct(&self, off_node: Option<Stream>) -> Stream {
        Stream(Arc::new(Direct { memory: self.memory.clone(), off_node }))
    }

    /// An inspected stream for a context or a plan. `off_node` reaches the other nodes, by way of `network`. `is_shared`
    /// says that the context is a shared one, which Farside's barriers complete although the
    /// standard does not promise it.
    pub fn stream(
        self: &Arc<Self>,
        off_node: Option<Stream>,
        network: Option<Arc<NetworkStream>>,
        is_shared: bool,
    ) -> Stream {
        let id = self.checker.as_ref().map_or(StreamId::OWN, |checker| checker.open(is_shared));
        Stream(Arc::new(Inspected {
            inspector: self.clone(),
            id,
            below: self.reordered(self.direct(off_node), is_shared),
            network,
        }))
    }

    /// A stream for this PE's own memory. Its operations are complete when their calls return.
    pub fn own_stream(self: &Arc<Self>) -> Stream {
        Stream(Arc::new(Inspected {
            inspector: self.clone(),
            id: StreamId::OWN,
            below: self.direct(None),
            network: None,
        }))
    }

    /// Wraps `stream` in a reordering layer under `--reorder`, and otherwise returns it unchanged.
    pub fn reordered(&self, stream: Stream, is_shared: bool) -> Stream {
        match &self.reorder {
            Some(reorder) => reorder.over(stream, is_shared),
            None => stream,
        }
    }
}

impl Inspected {
    fn trace(&self, pe: Pe, offset: Offset, action: Action) {
        let Some(tracer) = &self.inspector.tracer else { return };
        let len = action.extent();
        match action {
            Action::Put(_, Some((word, signal))) => tracer.wrote(pe, word, 8, Some(signal.into())),
            Action::Put(source, None) if len <= 8 => {
                tracer.wrote(pe, offset, len, Some(Atomic::Store(word_value(source))))
            }
            Action::Atomic(_, how, _) => tracer.wrote(pe, offset, len, Some(how)),
            _ => {}
        }
        let is_signal = len == 0 && matches!(action, Action::Put(_, Some(_)));
        tracer.moved(
            pe,
            if is_signal { 8 } else { len },
            matches!(action, Action::Get(_) | Action::Load(_)),
        );
    }

    /// Lets the checker know that a store through `shmem_ptr` may follow.
    fn before_stores(&self) {
        if let Some(checker) = &self.inspector.checker
            && !lock(&self.inspector.exposed).is_empty()
        {
            checker.may_store();
        }
    }
}

impl StreamLayer for Inspected {
    unsafe fn issue(&self, pe: Pe, offset: Offset, action: Action, returns: Returns) {
        self.trace(pe, offset, action);
        let Some(checker) = &self.inspector.checker else {
            // SAFETY: the caller's promise.
            return unsafe { self.below.issue(pe, offset, action, returns) };
        };
        // Prefetch the target's cache line, so that the miss overlaps the check.
        if let Action::Atomic(len, ..) = action
            && let Some(word) = self.inspector.memory.get().span_at(offset, len).on_node(pe)
        {
            prefetch(word.start());
        }
        if super::call::is_in_background() {
            self.inspector.memory.get().check_bounds("the target", offset, action.extent());
        }
        let access =
            checker.before((self.id, self.network.as_deref()), (pe, offset), action, returns);
        let pending = match action {
            _ if returns == Returns::Done => None,
            Action::Put(source, _) => Some((source, true)),
            // The checker needs a pending buffer's final contents, so it completes a get at once.
            // Under `--reorder` the get stays delayed instead, and its buffer is not checked. A
            // fetching atomic completes at once even then, since the checker must know which writes
            // it has seen.
            Action::Get(_) if self.inspector.reorder.is_some() => None,
            Action::Get(dest) | Action::Load(dest) => Some((dest.readable(), false)),
            Action::Atomic(_, _, old) => old.map(|old| (old.readable(), false)),
        };
        let returns = if let Some((_, false)) = pending { Returns::Done } else { returns };
        // SAFETY: the caller's promise about the buffer covers both calls.
        unsafe {
            self.below.issue(pe, offset, action, returns);
            if let Some((buffer, is_source)) = pending {
                checker.add_pending_buffer((self.id, pe), (buffer, access), is_source);
            }
        }
        checker.after(pe, offset, action);
    }

    /// Passes the blocks on together unless the checker is on, so that tracing does not turn one
    /// round trip into many.
    fn get_blocks(&self, pe: Pe, blocks: &mut GetBlocks) {
        if self.inspector.checks() {
            return get_one_by_one(self, pe, blocks);
        }
        self.below.get_blocks(
            pe,
            &mut blocks.inspect(|&(offset, dest)| self.trace(pe, offset, Action::Get(dest))),
        );
    }

    /// A fence also orders earlier puts before the program's own later stores, which cannot be
    /// delayed. So under `--reorder`, the puts to any PE that the program can store to are
    /// delivered now.
    fn fence(&self) {
        let me = self.inspector.locality.me();
        let exposed = lock(&self.inspector.exposed).clone();
        let takes_stores = |pe| pe == me || exposed.contains(&pe);
        if let Some(checker) = &self.inspector.checker {
            checker.fence(self.id, &|pe| !exposed.is_empty() && takes_stores(pe));
        }
        if self.inspector.reorder.is_some() {
            self.below.quiet_on(&takes_stores);
        }
        self.below.fence();
        self.before_stores();
    }

    fn flush(&self) {
        self.below.flush();
    }

    fn free_sources(&self) {
        if let Some(checker) = &self.inspector.checker {
            checker.complete(self.id, &|_| true, Completion::Sources);
        }
        self.below.free_sources();
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        if let Some(checker) = &self.inspector.checker {
            checker.complete(self.id, chosen, Completion::Remote);
        }
        self.below.quiet_on(chosen);
        self.before_stores();
    }
}

impl Drop for Inspected {
    fn drop(&mut self) {
        if let Some(checker) = &self.inspector.checker {
            checker.close(self.id);
        }
    }
}
