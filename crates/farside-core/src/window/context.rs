//! A window's context: the transfers that one flush completes. Each duplicate has its own.

use super::group::WindowGroup;
use super::pending::{self, Issued};

use super::target::{Origin, refusal};
use super::transfer::{Space, Transfer, Trip};
use crate::error::Result;
use crate::inspect::Inspector;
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

/// The transfers that are not complete, and what shuffles them.
type Pending = Mutex<(Vec<Issued>, fastrand::Rng)>;

pub struct WindowContext {
    number: u64,
    stream: Option<Arc<NetworkStream>>,
    inspection: Option<(&'static Inspector, Pending)>,
}

impl WindowContext {
    pub fn new(group: &WindowGroup, stream: Option<Arc<NetworkStream>>) -> Self {
        let inspection = group.registry.engine.world.inspector().map(|inspector| {
            (&**inspector, Mutex::new((Vec::new(), fastrand::Rng::with_seed(inspector.new_seed()))))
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
                trip.make(transfer)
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
        // SAFETY: the caller's promise covers both.
        let transfer = unsafe {
            Trip { is_dry: is_held, ..trip }.make(transfer)?;
            std::mem::transmute::<Transfer<'_>, Transfer<'static>>(transfer.clone())
        };
        let (written, fetched) = transfer.lens()?;
        inspector.trace_transfer(pe, written.max(fetched), written == 0);
        if !is_held && !inspector.checks() {
            return Ok(());
        }
        if let Some(stream) = self.stream.as_ref().filter(|_| !is_held) {
            stream.await_replies(&|other| other == pe);
        }
        let (base, unit) = match trip.space {
            Space::Handle(_, extent, unit) => (extent.address, unit),
            _ => (trip.target.memory.address, trip.target.unit),
        };
        let start = transfer.displacement.wrapping_mul(unit as isize).wrapping_add(base as isize);
        let issued = Issued::new(
            transfer,
            (trip.space, start, written.max(fetched)),
            is_held,
            inspector.checks(),
        );
        let mut pending = lock(pending);
        if let Some(race) = pending.0.iter().find_map(|earlier| earlier.race_with(&issued)) {
            inspector.report_mistake(race);
        }
        // Whoever sees a notification knows that its transfer is complete, with no flush.
        pending.0.extend((!is_urgent).then_some(issued));
        let excess = pending.0.len().saturating_sub(pending::MOST);
        pending.0.drain(..excess).try_for_each(|oldest| self.end(group, inspector, oldest))
    }

    fn end(&self, group: &WindowGroup, inspector: &Inspector, mut issued: Issued) -> Result<()> {
        issued.verify().unwrap_or_else(|race| inspector.report_mistake(race));
        // SAFETY: the transfer has not been completed, and whoever does that waits for the line.
        let make = |trip: Trip| unsafe { trip.make(&issued.transfer) };
        if issued.is_held {
            self.trip(group, issued.transfer.rank, issued.space).and_then(make)
        } else {
            Ok(())
        }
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
            let (pending, random) = &mut *lock(pending);
            let ends = |issued: &mut Issued| {
                rank.is_none_or(|rank| rank == issued.transfer.rank) && {
                    issued.verify().unwrap_or_else(|race| inspector.report_mistake(race));
                    completion == Completion::Remote || !issued.outlives_buffers()
                }
            };
            for issued in pending::shuffled(pending.extract_if(.., ends).collect(), random) {
                outcome = outcome.and(self.end(group, inspector, issued));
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
