//! A window's context: the transfers that one flush completes. Each duplicate has its own.

use super::group::WindowGroup;
use super::held::{HeldTransfer, shuffled};
use super::target::{Origin, refusal};
use super::transfer::{Space, Transfer, Trip};
use crate::error::Result;
use crate::inspect::{IncompleteTransfer, Inspector, MAX_TRANSFERS};
use crate::protocol::NetworkStream;
use crate::sync::lock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

/// How far transfers are to get.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Completion {
    /// Their buffers are free.
    Local,
    /// They are done at their targets too.
    Remote,
}

/// The transfers that are checked, those that are held back, and the generator that shuffles these.
type Pending = Mutex<(Vec<IncompleteTransfer>, Vec<HeldTransfer>, fastrand::Rng)>;

pub struct WindowContext {
    number: u64,
    stream: Option<Arc<NetworkStream>>,
    inspection: Option<(&'static Inspector, Pending)>,
}

impl WindowContext {
    pub fn new(group: &WindowGroup, stream: Option<Arc<NetworkStream>>) -> Self {
        let inspection = group.registry.engine.world.inspector().map(|inspector| {
            let random = fastrand::Rng::with_seed(inspector.new_seed());
            (&**inspector, Mutex::new((Vec::new(), Vec::new(), random)))
        });
        let spans_nodes = group.targets.iter().any(|target| target.on_node.is_none());
        Self {
            number: group.registry.contexts.fetch_add(1, Relaxed) + 1,
            stream: stream.filter(|_| spans_nodes),
            inspection,
        }
    }

    /// Whether every transfer is complete when it returns.
    #[inline(always)]
    pub fn is_prompt(&self) -> bool {
        self.stream.is_none() && self.inspection.is_none()
    }

    #[inline(always)]
    pub fn origin<'a>(&'a self, group: &'a WindowGroup) -> Origin<'a> {
        Origin { registry: group.registry, stream: self.stream.as_deref(), context: self.number }
    }

    #[inline]
    fn trip<'a>(&'a self, group: &'a WindowGroup, rank: usize, space: Space) -> Result<Trip<'a>> {
        Ok(Trip { origin: self.origin(group), target: group.target(rank)?, space, is_dry: false })
    }

    /// Starts a transfer. One that `is_urgent` is never held back.
    ///
    /// # Safety
    /// Its buffers last until its local completion.
    #[inline]
    pub unsafe fn issue(
        &self,
        group: &WindowGroup,
        transfer: &Transfer,
        space: Space,
        is_urgent: bool,
    ) -> Result<()> {
        let trip = self.trip(group, transfer.rank, space)?;
        // SAFETY: the caller's promise.
        unsafe {
            if self.inspection.is_none() {
                trip.make(transfer).map(drop)
            } else {
                self.inspect(group, trip, transfer, is_urgent)
            }
        }
    }

    /// # Safety
    /// As for [`Self::issue`].
    #[cold]
    unsafe fn inspect(
        &self,
        group: &WindowGroup,
        trip: Trip,
        transfer: &Transfer,
        is_urgent: bool,
    ) -> Result<()> {
        let Some((inspector, pending)) = &self.inspection else { return Ok(()) };
        let (is_held, pe) = (inspector.reorders() && !is_urgent, trip.target.pe);
        // SAFETY: the caller's promise.
        let start = unsafe { Trip { is_dry: is_held, ..trip }.make(transfer) }?;
        // SAFETY: likewise. The buffers are not used after the transfer's local completion.
        let transfer =
            unsafe { std::mem::transmute::<Transfer, Transfer<'static>>(transfer.clone()) };
        let (written, fetched) = transfer.lens()?;
        inspector.trace_transfer(pe, written.max(fetched), written == 0);
        if !is_held && !inspector.checks() {
            return Ok(());
        }
        if let Some(stream) = self.stream.as_ref().filter(|_| !is_held) {
            stream.await_replies(&|other| other == pe);
        }
        let end = start + written.max(fetched) as isize;
        let bytes = transfer.target.is_contiguous().then_some(start..end);
        // A notification shows that its transfer is complete, so no flush need follow that one.
        let buffers = (!is_urgent).then_some((&transfer.source, &transfer.result));
        let (checked, held, _) = &mut *lock(pending);
        inspector.check_transfer(checked, (transfer.rank, transfer.opcode, bytes), buffers);
        held.extend(is_held.then_some(HeldTransfer { transfer, space: trip.space, copy: None }));
        if held.len() > MAX_TRANSFERS { self.deliver(group, held.remove(0)) } else { Ok(()) }
    }

    fn deliver(&self, group: &WindowGroup, held: HeldTransfer) -> Result<()> {
        // SAFETY: no flush has completed the transfer, and the flush that does waits for the stream.
        unsafe { self.trip(group, held.transfer.rank, held.space)?.make(&held.transfer) }.map(drop)
    }

    /// Completes the transfers to one rank, or to all. Afterwards none uses its buffers, even on failure.
    #[inline(never)]
    pub fn complete(
        &self,
        group: &WindowGroup,
        rank: Option<usize>,
        completion: Completion,
    ) -> Result<()> {
        let outcome = self.settle(group, rank, completion);
        let network = group.registry.engine.network().filter(|_| self.stream.is_some());
        let is_refused = network.is_some_and(|network| {
            !network.refusals().take(self.number, |pe| group.is_chosen(rank, pe)).is_empty()
        });
        if is_refused { Err(refusal()) } else { outcome }
    }

    /// Completes all transfers, and leaves it to a flush of `heir` to report those that were refused.
    pub fn hand_over(&self, group: &WindowGroup, heir: &Self) {
        let _ = self.settle(group, None, Completion::Remote);
        if let Some(network) =
            group.registry.engine.network().filter(|_| self.number != heir.number)
        {
            for pe in network.refusals().take(self.number, |_| true) {
                network.refusals().note(heir.number, pe);
            }
        }
    }

    #[inline]
    fn settle(
        &self,
        group: &WindowGroup,
        rank: Option<usize>,
        completion: Completion,
    ) -> Result<()> {
        let mut outcome = Ok(());
        if let Some((inspector, pending)) = &self.inspection {
            let (checked, held, random) = &mut *lock(pending);
            inspector.check_flush(checked, rank, completion == Completion::Local);
            let is_due = |held: &mut HeldTransfer| {
                rank.is_none_or(|rank| rank == held.transfer.rank)
                    && (completion == Completion::Remote || !held.copy_source())
            };
            for held in shuffled(held.extract_if(.., is_due).collect(), random) {
                outcome = outcome.and(self.deliver(group, held));
            }
        }
        if let Some(stream) = &self.stream {
            let chosen = |pe| group.is_chosen(rank, pe);
            if completion == Completion::Local {
                stream.await_replies(&chosen)
            } else {
                stream.complete(&chosen)
            }
        }
        outcome
    }
}
