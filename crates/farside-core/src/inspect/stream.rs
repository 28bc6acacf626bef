//! The streams of an inspected job.

use super::Inspector;
use super::call::number;
use super::check::Account;
use crate::inspect::direct::Direct;
use crate::kernel::bytes::prefetch;
use crate::memory::Offset;
use crate::pe::Pe;
use crate::protocol::stream::{Action, Blocks, Returns, Stream, StreamLayer, get_one_by_one};
use crate::sync::lock;
use crate::transport::shm::Atomic;
use std::sync::Arc;

struct Inspected {
    inspector: Arc<Inspector>,
    account: Account,
    below: Stream,
}

impl Inspector {
    fn direct(&self, off_node: Option<Stream>) -> Stream {
        Stream(Arc::new(Direct { memory: self.memory.clone(), off_node }))
    }

    /// A stream for a context or a plan. `off_node` reaches the other nodes. It `is_shared` if it belongs
    /// to a context that barriers complete although the standard does not promise it.
    pub fn stream(self: &Arc<Self>, off_node: Option<Stream>, is_shared: bool) -> Stream {
        let account = self.checker.as_ref().map_or(Account::OWN, |checker| checker.open(is_shared));
        Stream(Arc::new(Inspected {
            inspector: self.clone(),
            account,
            below: self.weakened(self.direct(off_node), is_shared),
        }))
    }

    /// A stream for this PE's own memory, on which operations are complete when they return.
    pub fn own_stream(self: &Arc<Self>) -> Stream {
        Stream(Arc::new(Inspected {
            inspector: self.clone(),
            account: Account::OWN,
            below: self.direct(None),
        }))
    }

    /// The same stream, reordered if that is asked for.
    pub fn weakened(&self, stream: Stream, is_shared: bool) -> Stream {
        match &self.reorder {
            Some(reorder) => reorder.over(stream, is_shared),
            None => stream,
        }
    }
}

impl Inspected {
    fn trace(&self, pe: Pe, offset: Offset, action: Action) {
        let (Some(tracer), len) = (&self.inspector.tracer, action.extent()) else { return };
        match action {
            Action::Put(_, Some((word, signal))) => tracer.wrote(pe, word, 8, Some(signal.into())),
            Action::Put(source, None) if len <= 8 => {
                tracer.wrote(pe, offset, len, Some(Atomic::Store(number(source))))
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
        let inspector = &self.inspector;
        inspector
            .checker
            .iter()
            .filter(|_| !lock(&inspector.exposed).is_empty())
            .for_each(|checker| checker.may_store());
    }
}

impl StreamLayer for Inspected {
    unsafe fn issue(&self, pe: Pe, offset: Offset, action: Action, returns: Returns) {
        self.trace(pe, offset, action);
        let Some(checker) = &self.inspector.checker else {
            // SAFETY: the caller's promise.
            return unsafe { self.below.issue(pe, offset, action, returns) };
        };
        // Fetching the target's line then overlaps the check.
        if let (Action::Atomic(len, ..), memory) = (action, self.inspector.memory.get()) {
            memory
                .span_at(offset, len)
                .on_node(pe)
                .into_iter()
                .for_each(|word| prefetch(word.start()));
        }
        if super::call::is_in_step() {
            self.inspector.memory.get().check_bounds("the target", offset, action.extent());
        }
        checker.before(self.account, pe, offset, action, returns);
        let lent = match action {
            _ if returns == Returns::Done => None,
            Action::Put(source, _) => Some((source, true)),
            // What a buffer must hold is known only once it is filled, and reordering fills it late. An
            // atomic runs at once even so, since the checker must know which writes it has seen.
            Action::Get(_) if self.inspector.reorder.is_some() => None,
            Action::Get(dest) | Action::Load(dest) => Some((dest.readable(), false)),
            Action::Atomic(_, _, old) => old.map(|old| (old.readable(), false)),
        };
        let returns = if let Some((_, false)) = lent { Returns::Done } else { returns };
        // SAFETY: the caller's promise covers both.
        unsafe {
            self.below.issue(pe, offset, action, returns);
            lent.into_iter()
                .for_each(|(buffer, is_source)| checker.lend(self.account, pe, buffer, is_source));
        }
        checker.after(pe, offset, action);
    }

    /// Tracing must not turn one round trip into many.
    fn get_blocks(&self, pe: Pe, blocks: &mut Blocks) {
        if self.inspector.checks() {
            return get_one_by_one(self, pe, blocks);
        }
        self.below.get_blocks(
            pe,
            &mut blocks.inspect(|&(offset, dest)| self.trace(pe, offset, Action::Get(dest))),
        );
    }

    /// A fence orders the program's own stores too, and nothing can hold those back.
    fn fence(&self) {
        let (me, exposed) = (self.inspector.locality.me(), lock(&self.inspector.exposed).clone());
        let takes_stores = |pe| pe == me || exposed.contains(&pe);
        if let Some(checker) = &self.inspector.checker {
            checker.fence(self.account, &|pe| !exposed.is_empty() && takes_stores(pe));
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
        self.inspector.checker.iter().for_each(|checker| checker.free_sources(self.account));
        self.below.free_sources();
    }

    fn quiet_on(&self, chosen: &dyn Fn(Pe) -> bool) {
        self.inspector.checker.iter().for_each(|checker| checker.quiet(self.account, chosen));
        self.below.quiet_on(chosen);
        self.before_stores();
    }
}

impl Drop for Inspected {
    fn drop(&mut self) {
        self.inspector.checker.iter().for_each(|checker| checker.close(self.account));
    }
}
