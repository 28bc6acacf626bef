//! A ring of slots through which many producers send requests to one consumer. The producers are a
//! GPU's threads, whose side is in `shmemx_cuda.cuh`. This is the consumer's side.
//!
//! A producer draws a ticket from a counter, and the consumer serves tickets in order. Ticket `t`
//! uses slot `t % SLOTS`, whose state says who may use the rest of the slot:
//!
//! | State | Meaning | Next step |
//! |---|---|---|
//! | `4t` | Free for ticket `t` | The producer writes its request |
//! | `4t + 1` | Submitted | The consumer serves the request |
//! | `4t + 2` | Replied to, if the producer wants a reply | The producer reads the reply |
//!
//! Invariant: the side that uses the slot last frees it for ticket `t + SLOTS`. Each change of
//! state is a store, since a GPU may have no atomic updates on the CPU's memory.

use super::atomic::{AtomicU64, Ordering::*};

/// The memory of a ring. The provided methods are the consumer's protocol.
pub trait RequestRing {
    /// The number of slots.
    const SLOTS: u64;

    /// The state of the slot that `ticket` uses.
    fn state(&self, ticket: u64) -> &AtomicU64;

    /// How many tickets have been served. After an `Acquire` load, their effects are visible.
    fn served(&self) -> &AtomicU64;

    /// Frees each slot for its first ticket. Call it before any producer has the ring.
    fn initialize(&self) {
        for ticket in 0..Self::SLOTS {
            self.state(ticket).store(4 * ticket, Relaxed);
        }
    }

    /// The state of `ticket`'s slot once its request has been submitted.
    #[inline]
    fn submitted_state(ticket: u64) -> u64 {
        4 * ticket + 1
    }

    /// Serves `ticket`, which must be the first that has not been served, by calling `serve`. That
    /// returns whether it has written a reply for which the producer waits.
    ///
    /// Returns false without calling `serve` if the request has not been submitted yet.
    #[inline]
    fn try_serve(&self, ticket: u64, serve: impl FnOnce() -> bool) -> bool {
        let state = self.state(ticket);
        // The load and the store of the state pair with the producers'.
        if state.load(Acquire) != Self::submitted_state(ticket) {
            return false;
        }
        let next_state = if serve() { 4 * ticket + 2 } else { 4 * (ticket + Self::SLOTS) };
        self.served().store(ticket + 1, Release); // Pairs with the loads that wait for `drain_goal`.
        state.store(next_state, Release);
        true
    }

    /// A value of [`Self::served`] at which every request that has been submitted so far is served.
    /// Any thread may call it.
    fn drain_goal(&self) -> u64 {
        // Pairs with the store in `try_serve`, for requests that are already served.
        let states = (0..Self::SLOTS).map(|slot| self.state(slot).load(Acquire));
        states.filter(|state| state % 4 == 1).map(|state| state / 4 + 1).max().unwrap_or(0)
    }
}

#[cfg(all(test, loom))]
mod models;
