//! Collective calls on a CUDA stream.
//!
//! A call joins its team's sequence of nonblocking calls when it is enqueued, but waits behind a
//! gate that opens when the CUDA stream reaches the call. So the members agree on the order of
//! calls, however their CUDA streams run. Data in device memory passes through a staging buffer in
//! the symmetric heap.
//!
//! A captured call is a step of a plan instead, and so has a sequence of its own. The members could not agree on its place among the team's other
//! calls, because only the GPU knows when a graph is replayed.

use crate::driver::cu;
use crate::gpu::STAGING_LEN;
use crate::location::Location;
use crate::steps;
use crate::stream::CudaStream;
use crate::wait_kernel::{Condition, address_of};
use farside_core::api::{
    BoxedFold, CollectiveCall, CollectiveOp, Error, Member, Read, ReduceKind, Result, Span, Step,
    Team, Write, lock,
};

/// A collective call that moves data.
#[derive(Clone, Copy)]
pub enum Collective<'a> {
    /// A broadcast from the member of this rank.
    Broadcast(isize),
    /// Each member gets every member's part, in rank order.
    Fcollect,
    /// Each member sends a different part to each member.
    Alltoall,
    /// A reduction, by the operator that this function makes.
    Reduce(&'a dyn Fn() -> BoxedFold),
}

impl Collective<'_> {
    /// How many parts `dest` and `source` have, in a team of `size`.
    fn parts(self, size: usize) -> [usize; 2] {
        match self {
            Self::Broadcast(_) | Self::Reduce(_) => [1, 1],
            Self::Fcollect => [size, 1],
            Self::Alltoall => [size, size],
        }
    }

    /// How many bytes of each part fit in the staging buffer at once.
    fn piece_len(self, size: usize) -> usize {
        STAGING_LEN / self.parts(size)[0] / 16 * 16
    }

    /// Whether a piece that is copied out of the staging buffer would overwrite a piece of `source`
    /// that has not been sent yet. That happens if there are several pieces, and some part of
    /// `dest` starts inside a part of `source`.
    fn overwrites_unsent(self, [dest, source]: [usize; 2], len: usize, size: usize) -> bool {
        let [outputs, inputs] = self.parts(size);
        let starts_inside = |output: usize| {
            let offset = (dest + output * len).wrapping_sub(source);
            offset < inputs * len && !offset.is_multiple_of(len)
        };
        len > self.piece_len(size) && (0..outputs).any(starts_inside)
    }

    /// The engine's call for this collective, on parts of `len` bytes.
    fn to_call(
        self,
        dest: Span<'static, Write>,
        source: Span<'static, Read>,
        len: usize,
        is_strict: bool,
    ) -> CollectiveCall {
        let call = match self {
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
        if is_strict { call.strict() } else { call }
    }
}

