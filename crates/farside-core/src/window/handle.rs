//! A window as one of its ranks holds it, and its transfers.

use super::access::{DirectAccess, kernel_of};
use super::attachments::{Attachments, Extent};
use super::context::{Completion, WindowContext};
use super::create::{Gather, WindowMemory};
use super::group::{Epoch, WindowGroup};
use super::registry::WindowRegistry;
use super::target::Target;
use super::transfer::{Space, Transfer};
use crate::error::{Fault, Result};
use crate::kernel::accumulate::{AccumulateOp, Kernel};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::pool::PoolOffset;
use crate::protocol::Network;
use crate::sync::lock;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex, Weak};

type Contexts = Arc<Mutex<Vec<Weak<WindowContext>>>>;

/// A window, a duplicate of one, or the view of one memory handle. Any thread may use it.
pub struct Window {
    pub(super) group: Arc<WindowGroup>,
    pub(super) context: Arc<WindowContext>,
    /// The contexts of the family.
    pub(super) contexts: Contexts,
    /// The window that it was made from, whose epochs cover it too.
    pub(super) parent: Option<Arc<Window>>,
    pub(super) has_duplicates: AtomicBool,
    pub(super) space: Space,
    /// The only rank of a view.
    pub(super) only: Option<usize>,
    /// How it has locked each rank, and all at once. A view has its parent do that.
    pub(super) locks: Box<[AtomicU8]>,
    pub(super) lock_of_all: AtomicU8,
    /// False only if no single rank is locked, so that a fence need not look at every rank's lock.
    pub(super) may_hold_locks: AtomicBool,
    /// Whether a transfer to a rank's direct memory is no more than a copy.
    pub(super) is_plain: bool,
    /// Counts the calls that a polling loop may consist of.
    pub(super) polls: AtomicU32,
}

/// Whether these bytes are all in the target's direct memory.
#[inline(always)]
fn holds(target: &Target, start: usize, len: usize) -> bool {
    start < target.direct.len() && len <= target.direct.len() - start
}

impl Window {
    /// Makes one. All its ranks call it together, with their `place`: a rank, and the number of ranks.
    /// `wish` is this rank's memory and its unit, or the reason why all must fail.
    pub fn create(
        registry: &'static WindowRegistry,
        place: (usize, usize),
        gather: Gather,
        wish: Result<(WindowMemory, usize)>,
    ) -> Result<Arc<Self>> {
        let group = Arc::new(WindowGroup::create(registry, place, gather, wish)?);
        let context = Arc::new(WindowContext::new(&group, registry.stream.clone()));
        let space = if group.exposure.memory.is_some() { Space::Fixed } else { Space::Attached };
        let contexts = Arc::new(Mutex::new(vec![Arc::downgrade(&context)]));
        Ok(Self::new((group, contexts), context, None, (space, None)))
    }

    fn new(
        (group, contexts): (Arc<WindowGroup>, Contexts),
        context: Arc<WindowContext>,
        parent: Option<Arc<Self>>,
        (space, only): (Space, Option<usize>),
    ) -> Arc<Self> {
        let locks = group.targets.iter().take_while(|_| only.is_none()).map(|_| 0.into()).collect();
        let is_plain = only.is_none() && group.registry.engine.world.inspector().is_none();
        let (has_duplicates, lock_of_all, may_hold_locks, polls) = Default::default();
        Arc::new(Self {
            group,
            context,
            contexts,
            parent,
            has_duplicates,
            space,
            only,
            locks,
            lock_of_all,
            may_hold_locks,
            is_plain,
            polls,
        })
    }

    pub(super) fn child(
        self: &Arc<Self>,
        context: Arc<WindowContext>,
        sight: (Space, Option<usize>),
    ) -> Arc<Self> {
        Self::new((self.group.clone(), self.contexts.clone()), context, Some(self.clone()), sight)
    }

    /// The same memory, with a context and locks of its own. It waits for nobody.
    pub fn duplicate(self: &Arc<Self>) -> Result<Arc<Self>> {
        self.group.target(self.rank())?;
        let context = Arc::new(WindowContext::new(
            &self.group,
            self.registry().engine.network().map(Network::shared_stream).map(Arc::new),
        ));
        let mut contexts = lock(&self.contexts);
        contexts.retain(|context| context.strong_count() > 0);
        contexts.push(Arc::downgrade(&context));
        self.lineage().for_each(|window| window.has_duplicates.store(true, Relaxed));
        Ok(self.child(context, (self.space, self.only)))
    }

