//! [`Window`]: one rank's handle of a window, and the entry points of its transfers.

use super::access::{DirectAccess, kernel_of};
use super::agreement::Members;
use super::attachments::{Attachments, Extent};
use super::context::{Completion, WindowContext};
use super::create::WindowMemory;
use super::group::{ActiveEpoch, WindowGroup};
use super::registry::WindowRegistry;
use super::stripes::Stripes;
use super::target::TargetRank;
use super::transfer::{Addressing, Transfer};
use crate::error::{Fault, Result};
use crate::kernel::accumulate::{AccumulateKernel, AccumulateOp};
use crate::kernel::bytes::{Bytes, Read, Write};
use crate::memory::pool::PoolOffset;
use crate::protocol::{Network, Pending};
use crate::sync::lock;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex, Weak};

type Contexts = Arc<Mutex<Vec<Weak<WindowContext>>>>;

/// A window, a duplicate of a window, or a view of one memory handle. Any thread may use it.
pub struct Window {
    pub(super) group: Arc<WindowGroup>,
    pub(super) context: Arc<WindowContext>,
    /// The contexts of the original window and of all its duplicates.
    pub(super) contexts: Contexts,
    /// The window that this duplicate or view was made from. The parent's epochs cover this window
    /// too.
    pub(super) parent: Option<Arc<Window>>,
    pub(super) has_duplicates: AtomicBool,
    pub(super) addressing: Addressing,
    /// If this is a view: the rank whose memory it names.
    pub(super) view_rank: Option<usize>,
    /// The `LockType` with which this window has locked each rank, and all ranks at once, or 0. A
    /// view records its locks in its parent.
    pub(super) locks: Box<[AtomicU8]>,
    pub(super) lock_all_type: AtomicU8,
    /// The off-node ranks that the latest lock of all has locked, and whether it overtook a waiting rank there.
    pub(super) late_locks: Mutex<Vec<(usize, bool)>>,
    /// False only if no single rank is locked, so that a fence need not look at every rank's lock.
    pub(super) may_hold_locks: AtomicBool,
    /// Whether a transfer to a rank's `direct` memory may be a plain copy. It is false for a view,
    /// and in an inspected job.
    pub(super) allows_direct_copy: bool,
    /// Counts flushes and other calls that a program's polling loop may consist of.
    pub(super) polls: AtomicU32,
}

/// Whether these bytes are all in the target's `direct` memory.
#[inline(always)]
fn holds(target: &TargetRank, start: usize, len: usize) -> bool {
    start < target.direct.len() && len <= target.direct.len() - start
}

impl Window {
    /// Creates a window. The call is collective. `requested` is this rank's memory and its displacement unit, or an error, which makes
    /// all ranks fail.
    pub fn create(
        registry: &'static WindowRegistry,
        members: Members,
        requested: Result<(WindowMemory, usize)>,
    ) -> Result<Arc<Self>> {
        let group = Arc::new(WindowGroup::create(registry, members, requested)?);
        let context = Arc::new(WindowContext::new(&group, registry.stream.clone()));
        let addressing =
            if group.local.memory.is_some() { Addressing::Fixed } else { Addressing::Attached };
        let contexts = Arc::new(Mutex::new(vec![Arc::downgrade(&context)]));
        Ok(Self::new((group, contexts), context, None, (addressing, None)))
    }

    fn new(
        (group, contexts): (Arc<WindowGroup>, Contexts),
        context: Arc<WindowContext>,
        parent: Option<Arc<Self>>,
        (addressing, view_rank): (Addressing, Option<usize>),
    ) -> Arc<Self> {
        let ranks = if view_rank.is_none() { group.targets.size() } else { 0 };
        // SAFETY: an `AtomicU8` may be zero.
        let locks = unsafe { Box::new_zeroed_slice(ranks).assume_init() };
        let allows_direct_copy =
            view_rank.is_none() && group.registry.engine.world.inspector().is_none();

        Arc::new(Self {
            group,
            context,
            contexts,
            parent,
            has_duplicates: Default::default(),
            addressing,
            view_rank,
            locks,
            lock_all_type: Default::default(),
            late_locks: Default::default(),
            may_hold_locks: Default::default(),
            allows_direct_copy,
            polls: Default::default(),
        })
    }

    pub(super) fn child(
        self: &Arc<Self>,
        context: Arc<WindowContext>,
        (addressing, view_rank): (Addressing, Option<usize>),
    ) -> Arc<Self> {
        Self::new(
            (self.group.clone(), self.contexts.clone()),
            context,
            Some(self.clone()),
            (addressing, view_rank),
        )
    }

