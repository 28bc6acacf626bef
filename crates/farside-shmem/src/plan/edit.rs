//! Finding a plan, and adding a step to it.

use crate::call::Call;
use crate::constants::{ERR_FAILED, PLAN_INVALID};
use crate::handle::PlanHandle;
use crate::state::{CreatedPlan, PLANS};
use farside_core::api::{Access, Bytes, Context, Engine, Error, Result, Route, Span, Step, Target};

/// The plan of a handle, or `None` for `SHMEMX_PLAN_INVALID`.
pub fn find(call: Call, plan: PlanHandle) -> Option<&'static CreatedPlan> {
    call.engine();
    if plan == PLAN_INVALID {
        call.explain("the plan is SHMEMX_PLAN_INVALID");
        return None;
    }
    let stale = || call.fail(format_args!("plan {:#x} was destroyed, or never created", plan.0));
    Some(PLANS.get(plan.0).unwrap_or_else(stale))
}

/// Converts `outcome` to a C return code, and prints the reason for a failure.
pub fn status(call: Call, outcome: Result<()>) -> i32 {
    outcome.map_err(|error| call.explain(error)).map_or(ERR_FAILED, |()| 0)
}

/// Checks a step's arguments.
pub struct StepArguments(Call, Context<'static>);

impl StepArguments {
    /// The symmetric bytes at `address` on the PE of `rank`.
    pub fn remote<A: Access>(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
        rank: i32,
    ) -> Result<Target<A>> {
        // SAFETY: a step asks a remote target only for its bytes on a given PE.
        let span: Span<A> = unsafe { self.0.engine().indirect.span(argument, address, len) }?;
        Ok(Target(span, self.1.pe(rank as isize)?))
    }

    /// Like [`Self::remote`], for a word that must be aligned to its length.
    pub fn word<A: Access>(
        &self,
        argument: &'static str,
        address: usize,
        len: usize,
        rank: i32,
    ) -> Result<Target<A>> {
        farside_core::api::aligned(argument, address, len)?;
        self.remote(argument, address, len, rank)
    }
}

/// Checks that a pointer to `bytes` bytes is not null. Otherwise the step would crash the agent's
/// thread later, far from the mistake.
pub fn require_non_null(argument: &'static str, pointer: *const u8, bytes: usize) -> Result<()> {
    if bytes > 0 && pointer.is_null() { Err(Error::NullBuffer { argument, bytes }) } else { Ok(()) }
}

/// A local buffer of a step, which need not be symmetric.
///
/// # Safety
/// The C contract, for as long as the plan can run.
pub unsafe fn local<A: Access>(
    argument: &'static str,
    start: *const u8,
    len: usize,
) -> Result<Bytes<'static, A>> {
    require_non_null(argument, start, len)?;
    if len > isize::MAX as usize {
        return Err(Error::NoBuffer { argument, address: start.addr(), bytes: len });
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { Bytes::new(start, len) })
}

#[inline(never)]
pub fn add(call: Call, plan: PlanHandle, make: &dyn Fn(&StepArguments) -> Result<Step>) -> i32 {
    let Some(created) = find(call, plan) else { return ERR_FAILED };
    let Engine { memory, indirect, .. } = call.engine();
    let arguments =
        StepArguments(call, Context::new(memory, indirect, &created.pe_set, Route(None)));
    status(call, make(&arguments).and_then(|step| created.plan().add_reaching(indirect, step)))
}