    /// It, and the windows that it was made from.
    #[inline]
    pub(super) fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |window| window.parent.as_deref())
    }

    /// The registry that it belongs to.
    #[inline]
    pub fn registry(&self) -> &'static WindowRegistry {
        self.group.registry
    }

    /// This PE's rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.group.targets.len()
    }

    /// Whether it has been made from another.
    pub fn is_derived(&self) -> bool {
        self.parent.is_some()
    }

    /// The bytes that `rank` has in it, and that rank's unit.
    pub fn measure(&self, rank: usize) -> Result<(usize, usize)> {
        let target = self.group.target(rank)?;
        Ok(match self.space {
            Space::Handle(_, extent, unit) => {
                (if self.only == Some(rank) { extent.len } else { 0 }, unit)
            }
            _ => (target.memory.len, target.unit),
        })
    }

    /// Those bytes, if this process can load and store them, and otherwise none.
    pub fn shared(&self, rank: usize) -> Result<Bytes<'static, Write>> {
        let (target, none) = (self.group.target(rank)?, Bytes::of_mut::<u8>(&mut []));
        let (Space::Handle(key, named, _), Some(on_node)) = (self.space, &target.on_node) else {
            // All of an adjacent window's memory is one block of the first rank.
            let owner = if self.group.is_adjacent { self.group.target(0)? } else { target };
            return self.invalidate_holes(owner, owner.memory).map(|()| target.direct);
        };
        let pinned = Attachments(on_node.control, &self.registry().pool)
            .pin(key)
            .filter(|_| self.only == Some(rank));
        let Some((extent, _)) = pinned else { return Ok(none) };
        self.invalidate_holes(target, extent)?;
        Ok(match target.reach(self.registry(), extent)? {
            Some(DirectAccess::Mapped(memory)) => memory.0.part(0, named.len.min(memory.0.len())),
            _ => none,
        })
    }

    /// It precedes giving the program an address of `target`'s memory. The pool says why.
    pub(super) fn invalidate_holes(&self, target: &Target, memory: Extent) -> Result<()> {
        if target.on_node.is_some() {
            self.registry().pool.invalidate_holes(memory.place)
        } else {
            Ok(())
        }
    }

    /// Where the [shared](Self::shared) bytes of `rank` start, or null if there are none. In an adjacent
    /// window even a rank with no bytes has an address, from which programs find its neighbours' memory.
    pub fn base(&self, rank: usize) -> Result<*mut u8> {
        let bytes = self.shared(rank)?;
        let has_address = !bytes.is_empty() || self.group.is_adjacent && self.only.is_none();
        Ok(if has_address { bytes.start() } else { std::ptr::null_mut() })
    }

    /// Whether this process's CPU does the transfers to `rank`. Otherwise a thread of that rank may.
    pub fn reaches(&self, rank: usize) -> Result<bool> {
        let target = self.group.target(rank)?;
        let is_all_shared = !self.is_dynamic() && self.shared(rank)?.len() == self.measure(rank)?.0;
        Ok(rank == self.rank()
            || target
                .on_node
                .as_ref()
                .is_some_and(|on_node| on_node.process.is_some() || is_all_shared))
    }

    /// Fails unless accumulates can use `operator`.
    pub fn supports(&self, operator: AccumulateOp) -> Result<()> {
        kernel_of(self.registry().kernels, operator).map(drop)
    }

    #[inline(always)]
    pub(super) fn has_locked(&self, rank: usize) -> bool {
        self.locks.get(rank).is_some_and(|lock| lock.load(Relaxed) != 0)
            || self.lock_of_all.load(Relaxed) != 0
    }

    /// Whether an epoch that is known to be open covers `rank`.
    #[inline(always)]
    pub(super) fn is_open_to(&self, rank: usize) -> bool {
        self.has_locked(rank)
            || self.group.is_in(Epoch::FenceInUse)
            || self.group.is_started.get(rank).is_some_and(|is| is.load(Relaxed))
            || self.lineage().any(|window| window.has_locked(rank))
    }

    /// Counts a valid transfer to `rank` as part of an epoch, and returns whether there is one.
    #[inline(always)]
    fn join_epoch(&self, rank: usize) -> bool {
        self.is_open_to(rank) || self.group.advance(Epoch::FenceCalled, Epoch::FenceInUse)
    }

    #[inline]
    pub(super) fn admit(&self, rank: usize) -> Result<()> {
        self.group.target(rank)?;
        if let Some(only) = self.only.filter(|&only| only != rank) {
            return Err(Fault::Rank.of(format_args!(
                "this window is of a memory handle of rank {only}, not of rank {rank}"
            )));
        }
        (self.is_open_to(rank) || self.group.is_in(Epoch::FenceCalled)).then_some(()).ok_or_else(
            || {
                Fault::Epoch.of(format_args!(
                "no epoch gives access to rank {rank}; lock it, or call a fence or a start first"
            ))
            },
        )
    }

    /// The target's bytes, if a put or a get of them is allowed and is no more than a copy.
    #[inline(always)]
    pub fn direct(
        &self,
        rank: usize,
        displacement: isize,
        len: usize,
    ) -> Option<Bytes<'static, Write>> {
        let target = self.group.targets.get(rank)?;
        let start = (displacement as usize).checked_mul(target.unit)?;
        if !self.is_plain || self.group.is_freed.load(Relaxed) {
            None
        } else if self.is_open_to(rank) && holds(target, start, len) {
            Some(target.direct.part(start, len))
        } else {
            self.direct_slowly(rank, start, len)
        }
    }

    /// The same for the first transfer after a fence, and for a dynamic window.
    #[inline(never)]
    fn direct_slowly(
        &self,
        rank: usize,
        start: usize,
        len: usize,
    ) -> Option<Bytes<'static, Write>> {
        let target = &self.group.targets[rank];
        let fixed = holds(target, start, len).then(|| target.direct.part(start, len));
        fixed.or_else(|| self.attached(target, start, len)).filter(|_| self.join_epoch(rank))
    }

    /// The bytes at `address`, if they are in a region that the target has attached from the pool.
    fn attached(
        &self,
        target: &Target,
        address: usize,
        len: usize,
    ) -> Option<Bytes<'static, Write>> {
        let (on_node, pool) =
            (target.on_node.as_ref().filter(|_| self.is_dynamic())?, &self.registry().pool);
        let region = Attachments(on_node.control, pool).find(address)?;
        (region.place != PoolOffset::PRIVATE && len <= region.end() - address).then_some(())?;
        pool.view(PoolOffset(region.place.0 + (address - region.address)), len).ok()
    }

    /// The kernel of an operator, if it is one that computes.
    #[inline(always)]
    pub fn kernel(&self, operator: AccumulateOp) -> Option<Kernel> {
        (self.registry().kernels)(operator)
    }

    /// Does a short accumulate on such bytes, and returns whether it did.
    /// `result` is as long as `source`, and may overlap it.
    #[inline(always)]
    pub fn accumulate_directly(
        &self,
        (rank, displacement): (usize, isize),
        kernel: Kernel,
        source: Bytes<Read>,
        result: Option<Bytes<Write>>,
    ) -> Option<()> {
        const SHORT: usize = 64;
        let len = Some(source.len()).filter(|&len| len <= SHORT)?;
        let target = self.direct(rank, displacement, len)?;
        let mut old = [std::mem::MaybeUninit::uninit(); SHORT];
        // SAFETY: `old` is read only if there is a `result`, and then it has been filled first.
        let old = unsafe { Bytes::of_uninit(&mut old) }.part(0, len);
        self.group.targets[rank].on_node.as_ref()?.control.latched(|| {
            result.into_iter().for_each(|_| old.copy_from(target));
            kernel.fold(target, target.readable(), source);
        });
        result.into_iter().for_each(|result| result.copy_from(old));
        Some(())
    }

    /// Starts a transfer, and then adds 1 to the target's counter that it may `notify`.
    ///
    /// # Safety
    /// Its buffers last until a flush of its rank, or the end of its epoch.
    #[inline]
    pub unsafe fn start_transfer(&self, transfer: &Transfer, notify: Option<usize>) -> Result<()> {
        self.admit(transfer.rank)?;
        let counter = notify.map(|index| self.group.counter(transfer.rank, index)).transpose()?;
        // SAFETY: the caller's promise.
        unsafe { self.context.issue(&self.group, transfer, self.space, notify.is_some()) }?;
        self.join_epoch(transfer.rank);
        let (origin, target) =
            (self.context.origin(&self.group), &self.group.targets[transfer.rank]);
        if counter.is_some() && target.on_node.is_none() && !matches!(self.space, Space::Fixed) {
            // Another node may refuse it, and must then not be notified.
            self.context.complete(&self.group, Some(transfer.rank), Completion::Remote)?;
        }
        if let Some(counter) = counter {
            self.group.signal(origin, target, counter);
        }
        Ok(())
    }

    /// Each rank makes its duplicates alone, so nothing pairs one with another rank's.
    #[inline]
    pub(super) fn must_be_original(&self) -> Result<()> {
        (!self.is_derived()).then_some(()).ok_or_else(|| {
            Fault::Flavour
                .of("the call is collective; make it on the window that this one was made from")
        })
    }

    /// Completes the transfers of every context of the family, to one rank or to all.
    pub(super) fn complete_all(&self, rank: Option<usize>) -> Result<()> {
        if self.context.is_prompt() {
            return Ok(());
        }
        let contexts: Vec<_> = lock(&self.contexts).iter().filter_map(Weak::upgrade).collect();
        let outcomes =
            contexts.iter().map(|context| context.complete(&self.group, rank, Completion::Remote));
        outcomes.collect::<Vec<_>>().into_iter().collect()
    }

    /// Counts a call. A program that polls by them is waiting, for a peer that may need this PE or its CPU.
    #[inline(always)]
    pub(super) fn poll(&self) {
        let polls = self.polls.load(Relaxed).wrapping_add(1);
        self.polls.store(polls, Relaxed);
        if polls.is_multiple_of(1024) {
            self.registry().give_way();
        }
    }
}

impl Drop for Window {
    /// A duplicate's context ends with it, and its parent's epoch can no longer complete that.
    fn drop(&mut self) {
        if let Some(parent) = self.parent.as_ref().filter(|_| !self.group.is_freed.load(Relaxed)) {
            self.context.hand_over(&self.group, &parent.context);
        }
    }
}