    /// A window of the same memory, with a context and locks of its own. The call is local, and
    /// waits for no peer.
    pub fn duplicate(self: &Arc<Self>) -> Result<Arc<Self>> {
        self.group.target(self.rank())?;
        let context = Arc::new(WindowContext::new(
            &self.group,
            self.registry().engine.network().map(Network::shared_stream).map(Arc::new),
        ));
        let mut contexts = lock(&self.contexts);
        contexts.retain(|context| context.strong_count() > 0);
        contexts.push(Arc::downgrade(&context));
        self.self_and_ancestors().for_each(|window| window.has_duplicates.store(true, Relaxed));
        Ok(self.child(context, (self.addressing, self.view_rank)))
    }

    /// This window, its parent, and so on up to the original window.
    #[inline]
    pub(super) fn self_and_ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |window| window.parent.as_deref())
    }

    /// The registry that this window belongs to.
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
        self.group.targets.size()
    }

    /// The ranks on this PE's node, in ascending order.
    pub fn ranks_on_node(&self) -> &[usize] {
        &self.group.targets.on_node
    }

    /// How many ranks this PE has a row for.
    #[cfg(test)]
    pub fn known_ranks(&self) -> usize {
        (0..self.size()).filter_map(|rank| self.group.targets.get(rank)).count()
    }

    /// Whether this window is a duplicate or a view.
    pub fn is_derived(&self) -> bool {
        self.parent.is_some()
    }

    /// The number of bytes that `rank` has in this window, and that rank's displacement unit.
    pub fn len_and_unit(&self, rank: usize) -> Result<(usize, usize)> {
        let target = self.group.target(rank)?;
        Ok(match self.addressing {
            Addressing::Handle(_, extent, unit) => {
                (if self.view_rank == Some(rank) { extent.len } else { 0 }, unit)
            }
            _ => {
                let (memory, unit) = target.memory(self.group.requester());
                (memory.len, unit)
            }
        })
    }

    /// The memory that `rank` has in this window. The result is empty unless this process can load
    /// and store it.
    pub fn shared(&self, rank: usize) -> Result<Bytes<'static, Write>> {
        let target = self.group.target(rank)?;
        let none = Bytes::of_mut::<u8>(&mut []);
        let Some(on_node) = &target.on_node else { return Ok(none) };
        let Addressing::Handle(key, named, _) = self.addressing else {
            // An adjacent window's memory is one block of the pool, which rank 0 owns.
            let owner = if self.group.is_adjacent { self.group.target(0)? } else { target };
            let (memory, _) = owner.memory(self.group.requester());
            return self.prepare_address(owner, memory).map(|()| target.direct);
        };
        let pinned = Attachments(on_node.control, &self.registry().pool)
            .pin(key)
            .filter(|_| self.view_rank == Some(rank));
        let Some((extent, _)) = pinned else { return Ok(none) };
        self.prepare_address(target, extent)?;
        Ok(match target.direct_access(self.registry(), extent)? {
            Some(DirectAccess::Mapped(memory)) => memory.0.part(0, named.len.min(memory.0.len())),
            _ => none,
        })
    }

    /// Must be called before the program gets an address in `target`'s memory. The program may then load and store
    /// there, so an open access epoch must have seen its posts. `Pool::invalidate_holes` gives the other reason.
    pub(super) fn prepare_address(&self, target: &TargetRank, memory: Extent) -> Result<()> {
        if target.on_node.is_none() {
            return Ok(());
        }
        if target.pe != self.registry().engine.me()
            && !self.group.has_lent_addresses.swap(true, Relaxed)
        {
            self.ranks_on_node().iter().try_for_each(|&rank| self.group.await_post(rank))?;
        }
        self.registry().pool.invalidate_holes(memory.pool_offset)
    }

    /// Where the [shared](Self::shared) bytes of `rank` start, or null if there are none. In an
    /// adjacent window even a rank with no bytes has an address, from which programs find its
    /// neighbours' memory.
    pub fn base(&self, rank: usize) -> Result<*mut u8> {
        let bytes = self.shared(rank)?;
        let has_address = !bytes.is_empty() || self.group.is_adjacent && self.view_rank.is_none();
        Ok(if has_address { bytes.start() } else { std::ptr::null_mut() })
    }

    /// Whether this process's CPU performs the transfers to `rank`. Otherwise they may need a
    /// thread of that rank.
    pub fn is_accessed_directly(&self, rank: usize) -> Result<bool> {
        let target = self.group.target(rank)?;
        let Some(on_node) = &target.on_node else { return Ok(false) };
        let is_all_shared =
            !self.is_dynamic() && self.shared(rank)?.len() == self.len_and_unit(rank)?.0;
        Ok(rank == self.rank() || on_node.process.is_some() || is_all_shared)
    }

    /// Fails unless accumulates can use `operator`.
    pub fn supports(&self, operator: AccumulateOp) -> Result<()> {
        kernel_of(self.registry().kernels, operator).map(drop)
    }

    #[inline(always)]
    pub(super) fn has_locked(&self, rank: usize) -> bool {
        self.locks.get(rank).is_some_and(|lock| lock.load(Relaxed) != 0)
            || self.lock_all_type.load(Relaxed) != 0
    }

    /// Whether an epoch that is known to be open covers `rank`.
    #[inline(always)]
    pub(super) fn is_open_to(&self, rank: usize) -> bool {
        self.has_locked(rank)
            || self.group.is_in(ActiveEpoch::FenceInUse)
            || self.group.has_seen_post(rank)
            || self.self_and_ancestors().any(|window| window.has_locked(rank))
    }

    /// Counts a valid transfer to `rank` as part of an epoch, and returns whether an epoch covers
    /// it. The first transfer after a fence opens that fence's epoch.
    #[inline(always)]
    fn join_epoch(&self, rank: usize) -> bool {
        self.is_open_to(rank)
            || self.group.advance(ActiveEpoch::FenceCalled, ActiveEpoch::FenceInUse)
    }

    /// Fails unless `rank` is valid for this window and an epoch gives access to it.
    #[inline]
    pub(super) fn check_access(&self, rank: usize) -> Result<()> {
        self.group.target(rank)?;
        if let Some(view_rank) = self.view_rank.filter(|&view_rank| view_rank != rank) {
            return Err(Fault::Rank.of(format_args!(
                "this window is of a memory handle of rank {view_rank}, not of rank {rank}"
            )));
        }
        (self.is_open_to(rank)
            || self.group.is_in(ActiveEpoch::FenceCalled)
            || self.group.has_started(rank))
        .then_some(())
        .ok_or_else(|| {
            Fault::Epoch.of(format_args!(
                "no epoch gives access to rank {rank}; lock it, or call a fence or a start first"
            ))
        })
    }

    /// The fast path of a put or a get: returns the target's bytes if the access is allowed and a
    /// plain copy is enough.
    #[inline(always)]
    pub fn direct(
        &self,
        rank: usize,
        displacement: isize,
        len: usize,
    ) -> Option<Bytes<'static, Write>> {
        let target = self.group.targets.get(rank)?;
        let start = (displacement as usize).checked_mul(target.direct_unit)?;
        if !self.allows_direct_copy || self.group.is_freed.load(Relaxed) {
            None
        } else if self.is_open_to(rank) && holds(target, start, len) {
            Some(target.direct.part(start, len))
        } else {
            self.direct_slowly(rank, start, len)
        }
    }

    /// The rest of [`Self::direct`], for the first transfer after a fence and for a dynamic window.
    #[inline(never)]
    fn direct_slowly(
        &self,
        rank: usize,
        start: usize,
        len: usize,
    ) -> Option<Bytes<'static, Write>> {
        let target = self.group.targets.get(rank)?;
        let fixed = holds(target, start, len).then(|| target.direct.part(start, len));
        fixed.or_else(|| self.attached(target, start, len)).filter(|_| self.join_epoch(rank))
    }

    /// The bytes at `address`, if they are in one attachment of the target and that is in the pool.
    fn attached(
        &self,
        target: &TargetRank,
        address: usize,
        len: usize,
    ) -> Option<Bytes<'static, Write>> {
        let on_node = target.on_node.as_ref().filter(|_| self.is_dynamic())?;
        let pool = &self.registry().pool;
        let attachment = Attachments(on_node.control, pool).find(address)?;
        (attachment.pool_offset != PoolOffset::PRIVATE && len <= attachment.end() - address)
            .then_some(())?;
        pool.view(PoolOffset(attachment.pool_offset.0 + (address - attachment.address)), len).ok()
    }

    /// The kernel of an operator, unless the operator only moves or compares bytes, or is invalid.
    #[inline(always)]
    pub fn kernel(&self, operator: AccumulateOp) -> Option<AccumulateKernel> {
        (self.registry().kernels)(operator)
    }

    /// The fast path of a short accumulate, on bytes that [`Self::direct`] finds. Returns `None`,
    /// having done nothing, in any other case. `result` is as long as `source`, and may overlap it.
    #[inline(always)]
    pub fn accumulate_directly(
        &self,
        (rank, displacement): (usize, isize),
        kernel: AccumulateKernel,
        source: Bytes<Read>,
        result: Option<Bytes<Write>>,
    ) -> Option<()> {
        const SHORT: usize = 64;
        let len = Some(source.len()).filter(|&len| len <= SHORT)?;
        let target = self.direct(rank, displacement, len)?;
        let mut old = [std::mem::MaybeUninit::uninit(); SHORT];
        // SAFETY: `old` is read only if there is a `result`, and then it has been filled first.
        let old = unsafe { Bytes::of_uninit(&mut old) }.part(0, len);
        let row = self.group.targets.get(rank)?;
        let address = row.direct_address + displacement as usize * row.direct_unit;
        row.on_node.as_ref()?.control.with_spinlocks(Stripes::of(address, len), || {
            if result.is_some() {
                old.copy_from(target);
            }
            kernel.fold(target, target.readable(), source);
        });
        if let Some(result) = result {
            result.copy_from(old);
        }
        Some(())
    }

    /// Starts a transfer. If `notify` is the index of a notification counter of the target, 1 is
    /// added to that counter after the transfer.
    ///
    /// # Safety
    /// The transfer's buffers must stay valid until a flush of its rank, or the end of its epoch.
    #[inline]
    pub unsafe fn start_transfer(&self, transfer: &Transfer, notify: Option<usize>) -> Result<()> {
        self.check_access(transfer.rank)?;
        self.group.await_post(transfer.rank)?;
        let target = self.group.targets.row(transfer.rank);
        if target.on_node.is_none() {
            self.lock_late(transfer.rank)?;
        }
        let counter = notify.map(|index| self.group.counter(transfer.rank, index)).transpose()?;
        // SAFETY: the caller's promise.
        unsafe { self.context.issue(&self.group, transfer, self.addressing, counter) }?;
        self.join_epoch(transfer.rank);
        let requester = self.context.requester(&self.group);
        if counter.is_some()
            && target.on_node.is_none()
            && !matches!(self.addressing, Addressing::Fixed)
        {
            // A target on another node may refuse the transfer, and must then not be notified.
            self.context.complete(&self.group, Some(transfer.rank), Completion::Remote)?;
        }
        if let Some(counter) = counter {
            self.group.signal(requester, target, counter);
        }
        Ok(())
    }

    /// This context's transfers to `rank` that are still using their buffers, if there are any. In an inspected job it
    /// waits for them instead, so that the checker sees their completion.
    pub fn pending(&self, rank: usize) -> Result<Option<Pending>> {
        let (target, stream) =
            (self.group.target(rank)?, self.context.requester(&self.group).stream);
        if self.is_inspected() {
            return self.flush_local(Some(rank)).map(|()| None);
        }
        self.poll();
        Ok(stream.filter(|_| target.on_node.is_none()).and_then(|stream| stream.pending(target.pe)))
    }

    /// Whether the job is inspected. A transfer's source may then be read as late as its local completion, and
    /// otherwise an accumulate's has been read when the transfer has started.
    pub fn is_inspected(&self) -> bool {
        self.registry().engine.world.inspector().is_some()
    }

    /// Fails for a duplicate or a view. Each rank makes those on its own, so a collective call
    /// could not match them across ranks.
    #[inline]
    pub(super) fn must_be_original(&self) -> Result<()> {
        (!self.is_derived()).then_some(()).ok_or_else(|| {
            Fault::Flavour
                .of("the call is collective; make it on the window that this one was made from")
        })
    }

    /// Completes the transfers of the original window and of all its duplicates, to one rank or to
    /// all.
    pub(super) fn complete_all(&self, rank: Option<usize>) -> Result<()> {
        if self.context.is_synchronous() {
            return Ok(());
        }
        let contexts: Vec<_> = lock(&self.contexts).iter().filter_map(Weak::upgrade).collect();
        let outcomes =
            contexts.iter().map(|context| context.complete(&self.group, rank, Completion::Remote));
        outcomes.collect::<Vec<_>>().into_iter().collect()
    }

    /// Counts a call, and now and then lets others make progress. A program that repeats such calls
    /// is probably waiting for a peer, which may need this PE or its CPU.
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
    /// A duplicate's context is dropped with it, so the parent's epoch could not complete its
    /// transfers later.
    fn drop(&mut self) {
        if let Some(parent) = self.parent.as_ref().filter(|_| !self.group.is_freed.load(Relaxed)) {
            self.context.hand_over(&self.group, &parent.context);
        }
    }
}
