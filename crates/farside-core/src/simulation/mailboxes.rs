//! Mailboxes deliver every item once on the weakest network, and need few connections and little memory in a large job.

use super::{Job, Process, seeds};
use crate::engine::Engine;
use crate::kernel::accumulate::kernel;
use crate::mailbox::{Mailbox, drain};
use crate::team::tag::Kind;
use crate::transport::simulated::Fabric;
use crate::window::WindowRegistry;
use std::cell::Cell;
use std::rc::Rc;

/// An item's words: its rank, the hops that it has left, a number, and padding that makes batches fill soon.
type Item = [u64; 2048];

fn send(mailbox: &Mailbox, item: Item) {
    loop {
        match mailbox.reserve(item[0] as usize, size_of::<Item>()) {
            // SAFETY: the mailbox has reserved these bytes.
            Some(place) => return unsafe { place.cast::<Item>().write_unaligned(item) },
            None => mailbox.make_room("send", item[0] as usize).unwrap(),
        }
    }
}

/// Each PE sends `count` items to the ranks that `target` gives, twice. A handler passes each item on, three times.
fn relay_items(process: &Process, count: u64, target: fn(u64, u64) -> u64) {
    let engine: &'static Engine = Box::leak(Box::new(process.engine.clone()));
    let registry = WindowRegistry::start(engine, kernel, || {}).unwrap();
    let (me, size, handled) = (process.me as u64, process.size as u64, Rc::new(Cell::new([0; 2])));
    let item = move |hops, number| {
        let mut item = [number; _];
        item[..2].copy_from_slice(&[target(number + hops, size), hops]);
        item
    };
    let totals = handled.clone();
    let handler = move |mailbox: &Mailbox, items: &[u8]| {
        for &got in bytemuck::cast_slice::<_, Item>(items) {
            let [rank, hops, number, ..] = got;
            assert!(rank == me && got == item(hops, number));
            totals.update(|[items, sum]| [items + 1, sum + number]);
            if hops > 0 {
                send(mailbox, item(hops - 1, number));
            }
        }
    };
    let (team, len) = (&engine.world, Ok(size_of::<Item>()));
    let mailbox = Mailbox::create("create", (registry, team), len, Box::new(handler)).unwrap();
    for _ in 0..2 {
        (me * count..(me + 1) * count).for_each(|number| send(&mailbox, item(3, number)));
        drain("drain", team).unwrap();
        let add = |a: [u64; 2], b: [u64; 2]| [a[0] + b[0], a[1] + b[1]];
        let all = size * count;
        assert_eq!(
            team.combine(Kind::Reduce, handled.take(), add).unwrap(),
            [4 * all, 2 * all * (all - 1)]
        );
    }
    mailbox.free().unwrap();
}

fn scattered(number: u64, size: u64) -> u64 {
    fastrand::Rng::with_seed(number).u64(..size)
}

#[test]
fn every_item_is_handled_once_even_if_one_pe_gets_them_all() {
    for seed in seeds(5) {
        Job::new(seed, 4).run(|process| relay_items(process, 150, scattered));
        Job::new(seed, 4).run(|process| relay_items(process, 150, |_, _| 1));
    }
}

#[test]
fn forwarders_hold_up_their_senders_when_one_pe_gets_all_items() {
    Job::new(1, 67).run(|process| relay_items(process, 8, |_, _| 20));
}

#[test]
fn in_a_large_job_a_pe_connects_to_its_row_and_its_column() {
    let job = Job { fabric: Fabric::for_seed(0), ..Job::new(0, 144) };
    let traffic = job.run(|process| relay_items(process, 12, scattered));
    let most = traffic.iter().map(|traffic| traffic.endpoints).max().unwrap();
    // The others are those of start-up and of the reductions.
    assert!((22..40).contains(&most), "{most}");
}
