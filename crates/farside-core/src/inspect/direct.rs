//! The bottom layer of an inspected context's stream: loads and stores on this node, and the
//! network for other nodes.

use crate::memory::{LateMemory, Offset};
use crate::pe::Pe;
use crate::protocol::stream::{Action, GetBlocks, Returns, Stream, StreamLayer, get_one_by_one};
use crate::transport::shm;
use crate::transport::shm::{Get, Operation};

/// A stream layer that performs or forwards each operation at once.
pub struct Direct {
    /// The symmetric memory that offsets refer to.
    pub memory: LateMemory,
    /// The stream to the other nodes, if the job has several.
    pub off_node: Option<Stream>,
}

impl StreamLayer for Direct {
    unsafe fn issue(&self, pe: Pe, offset: Offset, action: Action, returns: Returns) {
        let memory = self.memory.get();
        if !memory.locality().has(pe) {
            let off_node = self.off_node.as_ref().expect("a job of several nodes has streams");
            // SAFETY: the caller's promise.
            return unsafe { off_node.issue(pe, offset, action, returns) };
        }
        let target = memory.span_at(offset, action.extent()).on(pe);
        match action {
            Action::Put(source, None) => target.copy_from(source),
            Action::Put(source, Some((word, signal))) => {
                shm::put_signal(target, source, memory.span_at(word, 8).on(pe), signal);
            }
            Action::Get(dest) | Action::Load(dest) => Get(dest).apply(target.readable()),
            Action::Atomic(_, atomic, old) => atomic.apply(target, old),
        }
    }

    fn get_blocks(&self, pe: Pe, blocks: &mut GetBlocks) {
        match self.off_node.as_ref().filter(|_| !self.memory.get().locality().has(pe)) {
            Some(off_node) => off_node.get_blocks(pe, blocks),
            None => get_one_by_one(self, pe, blocks),
        }
    }

    fn fence(&self) {
        shm::order_writes();
        if let Some(off_node) = &self.off_node {
            off_node.fence();
        }
    }

    fn flush(&self) {
        if let Some(off_node) = &self.off_node {
            off_node.flush();
        }
    }

    fn free_sources(&self) {
        if let Some(off_node) = &self.off_node {
            off_node.free_sources();
        }
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        shm::complete_writes();
        if let Some(off_node) = &self.off_node {
            off_node.quiet_on(chosen);
        }
    }
}
