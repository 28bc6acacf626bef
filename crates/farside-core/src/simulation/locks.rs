//! Locks between nodes exclude, serve in order, and cost the same messages in a job of any size.

use super::census::Census;
use super::{Job, Process, contents, seeds};
use crate::error::Error;
use crate::kernel::bytes::{Bytes, Write};
use crate::lock::RoutedLock;
use crate::memory::symmetric::Span;
use crate::team::tag::Kind;
use crate::transport::Transport;
use crate::transport::shm::{Get, Put};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// Makes a lock, and returns it with its word.
fn new_lock(process: &Process) -> (RoutedLock<'_>, Span<'_, Write>) {
    let word = process.allocate(8);
    (RoutedLock::new(&process.engine.runtime, word), word)
}

#[test]
fn the_next_holder_sees_the_puts_to_any_pe_and_the_word_ends_as_zero() {
    const ROUNDS: u8 = 6;
    for seed in seeds(20) {
        Job { pes_per_node: 1 + seed as usize % 2, ..Job::new(seed, 3) }.run(|process| {
            let ((lock, word), waiter) = (new_lock(process), process.engine.waiter());
            // The longer length goes by RMA.
            let len = if seed % 4 < 2 { 8 } else { 20_000 };
            let (counts, mut count) = (process.allocate(len), vec![0u8; len]);
            for round in 0..ROUNDS {
                if round % 3 != 0 || !lock.try_acquire() {
                    lock.acquire(waiter).unwrap();
                }
                for pe in 0..process.size {
                    let before = count[0];
                    process.perform(Get(Bytes::of_mut(&mut count)), counts.readable(), pe);
                    assert!(count == vec![if pe == 0 { count[0] } else { before }; len]);
                }
                count = vec![count[0] + 1; len];
                (0..process.size)
                    .for_each(|pe| process.perform(Put(Bytes::of(&count)), counts, pe));
                lock.release(waiter).unwrap();
            }
            process.engine.world.sync(Kind::Init).unwrap();
            assert_eq!(contents(counts.local()), vec![ROUNDS * process.size as u8; len]);
            assert_eq!(word.local().load::<u64>(), 0);
            assert!(matches!(lock.release(waiter), Err(Error::LockNotHeld(_))));
        });
    }
}

/// Each PE asks once, while the home holds the lock. Asking, linking and handing over are each one
/// atomic and its reply.
#[test]
fn a_hand_over_takes_six_messages_and_waiting_takes_none() {
    for nodes in [4, 40, 300] {
        let census = Census::default();
        Job::new(nodes as u64, nodes).run(|process| {
            let ((lock, _), waiter) = (new_lock(process), process.engine.waiter());
            let is_home = lock.home().0 == process.me;
            assert!(!is_home || lock.try_acquire());
            let cost = census.measure(process, || {
                if is_home {
                    let start = process.transport.now();
                    process.wait_until(|| {
                        process.transport.now() - start > Duration::from_millis(100)
                    });
                } else {
                    lock.acquire(waiter).unwrap();
                }
                lock.release(waiter).unwrap();
            });
            // The last PE also clears the tail.
            assert_eq!(cost.all_messages, 6 * (nodes - 1) + 2);
            assert!(is_home || cost.messages <= 5 && cost.endpoints <= 3);
        });
    }
}

#[test]
fn a_put_to_the_home_and_the_release_share_a_round_trip() {
    let census = Census::default();
    Job::new(0, 2).run(|process| {
        let ((lock, _), waiter) = (new_lock(process), process.engine.waiter());
        let (data, home) = (process.allocate(8), lock.home().0);
        let cost = census.measure(process, || {
            if process.me != home {
                lock.acquire(waiter).unwrap();
                process.perform(Put(Bytes::of(&[7u64])), data, home);
                lock.release(waiter).unwrap();
                process.route().quiet();
            }
        });
        assert_eq!(cost.messages, if process.me == home { 2 } else { 3 });
    });
}

/// The home holds the lock, and lets each PE ask only when the one before is in the queue.
#[test]
fn pes_are_served_in_order_of_arrival() {
    const NODES: usize = 7;
    for seed in seeds(10) {
        let (asked, served) = (AtomicUsize::new(0), AtomicUsize::new(0));
        Job::new(seed, NODES).run(|process| {
            let ((lock, word), waiter) = (new_lock(process), process.engine.waiter());
            let place = (lock.home().0 + NODES - process.me) % NODES;
            process.wait_until(|| asked.load(Relaxed) >= place);
            assert_eq!(lock.try_acquire(), place == 0);
            if place == 0 {
                for _ in 1..NODES {
                    let tail = || word.local().part(0, 4).load::<u32>();
                    let before = tail();
                    asked.fetch_add(1, Relaxed);
                    process.wait_until(|| tail() != before);
                }
            } else {
                lock.acquire(waiter).unwrap();
            }
            assert_eq!(served.fetch_add(1, Relaxed), place);
            lock.release(waiter).unwrap();
        });
    }
}

#[test]
fn homes_are_spread_over_the_pes_whatever_the_stride_of_the_locks() {
    const NODES: usize = 8;
    Job::new(0, NODES).run(|process| {
        let words = process.allocate(800 * 4096);
        for stride in [8, 64, 4096] {
            let mut homes = [0; NODES];
            for index in 0..800 {
                let word = words.part(index * stride, 8);
                homes[RoutedLock::new(&process.engine.runtime, word).home().0] += 1;
            }
            assert!(homes.iter().all(|count| (60..140).contains(count)), "{homes:?}");
        }
    });
}
