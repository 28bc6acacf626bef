//! A window's context: the set of transfers that one flush completes. Each duplicate of a window
//! has a context of its own.

use super::group::WindowGroup;
use super::held::{HeldTransfer, shuffled};
use super::target::{Requester, refusal};
use super::transfer::{Addressing, Transfer, TransferPath};
use crate::error::Result;
use crate::inspect::{IncompleteTransfer, Inspector, MAX_TRANSFERS};
use crate::protocol::NetworkStream;
use crate::sync::lock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

/// How far a flush completes transfers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Completion {
    /// The origin's buffers may be reused.
    Local,
    /// The transfers are complete at their targets too.
    Remote,
}

/// The transfers that the checker remembers, the transfers that `--reorder` holds back, and the
/// generator that shuffles the latter.
type InspectedTransfers = Mutex<(Vec<IncompleteTransfer>, Vec<HeldTransfer>, fastrand::Rng)>;

pub struct WindowContext {
    number: u64,
    stream: Option<Arc<NetworkStream>>,
    inspection: Option<(&'static Inspector, InspectedTransfers)>,
}

impl WindowContext {
    pub fn new(group: &WindowGroup, stream: Option<Arc<NetworkStream>>) -> Self {
        let inspection = group.registry.engine.world.inspector().map(|inspector| {
            let random = fastrand::Rng::with_seed(inspector.new_seed());
            (&**inspector, Mutex::new((Vec::new(), Vec::new(), random)))
        });
        Self {
            number: group.registry.contexts.fetch_add(1, Relaxed) + 1,
            stream: stream.filter(|_| group.spans_nodes()),
            inspection,
        }
    }

    /// Whether every transfer is complete when its call returns.
    #[inline(always)]
    pub fn is_synchronous(&self) -> bool {
        self.stream.is_none() && self.inspection.is_none()
    }

    #[inline(always)]
    pub fn requester<'a>(&'a self, group: &'a WindowGroup) -> Requester<'a> {
        Requester { registry: group.registry, stream: self.stream.as_deref(), context: self.number }
    }

    #[inline]
    fn path<'a>(
        &'a self,
        group: &'a WindowGroup,
        rank: usize,
        addressing: Addressing,
    ) -> Result<TransferPath<'a>> {
        Ok(TransferPath {
            requester: self.requester(group),
            target: group.target(rank)?,
            addressing,
            validates_only: false,
        })
    }

    /// Starts a transfer. If `is_notified`, a notification will follow it, so `--reorder` does not
    /// hold it back.
    ///
    /// # Safety
    /// The transfer's buffers must stay valid until its local completion.
    #[inline]
    pub unsafe fn issue(
        &self,
        group: &WindowGroup,
        transfer: &Transfer,
        addressing: Addressing,
        is_notified: bool,
    ) -> Result<()> {
        let path = self.path(group, transfer.rank, addressing)?;
        // SAFETY: the caller's promise.
        unsafe {
            if self.inspection.is_none() {
                path.start(transfer).map(drop)
            } else {
                self.inspect(group, path, transfer, is_notified)
            }
        }
    }

    /// Starts or holds back a transfer of an inspected job.
    ///
    /// # Safety
    /// As for [`Self::issue`].
    #[cold]
    unsafe fn inspect(
        &self,
        group: &WindowGroup,
        path: TransferPath,
        transfer: &Transfer,
        is_notified: bool,
    ) -> Result<()> {
        let Some((inspector, transfers)) = &self.inspection else { return Ok(()) };
        let is_held = inspector.reorders() && !is_notified;
        let pe = path.target.pe;
        // SAFETY: the caller's promise.
        let start = unsafe { TransferPath { validates_only: is_held, ..path }.start(transfer) }?;
        // SAFETY: likewise. The buffers are not used after the transfer's local completion.
        let transfer =
            unsafe { std::mem::transmute::<Transfer, Transfer<'static>>(transfer.clone()) };
        let (written, fetched) = transfer.lens()?;
        inspector.trace_transfer(pe, written.max(fetched), written == 0);
        if !is_held && !inspector.checks() {
            return Ok(());
        }
        // The checker needs the final contents of the result buffer.
        if let Some(stream) = self.stream.as_ref().filter(|_| !is_held) {
            stream.await_replies(&|other| other == pe);
        }
        let end = start + written.max(fetched) as isize;
        let bytes = transfer.target.is_contiguous().then_some(start..end);
        // A notification shows that its transfer is complete without a flush, so the checker does
        // not remember such a transfer.
        let buffers = (!is_notified).then_some((&transfer.source, &transfer.result));
        let (checked, held, _) = &mut *lock(transfers);
        inspector.check_transfer(checked, (transfer.rank, transfer.opcode, bytes), buffers);
        held.extend(is_held.then_some(HeldTransfer {
            transfer,
            addressing: path.addressing,
            copy: None,
        }));
        if held.len() > MAX_TRANSFERS { self.deliver(group, held.remove(0)) } else { Ok(()) }
    }

    fn deliver(&self, group: &WindowGroup, held: HeldTransfer) -> Result<()> {
        // SAFETY: no flush has completed the transfer, and the flush that does waits for the
        // stream.
        unsafe { self.path(group, held.transfer.rank, held.addressing)?.start(&held.transfer) }
            .map(drop)
    }

    /// Completes the transfers to one rank, or to all. Afterwards none of them uses its buffers,
    /// even if this fails.
    #[inline(never)]
    pub fn complete(
        &self,
        group: &WindowGroup,
        rank: Option<usize>,
        completion: Completion,
    ) -> Result<()> {
        let outcome = self.await_transfers(group, rank, completion);
        let network = group.registry.engine.network().filter(|_| self.stream.is_some());
        let is_refused = network.is_some_and(|network| {
            !network.refusals().take(self.number, |pe| group.is_chosen(rank, pe)).is_empty()
        });
        if is_refused { Err(refusal()) } else { outcome }
    }

    /// Completes all transfers. If a target has refused any, the next flush of `successor` reports
    /// that.
    pub fn hand_over(&self, group: &WindowGroup, successor: &Self) {
        let _ = self.await_transfers(group, None, Completion::Remote);
        if let Some(network) =
            group.registry.engine.network().filter(|_| self.number != successor.number)
        {
            for pe in network.refusals().take(self.number, |_| true) {
                network.refusals().note(successor.number, pe);
            }
        }
    }

    #[inline]
    fn await_transfers(
        &self,
        group: &WindowGroup,
        rank: Option<usize>,
        completion: Completion,
    ) -> Result<()> {
        let mut outcome = Ok(());
        if let Some((inspector, transfers)) = &self.inspection {
            let (checked, held, random) = &mut *lock(transfers);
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
