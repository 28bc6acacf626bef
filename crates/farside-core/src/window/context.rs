//! A window's context: the set of transfers that one flush completes. Each duplicate of a window
//! has a context of its own.

use super::control::ControlWord;
use super::group::WindowGroup;
use super::held::{HeldTransfer, shuffled};
use super::target::{Requester, refusal};
use super::transfer::{Addressing, Transfer, TransferPath};
use crate::error::Result;
use crate::inspect::{self, ByteId, CheckedTransfer, Inspector, StreamId};
use crate::kernel::accumulate::Opcode;
use crate::kernel::layout::Buffer;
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

/// The most transfers of one context that `--reorder` holds back.
const MAX_HELD: usize = 256;

/// What a context has in an inspected job.
struct Inspection {
    inspector: &'static Inspector,
    id: StreamId,
    /// The transfers that `--reorder` holds back, and the generator that shuffles them.
    held: Mutex<(Vec<HeldTransfer>, fastrand::Rng)>,
}

impl Drop for Inspection {
    fn drop(&mut self) {
        if let Some(checker) = self.inspector.checker() {
            checker.close(self.id);
        }
    }
}

pub struct WindowContext {
    number: u64,
    stream: Option<Arc<NetworkStream>>,
    inspection: Option<Box<Inspection>>,
}

impl WindowContext {
    pub fn new(group: &WindowGroup, stream: Option<Arc<NetworkStream>>) -> Self {
        let inspection = group.registry.engine.world.inspector().map(|inspector| {
            let random = fastrand::Rng::with_seed(inspector.new_seed());
            let id = inspector.checker().map_or(StreamId::OWN, |checker| checker.open(false));
            Box::new(Inspection { inspector, id, held: Mutex::new((Vec::new(), random)) })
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

    /// Starts a transfer. If a notification on a `counter` will follow it, `--reorder` does not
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
        counter: Option<ControlWord>,
    ) -> Result<()> {
        let path = self.path(group, transfer.rank, addressing)?;
        // SAFETY: the caller's promise.
        unsafe {
            if self.inspection.is_none() {
                path.start(transfer).map(drop)
            } else {
                self.inspect(group, path, transfer, counter)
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
        counter: Option<ControlWord>,
    ) -> Result<()> {
        let Some(Inspection { inspector, id, held }) = self.inspection.as_deref() else {
            return Ok(());
        };
        let (checker, pe) = (inspector.checker(), path.target.pe);
        // The checker must know which writes a fetching accumulate has seen.
        let synchronises = checker.is_some()
            && matches!(transfer.opcode, Opcode::Accumulate(_))
            && transfer.result.is_some();
        let is_held = inspector.reorders() && counter.is_none() && !synchronises;
        // SAFETY: the caller's promise.
        let start = unsafe { TransferPath { validates_only: true, ..path }.start(transfer) }?;
        // SAFETY: likewise. The buffers are not used after the transfer's local completion.
        let transfer =
            unsafe { std::mem::transmute::<Transfer, Transfer<'static>>(transfer.clone()) };
        let lens = transfer.lens()?;
        inspector.trace_transfer(pe, lens.0.max(lens.1), lens.0 == 0);
        let checked = checker.and_then(|checker| {
            let has_offsets =
                path.target.on_node.is_none() && matches!(path.addressing, Addressing::Fixed);
            let checked = CheckedTransfer {
                context: *id,
                network: self.stream.as_deref(),
                pe,
                window: if has_offsets { group.id() } else { 0 },
                target: transfer.target.clone().shifted(start - transfer.target.hull().start)?,
                opcode: transfer.opcode,
                lens,
                source: transfer.source.clone(),
                result: transfer.result.as_ref().map(Buffer::readable),
                counter: counter.map(|word| ByteId::of_control_word(group.name_of(word))),
            };
            Some((checker, checker.before_transfer(&checked), checked))
        });
        if is_held {
            let (held, _) = &mut *lock(held);
            held.push(HeldTransfer { transfer, addressing: path.addressing, copy: None });
            if held.len() > MAX_HELD {
                self.deliver(group, held.remove(0))?;
            }
        } else {
            // Accumulates on the same bytes must stay in order.
            let is_due = |held: &mut HeldTransfer| {
                synchronises
                    && held.transfer.rank == transfer.rank
                    && matches!(held.transfer.opcode, Opcode::Accumulate(_))
            };
            lock(held).0.extract_if(.., is_due).try_for_each(|held| self.deliver(group, held))?;
            // SAFETY: the caller's promise.
            unsafe { path.start(&transfer) }?;
        }
        if let Some((checker, access, checked)) = checked {
            // The checker needs the final contents of the result buffer.
            if let Some(stream) = self.stream.as_ref().filter(|_| !is_held && lens.1 > 0) {
                stream.await_replies(&|other| other == pe);
            }
            checker.after_transfer(checked, access, !is_held);
        }
        Ok(())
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
        if let Some(Inspection { inspector, id, held }) = self.inspection.as_deref() {
            if let Some(checker) = inspector.checker() {
                let how = match completion {
                    Completion::Local => inspect::Completion::Local,
                    Completion::Remote => inspect::Completion::Remote,
                };
                checker.complete(*id, &|pe| group.is_chosen(rank, pe), how);
            }
            let (held, random) = &mut *lock(held);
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
