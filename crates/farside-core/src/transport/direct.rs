//! The stream under an inspected context: loads and stores on this node, and the network beyond it.

use super::shm::{self, Get, Operation};
use super::stream::{Action, Blocks, Carrier, Returns, Stream, get_one_by_one};
use crate::memory::{LateMemory, Offset};
use crate::pe::Pe;

/// It holds nothing back.
pub struct Direct {
    /// What offsets are in.
    pub memory: LateMemory,
    /// What reaches other nodes, if there are any.
    pub far: Option<Stream>,
}

impl Carrier for Direct {
    unsafe fn carry(&self, pe: Pe, offset: Offset, action: Action, returns: Returns) {
        let memory = self.memory.get();
        let Some(target) = memory.twin(offset, action.extent()).near(pe) else {
            let far = self.far.as_ref().expect("a job of several nodes has streams");
            // SAFETY: the caller's promise.
            return unsafe { far.carry(pe, offset, action, returns) };
        };
        match action {
            Action::Put(source, None) => target.copy_from(source),
            Action::Put(source, Some((word, signal))) => {
                shm::put_signal(target, source, memory.twin(word, 8).on(pe), signal);
            }
            Action::Get(dest) | Action::Load(dest) => Get(dest).apply(target.readable()),
            Action::Atomic(_, atomic, old) => atomic.apply(target, old),
        }
    }

    fn get_blocks(&self, pe: Pe, blocks: &mut Blocks) {
        match self.far.as_ref().filter(|_| !self.memory.get().home().has(pe)) {
            Some(far) => far.get_blocks(pe, blocks),
            None => get_one_by_one(self, pe, blocks),
        }
    }

    fn fence(&self) {
        shm::order_writes();
        self.far.iter().for_each(|far| far.fence());
    }

    fn flush(&self) {
        self.far.iter().for_each(|far| far.flush());
    }

    fn free_sources(&self) {
        self.far.iter().for_each(|far| far.free_sources());
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        shm::complete_writes();
        self.far.iter().for_each(|far| far.quiet_on(chosen));
    }
}
