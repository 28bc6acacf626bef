//! Collective calls on a stream.
//!
//! Each joins its team's nonblocking calls when it is enqueued, behind a gate that opens when the stream gets
//! there. So members agree on the order however their streams run. Device memory passes through the stage.

use crate::driver::{AT_LEAST, cu};
use crate::gpu::STAGE;
use crate::location::Location;
use crate::steps;
use crate::stream::CudaStream;
use crate::stream_queue::address_of;
use farside_core::api::{
    BoxedFold, CollectiveCall, CollectiveOp, Error, Member, Read, ReduceKind, Result, Span, Step,
    Team, Write, lock,
};

/// A collective call that moves data.
#[derive(Clone, Copy)]
pub enum Collective<'a> {
    /// From the member of this rank.
    Broadcast(isize),
    /// Every member's part, in rank order.
    Fcollect,
    /// A part from each member to each.
    Alltoall,
    /// A reduction, by the operator that this makes.
    Reduce(&'a dyn Fn() -> BoxedFold),
}

impl Collective<'_> {
    /// The parts in `dest` and in `source`, in a team of `size`.
    fn parts(self, size: usize) -> [usize; 2] {
        match self {
            Self::Broadcast(_) | Self::Reduce(_) => [1, 1],
            Self::Fcollect => [size, 1],
            Self::Alltoall => [size, size],
        }
    }

    /// The bytes of each part that pass through the stage at once.
    fn piece(self, size: usize) -> usize {
        STAGE / self.parts(size)[0] / 16 * 16
    }

    /// Whether a piece that comes back from the stage would land on a later piece of `source`. That happens
    /// if there are several pieces, and some part of `dest` starts inside a part of `source`.
    fn overwrites_unsent(self, [dest, source]: [usize; 2], len: usize, size: usize) -> bool {
        let [outputs, inputs] = self.parts(size);
        let starts_inside = |output: usize| {
            let offset = (dest + output * len).wrapping_sub(source);
            offset < inputs * len && !offset.is_multiple_of(len)
        };
        len > self.piece(size) && (0..outputs).any(starts_inside)
    }

    /// The call on parts of `len` bytes.
    fn order(
        self,
        dest: Span<'static, Write>,
        source: Span<'static, Read>,
        len: usize,
        is_strict: bool,
    ) -> CollectiveCall {
        let order = match self {
            Self::Broadcast(root) => CollectiveCall::new(
                CollectiveOp::Broadcast { len, root: root as usize },
                dest,
                source,
            ),
            Self::Fcollect => CollectiveCall::new(CollectiveOp::Fcollect { len }, dest, source),
            Self::Alltoall => CollectiveCall::new(CollectiveOp::Alltoall { len }, dest, source),
            Self::Reduce(operator) => {
                CollectiveCall::reduce(dest, source, operator(), ReduceKind::All)
            }
        };
        if is_strict { order.strict() } else { order }
    }
}

impl CudaStream<'_> {
    fn join(
        &self,
        team: &Team,
        before: impl Iterator<Item = Step>,
        order: CollectiveCall,
    ) -> Result<()> {
        let make = |gate| {
            let request = team.start(order.gated_by(gate));
            before
                .chain([steps::open_gate(gate), steps::await_request(move || request.clone())])
                .collect()
        };
        // SAFETY: it is this stream's lane.
        unsafe { self.stream_queue()?.order(self.raw, make) }
    }

    /// Holds the stream until every member's has got here, if it `is_barrier`, after a quiet.
    pub fn sync(&self, team: &Team, is_barrier: bool) -> Result<()> {
        self.join(team, self.quieting().filter(|_| is_barrier), CollectiveCall::sync())
    }

    /// A call on symmetric arrays whose parts have `len` bytes, of whole elements of 16 bytes at most.
    /// If it `is_strict`, the members also compare where their arrays are.
    ///
    /// # Safety
    /// They stay allocated until the stream has passed it.
    pub unsafe fn collective(
        &self,
        team: &Team,
        call: Collective,
        [dest, source]: [usize; 2],
        len: usize,
        is_strict: bool,
    ) -> Result<()> {
        let (locations, size) = (&self.device.locations, team.pe_set().size());
        if let Collective::Broadcast(rank) = call
            && rank as usize >= size
        {
            return Err(Error::NoSuchPe { argument: "PE_root", rank, size });
        }
        let (parts, memory, me) =
            (call.parts(size), &locations.engine.memory, locations.engine.me());
        let lens = parts.map(|parts| parts.saturating_mul(len));
        match (
            locations.symmetric::<Write>("dest", dest, lens[0], me)?,
            locations.symmetric::<Read>("source", source, lens[1], me)?,
        ) {
            (Location::Host { .. }, Location::Host { .. }) => {
                let order = call.order(
                    memory.span("dest", dest, lens[0])?,
                    memory.span("source", source, lens[1])?,
                    len,
                    is_strict,
                );
                self.join(team, [].into_iter(), order)
            }
            _ if call.overwrites_unsent([dest, source], len, size) => Err(Error::Overlap(
                "in device memory, where a part that passes through the stage in pieces would overwrite itself",
            )),
            // SAFETY: the caller's promise.
            (to, from) => unsafe { self.staged(team, call, [to, from], len, is_strict) },
        }
    }

    /// The PE's streams take turns at the stage, in the order of their calls.
    unsafe fn staged(
        &self,
        team: &Team,
        call: Collective,
        [to, from]: [Location; 2],
        len: usize,
        is_strict: bool,
    ) -> Result<()> {
        let ([outputs, inputs], (turn, tickets)) =
            (call.parts(team.pe_set().size()), &self.device.stage_turn);
        let (step, stage) = (call.piece(team.pe_set().size()), self.gpu.stage);
        let at = |offset| Location::Host {
            address: stage.local().start().expose_provenance() + offset,
            is_pinned: true,
        };
        // SAFETY: the caller's promise. Each half of the stage has room for a step of every part.
        unsafe {
            let round = |done: usize| {
                let part = step.min(len - done);
                (0..inputs).try_for_each(|index| {
                    self.copy(
                        at(STAGE + index * part),
                        from.plus(index * len + done),
                        part,
                        Vec::new(),
                    )
                })?;
                self.join(
                    team,
                    [].into_iter(),
                    call.order(
                        stage.part(0, outputs * part),
                        stage.part(STAGE, inputs * part).readable(),
                        part,
                        is_strict,
                    ),
                )?;
                (0..outputs).try_for_each(|index| {
                    self.copy(to.plus(index * len + done), at(index * part), part, Vec::new())
                })
            };
            // Held throughout, so that two threads cannot enqueue their turns on one stream in the wrong order.
            let mut tickets = lock(tickets);
            let ticket = *tickets;
            *tickets += 1;
            let outcome = cu!(cuStreamWaitValue64_v2(self.raw, address_of(turn), ticket, AT_LEAST))
                .and_then(|()| (0..len).step_by(step).try_for_each(round));
            outcome.and(cu!(cuStreamWriteValue64_v2(self.raw, address_of(turn), ticket + 1, 0)))
        }
    }
}