impl CudaStream<'_> {
    /// Starts `call` behind a gate. When the CUDA stream gets here, the agent takes the steps
    /// `before` and opens the gate, and the CUDA stream waits for the call to end.
    fn enqueue_call(
        &self,
        team: &Team,
        before: impl Iterator<Item = Step>,
        call: CollectiveCall,
    ) -> Result<()> {
        if self.is_capturing() {
            return self.enqueue_on(team, false, before.chain([Step::Collective(call)]));
        }
        self.enqueue_ticket(false, |gate| {
            let request = team.start(call.gated_by(gate));
            before
                .chain([steps::open_gate(gate), steps::await_request(move || request.clone())])
                .collect()
        })
    }

    /// Makes the CUDA stream wait until every member's CUDA stream has reached this call. If
    /// `is_barrier`, a quiet comes first.
    pub fn sync(&self, team: &Team, is_barrier: bool) -> Result<()> {
        self.enqueue_call(team, self.quiet_steps().filter(|_| is_barrier), CollectiveCall::sync())
    }

    /// Enqueues a call on symmetric arrays. Each part has `len` bytes, made of whole elements of at
    /// most 16 bytes. If `is_strict`, the members also check that their arrays' addresses match.
    ///
    /// # Safety
    /// The arrays stay allocated until the CUDA stream has passed the call.
    pub unsafe fn collective(
        &self,
        team: &Team,
        collective: Collective,
        [dest, source]: [usize; 2],
        len: usize,
        is_strict: bool,
    ) -> Result<()> {
        let locations = &self.device.locations;
        let size = team.pe_set().size();
        if let Collective::Broadcast(rank) = collective
            && rank as usize >= size
        {
            return Err(Error::NoSuchPe { argument: "PE_root", rank, size });
        }
        let memory = &locations.engine.memory;
        let me = locations.engine.me();
        let lens = collective.parts(size).map(|parts| parts.saturating_mul(len));
        match (
            locations.symmetric::<Write>("dest", dest, lens[0], me)?,
            locations.symmetric::<Read>("source", source, lens[1], me)?,
        ) {
            (Location::Host { .. }, Location::Host { .. }) => {
                let call = collective.to_call(
                    memory.span("dest", dest, lens[0])?,
                    memory.span("source", source, lens[1])?,
                    len,
                    is_strict,
                );
                self.enqueue_call(team, [].into_iter(), call)
            }
            _ if collective.overwrites_unsent([dest, source], len, size) => Err(Error::Overlap(
                "in device memory, where a part that passes through the staging buffer in pieces would overwrite itself",
            )),
            // SAFETY: the caller's promise.
            (to, from) => unsafe { self.staged(team, collective, [to, from], len, is_strict) },
        }
    }

    /// Enqueues a call that passes through a staging buffer, a piece at a time. The PE's CUDA streams take turns at the buffer, in the order
    /// in which their calls were enqueued. Captured calls take turns at theirs in the order in which the GPU reaches them.
    unsafe fn staged(
        &self,
        team: &Team,
        collective: Collective,
        [to, from]: [Location; 2],
        len: usize,
        is_strict: bool,
    ) -> Result<()> {
        let [outputs, inputs] = collective.parts(team.pe_set().size());
        let piece_len = collective.piece_len(team.pe_set().size());
        let buffer = self
            .gpu
            .staging_buffer
            .part(usize::from(self.is_capturing()) * 2 * STAGING_LEN, 2 * STAGING_LEN);
        // For each piece: its length, the copies into the buffer, the call, and the copies out of it. Each half of the buffer has room
        // for one piece of every part.
        let mut pieces = (0..len).step_by(piece_len).map(|done| {
            let part = piece_len.min(len - done);
            let at = move |offset| {
                self.device
                    .locations
                    .in_pinned_heap(buffer.local().start().expose_provenance() + offset, part)
            };
            let (dest, source) = (
                buffer.part(0, outputs * part),
                buffer.part(STAGING_LEN, inputs * part).readable(),
            );
            (
                part,
                (0..inputs).map(move |index| {
                    (at(STAGING_LEN + index * part), from.plus(index * len + done))
                }),
                collective.to_call(dest, source, part, is_strict),
                (0..outputs).map(move |index| (to.plus(index * len + done), at(index * part))),
            )
        });
        if self.is_capturing() {
            let steps = pieces.flat_map(|(part, before, call, after)| {
                // SAFETY: the caller's promise.
                let copy = move |(to, from)| unsafe { self.copy_step(to, from, part) };
                before.map(copy).chain([Step::Collective(call)]).chain(after.map(copy))
            });
            let [lock, unlock] = [true, false]
                .map(|is_held| [steps::set_lock(self.device.graph_staging_lock, is_held)]);
            return self.enqueue_on(team, true, lock.into_iter().chain(steps).chain(unlock));
        }
        // The lock is held throughout, so that two threads cannot enqueue their turns on one
        // CUDA stream in the wrong order.
        let (turn, mut tickets) =
            (address_of(self.device.staging_turn.0), lock(&self.device.staging_turn.1));
        let ticket = *tickets;
        *tickets += 1;
        // SAFETY: the caller's promise, and the word of the turns is pinned.
        unsafe {
            let outcome = self.wait_for(Condition::at_least(turn, ticket), false).and_then(|()| {
                pieces.try_for_each(|(part, mut before, call, mut after)| {
                    before.try_for_each(|(to, from)| self.copy(to, from, part, None))?;
                    self.enqueue_call(team, [].into_iter(), call)?;
                    after.try_for_each(|(to, from)| self.copy(to, from, part, None))
                })
            });
            outcome.and(cu!(cuStreamWriteValue64_v2(self.raw, turn, ticket + 1, 0)))
        }
    }
}
