//! Loom models of the ring. The consumer is the real code, and [`Ring::request`] is a Rust
//! rendering of the producer in `shmemx_cuda.cuh`. See `crate::models` for the conventions.

use super::RequestRing;
use crate::sync::atomic::{AtomicU64, Ordering::*};
use loom::cell::Cell as Plain;
use loom::thread::{spawn, yield_now};
use std::sync::Arc;

#[derive(Default)]
struct Slot {
    state: AtomicU64,
    wants_reply: Plain<bool>,
    /// The request's payload, and then the reply.
    data: Plain<u64>,
}

struct Ring<const N: usize> {
    slots: [Slot; N],
    tickets: AtomicU64,
    served: AtomicU64,
    /// Where the consumer writes the payload of each ticket, as a put would.
    targets: [Plain<u64>; 4],
}

// SAFETY: loom runs one thread at a time, and reports the races that would make this unsound.
unsafe impl<const N: usize> Sync for Ring<N> {}

impl<const N: usize> RequestRing for Ring<N> {
    const SLOTS: u64 = N as u64;

    fn state(&self, ticket: u64) -> &AtomicU64 {
        &self.slot(ticket).state
    }

    fn served(&self) -> &AtomicU64 {
        &self.served
    }
}

fn payload(ticket: u64) -> u64 {
    100 + ticket
}

/// Two spinning threads could take turns for ever while a third starves. A failed try changes
/// nothing, so after a few of them loom is told to finish the run in one fair schedule.
fn spin_until(mut ready: impl FnMut() -> bool) {
    let mut failures = 0;
    while !ready() {
        failures += 1;
        if failures == 3 {
            loom::skip_branch();
        }
        yield_now();
    }
}

impl<const N: usize> Ring<N> {
    fn slot(&self, ticket: u64) -> &Slot {
        &self.slots[ticket as usize % N]
    }

    /// `shmemx_device::ask`, step for step. Returns the ticket.
    fn request(&self, wants_reply: bool) -> u64 {
        let ticket = self.tickets.fetch_add(1, Relaxed);
        let slot = self.slot(ticket);
        spin_until(|| slot.state.load(Acquire) == 4 * ticket);
        slot.wants_reply.set(wants_reply);
        slot.data.set(payload(ticket));
        slot.state.store(4 * ticket + 1, Release);
        if wants_reply {
            spin_until(|| slot.state.load(Acquire) == 4 * ticket + 2);
            assert_eq!(slot.data.get(), !payload(ticket));
            slot.state.store(4 * (ticket + Self::SLOTS), Release);
        }
        ticket
    }

    fn serve_next(&self) -> bool {
        let ticket = self.served.load(Relaxed);
        self.try_serve(ticket, || {
            let slot = self.slot(ticket);
            assert_eq!(slot.data.get(), payload(ticket));
            assert_eq!(self.targets[ticket as usize].replace(payload(ticket)), 0);
            if slot.wants_reply.get() {
                slot.data.set(!payload(ticket));
            }
            slot.wants_reply.get()
        })
    }
}

/// Runs the `producers`, which make so many `requests` in all, and one consumer, in every schedule
/// with up to `preemptions`.
fn model<const N: usize>(preemptions: usize, requests: u64, producers: &'static [fn(&Ring<N>)]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        let ring = Arc::new(Ring::<N> {
            slots: std::array::from_fn(|_| Slot::default()),
            tickets: AtomicU64::new(0),
            served: AtomicU64::new(0),
            targets: Default::default(),
        });
        ring.initialize();
        let start = |&producer: &fn(&Ring<N>)| {
            let ring = ring.clone();
            spawn(move || producer(&ring))
        };
        let threads: Vec<_> = producers.iter().map(start).collect();
        for _ in 0..requests {
            spin_until(|| ring.serve_next());
        }
        for thread in threads {
            thread.join().unwrap();
        }
        assert!(!ring.serve_next());
        for ticket in 0..requests {
            assert_eq!(ring.targets[ticket as usize].get(), payload(ticket));
        }
        for ticket in requests..requests + N as u64 {
            assert_eq!(ring.state(ticket).load(Relaxed), 4 * ticket, "every slot ends up free");
        }
    });
}

fn put<const N: usize>(ring: &Ring<N>) {
    ring.request(false);
}

fn get<const N: usize>(ring: &Ring<N>) {
    ring.request(true);
}

#[test]
fn a_slot_is_used_again_only_after_its_request_and_its_reply_are_read() {
    model::<1>(3, 2, &[put, get]);
}

#[test]
fn tickets_are_served_once_and_in_order_as_the_ring_wraps() {
    fn two_puts(ring: &Ring<2>) {
        put(ring);
        put(ring);
    }
    model::<2>(3, 3, &[two_puts, get]);
}

#[test]
fn draining_completes_the_requests_that_were_submitted() {
    fn put_and_drain(ring: &Ring<2>, pause: fn()) {
        let tickets = [ring.request(false), ring.request(false), ring.request(false)];
        pause();
        let goal = ring.drain_goal();
        spin_until(|| ring.served().load(Acquire) >= goal);
        for ticket in tickets {
            assert_eq!(ring.targets[ticket as usize].get(), payload(ticket));
        }
    }
    model::<2>(4, 3, &[|ring| put_and_drain(ring, || {})]);
    // The yield lets the consumer serve everything first, a schedule that loom otherwise misses.
    model::<2>(4, 3, &[|ring| put_and_drain(ring, yield_now)]);
}
