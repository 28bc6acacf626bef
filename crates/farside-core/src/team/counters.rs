//! A barrier on counters that start and end at zero, as an active set's `pSync` must.
//!
//! Invariant: counter `k` of a member is raised only by the member `2^k` ranks below it, once for
//! each barrier, and lowered by its owner. A member has consumed all that was sent to it when it
//! returns, so its memory is free at once; and a peer already in the next barrier just counts to 2.

use crate::error::Result;
use crate::limits::MAX_PES;
use crate::pe::PeSet;
use crate::progress::waiter::{Awaited, Wait};
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::*;

/// The counters that each member needs.
pub const COUNTERS: usize =
    if cfg!(loom) { 2 } else { MAX_PES.next_power_of_two().ilog2() as usize };

/// Returns once every member has entered. `counter(rank, k)` is counter `k` of a member.
pub fn barrier<'a>(
    pe_set: PeSet,
    rank: usize,
    waiter: &impl Wait,
    counter: impl Fn(usize, usize) -> &'a AtomicU64,
) -> Result<()> {
    let size = pe_set.size();
    for k in 0..size.next_power_of_two().ilog2() as usize {
        counter((rank + (1 << k)) % size, k).fetch_add(1, Release); // Pairs with the load below.
        waiter.notify_own();
        let (own, sender) = (counter(rank, k), pe_set.pe((rank + size - (1 << k)) % size));
        waiter.until(Awaited::Peer(sender), || own.load(Acquire) != 0)?;
        own.fetch_sub(1, Relaxed);
    }
    Ok(())
}
