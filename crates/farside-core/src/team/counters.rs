//! The dissemination barrier (Hensgen, Finkel and Manber), and its form for active sets.
//!
//! Active sets and windows use it because they have no team, and so no sync slots.

use crate::error::Result;
use crate::limits::MAX_PES;
use crate::pe::PeSet;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::*;

/// The counters that each member needs.
pub const COUNTERS: usize =
    if cfg!(loom) { 2 } else { MAX_PES.next_power_of_two().ilog2() as usize };

/// The rounds of a dissemination barrier among `size` ranks. In round `k`, `signal(k, to)` signals
/// the rank `2^k` above this one, and `wait(k, from)` waits for the signal of the rank `2^k` below.
/// If signals release and waits acquire, every rank's earlier writes are visible afterwards.
#[inline(always)]
pub fn disseminate(
    rank: usize,
    size: usize,
    signal: impl Fn(usize, usize),
    wait: impl Fn(usize, usize) -> Result<()>,
) -> Result<()> {
    for k in 0..size.next_power_of_two().ilog2() as usize {
        signal(k, (rank + (1 << k)) % size);
        wait(k, (rank + size - (1 << k)) % size)?;
    }
    Ok(())
}

/// Returns once every member has entered. `counter(rank, k)` is counter `k` of a member. The
/// counters start and end at zero, as an active set's `pSync` must.
///
/// Invariant: counter `k` of a member is incremented only by the member `2^k` ranks below it, once
/// for each barrier, and decremented only by its owner. A member has consumed all of this barrier's
/// signals when it returns, so its counters may be reused at once. A peer that is already in the
/// next barrier just raises a counter to 2.
pub fn barrier<'a>(
    pe_set: &PeSet,
    rank: usize,
    waiter: &impl Wait,
    counter: impl Fn(usize, usize) -> &'a AtomicU64,
) -> Result<()> {
    let signal = |k, to| {
        counter(to, k).fetch_add(1, Release); // Pairs with the load below.
        waiter.notify_own();
    };
    disseminate(rank, pe_set.size(), signal, |k, from| {
        let own = counter(rank, k);
        waiter.until(Awaited::Peer(pe_set.pe(from)), || own.load(Acquire) != 0)?;
        own.fetch_sub(1, Relaxed);
        Ok(())
    })
}
